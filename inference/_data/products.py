"""Inner products of the standardised columns: from G, or from the rows when D > N."""

from typing import NamedTuple

import numpy as np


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
