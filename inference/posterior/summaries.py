"""Which weights matter, and how much. Arrays cover all tasks and features.

Those that say *own* are of the user's own features, each together with its curve.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from ..checks import check_choice, check_probability
from ..data.terms import Curve
from .credible_sets import (
    LEVEL,
    TIE_DECIMALS,
    USUAL_COVERAGE,
    WHY_NONE,
    effect_sizes,
    find_signals,
    group_rates,
    has_signals,
    merged,
    ranked,
)
from .fit import SOURCES, Fit, Signal
from .scales import SparseScales
from .weights import Drawn


def descending_order(values: np.ndarray) -> np.ndarray:
    """Order values that are not negative from the largest down. Tied ones stay as they are."""
    return np.argsort(-np.log(values.clip(1e-300)).round(TIE_DECIMALS), kind="stable")


def coef_std(fit: Fit) -> np.ndarray:
    """VI's is that of its guide, which is what a comparison with NUTS is about, unless a term is
    confounded with the features.
    """
    if fit.elbo is not None and not fit.preprocessing.encoding.terms:
        return method_std(fit)
    return fit.preprocessing.user_scale(fit.selection.std)


def method_std(fit: Fit) -> np.ndarray:
    """The method's own, before any was widened to agree with the signals."""
    return fit.preprocessing.user_scale(fit.estimates.std)


def lfsr(fit: Fit) -> np.ndarray:
    rates = fit.preprocessing.all_tasks(fit.selection.lfsr, axis=0, fill=1.0)
    return np.where(method_std(fit) > 0, rates, 1.0)


def standardized_weights(fit: Fit) -> np.ndarray:
    """The mean of W on the standardised scale, P×D."""
    return fit.preprocessing.all_tasks(fit.standardized, axis=0)


def second_moments(fit: Fit) -> np.ndarray:
    """⟨W²⟩ on the standardised scale, averaged over the fitted tasks, (D,)."""
    record = fit.preprocessing
    total = (standardized_weights(fit) ** 2).sum(0) + (fit.estimates.std**2).sum(0)
    return total * (record.x_factor > 0) / max(len(record.fitted), 1)


def relevance(fit: Fit) -> np.ndarray:
    slots = fit.preprocessing.group_of_feature + 1
    return np.bincount(slots, second_moments(fit))[1:] / np.bincount(slots)[1:]


def _owners(fit: Fit) -> np.ndarray:
    """The user's feature that each of the model's is, or is a curve of; −1 for the rest."""
    encoding = fit.preprocessing.encoding
    owners = np.where((every := np.arange(len(encoding.features))) < encoding.n_own, every, -1)
    for curve, features in encoding.terms_of(Curve):
        owners[features] = curve.place
    return owners


def _of_curves(
    fit: Fit, values: np.ndarray, reduce: Callable[..., Any], otherwise: float
) -> np.ndarray:
    """For each of the user's features, along the last axis, a summary of its curve's values."""
    encoding = fit.preprocessing.encoding
    found = np.full((*values.shape[:-1], encoding.n_own), otherwise)
    for curve, features in encoding.terms_of(Curve):
        found[..., curve.place] = reduce(values[..., features], axis=-1)
    return found


def own_second_moments(fit: Fit) -> np.ndarray:
    of_curves = _of_curves(fit, squares := second_moments(fit), np.mean, 0.0)
    return squares[: len(of_curves)] + of_curves


def own_pip(fit: Fit) -> np.ndarray:
    of_curves = _of_curves(fit, every := pip(fit), np.max, 0.0)
    return every[: len(of_curves)] + of_curves * (1 - every[: len(of_curves)])


def own_signals(fit: Fit, coverage: float) -> list[Signal]:
    """A set that holds another, as a feature's curve may its trend, is the same signal."""
    signals = find_signals(fit, coverage)
    if not fit.preprocessing.encoding.terms:
        return signals
    owners = _owners(fit)
    mapped = (s._replace(features=pd.unique(owners[s.features])) for s in signals)
    sizes = np.sqrt(np.bincount(owners + 1, effect_sizes(fit) ** 2)[1:])
    return ranked(merged([signal for signal in mapped if signal.features.min() >= 0]), sizes)


def pip(fit: Fit) -> np.ndarray:
    if fit.selection.pip is None:
        raise AttributeError(f"This model has no inclusion probabilities: {WHY_NONE}")
    return fit.selection.pip


def discoveries(fit: Fit, fdr: float) -> np.ndarray:
    """The likeliest groups, as far as the mean of their features' 1 − pip stays within ``fdr``."""
    check_probability("fdr", fdr, 0.1)
    if fit.selection.pip is None:
        raise ValueError(f"fdr needs inclusion probabilities: {WHY_NONE}")
    probabilities = own_pip(fit)
    group, can_act = fit.preprocessing.group_of_feature[: len(probabilities)], probabilities > 0
    counted = can_act & (group >= 0)
    counts, false = (np.bincount(group[counted], w[counted]) for w in (can_act, 1 - probabilities))
    order = np.flatnonzero(counts)
    order = order[descending_order(1 - false[order] / counts[order])]
    chosen = order[false[order].cumsum() <= fdr * counts[order].cumsum()]
    return can_act & ((group < 0) | np.isin(group, chosen))


def standardized_intervals(fit: Fit, level: float) -> np.ndarray:
    """Give the ends of each weight's central interval, (2, P, D), which leaves out ``level``.

    They are quantiles of the Gibbs sampler's draws, and otherwise those of a normal, which reach
    zero if the lfsr says that they should.
    """
    if fit.selection.interval is not None and level == LEVEL:
        return fit.selection.interval
    record, proportions = fit.preprocessing, np.array([level / 2, 1 - level / 2])
    mean = fit.weights.mean @ (functionals := record.weight_functionals()).T
    ends = mean + ndtri(proportions)[:, None, None] * fit.selection.std
    if fit.selection.sets is not None:
        ends = np.where(
            fit.selection.lfsr > level / 2, [ends[0].clip(max=0), ends[1].clip(0)], ends
        )
    if isinstance(fit.scales, SparseScales) and isinstance(fit.weights, Drawn):
        is_drawn = fit.selection.std == fit.estimates.std
        pieces = 1 + mean.size * fit.weights.n_components // 2**23
        for j in np.array_split(np.arange(mean.shape[1]), min(pieces, mean.shape[1])):
            found = np.quantile(fit.weights.draws_of(functionals[j]), proportions, axis=0)
            ends[..., j] = np.where(is_drawn[:, j], found, ends[..., j])
    return ends


def intervals(fit: Fit, level: float) -> np.ndarray:
    """Give those intervals for all tasks, in the user's units."""
    return fit.preprocessing.user_scale(standardized_intervals(fit, level))


def _selected_and_curved(fit: Fit, level: float) -> tuple[np.ndarray, np.ndarray]:
    check_probability("level", level, 0.05)
    rates = group_rates(fit)
    curved = _of_curves(fit, rates, np.min, 1.0) < level
    return (rates[: len(curved)] < level) | curved, curved


def support(fit: Fit, level: float) -> np.ndarray:
    return _selected_and_curved(fit, level)[0]


def summary_table(fit: Fit, by: str, level: float, is_smooth: bool) -> pd.DataFrame:
    check_choice("by", by, ("feature", "weight"))
    selected, curved = _selected_and_curved(fit, level)
    record = fit.preprocessing
    every = fit.coef, coef_std(fit), lfsr(fit)
    coef, std, rates = (part[:, : len(selected)] for part in every)
    of_curves = np.where(curved, _of_curves(fit, every[2], np.min, 1.0), 1.0)
    if by == "weight":
        feature, task = np.divmod(np.arange(coef.size), len(coef))
    else:
        z_scores = np.abs(coef) / np.where(std > 0, std, 1)
        feature = descending_order(own_second_moments(fit))
        keys = np.round([-z_scores, np.minimum(rates, of_curves)], TIE_DECIMALS)
        task = np.lexsort(keys, axis=0)[0][feature]
    group, (lower, upper) = record.group_of_feature[feature], intervals(fit, level)
    table = pd.DataFrame(
        {
            "feature": np.array(record.encoding.features, dtype=object)[feature],
            "group": np.array([*record.group_names, "(covariate)"], dtype=object)[group],
            "task": np.array(record.encoding.tasks, dtype=object)[task],
            "coef": coef[task, feature],
            "std": std[task, feature],
            "lower": lower[task, feature],
            "upper": upper[task, feature],
            "lfsr": rates[task, feature],
            "selected": selected[feature],
        }
    )
    if is_smooth:
        table["curved"] = curved[feature] if by == "feature" else of_curves[task, feature] < level
    if fit.selection.pip is not None:
        table["pip"] = own_pip(fit)[feature]
    if has_signals(fit):
        numbers = pd.array([None] * len(selected), "Int64")
        for number, signal in reversed(list(enumerate(own_signals(fit, USUAL_COVERAGE)))):
            numbers[signal.features] = number
        table["signal"] = numbers[feature]
    for name, values in fit.selection.extra_columns(record.encoding.features).items():
        table[name] = np.array(values, object)[feature]
    if by == "weight":
        return table
    table.insert(2, "relevance", np.append(relevance(fit), np.nan)[group])
    table["n_tasks"] = (np.minimum(rates, of_curves) < level).sum(0)[feature]
    return table.set_index("feature")


def signal_table(fit: Fit, coverage: float) -> pd.DataFrame:
    encoding, signals = fit.preprocessing.encoding, own_signals(fit, coverage)
    features, tasks = np.array(encoding.features, object), np.array(encoding.tasks, object)
    columns = {
        "features": pd.Series([features[s.features].tolist() for s in signals], dtype=object),
        "probability": np.array([signal.probability for signal in signals]),
        "purity": np.array([signal.purity for signal in signals]),
        "tasks": pd.Series([tasks[s.tasks].tolist() for s in signals], dtype=object),
    }
    if (variants := fit.schema.variants) is not None:
        leads = [signal.features[0] for signal in signals]
        leads = [j if j < len(variants.positions) else None for j in leads]
        columns["chromosome"] = pd.array(
            [None if j is None else variants.chromosomes[j] for j in leads], "string"
        )
        columns["position"] = pd.array(
            [None if j is None else variants.positions[j] for j in leads], "Int64"
        )
    return pd.DataFrame(columns).rename_axis("signal")


def explained_table(fit: Fit) -> pd.DataFrame:
    if (variances := fit.selection.explained) is None:
        raise ValueError(f"This model has no explained variance: {WHY_NONE}")
    record = fit.preprocessing
    shares = record.all_tasks(variances / variances.sum(1, keepdims=True), axis=0)
    shares[:, -1] += ~shares.any(1)
    sources = [*SOURCES[: shares.shape[1] - 1], SOURCES[-1]]
    return pd.DataFrame(shares, pd.Index(record.encoding.tasks, name="task"), sources)
