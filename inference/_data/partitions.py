"""Rows in Dask partitions. Every pass is a fresh graph, so a lost worker loses nothing."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import dask
import dask.bag
import numpy as np
from dask.delayed import Delayed

from ...models.likelihoods import Likelihood
from .encoding import Encoding, Kinds, Roles
from .rows import Chunk, Rows, encode_chunk
from .tables import Table, as_table, count_tasks, is_dask, is_frame

type Partition = tuple[Delayed, Delayed, Delayed | None]
"""Of X, Y and sample_weight."""

_FAN_IN, _SAMPLED_ONE_IN = 4, 16


def _as_list[T](function: Callable[..., T], *tables: Table) -> list[T]:
    return [function(*tables)]


def _compute[T](
    function: Callable[..., T], combine: Callable[[T, T], T], partitions: list[Partition]
) -> T:
    """Map and reduce in a fixed order, so that the result does not depend on the scheduler."""
    shared = dask.delayed(functools.partial(_as_list, function), traverse=False, pure=False)
    results = dask.bag.from_delayed([shared(*tables) for tables in partitions])
    # As a Delayed it runs on threads, where a Bag would start processes.
    return results.fold(combine, split_every=_FAN_IN).to_delayed().compute()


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
        return _compute(work, combine, self.partitions)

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


def _learn(
    likelihoods: Sequence[Likelihood], roles: Roles, X: Table, Y: Table, _: Table
) -> Encoding:
    return Encoding.learn(X, Y, likelihoods, roles)


def _without_rows(table: Table) -> Table:
    """The columns and their types."""
    if not is_dask(table):
        table = as_table(table, "Y")
        return table.iloc[:0] if hasattr(table, "iloc") else table[:0]
    return np.empty((0, *table.shape[1:])) if hasattr(table, "chunks") else table._meta


def open_partitions(
    X: Table, Y: Table, sample_weight: Table, likelihoods: Kinds, roles: Roles
) -> tuple[Encoding, PartitionedRows[Chunk]]:
    features, targets = _pieces(X), _partitioned_like(X, Y, "Y")
    sample_weights = _partitioned_like(X, sample_weight, "sample_weight")
    if not len(features) == len(targets) == len(sample_weights):
        raise ValueError("X, Y and sample_weight must have the same partitions.")
    partitions = list(zip(features, targets, sample_weights, strict=True))

    own = likelihoods(count_tasks(_without_rows(Y)))
    has_text = is_frame(X) and any(dtype.kind in "OU" for dtype in X.dtypes)
    if (
        has_text
        or roles.random_effects
        or any(likelihood._reads != "numbers" for likelihood in own)
    ):  # only a pass can find the categories and the labels
        encoding = _compute(functools.partial(_learn, own, roles), Encoding.merge, partitions)
    else:
        encoding = Encoding.learn(_without_rows(X), _without_rows(Y), own, roles)
    return encoding, PartitionedRows(encoding, partitions)
