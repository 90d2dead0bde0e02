"""These NumPyro distributions are the paper's priors of a group's precision and of its weights.

``GIG`` is the distribution of the precision γ. ``MatrixGeneralizedHyperbolic`` is the distribution
of the group's P×D block of weights W, once γ is integrated out.
"""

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
from ._hyperparameters import is_traced, is_zero
from ._numpyro.gig import bounded_exp, draw_log_gig, gig_moments, log_bessel_k

__all__ = ["GIG", "MatrixGeneralizedHyperbolic", "log_bessel_k"]


def _require_proper_density(omega: Scalar, chi: Scalar, phi: Scalar) -> None:
    """Raise an error unless the GIG's density has a finite integral for all these parameters."""
    omega, chi, phi = np.broadcast_arrays(omega, chi, phi)
    converges_at_zero = (chi > 0) | (omega > 0)
    converges_at_infinity = (phi > 0) | (omega < 0)
    if not np.all(converges_at_zero & converges_at_infinity):
        raise ValueError(
            "GIG needs chi > 0 and phi > 0, or chi = 0 with omega > 0, or phi = 0 with omega < 0."
        )


class GIG(Distribution):
    """This is the generalised inverse Gaussian distribution of the paper's eq. 4.

    Its density is proportional to γ^(ω−1) exp(−(χ/γ + φγ)/2). Draws are exact and reparameterised.
    Moments that do not exist are infinite.

    Parameters
    ----------
    omega, chi, phi
        ω, χ and φ. With ``chi=0`` and ω > 0, γ is Gamma(ω, rate φ/2). With ``phi=0`` and ω < 0,
        1/γ is Gamma(−ω, rate χ/2). Otherwise χ and φ must both be positive.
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
    pytree_aux_fields = ("_chi_is_zero", "_phi_is_zero")

    def __init__(
        self, omega: Scalar, chi: Scalar, phi: Scalar, *, validate_args: bool | None = None
    ):
        # JAX would trace a plain zero like any number, and so lose the closed forms that it allows.
        # These static flags remember it.
        self._chi_is_zero = is_zero(chi)
        self._phi_is_zero = is_zero(phi)
        self.omega, self.chi, self.phi = promote_shapes(omega, chi, phi)
        shape = jnp.broadcast_shapes(jnp.shape(omega), jnp.shape(chi), jnp.shape(phi))
        super().__init__(batch_shape=shape, validate_args=validate_args)
        if not any(map(is_traced, (omega, chi, phi))):
            _require_proper_density(omega, chi, phi)

    def _chi_and_phi(self) -> tuple[Scalar, Scalar]:
        """Return χ and φ, with a plain zero for either that was declared as one."""
        chi = 0.0 if self._chi_is_zero else self.chi
        phi = 0.0 if self._phi_is_zero else self.phi
        return chi, phi

    def _moments(self, extra_order: float = 0.0) -> Moments:
        """Compute the moments of the GIG whose order is ω + ``extra_order``."""
        omega = jnp.broadcast_to(self.omega + extra_order, self.batch_shape)
        return gig_moments(omega, *self._chi_and_phi())

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        omega = jnp.broadcast_to(self.omega, (*sample_shape, *self.batch_shape))
        return bounded_exp(draw_log_gig(key, omega, *self._chi_and_phi()))

    @validate_sample
    def log_prob(self, value: Any) -> Array:
        log_normalizer = gig_moments(self.omega, *self._chi_and_phi()).log_normalizer
        exponent = (self.chi / value + self.phi * value) / 2
        return (self.omega - 1) * jnp.log(value) - exponent - log_normalizer

    @property
    def mean(self) -> Array:
        """Return the mean, ⟨γ⟩."""
        return self._moments().mean

    @property
    def mean_inverse(self) -> Array:
        """Return the mean of the inverse, ⟨1/γ⟩."""
        return self._moments().mean_inverse

    @property
    def mean_log(self) -> Array:
        """Return the mean of the logarithm, ⟨ln γ⟩."""
        return self._moments().mean_log

    @property
    def variance(self) -> Array:
        """Return the variance, ⟨γ²⟩ − ⟨γ⟩²."""
        mean = self.mean
        # Multiplying the density by γ raises its order by 1, so this mean is ⟨γ²⟩/⟨γ⟩.
        mean_of_next_order = self._moments(extra_order=1.0).mean
        return jnp.where(jnp.isinf(mean), jnp.inf, mean * (mean_of_next_order - mean))


def is_gamma_limit(distribution: Distribution) -> bool:
    """Tell whether a distribution is a GIG whose χ or φ is a plain zero."""
    return isinstance(distribution, GIG) and (
        distribution._chi_is_zero or distribution._phi_is_zero
    )


def _matrix_normal_terms(row_root: Array, column_root: Array, block: Array) -> tuple[Array, Array]:
    """Compute r = tr(Σ⁻¹WΩ⁻¹Wᵀ) and ½ ln det(Σ ⊗ Ω), from the Cholesky factors of Σ and Ω."""
    n_rows, n_columns = block.shape
    whitened_rows = solve_triangular(row_root, block, lower=True)
    whitened = solve_triangular(column_root, whitened_rows.T, lower=True)
    row_term = n_columns * jnp.log(jnp.diag(row_root)).sum()
    column_term = n_rows * jnp.log(jnp.diag(column_root)).sum()
    return (whitened**2).sum(), row_term + column_term


class MatrixGeneralizedHyperbolic(Distribution):
    """This is the marginal distribution of a block of weights W in the paper's eq. 5.

    It is a scale mixture of matrix normals: W | γ ~ MN(0, Σ, Ω/γ), with γ ~ GIG(ω, χ, φ).

    Parameters
    ----------
    omega, chi, phi
        The parameters of the :class:`GIG` distribution of γ.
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
    pytree_aux_fields = ("_chi_is_zero", "_phi_is_zero")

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
        self._chi_is_zero = mixing._chi_is_zero
        self._phi_is_zero = mixing._phi_is_zero

        row_root = jnp.asarray(scale_tril_row)
        column_root = jnp.asarray(scale_tril_column)
        batch_shape = jnp.broadcast_shapes(
            mixing.batch_shape, row_root.shape[:-2], column_root.shape[:-2]
        )
        event_shape = (row_root.shape[-1], column_root.shape[-1])

        def with_batch_axes(root: Array) -> Array:
            (promoted,) = promote_shapes(root, shape=(*batch_shape, *root.shape[-2:]))
            return promoted

        self.omega, self.chi, self.phi = promote_shapes(omega, chi, phi, shape=batch_shape)
        self.scale_tril_row = with_batch_axes(row_root)
        self.scale_tril_column = with_batch_axes(column_root)
        super().__init__(batch_shape, event_shape, validate_args=validate_args)

    @property
    def mixing(self) -> GIG:
        """Return the distribution of γ."""
        chi = 0 if self._chi_is_zero else self.chi
        phi = 0 if self._phi_is_zero else self.phi
        return GIG(self.omega, chi, phi)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        gamma_key, normal_key = jax.random.split(key)
        gamma = self.mixing.expand(self.batch_shape).sample(gamma_key, sample_shape)
        normal = distributions.MatrixNormal(self.mean, self.scale_tril_row, self.scale_tril_column)
        return normal.sample(normal_key, sample_shape) / jnp.sqrt(gamma)[..., None, None]

    @validate_sample
    def log_prob(self, value: Any) -> Array:
        """Compute the log density of W. With m = PD and r = tr(Σ⁻¹WΩ⁻¹Wᵀ), the density is

        (2π)^(−m/2) det(Σ)^(−D/2) det(Ω)^(−P/2) c(ω + m/2, χ, φ + r)/c(ω, χ, φ),

        where c is the normaliser of the GIG.
        """
        batched_terms = jnp.vectorize(_matrix_normal_terms, signature="(p,p),(d,d),(p,d)->(),()")
        r, half_log_determinant = batched_terms(self.scale_tril_row, self.scale_tril_column, value)
        m = self.event_shape[0] * self.event_shape[1]

        mixing = self.mixing
        chi, phi = mixing._chi_and_phi()
        posterior = gig_moments(mixing.omega + m / 2, chi, phi + r)
        prior = gig_moments(mixing.omega, chi, phi)
        log_normalizer_ratio = posterior.log_normalizer - prior.log_normalizer
        return log_normalizer_ratio - half_log_determinant - m / 2 * jnp.log(2 * jnp.pi)

    @property
    def mean(self) -> Array:
        """Return zero, which is the centre of symmetry."""
        return jnp.zeros(self.shape())

    @property
    def variance(self) -> Array:
        """Return the variance of each entry, ⟨1/γ⟩ Σ_pp Ω_jj."""
        row_variances = (self.scale_tril_row**2).sum(-1)
        column_variances = (self.scale_tril_column**2).sum(-1)
        mean_inverse = self.mixing.mean_inverse[..., None, None]
        return mean_inverse * row_variances[..., :, None] * column_variances[..., None, :]
