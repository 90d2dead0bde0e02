"""What the draws of the effects have in common, and the draw of their variances."""

from typing import NamedTuple

import numpy as np

from ..conditionals.group_features import Curvature, Features
from ..data.products import COLLINEAR_CORRELATION
from ..data.rows import row_slices
from ..numerics.solver import TaskRotation
from .hyperparameters import EffectPrior, Masses
from .state import OFF, SHARED, TASK_SPECIFIC, Effects


def choose(rng: np.random.Generator, logs: np.ndarray) -> tuple[int, float]:
    """An index in proportion to exp(logs), and ln of their sum."""
    reached = np.exp(logs - (largest := logs.max())).cumsum()
    return int(reached.searchsorted(rng.random() * reached[-1])), largest + np.log(reached[-1])


def draw_points(rng: np.random.Generator, log_masses: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """A point for each entry of ``rows``, from that row of the masses."""
    reached = np.exp(log_masses - log_masses.max(1, keepdims=True)).cumsum(1)
    stacked = reached / reached[:, -1:] + np.arange(len(reached))[:, None]
    levels = rows + rng.random(rows.shape)
    return np.searchsorted(stacked.ravel(), levels, side="right") % log_masses.shape[1]


def many_points(rng: np.random.Generator, log_masses: np.ndarray, count: int) -> np.ndarray:
    """From one row of masses, more quickly than one by one."""
    counts = rng.multinomial(count, np.exp(log_masses))
    return rng.permutation(np.repeat(np.arange(len(counts)), counts))


def with_single(effects: Effects, group: int, effect_type: int, point: int) -> Effects:
    """Switch a group of one feature on or off. Such groups come first, so that each has its
    feature's number. New weights are left at zero.
    """
    effect_types, points = effects.kind.copy(), effects.point.copy()
    effect_types[group], points[group] = effect_type, point
    if effect_type == OFF:
        kept = effects.columns != group
        return Effects(effect_types, points, effects.columns[kept], effects.weights[:, kept])
    weights = np.column_stack([effects.weights, np.zeros(len(effects.weights))])
    return Effects(effect_types, points, np.append(effects.columns, group), weights)


def _clusters(features: Features) -> np.ndarray:
    """For each group of one feature, the first that it is collinear with; or −1 if it has none."""
    single = np.flatnonzero(features.sizes == 1)
    cluster = np.full(len(single), -1)
    for rows in row_slices(len(single), len(single)):
        near = features.correlations(single[rows], single) > COLLINEAR_CORRELATION
        for j, is_near in zip(single[rows], near, strict=True):
            if cluster[j] < 0 and (is_near := is_near & (cluster < 0)).sum() > 1:
                cluster[is_near] = j
    return cluster


class Conditional(NamedTuple):
    """What the effects are drawn given, with the background integrated out."""

    tasks: TaskRotation
    response: np.ndarray  # rotated, P×r
    precisions: np.ndarray  # λ
    curvatures: tuple[Curvature, Curvature]  # for shared and for task-specific effects


class EffectUpdates(NamedTuple):
    prior: EffectPrior
    features: Features
    cluster: np.ndarray  # of each group of one feature

    @classmethod
    def of(cls, prior: EffectPrior, features: Features) -> "EffectUpdates":
        return cls(prior, features, _clusters(features))

    def scores(self, effects: Effects, given: Conditional) -> np.ndarray:
        """λ∘R, P×r."""
        fits = given.tasks.forward @ effects.weights @ self.features.matrix[effects.columns]
        return given.precisions * (given.response - fits)

    @property
    def n_single(self) -> int:
        return len(self.cluster)

    def fresh_point(self, rng: np.random.Generator, masses: Masses, effect_type: int) -> int:
        """For an effect that has no group yet: from the prior of the first class."""
        of_points = masses.shared[:1] if effect_type == SHARED else masses.specific[None]
        return int(draw_points(rng, of_points, np.zeros(1, int))[0])

    def log_odds(self, masses: Masses, effect_type: int, point: int) -> np.ndarray:
        """Of such an effect in each group of one feature, allowing for how its point was drawn."""
        if effect_type == SHARED:
            logs = masses.of_kind[:, SHARED] + masses.shared[:, point] - masses.shared[0, point]
        else:
            logs = masses.of_kind[:, TASK_SPECIFIC] - np.log(len(self.prior.units))
        return (logs - masses.of_kind[:, OFF])[self.prior.class_of_group[: self.n_single]]

    def of_kind(self, effects: Effects, effect_type: int) -> tuple[np.ndarray, np.ndarray]:
        """Which of the active columns are of this kind, and their √v."""
        group = self.features.group[effects.columns]
        places = np.flatnonzero(effects.kind[group] == effect_type)
        return places, np.sqrt(self.prior.grid.points[effects.point[group[places]]])

    def draw_variances(
        self, rng: np.random.Generator, effects: Effects, masses: Masses, tasks: TaskRotation
    ) -> Effects:
        """p(v | W_i) ∝ π(v) v^(−n/2) exp(−r/2v), for a group of n weights of squared length r."""
        prior, active = self.prior, np.flatnonzero(effects.kind)
        group = self.features.group[effects.columns]
        radii = np.where(
            effects.kind[group] == SHARED,
            (1 / tasks.variances) @ (tasks.forward @ effects.weights) ** 2,
            (1 / prior.units) @ effects.weights**2,
        )
        place, is_shared = np.searchsorted(active, group), effects.kind[active, None] == SHARED
        counts = np.bincount(place)[:, None] * np.where(is_shared, len(prior.units), 1)
        logs = np.where(is_shared, masses.shared[prior.rows(masses, active)], masses.specific)
        logs -= (
            counts * prior.log_points + np.bincount(place, radii)[:, None] / prior.grid.points
        ) / 2
        point = effects.point.copy()
        point[active] = draw_points(rng, logs, np.arange(len(active)))
        return effects._replace(point=point)
