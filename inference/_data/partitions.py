"""Rows in Dask partitions. Every pass is a fresh graph, so a lost worker loses nothing."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import dask
import numpy as np

from .encoding import Encoding, count_tasks, is_dask, is_frame
from .rows import encode_chunk

_FAN_IN = 4


def _reduce_partition(
    encoding: Encoding, steps: tuple[Any, ...], combine: Any, X: Any, Y: Any, weights: Any
) -> Any:
    results: Any = encode_chunk(encoding, X, Y, weights).split()
    for step in steps:
        results = map(step, results)
    return functools.reduce(combine, results)


def _fold(combine: Any, *results: Any) -> Any:
    return functools.reduce(combine, results)


def _compute(function: Any, combine: Any, partitions: list[Any]) -> Any:
    """Map and reduce in a fixed order, so that the result does not depend on the scheduler."""
    shared = dask.delayed(function, traverse=False, pure=False)
    results = [shared(*parts) for parts in partitions]
    while len(results) > 1:
        batches = (results[i : i + _FAN_IN] for i in range(0, len(results), _FAN_IN))
        results = [dask.delayed(_fold)(combine, *batch) for batch in batches]
    return results[0].compute()


@dataclasses.dataclass(frozen=True)
class PartitionedRows:
    encoding: Encoding
    partitions: list[Any]  # delayed (X, Y, weights)
    steps: tuple[Callable[[Any], Any], ...] = ()

    def map(self, function: Callable[[Any], Any]) -> "PartitionedRows":
        return dataclasses.replace(self, steps=(*self.steps, function))

    def reduce[T](self, function: Callable[[Any], T], combine: Callable[[T, T], T]) -> T:
        steps = (*self.steps, function)
        work = functools.partial(_reduce_partition, self.encoding, steps, combine)
        return _compute(work, combine, self.partitions)


def _partitions(table: Any, name: str, like: Any) -> list[Any]:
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


def _learn(is_probit: np.ndarray, impute: bool, X: Any, Y: Any, weights: Any) -> Encoding:
    return Encoding.learn(X, Y, is_probit, impute)


def open_partitions(
    X: Any, Y: Any, sample_weight: Any, is_probit: Callable[[int], np.ndarray], impute: bool
) -> tuple[Encoding, PartitionedRows]:
    if Y is None:
        raise ValueError("Y is missing: give one column of targets per task.")
    features, targets = _partitions(X, "X", X), _partitions(Y, "Y", X)
    weights = [None] * len(features)
    if sample_weight is not None:
        weights = _partitions(sample_weight, "sample_weight", X)
    if not len(features) == len(targets) == len(weights):
        raise ValueError("X, Y and sample_weight must have the same partitions.")
    partitions = list(zip(features, targets, weights, strict=True))

    def sample(table: Any) -> Any:
        """The columns and types, with no rows."""
        is_table = is_dask(table) and not hasattr(table, "chunks")
        return table._meta if is_table else np.empty((0, *np.shape(table)[1:]))

    kinds = is_probit(count_tasks(sample(Y)))
    has_text = is_frame(X) and any(dtype.kind == "O" for dtype in X.dtypes)
    if has_text or kinds.any():  # only a pass can find the categories and the labels
        encoding = _compute(functools.partial(_learn, kinds, impute), Encoding.merge, partitions)
    else:
        encoding = Encoding.learn(sample(X), sample(Y), kinds, impute)
    return encoding, PartitionedRows(encoding, partitions)
