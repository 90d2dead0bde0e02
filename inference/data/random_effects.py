"""This module has the term of a random effect, and names the levels of nested ones."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ...models._random_effects import NESTING
from ...models._structure import RANDOM_EFFECT
from .tables import Matrix, Table, column_at, level_name

_ENCODED_NESTING = "%2F"


def level_column(X: Table, path: Sequence[int]) -> Table:
    """Take the last of these columns, or if it is nested in the others, join their levels' names.

    A row in which any of the columns is missing has no level. A separator within a name is
    percent-encoded, so that different paths get different names.
    """
    if len(path) == 1:
        return column_at(X, path[0])
    import pandas as pd

    names = []
    for position in path:
        value_of_row, values = pd.factorize(column_at(X, position))
        # pandas gives a missing value the position −1, which picks the None at the end.
        encoded = (
            level_name(value).replace(NESTING, _ENCODED_NESTING) for value in values.tolist()
        )
        texts = np.array([*encoded, None], object)
        names.append(pd.Series(texts[value_of_row], dtype="string"))
    return names[0].str.cat(names[1:], sep=NESTING)


def innermost_level(nested_level: str) -> str:
    """Give the part of a nested level's name that its own column holds."""
    return nested_level.rpartition(NESTING)[2].replace(_ENCODED_NESTING, NESTING)


def level_membership(codes: np.ndarray, n_levels: int) -> sparse.csr_array:
    """Give the matrix, (levels, n), that has a 1 where a row has a level. The code −1 has none."""
    rows = np.flatnonzero(codes >= 0)
    return sparse.csr_array((np.ones(len(rows)), (codes[rows], rows)), (n_levels, len(codes)))


class Slope(NamedTuple):
    """This is the feature that multiplies the levels' effects, once it is standardised."""

    feature: str
    label: str  # names the term's group; it numbers an indicator, whose level may be private
    place: int
    mean: float
    std: float


@dataclasses.dataclass(frozen=True, eq=False)
class RandomEffectTerm:
    """This gives each level of a column an intercept of its own, or a slope of its own.

    Its columns are the levels' indicators, times the feature of any slope. With a ``basis``, they
    are linear combinations of those: a square root of a known covariance, or the few combinations
    of very many levels that bear on the rest of the model.

    After a fit the effects can be *tabulated*: they are then held in ``effects`` and ``variances``,
    and the columns are zero.
    """

    column: str
    place: int
    width: int  # the number of columns
    counts: np.ndarray  # of each level's rows, each times the square of any slope's feature
    basis: np.ndarray | None = None  # the linear combinations, (levels, width)
    # The part of each effect that the columns do not give, (levels, P), in the user's units.
    effects: np.ndarray | None = None
    # The posterior mean of that part, while a fit holds ``effects`` at a random draw.
    expected: np.ndarray | None = None
    # The variances of tabulated effects, and in a last row the variance of a new level's effect.
    variances: np.ndarray | None = None
    slope: Slope | None = None
    # Under a known covariance, the variance of each level that the training levels do not explain,
    # as a multiple of the term's variance, (levels,).
    unexplained: np.ndarray | None = None

    @property
    def name(self) -> str:
        """Give the name by which ``effect`` knows the term."""
        return self.column if self.slope is None else f"{self.column}:{self.slope.feature}"

    @property
    def group(self) -> str:
        suffix = "" if self.slope is None else f":{self.slope.label}"
        return self.column + suffix + RANDOM_EFFECT

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(f"{self.group} {k}" for k in range(self.width))

    @property
    def _is_tabulated(self) -> bool:
        return self.variances is not None

    def codes(self, inputs: Matrix) -> np.ndarray:
        """Give the code of each row's level, or −1 if the level is missing or unseen."""
        codes = column_at(inputs, self.place)
        return np.where(codes < len(self.counts), codes, -1).astype(int)

    def multipliers(self, inputs: Matrix) -> np.ndarray:
        """Give what multiplies the effect in each row, n×1. A missing feature is at its mean."""
        if self.slope is None:
            return np.ones((inputs.shape[0], 1))
        values = (column_at(inputs, self.slope.place) - self.slope.mean) / self.slope.std
        return np.where(np.isfinite(values), values, 0.0)[:, None]

    def by_row(self, by_level: np.ndarray, inputs: Matrix, power: int = 1) -> np.ndarray:
        """Look up each row's level in a table, (levels, k), times this power of its multiplier.

        A missing or unseen level gets 0.
        """
        with_zero_row = np.vstack([by_level, np.zeros(by_level.shape[1])])
        return with_zero_row[self.codes(inputs)] * self.multipliers(inputs) ** power

    def columns(self, inputs: Matrix) -> np.ndarray:
        if self._is_tabulated:
            return np.zeros((inputs.shape[0], self.width))
        if self.basis is not None:
            return self.by_row(self.basis, inputs)
        return (self.codes(inputs)[:, None] == np.arange(self.width)) * self.multipliers(inputs)

    def omitted_variance(self, inputs: Matrix) -> np.ndarray:
        """Give the multiple of the term's variance that neither the columns nor a table holds."""
        of_known_levels = (
            np.zeros(len(self.counts)) if self.unexplained is None else self.unexplained
        )
        by_code = np.append(of_known_levels, 1.0)
        return by_code[self.codes(inputs)] * self.multipliers(inputs)[:, 0] ** 2
