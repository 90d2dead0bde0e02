"""Whether the chains agree. The R-hat of a weight that is nearly always zero would say little."""

from typing import NamedTuple

import numpy as np

from ..._results.fit import largest_r_hat
from . import tuning
from .sweep import Sampler
from .trace import Trace


def _halves(n_draws: int) -> list[slice]:
    return [slice(n_draws // 2), slice(n_draws // 2, n_draws)]


def _of_scalar(values: np.ndarray, resolution: float = 0.0) -> float:
    """A count that hardly varies is first blurred by its resolution."""
    blur = resolution * np.resize([1, -1], values.shape[1])
    return largest_r_hat(values + blur)


def _of_fits(sampler: Sampler, trace: Trace) -> float:
    """The largest over the tasks, with the variances of the fits summed over the rows. No
    library takes it from sums of squares.
    """

    def squares(weights: np.ndarray) -> np.ndarray:
        parts = np.hsplit(weights, [len(sampler.updates.features.group)])
        return np.asarray(sampler.data.fits(*parts).squares())

    n_chains, n_draws = trace.dense.n_active.shape
    pieces = [(chain, half) for chain in range(n_chains) for half in _halves(n_draws)]
    means = [trace.weights.mean_of(*piece) for piece in pieces]
    mean_squares = [trace.dense.fit_squares[piece].mean(0) for piece in pieces]
    within = np.mean(mean_squares, axis=0) - np.mean([squares(mean) for mean in means], axis=0)
    centre = np.mean(means, axis=0)
    between = sum(squares(mean - centre) for mean in means) / (len(means) - 1)
    return float(np.sqrt(1 + between / np.maximum(within, 1e-300)).max())


class Verdict(NamedTuple):
    faults: list[str]  # each check that fails, in words
    is_hopeless: bool  # whether a few times as many draws would not mend them


def judge(sampler: Sampler, trace: Trace) -> Verdict:
    r_hats = {
        "the log-likelihood": _of_scalar(trace.dense.log_likelihood),
        "the fitted values": _of_fits(sampler, trace),
    }
    if has_point_mass := sampler.hierarchy.has_point_mass:
        r_hats["the number of active groups"] = _of_scalar(trace.dense.n_active, resolution=0.5)
    faults = [
        f"R-hat is {r_hat:.3g} for {name}"
        for name, r_hat in r_hats.items()
        if not r_hat <= tuning.LARGEST_R_HAT
    ]
    if has_point_mass and len(by_chain := trace.inclusion_by_chain()) > 1:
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
