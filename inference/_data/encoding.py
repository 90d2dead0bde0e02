"""Columns of any type as numbers: the features' encoding, and the targets' as tasks."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from ...models._likelihoods.tasks import TaskLikelihoods
from ...models.likelihoods import Likelihood
from .._helpers import listed, require_memory, warn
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
    level_name,
    match_columns,
    target_table,
)

MOST_CLASSES = 100


_KNOWN_PAIRS: list[tuple[Value, Value]] = [(0, 1), (-1, 1), ("no", "yes"), ("false", "true")]


def sorted_levels(
    values: Iterable[Value], target: str, likelihood: Likelihood
) -> tuple[Value, ...]:
    distinct, place = list(dict.fromkeys(values)), f"column {target!r} of Y"
    if any(isinstance(value, float) and np.isinf(value) for value in distinct):
        raise ValueError(f"Column {target!r} of Y holds infinity.")
    has_fractions = any(isinstance(value, float) and value % 1 for value in distinct)
    if len(distinct) > 2 and (
        likelihood._reads == "labels" or (likelihood._reads == "classes" and has_fractions)
    ):
        raise ValueError(
            f"Unknown label type. Labels must be binary, but {place} has the "
            f"{'continuous ' * has_fractions}values {listed(distinct)}. Classes need the "
            'likelihood "categorical", and no fractions.'
        )
    if len(distinct) > MOST_CLASSES:
        raise ValueError(
            f"{likelihood!r} takes up to {MOST_CLASSES} levels; {place} has {len(distinct):,}."
        )
    return tuple(sorted(distinct, key=lambda v: (isinstance(v, str), v)))


def seen_levels(column: Table, target: str, likelihood: Likelihood) -> tuple[Value, ...] | None:
    """In their order, if they have one. None for a target that is read as numbers."""
    if likelihood._reads == "numbers":
        return None
    if declared := getattr(likelihood, "levels", None):
        return declared
    seen = sorted_levels(distinct_values(column), target, likelihood)
    if hasattr(column, "cat") and column.cat.ordered:
        declared = column.cat.categories.tolist()
        keeps_all = len(declared) == 2 or likelihood._reads == "ordinal"
        return tuple(label for label in declared if keeps_all or label in seen)
    if likelihood._reads == "ordinal" and any(isinstance(value, str) for value in seen):
        raise ValueError(
            f"Column {target!r} of Y has the levels {listed(seen)}, whose order is not known. Give "
            "it an ordered categorical type, or declare likelihoods.Ordinal(levels=[...])."
        )
    return seen


@dataclasses.dataclass(frozen=True)
class TargetEncoding:
    """How target columns become tasks: one each, but one per class where there are three or more.

    ``labels`` holds the values of each target that is not read as numbers, a positive one last.
    """

    targets: tuple[str, ...]
    tasks_named: bool
    labels: tuple[tuple[Value, ...] | None, ...]
    vector_target: bool
    declared_likelihoods: tuple[Likelihood, ...]

    @staticmethod
    def fields_of(Y: Table, likelihoods: Sequence[Likelihood]) -> dict[str, Any]:
        Y, is_vector = target_table(Y)
        names, are_named = column_names(Y, "Y")
        return {
            "targets": names,
            "tasks_named": are_named,
            "labels": tuple(
                seen_levels(column_at(Y, p), n, likelihoods[p]) for p, n in enumerate(names)
            ),
            "vector_target": is_vector,
            "declared_likelihoods": tuple(likelihoods),
        }

    @functools.cached_property
    def kinds(self) -> tuple[Likelihood, ...]:
        """Of each target, now that its levels are known."""
        for target, likelihood, levels in zip(
            self.targets, self.declared_likelihoods, self.labels, strict=True
        ):
            if likelihood._reads == "ordinal" and len(levels or ()) < 2:
                raise ValueError(
                    f"Column {target!r} of Y shows under two levels. Declare them all, with "
                    "likelihoods.Ordinal(levels=[...])."
                )
        pairs = zip(self.declared_likelihoods, self.labels, strict=True)
        return tuple(
            likelihood if levels is None else likelihood._with_levels(levels)
            for likelihood, levels in pairs
        )

    @functools.cached_property
    def tasks_of_target(self) -> list[range]:
        counts = [
            len(levels or ()) if likelihood._reads == "classes" else 1
            for likelihood, levels in zip(self.kinds, self.labels, strict=True)
        ]
        return [
            range(end - count, end) for count, end in zip(counts, np.cumsum(counts), strict=True)
        ]

    @functools.cached_property
    def target_of_task(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.targets)), list(map(len, self.tasks_of_target)))

    @property
    def exclusive_tasks(self) -> list[range]:
        """Those of each target with classes."""
        return [tasks for tasks in self.tasks_of_target if len(tasks) > 1]

    @functools.cached_property
    def tasks(self) -> tuple[str, ...]:
        return tuple(
            f"{target}={level_name(level)}" if len(tasks) > 1 else target
            for target, levels, tasks in zip(
                self.targets, self.labels, self.tasks_of_target, strict=True
            )
            for level in (levels or [None])[: len(tasks)]
        )

    @functools.cached_property
    def likelihoods(self) -> TaskLikelihoods:
        return TaskLikelihoods(tuple(self.kinds[t] for t in self.target_of_task))

    def classes(self, target: int) -> tuple[Value, Value]:
        """(negative, positive). A label that showed one value borrows the pair it belongs to."""
        seen: tuple[Value, ...] = self.labels[target] or (0,)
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

    def levels_of(self, target: int) -> Sequence[Value]:
        return (
            self.classes(target)
            if self.kinds[target]._reads == "labels"
            else self.labels[target] or ()
        )

    def _encode_target(self, column: Table, target: int) -> np.ndarray:
        """(N, its tasks)."""
        likelihood, place = self.kinds[target], f"Column {self.targets[target]!r} of Y"
        if not (levels := self.levels_of(target)):
            values = as_floats(column, place)
            if len(bad := np.flatnonzero(np.isinf(values))):
                raise ValueError(f"{place} holds infinity in row {bad[0]}.")
            if len(bad := np.flatnonzero(~likelihood._allows(values) & ~np.isnan(values))):
                raise ValueError(
                    f"{place} holds {values[bad[0]]:g} in row {bad[0]}, but {likelihood!r} needs "
                    f"{likelihood._needs}."
                )
            return values[:, None]
        present = ~is_missing(column)
        seen = np.asarray(column[present])
        matches = np.array([seen == level for level in levels]).T
        if len(bad := np.flatnonzero(~matches.any(1))):
            raise ValueError(
                f"{place} has the label {listed(distinct_values(seen[bad]))}, first in row "
                f"{np.flatnonzero(present)[bad[0]]}; the fit knew {listed(levels, 20)}."
            )
        encoded = np.full((len(present), len(self.tasks_of_target[target])), np.nan)
        if likelihood._reads == "ordinal":
            encoded[present, 0] = matches @ np.array(getattr(likelihood, "_values"))  # noqa: B009
        else:
            encoded[present] = matches[:, -encoded.shape[1] :]
        return encoded

    def encode_targets(self, Y: Table) -> np.ndarray:
        """An N×P float array, with labels as 0 and 1 and NaN where a target is missing."""
        Y = match_columns(target_table(Y)[0], self.targets, self.tasks_named, "Y")
        encoded = np.empty((len(Y), len(self.tasks)), order="F")
        for target, tasks in enumerate(self.tasks_of_target):
            encoded[:, tasks.start : tasks.stop] = self._encode_target(column_at(Y, target), target)
        return encoded

    def working_targets(self, encoded: np.ndarray) -> np.ndarray:
        """On the scale that is fitted, such as ln y."""
        return np.asarray(
            self.likelihoods.apply(lambda likelihood: likelihood._to_working, encoded)
        )


type Kinds = Callable[[int], Sequence[Likelihood]]
"""The likelihood of each target, from their number."""

UNSEEN = np.inf
"""In the indicators of a level that the fit never saw. The user's own infinities are refused."""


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


@dataclasses.dataclass(frozen=True)
class Encoding(TargetEncoding):
    """How input columns become features and tasks.

    A category with two levels becomes one indicator, and one with more an indicator per level.
    """

    columns: tuple[str, ...]
    columns_named: bool
    levels: tuple[tuple[str, ...] | None, ...]
    impute: bool

    @classmethod
    def learn(
        cls, X: Table, Y: Table, likelihoods: Sequence[Likelihood], impute: bool = False
    ) -> "Encoding":
        X = feature_table(X)
        columns, columns_named = column_names(X, "X")
        levels: list[tuple[str, ...] | None] = [None] * len(columns)
        if columns_named:
            for j in np.flatnonzero([dtype.kind == "O" for dtype in X.dtypes]).tolist():
                levels[j] = _levels(column_at(X, j))
        return cls(
            columns=columns,
            columns_named=columns_named,
            levels=tuple(levels),
            impute=impute,
            **cls.fields_of(Y, likelihoods),
        )

    def merge(self, other: "Encoding") -> "Encoding":
        """The encoding that covers two partitions of one table."""
        levels = tuple(
            a if a == b else tuple(sorted({*(a or ()), *(b or ())}))
            for a, b in zip(self.levels, other.levels, strict=True)
        )
        labels = tuple(
            a if a == b else sorted_levels((*(a or ()), *(b or ())), task, kind)
            for a, b, task, kind in zip(
                self.labels, other.labels, self.targets, self.declared_likelihoods, strict=True
            )
        )
        return dataclasses.replace(self, levels=levels, labels=labels)

    def _indicated(self) -> list[tuple[str, ...] | None]:
        return [levels[1:] if levels and len(levels) == 2 else levels for levels in self.levels]

    @functools.cached_property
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

    def encode_features(self, X: Table, training_means: np.ndarray | None = None) -> Matrix:
        """An N×D array, dense or sparse, with NaN for a missing value and ``UNSEEN`` for a new
        level.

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
            place = f"Column {column!r} of X holds"
            if np.isinf(values[bad[0]]):
                raise ValueError(f"{place} infinity in row {bad[0]}.")
            raise ValueError(
                f"{place} NaN (a missing value) in row {bad[0]}. Fit with impute=True."
            )

    def _encode_column(self, X: Table, position: int, proportions: np.ndarray) -> np.ndarray:
        name, levels, column = self.columns[position], self.levels[position], column_at(X, position)
        if not levels:
            values = as_floats(column, f"Column {name!r} of X")
            self._check_finite(values, name)
            return values
        codes, distinct = column.factorize()
        self._check_finite(np.where(codes < 0, np.nan, 0.0), name)
        proportions = np.append(1 - proportions, proportions) if len(levels) == 2 else proportions
        index = {level: i for i, level in enumerate(levels) if proportions[i] > 1e-12}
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
