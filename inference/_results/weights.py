"""The forms in which a posterior holds W, in internal coordinates (see ``Preprocessing``).

Each gives the law of W·x for rows x as an equal mixture of normals along a first axis.
"""

import dataclasses
from typing import Any

import jax
import numpy as np

from .._data.feature_map import block_diagonal
from .._numerics.solver import Covariance


@dataclasses.dataclass(frozen=True, eq=False)
class GaussianWeights:
    """A Gaussian in factored form, from VI or EP."""

    mean: np.ndarray  # (P, D + 1)
    covariance: Covariance  # of the shrunk columns
    offset_variance: np.ndarray  # (P, covariates + 1)

    n_components = 1

    @classmethod
    def of(cls, solution: Any, offsets: Any, n_rows: int) -> "GaussianWeights":
        """Bring a solution to the host, keeping no more axes than there were rows."""
        (mean, covariance), (offset_mean, variance) = jax.tree.map(np.array, (solution, offsets))
        if n_rows < len(covariance.spectrum):
            spectrum = covariance.spectrum[-n_rows:]
            basis = covariance.basis[-n_rows:] * np.sqrt(spectrum)[:, None]
            covariance = covariance._replace(spectrum=spectrum, basis=basis)
        return cls(np.hstack([mean, offset_mean]), covariance, variance)

    def variance(self, rows: Any) -> np.ndarray:
        """Var(W·x), (n, P), for dense or sparse rows."""
        covariance, n_shrunk = self.covariance, self.covariance.basis.shape[1]
        white = rows[:, :n_shrunk] @ block_diagonal(covariance.roots)
        alpha, beta = covariance.gains()
        rotated = (white @ covariance.basis.T) ** 2 @ beta.T + np.outer((white**2).sum(1), alpha)
        variance = np.maximum(rotated, 0) @ (covariance.task_basis**2).T
        return variance + rows[:, n_shrunk:] ** 2 @ self.offset_variance.T

    def components(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return (rows @ self.mean.T)[None], self.variance(rows)[None]

    def draw(self, rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
        """Joint draws, (chain, draw, P, D + 1)."""
        n_shrunk, root = self.covariance.basis.shape[1], block_diagonal(self.covariance.roots)
        noise = rng.normal(size=(*shape, *self.mean.shape))
        for chain in noise:
            white = self.covariance.color(chain[..., :n_shrunk])
            chain[..., :n_shrunk] = (white.reshape(-1, n_shrunk) @ root.T).reshape(white.shape)
        noise[..., n_shrunk:] *= np.sqrt(self.offset_variance)
        return self.mean + noise


@dataclasses.dataclass(frozen=True, eq=False)
class SampledWeights:
    """Draws from NUTS."""

    draws: np.ndarray  # (chain, draw, P, D + 1)

    @property
    def n_components(self) -> int:
        return self.draws.shape[0] * self.draws.shape[1]

    @property
    def mean(self) -> np.ndarray:
        return self.draws.mean((0, 1))

    def components(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        flat = self.draws.reshape(self.n_components, *self.draws.shape[2:])
        return rows @ flat.mT, np.zeros((1, 1, 1))


@dataclasses.dataclass(frozen=True, eq=False)
class MeanWeights:
    """Means alone, with one variance per task that stands for every row."""

    mean: np.ndarray
    typical_variance: np.ndarray

    n_components = 1

    def components(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return (rows @ self.mean.T)[None], self.typical_variance[None, None]


type Weights = GaussianWeights | SampledWeights | MeanWeights
