"""Credible sets: a few correlated groups, of which at least one is active."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from .fit import Fit
from .scales import SparseScales
from .weights import SparseWeights

LEAST_PURITY = 0.5
_COPY_CORRELATION = 0.99999
_LIKELY = 0.05
"""Sets are grown from groups this likely, and from those with no likelier neighbour."""


class Signal(NamedTuple):
    features: np.ndarray  # likeliest first
    probability: float
    purity: float  # the least |correlation| between two of its groups
    tasks: np.ndarray


def has_signals(fit: Fit) -> bool:
    return fit.correlations is not None


def _grow(seed: int, active: np.ndarray, alike: np.ndarray, coverage: float) -> np.ndarray | None:
    """Add the group that covers most of the draws still uncovered, among those like all so far.

    ``active`` is (groups, draws). Exact copies go together, as nothing tells them apart.
    """
    members, eligible = np.zeros(len(active), bool), np.flatnonzero(alike[seed])
    uncovered = np.arange(active.shape[1])
    while True:
        members[added := eligible[alike[seed, eligible] > _COPY_CORRELATION]] = True
        uncovered = uncovered[~active[np.ix_(added, uncovered)].any(0)]
        if (spare := (1 - coverage) * active.shape[1] + 1e-9) >= len(uncovered):
            return np.flatnonzero(members)
        eligible = eligible[(alike[seed, eligible] > 0) & ~members[eligible]]
        covers = active[np.ix_(eligible, uncovered)]
        if len(uncovered) - covers.any(0).sum() > spare:
            return None
        seed = eligible[covers.sum(1).argmax()]


def credible_sets(active: np.ndarray, alike: np.ndarray, coverage: float) -> list[np.ndarray]:
    """Keep the smallest set, take its groups away, and repeat.

    ``alike`` holds the groups' |correlations|, with zero for those below ``LEAST_PURITY``.
    """
    pip, alike, sets = active.mean(1), alike.copy(), []
    is_seed = (pip >= _LIKELY) | (pip >= np.where(alike > 0, pip, 0).max(1, initial=0))
    grown = {
        seed: _grow(seed, active, alike, coverage) for seed in np.flatnonzero(is_seed).tolist()
    }
    while found := {seed: members for seed, members in grown.items() if members is not None}:
        sets.append(best := min(found.values(), key=lambda m: (len(m), -pip[m].sum())))
        alike[:, best] = 0
        grown = {
            seed: _grow(seed, active, alike, coverage) if np.isin(members, best).any() else members
            for seed, members in found.items()
            if seed not in best
        }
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
