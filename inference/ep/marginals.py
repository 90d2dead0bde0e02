"""This module gives each weight's marginal posterior, from the tilted distribution.

A marginal is a mixture of normals, with a point mass at zero. The tilted distribution is of the
rotated tasks and the internal features, so each component is first mapped back to the user's tasks
and standardised features.

A component's *terms* are what it adds to ⟨w⟩, ⟨w²⟩ and P(w < 0), stacked along the first axis.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from ...models._arrays import Array, Blocks, times_blocks
from ..data.problem import Problem
from ..numerics.linalg import blocks_of
from ..numerics.solver import TaskRotation
from ..posterior.building import Marginals, background_terms, moments_if_acting, normal_terms
from .state import Settings
from .tilted import Tilted

# A grid point is skipped for the features that give it no more probability than this.
_NEGLIGIBLE_PROBABILITY = 1e-9


class _FeatureMap(NamedTuple):
    """The linear maps from the moments of the internal weights to those of the standardised."""

    for_means: Blocks
    for_variances: Blocks


def _weight_moments(
    tilted: Tilted,
    tasks: TaskRotation,
    feature_map: _FeatureMap,
    v: Array | float,
    settings: Settings,
    features: np.ndarray | slice,
) -> tuple[Array, Array]:
    """Give the mean and variance of some features' weights if their groups have the variance v."""
    c, h = tilted.cavity
    u, r = tilted.background
    prior_variance = v * tasks.variances[: settings.n_pools, None]
    s = prior_variance / (1 + prior_variance * c)
    rotated_mean = times_blocks(h * (r * s + u)[settings.pool_of_task], feature_map.for_means)
    pool_variance = times_blocks(r**2 * s + r * u, feature_map.for_variances)
    pool_contributions = settings.pool_sums(tasks.backward.T**2).T  # (P, pools)
    mean = tasks.backward @ rotated_mean[:, features]
    return mean, pool_contributions @ pool_variance[:, features]


def _task_specific_terms(
    tilted: Tilted, tasks: TaskRotation, feature_map: _FeatureMap, settings: Settings
) -> tuple[np.ndarray, np.ndarray]:
    """Give the terms of the task-specific effects, and the probability of a weight with no sign.

    Given such an effect on its group, a weight is one of two normals, as its task takes part or
    not. Its background reacts to that, and to the mean of the effect in the other tasks.
    """
    assert tilted.task_specific is not None
    widened = tilted.task_specific.with_linear_response(tilted.cavity, tasks, settings)
    components, probabilities = widened
    h = tilted.cavity.weighted_mean
    n_features = h.shape[1]
    by_column = components.columns.repeated(components.task_probabilities(probabilities))
    takes_part, total_mean, total_square = (
        components.totals(by_column * values, n_features)
        for values in (1, components.mean, components.mean**2 + components.variance)
    )
    has_effect = components.totals(components.columns.repeated(probabilities)[None], n_features)
    effect_mean, _ = moments_if_acting(has_effect, total_mean, total_square)
    mean_if_acting, variance_if_acting = moments_if_acting(takes_part, total_mean, total_square)

    u, r = (by_pool[settings.pool_of_task] for by_pool in tilted.background)
    cancelled = (tasks.backward * tasks.forward.T) @ (1 - r)
    retained = 1 - cancelled
    background_mean = tasks.backward @ (u * h - (1 - r) * (tasks.forward @ effect_mean))
    mean_if_spared = background_mean + cancelled * effect_mean
    background_variance = tasks.backward**2 @ (r * u)

    acting_terms = normal_terms(
        takes_part,
        times_blocks(mean_if_spared + retained * mean_if_acting, feature_map.for_means),
        times_blocks(
            background_variance + retained**2 * variance_if_acting, feature_map.for_variances
        ),
    )
    spared_terms, has_no_sign = background_terms(
        (has_effect - takes_part).clip(0),
        times_blocks(mean_if_spared, feature_map.for_means),
        times_blocks(background_variance, feature_map.for_variances),
    )
    return acting_terms + spared_terms, has_no_sign


def tilted_marginals(
    tilted: Tilted, tasks: TaskRotation, within_groups: sparse.csr_array, settings: Settings
) -> Marginals:
    """Sum the terms of every component. All arrays must be on the host.

    ``within_groups`` maps the internal weights to the standardised weights.
    """
    blocks = blocks_of(within_groups.T, settings.batch_shapes)
    feature_map = _FeatureMap(blocks, tuple(block**2 for block in blocks))
    shape = tilted.cavity.weighted_mean.shape

    terms = np.zeros((3, *shape))
    for v, probabilities in zip(tilted.grid, tilted.probabilities[1:], strict=True):
        likely_features = np.flatnonzero(probabilities > _NEGLIGIBLE_PROBABILITY)
        if len(likely_features) == 0:
            continue
        # If most features need this point, it is quicker to take them all than to pick them out.
        is_common = 2 * len(likely_features) > len(probabilities)
        features = slice(None) if is_common else likely_features
        moments = _weight_moments(tilted, tasks, feature_map, v, settings, features)
        terms[..., features] += normal_terms(probabilities[features], *moments)

    # A group whose sparse part is zero has its background alone. The components that were too
    # unlikely to fit count with it.
    is_zero = 1 - tilted.probabilities[1:].sum(0)
    has_no_sign = np.zeros(shape)
    if tilted.task_specific is not None:
        specific_terms, has_no_sign = _task_specific_terms(tilted, tasks, feature_map, settings)
        terms += specific_terms
        components, probabilities = tilted.task_specific
        is_zero -= components.totals(components.columns.repeated(probabilities)[None], shape[1])[0]
    background = _weight_moments(tilted, tasks, feature_map, 0.0, settings, slice(None))
    null_terms, null_without_sign = background_terms(is_zero.clip(0), *background)
    mean, mean_square, is_negative = terms + null_terms
    is_included = (1 - np.asarray(tilted.probabilities[0])).clip(0)
    return Marginals(mean, mean_square, is_negative, has_no_sign + null_without_sign, is_included)


def _share_among_duplicates(problem: Problem, marginals: Marginals) -> Marginals:
    """Give each of m duplicate features the chance 1/m of being the one that has their weight.

    On entry, the first of the duplicates has the marginals of one m-th of that weight.
    """
    duplicates = problem.duplicates
    shrunk = problem.layout.order
    m = duplicates.counts[shrunk]
    if m.max() == 1:
        return marginals
    sign = duplicates.sign[shrunk]
    solver_position = np.argsort(problem.layout.column_order)
    first_duplicate = solver_position[duplicates.first[shrunk]]
    mean, mean_square, negative, zero, included = (
        values.take(first_duplicate, axis=-1) for values in marginals
    )
    negative = np.where(sign > 0, negative, 1 - zero - negative)
    return Marginals(sign * mean, m * mean_square, negative / m, (zero + (m - 1)) / m, included / m)


def feature_marginals(
    problem: Problem, tilted: Tilted, tasks: TaskRotation, settings: Settings
) -> Marginals:
    """Give the marginals of the weights of all the shrunk features, duplicates included."""
    marginals = tilted_marginals(tilted, tasks, problem.within_groups, settings)
    return _share_among_duplicates(problem, marginals)
