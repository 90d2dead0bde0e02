"""Sparse matrices: block-diagonal ones, and products with those that are nearly diagonal."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from ...models._arrays import Array
from ...models._blocks import Blocks

_MOST_TERMS = 2**26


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


def times_entries(dense: Array, rows: Array, columns: Array, values: Array) -> Array:
    """dense·matrix on JAX, for the square matrix with these entries."""
    import jax

    def of_row(row: Array) -> Array:
        return jax.ops.segment_sum(row[rows] * values, columns, len(row))

    return jax.lax.map(of_row, dense, batch_size=_MOST_TERMS // (len(values) + 1) + 1)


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
