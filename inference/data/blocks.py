"""Features that are too many to hold at once, and are read some columns at a time."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from ..memory import require_memory
from ..progress import progress_bar
from .tables import Table, fold_on_dask, is_dask

_BLOCK_CELLS, _FEWEST_COLUMNS, _MULTIPLE = 2**22, 2048, 256


def column_blocks(n_rows: int, n_columns: int) -> list[slice]:
    """They do not depend on how the matrix is stored, and so neither does a fit."""
    step = max(_BLOCK_CELLS // n_rows // _MULTIPLE * _MULTIPLE, _FEWEST_COLUMNS)
    return [slice(start, min(start + step, n_columns)) for start in range(0, n_columns, step)]


@dataclasses.dataclass(frozen=True, eq=False)
class Blocks:
    """A matrix that is read only where it is sliced, and a frame of further columns after it.

    It stands for a data frame wherever features are taken.
    """

    matrix: Any  # an array, in memory, mapped or on Dask, or the like
    names: tuple[str, ...]  # of its columns
    frame: Table  # its index names the rows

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
        """A column of the frame, by its name, or else some rows."""
        if isinstance(key, str):
            return self.frame[key]
        return Blocks(self.matrix[key], self.names, self.frame.iloc[key])

    def on_dask(self) -> "Blocks":
        """Each task gets the part of the matrix that reads its own columns."""
        import dask.array

        pieces = [
            dask.array.from_delayed(
                dask.delayed(np.asarray)(dask.delayed(part, traverse=False)), part.shape, part.dtype
            )
            for part in map(self.matrix.of_columns, column_blocks(*self.matrix.shape))
        ]
        return dataclasses.replace(self, matrix=dask.array.hstack(pieces))

    def to_pandas(self) -> Table:
        import pandas as pd

        require_memory(
            2 * np.prod(self.shape, dtype=float), f"Reading all {len(self.names):,} columns"
        )
        matrix = pd.DataFrame(np.asarray(self.matrix), self.index, self.names, copy=False)
        return pd.concat([matrix, self.frame], axis=1)


@dataclasses.dataclass(frozen=True, eq=False)
class EncodedBlocks:
    """The same with the frame as numbers."""

    matrix: Any
    further: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape[0], self.matrix.shape[1] + self.further.shape[1]

    def __getitem__(self, rows: slice) -> np.ndarray:
        return np.hstack([_as_array(self.matrix[rows]), self.further[rows]], dtype=float)

    def take_rows(self, is_kept: np.ndarray) -> "EncodedBlocks":
        return EncodedBlocks(self.matrix[is_kept], self.further[is_kept])

    def toarray(self) -> np.ndarray:
        require_memory(4 * np.prod(self.shape, dtype=float), "Reading all rows at once")
        return self[:]

    def take(self, columns: np.ndarray) -> np.ndarray:
        """In float64, and in this order."""
        order, n_read = np.argsort(columns), self.matrix.shape[1]
        read, rest = np.split(columns[order], [np.count_nonzero(columns < n_read)])
        found = np.empty((self.shape[0], len(columns)))
        found[:, order[len(read) :]] = self.further[:, rest - n_read]
        if len(read):
            found[:, order[: len(read)]] = _as_array(self.matrix[:, read])
        return found

    def sweep[T](
        self, function: Callable[[slice, np.ndarray], tuple[Any, T]], label: str | None
    ) -> tuple[Any, list[T]]:
        """Call the function on each block's columns and its own copy of their values. Returns the
        sum of its first results, and the list of its second. On Dask the workers do that.
        """
        slices, of_block = column_blocks(*self.matrix.shape), functools.partial(_of_block, function)
        if is_dask(self.matrix):
            return fold_on_dask(of_block, _joined, [(own, self.matrix[:, own]) for own in slices])
        with progress_bar(label, len(slices)) as bar:
            found: tuple[Any, list[T]] = 0, []
            for own in slices:
                found = _joined(found, of_block(own, self.matrix[:, own]))
                bar.update()
        return found


def _as_array(block: Any) -> np.ndarray:
    return block.toarray() if sparse.issparse(block) else np.asarray(block)


def _of_block(function: Callable[..., Any], columns: slice, block: Any) -> tuple[Any, list]:
    """Single precision holds a genotype exactly, and any other value to seven digits."""
    summed, listed = function(columns, np.array(_as_array(block), np.float32, order="F"))
    return summed, [listed]


def _joined(first: tuple[Any, list], second: tuple[Any, list]) -> tuple[Any, list]:
    return first[0] + second[0], first[1] + second[1]
