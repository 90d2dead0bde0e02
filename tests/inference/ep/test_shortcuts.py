"""The shortcuts that save a large fit time give the answers of the plain arithmetic."""

import collections
import dataclasses

import numpy as np
import pytest
from helpers import without_selection
from numpy.testing import assert_allclose

import sbmtl
from sbmtl import Model, priors
from sbmtl.datasets import simulate
from sbmtl.inference.choose_terms.reading import read_source
from sbmtl.inference.ep import tuning
from sbmtl.inference.ep.fit import make_ep_problem, run
from sbmtl.inference.numerics.backend import NUMPY
from sbmtl.inference.numerics.design import GramDesign, RowDesign

MODEL = Model(priors.VarianceGamma(), noise="per_task")


@pytest.fixture
def decompositions(monkeypatch):
    """Let small problems take the shortcuts, and count the eigendecompositions by their dtype.

    Selection is skipped, so that every result and every decomposition is EP's.
    """
    monkeypatch.setattr("sbmtl.inference.pipeline.select", without_selection)
    monkeypatch.setattr(tuning, "MIN_SIZE_FOR_SHORTCUTS", 1)
    counts = collections.Counter()
    for design in GramDesign, RowDesign:

        def decompose(self, roots, uncounted=design.decompose):
            counts[roots[0].dtype.name] += 1
            return uncounted(self, roots)

        monkeypatch.setattr(design, "decompose", decompose)
    return counts


def fit_without_shortcuts(X, Y, model=MODEL, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuning, "MIN_SIZE_FOR_SHORTCUTS", np.inf)
        return sbmtl.fit_ep(model, X, Y, **options)


def distance(posterior, reference):
    """Give the distance between two posterior means, in the reference's standard deviations."""
    return np.sqrt(((posterior.coef - reference.coef) ** 2).sum() / (reference.coef_std**2).sum())


@pytest.mark.parametrize("missing", [0.0, 0.2])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((120, 400), "float32"), ((300, 80), "float64")], ids=["wide", "tall"]
)
def test_shortcuts_save_decompositions_and_keep_the_fixed_point(
    shape, dtype, missing, decompositions
):
    X, Y = simulate(*shape, 4, 8, feature_correlation=0.7, missing=missing)[:2]
    quick = sbmtl.fit_ep(MODEL, X, Y)
    assert decompositions.total() < quick.n_iter
    assert set(decompositions) == {dtype}

    exact = fit_without_shortcuts(X, Y, tol=1e-7)
    assert distance(quick, exact) < 0.05
    _, std = quick.predict(X, return_std=True)
    _, plain_std = fit_without_shortcuts(X, Y).predict(X, return_std=True)
    assert_allclose(std, plain_std, rtol=0.01)
    assert distance(sbmtl.fit_ep(MODEL, X, Y, tol=1e-7), exact) < 1e-4


def test_little_noise_is_fitted_in_float64(decompositions):
    X, Y = simulate(120, 400, 4, 8, r_squared=0.99999)[:2]
    quick = sbmtl.fit_ep(MODEL, X, Y)
    assert decompositions["float64"]
    assert distance(quick, fit_without_shortcuts(X, Y)) < 0.2


@pytest.mark.parametrize("missing", [0.0, 0.2])
@pytest.mark.parametrize(("min_size", "error"), [(np.inf, 1e-10), (1, 1e-3)])
def test_fitted_values_from_the_spectrum_are_those_of_the_weights(
    min_size, error, missing, monkeypatch
):
    monkeypatch.setattr(tuning, "MIN_SIZE_FOR_SHORTCUTS", min_size)
    X, Y = simulate(120, 400, 4, 8, noise_correlation=0.6, missing=missing)[:2]
    model = dataclasses.replace(MODEL, noise="correlated")
    problem = make_ep_problem(model, read_source(model, X, Y))
    _, result = run(problem, NUMPY, max_iter=100, tol=1e-3, progress=False)
    fits = result.iterate.linear.fits
    expected = fits.weights @ problem.data.design.matrix.T
    assert_allclose(fits.response.of_features, expected, atol=error)


def test_a_task_specific_effect_is_found_in_float32(decompositions):
    X, Y = simulate(120, 400, 4, 4)[:2]
    Y[:, 1] += 5 * X[:, 7]
    model = dataclasses.replace(MODEL, task_specific=True)
    quick = sbmtl.fit_ep(model, X, Y)
    assert set(decompositions) == {"float32"}
    assert quick.lfsr[1, 7] < 1e-6
    assert quick.lfsr[0, 7] > 0.9

    exact = fit_without_shortcuts(X, Y, model)
    assert distance(quick, exact) < 0.05
    assert_allclose(quick.coef_std[1, 7], exact.coef_std[1, 7], rtol=0.01)


@pytest.mark.parametrize("backend", ["numpy", pytest.param("jax", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("noise", "missing"), [("per_task", 0.1), ("correlated", 0)])
def test_pooled_tasks_need_no_eigenvectors(noise, missing, backend, monkeypatch):
    X, Y = simulate(80, 12, 24, 3, missing=missing, noise_correlation=0.4)[:2]
    model = dataclasses.replace(MODEL, rank=2, noise=noise, task_specific=True)
    with_all = sbmtl.fit_ep(model, X, Y)
    monkeypatch.setattr(tuning, "MIN_SIZE_FOR_SHORTCUTS", 13)
    with_leading = sbmtl.fit_ep(model, X, Y, backend=backend)
    for name in "coef", "coef_std", "lfsr":
        assert_allclose(getattr(with_leading, name), getattr(with_all, name), atol=1e-7)
    assert_allclose(
        with_leading.predict(X, return_std=True), with_all.predict(X, return_std=True), atol=1e-7
    )


@pytest.mark.full
def test_a_prior_that_is_still_becoming_sparse_is_not_taken_to_oscillate():
    """Least squares on the five true features alone would have an error of 6/200."""
    data = simulate(200, 8000, 20, 5, feature_correlation=0.7)
    posterior = sbmtl.fit_ep(MODEL, data.X, data.Y)
    assert not posterior.notices
    assert data.signal_error(posterior.predict(data.X_test)) < 1.3 * 6 / 200


def test_a_dear_decomposition_is_kept_for_longer_and_gives_the_same_intervals(
    decompositions, monkeypatch
):
    X, Y = simulate(300, 80, 4, 8, feature_correlation=0.7)[:2]
    strict = sbmtl.fit_ep(MODEL, X, Y)
    n_strict = decompositions.total()
    monkeypatch.setattr(tuning, "MIN_SIZE_FOR_LOOSE_DRIFT", 1)
    loose = sbmtl.fit_ep(MODEL, X, Y)
    assert (decompositions.total() - n_strict) / loose.n_iter < n_strict / strict.n_iter
    assert distance(loose, strict) < 0.05
    assert_allclose(*(fit.predict(X, return_std=True)[1] for fit in (loose, strict)), rtol=0.01)
