"""The prior of each group's kind and variance, on a grid, and the draws of its hyperparameters."""

from typing import Any, NamedTuple

import numpy as np

from ...models._constants import SLOPE_SCALE
from ...models._hierarchy import inclusion
from ...models._hyperparameters import Hyperprior
from ...models._structure import slope_log_density
from ...models.priors import SpikeAndSlab
from ..conditionals.variance_prior import VariancePrior, log_normal_log_masses
from ..data.problem import Problem
from ..numerics.grid import Grid
from . import tuning
from .state import OFF, SHARED, TASK_SPECIFIC, Effects, accepts

_TINY = 1e-200


class Masses(NamedTuple):
    """Logs of probabilities, with a row for each class of group."""

    of_kind: np.ndarray  # off, shared, and on one task: (classes, 3)
    shared: np.ndarray  # of each point, given that kind: (classes or 1, points)
    specific: np.ndarray  # (points,)


class _SlopePrior(Hyperprior):
    def log_density(self, free: Any) -> float:
        return slope_log_density(free)


class EffectPrior:
    """The hyperparameters are the prior's learnt ones, on their free scales, and the slopes of
    the annotations. With task-specific effects there follow ln of their odds, and ln of the median
    of their variance.
    """

    def __init__(self, problem: Problem, noise_proportion: float):
        """``noise_proportion`` is about the least proportion of a variance that is noise."""
        hierarchy, prior = problem.hierarchy, problem.hierarchy.prior
        self.variance_prior = VariancePrior(problem)
        self.space = self.variance_prior.space
        self.has_task_specific = hierarchy.has_task_specific_effects
        self.is_slab = type(prior).precision is SpikeAndSlab.precision
        self.classes = self.variance_prior.classes
        self.class_of_group, n_own = self.classes.of_group, len(self.space.ranges)
        self.slopes = slice(n_own, n_own + self.classes.n_slopes)
        self.class_counts = np.bincount(self.class_of_group)
        self.units = np.full(problem.n_tasks, task_variance := hierarchy.task_variance)
        self.log_points = self.variance_prior.log_grid(
            tuning.GRID_POINTS, task_variance, noise_proportion, through_mode=not self.is_slab
        )
        self.grid = Grid(np.exp(self.log_points))
        self.hyperpriors: list[Any] = [*hierarchy.hyperpriors.values()]
        self.hyperpriors += [_SlopePrior(0.0, SLOPE_SCALE)] * self.classes.n_slopes
        self.hyperpriors += hierarchy.task_specific_hyperpriors * self.has_task_specific
        self.start = np.array([min(own.centre, own.high) for own in self.hyperpriors])
        if not self.is_slab:
            typical = problem.weight_variance / task_variance
            self.start[:n_own] = self.variance_prior.hyperparameters_near(typical)

    def masses(self, hyperparameters: np.ndarray) -> Masses:
        own = hyperparameters[: len(self.space.ranges)]
        groups = self.classes.at(hyperparameters[self.slopes])
        if self.is_slab:
            prior = self.space.at(own)
            on = inclusion(prior, groups)
            off, shared = (
                1 - on,
                log_normal_log_masses(self.log_points, 2 * np.log(vars(prior)["scale"]))[None],
            )
        else:
            table = self.variance_prior.masses(self.grid, own[None], groups)[0]
            off, on = table[:, 0], table[:, 1:].sum(1)
            shared = np.log(table[:, 1:] / on[:, None])
        of_kind, specific = np.zeros((len(self.class_counts), 3)), shared[0]
        of_kind[:, OFF], of_kind[:, SHARED] = off, on
        if self.has_task_specific:
            weights = 1.0 if groups.weights is None else groups.weights
            of_kind[:, TASK_SPECIFIC] = np.exp(hyperparameters[-2]) * weights
            of_kind /= 1 + of_kind[:, TASK_SPECIFIC:]
            specific = log_normal_log_masses(
                self.log_points, hyperparameters[-1] - np.log(self.units[0])
            )
        return Masses(np.log(of_kind + _TINY), shared, specific)

    def rows(self, masses: Masses, groups: np.ndarray | slice) -> np.ndarray:
        """Each of these groups' row of ``masses.shared``."""
        return self.class_of_group[groups] % len(masses.shared)

    def draw_hyperparameters(
        self, rng: np.random.Generator, current: np.ndarray, masses: Masses, effects: Effects
    ) -> tuple[np.ndarray, Masses]:
        """A Metropolis step for each, given the kinds and variances. The more groups inform it,
        the shorter it is.
        """
        shared = np.flatnonzero(effects.kind == SHARED)
        specific = effects.point[effects.kind >= TASK_SPECIFIC]
        cells = 3 * self.class_of_group + np.minimum(effects.kind, TASK_SPECIFIC)
        counts = np.bincount(cells, minlength=masses.of_kind.size)
        places = self.rows(masses, shared), effects.point[shared]

        def log_likelihood(masses: Masses) -> float:
            of_points = masses.shared[places].sum() + masses.specific[specific].sum()
            return counts @ masses.of_kind.ravel() + of_points

        value = log_likelihood(masses)
        for h, hyperprior in enumerate(self.hyperpriors):
            n_groups = len(shared) if h < self.slopes.stop else len(specific)
            step = np.exp(rng.uniform(-0.5, 1.5)) / np.sqrt(n_groups + hyperprior.std**-2)
            trial = current.copy()
            trial[h] += step * rng.normal()
            if not hyperprior.low <= trial[h] <= hyperprior.high:
                continue
            trial_masses = self.masses(trial)
            trial_value = log_likelihood(trial_masses)
            of_prior = hyperprior.log_density(trial[h]) - hyperprior.log_density(current[h])
            if accepts(rng, trial_value - value + of_prior):
                current, masses, value = trial, trial_masses, trial_value
        return current, masses
