"""Coordinate ascent (sections 4.1, 4.2 and 5 of the paper), one function per update.

Each maximises the ELBO in its own block with the rest held fixed. The package's docstring
defines the symbols.
"""

from typing import TYPE_CHECKING

import numpy as np
from scipy.special import digamma

from ....models._arrays import Array, cholesky
from ....models._constants import NOISE_FLOOR
from ....models._gig import gig_moments
from ....models._hyperparameters import is_zero
from ....models._likelihoods.tasks import ScoreSums, TaskLikelihoods
from ....models._search_space import SearchSpace
from ....models.priors import ARD, GigParameters, InverseWishart, has_closed_forms
from ...data.batches import Batch
from ...data.regression import Data, latent_given_weights, noise_variances
from ...numerics.backend import JAX, to_host
from ...numerics.newton import maximize
from ...numerics.solver import rotate_tasks, solve
from ...posterior.factors import QGamma, QGammaTable, QGroupCovariance, QLatent, QLoadings
from ..conjugate import correlated_noise_step, intercept_factor
from .expectations import (
    error_products,
    expected_log_gig,
    expected_log_wishart_prior,
    gamma_moments,
    group_radii,
    group_scatter,
    precision_roots,
    squared_errors,
    task_moments,
    task_scatter,
)
from .state import (
    QTargets,
    QTiltedGamma,
    QWeights,
    Settings,
    State,
    gamma_prior,
    wishart_parameters,
)

if TYPE_CHECKING:
    from ...numerics.quadrature import Tilt

_TOLERANCE = 1e-3


def sweep(state: State, data: Data, settings: Settings, under_ard: bool) -> State:
    """Every update once, in order. q(Y) comes last, and apart, as it alone needs the rows.

    The sparse start takes q(γ) ``under_ard``.
    """
    if settings.is_joint:
        state = update_weights_and_latent(state, data, settings)
    else:
        state = update_weights(state, data, settings)
        state = update_latent(state, settings)
    state = update_intercepts(state, data)
    if settings.learns_noise:
        is_independent = state.noise_correlation is None
        state = (update_noise if is_independent else update_correlated_noise)(state, data, settings)
    state = update_loadings(state, settings)
    if settings.learns_tau:
        state = update_tau(state, settings)
    if has_closed_forms(settings.prior):
        prior = gamma_prior(state, settings)
        state = update_gamma(state, settings, _ard_like(prior) if under_ard else prior)
        state = update_gamma_prior(state, settings)
    else:
        state = update_gamma_and_prior(state, settings, under_ard)
    if settings.wishart is not None:
        state = update_group_covariances(state, settings, settings.wishart)
        state = update_wishart_prior(state, settings.wishart)
    return state


def _ard_like(prior: GigParameters) -> GigParameters:
    """ARD, with a χ that is a plain zero only if the prior's is, so that q(γ) keeps its form."""
    omega, chi, phi = ARD().gig(1, 1)
    return omega, chi if is_zero(prior[1]) else np.zeros(()), phi


def _posterior_of_weights(
    state: State, data: Data, settings: Settings, prior_mean: Array, task_covariance: Array
) -> QWeights:
    """The prior MN(M₀, S, A⁻¹) times the likelihood: a Gaussian with the precision
    Ψ⁻¹ ⊗ G + S⁻¹ ⊗ A and the linear term Ψ⁻¹⟨Y⟩ᵀX + S⁻¹M₀A.
    """
    is_independent = state.noise_correlation is None
    root = np.sqrt(state.noise) if is_independent else cholesky(state.noise_covariance)
    tasks = rotate_tasks(root, task_covariance)
    roots = precision_roots(state, settings)
    solution = solve(data.design, state.targets.response.of_features, roots, tasks, prior_mean)
    return QWeights(solution.mean, solution.covariance)


def update_weights(state: State, data: Data, settings: Settings) -> State:
    """q(W), P×D, is the posterior under the prior MN(M_V M_Z, τC, A⁻¹).

    With Ψ = σ²I and C = I that is the paper's MN(M_W, I, S_W):

    S_W = (G/σ² + A/τ)⁻¹        M_W = (⟨Y⟩ᵀX/σ² + M_V M_Z A/τ) S_W
    """
    prior_mean = state.loadings.mean @ state.latent.mean
    task_covariance = state.tau * state.residual_shape
    weights = _posterior_of_weights(state, data, settings, prior_mean, task_covariance)
    return state._replace(weights=weights)


def update_latent(state: State, settings: Settings) -> State:
    """q(Z) = MN(H M_W, S_Z, A⁻¹), K×D:

    S_Z = (I + ⟨VᵀC⁻¹V⟩/τ)⁻¹        H = S_Z M_VᵀC⁻¹/τ
    """
    s_z, gain = latent_given_weights(state.weighted_loadings, state.loadings_gram, state.tau)
    latent = QLatent(
        mean=gain @ state.weights.mean,
        gain=np.zeros_like(gain),  # Z is independent of W
        covariance=s_z,
        roots=precision_roots(state, settings),
    )
    return state._replace(latent=latent)


def update_weights_and_latent(state: State, data: Data, settings: Settings) -> State:
    """The joint guide. q(Z | W) = MN(HW, S_Z, A⁻¹), with S_Z and H as in ``update_latent``.

    With Z integrated out, q(W) is the posterior under the prior MN(0, S, A⁻¹):

    S = τC + M_V (I + P S_V/τ)⁻¹ M_Vᵀ
    """
    m_v, s_v = state.loadings
    inner = np.linalg.inv(np.eye(state.rank) + state.n_tasks * s_v / state.tau)
    task_covariance = state.tau * state.residual_shape + m_v @ inner @ m_v.T
    zeros = np.zeros_like(state.weights.mean)
    weights = _posterior_of_weights(state, data, settings, zeros, task_covariance)
    s_z, gain = latent_given_weights(state.weighted_loadings, state.loadings_gram, state.tau)
    latent = QLatent(
        mean=gain @ weights.mean, gain=gain, covariance=s_z, roots=weights.covariance.roots
    )
    return state._replace(weights=weights, latent=latent)


def update_intercepts(state: State, data: Data) -> State:
    """q(μ), and likewise the covariates' weights. W does not enter, as they are orthogonal."""
    response = state.targets.response
    return state._replace(intercepts=intercept_factor(data, response, state.noise_covariance))


def update_noise(state: State, data: Data, settings: Settings) -> State:
    """σ_p² = Σ_n ⟨(y_np − w_pᵀx_n − μ_p)²⟩/N, averaged over tasks if shared; 1 for labels."""
    counts = np.full(state.n_tasks, data.total)
    noise = noise_variances(data, squared_errors(state, data), counts, settings.noise)
    return state._replace(noise=noise)


def update_correlated_noise(state: State, data: Data, settings: Settings) -> State:
    """Ψ = diag(σ) C diag(σ), from ⟨RᵀR⟩ and, if Σ follows C, from the scatter of the D + K columns
    of W − VZ and V. q(V) must be updated next.
    """
    assert state.noise_correlation is not None
    scatter = task_scatter(state, settings) if state.rank else 0.0
    count = (state.weights.mean.shape[1] + state.rank) * (state.rank > 0)
    noise, new = correlated_noise_step(
        state.noise,
        state.noise_correlation,
        error_products(state, data),
        data.total,
        scatter,
        count,
        NOISE_FLOOR * data.target_variance,
    )
    state = state._replace(noise=noise, noise_correlation=new)
    if state.rank:
        return state._replace(residual_shape=new, residual_precision=np.linalg.inv(new))
    return state


def update_loadings(state: State, settings: Settings) -> State:
    """q(V) = MN(M_V, C, S_V), P×K:

    S_V = τ(⟨ZAZᵀ⟩ + I)⁻¹        M_V = ⟨WAZᵀ⟩S_V/τ
    """
    moments = task_moments(state, settings)
    s_v = state.tau * np.linalg.inv(moments.zaz + np.eye(state.rank))
    return state._replace(loadings=QLoadings(mean=moments.waz @ s_v / state.tau, covariance=s_v))


def update_tau(state: State, settings: Settings) -> State:
    """τ = (⟨tr C⁻¹(W − VZ)A(W − VZ)ᵀ⟩ + tr⟨VᵀC⁻¹V⟩)/(PD + PK)."""
    waw, waz, zaz = task_moments(state, settings)
    m_v, gram = state.loadings.mean, state.loadings_gram
    residual = (state.residual_precision * waw).sum() + (gram * zaz).sum()
    residual -= 2 * (state.weighted_loadings * waz).sum()
    return state._replace(tau=(residual + np.trace(gram)) / (state.weights.mean.size + m_v.size))


def update_gamma(state: State, settings: Settings, prior: GigParameters) -> State:
    """q(γ_i) = GIG(ω + (P + K)D_i/2, χ, φ + tr(⟨Ω_i⁻¹⟩B_i))."""
    (omega, chi, phi), sizes = prior, settings.sizes
    gamma = QGamma(
        omega=omega + (state.n_tasks + state.rank) * np.asarray(sizes, float) / 2,
        chi=None if is_zero(chi) else chi + np.zeros(len(sizes)),
        phi=phi + group_radii(state, settings),
    )
    return state._replace(gamma=gamma)


def update_gamma_prior(state: State, settings: Settings) -> State:
    """ω, χ and φ maximise Σ_i ⟨ln GIG(γ_i)⟩; eq. 10 to 12 say that its gradient vanishes."""
    assert isinstance(state.gamma, QGamma)
    moments, space = gig_moments(*state.gamma.parameters()), SearchSpace(settings.prior)

    def objective(point: np.ndarray) -> Array:
        return expected_log_gig(gamma_prior(state, settings, point), moments) + space.penalty(point)

    return state._replace(prior_point=maximize(objective, state.prior_point, space.bounds))


def update_group_covariances(state: State, settings: Settings, wishart: InverseWishart) -> State:
    """q(Ω_i) = InverseWishart(D_i + υ − 1 + P + K, λI + ⟨γ_i⟩B_i), D_i×D_i."""
    upsilon, lambda_ = wishart_parameters(wishart, state.wishart_point)

    def updated(gamma: Array, scatter: Array) -> QGroupCovariance:
        size = scatter.shape[1]
        return QGroupCovariance(
            dof=np.asarray(size + upsilon - 1 + state.n_tasks + state.rank, float),
            root=cholesky(lambda_ * np.eye(size) + gamma[:, None, None] * scatter),
        )

    gammas = settings.by_bucket(gamma_moments(state).mean)
    buckets = zip(state.group_covariances, gammas, group_scatter(state), strict=True)
    factors = tuple(None if q is None else updated(gamma, scatter) for q, gamma, scatter in buckets)
    return state._replace(group_covariances=factors)


def update_wishart_prior(state: State, wishart: InverseWishart) -> State:
    """υ and λ maximise Σ_i ⟨ln InverseWishart(Ω_i | D_i + υ − 1, λI)⟩."""

    def objective(point: Array) -> Array:
        return expected_log_wishart_prior(
            state.group_covariances, *wishart_parameters(wishart, point)
        )

    bounds = SearchSpace(wishart).bounds
    return state._replace(wishart_point=maximize(objective, state.wishart_point, bounds))


def update_targets(
    batch: Batch,
    weights: Array,
    intercepts: Array,
    noise: Array,
    parameters: Array,
    is_wide: bool,
    likelihoods: TaskLikelihoods,
) -> QTargets:
    """q(Y) on some rows, as sums. With ν = X M_Wᵀ + ⟨μ⟩, a missing cell is N(ν, σ_p²).

    An observed one is that normal given the target, which for a label is eq. 14.
    """
    nu, is_missing = batch.predictor(weights, intercepts), np.isnan(batch.targets)
    mean, variance, entropy = likelihoods.apply(
        lambda likelihood: likelihood._latent_moments,
        batch.targets,
        nu,
        noise,
        parameters=parameters,
    )
    mean = np.where(is_missing, nu, mean)
    variance = np.where(is_missing, noise, variance)
    entropy = np.where(is_missing, (1 + np.log(2 * np.pi * noise)) / 2, entropy)
    return QTargets(
        response=batch.response(mean, is_wide),
        squares=batch.sample_weights @ (mean**2 + variance),
        entropy=batch.sample_weights @ entropy.sum(1),
    )


def parameter_scores(
    batch: Batch,
    weights: Array,
    intercepts: Array,
    noise: Array,
    parameters: Array,
    is_wide: bool,
    likelihoods: TaskLikelihoods,
) -> tuple[Array, ScoreSums]:
    """With q(Y) at its best, the likelihoods' parameters enter the ELBO through Σ ln p(y | ν).

    Returns that sum for each task, and its slopes.
    """
    nu = batch.predictor(weights, intercepts)
    logs, _, slopes = likelihoods.scores(batch.targets, nu, 0 * nu, noise, nu, parameters)
    return batch.sample_weights @ logs, ScoreSums.of(slopes, batch.sample_weights)


def _tilt(settings: Settings, point: Array, q: QTiltedGamma, factor: int = 1) -> "Tilt":
    """With this many times the usual nodes."""
    from ...numerics.quadrature import NODES, tilt_prior  # loads JAX

    n_tasks, *known = settings.groups
    compiled = JAX.compile(tilt_prior, "prior", "n_nodes", "n_tasks", is_brief=True)
    with JAX.float64():
        found = compiled(settings.prior, point, q.power, q.rate, factor * NODES, n_tasks, known)
    return to_host(found)


def untilted(power: Array, rate: Array) -> QTiltedGamma:
    """Gamma(a, b), which is q(γ) under ARD. Its ELBO is never read."""
    return QTiltedGamma(power, rate, 0 * rate, power / rate, digamma(power) - np.log(rate))


def update_gamma_and_prior(state: State, settings: Settings, under_ard: bool) -> State:
    """q(γ_i) = p(γ_i) γ_i^a exp(−b γ_i)/Z_i, with a = (P + K)D_i/2 and b = tr(⟨Ω_i⁻¹⟩B_i)/2.

    With that q the ELBO is Σ_i ln Z_i plus a constant, so the hyperparameters first take a step up
    that sum. Holding q still, as eq. 10 to 12 do, could never move the edge of p's support.
    """
    power = (state.n_tasks + state.rank) * np.asarray(settings.sizes, float) / 2
    ard = untilted(power, group_radii(state, settings) / 2)
    space = SearchSpace(settings.prior)

    def objective(point: np.ndarray) -> Array:
        tilted = _tilt(settings, point, ard)
        logs = np.where(tilted.is_resolved, tilted.log_normalizer, -np.inf)
        return logs.sum() + space.penalty(point)

    point = maximize(objective, state.prior_point, space.bounds, most_steps=1)
    tilted = _tilt(settings, point, ard)
    gamma = ard._replace(
        log_normalizer=tilted.log_normalizer,
        mean=ard.mean if under_ard else (tilted.masses * np.exp(tilted.log_gamma)).sum(0),
        mean_log=(tilted.masses * tilted.log_gamma).sum(0),
    )
    return state._replace(gamma=gamma, prior_point=point)


def tilted_divergence(q: QTiltedGamma) -> Array:
    """Σ_i KL(q(γ_i) ‖ p(γ_i))."""
    return (q.power * q.mean_log - q.rate * q.mean - q.log_normalizer).sum()


class NotIntegrable(ValueError):
    """Quadrature cannot resolve the prior."""


def tabulate(state: State, settings: Settings) -> QGammaTable:
    """q(γ) in a form that needs no prior, from twice the nodes, which checks those of the fit."""
    assert isinstance(state.gamma, QTiltedGamma)
    finer = _tilt(settings, state.prior_point, state.gamma, factor=2)
    error = np.abs(finer.log_normalizer - state.gamma.log_normalizer)
    if not (finer.is_resolved & (error < _TOLERANCE)).all():
        raise NotIntegrable(
            f"fit_vi cannot integrate {settings.prior!r} accurately: it has a jump, or a part that "
            'is too narrow. Smooth or widen it, or use guide="groups", fit_ep or fit_nuts.'
        )
    return QGammaTable(finer.edges, finer.masses)
