"""This module makes passes over the rows of a data set, in chunks of bounded size."""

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

# A chunk holds about this many values, which bounds the memory that a pass needs.
_CHUNK_VALUES = 2**21
# A chunk of wide rows may exceed that to reach this many rows, so that its products are efficient.
_EFFICIENT_CHUNK_ROWS = 256
# But it does so only up to about this many values.
_MAX_WIDE_CHUNK_VALUES = 2**24
# A chunk of tall data may have 2D rows, up to this many, so that computing its D×D products costs
# more than adding them to those of other chunks.
_MAX_TALL_CHUNK_ROWS = 4096
# Transformed chunks of dense rows are kept between passes, up to this many values in all.
_MAX_CACHED_VALUES = 2**26
# This many features, with the targets, are enough to give different chunks different seeds.
_N_SEEDING_FEATURES = 32


class Chunk(NamedTuple):
    """This holds some encoded rows."""

    features: Matrix  # (n, D)
    targets: np.ndarray  # (n, P), on the scale that is fitted, and NaN where missing
    sample_weights: np.ndarray  # (n,)
    offsets: np.ndarray | None = None  # (n, P), added to the linear predictor

    @property
    def width(self) -> int:
        """Count the values in a row, D + P."""
        return self.features.shape[1] + self.targets.shape[1]

    def take(self, rows: slice | np.ndarray) -> "Chunk":
        """Take some of the rows."""
        return map_arrays(lambda array: array[rows], self)

    def dense(self) -> "Chunk":
        """Convert the features to a dense array of floats."""
        return self._replace(features=dense_floats(self.features))

    def split(self) -> Iterator["Chunk"]:
        """Cut the rows into dense chunks of bounded size."""
        n_rows, n_features = self.features.shape
        is_tall = n_rows > n_features
        allowed_rows = min(2 * n_features, _MAX_TALL_CHUNK_ROWS) if is_tall else 0
        for rows in row_slices(n_rows, self.width, allowed_rows):
            yield self.take(rows).dense()


def row_slices(n_rows: int, width: int, allowed_rows: int = 0) -> list[slice]:
    """Cut rows of this width evenly into slices of bounded size. No rows make one empty slice.

    A slice may have ``allowed_rows`` rows, however wide they are.
    """
    n_rows = max(n_rows, 1)
    width = max(width, 1)
    efficient_rows = min(_EFFICIENT_CHUNK_ROWS, _MAX_WIDE_CHUNK_VALUES // width + 1)
    max_rows = max(allowed_rows, efficient_rows, _CHUNK_VALUES // width)
    n_slices = math.ceil(n_rows / max_rows)
    length = math.ceil(n_rows / n_slices)
    return [slice(start, start + length) for start in range(0, n_rows, length)]


def joined(chunks: Sequence[Chunk]) -> Chunk:
    """Join the rows of some dense chunks."""
    return map_arrays(lambda *arrays: np.concatenate(arrays), *chunks)


class Rows[Piece](abc.ABC):
    """This stands for all the rows, as pieces that can be transformed and summed up.

    A piece starts as a ``Chunk``. The pieces may be in this process or on Dask's workers.
    """

    is_local: ClassVar[bool]  # whether they are in this process

    @abc.abstractmethod
    def map[T](self, function: Callable[[Piece], T]) -> "Rows[T]":
        """Transform each piece. The work is put off until a pass needs it."""

    @abc.abstractmethod
    def reduce[T](self, function: Callable[[Piece], T], combine: Callable[[T, T], T]) -> T:
        """Make one pass that calls the function on each piece, and combines the results."""

    def cheap_subset(self) -> "Rows[Piece]":
        """Give as many of the rows as can be read at little cost."""
        return self


@dataclasses.dataclass(frozen=True)
class LocalRows[Piece](Rows[Piece]):
    """These rows are in this process."""

    pieces: Callable[[], Iterator[Piece]]  # starts a pass
    caches_pieces: bool  # whether transformed pieces are small enough to keep between passes

    is_local: ClassVar[bool] = True

    def map[T](self, function: Callable[[Piece], T]) -> Rows[T]:
        if not self.caches_pieces:
            return LocalRows(lambda: map(function, self.pieces()), caches_pieces=False)

        @functools.cache
        def transformed_pieces() -> list[T]:
            return [function(piece) for piece in self.pieces()]

        return LocalRows(lambda: iter(transformed_pieces()), caches_pieces=True)

    def reduce[T](self, function: Callable[[Piece], T], combine: Callable[[T, T], T]) -> T:
        return functools.reduce(combine, map(function, self.pieces()))


def local_rows(whole: Chunk) -> LocalRows[Chunk]:
    """Prepare for passes over rows that are all in memory."""
    # Sparse rows would grow far larger if their dense chunks were kept.
    max_cached_values = _CHUNK_VALUES if sparse.issparse(whole.features) else _MAX_CACHED_VALUES
    n_values = len(whole.targets) * whole.width
    return LocalRows(whole.split, caches_pieces=n_values <= max_cached_values)


def paired_targets(encoding: Encoding, X: Table, Y: Table, n_rows: int) -> np.ndarray:
    """Encode Y, and check that its rows go with the ``n_rows`` rows of X."""
    targets = encoding.encode_targets(Y)
    if len(targets) != n_rows:
        raise ValueError(f"X has {n_rows} rows, but Y has {len(targets)}.")
    check_rows(X, Y, "Y")
    return targets


def checked_weights(X: Table, sample_weight: Table, n_rows: int) -> np.ndarray:
    """Check the user's ``sample_weight``, and give the weight of each row of X, (N,)."""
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
    """Encode and check some rows, and leave out those whose sample weight is zero.

    A count with no exposure says nothing, and so is missing. A row of nothing else is left out.
    """
    features = encoding.encode_features(X)
    n_rows = features.shape[0]
    targets = encoding.working_targets(paired_targets(encoding, X, Y, n_rows))
    sample_weights = checked_weights(X, sample_weight, n_rows)
    encoding.check_exposures(features, targets)
    exposures = encoding.exposures(features)
    if exposures is not None and not exposures.all():
        needs_exposure = encoding.likelihoods.is_count | encoding.likelihoods.has_row_trials
        targets = np.where(np.outer(exposures == 0, needs_exposure), np.nan, targets)
        sample_weights = np.where((exposures == 0) & np.isnan(targets).all(1), 0, sample_weights)
    chunk = Chunk(features, targets, sample_weights)
    if sample_weights.all():
        return chunk
    return chunk.take(np.flatnonzero(sample_weights))


def expanded_chunk(encoding: Encoding, chunk: Chunk) -> Chunk:
    """Add the columns of the terms, and the offsets, to some rows.

    A Gaussian task's offset is subtracted from its target, so only other tasks keep an offset.
    """
    features, offsets = encoding.expanded(chunk.features)
    chunk = chunk._replace(targets=encoding.with_trials(chunk.features, chunk.targets))
    if offsets is None:
        return chunk._replace(features=features)
    is_gaussian = encoding.likelihoods.is_conjugate
    targets = chunk.targets - np.where(is_gaussian, offsets, 0.0)
    remaining_offsets = None if is_gaussian.all() else np.where(is_gaussian, 0.0, offsets)
    return Chunk(features, targets, chunk.sample_weights, remaining_offsets)


class _RankedRows(NamedTuple):
    """These rows each have a random rank. A sample keeps the rows of lowest rank."""

    rows: Chunk
    ranks: np.ndarray


def _ranked_at_random(n_wanted: int, chunk: Chunk) -> _RankedRows:
    """Rank a chunk's rows at random, and keep the lowest.

    A chunk does not know its position among the rows, so its contents seed its ranks.
    """
    feature_hash = hash_rows(chunk.features[:, :_N_SEEDING_FEATURES]).sum()
    target_hash = hash_rows(chunk.targets).sum()
    ranks = np.random.default_rng([feature_hash, target_hash]).random(len(chunk.targets))
    return _lowest_ranked(n_wanted, _RankedRows(chunk, ranks))


def _lowest_ranked(n_wanted: int, *parts: _RankedRows) -> _RankedRows:
    """Join the parts, and keep the rows of lowest rank in their original order."""
    rows = joined([part.rows for part in parts])
    ranks = np.concatenate([part.ranks for part in parts])
    lowest = np.sort(np.argsort(ranks)[:n_wanted])
    return _RankedRows(rows.take(lowest), ranks[lowest])


def sample_rows(rows: Rows[Chunk], whole: Chunk | None, n_wanted: int) -> Chunk:
    """Take a seeded random sample of the rows, in which equal rows enter independently.

    ``whole`` holds the same rows if they are in memory.
    """
    if whole is None:
        rank = functools.partial(_ranked_at_random, n_wanted)
        keep_lowest = functools.partial(_lowest_ranked, n_wanted)
        return rows.reduce(rank, keep_lowest).rows
    if len(whole.targets) > n_wanted:
        chosen = np.random.default_rng(0).choice(len(whole.targets), n_wanted, replace=False)
        whole = whole.take(np.sort(chosen))
    return joined(list(whole.split()))
