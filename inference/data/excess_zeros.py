"""This module tests whether counts have more zeros than a negative binomial can give."""

import numpy as np

from ...models.likelihoods import NegativeBinomial, ZeroInflated

# Both models are maximised over these dispersions, and one over these probabilities too.
_DISPERSIONS = np.geomspace(0.01, 30, 16)
_ZERO_PROBABILITIES = np.linspace(0.05, 0.85, 9)
# The zeros are in excess if the log-likelihood ratio is over this, plus ln of the number of tasks.
_MIN_LOG_LIKELIHOOD_RATIO = 6.0


def has_excess_zeros(counts: np.ndarray, log_means: np.ndarray) -> np.ndarray:
    """Compare the two likelihoods at these means, n×P, and mark the tasks that need the zeros."""
    no_noise = np.ones(())
    is_zero = counts == 0

    def best_log_likelihood(zero_probability: float) -> np.ndarray:
        likelihoods = [
            ZeroInflated(dispersion=dispersion, zero_probability=zero_probability)
            if zero_probability
            else NegativeBinomial(dispersion=dispersion)
            for dispersion in _DISPERSIONS
        ]
        with np.errstate(invalid="ignore"):  # A missing count is NaN.
            totals = [
                np.nansum(each._log_prob(counts, log_means, no_noise), 0) for each in likelihoods
            ]
        return np.max(totals, axis=0)

    possible = _ZERO_PROBABILITIES[
        is_zero.sum(0).max() >= _ZERO_PROBABILITIES * (~np.isnan(counts)).sum(0).min()
    ]
    if not len(possible):
        return np.zeros(counts.shape[1], bool)
    ratios = np.max([best_log_likelihood(p) for p in possible], axis=0) - best_log_likelihood(0)
    return ratios > _MIN_LOG_LIKELIHOOD_RATIO + np.log(counts.shape[1])
