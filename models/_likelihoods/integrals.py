"""This module integrates over a normal distribution of f by quadrature.

A smooth function of f needs only evenly spaced nodes. An observation's likelihood can be far
narrower than the normal, or far out in its tail, so it gets nodes that crowd around the peak of the
integrand. The nodes always run along a new first axis.

Each search has a fixed largest number of steps, so that JAX can compile it. NumPy stops as soon as
it can, and leaves out the nodes that no observation needs.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from .._arrays import Array, are_all_below, namespace

type LogLikelihood = Callable[[Array], Array]

# Evenly spaced nodes reach this many standard deviations from the mean, and are usually this many.
_EVEN_REACH = 6
_N_EVEN_NODES = 49

# The nodes around a peak lie at 2·sinh(u) times its width, for values of u with this spacing.
_SPACING = 1 / 3
# They have this spacing instead if the normal is wider than the peaks...
_FINE_SPACING = 1 / 5
# ...by this factor on average...
_MIN_RATIO_FOR_FINE_SPACING = 1.5
# ...or than this, which is the scale on which a link function bends.
_MIN_STD_FOR_FINE_SPACING = 1.0
# u is at most this, which reaches about 200 widths from the peak.
_MAX_U = 5.4
# They need to reach only this many standard deviations beyond the normal's mean.
_REACH_IN_STDS = 6.5

# A node that is left out has this log weight, which is finite so that JAX can differentiate it.
_LOG_OF_NO_WEIGHT = -1e300

# This is added to the variance of f, so that a variance of zero needs no special case.
_MIN_VARIANCE = 1e-12

# Derivatives in f are finite differences over this many of its standard deviations.
_DIFFERENCE_STEP_IN_STDS = 1e-2

# The peak is sought within this many standard deviations of the mean, however steep the likelihood.
_MAX_STDS_TO_PEAK = 1e3

# The peak only places the nodes, so it is located to within this proportion of its width...
_PEAK_TOLERANCE = 0.25
# ...by at most this many bisections.
_MAX_PEAK_BISECTIONS = 15

# The search for a cavity takes at most this many Newton steps.
_MAX_NEWTON_STEPS = 5
# It stops after a step that moves the tilted mean by under this many standard deviations.
_NEWTON_TOLERANCE = 1e-3

# Derivatives in the mean of f are divided by its variance, so this much is added to that.
_MIN_VARIANCE_FOR_DERIVATIVES = 1e-8

# A tilted variance is at least this proportion of the cavity's, which keeps its inverse finite.
_MIN_TILTED_VARIANCE_RATIO = 1e-9


def _along_new_first_axis(values: Array, *arrays: Array) -> Array:
    """Reshape a vector so that it broadcasts against the arrays along a new first axis."""
    n_axes = max(np.ndim(array) for array in arrays)
    return values.reshape((-1,) + (1,) * n_axes)


def normal_rule(n_nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """Give the nodes and weights of the Gauss–Hermite rule that averages over N(0, 1)."""
    nodes, weights = hermegauss(n_nodes)
    return nodes, weights / weights.sum()


def even_rule(n_nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """Give evenly spaced nodes, and weights, that average over N(0, 1)."""
    nodes = np.linspace(-_EVEN_REACH, _EVEN_REACH, n_nodes)
    weights = np.exp(nodes**2 / -2)
    return nodes, weights / weights.sum()


def even_nodes(mean: Array, variance: Array) -> tuple[Array, Array]:
    """Return nodes, (nodes, ...), and weights, (nodes,), that average a smooth function of f."""
    if not np.any(variance):
        return mean[None], np.ones(1)
    nodes, weights = even_rule(_N_EVEN_NODES)
    return mean + _along_new_first_axis(nodes, mean, variance) * np.sqrt(variance), weights


def _score_and_information(
    log_likelihood: LogLikelihood, f: Array, variance: Array
) -> tuple[Array, Array]:
    """Compute the score and the information at f by central differences."""
    step = _DIFFERENCE_STEP_IN_STDS * variance**0.5
    below, at_f, above = log_likelihood(f + _along_new_first_axis(np.arange(-1, 2), f) * step)
    return (above - below) / (2 * step), (2 * at_f - below - above) / step**2


class _Nodes(NamedTuple):
    """These nodes crowd around a peak, and yet reach the tails of the normal."""

    offsets: Array  # from the peak
    points: Array  # at which the likelihood is evaluated
    log_weights: Array  # in units of the width
    width: Array  # of the peak
    # This is what the rule gives for the variance of a standard normal, within 10⁻⁴ of 1. A weak
    # observation's information is a small difference of two variances, so it needs that corrected.
    unit_variance: float

    def moments(self, log_masses: Array) -> tuple[Array, Array]:
        """Give the mean and the variance of the offset, if the nodes have these masses."""
        xp = namespace(log_masses)
        masses = xp.exp(log_masses - log_masses.max(0))
        total_mass = masses.sum(0)
        masses *= self.offsets
        mean = masses.sum(0) / total_mass
        mean_square = xp.einsum("n...,n...->...", masses, self.offsets) / total_mass
        return mean, mean_square / self.unit_variance - mean**2


def _peak_width(variance: Array, information: Array) -> Array:
    return (1 / variance + namespace(information).abs(information)) ** -0.5


def _nodes_around(
    peak: Array, variance: Array, information: Array, distance_to_mean: Array | float
) -> _Nodes:
    """Place the nodes around a peak at which the likelihood has this information."""
    xp = namespace(peak, variance, information)
    width = _peak_width(variance, information)
    reach = _REACH_IN_STDS * variance**0.5 + distance_to_mean
    spacing, max_u = _SPACING, _MAX_U
    if xp is np and width.size:
        max_u = min(np.arcsinh(np.nanmax(reach / width, initial=_REACH_IN_STDS) / 2), _MAX_U)
        max_coarse_std = np.fmin(_MIN_RATIO_FOR_FINE_SPACING * width, _MIN_STD_FOR_FINE_SPACING)
        if np.mean(variance**0.5 / max_coarse_std) > 1:
            spacing = _FINE_SPACING

    n_per_side = math.floor(max_u / spacing)
    u = _along_new_first_axis(spacing * np.arange(-n_per_side, n_per_side + 1), width)
    offsets = 2 * np.sinh(u) * width
    # Beyond the reach a likelihood could overflow, so such a node is left out.
    is_within_reach = xp.abs(offsets) <= reach
    points = peak + offsets * is_within_reach
    # A node's weight is the derivative of its offset in u, times the spacing.
    weights = 2 * np.cosh(u) * spacing
    squares = (2 * np.sinh(u)) ** 2
    unit_variance = np.average(squares, weights=weights * np.exp(-squares / 2))
    log_weights = xp.where(is_within_reach, np.log(weights), _LOG_OF_NO_WEIGHT)
    return _Nodes(offsets, points, log_weights, width, unit_variance)


def _find_peak(log_likelihood: LogLikelihood, mean: Array, variance: Array) -> Array:
    """Find the mode of p(y | f) N(f | mean, variance) by bisection.

    The search runs from the mean to mean + variance·score, which is as far as the likelihood could
    pull the mode if it stayed as steep as it is at the mean.
    """
    xp = namespace(mean)
    std = variance**0.5
    score, information = _score_and_information(log_likelihood, mean, variance)
    max_shift = variance * score

    near_end = middle = mean
    far_end = mean + xp.clip(max_shift, -_MAX_STDS_TO_PEAK * std, _MAX_STDS_TO_PEAK * std)
    for _ in range(_MAX_PEAK_BISECTIONS):
        if are_all_below(far_end - near_end, _PEAK_TOLERANCE * _peak_width(variance, information)):
            break
        middle = (near_end + far_end) / 2
        score, information = _score_and_information(log_likelihood, middle, variance)
        # The first factor has the sign of the slope of the integrand.
        is_peak_further = (variance * score - (middle - mean)) * max_shift > 0
        near_end = xp.where(is_peak_further, middle, near_end)
        far_end = xp.where(is_peak_further, far_end, middle)
    # A last Newton step is exact where the likelihood is weak.
    step = (score - (middle - mean) / variance) * _peak_width(variance, information) ** 2
    return xp.clip(middle + step, xp.minimum(near_end, far_end), xp.maximum(near_end, far_end))


def _log_terms(
    log_likelihood: LogLikelihood, mean: Array, variance: Array, peak: Array
) -> tuple[_Nodes, Array]:
    """Place the nodes for ∫ p(y | f) N(f | mean, variance) df, and give ln of each one's term.

    The terms lack a constant factor. The likelihood may hold several nearby values of a parameter
    along its first axis, where the other arguments have a length of 1. The nodes that suit the
    first value are then used for them all.
    """
    _, information = _score_and_information(log_likelihood, peak, variance)
    if information.shape != peak.shape:
        information = information[:1]
    nodes = _nodes_around(peak, variance, information, namespace(peak).abs(peak - mean))
    log_normal_terms = nodes.log_weights - (nodes.offsets + (peak - mean)) ** 2 / (2 * variance)
    return nodes, log_normal_terms + log_likelihood(nodes.points)


def log_integral(
    log_likelihood: LogLikelihood, mean: Array, variance: Array, peak: Array | None
) -> Array:
    """Compute ln ∫ p(y | f) N(f | mean, variance) df.

    ``peak`` is roughly where the integrand has most of its mass, or None if that must be sought.
    """
    xp = namespace(mean)
    variance = variance + _MIN_VARIANCE
    if peak is None:
        peak = _find_peak(log_likelihood, mean, variance)
    nodes, log_terms = _log_terms(log_likelihood, mean, variance, peak)
    largest = xp.nan_to_num(log_terms.max(0))
    total = xp.exp(log_terms - largest).sum(0) * nodes.width / (2 * np.pi * variance) ** 0.5
    with np.errstate(divide="ignore"):  # for a target that the likelihood cannot give
        return largest + xp.log(total)


def log_integral_derivatives(
    log_likelihood: LogLikelihood, mean: Array, variance: Array
) -> tuple[Array, Array]:
    """Compute the score and the information of that logarithm in the mean.

    If f given y has the moments m′ and v′, they are (m′ − mean)/v and (1 − v′/v)/v.
    """
    variance = variance + _MIN_VARIANCE_FOR_DERIVATIVES
    peak = _find_peak(log_likelihood, mean, variance)
    nodes, log_terms = _log_terms(log_likelihood, mean, variance, peak)
    mean_offset, tilted_variance = nodes.moments(log_terms)
    return (peak - mean + mean_offset) / variance, (1 - tilted_variance / variance) / variance


def matching_site(
    log_likelihood: LogLikelihood, tilted_mean: Array, cavity_variance: Array
) -> tuple[Array, Array]:
    """Find the cavity that has this tilted mean. Return the score g and the site's precision.

    With the variance v, the cavity has the mean m = tilted mean − v·g, where g = ∂ ln Z/∂m. Under
    any likelihood the tilted mean rises with m, so the solution is unique. A change in g only
    multiplies each node's weight by exp(−g·offset), so the likelihood is evaluated just once.
    """
    xp = namespace(tilted_mean)
    variance = cavity_variance + _MIN_VARIANCE
    score, information = _score_and_information(log_likelihood, tilted_mean, variance)
    nodes = _nodes_around(tilted_mean, variance, information, distance_to_mean=0.0)
    log_terms = nodes.log_weights + log_likelihood(nodes.points) - nodes.offsets**2 / (2 * variance)

    # Start from the likelihood's score, shrunk where the information is negative, as at an outlier.
    score = score / (1 + variance * xp.maximum(-information, 0))
    for _ in range(_MAX_NEWTON_STEPS):
        mean_offset, tilted_variance = nodes.moments(log_terms - score * nodes.offsets)
        tilted_variance = xp.maximum(tilted_variance, _MIN_TILTED_VARIANCE_RATIO * variance)
        # The mean offset should be zero, and its derivative in g is minus the tilted variance. No
        # step moves the tilted mean by more than about one standard deviation.
        max_step = tilted_variance**-0.5
        score = score + xp.clip(mean_offset / tilted_variance, -max_step, max_step)
        if are_all_below(mean_offset * max_step, _NEWTON_TOLERANCE):
            break
    return score, 1 / tilted_variance - 1 / variance
