"""Observations that are all there and all Gaussian, so that only Ψ is left to learn."""

from typing import NamedTuple

import numpy as np

from ...models._arrays import Array, Scalar, namespace
from ...models._constants import NOISE_FLOOR
from .._data.problem import Problem
from .._data.regression import Data, noise_variances, residual_products, residual_squares
from .._numerics.backend import Backend, map_arrays
from .linear import Linear
from .state import PseudoData, Settings, State


def _residual_degrees_of_freedom(linear: Linear, data: Data) -> Array:
    """The rows left to each rotated task after fitting."""
    used = (data.offset_norms > 0).sum() + linear.solution.covariance.degrees_of_freedom()
    return (data.total - used).clip(1e-6)


def residual_covariance(linear: Linear, data: Data) -> tuple[Array, Scalar]:
    """RᵀR with each rotated task divided by its own degrees of freedom, and the mean of those."""
    products = residual_products(data, linear.solution.mean, linear.offsets.mean)
    dof = _residual_degrees_of_freedom(linear, data)
    divide = (linear.tasks.backward / dof**0.5) @ linear.tasks.forward
    return divide @ products @ divide.T, dof.mean()


def shrink_correlation(covariance: Array, n_rows: Scalar) -> Array:
    """Pull the correlations towards zero by as much as sampling alone would have spread them.

    What an eigenvalue has above the Marchenko–Pastur edge is a shared factor, and is kept.
    """
    xp, size = namespace(covariance), len(covariance)
    std = xp.sqrt(xp.diag(covariance))
    values, vectors = xp.linalg.eigh(covariance / xp.outer(std, std))
    bulk = xp.clip(values, 0, (1 + xp.sqrt(size / n_rows)) ** 2)
    sampling_variance = bulk.mean() ** 2 * (size - 1) / n_rows
    shrinkage = xp.clip(sampling_variance / (bulk.var() + 1e-300), size / (size + n_rows), 1)
    shrunk = (vectors * (xp.maximum(values, 0) - shrinkage * (bulk - bulk.mean()))) @ vectors.T
    rescale = std / xp.sqrt(xp.diag(shrunk))
    return shrunk * xp.outer(rescale, rescale)


def update_noise(old: Array, linear: Linear, data: Data, damping: Scalar, kind: str) -> Array:
    """Ψ = RᵀR/(N − degrees of freedom), shrunk if it is full and otherwise its diagonal."""
    xp = namespace(old)
    if kind == "correlated":
        covariance, dof = residual_covariance(linear, data)
        shortfall = xp.maximum(NOISE_FLOOR * data.target_variance - xp.diag(covariance), 0)
        new = shrink_correlation(covariance + xp.diag(shortfall), dof)
    else:
        means, squares = (linear.solution.mean, linear.offsets.mean), xp.diag(data.target_products)
        errors = residual_squares(data, data.response, squares, *means)
        dof = linear.tasks.backward**2 @ _residual_degrees_of_freedom(linear, data) / xp.diag(old)
        new = xp.diag(noise_variances(data, errors, dof, kind))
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

    def update(
        self, state: State, linear: Linear, damping: float, settings: Settings
    ) -> tuple[PseudoData, Scalar]:
        noise = state.pseudo_data.noise
        if settings.learns_noise:
            update = self.backend.compile(update_noise, "kind")
            noise = update(noise, linear, self.data, damping, settings.noise)
        return state.pseudo_data._replace(site_noise=noise, noise=noise), 1.0
