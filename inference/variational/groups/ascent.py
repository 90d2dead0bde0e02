"""This module alternates steps and sweeps until the objective stops changing."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...status import Reason
from ..stopping import Outcome, Stopping
from .hyperparameters import update_hyperparameters
from .state import Setup, State
from .sweep import sweep

# After a step that raises the objective, the next is this many times as long, up to a whole step.
_STEP_GROWTH = 1.3
# After a step that overshoots, the next is half as long, but no shorter than this.
_MIN_STEP = 1e-6
# An overshoot that is accepted also cuts the longest step by this factor, so that cycles die out.
_LONGEST_STEP_DECAY = 0.9
# Where sweeps are not exact, a step fails if it lowers the objective by more than this for each
# observation.
_MAX_FALL_PER_OBSERVATION = 0.05
# Such an ascent has stalled if it ends below its own best objective by more than this...
_MAX_SHORTFALL = 100.0
# ...plus this for each observation.
_MAX_SHORTFALL_PER_OBSERVATION = 0.005


def _count_observations(setup: Setup) -> float:
    return float(setup.problem.n_tasks * setup.data.total)


def advance(setup: Setup, state: State, step: float) -> State:
    """Take a step of the hyperparameters, and then a sweep."""
    hyperparameters = update_hyperparameters(setup, state, step)
    return sweep(setup, hyperparameters, state.unrotated_sparse_mean(), state.leverages())


class _Progress(NamedTuple):
    """This is what an ascent carries from one sweep to the next."""

    state: State
    step: float = 1.0
    change: float = 0.0  # of the objective, in the last step that was accepted
    has_failed: bool = False  # whether the latest step failed
    longest_step: float = 1.0


def _try_to_advance(setup: Setup, state: State, step: float) -> State | None:
    """Take a step and a sweep, or give None if the arithmetic fails."""
    try:
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            proposal = advance(setup, state, step)
    except np.linalg.LinAlgError:
        return None
    return proposal if np.isfinite(proposal.objective) else None


def _iterate_once(setup: Setup, progress: _Progress) -> tuple[_Progress, float]:
    """Try a step and a sweep, and adapt the step's length. Also return the objective."""
    objective = progress.state.objective
    shorter_step = max(progress.step / 2, _MIN_STEP)
    failure = progress._replace(step=shorter_step, has_failed=True)
    proposal = _try_to_advance(setup, progress.state, progress.step)
    if proposal is None:
        return failure, objective

    change = proposal.objective - objective
    longest_step = progress.longest_step
    if change >= 0:
        step = min(_STEP_GROWTH * progress.step, longest_step)
    elif setup.has_exact_sweeps:
        return _Progress(progress.state, shorter_step), objective
    elif change < -_MAX_FALL_PER_OBSERVATION * _count_observations(setup):
        return failure, objective
    elif change > progress.change:  # The falls are dying away.
        step = progress.step
    else:
        step = shorter_step
        longest_step *= _LONGEST_STEP_DECAY
    return _Progress(proposal, step, change, longest_step=longest_step), proposal.objective


def ascend(
    setup: Setup, start: State, stopping: Stopping, history: Sequence[float] = ()
) -> Outcome[State]:
    """Sweep until the objective stops changing.

    To continue an earlier ascent, pass the values that its objective took as ``history``.

    If sweeps are exact, a step that lowers the objective is rejected, and the next is half as long.
    That must end in a rise, because a sweep with no step at all cannot lower it.

    With a working response, task-specific effects or a shrunk Σ, the updates have a fixed point
    that is only near the objective's peak. There the ascent goes on from a slightly lower state. It
    halves its step unless the falls are dying away, as they do on the way to that point.
    """
    iterate_once = functools.partial(_iterate_once, setup)
    progress, history, reason = stopping.iterate(iterate_once, _Progress(start), history)
    max_shortfall = _MAX_SHORTFALL + _MAX_SHORTFALL_PER_OBSERVATION * _count_observations(setup)
    has_drifted = max(history) - history[-1] > max_shortfall
    if (progress.has_failed or has_drifted) and reason == Reason.CONVERGED:
        reason = Reason.STALLED
    return Outcome(progress.state, history, reason)
