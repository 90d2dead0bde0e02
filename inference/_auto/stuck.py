"""Noticing that EP has settled on a poor fixed point, and starting again from a wider one.

Where only the difference of two near copies matters, neither shows any evidence while the other is
shrunk to zero, and so both stay there.
"""

import numpy as np

from ...models._arrays import Array
from .._data.problem import Problem
from .._ep import tuning
from .._ep.noise import Residuals
from .._ep.run import Result, Runner

_PENALTIES = np.geomspace(1e-10, 1e2, 49)
"""Of ridge, as shares of the largest eigenvalue of G."""


def _missed_variance(runner: Runner, residuals: Residuals) -> float | None:
    """The variance of the weights, if ridge can predict a task's residuals from the features.

    Generalised cross-validation judges that: the squared error over (1 − dof/N)².
    """
    design, n_rows = runner.data.design, runner.problem.data.total - 1
    roots = (np.ones((design.matrix.shape[1], 1, 1)),)
    spectrum = design.decompose(roots)
    values = np.asarray(spectrum.values)
    slopes = np.asarray(design.coordinates(residuals.response, roots, spectrum)) ** 2
    is_wide = len(values) < design.matrix.shape[1]
    by_axis = slopes if is_wide else slopes / (values + 1e-13 * values.max())
    penalties = _PENALTIES[:, None] * values.max()
    kept = values / (values + penalties)  # (penalties, axes)
    left = 1 - kept.sum(1, keepdims=True) / n_rows
    errors = (1 - kept * (2 - kept) @ by_axis.T / residuals.squares) / left**2
    errors = np.where((left > tuning.LEAST_ROWS_LEFT) & np.isfinite(errors), errors, 1.0)
    penalty, task = np.unravel_index(errors.argmin(), errors.shape)
    if errors[penalty, task] > tuning.STUCK_ERROR:
        return None
    return float(residuals.squares[task] / n_rows / penalties[penalty, 0])


def total_error(problem: Problem, by_task: Array) -> float:
    """Of the Gaussian tasks, each in units of its variance."""
    variances = problem.data.target_variance[problem.hierarchy.likelihoods.is_conjugate]
    return float((by_task / variances).sum())


def mended(runner: Runner, result: Result, residuals: Residuals) -> Result | None:
    """A fit from sites as wide as that ridge's prior, if it predicts left-out rows better."""
    if (variance := _missed_variance(runner, residuals)) is None:
        return None
    wider = runner.run(
        result.settings.noise, variance=max(variance, runner.problem.weight_variance)
    )
    gains = runner.residuals(wider).held_out, residuals.held_out
    after, before = (total_error(runner.problem, errors) for errors in gains)
    is_better = after < before and (gains[0] < tuning.STUCK_ERROR * gains[1]).any()
    return wider if is_better and not is_saturated(runner.problem, wider) else None


def rows_used(result: Result) -> np.ndarray:
    """The degrees of freedom of each rotated task."""
    return np.asarray(result.last.linear.solution.covariance.degrees_of_freedom())


def is_saturated(problem: Problem, result: Result) -> bool:
    """Whether a rotated task has used so many rows that it may have absorbed noise, which its
    leave-one-out error would not show.
    """
    return bool(rows_used(result).max() > tuning.SATURATED_SHARE * problem.data.total)
