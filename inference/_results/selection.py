"""Which weights matter, and how much. Arrays cover all tasks and features."""

import numpy as np
from scipy.special import ndtri

from .fit import Fit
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

    They are quantiles where the draws have an atom at zero, and otherwise those of a normal.
    """
    record, shares = fit.preprocessing, np.array([level / 2, 1 - level / 2])
    if not isinstance(fit.weights, SparseWeights):
        coef = record.user_weights(fit.weights.mean)[0]
        return coef + ndtri(shares)[:, None, None] * coef_std(fit)
    functionals, ends = record.weight_functionals(), np.zeros((2, *fit.estimates.lfsr.shape))
    varying = np.flatnonzero((1 - fit.estimates.lfsr).max(0) >= level / 4)
    for features in np.array_split(
        varying, 1 + len(varying) * fit.weights.matrix.shape[0] // 2**23
    ):
        if len(features):
            ends[..., features] = np.quantile(
                fit.weights.mapped(functionals[features]).dense(), shares, axis=0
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
