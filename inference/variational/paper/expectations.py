"""This module computes the expectations under q that the updates and the ELBO read.

The package's docstring defines the symbols. δW is W − M_W.
"""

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
    """Return a record that has ⟨γ_i⟩ as ``mean`` and ⟨ln γ_i⟩ as ``mean_log``, each (Q,)."""
    if isinstance(state.gamma, QTiltedGamma):
        return state.gamma
    return gig_moments(*state.gamma.parameters())


def group_precisions(state: State, settings: Settings) -> Blocks:
    """Return ⟨Ω_i⁻¹⟩ for each group. It is I for a group that has no Ω_i to learn."""
    return tuple(
        np.broadcast_to(np.eye(size), (n_groups, size, size)) if q is None else q.mean_inverse()
        for q, (n_groups, size) in zip(state.group_covariances, settings.shapes, strict=True)
    )


def precision_blocks(state: State, settings: Settings) -> Blocks:
    """Return the blocks of A, which are ⟨γ_i⟩⟨Ω_i⁻¹⟩."""
    gammas = settings.split_by_size(gamma_moments(state).mean)
    blocks = group_precisions(state, settings)
    return tuple(gamma[:, None, None] * block for gamma, block in zip(gammas, blocks, strict=True))


def precision_roots(state: State, settings: Settings) -> Blocks:
    """Return the Cholesky factors of the blocks of A⁻¹."""
    gammas = settings.split_by_size(gamma_moments(state).mean)
    roots = []
    for gamma, q, (_, size) in zip(gammas, state.group_covariances, settings.shapes, strict=True):
        root_without_gamma = np.eye(size) if q is None else q.root / np.sqrt(q.dof)
        roots.append(root_without_gamma / np.sqrt(gamma)[:, None, None])
    return tuple(roots)


class TaskMoments(NamedTuple):
    """These are the second moments of W and Z, summed over the features with the weights A."""

    waw: Array  # ⟨WAWᵀ⟩, P×P
    waz: Array  # ⟨WAZᵀ⟩, P×K
    zaz: Array  # ⟨ZAZᵀ⟩, K×K


def task_moments(state: State, settings: Settings) -> TaskMoments:
    """Return the second moments of W and Z between tasks.

    Under q, Z is M_Z + H δW plus independent noise MN(0, S_Z, A_Z⁻¹), where A_Z is the A that q(Z)
    was last updated with. Under the paper's guide H = 0. With T = ⟨δW A δWᵀ⟩:

        ⟨WAWᵀ⟩ = M_W A M_Wᵀ + T
        ⟨WAZᵀ⟩ = M_W A M_Zᵀ + THᵀ
        ⟨ZAZᵀ⟩ = M_Z A M_Zᵀ + HTHᵀ + tr(A A_Z⁻¹) S_Z
    """
    precision = precision_blocks(state, settings)
    m_w = state.weights.mean
    m_z, gain, s_z, latent_roots = state.latent
    t = state.weights.covariance.task_traces(precision)
    trace = sum(
        (block * (root @ root.mT)).sum()
        for block, root in zip(precision, latent_roots, strict=True)
    )
    m_w_a = times_blocks(m_w, precision)
    m_z_a = times_blocks(m_z, precision)
    return TaskMoments(
        waw=m_w_a @ m_w.T + t,
        waz=m_w_a @ m_z.T + t @ gain.T,
        zaz=m_z_a @ m_z.T + gain @ t @ gain.T + trace * s_z,
    )


def task_scatter(state: State, settings: Settings) -> Array:
    """Return ⟨(W − VZ)A(W − VZ)ᵀ + VVᵀ⟩/τ, P×P: the scatter of the columns that C governs."""
    waw, waz, zaz = task_moments(state, settings)
    m_v, s_v = state.loadings
    # The terms that are quadratic in V come to ⟨V (ZAZᵀ + I) Vᵀ⟩.
    middle = zaz + np.eye(state.rank)
    quadratic_in_v = m_v @ middle @ m_v.T + (s_v * middle).sum() * state.residual_shape
    return (waw - waz @ m_v.T - m_v @ waz.T + quadratic_in_v) / state.tau


def group_scatter(state: State) -> Blocks:
    """Return the scatter B_i, D_i×D_i, of each group.

    B_i = ⟨W_iᵀ R_ww W_i − W_iᵀ R_wz Z_i − Z_iᵀ R_wzᵀ W_i + Z_iᵀ R_zz Z_i⟩, where

    R_ww = C⁻¹/τ        R_wz = C⁻¹M_V/τ        R_zz = I + ⟨VᵀC⁻¹V⟩/τ
    """
    r_ww = state.residual_precision / state.tau
    r_wz = state.weighted_loadings / state.tau
    r_zz = np.eye(state.rank) + state.loadings_gram / state.tau
    m_w = state.weights.mean
    m_z, gain, s_z, latent_roots = state.latent

    from_m_w = diagonal_blocks(m_w, r_ww @ m_w - r_wz @ m_z, latent_roots)
    from_m_z = diagonal_blocks(m_z, r_zz @ m_z - r_wz.T @ m_w, latent_roots)
    # δW enters both directly and through Z, which moves with it by H δW.
    from_weight_variance = state.weights.covariance.feature_blocks(
        r_ww - r_wz @ gain - gain.T @ r_wz.T + gain.T @ r_zz @ gain
    )
    from_latent_variance = [(r_zz * s_z).sum() * root @ root.mT for root in latent_roots]
    terms = zip(from_m_w, from_m_z, from_weight_variance, from_latent_variance, strict=True)
    return tuple(
        mean_w + mean_z + variance_w + variance_z
        for mean_w, mean_z, variance_w, variance_z in terms
    )


def group_squared_norms(state: State, settings: Settings) -> Array:
    """Return tr(⟨Ω_i⁻¹⟩B_i), (Q,): the squared Mahalanobis norm of each group's W and Z."""
    pairs = zip(group_precisions(state, settings), group_scatter(state), strict=True)
    return np.concatenate([(precision * scatter).sum((1, 2)) for precision, scatter in pairs])


def squared_errors(state: State, data: Data) -> Array:
    """Return Σ_n ⟨(y_np − w_pᵀx_n − μ_p)²⟩, (P,)."""
    fits = data.fits(state.weights.mean, state.intercepts.mean)
    at_means = residual_squares(state.targets.response, state.targets.squares, fits)
    from_weight_variance = state.weights.covariance.fit_variance()
    from_intercept_variance = state.intercepts.variance @ data.intercept_norms
    return at_means + from_weight_variance + from_intercept_variance


def error_products(state: State, data: Data) -> Array:
    """Return ⟨RᵀR⟩, P×P, for the residuals R = Y − XWᵀ − μ. No target may be missing."""
    m_w, covariance = state.weights
    at_means = residual_products(data, data.fits(m_w, state.intercepts.mean))
    task_basis = covariance.task_basis
    from_weight_variance = (task_basis * covariance.degrees_of_freedom()) @ task_basis.T
    from_intercept_variance = np.diag(state.intercepts.variance @ data.intercept_norms)
    return at_means + from_weight_variance + from_intercept_variance


def expected_log_gig(parameters: GigParameters, moments: Moments) -> Array:
    """Return Σ_i ⟨ln GIG(γ_i | ω, χ, φ)⟩, for γ_i that have these moments.

    A term whose coefficient is zero is left out, because its moment may be infinite.
    """
    omega, chi, phi = parameters
    terms = (omega - 1) * moments.mean_log - gig_moments(omega, chi, phi).log_normalizer
    if not is_zero(chi):
        terms = terms - chi * moments.mean_inverse / 2
    if not is_zero(phi):
        terms = terms - phi * moments.mean / 2
    return terms.sum()


def _expected_log_wishart(
    q: QGroupCovariance, dof: Scalar, log_determinant: Array, trace: Array
) -> Array:
    """Return Σ_i ⟨ln InverseWishart(Ω_i | ν, S)⟩ for a batch, given ν, ln|S| and tr(S⟨Ω_i⁻¹⟩).

    Each term is (ν ln|S/2| − (ν + D_i + 1)⟨ln|Ω_i|⟩ − tr(S⟨Ω_i⁻¹⟩))/2 − ln Γ_{D_i}(ν/2).
    """
    size = q.size
    log_multivariate_gamma = (
        gammaln((dof - np.arange(size)) / 2).sum() + size * (size - 1) * np.log(np.pi) / 4
    )
    from_scale = dof * (log_determinant - size * np.log(2))
    from_determinant = (dof + size + 1) * q.mean_log_determinant()
    return ((from_scale - from_determinant - trace) / 2 - log_multivariate_gamma).sum()


def expected_log_wishart_prior(
    factors: GroupCovariances, upsilon: Scalar, lambda_: Scalar
) -> Array:
    """Return Σ_i ⟨ln InverseWishart(Ω_i | D_i + υ − 1, λI)⟩."""
    total = np.zeros(())
    for q in factors:
        if q is not None:
            total += _expected_log_wishart(
                q,
                dof=q.size + upsilon - 1,
                log_determinant=q.size * np.log(lambda_),
                trace=lambda_ * diagonal(q.mean_inverse()).sum(1),
            )
    return total


def group_covariance_entropy(factors: GroupCovariances) -> Array:
    """Return −Σ_i ⟨ln q(Ω_i)⟩."""
    total = np.zeros(())
    for q in factors:
        if q is not None:
            total -= _expected_log_wishart(
                q,
                dof=q.dof,
                log_determinant=2 * log_root_determinant(q.root),
                trace=q.dof * q.size,
            )
    return total
