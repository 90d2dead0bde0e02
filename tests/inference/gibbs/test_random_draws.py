"""These tests check the sampler's elementary random draws."""

import numpy as np
import pytest
from scipy import stats

from sbmtl.inference.gibbs.random_draws import truncated_normal


@pytest.mark.parametrize(
    ("low", "high"), [(-1, 0.5), (0, np.inf), (-np.inf, -50), (40, 40.1), (-np.inf, np.inf)]
)
def test_a_truncated_normal_has_the_right_distribution_however_far_out(low, high):
    rng = np.random.default_rng(0)
    draws = truncated_normal(rng, np.full(4000, low, float), np.full(4000, high, float))
    assert stats.kstest(draws, stats.truncnorm(low, high).cdf).pvalue > 0.01
