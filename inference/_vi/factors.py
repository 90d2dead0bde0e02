"""The factors of q (eq. 9) and the expectations that the updates and the bound read.

Groups and columns are in solver order throughout.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import digamma, gammaln

from ...models._layout import (
    Blocks,
    diagonal_blocks,
    inverse,
    log_root_determinant,
    times_blocks,
)
from ...models._numpyro.gig import Moments, gig_moments, is_zero
from ...models.priors import InverseWishart, Prior
from .._data.problem import Data, Targets
from .._numerics.solver import Covariance


class Settings(NamedTuple):
    """The part of a fit that is fixed at compile time."""

    prior: Prior
    wishart: InverseWishart | None
    shapes: tuple[tuple[int, int], ...]  # (groups, size) of each bucket
    is_joint: bool
    learns_tau: bool
    noise: str | None  # "shared" or "per_task" when learnt

    @property
    def sizes(self) -> np.ndarray:
        """D_i for each group."""
        return np.concatenate([np.full(count, size) for count, size in self.shapes])

    def by_bucket(self, per_group: Array) -> list[Array]:
        return jnp.split(per_group, np.cumsum([count for count, _ in self.shapes])[:-1])


class QWeights(NamedTuple):
    """q(W)."""

    mean: Array  # M_W, P×D
    covariance: Covariance


class QLatent(NamedTuple):
    """q(Z | W) = MN(M_Z + H(W − M_W), S_Z, A_Z⁻¹). The paper's guide has H = 0."""

    mean: Any  # M_Z, K×D
    gain: Any  # H, K×P
    covariance: Any  # S_Z, K×K
    roots: Any  # of A_Z⁻¹: the A that this factor was built with


class QLoadings(NamedTuple):
    """q(V) = MN(M_V, I, Ω_V)."""

    mean: Any
    covariance: Any

    def gram(self) -> Array:
        """⟨VᵀV⟩ = M_VᵀM_V + PΩ_V."""
        return self.mean.T @ self.mean + len(self.mean) * self.covariance


class QOffsets(NamedTuple):
    """Independent normals for the covariates' weights and μ, (P, covariates + 1)."""

    mean: Array
    variance: Array


class QGamma(NamedTuple):
    """q(γ_i) = GIG(ω_i, χ_i, φ_i), each (Q,). ``chi`` is None where the prior has none."""

    omega: Any
    chi: Any
    phi: Any

    def parameters(self) -> tuple[Any, Any, Any]:
        return self.omega, 0 if self.chi is None else self.chi, self.phi

    def moments(self) -> Moments:
        return gig_moments(*self.parameters())


class QOmega(NamedTuple):
    """q(Ω_i) = InverseWishart(ν, RRᵀ) for the groups of one bucket."""

    dof: Any
    root: Any

    def mean_inverse(self) -> Array:
        """⟨Ω⁻¹⟩ = ν (RRᵀ)⁻¹."""
        whiten = inverse(self.root)
        return self.dof * whiten.mT @ whiten

    def mean_log_determinant(self) -> Array:
        """⟨ln|Ω|⟩ = ln|RRᵀ| − D_i ln 2 − Σ_j digamma((ν + 1 − j)/2)."""
        size = self.root.shape[1]
        digammas = digamma((self.dof - np.arange(size)) / 2).sum()
        return 2 * log_root_determinant(self.root) - size * np.log(2) - digammas


class State(NamedTuple):
    """All factors of q and all hyperparameters."""

    weights: QWeights
    latent: QLatent
    loadings: QLoadings
    offsets: QOffsets
    gamma: QGamma
    omegas: tuple[QOmega | None, ...]  # None where Ω_i = I
    targets: Targets  # q(Y), through its sufficient statistics
    noise: Array  # σ_p²
    tau: Array
    prior: Array  # the learnt ones of ω, χ, φ, on the scale of the search
    wishart: Array  # likewise υ, λ
    residual_shape: Array  # W − VZ has the row covariance τ × this: I, or a fixed Σ
    residual_precision: Array  # its inverse


def omega_inverses(state: State, settings: Settings) -> Blocks:
    """⟨Ω_i⁻¹⟩."""
    return tuple(
        jnp.broadcast_to(jnp.eye(size), (count, size, size)) if q is None else q.mean_inverse()
        for q, (count, size) in zip(state.omegas, settings.shapes, strict=True)
    )


def precision_blocks(state: State, settings: Settings) -> Blocks:
    """A = blockdiag(⟨γ_i⟩⟨Ω_i⁻¹⟩)."""
    gammas = settings.by_bucket(state.gamma.moments().mean)
    blocks = omega_inverses(state, settings)
    return tuple(g[:, None, None] * block for g, block in zip(gammas, blocks, strict=True))


def precision_roots(state: State, settings: Settings) -> Blocks:
    """The Cholesky factors of A⁻¹."""
    gammas = settings.by_bucket(state.gamma.moments().mean)
    return tuple(
        (jnp.eye(size) if q is None else q.root / jnp.sqrt(q.dof)) / jnp.sqrt(g)[:, None, None]
        for g, q, (_, size) in zip(gammas, state.omegas, settings.shapes, strict=True)
    )


def _stacked(state: State) -> tuple[Array, Array]:
    """The mean of U = [W; Z], and J = [I; H], through which W's uncertainty reaches U."""
    mean = jnp.vstack([state.weights.mean, state.latent.mean])
    return mean, jnp.vstack([jnp.eye(len(state.weights.mean)), state.latent.gain])


def task_moments(state: State, settings: Settings) -> Array:
    """⟨U A Uᵀ⟩, (P+K)×(P+K), whose blocks are ⟨WAWᵀ⟩, ⟨WAZᵀ⟩ and ⟨ZAZᵀ⟩."""
    precision, n_tasks = precision_blocks(state, settings), len(state.weights.mean)
    mean, link = _stacked(state)
    moments = times_blocks(mean, precision) @ mean.T
    moments += link @ state.weights.covariance.task_traces(precision) @ link.T
    trace = sum((a * (r @ r.mT)).sum() for a, r in zip(precision, state.latent.roots, strict=True))
    return moments.at[n_tasks:, n_tasks:].add(trace * state.latent.covariance)


def residual_form(state: State) -> Array:
    """The matrix R with ⟨(W − VZ)ᵀ(W − VZ)⟩ = ⟨Uᵀ R U⟩: [[I, −M_V], [−M_Vᵀ, ⟨VᵀV⟩]]."""
    mean = state.loadings.mean
    return jnp.block([[state.residual_precision, -mean], [-mean.T, state.loadings.gram()]])


def group_scatter(state: State) -> Blocks:
    """B_i = ⟨(W_i − VZ_i)ᵀ(W_i − VZ_i)⟩/τ + ⟨Z_iᵀZ_i⟩, D_i×D_i."""
    n_tasks, rank = state.loadings.mean.shape
    form = (residual_form(state) / state.tau).at[n_tasks:, n_tasks:].add(jnp.eye(rank))
    mean, link = _stacked(state)
    roots = state.latent.roots
    from_means = diagonal_blocks(mean, form @ mean, roots)
    from_weights = state.weights.covariance.feature_blocks(link.T @ form @ link)
    from_latent = (form[n_tasks:, n_tasks:] * state.latent.covariance).sum()
    return tuple(
        a + b + from_latent * root @ root.mT
        for a, b, root in zip(from_means, from_weights, roots, strict=True)
    )


def group_radii(state: State, settings: Settings) -> Array:
    """tr(⟨Ω_i⁻¹⟩B_i), (Q,)."""
    pairs = zip(omega_inverses(state, settings), group_scatter(state), strict=True)
    return jnp.concatenate([(omega * scatter).sum((1, 2)) for omega, scatter in pairs])


def squared_errors(state: State, data: Data) -> Array:
    """Σ_n ⟨(y_np − w_pᵀx_n − μ_p)²⟩, (P,)."""
    (mean, covariance), offsets, targets = state.weights, state.offsets, state.targets
    errors = targets.squares + covariance.task_basis**2 @ covariance.degrees_of_freedom()
    errors += data.design.inner_diagonal(mean, data.design.response(mean) - 2 * targets.response)
    errors += (offsets.mean**2 + offsets.variance) @ data.offset_norms
    return errors - 2 * (offsets.mean * targets.offset_response).sum(1)


def expected_log_gig(parameters: tuple[Any, Any, Any], moments: Moments) -> Array:
    """Σ_i ⟨ln GIG(γ_i | ω, χ, φ)⟩. A term with a zero coefficient is dropped, as it may be ∞."""
    omega, chi, phi = parameters
    terms = (omega - 1) * moments.mean_log - gig_moments(omega, chi, phi).log_normalizer
    for coefficient, moment in [(chi, moments.mean_inverse), (phi, moments.mean)]:
        if not is_zero(coefficient):
            terms -= coefficient * moment / 2
    return terms.sum()


def _expected_log_wishart(q: QOmega, dof: Array, log_determinant: Array, trace: Array) -> Array:
    """Σ_i ⟨ln InverseWishart(Ω_i | ν, S)⟩ from ln|S| and tr(S⟨Ω_i⁻¹⟩)."""
    size = q.root.shape[1]
    log_gamma = gammaln((dof - np.arange(size)) / 2).sum() + size * (size - 1) * np.log(np.pi) / 4
    terms = dof * (log_determinant - size * np.log(2)) - (dof + size + 1) * q.mean_log_determinant()
    return ((terms - trace) / 2 - log_gamma).sum()


def expected_log_omega_prior(state: State, wishart: Any) -> Array:
    """Σ_i ⟨ln InverseWishart(Ω_i | D_i + υ − 1, λI)⟩."""
    total = jnp.zeros(())
    for q in filter(None, state.omegas):
        size, trace = q.root.shape[1], jnp.einsum("gaa->g", q.mean_inverse())
        total += _expected_log_wishart(
            q, size + wishart.upsilon - 1, size * jnp.log(wishart.lambda_), wishart.lambda_ * trace
        )
    return total


def omega_entropy(state: State) -> Array:
    """−Σ_i ⟨ln q(Ω_i)⟩."""
    total = jnp.zeros(())
    for q in filter(None, state.omegas):
        log_determinant = 2 * log_root_determinant(q.root)
        total -= _expected_log_wishart(q, q.dof, log_determinant, q.dof * q.root.shape[1])
    return total
