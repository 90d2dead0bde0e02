"""Passes over the rows of a data set, in chunks of bounded size."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, NamedTuple

import numpy as np
from scipy import sparse

from ..numerics.backend import map_arrays
from .encoding import Encoding
from .hashing import hash_rows
from .tables import Matrix, Table, check_rows, dense_floats

_CHUNK_CELLS = 2**21
_KEPT_CELLS, _WIDE_CELLS = 2**26, 2**24
_FEWEST_ROWS, _LONG_PIECE = 256, 4096
_SEEDING_COLUMNS = 32


class Chunk(NamedTuple):
    """Some encoded rows. ``targets`` are on the working scale, with NaN for a missing cell."""

    features: Matrix  # (n, D)
    targets: np.ndarray  # (n, P)
    sample_weights: np.ndarray  # (n,), from ``sample_weight``
    offsets: np.ndarray | None = None  # (n, P), added to the linear predictor

    @property
    def width(self) -> int:
        return self.features.shape[1] + self.targets.shape[1]

    def take(self, rows: slice | np.ndarray) -> "Chunk":
        return map_arrays(lambda part: part[rows], self)

    def dense(self) -> "Chunk":
        return self._replace(features=dense_floats(self.features))

    def split(self) -> Iterator["Chunk"]:
        """Tall pieces are long enough for their D×D products to cost more than adding those up."""
        n_rows, n_features = self.features.shape
        fewest = min(2 * n_features, _LONG_PIECE) if n_rows > n_features else 0
        for rows in row_slices(n_rows, self.width, fewest):
            yield self.take(rows).dense()


def row_slices(n_rows: int, width: int, fewest: int = 0) -> list[slice]:
    """Cut the rows evenly into pieces of bounded size; no rows make one empty piece."""
    n_rows = max(n_rows, 1)
    usual = min(_FEWEST_ROWS, _WIDE_CELLS // max(width, 1) + 1)
    most = max(fewest, usual, _CHUNK_CELLS // max(width, 1))
    size = math.ceil(n_rows / math.ceil(n_rows / most))
    return [slice(start, start + size) for start in range(0, n_rows, size)]


class Rows[Piece](abc.ABC):
    """Pieces of the rows that can be transformed and summed up, wherever they live."""

    is_local: ClassVar[bool]

    @abc.abstractmethod
    def map[T](self, function: Callable[[Piece], T]) -> "Rows[T]": ...

    @abc.abstractmethod
    def reduce[T](self, function: Callable[[Piece], T], combine: Callable[[T, T], T]) -> T: ...

    def some(self) -> "Rows[Piece]":
        """Those that can be read at little cost."""
        return self


@dataclasses.dataclass(frozen=True)
class LocalRows[Piece](Rows[Piece]):
    """Rows in this process. Transformed pieces are kept only when they are small in total."""

    pieces: Callable[[], Iterator[Piece]]
    is_small: bool

    is_local: ClassVar[bool] = True

    def map[T](self, function: Callable[[Piece], T]) -> Rows[T]:
        if not self.is_small:
            return LocalRows(lambda: map(function, self.pieces()), is_small=False)
        kept = functools.cache(lambda: [function(piece) for piece in self.pieces()])
        return LocalRows(lambda: iter(kept()), is_small=True)

    def reduce[T](self, function: Callable[[Piece], T], combine: Callable[[T, T], T]) -> T:
        return functools.reduce(combine, map(function, self.pieces()))


def local_rows(whole: Chunk) -> LocalRows[Chunk]:
    most = _CHUNK_CELLS if sparse.issparse(whole.features) else _KEPT_CELLS
    return LocalRows(whole.split, is_small=len(whole.targets) * whole.width <= most)


def paired_targets(encoding: Encoding, X: Table, Y: Table, n_rows: int) -> np.ndarray:
    """Y encoded, once it is known to go with the rows of X."""
    targets = encoding.encode_targets(Y)
    if len(targets) != n_rows:
        raise ValueError(f"X has {n_rows} rows, but Y has {len(targets)}.")
    check_rows(X, Y, "Y")
    return targets


def checked_weights(X: Table, sample_weight: Table, n_rows: int) -> np.ndarray:
    check_rows(X, sample_weight, "sample_weight")
    sample_weights = np.asarray(1.0 if sample_weight is None else sample_weight, dtype=float)
    if sample_weights.shape not in [(), (n_rows,)]:
        raise ValueError(
            f"sample_weight has shape {sample_weights.shape}, but X has {n_rows} rows."
        )
    if not np.all(np.isfinite(sample_weights) & (sample_weights >= 0)):
        raise ValueError("sample_weight must be finite and not negative.")
    return np.broadcast_to(sample_weights, n_rows)


def encode_chunk(encoding: Encoding, X: Table, Y: Table, sample_weight: Table = None) -> Chunk:
    """Encode and check rows, leaving out those of sample weight zero."""
    features = encoding.encode_features(X)
    targets = encoding.working_targets(paired_targets(encoding, X, Y, features.shape[0]))
    chunk = Chunk(features, targets, checked_weights(X, sample_weight, len(targets)))
    return chunk if chunk.sample_weights.all() else chunk.take(np.flatnonzero(chunk.sample_weights))


def expanded_chunk(encoding: Encoding, chunk: Chunk) -> Chunk:
    """With the terms' columns. A Gaussian target has its offset taken off."""
    features, offsets = encoding.expanded(chunk.features)
    if offsets is None:
        return chunk._replace(features=features)
    is_gaussian = encoding.likelihoods.is_conjugate
    left = None if is_gaussian.all() else offsets * ~is_gaussian
    return Chunk(features, chunk.targets - offsets * is_gaussian, chunk.sample_weights, left)


def joined(chunks: Sequence[Chunk]) -> Chunk:
    return map_arrays(lambda *parts: np.concatenate(parts), *chunks)


class _RankedRows(NamedTuple):
    """Rows with a random rank each, of which a sample keeps the lowest."""

    rows: Chunk
    ranks: np.ndarray


def _ranked_at_random(n_wanted: int, chunk: Chunk) -> _RankedRows:
    """A piece does not know its position among the rows, so its contents seed its ranks."""
    seed = [hash_rows(chunk.features[:, :_SEEDING_COLUMNS]).sum(), hash_rows(chunk.targets).sum()]
    ranks = np.random.default_rng(seed).random(len(chunk.targets))
    return _lowest_ranked(n_wanted, _RankedRows(chunk, ranks))


def _lowest_ranked(n_wanted: int, *parts: _RankedRows) -> _RankedRows:
    ranks = np.concatenate([part.ranks for part in parts])
    kept = np.sort(np.argsort(ranks)[:n_wanted])
    return _RankedRows(joined([part.rows for part in parts]).take(kept), ranks[kept])


def sample_rows(rows: Rows[Chunk], whole: Chunk | None, n_wanted: int) -> Chunk:
    """Take a seeded random sample of the rows, in which equal rows enter independently."""
    if whole is None:
        rank = functools.partial(_ranked_at_random, n_wanted)
        return rows.reduce(rank, functools.partial(_lowest_ranked, n_wanted)).rows
    if len(whole.targets) > n_wanted:
        chosen = np.random.default_rng(0).choice(len(whole.targets), n_wanted, replace=False)
        whole = whole.take(np.sort(chosen))
    return joined([*whole.split()])
