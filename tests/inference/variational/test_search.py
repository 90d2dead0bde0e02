"""The hyperparameter search and Anderson's acceleration, on problems with known answers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from sbmtl.inference.numerics.newton import maximize
from sbmtl.inference.variational.paper.acceleration import extrapolate

CURVATURE = np.array([[40.0, 15.0], [15.0, 10.0]])
PEAK = np.array([0.5, -1.0])


def quadratic(points):
    return -(((points - PEAK) @ CURVATURE) * (points - PEAK)).sum(-1)


@pytest.mark.parametrize(("highest", "expected"), [(5.0, PEAK), (0.1, [0.1, -1 + 0.4 * 1.5])])
def test_search_finds_the_peak_or_the_best_point_on_a_bound(highest, expected):
    bounds = np.array([[-5.0, -5.0], [highest, 5.0]])
    assert_allclose(maximize(quadratic, np.array([-2.0, 3.0]), bounds), expected, atol=1e-4)


def test_anderson_solves_a_linear_fixed_point_in_one_step_more_than_its_size():
    slope = np.array([[0.99, 0.0, 0.0], [0.2, 0.5, 0.1], [0.0, -0.3, -0.9]])
    shift, point, memory = np.array([1.0, 2.0, 3.0]), np.zeros(3), None
    for _ in range(4):
        image = slope @ point + shift
        memory, move = extrapolate(memory, image, image - point, depth=5)
        point = image + move
    assert_allclose(point, np.linalg.solve(np.eye(3) - slope, shift), rtol=1e-3)
