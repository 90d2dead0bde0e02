"""This module runs the chains until they agree, within the memory that their draws can have."""

import math
from typing import NamedTuple

from ..data.problem import Problem
from ..memory import can_hold, require_memory
from ..numerics.backend import NUMPY
from ..posterior.building import MethodResult
from ..posterior.fit import InitialValues
from ..progress import progress_bar
from ..refusals import Options
from . import tuning
from .chains import Chains
from .convergence import judge
from .result import to_fit
from .sampler import Sampler
from .trace import Trace, stack_draws

# The sampler holds about this many arrays of the size of the rotated features.
_N_COPIES_OF_FEATURES = 3
# Each draw of Ψ and of V is held this many times: as it was stored, and in the trace.
_N_COPIES_OF_COVARIANCES = 2
# If no group is ever off, each weight of a draw takes this many floats, with its index and copies.
_FLOATS_PER_SPARSE_WEIGHT = 4
# Each weight of a draw's background is held as it was stored, in the trace, and in the result.
_FLOATS_PER_BACKGROUND_WEIGHT = 3


def _thinning(problem: Problem, n_chains: int, n_draws: int) -> int:
    """Give the interval between the stored draws, when the sampler chooses how many to make.

    It is a power of two, so that longer chains need only drop some of the draws already stored.
    """
    if not problem.hierarchy.has_background:
        return 1
    weights_per_draw = n_chains * problem.n_tasks * len(problem.layout.order)
    max_stored = max(tuning.MAX_STORED_WEIGHTS / max(weights_per_draw, 1), tuning.MIN_DRAWS_TO_THIN)
    return 2 ** max(math.ceil(math.log2(n_draws / max_stored)), 0)


def _floats_needed(problem: Problem, n_stored_draws: int) -> int:
    """Estimate the memory that the sampler needs, if its chains store this many draws in all."""
    hierarchy = problem.hierarchy
    n_tasks = problem.n_tasks
    n_features = len(problem.layout.order)
    n_noise_columns = n_tasks if hierarchy.noise == "correlated" else 1
    per_draw = _N_COPIES_OF_COVARIANCES * n_tasks * (n_noise_columns + hierarchy.rank)
    if not hierarchy.has_point_mass:
        per_draw += _FLOATS_PER_SPARSE_WEIGHT * n_tasks * n_features
    if hierarchy.has_background:
        per_draw += _FLOATS_PER_BACKGROUND_WEIGHT * n_tasks * n_features
    return _N_COPIES_OF_FEATURES * problem.n_components * n_features + n_stored_draws * per_draw


class Stage(NamedTuple):
    """This is a length of the chains at which they are judged."""

    n_draws: int  # that each chain has made since its warmup
    thinning: int  # One draw in this many is stored.


def plan(problem: Problem, chains: int, draws: int | None) -> list[Stage]:
    """List the lengths at which to judge the chains, as far as memory can hold their draws.

    A number of ``draws`` that the user gives is the only stage, and is never thinned. Raise
    ``MemoryError`` if even the first stage is too large.
    """
    if draws is None:
        stages = [Stage(n, _thinning(problem, chains, n)) for n in tuning.CHAIN_LENGTHS]
    else:
        stages = [Stage(draws, thinning=1)]

    def floats_needed(stage: Stage) -> int:
        return _floats_needed(problem, chains * (stage.n_draws // stage.thinning))

    instead = "fit_ep, without the background," if problem.hierarchy.has_background else "fit_ep"
    require_memory(
        floats_needed(stages[0]),
        f"Sampling {len(problem.layout.order):,} features and {problem.n_tasks:,} tasks",
        f"Use {instead} or sample one region of the features at a time.",
    )
    return [stage for stage in stages if can_hold(floats_needed(stage))]


class _Outcome(NamedTuple):
    """This is where the chains stopped."""

    trace: Trace
    faults: list[str]  # empty if the chains agree
    n_draws: int  # of each chain, before any thinning


def _run_chains(sampler: Sampler, stages: list[Stage], options: Options) -> _Outcome:
    """Extend the chains stage by stage, until they agree or there is no hope that they will."""
    n_chains = options["chains"]
    n_warmup = options["warmup"]
    chains = Chains(sampler, n_chains, n_warmup, options["seed"])

    label = "Gibbs" if options["progress"] else None
    with progress_bar(label, n_chains * (n_warmup + stages[0].n_draws)) as bar:
        for stage in stages:
            bar.total = n_chains * (n_warmup + stage.n_draws)
            trace = stack_draws(sampler, chains.extend_to(stage.n_draws, stage.thinning, bar))
            verdict = judge(sampler, trace, stage.n_draws)
            if not verdict.faults or verdict.is_hopeless:
                break
    return _Outcome(trace, verdict.faults, stage.n_draws)


def run(problem: Problem, initial_values: InitialValues, options: Options) -> MethodResult:
    """Sample the posterior of a problem."""
    stages = plan(problem, options["chains"], options["draws"])
    with NUMPY.running(problem.n_components):
        sampler = Sampler.of(problem, initial_values)
    # Starting and judging the chains needs only small matrices, as does a sweep.
    with NUMPY.running(0):
        trace, faults, n_draws = _run_chains(sampler, stages, options)
    fit = to_fit(problem, sampler, trace, faults, n_draws, chose_length=len(stages) > 1)
    return MethodResult(problem, fit)
