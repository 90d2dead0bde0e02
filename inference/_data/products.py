"""Inner products of the standardised columns: from G, or from the rows when D > N."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...models._arrays import Array, namespace
from .._numerics.backend import NUMPY, Backend
from .._numerics.design import RowDesign
from .rows import Chunk, row_slices
from .summary import Summary


def _rows_of_gram(rows: Array, columns: Array) -> Array:
    return rows[:, columns].T @ rows


def _blocks_of_gram(rows: Array, columns: Array) -> Array:
    gathered = rows.T[columns]
    return gathered @ gathered.mT


def _along(rows: Array, directions: Array) -> Array:
    return directions @ rows


class Products(NamedTuple):
    """Rows stay on their backend. G, and all that the methods return, are on the host."""

    matrix: Array
    diagonal: np.ndarray  # of G
    is_gram: bool
    backend: Backend = NUMPY

    def _of_rows(self, function: Callable[[Array, Array], Array], other: Array) -> np.ndarray:
        return np.asarray(self.backend.compile(function)(self.matrix, other))

    def rows(self, columns: np.ndarray) -> np.ndarray:
        """G[columns, :]."""
        if self.is_gram:
            return np.asarray(self.matrix[columns])
        return self._of_rows(_rows_of_gram, columns)

    def blocks(self, columns: np.ndarray) -> np.ndarray:
        """G[c, c] for each row c of ``columns``."""
        if self.is_gram:
            return np.asarray(self.matrix[columns[:, :, None], columns[:, None, :]])
        return self._of_rows(_blocks_of_gram, columns)

    def along(self, directions: np.ndarray) -> np.ndarray:
        """The columns' coordinates on these directions, (n, N), when D > N."""
        return self._of_rows(_along, directions)


def _standardized(pieces: tuple[Chunk, ...], mean: Array, factor: Array) -> Array:
    rows = [(X - mean) * factor * frequencies[:, None] ** 0.5 for X, _, frequencies in pieces]
    return namespace(*rows).vstack(rows)


def _standardized_in_place(whole: Chunk, mean: np.ndarray, factor: np.ndarray) -> np.ndarray:
    rows = np.empty(whole.features.shape)
    for part in row_slices(*rows.shape):
        piece = whole.take(part).dense()
        np.subtract(piece.features, mean, out=rows[part])
        rows[part] *= factor
        if (piece.frequencies != 1).any():
            rows[part] *= np.sqrt(piece.frequencies)[:, None]
    return rows


def standardized_products(
    summary: Summary, whole: Chunk | None, factor: np.ndarray, backend: Backend = NUMPY
) -> Products:
    """Of the centred features, each times its factor, in a new array."""
    n_features = len(factor)
    if summary.scatter is not None:
        gram = summary.scatter[:n_features, :n_features] * factor * factor[:, None]
        return Products(gram, np.diag(gram), is_gram=True)
    assert whole is not None
    mean = summary.columns.mean[:n_features]
    if backend.is_compiled:
        pieces = tuple(map(backend.put, whole.split()))
        rows = backend.compile(_standardized)(pieces, mean, factor)
    else:
        rows = _standardized_in_place(whole, mean, factor)
    squares = np.asarray(backend.compile(RowDesign.squares)(RowDesign(rows)))
    return Products(rows, squares, is_gram=False, backend=backend)
