"""This module reads the user's data, and adds the columns of the terms that a model declares."""

import dataclasses
import functools

import numpy as np

from ...models._model import Model, has_terms
from ..data.encoding import Encoding
from ..data.opening import Opened, open_rows
from ..data.rows import Chunk
from ..data.source import Source, source_of, source_of_statistics
from ..data.statistics import Statistics
from ..data.tables import Table, column_at
from ..data.terms import AddedTerm, Exposure, RandomEffect
from ..numerics.backend import add
from ..start import PreliminaryFits
from .many_levels import with_fewer_columns
from .smooth import smooth_terms

# Sample weights with a mean above this are frequencies. Any others have been scaled to a mean of 1.
_MIN_MEAN_FREQUENCY = 1.5


def _sum_set_aside_columns(encoding: Encoding, chunk: Chunk) -> tuple[np.ndarray, ...]:
    """Sum up each column that is set aside, over one chunk.

    A random effect gives the total sample weight of each level. The exposure gives its weighted
    sum, and the total sample weight.
    """
    sample_weights = chunk.sample_weights
    sums = []
    for place, column in enumerate(encoding.aside, start=encoding.n_user_features):
        values = column_at(chunk.features, place)
        levels = encoding.levels[column]
        if levels is None:
            sums.append(np.array([sample_weights @ values, sample_weights.sum()]))
            continue
        is_known = np.isfinite(values)
        if not (is_known.all() or encoding.impute):
            raise ValueError(
                f"The random effect {encoding.columns[column]!r} has a missing value. Fit with "
                "impute=True to give such rows no effect."
            )
        codes = values[is_known].astype(int)
        sums.append(np.bincount(codes, sample_weights[is_known], minlength=len(levels)))
    return tuple(sums)


def _with_random_effects_and_exposure(opened: Opened) -> Encoding:
    """Make the terms of the columns that are set aside, in one pass over the rows."""
    encoding = opened.encoding
    if not encoding.aside:
        return encoding
    all_sums = opened.rows.reduce(functools.partial(_sum_set_aside_columns, encoding), add)

    random_effects: list[AddedTerm] = []
    exposure = None
    for k, (column, sums) in enumerate(zip(encoding.aside, all_sums, strict=True)):
        place = encoding.n_user_features + k
        name = encoding.columns[column]
        levels = encoding.levels[column]
        if levels is None:
            if not encoding.likelihoods.is_count.any():
                raise ValueError(
                    "exposure needs a target with the likelihood poisson or negative_binomial."
                )
            total_exposure, total_weight = sums
            exposure = Exposure(place, mean=float(total_exposure / total_weight))
        else:
            if np.count_nonzero(sums) < 2:
                raise ValueError(f"The random effect {name!r} needs two levels or more.")
            random_effects.append(RandomEffect(name, place, width=len(levels), counts=sums))
    return dataclasses.replace(encoding, terms=tuple(random_effects), exposure=exposure)


def _sum_by_level(encoding: Encoding, column: int, chunk: Chunk, amounts: np.ndarray) -> np.ndarray:
    """Add up ``amounts``, (k, n), within each level of a column, to give (k, levels)."""
    category = encoding.categories[column]
    if column in encoding.aside:
        codes = column_at(chunk.features, encoding.n_user_features + encoding.aside.index(column))
        is_known = np.isfinite(codes)
        known_codes = codes[is_known].astype(int)
        n_levels = len(category.levels)
        return np.array(
            [np.bincount(known_codes, amount[is_known], minlength=n_levels) for amount in amounts]
        )

    indicators = chunk.features[:, np.flatnonzero(encoding.column_of_feature == column)]
    known_amounts = np.where(np.isfinite(indicators[:, 0]), amounts, 0.0)
    indicator_sums = known_amounts @ np.nan_to_num(indicators)
    totals = known_amounts.sum(1)
    return np.array(
        [category.by_level(sums, total) for sums, total in zip(indicator_sums, totals, strict=True)]
    )


def _count_levels(encoding: Encoding, chunk: Chunk) -> tuple[np.ndarray, ...]:
    """Give the number of rows and their total weight, (2, levels), for each column with levels."""
    amounts = np.array([np.ones(len(chunk.targets)), chunk.sample_weights])
    return tuple(_sum_by_level(encoding, column, chunk, amounts) for column in encoding.categories)


def _with_level_rows(opened: Opened) -> Opened:
    """Count each level's rows, which decides whether it is saved. Frequencies count as rows."""
    encoding = opened.encoding
    if not encoding.categories:
        return opened
    counts = opened.rows.reduce(functools.partial(_count_levels, encoding), add)
    level_rows: list[tuple[float, ...]] = [()] * len(encoding.columns)
    for column, (n_rows, weights) in zip(encoding.categories, counts, strict=True):
        are_frequencies = weights.sum() > _MIN_MEAN_FREQUENCY * n_rows.sum()
        level_rows[column] = tuple((weights if are_frequencies else n_rows).tolist())
    return opened._replace(encoding=dataclasses.replace(encoding, level_rows=tuple(level_rows)))


def _choose_terms(
    model: Model, opened: Opened, preliminary: PreliminaryFits, takes_offsets: bool
) -> Encoding:
    """Give the encoding with all the model's terms."""
    encoding = _with_random_effects_and_exposure(opened)
    if model.smooth:
        smooth = smooth_terms(model, opened, encoding, preliminary)
        encoding = dataclasses.replace(encoding, terms=(*smooth, *encoding.terms))
    # A random effect with fewer columns needs offsets, which Gaussian targets can absorb.
    if takes_offsets or encoding.likelihoods.is_conjugate.all():
        encoding = with_fewer_columns(opened, encoding, preliminary)
    return encoding


def read_source(
    model: Model,
    X: Table,
    Y: Table = None,
    sample_weight: Table = None,
    impute: bool = False,
    may_use_gpu: bool = False,
    hints: bool = True,
    takes_offsets: bool = True,
) -> Source:
    """Check, encode and summarise the data.

    A method that ``takes_offsets`` can add them to its linear predictor. Any other method can have
    offsets only for Gaussian targets, from which they are subtracted.
    """
    if isinstance(X, Statistics):
        if Y is not None or sample_weight is not None:
            raise ValueError("Statistics already hold the targets and weights; pass them alone.")
        return source_of_statistics(model, X)

    opened = open_rows(model, X, Y, sample_weight, impute).with_copies_merged()
    opened = _with_level_rows(opened)
    if not has_terms(model):
        return source_of(model, opened, may_use_gpu=may_use_gpu, hints=hints)

    preliminary = PreliminaryFits(model)
    opened = opened.with_terms(_choose_terms(model, opened, preliminary, takes_offsets))
    source = source_of(model, opened, may_use_gpu=may_use_gpu, hints=hints)
    return source._replace(preliminary_runs=tuple(preliminary.runs))
