"""An optimiser sees the hyperparameters that a declaration leaves to be learnt as one vector."""

import numpy as np

from ._arrays import Array
from ._hyperparameters import Declaration, learnt_ranges, with_values


class SearchSpace[T: Declaration]:
    """A search space converts between a declaration and a vector of its learnt hyperparameters.

    That vector is called a point. It has one entry for each hyperparameter that the user left out,
    on its free scale (see ``Range``).
    """

    def __init__(self, declaration: T):
        self.declaration = declaration
        self.ranges = learnt_ranges(declaration)

    @property
    def start(self) -> np.ndarray:
        """Return the point at which a search starts, (n,)."""
        return np.array(
            [value_range.to_free(value_range.start) for value_range in self.ranges.values()]
        )

    @property
    def bounds(self) -> np.ndarray:
        """Return the lower bounds and the upper bounds of a point, (2, n)."""
        pairs = [value_range.free_bounds for value_range in self.ranges.values()]
        return np.reshape(pairs, (-1, 2)).T

    def at(self, point: Array) -> T:
        """Fill in the declaration with the values at a point. A NumPy point gives plain floats."""
        free_values = point.tolist() if isinstance(point, np.ndarray) else point
        values = {
            name: value_range.from_free(free_values[index])
            for index, (name, value_range) in enumerate(self.ranges.items())
        }
        return with_values(self.declaration, values)

    def penalty(self, point: np.ndarray) -> np.ndarray | float:
        """Sum the log densities of the hyperpriors that the user declared, at (..., n) points.

        An optimiser adds this to its objective. A default hyperprior contributes nothing.
        """
        log_densities = (
            value_range.hyperprior.log_density(point[..., index])
            for index, value_range in enumerate(self.ranges.values())
            if value_range.prior is not None
        )
        return sum(log_densities, 0.0)
