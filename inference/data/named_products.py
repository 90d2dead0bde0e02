"""This module has the term of a named interaction, which is a product of columns of X."""

import dataclasses

import numpy as np

from .tables import Matrix, dense_floats

# This joins the factors' names into that of a product.
TIMES = ":"


@dataclasses.dataclass(frozen=True, eq=False)
class Product:
    """This has a column for each way to take one feature from each of some columns of X.

    The factors are centred, so that their own weights remain their effects at the means of the
    others. Its columns are standardised and reported as the user's features are.
    """

    group: str
    names: tuple[str, ...]
    places: np.ndarray  # (factors, columns)
    means: np.ndarray  # (factors, columns)

    def _factors(self, inputs: Matrix) -> np.ndarray:
        """Give the centred factors, (n, factors, columns)."""
        values = dense_floats(inputs[:, self.places.ravel()])
        return values.reshape(-1, *self.places.shape) - self.means

    def columns(self, inputs: Matrix) -> np.ndarray:
        factors = self._factors(inputs)
        return np.where(np.isfinite(factors), factors, 0.0).prod(1)

    def omitted_variance(self, inputs: Matrix) -> np.ndarray:
        """Each column that has a missing factor leaves its whole variance unknown."""
        return (~np.isfinite(self._factors(inputs))).any(1).sum(1).astype(float)


def product_names(features: tuple[str, ...], places: np.ndarray) -> tuple[str, ...]:
    """Name the columns of a product, such as ``arm=drug:month``."""
    return tuple(TIMES.join(features[place] for place in factors) for factors in places.T)
