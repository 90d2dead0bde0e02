"""This module draws the latent values behind the observations that are not Gaussian.

A label, an ordinal level or a censored value says only that a latent Gaussian value lies within an
interval. A missing value has the whole line as its interval. A class says that its latent value is
the largest among its target's classes. Once these latent values are drawn, every other step of the
sweep can treat the targets as Gaussian and complete.
"""

from typing import NamedTuple

import numpy as np

from ...models._arrays import outer
from ...models._hierarchy import split_weights
from ...models._hyperparameters import Hyperprior
from ...models._likelihoods.largest_normal import draw_winner, winner_posterior
from ...models._likelihoods.tasks import TaskLikelihoods
from ...models._likelihoods.truncated_normal import standard_ends, truncated_moments
from ..conditionals.background import Eigenbasis
from ..data.batches import Batch, internal_batch
from ..data.problem import Problem
from ..data.regression import Data
from ..memory import require_memory
from .random_draws import accepts, truncated_normal
from .state import Noise, State

# While the rows are prepared, about this many copies of them are in memory at once.
_N_COPIES_OF_ROWS = 3
# A Metropolis step of a likelihood's parameters is a random multiple of 1/√N, since the width of
# their posterior is known only roughly. The logarithm of the multiple is uniform in this range.
_LOG_STEP_RANGE = (-1, 1.5)


def _truncated_mean(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Give the mean of a standard normal that is truncated to each interval."""
    return np.asarray(truncated_moments(*standard_ends(low, high, np.zeros(()), np.ones(())))[0])


def _draw_within_intervals(
    rng: np.random.Generator,
    mean: np.ndarray,
    std: float,
    low: np.ndarray,
    high: np.ndarray,
    sample_weights: np.ndarray | None,
) -> np.ndarray:
    """Draw from normal distributions that are truncated to these intervals.

    A row whose sample weight w is not 1 stands for the average of w such draws. Its distance from
    their mean is divided by √w, which gives it the mean and the variance of that average. That is
    exact for a missing value, and close for a value that is truncated.
    """
    standard_low = (low - mean) / std
    standard_high = (high - mean) / std
    standard_draws = truncated_normal(rng, standard_low, standard_high)
    if sample_weights is not None:
        centres = _truncated_mean(standard_low, standard_high)
        standard_draws = centres + (standard_draws - centres) / np.sqrt(sample_weights)
    return mean + std * standard_draws


def _draw_class_residuals(
    rng: np.random.Generator, targets: np.ndarray, fits: np.ndarray, sample_weights: np.ndarray
) -> np.ndarray:
    """Draw the residuals of one target's classes jointly, N×K. They share no noise with any task.

    The observed class is drawn first, and the other classes below it. Sample weights are treated
    as in ``_draw_within_intervals``.
    """
    is_winner = targets > 0
    is_observed = is_winner.any(1)
    ceilings = np.full(fits.shape, np.inf)
    winners = draw_winner(rng, is_winner[is_observed], fits[is_observed])
    ceilings[is_observed] = winners - fits[is_observed]
    rivals = truncated_normal(rng, np.full(fits.size, -np.inf), ceilings.ravel())
    residuals = np.where(is_winner, ceilings, rivals.reshape(fits.shape))
    if (sample_weights == 1).all():
        return residuals
    # With unit noise, the mean of a residual is its score.
    scores, _ = winner_posterior(is_winner, fits, np.ones(())).score_and_information()
    centres = np.where(is_observed[:, None], scores, 0.0)
    return centres + (residuals - centres) / np.sqrt(sample_weights[:, None])


class LatentTargets(NamedTuple):
    """This holds the rows and the likelihoods from which the latent values are drawn."""

    rows: Batch  # Its features are the eigenvectors U, which map rotated rows back to these rows.
    likelihoods: TaskLikelihoods

    @classmethod
    def of(cls, problem: Problem, components: Eigenbasis) -> "LatentTargets":
        """Prepare the rows. A row that counts several times is repeated.

        Each copy of such a row has separate latent values.
        """
        all_rows = problem.source.whole
        assert all_rows is not None
        n_floats = _N_COPIES_OF_ROWS * all_rows.sample_weights.sum() * all_rows.width
        require_memory(n_floats, "Repeating each row as many times as its sample weight")
        row_of_copy, sample_weights = split_weights(all_rows.sample_weights)
        repeated = all_rows.take(row_of_copy)._replace(sample_weights=sample_weights)
        rows = internal_batch(problem.preprocessing, repeated)
        # U = X diag(a) X̃ᵀ diag(s)⁻¹
        scaled_eigenvectors = rows.features * components.weights @ components.features
        rows = rows._replace(features=scaled_eigenvectors / components.spectrum)
        return cls(rows, problem.hierarchy.likelihoods)

    def intervals(self, parameters: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Give the lower and the upper end of each latent value's interval, N×P each.

        The two ends are equal where a Gaussian value is observed exactly.
        """
        targets = self.rows.targets
        low, high = self.likelihoods.apply(
            lambda likelihood: likelihood._latent_interval, targets, parameters=parameters
        )
        is_missing = np.isnan(targets)
        return np.where(is_missing, -np.inf, low), np.where(is_missing, np.inf, high)

    def have_free_scale(self) -> bool:
        """Say whether the observations would stay the same if all the latent values were doubled.

        Any learnt gaps between thresholds are doubled too. The latent value of a row whose sample
        weight is not 1 is only approximate, so such a row rules this out.
        """
        likelihoods = self.likelihoods
        if likelihoods.has_noise.any() or (self.rows.sample_weights != 1).any():
            return False
        parameters = likelihoods.hyperprior.centre
        doubled = self.intervals(parameters + np.log(2) * likelihoods.is_learnt)
        return np.allclose(doubled, np.multiply(2, self.intervals(parameters)))

    def residual_counts(self) -> np.ndarray:
        """Count each task's residuals. A latent value counts once, whatever its sample weight."""
        low, high = self.intervals()
        return np.where(low == high, self.rows.sample_weights[:, None], 1.0).sum(0)

    def _draw_parameters(
        self,
        rng: np.random.Generator,
        task: int,
        current: np.ndarray,
        mean: np.ndarray,
        variance: float,
    ) -> np.ndarray:
        """Take a Metropolis step for the parameters of one task's likelihood.

        The task's latent values, which have this mean and this variance, are integrated out.
        """
        likelihood = self.likelihoods.by_task[task]
        targets = self.rows.targets[:, task]
        is_observed = ~np.isnan(targets)
        hyperprior = Hyperprior(*(field[:, task] for field in self.likelihoods.hyperprior))

        def log_density(parameters: np.ndarray) -> float:
            by_row = likelihood._with_free_parameters(parameters)._log_prob(
                targets, mean, np.array(variance)
            )
            log_likelihood = (self.rows.sample_weights * by_row)[is_observed].sum()
            return log_likelihood + hyperprior.log_density(parameters).sum()

        step_size = np.exp(rng.uniform(*_LOG_STEP_RANGE)) / np.sqrt(len(targets))
        proposal = current + step_size * rng.standard_normal(len(current))
        is_within_bounds = ((hyperprior.low <= proposal) & (proposal <= hyperprior.high)).all()
        if is_within_bounds and accepts(rng, log_density(proposal) - log_density(current)):
            return proposal
        return current

    def _redraw_missing_jointly(
        self, rng: np.random.Generator, residuals: np.ndarray, noise: Noise
    ) -> np.ndarray:
        """Draw each row's missing residuals jointly, if it has several.

        One at a time, two missing replicates would hold each other in place. So the row's noise
        factors are drawn given its other residuals, and the missing residuals given the factors.
        """
        is_missing = np.isnan(self.rows.targets)
        rows = np.flatnonzero(is_missing.sum(1) > 1)
        if not len(rows):
            return residuals
        loadings = noise.loadings
        precisions = np.where(is_missing[rows], 0.0, 1 / noise.diagonal)
        factor_precision = np.eye(loadings.shape[1]) + np.tensordot(precisions, outer(loadings), 1)

        # The posterior mean of perturbed data, with a perturbed prior mean, is a posterior draw.
        row_std = self.rows.sample_weights[rows, None] ** -0.5
        unshared_noise = row_std * rng.normal(0, noise.diagonal**0.5, precisions.shape)
        perturbed = (precisions * (residuals[rows] + unshared_noise)) @ loadings
        perturbed += row_std * rng.standard_normal(perturbed.shape)
        factors = np.linalg.solve(factor_precision, perturbed[..., None])[..., 0]

        drawn = factors @ loadings.T + unshared_noise
        redrawn = residuals.copy()
        redrawn[rows] = np.where(is_missing[rows], drawn, residuals[rows])
        return redrawn

    def draw(self, rng: np.random.Generator, state: State, rotated_fits: np.ndarray) -> State:
        """Draw the latent values and the likelihoods' parameters, a task at a time.

        ``rotated_fits`` are the fits of W in the rotated rows, P×r. Let Λ = Ψ⁻¹, and let r be the
        residuals of a row. Given the other tasks, the residual of task p is

            N(r_p − (Λr)_p/Λ_pp, 1/Λ_pp),

        truncated so that the latent value lies within its interval.
        """
        assert state.latent_targets is not None
        sample_weights = np.asarray(self.rows.sample_weights)
        is_weighted = (sample_weights != 1).any()
        parameters = state.likelihood_parameters.copy()
        low, high = self.intervals(parameters)
        precision = np.linalg.inv(state.noise.matrix)
        fits = np.asarray(self.rows.predictor(rotated_fits, state.intercepts))
        residuals = state.latent_targets - fits
        if state.noise.loadings.any():
            residuals = self._redraw_missing_jointly(rng, residuals, state.noise)

        for tasks in self.likelihoods.class_blocks:
            targets = np.asarray(self.rows.targets[:, tasks])
            residuals[:, tasks] = _draw_class_residuals(
                rng, targets, fits[:, tasks], sample_weights
            )

        has_intervals = (low < high).any(0) & ~self.likelihoods.is_class
        for p in np.flatnonzero(has_intervals).tolist():
            mean = fits[:, p] + residuals[:, p] - residuals @ precision[p] / precision[p, p]
            if self.likelihoods.by_task[p]._ranges():
                variance = 1 / precision[p, p]
                parameters[:, p] = self._draw_parameters(rng, p, parameters[:, p], mean, variance)
                low, high = self.intervals(parameters)
            is_latent = low[:, p] < high[:, p]
            values = _draw_within_intervals(
                rng,
                mean=mean[is_latent],
                std=precision[p, p] ** -0.5,
                low=low[is_latent, p],
                high=high[is_latent, p],
                sample_weights=sample_weights[is_latent] if is_weighted else None,
            )
            residuals[is_latent, p] = values - fits[is_latent, p]

        latent_targets = fits + residuals
        if not is_weighted:
            # This removes rounding errors. The value of a weighted row can really lie outside.
            latent_targets = np.clip(latent_targets, low, high)
        return state._replace(latent_targets=latent_targets, likelihood_parameters=parameters)

    def completed_data(self, data: Data, latent_targets: np.ndarray) -> Data:
        """Give the sufficient statistics as if these latent values had been observed."""
        return data._replace(
            response=self.rows.response(latent_targets, is_wide=False),
            target_products=latent_targets.T * self.rows.sample_weights @ latent_targets,
        )
