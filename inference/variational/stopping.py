"""This module has the loop of an ascent, the rule that ends it, and the status that it reports.

An *ascent* repeats sweeps of updates from one start, to raise the ELBO. A fit can make several
ascents, and keeps the one whose ELBO is highest.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..data.problem import Problem
from ..progress import progress_bar
from ..refusals import Options
from ..status import Reason, Run, Status

# The change in the ELBO is measured over a window of this many sweeps, as one sweep can gain little
# by chance.
_SWEEPS_PER_WINDOW = 10
# An ascent is abandoned if it would need more than this many windows, at its present pace, to reach
# the best ELBO so far.
_MAX_WINDOWS_TO_CATCH_UP = 30
# Ascents are compared once they change by less than this many times the tolerance...
_ROUGH_FACTOR = 100
# ...over this many sweeps, by when every hyperparameter has begun to move.
_ROUGH_WINDOW = 7


class Outcome[State](NamedTuple):
    """This is the result of one ascent."""

    state: State  # after the last sweep
    history: list[float]  # the ELBO after each sweep
    reason: Reason

    @property
    def elbo(self) -> float:
        return self.history[-1]

    def as_run(self, guide: str, start: str) -> Run:
        """Describe this ascent for the status of a fit."""
        return Run(f"VI, guide {guide}, start {start}", len(self.history), self.reason)


class Stopping(NamedTuple):
    """This is the rule that ends an ascent."""

    max_iter: int
    min_change: float  # an ascent has converged once a window changes the ELBO by less per sweep
    progress_label: str | None  # None shows no progress bar
    baseline_elbo: float = -np.inf  # the best that an earlier ascent has reached
    window: int = _SWEEPS_PER_WINDOW

    @classmethod
    def for_problem(cls, problem: Problem, options: Options) -> "Stopping":
        """Make the rule that the options ``max_iter``, ``tol`` and ``progress`` ask for.

        ``tol`` is a change in the ELBO per sweep, and per observation or weight.
        """
        n_rows_and_features = float(problem.data.total + len(problem.layout.order))
        n_observations_and_weights = problem.n_tasks * n_rows_and_features
        return cls(
            max_iter=options["max_iter"],
            min_change=options["tol"] * n_observations_and_weights,
            progress_label="VI" if options["progress"] else None,
        )

    def roughly(self) -> "Stopping":
        """Give the looser rule under which ascents are compared."""
        return self._replace(min_change=_ROUGH_FACTOR * self.min_change, window=_ROUGH_WINDOW)

    def _reason_to_stop(self, history: list[float]) -> Reason | None:
        """Say why an ascent with these ELBOs should stop, or give None if it should go on."""
        if not np.isfinite(history[-1]):
            return Reason.DIVERGED
        if len(history) <= self.window:
            return None
        change = np.ptp(history[-1 - self.window :])
        if change < self.window * self.min_change:
            return Reason.CONVERGED
        shortfall = self.baseline_elbo - max(history)
        if shortfall > _MAX_WINDOWS_TO_CATCH_UP * change:
            return Reason.ABANDONED
        return None

    def iterate[State](
        self,
        step: Callable[[State], tuple[State, float]],
        state: State,
        earlier: Sequence[float] = (),
    ) -> Outcome[State]:
        """Repeat ``step``, which gives the next state and its ELBO, until this rule ends it.

        ``earlier`` has the ELBOs of any sweeps that led to ``state``, which count as a part of this
        ascent. A long run shows its ELBO in a progress bar.
        """
        history = list(earlier)
        if history and (reason := self._reason_to_stop(history)):
            return Outcome(state, history, reason)
        with progress_bar(self.progress_label) as bar:
            for _ in range(self.max_iter - len(earlier)):
                state, elbo = step(state)
                history.append(elbo)
                bar.set_postfix_str(f"ELBO {elbo:.6g}", refresh=False)
                bar.update()
                if reason := self._reason_to_stop(history):
                    return Outcome(state, history, reason)
        return Outcome(state, history, Reason.OUT_OF_ITERATIONS)


def best_outcome[State](outcomes: list[Outcome[State]]) -> Outcome[State]:
    """Give the ascent with the highest ELBO, or raise an error if all have diverged."""
    finite_outcomes = [outcome for outcome in outcomes if outcome.reason != Reason.DIVERGED]
    if not finite_outcomes:
        raise FloatingPointError(
            "VI failed, because its objective, the ELBO, is not finite. Check that fixed "
            "hyperparameters suit the scale of the data, or leave standardize=True."
        )
    return max(finite_outcomes, key=lambda outcome: outcome.elbo)


def requested_starts(options: Options) -> tuple[str, ...]:
    """List the starts that the option ``start`` asks for."""
    return ("uniform", "ard") if options["start"] == "both" else (options["start"],)


def fit_status(best: Outcome, runs: tuple[Run, ...]) -> Status:
    """Give the status of a fit that made these runs, and reports the best of them."""
    n_sweeps = len(best.history)
    if best.reason == Reason.CONVERGED:
        message = None
    elif best.reason == Reason.STALLED:
        message = (
            f"VI did not converge: it stalled after {n_sweeps} sweeps, as its steps kept failing "
            "or lowering the ELBO. Check that fixed hyperparameters suit the scale of the data, or "
            "use another guide or method."
        )
    else:
        message = (
            f"VI did not converge in {n_sweeps} sweeps: the ELBO was still rising. Raise max_iter."
        )
    return Status.of_runs(best.reason, runs, message)
