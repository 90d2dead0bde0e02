"""Inner products of the standardised columns: from G, or from the rows when D > N."""

from typing import NamedTuple

import numpy as np

from .rows import Chunk, row_slices
from .summary import Summary


class Products(NamedTuple):
    matrix: np.ndarray
    is_gram: bool

    def diagonal(self) -> np.ndarray:
        matrix = self.matrix
        return np.diag(matrix) if self.is_gram else np.einsum("nj,nj->j", matrix, matrix)

    def rows(self, columns: np.ndarray) -> np.ndarray:
        """G[columns, :]."""
        return self.matrix[columns] if self.is_gram else self.matrix[:, columns].T @ self.matrix

    def blocks(self, columns: np.ndarray) -> np.ndarray:
        """G[c, c] for each row c of ``columns``."""
        if self.is_gram:
            return self.matrix[columns[:, :, None], columns[:, None, :]]
        gathered = self.matrix.T[columns]
        return gathered @ gathered.mT


def standardized_products(summary: Summary, whole: Chunk | None, factor: np.ndarray) -> Products:
    """Of the centred features, each times its factor, in a new array."""
    n_features = len(factor)
    if summary.scatter is not None:
        gram = summary.scatter[:n_features, :n_features]
        return Products(gram * factor * factor[:, None], is_gram=True)
    assert whole is not None
    rows = np.empty(whole.features.shape)
    for part in row_slices(*rows.shape):
        piece = whole.take(part).dense()
        np.subtract(piece.features, summary.columns.mean[:n_features], out=rows[part])
        rows[part] *= factor
        rows[part] *= np.sqrt(piece.frequencies)[:, None]
    return Products(rows, is_gram=False)
