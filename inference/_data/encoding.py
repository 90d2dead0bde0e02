"""From the user's arrays and data frames to numbers: names, categories and labels."""

import dataclasses
import numbers
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from scipy import sparse

_KNOWN_PAIRS: list[tuple[Any, Any]] = [(0, 1), (-1, 1), ("no", "yes"), ("false", "true")]


def is_frame(table: Any) -> bool:
    return hasattr(table, "columns") and hasattr(table, "shape")


def is_dask(table: Any) -> bool:
    return hasattr(table, "__dask_graph__")


def as_table(table: Any, name: str) -> Any:
    """A pandas frame, a CSR array or a NumPy array, sharing the input's memory if it can."""
    if sparse.issparse(table):
        return sparse.csr_array(table)
    if is_dask(table):
        table = table.compute()
    if hasattr(type(table), "to_pandas"):
        table = table.to_pandas()
    if hasattr(table, "iloc"):
        return table
    if np.ma.isMaskedArray(table):
        return np.ma.filled(table.astype(float), np.nan)
    try:
        return np.asarray(table)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None


def listed(names: Iterable[Any], most: int = 5) -> str:
    """A few names for a message."""
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + rest


def level_name(value: Any) -> str:
    """A category as text, with 2 and 2.0 the same."""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def _names(table: Any, name: str) -> tuple[tuple[str, ...], bool]:
    if not is_frame(table):
        return tuple(f"{name.lower()}{j}" for j in range(table.shape[1])), False
    names = tuple(map(str, table.columns))
    if len(set(names)) < len(names):
        repeated = {column for column in names if names.count(column) > 1}
        raise ValueError(f"{name} has more than one column named {listed(sorted(repeated))}.")
    return names, True


def _feature_table(X: Any) -> Any:
    X = as_table(X, "X")
    if X.ndim != 2 or X.shape[1] == 0:
        raise ValueError(f"X must be two-dimensional, rows × features; got shape {X.shape}.")
    return X


def _target_table(Y: Any) -> tuple[Any, bool]:
    """Y with two dimensions, and whether it came with one."""
    if Y is None:
        raise ValueError("Y is missing: give one column of targets per task.")
    Y = as_table(Y, "Y")
    Y = Y.toarray() if sparse.issparse(Y) else Y
    if Y.ndim == 1:
        is_named = getattr(Y, "name", None) is not None
        return Y.to_frame() if is_named else np.asarray(Y)[:, None], True
    if Y.ndim != 2 or Y.shape[1] == 0:
        raise ValueError(f"Y must be a vector or rows × tasks; got shape {Y.shape}.")
    return Y, False


def count_tasks(Y: Any) -> int:
    return _target_table(Y)[0].shape[1]


def _column(table: Any, position: Any) -> Any:
    return table.iloc[:, position] if is_frame(table) else table[:, position]


def _is_missing(column: Any) -> np.ndarray:
    if isinstance(column, np.ndarray) and column.dtype.kind in "biuf":
        return column != column
    import pandas as pd

    return np.asarray(pd.isna(column))


def _floats(column: Any, place: str) -> np.ndarray:
    if column.dtype.kind in "cmM":
        raise ValueError(f"{place} has type {column.dtype}; convert it to real numbers.")
    present, values = ~_is_missing(column), np.full(column.shape, np.nan)
    try:
        values[present] = np.asarray(column[present]).astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{place} must hold numbers: {error}") from None
    return values


def _distinct(column: Any) -> list[Any]:
    values = np.asarray(column[~_is_missing(column)])
    if values.dtype == object:
        return [v.item() if isinstance(v, np.generic) else v for v in dict.fromkeys(values)]
    return np.unique(values).tolist()


def _levels(column: Any) -> tuple[str, ...] | None:
    """The levels of a categorical or text column; None for a numeric one."""
    if hasattr(column, "cat"):
        return tuple(map(level_name, column.cat.categories))
    if column.dtype.kind != "O":
        return None
    values = _distinct(column)
    words = [value for value in values if isinstance(value, str)]
    if words and len(words) < len(values):
        raise ValueError(f"Column {column.name!r} of X mixes numbers with text: {listed(words)}.")
    if len(words) > 20 and len(words) == column.count():
        raise ValueError(
            f"Column {column.name!r} of X has different text in every row, like an identifier. "
            "Drop it, or give it a categorical type to use it as a feature."
        )
    return tuple(sorted(words)) or None


def _labels(values: Iterable[Any], task: str) -> tuple[Any, ...]:
    distinct = list(dict.fromkeys(values))
    if any(isinstance(value, float) and np.isinf(value) for value in distinct):
        raise ValueError(f"Column {task!r} of Y holds infinity.")
    if len(distinct) > 2:
        kind = "continuous " if any(isinstance(v, float) and v % 1 for v in distinct) else ""
        raise ValueError(
            f"Only binary classification is supported. Labels must be binary, but column {task!r} "
            f"of Y has the {kind}values {listed(distinct)}."
        )
    return tuple(sorted(distinct, key=lambda v: (isinstance(v, str), v)))


def _seen_labels(column: Any, task: str) -> tuple[Any, ...]:
    if hasattr(column, "cat") and column.cat.ordered and len(column.cat.categories) == 2:
        return tuple(column.cat.categories.tolist())
    return _labels(_distinct(column), task)


def _by_name(table: Any, names: Sequence[str], is_named: bool, which: str) -> Any:
    """Match columns by name where both sides have names, and by position otherwise."""
    if is_named and is_frame(table):
        position = {name: j for j, name in enumerate(_names(table, which)[0])}
        if absent := [name for name in names if name not in position]:
            raise ValueError(f"{which} lacks the column {listed(absent)}, used in the fit.")
        return table.iloc[:, [position[name] for name in names]]
    if table.shape[1] != len(names):
        raise ValueError(f"{which} has {table.shape[1]} columns, but the fit had {len(names)}.")
    return table


@dataclasses.dataclass(frozen=True)
class Encoding:
    """How input columns become features and tasks.

    A category with two levels becomes one indicator, and one with more an indicator per level.
    ``labels`` holds the values seen in each probit task, the positive one last.
    """

    columns: tuple[str, ...]
    columns_named: bool
    levels: tuple[tuple[str, ...] | None, ...]
    tasks: tuple[str, ...]
    tasks_named: bool
    labels: tuple[tuple[Any, ...] | None, ...]
    vector_target: bool
    impute: bool

    @classmethod
    def learn(cls, X: Any, Y: Any, is_probit: np.ndarray, impute: bool = False) -> "Encoding":
        X, (Y, is_vector) = _feature_table(X), _target_table(Y)
        columns, columns_named = _names(X, "X")
        tasks, tasks_named = _names(Y, "Y")
        levels: list[tuple[str, ...] | None] = [None] * len(columns)
        if columns_named:
            for j in np.flatnonzero([dtype.kind == "O" for dtype in X.dtypes]):
                levels[j] = _levels(_column(X, j))
        labels = tuple(
            _seen_labels(_column(Y, p), task) if is_probit[p] else None
            for p, task in enumerate(tasks)
        )
        return cls(
            columns, columns_named, tuple(levels), tasks, tasks_named, labels, is_vector, impute
        )

    def merge(self, other: "Encoding") -> "Encoding":
        """The encoding that covers two partitions of one table."""
        levels = tuple(
            a if a == b else tuple(sorted({*(a or ()), *(b or ())}))
            for a, b in zip(self.levels, other.levels, strict=True)
        )
        labels = tuple(
            a if a == b else _labels((*(a or ()), *(b or ())), task)
            for a, b, task in zip(self.labels, other.labels, self.tasks, strict=True)
        )
        return dataclasses.replace(self, levels=levels, labels=labels)

    def _indicated(self) -> list[tuple[str, ...] | None]:
        return [levels[1:] if levels and len(levels) == 2 else levels for levels in self.levels]

    @property
    def features(self) -> tuple[str, ...]:
        return tuple(
            column if level is None else f"{column}={level}"
            for column, levels in zip(self.columns, self._indicated(), strict=True)
            for level in levels or [None]
        )

    @property
    def source(self) -> np.ndarray:
        """The input column of each feature."""
        widths = [len(levels) if levels else 1 for levels in self._indicated()]
        return np.repeat(np.arange(len(widths)), widths)

    @property
    def is_probit(self) -> np.ndarray:
        return np.array([labels is not None for labels in self.labels])

    def classes(self, task: Any) -> tuple[Any, Any]:
        """(negative, positive). A task that showed one value borrows the pair it belongs to."""
        seen: Any = self.labels[task] or (0,)
        if len(seen) == 2:
            return seen[0], seen[1]
        (value,) = seen
        for pair in [*(p for p in self.labels if p and len(p) == 2), *_KNOWN_PAIRS]:
            if value in pair:
                is_number = isinstance(value, numbers.Real)
                return (
                    (type(value)(pair[0]), type(value)(pair[1]))
                    if is_number
                    else (pair[0], pair[1])
                )
        return value, value

    def encode_features(self, X: Any) -> Any:
        """An N×D array, dense or sparse. NaN stands for a value to replace by the mean."""
        X = _by_name(_feature_table(X), self.columns, self.columns_named, "X")
        has_levels = any(self.levels)
        if has_levels and not is_frame(X):
            raise ValueError("The fit had categorical columns, so X must be a data frame.")
        if is_frame(X) and (has_levels or any(d.kind not in "biuf" for d in X.dtypes)):
            return np.column_stack([self._encode_column(X, j) for j in range(X.shape[1])])
        if is_frame(X):
            X = X.to_numpy(dtype=float, na_value=np.nan)
        elif X.dtype.kind not in "biuf":
            X = _floats(X, "X")
        values = X.data if sparse.issparse(X) else X
        if values.dtype.kind == "f" and not np.isfinite(values.sum(dtype=float)):
            for j, name in enumerate(self.columns):
                self._check_finite(X[:, [j]].toarray() if sparse.issparse(X) else X[:, j], name)
        return X

    def _check_finite(self, values: np.ndarray, column: str) -> None:
        bad = np.flatnonzero(np.isinf(values) if self.impute else ~np.isfinite(values))
        if len(bad):
            what = "infinity" if np.isinf(values[bad[0]]) else "NaN (a missing value)"
            raise ValueError(f"Column {column!r} of X holds {what} in row {bad[0]}.")

    def _encode_column(self, X: Any, position: int) -> np.ndarray:
        name, levels, column = self.columns[position], self.levels[position], _column(X, position)
        if not levels:
            values = _floats(column, f"Column {name!r} of X")
            self._check_finite(values, name)
            return values
        codes, distinct = column.factorize()
        self._check_finite(np.where(codes < 0, np.nan, 0.0), name)
        index = {level: i for i, level in enumerate(levels)}
        found = [level_name(value) for value in distinct]
        if unseen := [level for level in found if level not in index]:
            warnings.warn(
                f"Column {name!r} has the category {listed(unseen)}, unseen in the fit; "
                "those rows get the average effect of the column.",
                stacklevel=2,
            )
        codes = np.array([*(index.get(level, -1) for level in found), -1])[codes][:, None]
        indicators = np.where(codes < 0, np.nan, codes == np.arange(len(levels)))
        return indicators[:, 1:] if len(levels) == 2 else indicators

    def encode_targets(self, Y: Any) -> np.ndarray:
        """An N×P float array, with labels as 0 and 1 and NaN where a target is missing."""
        Y = _by_name(_target_table(Y)[0], self.tasks, self.tasks_named, "Y")
        encoded = np.empty(Y.shape, order="F")
        for p, task in enumerate(self.tasks):
            column, place = _column(Y, p), f"Column {task!r} of Y"
            if self.labels[p] is None:
                encoded[:, p] = _floats(column, place)
                if len(bad := np.flatnonzero(np.isinf(encoded[:, p]))):
                    raise ValueError(f"{place} holds infinity in row {bad[0]}.")
                continue
            negative, positive = self.classes(p)
            if unknown := [v for v in _distinct(column) if v not in (negative, positive)]:
                raise ValueError(
                    f"{place} has the label {listed(unknown)}; "
                    f"the fit knew {negative!r} and {positive!r}."
                )
            present = ~_is_missing(column)
            encoded[:, p] = np.nan
            encoded[present, p] = np.asarray(column[present]) == positive
        return encoded
