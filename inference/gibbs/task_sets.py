"""This module gives the prior of a *task set*: the tasks that take part in a task-specific effect.

The effect's rate ρ is summed out, so the probability of a set depends only on its size n:

    p(set) = Σ_ρ π_ρ ρⁿ(1 − ρ)^(P − n) / (1 − (1 − ρ)^P)
"""

from typing import NamedTuple

import numpy as np

from ...models._constants import TASK_RATE_CONCENTRATION
from .random_draws import draw_indices_by_row


class TaskSetPrior(NamedTuple):
    """This is the prior of the task sets, at one value of the proportions π."""

    rates: np.ndarray  # ρ; empty if the model has no task-specific effects
    log_proportions: np.ndarray  # ln π, (rates,)
    log_joint: np.ndarray  # ln p(set, ρ) for a set of each size, (P + 1, rates)
    log_masses: np.ndarray  # ln p(set) for a set of each size, (P + 1,)

    @classmethod
    def of(cls, rates: np.ndarray, proportions: np.ndarray, n_tasks: int) -> "TaskSetPrior":
        """Tabulate the prior for every size of set. The empty set is impossible."""
        sizes = np.arange(n_tasks + 1)[:, None]
        log_products = sizes * np.log(rates) + (n_tasks - sizes) * np.log1p(-rates)
        log_nonempty = np.log(-np.expm1(log_products[0]))
        log_proportions = np.log(proportions)
        log_joint = log_proportions + log_products - log_nonempty
        log_joint[0] = -np.inf
        return cls(rates, log_proportions, log_joint, np.logaddexp.reduce(log_joint, axis=1))

    def log_odds_of_joining(self, n_others: np.ndarray) -> np.ndarray:
        """Give a task's prior log odds of taking part, if this many other tasks do."""
        return self.log_masses[n_others + 1] - self.log_masses[n_others]

    def draw_proportions(self, rng: np.random.Generator, set_sizes: np.ndarray) -> np.ndarray:
        """Draw each effect's rate given the size of its task set, and then π given the rates."""
        rate_indices = draw_indices_by_row(rng, self.log_joint[1:], rows=set_sizes - 1)
        counts = np.bincount(rate_indices, minlength=len(self.rates))
        return rng.dirichlet(TASK_RATE_CONCENTRATION + counts)
