"""This module integrates the dense background B out of the likelihood.

Column j of B is N(0, v₀a_jΣ). Let X·diag(a)·Xᵀ = U·diag(s)·Uᵀ, with r positive eigenvalues s.
Rotate the rows by Uᵀ, and rotate the tasks so that Ψ = I and Σ = diag(e). The residual R_kn is what
the sparse part of the weights leaves of rotated task k in rotated row n, which is background plus
noise. The residuals are then independent, and have the precisions

    λ_kn = 1/(1 + v₀ e_k s_n)
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..numerics.backend import column_slices
from ..numerics.design import Design, GramDesign, RowDesign

# An eigenvalue is only rounding if it is at most this fraction of the largest.
_MIN_RELATIVE_EIGENVALUE = 1e-12

# The search for v₀ is over the ratio of background to noise, v₀·e·s, at the largest e and s. It
# runs from a background that is negligible...
_MIN_SIGNAL_TO_NOISE = 1e-6
# ...to noise that is negligible.
_MAX_SIGNAL_TO_NOISE = 1e12
# There can be several local optima, so the search begins by comparing this many points.
_N_COARSE_POINTS = 28
# It then takes up to this many steps, each to the minimum of a parabola through three points...
_MAX_REFINING_STEPS = 12
# ...until a step is shorter than this.
_TOLERANCE = 1e-3
# This keeps a flat deviance from being divided by.
_TINY = 1e-300


class Eigenbasis(NamedTuple):
    """This holds the r eigenvectors U along which the features vary, and the features along them.

    In the methods, ``variances`` is v₀e, the variance of each rotated task's background, (P,).
    """

    features: np.ndarray  # X̃ᵀ = XᵀU, D×r
    spectrum: np.ndarray  # the eigenvalues s, (r,)
    weights: np.ndarray  # the features' relative variances a, (D,)
    # A design's response times this matrix gives the rotated rows.
    response_rotation: np.ndarray = np.zeros(0)

    @classmethod
    def of(cls, design: Design, weights: np.ndarray) -> "Eigenbasis":
        """Decompose a design, for a background with the relative variances ``weights``."""
        root_weights = np.sqrt(weights)[:, None]
        decomposition = design.decompose((root_weights[..., None],))
        eigenvalues, basis, eigenvectors = map(np.asarray, decomposition)
        is_positive = eigenvalues > _MIN_RELATIVE_EIGENVALUE * eigenvalues.max()
        if not is_positive.all():
            eigenvalues = eigenvalues[is_positive]
            basis = basis[is_positive]
        features = np.divide(basis.T, root_weights, order="C")
        if isinstance(design, RowDesign):
            return cls(features, eigenvalues, weights, eigenvectors[:, is_positive])

        # A Gram design's basis has rows of unit length, and its response is YᵀX in place of Yᵀ.
        assert isinstance(design, GramDesign)
        singular_values = eigenvalues**0.5
        response_rotation = features * root_weights**2 / singular_values
        return cls(features * singular_values, eigenvalues, weights, response_rotation)

    def precisions(self, variances: np.ndarray) -> np.ndarray:
        """Give λ, P×r."""
        return 1 / (1 + np.outer(variances, self.spectrum))

    def likeliest_weights(self, fits: np.ndarray) -> np.ndarray:
        """Give the likeliest B under its prior, P×D, of those that have these rotated fits, P×r."""
        return fits / self.spectrum @ self.features.T * self.weights

    def mean(self, variances: np.ndarray, residuals: np.ndarray) -> np.ndarray:
        """Give the mean of the rotated tasks' B given the sparse part, (..., P, D).

        It is v₀ e_k a_j Σ_n X̃_nj λ_kn R_kn, for the residuals R, (..., P, r).
        """
        scaled_residuals = variances[:, None] * self.precisions(variances) * residuals
        return scaled_residuals @ self.features.T * self.weights


def divergence(precisions: np.ndarray, squared_residuals: np.ndarray) -> float:
    """Give the expectation of KL(q(B | the sparse part) ‖ p(B)), from λ and ⟨R²⟩.

    It is Σ_kn ((1 − λ)(λ⟨R²⟩ − 1) − ln λ)/2.
    """
    terms = (1 - precisions) * (precisions * squared_residuals - 1) - np.log(precisions)
    return float(terms.sum() / 2)


def best_variance(
    eigenbasis: Eigenbasis,
    task_variances: np.ndarray,
    squared_residuals: np.ndarray,
    log_prior: Callable[[np.ndarray], np.ndarray | float] = lambda variance: 0.0,
    start: float | None = None,
) -> float:
    """Give the v₀ that makes the residuals likeliest, from e and ⟨R²⟩.

    It minimises the deviance Σ_kn (−ln λ_kn + λ_kn⟨R²⟩_kn), less twice any ``log_prior`` of v₀.
    Given a ``start``, it finds the minimum that lies downhill from there.
    """
    variances_per_v0 = np.outer(task_variances, eigenbasis.spectrum)
    largest = variances_per_v0.max(initial=0)
    if not largest:
        # No feature varies, so v₀ makes no difference.
        return _MIN_SIGNAL_TO_NOISE

    def deviances(log_signal_to_noise: np.ndarray) -> np.ndarray:
        variances = np.exp(log_signal_to_noise) / largest
        sums = []
        for part in column_slices(variances, variances_per_v0.size, fewest=1):
            residual_variances = 1 + variances[part, None, None] * variances_per_v0
            terms = np.log(residual_variances) + squared_residuals / residual_variances
            sums.append(terms.sum((1, 2)))
        return np.concatenate(sums) - 2 * log_prior(variances)

    limits = np.log([_MIN_SIGNAL_TO_NOISE, _MAX_SIGNAL_TO_NOISE])
    coarse_points = np.linspace(limits[0], limits[1], _N_COARSE_POINTS)
    if start is None:
        best = coarse_points[deviances(coarse_points).argmin()]
    else:
        best = np.log(np.clip(start * largest, _MIN_SIGNAL_TO_NOISE, _MAX_SIGNAL_TO_NOISE))
    distance = (coarse_points[1] - coarse_points[0]) / 2
    for _ in range(_MAX_REFINING_STEPS):
        below, at_best, above = deviances(best + distance * np.arange(-1, 2))
        # Where the deviance is not convex, the step goes downhill by that distance.
        curvature = max(below + above - 2 * at_best, abs(below - above) / 2, _TINY)
        step = np.clip(distance * (below - above) / (2 * curvature), *(limits - best))
        best += step
        if max(abs(step), distance**2) < _TOLERANCE:
            break
        distance = max(abs(step), distance / 8)
    return float(np.exp(best) / largest)
