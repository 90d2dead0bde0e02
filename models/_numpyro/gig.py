"""This module gives the generalised inverse Gaussian (GIG) exact gradients and exact draws in JAX.

The density is γ^(ω−1) exp(−(χ/γ + φγ)/2)/c(ω, χ, φ). With z = √(χφ) and η = √(χ/φ), the variable
t = ln(γ/η) has a log-concave density that depends only on the order ω and on z. Below, a *distance*
is t minus its mode, and the *fall* is how far the log density at t lies below its maximum. The
quadrature, which NumPy shares, is in ``models/_gig.py``.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp

from .. import _gig
from .._arrays import Array, Scalar
from .._gig import Moments, Peak, find_peak, integration_limits, quadrature
from .._hyperparameters import is_zero

type _Triple = tuple[Array, Array, Array]

# The envelope for rejection sampling touches the log density where that has fallen by this much,
# which is the usual choice for a log-concave density.
_FALL_AT_TANGENT = 1.0

# ``bounded_exp`` keeps its exponent within this fraction of the largest that a float allows. It is
# under a half, so that the result can be squared with room to spare.
_MAX_EXPONENT_FRACTION = 0.4


def _broadcast_floats(*values: Scalar) -> tuple[Array, ...]:
    return jnp.broadcast_arrays(*(jnp.asarray(value, dtype=float) for value in values))


# --- The normaliser and the moments ---


def _integrate(omega: Array, chi: Array, phi: Array) -> Moments:
    """Compute the moments by quadrature, without differentiating the limits of integration."""
    return _gig.integrate(omega, chi, phi, stop_gradient=jax.lax.stop_gradient)


@jax.custom_jvp
def _bessel_moments(omega: Array, chi: Array, phi: Array) -> Moments:
    """Compute ln c and the moments for positive χ and φ, where c involves a Bessel function."""
    return _integrate(omega, chi, phi)


@_bessel_moments.defjvp
def _bessel_moments_jvp(primals: _Triple, tangents: _Triple) -> tuple[Moments, Moments]:
    """Differentiate the moments automatically, but ln c by an identity that has no cancellation.

    The gradient of ln c with respect to (ω, χ, φ) is (⟨ln γ⟩, −⟨1/γ⟩/2, −⟨γ⟩/2).
    """
    moments, moment_tangents = jax.jvp(_integrate, primals, tangents)
    d_omega, d_chi, d_phi = tangents
    d_log_normalizer = (
        d_omega * moments.mean_log - (d_chi * moments.mean_inverse + d_phi * moments.mean) / 2
    )
    return moments, moment_tangents._replace(log_normalizer=d_log_normalizer)


def gig_moments(omega: Scalar, chi: Scalar, phi: Scalar) -> Moments:
    """Compute ln c, ⟨γ⟩, ⟨1/γ⟩ and ⟨ln γ⟩ in JAX, with exact gradients. χ or φ can be zero."""
    return _gig.gig_moments(jnp.asarray(omega, float), chi, phi, general_moments=_bessel_moments)


def log_bessel_k(order: Scalar, z: Scalar) -> Array:
    """Compute ln K, where K is the modified Bessel function of the second kind.

    It is differentiable in both arguments and does not overflow at large orders.

    Parameters
    ----------
    order
        The order, which can be any real number.
    z
        The argument, which must be positive.

    Returns
    -------
    jax.Array
        ln K_order(z), broadcast over the two arguments.
    """
    order, z = _broadcast_floats(order, z)
    # The GIG's normaliser at χ = φ = z is 2 K_order(z).
    return _bessel_moments(order, z, z).log_normalizer - jnp.log(2.0)


# --- Draws ---


def _draw_distance(key: Array, peak: Peak) -> Array:
    """Draw distances from the mode, by rejection sampling.

    The log density is concave, so it lies below its maximum and below any tangent. The envelope is
    therefore flat around the mode, and follows a tangent on each side, as an exponential tail.
    """
    right_tangent_point = peak.distance_to_fall(_FALL_AT_TANGENT)
    left_tangent_point = peak.mirrored().distance_to_fall(_FALL_AT_TANGENT)
    # The flat top has a height of 1, so the scale of each exponential tail is also its area.
    right_scale = 1 / peak.slope(right_tangent_point)
    left_scale = -1 / peak.slope(-left_tangent_point)
    # The flat top runs from −left_edge to right_edge, where the tangents meet it.
    right_edge = right_tangent_point - right_scale * peak.fall(right_tangent_point)
    left_edge = left_tangent_point - left_scale * peak.fall(-left_tangent_point)
    shape = right_edge.shape

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        """Make one proposal for every entry. An entry is infinite until it accepts a proposal."""
        key, draws = state
        key, uniform_key, exponential_key = jax.random.split(key, 3)

        # A uniform position along the envelope's area falls in the flat top or in either tail.
        uniform = jax.random.uniform(uniform_key, shape)
        total_area = left_scale + left_edge + right_edge + right_scale
        position = uniform * total_area - left_edge - left_scale
        tail_fall, threshold = jax.random.exponential(exponential_key, (2, *shape))
        is_in_left_tail = position < -left_edge
        is_in_right_tail = position > right_edge
        proposal = jnp.where(is_in_left_tail, -left_edge - left_scale * tail_fall, position)
        proposal = jnp.where(is_in_right_tail, right_edge + right_scale * tail_fall, proposal)
        envelope_fall = jnp.where(is_in_left_tail | is_in_right_tail, tail_fall, 0.0)

        # The threshold is exponential, so this accepts with the probability density/envelope. A
        # NaN is never rejected, so that invalid parameters cannot make the loop run for ever.
        is_rejected = peak.fall(proposal) - envelope_fall > threshold
        return key, jnp.where(jnp.isinf(draws) & ~is_rejected, proposal, draws)

    def is_unfinished(state: tuple[Array, Array]) -> Array:
        _, draws = state
        return jnp.isinf(draws).any()

    initial_state: tuple[Array, Array] = (key, jnp.full(shape, jnp.inf, right_edge.dtype))
    _, distances = jax.lax.while_loop(is_unfinished, attempt, initial_state)
    return distances


@jax.custom_jvp
def _reparameterize(distance: Array, order: Array, z: Array) -> Array:
    """Return a draw unchanged, but give it the gradient that holds its quantile fixed."""
    return distance


@_reparameterize.defjvp
def _reparameterize_jvp(primals: _Triple, tangents: _Triple) -> tuple[Array, Array]:
    """Differentiate a draw x by implicit reparameterisation.

    If the distribution function F(x; θ) stays fixed as θ changes, then dx = −(∂F/∂θ) dθ / p(x).
    """
    distance, order, z = primals
    _, d_order, d_z = tangents
    lower_limit, upper_limit = integration_limits(*jax.lax.stop_gradient((order, z)))

    def log_mass_below(end: Array, order: Array, z: Array) -> Array:
        _, log_masses = quadrature(find_peak(order, z), lower_limit, end)
        return logsumexp(log_masses, axis=0)

    def cdf_at_draw(order: Array, z: Array) -> Array:
        return jnp.exp(log_mass_below(distance, order, z) - log_mass_below(upper_limit, order, z))

    density = jnp.exp(-find_peak(order, z).fall(distance) - log_mass_below(upper_limit, order, z))
    _, d_cdf = jax.jvp(cdf_at_draw, (order, z), (d_order, d_z))
    return distance, -d_cdf / density


def draw_log_gig(key: Array, omega: Scalar, chi: Scalar, phi: Scalar) -> Array:
    """Make one exact, differentiable draw of ln γ for each entry of the broadcast parameters.

    The family has two limits. If χ = 0, then γ ~ Gamma(ω, rate φ/2). If φ = 0, then
    1/γ ~ Gamma(−ω, rate χ/2).
    """
    is_always_limit = is_zero(chi) or is_zero(phi)
    omega, chi, phi = _broadcast_floats(omega, chi, phi)
    is_limit = (chi == 0) | (phi == 0)

    # Each of the two branches gets the harmless parameter 1 for the entries that do not use it.
    log_standard_gamma = jax.random.loggamma(key, jnp.where(is_limit, jnp.abs(omega), 1.0))
    limit_draws = jnp.sign(omega) * (log_standard_gamma - jnp.log((chi + phi) / 2))
    if is_always_limit:
        return limit_draws

    chi = jnp.where(is_limit, 1.0, chi)
    phi = jnp.where(is_limit, 1.0, phi)
    z = jnp.sqrt(chi) * jnp.sqrt(phi)
    peak = find_peak(omega, z)
    distance = _draw_distance(key, jax.lax.stop_gradient(peak))
    t = _reparameterize(distance, omega, z) + peak.mode
    log_eta = (jnp.log(chi) - jnp.log(phi)) / 2
    return jnp.where(is_limit, limit_draws, t + log_eta)


def bounded_exp(log_value: Array) -> Array:
    """Compute exp, saturating before the square of the result could overflow or underflow."""
    max_exponent = _MAX_EXPONENT_FRACTION * np.log(jnp.finfo(log_value.dtype).max)
    return jnp.exp(jnp.clip(log_value, -max_exponent, max_exponent))
