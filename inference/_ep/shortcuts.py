"""What a large fit does to save time and memory. None of it moves the fixed point."""

import numpy as np

from ...models._arrays import Array
from .._data.problem import Problem
from .._numerics.backend import Backend
from .._numerics.design import Design, RowDesign, Spectrum
from . import tuning
from .iteration import NO_SHORTCUTS, Iterate, Shortcuts


def allowed_shortcuts(
    problem: Problem, backend: Backend, tol: float, latest: Iterate | None, held: Spectrum | None
) -> Shortcuts:
    """Those after this iterate. The less it changed, the less may the next one be off."""
    if problem.n_axes < max(tuning.MANY_AXES, tuning.AXES_PER_TASK * problem.n_tasks):
        return NO_SHORTCUTS
    rounding = 0.0 if backend.is_compiled else tuning.ROUNDING
    if latest is None:
        return Shortcuts(held, rounding=rounding * tol)
    values = np.asarray(latest.linear.solution.covariance.spectrum) + 1e-300
    rounding *= min(max(latest.change, tol), tuning.LOOSEST * tol) * values.sum() / values.max()
    return Shortcuts(held, min(tuning.SLACK * latest.change, tuning.MOST_SLACK), float(rounding))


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
