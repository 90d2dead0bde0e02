"""Deciding how many observations weighted or copied rows stand for.

Two equal rows are two observations only if chance could have made them equal, as in a table of
counts. Otherwise they are one observation that was written down twice, and a model that took them
for two would conclude that there is no noise. Such copies are merged into a weight, and the weights
are scaled to a mean of 1, so that they only say how much each row counts beside the others.

Every decision is made from the distinct rows and their total weights. So a weight of 2 and a row
that appears twice give the same fit.
"""

import functools
from typing import NamedTuple

import numpy as np

from .blocks import EncodedBlocks
from .hashing import hash_rows, label_equal_rows, take_block
from .rows import Chunk, Rows, joined
from .tables import Matrix, dense_floats

# Copies count fully where features recur at this fraction of the rate that chance would give them,
# and not at all below the lower fraction. In between, they count in part.
_FULL_RECURRENCE = 0.2
_NO_RECURRENCE = 0.05

_COLUMNS_PER_BLOCK = 64
_ROUNDING = 1e-9

# Rows that are not in memory are judged from a sample of about this many values.
_SAMPLED_CELLS = 2**21
_MIN_SAMPLED_ROWS = 1000


class Counting(NamedTuple):
    """The rows to fit, and their weights."""

    rows: np.ndarray  # positions among the given rows
    weights: np.ndarray
    factor: float  # by which the given weights were multiplied


def _is_evenly_spaced(values: np.ndarray) -> bool:
    """Say whether most of these sorted distinct values are one step apart, as counts are."""
    gaps = np.diff(values)
    if len(gaps) < 2:
        return bool(len(gaps) == 1 and gaps[0] % 1 == 0)
    return bool(np.isclose(gaps, gaps.min(), rtol=1e-3, atol=0).mean() > 0.5)


def _has_discrete_targets(targets: np.ndarray) -> np.ndarray:
    """Say for each distinct row whether another observation could have exactly its targets.

    A value could recur if it does recur in another row, or if its column is evenly spaced.
    """
    is_discrete = np.ones(len(targets), bool)
    for column in targets.T:
        is_observed = ~np.isnan(column)
        values, value_of_row, counts = np.unique(
            column[is_observed], return_inverse=True, return_counts=True
        )
        if not _is_evenly_spaced(values):
            is_discrete[is_observed] &= counts[value_of_row] > 1
    return is_discrete


def _recurrence_with_other_targets(
    feature_labels: np.ndarray, target_labels: np.ndarray, weights: np.ndarray
) -> float:
    """Count the feature vectors that appear with different targets, relative to chance.

    If a feature vector was really observed n times, its targets are all equal with a probability of
    about Σ_y p_y^n, where p_y is the frequency of the targets y. Copies are always all equal.
    """
    n_observed = np.count_nonzero(np.bincount(feature_labels) > 1)
    if not n_observed:
        return 0.0
    frequencies = np.sort(np.bincount(target_labels, weights))[-100:] / weights.sum()
    totals = np.bincount(feature_labels, weights)
    all_equal = (frequencies ** totals[totals > 1, None]).sum(1)
    return n_observed / max((1 - all_equal).sum(), 1.0)


def _recurrence_of_discrete_features(features: Matrix | EncodedBlocks, rows: np.ndarray) -> float:
    """Estimate how many of these distinct rows a new row would match, if features were independent.

    It is about 1 where the rows fill the space of possible features, and 0 if a feature is
    continuous.
    """
    matches = float(len(rows))
    for start in range(0, features.shape[1], _COLUMNS_PER_BLOCK):
        block = take_block(features, rows, slice(start, start + _COLUMNS_PER_BLOCK))
        for column in dense_floats(block).T:
            values, counts = np.unique(column, return_counts=True)
            if counts.max() == 1 and not _is_evenly_spaced(values):
                return 0.0
            matches *= ((counts / len(rows)) ** 2).sum()
            if matches < _NO_RECURRENCE:
                return 0.0
    return matches


def count_rows(
    features: Matrix | EncodedBlocks, targets: np.ndarray, sample_weights: np.ndarray
) -> Counting:
    """Decide which rows to fit, and with what weights. The given weights must be positive."""
    n_rows = len(targets)
    unchanged = Counting(np.arange(n_rows), sample_weights, 1.0)
    target_labels = label_equal_rows(targets)
    is_unweighted = (sample_weights == 1).all()
    if not n_rows or (is_unweighted and target_labels.max() == n_rows - 1):
        return unchanged
    feature_labels = label_equal_rows(features)
    row_labels = label_equal_rows(np.column_stack([feature_labels, target_labels]))
    distinct = np.unique(row_labels, return_index=True)[1]
    if is_unweighted and len(distinct) == n_rows:
        return unchanged

    # Weights that average under 1 cannot be frequencies, so they first get a mean of 1.
    given_total = sample_weights.sum()
    merged_weights = np.bincount(row_labels, sample_weights)
    frequencies = merged_weights * max(n_rows / given_total, 1)
    is_discrete = _has_discrete_targets(targets[distinct])
    n_chance_copies = (frequencies[is_discrete] - 1).sum()
    n_observations = float(len(distinct))
    if n_chance_copies > 0:
        recurrence = _recurrence_with_other_targets(
            feature_labels[distinct], target_labels[distinct], frequencies
        )
        if recurrence < _FULL_RECURRENCE:
            recurrence = max(recurrence, _recurrence_of_discrete_features(features, distinct))
        credit = np.interp(recurrence, [_NO_RECURRENCE, _FULL_RECURRENCE], [0, 1])
        n_observations *= (1 + n_chance_copies / len(distinct)) ** credit

    are_all_observations = n_observations >= (1 - _ROUNDING) * frequencies.sum()
    if are_all_observations and given_total >= (1 - _ROUNDING) * n_rows:
        return unchanged
    n_observations = min(n_observations, frequencies.sum())
    weights = merged_weights * n_observations / given_total
    is_whole = np.abs(weights - weights.round()) < _ROUNDING * weights
    weights = np.where(is_whole, weights.round(), weights)
    return Counting(distinct, weights, n_observations / given_total)


def count_chunk(chunk: Chunk) -> tuple[Chunk, float]:
    """Merge the copies among rows in memory. Also return the factor of their weights."""
    counting = count_rows(chunk.features, chunk.targets, chunk.sample_weights)
    if len(counting.rows) < len(chunk.targets):
        chunk = chunk.take(counting.rows)
    return chunk._replace(sample_weights=counting.weights), counting.factor


class _Sample(NamedTuple):
    """The distinct rows whose features have the smallest hashes, from some part of the rows."""

    rows: Chunk  # each with the total weight of its copies
    n_copies: np.ndarray  # how many of the part's rows each stands for
    hashes: np.ndarray  # of the features and of the targets, (rows, 2)
    n_rows: int  # of the whole part
    total_weight: float


def _sample_of(chunk: Chunk) -> _Sample:
    n_rows = len(chunk.targets)
    hashes = np.column_stack([hash_rows(chunk.features), hash_rows(chunk.targets)])
    return _merged_samples(
        _Sample(chunk, np.ones(n_rows), hashes, n_rows, chunk.sample_weights.sum())
    )


def _merged_samples(*parts: _Sample) -> _Sample:
    rows = joined([part.rows for part in parts])
    hashes, firsts, labels = np.unique(
        np.vstack([part.hashes for part in parts]), axis=0, return_index=True, return_inverse=True
    )
    kept = slice(max(_SAMPLED_CELLS // rows.width, _MIN_SAMPLED_ROWS))
    weights = np.bincount(labels, rows.sample_weights)
    n_copies = np.bincount(labels, np.concatenate([part.n_copies for part in parts]))
    return _Sample(
        rows=rows.take(firsts[kept])._replace(sample_weights=weights[kept]),
        n_copies=n_copies[kept],
        hashes=hashes[kept],
        n_rows=sum(part.n_rows for part in parts),
        total_weight=sum(part.total_weight for part in parts),
    )


def weight_factor(rows: Rows[Chunk]) -> float:
    """Find the factor of the weights, in one pass over rows that are not in memory.

    Copies have equal hashes, so a sample that is chosen by hash holds all of a row's copies or
    none. Its observations per row are taken to be those of all rows.
    """
    sample = rows.reduce(_sample_of, _merged_samples)
    if not sample.n_rows:
        return 1.0
    chunk = sample.rows
    frequencies = chunk.sample_weights * max(sample.n_rows / sample.total_weight, 1)
    n_observations = count_rows(chunk.features, chunk.targets, frequencies).weights.sum()
    if n_observations > (1 + _ROUNDING) * len(frequencies):  # some copies are observations
        return n_observations / chunk.sample_weights.sum()
    return n_observations / sample.n_copies.sum() * sample.n_rows / sample.total_weight


def _with_scaled_weights(factor: float, chunk: Chunk) -> Chunk:
    return chunk._replace(sample_weights=factor * chunk.sample_weights)


def scale_weights(rows: Rows[Chunk], factor: float) -> Rows[Chunk]:
    return rows if factor == 1 else rows.map(functools.partial(_with_scaled_weights, factor))


def counting_notices(factor: float, n_observations: float) -> list[str]:
    """Say that copies or weights added less evidence than their number suggests, if they did."""
    given_total = n_observations / factor
    if given_total - n_observations < 0.5:
        return []
    return [
        f"With their copies and sample weights, the rows add up to {given_total:,.0f}, but they "
        f"count as {n_observations:,.0f} observations. Equal rows are separate observations only "
        "where chance could make them equal, as in a table of counts."
    ]
