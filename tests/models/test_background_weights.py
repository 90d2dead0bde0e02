"""Tests of how the background's variance is divided between the features."""

import numpy as np
from numpy.testing import assert_allclose

from sbmtl.models._background import background_weights


def test_duplicates_share_one_features_background():
    distinct_features = np.random.default_rng(0).normal(size=(2000, 4))
    X = distinct_features[:, [0, 0, 0, 0, 1, 2, 3]]
    expected = np.array([1, 1, 1, 1, 4, 4, 4]) * 7 / 16  # with a mean of 1
    for matrix, is_gram in [(X.T @ X, True), (X, False)]:
        weights = background_weights(matrix, is_gram=is_gram, sizes=np.ones(7, int), n_rows=2000)
        weights = weights / weights.mean()
        assert_allclose(weights, expected, rtol=0.02)
