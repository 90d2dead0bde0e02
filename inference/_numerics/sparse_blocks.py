"""Sparse matrices: block-diagonal ones, and products with those that are nearly diagonal."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from ...models._arrays import Array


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
