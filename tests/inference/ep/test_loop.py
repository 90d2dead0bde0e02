"""EP's loop counts its iterations, and stops for the reason that it reports."""

import itertools
import warnings

import numpy as np
import pytest
from ep_helpers import contrast_of_near_copies
from helpers import fit, small_problem
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning

import sbmtl
from sbmtl import SparseMultiTaskRegressor
from sbmtl.inference.ep.iteration import Iteration


def record_steps(monkeypatch, changes=()):
    """Give a list that collects each iteration's damping factor.

    The first iterations report the given changes, in place of their true ones.
    """
    dampings = []
    changes = iter(changes)
    step = Iteration.step

    def recorded_step(self, state, damping, shortcuts):
        dampings.append(damping)
        iterate = step(self, state, damping, shortcuts)
        return iterate._replace(change=next(changes, iterate.change))

    monkeypatch.setattr(Iteration, "step", recorded_step)
    return dampings


@pytest.mark.parametrize("max_iter", [3, 10, 30, 300])
def test_every_iteration_is_counted_and_within_max_iter(max_iter, monkeypatch):
    """These data need a second run."""
    steps = record_steps(monkeypatch)
    X, Y = contrast_of_near_copies(np.random.default_rng(42), 60, 20)
    with warnings.catch_warnings(record=True, action="always") as caught:
        regressor = SparseMultiTaskRegressor(max_iter=max_iter).fit(X, Y)
    assert regressor.n_iter_ == len(steps) <= max_iter
    has_warned = any(warning.category is ConvergenceWarning for warning in caught)
    assert regressor.converged_ != has_warned
    if regressor.converged_:
        assert np.abs(regressor.coef_[:, 0] - 10).max() < 2


def test_a_tighter_tolerance_gives_the_same_fit():
    X, Y = sbmtl.datasets.simulate(100, 500, 5, 10)[:2]
    tight = fit("ep", X, Y, options={"tol": 1e-7, "max_iter": 2000})
    assert_allclose(fit("ep", X, Y).coef, tight.coef, atol=0.02 * np.abs(tight.coef).max())


def test_iterates_whose_change_stalls_are_averaged(monkeypatch):
    record_steps(monkeypatch, itertools.repeat(0.5))
    status = fit("ep", *small_problem()[:2]).status
    assert status.reason == "averaged"
    assert "oscillate" in status.message


def test_an_iterate_that_converges_during_averaging_is_not_called_a_mean(monkeypatch):
    """The averaging begins after 24 of these iterations, and would take 20 more."""
    record_steps(monkeypatch, [0.5] * 30)
    status = fit("ep", *small_problem()[:2]).status
    assert (status.reason, status.n_iter, status.message) == ("converged", 31, None)


def test_a_divergence_starts_again_with_half_the_damping_factor(monkeypatch):
    X, Y, _ = small_problem()
    undisturbed = fit("ep", X, Y)
    dampings = record_steps(monkeypatch, [0.5, np.nan])
    restarted = fit("ep", X, Y)
    assert dampings[:3] == [0.75, 0.75, 0.375]
    assert_allclose(restarted.coef, undisturbed.coef, atol=0.02)
