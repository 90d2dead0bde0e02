"""This module gives the effect of one column of X on each task.

The effect is a line, a curve, or one number for each level. It is the change in the linear
predictor when only that column changes, averaged over the training rows.
"""

import itertools
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri

from ...models._random_effects import position_of
from ..checks import check_choice, check_probability, listed
from ..data.curves import Curve
from ..data.kernels import Dependence, Interactions
from ..data.random_effects import RandomEffectTerm
from .credible_sets import DEFAULT_LEVEL
from .fit import Fit
from .mixtures import Mixture, split_noise
from .prediction import target_moments
from .terms import term_variance

# Dependence between rows is faint if its variance is under this proportion of the noise's.
_FAINT_DEPENDENCE = 0.03
# A line or a curve is given at this many evenly spaced values, which are enough to plot it.
_N_VALUES = 50

# If a file lacks a feature's range, a line reaches up to this many standard deviations each way.
_GUESSED_REACH = 2


class _Design(NamedTuple):
    """These are the values of a column at which its effect is given, and their encoding."""

    values: np.ndarray
    features: np.ndarray  # the indices of the model's features that the column makes
    encoded: np.ndarray  # those features at each value, (values, features)
    proportions: np.ndarray | None = None  # of the training rows that have each value, for levels


class _Effect(NamedTuple):
    """This is the posterior of a column's effect at each value, in the user's units."""

    values: np.ndarray
    mean: np.ndarray  # (values, P)
    variance: np.ndarray  # (values, P)
    variance_over_rows: np.ndarray | None  # of the mean effect, (P,); None for a random slope


def _design(fit: Fit, column: int) -> _Design:
    """Choose the values of a column, and encode them."""
    preprocessing = fit.preprocessing
    encoding = preprocessing.encoding
    name = encoding.columns[column]
    levels = encoding.levels[column]
    all_features = np.arange(len(preprocessing.x_mean))
    features = np.flatnonzero(encoding.column_of_feature == column)

    if column in encoding.coordinates and column in encoding.aside:
        raise ValueError(
            f"{name!r} is a column of dependence. To see its part, vary it in predict."
        )
    if column in encoding.aside:
        raise ValueError(f"{name!r} is the exposure, whose effect is fixed.")

    # A category reads one column of its inputs, so the values are repeated in all.
    if levels:
        codes = np.broadcast_to(np.arange(len(levels))[:, None], (len(levels), column + 1))
        indicators = encoding.categories[column].columns(codes)
        proportions = encoding.categories[column].by_level(preprocessing.x_mean[features], total=1)
        return _Design(np.array(levels, object), features, indicators, proportions)

    feature = features[0]
    values = np.linspace(*_observed_range(fit, feature), _N_VALUES)
    for curve, term_features in encoding.terms_of(Curve):
        if curve.place == feature:
            values = np.union1d(values, curve.knots)
            encoded = np.column_stack([values, curve.at(values)])
            return _Design(values, np.append(features, all_features[term_features]), encoded)
    return _Design(values, features, values[:, None])


def _observed_range(fit: Fit, feature: int) -> tuple[float, float]:
    """Give a feature's least and greatest training values, or a guess if an old file lacks them."""
    described = fit.preprocessing.feature_model
    if described.low is not None:
        return described.low[feature], described.low[feature] + described.span[feature]
    for curve, _ in fit.preprocessing.encoding.terms_of(Curve):
        if curve.place == feature:
            return curve.knots[0], curve.knots[-1]
    reach = min(_GUESSED_REACH * described.std[feature], described.span[feature] / 2)
    return described.mean[feature] - reach, described.mean[feature] + reach


def _level_effects(fit: Fit, term: RandomEffectTerm, features: slice) -> _Effect:
    """Give each level's intercept, or its slope for one unit of the feature."""
    encoding = fit.preprocessing.encoding
    levels = np.array(encoding.levels[encoding.columns.index(term.column)], object)
    if term.variances is not None:
        assert term.effects is not None
        mean, variance = term.effects, term.variances[:-1]
    else:
        encoded = np.eye(term.width) if term.basis is None else term.basis
        all_features = np.arange(len(fit.preprocessing.x_mean))
        _, mean, variance, _ = _effect(fit, _Design(levels, all_features[features], encoded))
        if term.unexplained is not None:
            variance = variance + np.outer(term.unexplained, term_variance(fit, features))
    if term.slope is not None:
        return _Effect(levels, mean / term.slope.std, variance / term.slope.std**2, None)
    between_levels = term_variance(fit, features) if term.variances is None else term.variances[-1]
    return _Effect(levels, mean, variance, between_levels)


def _effect_of(fit: Fit, feature: str) -> _Effect:
    """Give the effect of a column of X, or of a random slope, which is named column:feature."""
    encoding = fit.preprocessing.encoding
    terms = {term.name: (term, features) for term, features in encoding.terms_of(RandomEffectTerm)}
    if feature in terms:
        return _level_effects(fit, *terms[feature])
    if slopes := [name for name in terms if name.startswith(f"{feature}=")]:
        raise ValueError(f"{feature!r} has a slope for each level. Name one of {listed(slopes)}.")
    column = position_of(feature, encoding.columns, "effect()")
    if encoding.columns[column] in terms:
        return _level_effects(fit, *terms[encoding.columns[column]])
    return _effect(fit, _design(fit, column))


def _moments(fit: Fit, internal_rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give the posterior mean and variance of these rows' fits, n×P each, in the user's units."""
    preprocessing = fit.preprocessing
    means, variances = fit.weights.components(internal_rows)
    mean = preprocessing.all_tasks(means.mean(0))
    variance = preprocessing.all_tasks(means.var(0) + variances.mean(0))
    return mean * preprocessing.y_scale, variance * preprocessing.y_scale**2


def moments_of_change(
    fit: Fit, features: np.ndarray, changes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Give the mean and variance of what some changes in these features add, (changes, P) each."""
    rows = np.tile(fit.preprocessing.x_mean, (len(changes), 1))
    rows[:, features] += changes
    contrasts = fit.preprocessing.internal_features(rows)
    contrasts[:, -1] = 0  # the intercept is no part of the effect
    return _moments(fit, contrasts)


def _effect(fit: Fit, design: _Design) -> _Effect:
    """Give the posterior mean and variance of the effect at each value of a design."""
    preprocessing = fit.preprocessing
    changes = design.encoded - preprocessing.x_mean[design.features]
    mean, variance = moments_of_change(fit, design.features, changes)

    if design.proportions is not None:
        return _Effect(design.values, mean, variance, design.proportions @ mean**2)
    # A feature and the columns of its curve are uncorrelated.
    parts = (fit.coef * preprocessing.feature_model.std)[:, design.features]
    return _Effect(design.values, mean, variance, (parts**2).sum(1))


def _on_response_scale(fit: Fit, effect: _Effect, z_score: float) -> np.ndarray:
    """Give each target's mean, and the ends of its interval, at each value, (3, values, P).

    The rest of the linear predictor is taken to be normal over the rows, and independent of the
    column. It has the variance that the fit explains, less the column's own.
    """
    preprocessing = fit.preprocessing
    if fit.selection.explained is None or effect.variance_over_rows is None:
        raise ValueError(
            'scale="response" is not available for a random slope, nor for a model that was saved '
            "by an earlier release."
        )
    constant = np.eye(1, fit.weights.mean.shape[1], fit.weights.mean.shape[1] - 1)
    intercept, intercept_variance = _moments(fit, constant)
    predictor = preprocessing.y_mean + intercept + effect.mean
    half_width = z_score * np.sqrt(effect.variance + intercept_variance)

    squared_units = preprocessing.y_scale**2
    explained = preprocessing.all_tasks(fit.selection.explained[:, :-1].sum(1)) * squared_units
    noise = preprocessing.task_matrix(fit.estimates.noise).diagonal() * squared_units
    shared_noise, own_noise = split_noise(fit, noise)
    variance = (explained - effect.variance_over_rows).clip(0) + shared_noise

    def means_at(predictors: np.ndarray) -> np.ndarray:
        variances = np.broadcast_to(variance, predictors.shape)
        return target_moments(
            fit, Mixture(predictors[None], variances[None], own_noise[None, None])
        )[0]

    ends = [means_at(predictor - half_width), means_at(predictor + half_width)]
    # A class gains only at the expense of the others, so each is moved by itself.
    for tasks in preprocessing.likelihoods.class_blocks:
        for task, (end, sign) in itertools.product(tasks, zip(ends, (-1, 1), strict=True)):
            is_task = np.arange(predictor.shape[1]) == task
            end[:, task] = means_at(predictor + sign * half_width * is_task)[:, task]
    return np.array([means_at(predictor), *ends])


def effect_table(fit: Fit, feature: str, level: float, scale: str) -> pd.DataFrame:
    """Tabulate a column's effect and its interval, with a row for each task and value."""
    check_probability("level", level, 0.95)
    check_choice("scale", scale, ("link", "response"))
    effect = _effect_of(fit, feature)
    z_score = ndtri((1 + level) / 2)
    if scale == "response":
        mean, lower, upper = _on_response_scale(fit, effect, z_score)
    else:
        half_width = z_score * np.sqrt(effect.variance)
        mean, lower, upper = effect.mean, effect.mean - half_width, effect.mean + half_width
    tasks = np.array(fit.preprocessing.encoding.tasks, object)
    return pd.DataFrame(
        {
            "task": np.repeat(tasks, len(effect.values)),
            "value": np.tile(effect.values, len(tasks)),
            "effect": mean.T.ravel(),
            "lower": lower.T.ravel(),
            "upper": upper.T.ravel(),
        }
    )


def _dependence_notice(fit: Fit, dependence: Dependence, features: slice) -> str:
    """Give the length scales, unless the dependence is so faint that they mean nothing."""
    preprocessing = fit.preprocessing
    names = [preprocessing.encoding.columns[j] for j in preprocessing.encoding.coordinates]
    variances = (term_variance(fit, features) / preprocessing.y_scale**2)[preprocessing.fitted]
    if (variances < _FAINT_DEPENDENCE * fit.estimates.noise.diagonal()).all():
        return f"The rows show little or no dependence in {listed(names)}."
    reaches = (
        f"{length_scale:.3g} in {name!r}"
        for name, length_scale in zip(names, dependence.length_scales, strict=True)
    )
    return f"The dependence between rows has the length scale {' and '.join(reaches)}."


def term_notices(fit: Fit) -> list[str]:
    """Say which features interact, and how far any dependence between rows reaches."""
    encoding = fit.preprocessing.encoding
    notices = []
    for term, _ in encoding.terms_of(Interactions):
        if term.null_probabilities is None:
            continue
        places = term.places[term.null_probabilities.min(0) < DEFAULT_LEVEL]
        names = dict.fromkeys(encoding.columns[j] for j in encoding.column_of_feature[places])
        finding = "The features interact, though no one of them stands out"
        if len(names) > 1:
            finding = f"The features {listed(names)} interact"
        elif names:
            finding = f"The feature {listed(names)} interacts with others"
        notices.append(
            f"{finding}. Predictions allow for that, but weights and curves are averages."
        )
    for dependence, features in encoding.terms_of(Dependence):
        notices.append(_dependence_notice(fit, dependence, features))
    return notices
