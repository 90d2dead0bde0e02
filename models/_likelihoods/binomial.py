"""A binomial target is k successes out of n trials, with a logit link.

A likelihood sees only a target and a noise, so trials that differ between rows travel in those.
An observed target holds them in its fraction, as k + n/2²⁴, which a float holds exactly. For a
target that is yet to be drawn, the noise is the usual number of trials over the row's.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import bdtr, expit, logit

from .._arrays import Array, namespace, softplus, special
from .base import Likelihood
from .integrals import even_nodes
from .quantiles import count_quantile

if TYPE_CHECKING:
    from numpyro.distributions import Distribution

MAX_TRIALS = 2**24 - 1
# This is added to the successes and to the failures, so that their log odds are finite.
_PSEUDOCOUNT = 0.5


def with_trials(successes: np.ndarray, trials: np.ndarray) -> np.ndarray:
    """Put each observation's number of trials into its fraction."""
    return successes + trials / (MAX_TRIALS + 1)


class Binomial(Likelihood):
    """The target counts the successes in some trials, each with the log odds f.

    Parameters
    ----------
    trials
        The number of trials in every row. By default each row has its own, in the model's
        ``exposure``.
    mean_trials
        A fit sets this to the mean of that exposure.
    """

    trials: Any = None
    mean_trials: Any = None

    _allowed_values_description = "whole numbers, from zero to the number of trials"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.trials is not None and not (self.trials >= 1 and self.trials % 1 == 0):
            raise ValueError(f"trials must be a whole number, at least 1; got {self.trials!r}.")

    @property
    def _usual_trials(self) -> float:
        if self.trials is None and self.mean_trials is None:
            raise ValueError(
                "The likelihood binomial needs the number of trials. Name its column in exposure, "
                "or declare likelihoods.Binomial(trials=...)."
            )
        return self.trials or self.mean_trials

    def _trials_at(self, noise: Array) -> Array:
        return namespace(noise).round(self._usual_trials / noise)

    def _successes_and_trials(self, y: Array, noise: Array) -> tuple[Array, Array]:
        return _unpack(y, self._trials_at(noise))

    def distribution(self, f: Array, noise_std: Array) -> "Distribution":
        from .._numpyro.binomial import BinomialTargets

        noise = np.ones(()) * noise_std**2
        return BinomialTargets(f, self._trials_at(noise).astype(int), _target_log_prob)

    def _allows(self, y: np.ndarray) -> np.ndarray:
        return (y >= 0) & (y == np.round(y)) & (y <= (self.trials or MAX_TRIALS))

    def _constant_fit(self, average: Array, variance: Array, count: Array) -> tuple[Array, Array]:
        pseudocount = _PSEUDOCOUNT / count
        proportion = (average + pseudocount) / (
            np.maximum(self._usual_trials, average) + 2 * pseudocount
        )
        return logit(proportion), np.ones_like(average)

    def _rough_predictor(self, y: Array) -> Array:
        successes, trials = self._successes_and_trials(y, np.ones(()))
        return namespace(y).log((successes + _PSEUDOCOUNT) / (trials - successes + _PSEUDOCOUNT))

    def _log_prob(self, y: Array, f: Array, noise: Array) -> Array:
        return _target_log_prob(y, f, self._trials_at(noise))

    def _moments(self, f: Array, noise: Array) -> tuple[Array, Array]:
        probability = special(f).expit(f)
        mean = self._trials_at(noise) * probability
        return mean, mean * (1 - probability)

    def _cdf(self, y: Array, f: Array, noise: Array) -> Array:
        trials = self._trials_at(noise).astype(int)
        return np.where(y < 0, 0.0, bdtr(np.clip(y, 0, trials), trials, expit(f)))

    def _simulate(self, rng: np.random.Generator, f: Array, residual: Array, noise: Array) -> Array:
        return rng.binomial(self._trials_at(noise).astype(int), expit(f)).astype(float)

    def _quantile(self, proportion: float, mean: Array, variance: Array, noise: Array) -> Array:
        """Search the whole numbers for the quantile, starting from the mean."""
        arrays = np.broadcast_arrays(mean, variance, noise)
        n_components, *shape = arrays[0].shape
        mean, variance, noise = (array.reshape(n_components, -1) for array in arrays)

        def mixture_cdf(counts: np.ndarray, observations: np.ndarray) -> np.ndarray:
            nodes, weights = even_nodes(mean[:, observations], variance[:, observations])
            return np.tensordot(weights, self._cdf(counts, nodes, noise[:, observations]), 1).mean(
                0
            )

        initial_values = np.floor(self._moments(mean, noise)[0].mean(0))
        return count_quantile(mixture_cdf, proportion, initial_values).reshape(shape)


def _unpack(y: Array, usual_trials: Array) -> tuple[Array, Array]:
    """Give a target's successes and trials. One without a fraction has the usual trials."""
    xp = namespace(y, usual_trials)
    successes = xp.floor(y)
    own_trials = (y - successes) * (MAX_TRIALS + 1)
    return successes, xp.where(own_trials > 0, own_trials, usual_trials)


def _target_log_prob(y: Array, log_odds: Array, usual_trials: Array) -> Array:
    """Compute the log probability of k successes in n trials."""
    successes, trials = _unpack(y, usual_trials)
    gammaln = special(successes, trials, log_odds).gammaln
    log_ways = gammaln(trials + 1) - gammaln(successes + 1) - gammaln(trials - successes + 1)
    return log_ways + successes * log_odds - trials * softplus(log_odds)
