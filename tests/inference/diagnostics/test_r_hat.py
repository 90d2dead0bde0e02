"""The split R-hat is that of ArviZ."""

import numpy as np
import pytest
from arviz_stats.base import array_stats

from sbmtl.inference.diagnostics.r_hat import largest_r_hat


def test_the_largest_r_hat_is_that_of_arviz():
    rng = np.random.default_rng(0)
    draws = rng.normal(size=(4, 50, 3)).cumsum(1) + rng.normal(size=(4, 1, 3))
    expected = array_stats.rhat(draws, chain_axis=0, draw_axis=1, method="split")
    assert largest_r_hat(draws) == pytest.approx(expected.max())
