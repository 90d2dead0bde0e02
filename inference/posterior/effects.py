"""The effect of one column on each task: a line, a curve, or one value for each level."""

import numpy as np
import pandas as pd
from scipy.special import ndtri

from ..checks import check_probability, listed
from ..data.encoding import position_of
from ..data.terms import Curve, Interactions, RandomEffect
from .credible_sets import LEVEL, group_rates
from .fit import Fit

_POINTS = 50


def _contrasts(fit: Fit, column: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Some values of a column, the features that it makes, and those at each value."""
    record, encoding = fit.preprocessing, fit.preprocessing.encoding
    name, levels = encoding.columns[column], encoding.levels[column]
    own, every = np.flatnonzero(encoding.column_of_feature == column), np.arange(len(record.x_mean))
    for random, features in encoding.terms_of(RandomEffect):
        if random.column == name:
            return np.array(levels, object), every[features], np.eye(random.width)
    if column in encoding.aside:
        raise ValueError(f"{name!r} is the exposure, whose effect is fixed.")
    if levels:
        codes = np.broadcast_to(np.arange(len(levels))[:, None], (len(levels), column + 1))
        return np.array(levels, object), own, encoding.categories[column].columns(codes)
    for curve, features in encoding.terms_of(Curve):
        if curve.place in own:
            values = np.union1d(curve.knots, np.linspace(curve.knots[0], curve.knots[-1], _POINTS))
            inputs = np.broadcast_to(values[:, None], (len(values), encoding.n_own))
            columns = np.column_stack([values, curve.columns(inputs)])
            return values, np.append(own, every[features]), columns
    model = record.feature_model
    reach = 1.0 if model is None else min(2 * model.std[own[0]], model.span[own[0]] / 2)
    values = record.x_mean[own] + reach * np.linspace(-1, 1, _POINTS)
    return values, own, values[:, None]


def _moments(fit: Fit, column: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The values, and the effect's mean and variance at each, (values, P)."""
    record, encoding = fit.preprocessing, fit.preprocessing.encoding
    for term, _ in encoding.terms_of(RandomEffect):
        if term.column == encoding.columns[column] and term.variances is not None:
            assert term.effects is not None
            return np.array(encoding.levels[column], object), term.effects, term.variances[:-1]
    values, features, own = _contrasts(fit, column)
    rows = np.tile(record.x_mean, (len(values), 1))
    rows[:, features] = own
    rows = record.internal_features(rows)
    rows[:, -1] = 0
    means, variances = fit.weights.components(rows)
    mean, variance = means.mean(0), means.var(0) + variances.mean(0)
    scale = record.y_scale
    return values, record.all_tasks(mean) * scale, record.all_tasks(variance) * scale**2


def effect_table(fit: Fit, feature: str, level: float) -> pd.DataFrame:
    check_probability("level", level, 0.95)
    encoding = fit.preprocessing.encoding
    values, mean, variance = _moments(fit, position_of(feature, encoding.columns, "effect()"))
    half = ndtri((1 + level) / 2) * np.sqrt(variance)
    columns = {"effect": mean, "lower": mean - half, "upper": mean + half}
    tasks = np.array(encoding.tasks, object)
    return pd.DataFrame(
        {"task": np.repeat(tasks, len(values)), "value": np.tile(values, len(tasks))}
        | {name: own.T.ravel() for name, own in columns.items()}
    )


def term_notices(fit: Fit) -> list[str]:
    """Of interactions, on which the summary is silent."""
    encoding = fit.preprocessing.encoding
    if not (terms := list(encoding.terms_of(Interactions))):
        return []
    rates = group_rates(fit)
    kept = [term for term, own in terms if rates[own].min() < LEVEL]
    return [
        f"Some of {listed(encoding.features[j] for j in term.places)} interact. Predictions allow "
        "for that, but weights and curves are averages, and a feature that only interacts is not "
        "selected."
        for term in kept[:1]
    ]
