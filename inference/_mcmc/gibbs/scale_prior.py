"""The prior of each group's kind and variance, on a grid, and the draws of its hyperparameters."""

from typing import NamedTuple

import numpy as np

from ....models._mixing import inclusion
from ....models._search_space import SearchSpace
from ....models.priors import SpikeAndSlab
from ..._data.problem import Problem
from ..._numerics.grid import Grid
from ..._numerics.profiles import start_at_variance, typical_variance
from . import tuning
from .state import ALONE, OFF, SHARED, Effects

_TINY = 1e-200


class Masses(NamedTuple):
    """Logs of probabilities, with a row for each class of group."""

    of_kind: np.ndarray  # off, shared, and on one task: (classes, 3)
    shared: np.ndarray  # of each point, given that kind: (classes or 1, points)
    alone: np.ndarray  # (points,)


class Hyperprior(NamedTuple):
    """A truncated normal on the free scale."""

    centre: float
    spread: float
    low: float
    high: float


class ScalePrior:
    """The hyperparameters are the prior's learnt ones, on their free scales. With one-task effects
    there follow ln of their odds, and ln of the median of their variance.

    Groups of one size and one prior weight make a *class*.
    """

    def __init__(self, problem: Problem, task_variance: float, noise_share: float):
        """``task_variance`` is the size that Σ will have, and ``noise_share`` about that of Ψ."""
        hierarchy, prior, data = problem.hierarchy, problem.hierarchy.prior, problem.data
        self.space, self.has_alone = SearchSpace(prior), hierarchy.has_one_task_effects
        self.is_slab = type(prior).precision is SpikeAndSlab.precision
        groups = hierarchy.groups.take(problem.layout.group_order)
        self.classes, self.class_of_group = groups.distinct()
        self.class_counts = np.bincount(self.class_of_group)
        self.units = task_variance * data.target_variance / data.target_variance.mean()

        n_features = len(problem.layout.order)
        explains_all = 2 * problem.weight_variance * n_features / task_variance
        lowest = tuning.SMALLEST_SIGNAL * noise_share / (data.total + n_features)
        ends = np.log(explains_all * np.array([lowest, tuning.LARGEST_VARIANCE]))
        self.log_points = np.linspace(ends[0], ends[1], tuning.GRID_POINTS)
        if not (self.is_slab or self.space.ranges):  # a narrow prior needs a point at its mode
            mode = np.log(typical_variance(prior, problem.n_tasks))
            self.log_points += (mode - ends[0]) % (self.log_points[1] - ends[0])
        self.grid = Grid(np.exp(self.log_points))

        detectable = np.log(explains_all * min(tuning.LEAST_SLAB / float(data.total), 1))
        self.hyperpriors = self._hyperpriors(len(groups.sizes), detectable)
        self.start = np.array([hyperprior.centre for hyperprior in self.hyperpriors])
        if not self.is_slab:
            typical = problem.weight_variance / task_variance
            self.start[: len(self.space.ranges)] = start_at_variance(
                prior, problem.n_tasks, typical
            )

    def _hyperpriors(self, n_groups: int, detectable: float) -> list[Hyperprior]:
        """Those of NUTS. But a slab stays above what the data can detect, or the share of groups in
        it would not be identified, and only a few groups are expected there.
        """

        def slab(least: float, power: float) -> Hyperprior:
            values = least + tuning.SLAB_SPREAD, tuning.SLAB_SPREAD, least, self.log_points[-1]
            return Hyperprior(*(power * value for value in values))

        found = {
            name: Hyperprior(span.to_free(span.start), span.spread, *span.free_bounds)
            for name, span in self.space.ranges.items()
        }
        few = -np.log(n_groups + 1)
        if self.is_slab and "inclusion" in found:
            found["inclusion"] = found["inclusion"]._replace(centre=few)
        if self.is_slab and "scale" in found:  # P tasks together detect a variance √P times less
            found["scale"] = slab(detectable - np.log(self.classes.n_tasks) / 2, power=0.5)
        of_alone = [Hyperprior(few, tuning.ODDS_SPREAD, -np.inf, 0.0), slab(detectable, power=1)]
        return [*found.values(), *(of_alone if self.has_alone else [])]

    def _log_normal(self, log_median: float) -> np.ndarray:
        logs = (self.log_points - log_median) ** 2 / -2
        logs -= logs.max()
        return logs - np.log(np.exp(logs).sum())

    def masses(self, hyperparameters: np.ndarray) -> Masses:
        own = hyperparameters[: len(self.space.ranges)]
        if self.is_slab:
            prior = self.space.at(own)
            on = inclusion(prior, self.classes)
            off, shared = 1 - on, self._log_normal(2 * np.log(vars(prior)["scale"]))[None]
        else:
            table = self.grid.masses(self.space, own[None], np.ones(1), self.classes)[0]
            off, on = table[:, 0], table[:, 1:].sum(1)
            shared = np.log(table[:, 1:] / on[:, None])
        of_kind, alone = np.zeros((len(self.class_counts), 3)), shared[0]
        of_kind[:, OFF], of_kind[:, SHARED] = off, on
        if self.has_alone:
            weights = 1.0 if self.classes.weights is None else self.classes.weights
            of_kind[:, ALONE] = np.exp(hyperparameters[-2]) * weights
            of_kind /= 1 + of_kind[:, ALONE:]
            alone = self._log_normal(hyperparameters[-1])
        return Masses(np.log(of_kind + _TINY), shared, alone)

    def rows(self, masses: Masses, groups: np.ndarray | slice) -> np.ndarray:
        """Each of these groups' row of ``masses.shared``."""
        return self.class_of_group[groups] % len(masses.shared)

    def draw_hyperparameters(
        self, rng: np.random.Generator, current: np.ndarray, masses: Masses, effects: Effects
    ) -> tuple[np.ndarray, Masses]:
        """A Metropolis step for each, given the kinds and variances. The more groups inform it,
        the shorter it is.
        """
        shared, alone = np.flatnonzero(effects.kind == SHARED), effects.point[effects.kind >= ALONE]
        cells = 3 * self.class_of_group + np.minimum(effects.kind, ALONE)
        counts = np.bincount(cells, minlength=masses.of_kind.size)
        places = self.rows(masses, shared), effects.point[shared]

        def log_likelihood(masses: Masses) -> float:
            of_points = masses.shared[places].sum() + masses.alone[alone].sum()
            return counts @ masses.of_kind.ravel() + of_points

        value = log_likelihood(masses)
        for h, (centre, spread, low, high) in enumerate(self.hyperpriors):
            n_groups = len(shared) if h < len(self.space.ranges) else len(alone)
            step = np.exp(rng.uniform(-0.5, 1.5)) / np.sqrt(n_groups + spread**-2)
            trial = current.copy()
            trial[h] += step * rng.normal()
            if not low <= trial[h] <= high:
                continue
            trial_masses = self.masses(trial)
            trial_value = log_likelihood(trial_masses)
            of_prior = ((current[h] - centre) ** 2 - (trial[h] - centre) ** 2) / (2 * spread**2)
            if trial_value - value + of_prior > -rng.exponential():
                current, masses, value = trial, trial_masses, trial_value
        return current, masses
