"""Numerics of the generalised inverse Gaussian, density ∝ γ^(ω−1) exp(−(χ/γ + φγ)/2).

In t = ln γ the density is log-concave. At a distance d from its mode the log-density has fallen
by a(e^d − 1 − d) + b(e^−d − 1 + d), so one quadrature rule gives the normaliser and the moments,
and one envelope gives exact draws.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import digamma, gammaln, logsumexp

from .._arrays import Array, Scalar
from .._hyperparameters import is_zero

type _Triple = tuple[Array, Array, Array]

_NODES, _NODE_WEIGHTS = np.polynomial.legendre.leggauss(128)
_NEGLIGIBLE_FALL = 40.0


class Moments(NamedTuple):
    """ln c(ω, χ, φ), ⟨γ⟩, ⟨1/γ⟩ and ⟨ln γ⟩. A moment that does not exist is infinite."""

    log_normalizer: Array
    mean: Array
    mean_inverse: Array
    mean_log: Array


class _Peak(NamedTuple):
    """The mode of t = ln(γ/η), and the coefficients a and b of the fall on its two sides."""

    mode: Array
    right: Array
    left: Array

    def fall(self, distance: Array) -> Array:
        up, down = jnp.expm1(distance), jnp.expm1(-distance)
        return self.right * (up - distance) + self.left * (down + distance)

    def slope(self, distance: Array) -> Array:
        return self.right * jnp.expm1(distance) - self.left * jnp.expm1(-distance)

    def mirrored(self) -> "_Peak":
        return _Peak(-self.mode, self.left, self.right)

    def distance_to_fall(self, fall: float) -> Array:
        """How far right of the mode the log-density has fallen by ``fall``."""
        curvature_axes, gentle = fall / self.right, fall / self.left
        beyond = jnp.minimum(
            jnp.log1p(curvature_axes + jnp.sqrt(2 * curvature_axes)), gentle + jnp.sqrt(2 * gentle)
        )
        return jax.lax.fori_loop(
            0, 5, lambda _, d: d - (self.fall(d) - fall) / self.slope(d), beyond
        )


def _peak(order: Array, z: Array) -> _Peak:
    sign = jnp.where(order >= 0, 1.0, -1.0)
    large = (jnp.sqrt(order**2 + z**2) + sign * order) / 2
    small = (z / 2) * (z / 2 / large)
    return _Peak(
        sign * jnp.log(2 * large / z),
        jnp.where(order >= 0, large, small),
        jnp.where(order >= 0, small, large),
    )


def _limits(order: Array, z: Array) -> tuple[Array, Array]:
    """Distances from the mode that hold all the mass of orders ω − 1 to ω + 1."""
    order, z = jax.lax.stop_gradient((order, z))
    mode, below, above = _peak(order, z).mode, _peak(order - 1, z), _peak(order + 1, z)
    return (
        below.mode - mode - below.mirrored().distance_to_fall(_NEGLIGIBLE_FALL),
        above.mode - mode + above.distance_to_fall(_NEGLIGIBLE_FALL),
    )


def _quadrature(peak: _Peak, start: Array, stop: Array) -> tuple[Array, Array]:
    """Nodes, and the log of each one's unnormalised mass, along a new first axis."""
    shape = (-1,) + (1,) * start.ndim
    half = (stop - start) / 2
    nodes = start + half * (1 + _NODES.reshape(shape))
    return nodes, jnp.log(half * _NODE_WEIGHTS.reshape(shape)) - peak.fall(nodes)


def _as_floats(*values: Scalar) -> tuple[Array, ...]:
    return jnp.broadcast_arrays(*(jnp.asarray(value, dtype=float) for value in values))


def _integrate(omega: Array, chi: Array, phi: Array) -> Moments:
    z, log_eta = jnp.sqrt(chi) * jnp.sqrt(phi), (jnp.log(chi) - jnp.log(phi)) / 2
    peak = _peak(omega, z)
    nodes, log_mass = _quadrature(peak, *_limits(omega, z))
    log_total = logsumexp(log_mass, axis=0)
    log_mass, centre = log_mass - log_total, peak.mode + log_eta
    return Moments(
        omega * centre - peak.right - peak.left + log_total,
        jnp.exp(log_mass + nodes + centre).sum(0),
        jnp.exp(log_mass - nodes - centre).sum(0),
        centre + (jnp.exp(log_mass) * nodes).sum(0),
    )


@jax.custom_jvp
def _bessel_moments(omega: Array, chi: Array, phi: Array) -> Moments:
    return _integrate(omega, chi, phi)


@_bessel_moments.defjvp
def _moments_as_gradient(primals: _Triple, tangents: _Triple) -> tuple[Moments, Moments]:
    """The gradient of ln c is (⟨ln γ⟩, −⟨1/γ⟩/2, −⟨γ⟩/2), which is free of cancellation."""
    moments, change = jax.jvp(_integrate, primals, tangents)
    omega, chi, phi = tangents
    exact = omega * moments.mean_log - (chi * moments.mean_inverse + phi * moments.mean) / 2
    return moments, change._replace(log_normalizer=exact)


def _gamma_moments(shape: Array, rate: Array) -> Moments:
    has_inverse = shape > 1
    return Moments(
        jnp.where(shape > 0, gammaln(shape) - shape * jnp.log(rate), jnp.inf),
        shape / rate,
        jnp.where(has_inverse, rate / jnp.where(has_inverse, shape - 1, 1.0), jnp.inf),
        digamma(shape) - jnp.log(rate),
    )


def _inverse_gamma_moments(shape: Array, rate: Array) -> Moments:
    of_inverse = _gamma_moments(shape, rate)
    return Moments(
        of_inverse.log_normalizer, of_inverse.mean_inverse, of_inverse.mean, -of_inverse.mean_log
    )


def gig_moments(omega: Scalar, chi: Scalar, phi: Scalar) -> Moments:
    """Normaliser and moments, broadcast over the parameters; χ or φ may be zero."""
    is_gamma, is_inverse_gamma = is_zero(chi), is_zero(phi)
    omega, chi, phi = _as_floats(omega, chi, phi)
    if is_gamma:
        return _gamma_moments(omega, phi / 2)
    if is_inverse_gamma:
        return _inverse_gamma_moments(-omega, chi / 2)
    # Each branch gets harmless parameters where it is not chosen, to keep gradients finite.
    no_chi, no_phi = chi == 0, phi == 0
    chi, phi = jnp.where(no_chi, 1.0, chi), jnp.where(no_phi, 1.0, phi)
    return jax.tree.map(
        lambda gamma, inverse, rest: jnp.where(no_chi, gamma, jnp.where(no_phi, inverse, rest)),
        _gamma_moments(jnp.where(no_chi, omega, 2.0), phi / 2),
        _inverse_gamma_moments(jnp.where(no_phi, -omega, 2.0), chi / 2),
        _bessel_moments(omega, chi, phi),
    )


def log_bessel_k(order: Scalar, z: Scalar) -> Array:
    """Compute ln K, where K is the modified Bessel function of the second kind.

    It is differentiable in both arguments and does not overflow at large orders.

    Parameters
    ----------
    order
        Any real number.
    z
        Positive.

    Returns
    -------
    jax.Array
        ln K_order(z), broadcast over the two.
    """
    order, z = _as_floats(order, z)
    return _bessel_moments(order, z, z).log_normalizer - jnp.log(2.0)


def _draw_distance(key: Array, peak: _Peak) -> Array:
    """Rejection sampling under a flat top with exponential tails."""
    right, left = peak.distance_to_fall(1.0), peak.mirrored().distance_to_fall(1.0)
    right_tail, left_tail = 1 / peak.slope(right), -1 / peak.slope(-left)
    right, left = right - right_tail * peak.fall(right), left - left_tail * peak.fall(-left)

    def attempt(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        key, accepted = carry
        key, uniform_key, exponential_key = jax.random.split(key, 3)
        place = jax.random.uniform(uniform_key, right.shape)
        place = place * (left_tail + left + right + right_tail) - left - left_tail
        depth, slack = jax.random.exponential(exponential_key, (2, *right.shape))
        proposal = jnp.where(place < -left, -left - left_tail * depth, place)
        proposal = jnp.where(place > right, right + right_tail * depth, proposal)
        depth = jnp.where((place < -left) | (place > right), depth, 0.0)
        take = jnp.isinf(accepted) & ~(peak.fall(proposal) - depth > slack)
        return key, jnp.where(take, proposal, accepted)

    pending: tuple[Array, Array] = key, jnp.full(right.shape, jnp.inf, right.dtype)
    return jax.lax.while_loop(lambda carry: jnp.isinf(carry[1]).any(), attempt, pending)[1]


@jax.custom_jvp
def _reparameterize(distance: Array, order: Array, z: Array) -> Array:
    """The identity on a draw, with the gradient that holds its quantile fixed."""
    return distance


@_reparameterize.defjvp
def _implicit_gradient(primals: _Triple, tangents: _Triple) -> tuple[Array, Array]:
    distance, order, z = primals
    start, stop = _limits(order, z)

    def log_mass(order: Array, z: Array, end: Array) -> Array:
        return logsumexp(_quadrature(_peak(order, z), start, end)[1], axis=0)

    def quantile(order: Array, z: Array) -> Array:
        return jnp.exp(log_mass(order, z, distance) - log_mass(order, z, stop))

    density = jnp.exp(-_peak(order, z).fall(distance) - log_mass(order, z, stop))
    return distance, -jax.jvp(quantile, (order, z), tangents[1:])[1] / density


def draw_log_gig(key: Array, omega: Scalar, chi: Scalar, phi: Scalar) -> Array:
    """One exact, differentiable draw of ln γ for each entry of the broadcast parameters."""
    is_limit = is_zero(chi) or is_zero(phi)
    omega, chi, phi = _as_floats(omega, chi, phi)
    at_limit = (chi == 0) | (phi == 0)
    log_gamma = jax.random.loggamma(key, jnp.where(at_limit, jnp.abs(omega), 1.0))
    limit = jnp.sign(omega) * (log_gamma - jnp.log((chi + phi) / 2))
    if is_limit:
        return limit
    chi, phi = jnp.where(at_limit, 1.0, chi), jnp.where(at_limit, 1.0, phi)
    z = jnp.sqrt(chi) * jnp.sqrt(phi)
    peak = _peak(omega, z)
    distance = _reparameterize(_draw_distance(key, jax.lax.stop_gradient(peak)), omega, z)
    return jnp.where(at_limit, limit, distance + peak.mode + (jnp.log(chi) - jnp.log(phi)) / 2)


def bounded_exp(log_value: Array) -> Array:
    """exp, saturating where the square of the result would leave the floating-point range."""
    limit = 0.4 * np.log(jnp.finfo(log_value.dtype).max)
    return jnp.exp(jnp.clip(log_value, -limit, limit))
