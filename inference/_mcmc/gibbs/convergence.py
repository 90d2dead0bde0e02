"""Whether the chains agree. The R-hat of a weight that is nearly always zero would say little."""

from typing import NamedTuple

import numpy as np

from . import tuning
from .sweep import Sampler
from .trace import Trace


def _r_hat(between: np.ndarray, within: np.ndarray) -> float:
    """From the variance of the half-chains' means, and the mean variance within them."""
    return float(np.sqrt(1 + between / np.maximum(within, 1e-300)).max())


def _halves(n_draws: int) -> list[slice]:
    return [slice(n_draws // 2), slice(n_draws // 2, n_draws)]


def _of_scalar(values: np.ndarray, resolution: float = 0.0) -> float:
    halves = [chain[half] for chain in values for half in _halves(len(chain))]
    between = np.var([half.mean() for half in halves], ddof=1)
    return _r_hat(between, np.mean([half.var() for half in halves]) + resolution**2)


def _of_fits(sampler: Sampler, trace: Trace) -> float:
    """The largest over the tasks, with the variances of the fits summed over the rows."""

    def squares(weights: np.ndarray) -> np.ndarray:
        parts = np.hsplit(weights, [len(sampler.updates.features.group)])
        return np.asarray(sampler.data.fits(*parts).squares())

    n_chains, n_draws = trace.dense.n_active.shape
    pieces = [(chain, half) for chain in range(n_chains) for half in _halves(n_draws)]
    means = [trace.weights.mean_of(*piece) for piece in pieces]
    mean_squares = [trace.dense.fit_squares[piece].mean(0) for piece in pieces]
    within = np.mean(mean_squares, axis=0) - np.mean([squares(mean) for mean in means], axis=0)
    centre = np.mean(means, axis=0)
    return _r_hat(sum(squares(mean - centre) for mean in means) / np.array(len(means) - 1), within)


class Verdict(NamedTuple):
    faults: list[str]  # each check that fails, in words
    is_hopeless: bool  # whether a few times as many draws would not mend them


def judge(sampler: Sampler, trace: Trace) -> Verdict:
    r_hats = {
        "the log-likelihood": _of_scalar(trace.dense.log_likelihood),
        "the fitted values": _of_fits(sampler, trace),
    }
    if has_atom := sampler.hierarchy.has_atom:
        r_hats["the number of active groups"] = _of_scalar(trace.dense.n_active, resolution=0.5)
    faults = [
        f"R-hat is {r_hat:.3g} for {name}"
        for name, r_hat in r_hats.items()
        if not r_hat <= tuning.LARGEST_R_HAT
    ]
    if has_atom and len(by_chain := trace.inclusion_by_chain()) > 1:
        errors = by_chain.std(0, ddof=1) / np.sqrt(len(by_chain))
        if errors.max() > tuning.LARGEST_PIP_ERROR:
            layout, worst = sampler.hierarchy.layout, by_chain[:, errors.argmax()]
            name = layout.names[layout.group_order[errors.argmax()]]
            faults.append(
                f"the inclusion probability of {name!r} runs from {worst.min():.2f} to "
                f"{worst.max():.2f} between the chains"
            )
    n_draws, least = tuning.HOPELESS
    return Verdict(faults, trace.weights.n_draws >= n_draws and max(r_hats.values()) > least)
