"""This module has the forms in which a posterior holds the scales: γ, Ω, V and Z.

The site ``scale`` is the prior variance of one weight of a group, (tr Σ/P)(tr Ω_i/D_i)/γ_i. The
data identify this product, but not its three factors.

EP and the Gibbs sampler put each group's variance on a grid. Bin 0 stands for a variance of zero,
and bin k for the interval around ``variances[k − 1]``.
"""

import dataclasses
from typing import Protocol

import numpy as np
from scipy import sparse

from ...models._layout import Layout, group_scale, in_model_order
from ..numerics.grid import bin_edges
from ..numerics.linalg import block_diagonal
from .factors import Draws, Factors

# Each draw of Σ has an entry for every pair of tasks, so draws are kept only for this many tasks.
MAX_TASKS_FOR_PAIRS = 50

# Seeds for JAX are drawn below this, so that they fit in 32 bits with a sign.
JAX_SEED_LIMIT = 2**31


class Scales(Protocol):
    """This is what every form of the scales can do."""

    def draw(self, rng: np.random.Generator, layout: Layout, deviations: np.ndarray) -> Draws:
        """Give draws of the scales that go with draws of W.

        ``deviations`` are those draws of W less its mean, (chain, draw, P, shrunk features).
        """


def derived_sites(draws: Draws, layout: Layout, residual_covariance: np.ndarray) -> Draws:
    """Work out the sites ``scale`` and ``task_covariance`` from draws of γ, Ω and V.

    ``residual_covariance`` is Σ − VVᵀ. Without V, Σ is constant and gets no draws.
    """
    derived = {}
    task_variance = np.full(draws["gamma"].shape[:2], np.diag(residual_covariance).mean())
    if "V" in draws:
        loadings = draws["V"]
        task_variance += (loadings**2).sum(-1).mean(-1)
        if len(residual_covariance) <= MAX_TASKS_FOR_PAIRS:
            derived["task_covariance"] = loadings @ loadings.mT + residual_covariance

    group_covariances = {
        size: draws[f"Omega_{size}"] for _, size in layout.shapes if f"Omega_{size}" in draws
    }
    scale = group_scale(layout, draws["gamma"], group_covariances, task_variance)
    derived["scale"] = np.asarray(scale)
    return derived


@dataclasses.dataclass(frozen=True, eq=False)
class VariationalScales:
    """These are the scales under the paper's guide or the joint guide."""

    factors: Factors
    residual_variance: float  # the mean diagonal of Σ − VVᵀ

    def draw(self, rng: np.random.Generator, layout: Layout, deviations: np.ndarray) -> Draws:
        """Draw γ, Ω and V from their factors, and Z given the draws of W."""
        from .guide import draw_scale_sites  # loads JAX

        seed = int(rng.integers(JAX_SEED_LIMIT))
        draws = draw_scale_sites(self.factors, layout, seed, deviations.shape[:2])
        is_from_default_file = self.factors.latent is None
        if "V" in draws and not is_from_default_file:
            draws["Z"] = self._draw_latent(rng, layout, deviations)
        residual_covariance = self.residual_variance * self.factors.residual_shape
        draws |= derived_sites(draws, layout, np.asarray(residual_covariance))
        if is_from_default_file:
            # Only the size of each Ω_i was saved, which is enough for ``scale`` but no more.
            return {name: values for name, values in draws.items() if not name.startswith("Omega")}
        return draws

    def _draw_latent(
        self, rng: np.random.Generator, layout: Layout, deviations: np.ndarray
    ) -> np.ndarray:
        """Draw from q(Z | W), with the features in model order, (chain, draw, K, D)."""
        q = self.factors.latent
        assert q is not None
        mean = q.mean + q.gain @ deviations
        noise = rng.normal(size=mean.shape).reshape(-1, mean.shape[-1])
        noise = (noise @ block_diagonal(q.roots).T).reshape(mean.shape)
        latent = mean + np.linalg.cholesky(q.covariance) @ noise
        return np.asarray(in_model_order(latent, layout.order))


def draw_bins(
    rng: np.random.Generator, probabilities: np.ndarray, shape: tuple[int, ...]
) -> np.ndarray:
    """Draw each group's bin of the grid, (*shape, Q), from its probabilities, (bins, Q)."""
    uniforms = rng.random((*shape, probabilities.shape[1]))
    cumulative = np.cumsum(probabilities, axis=0)
    return np.asarray(sum(uniforms > bin_end for bin_end in cumulative[:-1]))


def draw_within_bins(
    rng: np.random.Generator, variances: np.ndarray, bins: np.ndarray
) -> np.ndarray:
    """Draw a variance within each of these bins, uniformly in its logarithm.

    ``variances`` is the grid without its zero. Zero has no logarithm, so it is shown as one more
    bin just below the grid.
    """
    log_edges = bin_edges(variances)
    log_edges = np.append(2 * log_edges[0] - log_edges[1], log_edges)
    positions = bins + rng.random(bins.shape)
    return np.exp(np.interp(positions, np.arange(len(log_edges)), log_edges))


@dataclasses.dataclass(frozen=True, eq=False)
class GridScales:
    """This is the posterior of each group's variance on a grid, as EP gives it."""

    variances: np.ndarray  # the grid without its zero, (points,)
    probabilities: np.ndarray  # (1 + points, Q)
    task_variance: float  # tr Σ / P

    def draw(self, rng: np.random.Generator, layout: Layout, deviations: np.ndarray) -> Draws:
        """Draw each group's variance, independently of W."""
        bins = draw_bins(rng, self.probabilities, deviations.shape[:2])
        scale = draw_within_bins(rng, self.variances, bins)
        return {"gamma": self.task_variance / scale, "scale": scale}


@dataclasses.dataclass(frozen=True, eq=False)
class SparseScales:
    """These are the Gibbs sampler's draws of each group's variance, most of which are in bin 0."""

    variances: np.ndarray  # the grid without its zero, (points,)
    grid_indices: sparse.csr_array  # each group's bin, (chain · draw, Q)
    task_variances: np.ndarray  # tr Σ / P, (chain, draw)
    sites: Draws  # the hyperparameters, V, Σ and σ²

    def draw(self, rng: np.random.Generator, layout: Layout, deviations: np.ndarray) -> Draws:
        """Give the first draws of each chain, with each variance spread over its bin."""
        n_chains, n_draws = deviations.shape[:2]
        rows = np.arange(self.task_variances.size).reshape(n_chains, -1)[:, :n_draws]
        bins = self.grid_indices[rows.ravel()].toarray().reshape(n_chains, n_draws, -1)
        variance = draw_within_bins(rng, self.variances, bins)
        scale = variance * self.task_variances[:, :n_draws, None]
        draws = {name: values[:, :n_draws] for name, values in self.sites.items()}
        return draws | {"gamma": 1 / variance, "scale": scale}


@dataclasses.dataclass(frozen=True, eq=False)
class SampledScales:
    """These are a sampler's draws of every site but W and μ."""

    sites: Draws

    def draw(self, rng: np.random.Generator, layout: Layout, deviations: np.ndarray) -> Draws:
        """Give the first draws of each chain."""
        n_draws = deviations.shape[1]
        return {name: values[:, :n_draws] for name, values in self.sites.items()}
