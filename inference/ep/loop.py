"""This module has EP's loop, which iterates from a start until it has a reason to stop.

One call of the loop is a *run*. If the iterates diverge, the run begins a new *attempt* from the
same start, with half the damping factor.
"""

from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from ...models._arrays import Scalar
from ..numerics.backend import to_host
from ..posterior.building import Marginals
from ..status import Reason
from . import tuning
from .change import prior_drift
from .iteration import Iterate, Iteration
from .oscillation import Oscillation, steady_mean, watch, with_longer_windows
from .restart import predicts_better
from .shortcuts import Shortcuts, first_shortcuts, next_shortcuts, starts_loosely
from .state import State

# A fit that reused stale eigendecompositions at first must be nearly settled for this many
# iterations, so that its result comes from an accurate one.
_MIN_FINAL_ITERATIONS = 3
# A change this small can grow through rounding alone, so its growth does not call for more damping.
_ROUNDING_ERROR = float(np.finfo(np.float32).eps) ** 0.5


class Plan(NamedTuple):
    """Where a run starts, and when it may stop."""

    iteration: Iteration
    tol: float
    max_iter: int  # for this run and the earlier runs together
    extra_variance: Scalar = 0.0  # by which each feature's first sites are widened, (D,)
    n_earlier_iterations: int = 0
    baseline: Iterate | None = None  # the result of an earlier run, which this run has to beat


class Outcome(NamedTuple):
    """How a run has ended. Its arrays are on the host."""

    reason: Reason
    n_iter: int  # of this run alone
    iterate: Iterate | None = None  # None if the run was abandoned, or had no finite iterate
    mean_marginals: Marginals | None = None  # if the iterates were averaged


class _Attempt(NamedTuple):
    """Where an attempt stands between two iterations."""

    state: State
    damping: float
    shortcuts: Shortcuts
    n_iter: int = 0
    smallest_change: float = np.inf  # among the iterates that were judged
    n_final_iterations: int = 0  # since the first iterate that nearly settled, including that one

    @property
    def is_judged(self) -> bool:
        """Say whether the latest iterate came late enough for its change to mean something."""
        return self.n_iter >= tuning.MIN_ITERATIONS


def _begin_attempt(plan: Plan, damping: float) -> _Attempt:
    """Go to the run's start."""
    iteration = plan.iteration
    shortcuts = first_shortcuts(iteration.problem, iteration.backend, plan.tol)
    state, spectrum = iteration.start(damping, plan.extra_variance, shortcuts)
    shortcuts = first_shortcuts(iteration.problem, iteration.backend, plan.tol, spectrum)
    return _Attempt(state, damping, shortcuts)


def _step(plan: Plan, attempt: _Attempt) -> tuple[_Attempt, Iterate | None]:
    """Take one iteration. Give the attempt after it, and its iterate, or None if it diverged."""
    attempt = attempt._replace(n_iter=attempt.n_iter + 1)
    iteration = plan.iteration
    try:
        iterate = iteration.step(attempt.state, attempt.damping, attempt.shortcuts)
    except np.linalg.LinAlgError:  # NumPy raises this where JAX gives NaN.
        return attempt, None
    max_change = tuning.DIVERGENT_CHANGE if attempt.is_judged else np.inf
    if np.isnan(iterate.change) or iterate.change >= max_change:
        return attempt, None

    if attempt.is_judged:
        if iterate.change > max(attempt.smallest_change, _ROUNDING_ERROR):
            attempt = attempt._replace(damping=min(attempt.damping, tuning.CAUTIOUS_DAMPING))
        attempt = attempt._replace(smallest_change=min(attempt.smallest_change, iterate.change))
    is_small_change = attempt.is_judged and iterate.change < max(plan.tol, tuning.FINISHING_CHANGE)
    if attempt.n_final_iterations or is_small_change:
        attempt = attempt._replace(n_final_iterations=attempt.n_final_iterations + 1)
    shortcuts = next_shortcuts(
        iteration.problem,
        iteration.backend,
        plan.tol,
        iterate.change,
        iterate.linear.solution.spectrum,
        is_scale_held=iterate.is_scale_held,
        is_finishing=attempt.n_final_iterations > 0,
    )
    return attempt._replace(state=iterate.state, shortcuts=shortcuts), iterate


def _damped_if_swinging(attempt: _Attempt, iterate: Iterate) -> _Attempt:
    """Halve the damping factor if the iterates swing too widely for their mean to settle.

    The means also disagree while a fit creeps towards its fixed point. Its changes then keep
    shrinking, and more damping would only stop it short.
    """
    if iterate.change <= tuning.MIN_GROWTH_OF_A_SWING * attempt.smallest_change:
        return attempt
    halved = max(attempt.damping / 2, tuning.MIN_DAMPING)
    return attempt._replace(damping=min(attempt.damping, halved))


def _has_failed_trial(plan: Plan, attempt: _Attempt, iterate: Iterate) -> bool:
    """Say whether the attempt has had its trial, and still predicts no better than the baseline."""
    if plan.baseline is None or attempt.n_iter != tuning.TRIAL_ITERATIONS:
        return False
    return not predicts_better(plan.iteration, iterate, plan.baseline)


def _best_so_far(
    best: Iterate | None, latest: Iterate, attempt: _Attempt, n_iter_of_fit: int
) -> Iterate:
    """Give the iterate that has changed least, or early in a fit the latest."""
    if best is None or n_iter_of_fit <= tuning.MIN_ITERATIONS:
        return latest
    return latest if attempt.is_judged and latest.change < best.change else best


def iterate_until_settled(plan: Plan, bar: tqdm) -> Outcome:
    """Iterate until an iterate converges, or the mean of oscillating iterates does.

    If the iterations run out first, give the iterate that changed least.
    """
    n_allowed = plan.max_iter - plan.n_earlier_iterations
    initial_damping = tuning.DAMPING
    attempt = None
    oscillation = Oscillation()
    best = None

    for n_iter in range(1, n_allowed + 1):
        bar.update()
        if attempt is None:
            attempt = _begin_attempt(plan, initial_damping)
        old_state = attempt.state
        attempt, iterate = _step(plan, attempt)
        has_diverged = iterate is None

        if iterate is not None:
            drift = prior_drift(old_state, iterate.state)
            is_settled = attempt.is_judged and max(iterate.change, drift) < plan.tol
            is_too_soon = attempt.n_final_iterations < _MIN_FINAL_ITERATIONS
            # The fit cannot have settled until the loadings have moved under their whole prior.
            is_settled = is_settled and not iterate.working.n_free_steps
            if is_settled and not (is_too_soon and starts_loosely(plan.iteration.problem)):
                return Outcome(Reason.CONVERGED, n_iter, to_host(iterate))
            if _has_failed_trial(plan, attempt, iterate):
                return Outcome(Reason.ABANDONED, n_iter)
            if best is None or not oscillation.is_averaging:
                best = _best_so_far(best, iterate, attempt, plan.n_earlier_iterations + n_iter)
            oscillation = watch(
                oscillation, plan.iteration, iterate, best, is_judged=attempt.is_judged
            )

        # The windows are compared when they are full, or when no more iterates will come.
        is_last = has_diverged or n_iter == n_allowed
        is_guide_rising = attempt.state.search.last_rise > tuning.MAX_RISE_OF_AVERAGED_GUIDE
        if best is not None and (oscillation.has_full_windows or is_last):
            mean = steady_mean(oscillation, plan.iteration, best, plan.tol)
            if mean is not None and not is_guide_rising:
                return Outcome(Reason.AVERAGED, n_iter, *mean)
            oscillation = with_longer_windows(oscillation)
            if iterate is not None:
                attempt = _damped_if_swinging(attempt, iterate)

        if has_diverged:
            initial_damping /= 2
            attempt = None
            oscillation = Oscillation()

    return Outcome(Reason.OUT_OF_ITERATIONS, n_allowed, to_host(best))
