"""This module computes the ELBO of the standardised data, in closed form.

    ELBO = ⟨ln p(Y | W, μ)⟩ + the entropy of q(Y) − KL(q ‖ p)

That is ``expected_log_likelihood`` minus ``divergence``. Both hold for any state, and not only just
after an update. The package's docstring defines the symbols.
"""

import numpy as np

from ....models._arrays import Array, log_root_determinant
from ....models._gig import gig_moments
from ...data.regression import Data, Intercepts
from ..conjugate import intercepts_divergence
from .expectations import (
    error_products,
    expected_log_gig,
    expected_log_wishart_prior,
    gamma_moments,
    group_covariance_entropy,
    group_squared_norms,
    squared_errors,
)
from .state import QTiltedGamma, Settings, State, gamma_prior, wishart_parameters


def _log_determinant(matrix: Array) -> Array:
    """Return ln|matrix|, or raise LinAlgError if the matrix is not positive definite."""
    return 2 * log_root_determinant(np.linalg.cholesky(matrix))


def expected_log_likelihood(state: State, data: Data) -> Array:
    """Return ⟨ln p(Y | W, μ)⟩ plus the entropy of q(Y).

    With the residuals R, the first is −(N ln|2πΨ| + tr Ψ⁻¹⟨RᵀR⟩)/2.
    """
    if state.noise_correlation is not None:
        # Correlated noise needs complete Gaussian targets, so q(Y) has no entropy.
        noise = state.noise_covariance
        trace = np.trace(np.linalg.solve(noise, error_products(state, data)))
        return -(data.total * _log_determinant(2 * np.pi * noise) + trace) / 2
    log_normalizers = data.total * np.log(2 * np.pi * state.noise)
    scaled_errors = squared_errors(state, data) / state.noise
    return state.targets.entropy - (log_normalizers + scaled_errors).sum() / 2


def _weights_divergence(state: State, settings: Settings) -> Array:
    """Return ⟨ln q(W, Z) − ln p(W, Z | V, Ω, γ)⟩.

    The terms in ln 2π cancel. Without them, and with A_Z the A that q(Z) was last updated with:

        2⟨ln p⟩ = (P + K) Σ_i ⟨ln|γ_i Ω_i⁻¹|⟩ − D ln|τC| − Σ_i ⟨γ_i⟩ tr(⟨Ω_i⁻¹⟩B_i)
        −2⟨ln q⟩ = (P + K)D + ln|Cov W| + D ln|S_Z| − K ln|A_Z|
    """
    n_features = state.weights.mean.shape[1]
    gamma = gamma_moments(state)
    log_determinant_of_omegas = sum(
        q.mean_log_determinant().sum() for q in state.group_covariances if q is not None
    )
    log_determinant_of_precision = settings.sizes @ gamma.mean_log - log_determinant_of_omegas
    twice_log_prior = (
        (state.n_tasks + state.rank) * log_determinant_of_precision
        - n_features * _log_determinant(state.tau * state.residual_shape)
        - gamma.mean @ group_squared_norms(state, settings)
    )
    twice_entropy = (
        (state.n_tasks + state.rank) * n_features
        + state.weights.covariance.log_determinant()
        + n_features * _log_determinant(state.latent.covariance)
        + 2 * state.rank * sum(log_root_determinant(root).sum() for root in state.latent.roots)
    )
    return -(twice_log_prior + twice_entropy) / 2


def _loadings_divergence(state: State) -> Array:
    """Return KL(q(V) ‖ p(V)) = (tr⟨VᵀC⁻¹V⟩/τ − PK − P ln|S_V/τ|)/2."""
    m_v, s_v = state.loadings
    log_determinant_ratio = state.n_tasks * _log_determinant(s_v / state.tau)
    return (np.trace(state.loadings_gram) / state.tau - m_v.size - log_determinant_ratio) / 2


def _gamma_divergence(state: State, settings: Settings) -> Array:
    """Return Σ_i KL(q(γ_i) ‖ p(γ_i))."""
    q = state.gamma
    if isinstance(q, QTiltedGamma):
        # The prior is a factor of q, and so cancels from ln q − ln p.
        return (q.power * q.mean_log - q.rate * q.mean - q.log_normalizer).sum()
    moments = gig_moments(*q.parameters())
    expected_log_q = expected_log_gig(q.parameters(), moments)
    expected_log_prior = expected_log_gig(gamma_prior(state, settings), moments)
    return expected_log_q - expected_log_prior


def _group_covariance_divergence(state: State, settings: Settings) -> Array:
    """Return Σ_i KL(q(Ω_i) ‖ p(Ω_i))."""
    if settings.wishart is None:
        return np.zeros(())
    upsilon, lambda_ = wishart_parameters(settings.wishart, state.wishart_point)
    entropy = group_covariance_entropy(state.group_covariances)
    return -entropy - expected_log_wishart_prior(state.group_covariances, upsilon, lambda_)


def divergence(state: State, settings: Settings) -> Array:
    """Return KL(q ‖ p) over every variable but Y."""
    return (
        _weights_divergence(state, settings)
        + _loadings_divergence(state)
        + intercepts_divergence(
            state.intercepts, Intercepts.wide_prior(state.intercepts.mean.shape)
        )
        + _gamma_divergence(state, settings)
        + _group_covariance_divergence(state, settings)
    )
