"""This module judges whether the chains agree.

It does not use the R-hat of each weight, which says little for a weight that is nearly always zero.
"""

from typing import NamedTuple

import numpy as np

from ..diagnostics.r_hat import largest_r_hat
from . import tuning
from .sampler import Sampler
from .trace import Trace

# A count that hardly varies could have a large R-hat from a single draw. So this is added to it and
# subtracted from it in alternate draws, which blurs it by its resolution.
_COUNT_BLUR = 0.5
# A variance within the chains is floored here, so that fitted values that never vary give no NaN.
_MIN_VARIANCE = 1e-300


class Verdict(NamedTuple):
    """This is the result of the checks on the chains."""

    faults: list[str]  # a description of each check that fails
    is_hopeless: bool  # whether a few times as many draws would not mend the faults


def _count_r_hat(counts: np.ndarray) -> float:
    """Give the split R-hat of a count, (chain, draw)."""
    blur = np.resize([_COUNT_BLUR, -_COUNT_BLUR], counts.shape[1])
    return largest_r_hat(counts + blur)


def _fitted_values_r_hat(sampler: Sampler, trace: Trace) -> float:
    """Give the largest split R-hat of any task's fitted values.

    The variances within and between the half chains are each summed over the rows. They come from
    sums of squares, since the fitted values are not stored, and no library takes R-hat from those.
    """

    def fit_squares(weights: np.ndarray) -> np.ndarray:
        return np.asarray(sampler.data.fits(*sampler.split(weights)).squares())

    n_chains, n_draws = trace.dense.n_active.shape
    halves = [slice(n_draws // 2), slice(n_draws // 2, n_draws)]
    half_chains = [(chain, half) for chain in range(n_chains) for half in halves]
    means = [trace.mean_weights(chain, half) for chain, half in half_chains]

    mean_squares = [trace.dense.fit_squares[chain, half].mean(0) for chain, half in half_chains]
    squared_means = [fit_squares(mean) for mean in means]
    within = np.mean(mean_squares, axis=0) - np.mean(squared_means, axis=0)
    grand_mean = np.mean(means, axis=0)
    between = sum(fit_squares(mean - grand_mean) for mean in means) / (len(means) - 1)
    return float(np.sqrt(1 + between / np.maximum(within, _MIN_VARIANCE)).max())


def _inclusion_faults(sampler: Sampler, trace: Trace) -> list[str]:
    """Describe the inclusion probability on which the chains differ most, if that is too much."""
    by_chain = trace.inclusion_by_chain()
    n_chains = len(by_chain)
    if n_chains == 1:
        return []
    standard_errors = by_chain.std(0, ddof=1) / np.sqrt(n_chains)
    worst = standard_errors.argmax()
    if standard_errors[worst] <= tuning.MAX_PIP_ERROR:
        return []
    layout = sampler.hierarchy.layout
    name = layout.names[layout.group_order[worst]]
    return [
        f"the inclusion probability of {name!r} runs from {by_chain[:, worst].min():.2f} to "
        f"{by_chain[:, worst].max():.2f} between the chains"
    ]


def judge(sampler: Sampler, trace: Trace, n_draws: int) -> Verdict:
    """Check the chains, each of which has made this many draws before any thinning."""
    has_point_mass = sampler.hierarchy.has_point_mass
    r_hats = {
        "the log-likelihood": largest_r_hat(trace.dense.log_likelihood),
        "the fitted values": _fitted_values_r_hat(sampler, trace),
    }
    if has_point_mass:
        r_hats["the number of active groups"] = _count_r_hat(trace.dense.n_active)

    faults = [
        f"R-hat is {r_hat:.3g} for {quantity}"
        for quantity, r_hat in r_hats.items()
        if np.isnan(r_hat) or r_hat > tuning.MAX_R_HAT
    ]
    if has_point_mass:
        faults += _inclusion_faults(sampler, trace)
    may_give_up = n_draws >= tuning.MIN_DRAWS_TO_GIVE_UP
    return Verdict(faults, is_hopeless=may_give_up and max(r_hats.values()) > tuning.HOPELESS_R_HAT)
