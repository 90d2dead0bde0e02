"""When an ascent ends, and what it then has to say."""

import enum
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..data.problem import Problem
from ..progress import progress_bar

_WINDOW = 10
_HOPELESS_WINDOWS = 30
"""An ascent gives up if it would take this many windows, at its present pace, to reach a rival."""


class Status(enum.Enum):
    CONVERGED = enum.auto()
    OUT_OF_ITERATIONS = enum.auto()
    STALLED = enum.auto()
    UNSTABLE = enum.auto()


class Outcome[State](NamedTuple):
    state: State
    history: list[float]  # the ELBO after each sweep; ``state`` is where it was highest
    status: Status

    @property
    def elbo(self) -> float:
        return max(self.history)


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

    def _verdict(self, bounds: list[float]) -> Status | None:
        if not np.isfinite(bounds[-1]):
            return Status.UNSTABLE
        if len(bounds) <= _WINDOW:
            return None
        if (rise := np.ptp(bounds[-1 - _WINDOW :])) < self.least_rise:
            return Status.CONVERGED
        is_hopeless = self.rival - max(bounds) > _HOPELESS_WINDOWS * rise
        return Status.OUT_OF_ITERATIONS if is_hopeless else None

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
                if status := self._verdict(history):
                    return Outcome(state, history, status)
        return Outcome(state, history, Status.OUT_OF_ITERATIONS)


def best_of[State](outcomes: list[Outcome[State]]) -> Outcome[State]:
    if not (finite := [outcome for outcome in outcomes if outcome.status != Status.UNSTABLE]):
        raise FloatingPointError(
            "The ELBO is not finite. Check that fixed hyperparameters suit the scale of the data, "
            "or leave standardize=True."
        )
    return max(finite, key=lambda outcome: outcome.elbo)


def convergence_notices(outcome: Outcome) -> tuple[str, ...]:
    if outcome.status == Status.CONVERGED:
        return ()
    if outcome.status == Status.STALLED:
        return (
            f"VI did not converge: it stalled after {len(outcome.history)} sweeps, as even its "
            "shortest steps failed. Check that fixed hyperparameters suit the scale of the data, "
            "or use another guide or method.",
        )
    return (
        f"VI did not converge in {len(outcome.history)} sweeps: the ELBO was still rising. Raise "
        "max_iter.",
    )
