"""Which weights matter, and how much. Arrays cover all tasks and features."""

import numpy as np

from .fit import Fit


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


def support(fit: Fit, level: float) -> np.ndarray:
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1; got {level!r}.")
    group = fit.preprocessing.group_of_feature
    group = np.where(group < 0, group.max() + 1 + np.arange(len(group)), group)
    by_task = lfsr(fit)
    rates = by_task.min(0)
    if (n_copies := fit.estimates.n_copies) is not None:  # the rate of the set
        rates = np.where(n_copies > 1, 1 - n_copies * (1 - rates), rates)
    rates = rates * len(by_task)
    if not fit.estimates.lfsr_counts_zero:
        rates = rates * np.bincount(group)[group]
    return np.isin(group, group[rates < level])
