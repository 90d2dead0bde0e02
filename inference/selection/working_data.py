"""This module gives the score and the information of the observations, at a finished fit.

From them it makes a working response: Gaussian observations that stand in for any likelihood near
the fit. The score and the information are the first and the negative second derivative of the
log-likelihood with respect to a fitted value.
"""

from typing import NamedTuple

import numpy as np

from ...models._arrays import correlation_of
from ...models._likelihoods.largest_normal import winner_posterior
from ...models._likelihoods.tasks import TaskLikelihoods
from ..conditionals.working_response import WorkingResponse, newton_step
from ..data.batches import Batch, open_batches
from ..data.problem import Problem
from ..data.regression import Response, shrink_correlation
from ..data.rows import Chunk
from ..numerics.backend import NUMPY
from ..numerics.linalg import solve_observed
from ..posterior.fit import Estimates, Fit

# The noise that a task shares with others is ignored if it is under this proportion of its own.
_MIN_SHARED_NOISE_RATIO = 1e-3
# This is added to the diagonal of the mean information, so that it can be inverted.
_INFORMATION_JITTER = 1e-12
# This multiple of the scores' variances is added to their products, so that none of them is zero.
_PRODUCTS_JITTER = 1e-9
# A common shift of a target's classes gets this proportion of the information of a typical class.
# That is too little to decide on which of the classes an effect acts.
_SHIFT_INFORMATION = 0.01


class ObservationScores(NamedTuple):
    """These are the derivatives of each observation's log-likelihood, N×P. Missing values get 0."""

    score: np.ndarray
    information: np.ndarray


class RowScores(NamedTuple):
    """These are the derivatives of each row's log-likelihood."""

    score: np.ndarray  # N×P
    information: np.ndarray  # of each observation by itself, N×P
    total_information: np.ndarray  # between the tasks, summed over the rows, P×P


def fitted_likelihoods(problem: Problem, fit: Fit) -> TaskLikelihoods:
    """Give the likelihoods of the standardised tasks, with the parameters that the fit learnt."""
    preprocessing = fit.preprocessing
    tasks = zip(
        preprocessing.likelihoods.by_task, preprocessing.y_mean, preprocessing.y_scale, strict=True
    )
    standardized = tuple(likelihood._standardized(mean, scale) for likelihood, mean, scale in tasks)
    return TaskLikelihoods(standardized).take(problem.preprocessing.fitted)


def fitted_values(fit: Fit, rows: Chunk) -> np.ndarray:
    """Give the fitted values of some training rows, on the internal scale, n×P."""
    preprocessing = fit.preprocessing
    slopes = fit.standardized * preprocessing.x_factor
    intercepts = fit.weights.mean[:, -1] - slopes @ preprocessing.x_mean
    fitted = rows.features @ slopes.T + intercepts
    if rows.offsets is None:
        return fitted
    return fitted + preprocessing.internal_offsets(rows.offsets)


def observation_scores(
    targets: np.ndarray, mean: np.ndarray, estimates: Estimates, likelihoods: TaskLikelihoods
) -> ObservationScores:
    """Give each observation's score and information at its fitted value, ``mean``.

    Each observation is taken by itself, whatever the other observations in its row are.
    """
    shared_noise, unshared_noise = likelihoods.split_noise(
        np.diag(estimates.noise), estimates.shared_noise
    )
    derivatives = np.empty((2, *mean.shape))

    # Where a likelihood cannot absorb the shared noise, that noise is integrated out numerically.
    is_integrated = shared_noise > _MIN_SHARED_NOISE_RATIO * unshared_noise
    if len(tasks := np.flatnonzero(is_integrated)):
        derivatives[..., tasks] = likelihoods.take(tasks).score_and_information(
            targets[:, tasks], mean[:, tasks], shared_noise[tasks], unshared_noise[tasks]
        )
    if len(tasks := np.flatnonzero(~is_integrated)):
        fit_variance = np.broadcast_to(estimates.fit_variance, mean.shape)
        matched = likelihoods.take(tasks).apply(
            lambda likelihood: likelihood._match_site,
            *(array[..., tasks] for array in (targets, mean, fit_variance, unshared_noise)),
        )
        derivatives[..., tasks] = np.where(np.isnan(targets[:, tasks]), 0, matched)
    return ObservationScores(score=derivatives[0], information=derivatives[1])


def _information_between_classes(
    *,
    targets: np.ndarray,
    cavity_mean: np.ndarray,
    cavity_variance: np.ndarray,
    sample_weights: np.ndarray,
    trace: float,
) -> np.ndarray:
    """Sum the information of one target's classes over the rows, K×K, and scale it to this trace.

    The trace is that of the classes' sites, which allow for the variance of the cavities.
    """
    posterior = winner_posterior(targets > 0, cavity_mean, 1 + cavity_variance)
    is_observed = ~np.isnan(targets[:, 0])
    information = posterior.total_information(np.where(is_observed, sample_weights, 0.0))
    return information * trace / (np.trace(information) + _INFORMATION_JITTER)


def row_scores(
    batch: Batch, mean: np.ndarray, estimates: Estimates, likelihoods: TaskLikelihoods
) -> RowScores:
    """Give each row's score and information at its fitted values, ``mean``."""
    sample_weights = np.asarray(batch.sample_weights)
    score, information = observation_scores(np.asarray(batch.targets), mean, estimates, likelihoods)
    information = information.clip(0)
    total_information = np.diag(sample_weights @ information)
    for tasks in likelihoods.class_blocks:
        block = np.ix_(tasks, tasks)
        variance = np.broadcast_to(estimates.fit_variance, mean.shape)[:, tasks]
        total_information[block] = _information_between_classes(
            targets=np.asarray(batch.targets)[:, tasks],
            cavity_mean=mean[:, tasks] - variance * score[:, tasks],
            cavity_variance=variance,
            sample_weights=sample_weights,
            trace=np.trace(total_information[block]),
        )
    is_gaussian = likelihoods.is_conjugate
    if is_gaussian.any():
        # Gaussian tasks can share noise, so their scores are solved for together.
        block = np.ix_(is_gaussian, is_gaussian)
        residuals = np.asarray(batch.targets - mean)[:, is_gaussian]
        score[:, is_gaussian], total_information[block] = solve_observed(
            estimates.noise[block], residuals, sample_weights
        )
    return RowScores(score, information, total_information)


class _RowSums(NamedTuple):
    """This is what a pass over the rows collects."""

    score: Response
    information: np.ndarray  # P×P
    score_products: np.ndarray  # P×P


def _sum_rows(
    batch: Batch,
    dual: np.ndarray,
    intercepts: np.ndarray,
    estimates: Estimates,
    is_wide: bool,
    likelihoods: TaskLikelihoods,
) -> _RowSums:
    """Collect one batch's sums, at the fit that has this dual and these intercepts."""
    mean = np.asarray(batch.fits(dual, intercepts, is_wide))
    score, _, total_information = row_scores(batch, mean, estimates, likelihoods)
    return _RowSums(
        score=batch.response(score, is_wide),
        information=total_information,
        score_products=score.T * batch.sample_weights @ score,
    )


def _score_covariance(
    information: np.ndarray, score_products: np.ndarray, is_gaussian: np.ndarray, n_rows: float
) -> np.ndarray:
    """Give the covariance of a row's scores, from the rows' mean information and mean products.

    If the model is right, it is the information. But the information knows of no correlation
    between tasks that are not Gaussian, such as labels. So if there are any, the scores' empirical
    correlations stand in, and so does such a task's empirical variance if that is the larger.
    """
    if is_gaussian.all():
        return information
    model_variances = np.diag(information)
    larger_variances = np.maximum(np.diag(score_products), model_variances)
    variances = np.where(is_gaussian, model_variances, larger_variances)
    shrunk = shrink_correlation(score_products + _PRODUCTS_JITTER * np.diag(variances), n_rows)
    return np.asarray(correlation_of(shrunk) * np.sqrt(np.outer(variances, variances)))


def _with_informative_shifts(
    information: np.ndarray, score_covariance: np.ndarray, class_blocks: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Give a common shift of each block of classes a little information, and the scores to match.

    The likelihood has none, so the working response would have an infinite variance along the
    shift. The scores of classes sum to zero, which shrunken correlations would miss. So their
    covariance is the information, scaled to the scores' total variance.
    """
    information = information.copy()
    score_covariance = score_covariance.copy()
    for tasks in class_blocks:
        block = np.ix_(tasks, tasks)
        trace = np.trace(information[block])
        dispersion = np.trace(score_covariance[block]) / trace
        information[block] += _SHIFT_INFORMATION * trace / len(tasks) ** 2
        score_covariance[tasks] = 0
        score_covariance[:, tasks] = 0
        score_covariance[block] = dispersion * information[block]
    return information, score_covariance


def working_response_at(problem: Problem, fit: Fit) -> WorkingResponse[np.ndarray]:
    """Give the working response z = f + Λ⁻¹g, with the sandwich estimate of its covariance.

    Here f are the fitted values, g are the scores, and Λ is the mean information of a row. Targets
    that are Gaussian and complete are their own working response.
    """
    data = problem.data
    if problem.is_complete:
        return WorkingResponse(np.asarray(data.response.of_features), fit.estimates.noise)

    fits = data.fits(*problem.split(fit.weights.mean))
    likelihoods = fitted_likelihoods(problem, fit)
    sums = open_batches(problem, NUMPY).sum(
        _sum_rows, fits.dual, fits.intercepts, fit.estimates, likelihoods=likelihoods
    )
    n_rows = float(data.total)
    information = sums.information / n_rows + _INFORMATION_JITTER * np.eye(problem.n_tasks)
    score_covariance = _score_covariance(
        information, sums.score_products / n_rows, likelihoods.is_conjugate, n_rows
    )
    information, score_covariance = _with_informative_shifts(
        information, score_covariance, likelihoods.class_blocks
    )
    inverse_information = np.linalg.inv(information)
    fitted = problem.fits_with_excluded(fits.weights, fits.intercepts)
    response = newton_step(fitted, sums.score.of_features, inverse_information)
    noise = inverse_information @ score_covariance @ inverse_information
    return WorkingResponse(np.asarray(response), noise)
