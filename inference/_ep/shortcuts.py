"""What a large fit does to save time and memory. None of it moves the fixed point."""

import numpy as np

from ...models._arrays import Array
from .._data.problem import Problem
from .._numerics.backend import Backend
from .._numerics.design import Design, RowDesign, Spectrum
from . import tuning
from .iteration import NO_SHORTCUTS, Iterate, Shortcuts
from .linear import Rounding


def allowed_shortcuts(
    problem: Problem, backend: Backend, tol: float, latest: Iterate | None, held: Spectrum | None
) -> Shortcuts:
    """Those after this iterate. The less it changed, the less may the next one be off."""
    if problem.n_axes < max(tuning.MANY_AXES, tuning.AXES_PER_TASK * problem.n_tasks):
        return NO_SHORTCUTS
    slack = 0.0 if latest is None else min(tuning.SLACK * latest.change, tuning.MOST_SLACK)
    if backend.is_compiled or not isinstance(problem.data.design, RowDesign):
        return Shortcuts(held, slack)
    error = tol
    if latest is not None:
        values = np.asarray(latest.linear.solution.covariance.spectrum) + 1e-300
        error = min(max(latest.change, tol), tuning.LOOSEST * tol) * values.sum() / values.max()
    return Shortcuts(held, slack, Rounding(tuning.ROUNDING * error, problem.column_squares))


def held_spectrum(iterate: Iterate) -> Spectrum | None:
    """Its own, if that is whole and the sites have kept their scale."""
    solution = iterate.linear.solution
    is_held = solution.covariance.basis is not None and iterate.is_scale_held
    return solution.spectrum if is_held else None


def _with_basis(iterate: Iterate, basis: Array | None) -> Iterate:
    solution = iterate.linear.solution
    covariance = solution.covariance._replace(basis=basis)  # type: ignore[arg-type]
    linear = iterate.linear._replace(solution=solution._replace(covariance=covariance))
    return iterate._replace(linear=linear)


def lightened(iterate: Iterate) -> Iterate:
    """Without a basis that is as large as a large X, since a fit holds several iterates at once."""
    covariance = iterate.linear.solution.covariance
    is_heavy = covariance.is_low_rank and covariance.basis.size > tuning.LARGEST_KEPT_BASIS
    return _with_basis(iterate, None) if is_heavy else iterate


def restored(iterate: Iterate, design: Design, backend: Backend) -> Iterate:
    """With its basis, on the host."""
    solution = iterate.linear.solution
    if solution.covariance.basis is not None:
        return iterate
    assert isinstance(design, RowDesign)
    basis = backend.compile(RowDesign.basis)(
        design, solution.covariance.roots, solution.eigenvectors
    )
    return _with_basis(iterate, np.asarray(basis))
