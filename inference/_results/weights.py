"""The forms in which a posterior holds W, in internal coordinates (see ``Preprocessing``)."""

import dataclasses
import math
from typing import Protocol

import numpy as np
from scipy import sparse

from ...models._arrays import Array
from .._data.regression import Offsets
from .._helpers.memory import require_memory
from .._numerics.backend import map_arrays
from .._numerics.solver import Covariance
from .._numerics.sparse_blocks import block_diagonal

_CHAINS = 4
_DEFAULT_DRAWS = 1000
_DEFAULT_FLOATS = 25_000_000


class Weights(Protocol):
    @property
    def mean(self) -> np.ndarray:
        """(P, D + 1)."""

    @property
    def n_components(self) -> int: ...

    @property
    def is_from_rows(self) -> bool:
        """Whether it holds a factor that is derived from individual rows."""

    def components(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """W·x as an equal mixture of normals: means and variances, (components, rows, P)."""

    def draw(self, rng: np.random.Generator, n_draws: int | None) -> np.ndarray:
        """Joint draws, (chain, draw, P, D + 1); by default as many as suit this form."""


@dataclasses.dataclass(frozen=True, eq=False)
class GaussianWeights:
    """A Gaussian in factored form, from VI or EP."""

    mean: np.ndarray
    covariance: Covariance  # of the shrunk columns
    offset_variance: np.ndarray  # (P, covariates + 1)

    n_components = 1

    @classmethod
    def of(
        cls, mean: Array, covariance: Covariance, offsets: Offsets, n_rows: int
    ) -> "GaussianWeights":
        """Bring a solution to the host, keeping no more axes than there were rows."""
        covariance = map_arrays(np.asarray, covariance)
        if n_rows < len(covariance.spectrum):
            spectrum = covariance.spectrum[-n_rows:]
            basis = covariance.basis[-n_rows:] * np.sqrt(spectrum)[:, None]
            covariance = covariance._replace(spectrum=spectrum, basis=basis)
        return cls(np.hstack([mean, offsets.mean]), covariance, np.array(offsets.variance))

    @property
    def is_from_rows(self) -> bool:
        return self.covariance.is_low_rank

    def variance(self, rows: np.ndarray | sparse.csr_array) -> np.ndarray:
        """Var(W·x), (n, P)."""
        covariance, n_shrunk = self.covariance, self.covariance.basis.shape[1]
        white = rows[:, :n_shrunk] @ block_diagonal(covariance.roots)
        alpha, beta = covariance.gains()
        rotated = (white @ covariance.basis.T) ** 2 @ beta.T + np.outer((white**2).sum(1), alpha)
        variance = np.maximum(rotated, 0) @ (covariance.task_basis**2).T
        return variance + rows[:, n_shrunk:] ** 2 @ self.offset_variance.T

    def components(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return (rows @ self.mean.T)[None], self.variance(rows)[None]

    def draw(self, rng: np.random.Generator, n_draws: int | None) -> np.ndarray:
        if n_draws is None:
            n_draws = min(_DEFAULT_DRAWS, max(_CHAINS, _DEFAULT_FLOATS // self.mean.size))
        require_memory(4 * n_draws * self.mean.size, f"{n_draws:,} draws of W", "Ask for fewer.")
        n_chains = _CHAINS if n_draws % _CHAINS == 0 else 1
        n_shrunk, root = self.covariance.basis.shape[1], block_diagonal(self.covariance.roots)
        noise = rng.normal(size=(n_chains, n_draws // n_chains, *self.mean.shape))
        for chain in noise:
            white = self.covariance.color(chain[..., :n_shrunk])
            chain[..., :n_shrunk] = (white.reshape(-1, n_shrunk) @ root.T).reshape(white.shape)
        noise[..., n_shrunk:] *= np.sqrt(self.offset_variance)
        return self.mean + noise


@dataclasses.dataclass(frozen=True, eq=False)
class SampledWeights:
    """A sampler's draws."""

    draws: np.ndarray  # (chain, draw, P, D + 1)

    is_from_rows = False

    @property
    def n_components(self) -> int:
        return self.draws.shape[0] * self.draws.shape[1]

    @property
    def mean(self) -> np.ndarray:
        return self.draws.mean((0, 1))

    def components(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        flat = self.draws.reshape(self.n_components, *self.draws.shape[2:])
        return rows @ flat.mT, np.zeros((1, 1, flat.shape[1]))

    def draw(self, rng: np.random.Generator, n_draws: int | None) -> np.ndarray:
        """The first of each chain."""
        if n_draws is None:
            return self.draws
        return self.draws[:, : math.ceil(n_draws / len(self.draws))]


@dataclasses.dataclass(frozen=True, eq=False)
class MeanWeights:
    """Means alone, with one variance per task that stands for every row."""

    mean: np.ndarray
    typical_variance: np.ndarray

    n_components = 1
    is_from_rows = False

    def components(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return (rows @ self.mean.T)[None], self.typical_variance[None, None]

    def draw(self, rng: np.random.Generator, n_draws: int | None) -> np.ndarray:
        raise ValueError("There is nothing to draw: this posterior holds means only.")
