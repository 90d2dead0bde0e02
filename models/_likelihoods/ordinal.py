"""Grades in an order."""

from typing import Any, Self

import numpy as np

from .._arrays import Array, namespace, special
from .._hyperparameters import Range, with_values
from .base import Likelihood
from .latent import LatentGaussian

_GAP = Range(start=0.8, low=1e-3, high=30.0, spread=1.0)


class Ordinal(LatentGaussian):
    """Grades in an order. A row's grade is the count of thresholds that f + N(0, 1) exceeds.

    Predictions are in the grades' own numbers or, if they are words, count from 0.

    Parameters
    ----------
    levels
        The grades, lowest first. By default they are the numbers that the target has, or the
        categories of an ordered categorical.
    thresholds
        Rising, and one fewer than the grades. By default they are learnt, and sum to zero.
    """

    levels: Any = None
    thresholds: Any = None

    _reads = "grades"
    _needs = "one of its levels"

    def __post_init__(self) -> None:
        for name in ("levels", "thresholds"):
            if (given := getattr(self, name)) is not None:
                object.__setattr__(self, name, tuple(np.ravel(given).tolist()))
        if self.levels is not None and not 1 < len(set(self.levels)) == len(self.levels):
            raise ValueError(f"Ordinal needs two or more different levels; got {self.levels}.")
        if self.levels is not None and (np.diff(self._values) <= 0).any():
            raise ValueError(f"Ordinal: levels that are numbers must rise; got {self.levels}.")
        if self.thresholds is not None:
            n_levels = len(self.thresholds) + 1 if self.levels is None else len(self.levels)
            if len(self.thresholds) + 1 != n_levels or not (np.diff(self.thresholds) > 0).all():
                raise ValueError("Ordinal: thresholds must rise, and be one fewer than the levels.")

    @property
    def _values(self) -> list[float]:
        if self.levels is None:
            raise ValueError("Ordinal needs its levels here: give Ordinal(levels=...).")
        are_words = any(isinstance(level, str) for level in self.levels)
        return list(map(float, range(len(self.levels)) if are_words else self.levels))

    def _with_levels(self, levels: tuple[Any, ...]) -> Likelihood:
        return Ordinal(levels=levels, thresholds=self.thresholds)

    def _ranges(self) -> dict[str, Range]:
        n_gaps = len(self._values) - 2 if self.thresholds is None else 0
        return {f"gap_{k + 1}": _GAP for k in range(n_gaps)}

    def _learnt(self) -> list[str]:
        return ["thresholds"]

    def _at(self, free: Array) -> Self:
        if self.thresholds is not None:
            return self
        xp = namespace(free)
        edges = xp.cumulative_sum(
            xp.exp(free[: len(self._values) - 2]), axis=0, include_initial=True
        )
        return with_values(self, {"thresholds": edges - edges.mean(0)})

    def _allows(self, y: np.ndarray) -> np.ndarray:
        return np.isin(y, self._values)

    def _constant_fit(self, average: Array, variance: Array, count: Array) -> tuple[Array, Array]:
        evenly = np.arange(len(self._values)) * _GAP.start
        return np.asarray(np.interp(average, self._values, evenly - evenly.mean())), 1 + 0 * average

    def _latent_interval(self, y: Array) -> tuple[Array, Array]:
        xp, low, high = namespace(y, self.thresholds[0]), -np.inf + 0 * y, np.inf + 0 * y
        for below, above, edge in zip(
            self._values, self._values[1:], self.thresholds, strict=False
        ):
            low, high = xp.where(y == above, edge, low), xp.where(y == below, edge, high)
        return low, high

    def _observe(self, latent: Array) -> Array:
        return namespace(latent).array(self._values)[sum(latent > edge for edge in self.thresholds)]

    def _probabilities(self, mean: Array, variance: Array, noise: Array) -> np.ndarray:
        """Of each grade, along a new first axis."""
        below = [
            special(mean).ndtr((edge - mean) / np.sqrt(variance + noise))
            for edge in self.thresholds
        ]
        return np.diff(below, axis=0, prepend=0, append=1)

    def _predict(self, mean: Array, variance: Array, noise: Array) -> tuple[Array, Array]:
        probabilities = self._probabilities(mean, variance, noise)
        first, second = (np.tensordot(np.power(self._values, k), probabilities, 1) for k in (1, 2))
        return np.asarray(first), np.maximum(second - first**2, 0)
