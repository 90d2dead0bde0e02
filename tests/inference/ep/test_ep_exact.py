"""On an orthogonal design each cavity is exact, so EP must give what quadrature gives."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from numpyro import distributions
from scipy import optimize, special, stats

import sbmtl
from sbmtl import priors

N = 80
TASKS = np.array([[1.0, 0.6, -0.3], [0.6, 1.5, 0.2], [-0.3, 0.2, 0.7]])
NOISE = np.array([[1.0, 0.4, 0.0], [0.4, 2.0, 0.3], [0.0, 0.3, 0.5]])
VARIANCES = np.exp(np.linspace(-28, 8, 3601))


def orthogonal_problem(sizes, scales):
    """XᵀX = N·I, with centred columns. Returns X, Y, the groups, and least squares."""
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    columns = np.column_stack([np.ones(N), rng.normal(size=(N, len(groups)))])
    X = np.sqrt(N) * np.linalg.qr(columns)[0][:, 1:]
    W = rng.multivariate_normal(np.zeros(3), TASKS, len(groups)) * np.asarray(scales)[groups, None]
    Y = X @ W + rng.multivariate_normal(np.zeros(3), NOISE, N)
    return X, Y, groups, X.T @ Y / N


def log_likelihoods(estimates):
    """Of each feature's least squares estimate under each variance, (variances, features)."""
    covariances = VARIANCES[:, None, None] * TASKS + NOISE / N
    radii = np.einsum("jp,vpq,jq->vj", estimates, np.linalg.inv(covariances), estimates)
    return -(radii + np.linalg.slogdet(covariances)[1][:, None]) / 2


def exact_posterior(estimates, density):
    """The mean, standard deviation and sign error of one group's weights, each P×size."""
    log_masses = log_likelihoods(estimates).sum(1) + density(VARIANCES) + np.log(VARIANCES)
    masses = special.softmax(log_masses)[:, None, None]
    covariances = np.linalg.inv(
        np.linalg.inv(VARIANCES[:, None, None] * TASKS) + N * np.linalg.inv(NOISE)
    )
    means = covariances @ np.linalg.solve(NOISE / N, estimates.T)
    variances = np.einsum("vpp->vp", covariances)[..., None]
    mean, negative = (
        (masses * means).sum(0),
        (masses * special.ndtr(-means / variances**0.5)).sum(0),
    )
    std = np.sqrt((masses * (means**2 + variances)).sum(0) - mean**2)
    return mean, std, np.minimum(negative, 1 - negative)


def fit(prior, X, Y, groups):
    fixed = {"noise": "correlated", "noise_variance": NOISE, "task_covariance": TASKS}
    model = sbmtl.Model(prior, groups=groups, standardize=False, **fixed)
    return sbmtl.fit_ep(model, X, Y, tol=1e-7)


class LaplaceAboveThree(priors.Prior):
    """The same as for single features until a group has four."""

    def gig(self, n_tasks, group_size):
        return -1.0 - 4.0 * (group_size > 3), 20.0, 0


@pytest.mark.parametrize(
    ("prior", "variance_of_size"),
    [
        (priors.Laplace(chi=20.0), lambda size: stats.expon(scale=0.1)),
        (priors.StudentT(omega=1.0, phi=0.04), lambda size: stats.invgamma(1.0, scale=0.02)),
        (priors.GroupLasso(chi=50.0), lambda size: stats.gamma((3 * size + 1) / 2, scale=0.04)),
        (
            priors.GIG(omega=0.3, chi=2.0, phi=0.02),
            lambda size: stats.geninvgauss(-0.3, 0.2, scale=0.1),
        ),
        (
            priors.Custom(distributions.LogNormal(3.0, 1.5)),
            lambda size: stats.lognorm(1.5, scale=np.exp(-3)),
        ),
        (priors.ARD(), lambda size: stats.invgamma(1e-10, scale=5e-11)),
        (LaplaceAboveThree(), lambda size: stats.gamma(5 if size > 3 else 1, scale=0.1)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_marginals_are_those_of_quadrature(prior, variance_of_size):
    sizes = [1, 4, 1, 2, 1, 1, 2]
    X, Y, groups, estimates = orthogonal_problem(sizes, scales=[1, 0.2, 0, 0, 0.3, 0.1, 0.5])
    by_group = [
        exact_posterior(estimates[groups == i], variance_of_size(size).logpdf)
        for i, size in enumerate(sizes)
    ]
    mean, std, lfsr = np.concatenate(by_group, axis=-1)
    posterior = fit(prior, X, Y, groups)
    assert np.abs((estimates.T - mean) / std).max() > 0.3  # least squares would not pass
    errors = np.abs((posterior.coef - mean) / std)
    assert errors.mean() < 0.01
    assert errors.max() < 0.05  # the grid's spacing shows where a weight is far out in a thin tail
    if isinstance(prior, priors.ARD):  # much of its mass is far below the grid, and counts as zero
        assert_allclose(posterior.coef_std, std, rtol=0.04)
    else:
        assert_allclose(posterior.coef_std, std, rtol=0.01)
        assert_allclose(posterior.lfsr, lfsr, atol=0.005)


def test_a_learnt_hyperparameter_maximises_the_marginal_likelihood():
    scales = np.random.default_rng(1).exponential(0.1, 60) ** 0.5
    X, Y, groups, estimates = orthogonal_problem([1] * 60, scales)
    by_variance = log_likelihoods(estimates) + np.log(VARIANCES)[:, None]

    def loss(chi):
        log_prior = stats.expon(scale=2 / chi).logpdf(VARIANCES)[:, None]
        return -special.logsumexp(by_variance + log_prior, axis=0).sum()

    best = optimize.minimize_scalar(loss, bounds=(1, 200)).x
    assert_allclose(fit(priors.Laplace(), X, Y, groups).model.prior.chi, best, rtol=0.02)
