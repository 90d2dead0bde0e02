"""This module defines the terms, each of which turns a row's inputs into a group of columns.

A row starts as one number for each column of X: its value, or the code of its level. A category's
indicators then take the category's place, and the result is the row's *inputs*. A term's ``place``
is the position of the input that it reads.

An *added* term scales its columns to a total variance of about 1, like one standardised feature.
So the mean of its squared weights is the variance that it adds to a task.
"""

import dataclasses
from typing import Protocol, Self

import numpy as np

from ...models._structure import CURVE, INTERACTIONS
from .tables import Matrix, Table, as_floats, column_at, dense_floats, level_name

# This is the code of a level that the fit never saw. The user's own infinities are refused.
UNSEEN = np.inf
# A level whose proportion of the training rows is below this had none, but for rounding.
_MIN_LEVEL_PROPORTION = 1e-12

# A curve is stored at up to this many quantiles of its feature.
_MAX_KNOTS = 33
# With fewer knots than this, a curve could only be a line.
_MIN_KNOTS = 3
# A curve has up to this many columns, which limits how often it can bend.
_MAX_COSINES = 8

# Each group of interactions has this many random Fourier features.
_N_WAVES = 100
# Their frequencies are Student-t with these degrees of freedom, as for a Matérn 5/2 kernel.
_FREQUENCY_DOF = 5
# There is a group for each of these scales of frequency, per standard deviation of the features.
_FREQUENCY_SCALES = {"broad": 0.7, "fine": 2.0}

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


def _numbered_names(group: str, count: int) -> tuple[str, ...]:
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


def _ridge_coefficients(predictors: np.ndarray, responses: np.ndarray, ridge: float) -> np.ndarray:
    """Regress the responses on a constant and the predictors, with a penalty worth ``ridge`` rows.

    The result is (1 + predictors, responses).
    """
    design = np.column_stack([np.ones(len(predictors)), predictors])
    penalty = np.diag(ridge * design.var(0))
    return np.linalg.lstsq(design.T @ design + penalty, design.T @ responses)[0]


def _extrapolation_variance(distance: np.ndarray) -> np.ndarray:
    """Give the multiple of a term's variance that is added this far beyond the training range.

    The distance is in standard deviations. It is negative within the range, and NaN if missing.
    """
    return np.nan_to_num(distance).clip(0, _MAX_EXTRAPOLATION) ** 2


@dataclasses.dataclass(frozen=True, eq=False)
class Curve:
    """This is a smooth function of one feature, with the columns cos(πku)/k for k = 1, 2, ...

    Here u is the feature's rank, from 0 to 1. Each column has its linear trend removed, so the
    trend remains the feature's weight. The columns are linear between the knots, flat beyond them,
    and zero where the feature is missing.
    """

    group: str
    place: int
    knots: np.ndarray
    values: np.ndarray  # of the columns at the knots, (knots, columns)
    std: float  # of the feature

    @classmethod
    def learn(cls, name: str, place: int, sample: np.ndarray) -> Self | None:
        """Make a feature's curve from a sample of inputs, or give None if it has too few values."""
        x = sample[np.isfinite(sample[:, place]), place]
        knots = np.unique(x)
        if len(knots) > _MAX_KNOTS:
            knots = np.unique(np.quantile(x, np.linspace(0, 1, _MAX_KNOTS)))
        if len(knots) < _MIN_KNOTS:
            return None

        k = np.arange(1, min(_MAX_COSINES, len(knots) - 1) + 1)
        u = np.linspace(0, 1, len(knots))
        knot_cosines = np.cos(np.pi * np.outer(u, k)) / k
        row_cosines = np.column_stack([np.interp(x, knots, cosine) for cosine in knot_cosines.T])

        standardized_rows = (x - x.mean()) / x.std()
        standardized_knots = (knots - x.mean()) / x.std()
        intercepts, slopes = _ridge_coefficients(standardized_rows, row_cosines, ridge=0)
        total_variance = (row_cosines - np.outer(standardized_rows, slopes)).var(0).sum()
        detrended = knot_cosines - intercepts - np.outer(standardized_knots, slopes)
        return cls(name + CURVE, place, knots, detrended / np.sqrt(total_variance), float(x.std()))

    @property
    def names(self) -> tuple[str, ...]:
        return _numbered_names(self.group, self.values.shape[1])

    def columns(self, inputs: Matrix) -> np.ndarray:
        x = column_at(inputs, self.place)
        columns = [np.interp(x, self.knots, knot_values) for knot_values in self.values.T]
        return np.nan_to_num(columns).T

    def omitted_variance(self, inputs: Matrix) -> np.ndarray:
        x = column_at(inputs, self.place)
        distance = np.maximum(self.knots[0] - x, x - self.knots[-1]) / self.std
        return np.where(np.isnan(x), 1.0, _extrapolation_variance(distance))


def _random_waves(rng: np.random.Generator, n_features: int, frequency_scale: float) -> np.ndarray:
    """Draw the frequencies of some waves, (features, waves), with their phases in one more row."""
    variances = _FREQUENCY_DOF / rng.chisquare(_FREQUENCY_DOF, _N_WAVES) / n_features
    frequencies = frequency_scale * np.sqrt(variances) * rng.normal(size=(n_features, _N_WAVES))
    phases = rng.uniform(0, 2 * np.pi, _N_WAVES)
    return np.vstack([frequencies, phases])


@dataclasses.dataclass(frozen=True, eq=False)
class Interactions:
    """This is a smooth function of several features, made of random Fourier features, or *waves*.

    A wave is cos(zᵀω + φ), for the standardised features z. The frequencies ω have Student-t tails,
    as those of a Matérn kernel do. Each column is a wave, less the part that the features' trends
    and curves explain. The term holds no training row.
    """

    group: str
    places: np.ndarray
    scaling: np.ndarray  # the features' means, standard deviations, minima and maxima
    waves: np.ndarray  # the frequencies ω, (features, columns), and in a last row the phases φ
    curves: tuple[Curve, ...]
    slopes: np.ndarray  # of the waves on a constant, the features and their curves
    size: float = 1.0  # dividing by this gives the columns a total variance of 1

    @classmethod
    def learn(cls, places: np.ndarray, curves: tuple[Curve, ...], sample: np.ndarray) -> list[Self]:
        """Make one term for each scale of frequency, from a sample of inputs."""
        rng = np.random.default_rng(0)
        x = np.ma.masked_invalid(sample[:, places])
        scaling = np.array([x.mean(0), x.std(0), x.min(0), x.max(0)])

        terms = []
        for name, frequency_scale in _FREQUENCY_SCALES.items():
            waves = _random_waves(rng, len(places), frequency_scale)
            term = cls(name + INTERACTIONS, places, scaling, waves, curves, slopes=np.zeros(0))
            additive, wave_values = term._additive_columns_and_waves(sample)
            slopes = _ridge_coefficients(additive, wave_values, ridge=additive.shape[1])
            term = dataclasses.replace(term, slopes=slopes)
            total_variance = term.columns(sample).var(0).sum()
            terms.append(dataclasses.replace(term, size=total_variance**0.5))
        return terms

    @property
    def names(self) -> tuple[str, ...]:
        return _numbered_names(self.group, self.waves.shape[1])

    def _damping(self, is_missing: np.ndarray) -> np.ndarray:
        """Give the factor by which each wave's mean shrinks if the missing z_j are standard normal.

        It is exp(−Σ_j ω_j²/2) over the missing features, (n, waves).
        """
        frequencies = self.waves[:-1]
        return np.exp(-(is_missing @ frequencies**2) / 2)

    def _additive_columns_and_waves(self, inputs: Matrix) -> tuple[np.ndarray, np.ndarray]:
        """Compute the standardised features with their curves' columns, and compute the waves."""
        x = dense_floats(inputs[:, self.places])
        mean, std, low, high = self.scaling
        is_observed = np.isfinite(x)
        z = np.where(is_observed, (x.clip(low, high) - mean) / std, 0)

        frequencies = self.waves[:-1]
        phases = self.waves[-1]
        wave_values = np.cos(z @ frequencies + phases) * self._damping(~is_observed)
        additive = np.hstack([z, *(curve.columns(inputs) for curve in self.curves)])
        return additive, wave_values

    def columns(self, inputs: Matrix) -> np.ndarray:
        additive, wave_values = self._additive_columns_and_waves(inputs)
        residuals = wave_values - self.slopes[0] - additive @ self.slopes[1:]
        return residuals / self.size

    def omitted_variance(self, inputs: Matrix) -> np.ndarray:
        x = dense_floats(inputs[:, self.places])
        _, std, low, high = self.scaling
        is_observed = np.isfinite(x)
        distances = np.where(is_observed, np.maximum(low - x, x - high) / std, 0)
        from_missing_values = 1 - (self._damping(~is_observed) ** 2).mean(1)
        return from_missing_values + _extrapolation_variance(distances).mean(1)


@dataclasses.dataclass(frozen=True, eq=False)
class Exposure:
    """This adds ln(exposure/mean) to the linear predictor of each count. It has no column."""

    place: int
    mean: float

    @staticmethod
    def read(name: str, column: Table) -> np.ndarray:
        """Convert the column of exposures to floats, and check that they are positive."""
        description = f"The exposure {name!r}"
        values = as_floats(column, description)
        is_valid = (values > 0) & np.isfinite(values)
        if not is_valid.all():
            row = is_valid.argmin()
            raise ValueError(f"{description} must be positive; row {row} has {values[row]:g}.")
        return values

    def offsets(self, inputs: Matrix) -> np.ndarray:
        """Give the offset of each row, (n,)."""
        return np.log(column_at(inputs, self.place) / self.mean)
