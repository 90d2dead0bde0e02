"""Passes over the rows of a data set, in chunks of bounded size."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import sparse

from .encoding import Encoding, as_table, count_tasks, is_dask

_CHUNK_CELLS = 2**21
_KEPT_CELLS = 2**26


class Chunk(NamedTuple):
    """Some encoded rows. NaN in ``targets`` is a missing cell."""

    features: Any  # (n, D)
    targets: Any  # (n, P)
    weights: Any  # (n,), frequencies

    def take(self, rows: Any) -> "Chunk":
        return Chunk(*(part[rows] for part in self))

    def dense(self) -> "Chunk":
        return self._replace(features=dense_floats(self.features))

    def split(self) -> Iterator["Chunk"]:
        width = self.features.shape[1] + self.targets.shape[1]
        for rows in row_slices(len(self.weights), width):
            yield self.take(rows).dense()


def dense_floats(matrix: Any) -> np.ndarray:
    """In one memory order, so that frames and arrays round alike."""
    return np.ascontiguousarray(matrix.toarray() if sparse.issparse(matrix) else matrix, float)


def row_slices(n_rows: int, width: int) -> list[slice]:
    """Cut the rows evenly into pieces of bounded size."""
    n_pieces = max(1, -(-n_rows // max(256, _CHUNK_CELLS // max(width, 1))))
    size = max(1, -(-n_rows // n_pieces))
    return [slice(start, start + size) for start in range(0, max(n_rows, 1), size)]


class Rows(Protocol):
    """Chunks that can be transformed and summed up, wherever they live."""

    def map(self, function: Callable[[Any], Any]) -> "Rows": ...

    def reduce[T](self, function: Callable[[Any], T], combine: Callable[[T, T], T]) -> T: ...


@dataclasses.dataclass(frozen=True)
class LocalRows:
    """Rows in this process. Transformed chunks are kept only when they are small in total."""

    chunks: Callable[[], Iterator[Any]]
    is_small: bool

    @classmethod
    def of(cls, whole: Chunk) -> "LocalRows":
        n_cells = len(whole.weights) * (whole.features.shape[1] + whole.targets.shape[1])
        is_kept = n_cells <= _KEPT_CELLS and not (
            sparse.issparse(whole.features) and n_cells > _CHUNK_CELLS
        )
        return cls(whole.split, is_kept)

    def map(self, function: Callable[[Any], Any]) -> "LocalRows":
        if not self.is_small:
            return LocalRows(lambda: map(function, self.chunks()), False)
        kept = functools.cache(lambda: [function(chunk) for chunk in self.chunks()])
        return LocalRows(lambda: iter(kept()), True)

    def reduce[T](self, function: Callable[[Any], T], combine: Callable[[T, T], T]) -> T:
        return functools.reduce(combine, map(function, self.chunks()))


def encode_chunk(encoding: Encoding, X: Any, Y: Any, sample_weight: Any) -> Chunk:
    """Encode and check rows, leaving out those of weight zero."""
    features, targets = encoding.encode_features(X), encoding.encode_targets(Y)
    n_rows = features.shape[0]
    if len(targets) != n_rows:
        raise ValueError(f"X has {n_rows} rows, but Y has {len(targets)}.")
    weights = np.asarray(1.0 if sample_weight is None else sample_weight, dtype=float)
    if weights.shape not in [(), (n_rows,)]:
        raise ValueError(f"sample_weight has shape {weights.shape}, but X has {n_rows} rows.")
    if not np.all(np.isfinite(weights) & (weights >= 0)):
        raise ValueError("sample_weight must be finite and not negative: it counts frequencies.")
    chunk = Chunk(features, targets, np.broadcast_to(weights, n_rows))
    return chunk if weights.all() else chunk.take(np.flatnonzero(chunk.weights))


def open_rows(
    X: Any, Y: Any, sample_weight: Any, is_probit: Callable[[int], np.ndarray], impute: bool
) -> tuple[Encoding, Rows, Chunk | None]:
    """Learn the encoding. Returns it, the rows, and all of them at once if they are in memory."""
    if is_dask(X):
        from .partitions import open_partitions

        return *open_partitions(X, Y, sample_weight, is_probit, impute), None
    X, Y = as_table(X, "X"), Y if Y is None else as_table(Y, "Y")
    encoding = Encoding.learn(X, Y, is_probit(count_tasks(Y)), impute)
    whole = encode_chunk(encoding, X, Y, sample_weight)
    return encoding, LocalRows.of(whole), whole
