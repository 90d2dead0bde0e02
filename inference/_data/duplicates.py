"""Finding columns that are all but copies of each other."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from .products import Products

DUPLICATE_CORRELATION, COLLINEAR_CORRELATION = 0.99999, 0.8
"""Two features are duplicates, or collinear, if their correlation is above these in size."""


def _candidate_pairs(products: Products, norms: np.ndarray) -> np.ndarray:
    """Pairs that may be duplicates, found without a D×D array when D > N."""
    if products.is_gram:
        close = np.abs(products.matrix) > DUPLICATE_CORRELATION * np.outer(norms, norms)
        return np.argwhere(np.triu(close, 1))
    from scipy.spatial import KDTree

    # Five random projections stretch a squared distance 66-fold with a chance below 10⁻¹².
    varying, n_projections, stretch = np.flatnonzero(norms), 5, 66
    directions = np.random.default_rng(0).normal(size=(n_projections, len(products.matrix)))
    sketch = np.abs(products.along(directions))[:, varying] / norms[varying]
    radius = np.sqrt(2 * (1 - DUPLICATE_CORRELATION) * stretch)
    return varying[KDTree(sketch.T).query_pairs(radius, output_type="ndarray")]


class Copies(NamedTuple):
    """Sets of features that are fitted as one column. Each array is (D,)."""

    first: np.ndarray  # the feature that stands for each one's set
    sign: np.ndarray  # of their correlation

    @classmethod
    def none(cls, n_features: int) -> "Copies":
        return cls(np.arange(n_features), np.ones(n_features))

    @property
    def counts(self) -> np.ndarray:
        """The size of each feature's set."""
        return np.bincount(self.first)[self.first]

    def tie(self) -> sparse.csr_array:
        """The D×D map that puts the mean of a set in its first column, and zero in the others."""
        cells, size = (np.arange(len(self.first)), self.first), len(self.first)
        return sparse.csr_array((self.sign / self.counts, cells), shape=(size, size))


def find_copies(is_free: np.ndarray, products: Products) -> Copies:
    """Among the features that ``is_free`` marks, the duplicates of the first of a set.

    Sets do not chain, or all the channels of a smooth spectrum would be one.
    """

    def inner(pairs: np.ndarray) -> np.ndarray:
        pieces = np.array_split(pairs, len(pairs) // 1024 + 1)
        return np.concatenate([products.blocks(piece)[:, 0, 1] for piece in pieces])

    norms, size = np.sqrt(products.diagonal), len(is_free)
    pairs = _candidate_pairs(products, norms)
    pairs = pairs[(is_free & (norms > 0))[pairs].all(1)]
    pairs = pairs[np.abs(inner(pairs)) > DUPLICATE_CORRELATION * norms[pairs].prod(1)]
    first = np.arange(size)
    for earlier, later in pairs[np.lexsort(pairs.T[::-1])].tolist():
        if first[earlier] == earlier and first[later] == later:
            first[later] = earlier
    tied, sign = np.flatnonzero(first != np.arange(size)), np.ones(size)
    sign[tied] = np.sign(inner(np.column_stack([tied, first[tied]])))
    return Copies(first, sign)
