"""This module learns the prior of the groups: that of v, and that of any task-specific effects."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...numerics.grid import Grid
from .state import Hyperparameters, Setup
from .task_specific import SpecificPosterior
from .weights import ConditionalPosterior


class BayesFactors(NamedTuple):
    """These are the Bayes factors of all Q groups, each divided by the largest of its group."""

    shared: np.ndarray  # of zero and of each variance on the grid, (1 + points, Q)
    specific: np.ndarray | None  # of the task-specific components, (rates, points, Q)

    @classmethod
    def of(
        cls,
        setup: Setup,
        posteriors: Sequence[ConditionalPosterior],
        specific_posteriors: Sequence[SpecificPosterior],
    ) -> "BayesFactors":
        """Gather the Bayes factors from the posteriors of all the batches."""
        log_shared = np.hstack([posterior.log_bayes_factors for posterior in posteriors])
        log_units = log_shared.max(0)
        prior = setup.task_specific_prior
        if prior is None:
            return cls(np.exp(log_shared - log_units), None)
        by_batch = [posterior.log_bayes_factors(prior) for posterior in specific_posteriors]
        log_specific = np.concatenate(by_batch, axis=-1)
        log_units = np.maximum(log_units, log_specific.max((0, 1)))
        return cls(np.exp(log_shared - log_units), np.exp(log_specific - log_units))


def update_priors(
    setup: Setup, current: Hyperparameters, bayes_factors: BayesFactors, grid: Grid, step: float
) -> Hyperparameters:
    """Take one step for the prior of the task-specific effects, and then for the prior of v.

    The search for the latter shrinks its trust radius whenever it turns back. The ascent shortens
    its steps by itself, so the search is made to forget its last move.
    """
    search = current.search._replace(last_move=np.zeros_like(current.search.last_move))
    factors = bayes_factors.shared
    if setup.task_specific_prior is not None:
        assert current.task_specific is not None
        assert bayes_factors.specific is not None
        estimates = setup.task_specific_prior.update(
            current.task_specific,
            bayes_factors.specific,
            shared_factors=(setup.search.masses(search, grid) * factors).sum(0),
            prior_weights=setup.search.prior_weights(search),
            step=step,
            n_excluded=setup.problem.n_excluded,
        )
        current = current._replace(task_specific=estimates)
        # The masses of v sum to 1, so a term of a group's marginal can be added to every factor.
        factors = factors + (setup.task_specific_odds(current) * bayes_factors.specific).sum((0, 1))
    return current._replace(search=setup.search.update(search, factors, grid, step))
