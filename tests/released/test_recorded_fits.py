"""A spread of fits gives what was recorded, to within the stopping rule."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from recording import FITS, fit_results, recorded

EP_TOLERANCE = 1e-3  # the default ``tol``


def assert_same_results(found, expected, tolerance):
    """Each quantity to within this share of its largest entry."""
    for key in ("noise", "notices"):
        assert_array_equal(found[key], expected[key])
    for key in set(expected) - {"noise", "notices", "n_iter"}:
        size = np.abs(expected[key]).max()
        assert_allclose(found[key], expected[key], rtol=0, atol=tolerance * size, err_msg=key)


@pytest.mark.parametrize("name", FITS)
def test_recorded_fit_is_reproduced(name):
    assert_same_results(fit_results(name), recorded("fits.npz", name), EP_TOLERANCE)
