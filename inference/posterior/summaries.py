"""This module says which weights matter and how much, in arrays and in tables.

Arrays cover all tasks, and not only the fitted ones. The *user's features* and their named
products come first among the model's features, and the columns of any other terms follow them. A
function whose name begins with ``user_`` covers only the former, and counts each together with its
curve and its interactions.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from ..checks import check_choice, check_probability
from ..data.curves import Curve
from ..data.kernels import Interactions
from .credible_sets import (
    DEFAULT_COVERAGE,
    DEFAULT_LEVEL,
    TIE_DECIMALS,
    WHY_NO_SELECTION,
    adjusted_group_lfsr,
    effect_sizes,
    find_signals,
    has_signals,
    merge_nested_signals,
    rank_signals,
)
from .fit import SOURCES, Fit, Signal
from .scales import SparseScales
from .weights import DrawnWeights

# The summary shows this as the group of a covariate.
COVARIATE_GROUP = "(covariate)"

# This stands in for zero, where a logarithm is taken.
_TINY = 1e-300

# Quantiles are taken from about this many floats of draws at a time, which is 64 MiB.
_MAX_FLOATS_FOR_QUANTILES = 2**23


def descending_order(values: np.ndarray) -> np.ndarray:
    """Give the order of non-negative values from the largest down. Ties keep their order."""
    rounded_logs = np.log(values.clip(_TINY)).round(TIE_DECIMALS)
    return np.argsort(-rounded_logs, kind="stable")


# Summaries of the model's features.


def method_std(fit: Fit) -> np.ndarray:
    """Give the standard deviations of W before the selection widened any, P×D in user units."""
    return fit.preprocessing.user_scale(fit.estimates.std)


def coef_std(fit: Fit) -> np.ndarray:
    """Give the standard deviations of W that a posterior reports, P×D in the user's units.

    These are widened to agree with the credible sets. But VI reports those of its guide, as that is
    what a comparison with NUTS is about, unless a term is confounded with the features, or the
    feature has a design effect.
    """
    std = fit.selection.std
    if fit.elbo is not None and not fit.preprocessing.encoding.terms:
        std = np.where(design_effects(fit) > 1, std, fit.estimates.std)
    return fit.preprocessing.user_scale(std)


def design_effects(fit: Fit) -> np.ndarray:
    """Give the factor by which each feature's evidence was divided, (D,)."""
    by_feature = fit.selection.design_effects
    return np.ones(len(fit.preprocessing.x_mean)) if by_feature is None else by_feature


def lfsr(fit: Fit) -> np.ndarray:
    """Give the local false sign rates, P×D. A weight that is fixed at zero has the rate 1."""
    of_all_tasks = fit.preprocessing.all_tasks(fit.selection.lfsr, axis=0, fill=1.0)
    return np.where(method_std(fit) > 0, of_all_tasks, 1.0)


def pip(fit: Fit) -> np.ndarray:
    """Give the posterior inclusion probability of each feature's group, (D,)."""
    if fit.selection.pip is None:
        raise AttributeError(f"This model has no inclusion probabilities: {WHY_NO_SELECTION}")
    return fit.selection.pip


def standardized_weights(fit: Fit) -> np.ndarray:
    """Give the mean of W on the standardised scale, P×D."""
    return fit.preprocessing.all_tasks(fit.standardized, axis=0)


def second_moments(fit: Fit) -> np.ndarray:
    """Give ⟨W²⟩ on the standardised scale, averaged over the fitted tasks, (D,)."""
    preprocessing = fit.preprocessing
    # A sum's rounding depends on the array's order in memory, which saving a model can change.
    totals = np.ascontiguousarray(fit.standardized**2 + fit.estimates.std**2).sum(0)
    varies = preprocessing.x_factor > 0
    return np.where(varies, totals, 0.0) / max(len(preprocessing.fitted), 1)


def mean_by_group(group_of_feature: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Average the features' values within each group, (Q,), leaving out the covariates."""
    # Covariates have the group −1, so they fall in bin 0.
    bins = group_of_feature + 1
    return np.bincount(bins, values)[1:] / np.bincount(bins)[1:]


def relevance(fit: Fit) -> np.ndarray:
    """Give the mean of ⟨W²⟩ in each group, on the standardised scale, (Q,)."""
    return mean_by_group(fit.preprocessing.group_of_feature, second_moments(fit))


def standardized_intervals(fit: Fit, level: float) -> np.ndarray:
    """Give the ends of each weight's central interval, which leaves out the probability ``level``.

    The result is (2, fitted tasks, D). The ends are quantiles of the Gibbs sampler's draws, unless
    the selection has widened the weight. Otherwise they are quantiles of a normal, extended to zero
    if the lfsr says that the interval should hold zero.
    """
    selection = fit.selection
    if selection.interval is not None and level == DEFAULT_LEVEL:
        return selection.interval

    probabilities = np.array([level / 2, 1 - level / 2])
    ends = fit.standardized + ndtri(probabilities)[:, None, None] * selection.std
    if selection.sets is not None:
        extended_to_zero = [ends[0].clip(max=0), ends[1].clip(min=0)]
        ends = np.where(selection.lfsr > level / 2, extended_to_zero, ends)

    if isinstance(fit.scales, SparseScales) and isinstance(fit.weights, DrawnWeights):
        is_widened = selection.std != fit.estimates.std
        ends = np.where(is_widened, ends, _quantiles_of_draws(fit, fit.weights, probabilities))
    return ends


def _quantiles_of_draws(fit: Fit, weights: DrawnWeights, probabilities: np.ndarray) -> np.ndarray:
    """Give quantiles of the standardised weights, (probabilities, fitted tasks, D)."""
    functionals = fit.preprocessing.weight_functionals()
    n_features = functionals.shape[0]
    n_floats = weights.n_components * weights.n_tasks * n_features
    n_chunks = min(1 + n_floats // _MAX_FLOATS_FOR_QUANTILES, n_features)
    by_chunk = [
        np.quantile(weights.draws_of(functionals[features]), probabilities, axis=0)
        for features in np.array_split(np.arange(n_features), n_chunks)
    ]
    return np.concatenate(by_chunk, axis=-1)


# Summaries of the user's features, each with its curve.


def _reduce_curves(
    fit: Fit, values: np.ndarray, reduce: Callable[..., Any], without_curve: float
) -> np.ndarray:
    """Reduce the values of each curve's columns to one value, for the user's feature that it bends.

    The last axis of ``values`` has the model's features, and that of the result has the user's.
    """
    encoding = fit.preprocessing.encoding
    reduced = np.full((*values.shape[:-1], encoding.n_reported_features), without_curve)
    for curve, features in encoding.terms_of(Curve):
        reduced[..., curve.place] = reduce(values[..., features], axis=-1)
    return reduced


def user_second_moments(fit: Fit) -> np.ndarray:
    """Give ⟨W²⟩ of each of the user's features, plus what its curve and its interactions add.

    The variance of the interactions is divided by the squares of the inverse length scales.
    """
    encoding = fit.preprocessing.encoding
    moments = second_moments(fit)
    total = moments[: encoding.n_reported_features] + _reduce_curves(fit, moments, np.mean, 0.0)
    for term, features in encoding.terms_of(Interactions):
        relevance = np.median(term.fourier.frequencies**2, axis=1)
        variance = moments[features] @ fit.preprocessing.feature_model.std[features] ** 2
        total[term.places] += variance * relevance / relevance.sum()
    return total


def _curve_multiplicities(fit: Fit) -> np.ndarray:
    """Give the factor by which having been picked from many features raises a curve's odds."""
    encoding = fit.preprocessing.encoding
    multiplicities = np.ones(encoding.n_reported_features)
    for curve, _ in encoding.terms_of(Curve):
        multiplicities[curve.place] = curve.multiplicity
    return multiplicities


def _probabilities_of_no_interaction(fit: Fit) -> np.ndarray:
    """Give the probability that each of the user's features does not interact in each task."""
    encoding = fit.preprocessing.encoding
    probabilities = np.ones((len(encoding.tasks), encoding.n_reported_features))
    for term, _ in encoding.terms_of(Interactions):
        if term.null_probabilities is not None:
            probabilities[:, term.places] = term.null_probabilities
    return probabilities


def user_pip(fit: Fit) -> np.ndarray:
    """Give the probability that each of the user's features has a trend, curve or interaction."""
    all_pip = pip(fit)
    trend_pip = all_pip[: fit.preprocessing.encoding.n_reported_features]
    curve_pip = _reduce_curves(fit, all_pip, np.max, without_curve=0.0)
    curve_pip = curve_pip / (curve_pip + _curve_multiplicities(fit) * (1 - curve_pip))
    other_pip = 1 - (1 - curve_pip) * _probabilities_of_no_interaction(fit).min(0)
    return trend_pip + other_pip * (1 - trend_pip)


def _user_feature_of_feature(fit: Fit) -> np.ndarray:
    """Give the user's feature that each model feature is, or is a curve of, and otherwise −1."""
    encoding = fit.preprocessing.encoding
    user_feature = np.arange(len(encoding.features))
    user_feature[encoding.n_reported_features :] = -1
    for curve, features in encoding.terms_of(Curve):
        user_feature[features] = curve.place
    return user_feature


def _signals_of_interactions(fit: Fit, coverage: float) -> list[Signal]:
    """Give a set to each column of X that clearly interacts."""
    null_probabilities = _probabilities_of_no_interaction(fit)
    is_clear = null_probabilities < 1 - coverage
    is_clear &= fit.preprocessing.group_of_feature[: is_clear.shape[1]] >= 0
    column_of_feature = fit.preprocessing.encoding.column_of_feature
    signals = []
    for column in np.unique(column_of_feature[np.flatnonzero(is_clear.any(0))]):
        features = np.flatnonzero(column_of_feature == column)
        probability = 1 - null_probabilities[:, features].min()
        tasks = np.flatnonzero(is_clear[:, features].any(1))
        signals.append(Signal(features, probability, purity=1.0, tasks=tasks))
    return signals


def user_signals(fit: Fit, coverage: float) -> list[Signal]:
    """Give the credible sets of the user's features, likeliest first.

    A curve stands for its feature, so the sets of a curve and of its trend can become one signal.
    A feature that clearly interacts is a set by itself. The sets of dense terms are left out.
    """
    signals = find_signals(fit, coverage)
    if not fit.preprocessing.encoding.terms:
        return signals

    user_feature = _user_feature_of_feature(fit)
    all_pip = user_pip(fit)
    with_user_features = _signals_of_interactions(fit, coverage)
    for signal in signals:
        features = pd.unique(user_feature[signal.features])
        if features.min() >= 0 and all_pip[features].sum() >= coverage:
            with_user_features.append(signal._replace(features=features))
    sizes = np.sqrt(np.bincount(user_feature + 1, effect_sizes(fit) ** 2)[1:])
    return rank_signals(merge_nested_signals(with_user_features), sizes)


def _selected_and_curved(fit: Fit, level: float) -> tuple[np.ndarray, np.ndarray]:
    """Say, for each of the user's features, whether it is selected and whether its curve is."""
    check_probability("level", level, DEFAULT_LEVEL)
    group_lfsr = adjusted_group_lfsr(fit)
    has_trend = group_lfsr[: fit.preprocessing.encoding.n_reported_features] < level
    curve_lfsr = _reduce_curves(fit, group_lfsr, np.min, without_curve=1.0)
    is_curved = curve_lfsr * _curve_multiplicities(fit) < level
    interacts = _probabilities_of_no_interaction(fit).min(0) < level
    return has_trend | is_curved | interacts, is_curved


def support(fit: Fit, level: float) -> np.ndarray:
    """Select the user's features whose trend, curve or interaction is clear at this level."""
    is_selected, _ = _selected_and_curved(fit, level)
    return is_selected


def discoveries(fit: Fit, fdr: float) -> np.ndarray:
    """Select the user's features at this false discovery rate.

    Groups are taken from the likeliest down, for as long as the mean of 1 − pip over their features
    is at most ``fdr``. Covariates are selected too, and are not counted.
    """
    check_probability("fdr", fdr, 0.1)
    if fit.selection.pip is None:
        raise ValueError(f"fdr needs inclusion probabilities: {WHY_NO_SELECTION}")

    feature_pip = user_pip(fit)
    group = fit.preprocessing.group_of_feature[: len(feature_pip)]
    can_have_effect = feature_pip > 0
    is_covariate = group < 0
    is_counted = can_have_effect & ~is_covariate
    group_sizes = np.bincount(group[is_counted])
    expected_false = np.bincount(group[is_counted], 1 - feature_pip[is_counted])

    groups = np.flatnonzero(group_sizes)
    mean_pip = 1 - expected_false[groups] / group_sizes[groups]
    groups = groups[descending_order(mean_pip)]
    is_within_rate = expected_false[groups].cumsum() <= fdr * group_sizes[groups].cumsum()
    return can_have_effect & (is_covariate | np.isin(group, groups[is_within_rate]))


# Tables.


def _clearest_tasks(coef: np.ndarray, std: np.ndarray, weight_lfsr: np.ndarray) -> np.ndarray:
    """Give each feature's task with the smallest lfsr. Ties go to the largest z-score."""
    z_scores = np.abs(coef) / np.where(std > 0, std, 1)
    keys = np.round([-z_scores, weight_lfsr], TIE_DECIMALS)  # lexsort sorts by the last key first
    return np.lexsort(keys, axis=0)[0]


def _signal_numbers(fit: Fit) -> pd.api.extensions.ExtensionArray:
    """Give each of the user's features the number of the first credible set that holds it."""
    numbers = pd.array([None] * fit.preprocessing.encoding.n_reported_features, "Int64")
    signals = user_signals(fit, DEFAULT_COVERAGE)
    for number in reversed(range(len(signals))):
        numbers[signals[number].features] = number
    return numbers


def summary_table(fit: Fit, by: str, level: float, is_smooth: bool) -> pd.DataFrame:
    """Tabulate the weights of the user's features, as ``Posterior.summary`` describes."""
    check_choice("by", by, ("feature", "weight"))
    is_selected, is_curved = _selected_and_curved(fit, level)
    preprocessing = fit.preprocessing
    encoding = preprocessing.encoding

    # These arrays have a row for each task, and a column for each of the user's features.
    coef = fit.coef[:, : encoding.n_reported_features]
    std = coef_std(fit)[:, : encoding.n_reported_features]
    all_lfsr = lfsr(fit)
    trend_lfsr = all_lfsr[:, : encoding.n_reported_features]
    curve_lfsr = np.where(is_curved, _reduce_curves(fit, all_lfsr, np.min, without_curve=1.0), 1.0)
    no_interaction = _probabilities_of_no_interaction(fit)
    min_lfsr = np.min([trend_lfsr, curve_lfsr, no_interaction], axis=0)
    lower, upper = preprocessing.user_scale(standardized_intervals(fit, level))

    # Choose the feature and the task that each row of the table shows.
    if by == "weight":
        feature, task = np.divmod(np.arange(coef.size), len(coef))
    else:
        feature = descending_order(user_second_moments(fit))
        task = _clearest_tasks(coef, std, min_lfsr)[feature]
    group = preprocessing.group_of_feature[feature]  # −1 for a covariate

    table = pd.DataFrame(
        {
            "feature": np.array(encoding.features, dtype=object)[feature],
            "group": np.array([*preprocessing.group_names, COVARIATE_GROUP], dtype=object)[group],
            "task": np.array(encoding.tasks, dtype=object)[task],
            "coef": coef[task, feature],
            "std": std[task, feature],
            "lower": lower[task, feature],
            "upper": upper[task, feature],
            "lfsr": trend_lfsr[task, feature],
            "selected": is_selected[feature],
        }
    )
    if is_smooth and by == "weight":
        table["curved"] = curve_lfsr[task, feature] < level
        table["interacts"] = no_interaction[task, feature] < level
    elif is_smooth:
        table["curved"] = is_curved[feature]
        table["interacts"] = no_interaction.min(0)[feature] < level
    if fit.selection.pip is not None:
        table["pip"] = user_pip(fit)[feature]
    if has_signals(fit):
        table["signal"] = _signal_numbers(fit)[feature]
    for name, values in fit.selection.extra_columns(encoding.features).items():
        table[name] = np.array(values, object)[feature]
    if fit.schema.variants is not None:
        table = table.join(fit.schema.variants.table().reindex(feature).set_axis(table.index))
    if by == "weight":
        return table

    table.insert(2, "relevance", np.append(relevance(fit), np.nan)[group])
    table["n_tasks"] = (min_lfsr < level).sum(0)[feature]
    return table.set_index("feature")


def signal_table(fit: Fit, coverage: float) -> pd.DataFrame:
    """Tabulate the credible sets, as ``Posterior.signals`` describes."""
    signals = user_signals(fit, coverage)
    encoding = fit.preprocessing.encoding
    feature_names = np.array(encoding.features, object)
    task_names = np.array(encoding.tasks, object)
    features = [feature_names[signal.features].tolist() for signal in signals]
    tasks = [task_names[signal.tasks].tolist() for signal in signals]
    columns = {
        "features": pd.Series(features, dtype=object),
        "probability": np.array([signal.probability for signal in signals]),
        "purity": np.array([signal.purity for signal in signals]),
        "tasks": pd.Series(tasks, dtype=object),
    }

    if fit.schema.variants is not None:
        variants = fit.schema.variants.table()
        likeliest = variants.reindex([signal.features[0] for signal in signals])
        columns["chromosome"] = likeliest["chromosome"].array
        columns["position"] = likeliest["position"].array
        places = variants["chromosome"] + ":" + variants["position"].astype("string")
        all_pip = user_pip(fit)
        member_places = [
            places.reindex(signal.features, fill_value="").tolist() for signal in signals
        ]
        columns["places"] = pd.Series(member_places, dtype=object)
        columns["pips"] = pd.Series(
            [all_pip[signal.features].tolist() for signal in signals], dtype=object
        )
    return pd.DataFrame(columns).rename_axis("signal")


def explained_table(fit: Fit) -> pd.DataFrame:
    """Tabulate the proportion of each task's variance that is due to each source."""
    variances = fit.selection.explained
    if variances is None:
        raise ValueError(f"This model has no explained variance: {WHY_NO_SELECTION}")

    preprocessing = fit.preprocessing
    proportions = preprocessing.all_tasks(variances / variances.sum(1, keepdims=True), axis=0)
    is_unfitted = ~proportions.any(1)
    proportions[is_unfitted, -1] = 1  # such a task is all noise

    # The noise comes last, whether or not the model has a column for random effects.
    sources = [*SOURCES[: proportions.shape[1] - 1], "noise"]
    tasks = pd.Index(preprocessing.encoding.tasks, name="task")
    return pd.DataFrame(proportions, index=tasks, columns=sources)
