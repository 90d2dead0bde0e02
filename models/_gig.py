"""Numerics of the generalised inverse Gaussian, density ∝ γ^(ω−1) exp(−(χ/γ + φγ)/2).

In t = ln γ the density is log-concave. At a distance d from its mode the log-density has fallen
by a(e^d − 1 − d) + b(e^−d − 1 + d), so one quadrature rule gives the normaliser and the moments.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ._arrays import Array, Scalar, namespace, special
from ._hyperparameters import is_zero

_NODES, _NODE_WEIGHTS = np.polynomial.legendre.leggauss(128)
_NEGLIGIBLE_FALL = 40.0


class Moments(NamedTuple):
    """ln c(ω, χ, φ), ⟨γ⟩, ⟨1/γ⟩ and ⟨ln γ⟩. A moment that does not exist is infinite."""

    log_normalizer: Array
    mean: Array
    mean_inverse: Array
    mean_log: Array


class Peak(NamedTuple):
    """The mode of t = ln(γ/η), and the coefficients a and b of the fall on its two sides."""

    mode: Array
    right: Array
    left: Array

    def fall(self, distance: Array) -> Array:
        xp = namespace(distance)
        up, down = xp.expm1(distance), xp.expm1(-distance)
        return self.right * (up - distance) + self.left * (down + distance)

    def slope(self, distance: Array) -> Array:
        xp = namespace(distance)
        return self.right * xp.expm1(distance) - self.left * xp.expm1(-distance)

    def mirrored(self) -> "Peak":
        return Peak(-self.mode, self.left, self.right)

    def distance_to_fall(self, fall: float) -> Array:
        """How far right of the mode the log-density has fallen by ``fall``."""
        xp, steep, gentle = namespace(self.right), fall / self.right, fall / self.left
        beyond = xp.minimum(xp.log1p(steep + xp.sqrt(2 * steep)), gentle + xp.sqrt(2 * gentle))
        for _ in range(5):
            beyond = beyond - (self.fall(beyond) - fall) / self.slope(beyond)
        return beyond


def find_peak(order: Array, z: Array) -> Peak:
    xp = namespace(order, z)
    sign = xp.where(order >= 0, 1.0, -1.0)
    large = (xp.sqrt(order**2 + z**2) + sign * order) / 2
    small = (z / 2) * (z / 2 / large)
    return Peak(
        sign * xp.log(2 * large / z),
        xp.where(order >= 0, large, small),
        xp.where(order >= 0, small, large),
    )


def limits(order: Array, z: Array) -> tuple[Array, Array]:
    """Distances from the mode that hold all the mass of orders ω − 1 to ω + 1."""
    mode, below, above = find_peak(order, z).mode, find_peak(order - 1, z), find_peak(order + 1, z)
    return (
        below.mode - mode - below.mirrored().distance_to_fall(_NEGLIGIBLE_FALL),
        above.mode - mode + above.distance_to_fall(_NEGLIGIBLE_FALL),
    )


def quadrature(peak: Peak, start: Array, stop: Array) -> tuple[Array, Array]:
    """Nodes, and the log of each one's unnormalised mass, along a new first axis."""
    xp, shape = namespace(start), (-1,) + (1,) * start.ndim
    half = (stop - start) / 2
    nodes = start + half * (1 + _NODES.reshape(shape))
    return nodes, xp.log(half * _NODE_WEIGHTS.reshape(shape)) - peak.fall(nodes)


def integrate(
    omega: Array, chi: Array, phi: Array, held: Callable[[Any], Any] = lambda ends: ends
) -> Moments:
    """For positive χ and φ. JAX passes ``held`` to keep gradients out of the limits."""
    xp = namespace(omega, chi, phi)
    z, log_eta = xp.sqrt(chi) * xp.sqrt(phi), (xp.log(chi) - xp.log(phi)) / 2
    peak = find_peak(omega, z)
    nodes, log_mass = quadrature(peak, *limits(*held((omega, z))))
    log_total = xp.log(xp.exp(log_mass).sum(0))
    log_mass, centre = log_mass - log_total, peak.mode + log_eta
    return Moments(
        omega * centre - peak.right - peak.left + log_total,
        xp.exp(log_mass + nodes + centre).sum(0),
        xp.exp(log_mass - nodes - centre).sum(0),
        centre + (xp.exp(log_mass) * nodes).sum(0),
    )


def _gamma_moments(shape: Array, rate: Array) -> Moments:
    xp, has_inverse, functions = namespace(shape, rate), shape > 1, special(shape, rate)
    return Moments(
        xp.where(shape > 0, functions.gammaln(shape) - shape * xp.log(rate), xp.inf),
        shape / rate,
        xp.where(has_inverse, rate / xp.where(has_inverse, shape - 1, 1.0), xp.inf),
        functions.digamma(shape) - xp.log(rate),
    )


def _inverse_gamma_moments(shape: Array, rate: Array) -> Moments:
    of_inverse = _gamma_moments(shape, rate)
    return Moments(
        of_inverse.log_normalizer, of_inverse.mean_inverse, of_inverse.mean, -of_inverse.mean_log
    )


def gig_moments(
    omega: Scalar, chi: Scalar, phi: Scalar, of_interior: Callable[..., Moments] = integrate
) -> Moments:
    """Normaliser and moments, broadcast over the parameters; χ or φ may be zero."""
    xp, is_gamma, is_inverse_gamma = namespace(omega, chi, phi), is_zero(chi), is_zero(phi)
    order, a, b = xp.broadcast_arrays(*(xp.asarray(v, float) for v in (omega, chi, phi)))
    if is_gamma:
        return _gamma_moments(order, b / 2)
    if is_inverse_gamma:
        return _inverse_gamma_moments(-order, a / 2)
    # Each branch gets harmless parameters where it is not chosen, to keep gradients finite.
    no_chi, no_phi = a == 0, b == 0
    a, b = xp.where(no_chi, 1.0, a), xp.where(no_phi, 1.0, b)
    branches = zip(
        _gamma_moments(xp.where(no_chi, order, 2.0), b / 2),
        _inverse_gamma_moments(xp.where(no_phi, -order, 2.0), a / 2),
        of_interior(order, a, b),
        strict=True,
    )
    return Moments._make(xp.where(no_chi, g, xp.where(no_phi, i, rest)) for g, i, rest in branches)
