"""This module handles features that are too many to hold at once, such as a genome's variants.

They are read one *block* of adjacent columns at a time.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from ..memory import require_memory
from ..progress import progress_bar
from .dask_fold import fold_on_dask
from .tables import Table, is_dask

# A block holds about this many values, which bounds the memory that it needs.
_VALUES_PER_BLOCK = 2**22
# However many rows there are, a block has this many columns, so that its products are efficient.
_MIN_BLOCK_WIDTH = 2048
# The width of a block is rounded down to a multiple of this.
_BLOCK_WIDTH_MULTIPLE = 256


def column_blocks(n_rows: int, n_columns: int) -> list[slice]:
    """Cut the columns into blocks.

    The blocks do not depend on how the matrix is stored, and so neither does a fit.
    """
    n_multiples = _VALUES_PER_BLOCK // n_rows // _BLOCK_WIDTH_MULTIPLE
    width = max(n_multiples * _BLOCK_WIDTH_MULTIPLE, _MIN_BLOCK_WIDTH)
    return [slice(start, min(start + width, n_columns)) for start in range(0, n_columns, width)]


@dataclasses.dataclass(frozen=True, eq=False)
class Blocks:
    """This is a matrix that is read only where it is sliced, followed by a frame of more columns.

    It can stand for a data frame wherever features are taken.
    """

    matrix: Any  # an array in memory, in a mapped file or on Dask, or anything sliced like one
    names: tuple[str, ...]  # of the matrix's columns
    frame: Table  # its index names the rows

    ndim = 2

    @property
    def columns(self) -> list[str]:
        return [*self.names, *self.frame.columns]

    @property
    def index(self) -> Table:
        return self.frame.index

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.frame), len(self.names) + self.frame.shape[1]

    def __len__(self) -> int:
        return len(self.frame)

    def __getitem__(self, key: Any) -> Any:
        """Take a column of the frame if the key is a name, and otherwise index as an array does."""
        if isinstance(key, str):
            return self.frame[key]
        rows, columns = key if isinstance(key, tuple) else (key, ...)
        if columns is not ... and not (isinstance(columns, slice) and columns == slice(None)):
            return self[rows].to_pandas().iloc[:, columns]
        return Blocks(self.matrix[rows], self.names, self.frame.iloc[rows])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.to_pandas(), dtype)

    def on_dask(self) -> "Blocks":
        """Make the matrix a Dask array, in which each task is sent the reader of just one block."""
        import dask.array

        lazy_blocks = []
        for columns in column_blocks(*self.matrix.shape):
            block = self.matrix.take_columns(columns)
            values = dask.delayed(np.asarray)(dask.delayed(block, traverse=False))
            lazy_blocks.append(dask.array.from_delayed(values, block.shape, block.dtype))
        return dataclasses.replace(self, matrix=dask.array.hstack(lazy_blocks))

    def to_pandas(self) -> Table:
        """Read all the columns into one frame."""
        import pandas as pd

        n_values = np.prod(self.shape, dtype=float)
        require_memory(2 * n_values, f"Reading all {len(self.names):,} columns")
        matrix = pd.DataFrame(np.asarray(self.matrix), self.index, self.names, copy=False)
        return pd.concat([matrix, self.frame], axis=1)


@dataclasses.dataclass(frozen=True, eq=False)
class EncodedBlocks:
    """This is a ``Blocks`` whose frame has been encoded as numbers."""

    matrix: Any
    frame_features: np.ndarray  # the frame's features, which follow the matrix's columns

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape[0], self.matrix.shape[1] + self.frame_features.shape[1]

    def __getitem__(self, rows: slice) -> np.ndarray:
        """Read all the features of some rows."""
        return np.hstack([_as_array(self.matrix[rows]), self.frame_features[rows]], dtype=float)

    def take_rows(self, is_kept: np.ndarray) -> "EncodedBlocks":
        """Keep some of the rows, without reading them."""
        return EncodedBlocks(self.matrix[is_kept], self.frame_features[is_kept])

    def toarray(self) -> np.ndarray:
        """Read all the features of all the rows."""
        n_values = np.prod(self.shape, dtype=float)
        require_memory(4 * n_values, "Reading all rows at once")
        return self[:]

    def take(self, columns: np.ndarray) -> np.ndarray:
        """Read these columns as float64, and return them in the given order."""
        matrix_width = self.matrix.shape[1]
        n_from_matrix = np.count_nonzero(columns < matrix_width)
        # These are positions in ``columns``, sorted so that the matrix is read from left to right.
        from_matrix, from_frame = np.split(np.argsort(columns), [n_from_matrix])

        values = np.empty((self.shape[0], len(columns)))
        values[:, from_frame] = self.frame_features[:, columns[from_frame] - matrix_width]
        if n_from_matrix:
            values[:, from_matrix] = _as_array(self.matrix[:, columns[from_matrix]])
        return values

    def sweep[T](
        self, function: Callable[[slice, np.ndarray], tuple[Any, T]], label: str | None
    ) -> tuple[Any, list[T]]:
        """Call ``function(columns, values)`` on each block of the matrix.

        The function may overwrite the values, and returns two results. This returns the sum of its
        first results and the list of its second. On Dask, the workers make the calls. Otherwise a
        progress bar shows the ``label``.
        """
        blocks = column_blocks(*self.matrix.shape)
        apply_to_block = functools.partial(_apply_to_block, function)
        if is_dask(self.matrix):
            arguments = [(columns, self.matrix[:, columns]) for columns in blocks]
            return fold_on_dask(apply_to_block, _combine_results, arguments)

        results: tuple[Any, list[T]] = (0, [])
        with progress_bar(label, len(blocks)) as bar:
            for columns in blocks:
                block_results = apply_to_block(columns, self.matrix[:, columns])
                results = _combine_results(results, block_results)
                del block_results  # It may be large, so free it before the next block is read.
                bar.update()
        return results


def _as_array(block: Any) -> np.ndarray:
    return block.toarray() if sparse.issparse(block) else np.asarray(block)


def _apply_to_block(function: Callable[..., Any], columns: slice, block: Any) -> tuple[Any, list]:
    """Call the function on a copy of the block in single precision.

    That holds a genotype exactly, and any other value to seven digits.
    """
    values = np.array(_as_array(block), np.float32, order="F")
    summand, item = function(columns, values)
    return summand, [item]


def _combine_results(earlier: tuple[Any, list], later: tuple[Any, list]) -> tuple[Any, list]:
    """Add the sums of two runs of blocks, and join their lists."""
    earlier_sum, earlier_items = earlier
    later_sum, later_items = later
    return earlier_sum + later_sum, earlier_items + later_items
