"""Input columns of any type as the model's features."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
from scipy import sparse

from ...models._layout import Label
from ...models._model import Model, likelihoods_of
from ..checks import listed, warn
from ..memory import require_memory
from .blocks import Blocks, EncodedBlocks
from .tables import (
    Matrix,
    Table,
    as_floats,
    column_at,
    column_names,
    count_tasks,
    dense_floats,
    distinct_values,
    feature_table,
    is_frame,
    level_name,
    match_columns,
)
from .targets import TargetEncoding, sorted_levels
from .terms import UNSEEN, AddedTerm, Category, Exposure, RandomEffect, Term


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


def subjects_of(X: Table, random_effects: Sequence[Label]) -> np.ndarray | None:
    """Each row's level of the random effect that has most, counted from zero."""
    if not random_effects:
        return None
    import pandas as pd

    names = column_names(X := feature_table(X), "X")[0]
    columns = (column_at(X, position_of(own, names, "random_effects")) for own in random_effects)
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
    terms: tuple[AddedTerm, ...] = ()
    exposure: Exposure | None = None
    level_rows: tuple[tuple[float, ...], ...] | None = None  # by column and level, if counted
    unsaved_levels: tuple[str, ...] = ()  # the columns whose small levels a saved model lacks

    @classmethod
    def learn(cls, model: Model, X: Table, Y: Table, impute: bool = False) -> "Encoding":
        likelihoods = likelihoods_of(model, count_tasks(Y))
        X, random_effects, exposure = feature_table(X), model.random_effects or (), model.exposure
        columns, columns_named = column_names(X, "X")
        aside = [position_of(column, columns, "random_effects") for column in random_effects]
        levels: list[tuple[str, ...] | None] = [None] * len(columns)
        for j in aside:
            levels[j] = tuple(sorted(set(map(level_name, distinct_values(column_at(X, j))))))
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

    @functools.cached_property
    def categories(self) -> dict[int, Category]:
        """By their columns. Those of the random effects only give their levels' codes."""
        with_levels = ((j, levels) for j, levels in enumerate(self.levels) if levels is not None)
        return {j: Category(self.columns[j], j, levels) for j, levels in with_levels}

    @functools.cached_property
    def _in_place(self) -> dict[int, Term | None]:
        """The term that takes the place of each column that is not a feature as it is."""
        found = {j: term for j, term in self.categories.items() if term.levels}
        return dict(sorted((found | dict.fromkeys(self.aside)).items()))

    @functools.cached_property
    def _widths(self) -> np.ndarray:
        """Of each input column, and then of each term."""
        widths = np.array([1] * len(self.columns) + [len(term.names) for term in self.terms])
        for j, term in self._in_place.items():
            widths[j] = len(term.names) if term else 0
        return widths

    @functools.cached_property
    def n_own(self) -> int:
        return int(self._widths[: len(self.columns)].sum())

    @functools.cached_property
    def features(self) -> tuple[str, ...]:
        names = list(self.columns)
        for j, term in reversed(self._in_place.items()):
            names[j : j + 1] = term.names if term else ()
        return (*names, *(name for term in self.terms for name in term.names))

    @property
    def column_of_feature(self) -> np.ndarray:
        """The terms are counted after the input columns."""
        return np.repeat(np.arange(len(self._widths)), self._widths)

    @property
    def terms_and_features(self) -> list[tuple[AddedTerm, slice]]:
        ends = np.cumsum([self.n_own, *self._widths[len(self.columns) :]]).tolist()
        return list(zip(self.terms, map(slice, ends, ends[1:]), strict=True))

    def terms_of[T](self, kind: type[T]) -> list[tuple[T, slice]]:
        return [(term, own) for term, own in self.terms_and_features if isinstance(term, kind)]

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
            grouping = (self.columns[j] for j in self.aside if j in self.categories)
            if absent := [name for name in grouping if name not in map(str, X.columns)]:
                X = X.assign(**dict.fromkeys(absent, np.nan))
        X = match_columns(X, self.columns, self.columns_named, "X")
        if not self._in_place:
            return self._numbers(X, range(len(self.columns)))
        if any(self._in_place.values()) and not is_frame(X):
            raise ValueError("The fit had categorical columns, so X must be a data frame.")
        if not sparse.issparse(X):
            require_memory(2 * len(X) * self.n_own, f"{self.n_own:,} features and indicators")
        plain = np.setdiff1d(np.arange(len(self.columns)), [*self._in_place]).tolist()
        parts = [self._numbers(X.iloc[:, plain] if is_frame(X) else X[:, plain], plain)]
        parts += [self._code(column_at(X, j), j, training_means)[:, None] for j in self._in_place]
        row = _side_by_side(parts)[:, np.argsort([*plain, *self._in_place])]
        parts, start = [], 0
        for j, term in self._in_place.items():
            parts += [row[:, start:j], *([term.columns(row)] if term else [])]
            start = j + 1
        return _side_by_side([*parts, row[:, start:], row[:, list(self.aside)]])

    def _code(self, column: Table, j: int, means: np.ndarray | None) -> np.ndarray:
        """Of a column that is not a feature as it is."""
        if j not in self.categories:
            return Exposure.read(self.columns[j], column)
        name, is_category = self.columns[j], j not in self.aside
        proportions = None
        if is_category and means is not None:
            proportions = means[self.column_of_feature == j]
        codes, unseen = self.categories[j].codes(column, proportions)
        if is_category:
            self._check_finite(np.where(codes == UNSEEN, 0, codes), name)
        if unseen and name in self.unsaved_levels:
            warn(
                f"This model was saved without the levels of {name!r} that had few rows, so it "
                f"takes {listed(unseen)} for new: those rows get the average effect of the column, "
                "and a wider interval. To keep every level, save with --row-level or "
                "row_level=True."
            )
        elif unseen and is_category:
            warn(
                f"Column {name!r} has the category {listed(unseen)}, unseen in the fit; "
                "those rows get the average effect of the column, and a wider interval."
            )
        return codes

    def _numbers(self, X: Table, positions: Sequence[int]) -> Matrix:
        """These numeric columns, without a copy if they need none."""
        if is_frame(X) and any(dtype.kind not in "biuf" for dtype in X.dtypes):
            places = (f"Column {self.columns[j]!r} of X" for j in positions)
            X = np.column_stack([as_floats(column_at(X, k), own) for k, own in enumerate(places)])
        elif is_frame(X):
            X = X.to_numpy(dtype=float, na_value=np.nan)
        elif X.dtype.kind not in "biuf":
            X = as_floats(X, "X")
        values = X.data if sparse.issparse(X) else X
        if values.dtype.kind == "f" and not np.isfinite(values.sum(dtype=float)):
            for k, j in enumerate(positions):
                self._check_finite(column_at(X, k), self.columns[j])
        return X

    def _check_finite(self, values: np.ndarray, column: str) -> None:
        for row in np.flatnonzero(np.isinf(values) if self.impute else ~np.isfinite(values))[:1]:
            if np.isinf(values[row]):
                raise ValueError(f"Column {column!r} of X holds infinity in row {row}.")
            raise ValueError(
                f"Column {column!r} of X holds NaN (a missing value) in row {row}. Fit with "
                "impute=True."
            )

    def encode_blocks(self, X: Blocks, training_means: np.ndarray | None = None) -> EncodedBlocks:
        """``training_means`` are those of the frame's features."""
        rest = slice(len(X.names), None)
        if not self.columns[rest]:
            return EncodedBlocks(X.matrix, np.zeros((len(X), 0)))
        own = dataclasses.replace(self, columns=self.columns[rest], levels=self.levels[rest])
        return EncodedBlocks(X.matrix, dense_floats(own.encode_features(X.frame, training_means)))


def _side_by_side(parts: list[Matrix]) -> Matrix:
    if sparse.issparse(parts[0]):
        return sparse.hstack(list(map(sparse.csr_array, parts)), format="csr")
    return np.hstack(list(map(dense_floats, parts)))
