"""This module has the terms that are Gaussian processes: interactions, and dependence between rows.

Both have a Matérn-3/2 kernel in the form of Fourier features, so that they hold no training row.
"""

import dataclasses
from typing import NamedTuple, Self

import numpy as np

from .curves import Curve
from .tables import Matrix, dense_floats
from .terms import extrapolation_variance, numbered_names

# The Fourier features are computed for this many rows at a time, which bounds their memory.
_ROWS_AT_ONCE = 512


def matern(distances: np.ndarray) -> np.ndarray:
    """Give the Matérn-3/2 correlation, (1 + √3d) exp(−√3d), for distances d in length scales."""
    scaled = 3**0.5 * distances
    return (1 + scaled) * np.exp(-scaled)


def cosines_and_sines(phases: np.ndarray) -> np.ndarray:
    """Put the cosines of these phases, n×K, beside their sines."""
    n_rows, n_frequencies = phases.shape
    result = np.empty((n_rows, 2, n_frequencies), phases.dtype)
    np.cos(phases, out=result[:, 0])
    np.sin(phases, out=result[:, 1])
    return result.reshape(n_rows, 2 * n_frequencies)


class FourierColumns(NamedTuple):
    """These columns are linear combinations of cos(zᵀω) and sin(zᵀω), for K frequencies ω."""

    frequencies: np.ndarray  # (inputs, K)
    basis: np.ndarray  # the combinations, with the cosines first, (2K, q)
    # Any further map from the q combinations to the columns, (q, columns).
    mixing: np.ndarray | None = None
    # The kernel's variance in the units of the squared columns, and the proportion of it that the
    # columns hold in a typical training row. A default file has neither.
    variance: float | None = None
    typical_proportion: float = 1.0

    @property
    def width(self) -> int:
        """Count the columns."""
        return (self.basis if self.mixing is None else self.mixing).shape[1]

    def damping(self, is_missing: np.ndarray) -> np.ndarray:
        """Give the factor by which each frequency shrinks if the missing z_j are standard normal.

        It is exp(−Σ_j ω_j²/2) over the missing inputs, n×K.
        """
        return np.exp(-(is_missing @ self.frequencies**2) / 2)

    def at(self, z: np.ndarray) -> np.ndarray:
        """Compute the columns at these inputs, which are NaN where they are missing."""
        combinations = np.empty((len(z), self.basis.shape[1]))
        for start in range(0, len(z), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            waves = cosines_and_sines(np.nan_to_num(z[rows]) @ self.frequencies)
            if np.isnan(z[rows]).any():
                waves *= np.tile(self.damping(np.isnan(z[rows])), 2)
            combinations[rows] = waves @ self.basis
        return combinations if self.mixing is None else combinations @ self.mixing

    def omitted_proportion(self, z: np.ndarray) -> np.ndarray:
        """Give how much more of the kernel's variance each row's columns omit than is typical."""
        if self.variance is None:
            return np.zeros(len(z))
        return (self.typical_proportion - (self.at(z) ** 2).sum(1) / self.variance).clip(0)

    def along(self, weights: np.ndarray) -> "FourierColumns":
        """Keep only the functions that have these weights, (P, columns).

        The whole basis spans the Fourier features of the training rows, and could give them away.
        """
        on_combinations = weights.T if self.mixing is None else self.mixing @ weights.T
        mixing = np.linalg.pinv(weights).T
        return FourierColumns(self.frequencies, self.basis @ on_combinations, mixing)


def _finite_or_nan(inputs: Matrix, places: np.ndarray) -> np.ndarray:
    """Take some inputs. A category's unseen level counts as missing."""
    x = dense_floats(inputs[:, places])
    return np.where(np.isfinite(x), x, np.nan)


@dataclasses.dataclass(frozen=True, eq=False)
class Interactions:
    """This is a smooth function of several features, less the part that each gives by itself.

    That part is left to the features' weights and curves.
    """

    group: str
    places: np.ndarray
    scaling: np.ndarray  # the features' means, standard deviations, minima and maxima
    # The kernel's input is piecewise linear in each feature, through the points (knot, value).
    knots: np.ndarray  # (features, knots)
    knot_values: np.ndarray
    fourier: FourierColumns
    curves: tuple[Curve, ...]
    # What is subtracted: the coefficients of a constant, the standardised features and the curves.
    main_effects: np.ndarray
    # The probability that a feature does not interact, (P, features). It is None if the features
    # were not tested, and nothing is then reported of them.
    null_probabilities: np.ndarray | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return numbered_names(self.group, self.fourier.width)

    def kernel_inputs(self, x: np.ndarray) -> np.ndarray:
        """Transform the features, (n, features), to the kernel's inputs."""
        return np.column_stack(list(map(np.interp, x.T, self.knots, self.knot_values)))

    def columns(self, inputs: Matrix) -> np.ndarray:
        x = _finite_or_nan(inputs, self.places)
        mean, std, low, high = self.scaling
        standardized = np.nan_to_num((x.clip(low, high) - mean) / std)
        curves = (curve.columns(inputs) for curve in self.curves)
        additive = np.hstack([np.ones((len(x), 1)), standardized, *curves])
        return self.fourier.at(self.kernel_inputs(x)) - additive @ self.main_effects

    def omitted_variance(self, inputs: Matrix) -> np.ndarray:
        x = _finite_or_nan(inputs, self.places)
        _, std, low, high = self.scaling
        beyond_range = extrapolation_variance(np.maximum(low - x, x - high) / std).mean(1)
        is_incomplete = np.isnan(x).any(1)
        from_missing_values = np.zeros(len(x))
        damping = self.fourier.damping(np.isnan(x[is_incomplete]))
        from_missing_values[is_incomplete] = 1 - (damping**2).mean(1)
        from_sparse_data = self.fourier.omitted_proportion(self.kernel_inputs(x))
        return beyond_range + np.maximum(from_missing_values, from_sparse_data)

    def along(self, weights: np.ndarray) -> Self:
        """Keep only what the mean weights, (P, columns), use."""
        main_effects = self.main_effects @ np.linalg.pinv(weights) @ weights
        fourier = self.fourier.along(weights)
        return dataclasses.replace(self, fourier=fourier, main_effects=main_effects)


@dataclasses.dataclass(frozen=True, eq=False)
class Dependence:
    """This is a smooth function of time or of coordinates, which makes nearby rows alike."""

    group: str
    places: np.ndarray
    scaling: np.ndarray  # the coordinates' means, standard deviations, minima and maxima
    length_scales: np.ndarray  # in the coordinates' own units
    fourier: FourierColumns

    @property
    def names(self) -> tuple[str, ...]:
        return numbered_names(self.group, self.fourier.width)

    def _standardized(self, inputs: Matrix) -> np.ndarray:
        mean, std, _, _ = self.scaling
        return (_finite_or_nan(inputs, self.places) - mean) / std

    def _correlation_with_data(self, inputs: Matrix) -> np.ndarray:
        """Give each row's correlation with the nearest point of the training range, or else 0."""
        x = _finite_or_nan(inputs, self.places)
        _, _, low, high = self.scaling
        distances = np.linalg.norm((x - x.clip(low, high)) / self.length_scales, axis=1)
        return np.nan_to_num(matern(distances))

    def columns(self, inputs: Matrix) -> np.ndarray:
        """Compute the columns. Beyond the training range they fade as the kernel does.

        Finitely many frequencies would otherwise leave faint echoes of the data there.
        """
        mean, std, low, high = self.scaling
        nearest = self._standardized(inputs).clip((low - mean) / std, (high - mean) / std)
        return self.fourier.at(nearest) * self._correlation_with_data(inputs)[:, None]

    def omitted_variance(self, inputs: Matrix) -> np.ndarray:
        beyond_range = 1 - self._correlation_with_data(inputs) ** 2
        return np.maximum(beyond_range, self.fourier.omitted_proportion(self._standardized(inputs)))

    def along(self, weights: np.ndarray) -> Self:
        """Keep only what the mean weights, (P, columns), use."""
        return dataclasses.replace(self, fourier=self.fourier.along(weights))
