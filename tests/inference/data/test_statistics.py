"""Merged statistics give the fit that their rows give."""

import numpy as np
import pytest
from helpers import fit, small_problem
from numpy.testing import assert_allclose

import sbmtl

X, Y, _ = small_problem(120)


def test_merged_statistics_are_exact_far_from_the_origin():
    weights = np.random.default_rng(0).random(120)
    merged = sum(
        sbmtl.Statistics.from_data(X[rows] + 1e8, Y[rows], sample_weight=weights[rows])
        for rows in [slice(0, 1), slice(1, 50), slice(50, 120)]
    )
    expected = np.cov(np.hstack([X, Y]).T, aweights=weights, ddof=0) * weights.sum()
    assert_allclose(merged.cross_products, expected, atol=1e-5)
    assert_allclose(merged.y_mean, np.average(Y, axis=0, weights=weights))
    with pytest.raises(ValueError, match="same columns"):
        merged.merge(sbmtl.Statistics.from_data(X[:, :2], Y))


def test_statistics_refuse_missing_targets():
    with pytest.raises(ValueError, match="complete targets"):
        sbmtl.Statistics.from_data(X, np.where(Y > 3, np.nan, Y))


@pytest.mark.parametrize("method", ["vi", "ep"])
def test_statistics_stand_in_for_the_rows(method):
    merged = sbmtl.Statistics.from_data(X[:70], Y[:70]) + sbmtl.Statistics.from_data(X[70:], Y[70:])
    assert_allclose(fit(method, merged, None).coef_std, fit(method, X, Y).coef_std, atol=1e-6)
