"""This module has the term that gives one feature a curve."""

import dataclasses

import numpy as np

from .tables import Matrix, column_at
from .terms import extrapolation_variance, numbered_names


@dataclasses.dataclass(frozen=True, eq=False)
class Curve:
    """This is a smooth function of one feature.

    Each column has its linear trend removed, so the trend remains the feature's weight. The columns
    are linear between the knots, flat beyond them, and zero where the feature is missing.
    """

    group: str
    place: int
    knots: np.ndarray
    values: np.ndarray  # of the columns at the knots, (knots, columns)
    std: float  # of the feature
    # The number of features that were tried for a curve, over the number that got one.
    multiplicity: float = 1.0

    @property
    def names(self) -> tuple[str, ...]:
        return numbered_names(self.group, self.values.shape[1])

    def at(self, x: np.ndarray) -> np.ndarray:
        """Compute the columns at these values of the feature, (n, columns)."""
        columns = [np.interp(x, self.knots, knot_values) for knot_values in self.values.T]
        return np.nan_to_num(columns).T

    def columns(self, inputs: Matrix) -> np.ndarray:
        return self.at(column_at(inputs, self.place))

    def omitted_variance(self, inputs: Matrix) -> np.ndarray:
        x = column_at(inputs, self.place)
        distance = np.maximum(self.knots[0] - x, x - self.knots[-1]) / self.std
        return np.where(np.isnan(x), 1.0, extrapolation_variance(distance))
