"""This module has the step between two sweeps, which updates everything but the weights.

That is the hyperparameters, q(V), q(Ω_i), and any working response. Most go the proportion ``step``
of the way to where the ELBO would be highest, if the likelihood messages stayed as they are.

In the arguments, ``state`` is q after the last sweep, and ``current`` holds the hyperparameters as
far as they have been updated since.
"""

import functools

import numpy as np

from ....models._arrays import cholesky, correlation_of, diagonal
from ....models._search_space import SearchSpace
from ...conditionals import background, graphical_lasso
from ...numerics.solver import TaskRotation
from . import covariances
from .covariances import Scatter
from .noise import update_noise, update_response
from .priors import BayesFactors, update_priors
from .state import Hyperparameters, Setup, State

# At first the shared prior or the background holds every effect, and a Σ that was learnt from those
# that act on only some tasks would keep them. So with such effects, U waits for this many steps.
_N_STEPS_BEFORE_LOADINGS = 6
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
    current = update_response(setup, state, current, step)
    bayes_factors = BayesFactors.of(setup, state.posteriors, state.specific_posteriors)
    current = update_priors(setup, current, bayes_factors, state.grid, step)
    return current._replace(n_steps=current.n_steps + 1)


def update_background(
    setup: Setup,
    current: Hyperparameters,
    tasks: TaskRotation,
    squared_residuals: np.ndarray,
    step: float,
) -> Hyperparameters:
    """Update v₀ if it is learnt, from the expected squares of the residuals, P×r."""
    if not setup.learns_background:
        return current
    old = current.background_variance
    task_variances = np.asarray(tasks.variances)
    log_prior = functools.partial(setup.log_background_prior, tasks)
    best = background.best_variance(
        setup.eigenbasis,
        task_variances,
        squared_residuals,
        log_prior,
        start=old if current.n_steps else None,
    )
    best = min(best, float(setup.hierarchy.max_background_variance(tasks.mean_variance)))
    return current._replace(background_variance=old + step * (best - old))


# --- The covariances between the tasks, Ψ and Σ ---


def _weights_scatter(
    setup: Setup, state: State, current: Hyperparameters, precisions: np.ndarray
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

    scatter = covariances.equivalent_scatter(
        state.tasks,
        rotated_scatter=sparse_scatter + background_scatter,
        effective_counts=sparse_counts + background_counts,
        variances=task_variances,
    )
    matrix = scatter.matrix / setup.tau_of(current)
    if setup.holds_scale:
        # Only the shape of S can move, so the scatter is given the size that S has.
        shape = current.residual_shape + current.loadings @ current.loadings.T
        matrix *= scatter.n_vectors / np.diag(np.linalg.solve(shape, matrix)).mean()
    return scatter._replace(matrix=matrix)


def _update_task_covariances(
    setup: Setup, state: State, current: Hyperparameters, step: float
) -> Hyperparameters:
    """Update Ψ, and then Σ."""
    hierarchy = setup.hierarchy
    precisions = setup.precisions(current, state.tasks)
    scatter = _weights_scatter(setup, state, current, precisions)
    shape = current.residual_shape
    loadings = current.loadings
    spread = covariances.loadings_spread(loadings, shape, setup.n_latent_columns)
    # Columns that agree with the present Σ shorten its step.
    damped = scatter.with_vectors(shape + loadings @ loadings.T, (1 / step - 1) * scatter.n_vectors)

    if hierarchy.follows_noise:
        residual_scatter = covariances.residual_scatter(scatter, shape, loadings, spread)
        current = update_noise(setup, state, current, precisions, residual_scatter, step)
        shape = np.asarray(correlation_of(current.noise))
    else:
        current = update_noise(setup, state, current, precisions, weights=None, step=step)

    is_too_early = (
        hierarchy.has_task_specific_effects and current.n_steps < _N_STEPS_BEFORE_LOADINGS
    )
    if hierarchy.task_penalty:
        penalty = current.lasso_strength * hierarchy.task_penalty
        mean_scatter = damped.matrix / damped.n_vectors
        shape = graphical_lasso.update_covariance(shape, mean_scatter, damped.n_vectors, penalty)
    elif hierarchy.rank and not is_too_early:
        shrunk = damped.with_vectors(shape, setup.n_shrinking_columns)
        loadings = covariances.update_loadings(shrunk, shape, hierarchy.rank, spread)
    return current._replace(residual_shape=shape, loadings=loadings)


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
