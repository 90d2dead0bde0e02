"""Linear algebra for rows with missing values, and for block-diagonal matrices."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse

from ...models._arrays import Array, Blocks

_BLOCK_CELLS = 2**22


def _block_inverses(
    matrix: np.ndarray, mask: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Rows of the mask that mark equally many columns, those columns, and the inverse of the
    matrix's block for each. Rows with one pattern share one inversion.
    """
    counts = mask.sum(1)
    for count in np.unique(counts[counts > 0]):
        alike = np.flatnonzero(counts == count)
        for rows in np.array_split(
            alike, min(len(alike), 1 + len(alike) * count**2 // _BLOCK_CELLS)
        ):
            columns = np.nonzero(mask[rows])[1].reshape(len(rows), count)
            distinct, which = np.unique(columns, axis=0, return_inverse=True)
            inverses = np.linalg.inv(matrix[distinct[:, :, None], distinct[:, None, :]])
            yield rows, columns, inverses[which]


def _solve_blocks(
    matrix: np.ndarray, mask: np.ndarray, values: np.ndarray, sample_weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """B_n·values_n and Σ_n B_n, where B_n is the inverse of row n's block, padded with zeros."""
    solved, total = np.zeros_like(values), np.zeros(matrix.size)
    for rows, columns, inverses in _block_inverses(matrix, mask):
        cells = rows[:, None], columns
        solved[cells] = np.einsum("nab,nb->na", inverses, values[cells])
        places = columns[:, :, None] * len(matrix) + columns[:, None, :]
        counted = inverses * sample_weights[rows, None, None]
        total += np.bincount(places.ravel(), counted.ravel(), matrix.size)
    return solved, total.reshape(matrix.shape)


def solve_observed(
    covariance: np.ndarray, values: np.ndarray, sample_weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Λ_n·values_n and Σ_n Λ_n, where Λ_n inverts the block of the entries that are not NaN.

    Whichever block is smaller is inverted: with Λ the whole inverse and m the missing entries,
    Λ_n = Λ − Λ[:, m] Λ[m, m]⁻¹ Λ[m, :].
    """
    is_missing, values = np.isnan(values), np.nan_to_num(values)
    if not np.triu(covariance, 1).any():
        variances = np.diag(covariance)
        return values / variances, np.diag(sample_weights @ ~is_missing / variances)
    is_sparse = (2 * is_missing.sum(1) > len(covariance))[:, None]
    direct, total = _solve_blocks(covariance, ~is_missing & is_sparse, values, sample_weights)
    precision = np.linalg.inv(covariance)
    whole = np.where(is_sparse, 0, values) @ precision
    lost, of_missing = _solve_blocks(precision, is_missing & ~is_sparse, whole, sample_weights)
    total += sample_weights @ ~is_sparse * precision - precision @ of_missing @ precision
    return np.where(is_missing, 0, direct + whole - lost @ precision), total


def block_diagonal(blocks: Sequence[Array]) -> sparse.csr_array:
    """One matrix from (groups, size, size) arrays."""
    parts = [
        sparse.bsr_array(
            (block, np.arange(len(block)), np.arange(len(block) + 1)),
            shape=(len(block) * block.shape[1],) * 2,
        )
        for block in blocks
        if block.size
    ]
    return sparse.block_diag(parts, format="csr")


def blocks_of(matrix: sparse.sparray, shapes: Sequence[tuple[int, int]]) -> Blocks:
    """The blocks on the diagonal, in buckets of these counts and sizes."""
    matrix, blocks, start = sparse.csr_array(matrix), [], 0
    for n_groups, size in shapes:
        places = start + np.arange(n_groups * size).reshape(n_groups, size)
        rows, columns = np.broadcast_arrays(places[:, :, None], places[:, None, :])
        blocks.append(matrix[rows.ravel(), columns.ravel()].reshape(rows.shape))
        start += places.size
    return tuple(blocks)


def times_sparse(dense: np.ndarray, matrix: sparse.sparray) -> np.ndarray:
    """dense·matrix, which is ``dense`` itself if the matrix is the identity.

    SciPy's product transposes both ways, so columns with one entry are gathered in its place.
    """
    matrix, n_columns = sparse.csc_array(matrix), matrix.shape[1]
    others = np.flatnonzero(np.diff(matrix.indptr) != 1)
    if 2 * len(others) >= n_columns:
        return np.ascontiguousarray(dense @ matrix)
    first = np.minimum(matrix.indptr[:-1], matrix.nnz - 1)
    sources, factors = matrix.indices[first], matrix.data[first]
    if not len(others) and np.array_equal(sources, range(dense.shape[1])) and (factors == 1).all():
        return dense
    product = dense.take(sources, axis=1)
    product *= factors
    used = np.unique((rest := matrix[:, others]).indices)
    product[:, others] = dense[:, used] @ rest[used]
    return product
