"""Credible sets: a few correlated groups, of which at least one is active."""

import heapq

import numpy as np
from scipy import sparse
from scipy.special import ndtr, ndtri

from ..checks import check_probability, listed
from ..data.products import DUPLICATE_CORRELATION
from .fit import Fit, Signal
from .scales import SparseScales
from .weights import Drawn

LEAST_PURITY, USUAL_COVERAGE = 0.5, 0.95

LEVEL = 0.05
"""The usual one of a selection and of an interval."""

TIE_DECIMALS = 9
"""Values that agree to so many decimals are tied, so that no order depends on rounding errors."""

WHY_NONE = "it was saved by an earlier release, or with its means only. Fit it again."
_LIKELY = 0.05
"""Sets are grown from groups this likely, and from those with no likelier neighbour."""


def has_signals(fit: Fit) -> bool:
    return any(
        own is not None
        for own in (fit.selection.correlations, fit.selection.signals, fit.selection.sets)
    )


def group_rates(fit: Fit) -> np.ndarray:
    """The least lfsr in each feature's group, times the number of chances that it had, (D,)."""
    record, estimates = fit.preprocessing, fit.estimates
    group = record.group_of_feature
    group = np.where(group < 0, group.max() + 1 + np.arange(len(group)), group)
    rates = np.where(estimates.std * record.x_factor > 0, fit.selection.lfsr, 1).min(0, initial=1)
    rates = fit.selection.rates_for_support(rates) * max(len(record.fitted), 1)
    if not estimates.lfsr_counts_zero:
        rates = rates * np.bincount(group)[group]
    least = np.full(group.max() + 1, np.inf)
    np.minimum.at(least, group, rates)
    return least[group]


def with_pip(fit: Fit, pip: np.ndarray) -> Fit:
    """A group that is selected is at least that likely to matter."""
    rates = group_rates(fit)
    return fit.with_selection(pip=np.maximum(pip, (rates < LEVEL) * (1 - rates)))


def least_std(fit: Fit, lfsr: np.ndarray) -> np.ndarray:
    """That at which a weight's interval holds zero, if this rate says that it should."""
    mean = fit.standardized
    return (lfsr > LEVEL / 2) * np.abs(mean) / -ndtri(lfsr.clip(LEVEL / 2, ndtr(-1)))


def _grow(seed: int, bits: np.ndarray, alike: np.ndarray, needed: float) -> list[int] | None:
    """Add the group that covers most of the draws still uncovered, among those like all so far.

    ``bits`` has a row per group, and a bit per draw in which it is active. Duplicates go
    together, as nothing tells them apart.
    """
    members, eligible, covered = [], np.flatnonzero(alike[seed]), np.zeros_like(bits[0])
    while True:
        is_added = alike[seed, eligible] > DUPLICATE_CORRELATION
        members += eligible[is_added].tolist()
        covered |= np.bitwise_or.reduce(bits[eligible[is_added]])
        if np.bitwise_count(covered).sum() >= needed:
            return members
        eligible = eligible[(alike[seed, eligible] > 0) & ~is_added]
        with_each = bits[eligible] | covered
        if np.bitwise_count(np.bitwise_or.reduce(with_each)).sum() < needed:
            return None
        seed = eligible[np.bitwise_count(with_each).sum(1).argmax()]


def credible_sets(active: np.ndarray, alike: np.ndarray, coverage: float) -> list[np.ndarray]:
    """Keep the smallest set, take its groups away, and repeat.

    ``active`` is (groups, draws), and ``alike`` holds the groups' |correlations|, with zero for
    those below ``LEAST_PURITY``.
    """
    pip, bits, alike, sets = active.mean(1), np.packbits(active, axis=1), alike.copy(), []
    queue: list[tuple[int, float, int, list[int]]] = []

    def propose(seed: int) -> None:
        if members := _grow(seed, bits, alike, coverage * active.shape[1] - 1e-9):
            heapq.heappush(queue, (len(members), -pip[members].sum(), seed, members))

    is_seed = (pip >= _LIKELY) | (pip >= np.where(alike > 0, pip, 0).max(1, initial=0))
    for seed in np.flatnonzero(is_seed).tolist():
        propose(seed)
    while queue:
        *_, seed, members = heapq.heappop(queue)
        if alike[members, members].all():
            sets.append(np.array(members))
            alike[:, members] = 0
        elif alike[seed, seed]:  # a kept set has taken some of its other members
            propose(seed)
    return sets


def _between_groups(
    correlations: sparse.csr_array, group: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The groups that can be in a set, and the largest |correlation| of their features."""
    pairs = correlations.tocoo()
    groups = np.unique(group[pairs.row])
    alike = np.eye(len(groups))
    cells = tuple(np.searchsorted(groups, group[features]) for features in pairs.coords)
    np.maximum.at(alike, cells, np.abs(pairs.data))
    return groups, alike


def _affected(draws: np.ndarray, correlations: np.ndarray, coverage: float) -> np.ndarray:
    """The tasks in which the set's summed weight keeps one sign, where the set is active.

    ``draws`` are (draws, P, features), and ``correlations`` those of the features with each one of
    the leading group, along which they are summed.
    """
    sums = draws @ correlations.T
    surest = np.maximum((sums > 0).mean(0), (sums < 0).mean(0)).max(1)
    return 1 - surest <= (1 - coverage) / 2 / len(correlations)


def _of_draws(fit: Fit, coverage: float) -> list[Signal]:
    assert isinstance(fit.scales, SparseScales)
    assert isinstance(fit.weights, Drawn)
    assert fit.selection.correlations is not None
    record, group = fit.preprocessing, fit.preprocessing.group_of_feature
    groups, alike = _between_groups(fit.selection.correlations, group)
    active, signals = fit.scales.cells[:, groups].toarray().T > 0, []
    for members in credible_sets(active, alike, coverage):
        members = members[np.argsort(-active[members].sum(1), kind="stable")]
        by_group = [np.flatnonzero(group == i) for i in groups[members]]
        features, is_active = np.concatenate(by_group), active[members].any(0)
        draws = fit.weights.draws_of(record.weight_functionals()[features])
        with_leading = fit.selection.correlations[by_group[0]][:, features].toarray()
        signals.append(
            Signal(
                features=features,
                probability=float(is_active.mean()),
                purity=min(float(alike[np.ix_(members, members)].min()), 1.0),
                tasks=record.fitted[_affected(draws[is_active], with_leading, coverage)],
            )
        )
    return signals


def merged(found: list[Signal]) -> list[Signal]:
    """A set that holds a smaller one is taken for the same signal, acting on more tasks."""
    signals = list[Signal]()
    for signal in sorted(found, key=lambda signal: len(signal.features)):
        members = set(signal.features.tolist())
        for i, smaller in enumerate(signals):
            if members.issuperset(smaller.features.tolist()):
                signals[i] = smaller._replace(tasks=np.union1d(smaller.tasks, signal.tasks))
                break
        else:
            signals.append(signal)
    return signals


def effect_sizes(fit: Fit) -> np.ndarray:
    """Give the length of each feature's standardised weights, in units of the noise, (D,)."""
    return np.sqrt(1 / np.diag(fit.estimates.noise) @ fit.standardized**2)


def ranked(signals: list[Signal], sizes: np.ndarray) -> list[Signal]:
    """Put the likeliest first. Many are certain, to rounding, and those go by their effect size."""

    def strength(signal: Signal) -> tuple[float, float]:
        return round(signal.probability, TIE_DECIMALS), sizes[signal.features].sum()

    return sorted(signals, key=strength, reverse=True)


def _of_single_effects(fit: Fit, coverage: float) -> list[Signal]:
    found = []
    for own in fit.selection.sets or ():
        if (k := own.probabilities.searchsorted(coverage)) < len(own.ends):
            tasks = fit.preprocessing.fitted[own.lfsr <= (1 - coverage) / 2]
            found.append(
                Signal(own.features[: own.ends[k]], own.probabilities[k], own.purities[k], tasks)
            )
    return merged(found)


def _with_selected(fit: Fit, signals: list[Signal], coverage: float) -> list[Signal]:
    """A group whose own sign is clear is a set by itself, and no set is likelier than its members
    together.
    """
    record, rates, pip = fit.preprocessing, group_rates(fit), fit.selection.pip
    assert pip is not None
    group, kept = record.group_of_feature, []
    is_clear = (rates < 1 - max(coverage, USUAL_COVERAGE)) & (group >= 0)
    alone = set(group[is_clear].tolist())
    for signal in signals:
        groups, firsts = np.unique(group[signal.features], return_index=True)
        probability = min(signal.probability, pip[signal.features[firsts]].sum() + 1e-12)
        if probability >= coverage and (len(groups) == 1 or not is_clear[signal.features].any()):
            kept.append(signal._replace(probability=probability))
            alone -= set(groups.tolist())
    for i in sorted(alone):
        own = np.flatnonzero(group == i)
        tasks = record.fitted[fit.selection.lfsr[:, own].min(1) <= max(1 - coverage, 0) / len(own)]
        kept.append(Signal(own, pip[own].max(), 1.0, tasks))
    return kept


def find_signals(fit: Fit, coverage: float) -> list[Signal]:
    check_probability("coverage", coverage, 0.95)
    if not has_signals(fit):
        raise ValueError(f"This model has no credible sets: {WHY_NONE}")
    if fit.selection.signals is not None and coverage not in fit.selection.signals:
        raise ValueError(
            f"This saved model has its credible sets at the coverages "
            f"{listed(fit.selection.signals)}. For any other, save it with row_level=True or "
            "--row-level."
        )
    if fit.selection.signals is not None:
        return list(fit.selection.signals[coverage])
    find = _of_single_effects if fit.selection.correlations is None else _of_draws
    return ranked(_with_selected(fit, find(fit, coverage), coverage), effect_sizes(fit))


def in_signals(fit: Fit) -> np.ndarray:
    """A mask of the features that some set holds, at the usual coverage."""
    found = np.zeros(len(fit.preprocessing.x_mean), bool)
    for signal in find_signals(fit, USUAL_COVERAGE):
        found[signal.features] = True
    return found
