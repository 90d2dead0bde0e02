"""One declaration is one posterior, whichever method fits it."""

import dataclasses

import numpy as np
import pytest
from helpers import NUTS, LogNormal, fit, mostly_full
from numpy.testing import assert_allclose
from scipy import stats

import sbmtl
from sbmtl import Model, SparseMultiTaskRegressor, priors
from sbmtl.datasets import simulate
from sbmtl.inference.choose_terms.reading import read_source
from sbmtl.inference.conditionals.group_features import Features
from sbmtl.inference.data.problem import make_problem
from sbmtl.inference.gibbs.covariances import task_matrix
from sbmtl.inference.gibbs.sweep import Sampler
from sbmtl.inference.numerics.backend import JAX
from sbmtl.inference.posterior.fit import InitialValues
from sbmtl.inference.posterior.prior_draws import draw_prior
from sbmtl.models._arrays import correlation_of
from sbmtl.models.priors import BUILT_IN

GIBBS = pytest.param("gibbs", marks=pytest.mark.slow)
PROPER = [variant() for name, variant in BUILT_IN.items() if name not in ("ard", "r2d2")]


def sampler_without_data(problem):
    """With features of zero, and one row that says next to nothing, its chain draws the prior."""
    sampler = Sampler.of(
        problem, InitialValues(np.zeros((3, 4)), 1e-4 * np.eye(3), np.zeros((0, 3)))
    )
    axes, response = sampler.axes._replace(features=np.zeros((3, 3))), sampler.data.response
    updates = sampler.updates.of(sampler.updates.prior, Features(axes.features, problem.layout))
    data = sampler.data._replace(
        response=type(response)(*map(np.zeros_like, response)),
        intercept_norms=np.zeros(1),
    )
    one_row = sampler.noise_prior._replace(counts=np.ones(3), floor=np.zeros(3))
    return dataclasses.replace(sampler, axes=axes, updates=updates, data=data, noise_prior=one_row)


def prior_summaries(W, psi, sigma):
    """Sizes are clipped to the range that the sampler's grid of variances resolves."""
    sizes = np.abs(W[..., 0]).clip(1e-3, 10)
    correlations = [correlation_of(matrix)[..., 0, 1] for matrix in (psi, sigma)]
    n_clear = (np.abs(W) > 1e-3).sum((-2, -1))
    return np.stack([*np.log(sizes).T[:2], n_clear, *np.abs(correlations)])


@pytest.mark.slow
@pytest.mark.parametrize(
    "prior",
    mostly_full([*PROPER, LogNormal()], ["GIG()", "SpikeAndSlab()", "LogNormal()"]),
    ids=repr,
)
def test_the_sampler_and_the_program_draw_the_same_prior(prior):
    """A sampler that is given fresh residuals from its own Ψ before each sweep draws its prior."""
    rng, model = np.random.default_rng(0), Model(prior, rank=1, task_specific=True)
    problem = make_problem(model, read_source(model, *simulate(40, 3, 3, 1)[:2]))
    W, root, sites = draw_prior(problem.hierarchy, rng, (20_000,))
    expected = prior_summaries(W[..., :-1], root @ root.mT, sites["task_covariance"])
    found = []
    with JAX.running(0):
        sampler = sampler_without_data(problem)
        draw = sampler.start(from_guess=False)
        for _ in range(1600):
            row = draw.noise_root @ rng.normal(size=3)
            data = sampler.data._replace(target_products=np.outer(row, row))
            draw = dataclasses.replace(sampler, data=data).sweep(rng, draw)
            (*_, columns, weights), psi, W = (
                draw.state.effects,
                draw.state.noise.matrix,
                np.zeros((3, 3)),
            )
            W[:, columns] = weights
            sigma = task_matrix(sampler.hierarchy, draw.state.task_covariance, psi)
            found.append(prior_summaries(W, psi, sigma))
    batches = np.reshape(found[100:], (15, 100, -1)).mean(1)
    error = np.hypot(stats.sem(batches), stats.sem(expected, 1))
    assert (error < 0.2 * expected.std(1)).all()
    assert (np.abs(batches.mean(0) - expected.mean(1)) < 4 * error).all()


@pytest.mark.slow
def test_prior_checks_of_a_spike_and_slab_expect_few_and_detectable_effects():
    X, Y = simulate(100, 200, 3, 3, r_squared=0.8)[:2]
    posterior = sbmtl.fit_gibbs(Model(priors.SpikeAndSlab()), X, Y)
    prior = posterior.to_arviz(prior=True)["prior"]
    assert prior["inclusion"].median() == pytest.approx(1 / 200, rel=0.4)
    assert prior["prior_scale"].min() >= (10 / 100 / 3**0.5) ** 0.5


@pytest.mark.parametrize("method", ["ep", "vi", GIBBS, NUTS])
def test_every_method_allows_for_shared_noise_by_default(method):
    X, Y = simulate(150, 6, 3, 2, noise_correlation=0.7)[:2]
    options = {"target_accept": 0.97} if method == "nuts" else {}
    posterior = fit(method, X, Y, noise=Model(priors.ARD()).noise, options=options)
    assert posterior.model.noise == "correlated"
    assert_allclose(posterior.noise_covariance, 0.7 + 0.3 * np.eye(3), atol=0.2)


def test_auto_is_per_task_where_a_method_cannot_correlate_the_noise():
    X, Y = simulate(40, 6, 3, 2)[:2]
    model, missing = Model(priors.StudentT()), np.where(Y > 2, np.nan, Y)
    assert sbmtl.fit_vi(model, X, missing, guide="joint").model.noise == "per_task"
    assert sbmtl.fit_vi(model, X, missing).model.noise == "correlated"
    assert sbmtl.fit_ep(model, X, missing).model.noise == "correlated"
    assert (
        sbmtl.fit_vi(dataclasses.replace(model, likelihood="probit"), X, Y > 0).model.noise
        == "per_task"
    )
    for fixed, noise in [(0.5, "shared"), ([1, 2, 3], "per_task"), (np.eye(3), "correlated")]:
        assert (
            sbmtl.fit_ep(dataclasses.replace(model, noise_variance=fixed), X, Y).model.noise
            == noise
        )


@pytest.mark.parametrize("error", [0, 0.02], ids=["duplicates", "replicates"])
@pytest.mark.parametrize("method", ["ep", pytest.param("gibbs", marks=pytest.mark.full)])
def test_a_target_that_is_given_twice_keeps_its_signal(method, error):
    rng, missed = np.random.default_rng(7), []
    for seed in range(6 if method == "ep" else 2):
        X, coef = rng.normal(size=(100, 120)), np.pad([0.7, -0.7, 0.7], (0, 117))
        y = X @ coef + rng.normal(size=100)
        twice = y[:, None] + error * rng.normal(size=(100, 2))
        estimator = SparseMultiTaskRegressor(method=method, random_state=seed)
        weights = [np.atleast_2d(estimator.fit(X, Y).coef_)[0] for Y in (twice, y)]
        missed.append(((weights - coef) ** 2).sum(1) / (coef @ coef))
    both, alone = np.mean(missed, 0)
    assert both < alone + 0.05


@pytest.mark.full
@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(0, marks=pytest.mark.slow),
        *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 8)),
    ],
)
def test_the_sampler_keeps_its_causes_when_a_target_is_given_twice(seed):
    truth = simulate(100, 120, 3, 4, r_squared=0.35, seed=seed)
    estimator = SparseMultiTaskRegressor(method="gibbs", random_state=seed)
    once, twice = (
        estimator.fit(truth.X, truth.Y[:, tasks]).pip_[truth.active].mean()
        for tasks in ([0, 1, 2], [0, 1, 2, 0])
    )
    assert twice > once - 0.15


@pytest.mark.parametrize("seed", [0, 1])
def test_ep_finds_the_features_with_more_tasks_than_rows(seed):
    truth = simulate(60, 200, 150, 10, r_squared=0.7, seed=seed, n_test=10)
    selected = SparseMultiTaskRegressor().fit(truth.X, truth.Y).support_
    assert selected[truth.active].sum() >= 9
    assert not selected[~truth.active].any()
