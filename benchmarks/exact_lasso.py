"""The lasso and multi-task lasso by Newton's method, for penalties too small for scikit-learn.

Its coordinate descent stalls on collinear features such as spectra, far from the optimum.
"""

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import nnls

MOST_STEPS, MOST_ENTERING, GAP = 500, 20, 1e-5


def _whitened(X, Y, lengths, penalty):
    """L⁻¹X and L⁻¹Y, with LLᵀ = X diag(lengths) Xᵀ + penalty·I."""
    stacked = np.vstack([(X * np.sqrt(lengths)).T[lengths > 0], np.sqrt(penalty) * np.eye(len(X))])
    root = np.linalg.qr(stacked, mode="r")
    return tuple(solve_triangular(root, side, trans="T") for side in (X, Y))


def _solve(X, Y, penalty, lengths):
    """The minimum of ½‖Y − XW‖² + λ Σ_j ‖w_j‖, starting from these lengths d_j = ‖w_j‖.

    They minimise Σ_j d_j + ‖L⁻¹Y‖² over d ≥ 0, and then w_j = d_j c_j with C = (L⁻¹X)ᵀL⁻¹Y.
    """
    white_X, white_Y = _whitened(X, Y, lengths, penalty)
    for _ in range(MOST_STEPS):
        C, value = white_X.T @ white_Y, lengths.sum() + (white_Y**2).sum()
        slope = 1 - (C**2).sum(1)
        # By convexity, and as Σ d_j is below the value, this bounds the distance to the minimum.
        if slope @ lengths - min(slope.min(), 0) * value <= GAP * value:
            return lengths[:, None] * C
        is_free = lengths > 0
        is_free[np.argsort(slope)[:MOST_ENTERING]] = True
        curvature = 2 * (white_X[:, is_free].T @ white_X[:, is_free]) * (C[is_free] @ C[is_free].T)
        root = cholesky(curvature + 1e-12 * curvature.max() * np.eye(len(curvature)))
        aim = np.zeros_like(lengths)
        aim[is_free] = nnls(
            root,
            root @ lengths[is_free] - solve_triangular(root, slope[is_free], trans="T"),
            maxiter=100 * len(root),
        )[0]
        for share in 0.5 ** np.arange(30):
            trial = lengths + share * (aim - lengths)
            white_X, white_Y = _whitened(X, Y, trial, penalty)
            if trial.sum() + (white_Y**2).sum() <= value * (1 + 1e-10):
                break
        lengths = trial
    raise RuntimeError(f"The lasso did not converge at a penalty of {penalty:.3g}.")


def path(X, Y, alphas):
    """The weights of centred data at each of scikit-learn's falling ``alphas``, (alphas, D, P)."""
    axes, sizes, directions = np.linalg.svd(X, full_matrices=False)
    kept = sizes > 1e-12 * sizes[0]
    rows, targets = (sizes[:, None] * directions)[kept], axes[:, kept].T @ Y
    found = [np.zeros((X.shape[1], Y.shape[1]))]
    for alpha in alphas:
        found.append(_solve(rows, targets, len(X) * alpha, np.linalg.norm(found[-1], axis=1)))
    return np.array(found[1:])
