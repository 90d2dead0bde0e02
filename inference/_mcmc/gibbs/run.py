"""Running the chains until they agree."""

import itertools
from collections.abc import Iterator

import numpy as np

from ..._data.problem import Problem
from ..._helpers.memory import can_hold, require_memory
from ..._numerics.backend import JAX
from ..._numerics.loop import progress_bar
from ..._posterior import Posterior
from . import latent, tuning
from .convergence import judge
from .result import to_posterior
from .sweep import Guess, Sampler
from .trace import Kept, keep, stacked


def plan(problem: Problem, chains: int, draws: int | None) -> list[int]:
    """The numbers of draws at which to judge the chains, as far as memory could hold them.

    What the sampler cannot do at all is refused here, at once.
    """
    reason = latent.refusal(problem.source, problem.hierarchy.noise == "correlated")
    if reason and not problem.is_complete:
        raise ValueError(f"fit_gibbs {reason}. fit_ep can fit these data.")
    n_features, n_tasks = len(problem.layout.order), problem.n_tasks
    of_noise = n_tasks if problem.hierarchy.noise == "correlated" else 1
    per_draw = n_tasks * (2 * of_noise + 2 * problem.hierarchy.rank)
    if not problem.hierarchy.has_point_mass:
        per_draw += 4 * n_tasks * n_features
    lengths = tuning.DRAWS if draws is None else (draws,)
    floats = [2 * n_features**2 + chains * length * per_draw for length in lengths]
    require_memory(
        floats[0],
        f"Sampling {n_features:,} features and {n_tasks:,} tasks",
        "Use fit_ep, or sample one region of the features at a time.",
    )
    return [n for n, needed in zip(lengths, floats, strict=True) if can_hold(needed)]


def run(
    problem: Problem,
    guess: Guess,
    *,
    chains: int,
    warmup: int,
    lengths: list[int],
    seed: int,
    progress: bool,
) -> Posterior:
    """Every other chain starts from the guess, and the rest from nothing."""
    with JAX.running(problem.n_axes):
        sampler = Sampler.of(problem, guess)
    with JAX.running(0), progress_bar("Gibbs" * progress, chains * (warmup + lengths[0])) as bar:

        def after_warmup(number: int, rng: np.random.Generator) -> Iterator[Kept]:
            draw = sampler.start(from_guess=number % 2 == 0)
            for sweep in itertools.count():
                draw = sampler.sweep(rng, draw, is_plain=sweep < tuning.PLAIN_SHARE * warmup)
                bar.update()
                if sweep >= warmup:
                    yield keep(sampler, draw)

        running = [
            after_warmup(*pair) for pair in enumerate(np.random.default_rng(seed).spawn(chains))
        ]
        kept: list[list[Kept]] = [[] for _ in running]
        for length in lengths:
            bar.total = chains * (warmup + length)
            for chain, own in zip(running, kept, strict=True):
                own += itertools.islice(chain, length - len(own))
            trace = stacked(sampler, kept)
            faults, is_hopeless = judge(sampler, trace)
            if is_hopeless or not faults:
                break
    return to_posterior(problem, sampler, trace, faults)
