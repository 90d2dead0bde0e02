"""The generalised inverse Gaussian in JAX: gradients of its moments, and exact draws."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp

from .. import _gig
from .._arrays import Array, Scalar
from .._gig import Moments, Peak, find_peak, limits, quadrature
from .._hyperparameters import is_zero

type _Triple = tuple[Array, Array, Array]


def _as_floats(*values: Scalar) -> tuple[Array, ...]:
    return jnp.broadcast_arrays(*(jnp.asarray(value, dtype=float) for value in values))


def _integrate(omega: Array, chi: Array, phi: Array) -> Moments:
    return _gig.integrate(omega, chi, phi, jax.lax.stop_gradient)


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


def gig_moments(omega: Scalar, chi: Scalar, phi: Scalar) -> Moments:
    """In JAX, with exact gradients."""
    return _gig.gig_moments(jnp.asarray(omega, float), chi, phi, _bessel_moments)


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


def _draw_distance(key: Array, peak: Peak) -> Array:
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
    start, stop = limits(*jax.lax.stop_gradient((order, z)))

    def log_mass(order: Array, z: Array, end: Array) -> Array:
        return logsumexp(quadrature(find_peak(order, z), start, end)[1], axis=0)

    def quantile(order: Array, z: Array) -> Array:
        return jnp.exp(log_mass(order, z, distance) - log_mass(order, z, stop))

    density = jnp.exp(-find_peak(order, z).fall(distance) - log_mass(order, z, stop))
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
    peak = find_peak(omega, z)
    distance = _reparameterize(_draw_distance(key, jax.lax.stop_gradient(peak)), omega, z)
    return jnp.where(at_limit, limit, distance + peak.mode + (jnp.log(chi) - jnp.log(phi)) / 2)


def bounded_exp(log_value: Array) -> Array:
    """exp, saturating where the square of the result would leave the floating-point range."""
    limit = 0.4 * np.log(jnp.finfo(log_value.dtype).max)
    return jnp.exp(jnp.clip(log_value, -limit, limit))
