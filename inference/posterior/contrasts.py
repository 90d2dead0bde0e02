"""This module compares one value of a column of X with another, such as a drug with a placebo."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from ...models._random_effects import position_of
from ..checks import check_probability, listed
from ..data.curves import Curve
from ..data.named_products import Product
from ..data.tables import Value, level_name
from .effects import moments_of_change
from .fit import Fit
from .summaries import coef_std, design_effects
from .weights import IndependentWeights, MeanWeights

# A category with a level of such a name is compared with that level, and otherwise with its first.
_USUAL_REFERENCES = ("placebo", "control", "reference", "baseline", "untreated", "none")
_TINY = 1e-300


class Contrast(NamedTuple):
    """This is the posterior of a difference in each task's linear predictor, (P,) each."""

    mean: np.ndarray
    std: np.ndarray


def _level_code(fit: Fit, column: int, level: Value) -> int:
    encoding = fit.preprocessing.encoding
    levels = encoding.levels[column] or ()
    if level_name(level) not in levels:
        raise ValueError(
            f"{encoding.columns[column]!r} has no level {level!r}; it has {listed(levels, 20)}."
        )
    return levels.index(level_name(level))


def _variances_of_levels(fit: Fit, indicators: np.ndarray) -> np.ndarray:
    """Work out independent variances d for a category's levels, from those of its weights, P×L.

    The weights are the levels' effects less a mean of them with the proportions a. So a weight has
    the variance d(1 − 2a) + Σa²d, and a difference has the sum of two d.
    """
    variances = fit.preprocessing.feature_model.std[indicators] ** 2
    a = variances / variances.sum()
    return (coef_std(fit)[:, indicators] ** 2 @ np.linalg.pinv(np.diag(1 - 2 * a) + a**2).T).clip(0)


def _of_levels(fit: Fit, features: np.ndarray, change: np.ndarray) -> Contrast:
    """Give the contrast between two levels, from their indicators or from products of those."""
    (mean,), (variance,) = moments_of_change(fit, features, change[None])
    if len(features) == 1:
        return Contrast(mean, np.abs(change[0]) * coef_std(fit)[:, features[0]])
    if isinstance(fit.weights, IndependentWeights | MeanWeights):
        return Contrast(mean, np.sqrt(_variances_of_levels(fit, features) @ change**2))
    return Contrast(mean, np.sqrt(design_effects(fit)[features].max() * variance))


def _change_of_indicators(fit: Fit, column: int, level: Value, reference: Value) -> np.ndarray:
    category = fit.preprocessing.encoding.categories[column]
    indicators = np.eye(len(category.levels))[:, -len(category.names) :]
    return (
        indicators[_level_code(fit, column, level)]
        - indicators[_level_code(fit, column, reference)]
    )


def contrast_of(fit: Fit, feature: str, value: Value, reference: Value) -> Contrast:
    """Give the difference that one value of a column makes, against a reference value."""
    encoding = fit.preprocessing.encoding
    column = position_of(feature, encoding.columns, "contrast()")
    if column in encoding.aside:
        raise ValueError(f"{feature!r} is no feature. For a random effect's levels, use effect().")
    features = np.flatnonzero(encoding.column_of_feature == column)
    if encoding.levels[column]:
        return _of_levels(fit, features, _change_of_indicators(fit, column, value, reference))

    x = np.array([value, reference], float)
    for curve, of_curve in encoding.terms_of(Curve):
        if curve.place == features[0]:
            features = np.append(features, np.arange(of_curve.start, of_curve.stop))
            at_value, at_reference = np.column_stack([x, curve.at(x)])
            (mean,), (variance,) = moments_of_change(fit, features, (at_value - at_reference)[None])
            return Contrast(mean, np.sqrt(design_effects(fit)[features].max() * variance))
    return _of_levels(fit, features, x[:1] - x[1:])


def contrast_table(
    fit: Fit, feature: str, value: Value, reference: Value, probability: float
) -> pd.DataFrame:
    """Tabulate a contrast and its central interval, by task."""
    check_probability("probability", probability, 0.95)
    mean, std = contrast_of(fit, feature, value, reference)
    half_width = ndtri((1 + probability) / 2) * std
    columns = {"estimate": mean, "lower": mean - half_width, "upper": mean + half_width}
    return pd.DataFrame(columns, pd.Index(fit.preprocessing.encoding.tasks, name="task"))


def reference_level(fit: Fit, column: str) -> str:
    """Give the level that a category is compared with: as declared, or else a usual one."""
    encoding = fit.preprocessing.encoding
    levels = encoding.levels[encoding.columns.index(column)] or ()
    usual = (level for name in _USUAL_REFERENCES for level in levels if level.casefold() == name)
    declared = dict(fit.schema.references).get(column)
    return declared if declared in levels else next(usual, levels[0])


def checked_references(fit: Fit, references: Mapping[str, Value]) -> tuple[tuple[str, str], ...]:
    """Check that these are categories and their levels, and give their names in pairs."""
    encoding = fit.preprocessing.encoding
    pairs = []
    for name, level in references.items():
        column = position_of(name, encoding.columns, "reference")
        if not encoding.levels[column] or column in encoding.aside:
            raise ValueError(f"{name!r} is no category, so it has no reference level.")
        _level_code(fit, column, level)
        pairs.append((encoding.columns[column], level_name(level)))
    return tuple(pairs)


def _sets_of_indicators(fit: Fit, column: int) -> Iterator[np.ndarray]:
    """Yield a category's indicators, and then their products with each set of other factors."""
    encoding = fit.preprocessing.encoding
    indicators = np.flatnonzero(encoding.column_of_feature == column)
    yield indicators
    for product, features in encoding.terms_of(Product):
        is_own = np.isin(product.places[:, 0], indicators)
        if is_own.any():
            _, labels = np.unique(product.places[~is_own], axis=1, return_inverse=True)
            for label in np.unique(labels):
                yield features.start + np.flatnonzero(labels == label)


def with_contrasts(
    fit: Fit, table: pd.DataFrame, references: Mapping[str, Value], level: float
) -> pd.DataFrame:
    """Make a summary's weights of these categories into contrasts with their reference levels.

    The summary has the column ``feature``. A reference level loses its own rows. A named product is
    contrasted too, in the first of its factors that has a reference level.
    """
    encoding = fit.preprocessing.encoding
    table = table.assign(reference=None)
    names = table["feature"].to_numpy().copy()
    tasks = pd.Index(encoding.tasks).get_indexer(table["task"])
    min_lfsr = 1 - table["pip"].to_numpy() if "pip" in table else np.zeros(len(table))
    is_dropped = np.zeros(len(table), bool)
    for name, reference in checked_references(fit, references):
        column = encoding.columns.index(name)
        category = encoding.categories[column]
        others = [each for each in category.levels if each != reference]
        indicated = others if len(category.levels) == 2 else category.levels
        for features in _sets_of_indicators(fit, column):
            for feature, indicator, value in zip(features, category.names, indicated, strict=True):
                rows = (names == encoding.features[feature]) & table["reference"].isna().to_numpy()
                is_dropped |= rows & (value == reference)
                contrast = _of_levels(
                    fit, features, _change_of_indicators(fit, column, value, reference)
                )
                mean, std = contrast.mean[tasks[rows]], contrast.std[tasks[rows]]
                half_width = ndtri(1 - level / 2) * std
                lfsr = np.maximum(ndtr(-np.abs(mean) / (std + _TINY)), min_lfsr[rows])
                values = [mean, std, mean - half_width, mean + half_width, lfsr]
                table.loc[rows, ["coef", "std", "lower", "upper", "lfsr"]] = np.transpose(values)
                if fit.preprocessing.group_of_feature[feature] < 0:  # as a covariate is selected
                    lfsr_by_task = ndtr(-np.abs(contrast.mean) / (contrast.std + _TINY))
                    table.loc[rows, "selected"] = lfsr_by_task.min() * len(lfsr_by_task) < level
                new_name = encoding.features[feature].replace(indicator, f"{name}={value}", 1)
                table.loc[rows, ["feature", "reference"]] = new_name, reference
    return table[~is_dropped]
