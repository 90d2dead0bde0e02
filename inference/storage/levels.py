"""Keeping the names and effects of small levels, such as patients, out of a saved model.

The effect of a level with few rows is nearly the mean of its targets. All functions here take a fit
whose weights are standardised already, and whose random effects are tabulated.
"""

import dataclasses
from collections.abc import Iterable

import numpy as np

from ..data.named_products import Product, product_names
from ..data.random_effects import RandomEffectTerm
from ..posterior.fit import Fit
from ..posterior.terms import with_levels, with_term
from ..posterior.weights import IndependentWeights, MeanWeights

# A level is small if it has under this proportion of the rows.
_SMALL_PROPORTION = 0.1
# That threshold is held between these numbers of rows for the levels of a category...
_CATEGORY_ROW_LIMITS = (5, 10)
# ...and between these for the levels of a random effect, which are more often people.
_RANDOM_EFFECT_ROW_LIMITS = (10, 20)


def _overwritten(array: np.ndarray, columns: np.ndarray, values: np.ndarray | float) -> np.ndarray:
    """Give a copy of the array, with new values in these positions of its last axis."""
    copy = array.copy()
    copy[..., columns] = values
    return copy


def _with_weights(
    fit: Fit, features: np.ndarray, mean: np.ndarray, std: np.ndarray, intercept: np.ndarray
) -> Fit:
    """Overwrite the standardised weights of some features, and all that is known of them."""
    weights = fit.weights
    assert isinstance(weights, IndependentWeights | MeanWeights)
    columns = np.argsort(fit.preprocessing.column_order)[features]
    new_mean = _overwritten(weights.mean, columns, mean)
    new_mean[:, -1] = intercept
    weights = dataclasses.replace(weights, mean=new_mean)
    if isinstance(weights, IndependentWeights):
        variance = _overwritten(weights.variance, columns, std**2)
        centers = None if weights.centers is None else _overwritten(weights.centers, columns, 0)
        weights = dataclasses.replace(weights, variance=variance, centers=centers)
    fit = dataclasses.replace(fit, weights=weights)

    fit = fit.with_estimates(
        std=_overwritten(fit.estimates.std, features, std),
        lfsr=_overwritten(fit.estimates.lfsr, features, 1.0),
    )
    interval = fit.selection.interval
    if interval is not None:
        interval = _overwritten(interval, features, np.array([mean - 2 * std, mean + 2 * std]))
    return fit.with_selection(
        std=_overwritten(fit.selection.std, features, std),
        lfsr=_overwritten(fit.selection.lfsr, features, 1.0),
        interval=interval,
    )


def without_level_columns(fit: Fit) -> Fit:
    """Zero the weights of the random effects' columns, whose effects the tables hold."""
    preprocessing = fit.preprocessing
    is_random = preprocessing.encoding.made_by(RandomEffectTerm)
    if not is_random.any():
        return fit
    # These columns were centred, so their means move into the intercept.
    column_means = np.where(is_random, preprocessing.x_mean * preprocessing.x_factor, 0)
    intercept = fit.weights.mean[:, -1] - fit.standardized @ column_means
    zeros = np.zeros((len(intercept), is_random.sum()))
    fit = _with_weights(fit, np.flatnonzero(is_random), mean=zeros, std=zeros, intercept=intercept)
    return fit.with_preprocessing(x_mean=np.where(is_random, 0.0, preprocessing.x_mean))


def _rows_by_level(fit: Fit, column: int) -> np.ndarray:
    """Count each level's rows. A fit that did not count them has their total weights."""
    preprocessing = fit.preprocessing
    encoding = preprocessing.encoding
    if encoding.level_rows is not None:
        return np.array(encoding.level_rows[column])
    for term, _ in encoding.terms_of(RandomEffectTerm):
        if term.column == encoding.columns[column]:
            return term.counts
    proportions = preprocessing.x_mean[encoding.column_of_feature == column]
    return preprocessing.n_rows * encoding.categories[column].by_level(proportions, total=1)


def _is_small(n_rows: np.ndarray, row_limits: tuple[int, int]) -> np.ndarray:
    """Say which levels have too few rows to be saved."""
    threshold = np.clip(_SMALL_PROPORTION * n_rows.sum(), *row_limits)
    return n_rows.round(6) < threshold


def _with_pooled_weights(fit: Fit, indicators: np.ndarray) -> Fit:
    """Give these indicators their average effect, and count the spread of theirs as uncertainty."""
    preprocessing = fit.preprocessing
    indicators = indicators[preprocessing.x_factor[indicators] > 0]
    if len(indicators) < 2:
        return fit
    proportions = preprocessing.x_mean[indicators]
    factors = preprocessing.x_factor[indicators]
    effects = fit.standardized[:, indicators] * factors
    stds = fit.estimates.std[:, indicators] * factors

    pooled = np.average(effects, axis=1, weights=proportions, keepdims=True)
    squared_errors = (effects - pooled) ** 2 + stds**2
    variance = np.average(squared_errors, axis=1, weights=proportions, keepdims=True)
    fit = _with_weights(
        fit,
        indicators,
        mean=pooled / factors,
        std=np.sqrt(variance) / factors,
        intercept=fit.weights.mean[:, -1],
    )

    covariate_weights = fit.estimates.covariate_weights
    if covariate_weights is None:
        return fit
    covariates = np.flatnonzero(preprocessing.group_of_feature < 0)
    is_pooled = np.isin(covariates, indicators)
    return fit.with_estimates(covariate_weights=np.where(is_pooled, 0, covariate_weights))


def _without_slopes_on(fit: Fit, indicators: np.ndarray) -> Fit:
    """Forget the random slopes on these indicators, as they show who has the level."""
    encoding = fit.preprocessing.encoding
    for term, _ in encoding.terms_of(RandomEffectTerm):
        if term.slope is None or term.slope.place not in indicators:
            continue
        assert term.effects is not None
        assert term.variances is not None
        forgotten = dataclasses.replace(
            term,
            slope=term.slope._replace(feature=encoding.features[term.slope.place]),
            counts=np.zeros_like(term.counts),
            effects=np.zeros_like(term.effects),
            variances=np.tile(term.variances[-1], (len(term.variances), 1)),
        )
        encoding = with_term(encoding, forgotten)
    return fit.with_preprocessing(encoding=encoding)


def _without_products_of(fit: Fit, indicators: np.ndarray) -> Fit:
    """Zero the weights of the named products of these indicators, and rename the products."""
    encoding = fit.preprocessing.encoding
    for term, features in encoding.terms_of(Product):
        forgotten = features.start + np.flatnonzero(np.isin(term.places, indicators).any(0))
        means, stds = fit.standardized[:, forgotten], fit.estimates.std[:, forgotten]
        typical_stds = np.zeros_like(stds) + np.hypot(means, stds).max(1, keepdims=True, initial=0)
        intercept = fit.weights.mean[:, -1]
        fit = _with_weights(fit, forgotten, np.zeros_like(means), typical_stds, intercept)
        names = product_names(encoding.features, term.places)
        encoding = with_term(encoding, dataclasses.replace(term, names=names))
    return fit.with_preprocessing(encoding=encoding)


def _without_category_levels(fit: Fit, column: int, is_small: np.ndarray) -> Fit:
    """Pool and rename the small levels. Their indicators stay, so that no feature moves."""
    encoding = fit.preprocessing.encoding
    indicators = np.flatnonzero(encoding.column_of_feature == column)
    # A category of two levels has an indicator for the second only.
    small_indicators = indicators[is_small[-len(indicators) :]]
    fit = _with_pooled_weights(fit, small_indicators)

    names = np.array(encoding.levels[column], object)
    names[is_small] = [f"(not saved {number})" for number in range(1, is_small.sum() + 1)]
    levels = list(encoding.levels)
    levels[column] = tuple(names)
    fit = fit.with_preprocessing(encoding=dataclasses.replace(encoding, levels=tuple(levels)))
    if len(indicators) == 1 and is_small.any():
        small_indicators = indicators  # The one indicator tells of both levels.
    return _without_products_of(_without_slopes_on(fit, small_indicators), small_indicators)


def without_small_levels(fit: Fit) -> Fit:
    """Leave out each small level of a category or a random effect, and every level of an id."""
    original = fit.preprocessing.encoding
    random_effects = {term.column for term, _ in original.terms_of(RandomEffectTerm)}
    affected_columns = []
    for column, category in original.categories.items():
        if not category.levels:
            continue
        name = category.group
        n_rows = _rows_by_level(fit, column)
        if name in random_effects:
            is_small = _is_small(n_rows, _RANDOM_EFFECT_ROW_LIMITS) | (name == fit.schema.id)
            # The name of a nested level holds those of its outer levels, which may be an id.
            outer = next((path for path in original.nesting if path[-1] == column), ())
            is_small |= any(original.columns[j] == fit.schema.id for j in outer)
            encoding = with_levels(fit.preprocessing.encoding, name, ~is_small)
            fit = fit.with_preprocessing(encoding=encoding)
        else:
            is_small = _is_small(n_rows, _CATEGORY_ROW_LIMITS) & (n_rows > 0)
            fit = _without_category_levels(fit, column, is_small)
        if is_small.any():
            affected_columns.append(name)
    encoding = dataclasses.replace(
        fit.preprocessing.encoding, level_rows=None, unsaved_levels=tuple(affected_columns)
    )
    levels = dict(zip(encoding.columns, encoding.levels, strict=True))
    references = tuple(pair for pair in fit.schema.references if pair[1] in (levels[pair[0]] or ()))
    fit = dataclasses.replace(fit, schema=fit.schema._replace(references=references))
    return fit.with_preprocessing(encoding=encoding)


def _names_level(notice: str, column: str, level: object) -> bool:
    spellings = repr(level), repr(f"{column}={level}")
    return column in notice and any(spelling in notice for spelling in spellings)


def without_level_names(notices: Iterable[str], whole: Fit, saved: Fit) -> list[str]:
    """Leave out the notices that name a level which the saved fit lacks."""
    before = whole.preprocessing.encoding
    after = saved.preprocessing.encoding
    unsaved = [
        (column, level)
        for column, old, new in zip(before.columns, before.levels, after.levels, strict=True)
        for level in set(old or ()) - set(new or ())
    ]
    return [
        notice
        for notice in notices
        if not any(_names_level(notice, column, level) for column, level in unsaved)
    ]
