"""This module is the coordinate ascent of sections 4.1, 4.2 and 5 of the paper.

There is one function for each update. It maximises the ELBO over one factor of q, or over some
hyperparameters, while all else is held fixed. ``sweep`` lists the updates in order, and the
package's docstring defines the symbols.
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
    group_scatter,
    group_squared_norms,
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
    from ...numerics.quadrature import GammaPosterior

# Quadrature is trusted if doubling its nodes changes each log normaliser by less than this.
_MAX_QUADRATURE_ERROR = 1e-3


def sweep(state: State, data: Data, settings: Settings, under_ard: bool) -> State:
    """Apply each update once, in order, except that of q(Y).

    q(Y) alone needs the rows of the data, so the caller updates it afterwards. With ``under_ard``,
    q(γ) is updated as if the prior were ARD, which is how the sparse start is made.
    """
    if settings.is_joint:
        state = update_weights_and_latent(state, data, settings)
    else:
        state = update_weights(state, data, settings)
        state = update_latent(state, settings)
    state = update_intercepts(state, data)

    if settings.learns_noise:
        if state.noise_correlation is None:
            state = update_noise(state, data, settings)
        else:
            state = update_correlated_noise(state, data, settings)

    state = update_loadings(state, settings)
    if settings.learns_tau:
        state = update_tau(state, settings)

    if has_closed_forms(settings.prior):
        prior = gamma_prior(state, settings)
        if under_ard:
            prior = _ard_in_place_of(prior)
        state = update_gamma(state, settings, prior)
        state = update_gamma_prior(state, settings)
    else:
        state = update_gamma_and_prior(state, settings, under_ard=under_ard)

    if settings.wishart is not None:
        state = update_group_covariances(state, settings, settings.wishart)
        state = update_wishart_prior(state, settings.wishart)
    return state


def _ard_in_place_of(prior: GigParameters) -> GigParameters:
    """Return ARD's ω, χ and φ, in a form that gives q(γ) the same fields as this prior does.

    q(γ) stores no χ if the prior's is the plain number zero. So ARD's χ = 0 is given as an array,
    unless the prior's χ is also a plain zero.
    """
    omega, chi, phi = ARD().gig(1, 1)
    _, prior_chi, _ = prior
    if is_zero(prior_chi):
        return omega, chi, phi
    return omega, np.zeros(()), phi


def _posterior_of_weights(
    state: State, data: Data, settings: Settings, prior_mean: Array, task_covariance: Array
) -> QWeights:
    """Multiply the prior W ~ MN(M₀, S, A⁻¹) by the likelihood. M₀ is P×D, and S is P×P.

    The result is Gaussian, with the precision Ψ⁻¹ ⊗ G + S⁻¹ ⊗ A and the linear term
    Ψ⁻¹⟨Y⟩ᵀX + S⁻¹M₀A.
    """
    noise_root: Array
    if state.noise_correlation is None:
        noise_root = np.sqrt(state.noise)
    else:
        noise_root = cholesky(state.noise_covariance)
    tasks = rotate_tasks(noise_root, task_covariance)
    roots = precision_roots(state, settings)
    solution = solve(data.design, state.targets.response.of_features, roots, tasks, prior_mean)
    return QWeights(solution.mean, solution.covariance)


def update_weights(state: State, data: Data, settings: Settings) -> State:
    """Update q(W), P×D, to the posterior under the prior MN(M_V M_Z, τC, A⁻¹) (eq. 9).

    With Ψ = σ²I and C = I, that is the paper's MN(M_W, I, S_W):

        S_W = (G/σ² + A/τ)⁻¹                      D×D
        M_W = (⟨Y⟩ᵀX/σ² + M_V M_Z A/τ) S_W        P×D
    """
    prior_mean = state.loadings.mean @ state.latent.mean
    task_covariance = state.tau * state.residual_shape
    weights = _posterior_of_weights(state, data, settings, prior_mean, task_covariance)
    return state._replace(weights=weights)


def update_latent(state: State, settings: Settings) -> State:
    """Update q(Z), K×D, to MN(H M_W, S_Z, A⁻¹) (eq. 9).

    S_Z = (I + ⟨VᵀC⁻¹V⟩/τ)⁻¹        K×K
    H = S_Z M_VᵀC⁻¹/τ               K×P
    """
    s_z, gain = latent_given_weights(state.weighted_loadings, state.loadings_gram, state.tau)
    latent = QLatent(
        mean=gain @ state.weights.mean,
        gain=np.zeros_like(gain),  # Under this guide, Z is independent of W.
        covariance=s_z,
        roots=precision_roots(state, settings),
    )
    return state._replace(latent=latent)


def update_weights_and_latent(state: State, data: Data, settings: Settings) -> State:
    """Update the joint guide's q(W, Z) = q(W) q(Z | W), where W is P×D and Z is K×D.

    With Z integrated out, q(W) is the posterior under the prior MN(0, S, A⁻¹):

        S = τC + M_V (I + P S_V/τ)⁻¹ M_Vᵀ        P×P

    q(Z | W) is MN(HW, S_Z, A⁻¹), with S_Z and H as in ``update_latent``.
    """
    m_v, s_v = state.loadings
    shrinkage = np.linalg.inv(np.eye(state.rank) + state.n_tasks * s_v / state.tau)
    task_covariance = state.tau * state.residual_shape + m_v @ shrinkage @ m_v.T
    prior_mean = np.zeros_like(state.weights.mean)
    weights = _posterior_of_weights(state, data, settings, prior_mean, task_covariance)

    s_z, gain = latent_given_weights(state.weighted_loadings, state.loadings_gram, state.tau)
    latent = QLatent(
        mean=gain @ weights.mean, gain=gain, covariance=s_z, roots=weights.covariance.roots
    )
    return state._replace(weights=weights, latent=latent)


def update_intercepts(state: State, data: Data) -> State:
    """Update q(μ) and the factors of the covariates' weights, together (P, covariates + 1).

    Under independent noise:

        q(μ_p) = N(v Σ_n ⟨y_np⟩/σ_p², v)        v = 1/(N/σ_p² + 1/INTERCEPT_VARIANCE)

    W does not enter, because its features are orthogonal to the constant and to the covariates.
    """
    intercepts = intercept_factor(data, state.targets.response, state.noise_covariance)
    return state._replace(intercepts=intercepts)


def update_noise(state: State, data: Data, settings: Settings) -> State:
    """Update the variances of independent noise, (P,) (eq. 8).

        σ_p² = Σ_n ⟨(y_np − w_pᵀx_n − μ_p)²⟩/N

    Shared noise takes the average over the tasks. A task without a noise parameter, such as a
    label, keeps σ_p² = 1.
    """
    counts = np.full(state.n_tasks, data.total)
    noise = noise_variances(data, squared_errors(state, data), counts, settings.noise)
    return state._replace(noise=noise)


def update_correlated_noise(state: State, data: Data, settings: Settings) -> State:
    """Step the noise covariance Ψ = diag(σ) C diag(σ), P×P, up the ELBO.

    This update has no closed form. It raises

        −(N ln|Ψ| + tr Ψ⁻¹⟨RᵀR⟩ + m ln|C| + tr C⁻¹U)/2

    where R is the residuals. If Σ follows C, which it does when K > 0, U is the scatter of the
    m = D + K columns of W − VZ and V. Otherwise U and m are zero.

    q(V) has C as its covariance between rows, so it must be updated next.
    """
    assert state.noise_correlation is not None
    follows_noise = state.rank > 0
    n_features = state.weights.mean.shape[1]
    variances, correlation = correlated_noise_step(
        variances=state.noise,
        correlation=state.noise_correlation,
        errors=error_products(state, data),
        total=data.total,
        scatter=task_scatter(state, settings) if follows_noise else 0.0,
        n_columns=n_features + state.rank if follows_noise else 0,
        floor=NOISE_FLOOR * data.target_variance,
    )
    state = state._replace(noise=variances, noise_correlation=correlation)
    if follows_noise:
        precision = np.linalg.inv(correlation)
        state = state._replace(residual_shape=correlation, residual_precision=precision)
    return state


def update_loadings(state: State, settings: Settings) -> State:
    """Update q(V), P×K, to MN(M_V, C, S_V) (eq. 9).

    S_V = τ(⟨ZAZᵀ⟩ + I)⁻¹        K×K
    M_V = ⟨WAZᵀ⟩S_V/τ            P×K
    """
    moments = task_moments(state, settings)
    s_v = state.tau * np.linalg.inv(moments.zaz + np.eye(state.rank))
    m_v = moments.waz @ s_v / state.tau
    return state._replace(loadings=QLoadings(mean=m_v, covariance=s_v))


def update_tau(state: State, settings: Settings) -> State:
    """Update the scalar τ, the prior variance of both W − VZ and V (eq. 8).

    τ = (⟨tr C⁻¹(W − VZ)A(W − VZ)ᵀ⟩ + tr⟨VᵀC⁻¹V⟩)/(PD + PK)
    """
    waw, waz, zaz = task_moments(state, settings)
    loadings_gram = state.loadings_gram
    residual_trace = (
        (state.residual_precision * waw).sum()
        + (loadings_gram * zaz).sum()
        - 2 * (state.weighted_loadings * waz).sum()
    )
    n_entries = state.weights.mean.size + state.loadings.mean.size
    return state._replace(tau=(residual_trace + np.trace(loadings_gram)) / n_entries)


def update_gamma(state: State, settings: Settings, prior: GigParameters) -> State:
    """Update the precision of each of the Q groups, under the prior GIG(ω, χ, φ) (eq. 9).

    q(γ_i) = GIG(ω + (P + K)D_i/2, χ, φ + tr(⟨Ω_i⁻¹⟩B_i)), with each parameter (Q,)
    """
    omega, chi, phi = prior
    sizes = np.asarray(settings.sizes, float)
    gamma = QGamma(
        omega=omega + (state.n_tasks + state.rank) * sizes / 2,
        chi=None if is_zero(chi) else chi + np.zeros(len(sizes)),
        phi=phi + group_squared_norms(state, settings),
    )
    return state._replace(gamma=gamma)


def update_gamma_prior(state: State, settings: Settings) -> State:
    """Update whichever of the scalars ω, χ and φ are learnt (eq. 10 to 12).

    They maximise the following, plus the log density of any declared hyperprior:

        Σ_i ⟨ln GIG(γ_i | ω, χ, φ)⟩

    The paper's three equations say that the gradient of this sum vanishes.
    """
    assert isinstance(state.gamma, QGamma)
    moments = gig_moments(*state.gamma.parameters())
    space = SearchSpace(settings.prior)

    def objective(point: np.ndarray) -> Array:
        return expected_log_gig(gamma_prior(state, settings, point), moments) + space.penalty(point)

    return state._replace(prior_point=maximize(objective, state.prior_point, space.bounds))


def update_group_covariances(state: State, settings: Settings, wishart: InverseWishart) -> State:
    """Update the covariance, D_i×D_i, of each group that has one to learn (eq. 9).

    q(Ω_i) = InverseWishart(D_i + υ − 1 + P + K, λI + ⟨γ_i⟩B_i)
    """
    upsilon, lambda_ = wishart_parameters(wishart, state.wishart_point)

    def updated_batch(gamma: Array, scatter: Array) -> QGroupCovariance:
        size = scatter.shape[1]
        return QGroupCovariance(
            dof=np.asarray(size + upsilon - 1 + state.n_tasks + state.rank, float),
            root=cholesky(lambda_ * np.eye(size) + gamma[:, None, None] * scatter),
        )

    gammas = settings.split_by_size(gamma_moments(state).mean)
    batches = zip(state.group_covariances, gammas, group_scatter(state), strict=True)
    factors = tuple(
        None if q is None else updated_batch(gamma, scatter) for q, gamma, scatter in batches
    )
    return state._replace(group_covariances=factors)


def update_wishart_prior(state: State, wishart: InverseWishart) -> State:
    """Update whichever of the scalars υ and λ are learnt (eq. 8).

    They maximise Σ_i ⟨ln InverseWishart(Ω_i | D_i + υ − 1, λI)⟩.
    """

    def objective(point: Array) -> Array:
        upsilon, lambda_ = wishart_parameters(wishart, point)
        return expected_log_wishart_prior(state.group_covariances, upsilon, lambda_)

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
    """Update q(Y) on a batch of n rows, n×P, and return its statistics summed over the rows.

        ν = X M_Wᵀ + ⟨μ⟩        n×P

    Where the target is missing, q(y_np) = N(ν_np, σ_p²). Elsewhere it is that normal conditioned on
    the target. For a label, this truncates the normal at zero (eq. 14).
    """
    nu = batch.predictor(weights, intercepts)
    mean, variance, entropy = likelihoods.apply(
        lambda likelihood: likelihood._latent_moments,
        batch.targets,
        nu,
        noise,
        parameters=parameters,
    )
    is_missing = np.isnan(batch.targets)
    normal_entropy = (1 + np.log(2 * np.pi * noise)) / 2
    mean = np.where(is_missing, nu, mean)
    variance = np.where(is_missing, noise, variance)
    entropy = np.where(is_missing, normal_entropy, entropy)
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
    """Return Σ_n ln p(y_np | ν_np), (P,), on a batch of rows, and the sums of its scores.

    The scores are with respect to the likelihoods' parameters. With q(Y) at its optimum, those
    parameters enter the ELBO only through this log likelihood.
    """
    nu = batch.predictor(weights, intercepts)
    no_variance = 0 * nu
    log_densities, _, scores = likelihoods.scores(
        batch.targets, nu, no_variance, noise, nu, parameters
    )
    return batch.sample_weights @ log_densities, ScoreSums.from_scores(scores, batch.sample_weights)


def _integrate_gamma(
    settings: Settings, point: Array, q: QTiltedGamma, refinement: int = 1
) -> "GammaPosterior":
    """Normalise p(γ_i) γ_i^a exp(−bγ_i) by quadrature, with ``refinement`` times the usual nodes.

    a and b are those of ``q``, and the prior's hyperparameters are at ``point``.
    """
    from ...numerics.quadrature import N_POSTERIOR_NODES, gamma_posterior  # loads JAX

    n_nodes = refinement * N_POSTERIOR_NODES
    n_tasks, *group_arrays = settings.groups
    compiled = JAX.compile(gamma_posterior, "prior", "n_nodes", "n_tasks", is_brief=True)
    with JAX.float64():
        posterior = compiled(settings.prior, point, q.power, q.rate, n_nodes, n_tasks, group_arrays)
    return to_host(posterior)


def gamma_under_ard(power: Array, rate: Array) -> QTiltedGamma:
    """Return Gamma(a, b), which is q(γ) under the ARD prior.

    Its log normaliser is a placeholder, because its ELBO is never read.
    """
    return QTiltedGamma(
        power=power,
        rate=rate,
        log_normalizer=0 * rate,
        mean=power / rate,
        mean_log=digamma(power) - np.log(rate),
    )


def update_gamma_and_prior(state: State, settings: Settings, under_ard: bool) -> State:
    """Update q(γ) and the hyperparameters together, for a prior p without closed forms.

        q(γ_i) = p(γ_i) γ_i^a exp(−bγ_i)/c_i
        a = (P + K)D_i/2              (Q,)
        b = tr(⟨Ω_i⁻¹⟩B_i)/2          (Q,)

    With that q, the ELBO is Σ_i ln c_i plus a constant, so the hyperparameters first take one step
    up this sum. Holding q fixed, as eq. 10 to 12 do, could never move an edge of p's support.

    With ``under_ard``, ⟨γ_i⟩ is taken from the ARD prior instead.
    """
    power = (state.n_tasks + state.rank) * np.asarray(settings.sizes, float) / 2
    rate = group_squared_norms(state, settings) / 2
    q_under_ard = gamma_under_ard(power, rate)
    space = SearchSpace(settings.prior)

    def objective(point: np.ndarray) -> Array:
        trial = _integrate_gamma(settings, point, q_under_ard)
        log_normalizers = np.where(trial.is_resolved, trial.log_normalizer, -np.inf)
        return log_normalizers.sum() + space.penalty(point)

    point = maximize(objective, state.prior_point, space.bounds, max_steps=1)
    posterior = _integrate_gamma(settings, point, q_under_ard)
    if under_ard:
        mean = q_under_ard.mean
    else:
        mean = (posterior.masses * np.exp(posterior.log_gamma)).sum(0)
    gamma = QTiltedGamma(
        power=power,
        rate=rate,
        log_normalizer=posterior.log_normalizer,
        mean=mean,
        mean_log=(posterior.masses * posterior.log_gamma).sum(0),
    )
    return state._replace(gamma=gamma, prior_point=point)


class NotIntegrable(ValueError):
    """Quadrature cannot resolve the prior."""


def tabulate(state: State, settings: Settings) -> QGammaTable:
    """Turn q(γ) into a table of masses, which can be used and saved without the prior.

    The table has twice the nodes of the fit, so it also checks the fit's quadrature.
    """
    assert isinstance(state.gamma, QTiltedGamma)
    finer = _integrate_gamma(settings, state.prior_point, state.gamma, refinement=2)
    error = np.abs(finer.log_normalizer - state.gamma.log_normalizer)
    is_accurate = finer.is_resolved & (error < _MAX_QUADRATURE_ERROR)
    if not is_accurate.all():
        raise NotIntegrable(
            f"fit_vi cannot integrate {settings.prior!r} accurately: it has a jump, or a part that "
            'is too narrow. Smooth or widen it, or use guide="groups", fit_ep or fit_nuts.'
        )
    return QGammaTable(finer.edges, finer.masses)
