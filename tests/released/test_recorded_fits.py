"""A spread of fits gives what was recorded, to within the stopping rule, on either backend."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from recording import FITS, fit_results, recorded

EP_TOLERANCE = 1e-3  # the default ``tol``
TIED = "ep: fixed task covariance"
ON_JAX_QUICKLY = ("ep: mixed",)


def about_the_run(notices):
    """Those that only say how a declaration was read have tests of their own."""
    return [n for n in notices if not re.search("Ω_i = I|given rank|its γ|hold_scale|ARD's", n)]


def assert_same_results(found, expected, tolerance):
    """Each quantity to within this share of its largest entry."""
    assert_array_equal(found["noise"], expected["noise"])
    assert about_the_run(found["notices"]) == about_the_run(expected["notices"])
    for key in set(expected) - {"noise", "notices", "n_iter"}:
        size = np.abs(expected[key]).max()
        assert_allclose(found[key], expected[key], rtol=0, atol=tolerance * size, err_msg=key)


def cases(names, is_quick):
    return [pytest.param(n, marks=[] if is_quick(n) else [pytest.mark.slow]) for n in names]


@pytest.mark.parametrize("name", cases([n for n in FITS if n != TIED], lambda n: n[:2] == "ep"))
def test_recorded_fit_is_reproduced(name):
    assert_same_results(fit_results(name), recorded("fits.npz", name), EP_TOLERANCE)


def test_tasks_of_equal_variance_give_one_answer():
    """This Σ has a repeated eigenvalue. The release that made the record let rounding choose the
    rotation, and a change of 10⁻¹³ in Y moved its own results by up to 6%. Its notice of a restart
    came from the same cause.
    """
    assert_same_results(fit_results(TIED), recorded("fits.npz", TIED) | {"notices": []}, 0.06)
    fit, truth, model, _ = FITS[TIED]
    first, second = (fit(model, truth.X, truth.Y * factor) for factor in (1, 1 + 1e-13))
    assert_allclose(first.lfsr, second.lfsr, atol=1e-7)


@pytest.mark.parametrize(
    "name", cases([n for n in FITS if n[:2] == "ep"], ON_JAX_QUICKLY.__contains__)
)
def test_numpy_and_jax_agree(name):
    on_numpy, on_jax = (fit_results(name, backend=backend) for backend in ("numpy", "jax"))
    assert on_jax["n_iter"] == on_numpy["n_iter"]
    assert_same_results(on_jax, on_numpy, 1e-6)
