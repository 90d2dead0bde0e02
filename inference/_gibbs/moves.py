"""Moves of several groups at once, which collinear features need if the chains are to mix."""

from typing import NamedTuple

import numpy as np

from ...models._arrays import Array
from .._data.regression import Data
from .._numerics.solver import TaskRotation
from . import tuning
from .effects import EffectUpdates, draw_points, log_evidence, with_single
from .scale_prior import Masses
from .state import OFF, SHARED, TASK_SPECIFIC, Effects, accepts


class _Axes(NamedTuple):
    """The posterior of some columns' weights is independent by rotated task and along these."""

    vectors: np.ndarray  # √v times the eigenvectors of √v G √v
    variances: np.ndarray  # 1/(s + 1/e_k)

    @classmethod
    def of(cls, gram: Array, roots: np.ndarray, tasks: TaskRotation) -> "_Axes":
        values, vectors = np.linalg.eigh(gram * roots * roots[:, None])
        return cls(roots[:, None] * vectors, 1 / (values.clip(0) + 1 / tasks.variances[:, None]))


def _seen_by(effect_type: int, tasks: TaskRotation, units: Array) -> TaskRotation:
    """The rotated tasks that effects of this kind act on. A task-specific effect has just one."""
    if effect_type == SHARED:
        return tasks
    task = [effect_type - TASK_SPECIFIC]
    norm = np.linalg.norm(f := tasks.forward[:, task])
    backward = np.eye(len(units))[:, task] / norm
    return TaskRotation(f.T @ tasks.forward / norm, backward, units[task] * norm**2)


def draw_weights(
    rng: np.random.Generator,
    updates: EffectUpdates,
    effects: Effects,
    effect_type: int,
    tasks: TaskRotation,
    data: Data,
) -> Effects:
    """Those of this kind, or of a random block of them, given the rest."""
    places, roots = updates.of_kind(effects, effect_type)
    if len(places) > tuning.LARGEST_BLOCK:
        block = rng.permutation(len(places))[: tuning.LARGEST_BLOCK]
        places, roots = places[block], roots[block]
    tasks, columns = _seen_by(effect_type, tasks, updates.prior.units), effects.columns[places]
    weights, gram = effects.weights.copy(), updates.features.gram[effects.columns[:, None], columns]
    weights[:, places] = 0
    axes = _Axes.of(gram[places], roots, tasks)
    response = tasks.forward @ (data.response.of_features[:, columns] - weights @ gram)
    drawn = response @ axes.vectors * axes.variances
    drawn += np.sqrt(axes.variances) * rng.standard_normal(drawn.shape)
    weights[:, places] = tasks.backward @ drawn @ axes.vectors.T
    return effects._replace(weights=weights)


def _log_evidence(
    updates: EffectUpdates,
    effects: Effects,
    effect_type: int,
    v: float,
    tasks: TaskRotation,
    data: Data,
) -> np.ndarray:
    """ln L of one more effect of this kind at each feature.

    With B the others of its kind, and S the covariance of their weights, which are integrated out,
    c = G_jj − G_jB S G_Bj.
    """
    (places, roots), tasks = (
        updates.of_kind(effects, effect_type),
        _seen_by(effect_type, tasks, updates.prior.units),
    )
    rows, columns, fixed = (
        updates.features.gram[effects.columns],
        effects.columns[places],
        effects.weights.copy(),
    )
    fixed[:, places] = 0
    response = tasks.forward @ data.response.of_features - tasks.forward @ fixed @ rows
    axes = _Axes.of(rows[places[:, None], columns], roots, tasks)
    along = axes.vectors.T @ rows[places]
    h = response - (response[:, columns] @ axes.vectors * axes.variances) @ along
    c = (updates.features.squares - axes.variances @ along**2).clip(0)
    return log_evidence(h, c, v * tasks.variances)


def exchange(
    rng: np.random.Generator,
    updates: EffectUpdates,
    effects: Effects,
    masses: Masses,
    tasks: TaskRotation,
    data: Data,
) -> tuple[Effects, int]:
    """Add, drop or move one effect while the others of its kind adapt, and say which kind.

    That kind's weights must then be drawn. Only groups of one feature take part.
    Of a kind's n effects, one or none is set aside, each with the chance 1/(n + 1). The draw given
    the rest therefore weighs a state by its posterior over its own n + 1.
    """
    prior, n_single = updates.prior, updates.n_single
    counts = np.bincount(effects.kind[:n_single], minlength=TASK_SPECIFIC)
    aside = rng.integers(counts + 1)
    kept = (counts - (aside < counts)) * (np.arange(len(counts)) != OFF)
    if not kept.any():
        return effects, SHARED
    effect_type = int(np.searchsorted(kept.cumsum(), rng.integers(kept.sum()), side="right"))
    if aside[effect_type] < counts[effect_type]:
        old = np.flatnonzero(effects.kind == effect_type)[aside[effect_type]]
        rest, point = with_single(effects, old, OFF, 0), effects.point[old]
    else:
        rest, point = effects, updates.fresh_point(rng, masses, effect_type)
    if len(rest.columns) >= tuning.LARGEST_BLOCK:
        return effects, SHARED

    logs = _log_evidence(updates, rest, effect_type, prior.grid.points[point], tasks, data)[
        :n_single
    ]
    logs += updates.log_odds(masses, effect_type, point) + np.log(
        (kept[effect_type] + 1) / (kept[effect_type] + 2)
    )
    logs = np.append(np.where(rest.kind[:n_single] == OFF, logs, -np.inf), 0)
    new = draw_points(rng, logs[None], np.zeros(1, int))[0]
    return rest if new == n_single else with_single(rest, new, effect_type, point), effect_type


type _Part = tuple[int, int, float]
"""A task-specific effect: its place in the cluster, its point and its weight."""


def _choose(rng: np.random.Generator, logs: np.ndarray) -> tuple[int, float]:
    """An index in proportion to exp(logs), and ln of their sum."""
    reached = np.exp(logs - (largest := logs.max())).cumsum()
    return int(reached.searchsorted(rng.random() * reached[-1])), largest + np.log(reached[-1])


def _task_specific_side(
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
    log_odds = masses.of_kind[:, TASK_SPECIFIC] - masses.of_kind[:, OFF] - np.log(n_tasks)
    log_odds, h = log_odds[prior.class_of_group[cluster]], precision @ residual
    points = draw_points(rng, masses.specific[None], np.zeros(n_tasks, int))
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
    effect_types, rest, given = effects.kind[cluster[places]].tolist(), effects, {}
    for j, place, effect_type in zip(cluster[places], places.tolist(), effect_types, strict=True):
        rest = with_single(rest, j, OFF, 0)
        if effect_type >= TASK_SPECIFIC:
            weight = effects.weights[effect_type - TASK_SPECIFIC, effects.columns == j].item()
            given[effect_type - TASK_SPECIFIC] = place, effects.point[j], weight
    if (effect_types != [SHARED] and len(given) < len(effect_types)) or len(
        rest.columns
    ) >= tuning.LARGEST_BLOCK:
        return effects

    gram = features.gram[rest.columns[:, None], cluster]
    residual = np.asarray(data.response.of_features[:, cluster] - rest.weights @ gram)
    parts, log_z = _task_specific_side(rng, updates, masses, cluster, residual, tasks, given)
    point = updates.fresh_point(rng, masses, SHARED) if given else effects.point[cluster[places[0]]]
    u = prior.grid.points[point] * tasks.variances
    logs = log_evidence(tasks.forward @ residual, features.squares[cluster], u)
    place, log_shared = _choose(rng, logs + updates.log_odds(masses, SHARED, point)[cluster])
    if not parts or not accepts(rng, (log_shared - log_z) * (1 if given else -1)):
        return effects
    if given:
        return with_single(rest, cluster[place], SHARED, point)
    for p, (place, point, weight) in parts.items():
        rest = with_single(rest, cluster[place], TASK_SPECIFIC + p, point)
        rest.weights[p, -1] = weight
    return rest
