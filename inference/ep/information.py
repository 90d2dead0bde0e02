"""This module finds a task's own information matrix, where its rows differ widely in information.

The linear stage gives all the rows of a task one *common precision*. But one count can say a
thousand times as much as another. A Newton step under the common precision would overshoot on the
large counts, and crawl on the small ones. So such a task takes its step under its own information,

    Σ_n π_np x_n x_nᵀ

where π_np is the precision of the site of observation (n, p). That matrix is computed only along
the leading eigenvectors of the linear stage, and the intercepts. After the last iteration, it also
corrects the task's posterior variances.
"""

import math
from typing import NamedTuple

import numpy as np

from ...models._arrays import Array, namespace, outer
from ...models._likelihoods.tasks import TaskLikelihoods
from ..data.batches import Batch
from ..data.regression import Fits, Response
from .linear import LinearStage

# The information matrices of all the tasks have at most this many elements, which bounds the cost.
_MAX_ELEMENTS = 2e6
# This much of the common precision is added, so that no step is over 1,000 times the common step.
_RIDGE = 1e-3
# An eigenvalue counts as at least this proportion of the largest when it is divided by.
_MIN_EIGENVALUE_RATIO = 1e-12
# The proportion of a precision that comes from the prior is floored here, despite any rounding.
_MIN_PRIOR_PROPORTION = 1e-12
# This keeps a shift of zero from being divided by.
_TINY = 1e-300


class InformationBasis(NamedTuple):
    """The *directions* of the information matrices: some eigenvectors, and then the intercepts."""

    from_response: Array  # a response times this matrix gives its coordinates on the eigenvectors
    to_response: Array  # those coordinates times this matrix give a response
    std: Array  # the posterior standard deviation of the weights, (tasks, directions)
    prior_proportion: Array  # of the posterior precision, (tasks, directions)
    squares: Array  # the sum of the squared coordinates of the rows, (directions,)


def information_basis(
    linear: LinearStage,
    eigenvectors: Array,
    response_noise: Array,
    intercept_norms: Array,
    tasks: np.ndarray,
    n_eigenvectors: int | None = None,
) -> InformationBasis:
    """Choose the leading eigenvectors for these tasks, by default as many as can be afforded.

    ``eigenvectors`` are those of ``PosteriorForRows``. ``response_noise`` is the diagonal of Π⁻¹.
    """
    xp = namespace(eigenvectors)
    covariance = linear.solution.covariance
    if n_eigenvectors is None:
        n_eigenvectors = math.isqrt(int(_MAX_ELEMENTS / len(tasks)))
    # The eigenvalues are in increasing order.
    leading = slice(max(len(covariance.spectrum) - n_eigenvectors, 0), None)
    eigenvalues = covariance.spectrum[leading]

    from_response = eigenvectors[:, leading]
    if covariance.is_low_rank:
        from_response = from_response * xp.sqrt(eigenvalues)
        min_eigenvalue = _MIN_EIGENVALUE_RATIO * covariance.spectrum[-1]
        to_response = from_response.T / xp.maximum(eigenvalues, min_eigenvalue)[:, None]
    else:
        to_response = from_response.T / covariance.roots[0].ravel() ** 2

    weight_variance = covariance.task_basis[tasks] ** 2 @ covariance.axis_variances()[:, leading]
    variance = xp.hstack([weight_variance, linear.intercepts.variance[tasks]])
    squares = xp.concatenate([eigenvalues, intercept_norms])
    data_proportion = variance * squares / response_noise[tasks, None]
    return InformationBasis(
        from_response=from_response,
        to_response=to_response,
        std=variance**0.5,
        prior_proportion=xp.maximum(1 - data_proportion, _MIN_PRIOR_PROPORTION),
        squares=squares,
    )


def task_information(
    batch: Batch, basis: InformationBasis, precisions: Array, is_wide: bool
) -> Array:
    """Give Σ_n π_np x_n x_nᵀ over a batch of rows, (tasks, directions, directions).

    ``precisions`` is π, (rows, tasks), and x_n holds the coordinates of row n in the basis.
    """
    xp = namespace(precisions)
    sample_weights = batch.sample_weights
    if is_wide:
        feature_coordinates = basis.from_response / sample_weights[:, None] ** 0.5
    else:
        feature_coordinates = batch.features @ basis.from_response
    x = xp.hstack([feature_coordinates, batch.intercepts])
    weighted = (x * roots[:, None] for roots in (sample_weights * precisions.T) ** 0.5)
    return xp.stack([rows.T @ rows for rows in weighted])


def information_along(
    shifts: Fits, basis: InformationBasis, information: Array, tasks: np.ndarray
) -> Array:
    """Give each task's mean of π_np, with each row weighted by its fitted value's squared shift."""
    xp = namespace(information)
    coordinates = xp.hstack([shifts.dual[tasks] @ basis.to_response.T, shifts.intercepts[tasks]])
    weighted_squares = ((information @ coordinates[..., None])[..., 0] * coordinates).sum(1)
    return weighted_squares / (coordinates**2 @ basis.squares + _TINY)


def precondition_score(
    score: Response, basis: InformationBasis, information: Array, likelihoods: TaskLikelihoods
) -> Response:
    """Alter a score, so that the linear stage moves each task as if under its own information.

    In units of its own standard deviations, the linear stage has the precision I, so its move is
    the score itself. The altered score is therefore (prior precision + information)⁻¹·score. The
    other tasks and the other directions keep their scores.
    """
    xp = namespace(information)
    tasks = np.flatnonzero(likelihoods.has_unbounded_information)
    std = basis.std
    coordinates = xp.hstack(
        [score.of_features[tasks] @ basis.from_response, score.of_intercepts[tasks]]
    )
    prior_precision = (basis.prior_proportion[:, None] + _RIDGE) * np.eye(std.shape[1])
    precision = information * outer(std) + prior_precision
    standardized_move = xp.linalg.solve(precision, (coordinates * std)[..., None])[..., 0]

    to_all_tasks = np.eye(len(likelihoods))[:, tasks]
    change = to_all_tasks @ (standardized_move / std - coordinates)
    n_eigenvectors = len(basis.to_response)
    return Response(
        score.of_features + change[:, :n_eigenvectors] @ basis.to_response,
        score.of_intercepts + change[:, n_eigenvectors:],
    )
