"""This module draws the *common shifts* of a target's classes, of which the data say nothing.

Adding one number to a feature's weight in every class changes no probability. Given the latent
values, such a shift could move by only about 1/√N in a sweep, though its prior is far wider. So a
sweep begins by drawing the shifts with the latent values integrated out. Let the columns of B be
the indicators of the blocks of classes, and let the weights w be N(0, Σ). They become w + Bδ, with

    δ ~ N(−A⁻¹BᵀΣ⁻¹w, A⁻¹),    where A = BᵀΣ⁻¹B

A sweep ends by centring the classes, which is how its draw is recorded. The next sweep draws the
shifts afresh, so the centring has no effect on the chain.
"""

import numpy as np

from ...models._constants import INTERCEPT_VARIANCE
from .sampler import Sampler
from .state import SHARED, State
from .task_covariance import task_covariance_matrix


def _draw_shifted(
    rng: np.random.Generator,
    weights: np.ndarray,
    blocks: list[np.ndarray],
    covariance: np.ndarray,
    variances: np.ndarray,
) -> np.ndarray:
    """Draw w + Bδ for each column of the weights, whose prior is its variance times Σ."""
    identity = np.eye(len(covariance))
    indicators = np.column_stack([identity[tasks].sum(0) for tasks in blocks])
    solved = np.linalg.solve(covariance, indicators)  # Σ⁻¹B
    shift_covariance = np.linalg.inv(indicators.T @ solved)
    noise = rng.normal(0, np.sqrt(variances), (len(blocks), len(variances)))
    shifts = np.linalg.cholesky(shift_covariance) @ noise - shift_covariance @ solved.T @ weights
    return weights + indicators @ shifts


def draw_class_shifts(rng: np.random.Generator, sampler: Sampler, state: State) -> State:
    """Draw the shift of every effect and intercept. The latent values must be drawn next."""
    hierarchy = sampler.hierarchy
    blocks = hierarchy.likelihoods.class_blocks
    if not blocks:
        return state
    covariance = task_covariance_matrix(hierarchy, state.task_covariance, state.noise.matrix)
    identity = np.eye(hierarchy.n_tasks)

    effects = state.effects
    groups = sampler.features.group_of_column[effects.columns]
    variances = sampler.prior.grid.points[effects.grid_indices[groups]]
    if_shared = _draw_shifted(rng, effects.weights, blocks, covariance, variances)
    if_specific = _draw_shifted(rng, effects.weights, blocks, identity, variances)
    for tasks in blocks:
        # A task-specific effect that spares some class has no shift.
        spares_class = np.ix_(tasks, (effects.weights[tasks] == 0).any(0))
        if_specific[spares_class] = effects.weights[spares_class]
    weights = np.where(effects.types[groups] == SHARED, if_shared, if_specific)

    row_variances = state.background_variance * sampler.components.spectrum
    background_fits = _draw_shifted(rng, state.background_fits, blocks, covariance, row_variances)
    intercept_variances = np.full(state.intercepts.shape[1], INTERCEPT_VARIANCE)
    return state._replace(
        effects=effects._replace(weights=weights),
        background_fits=background_fits,
        intercepts=_draw_shifted(rng, state.intercepts, blocks, identity, intercept_variances),
    )


def centre_class_shifts(sampler: Sampler, state: State) -> State:
    """Give the classes of each target a mean of zero, in every effect and intercept."""
    centre = sampler.hierarchy.likelihoods.centre_classes
    return state._replace(
        effects=state.effects._replace(weights=np.asarray(centre(state.effects.weights))),
        background_fits=np.asarray(centre(state.background_fits)),
        intercepts=np.asarray(centre(state.intercepts)),
    )
