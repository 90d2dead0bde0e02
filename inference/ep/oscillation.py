"""This module notices that EP's iterates oscillate, and then averages them.

With nearly collinear features, EP often has no stable fixed point: an effect passes from one
feature to its neighbour and back. The mean of the iterates predicts well, and keeps the sparse
prior. It is accepted once the means over two successive *windows* of iterates agree.

Now and then two collinear weights swing far apart. Such an iterate would swamp every variance, so
it is left out of the mean.
"""

from typing import NamedTuple

import numpy as np

from ..data.regression import Fits
from ..numerics.backend import add, map_arrays, subtract, to_host
from ..posterior.building import Marginals
from . import tuning
from .change import fit_distance
from .iteration import Iterate, Iteration
from .marginals import feature_marginals


class _Summary(NamedTuple):
    """The parts of an iterate that can be averaged, on the host."""

    fits: Fits
    marginals: Marginals


class _Windows(NamedTuple):
    """The two windows that are being averaged."""

    max_squares: float  # an iterate is left out unless its Σ⟨w²⟩ is under this
    first_mean: _Summary | None = None  # None until the first window is full
    # The last three describe the current window.
    total: _Summary | None = None
    n_summed: int = 0
    n_seen: int = 0


class Oscillation(NamedTuple):
    """What the iterates so far say about oscillation. The default is the state before the first."""

    target_change: float = np.inf  # a change under this is progress
    n_stalled: int = 0  # the number of iterates since the last progress
    window_length: int = tuning.WINDOW_LENGTH
    windows: _Windows | None = None  # None unless the iterates are being averaged

    @property
    def is_averaging(self) -> bool:
        """Say whether the next iterate will go into a mean."""
        return self.windows is not None

    @property
    def has_full_windows(self) -> bool:
        """Say whether the averaging has had all the iterates that it can use."""
        return self.windows is not None and self.windows.n_seen == self.window_length


def _summarize(iteration: Iteration, iterate: Iterate) -> _Summary:
    """Give an iterate's fitted values and the marginals of its weights."""
    iterate = to_host(iterate)
    marginals = feature_marginals(
        iteration.problem, iterate.tilted, iterate.linear.tasks, iteration.settings
    )
    return _Summary(iterate.linear.fits, marginals)


def _window_mean(windows: _Windows) -> _Summary | None:
    """Give the mean of the current window, or None if no iterate has gone into it."""
    return map_arrays(lambda total: total / windows.n_summed, windows.total)


def _add_to_windows(windows: _Windows, summary: _Summary, window_length: int) -> _Windows:
    """Add an iterate to the current window, and open the second window once the first is full."""
    windows = windows._replace(n_seen=windows.n_seen + 1)
    if summary.marginals.second_moment.sum() < windows.max_squares:
        total = summary if windows.total is None else add(windows.total, summary)
        windows = windows._replace(total=total, n_summed=windows.n_summed + 1)
    is_first_full = windows.first_mean is None and windows.n_seen == window_length
    if is_first_full and windows.total is not None:
        return _Windows(windows.max_squares, first_mean=_window_mean(windows))
    return windows


def watch(
    oscillation: Oscillation,
    iteration: Iteration,
    iterate: Iterate,
    best: Iterate,
    *,
    is_judged: bool,
) -> Oscillation:
    """Take note of a new iterate, and begin to average if too many have not halved the change.

    ``best`` is the iterate that has changed least. One that is not judged yet counts as progress.
    """
    if oscillation.windows is not None:
        summary = _summarize(iteration, iterate)
        windows = _add_to_windows(oscillation.windows, summary, oscillation.window_length)
        return oscillation._replace(windows=windows)

    if iterate.change < oscillation.target_change or not is_judged:
        return oscillation._replace(target_change=iterate.change / 2, n_stalled=0)

    oscillation = oscillation._replace(n_stalled=oscillation.n_stalled + 1)
    if oscillation.n_stalled < tuning.MAX_STALLED_ITERATIONS:
        return oscillation
    best_squares = _summarize(iteration, best).marginals.second_moment.sum()
    return oscillation._replace(windows=_Windows(max_squares=tuning.MAX_SWING * best_squares))


def steady_mean(
    oscillation: Oscillation, iteration: Iteration, best: Iterate, tol: float
) -> tuple[Iterate, Marginals] | None:
    """Give the mean of the two windows if they agree, and otherwise None.

    The result is the best iterate with its posterior means replaced, and the mean marginals. Both
    are on the host. The second window need not be full.
    """
    windows = oscillation.windows
    if windows is None:
        return None
    first_mean = windows.first_mean
    second_mean = _window_mean(windows)
    if first_mean is None or second_mean is None:
        return None

    best = to_host(best)
    shifts = subtract(first_mean.fits, second_mean.fits)
    distance = fit_distance(shifts, best.noise, best.sensitivity, iteration.problem.data)
    if distance > tuning.LOOSE_TOLERANCE_FACTOR * tol:
        return None

    fits, marginals = map_arrays(lambda total: total / 2, add(first_mean, second_mean))
    linear = best.linear._replace(
        solution=best.linear.solution._replace(mean=fits.weights),
        intercepts=best.linear.intercepts._replace(mean=fits.intercepts),
        fits=fits,
    )
    return best._replace(linear=linear), marginals


def with_longer_windows(oscillation: Oscillation) -> Oscillation:
    """Discard two windows that did not agree, and make the next two longer."""
    window_length = oscillation.window_length + tuning.WINDOW_LENGTH
    return oscillation._replace(windows=None, window_length=window_length)
