"""Moves of several groups at once, which collinear features need if the chains are to mix."""

from typing import NamedTuple

import numpy as np

from ..conditionals.bayes_factors import log_bayes_factor
from ..conditionals.group_features import Features
from . import tuning
from .effects import Conditional, EffectUpdates, choose, draw_points, with_single
from .hyperparameters import Masses
from .state import OFF, SHARED, TASK_SPECIFIC, Effects, accepts


class _Block(NamedTuple):
    """Some active columns of one effect type, whose weights are N(0, I) in units of ``std``.

    They are independent between K tasks: the rotated ones, or the one that they act on.
    """

    std: np.ndarray  # (K, columns)
    variances: np.ndarray  # of those tasks, (K,)
    to_tasks: np.ndarray  # P×K
    precisions: np.ndarray  # λ, K×r
    scores: np.ndarray  # λ∘R without these weights
    rows: np.ndarray  # X̃ᵀ, (columns, r)

    @classmethod
    def of(
        cls,
        updates: EffectUpdates,
        effects: Effects,
        effect_type: int,
        places: np.ndarray,
        given: Conditional,
    ) -> "_Block":
        (forward, to_tasks, variances), precisions = given.tasks, given.precisions
        others, columns = effects.weights.copy(), effects.columns[places]
        others[:, places] = 0
        scores = updates.scores(effects._replace(weights=others), given)
        if effect_type != SHARED:
            f = np.asarray(forward[:, task := [effect_type - TASK_SPECIFIC]].T)
            to_tasks, variances = np.eye(len(forward))[:, task], updates.prior.units[task]
            precisions, scores = f**2 @ precisions, f @ scores
        v = updates.prior.grid.points[effects.point[updates.features.group[columns]]]
        std, rows = np.sqrt(np.outer(variances, v)), updates.features.matrix[columns]
        return cls(std, np.asarray(variances), np.asarray(to_tasks), precisions, scores, rows)

    def products(self, rows: np.ndarray) -> np.ndarray:
        """std·X̃ᵀ diag(λ_k) times these rows, (K, columns, rows)."""
        weighted = (self.rows * self.precisions[:, None]).reshape(self.std.size, rows.shape[1])
        return (weighted @ rows.T).reshape(*self.std.shape, len(rows)) * self.std[..., None]

    def solve(self, right: np.ndarray) -> np.ndarray:
        """By the weights' posterior precision."""
        return np.linalg.solve(
            self.products(self.rows) * self.std[:, None] + np.eye(len(self.rows)), right
        )


def _largest_block(given: Conditional) -> int:
    affordable = np.sqrt(tuning.BLOCK_WORK / max(given.precisions.size, 1))
    return min(tuning.LARGEST_BLOCK, 1 + int(affordable))


def _draw_block(
    rng: np.random.Generator,
    updates: EffectUpdates,
    effects: Effects,
    effect_type: int,
    places: np.ndarray,
    given: Conditional,
) -> Effects:
    """The posterior mean, under scores and a prior that have been perturbed by their own noise."""
    block, weights = _Block.of(updates, effects, effect_type, places, given), effects.weights.copy()
    scores = block.scores + np.sqrt(block.precisions) * rng.standard_normal(block.scores.shape)
    right = block.std * (scores @ block.rows.T) + rng.standard_normal(block.std.shape)
    weights[:, places] = block.to_tasks @ (block.std * block.solve(right[..., None])[..., 0])
    return effects._replace(weights=weights)


def draw_shared_weights(
    rng: np.random.Generator, updates: EffectUpdates, effects: Effects, given: Conditional
) -> Effects:
    """All at once, or a random block of them."""
    places = rng.permutation(updates.of_kind(effects, SHARED)[0])[: _largest_block(given)]
    return _draw_block(rng, updates, effects, SHARED, places, given)


def _log_evidence(block: _Block, features: Features, window: slice, v: float) -> np.ndarray:
    """ln L of one more effect of the block's type at each of these features.

    With S the covariance of the block's weights, which are integrated out, c = C_jj − C_jB S C_Bj.
    """
    rows = features.matrix[window]
    across = block.products(rows)
    solved = block.solve(across)
    h = block.scores @ rows.T - np.einsum(
        "kb,kbj->kj", block.std * (block.scores @ block.rows.T), solved
    )
    c = block.precisions @ features.squares[window].T - np.einsum("kbj,kbj->kj", across, solved)
    return log_bayes_factor(h, c.clip(0), v * block.variances[:, None]).sum(0)


def exchange(
    rng: np.random.Generator,
    updates: EffectUpdates,
    effects: Effects,
    masses: Masses,
    given: Conditional,
) -> Effects:
    """Add, drop or move one effect in a random window of the groups of one feature, while the
    others of its type there adapt.

    Of a type's n effects, one or none is set aside, each with the chance 1/(n + 1). The draw given
    the rest therefore weighs a state by its posterior over its own n + 1.
    """
    width = min(updates.n_single, tuning.WIDEST_WINDOW)
    start = int(np.clip(rng.integers(-width, updates.n_single + 1), 0, updates.n_single - width))
    kinds = effects.kind[window := slice(start, start + width)]
    counts = np.bincount(kinds, minlength=TASK_SPECIFIC)
    aside = rng.integers(counts + 1)
    kept = (counts - (aside < counts)) * (np.arange(len(counts)) != OFF)
    if not kept.any():
        return effects
    effect_type = int(np.searchsorted(kept.cumsum(), rng.integers(kept.sum()), side="right"))
    if kept[effect_type] >= _largest_block(given):
        return effects
    if aside[effect_type] < counts[effect_type]:
        old = start + np.flatnonzero(kinds == effect_type)[aside[effect_type]]
        rest, point = with_single(effects, old, OFF, 0), effects.point[old]
    else:
        rest, point = effects, updates.fresh_point(rng, masses, effect_type)

    def in_window(effects: Effects) -> np.ndarray:
        places = updates.of_kind(effects, effect_type)[0]
        return places[(start <= effects.columns[places]) & (effects.columns[places] < window.stop)]

    block = _Block.of(updates, rest, effect_type, in_window(rest), given)
    logs = _log_evidence(block, updates.features, window, updates.prior.grid.points[point])
    logs += updates.log_odds(masses, effect_type, point)[window]
    logs += np.log((kept[effect_type] + 1) / (kept[effect_type] + 2))
    logs = np.append(np.where(rest.kind[window] == OFF, logs, -np.inf), 0)
    if (new := choose(rng, logs)[0]) < width:
        rest = with_single(rest, start + new, effect_type, point)
    return _draw_block(rng, updates, rest, effect_type, in_window(rest), given)


type _Part = tuple[int, int, float]
"""A task-specific effect: its place in the cluster, its point and its weight."""


def _task_specific_side(
    rng: np.random.Generator,
    updates: EffectUpdates,
    masses: Masses,
    cluster: np.ndarray,
    scores: np.ndarray,
    given: Conditional,
    present: dict[int, _Part],
) -> tuple[dict[int, _Part], float]:
    """At most one effect for each task, and ln Z. If some are present, they are the draws."""
    prior, rows, forward = updates.prior, updates.features.matrix[cluster], given.tasks.forward
    n_tasks, parts, log_z = len(scores), {}, 0.0
    log_odds = masses.of_kind[:, TASK_SPECIFIC] - masses.of_kind[:, OFF] - np.log(n_tasks)
    log_odds = log_odds[prior.class_of_group[cluster]]
    points = draw_points(rng, masses.specific[None], np.zeros(n_tasks, int))
    points[list(present)] = [point for _, point, _ in present.values()]
    u = (prior.grid.points[points] * prior.units)[:, None]
    s = 1 / (1 / u + given.curvatures[1].values[:, cluster])
    logs, penalties = np.zeros(1 + len(cluster)), np.log(s / u) / 2
    for p in range(n_tasks):
        h = rows @ (forward[:, p] @ scores)
        logs[:-1] = log_odds + penalties[p] + h**2 * s[p] / 2
        place, log_total = choose(rng, logs)
        log_z += log_total
        if p in present:
            parts[p] = present[p]
        elif not present and place < len(cluster):
            parts[p] = place, points[p], rng.normal(h[place] * s[p, place], s[p, place] ** 0.5)
        if p in parts:
            place, _, weight = parts[p]
            scores = scores - given.precisions * np.outer(weight * forward[:, p], rows[place])
            log_odds[place] = -np.inf
    return parts, log_z


def regroup(
    rng: np.random.Generator,
    updates: EffectUpdates,
    effects: Effects,
    masses: Masses,
    given: Conditional,
) -> Effects:
    """Jump between one shared effect and several task-specific ones, in a cluster that has any."""
    occupied = np.unique(updates.cluster[effects.kind[: updates.n_single] != OFF])
    if not len(occupied := occupied[occupied >= 0]):
        return effects
    cluster = np.flatnonzero(updates.cluster == occupied[rng.integers(len(occupied))])
    places = np.flatnonzero(effects.kind[cluster])
    effect_types, rest, present = effects.kind[cluster[places]].tolist(), effects, {}
    for j, place, effect_type in zip(cluster[places], places.tolist(), effect_types, strict=True):
        rest = with_single(rest, j, OFF, 0)
        if effect_type >= TASK_SPECIFIC:
            weight = effects.weights[effect_type - TASK_SPECIFIC, effects.columns == j].item()
            present[effect_type - TASK_SPECIFIC] = place, effects.point[j], weight
    if effect_types != [SHARED] and len(present) < len(effect_types):
        return effects
    scores = updates.scores(rest, given)
    parts, log_z = _task_specific_side(rng, updates, masses, cluster, scores, given, present)
    point = (
        updates.fresh_point(rng, masses, SHARED) if present else effects.point[cluster[places[0]]]
    )
    u = updates.prior.grid.points[point] * np.asarray(given.tasks.variances)[:, None]
    h, c = scores @ updates.features.matrix[cluster].T, given.curvatures[0].values[:, cluster]
    logs = log_bayes_factor(h, c, u).sum(0) + updates.log_odds(masses, SHARED, point)[cluster]
    place, log_shared = choose(rng, logs)
    if not parts or not accepts(rng, (log_shared - log_z) * (1 if present else -1)):
        return effects
    if present:
        rest = with_single(rest, cluster[place], SHARED, point)
        return _draw_block(rng, updates, rest, SHARED, np.array([len(rest.columns) - 1]), given)
    for p, (place, point, weight) in parts.items():
        rest = with_single(rest, cluster[place], TASK_SPECIFIC + p, point)
        rest.weights[p, -1] = weight
    return rest
