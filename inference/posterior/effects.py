"""This module gives the effect of one column of X on each task.

The effect is a line, a curve, or one number for each level. It is the change in the linear
predictor from a row at the training means, when only that column changes.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri

from ...models._random_effects import position_of
from ..checks import check_probability, listed
from ..data.random_effects import RandomEffectTerm
from ..data.terms import Curve, Interactions
from .credible_sets import DEFAULT_LEVEL, adjusted_group_lfsr
from .fit import Fit
from .terms import term_variance

# A line or a curve is given at this many evenly spaced values, which are enough to plot it.
_N_VALUES = 50

# A line reaches this many standard deviations from the feature's mean, unless half of the feature's
# training range is less.
_MAX_LINE_REACH = 2


class _Design(NamedTuple):
    """These are the values of a column at which its effect is given, and their encoding."""

    values: np.ndarray
    features: np.ndarray  # the indices of the model's features that the column makes
    encoded: np.ndarray  # those features at each value, (values, features)


class _Effect(NamedTuple):
    """This is the posterior of a column's effect at each value, in the user's units."""

    values: np.ndarray
    mean: np.ndarray  # (values, P)
    variance: np.ndarray  # (values, P)


def _design(fit: Fit, column: int) -> _Design:
    """Choose the values of a column, and encode them."""
    preprocessing = fit.preprocessing
    encoding = preprocessing.encoding
    name = encoding.columns[column]
    levels = encoding.levels[column]
    all_features = np.arange(len(preprocessing.x_mean))
    features = np.flatnonzero(encoding.column_of_feature == column)

    if column in encoding.aside:
        raise ValueError(f"{name!r} is the exposure, whose effect is fixed.")

    # A category or a curve reads one column of its inputs, so the values are repeated in all.
    if levels:
        codes = np.broadcast_to(np.arange(len(levels))[:, None], (len(levels), column + 1))
        indicators = encoding.categories[column].columns(codes)
        return _Design(np.array(levels, object), features, indicators)

    for curve, term_features in encoding.terms_of(Curve):
        if curve.place in features:
            evenly_spaced = np.linspace(curve.knots[0], curve.knots[-1], _N_VALUES)
            values = np.union1d(curve.knots, evenly_spaced)
            inputs = np.broadcast_to(values[:, None], (len(values), encoding.n_user_features))
            encoded = np.column_stack([values, curve.columns(inputs)])
            return _Design(values, np.append(features, all_features[term_features]), encoded)

    feature = features[0]
    feature_model = preprocessing.feature_model
    reach = min(_MAX_LINE_REACH * feature_model.std[feature], feature_model.span[feature] / 2)
    values = preprocessing.x_mean[feature] + reach * np.linspace(-1, 1, _N_VALUES)
    return _Design(values, features, values[:, None])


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
        _, mean, variance = _effect(fit, _Design(levels, all_features[features], encoded))
        if term.unexplained is not None:
            variance = variance + np.outer(term.unexplained, term_variance(fit, features))
    unit = 1.0 if term.slope is None else term.slope.std
    return _Effect(levels, mean / unit, variance / unit**2)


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


def _effect(fit: Fit, design: _Design) -> _Effect:
    """Give the posterior mean and variance of the effect at each value of a design."""
    preprocessing = fit.preprocessing
    rows = np.tile(preprocessing.x_mean, (len(design.values), 1))
    rows[:, design.features] = design.encoded
    contrasts = preprocessing.internal_features(rows)
    contrasts[:, -1] = 0  # the intercept is no part of the effect

    means, variances = fit.weights.components(contrasts)
    mean = preprocessing.all_tasks(means.mean(0))
    variance = preprocessing.all_tasks(means.var(0) + variances.mean(0))
    return _Effect(design.values, mean * preprocessing.y_scale, variance * preprocessing.y_scale**2)


def effect_table(fit: Fit, feature: str, level: float) -> pd.DataFrame:
    """Tabulate a column's effect and its interval, with a row for each task and value."""
    check_probability("level", level, 0.95)
    encoding = fit.preprocessing.encoding
    values, mean, variance = _effect_of(fit, feature)
    half_width = ndtri((1 + level) / 2) * np.sqrt(variance)
    tasks = np.array(encoding.tasks, object)
    return pd.DataFrame(
        {
            "task": np.repeat(tasks, len(values)),
            "value": np.tile(values, len(tasks)),
            "effect": mean.T.ravel(),
            "lower": (mean - half_width).T.ravel(),
            "upper": (mean + half_width).T.ravel(),
        }
    )


def term_notices(fit: Fit) -> list[str]:
    """Give a notice if any interactions are selected, as the summary does not show them."""
    encoding = fit.preprocessing.encoding
    interactions = list(encoding.terms_of(Interactions))
    if not interactions:
        return []

    lfsr = adjusted_group_lfsr(fit)
    for term, features in interactions:
        if lfsr[features].min() < DEFAULT_LEVEL:
            names = listed(encoding.features[feature] for feature in term.places)
            return [
                f"Some of {names} interact. Predictions allow for that, but weights and curves are "
                "averages, and a feature that only interacts is not selected."
            ]
    return []
