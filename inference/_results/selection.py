"""Which weights matter, and how much. Arrays cover all tasks and features."""

import numpy as np
import pandas as pd
from scipy.special import ndtri

from .._helpers import check_choice
from . import selection
from .fit import Fit
from .signals import find_signals
from .weights import SparseWeights


def coef_std(fit: Fit) -> np.ndarray:
    return fit.preprocessing.user_scale(fit.estimates.std)


def lfsr(fit: Fit) -> np.ndarray:
    rates = fit.preprocessing.all_tasks(fit.estimates.lfsr, axis=0, fill=1.0)
    return np.where(coef_std(fit) > 0, rates, 1.0)


def standardized_weights(fit: Fit) -> np.ndarray:
    """The mean of W on the standardised scale, P×D."""
    record = fit.preprocessing
    return record.all_tasks(fit.weights.mean @ record.weight_functionals().T, axis=0)


def second_moments(fit: Fit) -> np.ndarray:
    """⟨W²⟩ on the standardised scale, averaged over the fitted tasks, (D,)."""
    record = fit.preprocessing
    total = (standardized_weights(fit) ** 2).sum(0) + (fit.estimates.std**2).sum(0)
    return total * (record.x_factor > 0) / max(len(record.fitted), 1)


def relevance(fit: Fit) -> np.ndarray:
    slots = fit.preprocessing.group_of_feature + 1
    return np.bincount(slots, second_moments(fit))[1:] / np.bincount(slots)[1:]


def pip(fit: Fit) -> np.ndarray:
    if fit.estimates.pip is None:
        raise AttributeError(
            "Only a prior under which a group can be exactly zero has inclusion probabilities. "
            "Use fit_gibbs with priors.SpikeAndSlab."
        )
    return fit.estimates.pip


def discoveries(fit: Fit, fdr: float) -> np.ndarray:
    """The likeliest groups, as far as the mean of their features' 1 − pip stays within ``fdr``."""
    if not 0 < fdr < 1:
        raise ValueError(f"fdr must lie between 0 and 1, such as 0.1; got {fdr!r}.")
    if (probabilities := fit.estimates.pip) is None:
        raise ValueError(
            "fdr needs inclusion probabilities: use fit_gibbs with priors.SpikeAndSlab."
        )
    group, can_act = fit.preprocessing.group_of_feature, probabilities > 0
    counted = can_act & (group >= 0)
    counts, false = (np.bincount(group[counted], w[counted]) for w in (can_act, 1 - probabilities))
    order = np.flatnonzero(counts)
    order = order[np.argsort(false[order] / counts[order], kind="stable")]
    chosen = order[false[order].cumsum() <= fdr * counts[order].cumsum()]
    return can_act & ((group < 0) | np.isin(group, chosen))


def intervals(fit: Fit, level: float) -> np.ndarray:
    """The ends of each weight's central interval, (2, P, D), which leaves out ``level``.

    They are quantiles where the draws have a point mass at zero, and otherwise those of a normal.
    """
    record, proportions = fit.preprocessing, np.array([level / 2, 1 - level / 2])
    if not isinstance(fit.weights, SparseWeights):
        coef = record.user_weights(fit.weights.mean)[0]
        return coef + ndtri(proportions)[:, None, None] * coef_std(fit)
    functionals, ends = record.weight_functionals(), np.zeros((2, *fit.estimates.lfsr.shape))
    varying = np.flatnonzero((1 - fit.estimates.lfsr).max(0) >= level / 4)
    for features in np.array_split(
        varying, 1 + len(varying) * fit.weights.matrix.shape[0] // 2**23
    ):
        if len(features):
            ends[..., features] = np.quantile(
                fit.weights.mapped(functionals[features]).dense(), proportions, axis=0
            )
    return record.user_scale(ends)


def support(fit: Fit, level: float) -> np.ndarray:
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1; got {level!r}.")
    group = fit.preprocessing.group_of_feature
    group = np.where(group < 0, group.max() + 1 + np.arange(len(group)), group)
    rates = lfsr(fit).min(0)
    if (n_copies := fit.estimates.n_copies) is not None:  # the rate of the set
        rates = np.where(n_copies > 1, 1 - n_copies * (1 - rates), rates)
    rates = rates * max(len(fit.preprocessing.fitted), 1)
    if not fit.estimates.lfsr_counts_zero:
        rates = rates * np.bincount(group)[group]
    return np.isin(group, group[rates < level])


def summary_table(fit: Fit, by: str, level: float) -> pd.DataFrame:
    check_choice("by", by, ("feature", "weight"))
    record, selected = fit.preprocessing, selection.support(fit, level)
    coef = record.user_weights(fit.weights.mean)[0]
    std, lfsr = selection.coef_std(fit), selection.lfsr(fit)
    if by == "weight":
        feature, task = np.divmod(np.arange(coef.size), len(coef))
    else:
        z_scores = np.abs(coef) / np.where(std > 0, std, 1)
        feature = np.argsort(-selection.second_moments(fit), kind="stable")
        task = np.lexsort((-z_scores, lfsr), axis=0)[0][feature]
    group, (lower, upper) = record.group_of_feature[feature], selection.intervals(fit, level)
    table = pd.DataFrame(
        {
            "feature": np.array(record.encoding.features, dtype=object)[feature],
            "group": np.array([*record.group_names, "(covariate)"], dtype=object)[group],
            "task": np.array(record.encoding.tasks, dtype=object)[task],
            "coef": coef[task, feature],
            "std": std[task, feature],
            "lower": lower[task, feature],
            "upper": upper[task, feature],
            "lfsr": lfsr[task, feature],
            "selected": selected[feature],
        }
    )
    if fit.estimates.pip is not None:
        table["pip"] = fit.estimates.pip[feature]
    if fit.estimates.near_copies is not None:
        names = record.encoding.features
        others: list[list[str]] = [[] for _ in names]
        for j, other in fit.estimates.near_copies:
            others[j].append(names[other])
        table["near_copies"] = np.array(["; ".join(each) for each in others], object)[feature]
    if by == "weight":
        return table
    table.insert(2, "relevance", np.append(selection.relevance(fit), np.nan)[group])
    return table.assign(n_tasks=(lfsr < level).sum(0)[feature]).set_index("feature")


def signal_table(fit: Fit, coverage: float) -> pd.DataFrame:
    encoding, signals = fit.preprocessing.encoding, find_signals(fit, coverage)
    features, tasks = np.array(encoding.features, object), np.array(encoding.tasks, object)
    columns = {
        "features": pd.Series([features[s.features].tolist() for s in signals], dtype=object),
        "probability": np.array([signal.probability for signal in signals]),
        "purity": np.array([signal.purity for signal in signals]),
        "tasks": pd.Series([tasks[s.tasks].tolist() for s in signals], dtype=object),
    }
    return pd.DataFrame(columns).rename_axis("signal")
