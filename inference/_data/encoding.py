"""From the user's columns to numbers: names and categories."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
from scipy import sparse

from ...models.likelihoods import Likelihood
from .._helpers.checks import listed, warn
from .._helpers.memory import require_memory
from .tables import (
    Matrix,
    Table,
    as_floats,
    column_at,
    column_names,
    distinct_values,
    feature_table,
    is_frame,
    level_name,
    match_columns,
)
from .targets import TargetEncoding, sorted_levels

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
        cls, X: Table, Y: Table, kinds: Sequence[Likelihood], impute: bool = False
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
            **cls.fields_of(Y, kinds),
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
                self.labels, other.labels, self.targets, self.declared_kinds, strict=True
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
