"""Columns of any type as numbers: the features' encoding, and the targets' as tasks."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ...models._layout import Label
from ...models._likelihoods.tasks import TaskLikelihoods
from ...models.likelihoods import Likelihood
from .._helpers import listed, require_memory, warn
from .blocks import Blocks, EncodedBlocks
from .tables import (
    Matrix,
    Table,
    Value,
    as_floats,
    column_at,
    column_names,
    dense_floats,
    distinct_values,
    feature_table,
    is_frame,
    is_missing,
    level_name,
    match_columns,
    target_table,
)
from .terms import UNSEEN, Category, Exposure, RandomEffect, Term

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


def position_of(column: Label, columns: Sequence[str], option: str) -> int:
    if column in columns:
        return columns.index(column)
    if isinstance(column, str) or column not in range(len(columns)):
        raise ValueError(
            f"{option} has {column!r}, which is neither the name nor the position of a column of X."
        )
    return int(column)


class Roles(NamedTuple):
    """What a model asks of the columns of X."""

    impute: bool = False
    random_effects: Sequence[Label] = ()
    exposure: Label | None = None


def _one_column(X: Table, position: int) -> Table:
    return dense_floats(X[:, [position]])[:, 0] if sparse.issparse(X) else column_at(X, position)


def subjects_of(X: Table, random_effects: Sequence[Label]) -> np.ndarray | None:
    """Each row's level of the random effect that has most, counted from zero."""
    if not random_effects:
        return None
    import pandas as pd

    names = column_names(X := feature_table(X), "X")[0]
    columns = (_one_column(X, position_of(own, names, "random_effects")) for own in random_effects)
    return max((pd.factorize(own, use_na_sentinel=False)[0] for own in columns), key=np.max)


@dataclasses.dataclass(frozen=True)
class Encoding(TargetEncoding):
    """How input columns become features and tasks.

    The user's *own* features are the numbers and the categories' indicators. The columns of the
    other ``terms`` follow them.
    """

    columns: tuple[str, ...]
    columns_named: bool
    levels: tuple[tuple[str, ...] | None, ...]
    impute: bool
    aside: tuple[int, ...] = ()  # the columns that are no features: random effects, an exposure
    terms: tuple[Term, ...] = ()
    exposure: Exposure | None = None

    @classmethod
    def learn(
        cls, X: Table, Y: Table, likelihoods: Sequence[Likelihood], roles: Roles | None = None
    ) -> "Encoding":
        X, (impute, random_effects, exposure) = feature_table(X), roles or Roles()
        columns, columns_named = column_names(X, "X")
        aside = [position_of(column, columns, "random_effects") for column in random_effects]
        levels: list[tuple[str, ...] | None] = [None] * len(columns)
        for j in aside:
            levels[j] = tuple(sorted(set(map(level_name, distinct_values(_one_column(X, j))))))
        aside += [] if exposure is None else [position_of(exposure, columns, "exposure")]
        if len(set(aside)) < len(aside) or len(aside) == len(columns):
            raise ValueError("random_effects and exposure must be different columns, and not all.")
        if columns_named:
            for j in np.flatnonzero([dtype.kind == "O" for dtype in X.dtypes]).tolist():
                levels[j] = levels[j] if j in aside else _levels(column_at(X, j))
        return cls(
            columns=columns,
            columns_named=columns_named,
            levels=tuple(levels),
            impute=impute,
            aside=tuple(aside),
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

    def _names(self, position: int) -> tuple[str, ...]:
        name, levels = self.columns[position], self.levels[position]
        return () if position in self.aside else Category(name, levels).names if levels else (name,)

    @functools.cached_property
    def _widths(self) -> np.ndarray:
        """Of each input column, and then of each term."""
        widths = np.array([1] * len(self.columns) + [len(term.names) for term in self.terms])
        for j in {*self.aside, *(j for j, levels in enumerate(self.levels) if levels)}:
            widths[j] = len(self._names(j))
        return widths

    @functools.cached_property
    def n_own(self) -> int:
        return int(self._widths[: len(self.columns)].sum())

    @functools.cached_property
    def features(self) -> tuple[str, ...]:
        if not (self.terms or self.aside or any(self.levels)):
            return self.columns
        own = (name for j in range(len(self.columns)) for name in self._names(j))
        return (*own, *(name for term in self.terms for name in term.names))

    @property
    def column_of_feature(self) -> np.ndarray:
        """The terms are counted after the input columns."""
        return np.repeat(np.arange(len(self._widths)), self._widths)

    def terms_of[T](self, kind: type[T]) -> list[tuple[T, slice]]:
        """With the features that each makes."""
        ends = np.cumsum([self.n_own, *self._widths[len(self.columns) :]]).tolist()
        pairs = zip(self.terms, map(slice, ends, ends[1:]), strict=True)
        return [(term, own) for term, own in pairs if isinstance(term, kind)]

    def made_by(self, *kinds: type) -> np.ndarray:
        """A mask of the features."""
        by_term = [isinstance(term, kinds) for term in self.terms]
        return np.repeat([False] * len(self.columns) + by_term, self._widths)

    def expanded(self, inputs: Matrix) -> tuple[Matrix, np.ndarray | None]:
        """All features, and what is added to each task's linear predictor, in the user's units."""
        if not (self.terms or self.aside):
            return inputs, None
        parts = [inputs[:, : self.n_own], *(term.columns(inputs) for term in self.terms)]
        offsets = [
            term.by_row(term.effects, inputs)
            for term, _ in self.terms_of(RandomEffect)
            if term.effects is not None
        ]
        if self.exposure is not None:
            offsets.append(np.outer(self.exposure.offsets(inputs), self.likelihoods.is_count))
        return _side_by_side(parts), functools.reduce(np.add, offsets) if offsets else None

    def encode_features(self, X: Table, training_means: np.ndarray | None = None) -> Matrix:
        """The inputs of the terms, dense or sparse: the own features, and then the columns aside.

        NaN is a missing value, and ``UNSEEN`` a new level. With the features' ``training_means``,
        a level that had no training row is new too. A frame need not have the random effects.
        """
        X = feature_table(X)
        if self.columns_named and is_frame(X):
            grouping = (self.columns[j] for j in self.aside if self.levels[j] is not None)
            if absent := [name for name in grouping if name not in map(str, X.columns)]:
                X = X.assign(**dict.fromkeys(absent, np.nan))
        X = match_columns(X, self.columns, self.columns_named, "X")
        if not self.aside:
            return self._own_features(X, range(len(self.columns)), training_means)
        own = np.setdiff1d(np.arange(len(self.columns)), self.aside).tolist()
        features = self._own_features(
            X.iloc[:, own] if is_frame(X) else X[:, own], own, training_means
        )
        return _side_by_side([features, *(self._aside(X, j)[:, None] for j in self.aside)])

    def encode_blocks(self, X: Blocks, training_means: np.ndarray | None = None) -> EncodedBlocks:
        """``training_means`` are those of the frame's features."""
        rest = slice(len(X.names), None)
        if not self.columns[rest]:
            return EncodedBlocks(X.matrix, np.zeros((len(X), 0)))
        own = dataclasses.replace(self, columns=self.columns[rest], levels=self.levels[rest])
        return EncodedBlocks(X.matrix, dense_floats(own.encode_features(X.frame, training_means)))

    def _aside(self, X: Table, position: int) -> np.ndarray:
        name, column = self.columns[position], _one_column(X, position)
        if (levels := self.levels[position]) is not None:
            return Category(name, levels).codes(column)[0]
        values = as_floats(column, f"The exposure {name!r}")
        for row in np.flatnonzero(~((values > 0) & np.isfinite(values)))[:1]:
            raise ValueError(
                f"The exposure {name!r} must be positive; row {row} has {values[row]:g}."
            )
        return values

    def _own_features(self, X: Table, own: Sequence[int], means: np.ndarray | None) -> Matrix:
        has_levels = any(self.levels[j] for j in own)
        if has_levels and not is_frame(X):
            raise ValueError("The fit had categorical columns, so X must be a data frame.")
        if is_frame(X) and (has_levels or any(d.kind not in "biuf" for d in X.dtypes)):
            require_memory(2 * len(X) * self.n_own, f"{self.n_own:,} features and indicators")
            means = np.full(self.n_own, 0.5) if means is None else means
            by_column = np.split(means, self._widths.cumsum())
            encoded = (
                self._encode_column(column_at(X, k), j, by_column[j]) for k, j in enumerate(own)
            )
            return np.column_stack(list(encoded))
        if is_frame(X):
            X = X.to_numpy(dtype=float, na_value=np.nan)
        elif X.dtype.kind not in "biuf":
            X = as_floats(X, "X")
        values = X.data if sparse.issparse(X) else X
        if values.dtype.kind == "f" and not np.isfinite(values.sum(dtype=float)):
            for k, j in enumerate(own):
                self._check_finite(_one_column(X, k), self.columns[j])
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

    def _encode_column(self, column: Table, position: int, proportions: np.ndarray) -> np.ndarray:
        name, levels = self.columns[position], self.levels[position]
        if not levels:
            values = as_floats(column, f"Column {name!r} of X")
            self._check_finite(values, name)
            return values
        codes, unseen = (category := Category(name, levels)).codes(column)
        self._check_finite(np.where(codes == UNSEEN, 0, codes), name)
        proportions = np.append(1 - proportions, proportions) if len(levels) == 2 else proportions
        for code in np.intersect1d(np.flatnonzero(proportions <= 1e-12), codes).astype(int):
            codes[codes == code] = UNSEEN
            unseen.append(levels[code])
        if unseen:
            warn(
                f"Column {name!r} has the category {listed(unseen)}, unseen in the fit; "
                "those rows get the average effect of the column, and a wider interval."
            )
        return category.columns(codes[:, None])


def _side_by_side(parts: list[Matrix]) -> Matrix:
    if sparse.issparse(parts[0]):
        return sparse.hstack(list(map(sparse.csr_array, parts)), format="csr")
    return np.hstack(list(map(dense_floats, parts)))
