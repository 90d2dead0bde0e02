"""These tests check how long the chains run, which draws they store, and how they fail."""

import dataclasses
from unittest import mock

import numpy as np
import pytest
from helpers import linked_problem, tasks_by_credible_set
from numpy.testing import assert_allclose
from numpyro.diagnostics import effective_sample_size
from scenarios import Scenario, simulate
from sklearn.exceptions import ConvergenceWarning

import sbmtl
from sbmtl import priors
from sbmtl.inference import memory
from sbmtl.inference.choose_terms.reading import read_source
from sbmtl.inference.data.problem import make_problem
from sbmtl.inference.gibbs import chains, tuning
from sbmtl.inference.gibbs.latent import LatentTargets
from sbmtl.inference.gibbs.run import plan
from sbmtl.inference.public import fit_of

X, Y = linked_problem()
MODEL = sbmtl.Model(priors.SpikeAndSlab(), task_specific=True, noise="per_task")
WITH_BACKGROUND = dataclasses.replace(MODEL, background=True)

may_not_converge = pytest.mark.filterwarnings("ignore:The Gibbs sampler did not converge")


@pytest.mark.full
@may_not_converge
@pytest.mark.parametrize(("max_stored_weights", "n_stored"), [(1e9, 220), (1, 55)])
def test_draws_with_a_background_are_whole_weights_even_if_thinned(
    max_stored_weights, n_stored, monkeypatch, tmp_path
):
    monkeypatch.setattr(tuning, "MAX_STORED_WEIGHTS", max_stored_weights)
    monkeypatch.setattr(tuning, "CHAIN_LENGTHS", (100, 220))
    monkeypatch.setattr(tuning, "MAX_R_HAT", 1.0)  # The chains then never agree, and go on.
    targets = Y + X.to_numpy() @ np.random.default_rng(1).normal(0, 0.12, (40, 3))
    fit = sbmtl.fit_gibbs(WITH_BACKGROUND, X, targets, chains=2)
    fit.save(tmp_path / "model.nc", row_level=True)
    loaded = sbmtl.load(tmp_path / "model.nc")
    draws = loaded.to_arviz(X, targets, draws=2 * fit.n_iter)["posterior"]

    assert fit.n_iter == 220
    assert draws.sizes["draw"] == n_stored
    assert_allclose(draws["W"].mean(("chain", "draw")), fit.coef, atol=1e-9)
    assert (draws["W"] != 0).all()
    assert (draws["background_variance"] > 0).all()
    assert set(tasks_by_credible_set(fit)) >= {frozenset({"f0", "f1", "f2"}), frozenset({"f9"})}


@may_not_converge
def test_draws_are_thinned_as_planned_even_if_only_one_length_fits_in_memory(monkeypatch):
    monkeypatch.setattr(tuning, "MAX_STORED_WEIGHTS", 1)
    monkeypatch.setattr(tuning, "MIN_DRAWS_TO_THIN", 10)
    monkeypatch.setattr(tuning, "CHAIN_LENGTHS", (16,))
    fit = sbmtl.fit_gibbs(WITH_BACKGROUND, X, Y, chains=1, warmup=0)
    assert fit.n_iter == 16
    assert fit.to_arviz()["posterior"].sizes["draw"] == 8


@pytest.mark.slow
def test_on_tall_data_the_chains_agree_at_once_and_shrink_the_null_weights():
    rng = np.random.default_rng(0)
    n_rows = 20_000
    features = rng.normal(size=(n_rows, 20))
    signal = features[:, :3] @ rng.normal(size=(3, 3)) * [5, 1, 0.2]
    noise = rng.normal(size=(n_rows, 3)) + 0.6 * rng.normal(size=(n_rows, 1))
    model = dataclasses.replace(WITH_BACKGROUND, noise="correlated")
    fit = sbmtl.fit_gibbs(model, features, signal + noise, chains=2, draws=150)
    assert fit.converged
    assert_allclose(fit.noise_covariance, np.cov(noise.T), atol=0.02)
    least_squares_std = noise.std() / np.sqrt(n_rows)
    assert fit.coef_std[:, 3:].mean() < 0.5 * least_squares_std


@may_not_converge
def test_beside_a_random_effect_the_scale_of_the_slab_moves_from_the_first_sweeps():
    data = sbmtl.datasets.simulate(100, 150, 3, 3, seed=0)
    features = np.column_stack([data.X, np.arange(100) % 10])
    model = sbmtl.Model(priors.SpikeAndSlab(), random_effects=[150])
    fit = sbmtl.fit_gibbs(model, features, data.Y, chains=2, warmup=0, draws=20)
    scales = fit_of(fit).scales.sites["default_scale"]
    assert (scales.std(1) > 1e-3).all()


@pytest.mark.full
@may_not_converge
def test_drawing_the_latent_scale_helps_the_background_to_mix(monkeypatch):
    data = simulate(Scenario("ordinal", "wide", targets="missing"), seed=0)
    model = dataclasses.replace(WITH_BACKGROUND, likelihood="ordinal")

    def effective_draws():
        fit = sbmtl.fit_gibbs(model, data.X, data.Y, draws=400)
        return effective_sample_size(np.log(fit_of(fit).scales.sites["background_variance"]))

    with_step = effective_draws()
    monkeypatch.setattr(LatentTargets, "have_free_scale", lambda self: False)
    assert with_step > 2 * effective_draws()


def test_chains_that_disagree_warn():
    """The features are smooth spectra, and the effect needs many that are useless alone."""
    spectra = X.cumsum(axis=1).cumsum(axis=1).cumsum(axis=1)
    targets = Y.add(5 * X["f30"], axis=0)
    with pytest.warns(ConvergenceWarning, match="R-hat.*between the chains"):
        fit = sbmtl.fit_gibbs(MODEL, spectra, targets, chains=2, warmup=40, draws=100)
    assert not fit.converged


def test_draws_that_memory_cannot_hold_are_refused_or_not_planned(monkeypatch):
    problem = make_problem(MODEL, read_source(MODEL, X, Y))
    monkeypatch.setattr(memory, "_capacity", lambda: 250_000)
    assert [stage.n_draws for stage in plan(problem, chains=4, draws=None)] == [150, 220]
    with pytest.raises(MemoryError, match="Use fit_ep"):
        plan(problem, chains=4, draws=1000)


@pytest.mark.slow
@may_not_converge
def test_chains_in_other_processes_make_the_same_draws(monkeypatch):
    def fit():
        return sbmtl.fit_gibbs(MODEL, X, Y, chains=2, warmup=4, draws=8).coef

    in_this_process = fit()
    monkeypatch.setattr(chains, "MIN_SECONDS_FOR_PROCESSES", 0)
    monkeypatch.setattr(chains.joblib, "cpu_count", lambda: 2)
    monkeypatch.setattr(chains.joblib, "Parallel", mock.Mock(wraps=chains.joblib.Parallel))
    assert_allclose(fit(), in_this_process, rtol=1e-9, atol=1e-12)
    assert chains.joblib.Parallel.call_args.args == (2,)
