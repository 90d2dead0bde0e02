"""This module learns the prior of the task-specific effects, for EP and VI.

A group with the prior weight w has such an effect with the odds ηw. The effect then has one of a
few rates, with the proportions π, and one of a few variances v, which together form the *slab*. The
slab is log-normal around a median. η, π and that median are moved to their posterior mode by the EM
algorithm, on the scales of ln η, ln π and ln v.
"""

from typing import NamedTuple

import numpy as np

from ...models._constants import TASK_RATE_CONCENTRATION
from ...models._hierarchy import Hierarchy
from ...models._hyperparameters import Hyperprior
from .variance_prior import log_normal_log_masses

# The slab has this many points.
_N_POINTS = 6
# In ln v, the slab reaches this far below its lowest median, and this far above its highest.
_MARGIN_BELOW = 1.5
_MARGIN_ABOVE = 0.5

# One step of the EM algorithm moves ln η by at most this.
_MAX_LOG_ODDS_STEP = 1.0
# This keeps a marginal likelihood that has underflowed from being divided by.
_TINY = 1e-300


class TaskSpecificEstimates(NamedTuple):
    """These are the hyperparameters of the task-specific effects."""

    log_odds: np.ndarray  # ln η
    log_median: np.ndarray  # of v
    proportions: np.ndarray  # π, (rates,)


class TaskSpecificPrior(NamedTuple):
    """These are the parts of that prior which stay fixed during a fit."""

    rates: np.ndarray
    log_variances: np.ndarray  # of the slab's points
    odds_hyperprior: Hyperprior
    median_hyperprior: Hyperprior
    is_allowed: np.ndarray | bool = True  # whether each group can have one, (Q,) in solver order

    @classmethod
    def of(cls, hierarchy: Hierarchy) -> "TaskSpecificPrior":
        """Lay out the slab, across the range that the hyperprior of its median allows."""
        odds_hyperprior, median_hyperprior = hierarchy.task_specific_hyperpriors
        log_variances = np.linspace(
            median_hyperprior.low - _MARGIN_BELOW, median_hyperprior.high + _MARGIN_ABOVE, _N_POINTS
        )
        is_allowed = hierarchy.can_be_task_specific[hierarchy.layout.group_order]
        return cls(
            hierarchy.task_rates, log_variances, odds_hyperprior, median_hyperprior, is_allowed
        )

    @property
    def variances(self) -> np.ndarray:
        """Give the variances v of the slab's points."""
        return np.exp(self.log_variances)

    def start(self) -> TaskSpecificEstimates:
        """Give the mode of the hyperpriors."""
        median = self.median_hyperprior
        return TaskSpecificEstimates(
            log_odds=np.array(self.odds_hyperprior.centre),
            log_median=np.array(np.clip(median.centre, median.low, median.high)),
            proportions=np.full(len(self.rates), 1 / len(self.rates)),
        )

    def _slab_masses(self, estimates: TaskSpecificEstimates) -> np.ndarray:
        return np.exp(log_normal_log_masses(self.log_variances, estimates.log_median))

    def odds(self, estimates: TaskSpecificEstimates) -> np.ndarray:
        """Give the odds of each rate and variance for a prior weight of 1, (rates, points)."""
        masses = np.outer(estimates.proportions, self._slab_masses(estimates))
        return np.exp(estimates.log_odds) * masses

    def log_hyperprior(self, estimates: TaskSpecificEstimates) -> float:
        """Give the log density of the hyperpriors, up to a constant."""
        return float(
            self.odds_hyperprior.log_density(estimates.log_odds)
            + self.median_hyperprior.log_density(estimates.log_median)
            + TASK_RATE_CONCENTRATION * np.log(estimates.proportions).sum()
        )

    def _maximization_step(
        self, old: TaskSpecificEstimates, counts: np.ndarray, prior_weights: np.ndarray
    ) -> TaskSpecificEstimates:
        """Move the hyperparameters towards their mode, given the counts of effects.

        ``counts`` is (rates, points). π has a closed form. The other two take a Newton step, in
        which the slab's variance in ln v counts as 1.
        """
        n_effects = counts.sum()
        rate_counts = counts.sum(1) + TASK_RATE_CONCENTRATION

        odds = np.exp(old.log_odds) * prior_weights
        probabilities = odds / (1 + odds)
        log_odds_step = _newton_step(
            self.odds_hyperprior,
            old.log_odds,
            score=n_effects - probabilities.sum(),
            information=probabilities @ (1 - probabilities),
        )
        log_odds = old.log_odds + np.clip(log_odds_step, -_MAX_LOG_ODDS_STEP, _MAX_LOG_ODDS_STEP)

        surplus = counts.sum(0) - n_effects * self._slab_masses(old)
        log_median = old.log_median + _newton_step(
            self.median_hyperprior,
            old.log_median,
            score=surplus @ self.log_variances,
            information=n_effects,
        )
        return TaskSpecificEstimates(log_odds, log_median, rate_counts / rate_counts.sum())

    def update(
        self,
        estimates: TaskSpecificEstimates,
        specific_factors: np.ndarray,
        shared_factors: np.ndarray,
        prior_weights: np.ndarray,
        *,
        step: float,
        n_em_steps: int = 5,
        n_excluded: int = 0,
    ) -> TaskSpecificEstimates:
        """Move the hyperparameters the proportion ``step`` of the way that a few EM steps go.

        ``specific_factors`` are the groups' Bayes factors, (rates, points, Q). ``shared_factors``
        are those under the shared prior, (Q,), in the same unit for each group. ``prior_weights``
        broadcasts to (Q,). A further ``n_excluded`` groups are known to have no such effect.
        """
        n_groups = len(shared_factors)
        prior_weights = prior_weights * self.is_allowed
        weighted_factors = (specific_factors * prior_weights).reshape(-1, n_groups)
        all_weights = np.append(np.broadcast_to(prior_weights, n_groups), np.ones(n_excluded))

        new = estimates
        for _ in range(n_em_steps):
            odds = self.odds(new)
            marginals = shared_factors + odds.ravel() @ weighted_factors + _TINY
            counts = odds * (weighted_factors @ (1 / marginals)).reshape(odds.shape)
            new = self._maximization_step(new, counts, all_weights)
        pairs = zip(estimates, new, strict=True)
        return TaskSpecificEstimates(*(np.asarray(old + step * (end - old)) for old, end in pairs))


def _newton_step(
    hyperprior: Hyperprior, value: np.ndarray, *, score: float, information: float
) -> np.ndarray:
    """Give the Newton step up a log-likelihood plus a hyperprior, within the latter's bounds."""
    prior_precision = hyperprior.std**-2
    posterior_score = score - prior_precision * (value - hyperprior.centre)
    step = posterior_score / (information + prior_precision)
    return np.clip(step, hyperprior.low - value, hyperprior.high - value)
