"""Shrinking a sample covariance brings its correlations nearer to the truth."""

import numpy as np
from numpy.testing import assert_allclose

from sbmtl.inference.data.regression import shrink_correlation


def test_shrinkage_removes_chance_correlations_and_keeps_a_factor():
    rng = np.random.default_rng(0)
    pairs = np.triu_indices(20, 1)
    independent = rng.normal(size=(60, 20))
    with_factor = independent + rng.normal(size=(60, 1))

    for rows, truth, max_error_ratio in [(independent, 0.0, 0.05), (with_factor, 0.5, 0.8)]:
        sample = np.cov((rows * np.arange(1, 21)).T)
        shrunk = shrink_correlation(sample, 59)
        assert_allclose(np.diag(shrunk), np.diag(sample))

        std = np.sqrt(np.diag(sample))
        errors_before = (sample / np.outer(std, std))[pairs] - truth
        errors_after = (shrunk / np.outer(std, std))[pairs] - truth
        assert abs(errors_after.mean()) < 0.02
        assert np.mean(errors_after**2) < max_error_ratio * np.mean(errors_before**2)
