"""The forms in which a posterior holds everything above W: γ, Ω, V and Z."""

import dataclasses
from typing import Protocol

import numpy as np
from scipy import sparse

from ...models._layout import Layout, group_scale, in_model_order
from ..numerics.grid import cell_edges
from ..numerics.linalg import block_diagonal
from .factors import Draws, Factors

MOST_TASKS_FOR_PAIRS = 50


class Scales(Protocol):
    def draw(self, rng: np.random.Generator, layout: Layout, shifts: np.ndarray) -> Draws:
        """Draws to go with ``shifts``, those of W less its mean, (chain, draw, P, D_shrunk)."""


def derived_sites(draws: Draws, layout: Layout, residual: np.ndarray) -> Draws:
    """``scale`` and Σ, from draws of γ, Ω and V, and from Σ − VVᵀ."""
    task_variance, found = np.full(draws["gamma"].shape[:2], np.diag(residual).mean()), {}
    if (loadings := draws.get("V")) is not None:
        task_variance += (loadings**2).sum(-1).mean(-1)
        if len(residual) <= MOST_TASKS_FOR_PAIRS:
            found["task_covariance"] = loadings @ loadings.mT + residual
    covariances = {n: draws[f"Omega_{n}"] for _, n in layout.shapes if f"Omega_{n}" in draws}
    scale = group_scale(layout, draws["gamma"], covariances, task_variance)
    return found | {"scale": np.asarray(scale)}


@dataclasses.dataclass(frozen=True, eq=False)
class VariationalScales:
    factors: Factors
    residual_variance: float  # the mean diagonal of Σ − VVᵀ

    def draw(self, rng: np.random.Generator, layout: Layout, shifts: np.ndarray) -> Draws:
        from .guide import draw_scale_sites  # loads JAX

        draws = draw_scale_sites(self.factors, layout, int(rng.integers(2**31)), shifts.shape[:2])
        if "V" in draws and self.factors.latent is not None:
            draws["Z"] = self._draw_latent(rng, layout, shifts)
        residual = self.residual_variance * self.factors.residual_shape
        draws |= derived_sites(draws, layout, np.asarray(residual))
        if self.factors.latent is None:  # then only the size of each Ω_i was saved
            return {name: values for name, values in draws.items() if not name.startswith("Omega")}
        return draws

    def _draw_latent(
        self, rng: np.random.Generator, layout: Layout, shifts: np.ndarray
    ) -> np.ndarray:
        q = self.factors.latent
        assert q is not None
        mean = q.mean + q.gain @ shifts
        noise = rng.normal(size=mean.shape).reshape(-1, mean.shape[-1])
        noise = (noise @ block_diagonal(q.roots).T).reshape(mean.shape)
        latent = mean + np.linalg.cholesky(q.covariance) @ noise
        return np.asarray(in_model_order(latent, layout.order))


def on_grid(variances: np.ndarray, place: np.ndarray) -> np.ndarray:
    """The variance at a place that counts cells. Zero is shown as the cell below the grid."""
    edges = cell_edges(variances)
    edges = np.append(2 * edges[0] - edges[1], edges)
    return np.exp(np.interp(place, np.arange(len(edges)), edges))


def draw_cells(
    rng: np.random.Generator, probabilities: np.ndarray, shape: tuple[int, ...]
) -> np.ndarray:
    """Each group's cell of the grid, (chain, draw, Q)."""
    levels = rng.random((*shape, probabilities.shape[1]))
    return np.asarray(sum(levels > reached for reached in np.cumsum(probabilities, axis=0)[:-1]))


@dataclasses.dataclass(frozen=True, eq=False)
class GridScales:
    """EP's posterior of each group's variance, on a grid whose first cell is zero."""

    variances: np.ndarray  # (points,), without the zero
    probabilities: np.ndarray  # (1 + points, Q)
    task_variance: float  # tr Σ / P

    def draw(self, rng: np.random.Generator, layout: Layout, shifts: np.ndarray) -> Draws:
        cells = draw_cells(rng, self.probabilities, shifts.shape[:2])
        scale = on_grid(self.variances, cells + rng.random(cells.shape))
        return {"gamma": self.task_variance / scale, "scale": scale}


@dataclasses.dataclass(frozen=True, eq=False)
class SparseScales:
    """The Gibbs sampler's draws of each group's variance, on a grid whose first cell is zero."""

    variances: np.ndarray  # (points,), without the zero
    cells: sparse.csr_array  # (chain · draw, Q)
    task_variances: np.ndarray  # tr Σ / P, (chain, draw)
    sites: Draws  # the hyperparameters, V, Σ and σ²

    def draw(self, rng: np.random.Generator, layout: Layout, shifts: np.ndarray) -> Draws:
        n_chains, length = shifts.shape[:2]
        rows = np.arange(self.task_variances.size).reshape(n_chains, -1)[:, :length]
        cells = self.cells[rows.ravel()].toarray().reshape(n_chains, length, -1)
        variance = on_grid(self.variances, cells + rng.random(cells.shape))
        sizes = self.task_variances[:, :length]
        draws = {name: values[:, :length] for name, values in self.sites.items()}
        return draws | {"gamma": 1 / variance, "scale": variance * sizes[..., None]}


@dataclasses.dataclass(frozen=True, eq=False)
class SampledScales:
    sites: Draws  # all but W and μ

    def draw(self, rng: np.random.Generator, layout: Layout, shifts: np.ndarray) -> Draws:
        return {name: values[:, : shifts.shape[1]] for name, values in self.sites.items()}
