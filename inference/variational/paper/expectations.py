"""The expectations under q that the updates and the ELBO read."""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from ....models._arrays import (
    Array,
    Blocks,
    Scalar,
    diagonal,
    diagonal_blocks,
    log_root_determinant,
    times_blocks,
)
from ....models._gig import Moments, gig_moments
from ....models._hyperparameters import is_zero
from ....models.priors import GigParameters
from ...data.regression import Data, residual_products, residual_squares
from ...posterior.factors import GroupCovariances, QGroupCovariance
from .state import QTiltedGamma, Settings, State


def gamma_moments(state: State) -> Moments | QTiltedGamma:
    """Either has ⟨γ_i⟩ as ``mean``, and ⟨ln γ_i⟩ as ``mean_log``."""
    q = state.gamma
    return q if isinstance(q, QTiltedGamma) else gig_moments(*q.parameters())


def group_precisions(state: State, settings: Settings) -> Blocks:
    """⟨Ω_i⁻¹⟩."""
    return tuple(
        np.broadcast_to(np.eye(size), (n_groups, size, size)) if q is None else q.mean_inverse()
        for q, (n_groups, size) in zip(state.group_covariances, settings.shapes, strict=True)
    )


def precision_blocks(state: State, settings: Settings) -> Blocks:
    """A."""
    gammas = settings.by_bucket(gamma_moments(state).mean)
    blocks = group_precisions(state, settings)
    return tuple(gamma[:, None, None] * block for gamma, block in zip(gammas, blocks, strict=True))


def precision_roots(state: State, settings: Settings) -> Blocks:
    """The Cholesky factors of A⁻¹."""
    gammas = settings.by_bucket(gamma_moments(state).mean)
    return tuple(
        (np.eye(size) if q is None else q.root / np.sqrt(q.dof)) / np.sqrt(gamma)[:, None, None]
        for gamma, q, (_, size) in zip(
            gammas, state.group_covariances, settings.shapes, strict=True
        )
    )


class TaskMoments(NamedTuple):
    waw: Array  # ⟨WAWᵀ⟩, P×P
    waz: Array  # ⟨WAZᵀ⟩, P×K
    zaz: Array  # ⟨ZAZᵀ⟩, K×K


def task_moments(state: State, settings: Settings) -> TaskMoments:
    """With δW = W − M_W, Z = M_Z + H δW + noise of its own, and H = 0 under the paper's guide."""
    precision = precision_blocks(state, settings)
    m_w, (m_z, gain, s_z, latent_roots) = state.weights.mean, state.latent
    from_weights = state.weights.covariance.task_traces(precision)  # ⟨δW A δWᵀ⟩
    trace = sum((a * (r @ r.mT)).sum() for a, r in zip(precision, latent_roots, strict=True))
    m_w_a = times_blocks(m_w, precision)
    return TaskMoments(
        waw=m_w_a @ m_w.T + from_weights,
        waz=m_w_a @ m_z.T + from_weights @ gain.T,
        zaz=times_blocks(m_z, precision) @ m_z.T + gain @ from_weights @ gain.T + trace * s_z,
    )


def task_scatter(state: State, settings: Settings) -> Array:
    """⟨(W − VZ)A(W − VZ)ᵀ + VVᵀ⟩/τ, P×P."""
    (waw, waz, zaz), (m_v, s_v) = task_moments(state, settings), state.loadings
    inner = zaz + np.eye(state.rank)
    of_loadings = m_v @ inner @ m_v.T + (s_v * inner).sum() * state.residual_shape
    return (waw - waz @ m_v.T - m_v @ waz.T + of_loadings) / state.tau


def group_scatter(state: State) -> Blocks:
    """B_i = ⟨W_iᵀ R_ww W_i − W_iᵀ R_wz Z_i − Z_iᵀ R_wzᵀ W_i + Z_iᵀ R_zz Z_i⟩, D_i×D_i, where

    R_ww = C⁻¹/τ        R_wz = C⁻¹M_V/τ        R_zz = I + ⟨VᵀC⁻¹V⟩/τ
    """
    r_ww, r_wz = state.residual_precision / state.tau, state.weighted_loadings / state.tau
    r_zz = np.eye(state.rank) + state.loadings_gram / state.tau
    m_w, (m_z, gain, s_z, roots) = state.weights.mean, state.latent
    from_m_w = diagonal_blocks(m_w, r_ww @ m_w - r_wz @ m_z, roots)
    from_m_z = diagonal_blocks(m_z, r_zz @ m_z - r_wz.T @ m_w, roots)
    from_weights = state.weights.covariance.feature_blocks(
        r_ww - r_wz @ gain - gain.T @ r_wz.T + gain.T @ r_zz @ gain
    )
    from_latent = [(r_zz * s_z).sum() * root @ root.mT for root in roots]
    parts = zip(from_m_w, from_m_z, from_weights, from_latent, strict=True)
    return tuple(a + b + c + d for a, b, c, d in parts)


def group_radii(state: State, settings: Settings) -> Array:
    """tr(⟨Ω_i⁻¹⟩B_i), (Q,)."""
    pairs = zip(group_precisions(state, settings), group_scatter(state), strict=True)
    return np.concatenate([(precision * scatter).sum((1, 2)) for precision, scatter in pairs])


def squared_errors(state: State, data: Data) -> Array:
    """Σ_n ⟨(y_np − w_pᵀx_n − μ_p)²⟩, (P,)."""
    weights, intercepts, targets = state.weights, state.intercepts, state.targets
    at_means = residual_squares(
        targets.response, targets.squares, data.fits(weights.mean, intercepts.mean)
    )
    return at_means + weights.covariance.fit_variance() + intercepts.variance @ data.intercept_norms


def error_products(state: State, data: Data) -> Array:
    """⟨RᵀR⟩, P×P, for the residuals R of complete targets."""
    (mean, covariance), intercepts = state.weights, state.intercepts
    of_weights = covariance.task_basis * covariance.degrees_of_freedom() @ covariance.task_basis.T
    of_intercepts = np.diag(intercepts.variance @ data.intercept_norms)
    return residual_products(data, data.fits(mean, intercepts.mean)) + of_weights + of_intercepts


def expected_log_gig(parameters: GigParameters, moments: Moments) -> Array:
    """Σ_i ⟨ln GIG(γ_i | ω, χ, φ)⟩. A term with a zero coefficient is dropped, as it may be ∞."""
    omega, chi, phi = parameters
    terms = (omega - 1) * moments.mean_log - gig_moments(omega, chi, phi).log_normalizer
    for coefficient, moment in [(chi, moments.mean_inverse), (phi, moments.mean)]:
        if not is_zero(coefficient):
            terms = terms - coefficient * moment / 2
    return terms.sum()


def _expected_log_wishart(
    q: QGroupCovariance, dof: Scalar, log_determinant: Array, trace: Array
) -> Array:
    """Σ_i ⟨ln InverseWishart(Ω_i | ν, S)⟩ from ln|S| and tr(S⟨Ω_i⁻¹⟩)."""
    size = q.size
    log_gamma = gammaln((dof - np.arange(size)) / 2).sum() + size * (size - 1) * np.log(np.pi) / 4
    terms = dof * (log_determinant - size * np.log(2)) - (dof + size + 1) * q.mean_log_determinant()
    return ((terms - trace) / 2 - log_gamma).sum()


def expected_log_wishart_prior(
    factors: GroupCovariances, upsilon: Scalar, lambda_: Scalar
) -> Array:
    """Σ_i ⟨ln InverseWishart(Ω_i | D_i + υ − 1, λI)⟩."""
    total = np.zeros(())
    for q in filter(None, factors):
        trace = lambda_ * diagonal(q.mean_inverse()).sum(1)
        total += _expected_log_wishart(q, q.size + upsilon - 1, q.size * np.log(lambda_), trace)
    return total


def group_covariance_entropy(factors: GroupCovariances) -> Array:
    """−Σ_i ⟨ln q(Ω_i)⟩."""
    total = np.zeros(())
    for q in filter(None, factors):
        total -= _expected_log_wishart(q, q.dof, 2 * log_root_determinant(q.root), q.dof * q.size)
    return total
