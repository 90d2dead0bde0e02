"""The two remedies that collinear features need: for oscillation, and for a poor fixed point."""

import itertools
from collections.abc import Iterable

import numpy as np
from scipy.special import betaincc

from ..data.regression import Fits
from ..numerics.backend import add, map_arrays, subtract, to_host
from ..numerics.design import principal_axes
from ..posterior.building import Marginals
from . import tuning
from .iteration import Iterate, Iteration, fit_distance
from .marginals import feature_marginals


def average(
    iteration: Iteration, best: Iterate, iterates: Iterable[Iterate], length: int, tol: float
) -> tuple[Iterate, Marginals | None] | None:
    """The best iterate with the means of the next ones, and their marginals, if two runs of this
    length agree; or the first of them that converges. All are on the host.

    With nearly collinear features EP often has no stable fixed point: an effect passes from one
    feature to its neighbour and back. The mean predicts well, and keeps the sparse prior. Now and
    then two such weights swing far apart, which would swamp every variance, so that is left out.
    """
    problem, halves = iteration.problem, list[tuple[Fits, Marginals]]()

    def marginals_of(found: Iterate) -> Marginals:
        return feature_marginals(problem, found.tilted, found.linear.tasks, iteration.settings)

    largest = tuning.LARGEST_SWING * marginals_of(best).second.sum()
    for _ in range(2):
        total, count = None, 0
        for found in map(to_host, itertools.islice(iterates, length)):
            if found.change < tol:
                return found, None
            if (marginals := marginals_of(found)).second.sum() < largest:
                part = found.linear.fits, marginals
                total, count = part if total is None else add(total, part), count + 1
        if total is None:
            return None
        halves.append(map_arrays(lambda sums, n=count: sums / n, total))
    shifts = subtract(halves[0][0], halves[1][0])
    if fit_distance(shifts, best.noise, best.sensitivity, problem.data) > tuning.LOOSER * tol:
        return None
    fits, marginals = map_arrays(lambda first, second: (first + second) / 2, *halves)
    linear = best.linear._replace(
        solution=best.linear.solution._replace(mean=fits.weights),
        intercepts=best.linear.intercepts._replace(mean=fits.intercepts),
        fits=fits,
    )
    return best._replace(linear=linear), marginals


def _best_axis(r_squared: np.ndarray, n_rows: float) -> tuple[int, np.ndarray] | None:
    """A task, and the mask of an axis that explains more of it than chance would, if any does."""
    task, axis = np.unravel_index(r_squared.argmax(), r_squared.shape)
    p_value = betaincc(0.5, (n_rows - 1) / 2, min(r_squared[task, axis], 1)) * r_squared.size
    is_chosen = np.arange(r_squared.shape[1]) == axis
    return (int(task), is_chosen) if p_value < tuning.RESIDUAL_TEST_LEVEL else None


def _best_ridge(
    r_squared: np.ndarray, values: np.ndarray, n_rows: float
) -> tuple[int, np.ndarray] | None:
    """A task that ridge regression predicts, by generalised cross-validation, and its shrinkage
    factor along each axis. With nearly as many features as rows, a contrast lies along many axes.
    """
    kept = values / (values + np.geomspace(1e-10, 1e2, 49)[:, None] * values.max())
    left = 1 - kept.sum(1, keepdims=True) / n_rows
    errors = (1 - kept * (2 - kept) @ r_squared.T) / left.clip(tuning.LEAST_ROWS_LEFT) ** 2
    errors = np.where(left > tuning.LEAST_ROWS_LEFT, errors, 1)
    penalty, task = np.unravel_index(errors.argmin(), errors.shape)
    return (int(task), kept[penalty]) if errors[penalty, task] < tuning.RIDGE_ERROR else None


def missed_squares(iteration: Iteration, last: Iterate) -> np.ndarray | None:
    """The squares of the weights, (D,), that a poor fixed point has missed, and of those it has.

    Where only the difference of two collinear features matters, neither shows any evidence while
    the other is shrunk to zero. The principal axes of the features then predict a Gaussian task's
    residuals.
    """
    if not iteration.problem.hierarchy.likelihoods.is_conjugate.any():
        return None
    residuals, design = iteration.residuals(last), iteration.data.design
    values, axes = map(np.asarray, iteration.backend.compile(principal_axes)(design))
    values = values + 1e-12 * values.max() + 1e-300
    coordinates, is_wide = residuals.response @ axes, len(values) < design.matrix.shape[1]
    squares = np.where(residuals.squares > 0, residuals.squares, np.inf)
    r_squared = np.asarray(coordinates**2 / (1 if is_wide else values) / squares[:, None])
    n_rows = float(iteration.problem.data.total) - 1
    if not (found := _best_axis(r_squared, n_rows) or _best_ridge(r_squared, values, n_rows)):
        return None
    task, kept = found
    missed = np.asarray(design.cross(axes @ (kept * coordinates[task] / values)))
    return missed**2 + (last.linear.fits.weights**2).max(0)
