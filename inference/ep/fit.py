"""Iterate EP to a fixed point, and restart it once if that is poor, within one budget."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from ...models._arrays import Scalar
from ...models._model import Model
from ..data.problem import Problem, make_problem
from ..data.source import Source
from ..numerics import backend as backends
from ..numerics.backend import JAX, NUMPY, Backend, to_host
from ..posterior.building import Marginals
from ..progress import progress_bar
from ..status import Reason, Run
from . import tuning
from .forward_selection import selected_squares
from .iteration import Iterate, Iteration, allowed_shortcuts
from .remedies import average, missed_squares

_ROUNDING_ERROR = float(np.finfo(np.float32).eps) ** 0.5


class Result(NamedTuple):
    last: Iterate  # the one that changed least, on the host
    reason: Reason
    averaged: Marginals | None = None  # if the iterates oscillate; ``last`` then has their means
    was_restart_cut_short: bool = False
    runs: tuple[Run, ...] = ()

    @property
    def n_iter(self) -> int:
        return sum(run.n_iter for run in self.runs)


def make_ep_problem(model: Model, source: Source) -> Problem:
    """Sites are per weight, so EP needs duplicate columns tied, and groups orthogonal."""
    return make_problem(model, source, tie_duplicates=True, orthogonal_groups=True)


def choose_backend(name: str, problem: Problem) -> Backend:
    """NumPy makes dozens of passes over the labels in each iteration, which JAX fuses."""
    if name != "auto":
        return JAX if name == "jax" else NUMPY
    n_rows, n_features = problem.source.summary.n_rows, len(problem.layout.order)
    n_cells = n_rows * (~problem.hierarchy.likelihoods.is_conjugate).sum()
    is_large = backends.repays_compiling(n_cells) or backends.repays_gpu(n_rows, n_features)
    return JAX if is_large else NUMPY


class _Run:
    """It counts every iteration, and stops when they are used up."""

    def __init__(self, iteration: Iteration, max_iter: int, tol: float, bar: tqdm):
        self.iteration, self.max_iter, self.tol, self.bar = iteration, max_iter, tol, bar
        self.n_iter = 0

    def iterates(self, damping: float, added: Scalar) -> Iterator[Iterate]:
        """From a ridge fit, until one diverges. They are damped more once the changes grow.

        After wider sites the first few have no task-specific effects, which would take up a shared
        one before its prior had been learnt.
        """
        iteration, changes = self.iteration, list[float]()
        allowed = functools.partial(
            allowed_shortcuts, iteration.problem, iteration.backend, self.tol
        )
        state, spectrum = iteration.start(damping, added, allowed(None, None))
        shortcuts = allowed(None, spectrum)
        first = dataclasses.replace(iteration, slab=None) if np.any(added) else iteration
        while self.n_iter < self.max_iter:
            is_judged = len(changes) + 1 >= tuning.FEWEST_ITERATIONS
            self.n_iter += 1
            self.bar.update()
            try:
                latest = (iteration if is_judged else first).step(state, damping, shortcuts)
            except np.linalg.LinAlgError:  # NumPy's way of giving the NaN that JAX gives
                return
            changes.append(latest.change)
            judged = changes[tuning.FEWEST_ITERATIONS - 1 :]
            if not latest.change < (tuning.DIVERGED if judged else np.inf):
                return
            if judged and latest.change > max(min(judged), _ROUNDING_ERROR):
                damping = min(damping, tuning.STALLED_DAMPING)
            shortcuts = allowed(
                latest, latest.linear.solution.spectrum if latest.is_scale_held else None
            )
            state = latest.state
            yield latest

    def settle(self, added: Scalar, rival: Iterate | None = None) -> Result | None:
        """Iterate until an iterate converges, or the mean of oscillating ones is. After a
        divergence, start again with half the damping factor.

        Give up early on a fit that does not predict better than its ``rival``.
        """
        best, damping = None, tuning.DAMPING
        while self.n_iter < self.max_iter:
            iterates, last_progress, goal = self.iterates(damping, added), 0, np.inf
            length = tuning.PATIENCE
            for count, latest in enumerate(iterates, 1):
                is_judged = count >= tuning.FEWEST_ITERATIONS
                if best is None or self.n_iter <= tuning.FEWEST_ITERATIONS:
                    best = latest
                best = latest if is_judged and latest.change < best.change else best
                if rival and count == tuning.PATIENCE and not self.is_better(latest, rival):
                    return None
                if is_judged and latest.change < self.tol:
                    return Result(to_host(latest), Reason.CONVERGED)
                if latest.change < goal or not is_judged:
                    last_progress, goal = count, latest.change / 2
                if count >= last_progress + 2 * tuning.PATIENCE:
                    if found := average(self.iteration, to_host(best), iterates, length, self.tol):
                        return Result(found[0], Reason.AVERAGED, averaged=found[1])
                    length += tuning.PATIENCE
            damping /= 2
        return best and Result(to_host(best), Reason.OUT_OF_ITERATIONS)

    def is_better(self, new: Iterate, old: Iterate) -> bool:
        """By the Gaussian tasks' leave-one-out errors."""
        after, before = (self.iteration.residuals(to_host(it)).held_out for it in (new, old))
        return bool(np.log(after / before).sum() < 0)


def run(
    problem: Problem, backend: Backend, max_iter: int, tol: float, progress: bool
) -> tuple[Iteration, Result]:
    """Iterate EP until it converges, or has used up ``max_iter`` iterations.

    A fit that has settled on a poor fixed point starts once more, from wider sites.
    """
    # On NumPy the P×P products go to BLAS too, where JAX does them on threads of its own.
    size = problem.n_axes if backend.is_compiled else max(problem.n_axes, problem.n_tasks)
    with backend.running(size), progress_bar("EP" * progress) as bar:
        counted = _Run(iteration := Iteration.of(problem, backend), max_iter, tol, bar)
        if (result := counted.settle(selected_squares(problem))) is None:
            raise FloatingPointError(
                "EP produced no finite iterate. Check that fixed hyperparameters suit the scale of "
                "the data, or leave standardize=True."
            )
        runs = [Run("EP", counted.n_iter, result.reason)]
        has_settled = result.reason != Reason.OUT_OF_ITERATIONS
        if has_settled and (squares := missed_squares(iteration, result.last)) is not None:
            wider = counted.settle(squares, rival=result.last)
            if wider and counted.is_better(wider.last, result.last):
                result = wider
                reason = wider.reason
            elif counted.n_iter == max_iter:  # there was no time to tell which is better
                reason = Reason.OUT_OF_ITERATIONS
                result = result._replace(reason=reason, was_restart_cut_short=True)
            else:
                reason = Reason.ABANDONED
            runs.append(Run("EP, from a wider start", counted.n_iter - runs[0].n_iter, reason))
    return iteration, result._replace(runs=tuple(runs))
