"""This module chooses the curves and interactions that a fit with ``smooth`` gets.

If the model were right, their priors would switch off those that are not needed. But a few
outliers, or noise of unequal size, look like a bump to the model. So preliminary fits must also
show that the terms predict left-out rows better.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from ...models._model import Model
from ...models._random_effects import position_of
from ..data.batches import internal_batch
from ..data.encoding import Encoding
from ..data.opening import Opened
from ..data.problem import Problem
from ..data.rows import Chunk, expanded_chunk, sample_rows
from ..data.terms import AddedTerm, Curve, Interactions
from ..diagnostics.residuals import curvature_scores, paired_features, sampled_residuals
from ..posterior.fit import Fit
from ..posterior.summaries import second_moments
from ..selection.working_data import fitted_likelihoods, observation_scores
from ..start import PreliminaryFits

# The terms are made, and their fits are compared, on a sample of up to this many rows.
_SAMPLED_ROWS = 4000
# If there are more features than this, only those that are plainly curved get a curve, and only
# this many interact.
_MAX_SMOOTHED_FEATURES = 50
# The residuals are tested against the products of up to this many features, as pairs grow quickly.
_MAX_PAIRED_FEATURES = 200
# A random effect with more levels than this would make the preliminary fits too slow.
_MAX_LEVELS = 1000
# A larger model must raise the leave-one-out score by this many standard errors. The bar is high
# because a left-out row has still helped to fit the priors, which flatters a term.
_MIN_GAIN_IN_STANDARD_ERRORS = 3.0
# This floor prevents division by zero for a row that decides its own fitted value.
_MIN_ONE_MINUS_LEVERAGE = 1e-3


class _Candidate(NamedTuple):
    """This is a preliminary fit with some curves and interactions."""

    terms: tuple[AddedTerm, ...]
    problem: Problem
    fit: Fit


def _smoothable_features(model: Model, encoding: Encoding, inputs: np.ndarray) -> np.ndarray:
    """List the user's features that ``smooth`` asks for, and that vary in the sampled inputs."""
    features = np.ma.masked_invalid(inputs[:, : encoding.n_user_features])
    varies = (features.max(0) > features.min(0)).filled(False)
    if model.smooth is True:
        return np.flatnonzero(varies)

    columns = [position_of(column, encoding.columns, "smooth") for column in model.smooth]
    for column in columns:
        if column in encoding.aside:
            raise ValueError(
                f"smooth has {encoding.columns[column]!r}, which is no feature, but a random "
                "effect or the exposure. Remove it from smooth."
            )
    is_requested = np.isin(encoding.column_of_feature[: encoding.n_user_features], columns)
    return np.flatnonzero(varies & is_requested)


def _rank_features(
    features: np.ndarray, is_curved: np.ndarray, scores: np.ndarray, fit: Fit
) -> np.ndarray:
    """Put the plainly curved features first, by score, and then the others by weight."""
    curved_scores = np.where(is_curved, scores, 0.0)[features]
    squared_weights = second_moments(fit)[features]
    return features[np.lexsort([-squared_weights, -curved_scores])]


def _make_curves(features: np.ndarray, encoding: Encoding, inputs: np.ndarray) -> tuple[Curve, ...]:
    """Make a curve for each of these features that has enough distinct values."""
    curves = (Curve.learn(encoding.features[j], j, inputs) for j in sorted(features.tolist()))
    return tuple(curve for curve in curves if curve is not None)


def _leave_one_out_scores(candidate: _Candidate, sample: Chunk, linear_fit: Fit) -> np.ndarray:
    """Estimate each row's log predictive density had it been left out, by one Newton step.

    Suppose that the row has the weight w, that its f has the posterior N(m, v), and that its
    log-likelihood has the score g and the information h. Without the row, f has

        v′ = v/(1 − whv)        m′ = m − v′wg

    A task with a noise variance takes that of the linear fit, and leaves out v′, so that it is
    judged by its errors alone.
    """
    fit = candidate.fit
    likelihoods = fitted_likelihoods(candidate.problem, fit)
    chunk = expanded_chunk(fit.preprocessing.encoding, sample)
    batch = internal_batch(fit.preprocessing, chunk)
    targets = np.asarray(batch.targets)
    sample_weights = chunk.sample_weights[:, None]
    (mean,), (variance,) = fit.weights.components(np.hstack([batch.features, batch.intercepts]))
    if batch.offsets is not None:
        mean = mean + batch.offsets

    with np.errstate(invalid="ignore"):  # A missing target is NaN, and is masked at the end.
        score, information = observation_scores(targets, mean, fit.estimates, likelihoods)
        leverage = sample_weights * information * variance
        left_out_variance = variance / (1 - leverage).clip(_MIN_ONE_MINUS_LEVERAGE)
        left_out_mean = mean - left_out_variance * sample_weights * score

        shared_noise, noise = likelihoods.split_noise(
            linear_fit.estimates.noise.diagonal(), linear_fit.estimates.shared_noise
        )
        predictor_variance = np.where(likelihoods.has_noise, 0.0, left_out_variance) + shared_noise
        log_densities = likelihoods.apply(
            lambda likelihood: likelihood._log_predictive_density,
            targets,
            left_out_mean,
            predictor_variance,
            noise,
        )
    return np.where(np.isnan(targets), 0, log_densities).sum(1)


def _is_clear_gain(gains: np.ndarray, sample_weights: np.ndarray) -> bool:
    """Say whether the total of the rows' gains is far above its standard error."""
    mean_gain = np.average(gains, weights=sample_weights)
    standard_error = np.sqrt(sample_weights @ (gains - mean_gain) ** 2)
    return bool(sample_weights @ gains > _MIN_GAIN_IN_STANDARD_ERRORS * standard_error)


def smooth_terms(
    model: Model, opened: Opened, encoding: Encoding, preliminary: PreliminaryFits
) -> tuple[AddedTerm, ...]:
    """Choose the curves and interactions. ``encoding`` already has the random effects.

    The fit gets the curves that the residuals of a linear fit plainly show. Three larger models are
    then tried in turn, and each is kept if it clearly predicts left-out rows better:

    1. a curve for every feature;
    2. interactions among the features whose products predict the residuals;
    3. interactions among all the features.
    """
    sample = sample_rows(opened.rows, opened.whole, _SAMPLED_ROWS)
    inputs = np.asarray(sample.features)
    features = _smoothable_features(model, encoding, inputs)
    random_effects = tuple(term for term in encoding.terms if len(term.names) <= _MAX_LEVELS)

    def fit_with(terms: tuple[AddedTerm, ...]) -> _Candidate:
        with_terms = dataclasses.replace(encoding, terms=terms + random_effects)
        problem, fit = preliminary.fit(opened.with_terms(with_terms))
        return _Candidate(terms, problem, fit)

    linear = fit_with(())
    if not linear.problem.n_tasks:
        return ()

    def better_of(best: _Candidate, larger: _Candidate) -> _Candidate:
        best_scores = _leave_one_out_scores(best, sample, linear.fit)
        larger_scores = _leave_one_out_scores(larger, sample, linear.fit)
        is_better = _is_clear_gain(larger_scores - best_scores, sample.sample_weights)
        return larger if is_better else best

    # Start with the plain curves. A feature's score is relative to its threshold.
    scores, _ = curvature_scores(sampled_residuals(linear.problem, linear.fit))
    is_curved = scores > 1
    ranked = _rank_features(features, is_curved, scores, linear.fit)
    leading = ranked[:_MAX_SMOOTHED_FEATURES]
    plain_curves = _make_curves(leading[is_curved[leading]], encoding, inputs)
    best = fit_with(plain_curves) if plain_curves else linear

    # Try a curve for every feature, unless there are too many features.
    has_too_many = len(ranked) > len(leading)
    curves = plain_curves if has_too_many else _make_curves(leading, encoding, inputs)
    if len(curves) > len(plain_curves):
        best = better_of(best, fit_with(curves))

    # Try the features whose products predict the residuals first, if they are fewer.
    residuals = sampled_residuals(best.problem, best.fit)
    paired = paired_features(residuals, ranked[:_MAX_PAIRED_FEATURES])
    candidate_sets = [paired, leading] if len(paired) < len(leading) else [leading]
    for interacting in candidate_sets:
        n_columns = len(np.unique(encoding.column_of_feature[interacting]))
        if n_columns > 1:  # The indicators of one category cannot interact with each other.
            interactions = Interactions.learn(np.sort(interacting), curves, inputs)
            best = better_of(best, fit_with((*curves, *interactions)))
    return best.terms
