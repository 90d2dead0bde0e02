"""Missing values, labels, ordinal levels and limits as latent Gaussian cells, each within an
interval.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr, ndtri_exp

from ...models._arrays import outer
from ...models._hierarchy import split_weights
from ...models._hyperparameters import Hyperprior
from ...models._likelihoods.latent import standard_ends, truncated
from ...models._likelihoods.tasks import TaskLikelihoods
from ..conditionals.background import Axes
from ..data.batches import Batch, internal_batch
from ..data.problem import Problem
from ..data.regression import Data
from ..memory import require_memory
from .state import Noise, State, accepts


def truncated_normal(rng: np.random.Generator, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Standard, by inversion. The interval is mirrored into the lower tail, where ln Φ is exact.

    SciPy's ``truncnorm`` takes ten times as long, and this runs in every sweep.
    """
    sign = np.where(low > -high, -1.0, 1.0)
    below = log_ndtr(np.minimum(sign * low, sign * high))
    above = log_ndtr(np.maximum(sign * low, sign * high))
    proportion = 1 - rng.random(low.shape)
    return sign * ndtri_exp(above + np.log(proportion + (1 - proportion) * np.exp(below - above)))


def truncated_mean(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Give the mean of a standard normal that is cut to each interval."""
    return np.asarray(truncated(*standard_ends(low, high, np.zeros(()), np.ones(())))[0])


class LatentCells(NamedTuple):
    rows: Batch  # whose features are the axes, U
    likelihoods: TaskLikelihoods

    @classmethod
    def of(cls, problem: Problem, axes: Axes) -> "LatentCells":
        """A row that counts several times is repeated, as each copy has cells of its own."""
        whole = problem.source.whole
        assert whole is not None
        require_memory(3 * whole.sample_weights.sum() * whole.width, "The repeated rows")
        copies, weights = split_weights(whole.sample_weights)
        whole = whole.take(copies)._replace(sample_weights=weights)
        rows = internal_batch(problem.preprocessing, whole)
        rows = rows._replace(features=rows.features * axes.weights @ axes.features / axes.spectrum)
        return cls(rows, problem.hierarchy.likelihoods)

    def intervals(self, parameters: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """N×P each. The two ends are equal where the target is observed as it is."""
        targets, is_missing = self.rows.targets, np.isnan(self.rows.targets)
        low, high = self.likelihoods.apply(
            lambda likelihood: likelihood._latent_interval, targets, parameters=parameters
        )
        return np.where(is_missing, -np.inf, low), np.where(is_missing, np.inf, high)

    @property
    def counts(self) -> np.ndarray:
        """Of each task's residuals. A latent cell is one, whatever its row's sample weight."""
        return np.where(np.equal(*self.intervals()), self.rows.sample_weights[:, None], 1.0).sum(0)

    def _draw_parameters(
        self, rng: np.random.Generator, p: int, free: np.ndarray, mean: np.ndarray, variance: float
    ) -> np.ndarray:
        """A Metropolis step for one task's, with its latent cells integrated out."""
        likelihood, y = self.likelihoods.of_task[p], self.rows.targets[:, p]
        hyperprior = Hyperprior(*(part[:, p] for part in self.likelihoods.parameters))

        def log_density(free: np.ndarray) -> float:
            logs = likelihood._at(free)._log_prob(y, mean, np.array(variance))
            log_likelihood = (self.rows.sample_weights * logs)[~np.isnan(y)].sum()
            return log_likelihood + hyperprior.log_density(free).sum()

        step = np.exp(rng.uniform(-1, 1.5)) / np.sqrt(len(y))
        trial = free + step * rng.standard_normal(len(free))
        is_inside = ((hyperprior.low <= trial) & (trial <= hyperprior.high)).all()
        return trial if is_inside and accepts(rng, log_density(trial) - log_density(free)) else free

    def _with_missing_redrawn(
        self, rng: np.random.Generator, residuals: np.ndarray, noise: Noise
    ) -> np.ndarray:
        """Draw a row's missing residuals together, through its factors given the other residuals.

        One at a time, two missing replicates would hold each other in place.
        """
        is_missing = np.isnan(self.rows.targets)
        rows = np.flatnonzero(is_missing.sum(1) > 1)
        if not len(rows):
            return residuals
        loadings, rank = noise.loadings, noise.loadings.shape[1]
        precisions = ~is_missing[rows] / noise.diagonal
        information = np.eye(rank) + np.tensordot(precisions, outer(loadings), 1)
        # The posterior mean of perturbed data, with a perturbed prior mean, is a posterior draw.
        spread = self.rows.sample_weights[rows, None] ** -0.5
        own_noise = spread * rng.normal(0, noise.diagonal**0.5, precisions.shape)
        scores = (precisions * (residuals[rows] + own_noise)) @ loadings
        scores += spread * rng.standard_normal(scores.shape)
        factors = np.linalg.solve(information, scores[..., None])[..., 0]
        redrawn = residuals.copy()
        redrawn[rows] = np.where(
            is_missing[rows], factors @ loadings.T + own_noise, residuals[rows]
        )
        return redrawn

    def draw(
        self, rng: np.random.Generator, state: State, fits: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The cells and the likelihoods' parameters, a task at a time, given W's fits on the axes.

        With Λ = Ψ⁻¹, a residual is N(r_p − (Λr)_p/Λ_pp, 1/Λ_pp) given the others in its row, and is
        cut to its interval. A row whose weight w is not 1 stands for the average of w such draws.
        Its distance from their mean is divided by √w, which gives it the mean and variance of that
        average. That is exact for a missing value, and close for a cell that is cut.
        """
        assert state.latent is not None
        rows, parameters = self.rows, state.parameters.copy()
        fit = np.asarray(rows.predictor(fits, state.intercepts))
        residuals, precision = state.latent - fit, np.linalg.inv(state.noise.matrix)
        low, high = self.intervals(parameters)
        is_weighted = (rows.sample_weights != 1).any()
        if state.noise.loadings.any():
            residuals = self._with_missing_redrawn(rng, residuals, state.noise)
        for p in np.flatnonzero((low < high).any(0)).tolist():
            mean = fit[:, p] + residuals[:, p] - residuals @ precision[p] / precision[p, p]
            if self.likelihoods.of_task[p]._ranges():
                parameters[:, p] = self._draw_parameters(
                    rng, p, parameters[:, p], mean, 1 / precision[p, p]
                )
                low, high = self.intervals(parameters)
            cells = low[:, p] < high[:, p]
            mean, std = mean[cells], precision[p, p] ** -0.5
            ends = (low[cells, p] - mean) / std, (high[cells, p] - mean) / std
            shifts = truncated_normal(rng, *ends)
            if is_weighted:
                centres = truncated_mean(*ends)
                shifts = centres + (shifts - centres) / np.sqrt(rows.sample_weights[cells])
            residuals[cells, p] = mean + std * shifts - fit[cells, p]
        latent = fit + residuals
        return latent if is_weighted else np.clip(latent, low, high), parameters

    def completed(self, data: Data, latent: np.ndarray) -> Data:
        """The data, as if these cells had been observed."""
        products = latent.T * self.rows.sample_weights @ latent
        return data._replace(response=self.rows.response(latent, False), target_products=products)
