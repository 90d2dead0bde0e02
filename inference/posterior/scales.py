"""This module has the forms in which a posterior holds the scales: γ, Ω, V and Z.

The site ``scale`` is the prior variance of one weight of a group, (tr Σ/P)(tr Ω_i/D_i)/γ_i. The
data identify this product, but not its three factors.

EP and the Gibbs sampler put each group's variance on a grid. Bin 0 stands for any variance below
the grid, zero included, and bin k for the interval around ``variances[k − 1]``.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ...models._layout import Layout, group_scale, in_model_order
from ..numerics.grid import bin_edges
from ..numerics.linalg import block_diagonal
from .below_grid import GammaPrior, draw_below_grid
from .cavities import Cavities
from .factors import Draws, Factors

# Each draw of Σ has an entry for every pair of tasks, so draws are kept only for this many tasks.
MAX_TASKS_FOR_PAIRS = 50

# Seeds for JAX are drawn below this, so that they fit in 32 bits with a sign.
JAX_SEED_LIMIT = 2**31

# The draws of ln γ can be in the thousands. Those of γ and of ``scale`` stop where ln γ is this, so
# that their fourth moments, which ArviZ's diagnostics use, do not overflow.
_MAX_LOG_GAMMA = 150.0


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

    def draw(
        self,
        rng: np.random.Generator,
        layout: Layout,
        shape: tuple[int, ...],
        deviations: np.ndarray | None = None,
    ) -> Draws:
        """Draw γ, Ω and V from their factors, with this leading shape.

        Given ``deviations``, which are draws of the shrunk weights less their mean, draw Z too.
        """
        from .guide import draw_scale_sites  # loads JAX

        seed = int(rng.integers(JAX_SEED_LIMIT))
        draws = draw_scale_sites(self.factors, layout, seed, shape)
        is_from_default_file = self.factors.latent is None
        if "V" in draws and not is_from_default_file and deviations is not None:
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


class GammaDraws(NamedTuple):
    """These are draws of each group's precision, (chain, draw, groups) each."""

    log_gamma: np.ndarray
    is_on: np.ndarray  # False where a point mass has switched the group off, whatever its γ

    @property
    def gamma(self) -> np.ndarray:
        """Give γ, limited so that it is finite."""
        return np.exp(np.minimum(self.log_gamma, _MAX_LOG_GAMMA))

    @property
    def variance(self) -> np.ndarray:
        """Give 1/γ, or zero for a group that is off."""
        return np.where(self.is_on, 1 / self.gamma, 0.0)

    def reordered(self, order: np.ndarray) -> "GammaDraws":
        """Put each group's draws in a new order, (chain · draw, groups)."""
        return GammaDraws._make(
            np.take_along_axis(values.reshape(order.shape), order, axis=0).reshape(values.shape)
            for values in self
        )

    def sites(self, task_variance: np.ndarray | float) -> Draws:
        """Give the sites, for Ω_i = I and a Σ with this mean diagonal."""
        scale = task_variance * self.variance
        return {"gamma": self.gamma, "log_gamma": self.log_gamma, "scale": scale}


def draw_gamma(
    rng: np.random.Generator, grid: np.ndarray, bins: np.ndarray, prior: GammaPrior
) -> GammaDraws:
    """Draw γ given each group's bin, (chain, draw, groups), on this grid of 1/γ.

    Within a bin of the grid, ln γ is uniform. Below the grid it has the prior's tail. If the prior
    has no density to draw from, such a variance is shown in one more bin just below the grid.
    """
    log_edges = bin_edges(grid)
    all_log_edges = np.append(2 * log_edges[0] - log_edges[1], log_edges)
    positions = np.concatenate(bins + rng.random(bins.shape))
    log_gamma = -np.interp(positions, np.arange(len(all_log_edges)), all_log_edges)
    drawn = draw_below_grid(rng, prior, -log_edges[0], log_gamma, np.concatenate(bins == 0))
    return GammaDraws._make(values.reshape(bins.shape) for values in drawn)


@dataclasses.dataclass(frozen=True, eq=False)
class GridScales:
    """This is the posterior of each group's scale on a grid, as EP gives it."""

    variances: np.ndarray  # the grid without its zero, (points,)
    probabilities: np.ndarray  # (1 + points, Q)
    task_variance: float  # tr Σ / P
    cavities: Cavities | None = None  # EP's, which a default file lacks
    # After screening, ``probabilities`` covers only these groups. All others are below the grid.
    groups: np.ndarray | None = None

    def probabilities_of(self, groups: np.ndarray) -> np.ndarray:
        """Give the probabilities of these groups' bins, (1 + points, groups)."""
        if self.groups is None:
            return self.probabilities[:, groups]
        probabilities = np.zeros((len(self.probabilities), len(groups)))
        probabilities[0] = 1
        _, places, held_places = np.intersect1d(groups, self.groups, return_indices=True)
        probabilities[:, places] = self.probabilities[:, held_places]
        return probabilities

    def tilted_probabilities(self, groups: np.ndarray) -> np.ndarray:
        """Give those probabilities, with each duplicate feature standing for its whole set."""
        probabilities = self.probabilities_of(groups)
        first_duplicates = None if self.cavities is None else self.cavities.first_duplicates
        if first_duplicates is not None:
            counts = np.bincount(first_duplicates)[first_duplicates[groups]]
            probabilities *= counts
            probabilities[0] = (probabilities[0] - (counts - 1)).clip(0)
        return probabilities


@dataclasses.dataclass(frozen=True, eq=False)
class SparseScales:
    """These are the Gibbs sampler's draws of each group's variance, most of which are in bin 0."""

    variances: np.ndarray  # the grid of 1/γ without its zero, (points,)
    grid_indices: sparse.csr_array  # each group's bin, (chain · draw, Q)
    task_variances: np.ndarray  # tr Σ / P, (chain, draw)
    sites: Draws  # the hyperparameters, V, Σ and σ²

    def first_bins(self, length: int, groups: np.ndarray) -> np.ndarray:
        """Give these groups' bins in the first draws of each chain, (chain, length, groups)."""
        n_chains = len(self.task_variances)
        rows = np.arange(self.task_variances.size).reshape(n_chains, -1)[:, :length]
        bins = self.grid_indices[rows.ravel()][:, groups].toarray()
        return np.asarray(bins.reshape(*rows.shape, -1))


@dataclasses.dataclass(frozen=True, eq=False)
class SampledScales:
    """These are a sampler's draws of every site but W and μ."""

    sites: Draws


# The forms of the scales, apart from the factors of the guide "groups".
type Scales = VariationalScales | GridScales | SparseScales | SampledScales
