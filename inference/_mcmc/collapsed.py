"""The Gaussian model with W and Z integrated out, and exact draws of them afterwards."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro

from ...models._arrays import Array
from ...models._blocks import (
    diagonal_blocks,
    inverse,
    log_root_determinant,
    times_blocks,
    transpose,
)
from ...models._hierarchy import Hierarchy
from ...models._program import (
    WeightPrior,
    sample_noise,
    sample_offsets,
    sample_weight_prior,
)
from .._data.regression import Data, latent_given_weights, residual_products
from .._numerics.solver import Solution, rotate_tasks, solve


class Given(NamedTuple):
    """What the likelihood is conditioned on."""

    prior: WeightPrior
    noise_root: Array
    offsets: Array  # the covariates' weights and μ
    location: Array  # the task-specific weights, around which the others have their prior


def _condition(data: Data, given: Given) -> tuple[Solution, Array]:
    """The posterior of W, and the rotation F."""
    tasks = rotate_tasks(given.noise_root, given.prior.task_covariance)
    solution = solve(
        data.design, data.response.of_features, given.prior.roots, tasks, given.location
    )
    return solution, tasks.forward


def log_marginal_likelihood(data: Data, given: Given) -> Array:
    """ln N(vec Y | offsets, Ψ ⊗ I + Σ ⊗ X A⁻¹ Xᵀ).

    Σ has repeated eigenvalues, where the derivative of an eigendecomposition does not exist. So
    the value is computed with the posterior of W held still, and the gradient comes from terms
    that are linear in Σ, Ψ and A⁻¹, with the slopes that Fisher's identity gives.
    """
    still = jax.lax.stop_gradient(given)
    (mean, covariance, rotated_mean, *_), forward = _condition(data, still)
    rho, dof = covariance.task_precision, covariance.degrees_of_freedom()
    whiten = tuple(map(inverse, still.prior.roots))
    white_mean = times_blocks(rotated_mean, transpose(whiten))

    def rotate(matrix: Array) -> Array:
        return forward @ matrix @ forward.T

    residuals = rotate(
        residual_products(data, data.fits(mean - still.location + given.location, given.offsets))
    )
    value = (
        -jnp.trace(residuals)
        - rho @ (white_mean**2).sum(1)
        - jnp.log1p(covariance.spectrum / rho[:, None]).sum()
        - data.total * (len(rho) * np.log(2 * np.pi) + 2 * log_root_determinant(still.noise_root))
    )

    score = rho[:, None] * white_mean
    task_slope = score @ score.T - jnp.diag(rho * dof)
    noise_slope = jax.lax.stop_gradient(residuals) - jnp.diag(data.total - dof)
    linear = (rotate(given.prior.task_covariance) * task_slope).sum()
    linear += (rotate(given.noise_root @ given.noise_root.T) * noise_slope).sum()
    by_axis = covariance.axis_variances().sum(0)
    by_axis = by_axis if covariance.is_low_rank else by_axis * covariance.spectrum
    observed = diagonal_blocks(white_mean, score, whiten)
    expected = diagonal_blocks(covariance.basis * by_axis[:, None], covariance.basis, whiten)
    for w, root, a, b in zip(whiten, given.prior.roots, observed, expected, strict=True):
        linear += ((w @ root) @ (w @ root).mT * (a - b)).sum()
    return (value + linear - jax.lax.stop_gradient(linear)) / 2


def sample_given(hierarchy: Hierarchy) -> Given:
    """A group that acts on one task is left a shared part too small to matter."""
    noise_root, layout = sample_noise(hierarchy), hierarchy.layout
    prior = sample_weight_prior(hierarchy, noise_root)
    offsets = sample_offsets("offsets", (hierarchy.n_tasks, len(layout.covariates) + 1))
    if (specific := prior.task_specific) is None:
        return Given(prior, noise_root, offsets, jnp.zeros((hierarchy.n_tasks, len(layout.order))))
    factors = jnp.where(specific.is_shared, 1.0, 1e-9)[:, None, None]
    roots = tuple(root * factors[i] for root, i in zip(prior.roots, layout.buckets, strict=True))
    return Given(prior._replace(roots=roots), noise_root, offsets, specific.weights)


def collapsed_program(hierarchy: Hierarchy, data: Data) -> None:
    """A user's own order of imports can break ``numpyro.factor``, so its site is made here."""
    site = numpyro.distributions.Unit(log_marginal_likelihood(data, sample_given(hierarchy)))
    numpyro.sample("Y", site, obs=jnp.zeros(0))


def draw_weights(key: Array, data: Data, given: Given) -> tuple[Array, Array]:
    """W (with the offsets) from its Gaussian posterior, then Z | W = MN(HW, S_Z, A⁻¹)."""
    solution, _ = _condition(data, given)
    roots, loadings = transpose(given.prior.roots), given.prior.loadings
    n_tasks, rank = loadings.shape
    noise = jax.random.normal(key, (n_tasks + rank, solution.mean.shape[1]))
    weights = solution.mean + times_blocks(solution.covariance.color(noise[:n_tasks]), roots)
    whiten = jnp.linalg.inv(given.prior.residual_root)
    white = whiten @ loadings
    s_z, gain = latent_given_weights(white, white.T @ white, 1.0)
    latent = gain @ whiten @ (weights - given.location)
    latent += jnp.linalg.cholesky(s_z) @ times_blocks(noise[n_tasks:], roots)
    return jnp.hstack([weights, given.offsets]), latent
