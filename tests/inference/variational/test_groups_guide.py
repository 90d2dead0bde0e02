"""Tests of the guide "groups", which keeps each W_i with its γ_i, and of its background."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
import pytest
from helpers import mostly_full, without_selection
from numpy.testing import assert_allclose
from numpyro.infer import SVI, Trace_ELBO
from numpyro.optim import Adam
from scipy import stats

import sbmtl
from sbmtl import Model, priors
from sbmtl.datasets import simulate
from sbmtl.inference.choose_terms.reading import read_source
from sbmtl.inference.data.problem import make_problem
from sbmtl.inference.start import initial_values
from sbmtl.inference.variational.groups.initial import initial_state
from sbmtl.inference.variational.groups.state import Setup
from sbmtl.inference.variational.groups.sweep import sweep

GROUPS = ["b", "a", "c", "a", "b", "b", "d", "e"]
SPARSE_PRIOR = priors.VarianceGamma()


class Case(NamedTuple):
    """A model, and the simulation of 8 features and 3 tasks that it is fitted to."""

    model: Model
    n_active: int
    n_rows: int = 40
    missing: float = 0.0
    labels: bool = False


CASES = {
    "plain": Case(Model(priors.StudentT(), rank=1), n_active=2),
    "wide, with a background": Case(
        Model(SPARSE_PRIOR, background=True, noise="per_task"), n_active=8, n_rows=7
    ),
    "spike and slab": Case(
        Model(priors.SpikeAndSlab(), groups=GROUPS, background=True), n_active=8
    ),
    "known groups and a covariate": Case(
        Model(
            priors.RegularizedHorseshoe(),
            groups=GROUPS,
            group_covariance={"a": [[2, 1], [1, 1]]},
            covariates=[7],
            background=True,
        ),
        n_active=8,
    ),
    "missing targets": Case(Model(SPARSE_PRIOR, background=True), n_active=8, missing=0.3),
    "labels": Case(
        Model(SPARSE_PRIOR, likelihood="probit", noise="per_task"),
        n_active=2,
        missing=0.2,
        labels=True,
    ),
    "effects on some tasks": Case(
        Model(SPARSE_PRIOR, groups=GROUPS, background=True, task_specific=True), n_active=3
    ),
    "effects on some tasks, with no background": Case(
        Model(SPARSE_PRIOR, task_specific=True), n_active=3
    ),
    "all that is known of groups": Case(
        Model(
            priors.ByGroup({"a": priors.SpikeAndSlab()}, default=priors.Laplace()),
            groups=GROUPS,
            group_covariance=priors.GraphicalLasso(),
            task_covariance=priors.GraphicalLasso(),
            annotations=[1, 2, 3, 4, 2],
        ),
        n_active=2,
    ),
}
CASES_WITH_A_NUMPYRO_GUIDE = [name for name, case in CASES.items() if not case.model.task_specific]


def simulate_case(name):
    case = CASES[name]
    data = simulate(
        n_rows=case.n_rows,
        n_features=8,
        n_tasks=3,
        n_active=case.n_active,
        noise_correlation=0.3,
        feature_correlation=0.4,
        r_squared=0.7,
        missing=case.missing,
        labels=case.labels,
    )
    return data.X, data.Y


def fit_case(name):
    X, Y = simulate_case(name)
    return sbmtl.fit_vi(CASES[name].model, X, Y, guide="groups", tol=1e-5)


def fit_estimator(method, data):
    return sbmtl.SparseMultiTaskRegressor(method=method).fit(data.X, data.Y)


def prediction_error(estimator, data):
    return data.signal_error(estimator.predict(data.X_test))


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("name", mostly_full(CASES_WITH_A_NUMPYRO_GUIDE, ["plain", "labels"]))
def test_the_elbo_equals_numpyros_estimate_from_the_guide(name):
    vi = fit_case(name)
    standardized = vi.standardize(*simulate_case(name))

    def estimate_elbo(key):
        return -Trace_ELBO().loss(key, {}, vi.model, vi.guide, *standardized)

    keys = jax.random.split(jax.random.key(0), 4000)
    estimates = jax.jit(jax.vmap(estimate_elbo))(keys)
    standard_error = estimates.std() / np.sqrt(len(estimates))
    assert standard_error < 0.06
    assert abs(vi.elbo[-1] - estimates.mean()) < 4 * standard_error


@pytest.mark.slow
@pytest.mark.parametrize("name", mostly_full(CASES, ["plain", "effects on some tasks"]))
def test_draws_have_the_reported_moments_and_survive_saving(name, tmp_path, monkeypatch):
    vi = fit_case(name)
    # Selection can raise an lfsr, so the guide's own come from a fit that skips that step.
    monkeypatch.setattr("sbmtl.inference.pipeline.select", without_selection)
    guide_lfsr = fit_case(name).lfsr
    assert (vi.lfsr >= guide_lfsr).all()

    draws = vi.to_arviz(draws=8000)["posterior"]["W"].values
    assert (np.abs(draws.mean((0, 1)) - vi.coef) < 0.1 * vi.coef_std).all()
    assert_allclose(draws.std((0, 1)), vi.coef_std, rtol=0.1)
    lfsr_of_draws = np.minimum((draws <= 0).mean((0, 1)), (draws >= 0).mean((0, 1)))
    if vi.model.background or not isinstance(vi.model.prior, priors.SpikeAndSlab):
        # A background supports a sign only by its margin, which at most doubles the other's chance.
        # So does a variance too small to detect, which is drawn but which the lfsr counts as zero.
        assert (guide_lfsr > lfsr_of_draws - 0.04).all()
        assert (guide_lfsr < 2 * lfsr_of_draws + 0.04).all()
    else:
        assert_allclose(lfsr_of_draws, guide_lfsr, atol=0.04)

    vi.save(tmp_path / "model.nc", row_level=True)
    loaded = sbmtl.load(tmp_path / "model.nc")
    assert loaded.model == vi.model
    assert_allclose(loaded.to_arviz(draws=8000)["posterior"]["W"], draws)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_plain_sweeps_raise_the_elbo_with_no_safeguard(background, seed):
    data = simulate(50, 120, 3, 12, feature_correlation=0.95, group_size=1 + seed, seed=seed)
    model = Model(SPARSE_PRIOR, groups=data.groups, background=background)
    problem = make_problem(model, read_source(model, data.X, data.Y))
    start, _ = initial_values(problem, orthogonal_groups=False)
    setup = Setup(problem, start)
    state = initial_state(setup, from_zero=False)
    hyperparameters = state.hyperparameters

    # The sweeps begin at random means. Leverages above 1 make the first take the groups singly.
    random_mean = np.random.default_rng(seed).normal(0, 0.1, state.sparse_mean.shape)
    high_leverages = [1 + leverages for leverages in state.leverages()]
    state = sweep(setup, hyperparameters, random_mean, high_leverages)
    elbos = [state.objective]
    for _ in range(12):
        state = sweep(setup, hyperparameters, state.unrotated_sparse_mean(), state.leverages())
        elbos.append(state.objective)

    rises = np.diff(elbos)
    assert rises.min() > -1e-9
    assert rises.sum() > 1e-3


@pytest.mark.parametrize("n_rows", [10, 40])
def test_a_background_alone_gives_the_exact_normal_posterior(n_rows):
    X, Y = simulate(n_rows, 20, 2, 20, feature_correlation=0.9)[:2]
    task_covariance = np.array([[1, 0.6], [0.6, 2]])
    noise = np.array([[0.5, -0.2], [-0.2, 0.4]])
    no_sparse_effects = priors.VarianceGamma(omega=-1, chi=1e12)
    model = Model(
        no_sparse_effects,
        background=True,
        background_variance=0.05,
        task_covariance=task_covariance,
        noise_variance=noise,
    )
    vi = sbmtl.fit_vi(model, X, Y)

    # The exact posterior is that of one regression, with the standardised tasks stacked.
    to_data_units = Y.std(0)[:, None] / X.std(0)
    X, Y = vi.standardize(X, Y)
    shares = 1 / np.maximum((np.corrcoef(X.T) ** 2).sum(0) - 20 / n_rows, 1)
    prior_covariance = np.kron(task_covariance, np.diag(0.05 * shares / shares.mean()))
    design = np.kron(np.eye(2), X)
    targets = Y.T.ravel()
    target_covariance = design @ prior_covariance @ design.T + np.kron(noise, np.eye(n_rows))
    gain = prior_covariance @ design.T @ np.linalg.inv(target_covariance)
    mean = (gain @ targets).reshape(2, 20)
    variance = np.diag(prior_covariance - gain @ design @ prior_covariance).reshape(2, 20)
    assert_allclose(vi.coef, mean * to_data_units, atol=1e-7)
    assert_allclose(vi.coef_std, variance**0.5 * to_data_units, rtol=1e-5)

    # The ELBO falls short of the marginal likelihood only because q makes the intercepts
    # independent.
    from_intercepts = 25 * np.kron(np.eye(2), np.ones((n_rows, n_rows)))
    marginal = stats.multivariate_normal(cov=target_covariance + from_intercepts)
    squared_noise_correlation = noise[0, 1] ** 2 / (noise[0, 0] * noise[1, 1])
    shortfall = -np.log(1 - squared_noise_correlation) / 2
    assert vi.elbo[-1] == pytest.approx(marginal.logpdf(targets) - shortfall, abs=0.01)


@pytest.mark.parametrize("guide", ["joint", "groups"])
def test_under_correlated_noise_a_covariate_has_the_standard_error_of_least_squares(guide):
    X, Y = simulate(200, 5, 3, 0, noise_correlation=0.9)[:2]
    vi = sbmtl.fit_vi(Model(SPARSE_PRIOR, covariates=[0]), X, Y, guide=guide, tol=1e-4)
    assert_allclose(vi.coef_std[:, 0], Y.std(0) / X[:, 0].std() / np.sqrt(200), rtol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((100, 500, 5, 10), {}),
        ((100, 200, 6, 200), {"r_squared": 0.8}),
        ((120, 200, 5, 8), {"missing": 0.3, "feature_correlation": 0.7}),
    ],
    ids=["sparse", "dense", "missing"],
)
def test_the_estimators_vi_predicts_about_as_well_as_ep(shape, options):
    data = simulate(*shape, **options, seed=11)
    vi = fit_estimator("vi", data)
    ep = fit_estimator("ep", data)
    assert vi.posterior_.model.background
    assert prediction_error(vi, data) < 1.5 * prediction_error(ep, data)


def test_correlated_noise_with_missing_targets_is_not_taken_for_a_background():
    data = simulate(150, 600, 6, 5, r_squared=0.2, noise_correlation=0.8, missing=0.15)
    vi = fit_estimator("vi", data)
    ep = fit_estimator("ep", data)
    simulated_noise = np.ma.masked_invalid(data.Y - data.X @ data.coef.T)
    assert_allclose(vi.posterior_.noise_covariance, np.ma.cov(simulated_noise.T), atol=0.15)
    assert prediction_error(vi, data) < 1.5 * prediction_error(ep, data)


@pytest.mark.full
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("guide", ["paper", "groups"])
def test_svi_trains_the_guide_for_a_changed_model(guide):
    X, Y = simulate(40, 6, 2, 2)[:2]
    vi = sbmtl.fit_vi(Model(priors.StudentT(omega=2), rank=1), X, Y, guide=guide)
    standardized = vi.standardize(X, Y)
    noisier_model = dataclasses.replace(vi.model, noise_variance=20 * vi.model.noise_variance)
    svi = SVI(noisier_model, vi.guide, Adam(0.02), Trace_ELBO())
    losses = svi.run(jax.random.key(0), 400, *standardized, progress_bar=False).losses
    assert losses[-100:].mean() < losses[:10].mean() - 2
