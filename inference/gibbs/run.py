"""Run the chains until they agree."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..data.problem import Problem
from ..memory import can_hold, require_memory
from ..numerics.backend import NUMPY
from ..posterior.building import MethodResult
from ..posterior.fit import InitialValues, largest_r_hat
from ..progress import progress_bar
from ..refusals import Options
from . import tuning
from .result import Kept, Trace, keep, stacked, to_fit
from .sweep import Draw, Sampler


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
    means = [trace.mean_of(*piece) for piece in pieces]
    mean_squares = [trace.dense.fit_squares[piece].mean(0) for piece in pieces]
    within = np.mean(mean_squares, axis=0) - np.mean([squares(mean) for mean in means], axis=0)
    centre = np.mean(means, axis=0)
    between = sum(squares(mean - centre) for mean in means) / (len(means) - 1)
    return float(np.sqrt(1 + between / np.maximum(within, 1e-300)).max())


class Verdict(NamedTuple):
    faults: list[str]  # each check that fails, in words
    is_hopeless: bool  # whether a few times as many draws would not mend them


def judge(sampler: Sampler, trace: Trace, length: int) -> Verdict:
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
    return Verdict(faults, length >= n_draws and max(r_hats.values()) > least)


def _stride(problem: Problem, chains: int, length: int) -> int:
    """Every so many draws are kept, when the sampler chooses their number: a power of two."""
    floats = chains * problem.n_tasks * len(problem.layout.order) * problem.hierarchy.has_background
    most = max(tuning.KEPT_FLOATS / max(floats, 1), tuning.FEWEST_KEPT)
    return 2 ** max(math.ceil(math.log2(length / most)), 0)


def plan(problem: Problem, chains: int, draws: int | None) -> list[int]:
    """The numbers of draws at which to judge the chains, as far as memory could hold them.

    It raises ``MemoryError`` if even the first is too many.
    """
    instead = "fit_ep" + ", without the background," * problem.hierarchy.has_background
    n_features, n_tasks = len(problem.layout.order), problem.n_tasks
    of_noise = n_tasks if problem.hierarchy.noise == "correlated" else 1
    per_draw = n_tasks * (2 * of_noise + 2 * problem.hierarchy.rank)
    if not problem.hierarchy.has_point_mass:
        per_draw += 4 * n_tasks * n_features
    per_draw += 3 * n_tasks * n_features * problem.hierarchy.has_background
    lengths = tuning.DRAWS if draws is None else (draws,)
    kept = [n // _stride(problem, chains, n) for n in lengths] if draws is None else lengths
    floats = [3 * problem.n_axes * n_features + chains * n * per_draw for n in kept]
    require_memory(
        floats[0],
        f"Sampling {n_features:,} features and {n_tasks:,} tasks",
        f"Use {instead} or sample one region of the features at a time.",
    )
    return [n for n, needed in zip(lengths, floats, strict=True) if can_hold(needed)]


def run(problem: Problem, guess: InitialValues, options: Options) -> MethodResult:
    """Every other chain starts from the guess, and the rest from nothing."""
    chains, warmup = options["chains"], options["warmup"]
    lengths = plan(problem, chains, options["draws"])
    with NUMPY.running(problem.n_axes):
        sampler = Sampler.of(problem, guess)
    with (
        NUMPY.running(0),
        progress_bar("Gibbs" * options["progress"], chains * (warmup + lengths[0])) as bar,
    ):

        def after_warmup(number: int, rng: np.random.Generator) -> Iterator[Draw]:
            draw = sampler.start(from_guess=number % 2 == 0)
            for sweep in itertools.count():
                draw = sampler.sweep(rng, draw, is_plain=sweep < tuning.PLAIN_PROPORTION * warmup)
                bar.update()
                if sweep >= warmup:
                    yield draw

        rngs = np.random.default_rng(options["seed"]).spawn(chains)
        running = [after_warmup(*pair) for pair in enumerate(rngs)]
        kept: list[dict[int, Kept]] = [{} for _ in running]
        for done, length in itertools.pairwise([0, *lengths]):
            bar.total = chains * (warmup + length)
            stride = _stride(problem, chains, length) if len(lengths) > 1 else 1
            for c, chain in enumerate(running):
                kept[c] = {t: own for t, own in kept[c].items() if t % stride == 0}
                for t, draw in zip(range(done, length), chain, strict=False):
                    if t % stride == 0:
                        kept[c][t] = keep(rngs[c], sampler, draw)
            trace = stacked(sampler, [list(own.values()) for own in kept])
            faults, is_hopeless = judge(sampler, trace, length)
            if is_hopeless or not faults:
                break
    del kept
    fit = to_fit(problem, sampler, trace, faults, length, chose_length=len(lengths) > 1)
    return MethodResult(problem, fit)
