"""This module gives each weight's marginal posterior, from the tilted distribution.

A marginal is a mixture of normals, with a point mass at zero. The tilted distribution is of the
rotated tasks and the internal features, so each component is first mapped back to the user's tasks
and standardised features.

A component's *terms* are what it adds to ⟨w⟩, ⟨w²⟩ and P(w < 0), stacked along the first axis.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from ...models._arrays import Array, Blocks, Scalar, times_blocks
from ..data.problem import Problem
from ..numerics.linalg import blocks_of
from ..numerics.solver import TaskRotation
from ..posterior.building import Marginals, normal_terms
from .linear import Cavity
from .state import Settings
from .task_specific import TaskSpecific, components
from .tilted import Tilted

# A grid point is skipped for the features that give it no more probability than this.
_NEGLIGIBLE_PROBABILITY = 1e-9


class _FeatureMap(NamedTuple):
    """The linear maps from the moments of the internal weights to those of the standardised."""

    for_means: Blocks
    for_variances: Blocks


def _grid_point_terms(
    cavity: Cavity,
    tasks: TaskRotation,
    feature_map: _FeatureMap,
    v: Scalar,
    probabilities: Array,
    settings: Settings,
    features: np.ndarray | slice,
) -> Array:
    """Give the terms of the grid point v for some features, (3, P, features)."""
    c, h = cavity
    s = 1 / (1 / (v * tasks.variances[: settings.n_pools, None]) + c)
    rotated_mean = times_blocks(h * s[settings.pool_of_task], feature_map.for_means)[:, features]
    pool_variance = times_blocks(s, feature_map.for_variances)[:, features]
    pool_contributions = settings.pool_sums(tasks.backward.T**2).T  # (P, pools)
    mean = tasks.backward @ rotated_mean
    variance = pool_contributions @ pool_variance
    return normal_terms(probabilities[features], mean, variance)


def _task_specific_terms(
    task_specific: TaskSpecific, feature_map: _FeatureMap, settings: Settings
) -> tuple[Array, Array]:
    """Give the terms of the whole slab, and the probability of its components for each weight."""
    h = task_specific.cavity.weighted_mean
    terms = np.zeros((3, *h.shape))
    total_probability = np.zeros(h.shape)
    for probability, s in components(task_specific, settings):
        mean = times_blocks(h * s, feature_map.for_means)
        variance = times_blocks(s, feature_map.for_variances)
        terms += normal_terms(probability, mean, variance)
        total_probability += probability
    return terms, total_probability


def tilted_marginals(
    tilted: Tilted, tasks: TaskRotation, within_groups: sparse.csr_array, settings: Settings
) -> Marginals:
    """Sum the terms of every component. All arrays must be on the host.

    ``within_groups`` maps the internal weights to the standardised weights.
    """
    blocks = blocks_of(within_groups.T, settings.batch_shapes)
    feature_map = _FeatureMap(blocks, tuple(block**2 for block in blocks))
    shape = tilted.cavity.weighted_mean.shape
    group_is_zero = np.asarray(tilted.probabilities[0])
    weight_is_zero = np.zeros(shape) + group_is_zero

    terms = np.zeros((3, *shape))
    for v, probabilities in zip(tilted.grid, tilted.probabilities[1:], strict=True):
        likely_features = np.flatnonzero(probabilities > _NEGLIGIBLE_PROBABILITY)
        if len(likely_features) == 0:
            continue
        # If most features need this point, it is quicker to take them all than to pick them out.
        is_common = 2 * len(likely_features) > len(probabilities)
        features = slice(None) if is_common else likely_features
        terms[..., features] += _grid_point_terms(
            tilted.cavity, tasks, feature_map, v, probabilities, settings, features
        )

    task_specific = tilted.task_specific
    if task_specific is not None:
        slab_terms, acts_on_this_task = _task_specific_terms(task_specific, feature_map, settings)
        terms[:, task_specific.tasks] += slab_terms
        # A weight is also zero if its group acts on another task alone.
        weight_is_zero += settings.by_feature(task_specific.probabilities).sum(0)
        weight_is_zero[task_specific.tasks] -= acts_on_this_task

    mean, mean_square, is_negative = terms
    return Marginals(mean, mean_square, is_negative, weight_is_zero, (1 - group_is_zero).clip(0))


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
