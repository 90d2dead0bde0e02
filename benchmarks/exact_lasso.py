"""This module solves the lasso and the multi-task lasso by Newton's method.

It serves for penalties too small for scikit-learn, whose coordinate descent stalls far from the
optimum on collinear features such as spectra.

The problem is to minimise ½‖Y − XW‖² + λ Σ_j ‖w_j‖, where w_j is row j of W (D×P). It is solved for
the *norms* d_j = ‖w_j‖. With LLᵀ = X diag(d) Xᵀ + λI, they minimise the convex objective

    Σ_j d_j + ‖L⁻¹Y‖²  over d ≥ 0.

The weights are then w_j = d_j c_j, where C = (L⁻¹X)ᵀL⁻¹Y.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import nnls

# The solver gives up after this many Newton steps at one penalty.
MAX_STEPS = 500
# It has converged when the objective is within this proportion of its minimum.
RELATIVE_TOLERANCE = 1e-5
# At most this many norms can leave zero in one step, which keeps the Hessian small.
MAX_ENTERING_FEATURES = 20
# The Hessian can be singular, so this proportion of its largest entry is added to its diagonal.
HESSIAN_JITTER = 1e-12
# Non-negative least squares gets this many iterations for each of its unknowns.
NNLS_ITERATIONS_PER_FEATURE = 100
# The line search tries these proportions of a Newton step, in turn.
STEP_SIZES = 0.5 ** np.arange(30)
# It accepts a step that raises the objective by under this proportion, which rounding can do.
ROUNDING_ALLOWANCE = 1e-10
# A singular value of X counts as zero if it is under this proportion of the largest.
MIN_RELATIVE_SINGULAR_VALUE = 1e-12


class _Iterate(NamedTuple):
    """A value of the norms, with the data that they whiten."""

    norms: np.ndarray  # d
    whitened_X: np.ndarray  # L⁻¹X
    whitened_Y: np.ndarray  # L⁻¹Y

    @property
    def objective(self) -> float:
        return self.norms.sum() + (self.whitened_Y**2).sum()


def _iterate_at(norms: np.ndarray, X: np.ndarray, Y: np.ndarray, penalty: float) -> _Iterate:
    """Whiten the data. Lᵀ comes from a QR factorisation, so the product LLᵀ is never formed."""
    scaled_columns = (X * np.sqrt(norms)).T[norms > 0]
    stacked = np.vstack([scaled_columns, np.sqrt(penalty) * np.eye(len(X))])
    upper_root = np.linalg.qr(stacked, mode="r")
    return _Iterate(
        norms=norms,
        whitened_X=solve_triangular(upper_root, X, trans="T"),
        whitened_Y=solve_triangular(upper_root, Y, trans="T"),
    )


def _has_converged(iterate: _Iterate, gradient: np.ndarray) -> bool:
    """Say whether the objective is certainly near its minimum.

    The objective is convex, and the sum of the optimal norms is below its present value. Together
    these facts bound its distance from the minimum.
    """
    objective = iterate.objective
    max_excess = gradient @ iterate.norms - min(gradient.min(), 0) * objective
    return max_excess <= RELATIVE_TOLERANCE * objective


def _newton_target(iterate: _Iterate, C: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Minimise the quadratic approximation to the objective, over non-negative norms.

    Only the norms that are positive, and those with the steepest descent, are free to move.
    """
    is_free = iterate.norms > 0
    is_free[np.argsort(gradient)[:MAX_ENTERING_FEATURES]] = True
    free_X = iterate.whitened_X[:, is_free]
    hessian = 2 * (free_X.T @ free_X) * (C[is_free] @ C[is_free].T)
    root = cholesky(hessian + HESSIAN_JITTER * hessian.max() * np.eye(len(hessian)))

    # Up to a constant, the quadratic is ½‖root·d − right_side‖².
    whitened_gradient = solve_triangular(root, gradient[is_free], trans="T")
    right_side = root @ iterate.norms[is_free] - whitened_gradient
    target = np.zeros_like(iterate.norms)
    target[is_free], _ = nnls(root, right_side, maxiter=NNLS_ITERATIONS_PER_FEATURE * len(root))
    return target


def _solve(X: np.ndarray, Y: np.ndarray, penalty: float, initial_norms: np.ndarray) -> np.ndarray:
    """Give the weights W, D×P, at one penalty λ."""
    iterate = _iterate_at(initial_norms, X, Y, penalty)
    for _ in range(MAX_STEPS):
        C = iterate.whitened_X.T @ iterate.whitened_Y
        gradient = 1 - (C**2).sum(1)
        if _has_converged(iterate, gradient):
            return iterate.norms[:, None] * C

        step = _newton_target(iterate, C, gradient) - iterate.norms
        max_objective = iterate.objective * (1 + ROUNDING_ALLOWANCE)
        for step_size in STEP_SIZES:
            trial = _iterate_at(iterate.norms + step_size * step, X, Y, penalty)
            if trial.objective <= max_objective:
                break
        iterate = trial
    raise RuntimeError(f"The lasso did not converge at a penalty of {penalty:.3g}.")


def path(X: np.ndarray, Y: np.ndarray, alphas: Iterable[float]) -> np.ndarray:
    """Give the weights for centred data at each of a falling sequence of penalties, (alphas, D, P).

    As in scikit-learn, λ is N times alpha. Each solution is the starting point for the next.
    """
    # Rotating the rows leaves the solution as it is, and needs only as many rows as X has rank.
    left_vectors, singular_values, right_vectors = np.linalg.svd(X, full_matrices=False)
    is_nonzero = singular_values > MIN_RELATIVE_SINGULAR_VALUE * singular_values[0]
    rotated_X = (singular_values[:, None] * right_vectors)[is_nonzero]
    rotated_Y = left_vectors[:, is_nonzero].T @ Y

    solutions = []
    norms = np.zeros(X.shape[1])
    for alpha in alphas:
        weights = _solve(rotated_X, rotated_Y, penalty=len(X) * alpha, initial_norms=norms)
        solutions.append(weights)
        norms = np.linalg.norm(weights, axis=1)
    return np.array(solutions)
