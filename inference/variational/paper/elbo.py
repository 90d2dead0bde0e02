"""The variational ELBO, in closed form and valid for any state.

L = ⟨ln p(Y | W, μ)⟩ + H[q(Y)] − KL(q ‖ p), for the standardised data
"""

import numpy as np

from ....models._arrays import Array, log_root_determinant
from ....models._gig import gig_moments
from ...data.regression import Data
from ..conjugate import intercepts_divergence
from .expectations import (
    error_products,
    expected_log_gig,
    expected_log_wishart_prior,
    gamma_moments,
    group_covariance_entropy,
    group_radii,
    squared_errors,
)
from .state import QTiltedGamma, Settings, State, gamma_prior, wishart_parameters
from .updates import tilted_divergence


def _log_determinant(matrix: Array) -> Array:
    return 2 * log_root_determinant(np.linalg.cholesky(matrix))


def expected_log_likelihood(state: State, data: Data) -> Array:
    """⟨ln p(Y | W, μ)⟩ and the entropy of q(Y)."""
    if state.noise_correlation is not None:
        noise = state.noise_covariance
        misfit = np.trace(np.linalg.solve(noise, error_products(state, data)))
        return -(data.total * _log_determinant(2 * np.pi * noise) + misfit) / 2
    terms = data.total * np.log(2 * np.pi * state.noise) + squared_errors(state, data) / state.noise
    return state.targets.entropy - terms.sum() / 2


def _weights_divergence(state: State, settings: Settings) -> Array:
    """⟨ln q(W, Z) − ln p(W, Z | V, Ω, γ)⟩."""
    n_features, gamma = state.weights.mean.shape[1], gamma_moments(state)
    factors = [q for q in state.group_covariances if q is not None]
    log_precision = settings.sizes @ gamma.mean_log
    log_precision -= sum(q.mean_log_determinant().sum() for q in factors)
    twice_log_prior = (
        (state.n_tasks + state.rank) * log_precision
        - n_features * _log_determinant(state.tau * state.residual_shape)
        - gamma.mean @ group_radii(state, settings)
    )
    twice_entropy = (
        (state.n_tasks + state.rank) * n_features
        + state.weights.covariance.log_determinant()
        + n_features * _log_determinant(state.latent.covariance)
        + 2 * state.rank * sum(log_root_determinant(root).sum() for root in state.latent.roots)
    )
    return -(twice_log_prior + twice_entropy) / 2  # their terms in ln 2π cancel


def _loadings_divergence(state: State) -> Array:
    """KL(q(V) ‖ p(V))."""
    mean, covariance = state.loadings
    log_ratio = state.n_tasks * _log_determinant(covariance / state.tau)
    return (np.trace(state.loadings_gram) / state.tau - mean.size - log_ratio) / 2


def _gamma_divergence(state: State, settings: Settings) -> Array:
    """Σ_i KL(q(γ_i) ‖ p(γ_i))."""
    if isinstance(state.gamma, QTiltedGamma):
        return tilted_divergence(state.gamma)
    moments, prior = gig_moments(*state.gamma.parameters()), gamma_prior(state, settings)
    return expected_log_gig(state.gamma.parameters(), moments) - expected_log_gig(prior, moments)


def _group_covariance_divergence(state: State, settings: Settings) -> Array:
    """Σ_i KL(q(Ω_i) ‖ p(Ω_i))."""
    if settings.wishart is None:
        return np.zeros(())
    prior = wishart_parameters(settings.wishart, state.wishart_point)
    factors = state.group_covariances
    return -group_covariance_entropy(factors) - expected_log_wishart_prior(factors, *prior)


def divergence(state: State, settings: Settings) -> Array:
    """KL(q ‖ p) of everything but Y."""
    return (
        _weights_divergence(state, settings)
        + _loadings_divergence(state)
        + intercepts_divergence(state.intercepts)
        + _gamma_divergence(state, settings)
        + _group_covariance_divergence(state, settings)
    )
