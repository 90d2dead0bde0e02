"""This module decides how many observations some weighted or copied rows stand for.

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
from .summary import SummarizedRows, Summary
from .tables import Matrix, dense_floats

# Copies count fully where features recur at this fraction of the rate that chance would give them.
_FULL_RECURRENCE = 0.2
# They do not count at all below this fraction. In between, they count in part.
_NO_RECURRENCE = 0.05

# Two steps between a column's values are equal if they differ by less than this fraction.
_STEP_TOLERANCE = 1e-3
# Only this many of the commonest targets add much to the chance that several targets are equal.
_N_COMMON_TARGETS = 100
# Features are read this many at a time, since the first few usually settle the matter.
_COLUMNS_PER_BLOCK = 64
# Weights or totals that differ by less than this fraction are equal but for rounding.
_ROUNDING = 1e-9

# Rows that are not in memory are judged from a sample of about this many values.
_SAMPLED_VALUES = 2**19
# However wide the rows are, the sample has room for this many.
_MIN_SAMPLED_ROWS = 1000


class CountedRows(NamedTuple):
    """These are the rows to fit, and their weights."""

    rows: np.ndarray  # positions among the given rows
    weights: np.ndarray
    factor: float  # by which the given weights were multiplied


def _is_evenly_spaced(values: np.ndarray) -> bool:
    """Say whether most of these sorted distinct values are one step apart, as counts are."""
    gaps = np.diff(values)
    if len(gaps) < 2:
        return bool(len(gaps) == 1 and gaps[0] % 1 == 0)
    is_one_step = np.isclose(gaps, gaps.min(), rtol=_STEP_TOLERANCE, atol=0)
    return bool(is_one_step.mean() > 0.5)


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
    target_totals = np.bincount(target_labels, weights)
    p = np.sort(target_totals)[-_N_COMMON_TARGETS:] / weights.sum()
    feature_totals = np.bincount(feature_labels, weights)
    n = feature_totals[feature_totals > 1]
    chance_all_equal = (p ** n[:, None]).sum(1)
    n_expected = (1 - chance_all_equal).sum()
    return n_observed / max(n_expected, 1.0)


def _recurrence_of_discrete_features(features: Matrix | EncodedBlocks, rows: np.ndarray) -> float:
    """Estimate how many of these distinct rows a new row would match, if features were independent.

    It is about 1 where the rows fill the space of possible features, and 0 if a feature is
    continuous.
    """
    expected_matches = float(len(rows))
    for start in range(0, features.shape[1], _COLUMNS_PER_BLOCK):
        block = take_block(features, rows, slice(start, start + _COLUMNS_PER_BLOCK))
        for column in dense_floats(block).T:
            values, counts = np.unique(column, return_counts=True)
            if counts.max() == 1 and not _is_evenly_spaced(values):
                return 0.0
            chance_of_match = ((counts / len(rows)) ** 2).sum()
            expected_matches *= chance_of_match
            if expected_matches < _NO_RECURRENCE:
                return 0.0
    return expected_matches


class _DistinctRows(NamedTuple):
    """This describes each distinct row. Equal features have equal labels, and so do targets."""

    positions: np.ndarray  # of its first copy among the given rows
    feature_labels: np.ndarray
    target_labels: np.ndarray
    frequencies: np.ndarray  # how many observations it would be, if every copy counted


def _count_observations(
    features: Matrix | EncodedBlocks, targets: np.ndarray, distinct: _DistinctRows
) -> float:
    """Count the distinct rows, plus as many of their copies as chance could have made."""
    n_distinct = len(distinct.positions)
    is_discrete = _has_discrete_targets(targets[distinct.positions])
    n_chance_copies = (distinct.frequencies[is_discrete] - 1).sum()
    if n_chance_copies <= 0:
        return float(n_distinct)

    recurrence = _recurrence_with_other_targets(
        distinct.feature_labels, distinct.target_labels, distinct.frequencies
    )
    if recurrence < _FULL_RECURRENCE:
        recurrence = max(recurrence, _recurrence_of_discrete_features(features, distinct.positions))
    # The credit moves the count geometrically, from none of those copies at 0 to all of them at 1.
    credit = np.interp(recurrence, [_NO_RECURRENCE, _FULL_RECURRENCE], [0, 1])
    return n_distinct * (1 + n_chance_copies / n_distinct) ** credit


def _without_rounding_errors(weights: np.ndarray) -> np.ndarray:
    """Round the weights that are whole numbers but for rounding errors."""
    is_whole = np.abs(weights - weights.round()) < _ROUNDING * weights
    return np.where(is_whole, weights.round(), weights)


def _factor_to_frequencies(weights: np.ndarray, mean_weight: float) -> float:
    """Give 1 if these weights can be frequencies, and otherwise what gives them a mean of 1.

    They cannot if they average under 1, or if most of them are not whole numbers.
    """
    are_mostly_whole = np.mean(_without_rounding_errors(weights) % 1 == 0) >= 0.5
    return 1.0 if are_mostly_whole and mean_weight >= 1 - _ROUNDING else 1 / mean_weight


def count_rows(
    features: Matrix | EncodedBlocks, targets: np.ndarray, sample_weights: np.ndarray
) -> CountedRows:
    """Decide which rows to fit, and with what weights. The given weights must be positive."""
    n_rows = len(targets)
    unchanged = CountedRows(np.arange(n_rows), sample_weights, factor=1.0)
    if not n_rows:
        return unchanged

    # If the targets all differ then so do the rows, and the features need not be read.
    is_unweighted = (sample_weights == 1).all()
    target_labels = label_equal_rows(targets)
    if is_unweighted and target_labels.max() == n_rows - 1:
        return unchanged
    feature_labels = label_equal_rows(features)
    row_labels = label_equal_rows(np.column_stack([feature_labels, target_labels]))
    _, first_copies = np.unique(row_labels, return_index=True)
    if is_unweighted and len(first_copies) == n_rows:
        return unchanged

    given_total = sample_weights.sum()
    merged_weights = np.bincount(row_labels, sample_weights)
    factor = _factor_to_frequencies(sample_weights, given_total / n_rows)
    frequencies = factor * merged_weights
    distinct = _DistinctRows(
        first_copies, feature_labels[first_copies], target_labels[first_copies], frequencies
    )
    n_observations = min(_count_observations(features, targets, distinct), frequencies.sum())

    every_copy_counts = n_observations >= (1 - _ROUNDING) * frequencies.sum()
    if every_copy_counts:
        return unchanged._replace(weights=factor * sample_weights, factor=factor)
    weights = _without_rounding_errors(merged_weights * n_observations / given_total)
    return CountedRows(first_copies, weights, factor=n_observations / given_total)


def count_chunk(chunk: Chunk) -> tuple[Chunk, float]:
    """Merge the copies among rows in memory. Also return the factor of their weights."""
    counted = count_rows(chunk.features, chunk.targets, chunk.sample_weights)
    if len(counted.rows) < len(chunk.targets):
        chunk = chunk.take(counted.rows)
    return chunk._replace(sample_weights=counted.weights), counted.factor


class _Survey(NamedTuple):
    """This describes some chunks, by their summary and by a sample of their rows.

    The sample holds the distinct rows whose features have the smallest hashes. Copies have equal
    hashes, so it stands for all of a row's copies or for none.
    """

    summary: Summary
    sample: Chunk  # each row with the total weight of its copies
    n_copies: np.ndarray  # how many of the chunks' rows each stands for
    hashes: np.ndarray  # of the features and of the targets, (2, rows)


def _survey_of(chunk: Chunk) -> _Survey:
    """Summarise one chunk, and take its sample."""
    every_row = _Survey(
        summary=Summary.of(chunk, with_scatter=True),
        sample=chunk,
        n_copies=np.ones(len(chunk.targets)),
        hashes=np.array([hash_rows(chunk.features), hash_rows(chunk.targets)]),
    )
    return _with_smallest_hashes(every_row)


def _merged_surveys(first: _Survey, second: _Survey) -> _Survey:
    """Give the survey of two sets of chunks together."""
    both = _Survey(
        summary=first.summary.merge(second.summary),
        sample=joined([first.sample, second.sample]),
        n_copies=np.concatenate([first.n_copies, second.n_copies]),
        hashes=np.hstack([first.hashes, second.hashes]),
    )
    return _with_smallest_hashes(both)


def _with_smallest_hashes(survey: _Survey) -> _Survey:
    """Merge the copies in a sample, and keep as many of its rows as it has room for."""
    order = np.lexsort(survey.hashes[::-1])
    hashes = survey.hashes[:, order]
    is_first_copy = np.ones(len(order), bool)
    is_first_copy[1:] = (hashes[:, 1:] != hashes[:, :-1]).any(0)
    labels = is_first_copy.cumsum() - 1

    kept = slice(max(_SAMPLED_VALUES // survey.sample.width, _MIN_SAMPLED_ROWS))
    rows = order[is_first_copy][kept]
    weights = np.bincount(labels, survey.sample.sample_weights[order])[kept]
    return survey._replace(
        sample=survey.sample.take(rows)._replace(sample_weights=weights),
        n_copies=np.bincount(labels, survey.n_copies[order])[kept],
        hashes=survey.hashes[:, rows],
    )


def _weight_factor(survey: _Survey) -> float:
    """Find the factor of the weights, taking the sample to be typical of all the rows."""
    n_rows, total_weight = survey.summary.n_rows, survey.summary.total
    if not n_rows:
        return 1.0
    sample = survey.sample
    factor = _factor_to_frequencies(sample.sample_weights, total_weight / n_rows)
    frequencies = factor * sample.sample_weights
    n_observations = count_rows(sample.features, sample.targets, frequencies).weights.sum()
    some_copies_count = n_observations > (1 + _ROUNDING) * len(frequencies)
    if some_copies_count:
        return n_observations / sample.sample_weights.sum()
    observations_per_row = n_observations / survey.n_copies.sum()
    return observations_per_row * n_rows / total_weight


def _with_scaled_weights(factor: float, chunk: Chunk) -> Chunk:
    return chunk._replace(sample_weights=factor * chunk.sample_weights)


def count_partitions(rows: Rows[Chunk]) -> tuple[SummarizedRows, float]:
    """Scale the weights of rows that are not in memory, and also return their factor.

    This takes one pass, which summarises the rows as well.
    """
    survey = rows.reduce(_survey_of, _merged_surveys)
    factor = _weight_factor(survey)
    if factor != 1:
        rows = rows.map(functools.partial(_with_scaled_weights, factor))
    return SummarizedRows(rows, survey.summary.with_scaled_weights(factor)), factor


def counting_notices(factor: float, n_observations: float) -> list[str]:
    """Say that copies or weights added less evidence than their number suggests, if they did."""
    given_total = n_observations / factor
    if given_total - n_observations < 0.5:  # The two would be printed alike.
        return []
    return [
        f"With their copies and sample weights, the rows add up to {given_total:,.0f}, but they "
        f"count as {n_observations:,.0f} observations. Equal rows are separate observations only "
        "where chance could make them equal, as in a table of counts."
    ]
