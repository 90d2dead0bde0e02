"""A large fit spends most of its time on one eigendecomposition in each iteration.

It can save that time in two ways. It can keep the last decomposition while the sites' scale barely
moves. When D > N, it can also decompose in float32. Both shortcuts make an error, so the less the
last iteration has changed the fit, the less of them the next iteration is allowed.
"""

from typing import NamedTuple

import numpy as np

from ...models._arrays import Array
from ..data.problem import Problem
from ..numerics.backend import Backend
from ..numerics.design import Design, RowDesign, Spectrum
from ..numerics.solver import TaskRotation
from . import tuning

# This is added to the eigenvalues, so that their ratio is defined even if all are zero.
_TINY = 1e-300


class RoundingLimit(NamedTuple):
    """The limit on the rounding error of a decomposition in float32.

    That error is about ε·s/ρ, where s is the largest eigenvalue of LᵀGL, and ρ is the smallest
    prior precision of a rotated task. s is unknown before the decomposition, so the limit applies
    to ε·tr(LᵀGL)/ρ instead.
    """

    max_error: float
    column_squares: np.ndarray  # the diagonal of G

    def allows_float32(self, roots: Array, tasks: TaskRotation) -> bool:
        """Say whether the error is within the limit, if ``roots`` is the diagonal of L."""
        trace = self.column_squares @ roots.ravel() ** 2
        error = np.finfo(np.float32).epsneg * trace * tasks.variances.max()
        return bool(error < self.max_error)


class Shortcuts(NamedTuple):
    """The shortcuts that an iteration may take. By default there are none."""

    held_spectrum: Spectrum | None = None  # the last decomposition, if it is still valid
    max_drift: float = 0.0  # the sites keep their scale if its logarithm would drift by less
    rounding_limit: RoundingLimit | None = None  # None rules float32 out


NO_SHORTCUTS = Shortcuts()


def _is_large(problem: Problem) -> bool:
    """Say whether the eigendecomposition is large enough for shortcuts to pay."""
    min_size = max(
        tuning.MIN_SIZE_FOR_SHORTCUTS, tuning.MIN_SIZE_RATIO_FOR_SHORTCUTS * problem.n_tasks
    )
    return problem.n_components >= min_size


def starts_loosely(problem: Problem) -> bool:
    """Say whether the eigendecomposition is costly enough that early iterations reuse it longer."""
    return _is_large(problem) and problem.n_components >= tuning.MIN_SIZE_FOR_LOOSE_DRIFT


def _rounding_limit(problem: Problem, backend: Backend, change: float) -> RoundingLimit | None:
    """Give the limit that suits a change of this size. Float32 needs NumPy, and D > N."""
    if backend.is_compiled or not isinstance(problem.data.design, RowDesign):
        return None
    return RoundingLimit(tuning.MAX_ROUNDING_PER_CHANGE * change, problem.column_squares)


def first_shortcuts(
    problem: Problem, backend: Backend, tol: float, held_spectrum: Spectrum | None = None
) -> Shortcuts:
    """Give the shortcuts that are allowed before any change has been measured."""
    if not _is_large(problem):
        return NO_SHORTCUTS
    return Shortcuts(held_spectrum, rounding_limit=_rounding_limit(problem, backend, tol))


def next_shortcuts(
    problem: Problem,
    backend: Backend,
    tol: float,
    change: float,
    spectrum: Spectrum,
    *,
    is_scale_held: bool,
    is_finishing: bool = False,
) -> Shortcuts:
    """Give the shortcuts that are allowed after an iteration with this change and this spectrum.

    A run that ``is_finishing`` has nearly settled, and now needs accurate variances.
    """
    if not _is_large(problem):
        return NO_SHORTCUTS
    # The limit applies to the trace, so the change is scaled up from the largest eigenvalue.
    eigenvalues = np.asarray(spectrum.values) + _TINY
    bounded_change = min(max(change, tol), tuning.MAX_TOLERANCES_OF_CHANGE * tol)
    scaled_change = bounded_change * eigenvalues.sum() / eigenvalues.max()
    max_drift = min(tuning.MAX_DRIFT_PER_CHANGE * change, tuning.MAX_DRIFT)
    if starts_loosely(problem) and not is_finishing:
        max_drift = min(tuning.LOOSE_DRIFT_PER_CHANGE * change, tuning.MAX_LOOSE_DRIFT)
    return Shortcuts(
        held_spectrum=spectrum if is_scale_held else None,
        max_drift=max_drift,
        rounding_limit=_rounding_limit(problem, backend, scaled_change),
    )


def cheapest_spectrum(
    design: Design,
    roots: Array,
    tasks: TaskRotation,
    held_spectrum: Spectrum | None,
    rounding_limit: RoundingLimit | None,
) -> Spectrum:
    """Give the held decomposition if it is precise enough, or else make one, in float32 if allowed.

    ``roots`` is the diagonal of L, (D, 1, 1).
    """
    allows_float32 = rounding_limit is not None and rounding_limit.allows_float32(roots, tasks)
    if held_spectrum is not None and (allows_float32 or held_spectrum.basis.dtype != np.float32):
        return held_spectrum
    if allows_float32:
        roots = roots.astype(np.float32)
    return design.decompose((roots,))
