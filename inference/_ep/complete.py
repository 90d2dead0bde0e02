"""Observations that are all there and all Gaussian, so that only Ψ is left to learn."""

from typing import NamedTuple

import numpy as np

from ...models._arrays import Array, Scalar, namespace
from ...models._constants import NOISE_FLOOR
from .._data.problem import Problem
from .._data.regression import Data, noise_variances, residual_products, residual_squares
from .._numerics.backend import Backend, map_arrays
from . import tuning
from .linear import Linear
from .noise import Residuals, correlation_of, rows_left, shrink_correlation
from .state import PseudoData, Settings, State


def residual_covariance(products: Array, linear: Linear, data: Data) -> tuple[Array, Scalar]:
    """RᵀR with each rotated task divided by its own degrees of freedom, and the mean of those."""
    dof = rows_left(linear, data)
    divide = (linear.tasks.backward / dof**0.5) @ linear.tasks.forward
    return divide @ products @ divide.T, dof.mean()


def update_noise(old: Array, linear: Linear, data: Data, damping: Scalar, kind: str) -> Array:
    """Ψ = RᵀR/(N − degrees of freedom), shrunk if it is full and otherwise its diagonal.

    With few rows, a task whose fit leaves almost none borrows the tasks' mean share of noise.
    """
    xp = namespace(old)
    if kind == "correlated":
        covariance, dof = residual_covariance(residual_products(data, linear.fits), linear, data)
        shortfall = xp.maximum(NOISE_FLOOR * data.target_variance - xp.diag(covariance), 0)
        new = shrink_correlation(covariance + xp.diag(shortfall), dof)
    else:
        errors = residual_squares(data.response, xp.diag(data.target_products), linear.fits)
        dof = linear.tasks.backward**2 @ rows_left(linear, data) / xp.diag(old)
        count = (data.total < tuning.FEW_ROWS) * (tuning.FEW_ROWS_LEFT - dof).clip(0)
        typical = (xp.diag(old) / data.target_variance).mean() * data.target_variance
        new = xp.diag(noise_variances(data, errors + count * typical, dof + count, kind))
    return old + damping * (new - old)


class CompleteObservations(NamedTuple):
    problem: Problem
    backend: Backend
    data: Data  # on the backend

    @property
    def is_exact(self) -> bool:
        return True

    def start(self) -> tuple[PseudoData, Array]:
        response, noise = self.problem.data.response, self.problem.initial_noise()
        zeros = map_arrays(np.zeros_like, response)
        pseudo_data = PseudoData(
            response=response,
            site_noise=noise,
            noise=noise,
            step=np.ones(len(noise)),
            gradient=zeros,
        )
        return pseudo_data, zeros.of_offsets

    def residuals(self, linear: Linear, noise: np.ndarray) -> Residuals:
        """Without a row, a rotated task's residual there grows by N over the rows left."""
        data, (forward, backward, _) = self.problem.data, linear.tasks
        products = residual_products(data, linear.fits)
        covariance, dof = residual_covariance(products, linear, data)
        grow = (backward * data.total / rows_left(linear, data)) @ forward
        held_out = np.asarray((grow @ products * grow).sum(1))
        return Residuals(
            correlation=np.asarray(correlation_of(covariance)),
            dof=np.full(noise.shape, dof),
            held_out=held_out,
            response=np.asarray(data.response.of_features - linear.fits.response.of_features),
            squares=np.diag(products),
        )

    def update(
        self, state: State, linear: Linear, damping: float, settings: Settings
    ) -> tuple[PseudoData, Scalar]:
        noise = state.pseudo_data.noise
        if settings.learns_noise:
            update = self.backend.compile(update_noise, "kind")
            noise = update(noise, linear, self.data, damping, settings.noise)
        return state.pseudo_data._replace(site_noise=noise, noise=noise), 1.0
