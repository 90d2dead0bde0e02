"""This module has the NumPyro distribution of binomial targets, which can hold their own trials."""

from typing import Any

import jax.numpy as jnp
from numpyro.distributions import BinomialLogits, constraints

from .._likelihoods.binomial import MAX_TRIALS, binomial_log_prob


class BinomialTargets(BinomialLogits):
    """A value with a fraction is k + n/2²⁴, for k successes in n trials."""

    @property
    def support(self) -> Any:
        return constraints.nonnegative

    def log_prob(self, value: Any) -> Any:
        successes = jnp.floor(value)
        own_trials = (value - successes) * (MAX_TRIALS + 1)
        trials = jnp.where(own_trials > 0, own_trials, self.total_count)
        return binomial_log_prob(successes, trials, self.logits)
