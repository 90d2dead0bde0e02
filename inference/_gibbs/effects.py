"""The draws of which groups are active, and of their variances."""

from typing import NamedTuple

import numpy as np

from ...models._arrays import Array
from .._data.products import COLLINEAR_CORRELATION
from .._data.regression import Data
from .._numerics.backend import JAX, to_host
from .._numerics.solver import TaskRotation
from . import scan, tuning
from .scale_prior import Masses, ScalePrior
from .state import OFF, SHARED, TASK_SPECIFIC, Effects


def draw_points(rng: np.random.Generator, log_masses: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """A point for each entry of ``rows``, from that row of the masses."""
    reached = np.exp(log_masses - log_masses.max(1, keepdims=True)).cumsum(1)
    stacked = reached / reached[:, -1:] + np.arange(len(reached))[:, None]
    levels = rows + rng.random(rows.shape)
    return np.searchsorted(stacked.ravel(), levels, side="right") % log_masses.shape[1]


def _many_points(rng: np.random.Generator, log_masses: np.ndarray, count: int) -> np.ndarray:
    """From one row of masses, more quickly than one by one."""
    counts = rng.multinomial(count, np.exp(log_masses))
    return rng.permutation(np.repeat(np.arange(len(counts)), counts))


def log_evidence(h: Array, c: Array, u: Array) -> np.ndarray:
    """The ln L of the pass, summed over rotated tasks with the prior variances u."""
    one_plus_uc = 1 + u[:, None] * c
    return np.asarray(u @ (h**2 / one_plus_uc) - np.log(one_plus_uc).sum(0)) / 2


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


def _clusters(gram: np.ndarray) -> np.ndarray:
    """For each feature, the first that it is collinear with; or −1 if it has none."""
    squares, cluster = np.diag(gram), np.full(len(gram), -1)
    for j in range(len(gram)):
        if cluster[j] < 0:
            is_near = (cluster < 0) & (
                gram[j] ** 2 > COLLINEAR_CORRELATION**2 * squares[j] * squares
            )
            cluster[is_near] = j if is_near.sum() > 1 else -1
    return cluster


class EffectUpdates(NamedTuple):
    prior: ScalePrior
    features: scan.Features  # on the host
    on_device: scan.Features
    largest_group: int
    cluster: np.ndarray  # of each group of one feature

    @classmethod
    def of(cls, prior: ScalePrior, gram: np.ndarray, sizes: np.ndarray) -> "EffectUpdates":
        group, edges = np.repeat(np.arange(len(sizes)), sizes), np.append(0, sizes.cumsum())
        on_device = JAX.put(scan.Features(gram, np.diag(gram).clip(0), group, edges))
        single = slice(np.count_nonzero(sizes == 1))
        cluster = _clusters(gram[single, single])
        return cls(prior, to_host(on_device), on_device, int(sizes.max()), cluster)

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

    def _moves(self, rng: np.random.Generator, effects: Effects, masses: Masses) -> scan.Moves:
        """A random few of the active groups. Under a dense prior there is nowhere to go."""
        prior, n_groups = self.prior, len(effects.kind)
        active = np.flatnonzero(effects.kind)
        chosen = rng.permutation(active)[: tuning.MOST_MOVES * (len(active) < n_groups)]
        groups, scores = np.zeros(tuning.MOST_MOVES, int), np.zeros((tuning.MOST_MOVES, n_groups))
        is_shared = (effects.kind[chosen] == SHARED)[:, None]
        shared = masses.of_kind[:, SHARED] + masses.shared[:, effects.point[chosen]].T
        log_odds = (
            np.where(is_shared, shared, masses.of_kind[:, TASK_SPECIFIC]) - masses.of_kind[:, OFF]
        )
        gumbel = -np.log(rng.standard_exponential((len(chosen), n_groups)))
        groups[: len(chosen)] = chosen
        scores[: len(chosen)] = log_odds[:, prior.class_of_group] + gumbel
        return scan.Moves(len(chosen), groups, scores)

    def _candidates(self, rng: np.random.Generator, masses: Masses) -> scan.Candidates:
        prior, n_shared = self.prior, tuning.CANDIDATES
        rows = prior.rows(masses, slice(None))
        if len(masses.shared) > 1:
            shared = draw_points(rng, masses.shared, np.tile(rows, (n_shared, 1)))
        else:
            shared = _many_points(rng, masses.shared[0], n_shared * len(rows)).reshape(n_shared, -1)
        points = np.vstack([shared, _many_points(rng, masses.specific, len(rows))])
        proportions = np.log([n_shared] * n_shared + [len(prior.units)])
        log_odds = (
            masses.of_kind[:, [SHARED] * n_shared + [TASK_SPECIFIC]]
            - masses.of_kind[:, :1]
            - proportions
        )
        return scan.Candidates(
            variances=prior.grid.points[points],
            log_odds=log_odds.T[:, prior.class_of_group],
            uniforms=rng.random((2, len(rows))),
        )

    def draw_groups(
        self,
        rng: np.random.Generator,
        effects: Effects,
        masses: Masses,
        tasks: TaskRotation,
        data: Data,
    ) -> Effects:
        """Relocate some effects, and then draw every group in turn."""
        features, points = self.features, self.prior.grid.points
        n_tasks, n_features = len(tasks.forward), len(features.group)
        weights = np.zeros((n_tasks, n_features))
        weights[:, effects.columns] = tasks.forward @ effects.weights
        residual = data.response.of_features - effects.weights @ features.gram[effects.columns]
        n_normals = n_features + (tuning.MOST_MOVES + 1) * self.largest_group
        effect_type, variance, rotated = to_host(
            JAX.compile(scan.pass_over_groups, "largest_group", "has_task_specific")(
                self.on_device,
                scan.Tasks(tasks.forward, tasks.variances, self.prior.units),
                scan.Groups(
                    effects.kind, points[effects.point], weights, tasks.forward @ residual, 0
                ),
                self._moves(rng, effects, masses),
                self._candidates(rng, masses),
                rng.standard_normal((n_normals, n_tasks)),
                largest_group=self.largest_group,
                has_task_specific=self.prior.has_task_specific,
            )
        )
        columns = np.flatnonzero(effect_type[features.group])
        own = effect_type[features.group[columns]]
        acts = (own == SHARED) | (own == TASK_SPECIFIC + np.arange(n_tasks)[:, None])
        return Effects(
            kind=np.asarray(effect_type),
            point=np.searchsorted(points, variance),
            columns=columns,
            weights=np.where(acts, tasks.backward @ rotated[:, columns], 0.0),
        )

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
