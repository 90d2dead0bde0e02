"""This module makes passes over rows that are in the partitions of Dask collections.

Every pass is a fresh graph, so nothing is lost if a worker is lost.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, ClassVar

import dask
import numpy as np
from dask.delayed import Delayed

from ...models._model import Model, named_likelihoods
from .dask_fold import fold_on_dask
from .encoding import Encoding
from .rows import Chunk, Rows, encode_chunk
from .tables import Table, as_table, is_dask, is_frame, is_pandas, is_text_type

# The same rows of X, Y and sample_weight.
type Partition = tuple[Delayed, Delayed, Delayed | None]

# A check that needs only some rows reads one partition in this many.
_PARTITIONS_PER_SAMPLED_ONE = 16


def _reduce_partition[T](
    encoding: Encoding,
    steps: tuple[Callable[[Any], Any], ...],
    combine: Callable[[T, T], T],
    *tables: Table,
) -> T:
    """Encode one partition, take each of its chunks through the steps, and combine the results."""
    pieces: Any = encode_chunk(encoding, *tables).split()
    for step in steps:
        pieces = map(step, pieces)
    return functools.reduce(combine, pieces)


@dataclasses.dataclass(frozen=True)
class PartitionedRows[Piece](Rows[Piece]):
    """These rows are read and encoded by Dask's workers in every pass."""

    encoding: Encoding
    partitions: list[Partition]
    steps: tuple[Callable[[Any], Any], ...] = ()  # the functions that have been mapped over them

    is_local: ClassVar[bool] = False

    def map[T](self, function: Callable[[Piece], T]) -> Rows[T]:
        return PartitionedRows(self.encoding, self.partitions, (*self.steps, function))

    def reduce[T](self, function: Callable[[Piece], T], combine: Callable[[T, T], T]) -> T:
        steps = (*self.steps, function)
        reduce_partition = functools.partial(_reduce_partition, self.encoding, steps, combine)
        return fold_on_dask(reduce_partition, combine, self.partitions)

    def cheap_subset(self) -> Rows[Piece]:
        return dataclasses.replace(self, partitions=self.partitions[::_PARTITIONS_PER_SAMPLED_ONE])


def _is_dask_array(table: Table) -> bool:
    return is_dask(table) and hasattr(table, "chunks")


def _has_known_row_counts(table: Table) -> bool:
    """Say whether this is a Dask array that knows the number of rows in each partition."""
    return _is_dask_array(table) and not np.isnan(table.shape[0])


def _partitions_of(table: Table) -> list[Delayed]:
    """List the partitions of a Dask collection, each of which holds whole rows."""
    if _is_dask_array(table) and table.ndim == 2 and table.numblocks[1] > 1:
        table = table.rechunk({1: -1})
    partitions = table.to_delayed(optimize_graph=False)
    return partitions if isinstance(partitions, list) else list(partitions.ravel())


def _row_counts(X: Table) -> list[int]:
    """Count the rows in each partition, with a pass if that is needed."""
    if _has_known_row_counts(X):
        return list(X.chunks[0])
    lengths = [dask.delayed(len)(partition) for partition in _partitions_of(X)]
    return list(dask.compute(*lengths))


def _partitioned_like(X: Table, table: Table, name: str) -> list[Any]:
    """Cut Y or sample_weight into the partitions of X.

    The table may be on Dask or in memory. It may also be None, or one weight for all rows.
    """
    if table is None or np.isscalar(table):
        return [table] * len(_partitions_of(X))
    if not is_dask(table):
        table = as_table(table, name)
    elif not _has_known_row_counts(table):
        return _partitions_of(table)  # It must already be partitioned like X.

    counts = _row_counts(X)
    if table.shape[0] != sum(counts):
        raise ValueError(f"X has {sum(counts)} rows, but {name} has {table.shape[0]}.")
    if is_dask(table):
        return _partitions_of(table.rechunk({0: tuple(counts)}))
    by_position = table.iloc if is_pandas(table) else table
    bounds = itertools.pairwise([0, *itertools.accumulate(counts)])
    return [dask.delayed(by_position[start:stop], traverse=False) for start, stop in bounds]


def _learn_from_partition(
    model: Model, impute: bool, X: Table, Y: Table, _sample_weight: Table
) -> Encoding:
    return Encoding.learn(model, X, Y, impute)


def _without_rows(table: Table) -> Table:
    """Give an empty table in memory that has the same columns and types."""
    if _is_dask_array(table):
        return np.empty((0, *table.shape[1:]))
    if is_dask(table):
        return table._meta
    table = as_table(table, "Y")  # X is always on Dask.
    return table.iloc[:0] if is_pandas(table) else table[:0]


def _has_levels(model: Model, X: Table) -> bool:
    """Say whether any column of X or Y has levels, which only a pass over the rows can find."""
    has_text = is_frame(X) and any(is_text_type(dtype) for dtype in X.dtypes)
    has_labels = any(likelihood._read_as != "numbers" for _, likelihood in named_likelihoods(model))
    return has_text or has_labels or bool(model.random_effects)


def open_partitions(
    model: Model, X: Table, Y: Table, sample_weight: Table, impute: bool
) -> tuple[Encoding, PartitionedRows[Chunk]]:
    """Learn the encoding of data whose X is on Dask, and prepare for passes over their rows."""
    features = _partitions_of(X)
    targets = _partitioned_like(X, Y, "Y")
    sample_weights = _partitioned_like(X, sample_weight, "sample_weight")
    if not len(features) == len(targets) == len(sample_weights):
        raise ValueError("X, Y and sample_weight must have the same partitions.")
    partitions = list(zip(features, targets, sample_weights, strict=True))

    if _has_levels(model, X):
        learn = functools.partial(_learn_from_partition, model, impute)
        encoding = fold_on_dask(learn, Encoding.merge, partitions)
    else:
        encoding = Encoding.learn(model, _without_rows(X), _without_rows(Y), impute)
    return encoding, PartitionedRows(encoding, partitions)
