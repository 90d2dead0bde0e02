"""This module maximises a function of a few hyperparameters, by safeguarded Newton steps.

Derivatives come from finite differences. Bounds are an array (2, n), lower and then upper.

The steps run inside the iterations of a fit, which often takes only one or two of them before it
updates something else. So each step must be a good one from a cold start, and must never lower the
objective, even where that is −∞ nearby. SciPy's bounded optimisers are made to run to convergence.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

# A move is at most this long along any eigenvector, as the quadratic model holds only nearby.
_MAX_MOVE = 2
# This is added to the smallest curvature allowed, so that a flat objective does not give 0/0.
_MIN_CURVATURE = 1e-6
# These fractions of a move are tried in turn, until one raises the objective.
_STEP_LENGTHS = (1.0, 0.5, 0.2, 0.05, 0.01)
# A step that changes no coordinate by more than this is not taken, and so the search ends.
_MIN_STEP = 1e-5


@functools.cache
def _stencil(size: int, spacing: float) -> tuple[np.ndarray, np.ndarray]:
    """Return offsets around a point, and the matrix that turns values there into derivatives.

    The first offset is zero. The others go forwards and backwards along each coordinate, and along
    the sum of each two. The matrix fits a quadratic by least squares, and gives its gradient
    followed by its flattened Hessian.
    """
    unit_vectors = np.eye(size)
    pair_sums = [first + second for first, second in itertools.combinations(unit_vectors, 2)]
    forwards = np.vstack([unit_vectors, *pair_sums])
    offsets = np.vstack([np.zeros(size), forwards, -forwards])

    quadratic_terms = np.einsum("na,nb->nab", offsets, offsets).reshape(len(offsets), -1) / 2
    terms = np.column_stack([np.ones(len(offsets)), offsets, quadratic_terms])
    to_coefficients = np.linalg.pinv(terms)
    to_gradient = to_coefficients[1 : size + 1] / spacing
    to_hessian = to_coefficients[size + 1 :] / spacing**2
    return spacing * offsets, np.vstack([to_gradient, to_hessian])


def _gradient_and_hessian(
    objective: Callable[[np.ndarray], np.ndarray], point: np.ndarray, spacing: float
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the derivatives from one call of the objective. Any that is not finite becomes 0."""
    size = len(point)
    offsets, to_derivatives = _stencil(size, spacing)
    values = objective(point + offsets)
    derivatives = np.nan_to_num(to_derivatives @ (values - values[0]), posinf=0, neginf=0)
    return derivatives[:size], derivatives[size:].reshape(size, size)


def _uphill_move(slope: np.ndarray, curvature: np.ndarray) -> np.ndarray:
    """Return slope/|curvature|, limited in length. It leads uphill whatever the curvature is."""
    min_curvature = np.abs(slope) / _MAX_MOVE + _MIN_CURVATURE
    return slope / np.maximum(np.abs(curvature), min_curvature)


def _newton_move(gradient: np.ndarray, hessian: np.ndarray, is_free: np.ndarray) -> np.ndarray:
    """Move uphill along each eigenvector of the Hessian, changing only the free coordinates."""
    free_gradient = gradient * is_free
    free_hessian = hessian * np.outer(is_free, is_free)
    curvatures, eigenvectors = np.linalg.eigh(free_hessian)
    move = eigenvectors @ _uphill_move(free_gradient @ eigenvectors, curvatures)
    return move * is_free


def newton_moves(
    objective: Callable[[np.ndarray], np.ndarray],
    point: np.ndarray,
    bounds: np.ndarray,
    spacing: float = 1e-3,
) -> np.ndarray:
    """Propose two uphill moves from a point, (2, n).

    The first is Newton's move. It holds still any coordinate that is at a bound and would cross it.
    The second is a fallback, which treats each coordinate separately and ignores the bounds.

    The objective takes a row for each point, and returns a value for each. ``spacing`` is the step
    of the finite differences. A wider step suffers less from rounding.
    """
    gradient, hessian = _gradient_and_hessian(objective, point, spacing)
    low, high = bounds
    is_at_low = point <= low + spacing
    is_at_high = point >= high - spacing

    def crosses_bound(move: np.ndarray) -> np.ndarray:
        return (is_at_low & (move < 0)) | (is_at_high & (move > 0))

    is_free = ~crosses_bound(gradient)
    move = _newton_move(gradient, hessian, is_free)
    is_blocked = crosses_bound(move)
    if is_blocked.any():
        move = _newton_move(gradient, hessian, is_free & ~is_blocked)
    coordinate_move = _uphill_move(gradient, np.diag(hessian))
    return np.nan_to_num(np.stack([move, coordinate_move]))


def _line_search(
    objective: Callable[[np.ndarray], Any],
    point: np.ndarray,
    value: float,
    moves: np.ndarray,
    bounds: np.ndarray,
) -> tuple[np.ndarray, float] | None:
    """Return the first point along the moves that beats ``value``, and its value; or else None."""
    for move, length in itertools.product(moves, _STEP_LENGTHS):
        trial = np.clip(point + length * move, *bounds)
        if np.abs(trial - point).max() > _MIN_STEP:
            trial_value = objective(trial)
            if value < trial_value < np.inf:
                return trial, trial_value
    return None


def maximize(
    objective: Callable[[np.ndarray], Any], start: Any, bounds: np.ndarray, max_steps: int = 30
) -> np.ndarray:
    """Climb the objective from ``start``, within the bounds, and return the last point.

    The objective takes a single point. No step lowers it.
    """
    point = np.clip(start, *bounds)
    if len(point) == 0:
        return point

    def objective_of_rows(points: np.ndarray) -> np.ndarray:
        return np.array([objective(row) for row in points])

    value = objective(point)
    for _ in range(max_steps):
        moves = newton_moves(objective_of_rows, point, bounds)
        improvement = _line_search(objective, point, value, moves, bounds)
        if improvement is None:
            break
        point, value = improvement
    return point
