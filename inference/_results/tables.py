"""A posterior's weights as data frames."""

import numpy as np
import pandas as pd

from .._numerics.loop import check_choice
from .._posterior import Posterior


def summary_table(posterior: Posterior, by: str, level: float) -> pd.DataFrame:
    check_choice("by", by, ("feature", "weight"))
    selected, (n_tasks, n_features) = posterior.support(level), posterior.coef.shape
    if by == "weight":
        feature, task = np.divmod(np.arange(n_features * n_tasks), n_tasks)
    else:
        clarity = np.abs(posterior.coef) / np.where(posterior.coef_std > 0, posterior.coef_std, 1)
        feature = np.argsort(-posterior._second_moments(), kind="stable")
        task = np.lexsort((-clarity, posterior.lfsr), axis=0)[0][feature]
    group = posterior._record.group_of_feature[feature]
    lower, upper = posterior._interval(level)
    table = pd.DataFrame(
        {
            "feature": np.array(posterior.feature_names, dtype=object)[feature],
            "group": np.array([*posterior.group_names, "(covariate)"], dtype=object)[group],
            "task": np.array(posterior.task_names, dtype=object)[task],
            "coef": posterior.coef[task, feature],
            "std": posterior.coef_std[task, feature],
            "lower": lower[task, feature],
            "upper": upper[task, feature],
            "lfsr": posterior.lfsr[task, feature],
            "selected": selected[feature],
        }
    )
    if by == "weight":
        return table
    table.insert(2, "relevance", np.append(posterior.relevance, np.nan)[group])
    return table.assign(n_tasks=(posterior.lfsr < level).sum(0)[feature]).set_index("feature")
