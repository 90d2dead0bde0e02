"""The user's arrays and data frames: their shapes, names and columns."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from ...models._structure import has_labels
from ..checks import listed, warn

type Table = Any
"""An array, a sparse matrix, a pandas or Polars frame or series, or a Dask collection."""
type Value = Any
"""What a cell can hold: a number, a text or a boolean."""
type Matrix = np.ndarray | sparse.csr_array


def level_name(value: Value) -> str:
    """A category as text, with 2 and 2.0 the same."""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def is_frame(table: Table) -> bool:
    return hasattr(table, "columns") and hasattr(type(table), "shape")


def is_dask(table: Table) -> bool:
    return hasattr(table, "to_delayed")


def _is_arrow_text(dtype: Any) -> bool:
    return hasattr(dtype, "pyarrow_dtype") and dtype.kind in "OU"


def _without_arrow_text(table: Table) -> Table:
    """Arrow's strings and dictionaries as pandas' own text and categories."""
    if table.ndim == 2:
        return table.apply(_without_arrow_text) if any(map(_is_arrow_text, table.dtypes)) else table
    if not _is_arrow_text(table.dtype):
        return table
    return table.array.__arrow_array__().to_pandas().set_axis(table.index).rename(table.name)


def as_table(table: Table, name: str) -> Table:
    """A pandas frame, a CSR array or a NumPy array, sharing the input's memory if it can."""
    if sparse.issparse(table):
        return sparse.csr_array(table)
    if is_dask(table):
        table = table.compute()
    if hasattr(table, "dims"):  # xarray's
        table = table.to_numpy()
    if hasattr(type(table), "to_pandas"):
        table = table.to_pandas()
    if hasattr(table, "as_ordered"):  # pandas' Categorical, whose order an array would lose
        import pandas as pd

        table = pd.Series(table)
    if hasattr(table, "iloc"):
        return _without_arrow_text(table)
    if np.ma.isMaskedArray(table):
        return np.ma.filled(table.astype(float), np.nan)
    try:
        return np.asarray(table)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None


def _has_names(table: Table) -> bool:
    return is_frame(table) and not (table.shape[1] == 1 and table.columns[0] is None)


def column_names(table: Table, name: str) -> tuple[tuple[str, ...], bool]:
    if not _has_names(table):
        return tuple(f"{name.lower()}{j}" for j in range(table.shape[1])), False
    names = tuple(map(str, table.columns))
    if len(set(names)) < len(names):
        repeated = {column for column in names if names.count(column) > 1}
        raise ValueError(f"{name} has more than one column named {listed(sorted(repeated))}.")
    return names, True


def feature_table(X: Table) -> Table:
    X = as_table(X, "X")
    if X.ndim != 2 or X.shape[1] == 0:
        raise ValueError(f"X must be two-dimensional, rows × features; got shape {X.shape}.")
    return X


def target_table(Y: Table) -> tuple[Table, bool]:
    """Y with two dimensions, and whether it came with one."""
    if Y is None:
        raise ValueError("Y is missing: give one column of targets per task.")
    Y = as_table(Y, "Y")
    Y = Y.toarray() if sparse.issparse(Y) else Y
    if Y.ndim == 1:
        if not hasattr(Y, "iloc"):
            return Y[:, None], True
        return Y.to_frame().set_axis([None if Y.name == "" else Y.name], axis=1), True  # Polars' ""
    if Y.ndim != 2 or Y.shape[1] == 0:
        raise ValueError(f"Y must be a vector or rows × tasks; got shape {Y.shape}.")
    return Y, False


def count_tasks(Y: Table) -> int:
    return target_table(Y)[0].shape[1]


def column_at(table: Table, position: int) -> Table:
    if sparse.issparse(table):
        return dense_floats(table[:, [position]])[:, 0]
    return table.iloc[:, position] if is_frame(table) else table[:, position]


def is_missing(column: Table) -> np.ndarray:
    if isinstance(column, np.ndarray) and column.dtype.kind in "biuf":
        return column != column
    import pandas as pd

    return np.asarray(pd.isna(column))


def as_floats(column: Table, place: str) -> np.ndarray:
    if column.dtype.kind in "cmM":
        raise ValueError(f"{place} has type {column.dtype}; convert it to real numbers.")
    if isinstance(column, np.ndarray) and column.dtype.kind in "biuf":
        values = column.astype(float)
        values[np.isnan(values)] = np.nan  # R's NA would signal
        return values
    present, values = ~is_missing(column), np.full(column.shape, np.nan)
    try:
        values[present] = np.asarray(column[present]).astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{place} must hold numbers: {error}") from None
    return values


def distinct_values(column: Table) -> list[Value]:
    values = np.asarray(column[~is_missing(column)])
    if values.dtype == object:
        return [v.item() if isinstance(v, np.generic) else v for v in dict.fromkeys(values)]
    return np.unique(values).tolist()


def match_columns(table: Table, names: Sequence[str], is_named: bool, which: str) -> Table:
    """Match columns by name where both sides have names, and by position otherwise."""
    if is_named and _has_names(table):
        position = {name: j for j, name in enumerate(column_names(table, which)[0])}
        if absent := [name for name in names if name not in position]:
            raise ValueError(f"{which} lacks the column {listed(absent)}, used in the fit.")
        return table.iloc[:, [position[name] for name in names]]
    if table.shape[1] != len(names):
        raise ValueError(f"{which} has {table.shape[1]} columns, but the fit had {len(names)}.")
    return table


def dense_floats(matrix: Matrix) -> np.ndarray:
    """In one memory order, so that frames and arrays round alike."""
    return np.ascontiguousarray(
        matrix if isinstance(matrix, np.ndarray) else matrix.toarray(), float
    )


def check_rows(X: Table, other: Table, name: str) -> None:
    """Rows are paired by position, so pandas indexes must not say otherwise."""
    if not (hasattr(X, "iloc") and hasattr(other, "iloc")) or len(X) != len(other):
        return
    ours, theirs = X.index, other.index
    if ours.equals(theirs):
        return
    remedy = f"pass {name}.to_numpy() to pair them by position."
    if ours.isin(theirs).all() and theirs.isin(ours).all():
        raise ValueError(
            f"X and {name} have the same row labels in another order. Pass {name}.loc[X.index] to "
            f"pair the rows by label, or {remedy}"
        )
    if has_labels(X) and has_labels(other):
        warn(
            f"X and {name} have different row labels, and were paired by position. "
            f"To confirm that, {remedy}"
        )


def _as_list[T](function: Callable[..., T], *tables: Table) -> list[T]:
    return [function(*tables)]


def fold_on_dask[T](
    function: Callable[..., T], combine: Callable[[T, T], T], arguments: Sequence[tuple[Any, ...]]
) -> T:
    """Map and reduce in a fixed order, so that the result does not depend on the scheduler."""
    import dask.bag

    shared = dask.delayed(functools.partial(_as_list, function), traverse=False, pure=False)
    results = dask.bag.from_delayed([shared(*own) for own in arguments])
    # As a Delayed it runs on threads, where a Bag would start processes.
    return results.fold(combine, split_every=4).to_delayed().compute()
