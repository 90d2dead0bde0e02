"""This module says what EP needs of the observations, and supplies it for the simplest case.

The linear stage regresses a Gaussian working response on the features. ``Observations`` makes that
working response, and learns the noise covariance Ψ from the residuals.

Complete Gaussian targets are their own working response, and need only sufficient statistics. They
are handled here. All other targets are handled in ``observation_passes``.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np

from ...models._arrays import Array, Scalar, correlation_of, namespace
from ...models._constants import NOISE_FLOOR, NOISE_PRIOR
from ..data.problem import Problem
from ..data.regression import (
    Data,
    noise_variances,
    residual_products,
    residual_squares,
    shrink_correlation,
)
from ..numerics.backend import Backend, map_arrays
from . import tuning
from .linear import LinearStage, rows_left
from .state import Settings, State, WorkingState


class Residuals(NamedTuple):
    """A summary of the residuals of the Gaussian tasks, on the host."""

    leave_one_out_squares: Array  # each task's squared errors, with each row left out in turn
    response: Array  # of the residuals of the working response
    squares: Array  # each task's sum of squares of those residuals


class ObservationUpdate(NamedTuple):
    """What an iteration learns from the observations.

    A task's *sensitivity* is the mean squared derivative of a prediction in its fitted value. It
    says how much a shift of the task's fitted values counts towards the change of an iteration.
    """

    working: WorkingState
    sensitivity: Scalar
    relative_information: Array | None = None  # κ, P×D, if needed: see ``weight_information``
    level_information: Array | None = None  # κ of the levels of random effects: see ``levels``


class Observations(Protocol):
    """The part of EP that depends on the likelihood."""

    def start(self) -> tuple[WorkingState, Array]:
        """Give the first working response, and the intercepts that go with W = 0, on the host."""

    def update(
        self, state: State, linear: LinearStage, damping: float, settings: Settings
    ) -> ObservationUpdate:
        """Give the next working response and noise."""

    def residuals(
        self, linear: LinearStage, working: WorkingState, settings: Settings
    ) -> Residuals:
        """Summarise the residuals of a linear stage that is on the host."""


def add_noise_prior(
    squared_errors: Array, dof: Any, old_noise: Array, data: Data
) -> tuple[Array, Array]:
    """Adjust each task's squared errors and degrees of freedom, whose ratio will estimate σ².

    In ln σ², twice the score of the likelihood is squared_errors/σ² − dof. Twice the score of the
    log-normal prior, at the last σ², is added to whichever of the two terms has its sign.

    With few degrees of freedom, the posterior mode is far too low. So the squared errors gain up to
    2σ², which would give the posterior mean, squared_errors/(dof − 2).
    """
    if data.noise_prior is not None:
        return squared_errors, dof  # The user's prior takes the place of both adjustments.
    xp = namespace(old_noise)
    log_noise = xp.log(old_noise / data.target_variance)
    prior_score = 2 * (NOISE_PRIOR.centre - log_noise) / NOISE_PRIOR.std**2
    towards_mean = xp.minimum(2 * (1 - dof / tuning.MIN_ROWS_FOR_NORMAL_TAILS).clip(0), dof / 2)
    squared_errors = squared_errors + old_noise * (towards_mean + prior_score.clip(0))
    return squared_errors, dof - prior_score.clip(max=0)


def _residual_covariance(linear: LinearStage, data: Data) -> tuple[Array, Scalar]:
    """Give the covariance of the residuals, P×P, and its mean degrees of freedom.

    The residuals of each rotated task are scaled by that task's own degrees of freedom.
    """
    dof = rows_left(linear, data)
    scaling = (linear.tasks.backward / dof**0.5) @ linear.tasks.forward
    return scaling @ residual_products(data, linear.fits) @ scaling.T, dof.mean()


def update_noise(
    old_noise: Array, linear: LinearStage, data: Data, damping: Scalar, noise_structure: str
) -> Array:
    """Move Ψ towards RᵀR/(residual degrees of freedom), for the residuals R of complete targets.

    Its correlations are shrunk if the noise is correlated, and are otherwise zero.
    """
    xp = namespace(old_noise)
    old_variances = xp.diag(old_noise)
    if noise_structure == "correlated":
        covariance, dof = _residual_covariance(linear, data)
        floor = xp.diag(NOISE_FLOOR * data.target_variance)
        correlation = shrink_correlation(correlation_of(covariance + floor), dof)
        squared_errors = xp.diag(covariance) * dof
    else:
        target_squares = xp.diag(data.target_products)
        squared_errors = residual_squares(data.response, target_squares, linear.fits)
        # A task's degrees of freedom are a weighted mean of those of the rotated tasks.
        dof = linear.tasks.backward**2 @ rows_left(linear, data) / old_variances
        correlation = xp.eye(len(old_noise))
    squared_errors, dof = add_noise_prior(squared_errors, dof, old_variances, data)
    std = xp.sqrt(noise_variances(data, squared_errors, dof, noise_structure))
    estimate = correlation * xp.outer(std, std)
    return old_noise + damping * (estimate - old_noise)


class CompleteObservations(NamedTuple):
    """The ``Observations`` of Gaussian targets with no missing values."""

    problem: Problem
    backend: Backend
    data: Data  # on the backend

    def start(self) -> tuple[WorkingState, Array]:
        """Take the targets themselves as the working response, with intercepts of zero."""
        n_tasks = self.problem.n_tasks
        response = self.problem.data.response
        noise = self.problem.initial_noise()
        zero_response = map_arrays(np.zeros_like, response)
        working = WorkingState(
            response=response,
            response_noise=noise,
            noise=noise,
            step_lengths=np.ones(n_tasks),
            scaled_score=zero_response,
            loadings=np.zeros((n_tasks, 0)),
            loadings_move=np.zeros((n_tasks, 0)),
        )
        return working, zero_response.of_intercepts

    def update(
        self, state: State, linear: LinearStage, damping: float, settings: Settings
    ) -> ObservationUpdate:
        """Update the noise. A prediction is its fitted value, so every sensitivity is 1."""
        working = state.working
        noise = working.noise
        if settings.learns_noise:
            noise = self.backend.compile(update_noise, "noise_structure")(
                noise, linear, self.data, damping, settings.noise_structure
            )
        return ObservationUpdate(working._replace(response_noise=noise, noise=noise), 1.0)

    def residuals(
        self, linear: LinearStage, working: WorkingState, settings: Settings
    ) -> Residuals:
        """Summarise the residuals, with leave-one-out errors by generalised cross-validation.

        Leaving a row out multiplies its residual in a rotated task by about N/(rows left).
        """
        data = self.problem.data
        tasks = linear.tasks
        products = residual_products(data, linear.fits)
        inflation = (tasks.backward * data.total / rows_left(linear, data)) @ tasks.forward
        return Residuals(
            leave_one_out_squares=np.asarray(((inflation @ products) * inflation).sum(1)),
            response=np.asarray(data.response.of_features - linear.fits.response.of_features),
            squares=np.diag(products),
        )
