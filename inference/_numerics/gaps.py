"""A multivariate normal whose rows each lack some entries."""

from collections.abc import Iterator

import numpy as np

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
    matrix: np.ndarray, mask: np.ndarray, values: np.ndarray, frequencies: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """B_n·values_n and Σ_n B_n, where B_n is the inverse of row n's block, padded with zeros."""
    solved, total = np.zeros_like(values), np.zeros(matrix.size)
    for rows, columns, inverses in _block_inverses(matrix, mask):
        cells = rows[:, None], columns
        solved[cells] = np.einsum("nab,nb->na", inverses, values[cells])
        places = columns[:, :, None] * len(matrix) + columns[:, None, :]
        counted = inverses * frequencies[rows, None, None]
        total += np.bincount(places.ravel(), counted.ravel(), matrix.size)
    return solved, total.reshape(matrix.shape)


def solve_observed(
    covariance: np.ndarray, values: np.ndarray, frequencies: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Λ_n·values_n and Σ_n Λ_n, where Λ_n inverts the block of the entries that are not NaN.

    Whichever block is smaller is inverted: with Λ the whole inverse and m the missing entries,
    Λ_n = Λ − Λ[:, m] Λ[m, m]⁻¹ Λ[m, :].
    """
    is_missing, values = np.isnan(values), np.nan_to_num(values)
    if not np.triu(covariance, 1).any():
        variances = np.diag(covariance)
        return values / variances, np.diag(frequencies @ ~is_missing / variances)
    is_sparse = (2 * is_missing.sum(1) > len(covariance))[:, None]
    direct, total = _solve_blocks(covariance, ~is_missing & is_sparse, values, frequencies)
    precision = np.linalg.inv(covariance)
    whole = np.where(is_sparse, 0, values) @ precision
    lost, of_gaps = _solve_blocks(precision, is_missing & ~is_sparse, whole, frequencies)
    total += frequencies @ ~is_sparse * precision - precision @ of_gaps @ precision
    return np.where(is_missing, 0, direct + whole - lost @ precision), total
