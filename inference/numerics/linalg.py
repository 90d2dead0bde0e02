"""This module has linear algebra for rows with missing values, and for block-diagonal matrices."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse

from ...models._arrays import Array, Blocks

# Rows are handled in batches whose inverses have about this many elements in all, to bound memory.
_MAX_BATCH_ELEMENTS = 2**22


def _block_inverses(
    matrix: np.ndarray, mask: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Invert, for each row of the mask, the block of the matrix on the columns that the row marks.

    Rows that mark the same number of columns, m, are handled in batches. Each batch yields the
    rows' indices, (n,), their marked columns, (n, m), and their inverses, (n, m, m). Rows of a
    batch that mark the same columns share one inversion.
    """
    block_sizes = mask.sum(1)
    for size in np.unique(block_sizes[block_sizes > 0]):
        rows_of_size = np.flatnonzero(block_sizes == size)
        n_elements = len(rows_of_size) * size**2
        n_batches = min(len(rows_of_size), 1 + n_elements // _MAX_BATCH_ELEMENTS)
        for rows in np.array_split(rows_of_size, n_batches):
            columns = np.nonzero(mask[rows])[1].reshape(len(rows), size)
            patterns, pattern_of_row = np.unique(columns, axis=0, return_inverse=True)
            inverses = np.linalg.inv(matrix[patterns[:, :, None], patterns[:, None, :]])
            yield rows, columns, inverses[pattern_of_row]


def _solve_blocks(
    matrix: np.ndarray, mask: np.ndarray, values: np.ndarray, sample_weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return B_n·values_n for each row n, and the sum of the B_n weighted by the sample weights.

    B_n is the inverse of the block of the matrix that row n of the mask marks, padded with zeros.
    """
    solved = np.zeros_like(values)
    flat_sum = np.zeros(matrix.size)
    for rows, columns, inverses in _block_inverses(matrix, mask):
        entries = (rows[:, None], columns)
        solved[entries] = np.einsum("nab,nb->na", inverses, values[entries])
        flat_indices = columns[:, :, None] * len(matrix) + columns[:, None, :]
        weighted_inverses = inverses * sample_weights[rows, None, None]
        flat_sum += np.bincount(flat_indices.ravel(), weighted_inverses.ravel(), matrix.size)
    return solved, flat_sum.reshape(matrix.shape)


def solve_observed(
    covariance: np.ndarray, values: np.ndarray, sample_weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Multiply each row by the precision of its observed entries, and sum those precisions.

    ``values`` is N×P, with NaN where a value is missing. Λ_n is the inverse of the block of the
    covariance on the observed entries of row n, padded with zeros. The results are Λ_n·values_n,
    N×P, and the sum of the Λ_n weighted by the sample weights, P×P.

    A row that is mostly missing inverts its observed block. Any other row inverts the smaller block
    of its missing entries m, in the inverse Λ of the whole covariance:

        Λ_n = Λ − Λ[:, m] Λ[m, m]⁻¹ Λ[m, :]
    """
    is_missing = np.isnan(values)
    is_observed = ~is_missing
    values = np.nan_to_num(values)
    is_diagonal = not np.triu(covariance, 1).any()
    if is_diagonal:
        variances = np.diag(covariance)
        return values / variances, np.diag(sample_weights @ is_observed / variances)

    is_mostly_missing = (2 * is_missing.sum(1) > len(covariance))[:, None]
    solved_directly, precision_sum = _solve_blocks(
        covariance, is_observed & is_mostly_missing, values, sample_weights
    )

    is_mostly_observed = ~is_mostly_missing
    precision = np.linalg.inv(covariance)
    solved_as_if_complete = np.where(is_mostly_missing, 0, values) @ precision
    corrections, correction_sum = _solve_blocks(
        precision, is_missing & is_mostly_observed, solved_as_if_complete, sample_weights
    )
    n_mostly_observed = sample_weights @ is_mostly_observed
    precision_sum += n_mostly_observed * precision - precision @ correction_sum @ precision

    solved = solved_directly + solved_as_if_complete - corrections @ precision
    return np.where(is_missing, 0, solved), precision_sum


def block_diagonal(blocks: Sequence[Array]) -> sparse.csr_array:
    """Assemble one sparse block-diagonal matrix from arrays that are each (groups, size, size)."""
    matrices = []
    for batch in blocks:
        if not batch.size:
            continue
        n_groups, size, _ = batch.shape
        block_columns = np.arange(n_groups)
        row_starts = np.arange(n_groups + 1)
        shape = (n_groups * size, n_groups * size)
        matrices.append(sparse.bsr_array((batch, block_columns, row_starts), shape=shape))
    return sparse.block_diag(matrices, format="csr")


def blocks_of(matrix: sparse.sparray, shapes: Sequence[tuple[int, int]]) -> Blocks:
    """Extract the diagonal blocks of a sparse matrix. This reverses ``block_diagonal``.

    Each (groups, size) of ``shapes`` gives one array, (groups, size, size).
    """
    matrix = sparse.csr_array(matrix)
    blocks = []
    start = 0
    for n_groups, size in shapes:
        indices = start + np.arange(n_groups * size).reshape(n_groups, size)
        rows, columns = np.broadcast_arrays(indices[:, :, None], indices[:, None, :])
        blocks.append(matrix[rows.ravel(), columns.ravel()].reshape(rows.shape))
        start += indices.size
    return tuple(blocks)


def times_sparse(dense: np.ndarray, matrix: sparse.sparray) -> np.ndarray:
    """Return dense·matrix. If the matrix is the identity, this is ``dense`` itself, not a copy.

    SciPy's product transposes the dense array and then the result, which is slow. A column of the
    matrix with a single entry only picks and scales a column of ``dense``. If most columns are of
    that sort, they are handled so, and SciPy multiplies only the remaining, general columns.
    """
    matrix = sparse.csc_array(matrix)
    entries_per_column = np.diff(matrix.indptr)
    general_columns = np.flatnonzero(entries_per_column != 1)
    if 2 * len(general_columns) >= matrix.shape[1]:
        return np.ascontiguousarray(dense @ matrix)

    # An empty column gets an arbitrary entry here. It is general, and so is overwritten below.
    first_entries = np.minimum(matrix.indptr[:-1], matrix.nnz - 1)
    source_columns = matrix.indices[first_entries]
    factors = matrix.data[first_entries]
    is_identity = (
        len(general_columns) == 0
        and np.array_equal(source_columns, range(dense.shape[1]))
        and (factors == 1).all()
    )
    if is_identity:
        return dense

    product = dense.take(source_columns, axis=1)
    product *= factors
    general_matrix = matrix[:, general_columns]
    nonzero_rows = np.unique(general_matrix.indices)
    product[:, general_columns] = dense[:, nonzero_rows] @ general_matrix[nonzero_rows]
    return product
