"""The linear change of features that separates covariates and tidies each group."""

import numpy as np
from scipy import sparse

from ...models._blocks import Blocks
from ...models._layout import Layout
from .._numerics.sparse_blocks import block_diagonal
from .duplicates import Copies
from .products import Products

_NULL_EIGENVALUE = 1e-11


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
    copies: Copies,
) -> tuple[sparse.csr_array, np.ndarray]:
    """The sparse D×D map to internal columns, and the squared norms of the covariates there.

    Covariates are rotated to be orthogonal and regressed out of the other features, as centring
    does for the offset. Within a group, a direction that no row varies in, such as the sum of a
    category's indicators, is dropped: the data say nothing of it, and it would only widen every
    interval. With ``orthogonal_groups`` each group is also rotated to its principal axes.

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
        floor = squares[columns].max(1, keepdims=True) if size < count else np.array(-np.inf)
        if known_roots is not None:
            root = np.asarray(known_roots[b])
            blocks, floor = root.mT @ blocks @ root, floor * (root**2).sum(2).mean(1, keepdims=True)
        values, vectors = _visible_axes(blocks, floor)
        kept = _break_ties(values, vectors) if orthogonal_groups else vectors @ vectors.mT
        within.append(kept if known_roots is None else root @ kept)

    picks = sparse.eye_array(n_features, format="csc")[:, layout.column_order]
    explained = sparse.csr_array(axes @ slopes[:, layout.order])
    tie = copies.tie()[layout.order][:, layout.order]
    residual = (picks[:, :n_shrunk] - picks[:, n_shrunk:] @ explained) @ tie
    separated = sparse.hstack([residual, picks[:, n_shrunk:]])
    return sparse.csr_array(separated @ block_diagonal([*within, axes[None]])), norms
