"""This module fits targets that are not all observed Gaussians, through a working response.

The weights are updated on a Gaussian working response, which has the observations' scores, and
gives every row the same precision Π between the tasks. The true information varies between rows: a
missing target has none, and nor has a label that the fit is sure of. The covariance of q cannot
follow that, and the ELBO pays for the mismatch in proportion to the variance of the fitted values.
By itself it would therefore understate the signal, and with it the heritability, often by half.

So the ascent climbs a *corrected* ELBO, in which each observation is integrated exactly against its
own cavity, as in expectation-consistent inference (Opper and Winther, 2005). The correction
vanishes for complete Gaussian targets, and as the leverages fall to zero. A fit reports the ELBO
without it.

The sums over the rows come from ``missing_targets.py`` if all targets are Gaussian with correlated
noise, and otherwise from ``observations.py``. This module makes the updates from those sums.
"""

import collections
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ....models._likelihoods.tasks import TaskLikelihoods
from ...conditionals.loadings import NoiseDerivatives, update_loadings
from ...conditionals.weight_information import relative_information
from ...conditionals.working_response import WorkingResponse, newton_step
from ...data.batches import open_batches
from ...data.problem import Problem
from ...data.regression import Data, Fits, Response, noise_variances
from ...numerics.backend import NUMPY, map_arrays
from .covariances import Scatter
from .fitted_values import Predictor
from .missing_targets import (
    GaussianSums,
    cavity_covariance,
    expected_gaussian_log_likelihood,
    sum_gaussian_rows,
)
from .observations import (
    ObservationSums,
    common_precisions,
    expected_log_likelihood,
    no_factors,
    sum_observations,
    unique_variances,
)

# A task's common precision t could fall to zero for labels that the fit separates, and below zero
# among outliers. So before the first sweep, an update divides t by at most this.
_MAX_FIRST_PRECISION_FALL = 10
# A later update divides t by at most this. A weight's message peaks at its score over t, so a
# greater fall could throw the weight far out.
_MAX_PRECISION_FALL = 1.3
# One update stretches a task's fitted values by at most this proportion, beyond the usual step...
_MAX_STRETCH = 0.2
# ...and counts at least this much information on that stretch.
_MIN_STRETCH_INFORMATION = 1.0
# An update of the noise counts at least this many residual degrees of freedom.
_MIN_DEGREES_OF_FREEDOM = 1.0
# No update takes a noise variance below this proportion of its old value.
_MIN_NOISE_RATIO = 0.25
# The loadings take this proportion of the ascent's step, as all tasks' loadings move at once.
_LOADINGS_DAMPING = 0.7


class RowPass(NamedTuple):
    """This is the result of a pass over the rows."""

    predictor: Predictor
    sums: GaussianSums | ObservationSums

    @property
    def twice_noise_score(self) -> np.ndarray:
        """Give twice the objective's derivative in Ψ, P×P."""
        return self.sums.score_products - self.sums.residual_information


class RowPasses:
    """This makes the passes over a problem's rows, and keeps the rows' factors between them."""

    def __init__(self, problem: Problem, *, has_full_noise: bool):
        self._batches = open_batches(problem, NUMPY)
        self._likelihoods = problem.hierarchy.likelihoods
        self._has_full_noise = has_full_noise
        self._needs_sums_by_weight = problem.hierarchy.needs_weight_information
        # Each number of factors has its own queue, with an array for each batch.
        self._factors: dict[int, collections.deque[np.ndarray]] = {}

    def _sum_with_factors[T](
        self, kernel: Callable[..., tuple[T, np.ndarray]], predictor: Predictor, **static: bool
    ) -> T:
        """Add up a kernel of ``observations.py``, from the factors that the last pass left."""
        n_factors = predictor.noise_loadings.shape[1]
        # The queue is put back only after a pass that has not failed halfway.
        factors = self._factors.pop(n_factors, collections.deque())
        total = self._batches.sum_with_states(
            kernel,
            functools.partial(no_factors, n_factors=n_factors),
            factors if self._batches.rows.is_local else None,
            predictor,
            likelihoods=self._likelihoods,
            **static,
        )
        self._factors[n_factors] = factors
        return total

    def run(self, predictor: Predictor) -> RowPass:
        """Sum the corrected log-likelihood and its derivatives."""
        if self._has_full_noise:
            return RowPass(predictor, self._batches.sum(sum_gaussian_rows, predictor))
        sums = self._sum_with_factors(
            sum_observations, predictor, sums_by_weight=self._needs_sums_by_weight
        )
        return RowPass(predictor, sums)

    def expected_log_likelihood(self, predictor: Predictor) -> float:
        """Give the rows' terms of the ELBO, without the correction."""
        if self._has_full_noise:
            return float(self._batches.sum(expected_gaussian_log_likelihood, predictor))
        return float(self._sum_with_factors(expected_log_likelihood, predictor))


# --- The model's noise ---


def noise_scatter(rows: RowPass) -> Scatter:
    """Give a scatter of the noise that has the same derivative in Ψ as the objective.

    Its count is the largest number of residual degrees of freedom in any direction.
    """
    psi = rows.predictor.noise
    degrees_of_freedom = np.linalg.eigvals(psi @ rows.sums.residual_information).real.max()
    count = float(max(degrees_of_freedom, _MIN_DEGREES_OF_FREEDOM))
    return Scatter(count * psi + psi @ rows.twice_noise_score @ psi, count)


def best_unique_noise(rows: RowPass, data: Data, structure: str) -> np.ndarray:
    """Give the unique noise variances at which the objective's derivative is zero, (P,).

    That is a task's squared error over its residual degrees of freedom, which are the number of its
    observations less their leverages. ``structure`` is the model's ``noise``.
    """
    assert isinstance(rows.sums, ObservationSums)
    variances = unique_variances(rows.predictor.noise, rows.predictor.noise_loadings)
    degrees_of_freedom = np.maximum(rows.sums.degrees_of_freedom, _MIN_DEGREES_OF_FREEDOM)
    relative_errors = degrees_of_freedom + 2 * rows.sums.log_noise_score
    relative_errors = np.maximum(relative_errors, _MIN_NOISE_RATIO * degrees_of_freedom)
    squared_errors = variances * relative_errors
    proportions = variances / np.diag(rows.predictor.noise)
    return np.asarray(
        noise_variances(data, squared_errors, degrees_of_freedom, structure, proportions)
    )


def next_noise_loadings(
    rows: RowPass, last_move: np.ndarray, n_rows: float, likelihoods: TaskLikelihoods, step: float
) -> np.ndarray:
    """Move L towards its posterior mode. Its score already allows for what the weights fit."""
    assert isinstance(rows.sums, ObservationSums)
    predictor = rows.predictor
    loadings = predictor.noise_loadings
    n_tasks = len(loadings)
    sums = NoiseDerivatives(
        loadings_score=rows.twice_noise_score @ loadings,
        loadings_information=rows.sums.loadings_information,
        unique_noise_score=np.diag(rows.twice_noise_score) / 2,
    )
    moved = update_loadings(
        loadings,
        last_move,
        unique_variances(predictor.noise, loadings),
        sums,
        task_rotation=predictor.tasks.forward,
        n_rows=n_rows,
        step_lengths=np.full(n_tasks, _LOADINGS_DAMPING * step),
        likelihoods=likelihoods,
    )
    return np.asarray(moved)


# --- The working response ---


def matched_response_noise(
    rows: RowPass, n_rows: float, step: float, max_fall: float = _MAX_FIRST_PRECISION_FALL
) -> np.ndarray:
    """Move Π part of the way to where q has the tilted distributions' variance, and give Π⁻¹.

    For the common precision t of a task, that is the mean of its observations' precisions, each
    weighted by its tilted variance.
    """
    predictor = rows.predictor
    sums = rows.sums
    if isinstance(sums, GaussianSums):
        matched = n_rows * np.linalg.inv(sums.residual_information) - cavity_covariance(predictor)
        old_precision = predictor.response_precision
        return np.linalg.inv(old_precision + step * (np.linalg.inv(matched) - old_precision))

    loadings = predictor.noise_loadings
    old = common_precisions(predictor)
    matched = np.maximum(sums.weighted_precision / sums.tilted_variance, old / max_fall)
    return loadings @ loadings.T + np.diag(1 / (old + step * (matched - old)))


def information_factors(rows: RowPass, problem: Problem) -> np.ndarray | None:
    """Give each weight's own information over that of its message, P×D, if the fit needs it."""
    if not isinstance(rows.sums, ObservationSums) or rows.sums.by_weight is None:
        return None
    likelihoods = problem.hierarchy.likelihoods
    return np.asarray(relative_information(rows.sums.by_weight, problem.data, likelihoods))


def _stretches(fits: Fits, old_score: Response, rows: RowPass) -> np.ndarray:
    """Give the proportion by which a Newton step would further lengthen each task's fit, (P,).

    Where the features nearly separate a label, the rows with large fitted values have no
    information. So the common precision far overstates what the data say of the weights' length,
    and that length would crawl. The prior holds the weights against the old score, and so has the
    information that is that score's product with the fitted values.
    """
    if not isinstance(rows.sums, ObservationSums):
        return np.zeros(len(fits.intercepts))
    prior_score = fits.inner(old_score)
    prior_information = np.maximum(prior_score, _MIN_STRETCH_INFORMATION)
    exact = rows.sums.stretch_information + prior_information
    assumed = np.diag(rows.predictor.response_precision) * fits.squares() + prior_information
    stretches = (fits.inner(rows.sums.score) - prior_score) * (1 / exact - 1 / assumed).clip(0)
    return np.clip(stretches, -_MAX_STRETCH, _MAX_STRETCH)


def update_working_response(
    old_score: Response,
    fits: Fits,
    rows: RowPass,
    n_rows: float,
    step: float,
    task_steps: np.ndarray,
) -> WorkingResponse[Response]:
    """Move a working response's score and precision part of the way to their new values.

    The response is f + Π⁻¹·score, so regressing it on the features is a Newton step with the
    Hessian Π ⊗ XᵀX. The precision goes the proportion ``step`` of the way, and each task's score
    goes its proportion in ``task_steps``.
    """
    noise = matched_response_noise(rows, n_rows, step, _MAX_PRECISION_FALL)
    score = map_arrays(
        lambda old, new: old + task_steps[:, None] * (new - old), old_score, rows.sums.score
    )
    factors = 1 + task_steps * _stretches(fits, old_score, rows)
    stretched = map_arrays(lambda fitted: factors[:, None] * fitted, fits.response)
    return WorkingResponse(newton_step(stretched, score, noise), noise)
