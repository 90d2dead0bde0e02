"""This module reads the shapes, names and columns of the user's arrays and data frames.

Where a function takes a ``name``, that is what an error message calls the table, such as "X".
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from ...models._structure import has_labels
from ..checks import listed, warn

# An array, a sparse matrix, a pandas or Polars frame or series, or a Dask collection.
type Table = Any
# One entry of a table: a number, a text or a Boolean.
type Value = Any
type Matrix = np.ndarray | sparse.csr_array

# These are NumPy's codes for Booleans, signed and unsigned integers, and floats.
_REAL_KINDS = "biuf"
# These are its codes for objects and strings.
_TEXT_KINDS = "OU"
# These are its codes for complex numbers, durations and dates.
_UNSUPPORTED_KINDS = "cmM"


def days_of(column: Table) -> Table:
    """Convert dates to a series of days since 1970, or durations to one of days."""
    import pandas as pd

    times = pd.Series(column)
    if times.dtype.kind == "M":
        times = pd.to_datetime(times, utc=True) - pd.Timestamp(0, tz="UTC")
    return times / pd.Timedelta(days=1)


def level_name(value: Value) -> str:
    """Give the text that names a level of a category. The values 2 and 2.0 have the same name."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)


def is_frame(table: Table) -> bool:
    """Say whether this is a data frame, without computing the shape of a lazy one."""
    return hasattr(table, "columns") and hasattr(type(table), "shape")


def is_pandas(table: Table) -> bool:
    """Say whether this is a frame or a series that is indexed as those of pandas are."""
    return hasattr(table, "iloc")


def is_dask(table: Table) -> bool:
    """Say whether this is a Dask array, frame or series."""
    return hasattr(table, "to_delayed")


def is_real_type(dtype: Any) -> bool:
    """Say whether a data type holds real numbers or Booleans."""
    return dtype.kind in _REAL_KINDS


def is_text_type(dtype: Any) -> bool:
    """Say whether a data type can hold text."""
    return dtype.kind in _TEXT_KINDS


def _is_real_array(table: Table) -> bool:
    return isinstance(table, np.ndarray) and is_real_type(table.dtype)


def _is_arrow_text(dtype: Any) -> bool:
    return hasattr(dtype, "pyarrow_dtype") and is_text_type(dtype)


def _without_arrow_text(table: Table) -> Table:
    """Convert Arrow's strings and dictionaries to the text and categories of pandas."""
    if table.ndim == 2:
        has_arrow_text = any(_is_arrow_text(dtype) for dtype in table.dtypes)
        return table.apply(_without_arrow_text) if has_arrow_text else table
    if not _is_arrow_text(table.dtype):
        return table
    converted = table.array.__arrow_array__().to_pandas()
    return converted.set_axis(table.index).rename(table.name)


def as_table(table: Table, name: str) -> Table:
    """Convert a table to pandas, a CSR array or a NumPy array, sharing its memory if possible."""
    if sparse.issparse(table):
        return sparse.csr_array(table)
    if is_dask(table):
        table = table.compute()
    if hasattr(table, "dims"):  # It is from xarray.
        table = table.to_numpy()
    if hasattr(type(table), "to_pandas"):
        table = table.to_pandas()
    if hasattr(table, "as_ordered"):  # It is a pandas Categorical, whose order an array would lose.
        import pandas as pd

        table = pd.Series(table)

    if is_pandas(table):
        return _without_arrow_text(table)
    if np.ma.isMaskedArray(table):
        return np.ma.filled(table.astype(float), np.nan)
    try:
        return np.asarray(table)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None


def _has_column_names(table: Table) -> bool:
    if not is_frame(table):
        return False
    is_unnamed_series = table.shape[1] == 1 and table.columns[0] is None
    return not is_unnamed_series


def column_names(table: Table, name: str) -> tuple[tuple[str, ...], bool]:
    """Give the names of the columns, and say whether the user gave them.

    The columns of an unnamed X are called x0, x1 and so on.
    """
    if not _has_column_names(table):
        return tuple(f"{name.lower()}{j}" for j in range(table.shape[1])), False
    names = tuple(map(str, table.columns))
    if len(set(names)) < len(names):
        repeated = {column for column in names if names.count(column) > 1}
        raise ValueError(f"{name} has more than one column named {listed(sorted(repeated))}.")
    return names, True


def feature_table(X: Table) -> Table:
    """Convert X as ``as_table`` does, and check that it has rows and columns for axes."""
    X = as_table(X, "X")
    if X.ndim != 2 or X.shape[1] == 0:
        raise ValueError(f"X must be two-dimensional, rows × features; got shape {X.shape}.")
    return X


def target_table(Y: Table) -> tuple[Table, bool]:
    """Convert Y to a dense table with two dimensions, and say whether it was given as a vector."""
    if Y is None:
        raise ValueError("Y is missing: give one column of targets per task.")
    Y = as_table(Y, "Y")
    if sparse.issparse(Y):
        Y = Y.toarray()

    if Y.ndim == 1 and is_pandas(Y):
        name = None if Y.name == "" else Y.name  # Polars calls an unnamed series "".
        return Y.to_frame().set_axis([name], axis=1), True
    if Y.ndim == 1:
        return Y[:, None], True
    if Y.ndim != 2 or Y.shape[1] == 0:
        raise ValueError(f"Y must be a vector or rows × tasks; got shape {Y.shape}.")
    return Y, False


def count_tasks(Y: Table) -> int:
    """Count the columns of Y. A vector has one."""
    table, _ = target_table(Y)
    return table.shape[1]


def column_at(table: Table, position: int) -> Table:
    """Take one column, as a series from a frame, and otherwise as a dense vector."""
    if sparse.issparse(table):
        return dense_floats(table[:, [position]])[:, 0]
    return table.iloc[:, position] if is_frame(table) else table[:, position]


def is_missing(column: Table) -> np.ndarray:
    """Say which values are missing. A numeric array does not need pandas to be imported."""
    if _is_real_array(column):
        return np.isnan(column)
    import pandas as pd

    return np.asarray(pd.isna(column))


def as_floats(column: Table, name: str) -> np.ndarray:
    """Convert a column to floats, with NaN for each missing value."""
    if column.dtype.kind in _UNSUPPORTED_KINDS:
        raise ValueError(f"{name} has type {column.dtype}; convert it to real numbers.")
    if _is_real_array(column):
        values = column.astype(float)
        # R's NA is a signalling NaN, which would give warnings in arithmetic.
        values[np.isnan(values)] = np.nan
        return values

    is_observed = ~is_missing(column)
    values = np.full(column.shape, np.nan)
    try:
        values[is_observed] = np.asarray(column[is_observed]).astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers: {error}") from None
    return values


def distinct_values(column: Table) -> list[Value]:
    """List the distinct observed values of a column, as Python's numbers and strings."""
    values = np.asarray(column[~is_missing(column)])
    if values.dtype != object:
        return np.unique(values).tolist()
    return [
        value.item() if isinstance(value, np.generic) else value for value in dict.fromkeys(values)
    ]


def match_columns(table: Table, fitted_columns: Sequence[str], are_named: bool, name: str) -> Table:
    """Take the columns that a fit used, in its order.

    They are matched by name if the fit's columns ``are_named`` and so are the table's. Otherwise
    they are matched by position.
    """
    if are_named and _has_column_names(table):
        given_columns, _ = column_names(table, name)
        positions = {column: j for j, column in enumerate(given_columns)}
        absent = [column for column in fitted_columns if column not in positions]
        if absent:
            raise ValueError(f"{name} lacks the column {listed(absent)}, used in the fit.")
        return table.iloc[:, [positions[column] for column in fitted_columns]]
    if table.shape[1] != len(fitted_columns):
        raise ValueError(
            f"{name} has {table.shape[1]} columns, but the fit had {len(fitted_columns)}."
        )
    return table


def dense_floats(matrix: Matrix) -> np.ndarray:
    """Convert a matrix to dense floats in row-major order, so frames and arrays round alike."""
    dense = matrix if isinstance(matrix, np.ndarray) else matrix.toarray()
    return np.ascontiguousarray(dense, float)


def check_rows(X: Table, table: Table, name: str) -> None:
    """Check that pandas' row labels allow X and another table to be paired by position."""
    if not (is_pandas(X) and is_pandas(table)) or len(X) != len(table):
        return
    if X.index.equals(table.index):
        return
    remedy = f"pass {name}.to_numpy() to pair them by position."
    if X.index.isin(table.index).all() and table.index.isin(X.index).all():
        raise ValueError(
            f"X and {name} have the same row labels in another order. Pass {name}.loc[X.index] to "
            f"pair the rows by label, or {remedy}"
        )
    if has_labels(X) and has_labels(table):
        warn(
            f"X and {name} have different row labels, and were paired by position. "
            f"To confirm that, {remedy}"
        )
