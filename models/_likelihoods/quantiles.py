"""This module finds quantiles by searching a distribution function, for many observations at once.

The quantile is the smallest value at which the distribution function reaches a given proportion.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import ndtr, ndtri

from .._arrays import Array

type Cdf = Callable[[Array], Array]

# This many bisections narrow an interval to a billionth of its width.
_N_BISECTIONS = 30

# An interval that does not hold the quantile is widened by this factor.
_WIDENING_FACTOR = 4

# It is widened at most this many times, which is enough for very heavy tails.
_MAX_WIDENINGS = 60

# Among whole numbers, the first step is this proportion of the initial value, rounded up.
_FIRST_STEP_PROPORTION = 1 / 16

# Adding this before rounding up makes the first step 1, and not 0, from an initial value of zero.
_ROUNDING_MARGIN = 1e-9

# Floats cannot tell huge whole numbers apart, so that search also ends at this relative error.
_RELATIVE_TOLERANCE = 1e-12

# This is added to a normal's variance, so that its standard deviation can be divided by.
_MIN_VARIANCE = 1e-300


def _bisect(cdf: Cdf, proportion: float, low: Array, high: Array) -> np.ndarray:
    """Find a quantile that is known to lie between ``low`` and ``high``."""
    for _ in range(_N_BISECTIONS):
        if not np.any(high > low):
            break
        middle = (low + high) / 2
        is_too_low = cdf(middle) < proportion
        low = np.where(is_too_low, middle, low)
        high = np.where(is_too_low, high, middle)
    return np.asarray(high)


def continuous_quantile(cdf: Cdf, proportion: float, centre: Array, width: Array) -> np.ndarray:
    """Widen the interval centre ± width until it holds the quantile, and then bisect it."""
    for _ in range(_MAX_WIDENINGS):
        is_outside = (cdf(centre - width) >= proportion) | (cdf(centre + width) < proportion)
        if not is_outside.any():
            break
        width = np.where(is_outside, _WIDENING_FACTOR * width, width)
    return _bisect(cdf, proportion, centre - width, centre + width)


def normal_mixture_quantile(proportion: float, mean: Array, variance: Array) -> np.ndarray:
    """Find the quantile of an equal mixture of normals, which run along the first axis."""
    std = np.sqrt(variance + _MIN_VARIANCE)

    def cdf(value: Array) -> Array:
        return ndtr((value - mean) / std).mean(0)

    # The mixture's quantile lies between those of its components.
    component_quantiles = mean + ndtri(proportion) * std
    return _bisect(cdf, proportion, component_quantiles.min(0), component_quantiles.max(0))


def count_quantile(
    cdf: Callable[[np.ndarray, np.ndarray], np.ndarray],
    proportion: float,
    initial_values: np.ndarray,
) -> np.ndarray:
    """Find the quantile of each of a vector of counts.

    The steps away from an initial value double until they pass the quantile, and bisection follows.
    ``cdf(values, indices)`` is called only with the indices of the searches that are unfinished.
    """
    # Each quantile is above ``low``, and at most ``high``.
    low = np.full(len(initial_values), -1.0)
    high = np.full(len(initial_values), np.inf)

    # These three have an entry for each unfinished search.
    indices = np.arange(len(initial_values))
    trials = initial_values
    steps = np.ceil(_FIRST_STEP_PROPORTION * initial_values + _ROUNDING_MARGIN)
    while len(indices):
        is_too_low = cdf(trials, indices) < proportion
        low[indices[is_too_low]] = trials[is_too_low]
        high[indices[~is_too_low]] = trials[~is_too_low]

        tolerance = np.maximum(1, _RELATIVE_TOLERANCE * low[indices])
        is_unfinished = high[indices] - low[indices] > tolerance
        indices = indices[is_unfinished]
        is_too_low = is_too_low[is_unfinished]
        steps = steps[is_unfinished]

        middle = np.floor((low[indices] + high[indices]) / 2)
        higher_trials = np.minimum(low[indices] + steps, middle)
        lower_trials = np.maximum(high[indices] - steps, middle)
        trials = np.where(is_too_low, higher_trials, lower_trials)
        steps = 2 * steps
    return high
