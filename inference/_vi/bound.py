"""The variational lower bound, in closed form and valid for any state."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from ...models._layout import log_root_determinant
from ...models._model import OFFSET_VARIANCE
from .._data.problem import Data
from .factors import (
    Settings,
    State,
    expected_log_gig,
    expected_log_omega_prior,
    group_radii,
    omega_entropy,
    squared_errors,
)


def _log_determinant(matrix: Array) -> Array:
    return 2 * log_root_determinant(jnp.linalg.cholesky(matrix))


def _likelihood(state: State, data: Data) -> Array:
    """⟨ln p(Y | W, μ)⟩ and the entropy of q(Y)."""
    terms = (
        data.total_weight * jnp.log(2 * np.pi * state.noise)
        + squared_errors(state, data) / state.noise
    )
    return state.targets.entropy - terms.sum() / 2


def _weights_and_latent(state: State, settings: Settings) -> Array:
    """⟨ln p(W, Z | V, Ω, γ)⟩ and the entropy of q(W, Z)."""
    (n_tasks, rank), n_features = state.loadings.mean.shape, state.weights.mean.shape[1]
    gamma = state.gamma.moments()
    log_omega = sum(q.mean_log_determinant().sum() for q in filter(None, state.omegas))
    twice = (n_tasks + rank) * (n_features + settings.sizes @ gamma.mean_log - log_omega)
    twice -= n_features * _log_determinant(state.tau * state.residual_shape)
    twice -= gamma.mean @ group_radii(state, settings)
    twice += state.weights.covariance.log_determinant()
    twice += n_features * _log_determinant(state.latent.covariance)
    twice += 2 * rank * sum(log_root_determinant(root).sum() for root in state.latent.roots)
    return twice / 2


def _loadings_divergence(state: State) -> Array:
    """KL(q(V) ‖ p(V))."""
    mean, covariance = state.loadings
    log_ratio = len(mean) * _log_determinant(covariance / state.tau)
    return (jnp.trace(state.loadings.gram()) / state.tau - mean.size - log_ratio) / 2


def _offsets_divergence(state: State) -> Array:
    """KL(q(μ) ‖ p(μ))."""
    ratio = state.offsets.variance / OFFSET_VARIANCE
    return (ratio + state.offsets.mean**2 / OFFSET_VARIANCE - 1 - jnp.log(ratio)).sum() / 2


def _gamma_divergence(state: State, settings: Settings) -> Array:
    """Σ_i KL(q(γ_i) ‖ p(γ_i))."""
    moments = state.gamma.moments()
    prior = settings.prior._at(state.prior).gig(len(state.noise), settings.sizes)
    return expected_log_gig(state.gamma.parameters(), moments) - expected_log_gig(prior, moments)


def _omega_divergence(state: State, settings: Settings) -> Array:
    """Σ_i KL(q(Ω_i) ‖ p(Ω_i))."""
    wishart = settings.wishart and settings.wishart._at(state.wishart)
    return -omega_entropy(state) - expected_log_omega_prior(state, wishart)


def lower_bound(state: State, data: Data, settings: Settings) -> Array:
    """L = ⟨ln p(Y, W, Z, V, μ, Ω, γ)⟩ − ⟨ln q⟩, for the standardised data."""
    return (
        _likelihood(state, data)
        + _weights_and_latent(state, settings)
        - _loadings_divergence(state)
        - _offsets_divergence(state)
        - _gamma_divergence(state, settings)
        - _omega_divergence(state, settings)
    )
