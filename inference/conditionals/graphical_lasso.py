"""The penalised step that gives a covariance a sparse inverse. Matrices can be stacked.

scikit-learn's solver has one penalty for all entries. That shrinks the strong links too, and then
needs false ones to explain what they leave, so here each entry has a weight of its own.
"""

import numpy as np

from ...models._arrays import correlation_of, diagonal, outer
from ...models._constants import LINK_SCALE, TASK_STD_PRIOR

_REWEIGHTINGS, _MOST_STEPS, _TOLERANCE = 4, 200, 1e-6


def log_prior(covariance: np.ndarray, penalty: float) -> np.ndarray:
    """Of its correlations and of its standard deviations' ratios, up to a constant."""
    links = np.triu(np.linalg.inv(correlation_of(covariance)), 1)
    log_std = np.log(diagonal(covariance)) / 2
    of_std = TASK_STD_PRIOR.log_density(log_std - log_std.mean(-1, keepdims=True)).sum(-1)
    return of_std - penalty * np.log1p(np.abs(links) / LINK_SCALE).sum((-2, -1))


def sparse_inverse(correlation: np.ndarray, strength: float) -> np.ndarray:
    """Θ that minimises tr(SΘ) − ln|Θ| + strength·Σ_{i≠j} ln(1 + |θ_ij|/b), nearest to S⁻¹.

    The logarithm is replaced by its tangent a few times, and each weighted graphical lasso is
    solved by the alternating direction method of multipliers, with Θ scaled to a unit diagonal.
    """
    sparse, dual = np.linalg.inv(correlation), np.zeros_like(correlation)
    unit = outer(np.sqrt(diagonal(sparse)))
    scatter, sparse, is_link = correlation * unit, sparse / unit, 1 - np.eye(unit.shape[-1])
    for _ in range(_REWEIGHTINGS):
        weights = is_link * strength / (LINK_SCALE / unit + np.abs(sparse))
        for _ in range(_MOST_STEPS):
            values, vectors = np.linalg.eigh(sparse - dual - scatter)
            dense = vectors * (values + np.sqrt(values**2 + 4))[..., None, :] / 2 @ vectors.mT
            last, total = sparse, dense + dual
            sparse = np.sign(total) * np.maximum(np.abs(total) - weights, 0)
            dual = total - sparse
            if max(np.abs(sparse - dense).max(), np.abs(sparse - last).max()) < _TOLERANCE:
                break
    shortfall = np.linalg.eigvalsh(dense)[..., 0] - np.linalg.eigvalsh(sparse)[..., 0]
    return (sparse + shortfall.clip(0)[..., None, None] * (1 - is_link)) * unit


def _better(
    old: np.ndarray, new: np.ndarray, scatter: np.ndarray, count: float, penalty: float
) -> np.ndarray:
    def objective(matrix: np.ndarray) -> np.ndarray:
        misfit = np.linalg.slogdet(matrix)[1] + diagonal(np.linalg.solve(matrix, scatter)).sum(-1)
        return log_prior(matrix, penalty) - count * misfit / 2

    return np.where((objective(new) > objective(old))[..., None, None], new, old)


def _sparse_correlation(scatter: np.ndarray, count: float, penalty: float) -> np.ndarray:
    ridged = np.asarray(correlation_of(scatter)) + 1e-6 * np.eye(scatter.shape[-1])
    return np.asarray(correlation_of(np.linalg.inv(sparse_inverse(ridged, penalty / count))))


def update_correlations(
    old: np.ndarray, scatter: np.ndarray, count: float, penalty: float
) -> np.ndarray:
    """Correlation matrices, given the mean scatter of ``count`` vectors that have each."""
    return _better(old, _sparse_correlation(scatter, count, penalty), scatter, count, penalty)


def sparse_covariance(scatter: np.ndarray, count: float, penalty: float) -> np.ndarray:
    """At the size that suits the scatter. The variances' prior counts as a few more vectors."""
    variances = count * np.diag(scatter) + np.diag(scatter).mean() / (2 * TASK_STD_PRIOR.std**2)
    new = _sparse_correlation(scatter, count, penalty) * outer(np.sqrt(variances))
    return new * np.trace(np.linalg.solve(new, scatter)) / len(new)


def update_covariance(
    old: np.ndarray, scatter: np.ndarray, count: float, penalty: float
) -> np.ndarray:
    """The shape of Σ, at the old one's size, unless that would lower the penalised ELBO."""
    scatter = scatter / np.trace(np.linalg.solve(old, scatter)) * len(old)
    new = _better(old, sparse_covariance(scatter, count, penalty), scatter, count, penalty)
    return new * np.trace(old) / np.trace(new)
