"""When an ascent ends, and what it then has to say."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._data.problem import Problem
from .._numerics.loop import Outcome, Status, iterate

_WINDOW = 10
_HOPELESS_WINDOWS = 30
"""An ascent gives up if it would take this many windows, at its present pace, to reach a rival."""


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
        return iterate(step, state, self._verdict, self.max_iter, self.label)


def best_of[State](outcomes: list[Outcome[State]]) -> Outcome[State]:
    if not (finite := [outcome for outcome in outcomes if outcome.status != Status.UNSTABLE]):
        raise FloatingPointError(
            "The ELBO is not finite. Check that fixed hyperparameters suit the scale of the data, "
            "or leave standardize=True."
        )
    return max(finite, key=lambda outcome: outcome.history[-1])


def convergence_notices(outcome: Outcome) -> tuple[str, ...]:
    if outcome.status == Status.CONVERGED:
        return ()
    return (
        f"VI did not converge in {len(outcome.history)} sweeps: the ELBO was still rising. Raise "
        "max_iter.",
    )
