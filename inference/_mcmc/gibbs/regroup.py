"""A jump between one shared effect and several one-task effects on its near copies.

The two explain the data alike, and every state between them is unlikely. Each side is drawn from
its conditional, a task at a time where it has several parts. The product Z of those conditionals'
normalisers is then all that the Metropolis ratio needs.
"""

import numpy as np

from ..._data.regression import Data
from ..._numerics.solver import TaskRotation
from . import tuning
from .effects import EffectUpdates, draw_points, log_evidence, with_single
from .scale_prior import Masses
from .state import ALONE, OFF, SHARED, Effects, accepts

type _Part = tuple[int, int, float]
"""A one-task effect: its place in the cluster, its point and its weight."""


def _choose(rng: np.random.Generator, logs: np.ndarray) -> tuple[int, float]:
    """An index in proportion to exp(logs), and ln of their sum."""
    reached = np.exp(logs - (largest := logs.max())).cumsum()
    return int(reached.searchsorted(rng.random() * reached[-1])), largest + np.log(reached[-1])


def _one_task_side(
    rng: np.random.Generator,
    updates: EffectUpdates,
    masses: Masses,
    cluster: np.ndarray,
    residual: np.ndarray,
    tasks: TaskRotation,
    given: dict[int, _Part],
) -> tuple[dict[int, _Part], float]:
    """At most one effect for each task, and ln Z. If some are given, they are the draws."""
    prior, gram = updates.prior, np.asarray(updates.features.gram[cluster[:, None], cluster])
    precision, n_tasks, parts, log_z = tasks.forward.T @ tasks.forward, len(residual), {}, 0.0
    log_odds = masses.of_kind[:, ALONE] - masses.of_kind[:, OFF] - np.log(n_tasks)
    log_odds, h = log_odds[prior.class_of_group[cluster]], precision @ residual
    points = draw_points(rng, masses.alone[None], np.zeros(n_tasks, int))
    points[list(given)] = [point for _, point, _ in given.values()]
    u = (prior.grid.points[points] * prior.units)[:, None]
    s = 1 / (1 / u + np.outer(precision.diagonal(), gram.diagonal()))
    logs, penalties = np.zeros(1 + len(cluster)), np.log(s / u) / 2
    for p in range(n_tasks):
        logs[:-1] = log_odds + penalties[p] + h[p] ** 2 * s[p] / 2
        place, log_total = _choose(rng, logs)
        log_z += log_total
        if p in given:
            parts[p] = given[p]
        elif not given and place < len(cluster):
            parts[p] = place, points[p], rng.normal(h[p, place] * s[p, place], s[p, place] ** 0.5)
        if p in parts:
            place, _, weight = parts[p]
            h, log_odds[place] = h - np.outer(weight * precision[p], gram[place]), -np.inf
    return parts, log_z


def regroup(
    rng: np.random.Generator,
    updates: EffectUpdates,
    effects: Effects,
    masses: Masses,
    tasks: TaskRotation,
    data: Data,
) -> Effects:
    """In one cluster that has effects. The shared weights must then be drawn."""
    prior, features = updates.prior, updates.features
    occupied = np.unique(updates.cluster[effects.kind[: updates.n_single] != OFF])
    if not len(occupied := occupied[occupied >= 0]):
        return effects
    cluster = np.flatnonzero(updates.cluster == occupied[rng.integers(len(occupied))])
    places = np.flatnonzero(effects.kind[cluster])
    kinds, rest, given = effects.kind[cluster[places]].tolist(), effects, {}
    for j, place, kind in zip(cluster[places], places.tolist(), kinds, strict=True):
        rest = with_single(rest, j, OFF, 0)
        if kind >= ALONE:
            weight = effects.weights[kind - ALONE, effects.columns == j].item()
            given[kind - ALONE] = place, effects.point[j], weight
    if (kinds != [SHARED] and len(given) < len(kinds)) or len(rest.columns) >= tuning.LARGEST_BLOCK:
        return effects

    gram = features.gram[rest.columns[:, None], cluster]
    residual = np.asarray(data.response.of_features[:, cluster] - rest.weights @ gram)
    parts, log_z = _one_task_side(rng, updates, masses, cluster, residual, tasks, given)
    point = updates.fresh_point(rng, masses, SHARED) if given else effects.point[cluster[places[0]]]
    u = prior.grid.points[point] * tasks.variances
    logs = log_evidence(tasks.forward @ residual, features.squares[cluster], u)
    place, log_shared = _choose(rng, logs + updates.log_odds(masses, SHARED, point)[cluster])
    if not parts or not accepts(rng, (log_shared - log_z) * (1 if given else -1)):
        return effects
    if given:
        return with_single(rest, cluster[place], SHARED, point)
    for p, (place, point, weight) in parts.items():
        rest = with_single(rest, cluster[place], ALONE + p, point)
        rest.weights[p, -1] = weight
    return rest
