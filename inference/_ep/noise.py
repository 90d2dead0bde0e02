"""What the residuals say about Ψ, allowing for the degrees of freedom that the fit has used."""

from typing import NamedTuple

from ...models._arrays import Array, Scalar, namespace
from .._data.regression import Data
from .linear import Linear


class Residuals(NamedTuple):
    """Of the Gaussian tasks, on the host."""

    correlation: Array  # of each pair, in the rows that have both
    dof: Array  # that are left to each pair; on the diagonal, to each task
    held_out: Array  # each task's sum of squared errors, had each row been left out in turn
    response: Array  # of the residuals, as the linear stage sees them
    squares: Array  # the sum of theirs


def rows_left(linear: Linear, data: Data) -> Array:
    """N less the degrees of freedom of each rotated task's fit."""
    used = (data.offset_norms > 0).sum() + linear.solution.covariance.degrees_of_freedom()
    return (data.total - used).clip(1e-6)


def held_out_variance(linear: Linear, data: Data) -> Array:
    """Of a typical row's fit in each rotated task, were that row left out."""
    return data.total / rows_left(linear, data) - 1


def correlation_of(covariance: Array) -> Array:
    xp = namespace(covariance)
    std = xp.sqrt(xp.diag(covariance).clip(1e-300))
    return covariance / xp.outer(std, std)


def shrink_correlation(covariance: Array, n_rows: Scalar) -> Array:
    """Pull the correlations towards zero by as much as sampling alone would have spread them.

    What an eigenvalue has above the Marchenko–Pastur edge is a shared factor, and is kept.
    """
    xp, size = namespace(covariance), len(covariance)
    values, vectors = xp.linalg.eigh(correlation_of(covariance))
    bulk = xp.clip(values, 0, (1 + xp.sqrt(size / n_rows)) ** 2)
    sampling_variance = bulk.mean() ** 2 * (size - 1) / n_rows
    shrinkage = xp.clip(sampling_variance / (bulk.var() + 1e-300), size / (size + n_rows), 1)
    shrunk = (vectors * (xp.maximum(values, 0) - shrinkage * (bulk - bulk.mean()))) @ vectors.T
    rescale = xp.sqrt(xp.diag(covariance) / xp.diag(shrunk))
    return shrunk * xp.outer(rescale, rescale)
