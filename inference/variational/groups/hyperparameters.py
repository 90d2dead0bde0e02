"""This module has the step between two sweeps, which updates everything but the weights.

That is the hyperparameters, q(V), q(Ω_i), and any working response. Most go the proportion ``step``
of the way to where the ELBO would be highest, if the likelihood messages stayed as they are.

In the arguments, ``state`` is q after the last sweep, and ``current`` holds the hyperparameters as
far as they have been updated since.
"""

import numpy as np

from ....models._arrays import cholesky, correlation_of, diagonal
from ....models._constants import NOISE_FLOOR
from ....models._search_space import SearchSpace
from ...conditionals import background, graphical_lasso
from ...data.regression import noise_variances
from ...numerics.solver import TaskRotation
from ..conjugate import correlated_noise_step
from . import covariances, targets
from .covariances import Scatter
from .elbo import rotated_noise_scatter
from .priors import BayesFactors, update_priors
from .state import Hyperparameters, Setup, State

# This is added to a scatter's count, which would be zero if no feature had an effect.
_MIN_EFFECTIVE_COUNT = 1e-3
# In a step that rescales the Ω_i, this is added to the information, which few groups can make tiny.
_MIN_SCALE_INFORMATION = 0.5
# No such step changes the logarithm of their scale by more than this.
_MAX_LOG_SCALE_STEP = 1


def update_hyperparameters(setup: Setup, state: State, step: float) -> Hyperparameters:
    """Update all the hyperparameters in turn, after the sweep that gave ``state``."""
    current = state.hyperparameters
    current = update_background(setup, current, state.tasks, state.mean_squared_residuals(), step)
    current = _update_task_covariances(setup, state, current, step)
    group_scatters = [moments.group_scatter for moments in state.moments]
    current = update_group_covariances(setup, current, group_scatters)
    current = _rescale_group_covariances(setup, state, current, step)
    current = _update_response(setup, state, current, step)
    bayes_factors = BayesFactors.of(setup, state.posteriors, state.specific_posteriors)
    return update_priors(setup, current, bayes_factors, state.grid, step)


def update_background(
    setup: Setup,
    current: Hyperparameters,
    tasks: TaskRotation,
    squared_residuals: np.ndarray,
    step: float,
) -> Hyperparameters:
    """Update v₀ if it is learnt, from the expected squares of the residuals, P×r."""
    hierarchy = setup.hierarchy
    if not hierarchy.has_background or hierarchy.background_variance is not None:
        return current
    old = current.background_variance
    task_variances = np.asarray(tasks.variances)
    best = background.best_variance(setup.eigenbasis, task_variances, squared_residuals)
    return current._replace(background_variance=old + step * (best - old))


# --- The covariances between the tasks, Ψ and Σ ---


def _equivalent_scatter(
    tasks: TaskRotation,
    rotated_scatter: np.ndarray,
    effective_counts: np.ndarray,
    variances: np.ndarray,
    step: float,
) -> Scatter:
    """Give a scatter of the original tasks, with one count for all, to update a covariance from.

    The covariance is diag(variances) when rotated. The ELBO's derivative in it is that of
    ``rotated_scatter``, which has a different effective count for each rotated task. Vectors that
    agree with the present covariance do not change that derivative, so they make up each count.

    EM would make them up to the number of all rows or features. The largest effective count is far
    smaller, and so the covariance moves faster. Dividing the count by ``step`` slows it again.
    """
    count = float((effective_counts.max() + _MIN_EFFECTIVE_COUNT) / step)
    completed = rotated_scatter + np.diag((count - effective_counts) * variances)
    return Scatter(np.asarray(tasks.backward @ completed @ tasks.backward.T), count)


def _weights_scatter(
    setup: Setup, state: State, current: Hyperparameters, precisions: np.ndarray, step: float
) -> Scatter:
    """Give the scatter over τ of the columns of W and B, which is what they say of Σ.

    The proportion 1 − λ of each residual belongs to the background, and so informs Σ.
    """
    task_variances = np.asarray(state.tasks.variances)
    sparse_scatter = sum(moments.task_scatter for moments in state.moments)
    sparse_counts = sum(moments.effective_counts for moments in state.moments)

    scores = precisions * state.residuals
    direction_variances = current.background_variance * setup.eigenbasis.spectrum
    from_means = scores * direction_variances @ scores.T
    from_variances = np.diag(precisions**2 * state.fit_variances @ direction_variances)
    background_scatter = np.outer(task_variances, task_variances) * (from_means + from_variances)
    background_counts = (1 - precisions).sum(1)

    scatter = _equivalent_scatter(
        state.tasks,
        rotated_scatter=sparse_scatter + background_scatter,
        effective_counts=sparse_counts + background_counts,
        variances=task_variances,
        step=step,
    )
    return scatter._replace(matrix=scatter.matrix / setup.tau)


def _gaussian_noise_scatter(
    setup: Setup, state: State, precisions: np.ndarray, step: float
) -> Scatter:
    """Give the scatter of the noise, if all targets are observed Gaussians.

    The proportion λ of each residual belongs to the noise, and so informs Ψ.
    """
    degrees_of_freedom = setup.data.total - (1 - precisions).sum(1)
    return _equivalent_scatter(
        state.tasks,
        rotated_scatter=rotated_noise_scatter(setup, state, precisions),
        effective_counts=np.asarray(degrees_of_freedom),
        variances=np.ones(len(precisions)),
        step=step,
    )


def _correlated_noise(
    setup: Setup, old_noise: np.ndarray, errors: Scatter, weights: Scatter | None
) -> np.ndarray:
    """Give the new block of Ψ for the tasks whose noise is correlated.

    ``errors`` is the scatter of those tasks' noise. If Σ follows the noise correlations, then the
    weights inform them too, and ``weights`` is their scatter over all tasks.
    """
    tasks = setup.correlated_tasks
    block = np.ix_(tasks, tasks)
    if weights is None:
        weights = Scatter(np.zeros_like(old_noise), n_vectors=0.0)
    variances, correlation = correlated_noise_step(
        variances=np.diag(old_noise)[tasks],
        correlation=correlation_of(old_noise[block]),
        errors=errors.matrix,
        total=errors.n_vectors,
        scatter=weights.matrix[block],
        n_columns=weights.n_vectors,
        floor=NOISE_FLOOR * setup.data.target_variance[tasks],
    )
    return np.asarray(correlation * np.sqrt(np.outer(variances, variances)))


def _update_noise(
    setup: Setup, state: State, precisions: np.ndarray, weights: Scatter | None, step: float
) -> np.ndarray:
    """Give the new Ψ. ``weights`` is the scatter of any weights that share its correlations."""
    structure = setup.hierarchy.noise
    old_noise = state.hyperparameters.noise
    sums = state.observation_sums
    if sums is None:
        errors = _gaussian_noise_scatter(setup, state, precisions, step)
        counts = np.full(len(old_noise), errors.n_vectors)
        variances = noise_variances(setup.data, np.diag(errors.matrix), counts, structure)
    else:
        old_variances = np.diag(old_noise)
        best_variances = targets.best_noise_variances(old_variances, sums, setup.data, structure)
        variances = old_variances + step * (best_variances - old_variances)
    noise = np.diag(variances)

    correlated = setup.correlated_tasks
    if len(correlated):
        if sums is not None:
            errors = targets.noise_scatter(old_noise, sums, correlated, step)
        noise[np.ix_(correlated, correlated)] = _correlated_noise(setup, old_noise, errors, weights)
    return noise


def _update_task_covariances(
    setup: Setup, state: State, current: Hyperparameters, step: float
) -> Hyperparameters:
    """Update Ψ, and then Σ."""
    hierarchy = setup.hierarchy
    precisions = setup.precisions(current, state.tasks)
    scatter = _weights_scatter(setup, state, current, precisions, step)
    noise = current.noise
    shape = current.residual_shape
    loadings = current.loadings
    spread = covariances.loadings_spread(loadings, shape, setup.n_latent_columns)

    if hierarchy.learns_noise and hierarchy.follows_noise:
        residual_scatter = covariances.residual_scatter(scatter, shape, loadings, spread)
        noise = _update_noise(setup, state, precisions, weights=residual_scatter, step=step)
        shape = np.asarray(correlation_of(noise))
    elif hierarchy.learns_noise:
        noise = _update_noise(setup, state, precisions, weights=None, step=step)

    if hierarchy.task_penalty:
        penalty = current.lasso_strength * hierarchy.task_penalty
        mean_scatter = scatter.matrix / scatter.n_vectors
        shape = graphical_lasso.update_covariance(shape, mean_scatter, scatter.n_vectors, penalty)
    elif hierarchy.rank:
        loadings = covariances.update_loadings(scatter, shape, hierarchy.rank, spread)
    return current._replace(noise=noise, residual_shape=shape, loadings=loadings)


# --- The covariances within the groups, Ω_i ---


def _update_lasso_correlations(
    setup: Setup, current: Hyperparameters, scatters: list[np.ndarray]
) -> Hyperparameters:
    """Update each Ω_i under a graphical lasso, where it is a correlation matrix."""
    assert setup.hierarchy.group_penalty is not None
    n_tasks = setup.problem.n_tasks
    penalty = current.lasso_strength * setup.hierarchy.group_penalty
    new_roots = []
    for roots, scatter in zip(current.group_roots, scatters, strict=True):
        old = np.asarray(roots @ roots.mT)
        new = graphical_lasso.update_correlations(old, scatter / n_tasks, n_tasks, penalty)
        new_roots.append(cholesky(new))
    return current._replace(group_roots=tuple(new_roots))


def _update_inverse_wisharts(
    setup: Setup, current: Hyperparameters, scatters: list[np.ndarray]
) -> Hyperparameters:
    """Update each q(Ω_i) under an inverse Wishart prior, and that prior's hyperparameters."""
    hierarchy = setup.hierarchy
    n_tasks, rank = current.loadings.shape
    total_scatters: list[np.ndarray | None] = []
    for roots, scatter in zip(current.group_roots, scatters, strict=True):
        group_size = scatter.shape[1]
        if group_size in hierarchy.sizes_with_covariance:
            # The scatter of the K rows of Z_i is what their prior expects.
            total_scatters.append(scatter + rank * np.asarray(roots @ roots.mT))
        else:
            total_scatters.append(None)

    factors, wishart_hyperparameters = covariances.update_wishart_factors(
        total_scatters, n_tasks + rank, hierarchy.wishart, current.wishart_hyperparameters
    )
    new_roots = [
        roots if factor is None else factor.root / np.sqrt(factor.dof)
        for factor, roots in zip(factors, current.group_roots, strict=True)
    ]
    return current._replace(
        group_roots=tuple(new_roots),
        group_covariances=factors,
        wishart_hyperparameters=wishart_hyperparameters,
    )


def update_group_covariances(
    setup: Setup, current: Hyperparameters, scatters: list[np.ndarray]
) -> Hyperparameters:
    """Update any Ω_i that is learnt, from the scatter of W_i, (G, size, size) for each batch."""
    if setup.hierarchy.group_penalty:
        return _update_lasso_correlations(setup, current, scatters)
    if setup.hierarchy.sizes_with_covariance:
        return _update_inverse_wisharts(setup, current, scatters)
    return current


def _log_scale_step(state: State, current: Hyperparameters) -> float:
    """Give the step of Fisher's scoring for the logarithm of a factor that multiplies every Ω_i.

    Group i has the score (tr Ω_i⁻¹T_i − P·size)/2, where T_i is the scatter of W_i.
    """
    n_tasks = len(current.noise)
    batch_scores = []
    for factor, roots, moments in zip(
        current.group_covariances, state.hyperparameters.group_roots, state.moments, strict=True
    ):
        if factor is not None:
            relative_scatter = np.linalg.solve(roots @ roots.mT, moments.group_scatter)
            batch_scores.append((diagonal(relative_scatter) - n_tasks).sum(1) / 2)
    scores = np.concatenate(batch_scores)
    information = scores @ scores + _MIN_SCALE_INFORMATION
    return float(np.clip(scores.sum() / information, -_MAX_LOG_SCALE_STEP, _MAX_LOG_SCALE_STEP))


def _rescale_group_covariances(
    setup: Setup, state: State, current: Hyperparameters, step: float
) -> Hyperparameters:
    """Multiply the inverse Wishart's scale and every q(Ω_i) by one factor.

    If only some groups have an Ω_i, that factor sets how much larger their weights are than the
    others'. The plain update of q(Ω_i) moves it only slowly.
    """
    learnt_names = list(SearchSpace(setup.hierarchy.wishart).ranges)
    has_factor = [factor is not None for factor in current.group_covariances]
    if "lambda_" not in learnt_names or all(has_factor) or not any(has_factor):
        return current

    log_scale = step * _log_scale_step(state, current)
    root_scale = np.exp(log_scale / 2)
    new_roots = list(current.group_roots)
    new_factors = list(current.group_covariances)
    for index, factor in enumerate(current.group_covariances):
        if factor is not None:
            new_roots[index] = new_roots[index] * root_scale
            new_factors[index] = factor._replace(root=factor.root * root_scale)
    wishart_hyperparameters = current.wishart_hyperparameters.copy()
    wishart_hyperparameters[learnt_names.index("lambda_")] += log_scale
    return current._replace(
        group_roots=tuple(new_roots),
        group_covariances=tuple(new_factors),
        wishart_hyperparameters=wishart_hyperparameters,
    )


# --- The response ---


def _update_response(
    setup: Setup, state: State, current: Hyperparameters, step: float
) -> Hyperparameters:
    """Update any working response, and the likelihoods' parameters. Ψ must have been updated."""
    sums = state.observation_sums
    if sums is None:
        return current._replace(response_noise=current.noise)

    response, response_noise = targets.update_working_response(
        current.response, current.response_noise, setup.fits(state), sums, step
    )
    # The sums were taken under the old Ψ, so the response's noise is made to follow Ψ's step.
    old_root = np.linalg.cholesky(state.hyperparameters.noise)
    noise_change = np.linalg.cholesky(current.noise) @ np.linalg.inv(old_root)
    response_noise = noise_change @ response_noise @ noise_change.T

    parameters = current.likelihood_parameters
    if len(parameters):
        likelihoods = setup.hierarchy.likelihoods
        parameters = np.asarray(likelihoods.parameter_step(parameters, sums.parameter_scores, step))
    return current._replace(
        response=response, response_noise=response_noise, likelihood_parameters=parameters
    )
