"""The two remedies that collinear features need: for oscillation, and for a poor fixed point."""

import itertools
from collections.abc import Iterable

import numpy as np
from scipy.special import betaincc

from .._data.regression import Fits
from .._numerics.backend import add, map_arrays, subtract, to_host
from .._numerics.design import principal_axes
from . import tuning
from .iteration import Iterate, Iteration, fit_distance
from .marginals import Marginals, feature_marginals


def average(
    iteration: Iteration, best: Iterate, iterates: Iterable[Iterate], length: int, tol: float
) -> tuple[Iterate, Marginals | None] | None:
    """The best iterate with the means of the next ones, and their marginals, if two runs of this
    length agree; or the first of them that converges. All are on the host.

    With nearly collinear features EP often has no stable fixed point: an effect passes from one
    feature to its neighbour and back. The mean predicts well, and keeps the sparse prior.
    """
    problem, halves = iteration.problem, list[tuple[Fits, Marginals]]()
    for _ in range(2):
        total, count = None, 0
        for found in map(to_host, itertools.islice(iterates, length)):
            if found.change < tol:
                return found, None
            marginals = feature_marginals(
                problem, found.tilted, found.linear.tasks, iteration.settings
            )
            part = map_arrays(lambda values: values / length, (found.linear.fits, marginals))
            total, count = part if total is None else add(total, part), count + 1
        if total is None or count < length:
            return None
        halves.append(total)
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


def missed_squares(iteration: Iteration, last: Iterate) -> np.ndarray | None:
    """The squares of the weights, (D,), that a poor fixed point has missed, and of those it has.

    Where only the difference of two collinear features matters, neither shows any evidence while
    the other is shrunk to zero. A principal axis of the features then holds more of a Gaussian
    task's residuals than chance would give it.
    """
    if not iteration.problem.hierarchy.likelihoods.is_conjugate.any():
        return None
    residuals, design = iteration.residuals(last), iteration.data.design
    values, axes = map(np.asarray, iteration.backend.compile(principal_axes)(design))
    values = values + 1e-12 * values.max() + 1e-300
    coordinates, is_wide = residuals.response @ axes, len(values) < design.matrix.shape[1]
    squares = np.where(residuals.squares > 0, residuals.squares, np.inf)
    r_squared = coordinates**2 / (1 if is_wide else values) / squares[:, None]
    task, axis = np.unravel_index(r_squared.argmax(), r_squared.shape)
    p_value = betaincc(0.5, (iteration.problem.data.total - 2) / 2, min(r_squared[task, axis], 1))
    if not p_value * r_squared.size < tuning.RESIDUAL_TEST_LEVEL:
        return None
    missed = np.asarray(design.cross(axes[:, axis] * coordinates[task, axis] / values[axis]))
    return missed**2 + (last.linear.fits.weights**2).max(0)
