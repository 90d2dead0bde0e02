"""Inner products of the standardised columns: from G, or from the rows when D > N."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from ...models._arrays import Blocks
from ...models._layout import Layout
from ..numerics.linalg import block_diagonal
from .rows import Chunk, row_slices
from .summary import Summary

_NULL_EIGENVALUE = 1e-11
DUPLICATE_CORRELATION, COLLINEAR_CORRELATION = 0.99999, 0.8
"""Two features are duplicates, or collinear, if their correlation is above these in size."""


class Products(NamedTuple):
    matrix: np.ndarray  # G, or the rows
    diagonal: np.ndarray  # of G
    is_gram: bool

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
        gram = summary.scatter[:n_features, :n_features] * factor * factor[:, None]
        return Products(gram, np.diag(gram), is_gram=True)
    assert whole is not None
    rows = np.empty(whole.features.shape)
    for part in row_slices(*rows.shape):
        piece = whole.take(part).dense()
        np.subtract(piece.features, summary.columns.mean[:n_features], out=rows[part])
        rows[part] *= factor
        if (piece.sample_weights != 1).any():
            rows[part] *= np.sqrt(piece.sample_weights)[:, None]
    return Products(rows, np.einsum("nj,nj->j", rows, rows), is_gram=False)


def _candidate_pairs(products: Products, norms: np.ndarray) -> np.ndarray:
    """Pairs that may be duplicates, found without a D×D array when D > N."""
    if products.is_gram:
        close = np.abs(products.matrix) > DUPLICATE_CORRELATION * np.outer(norms, norms)
        return np.argwhere(np.triu(close, 1))
    from scipy.spatial import KDTree

    # Five random projections stretch a squared distance 66-fold with a chance below 10⁻¹².
    varying, n_projections, stretch = np.flatnonzero(norms), 5, 66
    directions = np.random.default_rng(0).normal(size=(n_projections, len(products.matrix)))
    sketch = np.abs(directions @ products.matrix)[:, varying] / norms[varying]
    radius = np.sqrt(2 * (1 - DUPLICATE_CORRELATION) * stretch)
    return varying[KDTree(sketch.T).query_pairs(radius, output_type="ndarray")]


class Duplicates(NamedTuple):
    """Sets of features that are fitted as one column. Each array is (D,)."""

    first: np.ndarray  # the feature that stands for each one's set
    sign: np.ndarray  # of their correlation

    @classmethod
    def none(cls, n_features: int) -> "Duplicates":
        return cls(np.arange(n_features), np.ones(n_features))

    @property
    def counts(self) -> np.ndarray:
        """The size of each feature's set."""
        return np.bincount(self.first)[self.first]

    def tie(self) -> sparse.csr_array:
        """The D×D map that puts the mean of a set in its first column, and zero in the others."""
        cells, size = (np.arange(len(self.first)), self.first), len(self.first)
        return sparse.csr_array((self.sign / self.counts, cells), shape=(size, size))


def find_duplicates(is_free: np.ndarray, products: Products) -> Duplicates:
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
    return Duplicates(first, sign)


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


def make_feature_map(
    layout: Layout,
    products: Products,
    count: float,
    orthogonal_groups: bool,
    known_roots: Blocks | None,
    duplicates: Duplicates,
    is_random: np.ndarray,
) -> tuple[sparse.csr_array, np.ndarray]:
    """The sparse D×D map to internal columns, and the squared norms of the covariates there.

    Covariates are rotated to be orthogonal and regressed out of the other features, as centring
    does for the intercept. Within a group, a direction that no row varies in, such as the sum of a
    category's indicators, is dropped: the data say nothing of it, and it would only widen every
    interval. Features that ``is_random`` marks keep it, as it says how well the levels' average and
    their covariates' weights are known. With ``orthogonal_groups`` each group is also rotated to
    its principal axes.

    A group with a known Ω_i = LLᵀ is multiplied by L first, so that every method sees Ω_i = I.
    """
    n_features, n_shrunk = len(layout.group_of_column), len(layout.order)
    squares, with_covariates = products.diagonal, products.rows(layout.covariates)
    norms, axes = _visible_axes(
        with_covariates[:, layout.covariates], squares[layout.covariates].max(initial=0)
    )
    overlap = axes.T @ with_covariates
    slopes = overlap / np.where(norms > 0, norms, 1)[:, None]

    within, start = [], 0
    for b, (n_groups, size) in enumerate(layout.shapes):
        columns = layout.order[start : start + n_groups * size].reshape(n_groups, size)
        start += n_groups * size
        blocks = squares[columns][..., None] if size == 1 else products.blocks(columns)
        blocks = blocks - np.einsum("cga,cgb->gab", overlap[:, columns], slopes[:, columns])
        # In a group as large as the data, such directions are an accident of the sample.
        is_whole = is_random[columns[:, :1]] | (size >= count)
        floor = np.where(is_whole, -np.inf, squares[columns].max(1, keepdims=True))
        if known_roots is not None:
            root = np.asarray(known_roots[b])
            blocks, floor = root.mT @ blocks @ root, floor * (root**2).sum(2).mean(1, keepdims=True)
        values, vectors = _visible_axes(blocks, floor)
        kept = _break_ties(values, vectors) if orthogonal_groups else vectors @ vectors.mT
        within.append(kept if known_roots is None else root @ kept)

    picks = sparse.eye_array(n_features, format="csc")[:, layout.column_order]
    explained = sparse.csr_array(axes @ slopes[:, layout.order])
    tie = duplicates.tie()[layout.order][:, layout.order]
    residual = (picks[:, :n_shrunk] - picks[:, n_shrunk:] @ explained) @ tie
    separated = sparse.hstack([residual, picks[:, n_shrunk:]])
    return sparse.csr_array(separated @ block_diagonal([*within, axes[None]])), norms
