"""These test the covariances, and the priors of the noise and intercepts, that users declare."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from declared import Kernel, Pagel, simulate_bands, simulate_species
from helpers import NUTS, mostly_full, small_problem
from numpy.testing import assert_allclose
from numpyro.infer import Predictive
from scipy import integrate, stats

import sbmtl
from sbmtl import Model, priors
from sbmtl.inference.conditionals.declared_covariances import BatchEvidence, group_terms
from sbmtl.models._declared_covariances import matrix_of, with_jitter

X, Y, _ = small_problem()
LAPLACE = priors.Laplace()
APPROXIMATIONS = ["ep", "vi"]
# CI has time to try most declarations under only one of the two.
EP_IN_CI = mostly_full(APPROXIMATIONS, in_ci=["ep"])
VI_IN_CI = mostly_full(APPROXIMATIONS, in_ci=["vi"])
OPTIONS = {"nuts": {"chains": 1, "warmup": 300, "draws": 300}, "vi": {"guide": "groups"}}


def fit(method, model, X=X, Y=Y):
    return getattr(sbmtl, f"fit_{method}")(model, X, Y, **OPTIONS.get(method, {}))


# --- Covariances ---


@pytest.mark.slow
@pytest.mark.parametrize("method", EP_IN_CI)
def test_pagels_lambda_is_recovered_and_saved(method, tmp_path):
    X, Y, phylogeny = simulate_species(strength=0.7, seed=0)
    Y[:, 3] = 1  # This task is left out of the fit.
    model = Model(LAPLACE, task_covariance=Pagel(phylogeny=phylogeny), noise="per_task")
    posterior = fit(method, model, X, Y)
    assert posterior.model.task_covariance.strength == pytest.approx(0.7, abs=0.15)
    assert_allclose(fit(method, posterior.model, X, Y).coef, posterior.coef, atol=0.01)

    posterior.save(tmp_path / "model.nc")
    loaded = sbmtl.load(tmp_path / "model.nc")
    assert repr(loaded.model.task_covariance) == repr(posterior.model.task_covariance)
    assert_allclose(fit(method, loaded.model, X, Y).coef, posterior.coef, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("method", [*VI_IN_CI, NUTS])
def test_a_kernels_length_scale_is_recovered(method):
    X, Y, groups = simulate_bands(length=3.0, seed=0)
    model = Model(LAPLACE, groups=groups, group_covariance=Kernel(), rank=0, noise="per_task")
    posterior = fit(method, model, X, Y)
    assert posterior.model.group_covariance.length == pytest.approx(3.0, rel=0.2)

    # On the rows that ``standardize`` gives, the fitted model has the same prior and posterior.
    covariance = np.kron(np.eye(6), with_jitter(matrix_of(posterior.model.group_covariance, 10)))
    given, expected = posterior.standardize(X), stats.zscore(X)
    assert_allclose(given @ covariance @ given.T, expected @ covariance @ expected.T, atol=0.01)
    known = dataclasses.replace(model, group_covariance=posterior.model.group_covariance)
    reference = fit("ep", known, X, Y)
    assert np.abs((posterior.coef - reference.coef) / reference.coef_std).mean() < 0.2
    scales = [each.to_arviz()["posterior"]["scale"].median() for each in (posterior, reference)]
    assert 0.5 < scales[0] / scales[1] < 2


@pytest.mark.slow
@pytest.mark.parametrize("method", VI_IN_CI)
def test_a_distribution_of_the_task_covariance_gives_the_conjugate_mode(method):
    """The data fix each weight and γ is nearly 1, so Σ has an inverse Wishart posterior."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 12))
    W = rng.multivariate_normal([0, 0], [[4, -1.5], [-1.5, 1]], 12)
    Y = X @ W + rng.normal(0, 0.3, (2000, 2))
    wishart = dist.InverseWishart(6.0, scale_matrix=3 * jnp.eye(2))
    model = Model(priors.StudentT(omega=1e3, phi=2e3), task_covariance=wishart, standardize=False)
    estimate = fit(method, model, X, Y).model.task_covariance
    posterior = stats.invwishart(6 + 12, 3 * np.eye(2) + W.T @ W)
    # The estimate is a mode on the unconstrained scale, and lies near the mean of the logarithm.
    assert (np.abs(estimate - posterior.mean()) < 0.7 * np.sqrt(posterior.var())).all()


@pytest.mark.full
@pytest.mark.parametrize("method", [*APPROXIMATIONS, "nuts"])
def test_lkj_gets_a_learnt_scale(method, tmp_path):
    data = sbmtl.datasets.simulate(150, 20, 3, 20, rank=1, r_squared=0.8)
    reference = fit("ep", Model(LAPLACE, noise="per_task"), data.X, data.Y)
    fixed_scale = priors.Laplace(chi=2.0)
    model = Model(fixed_scale, task_covariance=dist.LKJCholesky(3, 1.0), noise="per_task")
    posterior = fit(method, model, data.X, data.Y)
    assert np.abs((posterior.coef - reference.coef) / reference.coef_std).mean() < 0.2
    assert_allclose(posterior.task_correlation, reference.task_correlation, atol=0.2)
    assert "task_correlation" in posterior.to_arviz(prior=True)["prior"] or method != "nuts"
    posterior.save(tmp_path / "model.nc")
    assert_allclose(sbmtl.load(tmp_path / "model.nc").coef, posterior.coef)


@pytest.mark.full
@pytest.mark.parametrize("method", APPROXIMATIONS)
def test_declarations_by_group_work_with_mixed_targets_and_the_default_parts(method):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, 9))
    shared = rng.normal(0, 0.5, (3, 10))
    W = np.vstack([shared[[0, 0, 0]], shared[1], -shared[1], shared[[2, 2]], np.zeros((2, 10))])
    Y = X @ W + rng.normal(size=(150, 10))
    Y[:, 0] = Y[:, 0] > 0
    Y[::9, 1] = np.nan
    known = np.array([[1, 0.9], [0.9, 1]])
    model = Model(
        priors.VarianceGamma(),
        groups=list("aaabbccde"),
        covariates=[8],
        group_covariance={"a": Kernel(), "b": dist.LKJ(2, 1.0), "c": known},
        task_covariance=dist.LKJ(10, 5.0),
        noise_prior=dist.HalfNormal(2.0),
        intercept_prior=dist.Normal(0.0, 1.0),
        likelihood=["probit", *["gaussian"] * 9],
        noise="per_task",
        background=True,
        task_specific=True,
    )
    fitted = fit(method, model, X, Y).model.group_covariance
    assert fitted["a"].length > 2
    assert fitted["b"][0, 1] < -0.5
    assert_allclose(fitted["c"], known)


def test_the_evidence_for_a_group_covariance_is_the_dense_marginal_likelihood():
    rng = np.random.default_rng(0)
    basis = rng.normal(size=(1, 2, 3, 3))
    c = rng.uniform(1, 5, (1, 2, 3))
    h = rng.normal(0, 2, (1, 2, 3))
    batch = BatchEvidence(basis, c, h, probabilities=np.array([[0.3], [0.7]]))
    variances = np.array([0.2, 2.0])

    def dense(covariance):
        total = 0
        for (task, _), (v, probability) in zip(
            np.ndindex(2, 2), [(0.2, 0.3), (2.0, 0.7)] * 2, strict=True
        ):
            inverse = np.linalg.inv(basis[0, task])
            noise = np.diag(1 / c[0, task])
            estimate = h[0, task] / c[0, task]
            with_effect = stats.multivariate_normal(
                cov=noise + v * inverse @ covariance @ inverse.T
            )
            without = stats.multivariate_normal(cov=noise)
            total += probability * (with_effect.logpdf(estimate) - without.logpdf(estimate))
        return total

    covariance = 0.5 + 0.5 * np.eye(3)
    value, gradient = group_terms(batch, variances, covariance[None])
    assert value == pytest.approx(dense(covariance))
    step = 1e-6 * np.array([[1, 2, 0], [2, -1, 1], [0, 1, 3]])
    assert (gradient[0] * step).sum() == pytest.approx(dense(covariance + step) - value, rel=1e-4)


@pytest.mark.full
def test_the_gibbs_sampler_takes_a_covariance_whose_values_are_fixed():
    as_code = Model(LAPLACE, groups=[0, 0, 0, 1, 1, 1], group_covariance=Kernel(length=1.0))
    matrix = np.array(Kernel(length=1.0).matrix(3), float)
    as_matrices = dataclasses.replace(as_code, group_covariance={0: matrix, 1: matrix})
    assert_allclose(fit("gibbs", as_code).coef, fit("ep", as_matrices).coef, atol=0.03)


# --- The noise and the intercepts ---


@pytest.mark.slow
@pytest.mark.parametrize("method", [*EP_IN_CI, NUTS])
@pytest.mark.parametrize("noise", ["per_task", "shared"])
def test_the_noise_and_the_intercepts_have_the_posterior_of_quadrature(method, noise):
    """No feature can have an effect, so each task has only μ and σ."""
    rng = np.random.default_rng(0)
    Y = rng.normal(1.0, 1.0, (20, 1))[:, [0, 0]]
    model = Model(
        priors.Custom(dist.LogNormal(25.0, 1.0)),
        task_covariance=np.eye(2),
        noise=noise,
        noise_prior=dist.Uniform(1.3, 4.0),
        intercept_prior=dist.Laplace(0.0, 0.2),
        standardize=False,
    )
    posterior = fit(method, model, X[:20] - X[:20].mean(0), Y)

    mu, std = np.meshgrid(np.linspace(-2, 3, 500), np.linspace(1.3, 4, 300))
    density = stats.laplace.pdf(mu, 0, 0.2) * stats.norm.pdf(Y[:, :1, None], mu, std).prod(0)
    if noise == "shared":
        density *= density.sum(1, keepdims=True)
    assert posterior.intercept[0] == pytest.approx(np.average(mu, weights=density), abs=0.05)
    fitted_std = posterior.noise_covariance[0, 0] ** 0.5
    assert fitted_std == pytest.approx(np.average(std, weights=density), rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("method", VI_IN_CI)
def test_a_narrow_prior_holds_the_noise_beside_a_label_that_shares_it(method):
    data = sbmtl.datasets.simulate(100, 6, 3, 2, noise_correlation=0.4)
    Y = np.column_stack([data.Y[:, :2], data.Y[:, 2] > 0])
    model = Model(
        LAPLACE,
        likelihood=["gaussian", "gaussian", "probit"],
        noise_prior=dist.LogNormal(np.log(1.5), 0.01),
        standardize=False,
    )
    noise = fit(method, model, data.X, Y).noise_covariance
    assert_allclose(np.diag(noise)[:2] ** 0.5, 1.5, rtol=0.03)


# --- A standard deviation in place of a precision ---


class UniformStd(priors.Prior):
    def standard_deviation(self, n_tasks, group_size):
        return dist.Uniform(0.0, 0.3)


@pytest.mark.slow
@pytest.mark.parametrize("method", mostly_full(["ep", "vi", "gibbs", "nuts"], in_ci=["ep"]))
def test_a_prior_of_the_standard_deviation_gives_the_posterior_of_quadrature(method):
    x = stats.zscore(X[:, :1])
    y = 0.6 * x + np.random.default_rng(1).normal(size=(40, 1))
    model = Model(UniformStd(), task_covariance=np.eye(1), noise_variance=1.0, standardize=False)
    estimate = (x * y).mean()

    def marginal(std):
        return stats.norm.pdf(estimate, 0, np.sqrt(std**2 + 1 / 40))

    shrunk = integrate.quad(lambda std: marginal(std) / (1 + 1 / (40 * std**2)), 0, 0.3)[0]
    exact = estimate * shrunk / integrate.quad(marginal, 0, 0.3)[0]
    assert fit(method, model, x, y).coef.item() == pytest.approx(exact, abs=0.03)


# --- The weights in a user's own program ---


@pytest.mark.slow
def test_each_member_of_a_plate_gets_weights_of_its_own_from_the_prior():
    def program():
        with numpyro.plate("hospital", 3):
            return Model(priors.Laplace(chi=1.0), rank=0, tau=1.0).sample_W(2, 4)

    draws = jax.jit(Predictive(program, num_samples=2000))(jax.random.key(0))
    assert draws["W"].shape == (2000, 3, 2, 4)
    assert draws["gamma"].shape == (2000, 3, 4)
    assert stats.kstest(draws["W"][:, 2, 0, 0], stats.laplace.cdf).pvalue > 0.01
    assert abs(stats.spearmanr(draws["gamma"][:, 0, 0], draws["gamma"][:, 1, 0])[0]) < 0.1


# --- Mistakes ---


class NotPositive(priors.Covariance):
    def matrix(self, size):
        return 2 - np.eye(size)


class WrongSize(priors.Covariance):
    def matrix(self, size):
        return np.eye(size + 1)


@pytest.mark.parametrize(
    ("declare", "cause"),
    [
        (lambda: {"task_covariance": dist.LKJ(4)}, r"shape \(3, 3\) is needed"),
        (lambda: {"task_covariance": dist.Normal()}, "covariance or correlation matrix"),
        (lambda: {"task_covariance": priors.InverseWishart()}, "priors.Covariance, or a NumPyro"),
        (lambda: {"task_covariance": Kernel}, "an instance of a subclass"),
        (lambda: {"task_covariance": NotPositive()}, "eigenvalue -1"),
        (lambda: {"task_covariance": WrongSize()}, "WrongSize.matrix must return a 3×3"),
        (lambda: {"task_covariance": Kernel(), "hold_scale": True}, "hold_scale sets the size"),
        (lambda: {"group_covariance": Kernel()}, "no group has more than one"),
        (lambda: {"noise_prior": dist.Normal()}, "allows negative values"),
        (lambda: {"noise_prior": dist.HalfNormal(), "noise_variance": 1.0}, "not both"),
        (lambda: {"intercept_prior": 2.0}, "scalar, continuous NumPyro distribution"),
    ],
)
def test_a_bad_declaration_names_its_cause(declare, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        sbmtl.fit_ep(Model(LAPLACE, **declare()), X, Y)


@pytest.mark.parametrize(
    "declaration",
    [
        {"task_covariance": Kernel()},
        {"noise_prior": dist.HalfNormal()},
        {"intercept_prior": dist.Normal()},
    ],
)
def test_the_gibbs_sampler_and_the_papers_guide_refuse_declared_parts(declaration):
    with pytest.raises(ValueError, match="fit_ep or fit_vi or fit_nuts can"):
        sbmtl.fit_gibbs(Model(LAPLACE, **declaration), X, Y)
    with pytest.raises(ValueError, match='Use guide="groups"'):
        sbmtl.fit_vi(Model(LAPLACE, **declaration), X, Y, guide="paper")
