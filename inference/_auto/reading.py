"""Reading the data with the terms that a model declares. Some are learnt from a first fit."""

import dataclasses
import functools

import numpy as np
from numpy.typing import ArrayLike

from ...models._model import Model, has_terms
from .._data.encoding import Encoding
from .._data.opening import Opened, open_rows
from .._data.rows import Chunk
from .._data.source import Source, source_of, source_of_statistics
from .._data.statistics import Statistics
from .._data.tables import Table, column_at
from .._data.terms import AddedTerm, Exposure, RandomEffect
from .many_levels import with_fewer_columns
from .smooth import smooth_terms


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
    """Check, encode and summarise the data. A ``Source`` was read already, and passes through.

    A method that ``takes_offsets`` has them in its linear predictor. The rest need them only for
    Gaussian targets, from which they are subtracted.
    """
    if isinstance(X, Source):
        return X
    if isinstance(X, Statistics):
        if Y is not None or sample_weight is not None:
            raise ValueError("Statistics already hold the targets and weights; pass them alone.")
        return source_of_statistics(model, X)
    opened = open_rows(model, X, Y, sample_weight, impute)
    if has_terms(model):
        encoding = _with_aside(opened)
        if model.smooth:
            smooth = smooth_terms(model, opened, encoding)
            encoding = dataclasses.replace(encoding, terms=(*smooth, *encoding.terms))
        if takes_offsets or encoding.likelihoods.is_conjugate.all():
            encoding = with_fewer_columns(model, opened, encoding)
        opened = opened.expanded(encoding)
    return source_of(model, opened, may_use_gpu, hints)
