"""This module gives the prior of each group's effect type and variance, and draws its parameters.

The prior is tabulated on the grid of variances, once for each *class* of groups that share it.
"""

from typing import Any, NamedTuple

import numpy as np

from ...models._constants import SLOPE_SCALE
from ...models._hierarchy import Groups, inclusion
from ...models._hyperparameters import Hyperprior
from ...models._structure import slope_log_density
from ...models.priors import SpikeAndSlab
from ..conditionals.variance_prior import VariancePrior, log_normal_log_masses
from ..data.problem import Problem
from ..numerics.grid import Grid
from . import tuning
from .random_draws import accepts
from .state import OFF, SHARED, TASK_SPECIFIC, Effects

# With task-specific effects, the last two hyperparameters are ln of their prior odds, and ln of the
# median variance of their weights.
TASK_SPECIFIC_LOG_ODDS = -2
TASK_SPECIFIC_LOG_VARIANCE = -1

# The effect types are off, shared and task-specific.
_N_TYPES = 3
# This is added to the probability of each type, so that an impossible type has a finite logarithm.
_MIN_PROBABILITY = 1e-200
# A Metropolis step is a random multiple of a guess at the posterior's standard deviation, because
# that guess is rough. The logarithm of the multiple is uniform in this range.
_LOG_STEP_RANGE = (-0.5, 1.5)


class LogMasses(NamedTuple):
    """These are the log prior probabilities at one value of the hyperparameters."""

    types: np.ndarray  # of being off, shared and task-specific: (classes, 3)
    shared: np.ndarray  # of each grid point, given a shared effect: (classes or 1, points)
    task_specific: np.ndarray  # of each grid point, given a task-specific effect: (points,)

    def log_odds(self, effect_type: int) -> np.ndarray:
        """Give each class's log odds of this type against being off."""
        return self.types[:, effect_type] - self.types[:, OFF]


class _SlopePrior(Hyperprior):
    """This is the Student-t prior of an annotation's slope. Its ``std`` only sets the step size."""

    def log_density(self, free: Any) -> float:
        return slope_log_density(free)


class EffectPrior:
    """This is the prior of each group's effect type and variance.

    Its hyperparameters form one vector, on unconstrained scales, in this order:

    1. those that the declared prior learns;
    2. the slopes of the annotations;
    3. the two of the task-specific effects, if the model has such effects.

    The proportions of those effects' rates are kept apart, for ``TaskSetPrior``.

    A shared effect has the covariance vΣ between tasks. A task-specific weight has the variance
    v·``task_variance``, where that is the mean diagonal that the prior expects of Σ. So one grid of
    v serves both types.
    """

    def __init__(self, problem: Problem, noise_proportion: float):
        """Lay out the grid, and list the hyperpriors.

        ``noise_proportion`` is about the smallest proportion of any target's variance that is
        noise. It sets how small a variance the grid must reach.
        """
        hierarchy = problem.hierarchy
        variance_prior = VariancePrior(problem)
        self.variance_prior = variance_prior
        self.n_tasks = problem.n_tasks
        self.task_variance = float(hierarchy.task_variance)
        self.has_task_specific_effects = hierarchy.has_task_specific_effects
        self.can_be_task_specific = np.zeros(len(variance_prior.classes.groups.sizes), bool)
        is_allowed = hierarchy.can_be_task_specific[hierarchy.layout.group_order]
        self.can_be_task_specific[variance_prior.classes.of_group] = is_allowed  # by class
        # A subclass of SpikeAndSlab may replace the log-normal slab with another distribution.
        self.has_log_normal_slab = type(hierarchy.prior).precision is SpikeAndSlab.precision

        self.log_grid = variance_prior.log_grid(
            tuning.N_GRID_POINTS,
            self.task_variance,
            noise_proportion,
            through_mode=not self.has_log_normal_slab,
        )
        self.grid = Grid(np.exp(self.log_grid))
        self.task_specific_variances = self.task_variance * self.grid.points
        self.rates = hierarchy.task_rates if self.has_task_specific_effects else np.zeros(0)

        n_declared = variance_prior.n_hyperparameters
        n_slopes = variance_prior.classes.n_slopes
        self.declared_slice = slice(n_declared)
        self.slopes_slice = slice(n_declared, n_declared + n_slopes)
        self.hyperpriors: list[Any] = list(hierarchy.hyperpriors.values())
        self.hyperpriors += [_SlopePrior(0.0, SLOPE_SCALE)] * n_slopes
        if self.has_task_specific_effects:
            self.hyperpriors += hierarchy.task_specific_hyperpriors

        initial = np.array([prior.centre for prior in self.hyperpriors])
        if not self.has_log_normal_slab:
            typical_variance = problem.weight_variance / self.task_variance
            initial[self.declared_slice] = variance_prior.hyperparameters_near(typical_variance)
        # From beyond a bound, every short Metropolis step would be refused.
        lows = [prior.low for prior in self.hyperpriors]
        highs = [prior.high for prior in self.hyperpriors]
        self.initial_hyperparameters = initial.clip(lows, highs)

    def by_group(
        self, by_class: np.ndarray, groups: np.ndarray | slice = slice(None)
    ) -> np.ndarray:
        """Give each of these groups the value of its class. The classes are the last axis."""
        return by_class[..., self.variance_prior.classes.of_group[groups]]

    def shared_rows(
        self, log_masses: LogMasses, groups: np.ndarray | slice = slice(None)
    ) -> np.ndarray:
        """Give each of these groups its row of ``log_masses.shared``, which may have only one."""
        return self.variance_prior.classes.of_group[groups] % len(log_masses.shared)

    def _declared_masses(
        self, declared_hyperparameters: np.ndarray, groups: Groups
    ) -> tuple[Any, Any, np.ndarray]:
        """Give the declared prior's P(off), P(on) and ln P(grid point | on), for each class."""
        if self.has_log_normal_slab:
            prior = self.variance_prior.space.at(declared_hyperparameters)
            assert isinstance(prior, SpikeAndSlab)
            assert prior.scale is not None
            on = inclusion(prior, groups)
            slab = log_normal_log_masses(self.log_grid, log_median=2 * np.log(prior.scale))
            return 1 - on, on, slab[None]
        masses = self.variance_prior.masses(self.grid, declared_hyperparameters[None], groups)[0]
        on = masses[:, 1:].sum(1)
        return masses[:, 0], on, np.log(masses[:, 1:] / on[:, None])

    def log_masses(self, hyperparameters: np.ndarray) -> LogMasses:
        """Tabulate the prior at these hyperparameters."""
        groups = self.variance_prior.classes.at(hyperparameters[self.slopes_slice])
        off, on, shared = self._declared_masses(hyperparameters[self.declared_slice], groups)
        types = np.zeros((len(groups.sizes), _N_TYPES))
        types[:, OFF] = off
        types[:, SHARED] = on

        if self.has_task_specific_effects:
            prior_weights = 1.0 if groups.weights is None else groups.weights
            odds = np.exp(hyperparameters[TASK_SPECIFIC_LOG_ODDS]) * prior_weights
            types[:, TASK_SPECIFIC] = odds * self.can_be_task_specific
            types /= 1 + types[:, [TASK_SPECIFIC]]
            log_median = hyperparameters[TASK_SPECIFIC_LOG_VARIANCE] - np.log(self.task_variance)
            task_specific = log_normal_log_masses(self.log_grid, log_median)
        else:
            task_specific = shared[0]  # Any distribution will do for a type that never occurs.
        return LogMasses(np.log(types + _MIN_PROBABILITY), shared, task_specific)

    def draw_hyperparameters(
        self, rng: np.random.Generator, current: np.ndarray, log_masses: LogMasses, effects: Effects
    ) -> tuple[np.ndarray, LogMasses]:
        """Take a Metropolis step for each hyperparameter, given the effect types and variances.

        ``log_masses`` is the prior at the current values. The prior at the new values is returned
        with them. The more groups inform a hyperparameter, the shorter its step is.
        """
        shared_groups = np.flatnonzero(effects.types == SHARED)
        shared_rows = self.shared_rows(log_masses, shared_groups)
        shared_indices = effects.grid_indices[shared_groups]
        task_specific_indices = effects.grid_indices[effects.types == TASK_SPECIFIC]
        class_of_group = self.variance_prior.classes.of_group
        class_and_type = _N_TYPES * class_of_group + effects.types
        type_counts = np.bincount(class_and_type, minlength=log_masses.types.size)

        def log_likelihood(log_masses: LogMasses) -> float:
            from_variances = log_masses.shared[shared_rows, shared_indices].sum()
            from_variances += log_masses.task_specific[task_specific_indices].sum()
            return type_counts @ log_masses.types.ravel() + from_variances

        current_log_likelihood = log_likelihood(log_masses)
        for index, hyperprior in enumerate(self.hyperpriors):
            is_task_specific = index >= self.slopes_slice.stop
            n_effects = len(task_specific_indices if is_task_specific else shared_indices)
            posterior_precision = n_effects + hyperprior.std**-2
            step_size = np.exp(rng.uniform(*_LOG_STEP_RANGE)) / np.sqrt(posterior_precision)
            proposal = current.copy()
            proposal[index] += step_size * rng.normal()
            if not hyperprior.low <= proposal[index] <= hyperprior.high:
                continue

            proposed_log_masses = self.log_masses(proposal)
            proposed_log_likelihood = log_likelihood(proposed_log_masses)
            log_ratio = proposed_log_likelihood - current_log_likelihood
            log_ratio += hyperprior.log_density(proposal[index])
            log_ratio -= hyperprior.log_density(current[index])
            if accepts(rng, log_ratio):
                current = proposal
                log_masses = proposed_log_masses
                current_log_likelihood = proposed_log_likelihood
        return current, log_masses
