"""When an ascent ends, and what it then has to say."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..data.problem import Problem
from ..progress import progress_bar
from ..refusals import Options
from ..status import Reason, Run, Status

_WINDOW = 10
_HOPELESS_WINDOWS = 30
"""An ascent gives up if it would take this many windows, at its present pace, to reach a rival."""


class Outcome[State](NamedTuple):
    state: State
    history: list[float]  # the ELBO after each sweep; ``state`` is where it was highest
    reason: Reason

    @property
    def elbo(self) -> float:
        return max(self.history)

    def as_run(self, guide: str, start: str) -> Run:
        return Run(f"VI, guide {guide}, start {start}", len(self.history), self.reason)


class Stopping(NamedTuple):
    max_iter: int
    least_rise: float  # of the ELBO over a window of sweeps
    label: str | None  # of the progress bar
    rival: float = -np.inf  # the ELBO of another fit

    @classmethod
    def of(cls, problem: Problem, max_iter: int, tol: float, progress: bool) -> "Stopping":
        """``tol`` is per sweep, per target and weight."""
        size = problem.n_tasks * float(problem.data.total + len(problem.layout.order))
        return cls(max_iter, _WINDOW * tol * size, "VI" if progress else None)

    def _verdict(self, bounds: list[float]) -> Reason | None:
        if not np.isfinite(bounds[-1]):
            return Reason.DIVERGED
        if len(bounds) <= _WINDOW:
            return None
        if (rise := np.ptp(bounds[-1 - _WINDOW :])) < self.least_rise:
            return Reason.CONVERGED
        is_hopeless = self.rival - max(bounds) > _HOPELESS_WINDOWS * rise
        return Reason.ABANDONED if is_hopeless else None

    def iterate[State](
        self, step: Callable[[State], tuple[State, float]], state: State
    ) -> Outcome[State]:
        """A long run shows its ELBO."""
        history: list[float] = []
        with progress_bar(self.label) as bar:
            for _ in range(self.max_iter):
                state, elbo = step(state)
                history.append(elbo)
                bar.set_postfix_str(f"ELBO {elbo:.6g}", refresh=False)
                bar.update()
                if reason := self._verdict(history):
                    return Outcome(state, history, reason)
        return Outcome(state, history, Reason.OUT_OF_ITERATIONS)


def best_of[State](outcomes: list[Outcome[State]]) -> Outcome[State]:
    if not (finite := [outcome for outcome in outcomes if outcome.reason != Reason.DIVERGED]):
        raise FloatingPointError(
            "The ELBO is not finite. Check that fixed hyperparameters suit the scale of the data, "
            "or leave standardize=True."
        )
    return max(finite, key=lambda outcome: outcome.elbo)


def starts_of(options: Options) -> tuple[str, ...]:
    """List the starts that the option ``start`` asks for."""
    return ("uniform", "ard") if options["start"] == "both" else (options["start"],)


def status_of(best: Outcome, runs: tuple[Run, ...]) -> Status:
    """Give the status of a fit that made these runs, and reports the best of them."""
    n_sweeps = len(best.history)
    if best.reason == Reason.CONVERGED:
        message = None
    elif best.reason == Reason.STALLED:
        message = (
            f"VI did not converge: it stalled after {n_sweeps} sweeps, as even its shortest steps "
            "failed. Check that fixed hyperparameters suit the scale of the data, or use another "
            "guide or method."
        )
    else:
        message = (
            f"VI did not converge in {n_sweeps} sweeps: the ELBO was still rising. Raise max_iter."
        )
    return Status.of_runs(best.reason, runs, message)
