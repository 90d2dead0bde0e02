"""This module finds equal rows by hashing the bytes of their values."""

import numpy as np
from scipy import sparse

from .blocks import EncodedBlocks
from .tables import Matrix

# Most rows differ in their first few columns, so the first block of columns is narrow.
_FIRST_BLOCK_WIDTH = 32
# Each later block is this many times as wide, so that equal rows are read in a few steps.
_BLOCK_GROWTH = 4
# The blocks stop growing at this many values, which bounds the memory that they need.
_MAX_BLOCK_VALUES = 2**22
# Dense rows are hashed in pieces of about this many values, which stay in the processor's cache.
# They are also under 128 KiB, beyond which a Dask worker asks the system for each new array.
_VALUES_PER_PIECE = 15_000


def _hash_values(values: np.ndarray) -> np.ndarray:
    """Hash each value. Zero of either sign gives zero, and every NaN gives one result."""
    import pandas as pd

    canonical = np.add(values, 0.0, dtype=float)  # Adding zero turns −0.0 into 0.0.
    canonical[np.isnan(canonical)] = np.nan
    return pd.util.hash_array(canonical.ravel()).reshape(canonical.shape)


def hash_rows(values: Matrix, first_column: int = 0) -> np.ndarray:
    """Give each row a 64-bit hash, which is the same whether the matrix is dense or sparse.

    The hashes of blocks of columns add up to the hash of the whole row, if each block states the
    position of its ``first_column``.
    """
    positions = first_column + 1 + np.arange(values.shape[1])
    # An odd multiplier loses no bits of the hash that it multiplies.
    multipliers = _hash_values(positions) | np.uint64(1)
    if not sparse.issparse(values):
        dense = np.asarray(values)
        pieces = np.array_split(dense, 1 + min(dense.size // _VALUES_PER_PIECE, len(dense)))
        return np.concatenate([_hash_values(piece) @ multipliers for piece in pieces])

    rows = sparse.csr_array(values, copy=True)
    rows.sum_duplicates()
    terms = _hash_values(rows.data) * multipliers[rows.indices]
    running_sums = np.cumulative_sum(terms, include_initial=True)
    return np.diff(running_sums[rows.indptr])


def take_block(values: Matrix | EncodedBlocks, rows: np.ndarray, columns: slice) -> Matrix:
    """Take some rows of some adjacent columns."""
    if isinstance(values, EncodedBlocks):
        positions = np.arange(*columns.indices(values.shape[1]))
        return values.take(positions)[rows]
    return values[:, columns][rows]


def label_equal_rows(values: Matrix | EncodedBlocks) -> np.ndarray:
    """Number the distinct rows in the order in which they first appear, and label each row.

    A row is read only until its columns so far differ from those of every other row.
    """
    import pandas as pd

    n_rows, n_columns = values.shape
    hashes = np.zeros(n_rows, np.uint64)
    tied_rows = np.arange(n_rows)
    start = 0
    width = n_columns if sparse.issparse(values) else _FIRST_BLOCK_WIDTH
    while start < n_columns and len(tied_rows):
        block = take_block(values, tied_rows, slice(start, start + width))
        hashes[tied_rows] += hash_rows(block, first_column=start)
        is_still_tied = pd.Index(hashes[tied_rows]).duplicated(keep=False)
        tied_rows = tied_rows[is_still_tied]

        start += width
        max_width = max(_MAX_BLOCK_VALUES // n_rows, _FIRST_BLOCK_WIDTH)
        width = min(_BLOCK_GROWTH * width, max_width)
    labels, _ = pd.factorize(hashes)
    return labels
