"""NumPyro distributions for the mixing density and for the marginal prior of a weight block."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from numpyro import distributions
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import promote_shapes, validate_sample

from ._arrays import Array, Scalar
from ._gig import Moments
from ._hyperparameters import is_zero
from ._numpyro.gig import bounded_exp, draw_log_gig, gig_moments, log_bessel_k

__all__ = ["GIG", "MatrixGeneralizedHyperbolic", "log_bessel_k"]


class GIG(Distribution):
    """The generalised inverse Gaussian (eq. 4), with density ∝ γ^(ω−1) exp(−(χ/γ + φγ)/2).

    Draws are exact and reparameterised. Moments that do not exist are infinite.

    Parameters
    ----------
    omega, chi, phi
        With ``chi=0`` and ω > 0 it is Gamma(ω, rate φ/2). With ``phi=0`` and ω < 0 it is the
        inverse of Gamma(−ω, rate χ/2). Otherwise χ and φ are positive.
    validate_args
        As for any NumPyro distribution.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {
        "omega": constraints.real,
        "chi": constraints.nonnegative,
        "phi": constraints.nonnegative,
    }
    support = constraints.positive
    reparametrized_params: ClassVar[list[str]] = ["omega", "chi", "phi"]
    pytree_data_fields = ("omega", "chi", "phi")
    pytree_aux_fields = ("_no_chi", "_no_phi")

    def __init__(
        self, omega: Scalar, chi: Scalar, phi: Scalar, *, validate_args: bool | None = None
    ):
        self._no_chi, self._no_phi = is_zero(chi), is_zero(phi)
        self.omega, self.chi, self.phi = promote_shapes(omega, chi, phi)
        shape = jnp.broadcast_shapes(jnp.shape(omega), jnp.shape(chi), jnp.shape(phi))
        super().__init__(batch_shape=shape, validate_args=validate_args)
        if not any(isinstance(value, jax.core.Tracer) for value in (omega, chi, phi)):
            omega, chi, phi = np.broadcast_arrays(omega, chi, phi)
            if not np.all(((chi > 0) | (omega > 0)) & ((phi > 0) | (omega < 0))):
                raise ValueError(
                    "GIG needs chi > 0 and phi > 0, or chi = 0 with omega > 0, "
                    "or phi = 0 with omega < 0."
                )

    def _parameters(self, omega: Scalar) -> tuple[Scalar, Scalar, Scalar]:
        return omega, 0.0 if self._no_chi else self.chi, 0.0 if self._no_phi else self.phi

    def _moments(self, extra_order: float = 0.0) -> Moments:
        omega = jnp.broadcast_to(self.omega + extra_order, self.batch_shape)
        return gig_moments(*self._parameters(omega))

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        omega = jnp.broadcast_to(self.omega, (*sample_shape, *self.batch_shape))
        return bounded_exp(draw_log_gig(key, *self._parameters(omega)))

    @validate_sample
    def log_prob(self, value: Any) -> Array:
        log_normalizer = gig_moments(*self._parameters(self.omega)).log_normalizer
        exponent = (self.chi / value + self.phi * value) / 2
        return (self.omega - 1) * jnp.log(value) - exponent - log_normalizer

    @property
    def mean(self) -> Array:
        """⟨γ⟩."""
        return self._moments().mean

    @property
    def mean_inverse(self) -> Array:
        """⟨1/γ⟩."""
        return self._moments().mean_inverse

    @property
    def mean_log(self) -> Array:
        """⟨ln γ⟩."""
        return self._moments().mean_log

    @property
    def variance(self) -> Array:
        """⟨γ²⟩ − ⟨γ⟩²."""
        mean = self.mean
        return jnp.where(jnp.isinf(mean), jnp.inf, mean * (self._moments(1.0).mean - mean))


def is_gamma_limit(distribution: Distribution) -> bool:
    """Whether this is a GIG whose χ or φ is a plain zero."""
    return isinstance(distribution, GIG) and (distribution._no_chi or distribution._no_phi)


class MatrixGeneralizedHyperbolic(Distribution):
    """The marginal of eq. 5: W | γ ~ MN(0, Σ, Ω/γ) with γ ~ GIG(ω, χ, φ).

    Parameters
    ----------
    omega, chi, phi
        Those of :class:`GIG`.
    scale_tril_row, scale_tril_column
        The Cholesky factors of Σ (P×P) and Ω (D×D), as in
        :class:`numpyro.distributions.MatrixNormal`.
    validate_args
        As for any NumPyro distribution.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {
        **GIG.arg_constraints,
        "scale_tril_row": constraints.lower_cholesky,
        "scale_tril_column": constraints.lower_cholesky,
    }
    support = constraints.real_matrix
    reparametrized_params: ClassVar[list[str]] = list(arg_constraints)
    pytree_data_fields = tuple(arg_constraints)
    pytree_aux_fields = ("_no_chi", "_no_phi")

    def __init__(
        self,
        omega: Scalar,
        chi: Scalar,
        phi: Scalar,
        scale_tril_row: Array,
        scale_tril_column: Array,
        *,
        validate_args: bool | None = None,
    ):
        mixing = GIG(omega, chi, phi, validate_args=validate_args)
        row, column = jnp.asarray(scale_tril_row), jnp.asarray(scale_tril_column)
        shape = jnp.broadcast_shapes(mixing.batch_shape, row.shape[:-2], column.shape[:-2])
        self._no_chi, self._no_phi = mixing._no_chi, mixing._no_phi
        self.omega, self.chi, self.phi = promote_shapes(omega, chi, phi, shape=shape)
        (self.scale_tril_row,) = promote_shapes(row, shape=(*shape, *row.shape[-2:]))
        (self.scale_tril_column,) = promote_shapes(column, shape=(*shape, *column.shape[-2:]))
        super().__init__(shape, (row.shape[-1], column.shape[-1]), validate_args=validate_args)

    @property
    def mixing(self) -> GIG:
        """The distribution of γ."""
        return GIG(self.omega, 0 if self._no_chi else self.chi, 0 if self._no_phi else self.phi)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        gamma_key, normal_key = jax.random.split(key)
        gamma = self.mixing.expand(self.batch_shape).sample(gamma_key, sample_shape)
        normal = distributions.MatrixNormal(self.mean, self.scale_tril_row, self.scale_tril_column)
        return normal.sample(normal_key, sample_shape) / jnp.sqrt(gamma)[..., None, None]

    @validate_sample
    def log_prob(self, value: Any) -> Array:
        # (2π)^(−m/2) det(Σ)^(−D/2) det(Ω)^(−P/2) c(ω + m/2, χ, φ + r)/c(ω, χ, φ), with m = PD
        def gaussian_parts(row: Array, column: Array, block: Array) -> tuple[Array, Array]:
            white = solve_triangular(column, solve_triangular(row, block, lower=True).T, lower=True)
            log_root = len(column) * jnp.log(jnp.diag(row)).sum()
            return (white**2).sum(), log_root + len(row) * jnp.log(jnp.diag(column)).sum()

        radius, log_root = jnp.vectorize(gaussian_parts, signature="(p,p),(d,d),(p,d)->(),()")(
            self.scale_tril_row, self.scale_tril_column, value
        )
        half_size = self.event_shape[0] * self.event_shape[1] / 2
        omega, chi, phi = self.mixing._parameters(self.mixing.omega)
        ratio = gig_moments(omega + half_size, chi, phi + radius).log_normalizer
        ratio -= gig_moments(omega, chi, phi).log_normalizer
        return ratio - log_root - half_size * jnp.log(2 * jnp.pi)

    @property
    def mean(self) -> Array:
        """Zero, the centre of symmetry."""
        return jnp.zeros(self.shape())

    @property
    def variance(self) -> Array:
        """⟨1/γ⟩ Σ_pp Ω_jj for each entry."""
        rows, columns = (self.scale_tril_row**2).sum(-1), (self.scale_tril_column**2).sum(-1)
        spread = self.mixing.mean_inverse[..., None, None]
        return spread * rows[..., :, None] * columns[..., None, :]
