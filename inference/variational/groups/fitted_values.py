"""This module gives the mean and the variance under q of the fitted values f of some rows.

Each row's f is taken as normal. Of its covariance, only the variances of the rotated tasks are
kept, as their covariances add nothing on average over the rows. A rotated task has unit noise, so
its variance is also the row's *leverage*.
"""

from typing import NamedTuple

import numpy as np

from ....models._arrays import Blocks, times_blocks
from ...data.batches import Batch
from ...data.regression import Intercepts
from ...numerics.solver import TaskRotation

# A leverage counts as at most this in a cavity, which would otherwise have no variance. The sum of
# the groups' leverages can even exceed 1, as q does not know that groups can cancel each other.
MAX_LEVERAGE = 0.99


class Predictor(NamedTuple):
    """This holds what a batch of rows needs to know of q, to find its fitted values and noise."""

    dual: np.ndarray  # the mean weights, in the form that ``Batch.fits`` takes
    intercepts: Intercepts
    tasks: TaskRotation  # which whitens the noise of the working response
    sparse_covariances: Blocks  # of the rotated weights, (G, P, size, size) for each batch
    row_rotation: np.ndarray  # a response times this gives the r rotated rows
    background_fit_variances: np.ndarray | None  # rotated, P×r; None without a background
    mean_leverages: np.ndarray  # of a row in each rotated task, with the intercepts', (P,)
    noise: np.ndarray  # Ψ
    noise_loadings: np.ndarray  # L, P×(factors)
    likelihood_parameters: np.ndarray

    @property
    def response_precision(self) -> np.ndarray:
        """Give Π, the inverse of the working response's noise covariance, P×P."""
        return np.asarray(self.tasks.forward.T @ self.tasks.forward)


class FittedValues(NamedTuple):
    """These are the moments of the fitted values of n rows, each n×P."""

    mean: np.ndarray
    leverages: np.ndarray  # the variances that W and B give the rotated tasks
    intercept_variances: np.ndarray  # those that the intercepts give the original tasks

    def total_leverages(self, response_precision: np.ndarray) -> np.ndarray:
        """Give tr Π Cov(f) for each row, (n,)."""
        return self.leverages.sum(1) + self.intercept_variances @ np.diag(response_precision)


def _leverages(batch: Batch, predictor: Predictor, is_wide: bool) -> np.ndarray:
    """Give the variance that W and B add to each row's fitted value of each rotated task, n×P."""
    x = np.asarray(batch.features)
    covariances = predictor.sparse_covariances
    are_groups_single = all(blocks.shape[-1] == 1 for blocks in covariances)
    if are_groups_single:
        variances = x**2 @ np.asarray(covariances[0])[..., 0, 0]
    else:
        by_task = zip(*(blocks.swapaxes(0, 1) for blocks in covariances), strict=True)
        variances = np.transpose([np.vecdot(times_blocks(x, blocks), x) for blocks in by_task])

    if predictor.background_fit_variances is not None:
        # Find each row's squared coordinates along the r directions.
        if is_wide:
            squared_coordinates = predictor.row_rotation**2 / batch.sample_weights[:, None]
        else:
            squared_coordinates = (x @ predictor.row_rotation) ** 2
        variances += squared_coordinates @ predictor.background_fit_variances.T
    return variances


def fitted_values(batch: Batch, predictor: Predictor, is_wide: bool) -> FittedValues:
    """Give the moments of the fitted values of a batch of rows."""
    return FittedValues(
        mean=np.asarray(batch.fits(predictor.dual, predictor.intercepts.mean, is_wide)),
        leverages=_leverages(batch, predictor, is_wide),
        intercept_variances=np.asarray(batch.intercepts**2 @ predictor.intercepts.variance.T),
    )
