"""This module integrates over a normal distribution of f by quadrature.

A smooth function of f needs only evenly spaced nodes. An observation's likelihood can be far
narrower than the normal, or far out in its tail, so it gets nodes that crowd around the peak of the
integrand. The nodes always run along a new first axis.
"""

from collections.abc import Callable

import numpy as np

from .._arrays import Array, namespace, special

type LogLikelihood = Callable[[Array], Array]

# The evenly spaced nodes, in standard deviations from the mean.
_EVEN_NODES = np.linspace(-6, 6, 49)

# The rule that crowds around a peak has this many nodes.
_N_PEAK_NODES = 28

# They reach this many standard deviations beyond the normal's mean, which covers all of its mass.
_REACH_IN_STDS = 7.0

# This is added to the variance of f, so that a variance of zero needs no special case.
_MIN_VARIANCE = 1e-12

# Derivatives in f are finite differences over this many of its standard deviations.
_DIFFERENCE_STEP_IN_STDS = 1e-2

# The peak is sought within this many standard deviations of the mean, however steep the likelihood.
_MAX_STDS_TO_PEAK = 1e3

# The peak only places the nodes, so this many bisections locate it well enough.
_N_PEAK_BISECTIONS = 15

# The search for a cavity takes a fixed number of Newton steps, so that JAX can compile it.
_N_NEWTON_STEPS = 5

# A tilted variance is at least this proportion of the cavity's, which keeps its inverse finite.
_MIN_TILTED_VARIANCE_RATIO = 1e-9


def _along_new_first_axis(values: Array, *arrays: Array) -> Array:
    """Reshape a vector so that it broadcasts against the arrays along a new first axis."""
    n_axes = max(np.ndim(array) for array in arrays)
    return values.reshape((-1,) + (1,) * n_axes)


def even_nodes(mean: Array, variance: Array) -> tuple[Array, Array]:
    """Return nodes, (nodes, ...), and weights, (nodes,), that average a smooth function of f."""
    if not np.any(variance):
        return mean[None], np.ones(1)
    nodes = mean + _along_new_first_axis(_EVEN_NODES, mean, variance) * np.sqrt(variance)
    weights = np.exp(_EVEN_NODES**2 / -2)
    return nodes, weights / weights.sum()


def _score_and_information(
    log_likelihood: LogLikelihood, f: Array, variance: Array
) -> tuple[Array, Array]:
    """Compute the score and the information at f by central differences."""
    step = _DIFFERENCE_STEP_IN_STDS * variance**0.5
    below = log_likelihood(f - step)
    at_f = log_likelihood(f)
    above = log_likelihood(f + step)
    score = (above - below) / (2 * step)
    information = (2 * at_f - below - above) / step**2
    return score, information


def _nodes_around_peak(
    variance: Array, information: Array, distance_to_mean: Array | float
) -> tuple[Array, Array]:
    """Return the nodes as offsets from the integrand's peak, and the logarithms of their weights.

    The offsets are width·sinh(u) for evenly spaced u, where the width is that of the peak. They are
    dense at the peak, and yet reach the tails of a normal whose mean is ``distance_to_mean`` away.
    """
    xp = namespace(variance, information)
    width = (1 / variance + xp.abs(information)) ** -0.5
    reach = _REACH_IN_STDS * variance**0.5 + distance_to_mean
    max_u = xp.arcsinh(reach / width)
    u = _along_new_first_axis(np.linspace(-1, 1, _N_PEAK_NODES), max_u) * max_u
    # A node's weight is the derivative of its offset in u, times the spacing of u.
    weights = width * xp.cosh(u) * 2 * max_u / (_N_PEAK_NODES - 1)
    return width * xp.sinh(u), xp.log(weights)


def _find_peak(log_likelihood: LogLikelihood, mean: Array, variance: Array) -> Array:
    """Find the mode of p(y | f) N(f | mean, variance) by bisection.

    The search runs from the mean to mean + variance·score, which is as far as the likelihood could
    pull the mode if it stayed as steep as it is at the mean.
    """
    xp = namespace(mean)
    std = variance**0.5
    step = _DIFFERENCE_STEP_IN_STDS * std
    score_at_mean, _ = _score_and_information(log_likelihood, mean, variance)
    max_shift = variance * score_at_mean

    near_end = mean
    far_end = mean + xp.clip(max_shift, -_MAX_STDS_TO_PEAK * std, _MAX_STDS_TO_PEAK * std)
    for _ in range(_N_PEAK_BISECTIONS):
        middle = (near_end + far_end) / 2
        score = (log_likelihood(middle + step) - log_likelihood(middle)) / step
        # The first factor has the sign of the slope of the integrand.
        is_peak_further = (variance * score - (middle - mean)) * max_shift > 0
        near_end = xp.where(is_peak_further, middle, near_end)
        far_end = xp.where(is_peak_further, far_end, middle)
    return near_end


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
    _, information = _score_and_information(log_likelihood, peak, variance)
    offsets, log_weights = _nodes_around_peak(variance, information, xp.abs(peak - mean))
    nodes = peak + offsets
    log_terms = log_weights + log_likelihood(nodes) - (nodes - mean) ** 2 / (2 * variance)
    return special(log_terms).logsumexp(log_terms, axis=0) - xp.log(2 * np.pi * variance) / 2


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
    offsets, log_weights = _nodes_around_peak(variance, information, distance_to_mean=0.0)
    log_terms = log_weights + log_likelihood(tilted_mean + offsets) - offsets**2 / (2 * variance)

    # Start from the likelihood's score, shrunk where the information is negative, as at an outlier.
    score = score / (1 + variance * xp.maximum(-information, 0))
    for _ in range(_N_NEWTON_STEPS):
        log_masses = log_terms - score * offsets
        masses = xp.exp(log_masses - log_masses.max(0))
        total_mass = masses.sum(0)
        weighted_offsets = masses * offsets
        mean_offset = weighted_offsets.sum(0) / total_mass
        tilted_variance = xp.maximum(
            (weighted_offsets * offsets).sum(0) / total_mass - mean_offset**2,
            _MIN_TILTED_VARIANCE_RATIO * variance,
        )
        # The mean offset should be zero, and its derivative in g is minus the tilted variance. No
        # step moves the tilted mean by more than about one standard deviation.
        max_step = tilted_variance**-0.5
        score = score + xp.clip(mean_offset / tilted_variance, -max_step, max_step)
    return score, 1 / tilted_variance - 1 / variance
