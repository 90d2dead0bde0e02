"""What the tilted distribution says of each weight in the user's own features."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from ...models._arrays import Array, Blocks, Scalar, times_blocks
from ..data.problem import Problem
from ..numerics.linalg import blocks_of
from ..numerics.solver import TaskRotation
from ..posterior.building import Marginals, normal_terms
from .linear import Cavity
from .sites import Tilted
from .state import Settings
from .task_specific import TaskSpecific, components

_NEGLIGIBLE_PROBABILITY = 1e-9


class _Map(NamedTuple):
    """From the internal weights' means and variances to those of the standardised weights."""

    of_means: Blocks
    of_variances: Blocks


def _of_point(
    cavity: Cavity,
    tasks: TaskRotation,
    maps: _Map,
    v: Scalar,
    probabilities: Array,
    settings: Settings,
    j: np.ndarray | slice,
) -> Array:
    """The terms of one point of the grid, for the features j."""
    s = 1 / (1 / (v * tasks.variances[: settings.n_classes, None]) + cavity.precision)
    mean = times_blocks(cavity.linear * s[settings.class_of_task], maps.of_means)[:, j]
    variance = times_blocks(s, maps.of_variances)[:, j]
    class_proportions = settings.class_sums(tasks.backward.T**2).T
    return normal_terms(probabilities[j], tasks.backward @ mean, class_proportions @ variance)


def _of_task_specific(
    task_specific: TaskSpecific, maps: _Map, settings: Settings
) -> tuple[Array, Array]:
    """The terms of the slab, and the chance that a weight's group acts on its task alone."""
    h = task_specific.cavity.linear
    terms, specific = np.zeros((3, *h.shape)), np.zeros(h.shape)
    for probability, s in components(task_specific, settings):
        mean, variance = times_blocks(h * s, maps.of_means), times_blocks(s, maps.of_variances)
        terms += normal_terms(probability, mean, variance)
        specific += probability
    return terms, specific


def tilted_marginals(
    tilted: Tilted, tasks: TaskRotation, within_groups: sparse.csr_array, settings: Settings
) -> Marginals:
    """A weight is a mixture of normals, with a point mass at zero.

    ``within_groups`` maps the internal weights to the standardised ones.
    """
    blocks = blocks_of(within_groups.T, settings.shapes)
    maps = _Map(blocks, tuple(block**2 for block in blocks))
    shape, is_zero = tilted.cavity.linear.shape, tilted.probabilities[0]
    terms, zero = np.zeros((3, *shape)), np.zeros(shape) + is_zero
    for v, p in zip(tilted.grid, tilted.probabilities[1:], strict=True):
        if len(likely := np.flatnonzero(p > _NEGLIGIBLE_PROBABILITY)):
            j = slice(None) if 2 * len(likely) > len(p) else likely
            terms[..., j] += _of_point(tilted.cavity, tasks, maps, v, p, settings, j)
    if (task_specific := tilted.task_specific) is not None:
        more, specific = _of_task_specific(task_specific, maps, settings)
        terms[:, task_specific.tasks] += more
        zero += settings.by_feature(task_specific.probabilities).sum(0)
        zero[task_specific.tasks] -= specific
    first, second, negative = terms
    return Marginals(first, second, negative, zero, (1 - np.asarray(is_zero)).clip(0))


def feature_marginals(
    problem: Problem, tilted: Tilted, tasks: TaskRotation, settings: Settings
) -> Marginals:
    """Each of m duplicates has the chance 1/m of being the one that has their weight."""
    shrunk, duplicates = problem.layout.order, problem.duplicates
    found = tilted_marginals(tilted, tasks, problem.within_groups, settings)
    m, sign = duplicates.counts[shrunk], duplicates.sign[shrunk]
    if m.max() == 1:
        return found
    first = np.argsort(problem.layout.column_order)[duplicates.first[shrunk]]
    # These are of a weight's m-th part.
    mean, second, negative, zero, included = (part.take(first, -1) for part in found)
    negative = np.where(sign > 0, negative, 1 - zero - negative)
    return Marginals(sign * mean, m * second, negative / m, (zero + (m - 1)) / m, included / m)
