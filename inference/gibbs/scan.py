"""The pass over the groups, each with its own weights and the background integrated out."""

import itertools
from collections.abc import Iterator

import numpy as np

from ..conditionals.bayes_factors import log_bayes_factor
from . import tuning
from .effects import Conditional, EffectUpdates, choose, draw_points, many_points
from .hyperparameters import Masses
from .state import OFF, SHARED, TASK_SPECIFIC, Effects


class _Pass:
    """The state that it changes. Weights are rotated, P×D."""

    def __init__(
        self, rng: np.random.Generator, updates: EffectUpdates, effects: Effects, given: Conditional
    ):
        self.rng = rng
        self.prior = updates.prior
        self.features = updates.features
        self.given = given
        self.forward = np.asarray(given.tasks.forward)
        self.kind, self.point = effects.kind.copy(), effects.point.copy()
        self.weights = np.zeros((len(given.response), len(self.features.group)))
        self.weights[:, effects.columns] = given.tasks.forward @ effects.weights
        self.scores = updates.scores(effects, given)

    def cavities(self, start: int, stop: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """h and c of these groups' coordinates, for a shared effect, then a task-specific one."""
        j, groups = slice(*self.features.edges[[start, stop]]), np.arange(start, stop)
        shared, specific = self.given.curvatures
        h = shared.coordinates(self.scores @ self.features.matrix[j].T, groups)
        h += shared.values[:, j] * shared.coordinates(self.weights[:, j], groups)
        yield h, shared.values[:, j]
        by_task = specific.coordinates(self.forward.T @ shared.columns(h, groups), groups)
        yield by_task, specific.values[:, j]

    def _of_type(
        self, effect_type: int, point: int, start: int, stop: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """h, c and the prior variance u of such an effect. The tasks that it spares have u = 0."""
        h, c = next(itertools.islice(self.cavities(start, stop), effect_type != SHARED, None))
        is_own = np.arange(len(h)) == effect_type - TASK_SPECIFIC
        units = self.given.tasks.variances if effect_type == SHARED else self.prior.units * is_own
        return h, c, self.prior.grid.points[point] * np.asarray(units)[:, None]

    def assign(self, i: int, effect_type: int, point: int) -> None:
        """Draw group i's weights from N(hs, s), and bring the scores λ∘R along."""
        j = slice(*self.features.edges[i : i + 2])
        new = np.zeros_like(self.weights[:, j])
        if effect_type != OFF:
            h, c, u = self._of_type(effect_type, point, i, i + 1)
            s = u / (1 + u * c)
            new = h * s + np.sqrt(s) * self.rng.standard_normal(s.shape)
            new = self.given.curvatures[effect_type != SHARED].columns(new, np.array([i]))
            new = new if effect_type == SHARED else self.forward @ new
        self.scores -= self.given.precisions * (
            (new - self.weights[:, j]) @ self.features.matrix[j]
        )
        self.kind[i], self.point[i], self.weights[:, j] = effect_type, point, new

    def relocate(self, masses: Masses) -> None:
        """Remove a few effects in turn, and draw each one's place among the groups that are off."""
        active, every = np.flatnonzero(self.kind), np.arange(len(self.kind))
        for old in self.rng.permutation(active)[: tuning.MOST_MOVES * (len(active) < len(every))]:
            effect_type, point = int(self.kind[old]), int(self.point[old])
            self.assign(old, OFF, point)
            h, c, u = self._of_type(effect_type, point, 0, len(every))
            acts = u[:, 0] > 0
            logs = self.features.group_sums(
                log_bayes_factor(h[acts], c[acts], u[acts]).sum(0), every
            )
            of_prior = masses.of_kind[:, min(effect_type, TASK_SPECIFIC)] - masses.of_kind[:, OFF]
            if effect_type == SHARED:
                of_prior = of_prior + masses.shared[:, point]
            logs = np.where(self.kind == OFF, logs + of_prior[self.prior.class_of_group], -np.inf)
            self.assign(choose(self.rng, logs)[0], effect_type, point)

    def _candidates(self, masses: Masses) -> tuple[np.ndarray, np.ndarray]:
        """Points drawn from the prior, some for a shared effect and last one for a task-specific
        one, with ln of the odds of each: (candidates, Q). A group's present point is among them.
        """
        prior, n_shared, rng = self.prior, tuning.CANDIDATES, self.rng
        rows = prior.rows(masses, slice(None))
        if len(masses.shared) > 1:
            shared = draw_points(rng, masses.shared, np.tile(rows, (n_shared, 1)))
        else:
            shared = many_points(rng, masses.shared[0], n_shared * len(rows)).reshape(n_shared, -1)
        points = np.vstack([shared, many_points(rng, masses.specific, len(rows))])
        points[0] = np.where(self.kind == SHARED, self.point, points[0])
        points[-1] = np.where(self.kind >= TASK_SPECIFIC, self.point, points[-1])
        of_types = masses.of_kind[:, [SHARED] * n_shared + [TASK_SPECIFIC]] - masses.of_kind[:, :1]
        log_odds = of_types - np.log([n_shared] * n_shared + [len(prior.units)])
        return points, log_odds.T[:, prior.class_of_group]

    def scan(self, masses: Masses) -> None:
        """Draw each group's effect type and variance in turn, from among the candidates.

        Most groups stay as they are, so a window of them is scored at once, and the pass jumps to
        the first that does not.
        """
        features, n_groups, n_tasks = self.features, len(self.kind), len(self.scores)
        (points, log_odds), n_shared = self._candidates(masses), tuning.CANDIDATES
        v = self.prior.grid.points[points[:, features.group]]
        effect_types = np.r_[OFF, [SHARED] * n_shared, TASK_SPECIFIC + np.arange(n_tasks)]
        rows = np.r_[0, np.arange(n_shared), [n_shared] * n_tasks]
        n_choices = 1 + n_shared + n_tasks * self.prior.has_task_specific
        scores = -np.log(self.rng.standard_exponential((n_choices, n_groups)))  # Gumbel's
        scores[1:] += log_odds[rows[1:n_choices]]
        present, e = effect_types.searchsorted(self.kind), self.given.tasks.variances[:, None]
        start, width = 0, tuning.NARROWEST_WINDOW
        while start < n_groups:
            groups = np.arange(start, stop := min(start + width, n_groups))
            shared, specific = self.cavities(start, stop)
            j = slice(*features.edges[[start, stop]])
            logs = [0 * v[:1, j], log_bayes_factor(*shared, v[:-1, None, j] * e).sum(1)]
            if self.prior.has_task_specific:
                logs.append(log_bayes_factor(*specific, self.prior.units[:, None] * v[-1, j]))
            choices = (
                features.group_sums(np.concatenate(logs), groups) + scores[:, start:stop]
            ).argmax(0)
            if len(changed := np.flatnonzero(choices != present[start:stop])):
                choice, stop = choices[changed[0]], start + changed[0] + 1
                self.assign(stop - 1, int(effect_types[choice]), points[rows[choice], stop - 1])
            width = min(
                max(2 * (stop - start), (width + tuning.NARROWEST_WINDOW) // 2),
                tuning.WIDEST_WINDOW,
            )
            start = stop


def draw_groups(
    rng: np.random.Generator,
    updates: EffectUpdates,
    effects: Effects,
    masses: Masses,
    given: Conditional,
) -> Effects:
    """Relocate some effects, and then draw every group in turn."""
    work, group = _Pass(rng, updates, effects, given), updates.features.group
    work.relocate(masses)
    work.scan(masses)
    own = work.kind[group[columns := np.flatnonzero(work.kind[group])]]
    acts = (own == SHARED) | (own == TASK_SPECIFIC + np.arange(len(work.weights))[:, None])
    weights = np.where(acts, given.tasks.backward @ work.weights[:, columns], 0.0)
    return Effects(work.kind, work.point, columns, weights)
