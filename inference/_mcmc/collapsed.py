"""The Gaussian model with W and Z integrated out, and exact draws of them afterwards."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array

from ...models._layout import (
    Blocks,
    Layout,
    diagonal_blocks,
    inverse,
    log_root_determinant,
    times_blocks,
    transpose,
)
from ...models._model import Model
from ...models._numpyro.program import Scales, sample_noise, sample_offsets, sample_scales
from .._data.problem import Data
from .._numerics.solver import Solution, rotate_tasks, solve


class Given(NamedTuple):
    """What the likelihood is conditioned on."""

    scales: Scales
    noise_root: Array
    offsets: Array  # the covariates' weights and μ


def _condition(data: Data, given: Given) -> tuple[Solution, Array]:
    """The posterior of W, and the rotation F."""
    tasks = rotate_tasks(given.noise_root, given.scales.task_covariance)
    location = jnp.zeros((len(given.offsets), data.design.matrix.shape[1]))
    solution = solve(data.design, data.targets.response, given.scales.roots, tasks, location)
    return solution, tasks.forward


def _target_products(data: Data, offsets: Array) -> Array:
    """YᵀY once the offsets are taken from Y."""
    half = offsets @ (offsets * data.offset_norms / 2 - data.targets.offset_response).T
    return data.target_products + half + half.T


def _inverses(roots: Blocks) -> Blocks:
    return tuple(map(inverse, roots))


def log_marginal_likelihood(data: Data, given: Given) -> Array:
    """ln N(vec Y | offsets, Ψ ⊗ I + Σ ⊗ X A⁻¹ Xᵀ).

    Σ has repeated eigenvalues, where the derivative of an eigendecomposition does not exist. So
    the value is computed with everything held still, and the gradient comes from terms that are
    linear in Σ, Ψ, A⁻¹ and YᵀY, with the slopes that Fisher's identity gives.
    """
    still = jax.lax.stop_gradient(given)
    (mean, covariance, rotated, _), forward = _condition(data, still)
    rho, dof = covariance.task_precision, covariance.degrees_of_freedom()
    design, response = data.design, data.targets.response
    products = forward @ _target_products(data, given.offsets) @ forward.T
    explained = forward @ design.inner(mean, response) @ forward.T
    value = -jnp.trace(products - explained) - jnp.log1p(covariance.spectrum / rho[:, None]).sum()
    value -= data.total_weight * (
        len(rho) * np.log(2 * np.pi) + 2 * log_root_determinant(still.noise_root)
    )

    whiten = _inverses(still.scales.roots)
    pull = rho[:, None] * times_blocks(rotated, transpose(whiten))
    residuals = jax.lax.stop_gradient(products) - explained - explained.T
    residuals += forward @ design.inner(mean, design.response(mean)) @ forward.T
    share = (1 / (covariance.spectrum + rho[:, None])).sum(0)
    share *= 1 if covariance.is_wide else covariance.spectrum
    fitted = diagonal_blocks(pull / rho[:, None], pull, whiten)
    expected = diagonal_blocks(covariance.basis * share[:, None], covariance.basis, whiten)

    def rotate(matrix: Array) -> Array:
        return forward @ matrix @ forward.T

    linear = (rotate(given.scales.task_covariance) * (pull @ pull.T - jnp.diag(rho * dof))).sum()
    noise = rotate(given.noise_root @ given.noise_root.T)
    linear += (noise * (residuals - jnp.diag(data.total_weight - dof))).sum()
    for w, root, a, b in zip(whiten, given.scales.roots, fitted, expected, strict=True):
        linear += ((w @ root) @ (w @ root).mT * (a - b)).sum()
    return (value + linear - jax.lax.stop_gradient(linear)) / 2


def sample_given(model: Model, layout: Layout, n_tasks: int) -> Given:
    scales = sample_scales(model, layout, n_tasks)
    offsets = sample_offsets("offsets", (n_tasks, len(layout.covariates) + 1))
    return Given(scales, sample_noise(model, n_tasks), offsets)


def collapsed_program(model: Model, layout: Layout, data: Data) -> None:
    given = sample_given(model, layout, len(data.is_probit))
    numpyro.factor("Y", log_marginal_likelihood(data, given))


def draw_weights(key: Array, data: Data, given: Given) -> tuple[Array, Array]:
    """W (with the offsets) from its Gaussian posterior, then Z | W = MN(HW, S_Z, A⁻¹)."""
    (mean, covariance, *_), _ = _condition(data, given)
    roots, loadings = transpose(given.scales.roots), given.scales.loadings
    n_tasks, rank = loadings.shape
    noise = jax.random.normal(key, (n_tasks + rank, mean.shape[1]))
    weights = mean + times_blocks(covariance.color(noise[:n_tasks]), roots)
    tau = given.scales.residual_root[0, 0] ** 2
    spread = jnp.linalg.inv(jnp.eye(rank) + loadings.T @ loadings / tau)
    latent = spread @ loadings.T @ weights / tau
    latent += jnp.linalg.cholesky(spread) @ times_blocks(noise[n_tasks:], roots)
    return jnp.hstack([weights, given.offsets]), latent
