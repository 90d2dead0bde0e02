"""Rows in Dask partitions. Every pass is a fresh graph, so a lost worker loses nothing."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import dask
import dask.bag
import numpy as np
from dask.delayed import Delayed

from .encoding import Encoding
from .rows import Chunk, Rows, encode_chunk
from .tables import Table, count_tasks, is_dask, is_frame

type Partition = tuple[Delayed, Delayed, Delayed | None]
"""Of X, Y and sample_weight."""

_FAN_IN = 4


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


def _partitions(table: Table, name: str, like: Table) -> list[Delayed]:
    """One delayed piece per partition of X, holding whole rows."""
    if not hasattr(table, "chunks") and is_dask(table):
        return list(table.to_delayed(optimize_graph=False))
    sizes = like.chunks[0] if hasattr(like, "chunks") else (np.nan,)
    if np.isnan(sum(sizes)):
        if not is_dask(table):
            raise ValueError(f"X is a Dask collection, so {name} must be one, partitioned alike.")
    else:
        import dask.array as da

        if len(table) != sum(sizes):
            raise ValueError(f"X has {sum(sizes)} rows, but {name} has {len(table)}.")
        table = da.asarray(table).rechunk({0: sizes})
    return list((table.rechunk({1: -1}) if table.ndim == 2 else table).to_delayed().ravel())


def _learn(is_label: np.ndarray, impute: bool, X: Table, Y: Table, _: Table) -> Encoding:
    return Encoding.learn(X, Y, is_label, impute)


def _without_rows(table: Table) -> Table:
    """The columns and their types."""
    is_table = is_dask(table) and not hasattr(table, "chunks")
    return table._meta if is_table else np.empty((0, *np.shape(table)[1:]))


def open_partitions(
    X: Table, Y: Table, sample_weight: Table, is_label: Callable[[int], np.ndarray], impute: bool
) -> tuple[Encoding, PartitionedRows[Chunk]]:
    features, targets = _partitions(X, "X", X), _partitions(Y, "Y", X)
    frequencies: list[Any] = [None] * len(features)
    if sample_weight is not None:
        frequencies = _partitions(sample_weight, "sample_weight", X)
    if not len(features) == len(targets) == len(frequencies):
        raise ValueError("X, Y and sample_weight must have the same partitions.")
    partitions = list(zip(features, targets, frequencies, strict=True))

    labels = is_label(count_tasks(_without_rows(Y)))
    has_text = is_frame(X) and any(dtype.kind == "O" for dtype in X.dtypes)
    if has_text or labels.any():  # only a pass can find the categories and the labels
        encoding = _compute(functools.partial(_learn, labels, impute), Encoding.merge, partitions)
    else:
        encoding = Encoding.learn(_without_rows(X), _without_rows(Y), labels, impute)
    return encoding, PartitionedRows(encoding, partitions)
