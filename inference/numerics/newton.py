"""Safeguarded Newton steps for a handful of hyperparameters."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

_STEP_LENGTHS = 1.0, 0.5, 0.2, 0.05, 0.01
_SETTLED = 1e-5


@functools.cache
def _stencil(size: int, spacing: float) -> tuple[np.ndarray, np.ndarray]:
    """Points around the origin, and the map from values there to a gradient and a Hessian."""
    axes = np.eye(size)
    half = np.vstack([axes, *(a + b for a, b in itertools.combinations(axes, 2))])
    points = np.vstack([np.zeros(size), half, -half])
    squares = np.einsum("na,nb->nab", points, points).reshape(len(points), -1) / 2
    fit = np.linalg.pinv(np.column_stack([np.ones(len(points)), points, squares]))
    return spacing * points, np.vstack([fit[1 : size + 1] / spacing, fit[size + 1 :] / spacing**2])


def newton_moves(
    objective: Callable[[np.ndarray], np.ndarray],
    point: np.ndarray,
    bounds: np.ndarray,
    spacing: float = 1e-3,
) -> np.ndarray:
    """Newton's move uphill and the coordinate-wise one, (2, n), each at most 2 along any axis.

    The first holds what would cross a bound that it has reached. The objective takes a row for each
    point. A wider ``spacing`` of its differences suffers less from rounding.
    """
    size, (low, high) = len(point), bounds
    steps, to_derivatives = _stencil(size, spacing)
    values = objective(point + steps)
    derivatives = np.nan_to_num(to_derivatives @ (values - values[0]), posinf=0, neginf=0)
    gradient, hessian = derivatives[:size], derivatives[size:].reshape(size, size)

    def step(slope: np.ndarray, curvature: np.ndarray) -> np.ndarray:
        return slope / np.maximum(np.abs(curvature), np.abs(slope) / 2 + 1e-6)

    def newton(is_free: np.ndarray) -> np.ndarray:
        curvature, axes = np.linalg.eigh(hessian * np.outer(is_free, is_free))
        return axes @ step((gradient * is_free) @ axes, curvature) * is_free

    def stays_within(move: np.ndarray) -> np.ndarray:
        return ~((point <= low + spacing) & (move < 0) | (point >= high - spacing) & (move > 0))

    move = newton(is_free := stays_within(gradient))
    if not stays_within(move).all():
        move = newton(is_free & stays_within(move))
    return np.nan_to_num(np.stack([move, step(gradient, np.diag(hessian))]))


def maximize(
    objective: Callable[[np.ndarray], Any], start: Any, bounds: np.ndarray, most_steps: int = 30
) -> np.ndarray:
    """Climb within ``bounds`` (2, n). No step lowers the objective."""
    point = np.clip(start, *bounds)
    if not len(point):
        return point
    value = objective(point)
    for _ in range(most_steps):
        moves = newton_moves(lambda rows: np.array(list(map(objective, rows))), point, bounds)
        for move, length in itertools.product(moves, _STEP_LENGTHS):
            trial = np.clip(point + length * move, *bounds)
            if (
                np.abs(trial - point).max() > _SETTLED
                and value < (new := objective(trial)) < np.inf
            ):
                point, value = trial, new
                break
        else:
            break
    return point
