"""This module encodes the columns of X, whatever their type, as the model's features.

The *user's features* are the numeric columns and the indicators of the categorical ones. A column
that names a random effect or holds an exposure is set *aside*, and is not a feature.

Rows are encoded in two steps. ``encode_features`` gives their *inputs*, which are the user's
features followed by the columns that were set aside. ``expanded`` then replaces the latter by the
columns of the added terms.
"""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
from scipy import sparse

from ...models._layout import Label
from ...models._likelihoods.binomial import MAX_TRIALS, with_trials
from ...models._model import Model, likelihoods_of
from ...models._random_effects import Grouping, RandomEffect, groupings_of, position_of
from ..checks import listed, warn
from ..memory import require_memory
from .blocks import Blocks, EncodedBlocks
from .kernels import Dependence, Interactions
from .named_products import Product
from .random_effects import RandomEffectTerm, level_column
from .tables import (
    Matrix,
    Table,
    as_floats,
    column_at,
    column_names,
    count_tasks,
    days_of,
    dense_floats,
    distinct_values,
    feature_table,
    is_frame,
    is_real_type,
    level_name,
    match_columns,
)
from .targets import TargetEncoding, sorted_levels
from .terms import UNSEEN, AddedTerm, Category, Exposure, Term

# Text that differs in every row is refused as an identifier, if there are more rows than this.
_MAX_ROWS_OF_UNIQUE_TEXT = 20

# The levels of a column, or None if it is numeric.
type _Levels = tuple[str, ...] | None


def _category_levels(column: Table) -> _Levels:
    """Give the levels of a categorical or text column, or None for a numeric column."""
    if hasattr(column, "cat"):
        return tuple(map(level_name, column.cat.categories))
    if column.dtype.kind != "O":
        return None
    values = distinct_values(column)
    words = [value for value in values if isinstance(value, str)]
    if not words:
        return None
    if len(words) < len(values):
        raise ValueError(f"Column {column.name!r} of X mixes numbers with text: {listed(words)}.")
    if len(words) > _MAX_ROWS_OF_UNIQUE_TEXT and len(words) == column.count():
        raise ValueError(
            f"Column {column.name!r} of X has different text in every row, like an identifier. "
            "Drop it, or give it a categorical type to use it as a feature."
        )
    return tuple(sorted(words))


class ImpossibleExposureError(ValueError):
    """A row's target cannot go with its exposure. A reader of files can say which row it is."""

    def __init__(self, problem: str, row: int):
        super().__init__(problem, row)
        self.problem = problem
        self.row = row

    def __str__(self) -> str:
        return f"In row {self.row}, counting from 0, {self.problem}"


def _coordinates(column: Table, name: str) -> np.ndarray:
    """Convert a column of ``dependence`` to floats. Dates and durations become days."""
    if column.dtype.kind not in "Mm":
        return as_floats(column, f"The column {name!r} of dependence")
    return days_of(column).to_numpy(float)


def _random_effect_levels(X: Table, grouping: Grouping) -> tuple[str, ...]:
    """Give the levels that occur in X, which may be numbers, and any that a covariance lists."""
    values = distinct_values(level_column(X, grouping.path))
    listed_values = () if grouping.covariance is None else grouping.covariance.index
    return tuple(sorted({level_name(value) for value in (*values, *listed_values)}))


def _union_of_levels(first: _Levels, second: _Levels) -> _Levels:
    """Give a column's levels in two partitions together. Equal levels keep their order."""
    if first == second:
        return first
    return tuple(sorted({*(first or ()), *(second or ())}))


def _side_by_side(parts: list[Matrix]) -> Matrix:
    """Join the columns of some matrices. The result is sparse if the first matrix is."""
    if sparse.issparse(parts[0]):
        return sparse.hstack([sparse.csr_array(part) for part in parts], format="csr")
    return np.hstack([dense_floats(part) for part in parts])


def subjects_of(X: Table, random_effects: Sequence[Label | RandomEffect]) -> np.ndarray | None:
    """Number each row's level, from zero, in the random effect that has the most levels."""
    if not random_effects:
        return None
    import pandas as pd

    X = feature_table(X)
    names, _ = column_names(X, "X")
    codes_by_effect = [
        pd.factorize(level_column(X, grouping.path), use_na_sentinel=False)[0]
        for grouping in groupings_of(random_effects, names)
    ]
    return max(codes_by_effect, key=np.max)


@dataclasses.dataclass(frozen=True)
class Encoding(TargetEncoding):
    """This says how the columns of X become features, as well as how those of Y become tasks.

    The user's features come first, and the columns of the added ``terms`` follow them.
    """

    columns: tuple[str, ...]  # the names of the columns of X
    columns_named: bool  # whether the user gave those names
    levels: tuple[_Levels, ...]  # of each column
    impute: bool  # whether a feature may be missing
    aside: tuple[int, ...] = ()  # the columns of the random effects, coordinates and any exposure
    terms: tuple[AddedTerm, ...] = ()
    exposure: Exposure | None = None
    # The number of rows, by column and level, if they have been counted.
    level_rows: tuple[tuple[float, ...], ...] | None = None
    unsaved_levels: tuple[str, ...] = ()  # the columns whose small levels a saved model lacks
    # For each nested random effect, the columns in which it is nested, and then its own.
    nesting: tuple[tuple[int, ...], ...] = ()
    coordinates: tuple[int, ...] = ()  # the columns of ``dependence``

    # Learning the encoding.

    @classmethod
    def learn(cls, model: Model, X: Table, Y: Table, impute: bool = False) -> "Encoding":
        """Find the names and levels of the columns. The result has no added terms yet."""
        likelihoods = likelihoods_of(model, count_tasks(Y))
        X = feature_table(X)
        columns, columns_named = column_names(X, "X")

        levels: list[_Levels] = [None] * len(columns)
        groupings = groupings_of(model.random_effects, columns)
        aside = [grouping.column for grouping in groupings]
        for grouping in groupings:
            levels[grouping.column] = _random_effect_levels(X, grouping)
        coordinates = [position_of(j, columns, "dependence") for j in model.dependence or ()]
        covariates = set(model.covariates or ())
        aside += [j for j in coordinates if not covariates & {j, columns[j]}]
        if model.exposure is not None:
            aside.append(position_of(model.exposure, columns, "exposure"))
        if len(set(aside)) < len(aside):
            raise ValueError(
                "random_effects, dependence and exposure must be different columns, and a column "
                "can be nested in only one way."
            )
        if len(aside) == len(columns) and not (groupings or coordinates):
            raise ValueError("X must have a feature or a random effect, beside the exposure.")

        if columns_named:
            for j, dtype in enumerate(X.dtypes):
                if dtype.kind == "O" and j not in aside + coordinates:
                    levels[j] = _category_levels(column_at(X, j))
        return cls(
            columns=columns,
            columns_named=columns_named,
            levels=tuple(levels),
            impute=impute,
            aside=tuple(aside),
            coordinates=tuple(coordinates),
            nesting=tuple(grouping.path for grouping in groupings if len(grouping.path) > 1),
            **cls.fields_of(Y, likelihoods),
        )

    def merge(self, second: "Encoding") -> "Encoding":
        """Give the encoding that covers this partition of a table and a second one."""
        levels = tuple(
            _union_of_levels(*pair) for pair in zip(self.levels, second.levels, strict=True)
        )
        labels = list(self.labels)
        for target, second_labels in enumerate(second.labels):
            if labels[target] != second_labels:
                labels[target] = sorted_levels(
                    (*(labels[target] or ()), *(second_labels or ())),
                    self.targets[target],
                    self.declared_likelihoods[target],
                )
        return dataclasses.replace(self, levels=levels, labels=tuple(labels))

    # Describing the features.

    @functools.cached_property
    def categories(self) -> dict[int, Category]:
        """Give a ``Category`` for each column that has levels, keyed by the column's position.

        That of a random effect serves only to give the codes of its levels.
        """
        return {
            j: Category(self.columns[j], j, levels)
            for j, levels in enumerate(self.levels)
            if levels is not None
        }

    @functools.cached_property
    def _replacements(self) -> dict[int, Term | None]:
        """Give what replaces each column that is not itself a feature, in the columns' order.

        A category is replaced by its indicators, and a column that is set aside by nothing.
        """
        replacements: dict[int, Term | None] = {
            j: category for j, category in self.categories.items() if category.levels
        }
        for j in self.aside:
            replacements[j] = None
        return dict(sorted(replacements.items()))

    @functools.cached_property
    def _feature_counts(self) -> np.ndarray:
        """Count the features that come from each column of X, and then from each added term."""
        counts = np.array([1] * len(self.columns) + [len(term.names) for term in self.terms])
        for j, term in self._replacements.items():
            counts[j] = 0 if term is None else len(term.names)
        return counts

    @functools.cached_property
    def n_user_features(self) -> int:
        """Count the user's features."""
        return int(self._feature_counts[: len(self.columns)].sum())

    @functools.cached_property
    def n_reported_features(self) -> int:
        """Count the user's features and their named products, which come first among the terms."""
        return self.n_user_features + int(self.made_by(Product).sum())

    def place_of(self, column: int) -> int:
        """Give the position among the inputs of a column of X, or of its first indicator."""
        if column in self.aside:
            return self.n_user_features + self.aside.index(column)
        return int(self._feature_counts[:column].sum())

    @functools.cached_property
    def features(self) -> tuple[str, ...]:
        """Name every feature, including the columns of the added terms."""
        names = list(self.columns)
        # Going from right to left keeps the positions that are still to be replaced valid.
        for j, replacement in reversed(self._replacements.items()):
            names[j : j + 1] = () if replacement is None else replacement.names
        for term in self.terms:
            names += term.names
        return tuple(names)

    @property
    def column_of_feature(self) -> np.ndarray:
        """Give each feature's column of X, (D,). The added terms count as further columns."""
        return np.repeat(np.arange(len(self._feature_counts)), self._feature_counts)

    @property
    def terms_and_features(self) -> list[tuple[AddedTerm, slice]]:
        """Pair each added term with the positions of its features."""
        pairs = []
        start = self.n_user_features
        counts = self._feature_counts[len(self.columns) :].tolist()
        for term, count in zip(self.terms, counts, strict=True):
            pairs.append((term, slice(start, start + count)))
            start += count
        return pairs

    def terms_of[T](self, term_type: type[T]) -> list[tuple[T, slice]]:
        """Pair each added term of this type with the positions of its features."""
        return [
            (term, features)
            for term, features in self.terms_and_features
            if isinstance(term, term_type)
        ]

    def made_by(self, *term_types: type) -> np.ndarray:
        """Say which features are the columns of an added term of one of these types, (D,)."""
        is_of_type = [isinstance(term, term_types) for term in self.terms]
        return np.repeat([False] * len(self.columns) + is_of_type, self._feature_counts)

    @property
    def is_random(self) -> np.ndarray:
        """Say which features are the columns of a random effect or of dependence, (D,)."""
        return self.made_by(RandomEffectTerm, Dependence)

    @property
    def is_dense_term(self) -> np.ndarray:
        """Say which features are the columns of a term that is never sparse, (D,)."""
        return self.is_random | self.made_by(Interactions)

    # From a table to the inputs.

    def encode_features(self, X: Table, training_means: np.ndarray | None = None) -> Matrix:
        """Check X, and give the inputs of its rows, as a dense or a sparse matrix.

        A missing value is NaN, and an unseen level is ``UNSEEN``. If the features'
        ``training_means`` are given, a declared level that had no training row is unseen too.
        """
        X = self._with_absent_random_effects(feature_table(X))
        X = match_columns(X, self.columns, self.columns_named, "X")
        if not self._replacements:
            return self._numeric_columns(X, range(len(self.columns)))

        has_indicators = any(term is not None for term in self._replacements.values())
        if has_indicators and not is_frame(X):
            raise ValueError("The fit had categorical columns, so X must be a data frame.")
        if not sparse.issparse(X):
            require_memory(
                2 * len(X) * self.n_user_features,
                f"{self.n_user_features:,} features and indicators",
            )
        return self._inputs_from_codes(self._values_and_codes(X, training_means))

    def encode_blocks(self, X: Blocks, training_means: np.ndarray | None = None) -> EncodedBlocks:
        """Encode the frame of some blocks. ``training_means`` are those of the frame's features."""
        in_frame = slice(len(X.names), None)
        if not self.columns[in_frame]:
            return EncodedBlocks(X.matrix, np.zeros((len(X), 0)))
        frame_encoding = dataclasses.replace(
            self, columns=self.columns[in_frame], levels=self.levels[in_frame]
        )
        frame_features = frame_encoding.encode_features(X.frame, training_means)
        return EncodedBlocks(X.matrix, dense_floats(frame_features))

    def _with_absent_random_effects(self, X: Table) -> Table:
        """Add a column of missing values for each random effect that a frame lacks."""
        if not (self.columns_named and is_frame(X)):
            return X
        random_effects = [self.columns[j] for j in self.aside if j in self.categories]
        absent = [name for name in random_effects if name not in map(str, X.columns)]
        return X.assign(**dict.fromkeys(absent, np.nan)) if absent else X

    def _values_and_codes(self, X: Table, training_means: np.ndarray | None) -> Matrix:
        """Give one number for each column of X: its value, or the code of its level."""
        replaced = list(self._replacements)
        numeric = np.setdiff1d(np.arange(len(self.columns)), replaced).tolist()
        numeric_table = X.iloc[:, numeric] if is_frame(X) else X[:, numeric]
        parts = [self._numeric_columns(numeric_table, numeric)]
        paths = {path[-1]: path for path in self.nesting}
        for j in replaced:
            if j in self.categories:
                values = self._level_codes(level_column(X, paths.get(j, [j])), j, training_means)
            elif j in self.coordinates:
                values = _coordinates(column_at(X, j), self.columns[j])
                self._check_finite(values, self.columns[j])
            else:
                values = Exposure.read(self.columns[j], column_at(X, j))
            parts.append(values[:, None])
        original_order = np.argsort([*numeric, *replaced])
        return _side_by_side(parts)[:, original_order]

    def _inputs_from_codes(self, coded: Matrix) -> Matrix:
        """Replace each category by its indicators, and move the columns set aside to the end."""
        parts = []
        start = 0
        for j, term in self._replacements.items():
            parts.append(coded[:, start:j])
            if term is not None:
                parts.append(term.columns(coded))
            start = j + 1
        return _side_by_side([*parts, coded[:, start:], coded[:, list(self.aside)]])

    def _level_codes(
        self, column: Table, position: int, training_means: np.ndarray | None
    ) -> np.ndarray:
        """Give the codes of a category or a random effect, with a warning of unseen levels."""
        name = self.columns[position]
        is_feature = position not in self.aside
        indicator_means = None
        if is_feature and training_means is not None:
            indicator_means = training_means[self.column_of_feature == position]
        codes, unseen_levels = self.categories[position].codes(column, indicator_means)
        if is_feature:
            self._check_finite(np.where(codes == UNSEEN, 0, codes), name)

        if unseen_levels and name in self.unsaved_levels:
            warn(
                f"This model was saved without the levels of {name!r} that had few rows, so it "
                f"takes {listed(unseen_levels)} for new: those rows get the average effect of the "
                "column, and a wider interval. To keep every level, save with --row-level or "
                "row_level=True."
            )
        elif unseen_levels and is_feature:
            warn(
                f"Column {name!r} has the category {listed(unseen_levels)}, unseen in the fit; "
                "those rows get the average effect of the column, and a wider interval."
            )
        return codes

    def _numeric_columns(self, table: Table, positions: Sequence[int]) -> Matrix:
        """Convert and check the columns of X at these positions, copying them only if needed."""
        if not is_frame(table):
            matrix = table if is_real_type(table.dtype) else as_floats(table, "X")
        elif all(is_real_type(dtype) for dtype in table.dtypes):
            matrix = table.to_numpy(dtype=float, na_value=np.nan)
        else:
            matrix = np.column_stack(
                [
                    as_floats(column_at(table, k), f"Column {self.columns[j]!r} of X")
                    for k, j in enumerate(positions)
                ]
            )

        # If the sum is finite then so is every value, and the columns need not be searched.
        values: Table = matrix.data if sparse.issparse(matrix) else matrix
        if values.dtype.kind == "f" and not np.isfinite(values.sum(dtype=float)):
            for k, j in enumerate(positions):
                self._check_finite(column_at(matrix, k), self.columns[j])
        return matrix

    def _check_finite(self, values: np.ndarray, column: str) -> None:
        """Refuse an infinite value, and refuse a missing value unless it is to be imputed."""
        is_refused = np.isinf(values) if self.impute else ~np.isfinite(values)
        if not is_refused.any():
            return
        row = is_refused.argmax()
        if np.isinf(values[row]):
            raise ValueError(f"Column {column!r} of X holds infinity in row {row}.")
        raise ValueError(
            f"Column {column!r} of X holds NaN (a missing value) in row {row}. Fit with "
            "impute=True."
        )

    def exposures(self, inputs: Matrix) -> np.ndarray | None:
        """Give each row's exposure, which is the last of its inputs, if the model has one."""
        last = self.aside[-1] if self.aside else None
        if last is None or last in self.categories or last in self.coordinates:
            return None
        return column_at(inputs, inputs.shape[1] - 1)

    def check_exposures(self, inputs: Matrix, targets: np.ndarray) -> None:
        """Refuse events without exposure, and more successes than trials."""
        exposures = self.exposures(inputs)
        if exposures is None:
            return
        n = exposures[:, None]
        are_trials = self.likelihoods.has_row_trials
        is_impossible = self.likelihoods.is_count & (n == 0) & (targets > 0)
        is_impossible |= are_trials & ((targets > n) | (n % 1 != 0) | (n > MAX_TRIALS))
        for row, task in np.argwhere(is_impossible)[:1]:
            raise ImpossibleExposureError(
                f"{self.tasks[task]!r} cannot be {targets[row, task]:g} when its "
                f"{'number of trials' if are_trials[task] else 'exposure'}, "
                f"{self.columns[self.aside[-1]]!r}, is {exposures[row]:g}.",
                row,
            )

    def with_trials(self, inputs: Matrix, targets: np.ndarray) -> np.ndarray:
        """Put each row's number of trials into the fraction of its binomial targets."""
        exposures = self.exposures(inputs)
        if exposures is None or not self.likelihoods.has_row_trials.any():
            return targets
        return with_trials(targets, np.outer(exposures, self.likelihoods.has_row_trials))

    # From the inputs to all the features.

    def expanded(self, inputs: Matrix) -> tuple[Matrix, np.ndarray | None]:
        """Give all the features of some rows, n×D, and their offsets, n×P, if they have any.

        An offset is added to a task's linear predictor, and is in the user's units.
        """
        if not (self.terms or self.aside):
            return inputs, None
        term_columns = [term.columns(inputs) for term in self.terms]
        features = _side_by_side([inputs[:, : self.n_user_features], *term_columns])

        offsets = [
            term.by_row(term.effects, inputs)
            for term, _ in self.terms_of(RandomEffectTerm)
            if term.effects is not None
        ]
        if self.exposure is not None:
            offsets.append(np.outer(self.exposure.offsets(inputs), self.likelihoods.is_count))
        total_offsets = functools.reduce(np.add, offsets) if offsets else None
        return features, total_offsets


def smooth_features(model: Model, encoding: Encoding) -> np.ndarray:
    """List the user's features that ``smooth`` asks for."""
    if model.smooth is True:
        return np.arange(encoding.n_user_features)
    columns = [position_of(column, encoding.columns, "smooth") for column in model.smooth or ()]
    for column in columns:
        if column in encoding.aside:
            raise ValueError(
                f"smooth has {encoding.columns[column]!r}, which is no feature, but a random "
                "effect, the exposure or a column of dependence. Remove it from smooth."
            )
    return np.flatnonzero(np.isin(encoding.column_of_feature[: encoding.n_user_features], columns))
