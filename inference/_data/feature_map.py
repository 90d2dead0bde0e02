"""The linear change of features that separates covariates and tidies each group."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ...models._layout import Layout

_DUPLICATE_CORRELATION = 0.99999
_NULL_EIGENVALUE = 1e-11


class Products(NamedTuple):
    """Inner products of standardised columns: from G, or from the rows when D > N."""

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


def _candidate_pairs(products: Products, norms: np.ndarray) -> np.ndarray:
    """Pairs that may be duplicates, found without a D×D array when D > N."""
    if products.is_gram:
        close = np.abs(products.matrix) > _DUPLICATE_CORRELATION * np.outer(norms, norms)
        return np.argwhere(np.triu(close, 1))
    from scipy.spatial import KDTree

    # Random projections keep distances within a factor of 2.5, bar a chance below 10⁻¹².
    varying, n_projections = np.flatnonzero(norms), 16
    directions = np.random.default_rng(0).normal(size=(n_projections, len(products.matrix)))
    sketch = np.abs(directions @ products.matrix)[:, varying] / norms[varying]
    radius = 2.5 * np.sqrt(2 * (1 - _DUPLICATE_CORRELATION) * n_projections)
    return varying[KDTree(sketch.T).query_pairs(radius, output_type="ndarray")]


def merge_duplicates(group_of_feature: np.ndarray, products: Products) -> np.ndarray:
    """For each group, the first group that it is tied to by all but identical columns."""
    from scipy.sparse.csgraph import connected_components

    norms = np.sqrt(products.diagonal())
    pairs = _candidate_pairs(products, norms)
    pairs = pairs[(group_of_feature[pairs] >= 0).all(1) & (norms[pairs] > 0).all(1)]
    pieces = np.array_split(pairs, len(pairs) // 1024 + 1)
    inner = np.concatenate([products.blocks(piece)[:, 0, 1] for piece in pieces])
    tied = group_of_feature[pairs[np.abs(inner) > _DUPLICATE_CORRELATION * norms[pairs].prod(1)]]
    n_groups = group_of_feature.max() + 1
    graph = sparse.coo_array((np.ones(len(tied)), tuple(tied.T)), shape=(n_groups, n_groups))
    component = connected_components(graph, directed=False)[1]
    return np.unique(component, return_index=True)[1][component]


def block_diagonal(blocks: Any) -> Any:
    """A sparse matrix from (groups, size, size) arrays."""
    parts = [
        sparse.bsr_array(
            (block, np.arange(len(block)), np.arange(len(block) + 1)),
            shape=(len(block) * block.shape[1],) * 2,
        )
        for block in blocks
        if block.size
    ]
    return sparse.block_diag(parts, format="csr")


def _visible_axes(blocks: np.ndarray, size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Eigenvalues and eigenvectors, both zero along directions in which no row varies."""
    values, vectors = np.linalg.eigh(blocks)
    visible = values > _NULL_EIGENVALUE * size
    return values * visible, vectors * visible[..., None, :]


def _break_ties(values: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """A balanced category has equal eigenvalues; keep rounding from choosing their axes."""
    size = values.shape[-1]
    nudge = 1e-6 * values.max(-1)[:, None, None] * (vectors.mT * np.linspace(1, 2, size)) @ vectors
    return vectors @ np.linalg.eigh(values[..., None] * np.eye(size) + nudge)[1]


def make_mixing(
    layout: Layout, products: Products, count: float, orthogonal_groups: bool
) -> tuple[Any, np.ndarray]:
    """The sparse D×D map to internal columns, and the squared norms of the covariates there.

    Covariates are rotated to be orthogonal and regressed out of the other features, as centring
    does for the offset. Within a group, a direction that no row varies in, such as the sum of a
    category's indicators, is dropped: the data say nothing of it, and it would only widen every
    interval. With ``orthogonal_groups`` each group is also rotated to its principal axes.
    """
    n_features, n_shrunk = len(layout.group_of_column), len(layout.order)
    squares, with_covariates = products.diagonal(), products.rows(layout.covariates)
    norms, axes = _visible_axes(
        with_covariates[:, layout.covariates], squares[layout.covariates].max(initial=0)
    )
    overlap = axes.T @ with_covariates
    slopes = overlap / np.where(norms > 0, norms, 1)[:, None]

    within, start = [], 0
    for n_groups, size in layout.shapes:
        columns = layout.order[start : start + n_groups * size].reshape(n_groups, size)
        start += n_groups * size
        blocks = squares[columns][..., None] if size == 1 else products.blocks(columns)
        blocks = blocks - np.einsum("cga,cgb->gab", overlap[:, columns], slopes[:, columns])
        # In a group as large as the data, such directions are an accident of the sample.
        floor = squares[columns].max(1, keepdims=True) if size < count else np.array(-np.inf)
        values, vectors = _visible_axes(blocks, floor)
        within.append(_break_ties(values, vectors) if orthogonal_groups else vectors @ vectors.mT)

    picks = sparse.eye_array(n_features, format="csc")[:, layout.column_order]
    explained = sparse.csr_array(axes @ slopes[:, layout.order])
    residual = picks[:, :n_shrunk] - picks[:, n_shrunk:] @ explained
    mixing = sparse.hstack([residual, picks[:, n_shrunk:]]) @ block_diagonal([*within, axes[None]])
    return sparse.csr_array(mixing), norms
