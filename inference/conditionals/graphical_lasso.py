"""This module has the penalised update that gives a covariance matrix a sparse inverse.

A *link* is an entry θ_ij off the diagonal of the inverse of the correlation matrix. Each costs
penalty·ln(1 + |θ_ij|/b), where b is ``LINK_SCALE``.

scikit-learn's solver has one penalty for all entries. That shrinks the strong links too, and then
needs false links to explain what they leave. So here each entry has a weight of its own.

In the arguments, ``scatter`` is the mean outer product of ``count`` vectors that have the
covariance. Correlation matrices can be stacked along leading axes.
"""

from typing import NamedTuple

import numpy as np

from ...models._arrays import correlation_of, diagonal, outer
from ...models._constants import LINK_SCALE, TASK_STD_PRIOR

# The logarithmic penalty is replaced by its tangent this many times.
_N_REWEIGHTINGS = 4
# Each weighted graphical lasso takes at most this many steps...
_MAX_STEPS = 200
# ...and is solved once no entry moves, or differs between the two estimates, by as much as this.
_TOLERANCE = 1e-6
# This is added to the diagonal of a sample correlation matrix, so that it has an inverse.
_RIDGE = 1e-6


def log_prior(covariance: np.ndarray, penalty: float) -> np.ndarray:
    """Give the log prior density of a covariance's shape, up to a constant.

    The shape is its correlations, and the ratios of its standard deviations.
    """
    links = np.triu(np.linalg.inv(correlation_of(covariance)), 1)
    links_cost = penalty * np.log1p(np.abs(links) / LINK_SCALE).sum((-2, -1))
    log_std = np.log(diagonal(covariance)) / 2
    log_std_ratios = log_std - log_std.mean(-1, keepdims=True)
    return TASK_STD_PRIOR.log_density(log_std_ratios).sum(-1) - links_cost


class _Iterate(NamedTuple):
    """This is the state of the alternating direction method of multipliers (ADMM).

    The method keeps two estimates of Θ, and drives them together.
    """

    dense: np.ndarray  # this estimate is positive definite
    sparse: np.ndarray  # this one has exact zeros
    dual: np.ndarray  # the running sum of their differences


def _solve_weighted_lasso(scatter: np.ndarray, weights: np.ndarray, start: _Iterate) -> _Iterate:
    """Minimise tr(SΘ) − ln|Θ| + Σ_ij w_ij|θ_ij| by ADMM, for the scatter S and the weights w."""
    dense, sparse, dual = start
    for _ in range(_MAX_STEPS):
        # The dense estimate has a closed form, which changes only the eigenvalues.
        values, vectors = np.linalg.eigh(sparse - dual - scatter)
        new_values = (values + np.sqrt(values**2 + 4)) / 2
        dense = vectors * new_values[..., None, :] @ vectors.mT

        # The sparse estimate is found by soft thresholding.
        previous = sparse
        unthresholded = dense + dual
        sparse = np.sign(unthresholded) * np.maximum(np.abs(unthresholded) - weights, 0)
        dual = unthresholded - sparse

        disagreement = np.abs(sparse - dense).max()
        change = np.abs(sparse - previous).max()
        if max(disagreement, change) < _TOLERANCE:
            break
    return _Iterate(dense, sparse, dual)


def _sparse_inverse(correlation: np.ndarray, strength: float) -> np.ndarray:
    """Give a sparse estimate Θ of the inverse of a sample correlation matrix S.

    It is the local minimum nearest to S⁻¹ of

        tr(SΘ) − ln|Θ| + strength·Σ_{i≠j} ln(1 + |θ_ij|/b)

    The logarithm is replaced by its tangent a few times, and each time that leaves a weighted
    graphical lasso. Those are solved in units in which S⁻¹ has a unit diagonal.
    """
    identity = np.eye(correlation.shape[-1])
    inverse = np.linalg.inv(correlation)
    units = outer(np.sqrt(diagonal(inverse)))
    scaled_scatter = correlation * units
    scaled_inverse = inverse / units
    link_strengths = np.where(identity, 0, strength)

    iterate = _Iterate(dense=scaled_inverse, sparse=scaled_inverse, dual=np.zeros_like(inverse))
    for _ in range(_N_REWEIGHTINGS):
        weights = link_strengths / (LINK_SCALE / units + np.abs(iterate.sparse))
        iterate = _solve_weighted_lasso(scaled_scatter, weights, iterate)

    # The sparse estimate need not be positive definite. So its diagonal is raised until its
    # smallest eigenvalue reaches that of the dense estimate.
    dense_smallest = np.linalg.eigvalsh(iterate.dense)[..., 0]
    sparse_smallest = np.linalg.eigvalsh(iterate.sparse)[..., 0]
    shortfall = (dense_smallest - sparse_smallest).clip(0)
    return (iterate.sparse + shortfall[..., None, None] * identity) * units


def _sparse_correlation(scatter: np.ndarray, count: float, penalty: float) -> np.ndarray:
    """Estimate a correlation matrix that has a sparse inverse."""
    sample_correlation = np.asarray(correlation_of(scatter)) + _RIDGE * np.eye(scatter.shape[-1])
    precision = _sparse_inverse(sample_correlation, penalty / count)
    return np.asarray(correlation_of(np.linalg.inv(precision)))


def _better_estimate(
    old: np.ndarray, new: np.ndarray, scatter: np.ndarray, count: float, penalty: float
) -> np.ndarray:
    """Give whichever of two covariances has the higher penalised likelihood."""

    def log_posterior(covariance: np.ndarray) -> np.ndarray:
        log_determinant = np.linalg.slogdet(covariance).logabsdet
        trace = diagonal(np.linalg.solve(covariance, scatter)).sum(-1)
        return log_prior(covariance, penalty) - count * (log_determinant + trace) / 2

    has_improved = log_posterior(new) > log_posterior(old)
    return np.where(has_improved[..., None, None], new, old)


def update_correlations(
    old: np.ndarray, scatter: np.ndarray, count: float, penalty: float
) -> np.ndarray:
    """Update a stack of correlation matrices. Any that would get worse stays as it is."""
    new = _sparse_correlation(scatter, count, penalty)
    return _better_estimate(old, new, scatter, count, penalty)


def _best_scale(covariance: np.ndarray, scatter: np.ndarray) -> float:
    """Give the factor by which a covariance must be multiplied to suit the scatter best."""
    return np.trace(np.linalg.solve(covariance, scatter)) / len(covariance)


def sparse_covariance(scatter: np.ndarray, count: float, penalty: float) -> np.ndarray:
    """Estimate a covariance that has a sparse inverse, at the size that suits the scatter."""
    # The prior of the variances counts as a few more vectors, which have the mean variance.
    prior_count = 1 / (2 * TASK_STD_PRIOR.std**2)
    sample_variances = np.diag(scatter)
    relative_variances = count * sample_variances + prior_count * sample_variances.mean()
    shape = _sparse_correlation(scatter, count, penalty) * outer(np.sqrt(relative_variances))
    return shape * _best_scale(shape, scatter)


def update_covariance(
    old: np.ndarray, scatter: np.ndarray, count: float, penalty: float
) -> np.ndarray:
    """Update the shape of Σ, unless that would lower the penalised ELBO. Its trace is kept."""
    rescaled_scatter = scatter / _best_scale(old, scatter)
    proposal = sparse_covariance(rescaled_scatter, count, penalty)
    new = _better_estimate(old, proposal, rescaled_scatter, count, penalty)
    return new * np.trace(old) / np.trace(new)
