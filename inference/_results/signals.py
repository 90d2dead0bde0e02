"""Credible sets: a few correlated groups, of which at least one is active."""

import heapq

import numpy as np
from scipy import sparse

from .._data.products import DUPLICATE_CORRELATION
from .._helpers import listed
from .fit import Fit, Signal
from .scales import SparseScales
from .weights import SparseWeights

LEAST_PURITY = 0.5
_LIKELY = 0.05
"""Sets are grown from groups this likely, and from those with no likelier neighbour."""


def has_signals(fit: Fit) -> bool:
    return fit.correlations is not None or fit.signals is not None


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


def find_signals(fit: Fit, coverage: float) -> list[Signal]:
    """The surest first, and of those the smallest."""
    if not 0 < coverage < 1:
        raise ValueError(f"coverage must lie between 0 and 1, such as 0.95; got {coverage!r}.")
    if fit.estimates.pip is not None and not len(fit.preprocessing.fitted):
        return []
    if fit.signals is not None and coverage not in fit.signals:
        raise ValueError(
            f"This saved model has its credible sets at the coverages {listed(fit.signals)}. For "
            "any other, save it with row_level=True or --row-level."
        )
    if fit.signals is not None:
        return fit.signals[coverage]
    if fit.correlations is None:
        raise ValueError(
            "Credible sets need the draws of the Gibbs sampler under priors.SpikeAndSlab: fit with "
            "fit_gibbs or --method gibbs, and do not save means only."
        )
    assert isinstance(fit.scales, SparseScales)
    assert isinstance(fit.weights, SparseWeights)
    record, group = fit.preprocessing, fit.preprocessing.group_of_feature
    groups, alike = _between_groups(fit.correlations, group)
    active, signals = fit.scales.cells[:, groups].toarray().T > 0, []
    for members in credible_sets(active, alike, coverage):
        members = members[np.argsort(-active[members].sum(1), kind="stable")]
        by_group = [np.flatnonzero(group == i) for i in groups[members]]
        features, is_active = np.concatenate(by_group), active[members].any(0)
        draws = fit.weights.mapped(record.weight_functionals()[features]).dense()
        with_leading = fit.correlations[by_group[0]][:, features].toarray()
        signals.append(
            Signal(
                features=features,
                probability=float(is_active.mean()),
                purity=min(float(alike[np.ix_(members, members)].min()), 1.0),
                tasks=record.fitted[_affected(draws[is_active], with_leading, coverage)],
            )
        )
    return sorted(signals, key=lambda signal: (-signal.probability, len(signal.features)))
