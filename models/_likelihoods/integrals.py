"""Integrals of a cell's likelihood against a normal in f. Nodes run along a new first axis."""

from collections.abc import Callable

import numpy as np
from scipy.special import ndtr, ndtri

from .._arrays import Array, namespace, special

type LogLikelihood = Callable[[Array], Array]

_NODES, _REACH = 28, 7.0
_EVEN_NODES = np.linspace(-6, 6, 49)
_LEAST_VARIANCE, _STEP = 1e-12, 1e-2
_NEWTON_STEPS, _BISECTIONS = 5, 30


def _leading(values: Array, *arrays: Array) -> Array:
    return values.reshape(-1, *[1] * max(map(np.ndim, arrays)))


def even_nodes(mean: Array, variance: Array) -> tuple[Array, Array]:
    """Nodes and weights for the mean of a smooth function of f."""
    if not np.any(variance):
        return mean[None], np.ones(1)
    weights = np.exp(_EVEN_NODES**2 / -2)
    return mean + _leading(_EVEN_NODES, mean, variance) * np.sqrt(variance), weights / weights.sum()


def _slopes(log_likelihood: LogLikelihood, f: Array, variance: Array) -> tuple[Array, Array]:
    """The slope and the negative curvature at f."""
    step = _STEP * variance**0.5
    below, at, above = log_likelihood(f - step), log_likelihood(f), log_likelihood(f + step)
    return (above - below) / (2 * step), (2 * at - below - above) / step**2


def _rule(variance: Array, curvature: Array, distance: Array | float) -> tuple[Array, Array]:
    """Offsets from a peak, and ln of their weights. They are dense at the peak, and spread out like
    sinh to reach a normal's tails, though its mean be this far away.
    """
    xp = namespace(variance, curvature)
    width = (1 / variance + xp.abs(curvature)) ** -0.5
    end = xp.arcsinh((_REACH * variance**0.5 + distance) / width)
    u = _leading(np.linspace(-1, 1, _NODES), end) * end
    return width * xp.sinh(u), xp.log(width * xp.cosh(u) * 2 * end / (_NODES - 1))


def _peak(log_likelihood: LogLikelihood, mean: Array, variance: Array) -> Array:
    """By bisection, no further from the mean than the slope there could pull it."""
    xp, std = namespace(mean), variance**0.5
    pull = variance * _slopes(log_likelihood, mean, variance)[0]
    near, far = mean, mean + xp.clip(pull, -1e3 * std, 1e3 * std)
    for _ in range(_BISECTIONS // 2):
        middle = (near + far) / 2
        slope = (log_likelihood(middle + _STEP * std) - log_likelihood(middle)) / (_STEP * std)
        is_short = (variance * slope - (middle - mean)) * pull > 0
        near, far = xp.where(is_short, middle, near), xp.where(is_short, far, middle)
    return near


def log_integral(
    log_likelihood: LogLikelihood, mean: Array, variance: Array, near: Array | None
) -> Array:
    """ln ∫ p(y | f) N(f | mean, variance) df. ``near`` is where most of it lies, if known."""
    xp, variance = namespace(mean), variance + _LEAST_VARIANCE
    near = _peak(log_likelihood, mean, variance) if near is None else near
    offsets, logs = _rule(variance, _slopes(log_likelihood, near, variance)[1], xp.abs(near - mean))
    logs = logs + log_likelihood(near + offsets) - (near + offsets - mean) ** 2 / (2 * variance)
    return special(logs).logsumexp(logs, axis=0) - xp.log(2 * np.pi * variance) / 2


def matching_site(
    log_likelihood: LogLikelihood, mean: Array, variance: Array
) -> tuple[Array, Array]:
    """Find the cavity N(mean − variance·g, variance) whose tilted mean is ``mean``.

    The tilted mean rises with the cavity's for any likelihood, so there is one. Moving the cavity
    only tilts the nodes' weights. Returns g, the slope of ln Z, and the site's precision.
    """
    xp, variance = namespace(mean), variance + _LEAST_VARIANCE
    slope, curvature = _slopes(log_likelihood, mean, variance)
    offsets, logs = _rule(variance, curvature, 0.0)
    logs = logs + log_likelihood(mean + offsets) - offsets**2 / (2 * variance)
    slope = slope / (1 + variance * xp.maximum(-curvature, 0))
    for _ in range(_NEWTON_STEPS):
        tilted = logs - slope * offsets
        weights = xp.exp(tilted - tilted.max(0))
        total, moments = weights.sum(0), weights * offsets
        shift = moments.sum(0) / total
        spread = xp.maximum((moments * offsets).sum(0) / total - shift**2, 1e-9 * variance)
        slope = slope + xp.clip(shift / spread, -(spread**-0.5), spread**-0.5)
    return slope, 1 / spread - 1 / variance


def bisect(cdf: Callable[[Array], Array], proportion: float, low: Array, high: Array) -> np.ndarray:
    """The least value, between these, at which the distribution function reaches the proportion."""
    for _ in range(_BISECTIONS):
        if not np.any(high > low):
            break
        is_below = cdf(middle := (low + high) / 2) < proportion
        low, high = np.where(is_below, middle, low), np.where(is_below, high, middle)
    return np.asarray(high)


def whole_quantiles(
    cdf: Callable[[np.ndarray, np.ndarray], np.ndarray], proportion: float, guesses: np.ndarray
) -> np.ndarray:
    """The same among whole numbers, by steps that double away from each guess and then halve.

    ``cdf`` takes values and the cells that they are of, and is asked only of those still open.
    """
    low, high = np.full(len(guesses), -1.0), np.full(len(guesses), np.inf)
    trials, step, cells = guesses, np.ceil(guesses / 16 + 1e-9), np.arange(len(guesses))
    while len(cells):
        is_below = cdf(trials, cells) < proportion
        low[cells[is_below]], high[cells[~is_below]] = trials[is_below], trials[~is_below]
        is_open = high[cells] - low[cells] > np.maximum(1, 1e-12 * low[cells])
        cells, is_below, step = cells[is_open], is_below[is_open], step[is_open]
        middle = np.floor((low[cells] + high[cells]) / 2)
        trials = np.where(
            is_below, np.minimum(low[cells] + step, middle), np.maximum(high[cells] - step, middle)
        )
        step = 2 * step
    return high


def normal_quantile(proportion: float, mean: Array, variance: Array) -> np.ndarray:
    """Of an equal mixture of normals, along the first axis."""
    std = np.sqrt(variance + 1e-300)
    each = mean + ndtri(proportion) * std
    return bisect(
        lambda value: ndtr((value - mean) / std).mean(0), proportion, each.min(0), each.max(0)
    )
