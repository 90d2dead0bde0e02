"""From the user's columns to numbers: names, categories and labels."""

import dataclasses
import numbers
from collections.abc import Iterable

import numpy as np
from scipy import sparse

from .._helpers.checks import listed, warn
from .._helpers.memory import require_memory
from .tables import (
    Matrix,
    Table,
    Value,
    as_floats,
    column_at,
    column_names,
    distinct_values,
    feature_table,
    is_frame,
    is_missing,
    match_columns,
    target_table,
)

UNSEEN = np.inf
"""In the indicators of a level that the fit never saw. The user's own infinities are refused."""
_KNOWN_PAIRS: list[tuple[Value, Value]] = [(0, 1), (-1, 1), ("no", "yes"), ("false", "true")]


def level_name(value: Value) -> str:
    """A category as text, with 2 and 2.0 the same."""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def _levels(column: Table) -> tuple[str, ...] | None:
    """The levels of a categorical or text column; None for a numeric one."""
    if hasattr(column, "cat"):
        return tuple(map(level_name, column.cat.categories))
    if column.dtype.kind != "O":
        return None
    values = distinct_values(column)
    words = [value for value in values if isinstance(value, str)]
    if words and len(words) < len(values):
        raise ValueError(f"Column {column.name!r} of X mixes numbers with text: {listed(words)}.")
    if len(words) > 20 and len(words) == column.count():
        raise ValueError(
            f"Column {column.name!r} of X has different text in every row, like an identifier. "
            "Drop it, or give it a categorical type to use it as a feature."
        )
    return tuple(sorted(words)) or None


def _labels(values: Iterable[Value], task: str) -> tuple[Value, ...]:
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


def _seen_labels(column: Table, task: str) -> tuple[Value, ...]:
    seen = _labels(distinct_values(column), task)
    if not (hasattr(column, "cat") and column.cat.ordered):
        return seen
    declared = column.cat.categories.tolist()
    return tuple(label for label in declared if label in seen or len(declared) == 2)


@dataclasses.dataclass(frozen=True)
class Encoding:
    """How input columns become features and tasks.

    A category with two levels becomes one indicator, and one with more an indicator per level.
    ``labels`` holds the values seen in each task that is a label, the positive one last.
    """

    columns: tuple[str, ...]
    columns_named: bool
    levels: tuple[tuple[str, ...] | None, ...]
    tasks: tuple[str, ...]
    tasks_named: bool
    labels: tuple[tuple[Value, ...] | None, ...]
    vector_target: bool
    impute: bool

    @classmethod
    def learn(cls, X: Table, Y: Table, is_label: np.ndarray, impute: bool = False) -> "Encoding":
        X, (Y, is_vector) = feature_table(X), target_table(Y)
        columns, columns_named = column_names(X, "X")
        tasks, tasks_named = column_names(Y, "Y")
        levels: list[tuple[str, ...] | None] = [None] * len(columns)
        if columns_named:
            for j in np.flatnonzero([dtype.kind == "O" for dtype in X.dtypes]).tolist():
                levels[j] = _levels(column_at(X, j))
        labels = tuple(
            _seen_labels(column_at(Y, p), task) if is_label[p] else None
            for p, task in enumerate(tasks)
        )
        return cls(
            columns=columns,
            columns_named=columns_named,
            levels=tuple(levels),
            tasks=tasks,
            tasks_named=tasks_named,
            labels=labels,
            vector_target=is_vector,
            impute=impute,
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
    def column_of_feature(self) -> np.ndarray:
        widths = [len(levels) if levels else 1 for levels in self._indicated()]
        return np.repeat(np.arange(len(widths)), widths)

    def classes(self, task: int) -> tuple[Value, Value]:
        """(negative, positive). A task that showed one value borrows the pair it belongs to."""
        seen: tuple[Value, ...] = self.labels[task] or (0,)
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

    def encode_features(self, X: Table, training_means: np.ndarray | None = None) -> Matrix:
        """An N×D array, dense or sparse, with NaN for a gap and ``UNSEEN`` for a new level.

        With the features' ``training_means``, a level that had no training row is new too.
        """
        X = match_columns(feature_table(X), self.columns, self.columns_named, "X")
        has_levels = any(self.levels)
        if has_levels and not is_frame(X):
            raise ValueError("The fit had categorical columns, so X must be a data frame.")
        if is_frame(X) and (has_levels or any(d.kind not in "biuf" for d in X.dtypes)):
            column_of_feature = self.column_of_feature
            require_memory(
                2 * len(X) * len(column_of_feature),
                f"{len(column_of_feature):,} features and indicators",
            )
            means = (
                np.full(len(column_of_feature), 0.5) if training_means is None else training_means
            )
            by_column = np.split(means, np.flatnonzero(np.diff(column_of_feature)) + 1)
            return np.column_stack([self._encode_column(X, j, m) for j, m in enumerate(by_column)])
        if is_frame(X):
            X = X.to_numpy(dtype=float, na_value=np.nan)
        elif X.dtype.kind not in "biuf":
            X = as_floats(X, "X")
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

    def _encode_column(self, X: Table, position: int, shares: np.ndarray) -> np.ndarray:
        name, levels, column = self.columns[position], self.levels[position], column_at(X, position)
        if not levels:
            values = as_floats(column, f"Column {name!r} of X")
            self._check_finite(values, name)
            return values
        codes, distinct = column.factorize()
        self._check_finite(np.where(codes < 0, np.nan, 0.0), name)
        shares = np.append(1 - shares, shares) if len(levels) == 2 else shares
        index = {level: i for i, level in enumerate(levels) if shares[i] > 1e-12}
        found = [level_name(value) for value in distinct]
        if unseen := [level for level in found if level not in index]:
            warn(
                f"Column {name!r} has the category {listed(unseen)}, unseen in the fit; "
                "those rows get the average effect of the column, and a wider interval."
            )
        positions = np.array([*(index.get(level, -1) for level in found), -1])[codes]
        indicators = (positions[:, None] == np.arange(len(levels))).astype(float)
        indicators[positions < 0], indicators[codes < 0] = UNSEEN, np.nan
        return indicators[:, 1:] if len(levels) == 2 else indicators

    def encode_targets(self, Y: Table) -> np.ndarray:
        """An N×P float array, with labels as 0 and 1 and NaN where a target is missing."""
        Y = match_columns(target_table(Y)[0], self.tasks, self.tasks_named, "Y")
        encoded = np.empty(Y.shape, order="F")
        for p, task in enumerate(self.tasks):
            column, place = column_at(Y, p), f"Column {task!r} of Y"
            if self.labels[p] is None:
                encoded[:, p] = as_floats(column, place)
                if len(bad := np.flatnonzero(np.isinf(encoded[:, p]))):
                    raise ValueError(f"{place} holds infinity in row {bad[0]}.")
                continue
            negative, positive = self.classes(p)
            if unknown := [v for v in distinct_values(column) if v not in (negative, positive)]:
                raise ValueError(
                    f"{place} has the label {listed(unknown)}; "
                    f"the fit knew {negative!r} and {positive!r}."
                )
            present = ~is_missing(column)
            encoded[:, p] = np.nan
            encoded[present, p] = np.asarray(column[present]) == positive
        return encoded
