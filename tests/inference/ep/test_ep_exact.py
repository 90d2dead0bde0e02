"""On an orthogonal design each cavity is exact, so EP must give what quadrature gives."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from numpyro import distributions
from scipy import optimize, special, stats

import sbmtl
from sbmtl import priors

N_ROWS = 80
TASK_COVARIANCE = np.array([[1.0, 0.6, -0.3], [0.6, 1.5, 0.2], [-0.3, 0.2, 0.7]])
NOISE = np.array([[1.0, 0.4, 0.0], [0.4, 2.0, 0.3], [0.0, 0.3, 0.5]])
# The quadrature over a group's variance has these nodes, which are even in the logarithm.
VARIANCES = np.exp(np.linspace(-28, 8, 3601))


def orthogonal_problem(group_sizes, group_scales):
    """Simulate centred features with XᵀX = N·I. Give X, Y, the groups and least squares, D×P."""
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(len(group_sizes)), group_sizes)
    columns = np.column_stack([np.ones(N_ROWS), rng.normal(size=(N_ROWS, len(groups)))])
    X = np.sqrt(N_ROWS) * np.linalg.qr(columns).Q[:, 1:]
    W = rng.multivariate_normal(np.zeros(3), TASK_COVARIANCE, len(groups))
    W *= np.asarray(group_scales)[groups, None]
    Y = X @ W + rng.multivariate_normal(np.zeros(3), NOISE, N_ROWS)
    return X, Y, groups, X.T @ Y / N_ROWS


def log_likelihoods(least_squares):
    """Give the log density of each feature's estimate at each variance, (variances, features)."""
    covariances = VARIANCES[:, None, None] * TASK_COVARIANCE + NOISE / N_ROWS
    precisions = np.linalg.inv(covariances)
    squared_distances = np.einsum("jp,vpq,jq->vj", least_squares, precisions, least_squares)
    return -(squared_distances + np.linalg.slogdet(covariances).logabsdet[:, None]) / 2


def exact_posterior(least_squares, log_prior):
    """Give the mean, standard deviation and lfsr of one group's weights, each (P, size)."""
    log_masses = log_likelihoods(least_squares).sum(1) + log_prior(VARIANCES) + np.log(VARIANCES)
    masses = special.softmax(log_masses)[:, None, None]

    prior_precisions = np.linalg.inv(VARIANCES[:, None, None] * TASK_COVARIANCE)
    covariances = np.linalg.inv(prior_precisions + N_ROWS * np.linalg.inv(NOISE))
    means = covariances @ np.linalg.solve(NOISE / N_ROWS, least_squares.T)
    variances = np.einsum("vpp->vp", covariances)[..., None]

    mean = (masses * means).sum(0)
    std = np.sqrt((masses * (means**2 + variances)).sum(0) - mean**2)
    negative = (masses * special.ndtr(-means / variances**0.5)).sum(0)
    return mean, std, np.minimum(negative, 1 - negative)


def fit_with_true_covariances(prior, X, Y, groups):
    model = sbmtl.Model(
        prior,
        groups=groups,
        standardize=False,
        noise="correlated",
        noise_variance=NOISE,
        task_covariance=TASK_COVARIANCE,
    )
    return sbmtl.fit_ep(model, X, Y, tol=1e-7)


class WiderAboveThree(priors.Prior):
    """A user's own prior: Laplace for groups of up to three features, and wider above that."""

    def gig(self, n_tasks, group_size):
        return -1.0 - 4.0 * (group_size > 3), 20.0, 0


@pytest.mark.parametrize(
    ("prior", "variance_given_size"),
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
        (WiderAboveThree(), lambda size: stats.gamma(5 if size > 3 else 1, scale=0.1)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_marginals_are_those_of_quadrature(prior, variance_given_size):
    sizes = [1, 4, 1, 2, 1, 1, 2]
    X, Y, groups, least_squares = orthogonal_problem(sizes, [1, 0.2, 0, 0, 0.3, 0.1, 0.5])
    by_group = [
        exact_posterior(least_squares[groups == group], variance_given_size(size).logpdf)
        for group, size in enumerate(sizes)
    ]
    mean, std, lfsr = np.concatenate(by_group, axis=-1)
    # The prior matters enough that least squares would fail this test.
    assert np.abs((least_squares.T - mean) / std).max() > 0.3

    posterior = fit_with_true_covariances(prior, X, Y, groups)
    errors = np.abs((posterior.coef - mean) / std)
    assert errors.mean() < 0.01
    # The grid's spacing shows where a weight is far out in a thin tail.
    assert errors.max() < 0.05
    if isinstance(prior, priors.ARD):
        # Much of this prior's mass is far below the grid, and counts as zero.
        assert_allclose(posterior.coef_std, std, rtol=0.04)
    else:
        assert_allclose(posterior.coef_std, std, rtol=0.01)
        assert_allclose(posterior.lfsr, lfsr, atol=0.005)


def test_a_learnt_hyperparameter_maximises_the_marginal_likelihood():
    scales = np.random.default_rng(1).exponential(0.1, 60) ** 0.5
    X, Y, groups, least_squares = orthogonal_problem([1] * 60, scales)
    log_terms = log_likelihoods(least_squares) + np.log(VARIANCES)[:, None]

    def negative_log_marginal(chi):
        log_prior = stats.expon(scale=2 / chi).logpdf(VARIANCES)[:, None]
        return -special.logsumexp(log_terms + log_prior, axis=0).sum()

    best_chi = optimize.minimize_scalar(negative_log_marginal, bounds=(1, 200)).x
    posterior = fit_with_true_covariances(priors.Laplace(), X, Y, groups)
    assert_allclose(posterior.model.prior.chi, best_chi, rtol=0.02)
