"""This module finds credible sets: a few correlated groups, of which at least one has an effect.

A credible set is also called a *signal*. Its *coverage* is the probability with which it must hold
an effect, and its *purity* is the smallest |correlation| between two of its groups. A group is
*active* in a draw if its weights are not zero there.

The sets come either from the Gibbs sampler's draws or from a model of single effects.
"""

import heapq
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import ndtr, ndtri

from ..checks import check_probability, listed
from ..data.products import DUPLICATE_CORRELATION
from .fit import Fit, Signal
from .scales import SparseScales
from .weights import DrawnWeights

# Two groups can be in the same set only if their |correlation| is at least this.
MIN_PURITY = 0.5

# The coverage of the sets that the summary shows, and that the explained variance counts.
DEFAULT_COVERAGE = 0.95

# By default, a selected group has an lfsr below this, and an interval leaves out this probability.
DEFAULT_LEVEL = 0.05

# Values that agree to this many decimals are tied, so that no order depends on rounding errors.
TIE_DECIMALS = 9

# This ends the error for any result of the selection that a fit lacks.
WHY_NO_SELECTION = "it was saved by an earlier release, or with its means only. Fit it again."

# Sets are grown from the groups with at least this pip, and from any with no likelier neighbour.
_MIN_SEED_PIP = 0.05

# A number of draws that falls short of the coverage by this much is short only by rounding.
_DRAW_COUNT_ROUNDING = 1e-9

# The same holds for a sum of probabilities that falls short by this much.
_PROBABILITY_ROUNDING = 1e-12

# An interval is widened to agree with an lfsr of at most this, at which the standard deviation
# equals the mean. Nearer to 1/2 the standard deviation would grow without bound.
_MAX_LFSR_TO_MATCH = ndtr(-1)


def has_signals(fit: Fit) -> bool:
    """Say whether credible sets can be had from this fit."""
    selection = fit.selection
    sources = (selection.correlations, selection.signals, selection.sets)
    return any(source is not None for source in sources)


# Selecting single groups.


def adjusted_group_lfsr(fit: Fit) -> np.ndarray:
    """Give each feature the lfsr by which its group is selected, (D,).

    It is the smallest lfsr of the group's weights, with a Bonferroni correction for the number of
    tasks. If the lfsr does not count the probability that the whole group is zero, it is corrected
    for the size of the group too. So it can exceed 1.
    """
    preprocessing = fit.preprocessing
    group = preprocessing.group_of_feature
    # Each covariate counts as a group by itself.
    group = np.where(group < 0, group.max() + 1 + np.arange(len(group)), group)

    is_estimated = fit.estimates.std * preprocessing.x_factor > 0
    min_lfsr = np.where(is_estimated, fit.selection.lfsr, 1).min(0, initial=1)
    n_tasks = max(len(preprocessing.fitted), 1)
    by_feature = fit.selection.lfsr_for_support(min_lfsr) * n_tasks
    if not fit.estimates.lfsr_counts_zero:
        by_feature = by_feature * np.bincount(group)[group]

    by_group = np.full(group.max() + 1, np.inf)
    np.minimum.at(by_group, group, by_feature)
    return by_group[group]


def with_pip(fit: Fit, pip: np.ndarray) -> Fit:
    """Set the inclusion probabilities. Raise that of a selected group to at least 1 − its lfsr."""
    lfsr = adjusted_group_lfsr(fit)
    min_pip = np.where(lfsr < DEFAULT_LEVEL, 1 - lfsr, 0.0)
    return fit.with_selection(pip=np.maximum(pip, min_pip))


def min_std_for_lfsr(fit: Fit, lfsr: np.ndarray) -> np.ndarray:
    """Give the smallest standard deviation of each weight that agrees with this lfsr, (P, D).

    Where the lfsr says that the default interval should hold zero, this is the standard deviation
    at which a normal has that lfsr. Elsewhere it is zero.
    """
    should_hold_zero = lfsr > DEFAULT_LEVEL / 2
    z_scores = -ndtri(lfsr.clip(DEFAULT_LEVEL / 2, _MAX_LFSR_TO_MATCH))
    return np.where(should_hold_zero, np.abs(fit.standardized) / z_scores, 0.0)


# Sets from the Gibbs sampler's draws.


def _grow_set(
    seed: int, active_bits: np.ndarray, correlations: np.ndarray, n_draws_needed: float
) -> list[int] | None:
    """Grow a set from one group until it covers enough draws, or give None if it never can.

    A set covers the draws in which any of its groups is active. ``active_bits`` has a row for each
    group, with a bit for each draw. Each step adds the group that covers the most further draws,
    among the groups that are correlated with every member so far. Its duplicates are added with it,
    as nothing tells them apart.
    """
    members: list[int] = []
    covered = np.zeros_like(active_bits[0])
    candidates = np.flatnonzero(correlations[seed])
    newest = seed
    while True:
        is_duplicate = correlations[newest, candidates] > DUPLICATE_CORRELATION
        added = candidates[is_duplicate]  # which includes the newest group itself
        members += added.tolist()
        covered |= np.bitwise_or.reduce(active_bits[added])
        if np.bitwise_count(covered).sum() >= n_draws_needed:
            return members

        candidates = candidates[(correlations[newest, candidates] > 0) & ~is_duplicate]
        covered_with_each = active_bits[candidates] | covered
        covered_with_all = np.bitwise_or.reduce(covered_with_each)
        if np.bitwise_count(covered_with_all).sum() < n_draws_needed:
            return None
        newest = candidates[np.bitwise_count(covered_with_each).sum(1).argmax()]


class _ProposedSet(NamedTuple):
    """This is a set in the queue. The smallest set sorts first, and then the likeliest."""

    size: int
    negated_total_pip: float
    seed: int
    members: list[int]


def credible_sets(
    is_active: np.ndarray, correlations: np.ndarray, coverage: float
) -> list[np.ndarray]:
    """Find disjoint credible sets of groups: keep the smallest, take its groups away, and repeat.

    ``is_active`` is (groups, draws). ``correlations`` holds the groups' |correlations|, with zero
    for any that is below ``MIN_PURITY``.
    """
    pip = is_active.mean(1)
    active_bits = np.packbits(is_active, axis=1)
    n_draws_needed = coverage * is_active.shape[1] - _DRAW_COUNT_ROUNDING
    correlations = correlations.copy()  # a group is taken away by setting its column to zero
    queue: list[_ProposedSet] = []

    def propose(seed: int) -> None:
        members = _grow_set(seed, active_bits, correlations, n_draws_needed)
        if members:
            heapq.heappush(queue, _ProposedSet(len(members), -pip[members].sum(), seed, members))

    likeliest_neighbour_pip = np.where(correlations > 0, pip, 0).max(1, initial=0)
    is_seed = (pip >= _MIN_SEED_PIP) | (pip >= likeliest_neighbour_pip)
    for seed in np.flatnonzero(is_seed).tolist():
        propose(seed)

    sets = []
    while queue:
        proposal = heapq.heappop(queue)
        is_available = correlations.diagonal()
        if is_available[proposal.members].all():
            sets.append(np.array(proposal.members))
            correlations[:, proposal.members] = 0
        elif is_available[proposal.seed]:
            # An earlier set has taken some of its members, so grow it again without them.
            propose(proposal.seed)
    return sets


def _group_correlations(
    feature_correlations: sparse.csr_array, group_of_feature: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Give the groups that can be in a set, and the largest |correlation| between each pair."""
    pairs = feature_correlations.tocoo()
    groups = np.unique(group_of_feature[pairs.row])
    rows = np.searchsorted(groups, group_of_feature[pairs.row])
    columns = np.searchsorted(groups, group_of_feature[pairs.col])
    correlations = np.eye(len(groups))
    np.maximum.at(correlations, (rows, columns), np.abs(pairs.data))
    return groups, correlations


def _has_clear_sign(draws: np.ndarray, correlations: np.ndarray, coverage: float) -> np.ndarray:
    """Say, for each task, whether a set's total effect keeps one sign.

    ``draws`` are of the set's weights where the set is active, (draws, P, features). They are
    summed along each feature of the set's likeliest group, with the ``correlations`` between that
    feature and the set's features as coefficients.
    """
    total_effects = draws @ correlations.T
    likelier_sign = np.maximum((total_effects > 0).mean(0), (total_effects < 0).mean(0))
    min_lfsr = 1 - likelier_sign.max(1)
    return min_lfsr <= (1 - coverage) / 2 / len(correlations)


def _signals_of_draws(fit: Fit, coverage: float) -> list[Signal]:
    """Find the credible sets among the Gibbs sampler's draws."""
    feature_correlations = fit.selection.correlations
    assert feature_correlations is not None
    assert isinstance(fit.scales, SparseScales)
    assert isinstance(fit.weights, DrawnWeights)
    preprocessing = fit.preprocessing
    group_of_feature = preprocessing.group_of_feature
    groups, correlations = _group_correlations(feature_correlations, group_of_feature)
    is_active = fit.scales.grid_indices[:, groups].toarray().T > 0

    signals = []
    for members in credible_sets(is_active, correlations, coverage):
        members = members[np.argsort(-is_active[members].sum(1), kind="stable")]
        features_by_group = [np.flatnonzero(group_of_feature == group) for group in groups[members]]
        features = np.concatenate(features_by_group)
        is_set_active = is_active[members].any(0)

        draws = fit.weights.draws_of(preprocessing.weight_functionals()[features])
        with_likeliest_group = feature_correlations[features_by_group[0]][:, features].toarray()
        has_clear_sign = _has_clear_sign(draws[is_set_active], with_likeliest_group, coverage)
        signal = Signal(
            features=features,
            probability=float(is_set_active.mean()),
            purity=min(float(correlations[np.ix_(members, members)].min()), 1.0),
            tasks=preprocessing.fitted[has_clear_sign],
        )
        signals.append(signal)
    return signals


# Sets from single effects.


def merge_nested_signals(signals: list[Signal]) -> list[Signal]:
    """Merge each set that contains a smaller one into it, as the same signal on more tasks."""
    merged: list[Signal] = []
    for signal in sorted(signals, key=lambda signal: len(signal.features)):
        features = set(signal.features.tolist())
        for index, smaller in enumerate(merged):
            if features.issuperset(smaller.features.tolist()):
                merged[index] = smaller._replace(tasks=np.union1d(smaller.tasks, signal.tasks))
                break
        else:
            merged.append(signal)
    return merged


def _signals_of_single_effects(fit: Fit, coverage: float) -> list[Signal]:
    """Take from each single effect its smallest set that has this coverage, if any has."""
    signals = []
    for nested in fit.selection.sets or ():
        index = nested.probabilities.searchsorted(coverage)
        if index < len(nested.ends):
            signal = Signal(
                features=nested.features[: nested.ends[index]],
                probability=nested.probabilities[index],
                purity=nested.purities[index],
                tasks=fit.preprocessing.fitted[nested.lfsr <= (1 - coverage) / 2],
            )
            signals.append(signal)
    return merge_nested_signals(signals)


# The sets that a posterior reports.


def _agree_with_selection(fit: Fit, signals: list[Signal], coverage: float) -> list[Signal]:
    """Make the sets agree with the lfsr and pip of single groups.

    A group whose sign is clear is a set by itself, and any larger set that holds it is dropped. No
    set is likelier than the sum of its groups' pip. A set of one group names the tasks in which
    that group's lfsr is small, as the summary counts them.
    """
    pip = fit.selection.pip
    assert pip is not None
    preprocessing = fit.preprocessing
    group_of_feature = preprocessing.group_of_feature
    max_lfsr = 1 - max(coverage, DEFAULT_COVERAGE)
    is_clear = (adjusted_group_lfsr(fit) < max_lfsr) & (group_of_feature >= 0)
    clear_groups_without_set = set(group_of_feature[is_clear].tolist())

    def clear_tasks(features: np.ndarray) -> np.ndarray:
        level = round(1 - coverage, TIE_DECIMALS)
        has_clear_sign = fit.selection.lfsr[:, features].min(1) < level / len(features)
        return preprocessing.fitted[has_clear_sign]

    agreeing = []
    for signal in signals:
        groups, first_positions = np.unique(group_of_feature[signal.features], return_index=True)
        total_pip = pip[signal.features[first_positions]].sum()
        probability = min(signal.probability, total_pip + _PROBABILITY_ROUNDING)
        hides_clear_group = len(groups) > 1 and is_clear[signal.features].any()
        if probability >= coverage and not hides_clear_group:
            is_one_group = len(groups) == 1 and fit.selection.names_tasks_by_lfsr
            tasks = clear_tasks(signal.features) if is_one_group else signal.tasks
            agreeing.append(signal._replace(probability=probability, tasks=tasks))
            clear_groups_without_set -= set(groups.tolist())

    for group in sorted(clear_groups_without_set):
        features = np.flatnonzero(group_of_feature == group)
        tasks = clear_tasks(features)
        agreeing.append(Signal(features, probability=pip[features].max(), purity=1.0, tasks=tasks))
    return agreeing


def effect_sizes(fit: Fit) -> np.ndarray:
    """Give the length of each feature's standardised weights, in units of the noise, (D,)."""
    noise_precisions = 1 / np.diag(fit.estimates.noise)
    return np.sqrt(noise_precisions @ fit.standardized**2)


def rank_signals(signals: list[Signal], sizes: np.ndarray) -> list[Signal]:
    """Put the likeliest set first. Many are certain, to rounding, and those go by effect size."""

    def strength(signal: Signal) -> tuple[float, float]:
        return round(signal.probability, TIE_DECIMALS), sizes[signal.features].sum()

    return sorted(signals, key=strength, reverse=True)


def find_signals(fit: Fit, coverage: float) -> list[Signal]:
    """Give the credible sets at this coverage, likeliest first."""
    check_probability("coverage", coverage, DEFAULT_COVERAGE)
    if not has_signals(fit):
        raise ValueError(f"This model has no credible sets: {WHY_NO_SELECTION}")

    saved_signals = fit.selection.signals
    if saved_signals is not None:
        if coverage not in saved_signals:
            raise ValueError(
                f"This saved model has its credible sets at the coverages {listed(saved_signals)}. "
                "For any other, save it with row_level=True or --row-level."
            )
        return list(saved_signals[coverage])

    if fit.selection.correlations is None:
        signals = _signals_of_single_effects(fit, coverage)
    else:
        signals = _signals_of_draws(fit, coverage)
    return rank_signals(_agree_with_selection(fit, signals, coverage), effect_sizes(fit))


def in_signals(fit: Fit) -> np.ndarray:
    """Say, for each feature, whether it is in a credible set at the default coverage."""
    is_in_signal = np.zeros(len(fit.preprocessing.x_mean), bool)
    for signal in find_signals(fit, DEFAULT_COVERAGE):
        is_in_signal[signal.features] = True
    return is_in_signal
