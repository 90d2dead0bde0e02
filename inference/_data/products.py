"""Inner products of the standardised columns: from G, or from the rows when D > N."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from .rows import Chunk
from .summary import Summary
from .tables import dense_floats


class Products(NamedTuple):
    matrix: np.ndarray
    is_gram: bool

    def diagonal(self) -> np.ndarray:
        return np.diag(self.matrix) if self.is_gram else (self.matrix**2).sum(0)

    def rows(self, columns: np.ndarray) -> np.ndarray:
        """G[columns, :]."""
        return self.matrix[columns] if self.is_gram else self.matrix[:, columns].T @ self.matrix

    def blocks(self, columns: np.ndarray) -> np.ndarray:
        """G[c, c] for each row c of ``columns``."""
        if self.is_gram:
            return self.matrix[columns[:, :, None], columns[:, None, :]]
        gathered = self.matrix.T[columns]
        return gathered @ gathered.mT


def correlations_above(
    products: Products, rows: np.ndarray, columns: np.ndarray, least: float
) -> sparse.csr_array:
    """D×D: those between two lists of features that are at least this large in size."""
    norms = np.sqrt(np.where((squares := products.diagonal()) > 0, squares, np.inf))
    block = products.rows(rows)[:, columns] / np.outer(norms[rows], norms[columns])
    first, second = np.nonzero(np.abs(block) >= least)
    entries = block[first, second], (rows[first], columns[second])
    return sparse.csr_array(entries, shape=(len(norms), len(norms)))


def standardized_products(summary: Summary, whole: Chunk | None, factor: np.ndarray) -> Products:
    """Of the centred features, each times its factor."""
    n_features = len(factor)
    if summary.scatter is not None:
        gram = summary.scatter[:n_features, :n_features]
        return Products(gram * factor * factor[:, None], is_gram=True)
    assert whole is not None
    rows = dense_floats(whole.features) - summary.columns.mean[:n_features]
    rows *= factor
    rows *= np.sqrt(whole.frequencies)[:, None]
    return Products(rows, is_gram=False)
