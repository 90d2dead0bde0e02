"""This module defines a term, which turns a row's inputs into a group of columns.

A row starts as one number for each column of X: its value, or the code of its level. A category's
indicators then take the category's place, and the result is the row's *inputs*. A term's ``place``
is the position of the input that it reads.

An *added* term scales its columns to a total variance of about 1, like one standardised feature.
So the mean of its squared weights is the variance that it adds to a task.
"""

import dataclasses
from typing import Protocol

import numpy as np

from .tables import Matrix, Table, as_floats, column_at, level_name

# This is the code of a level that the fit never saw. The user's own infinities are refused.
UNSEEN = np.inf
# A level whose proportion of the training rows is below this had none, but for rounding.
_MIN_LEVEL_PROPORTION = 1e-12

# An exposure of zero counts as this proportion of the mean, so that its logarithm is finite.
_MIN_RELATIVE_EXPOSURE = 1e-30

# The uncertainty of a term stops growing this many standard deviations beyond the training range.
_MAX_EXTRAPOLATION = 5.0


class Term(Protocol):
    """This turns the inputs of some rows into one group of the model's columns."""

    @property
    def group(self) -> str:
        """Give the name of the term's group."""

    @property
    def names(self) -> tuple[str, ...]:
        """Give the names of the term's columns."""

    def columns(self, inputs: Matrix) -> np.ndarray:
        """Compute the term's columns for these rows, (n, columns)."""


class AddedTerm(Term, Protocol):
    """This is a term whose columns follow the user's features."""

    def omitted_variance(self, inputs: Matrix) -> np.ndarray:
        """Give the variance that the columns omit in each row, as a multiple of the term's, (n,).

        It is zero for a row that is like the training rows.
        """


def numbered_names(group: str, count: int) -> tuple[str, ...]:
    """Name the columns of a term."""
    return tuple(f"{group} {k}" for k in range(count))


@dataclasses.dataclass(frozen=True, eq=False)
class Category:
    """This has an indicator for each level of a column. Of just two levels, the first has none.

    In a row whose level is missing or unseen, every indicator is NaN or ``UNSEEN`` too.
    """

    group: str
    place: int
    levels: tuple[str, ...]

    @property
    def _first_indicated_level(self) -> int:
        return 1 if len(self.levels) == 2 else 0

    @property
    def names(self) -> tuple[str, ...]:
        indicated_levels = self.levels[self._first_indicated_level :]
        return tuple(f"{self.group}={level}" for level in indicated_levels)

    def columns(self, inputs: Matrix) -> np.ndarray:
        codes = column_at(inputs, self.place)[:, None]
        indicated_codes = np.arange(self._first_indicated_level, len(self.levels))
        return np.where(np.isfinite(codes), codes == indicated_codes, codes)

    def by_level(self, indicator_sums: np.ndarray, total: float) -> np.ndarray:
        """Extend the sums of the indicators to all levels, as the first of two has none."""
        if len(self.levels) == 2:
            return np.append(total - indicator_sums, indicator_sums)
        return indicator_sums

    def codes(self, column: Table, means: np.ndarray | None) -> tuple[np.ndarray, list[str]]:
        """Give the code of each row's level, and list the unseen levels.

        A missing value has the code NaN, and an unseen level has ``UNSEEN``. If the indicators'
        training ``means`` are given, a declared level that had no training row is unseen too.
        """
        import pandas as pd

        proportions = np.ones(len(self.levels)) if means is None else self.by_level(means, total=1)
        code_of_level = {
            level: code
            for code, level in enumerate(self.levels)
            if proportions[code] > _MIN_LEVEL_PROPORTION
        }
        value_of_row, values = pd.factorize(column)
        given_levels = [level_name(value) for value in values.tolist()]
        given_codes = [code_of_level.get(level, UNSEEN) for level in given_levels]
        # pandas gives a missing value the position −1, which picks the NaN at the end.
        codes = np.array([*given_codes, np.nan])[value_of_row]
        unseen_levels = [level for level in given_levels if level not in code_of_level]
        return codes, unseen_levels


def extrapolation_variance(distance: np.ndarray) -> np.ndarray:
    """Give the multiple of a term's variance that is added this far beyond the training range.

    The distance is in standard deviations. It is negative within the range, and NaN if missing.
    """
    return np.nan_to_num(distance).clip(0, _MAX_EXTRAPOLATION) ** 2


@dataclasses.dataclass(frozen=True, eq=False)
class Exposure:
    """This adds ln(exposure/mean) to the linear predictor of each count. It has no column.

    For a binomial target it is the number of trials instead.
    """

    place: int
    mean: float

    @staticmethod
    def read(name: str, column: Table) -> np.ndarray:
        """Convert the column of exposures to floats, and check that none is negative."""
        description = f"The exposure {name!r}"
        values = as_floats(column, description)
        is_valid = (values >= 0) & np.isfinite(values)
        if not is_valid.all():
            row = is_valid.argmin()
            raise ValueError(
                f"{description} must be a number, zero or more; row {row} has {values[row]:g}."
            )
        return values

    def offsets(self, inputs: Matrix) -> np.ndarray:
        """Give the offset of each row, (n,)."""
        return np.log((column_at(inputs, self.place) / self.mean).clip(_MIN_RELATIVE_EXPOSURE))
