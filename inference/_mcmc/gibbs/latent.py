"""Labels and gaps as latent Gaussian cells, each known only to lie in an interval."""

from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr, ndtri_exp

from ..._data.batches import Batch, internal_batch
from ..._data.problem import Problem
from ..._data.regression import Data
from ..._helpers.memory import require_memory
from .state import State


def truncated_normal(rng: np.random.Generator, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Standard, by inversion. The interval is mirrored into the lower tail, where ln Φ is exact."""
    sign = np.where(low > -high, -1.0, 1.0)
    below, above = (
        log_ndtr(np.minimum(sign * low, sign * high)),
        log_ndtr(np.maximum(sign * low, sign * high)),
    )
    share = 1 - rng.random(low.shape)
    return sign * ndtri_exp(above + np.log(share + (1 - share) * np.exp(below - above)))


def refusal(problem: Problem) -> str | None:
    """Why the latent cells of this problem cannot be drawn, if they cannot."""
    if problem.is_complete:
        return None
    if (whole := problem.source.whole) is None:
        return "needs the rows in memory, unless the targets are continuous and complete"
    hierarchy = problem.hierarchy
    is_plain = hierarchy.likelihoods.is_conjugate.all() and hierarchy.noise != "correlated"
    if (whole.frequencies % 1).any() and not is_plain:
        return "needs a sample_weight in whole numbers for labels, and for gaps in correlated noise"
    return None


class LatentCells(NamedTuple):
    rows: Batch
    low: np.ndarray  # N×P; equal to ``high`` where the target is observed as it is
    high: np.ndarray

    @classmethod
    def of(cls, problem: Problem) -> "LatentCells":
        """A row that counts several times is repeated, as each copy has cells of its own."""
        whole = problem.source.whole
        assert whole is not None
        if not (whole.frequencies % 1).any():
            require_memory(3 * whole.frequencies.sum() * whole.width, "The repeated rows")
            copies = np.repeat(np.arange(len(whole.targets)), whole.frequencies.astype(int))
            whole = whole.take(copies)._replace(frequencies=np.ones(len(copies)))
        rows = internal_batch(problem.preprocessing, whole)
        rows = rows._replace(features=np.asfortranarray(rows.features))
        likelihoods, is_gap = problem.hierarchy.likelihoods, np.isnan(rows.targets)
        low, high = likelihoods.apply(lambda kind: kind.latent_interval, rows.targets)
        return cls(rows, np.where(is_gap, -np.inf, low), np.where(is_gap, np.inf, high))

    @property
    def counts(self) -> np.ndarray:
        """Of each task's residuals. A latent cell is one, whatever its row's frequency."""
        return np.where(self.low == self.high, self.rows.frequencies[:, None], 1.0).sum(0)

    def draw(self, rng: np.random.Generator, state: State) -> np.ndarray:
        """A task at a time: with Λ = Ψ⁻¹, a residual is N(r_p − (Λr)_p/Λ_pp, 1/Λ_pp) given the
        others in its row, and is cut to its interval. Independent tasks are drawn at once.
        """
        assert state.latent is not None
        rows, effects, noise = self.rows, state.effects, state.noise.matrix
        fit = rows.features[:, effects.columns] @ effects.weights.T + rows.offsets @ state.offsets.T
        residuals, precision = state.latent - fit, np.linalg.inv(noise)
        is_latent, is_diagonal = self.low < self.high, not np.triu(noise, 1).any()
        for p in [slice(None)] if is_diagonal else np.flatnonzero(is_latent.any(0))[:, None]:
            own, cells = np.diag(precision)[p], is_latent[:, p]
            mean = (residuals[:, p] - residuals @ precision[:, p] / own)[cells]
            std = np.outer(rows.frequencies, own)[cells] ** -0.5
            low, high = ((end[:, p] - fit[:, p])[cells] - mean for end in (self.low, self.high))
            drawn = residuals[:, p]
            drawn[cells] = mean + std * truncated_normal(rng, low / std, high / std)
            residuals[:, p] = drawn
        return np.clip(fit + residuals, self.low, self.high)

    def completed(self, data: Data, latent: np.ndarray) -> Data:
        """The data, as if these cells had been observed."""
        products = latent.T * self.rows.frequencies @ latent
        return data._replace(response=self.rows.response(latent, False), target_products=products)
