"""The dense background B, integrated out.

With X·diag(a)·Xᵀ = U·diag(s)·Uᵀ, rotate the rows by Uᵀ, and the tasks so that Ψ = I and
Σ = diag(e). What the sparse part leaves in cell (k, n), the residual R, is then independent of the
others and has the precision λ_kn = 1/(1 + v₀ e_k s_n).
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar

from ..numerics.design import Design, GramDesign, RowDesign

_NULL_EIGENVALUE = 1e-12
_LEAST_SHARE, _MOST_SHARE, _POINTS = 1e-6, 1e12, 28
"""v₀·e·s at the largest e and s is searched for between these, first at so many points."""


class Axes(NamedTuple):
    """The r axes along which the features vary."""

    features: np.ndarray  # X̃ᵀ = XᵀU, D×r
    spectrum: np.ndarray  # s
    weights: np.ndarray  # a, (D,)
    of_response: np.ndarray = np.zeros(0)  # a design's response times this is the rotated one

    @classmethod
    def of(cls, design: Design, weights: np.ndarray) -> "Axes":
        roots = np.sqrt(weights)[:, None]
        values, basis, vectors = map(np.asarray, design.decompose((roots[..., None],)))
        is_kept = values > _NULL_EIGENVALUE * values.max()
        basis = basis if is_kept.all() else basis[is_kept]
        values, features = values[is_kept], np.divide(basis.T, roots, order="C")
        if isinstance(design, RowDesign):
            return cls(features, values, weights, vectors[:, is_kept])
        assert isinstance(design, GramDesign)
        return cls(features * values**0.5, values, weights, features * roots**2 / values**0.5)

    def precisions(self, variances: np.ndarray) -> np.ndarray:
        """λ, P×r. Here and below, ``variances`` are v₀·e, (P,)."""
        return 1 / (1 + np.outer(variances, self.spectrum))

    def least_weights(self, fits: np.ndarray) -> np.ndarray:
        """The likeliest B under its prior that has these fits on the axes, P×r."""
        return fits / self.spectrum @ self.features.T * self.weights

    def mean(self, variances: np.ndarray, residuals: np.ndarray) -> np.ndarray:
        """Of the rotated B given the sparse part, v₀ e_k a_j Σ_n X̃_nj λ_kn R_kn: (..., P, D)."""
        scores = variances[:, None] * self.precisions(variances) * residuals
        return scores @ self.features.T * self.weights


def divergence(precisions: np.ndarray, squares: np.ndarray) -> float:
    """⟨KL(q(B | the sparse part) ‖ p(B))⟩, from λ and ⟨R²⟩."""
    return float(((1 - precisions) * (precisions * squares - 1) - np.log(precisions)).sum() / 2)


def best_variance(axes: Axes, task_variances: np.ndarray, squares: np.ndarray) -> float:
    """The v₀ that minimises Σ_kn [−ln λ_kn + λ_kn ⟨R²⟩_kn]."""
    gains = np.outer(task_variances, axes.spectrum)
    if not (largest := gains.max(initial=0)):
        return _LEAST_SHARE

    def misfit(log_share: float) -> float:
        total = 1 + np.exp(log_share) / largest * gains
        return float((np.log(total) + squares / total).sum())

    logs, step = np.linspace(np.log(_LEAST_SHARE), np.log(_MOST_SHARE), _POINTS, retstep=True)
    best = min(logs, key=misfit)
    found = minimize_scalar(misfit, bounds=(max(best - step, logs[0]), best + step))
    return float(np.exp(min(best, found.x, key=misfit)) / largest)
