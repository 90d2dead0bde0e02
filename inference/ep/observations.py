"""How rows become the Gaussian pseudo-data of the linear stage, and what the residuals say of Ψ.

Complete Gaussian targets, which are handled here, are their own pseudo-data.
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
from .linear import Linear
from .state import PseudoData, Settings, State


class Residuals(NamedTuple):
    """Of the Gaussian tasks, on the host."""

    held_out: Array  # each task's sum of squared errors, had each row been left out in turn
    response: Array  # of the residuals, as the linear stage sees them
    squares: Array  # the sum of theirs


def rows_left(linear: Linear, data: Data) -> Array:
    """N less the degrees of freedom of each rotated task's fit."""
    used = (data.intercept_norms > 0).sum() + linear.solution.covariance.degrees_of_freedom()
    return (data.total - used).clip(1e-6)


def held_out_variance(linear: Linear, data: Data) -> Array:
    """Of a typical row's fit in each rotated task, were that row left out."""
    return data.total / rows_left(linear, data) - 1


def under_noise_prior(errors: Array, dof: Any, old: Array, variance: Array) -> tuple[Array, Array]:
    """Squared errors and their degrees of freedom, with the slope of the log-normal prior of σ² at
    its last value added to whichever it favours.

    With few degrees of freedom the mode is far too low, so the errors gain up to 2σ², which gives
    the posterior mean, errors/(dof − 2).
    """
    xp, (centre, std, *_) = namespace(old), NOISE_PRIOR
    slope = 2 * (centre - xp.log(old / variance)) / std**2
    skew = xp.minimum(2 * (1 - dof / tuning.FEW_ROWS).clip(0), dof / 2)
    return errors + old * (skew + slope.clip(0)), dof - slope.clip(max=0)


class Observations(Protocol):
    def start(self) -> tuple[PseudoData, Array]:
        """The first pseudo-data, and the intercepts that go with W = 0. On the host."""

    def update(
        self, state: State, linear: Linear, damping: float, settings: Settings
    ) -> tuple[PseudoData, Scalar]:
        """The next pseudo-data, and each task's mean squared slope of a prediction in its fit."""

    def residuals(
        self, linear: Linear, pseudo_data: PseudoData, settings: Settings
    ) -> Residuals: ...


def residual_covariance(products: Array, linear: Linear, data: Data) -> tuple[Array, Scalar]:
    """RᵀR with each rotated task divided by its own degrees of freedom, and the mean of those."""
    dof = rows_left(linear, data)
    divide = (linear.tasks.backward / dof**0.5) @ linear.tasks.forward
    return divide @ products @ divide.T, dof.mean()


def update_noise(old: Array, linear: Linear, data: Data, damping: Scalar, structure: str) -> Array:
    """Ψ = RᵀR/(N − degrees of freedom), shrunk if it is full and otherwise its diagonal."""
    xp = namespace(old)
    if structure == "correlated":
        covariance, dof = residual_covariance(residual_products(data, linear.fits), linear, data)
        floor = xp.diag(NOISE_FLOOR * data.target_variance)
        correlation = shrink_correlation(correlation_of(covariance + floor), dof)
        errors = xp.diag(covariance) * dof
    else:
        errors = residual_squares(data.response, xp.diag(data.target_products), linear.fits)
        dof = linear.tasks.backward**2 @ rows_left(linear, data) / xp.diag(old)
        correlation = xp.eye(len(old))
    errors, dof = under_noise_prior(errors, dof, xp.diag(old), data.target_variance)
    std = xp.sqrt(noise_variances(data, errors, dof, structure))
    new = correlation * xp.outer(std, std)
    return old + damping * (new - old)


class CompleteObservations(NamedTuple):
    problem: Problem
    backend: Backend
    data: Data  # on the backend

    def start(self) -> tuple[PseudoData, Array]:
        response, noise = self.problem.data.response, self.problem.initial_noise()
        zeros = map_arrays(np.zeros_like, response)
        pseudo_data = PseudoData(
            response=response,
            site_noise=noise,
            noise=noise,
            step=np.ones(len(noise)),
            gradient=zeros,
            loadings=np.zeros((len(noise), 0)),
            loadings_move=np.zeros((len(noise), 0)),
        )
        return pseudo_data, zeros.of_intercepts

    def residuals(self, linear: Linear, pseudo_data: PseudoData, settings: Settings) -> Residuals:
        """Without a row, a rotated task's residual there grows by N over the rows left."""
        data, (forward, backward, _) = self.problem.data, linear.tasks
        products = residual_products(data, linear.fits)
        grow = (backward * data.total / rows_left(linear, data)) @ forward
        held_out = np.asarray((grow @ products * grow).sum(1))
        return Residuals(
            held_out=held_out,
            response=np.asarray(data.response.of_features - linear.fits.response.of_features),
            squares=np.diag(products),
        )

    def update(
        self, state: State, linear: Linear, damping: float, settings: Settings
    ) -> tuple[PseudoData, Scalar]:
        noise = state.pseudo_data.noise
        if settings.learns_noise:
            update = self.backend.compile(update_noise, "structure")
            noise = update(noise, linear, self.data, damping, settings.noise)
        return state.pseudo_data._replace(site_noise=noise, noise=noise), 1.0
