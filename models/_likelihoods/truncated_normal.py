"""This module computes with a standard normal that is truncated to an interval (a, b).

Φ is the standard normal's distribution function, and pdf its density. Values and gradients stay
finite however far into a tail the interval lies.
"""

from typing import NamedTuple

import numpy as np

from .._arrays import Array, namespace, special

LOG_ROOT_2PI = np.log(2 * np.pi) / 2

# An infinite end is replaced by one this many standard deviations away, for a finite gradient.
_FAR_END = 1e6

# ln(Φ(a)/Φ(b)) is at most this, so that an interval whose ends round together has a finite ln mass.
_MAX_LOG_TAIL_RATIO = -1e-30

# Above this z the inverse Mills ratio is zero for all purposes, and erfcx would soon overflow.
_MAX_MILLS_ARGUMENT = 25.0
# Below this z, Φ(z) would soon underflow, even in float32.
_MIN_DIRECT_ARGUMENT = -12.0


class TruncatedMoments(NamedTuple):
    """These describe a standard normal that is truncated to an interval."""

    mean: Array
    variance: Array
    entropy: Array


def _has_no_underflow(z: Array) -> bool:
    """Say whether Φ(z) can be used directly. In SciPy it is twice as quick as the safe forms."""
    return namespace(z) is np and bool(np.min(z, initial=0) > _MIN_DIRECT_ARGUMENT)


def log_ndtr(z: Array) -> Array:
    """Compute ln Φ(z), to an absolute error of about 10⁻¹⁶."""
    return np.log(special(z).ndtr(z)) if _has_no_underflow(z) else special(z).log_ndtr(z)


def inverse_mills(z: Array) -> Array:
    """Compute the inverse Mills ratio pdf(z)/Φ(z), which is the mean of a normal above −z."""
    z = namespace(z).minimum(z, _MAX_MILLS_ARGUMENT)
    if _has_no_underflow(z):
        return np.exp(z**2 / -2 - LOG_ROOT_2PI) / special(z).ndtr(z)
    return np.sqrt(2 / np.pi) / special(z).erfcx(z / -np.sqrt(2))


def standard_ends(low: Array, high: Array, mean: Array, variance: Array) -> tuple[Array, Array]:
    """Convert an interval's ends to a and b: finite numbers of standard deviations from the mean.

    An interval that is a single point becomes (−1, 1). The caller must treat such a point apart,
    and the placeholder keeps the branch that it discards from being NaN.
    """
    xp = namespace(low, mean, variance)

    def standardize(end: Array, if_infinite: float) -> Array:
        is_finite = xp.isfinite(end)
        finite_end = xp.where(is_finite, end, 0.0)
        return xp.where(is_finite, (finite_end - mean) / variance**0.5, if_infinite)

    is_point = low == high
    a = xp.where(is_point, -1.0, standardize(low, if_infinite=-_FAR_END))
    b = xp.where(is_point, 1.0, standardize(high, if_infinite=_FAR_END))
    return a, b


def log_mass(a: Array, b: Array) -> Array:
    """Compute ln(Φ(b) − Φ(a)).

    Φ is precise only in the lower tail, so an interval that is mostly above zero is reflected.
    """
    xp = namespace(a, b)
    precise_log_ndtr = special(a, b).log_ndtr
    is_reflected = a + b > 0
    log_smaller_tail = precise_log_ndtr(xp.where(is_reflected, -b, a))
    log_larger_tail = precise_log_ndtr(xp.where(is_reflected, -a, b))
    log_ratio = xp.minimum(log_smaller_tail - log_larger_tail, _MAX_LOG_TAIL_RATIO)
    return log_larger_tail + xp.log(-xp.expm1(log_ratio))


def truncated_moments(a: Array, b: Array) -> TruncatedMoments:
    """Compute the mean, the variance and the entropy of a standard normal between a and b.

    If p is the truncated density, then ⟨z⟩ = p(a) − p(b) and ⟨z²⟩ = 1 + a·p(a) − b·p(b).
    """
    xp = namespace(a, b)
    log_normalizer = log_mass(a, b)
    density_at_a = xp.exp(a**2 / -2 - LOG_ROOT_2PI - log_normalizer)
    density_at_b = xp.exp(b**2 / -2 - LOG_ROOT_2PI - log_normalizer)
    mean = density_at_a - density_at_b
    mean_square = 1 + (a * density_at_a - b * density_at_b)
    return TruncatedMoments(
        mean=mean,
        variance=xp.clip(mean_square - mean**2, 0, 1),
        entropy=LOG_ROOT_2PI + log_normalizer + mean_square / 2,
    )
