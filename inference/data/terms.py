"""Terms: each turns some of a row's inputs into a group of the model's columns.

A row starts as one number for each column of X: its value, or the code of its level. A category's
indicators then take its place, and the other terms read those *inputs*. Such a term scales its
columns to a total variance of about 1, like one standardised feature, so that the mean of its
squared weights is the variance that it adds to a task.
"""

import dataclasses
from typing import Protocol, Self

import numpy as np

from ...models._structure import CURVE, INTERACTIONS, RANDOM_EFFECT
from .tables import Matrix, Table, as_floats, column_at, dense_floats, level_name

UNSEEN = np.inf
"""The code of a level that the fit never saw. The user's own infinities are refused."""

_KNOTS, _COSINES = 33, 8
_WAVES, _WAVE_DOF = 100, 5
_FREQUENCIES = {"broad": 0.7, "fine": 2.0}
_FARTHEST = 5.0
"""Standard deviations beyond the training range, at which the doubt about a curve stops growing."""


class Term(Protocol):
    @property
    def group(self) -> str: ...

    @property
    def names(self) -> tuple[str, ...]:
        """Of its columns."""

    def columns(self, inputs: Matrix) -> np.ndarray: ...


class AddedTerm(Term, Protocol):
    """One whose columns follow the user's own features."""

    def unknown(self, inputs: Matrix) -> np.ndarray:
        """The multiple of the term's variance that its columns leave open in each row."""


def _numbered(group: str, count: int) -> tuple[str, ...]:
    return tuple(f"{group} {k}" for k in range(count))


@dataclasses.dataclass(frozen=True, eq=False)
class Category:
    """An indicator for each level, or one for two. A missing or new level leaves them missing."""

    group: str
    place: int
    levels: tuple[str, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(f"{self.group}={level}" for level in self.levels[len(self.levels) == 2 :])

    def columns(self, inputs: Matrix) -> np.ndarray:
        codes, first = column_at(inputs, self.place)[:, None], int(len(self.levels) == 2)
        return np.where(np.isfinite(codes), codes == np.arange(first, len(self.levels)), codes)

    def by_level(self, indicator_sums: np.ndarray, total: float) -> np.ndarray:
        """Extend the sums of the indicators to all levels, as the first of two has none."""
        if len(self.levels) == 2:
            return np.append(total - indicator_sums, indicator_sums)
        return indicator_sums

    def codes(self, column: Table, means: np.ndarray | None) -> tuple[np.ndarray, list[str]]:
        """With NaN for a missing value and ``UNSEEN`` for a new level, and those new levels.

        With the indicators' training ``means``, a level that had no training row is new too.
        """
        import pandas as pd

        shares = np.ones(len(self.levels)) if means is None else self.by_level(means, total=1)
        index = {level: code for code, level in enumerate(self.levels) if shares[code] > 1e-12}
        places, distinct = pd.factorize(column)
        found = list(map(level_name, distinct.tolist()))
        codes = np.array([*(index.get(level, UNSEEN) for level in found), np.nan])
        return codes[places], [level for level in found if level not in index]


def _slopes(known: np.ndarray, columns: np.ndarray, ridge: float) -> np.ndarray:
    """Of the columns on a constant and the known ones, under a penalty worth ``ridge`` rows."""
    rows = np.column_stack([np.ones(len(known)), known])
    penalty = np.diag(ridge * rows.var(0))
    return np.linalg.lstsq(rows.T @ rows + penalty, rows.T @ columns)[0]


def _beyond(distance: np.ndarray) -> np.ndarray:
    return np.nan_to_num(distance).clip(0, _FARTHEST) ** 2


@dataclasses.dataclass(frozen=True, eq=False)
class Curve:
    """cos(πku)/k for a feature's rank u, less its linear trend, which stays the feature's weight.

    It is linear between the knots, flat beyond them, and zero where the feature is missing.
    """

    group: str
    place: int
    knots: np.ndarray
    values: np.ndarray  # of the columns there
    std: float  # of the feature

    @classmethod
    def learn(cls, name: str, place: int, sample: np.ndarray) -> Self | None:
        """None if the feature has under three values."""
        x = sample[np.isfinite(sample[:, place]), place]
        if len(knots := np.unique(x)) > _KNOTS:
            knots = np.unique(np.quantile(x, np.linspace(0, 1, _KNOTS)))
        if len(knots) < 3:
            return None
        k = np.arange(1, min(_COSINES, len(knots) - 1) + 1)
        cosines = np.cos(np.pi * np.outer(np.linspace(0, 1, len(knots)), k)) / k
        raw = np.column_stack([np.interp(x, knots, own) for own in cosines.T])
        z, at_knots = ((own - x.mean()) / x.std() for own in (x, knots))
        constant, slope = _slopes(z, raw, 0)
        size = np.sqrt((raw - np.outer(z, slope)).var(0).sum())
        values = (cosines - constant - np.outer(at_knots, slope)) / size
        return cls(name + CURVE, place, knots, values, float(x.std()))

    @property
    def names(self) -> tuple[str, ...]:
        return _numbered(self.group, self.values.shape[1])

    def columns(self, inputs: Matrix) -> np.ndarray:
        x = column_at(inputs, self.place)
        return np.nan_to_num([np.interp(x, self.knots, own) for own in self.values.T]).T

    def unknown(self, inputs: Matrix) -> np.ndarray:
        x = column_at(inputs, self.place)
        return np.isnan(x) + _beyond(np.maximum(self.knots[0] - x, x - self.knots[-1]) / self.std)


@dataclasses.dataclass(frozen=True, eq=False)
class Interactions:
    """Random Fourier features of some standardised features, less what their trends and curves
    explain. The frequencies have Student-t tails, as a Matérn kernel's do. No row is held.
    """

    group: str
    places: np.ndarray
    scaling: np.ndarray  # the features' means, standard deviations, least and greatest values
    waves: np.ndarray  # the frequencies, (features, columns), and in a last row the phases
    curves: tuple[Curve, ...]
    slopes: np.ndarray  # of the waves on a constant, the features and their curves
    size: float = 1.0

    @classmethod
    def learn(cls, places: np.ndarray, curves: tuple[Curve, ...], sample: np.ndarray) -> list[Self]:
        """A group for each range of frequencies."""
        x, rng = np.ma.masked_invalid(sample[:, places]), np.random.default_rng(0)
        scaling, found = np.array([x.mean(0), x.std(0), x.min(0), x.max(0)]), []
        for name, frequency in _FREQUENCIES.items():
            spread = frequency * np.sqrt(_WAVE_DOF / rng.chisquare(_WAVE_DOF, _WAVES) / len(places))
            frequencies = spread * rng.normal(size=(len(places), _WAVES))
            waves = np.vstack([frequencies, rng.uniform(0, 2 * np.pi, _WAVES)])
            term = cls(name + INTERACTIONS, places, scaling, waves, curves, np.zeros(0))
            additive, raw = term._parts(sample)
            term = dataclasses.replace(term, slopes=_slopes(additive, raw, additive.shape[1]))
            found.append(dataclasses.replace(term, size=term.columns(sample).var(0).sum() ** 0.5))
        return found

    @property
    def names(self) -> tuple[str, ...]:
        return _numbered(self.group, self.waves.shape[1])

    def _damping(self, is_missing: np.ndarray) -> np.ndarray:
        """Of a wave's mean, by normal values in place of the missing ones."""
        return np.exp(-(is_missing @ self.waves[:-1] ** 2) / 2)

    def _parts(self, inputs: Matrix) -> tuple[np.ndarray, np.ndarray]:
        """The additive columns, and the waves."""
        x, (mean, std, low, high) = dense_floats(inputs[:, self.places]), self.scaling
        z = np.where(np.isfinite(x), (x.clip(low, high) - mean) / std, 0)
        waves = np.cos(z @ self.waves[:-1] + self.waves[-1]) * self._damping(~np.isfinite(x))
        return np.hstack([z, *(curve.columns(inputs) for curve in self.curves)]), waves

    def columns(self, inputs: Matrix) -> np.ndarray:
        additive, waves = self._parts(inputs)
        return (waves - self.slopes[0] - additive @ self.slopes[1:]) / self.size

    def unknown(self, inputs: Matrix) -> np.ndarray:
        x, (_, std, low, high) = dense_floats(inputs[:, self.places]), self.scaling
        distances = np.where(np.isfinite(x), np.maximum(low - x, x - high) / std, 0)
        return 1 - (self._damping(~np.isfinite(x)) ** 2).mean(1) + _beyond(distances).mean(1)


@dataclasses.dataclass(frozen=True, eq=False)
class RandomEffect:
    """An indicator for each level. Thousands of levels have a few combinations of those instead.

    Once its ``effects`` are tabulated, its columns are zero.
    """

    column: str
    place: int
    width: int
    counts: np.ndarray  # of each level's rows
    basis: np.ndarray | None = None  # the combinations, (levels, width)
    effects: np.ndarray | None = None  # beyond the columns' own: (levels, P), in the user's units
    expected: np.ndarray | None = None  # their mean, while a fit holds them at a draw
    variances: np.ndarray | None = None  # of tabulated effects, and in a last row a new level's

    @property
    def group(self) -> str:
        return self.column + RANDOM_EFFECT

    @property
    def names(self) -> tuple[str, ...]:
        return _numbered(self.group, self.width)

    def codes(self, inputs: Matrix) -> np.ndarray:
        """−1 for a level that is missing or new."""
        codes = column_at(inputs, self.place)
        return np.where(codes < len(self.counts), codes, -1).astype(int)

    def by_row(self, by_level: np.ndarray, inputs: Matrix) -> np.ndarray:
        return np.vstack([by_level, np.zeros(by_level.shape[1])])[self.codes(inputs)]

    def columns(self, inputs: Matrix) -> np.ndarray:
        if self.variances is not None:
            return np.zeros((inputs.shape[0], self.width))
        if self.basis is not None:
            return self.by_row(self.basis, inputs)
        return (self.codes(inputs)[:, None] == np.arange(self.width)).astype(float)

    def unknown(self, inputs: Matrix) -> np.ndarray:
        return (self.codes(inputs) < 0) * float(self.variances is None)


@dataclasses.dataclass(frozen=True, eq=False)
class Exposure:
    """It has no column. Its logarithm, less that of its mean, is added to each count's."""

    place: int
    mean: float

    @staticmethod
    def read(name: str, column: Table) -> np.ndarray:
        values = as_floats(column, place := f"The exposure {name!r}")
        for row in np.flatnonzero(~((values > 0) & np.isfinite(values)))[:1]:
            raise ValueError(f"{place} must be positive; row {row} has {values[row]:g}.")
        return values

    def offsets(self, inputs: Matrix) -> np.ndarray:
        return np.log(column_at(inputs, self.place) / self.mean)
