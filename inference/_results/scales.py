"""The forms in which a posterior holds everything above W: γ, Ω, V and Z."""

import dataclasses
from typing import Any

import numpy as np

from ...models._layout import Layout
from .._data.feature_map import block_diagonal
from .._vi.factors import QGamma, QLatent, QLoadings, QOmega

type Draws = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True, eq=False)
class VariationalScales:
    """The factors of q other than q(W) and q(μ), in solver order."""

    gamma: QGamma
    omegas: tuple[QOmega | None, ...]
    loadings: QLoadings
    latent: QLatent
    residual_variance: float  # the mean diagonal of Σ − VVᵀ

    def draw(self, rng: np.random.Generator, layout: Layout, shifts: np.ndarray) -> Draws:
        """Draws to go with ``shifts``, the draws of W − M_W, (chain, draw, P, D_shrunk)."""
        from .guide import draw_scale_sites

        shape, (n_tasks, rank) = shifts.shape[:2], self.loadings.mean.shape
        draws = draw_scale_sites(self, layout, int(rng.integers(2**31)), shape)
        spread = np.ones_like(draws["gamma"])
        for groups, (_, size) in zip(layout.buckets, layout.shapes, strict=True):
            if f"Omega_{size}" in draws:
                spread[..., groups] = np.einsum("...aa", draws[f"Omega_{size}"]) / size
        task_variance = np.full(shape, self.residual_variance)
        if rank:
            task_variance += (draws["V"] ** 2).sum((-2, -1)) / n_tasks
            noise = rng.normal(size=(np.prod(shape) * rank, shifts.shape[-1]))
            noise = (noise @ block_diagonal(self.latent.roots).T).reshape(*shape, rank, -1)
            latent = self.latent.mean + self.latent.gain @ shifts
            latent += np.linalg.cholesky(self.latent.covariance) @ noise
            draws["Z"] = latent[..., np.argsort(layout.order)]
        return draws | {"scale": task_variance[..., None] * spread / draws["gamma"]}


@dataclasses.dataclass(frozen=True, eq=False)
class GridScales:
    """EP's posterior of each group's variance, on a geometric grid whose first cell is zero."""

    variances: np.ndarray  # (G − 1,), without the zero
    probabilities: np.ndarray  # (G, Q)
    task_variance: float  # tr Σ / P

    def draw(self, rng: np.random.Generator, layout: Layout, shifts: np.ndarray) -> Draws:
        """Spread each draw over its cell. Zero is shown as the cell below the grid."""
        shape = (*shifts.shape[:2], self.probabilities.shape[1])
        levels, place = rng.random(shape), rng.random(shape) - 1.5
        for reached in np.cumsum(self.probabilities, axis=0)[:-1]:
            place += levels > reached
        scale = self.variances[0] * (self.variances[1] / self.variances[0]) ** place
        return {"gamma": self.task_variance / scale, "scale": scale}


@dataclasses.dataclass(frozen=True, eq=False)
class SampledScales:
    """NUTS's draws of each site but W and μ, and the sampler's statistics."""

    sites: dict[str, Any]
    statistics: dict[str, Any]
    noise_roots: np.ndarray  # (chain, draw, P), or (chain, draw, P, P) if correlated


type Scales = VariationalScales | GridScales | SampledScales
