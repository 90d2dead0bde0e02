"""Finding columns that are all but copies of each other."""

import numpy as np
from scipy import sparse

from .products import Products


def _candidate_pairs(products: Products, norms: np.ndarray, correlation: float) -> np.ndarray:
    """Pairs that may be duplicates, found without a D×D array when D > N."""
    if products.is_gram:
        close = np.abs(products.matrix) > correlation * np.outer(norms, norms)
        return np.argwhere(np.triu(close, 1))
    from scipy.spatial import KDTree

    # Random projections keep distances within a factor of 2.5, bar a chance below 10⁻¹².
    varying, n_projections = np.flatnonzero(norms), 16
    directions = np.random.default_rng(0).normal(size=(n_projections, len(products.matrix)))
    sketch = np.abs(directions @ products.matrix)[:, varying] / norms[varying]
    radius = 2.5 * np.sqrt(2 * (1 - correlation) * n_projections)
    return varying[KDTree(sketch.T).query_pairs(radius, output_type="ndarray")]


def merge_duplicates(
    group_of_feature: np.ndarray, stays: np.ndarray, products: Products, correlation: float
) -> np.ndarray:
    """For each group, the first group that it is tied to by columns this correlated.

    Covariates, and the features that ``stays`` marks, tie nothing.
    """
    from scipy.sparse.csgraph import connected_components

    norms = np.sqrt(products.diagonal())
    pairs = _candidate_pairs(products, norms, correlation)
    pairs = pairs[((group_of_feature >= 0) & ~stays & (norms > 0))[pairs].all(1)]
    pieces = np.array_split(pairs, len(pairs) // 1024 + 1)
    inner = np.concatenate([products.blocks(piece)[:, 0, 1] for piece in pieces])
    tied = group_of_feature[pairs[np.abs(inner) > correlation * norms[pairs].prod(1)]]
    n_groups = group_of_feature.max() + 1
    graph = sparse.coo_array((np.ones(len(tied)), tuple(tied.T)), shape=(n_groups, n_groups))
    component = connected_components(graph, directed=False)[1]
    return np.unique(component, return_index=True)[1][component]
