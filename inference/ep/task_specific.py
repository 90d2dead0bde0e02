"""This module adds the task-specific effects to EP's tilted distribution.

``conditionals.task_specific`` defines these effects and their components. Only the tilted
distribution changes: it gains a component for each rate and each variance. Most components are far
too unlikely to matter. The number that do matter keeps changing, so all this runs on the host.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

from ..conditionals.task_specific import (
    Components,
    TaskMessages,
    fit_components,
    log_bayes_factors_without_links,
)
from ..conditionals.task_specific_prior import TaskSpecificPrior
from . import tuning
from .state import TaskSpecificState

# The number of task-specific groups grows from at least this, as it could never grow from zero.
_MIN_GROUPS_TO_GROW_FROM = 0.5
# The search for a shift of the log odds starts here, where even the largest Bayes factor is lost.
_SHIFT_BRACKET = -1500
# The shift is floored here, so that the odds do not underflow to zero.
_MIN_SHIFT = -500
# This is added to a Bayes factor that may have underflowed, before its logarithm is taken.
_TINY = 1e-300


class TaskSpecific(NamedTuple):
    """The task-specific components of the tilted distribution."""

    components: Components
    probabilities: np.ndarray  # of each component

    def group_probabilities(self, n_groups: int) -> np.ndarray:
        """Give the probability that each group has a task-specific effect, (Q,)."""
        return np.bincount(self.components.groups, self.probabilities, minlength=n_groups)


def likely_components(
    prior: TaskSpecificPrior,
    state: TaskSpecificState,
    messages: TaskMessages,
    log_shared_factors: np.ndarray,
    prior_weights: np.ndarray,
) -> tuple[Components, np.ndarray]:
    """Fit the components that could matter, and give the log Bayes factors of all.

    ``log_shared_factors`` are the groups' log Bayes factors under the shared prior, (Q,). Those of
    the components are (rates, points, Q), and ignore the links between tasks unless fitted.
    """
    log_factors = log_bayes_factors_without_links(messages, prior.rates, prior.variances)
    log_prior_odds = np.log(prior.odds(state.estimates))[..., None] + np.log(prior_weights)
    log_odds = log_prior_odds + log_factors - log_shared_factors
    is_likely = log_odds > np.log(tuning.MIN_COMPONENT_ODDS)
    components = fit_components(messages, prior.rates, prior.variances, is_likely)
    fitted = (components.rate_indices, components.variance_indices, components.groups)
    log_factors[fitted] = components.log_bayes_factors
    return components, log_factors


def update_odds(
    prior: TaskSpecificPrior,
    state: TaskSpecificState,
    specific_factors: np.ndarray,
    shared_factors: np.ndarray,
    prior_weights: np.ndarray,
    damping: float,
) -> tuple[TaskSpecificState, np.ndarray]:
    """Move the hyperparameters, and give the odds of each rate and variance for this iteration.

    Until an effect is fitted, each of its neighbours looks like an effect too, and together they
    would overshoot it. So the odds are lowered if the expected number of task-specific groups would
    more than about double. An overshoot makes that number collapse, and after each collapse it may
    grow only half as fast.
    """
    estimates = prior.update(
        state.estimates, specific_factors, shared_factors, prior_weights, step=damping
    )
    odds = prior.odds(estimates)
    masses = prior_weights * np.tensordot(odds, specific_factors)
    posterior_log_odds = np.log(masses + _TINY) - np.log(shared_factors + _TINY)

    def n_groups_after(shift: float) -> float:
        return expit(posterior_log_odds + shift).sum()

    n_groups = n_groups_after(0.0)
    has_collapsed = max(n_groups, 1) < state.n_groups / 2
    max_growth = state.max_growth / 2 if has_collapsed else state.max_growth
    max_groups = (1 + damping * max_growth) * max(float(state.n_groups), _MIN_GROUPS_TO_GROW_FROM)
    if n_groups > max_groups:
        shift = brentq(lambda trial: n_groups_after(trial) - max_groups, _SHIFT_BRACKET, 0)
        shift = max(shift, _MIN_SHIFT)
        odds = odds * np.exp(shift)
        n_groups = n_groups_after(shift)
    return TaskSpecificState(estimates, np.array(n_groups), max_growth), odds
