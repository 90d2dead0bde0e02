"""Testing whether true values rank uniformly among posterior draws, as under an exact method.

A *rank* is the number of draws below the truth. The weights of one simulation share their data and
their hyperparameters, so their ranks are dependent. Only the simulations are independent.
"""

from typing import NamedTuple

import numpy as np
from scipy import stats

# The truth is ranked among this many draws, so that it has one of 100 ranks.
N_RANKED_DRAWS = 99
# An interval leaves out this many ranks at each end, and so should cover 90%.
_RANKS_IN_TAIL = 5
# An exact method fails the test of uniformity with about this probability.
SIGNIFICANCE_LEVEL = 0.01

# Each of these is a function of the rank, given by its value at every rank.
_ALL_RANKS = np.arange(N_RANKED_DRAWS + 1)
_FROM_MIDDLE = _ALL_RANKS - N_RANKED_DRAWS / 2
_IS_OUTSIDE = np.minimum(_ALL_RANKS, _ALL_RANKS[::-1]) < _RANKS_IN_TAIL


class RankTest(NamedTuple):
    """This is what the ranks say of one method."""

    coverage: float  # of the central 90% intervals
    standard_error: float  # of the coverage
    p_value: float
    verdict: str


def ranks_among(truth: np.ndarray, draws: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Rank each true value among evenly thinned draws, (draws, ...).

    Ties, such as the zeros of a spike and slab, are broken at random.
    """
    thinned = draws[np.arange(N_RANKED_DRAWS) * len(draws) // N_RANKED_DRAWS]
    n_tied = (thinned == truth).sum(0)
    return (thinned < truth).sum(0) + rng.integers(n_tied + 1)


class _Departure(NamedTuple):
    """This is how far the mean of a function of the ranks is above its mean for uniform ranks."""

    size: float
    standard_error: float
    p_value: float


def _departure(ranks: np.ndarray, value_by_rank: np.ndarray) -> _Departure:
    """Average a function of the ranks within each simulation, and make a t-test of the averages.

    A few simulations can be alike by chance. So their variance counts as at least what independent
    weights would give.
    """
    n_simulations, n_weights = ranks.shape
    averages = value_by_rank[ranks].mean(1)
    variance = max(averages.var(ddof=1), value_by_rank.var() / n_weights)
    standard_error = np.sqrt(variance / n_simulations)
    size = averages.mean() - value_by_rank.mean()
    p_value = 2 * stats.t.sf(abs(size) / standard_error, df=n_simulations - 1)
    return _Departure(size, standard_error, p_value)


def judge_ranks(ranks: np.ndarray) -> RankTest:
    """Test ranks, (simulations, weights), for a shift, a wrong spread and wrong tails.

    The p-value is the smallest of the three, with Bonferroni's correction.
    """
    shift = _departure(ranks, _FROM_MIDDLE)
    spread = _departure(ranks, _FROM_MIDDLE**2)
    tails = _departure(ranks, _IS_OUTSIDE)
    departures = (shift, spread, tails)
    clearest = min(departures, key=lambda departure: departure.p_value)
    p_value = min(len(departures) * clearest.p_value, 1.0)

    if p_value >= SIGNIFICANCE_LEVEL:
        verdict = "calibrated"
    elif clearest is shift:
        verdict = "biased low" if shift.size > 0 else "biased high"
    else:
        verdict = "overconfident" if clearest.size > 0 else "underconfident"
    coverage = 1 - _IS_OUTSIDE[ranks].mean()
    return RankTest(coverage, tails.standard_error, p_value, verdict)
