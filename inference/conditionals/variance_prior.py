"""The prior of each group's variance v = 1/γ, as probabilities on a grid.

EP, the Gibbs sampler and VI's guide ``"groups"`` know no more of a prior than this. EP and VI
search for its hyperparameters (``hyperparameter_search``), and the sampler draws them.
"""

import functools

import numpy as np

from ...models._hierarchy import Groups
from ...models._search_space import SearchSpace
from ..data.problem import Problem
from ..numerics.grid import Grid, start_at_variance, typical_variance


class VariancePrior:
    """The declared prior of a problem's groups.

    Its learnt hyperparameters are given as vectors, on their unconstrained scales. Groups that have
    the same prior form a class, and masses are computed once for each class.
    """

    def __init__(self, problem: Problem):
        self.problem = problem
        self.declared = problem.hierarchy.prior
        self.space = SearchSpace(self.declared)
        self.classes = problem.hierarchy.classes()

    @property
    def n_hyperparameters(self) -> int:
        return len(self.space.ranges)

    @functools.cached_property
    def typical_variance(self) -> float:
        """The variance at the mode of ln γ, before any hyperparameter is learnt."""
        return typical_variance(self.declared, self.problem.n_tasks)

    def hyperparameters_near(self, variance: float) -> np.ndarray:
        """Give starting values that make this variance as typical as the prior allows."""
        return start_at_variance(self.declared, self.problem.n_tasks, variance)

    def log_grid(
        self, n_points: int, task_variance: float, noise_proportion: float, *, through_mode: bool
    ) -> np.ndarray:
        """Give an even grid of ln v, for a Σ whose mean diagonal is ``task_variance``.

        A prior that learns nothing may be narrow. With ``through_mode``, the grid is shifted so
        that such a prior has a point at its mode.
        """
        is_anchored = through_mode and not self.n_hyperparameters
        anchor = self.typical_variance if is_anchored else None
        return self.problem.log_variances(n_points, task_variance, noise_proportion, anchor)

    def masses(
        self,
        grid: Grid,
        hyperparameters: np.ndarray,
        groups: Groups,
        scale_factors: np.ndarray | None = None,
    ) -> np.ndarray:
        """Give the probabilities of zero and of each grid point, (trials, classes, 1 + points).

        ``hyperparameters`` has a row for each trial. ``scale_factors`` multiplies each trial's v.
        """
        if scale_factors is None:
            scale_factors = np.ones(len(hyperparameters))
        return grid.masses(self.space, hyperparameters, scale_factors, groups)


def log_normal_log_masses(log_grid: np.ndarray, log_median: np.ndarray | float) -> np.ndarray:
    """Give the log probabilities of an even grid's points under a slab, ln v ~ N(ln median, 1)."""
    logs = -((log_grid - log_median) ** 2) / 2
    logs -= logs.max(-1, keepdims=True)
    return logs - np.log(np.exp(logs).sum(-1, keepdims=True))
