"""Coordinate ascent (sections 4.1, 4.2 and 5 of the paper), one function per update.

Each maximises the bound in its own block with the rest held fixed. Matrix normals are written
MN(mean, covariance of rows, covariance of columns).
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import log_ndtr

from ...models._layout import cholesky
from ...models._model import OFFSET_VARIANCE
from ...models.priors import ARD
from .._data.batches import Block, inverse_mills
from .._data.problem import NOISE_FLOOR, Data, Targets
from .._numerics.solver import rotate_tasks, solve
from .factors import (
    QGamma,
    QLatent,
    QLoadings,
    QOffsets,
    QOmega,
    QWeights,
    Settings,
    State,
    expected_log_gig,
    expected_log_omega_prior,
    group_radii,
    group_scatter,
    precision_roots,
    residual_form,
    squared_errors,
    task_moments,
)
from .newton import maximize

_NEWTON_STEPS = 30


def _solve_weights(
    state: State, data: Data, settings: Settings, location: Array, task_covariance: Array
) -> State:
    tasks = rotate_tasks(jnp.sqrt(state.noise), task_covariance)
    roots = precision_roots(state, settings)
    solution = solve(data.design, state.targets.response, roots, tasks, location)
    return state._replace(weights=QWeights(solution.mean, solution.covariance))


def update_weights(state: State, data: Data, settings: Settings) -> State:
    """q(W) of the paper's guide, P×D. With Ψ = σ²I it is MN(M_W, I, Ω_W):

    Ω_W = (G/σ² + A/τ)⁻¹        M_W = (C/σ² + M_V M_Z A/τ) Ω_W
    """
    location = state.loadings.mean @ state.latent.mean
    return _solve_weights(state, data, settings, location, state.tau * state.residual_shape)


def update_latent(state: State, data: Data, settings: Settings) -> State:
    """q(Z) = MN(H M_W, S_Z, A⁻¹), K×D; under the joint guide q(Z | W) = MN(HW, S_Z, A⁻¹).

    S_Z = (I + ⟨VᵀV⟩/τ)⁻¹        H = S_Z M_Vᵀ/τ
    """
    gram = state.loadings.gram()
    covariance = jnp.linalg.inv(jnp.eye(len(gram)) + gram / state.tau)
    gain = covariance @ state.loadings.mean.T / state.tau
    roots = precision_roots(state, settings)
    latent = QLatent(gain @ state.weights.mean, gain * settings.is_joint, covariance, roots)
    return state._replace(latent=latent)


def update_weights_and_latent(state: State, data: Data, settings: Settings) -> State:
    """q(W, Z) of the joint guide. W has precision Ψ⁻¹ ⊗ G + Λ ⊗ A and linear term Ψ⁻¹C:

    Λ⁻¹ = τ(I − M_V H)⁻¹ = τI + M_V (I + PΩ_V/τ)⁻¹ M_Vᵀ
    """
    mean, covariance = state.loadings
    inner = jnp.eye(len(covariance)) + len(mean) * covariance / state.tau
    task_covariance = state.tau * state.residual_shape + mean @ jnp.linalg.inv(inner) @ mean.T
    location = jnp.zeros((len(mean), data.design.matrix.shape[1]))
    state = _solve_weights(state, data, settings, location, task_covariance)
    return update_latent(state, data, settings)


def update_offsets(state: State, data: Data, settings: Settings) -> State:
    """q(μ_p) = N(v Σ_n⟨y_np⟩/σ_p², v) with v = 1/(N/σ_p² + 1/25), and likewise the covariates.

    The other features are orthogonal to these columns, so W does not enter.
    """
    noise = state.noise[:, None]
    variance = 1 / (data.offset_norms / noise + 1 / OFFSET_VARIANCE)
    offsets = QOffsets(variance * state.targets.offset_response / noise, variance)
    return state._replace(offsets=offsets)


def update_noise(state: State, data: Data, settings: Settings) -> State:
    """σ_p² = Σ_n ⟨(y_np − w_pᵀx_n − μ_p)²⟩/N, averaged over tasks if shared; 1 for labels."""
    if settings.noise is None:
        return state
    noise, floor = (
        squared_errors(state, data) / data.total_weight,
        NOISE_FLOOR * data.target_variance,
    )
    if settings.noise == "shared":
        noise, floor = (value.mean(where=~data.is_probit) for value in (noise, floor))
    return state._replace(noise=jnp.where(data.is_probit, 1.0, jnp.maximum(noise, floor)))


def update_targets(
    block: Block, weights: Array, offsets: Array, noise: Array, is_probit: Array, is_wide: bool
) -> Targets:
    """q(Y) on some rows (eq. 14), as sums. With ν = X M_Wᵀ + ⟨μ⟩ and h = pdf(tν)/Φ(tν),

    a label has ⟨y⟩ = ν + th and Var y = 1 − h(h + tν); a missing cell is N(ν, σ_p²).
    """
    location = block.features @ weights.T + block.offsets @ offsets.T
    is_missing, sign = jnp.isnan(block.targets), jnp.where(block.targets > 0, 1.0, -1.0)
    margin = sign * location
    hazard = inverse_mills(margin)
    normal_entropy = (1 + jnp.log(2 * np.pi * noise)) / 2

    def by_kind(missing: Any, label: Any, observed: Any) -> Array:
        return jnp.where(is_missing, missing, jnp.where(is_probit, label, observed))

    mean = by_kind(location, location + sign * hazard, block.targets)
    variance = by_kind(noise, 1 - hazard * (hazard + margin), 0.0)
    entropy = by_kind(normal_entropy, normal_entropy + log_ndtr(margin) - margin * hazard / 2, 0.0)
    squares = block.weights @ (mean**2 + variance)
    return Targets(*block.project(mean, is_wide), squares, block.weights @ entropy.sum(1))


def update_loadings(state: State, data: Data, settings: Settings) -> State:
    """q(V) = MN(M_V, I, Ω_V), P×K:

    Ω_V = τ(⟨ZAZᵀ⟩ + I)⁻¹        M_V = ⟨WAZᵀ⟩Ω_V/τ
    """
    n_tasks, rank = state.loadings.mean.shape
    moments = task_moments(state, settings)
    inverse = jnp.linalg.inv(moments[n_tasks:, n_tasks:] + jnp.eye(rank))
    loadings = QLoadings(moments[:n_tasks, n_tasks:] @ inverse, state.tau * inverse)
    return state._replace(loadings=loadings)


def update_tau(state: State, data: Data, settings: Settings) -> State:
    """τ = (⟨tr (W − VZ)A(W − VZ)ᵀ⟩ + tr⟨VᵀV⟩)/(PD + PK)."""
    if not settings.learns_tau:
        return state
    total = (residual_form(state) * task_moments(state, settings)).sum()
    total += jnp.trace(state.loadings.gram())
    return state._replace(tau=total / (state.weights.mean.size + state.loadings.mean.size))


def update_gamma(state: State, data: Data, settings: Settings, as_ard: Any = False) -> State:
    """q(γ_i) = GIG(ω + (P+K)D_i/2, χ, φ + tr(⟨Ω_i⁻¹⟩B_i)). The sparse start uses ARD's ω, χ, φ."""
    (n_tasks, rank), sizes = state.loadings.mean.shape, settings.sizes
    own = settings.prior._at(state.prior).gig(n_tasks, sizes)
    omega, chi, phi = (
        jnp.broadcast_to(jnp.where(as_ard, ard, value), sizes.shape)
        for ard, value in zip(ARD().gig(n_tasks, sizes), own, strict=True)
    )
    gamma = QGamma(
        omega + (n_tasks + rank) * sizes / 2,
        None if state.gamma.chi is None else chi,
        phi + group_radii(state, settings),
    )
    return state._replace(gamma=gamma)


def update_mixing_prior(state: State, data: Data, settings: Settings) -> State:
    """ω, χ and φ maximise Σ_i ⟨ln GIG(γ_i)⟩; eq. 10 to 12 say that its gradient vanishes."""
    moments, prior, n_tasks = state.gamma.moments(), settings.prior, len(state.noise)

    def objective(free: Array) -> Array:
        return expected_log_gig(prior._at(free).gig(n_tasks, settings.sizes), moments)

    bounds = jnp.asarray(prior._free_bounds())
    return state._replace(prior=maximize(objective, state.prior, bounds, _NEWTON_STEPS))


def update_omega(state: State, data: Data, settings: Settings) -> State:
    """q(Ω_i) = InverseWishart(D_i + υ − 1 + P + K, λI + ⟨γ_i⟩B_i), D_i×D_i."""
    if settings.wishart is None:
        return state
    wishart: Any = settings.wishart._at(state.wishart)
    gammas, omegas = settings.by_bucket(state.gamma.moments().mean), []
    for q, gamma, scatter in zip(state.omegas, gammas, group_scatter(state), strict=True):
        size = scatter.shape[1]
        dof = jnp.asarray(size + wishart.upsilon - 1 + sum(state.loadings.mean.shape), float)
        scale = wishart.lambda_ * jnp.eye(size) + gamma[:, None, None] * scatter
        omegas.append(q and QOmega(dof, cholesky(scale)))
    return state._replace(omegas=tuple(omegas))


def update_wishart_prior(state: State, data: Data, settings: Settings) -> State:
    """υ and λ maximise Σ_i ⟨ln InverseWishart(Ω_i)⟩, where λ = Σ ν_i D_i / Σ tr⟨Ω_i⁻¹⟩."""
    if (wishart := settings.wishart) is None:
        return state

    def objective(free: Array) -> Array:
        return expected_log_omega_prior(state, wishart._at(free))

    bounds = jnp.asarray(wishart._free_bounds())
    return state._replace(wishart=maximize(objective, state.wishart, bounds, _NEWTON_STEPS))
