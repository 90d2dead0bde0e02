"""This module has the NumPyro distribution of binomial targets, which can hold their own trials."""

from collections.abc import Callable
from typing import Any

from numpyro.distributions import BinomialLogits, constraints

from .._arrays import Array


class BinomialTargets(BinomialLogits):
    """This draws counts of successes, and leaves their probability to the likelihood."""

    pytree_aux_fields = ("log_prob_of",)

    def __init__(
        self, log_odds: Array, trials: Array, log_prob_of: Callable[[Array, Array, Array], Array]
    ):
        self.log_prob_of = log_prob_of
        super().__init__(log_odds, trials)

    @property
    def support(self) -> Any:
        return constraints.nonnegative

    def log_prob(self, value: Any) -> Any:
        return self.log_prob_of(value, self.logits, self.total_count)
