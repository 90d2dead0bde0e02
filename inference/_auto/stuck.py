"""Noticing that EP has settled on a poor fixed point, and starting again from a wider one.

Where only the difference of two near copies matters, neither shows any evidence while the other is
shrunk to zero, and so both stay there.
"""

import numpy as np
from scipy.special import betaincc

from ...models._arrays import Array
from .._data.problem import Problem
from .._ep import tuning
from .._ep.noise import Residuals
from .._ep.run import Result, Runner
from .._numerics.design import principal_axes

_PENALTIES = np.geomspace(1e-10, 1e2, 49)
"""Of ridge, as shares of the largest eigenvalue of G."""


def _best_ridge(
    shares: np.ndarray, values: np.ndarray, n_rows: float
) -> tuple[int, np.ndarray] | None:
    """The task that gains most, and how much of each axis it keeps, if it gains enough.

    ``shares`` are those of each task's squares that lie along each axis. Generalised
    cross-validation is the judge: the squared error over (1 − dof/N)².
    """
    kept = values / (values + _PENALTIES[:, None] * values.max())  # (penalties, axes)
    left = 1 - kept.sum(1, keepdims=True) / n_rows
    errors = np.where(
        left > tuning.LEAST_ROWS_LEFT, (1 - kept * (2 - kept) @ shares.T) / left**2, 1
    )
    penalty, task = np.unravel_index(errors.argmin(), errors.shape)
    return (int(task), kept[penalty]) if errors[penalty, task] < tuning.STUCK_ERROR else None


def _best_axis(shares: np.ndarray, n_rows: float) -> tuple[int, np.ndarray] | None:
    """Likewise for one axis alone, if it holds more than chance would give it."""
    task, axis = np.unravel_index(shares.argmax(), shares.shape)
    chance = betaincc(0.5, (n_rows - 1) / 2, min(shares[task, axis], 1)) * shares.size
    return (int(task), np.arange(shares.shape[1]) == axis) if chance < tuning.STUCK_LEVEL else None


def _missed_squares(runner: Runner, residuals: Residuals) -> np.ndarray | None:
    """The squares of weights, (D,), that predict a task's residuals, if there are any."""
    design, n_rows = runner.data.design, float(runner.problem.data.total) - 1
    values, axes = map(np.asarray, runner.backend.compile(principal_axes)(design))
    values = values + 1e-12 * values.max() + 1e-300
    coordinates = residuals.response @ axes
    is_wide = len(values) < design.matrix.shape[1]
    shares = coordinates**2 / (1 if is_wide else values) / residuals.squares[:, None]
    shares = np.where(residuals.squares[:, None] > 0, shares, 0)
    if found := _best_axis(shares, n_rows) or _best_ridge(shares, values, n_rows):
        task, kept = found
        return np.asarray(design.cross(axes @ (kept * coordinates[task] / values))) ** 2
    return None


def total_error(problem: Problem, by_task: Array) -> float:
    """Of the Gaussian tasks, each in units of its variance."""
    variances = problem.data.target_variance[problem.hierarchy.likelihoods.is_conjugate]
    return float((by_task / variances).sum())


def mended(runner: Runner, result: Result, residuals: Residuals) -> Result | None:
    """A fit that starts with sites as wide as those weights, if it predicts better."""
    if (squares := _missed_squares(runner, residuals)) is None:
        return None
    fitted = (np.asarray(result.last.state.fits.weights) ** 2).max(0)
    wider = runner.run(result.settings.noise, added=squares + fitted)
    before, after = residuals.held_out, runner.residuals(wider).held_out
    is_clear = np.diag(residuals.dof) * np.log(before / after) > tuning.STUCK_DEVIANCE
    is_better = (is_clear & (after < tuning.STUCK_ERROR * before)).any()
    is_better &= total_error(runner.problem, after) < total_error(runner.problem, before)
    return wider if is_better and not is_saturated(runner.problem, wider) else None


def rows_used(result: Result) -> np.ndarray:
    """The degrees of freedom of each rotated task."""
    return np.asarray(result.last.linear.solution.covariance.degrees_of_freedom())


def is_saturated(problem: Problem, result: Result) -> bool:
    """Whether a rotated task has used so many rows that it may have absorbed noise, which its
    leave-one-out error would not show.
    """
    return bool(rows_used(result).max() > tuning.SATURATED_SHARE * problem.data.total)
