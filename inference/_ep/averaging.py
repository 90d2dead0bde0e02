"""The mean of iterates that circle.

With nearly collinear features EP often has no stable fixed point: an effect passes from one feature
to its neighbour and back. The mean of the iterates predicts well, and keeps the sparse prior.
"""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from .._data.problem import Problem
from .._data.regression import Fits
from .._numerics.backend import add, map_arrays, subtract
from . import tuning
from .iteration import Iterate, fit_distance
from .marginals import Marginals, feature_marginals
from .state import Settings


class _Sums(NamedTuple):
    n_iterates: int
    fits: Fits
    marginals: Marginals


def _sums_of(problem: Problem, settings: Settings, found: Iterate) -> _Sums:
    marginals = feature_marginals(problem, found.tilted, found.linear.tasks, settings)
    return _Sums(1, found.linear.fits, marginals)


def _size(sums: _Sums) -> float:
    """Σ W², by the linear stage and by the tilted distribution."""
    return float((sums.fits.weights**2).sum() + sums.marginals.second.sum())


def _mean(sums: _Sums) -> _Sums:
    return map_arrays(lambda part: part / sums.n_iterates, sums)


def half_length(changes: list[float], tol: float) -> int:
    """How many iterates each half needs. Fewer will do if they hardly move."""
    wanted = 2 * np.median(changes[-tuning.PATIENCE :]) / max(tol, 1e-300)
    return int(np.clip(wanted, *tuning.AVERAGED_ITERATIONS))


def average(
    problem: Problem,
    settings: Settings,
    steadiest: Iterate,
    iterates: Iterable[Iterate],
    length: int,
    tol: float,
) -> tuple[Iterate, Marginals] | None:
    """The steadiest iterate with the means of all, and their marginals, if two halves of this
    length agree. All are on the host.

    Now and then two near copies swing far apart for a while. Those iterates are left out.
    """
    sums_of = functools.partial(_sums_of, problem, settings)
    usual = sums_of(steadiest)
    largest = tuning.LARGEST_SWING * _size(usual)
    halves = [map_arrays(np.zeros_like, usual)] * 2
    for i, found in enumerate(iterates):
        if _size(sums := sums_of(found)) < largest:
            half = i // length
            halves[half] = add(halves[half], sums)
    if min(half.n_iterates for half in halves) < length / 4:
        return None
    shifts = subtract(*(_mean(half).fits for half in halves))
    distance = fit_distance(shifts, steadiest.noise, steadiest.sensitivity, problem.data)
    if distance > tuning.AVERAGE_TOLERANCE * tol:
        return None
    (_, fits, marginals), linear = _mean(add(*halves)), steadiest.linear
    linear = linear._replace(
        solution=linear.solution._replace(mean=fits.weights),
        offsets=linear.offsets._replace(mean=fits.offsets),
        fits=fits,
    )
    return steadiest._replace(linear=linear), marginals
