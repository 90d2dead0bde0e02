"""This module divides the variance of each task among its sources."""

import numpy as np

from ..conditionals.working_response import WorkingResponse
from ..data.problem import Problem
from ..posterior.credible_sets import in_signals
from ..posterior.fit import Fit
from ..posterior.terms import random_variance

# Taking away the noise that stands for a smaller sample leaves at least this proportion.
_MIN_NOISE_KEPT = 1e-3
# This keeps the reciprocal of a variance of zero finite.
_TINY = 1e-300


def _variance_of_fits(problem: Problem, weights: np.ndarray, intercepts: np.ndarray) -> np.ndarray:
    """Give the variance over the rows of each task's fit by these weights alone."""
    fits = problem.data.fits(weights, np.zeros_like(intercepts))
    return np.asarray(fits.squares()) / problem.data.total


def _variance_from_uncertainty(
    problem: Problem, fit: Fit, is_random: np.ndarray, noise_variances: np.ndarray
) -> np.ndarray:
    """Give what the features explain beyond the fit of their mean weights, (P,).

    That is the posterior variance of a typical fitted value, without the share of any random
    effects. It is combined harmonically with the noise variance, which it therefore cannot exceed.
    """
    fit_variance = fit.estimates.fit_variance
    if is_random.any():
        feature_std = problem.source.feature_model.std * fit.preprocessing.x_factor
        by_feature = fit.estimates.std**2 * feature_std**2
        fit_variance = fit_variance * by_feature[:, ~is_random].sum(1) / by_feature.sum(1)
    return 1 / (1 / (fit_variance + _TINY) + 1 / noise_variances)


def explained_variance(
    problem: Problem, fit: Fit, working: WorkingResponse[np.ndarray]
) -> np.ndarray:
    """Give the variance that each source adds to each task, (P, 4 or 5).

    The sources are the covariates, the features in credible sets, all the other features, the
    random effects and dependence if there are any, and the noise.
    """
    data = problem.data
    order = problem.layout.order
    working_noise = np.diag(working.noise)
    is_random = problem.source.encoding.is_random
    weights, intercepts = problem.split(fit.weights.mean)
    weights = np.where(is_random[order], 0, weights)

    covariates = intercepts[:, :-1] ** 2 @ data.intercept_norms[:-1] / data.total

    if problem.excluded is None:
        all_features = _variance_of_fits(problem, weights, intercepts)
    else:
        all_features = (problem.fits_with_excluded(weights, intercepts) ** 2).sum(1) / data.total
    all_features += _variance_from_uncertainty(problem, fit, is_random, working_noise)
    selected_weights = np.where(in_signals(fit)[order], weights, 0)
    selected = np.minimum(_variance_of_fits(problem, selected_weights, intercepts), all_features)
    sources = [covariates, selected, all_features - selected]

    if is_random.any():
        standardized = random_variance(fit) / fit.preprocessing.y_scale**2
        sources.append(standardized[fit.preprocessing.fitted])

    # A target such as a count has no noise variance, so that of its working response stands in.
    lacks_noise = problem.hierarchy.likelihoods.has_unbounded_information
    noise = np.where(lacks_noise, working_noise, np.diag(fit.estimates.noise))
    added_noise = problem.source.summary.added_noise
    if added_noise is not None:
        added = (added_noise / fit.preprocessing.y_scale**2)[fit.preprocessing.fitted]
        noise = np.maximum(noise - added, _MIN_NOISE_KEPT * noise)
    sources.append(noise)
    return np.column_stack(sources)
