"""These tests give the Newton search and Anderson acceleration problems with known answers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from sbmtl.inference.numerics.newton import maximize
from sbmtl.inference.variational.paper.acceleration import extrapolate

CURVATURE = np.array([[40.0, 15.0], [15.0, 10.0]])
PEAK = np.array([0.5, -1.0])
# Holding the first coordinate 0.4 below the peak moves the best second coordinate by 0.4 · 15/10.
BEST_ON_THE_BOUND = [0.1, -1 + 0.4 * 1.5]


def quadratic(points):
    return -(((points - PEAK) @ CURVATURE) * (points - PEAK)).sum(-1)


@pytest.mark.parametrize(("upper_bound", "expected"), [(5.0, PEAK), (0.1, BEST_ON_THE_BOUND)])
def test_search_finds_the_peak_or_the_best_point_on_a_bound(upper_bound, expected):
    bounds = np.array([[-5.0, -5.0], [upper_bound, 5.0]])
    start = np.array([-2.0, 3.0])
    assert_allclose(maximize(quadratic, start, bounds), expected, atol=1e-4)


def test_anderson_finds_a_linear_fixed_point_in_three_dimensions_in_four_steps():
    slope = np.array([[0.99, 0.0, 0.0], [0.2, 0.5, 0.1], [0.0, -0.3, -0.9]])
    shift = np.array([1.0, 2.0, 3.0])
    point = np.zeros(3)
    history = None
    for _ in range(4):
        image = slope @ point + shift
        history, move = extrapolate(history, image, image - point, depth=5)
        point = image + move
    fixed_point = np.linalg.solve(np.eye(3) - slope, shift)
    assert_allclose(point, fixed_point, rtol=1e-3)
