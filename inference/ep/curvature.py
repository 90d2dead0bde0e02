"""Each task's own curvature, for rows that differ a thousandfold in what they say, as counts do.

A step under the pooled precision would overshoot on the large counts and crawl on the small. So
each such task's step is taken under its own curvature, along the axes of the linear stage. At the
end, the same curvature gives its variances.
"""

import math
from typing import NamedTuple

import numpy as np

from ...models._arrays import Array, namespace, outer
from ...models._likelihoods.tasks import TaskLikelihoods
from ..data.batches import Batch
from ..data.regression import Fits, Response
from .linear import Linear

_MOST_FLOATS = 2e6
_CAUTION = 1e-3
"""Of the pooled precision, added so that no step is over 1,000 times the pooled one."""


class Axes(NamedTuple):
    """The leading axes, and then the intercepts, for the tasks whose curvature varies."""

    of_response: Array  # a response times this gives its coordinates
    to_response: Array
    std: Array  # of the weights along each, (tasks, axes + intercepts)
    prior_proportion: Array  # of the precision there
    squares: Array  # of the rows along each


def leading_axes(
    linear: Linear,
    axes: Array,
    site_noise: Array,
    intercept_norms: Array,
    tasks: np.ndarray,
    n_axes: int | None = None,
) -> Axes:
    """``axes`` are those of ``CellPosterior``."""
    covariance, xp = linear.solution.covariance, namespace(axes)
    n_axes = math.isqrt(int(_MOST_FLOATS / len(tasks))) if n_axes is None else n_axes
    kept = slice(max(len(covariance.spectrum) - n_axes, 0), None)  # the spectrum rises
    spectrum, axes = covariance.spectrum[kept], axes[:, kept]
    if covariance.is_low_rank:
        axes = axes * xp.sqrt(spectrum)
        back = axes.T / xp.maximum(spectrum, 1e-12 * covariance.spectrum[-1])[:, None]
    else:
        back = axes.T / covariance.roots[0].ravel() ** 2
    of_weights = covariance.task_basis[tasks] ** 2 @ covariance.axis_variances()[:, kept]
    variance = xp.hstack([of_weights, linear.intercepts.variance[tasks]])
    squares = xp.concatenate([spectrum, intercept_norms])
    data_proportion = variance * squares / site_noise[tasks, None]
    return Axes(axes, back, variance**0.5, xp.maximum(1 - data_proportion, 1e-12), squares)


def curvatures(batch: Batch, axes: Axes, precision: Array, is_wide: bool) -> Array:
    """Σ_n π_np z_n z_nᵀ for each task, with z the row along the axes."""
    xp, sample_weights = namespace(precision), batch.sample_weights
    along = (
        axes.of_response / sample_weights[:, None] ** 0.5
        if is_wide
        else batch.features @ axes.of_response
    )
    z = xp.hstack([along, batch.intercepts])
    return xp.stack([z.T * (sample_weights * own) @ z for own in precision.T])


def curvature_along(shifts: Fits, axes: Axes, curvature: Array, tasks: np.ndarray) -> Array:
    """The mean precision of each task's rows, weighted by how far their fits have shifted."""
    along = namespace(curvature).hstack(
        [shifts.dual[tasks] @ axes.to_response.T, shifts.intercepts[tasks]]
    )
    met = ((curvature @ along[..., None])[..., 0] * along).sum(1)
    return met / (along**2 @ axes.squares + 1e-300)


def own_steps(
    pooled: Response, axes: Axes, curvature: Array, likelihoods: TaskLikelihoods
) -> Response:
    """What to add to the sites' gradient, so that each weight moves as under its true curvature.

    In units of the linear stage's standard deviations its precision is I, so that is (prior +
    curvature)⁻¹ times the gradient that is still unmatched, ``pooled``.
    """
    xp = namespace(curvature)
    tasks = np.flatnonzero(likelihoods.has_varying_curvature)
    std = axes.std
    gradient = xp.hstack(
        [pooled.of_features[tasks] @ axes.of_response, pooled.of_intercepts[tasks]]
    )
    of_prior = (axes.prior_proportion[:, None] + _CAUTION) * np.eye(std.shape[1])
    precision = curvature * outer(std) + of_prior
    change = xp.linalg.solve(precision, (gradient * std)[..., None])[..., 0] / std - gradient
    change, n_axes = np.eye(len(likelihoods))[:, tasks] @ change, len(axes.to_response)
    return Response(
        pooled.of_features + change[:, :n_axes] @ axes.to_response,
        pooled.of_intercepts + change[:, n_axes:],
    )
