"""Gaussian observations that stand in for any likelihood near a fit."""

import numpy as np

from ...models._arrays import correlation_of
from ...models._likelihoods.tasks import TaskLikelihoods
from ..conditionals.working_response import WorkingResponse, newton_step
from ..data.batches import Batch, open_batches
from ..data.problem import Problem
from ..data.regression import Response, shrink_correlation
from ..numerics.backend import NUMPY
from ..numerics.linalg import solve_observed
from ..posterior.fit import Estimates, Fit

_NEGLIGIBLE = 1e-3


def slopes(
    targets: np.ndarray, mean: np.ndarray, estimates: Estimates, likelihoods: TaskLikelihoods
) -> tuple[np.ndarray, np.ndarray]:
    """The slope and curvature of each cell's log-likelihood in its fit, whatever the row's other
    cells are; zero if it is missing.
    """
    shared, own = likelihoods.split_noise(np.diag(estimates.noise), estimates.shared_noise)
    variance = np.broadcast_to(estimates.fit_variance, mean.shape)
    sites = likelihoods.apply(
        lambda likelihood: likelihood._match_site, targets, mean, variance, own
    )
    found = np.where(np.isnan(targets), 0, sites)
    if len(p := np.flatnonzero(shared > _NEGLIGIBLE * own)):
        found[..., p] = likelihoods.take(p).slopes(targets[:, p], mean[:, p], shared[p], own[p])
    return found[0], found[1]


def row_slopes(
    batch: Batch, mean: np.ndarray, estimates: Estimates, likelihoods: TaskLikelihoods
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each cell's slope, with a row's Gaussian cells taken together; its own curvature; and the sum
    of the rows' curvatures, P×P.
    """
    counts = np.asarray(batch.sample_weights)
    slope, curvature = slopes(np.asarray(batch.targets), mean, estimates, likelihoods)
    total, own = np.diag(counts @ curvature.clip(0)), likelihoods.is_conjugate
    if own.any():
        block, residuals = np.ix_(own, own), np.asarray(batch.targets - mean)[:, own]
        slope[:, own], total[block] = solve_observed(estimates.noise[block], residuals, counts)
    return slope, curvature.clip(0), total


def _sum_rows(
    batch: Batch,
    dual: np.ndarray,
    intercepts: np.ndarray,
    estimates: Estimates,
    is_wide: bool,
    likelihoods: TaskLikelihoods,
) -> tuple[Response, np.ndarray, np.ndarray]:
    mean = np.asarray(batch.fits(dual, intercepts, is_wide))
    slope, _, total = row_slopes(batch, mean, estimates, likelihoods)
    return batch.response(slope, is_wide), total, slope.T * batch.sample_weights @ slope


def fitted_likelihoods(problem: Problem, fit: Fit) -> TaskLikelihoods:
    """Of the standardised tasks, with what they have learnt."""
    record = fit.preprocessing
    units = zip(record.likelihoods.of_task, record.y_mean, record.y_scale, strict=True)
    every = TaskLikelihoods(tuple(own._standardized(*unit) for own, *unit in units))
    return every.take(problem.preprocessing.fitted)


def _slope_covariance(
    curvature: np.ndarray, products: np.ndarray, is_normal: np.ndarray, n_rows: float
) -> np.ndarray:
    """The model says that it is the curvature. Where that knows no correlation, as between labels,
    the slopes' own stands in, and so does their own variance if it is greater.
    """
    if is_normal.all():
        return curvature
    variances = np.where(is_normal, 0, np.diag(products)).clip(np.diag(curvature))
    correlation = correlation_of(shrink_correlation(products + 1e-9 * np.diag(variances), n_rows))
    return np.asarray(correlation * np.sqrt(np.outer(variances, variances)))


def working_data(problem: Problem, fit: Fit) -> WorkingResponse[np.ndarray]:
    """They are fit + Λ⁻¹·slope, for the rows' mean curvature Λ, with the sandwich covariance."""
    data, n_rows = problem.data, float(problem.data.total)
    if problem.is_complete:
        return WorkingResponse(np.asarray(data.response.of_features), fit.estimates.noise)
    fits = data.fits(*problem.split(fit.weights.mean))
    likelihoods = fitted_likelihoods(problem, fit)
    slope, curvature, products = open_batches(problem, NUMPY).sum(
        _sum_rows, fits.dual, fits.intercepts, fit.estimates, likelihoods=likelihoods
    )
    curvature = curvature / n_rows + 1e-12 * np.eye(len(curvature))
    inverse = np.linalg.inv(curvature)
    middle = _slope_covariance(curvature, products / n_rows, likelihoods.is_conjugate, n_rows)
    fitted = problem.whole_fits(fits.weights, fits.intercepts)
    response = newton_step(fitted, slope.of_features, inverse)
    return WorkingResponse(np.asarray(response), inverse @ middle @ inverse)
