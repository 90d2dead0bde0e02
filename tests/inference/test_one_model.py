"""These tests check that a declaration gives the same posterior, whichever method fits it."""

import dataclasses

import numpy as np
import pytest
from helpers import NUTS, LogNormal, fit
from numpy.testing import assert_allclose
from scipy import stats

import sbmtl
from sbmtl import Model, SparseMultiTaskRegressor, priors
from sbmtl.datasets import simulate
from sbmtl.inference.choose_terms.reading import read_source
from sbmtl.inference.conditionals.group_features import RotatedFeatures
from sbmtl.inference.data.problem import make_problem
from sbmtl.inference.data.regression import Response
from sbmtl.inference.gibbs.moves import collinear_clusters
from sbmtl.inference.gibbs.sampler import Sampler
from sbmtl.inference.gibbs.sweep import sweep
from sbmtl.inference.gibbs.task_covariance import task_covariance_matrix
from sbmtl.inference.numerics.backend import JAX
from sbmtl.inference.posterior.fit import InitialValues
from sbmtl.inference.posterior.prior_draws import draw_prior
from sbmtl.models._arrays import correlation_of
from sbmtl.models.priors import BUILT_IN

GIBBS = pytest.param("gibbs", marks=pytest.mark.slow)
# ARD is improper, and the sampler refuses R2D2.
PROPER_PRIORS = [
    prior_class() for name, prior_class in BUILT_IN.items() if name not in ("ard", "r2d2")
]


def sampler_without_data(problem):
    """Make a sampler whose features are zero, and which has a single row of residuals."""
    initial_values = InitialValues(
        weights=np.zeros((3, 4)), noise=1e-4 * np.eye(3), parameters=np.zeros((0, 3))
    )
    sampler = Sampler.of(problem, initial_values)
    features = RotatedFeatures(np.zeros((3, 3)), problem.layout)
    no_response = Response(*map(np.zeros_like, sampler.data.response))
    return dataclasses.replace(
        sampler,
        components=sampler.components._replace(features=features.matrix),
        features=features,
        clusters=collinear_clusters(features),
        data=sampler.data._replace(response=no_response, intercept_norms=np.zeros(1)),
        noise_sampler=sampler.noise_sampler._replace(
            n_rows=1, counts=np.ones(3), floor=np.zeros(3)
        ),
    )


def prior_statistics(weights, noise_covariance, task_covariance):
    """Summarise one draw or many. Sizes are clipped to what the sampler's grid resolves."""
    log_sizes = np.log(np.abs(weights[..., 0]).clip(1e-3, 10))
    return np.stack(
        [
            log_sizes[..., 0],
            log_sizes[..., 1],
            (np.abs(weights) > 1e-3).sum((-2, -1)),
            np.abs(correlation_of(noise_covariance)[..., 0, 1]),
            np.abs(correlation_of(task_covariance)[..., 0, 1]),
        ]
    )


def statistics_of_state(hierarchy, state):
    weights = np.zeros((3, 3))
    weights[:, state.effects.columns] = state.effects.weights
    task_covariance = task_covariance_matrix(hierarchy, state.task_covariance, state.noise.matrix)
    return prior_statistics(weights, state.noise.matrix, task_covariance)


@pytest.mark.full
@pytest.mark.parametrize(
    "prior",
    [*PROPER_PRIORS, LogNormal()],
    ids=repr,
)
def test_the_sampler_and_the_program_draw_the_same_prior(prior):
    """A sampler that is given fresh residuals from its own Ψ before each sweep draws its prior."""
    rng = np.random.default_rng(0)
    model = Model(prior, rank=1, task_specific=True)
    data = simulate(40, 3, 3, 1)
    problem = make_problem(model, read_source(model, data.X, data.Y))
    weights, noise_roots, sites = draw_prior(problem.hierarchy, rng, (20_000,))
    by_program = prior_statistics(
        weights[..., :-1], noise_roots @ noise_roots.mT, sites["task_covariance"]
    )

    by_sampler = []
    with JAX.running(0):
        sampler = sampler_without_data(problem)
        draw = sampler.start(from_fit=False)
        for _ in range(1600):
            residuals = draw.noise_root @ rng.normal(size=3)
            one_row = sampler.data._replace(target_products=np.outer(residuals, residuals))
            draw = sweep(rng, dataclasses.replace(sampler, data=one_row), draw)
            by_sampler.append(statistics_of_state(sampler.hierarchy, draw.state))

    batch_means = np.reshape(by_sampler[100:], (15, 100, -1)).mean(1)
    standard_error = np.hypot(stats.sem(batch_means), stats.sem(by_program, 1))
    assert (standard_error < 0.2 * by_program.std(1)).all()
    assert (np.abs(batch_means.mean(0) - by_program.mean(1)) < 4 * standard_error).all()


@pytest.mark.full
def test_prior_checks_of_a_spike_and_slab_expect_few_and_detectable_effects():
    data = simulate(100, 200, 3, 3, r_squared=0.8)
    posterior = sbmtl.fit_gibbs(Model(priors.SpikeAndSlab()), data.X, data.Y)
    prior = posterior.to_arviz(prior=True)["prior"]
    assert prior["inclusion"].median() == pytest.approx(1 / 200, rel=0.4)
    detectable_variance = 10 / 100 / 3**0.5  # 10/(N√P)
    assert prior["prior_scale"].min() >= detectable_variance**0.5


@pytest.mark.parametrize("method", ["ep", "vi", GIBBS, NUTS])
def test_every_method_allows_for_shared_noise_by_default(method):
    data = simulate(150, 6, 3, 2, noise_correlation=0.7)
    options = {"target_accept": 0.97} if method == "nuts" else {}
    default_noise = Model(priors.ARD()).noise
    posterior = fit(method, data.X, data.Y, noise=default_noise, options=options)
    assert posterior.model.noise == "correlated"
    assert_allclose(posterior.noise_covariance, 0.7 + 0.3 * np.eye(3), atol=0.2)


def test_auto_is_per_task_where_a_method_cannot_correlate_the_noise():
    X, Y = simulate(40, 6, 3, 2)[:2]
    model = Model(priors.StudentT())
    with_missing = np.where(Y > 2, np.nan, Y)
    assert sbmtl.fit_vi(model, X, with_missing, guide="joint").model.noise == "per_task"
    assert sbmtl.fit_vi(model, X, with_missing).model.noise == "correlated"
    assert sbmtl.fit_ep(model, X, with_missing).model.noise == "correlated"

    for_labels = dataclasses.replace(model, likelihood="probit")
    assert sbmtl.fit_vi(for_labels, X, Y > 0, guide="paper").model.noise == "per_task"
    assert sbmtl.fit_vi(for_labels, X, Y > 0, tol=1e-4).model.noise == "correlated"

    for variance, noise in [(0.5, "shared"), ([1, 2, 3], "per_task"), (np.eye(3), "correlated")]:
        with_fixed_noise = dataclasses.replace(model, noise_variance=variance)
        assert sbmtl.fit_ep(with_fixed_noise, X, Y).model.noise == noise


@pytest.mark.parametrize("measurement_error", [0, 0.02], ids=["duplicates", "replicates"])
@pytest.mark.parametrize("method", ["ep", pytest.param("gibbs", marks=pytest.mark.full)])
def test_a_target_that_is_given_twice_keeps_its_signal(method, measurement_error):
    rng = np.random.default_rng(7)
    true_weights = np.pad([0.7, -0.7, 0.7], (0, 117))

    def relative_error(X, targets, seed):
        estimator = SparseMultiTaskRegressor(method=method, random_state=seed).fit(X, targets)
        weights = np.atleast_2d(estimator.coef_)[0]
        return ((weights - true_weights) ** 2).sum() / (true_weights**2).sum()

    errors_given_twice = []
    errors_given_once = []
    for seed in range(6 if method == "ep" else 2):
        X = rng.normal(size=(100, 120))
        y = X @ true_weights + rng.normal(size=100)
        twice = y[:, None] + measurement_error * rng.normal(size=(100, 2))
        errors_given_twice.append(relative_error(X, twice, seed))
        errors_given_once.append(relative_error(X, y, seed))
    assert np.mean(errors_given_twice) < np.mean(errors_given_once) + 0.05


@pytest.mark.full
@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(0, marks=pytest.mark.slow),
        *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 8)),
    ],
)
def test_the_sampler_keeps_its_causes_when_a_target_is_given_twice(seed):
    data = simulate(100, 120, 3, 4, r_squared=0.35, seed=seed)
    estimator = SparseMultiTaskRegressor(method="gibbs", random_state=seed)

    def mean_pip_of_causes(tasks):
        return estimator.fit(data.X, data.Y[:, tasks]).pip_[data.active].mean()

    assert mean_pip_of_causes([0, 1, 2, 0]) > mean_pip_of_causes([0, 1, 2]) - 0.15


@pytest.mark.parametrize("seed", [0, 1])
def test_ep_finds_the_features_with_more_tasks_than_rows(seed):
    data = simulate(60, 200, 150, 10, r_squared=0.7, seed=seed, n_test=10)
    is_selected = SparseMultiTaskRegressor().fit(data.X, data.Y).support_
    assert is_selected[data.active].sum() >= 9
    assert not is_selected[~data.active].any()
