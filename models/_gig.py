"""This module computes the normaliser and the moments of the generalised inverse Gaussian (GIG).

The density is γ^(ω−1) exp(−(χ/γ + φγ)/2)/c(ω, χ, φ). With z = √(χφ) and η = √(χ/φ), the variable
t = ln(γ/η) has the log density ωt − z·cosh t plus a constant, which is concave. At a *distance* d
from its mode, that log density lies below its maximum by the *fall*

    a(e^d − 1 − d) + b(e^−d − 1 + d),    where a − b = ω and ab = z²/4.

So a single quadrature rule over d gives the normaliser and all the moments. The functions run on
NumPy or JAX arrays, and ``_numpyro/gig.py`` adds gradients and draws for JAX.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ._arrays import Array, Scalar, namespace, special
from ._hyperparameters import is_zero

# This Gauss-Legendre rule on (−1, 1) is stretched between the limits of integration.
_NODES, _NODE_WEIGHTS = np.polynomial.legendre.leggauss(128)

# Those limits are where the log density has fallen by this much, since e^−40 is lost in rounding.
_NEGLIGIBLE_FALL = 40.0

# The search for a limit takes a fixed number of Newton steps, so that JAX can compile it.
_N_NEWTON_STEPS = 5

# A gamma distribution whose moments are discarded gets this shape, for which they are all finite.
_PLACEHOLDER_SHAPE = 2.0


class Moments(NamedTuple):
    """These are the GIG's log normaliser and its moments. One that does not exist is infinite."""

    log_normalizer: Array  # ln c(ω, χ, φ)
    mean: Array  # ⟨γ⟩
    mean_inverse: Array  # ⟨1/γ⟩
    mean_log: Array  # ⟨ln γ⟩


class Peak(NamedTuple):
    """A peak describes the log density of t by its mode, and by how it falls away from there."""

    mode: Array
    a: Array  # the coefficient of the term of the fall that dominates to the right of the mode
    b: Array  # the coefficient of the term that dominates to the left

    def fall(self, distance: Array) -> Array:
        """Compute how far the log density lies below its maximum, at this distance."""
        xp = namespace(distance)
        return self.a * (xp.expm1(distance) - distance) + self.b * (xp.expm1(-distance) + distance)

    def slope(self, distance: Array) -> Array:
        """Compute the derivative of the fall in the distance."""
        xp = namespace(distance)
        return self.a * xp.expm1(distance) - self.b * xp.expm1(-distance)

    def mirrored(self) -> "Peak":
        """Return the peak of −t, whose right side is the left side of this peak."""
        return Peak(mode=-self.mode, a=self.b, b=self.a)

    def distance_to_fall(self, fall: float) -> Array:
        """Find how far to the right of the mode the log density has fallen by this much.

        Either term of the fall gives an upper bound on that distance. The fall is convex, so
        Newton's method descends from the smaller bound without overshooting.
        """
        xp = namespace(self.a)
        fall_over_a = fall / self.a
        fall_over_b = fall / self.b
        bound_from_a = xp.log1p(fall_over_a + xp.sqrt(2 * fall_over_a))
        bound_from_b = fall_over_b + xp.sqrt(2 * fall_over_b)
        distance = xp.minimum(bound_from_a, bound_from_b)
        for _ in range(_N_NEWTON_STEPS):
            distance = distance - (self.fall(distance) - fall) / self.slope(distance)
        return distance


def find_peak(order: Array, z: Array) -> Peak:
    """Find the peak of t for the order ω and for z."""
    xp = namespace(order, z)
    is_positive = order >= 0
    sign = xp.where(is_positive, 1.0, -1.0)
    # The smaller coefficient comes from ab = z²/4, since a − b = ω would lose it to cancellation.
    larger_coefficient = (xp.sqrt(order**2 + z**2) + sign * order) / 2
    smaller_coefficient = (z / 2) * (z / 2 / larger_coefficient)
    return Peak(
        mode=sign * xp.log(2 * larger_coefficient / z),
        a=xp.where(is_positive, larger_coefficient, smaller_coefficient),
        b=xp.where(is_positive, smaller_coefficient, larger_coefficient),
    )


def integration_limits(order: Array, z: Array) -> tuple[Array, Array]:
    """Return the distances from the mode between which all the integrals have their mass.

    The integrands of ⟨1/γ⟩ and ⟨γ⟩ are the densities of the orders ω − 1 and ω + 1. They reach the
    furthest to the left and to the right.
    """
    mode = find_peak(order, z).mode
    left_peak = find_peak(order - 1, z)
    right_peak = find_peak(order + 1, z)
    lower_limit = left_peak.mode - mode - left_peak.mirrored().distance_to_fall(_NEGLIGIBLE_FALL)
    upper_limit = right_peak.mode - mode + right_peak.distance_to_fall(_NEGLIGIBLE_FALL)
    return lower_limit, upper_limit


def quadrature(peak: Peak, start: Array, stop: Array) -> tuple[Array, Array]:
    """Return nodes between two distances, and the logarithm of each node's unnormalised mass.

    The nodes run along a new first axis.
    """
    xp = namespace(start)
    node_shape = (-1,) + (1,) * start.ndim
    half_width = (stop - start) / 2
    nodes = start + half_width * (1 + _NODES.reshape(node_shape))
    log_weights = xp.log(half_width * _NODE_WEIGHTS.reshape(node_shape))
    return nodes, log_weights - peak.fall(nodes)


def integrate(
    omega: Array,
    chi: Array,
    phi: Array,
    stop_gradient: Callable[[Any], Any] = lambda arrays: arrays,
) -> Moments:
    """Compute the moments by quadrature, for positive χ and φ.

    JAX passes its ``stop_gradient``, so that the limits of integration are not differentiated.
    """
    xp = namespace(omega, chi, phi)
    z = xp.sqrt(chi) * xp.sqrt(phi)
    log_eta = (xp.log(chi) - xp.log(phi)) / 2
    peak = find_peak(omega, z)
    lower_limit, upper_limit = integration_limits(*stop_gradient((omega, z)))
    distances, log_masses = quadrature(peak, lower_limit, upper_limit)

    log_total_mass = xp.log(xp.exp(log_masses).sum(0))
    log_probabilities = log_masses - log_total_mass
    log_gamma_at_mode = peak.mode + log_eta
    return Moments(
        log_normalizer=omega * log_gamma_at_mode - peak.a - peak.b + log_total_mass,
        mean=xp.exp(log_probabilities + distances + log_gamma_at_mode).sum(0),
        mean_inverse=xp.exp(log_probabilities - distances - log_gamma_at_mode).sum(0),
        mean_log=log_gamma_at_mode + (xp.exp(log_probabilities) * distances).sum(0),
    )


def _gamma_moments(shape: Array, rate: Array) -> Moments:
    """Compute the moments of the limit χ = 0, where γ has a gamma distribution."""
    xp = namespace(shape, rate)
    functions = special(shape, rate)
    has_mean_inverse = shape > 1
    divisor = xp.where(has_mean_inverse, shape - 1, 1.0)  # never zero, for a finite gradient
    return Moments(
        log_normalizer=xp.where(shape > 0, functions.gammaln(shape) - shape * xp.log(rate), xp.inf),
        mean=shape / rate,
        mean_inverse=xp.where(has_mean_inverse, rate / divisor, xp.inf),
        mean_log=functions.digamma(shape) - xp.log(rate),
    )


def _inverse_gamma_moments(shape: Array, rate: Array) -> Moments:
    """Compute the moments of the limit φ = 0, where 1/γ has a gamma distribution."""
    reciprocal = _gamma_moments(shape, rate)
    return Moments(
        log_normalizer=reciprocal.log_normalizer,
        mean=reciprocal.mean_inverse,
        mean_inverse=reciprocal.mean,
        mean_log=-reciprocal.mean_log,
    )


def gig_moments(
    omega: Scalar, chi: Scalar, phi: Scalar, general_moments: Callable[..., Moments] = integrate
) -> Moments:
    """Compute the normaliser and the moments, broadcast over the parameters. χ or φ can be zero.

    ``general_moments`` handles the entries where both are positive. If χ or φ is a plain Python
    zero, then it is never called.
    """
    xp = namespace(omega, chi, phi)
    omegas, chis, phis = xp.broadcast_arrays(
        *(xp.asarray(parameter, float) for parameter in (omega, chi, phi))
    )
    if is_zero(chi):
        return _gamma_moments(omegas, phis / 2)
    if is_zero(phi):
        return _inverse_gamma_moments(-omegas, chis / 2)

    # Any entry can be at a limit, so all three cases are computed. Each gets harmless parameters
    # for the entries that do not use it, which keeps the gradients finite.
    is_gamma = chis == 0
    is_inverse_gamma = phis == 0
    chis = xp.where(is_gamma, 1.0, chis)
    phis = xp.where(is_inverse_gamma, 1.0, phis)
    cases = (
        _gamma_moments(xp.where(is_gamma, omegas, _PLACEHOLDER_SHAPE), phis / 2),
        _inverse_gamma_moments(xp.where(is_inverse_gamma, -omegas, _PLACEHOLDER_SHAPE), chis / 2),
        general_moments(omegas, chis, phis),
    )

    def select(if_gamma: Array, if_inverse_gamma: Array, otherwise: Array) -> Array:
        return xp.where(is_gamma, if_gamma, xp.where(is_inverse_gamma, if_inverse_gamma, otherwise))

    return Moments._make(map(select, *cases))
