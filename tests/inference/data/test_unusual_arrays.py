"""Rows are read correctly in compact dtypes, with large offsets, from R, and on a device."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sbmtl
from sbmtl import Model, priors
from sbmtl.datasets import simulate
from sbmtl.inference.choose_terms.reading import read_source
from sbmtl.inference.data.correlations import correlations
from sbmtl.inference.numerics import backend as backends

MODEL = Model(priors.VarianceGamma(), noise="per_task")
# These are the bits of R's NA, which is a signalling NaN. Arithmetic on it gives a warning.
NA_OF_R = np.uint64(0x7FF00000000007A2)


@pytest.mark.parametrize("shape", [(30, 60), (60, 8)], ids=["wide", "tall"])
def test_small_integers_are_read_as_they_are_and_never_written_to(shape):
    rng = np.random.default_rng(0)
    X = rng.integers(3, size=shape, dtype=np.uint8)
    X[:, 1] = X[:, 0]
    X[:, 2] = 1
    Y = X[:, :2] + rng.normal(size=(len(X), 2))
    floats = X.astype(float)
    floats.flags.writeable = False
    assert read_source(MODEL, X, Y).whole.features.dtype == np.uint8
    assert_array_equal(sbmtl.fit_ep(MODEL, X, Y).coef, sbmtl.fit_ep(MODEL, floats, Y).coef)

    # Feature 2 is constant, so its correlations are zero.
    sample_weights = rng.integers(1, 4, len(X))
    computed = correlations(read_source(MODEL, X, Y, sample_weights), np.array([0, 2, 5]))
    repeated_rows = np.delete(floats, 2, axis=1).repeat(sample_weights, axis=0)
    expected = np.corrcoef(repeated_rows.T)[[0, 4]]
    assert_allclose(np.delete(computed[[0, 2]], 2, axis=1), expected, atol=1e-12)
    assert not computed[1].any()


def test_correlations_survive_a_large_offset():
    X, Y = simulate(30, 60, 2, 2, feature_correlation=0.7)[:2]
    computed = correlations(read_source(MODEL, X + 1e9, Y), np.arange(3))
    assert_allclose(computed, np.corrcoef(X.T)[:3], atol=1e-5)


def test_the_missing_value_of_r_is_missing_like_any_nan():
    X, Y = simulate(40, 6, 3, 2, missing=0.2)[:2]
    from_r = np.where(np.isnan(Y), NA_OF_R, Y.view(np.uint64)).view(float)
    assert_array_equal(sbmtl.fit_ep(MODEL, X, from_r).coef, sbmtl.fit_ep(MODEL, X, Y).coef)


@pytest.mark.parametrize("shape", [(30, 60), (600, 8)], ids=["wide", "tall"])
def test_rows_summarised_on_a_device_have_their_moments(shape, monkeypatch):
    """Every problem is made to take the path of a GPU, on whatever device JAX has."""
    monkeypatch.setattr(backends, "has_gpu", lambda: True)
    monkeypatch.setattr(backends, "_WORK_THAT_REPAYS_A_GPU", 0)
    monkeypatch.setattr("sbmtl.inference.data.rows._CHUNK_VALUES", 1)
    n_rows, n_features = shape
    X, Y = simulate(n_rows, n_features, 3, 2, missing=0.2)[:2]
    summary = read_source(MODEL, X + 1e6, Y, may_use_gpu=True).summary

    values = np.hstack([X + 1e6, Y])
    assert_array_equal(summary.n_missing, np.isnan(values).sum(0))
    assert_allclose(summary.columns.variance, np.nanvar(values, 0), rtol=1e-8)
    assert_array_equal(summary.columns.high, np.nanmax(values, 0))
    if n_rows > n_features:
        assert type(summary.scatter) is np.ndarray
        covariance = summary.scatter[:n_features, :n_features] / n_rows
        assert_allclose(covariance, np.cov(X.T, ddof=0), atol=1e-8)
