"""The hyperparameters that a declaration leaves to be learnt, as a point to search over."""

import numpy as np

from ._arrays import Array
from ._hyperparameters import Declaration, learnt_ranges, with_values


class SearchSpace[T: Declaration]:
    """A point has one entry per learnt hyperparameter, on its free scale (see ``Range``)."""

    def __init__(self, declaration: T):
        self.declaration, self.ranges = declaration, learnt_ranges(declaration)

    @property
    def start(self) -> np.ndarray:
        return np.array([span.to_free(span.start) for span in self.ranges.values()])

    @property
    def bounds(self) -> np.ndarray:
        """Lower and upper bounds, (2, n)."""
        return np.reshape([span.free_bounds for span in self.ranges.values()], (-1, 2)).T

    def at(self, point: Array) -> T:
        """The declaration with every value filled in: floats, unless the point is traced."""
        free = point.tolist() if isinstance(point, np.ndarray) else point
        values = {
            name: span.from_free(free[i]) for i, (name, span) in enumerate(self.ranges.items())
        }
        return with_values(self.declaration, values)

    def penalty(self, point: np.ndarray) -> np.ndarray | float:
        """The log density of the hyperpriors that the user declared, at (..., n) points."""
        declared = (
            (i, span) for i, span in enumerate(self.ranges.values()) if span.prior is not None
        )
        return sum((span.hyperprior.log_density(point[..., i]) for i, span in declared), 0.0)
