"""Keeping the names and effects of small levels, such as patients, out of a saved model.

The effect of a level with few rows is nearly the mean of its targets. All functions here take a fit
whose weights are standardised already, and whose random effects are tabulated.
"""

import dataclasses
from collections.abc import Iterable

import numpy as np

from ..data.terms import RandomEffect
from ..posterior.fit import Fit
from ..posterior.terms import with_levels
from ..posterior.weights import IndependentWeights, MeanWeights

# A level is small if it has under this proportion of the rows, within the limits below.
_SMALL_PROPORTION = 0.1
_CATEGORY_LIMITS = (5, 10)
_RANDOM_EFFECT_LIMITS = (10, 20)


def _with_weights(
    fit: Fit, features: np.ndarray, mean: np.ndarray, std: np.ndarray, intercept: np.ndarray
) -> Fit:
    """Overwrite the standardised weights of some features, and all that is known of them."""

    def overwritten(old: np.ndarray, columns: np.ndarray, new: np.ndarray | float) -> np.ndarray:
        changed = old.copy()
        changed[..., columns] = new
        return changed

    weights, estimates = fit.weights, fit.estimates
    assert isinstance(weights, IndependentWeights | MeanWeights)
    columns = np.append(np.argsort(fit.preprocessing.column_order)[features], -1)
    new_mean = overwritten(weights.mean, columns, np.column_stack([mean, intercept]))
    weights = dataclasses.replace(weights, mean=new_mean)
    if isinstance(weights, IndependentWeights):
        variance = overwritten(weights.variance, columns[:-1], std**2)
        centers = None if weights.centers is None else overwritten(weights.centers, columns[:-1], 0)
        weights = dataclasses.replace(weights, variance=variance, centers=centers)
    interval = fit.selection.interval
    if interval is not None:
        interval = overwritten(interval, features, np.array([mean - 2 * std, mean + 2 * std]))
    fit = dataclasses.replace(fit, weights=weights).with_estimates(
        std=overwritten(estimates.std, features, std),
        lfsr=overwritten(estimates.lfsr, features, 1.0),
    )
    return fit.with_selection(
        std=overwritten(fit.selection.std, features, std),
        lfsr=overwritten(fit.selection.lfsr, features, 1.0),
        interval=interval,
    )


def without_level_columns(fit: Fit) -> Fit:
    """Zero the weights of the random effects' columns, as the tables now hold their effects."""
    record = fit.preprocessing
    is_random = record.encoding.made_by(RandomEffect)
    if not is_random.any():
        return fit
    centring = fit.standardized @ (record.x_mean * record.x_factor * is_random)
    zeros = np.zeros((len(centring), is_random.sum()))
    intercept = fit.weights.mean[:, -1] - centring
    fit = _with_weights(fit, np.flatnonzero(is_random), zeros, zeros, intercept)
    return fit.with_record(x_mean=record.x_mean * ~is_random)


def _rows_by_level(fit: Fit, column: int) -> np.ndarray:
    """Count each level's rows. A fit that did not count them has their total weights."""
    record, encoding = fit.preprocessing, fit.preprocessing.encoding
    if encoding.level_rows is not None:
        return np.array(encoding.level_rows[column])
    for term, _ in encoding.terms_of(RandomEffect):
        if term.column == encoding.columns[column]:
            return term.counts
    proportions = record.x_mean[encoding.column_of_feature == column]
    return record.n_rows * encoding.categories[column].by_level(proportions, total=1)


def _is_small(n_rows: np.ndarray, limits: tuple[int, int]) -> np.ndarray:
    return n_rows.round(6) < np.clip(_SMALL_PROPORTION * n_rows.sum(), *limits)


def _with_pooled_weights(fit: Fit, features: np.ndarray) -> Fit:
    """Give these indicators their average effect, and count the spread of theirs as uncertainty."""
    record = fit.preprocessing
    features = features[record.x_factor[features] > 0]
    if len(features) < 2:
        return fit
    proportions, factors = record.x_mean[features], record.x_factor[features]
    effects, stds = (
        fit.standardized[:, features] * factors,
        fit.estimates.std[:, features] * factors,
    )
    pooled = np.average(effects, 1, proportions, keepdims=True)
    variance = np.average((effects - pooled) ** 2 + stds**2, 1, proportions, keepdims=True)
    intercept = fit.weights.mean[:, -1]
    fit = _with_weights(fit, features, pooled / factors, np.sqrt(variance) / factors, intercept)
    if (weights := fit.estimates.covariate_weights) is None:
        return fit
    is_pooled = np.isin(np.flatnonzero(record.group_of_feature < 0), features)
    return fit.with_estimates(covariate_weights=np.where(is_pooled, 0, weights))


def _without_category_levels(fit: Fit, column: int, is_small: np.ndarray) -> Fit:
    """The indicators stay, so that the features keep their positions, but they lose their names."""
    encoding = fit.preprocessing.encoding
    features = np.flatnonzero(encoding.column_of_feature == column)
    fit = _with_pooled_weights(fit, features[is_small[-len(features) :]])
    names = np.array(encoding.levels[column], object)
    names[is_small] = [f"(not saved {k + 1})" for k in range(is_small.sum())]
    levels = (*encoding.levels[:column], tuple(names), *encoding.levels[column + 1 :])
    return fit.with_record(encoding=dataclasses.replace(encoding, levels=levels))


def without_small_levels(fit: Fit) -> Fit:
    """Leave out each small level of a category or a random effect, and every level of an id."""
    original = fit.preprocessing.encoding
    random_effects = {term.column: term for term, _ in original.terms_of(RandomEffect)}
    affected = []
    for column, category in original.categories.items():
        if not category.levels:
            continue
        name, n_rows = category.group, _rows_by_level(fit, column)
        if name in random_effects:
            is_small = _is_small(n_rows, _RANDOM_EFFECT_LIMITS) | (name == fit.schema.id)
            encoding = with_levels(fit.preprocessing.encoding, random_effects[name], ~is_small)
            fit = fit.with_record(encoding=encoding)
        else:
            is_small = _is_small(n_rows, _CATEGORY_LIMITS) & (n_rows > 0)
            fit = _without_category_levels(fit, column, is_small)
        if is_small.any():
            affected.append(name)
    encoding = fit.preprocessing.encoding
    return fit.with_record(
        encoding=dataclasses.replace(encoding, level_rows=None, unsaved_levels=tuple(affected))
    )


def without_level_names(notices: Iterable[str], whole: Fit, saved: Fit) -> list[str]:
    """Leave out the notices that name a level which the saved fit lacks."""
    before, after = whole.preprocessing.encoding, saved.preprocessing.encoding
    kept = list(notices)
    for column, old, new in zip(before.columns, before.levels, after.levels, strict=True):
        for level in set(old or ()) - set(new or ()):
            spellings = repr(level), repr(f"{column}={level}")
            kept = [
                notice
                for notice in kept
                if not (column in notice and any(name in notice for name in spellings))
            ]
    return kept
