"""This module makes one sweep of a chain, which draws every unknown once."""

import numpy as np

from ...models._constants import INTERCEPT_VARIANCE
from ..data.regression import Data, residual_products
from ..numerics.solver import TaskRotation, rotate_tasks
from . import background, tuning
from .class_shifts import centre_class_shifts, draw_class_shifts
from .editable import EditableEffects
from .effects import Conditional, draw_shared_weights, draw_variances
from .hyperparameters import LogMasses
from .latent_scale import draw_latent_scale
from .moves import exchange, regroup
from .relocation import relocate
from .sampler import Draw, Sampler
from .scan import scan
from .state import SHARED, TASK_SPECIFIC, Effects, State, TaskCovariance
from .task_covariance import draw_task_covariance, draw_weight_scatter, task_covariance_matrix
from .task_sets import TaskSetPrior


def sweep(rng: np.random.Generator, sampler: Sampler, previous: Draw) -> Draw:
    """Draw every unknown once."""
    hierarchy = sampler.hierarchy
    state = previous.state
    noise_root = previous.noise_root

    # The latent values make the targets Gaussian and complete for all the later steps.
    data = sampler.data
    if sampler.latent_targets is not None:
        state = draw_class_shifts(rng, sampler, state)
        rotated_fits = sampler.sparse_fits(state.effects) + state.background_fits
        state = sampler.latent_targets.draw(rng, state, rotated_fits)
        assert state.latent_targets is not None
        data = sampler.latent_targets.completed_data(data, state.latent_targets)
        if sampler.has_free_scale:
            given = conditional(sampler, state, noise_root, previous.log_masses, data)
            state = draw_latent_scale(rng, sampler, state, given, data)
            assert state.latent_targets is not None
            data = sampler.latent_targets.completed_data(data, state.latent_targets)

    # The effects and their hyperparameters, with the background integrated out.
    given = conditional(sampler, state, noise_root, previous.log_masses, data)
    effects = _draw_effects(rng, sampler, state.effects, given)
    hyperparameters, log_masses = sampler.prior.draw_hyperparameters(
        rng, state.hyperparameters, previous.log_masses, effects
    )
    state = state._replace(effects=effects, hyperparameters=hyperparameters)
    if hierarchy.has_task_specific_effects:
        n_tasks = effects.n_tasks_by_group(sampler.features.group_of_column)
        set_sizes = n_tasks[effects.types == TASK_SPECIFIC]
        state = state._replace(rate_proportions=given.set_prior.draw_proportions(rng, set_sizes))

    # The background's variance, with the background still integrated out.
    sparse_fits = sampler.sparse_fits(effects)
    residuals = np.asarray(data.response.of_features - sparse_fits)
    if hierarchy.has_background and hierarchy.background_variance is None:
        state = _draw_background_variance(rng, sampler, state, given.tasks, data, residuals)
        noise_root = np.linalg.cholesky(state.noise.matrix)

    # The covariance between tasks, and the background.
    unit_weights = _shared_unit_weights(effects, given)
    if hierarchy.has_background:
        state = _draw_task_covariance_and_background(
            rng, sampler, state, noise_root, unit_weights, residuals
        )
        row_variances = state.background_variance * sampler.components.spectrum
        unit_weights = np.hstack([unit_weights, state.background_fits / row_variances**0.5])
    else:
        state = _draw_task_covariance_alone(rng, sampler, state, unit_weights)
    weight_scatter = draw_weight_scatter(
        rng, state.task_covariance, unit_weights, state.noise.matrix, hierarchy
    )

    # The intercepts and the noise.
    intercepts = draw_intercepts(rng, data, noise_root)
    fits = data.fits(effects.weights, intercepts, sparse_fits + state.background_fits)
    products = np.asarray(residual_products(data, fits))
    noise = state.noise
    if sampler.noise_sampler is not None:
        noise = sampler.noise_sampler.draw(rng, noise, products, weight_scatter)
        noise_root = np.linalg.cholesky(noise.matrix)

    state = state._replace(intercepts=intercepts, noise=noise)
    if hierarchy.likelihoods.is_class.any():
        state = centre_class_shifts(sampler, state)
        rotated_fits = sampler.sparse_fits(state.effects) + state.background_fits
        fits = data.fits(state.effects.weights, state.intercepts, rotated_fits)
    return Draw(
        state=state,
        log_masses=log_masses,
        noise_root=noise_root,
        log_likelihood=_log_likelihood(products, float(data.total), noise.matrix, noise_root),
        fit_squares=np.asarray(fits.squares()),
    )


def conditional(
    sampler: Sampler, state: State, noise_root: np.ndarray, log_masses: LogMasses, data: Data
) -> Conditional:
    """Rotate the tasks by the current Σ and Ψ, and collect what the effects are drawn given."""
    covariance = task_covariance_matrix(
        sampler.hierarchy, state.task_covariance, state.noise.matrix
    )
    tasks = rotate_tasks(noise_root, covariance)
    rotation = np.asarray(tasks.forward)
    background_variances = state.background_variance * np.asarray(tasks.variances)
    return Conditional(
        prior=sampler.prior,
        log_masses=log_masses,
        set_prior=TaskSetPrior.of(sampler.prior.rates, state.rate_proportions, len(rotation)),
        features=sampler.features,
        tasks=tasks,
        response=rotation @ data.response.of_features,
        precisions=sampler.components.precisions(background_variances),
        has_background=sampler.hierarchy.has_background,
    )


def _draw_effects(
    rng: np.random.Generator, sampler: Sampler, effects: Effects, given: Conditional
) -> Effects:
    """Draw each group's effect type, weights and variance."""
    editable = EditableEffects(effects, given)
    relocate(rng, editable)
    scan(rng, editable)
    effects = editable.effects()
    if sampler.hierarchy.has_point_mass:
        effects = exchange(rng, effects, given)
        effects = regroup(rng, effects, sampler.clusters, given)
    effects = draw_shared_weights(rng, effects, given)
    return draw_variances(rng, effects, given)


def _draw_background_variance(
    rng: np.random.Generator,
    sampler: Sampler,
    state: State,
    tasks: TaskRotation,
    data: Data,
    residuals: np.ndarray,
) -> State:
    """Draw v₀, and rescale Ψ along with it if Ψ is learnt."""
    log_noise_scale_density = None
    if sampler.noise_sampler is not None:
        products = background.pure_noise_products(data, state)
        log_noise_scale_density = sampler.noise_sampler.log_scale_density(state.noise, products)
    variance, noise_scale = background.draw_variance_and_noise_scale(
        rng,
        variance=state.background_variance,
        max_variance=sampler.max_background_variance,
        residuals=residuals,
        components=sampler.components,
        tasks=tasks,
        log_noise_scale_density=log_noise_scale_density,
        n_residuals=max(float(data.total) * len(residuals), residuals.size),
    )
    return state._replace(background_variance=variance, noise=state.noise.scaled(noise_scale))


def _shared_unit_weights(effects: Effects, given: Conditional) -> np.ndarray:
    """Give the weights of the shared effects over √v. Each column is then N(0, Σ) a priori."""
    positions = given.positions_of_type(effects, SHARED)
    return effects.weights[:, positions] / np.sqrt(given.variances_at(effects, positions))


def _draw_task_covariance_alone(
    rng: np.random.Generator, sampler: Sampler, state: State, unit_weights: np.ndarray
) -> State:
    """Draw Σ in a model without a background, where only the shared effects inform it."""
    task_covariance = draw_task_covariance(
        rng,
        current=state.task_covariance,
        unit_weights=unit_weights,
        noise_covariance=state.noise.matrix,
        hierarchy=sampler.hierarchy,
        further_log_likelihood=lambda _: 0.0,
    )
    return state._replace(task_covariance=task_covariance)


def _draw_task_covariance_and_background(
    rng: np.random.Generator,
    sampler: Sampler,
    state: State,
    noise_root: np.ndarray,
    unit_weights: np.ndarray,
    residuals: np.ndarray,
) -> State:
    """Draw the background in the rotated rows where it is strong, then Σ, then the weak rows.

    Where the background is weak, the data say little about it, and a draw of it would only hold Σ
    where it is. So in those rows it stays integrated out until Σ has been drawn.
    """
    row_variances = state.background_variance * sampler.components.spectrum
    task_to_noise = np.mean(sampler.prior.task_variance / np.diag(sampler.initial_values.noise))
    is_strong = task_to_noise * row_variances > tuning.MIN_BACKGROUND_TO_NOISE
    strong_variances = row_variances[is_strong]
    weak_variances = row_variances[~is_strong]
    weak_residuals = residuals[:, ~is_strong]

    def rotation_at(task_covariance: TaskCovariance) -> TaskRotation:
        covariance = task_covariance_matrix(sampler.hierarchy, task_covariance, state.noise.matrix)
        return rotate_tasks(noise_root, covariance)

    def weak_log_likelihood(task_covariance: TaskCovariance) -> float:
        tasks = rotation_at(task_covariance)
        return background.log_marginal_likelihood(weak_residuals, weak_variances, tasks)

    fits = np.empty_like(residuals)
    fits[:, is_strong] = background.draw_fits(
        rng, residuals[:, is_strong], strong_variances, rotation_at(state.task_covariance)
    )
    task_covariance = draw_task_covariance(
        rng,
        current=state.task_covariance,
        unit_weights=np.hstack([unit_weights, fits[:, is_strong] / strong_variances**0.5]),
        noise_covariance=state.noise.matrix,
        hierarchy=sampler.hierarchy,
        further_log_likelihood=weak_log_likelihood,
    )
    fits[:, ~is_strong] = background.draw_fits(
        rng, weak_residuals, weak_variances, rotation_at(task_covariance)
    )
    return state._replace(task_covariance=task_covariance, background_fits=fits)


def draw_intercepts(rng: np.random.Generator, data: Data, noise_root: np.ndarray) -> np.ndarray:
    """Draw the intercepts and the covariates' weights, (P, covariates + 1).

    Their features are orthogonal to each other and to the shrunk features. The weights of such a
    feature x have the precision |x|²Ψ⁻¹ + I/INTERCEPT_VARIANCE, which Ψ's eigenvectors diagonalise.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(noise_root @ noise_root.T)
    variance = 1 / (data.intercept_norms / eigenvalues[:, None] + 1 / INTERCEPT_VARIANCE)
    mean = variance * (eigenvectors.T @ data.response.of_intercepts) / eigenvalues[:, None]
    return eigenvectors @ (mean + np.sqrt(variance) * rng.standard_normal(mean.shape))


def _log_likelihood(
    products: np.ndarray, n_rows: float, noise_covariance: np.ndarray, noise_root: np.ndarray
) -> float:
    """Give the normal log density of residuals that have these products, RᵀR."""
    log_determinant = 2 * np.log(np.sqrt(2 * np.pi) * np.diag(noise_root)).sum()  # ln |2πΨ|
    squares = np.trace(np.linalg.solve(noise_covariance, products))
    return -(squares + n_rows * log_determinant) / 2
