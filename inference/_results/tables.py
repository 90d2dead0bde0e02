"""A posterior's weights as data frames."""

import numpy as np
import pandas as pd

from .._helpers.checks import check_choice
from . import selection
from .fit import Fit
from .signals import find_signals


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
