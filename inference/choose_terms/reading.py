"""Reading the data with the terms that a model declares. Some are learnt from a first fit."""

import dataclasses
import functools

import numpy as np
from numpy.typing import ArrayLike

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
from ..status import Run
from .many_levels import with_fewer_columns
from .smooth import smooth_terms

# Other weights have a mean of 1 by now.
_MIN_MEAN_FREQUENCY = 1.5


def _sum_aside(encoding: Encoding, chunk: Chunk) -> np.ndarray:
    """The rows of each random effect's levels; then the total exposure, and all rows."""
    sums, counts = list[ArrayLike](), chunk.sample_weights
    for k, j in enumerate(encoding.aside):
        values = column_at(chunk.features, encoding.n_own + k)
        if (levels := encoding.levels[j]) is None:
            sums.append([counts @ values, counts.sum()])
        elif (is_known := np.isfinite(values)).all() or encoding.impute:
            sums.append(np.bincount(values[is_known].astype(int), counts[is_known], len(levels)))
        else:
            raise ValueError(
                f"The random effect {encoding.columns[j]!r} has a missing value. Fit with "
                "impute=True to give such rows no effect."
            )
    return np.concatenate(sums)


def _with_aside(opened: Opened) -> Encoding:
    encoding, terms, exposure = opened.encoding, list[AddedTerm](), None
    if not encoding.aside:
        return encoding
    sums: np.ndarray = opened.rows.reduce(functools.partial(_sum_aside, encoding), np.add)
    for place, j in enumerate(encoding.aside, encoding.n_own):
        name, levels = encoding.columns[j], encoding.levels[j]
        own, sums = np.split(sums, [2 if levels is None else len(levels)])
        if levels is None and not encoding.likelihoods.is_count.any():
            raise ValueError(
                "exposure needs a target with the likelihood poisson or negative_binomial."
            )
        if levels is None:
            exposure = Exposure(place, float(own[0] / own[1]))
        elif np.count_nonzero(own) < 2:
            raise ValueError(f"The random effect {name!r} needs two levels or more.")
        else:
            terms.append(RandomEffect(name, place, len(levels), own))
    return dataclasses.replace(encoding, terms=tuple(terms), exposure=exposure)


def _sum_levels(encoding: Encoding, chunk: Chunk) -> tuple[np.ndarray, ...]:
    """Give the number of rows and their total weight, (2, levels), for each column with levels."""
    amounts, sums = np.array([np.ones(len(chunk.targets)), chunk.sample_weights]), []
    for j, category in encoding.categories.items():
        if j in encoding.aside:
            codes = column_at(chunk.features, encoding.n_own + encoding.aside.index(j))
            is_known, n_levels = np.isfinite(codes), len(category.levels)
            codes = codes[is_known].astype(int)
            sums.append([np.bincount(codes, amount[is_known], n_levels) for amount in amounts])
        else:
            indicators = chunk.features[:, np.flatnonzero(encoding.column_of_feature == j)]
            known = amounts * np.isfinite(indicators[:, 0])
            totals = known @ np.nan_to_num(indicators)
            sums.append(list(map(category.by_level, totals, known.sum(1))))
    return tuple(map(np.array, sums))


def _with_level_rows(opened: Opened) -> Opened:
    """Count each level's rows, which decides whether it is saved. Frequencies count as rows."""
    encoding = opened.encoding
    if not encoding.categories:
        return opened
    sums = opened.rows.reduce(functools.partial(_sum_levels, encoding), add)
    level_rows: list[tuple[float, ...]] = [()] * len(encoding.columns)
    for j, (n_rows, weights) in zip(encoding.categories, sums, strict=True):
        are_frequencies = weights.sum() > _MIN_MEAN_FREQUENCY * n_rows.sum()
        level_rows[j] = tuple((weights if are_frequencies else n_rows).tolist())
    return opened._replace(encoding=dataclasses.replace(encoding, level_rows=tuple(level_rows)))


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

    A method that ``takes_offsets`` has them in its linear predictor. The rest need them only for
    Gaussian targets, from which they are subtracted.
    """
    if isinstance(X, Statistics):
        if Y is not None or sample_weight is not None:
            raise ValueError("Statistics already hold the targets and weights; pass them alone.")
        return source_of_statistics(model, X)
    opened = _with_level_rows(open_rows(model, X, Y, sample_weight, impute).counted())
    preliminary_runs: tuple[Run, ...] = ()
    if has_terms(model):
        preliminary = PreliminaryFits(model)
        encoding = _with_aside(opened)
        if model.smooth:
            smooth = smooth_terms(model, opened, encoding, preliminary)
            encoding = dataclasses.replace(encoding, terms=(*smooth, *encoding.terms))
        if takes_offsets or encoding.likelihoods.is_conjugate.all():
            encoding = with_fewer_columns(opened, encoding, preliminary)
        opened = opened.expanded(encoding)
        preliminary_runs = tuple(preliminary.runs)
    return source_of(model, opened, may_use_gpu, hints)._replace(preliminary_runs=preliminary_runs)
