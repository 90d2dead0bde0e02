"""Draws that treat all the effects of one kind together. Without them, effects on correlated
features would hold each other in place.
"""

from typing import NamedTuple

import numpy as np

from ....models._arrays import Array
from ..._data.regression import Data
from ..._numerics.solver import TaskRotation
from . import tuning
from .effects import EffectUpdates, draw_points, log_evidence, with_single
from .scale_prior import Masses
from .state import ALONE, OFF, SHARED, Effects


class _Axes(NamedTuple):
    """The posterior of some columns' weights is independent by rotated task and along these."""

    vectors: np.ndarray  # √v times the eigenvectors of √v G √v
    variances: np.ndarray  # 1/(s + 1/e_k)

    @classmethod
    def of(cls, gram: Array, roots: np.ndarray, tasks: TaskRotation) -> "_Axes":
        values, vectors = np.linalg.eigh(gram * roots * roots[:, None])
        return cls(roots[:, None] * vectors, 1 / (values.clip(0) + 1 / tasks.variances[:, None]))


def _seen_by(kind: int, tasks: TaskRotation, units: Array) -> TaskRotation:
    """The rotated tasks that effects of this kind act on. A one-task effect has just one."""
    if kind == SHARED:
        return tasks
    task = [kind - ALONE]
    norm = np.linalg.norm(f := tasks.forward[:, task])
    backward = np.eye(len(units))[:, task] / norm
    return TaskRotation(f.T @ tasks.forward / norm, backward, units[task] * norm**2)


def draw_weights(
    rng: np.random.Generator,
    updates: EffectUpdates,
    effects: Effects,
    kind: int,
    tasks: TaskRotation,
    data: Data,
) -> Effects:
    """Those of this kind, or of a random block of them, given the rest."""
    places, roots = updates.of_kind(effects, kind)
    if len(places) > tuning.LARGEST_BLOCK:
        block = rng.permutation(len(places))[: tuning.LARGEST_BLOCK]
        places, roots = places[block], roots[block]
    tasks, columns = _seen_by(kind, tasks, updates.prior.units), effects.columns[places]
    weights, gram = effects.weights.copy(), updates.features.gram[effects.columns[:, None], columns]
    weights[:, places] = 0
    axes = _Axes.of(gram[places], roots, tasks)
    response = tasks.forward @ (data.response.of_features[:, columns] - weights @ gram)
    drawn = response @ axes.vectors * axes.variances
    drawn += np.sqrt(axes.variances) * rng.standard_normal(drawn.shape)
    weights[:, places] = tasks.backward @ drawn @ axes.vectors.T
    return effects._replace(weights=weights)


def _log_evidence(
    updates: EffectUpdates, effects: Effects, kind: int, v: float, tasks: TaskRotation, data: Data
) -> np.ndarray:
    """ln L of one more effect of this kind at each feature.

    With B the others of its kind, and S the covariance of their weights, which are integrated out,
    c = G_jj − G_jB S G_Bj.
    """
    (places, roots), tasks = (
        updates.of_kind(effects, kind),
        _seen_by(kind, tasks, updates.prior.units),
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
    counts = np.bincount(effects.kind[:n_single], minlength=ALONE)
    aside = rng.integers(counts + 1)
    kept = (counts - (aside < counts)) * (np.arange(len(counts)) != OFF)
    if not kept.any():
        return effects, SHARED
    kind = int(np.searchsorted(kept.cumsum(), rng.integers(kept.sum()), side="right"))
    if aside[kind] < counts[kind]:
        old = np.flatnonzero(effects.kind == kind)[aside[kind]]
        rest, point = with_single(effects, old, OFF, 0), effects.point[old]
    else:
        rest, point = effects, updates.fresh_point(rng, masses, kind)
    if len(rest.columns) >= tuning.LARGEST_BLOCK:
        return effects, SHARED

    logs = _log_evidence(updates, rest, kind, prior.grid.points[point], tasks, data)[:n_single]
    logs += updates.log_odds(masses, kind, point) + np.log((kept[kind] + 1) / (kept[kind] + 2))
    logs = np.append(np.where(rest.kind[:n_single] == OFF, logs, -np.inf), 0)
    new = draw_points(rng, logs[None], np.zeros(1, int))[0]
    return rest if new == n_single else with_single(rest, new, kind, point), kind
