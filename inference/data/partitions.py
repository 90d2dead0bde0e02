"""Rows in Dask partitions. Every pass is a fresh graph, so a lost worker loses nothing."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, ClassVar

import dask
import dask.bag
import numpy as np
from dask.delayed import Delayed

from ...models._model import Model, named_likelihoods
from .encoding import Encoding
from .rows import Chunk, Rows, encode_chunk
from .tables import Table, as_table, fold_on_dask, is_dask, is_frame

type Partition = tuple[Delayed, Delayed, Delayed | None]
"""Of X, Y and sample_weight."""

_SAMPLED_ONE_IN = 16


def _reduce_partition[T](
    encoding: Encoding,
    steps: tuple[Callable[[Any], Any], ...],
    combine: Callable[[T, T], T],
    *tables: Table,
) -> T:
    results: Any = encode_chunk(encoding, *tables).split()
    for step in steps:
        results = map(step, results)
    return functools.reduce(combine, results)


@dataclasses.dataclass(frozen=True)
class PartitionedRows[Piece](Rows[Piece]):
    encoding: Encoding
    partitions: list[Partition]
    steps: tuple[Callable[[Any], Any], ...] = ()

    is_local: ClassVar[bool] = False

    def map[T](self, function: Callable[[Piece], T]) -> Rows[T]:
        return PartitionedRows(self.encoding, self.partitions, (*self.steps, function))

    def reduce[T](self, function: Callable[[Piece], T], combine: Callable[[T, T], T]) -> T:
        work = functools.partial(_reduce_partition, self.encoding, (*self.steps, function), combine)
        return fold_on_dask(work, combine, self.partitions)

    def some(self) -> Rows[Piece]:
        return dataclasses.replace(self, partitions=self.partitions[::_SAMPLED_ONE_IN])


def _pieces(table: Table) -> list[Delayed]:
    """One per partition, each holding whole rows."""
    if hasattr(table, "chunks") and table.ndim == 2:
        table = table.rechunk({1: -1}) if table.numblocks[1] > 1 else table
    pieces = table.to_delayed(optimize_graph=False)
    return pieces if isinstance(pieces, list) else list(pieces.ravel())


def _row_counts(X: Table) -> list[int]:
    if hasattr(X, "chunks") and not np.isnan(X.shape[0]):
        return list(X.chunks[0])
    return list(dask.compute(*map(dask.delayed(len), _pieces(X))))


def _partitioned_like(X: Table, table: Table, name: str) -> list[Any]:
    """Y or sample_weight, which can also be in memory, or one weight for all."""
    if table is None or np.isscalar(table):
        return [table] * len(_pieces(X))
    is_sized_array = hasattr(table, "chunks") and is_dask(table) and not np.isnan(table.shape[0])
    if is_dask(table) and not is_sized_array:
        return _pieces(table)
    counts = _row_counts(X)
    table = table if is_sized_array else as_table(table, name)
    if table.shape[0] != sum(counts):
        raise ValueError(f"X has {sum(counts)} rows, but {name} has {table.shape[0]}.")
    if is_sized_array:
        return _pieces(table.rechunk({0: tuple(counts)}))
    by_position = table.iloc if hasattr(table, "iloc") else table
    ends = itertools.pairwise([0, *itertools.accumulate(counts)])
    return [dask.delayed(by_position[start:stop], traverse=False) for start, stop in ends]


def _learn(model: Model, impute: bool, X: Table, Y: Table, _: Table) -> Encoding:
    return Encoding.learn(model, X, Y, impute)


def _without_rows(table: Table) -> Table:
    """The columns and their types."""
    if not is_dask(table):
        table = as_table(table, "Y")
        return table.iloc[:0] if hasattr(table, "iloc") else table[:0]
    return np.empty((0, *table.shape[1:])) if hasattr(table, "chunks") else table._meta


def open_partitions(
    model: Model, X: Table, Y: Table, sample_weight: Table, impute: bool
) -> tuple[Encoding, PartitionedRows[Chunk]]:
    features, targets = _pieces(X), _partitioned_like(X, Y, "Y")
    sample_weights = _partitioned_like(X, sample_weight, "sample_weight")
    if not len(features) == len(targets) == len(sample_weights):
        raise ValueError("X, Y and sample_weight must have the same partitions.")
    partitions = list(zip(features, targets, sample_weights, strict=True))

    has_text = is_frame(X) and any(dtype.kind in "OU" for dtype in X.dtypes)
    has_labels = any(own._reads != "numbers" for _, own in named_likelihoods(model))
    if has_text or has_labels or model.random_effects:  # only a pass can find their levels
        learn = functools.partial(_learn, model, impute)
        encoding = fold_on_dask(learn, Encoding.merge, partitions)
    else:
        encoding = Encoding.learn(model, _without_rows(X), _without_rows(Y), impute)
    return encoding, PartitionedRows(encoding, partitions)
