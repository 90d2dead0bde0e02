"""This module has the *collapsed* NumPyro program, in which W and Z are integrated out.

That is possible when the targets are Gaussian and none is missing. The sampler then explores only
the scales, the noise and the unshrunk weights, and W and Z are drawn exactly afterwards.

The symbols are those of ``numerics/solver.py``.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro

from ...models._arrays import (
    Array,
    Blocks,
    cholesky,
    diagonal_blocks,
    inverse,
    log_root_determinant,
    times_blocks,
    transpose,
)
from ...models._hierarchy import Hierarchy
from ...models._program import sample_intercepts, sample_unshrunk
from ...models._sampling.noise import sample_noise
from ...models._sampling.weight_prior import WeightPrior, sample_weight_prior
from ..data.regression import Data, latent_given_weights, residual_products
from ..numerics.solver import Covariance, Solution, TaskRotation, rotate_tasks, solve

# A task-specific group keeps a shared part with this fraction of its standard deviation.
# That is too small to matter, but unlike zero it leaves the root invertible.
_NEGLIGIBLE_STD_FRACTION = 1e-9


class ConditioningParameters(NamedTuple):
    """These are the parameters on which the marginal likelihood is conditioned."""

    prior: WeightPrior
    noise_root: Array  # Ψ's Cholesky factor
    intercepts: Array  # the covariates' weights and μ
    location: Array  # the task-specific weights, which are the prior mean of W


def sample_given(hierarchy: Hierarchy) -> ConditioningParameters:
    """Sample the sites that are not integrated out.

    A background is integrated out together with the sparse part of W, so their prior covariances
    are added.
    """
    layout = hierarchy.layout
    noise_root = sample_noise(hierarchy)
    prior = sample_weight_prior(hierarchy, noise_root)
    intercepts = sample_intercepts(hierarchy)[:, None]
    if len(layout.covariates):
        covariate_weights = sample_unshrunk(
            "intercepts", (hierarchy.n_tasks, len(layout.covariates))
        )
        intercepts = jnp.hstack([covariate_weights, intercepts])

    location = jnp.zeros((hierarchy.n_tasks, len(layout.order)))
    roots = prior.roots
    if prior.task_specific is not None:
        location = jnp.asarray(prior.task_specific.weights)
        fractions = jnp.where(prior.task_specific.is_shared, 1.0, _NEGLIGIBLE_STD_FRACTION)
        roots = tuple(
            root * fractions[groups, None, None]
            for root, groups in zip(roots, layout.groups_by_size, strict=True)
        )
    if prior.background_roots is not None:
        roots = tuple(
            cholesky(root @ root.mT + background_root @ background_root.mT)
            for root, background_root in zip(roots, prior.background_roots, strict=True)
        )
    return ConditioningParameters(prior._replace(roots=roots), noise_root, intercepts, location)


def _posterior_of_weights(
    data: Data, given: ConditioningParameters
) -> tuple[Solution, TaskRotation]:
    """Solve for the Gaussian posterior of W, and give the task rotation that was used."""
    tasks = rotate_tasks(given.noise_root, given.prior.task_covariance)
    solution = solve(
        design=data.design,
        response=data.response.of_features,
        roots=given.prior.roots,
        tasks=tasks,
        location=given.location,
    )
    return solution, tasks


def _linear_in_feature_covariance(
    roots: Blocks, inverse_roots: Blocks, covariance: Covariance, whitened_shift: Array
) -> Array:
    """Give a term that is linear in A⁻¹ = LLᵀ, with twice the log marginal likelihood's gradient.

    Only ``roots`` carry a gradient, and ``inverse_roots`` are their inverses held constant. The
    gradient is the difference between the observed and the expected squares of the score.
    """
    score = covariance.task_precision[:, None] * whitened_shift
    observed_squares = diagonal_blocks(whitened_shift, score, inverse_roots)

    eigenvector_weights = covariance.axis_variances().sum(0)
    if not covariance.is_low_rank:
        # A low-rank basis has its eigenvalues in its lengths already.
        eigenvector_weights = eigenvector_weights * covariance.spectrum
    weighted_basis = covariance.basis * eigenvector_weights[:, None]
    expected_squares = diagonal_blocks(weighted_basis, covariance.basis, inverse_roots)

    total: Array = jnp.zeros(())
    batches = zip(roots, inverse_roots, observed_squares, expected_squares, strict=True)
    for root, inverse_root, observed, expected in batches:
        relative_root = inverse_root @ root  # I in value
        total += ((relative_root @ relative_root.mT) * (observed - expected)).sum()
    return total


def log_marginal_likelihood(data: Data, given: ConditioningParameters) -> Array:
    """Give ln N(vec Y | the prior mean of the fits, Ψ ⊗ I + Σ ⊗ X A⁻¹ Xᵀ).

    Σ has repeated eigenvalues, at which the derivative of an eigendecomposition does not exist. So
    the value is computed with the posterior of W held constant. The gradient comes from terms that
    are linear in Σ, Ψ and A⁻¹, with the coefficients that Fisher's identity gives. Those terms are
    added and then subtracted again without a gradient, so that they leave the value as it is.
    """
    constant = jax.lax.stop_gradient(given)
    solution, tasks = _posterior_of_weights(data, constant)
    covariance = solution.covariance
    rho = covariance.task_precision
    inverse_roots = tuple(map(inverse, constant.prior.roots))
    whitened_shift = times_blocks(solution.rotated_shift, transpose(inverse_roots))

    def rotate(matrix: Array) -> Array:
        return tasks.forward @ matrix @ tasks.forward.T

    # The gradient in the location and the intercepts flows through the residuals.
    weights = solution.mean - constant.location + given.location
    residual_scatter = rotate(residual_products(data, data.fits(weights, given.intercepts)))
    log_noise_determinant = 2 * log_root_determinant(constant.noise_root)
    deviance = (
        jnp.trace(residual_scatter)
        + rho @ (whitened_shift**2).sum(1)
        + jnp.log1p(covariance.spectrum / rho[:, None]).sum()
        + data.total * (len(rho) * np.log(2 * np.pi) + log_noise_determinant)
    )

    # These are twice the gradients in the rotated Σ and Ψ.
    dof = covariance.degrees_of_freedom()
    score = rho[:, None] * whitened_shift
    task_gradient = score @ score.T - jnp.diag(rho * dof)
    noise_gradient = jax.lax.stop_gradient(residual_scatter) - jnp.diag(data.total - dof)
    linear_terms = (
        (rotate(given.prior.task_covariance) * task_gradient).sum()
        + (rotate(given.noise_root @ given.noise_root.T) * noise_gradient).sum()
        + _linear_in_feature_covariance(
            given.prior.roots, inverse_roots, covariance, whitened_shift
        )
    )
    return (-deviance + linear_terms - jax.lax.stop_gradient(linear_terms)) / 2


def collapsed_program(hierarchy: Hierarchy, data: Data) -> None:
    """Sample every site but W and Z, and add the log marginal likelihood of the data."""
    numpyro.factor("Y", log_marginal_likelihood(data, sample_given(hierarchy)))


def draw_weights_and_latent(
    key: Array, data: Data, given: ConditioningParameters
) -> tuple[Array, Array]:
    """Draw W from its Gaussian posterior, and then Z from MN(HW, S_Z, A⁻¹), in solver order.

    The result has the internal weights, with the unshrunk ones included, and Z.
    """
    solution, _ = _posterior_of_weights(data, given)
    transposed_roots = transpose(given.prior.roots)
    n_tasks, rank = given.prior.loadings.shape
    noise = jax.random.normal(key, (n_tasks + rank, solution.mean.shape[1]))
    deviations = times_blocks(solution.covariance.color(noise[:n_tasks]), transposed_roots)
    weights = solution.mean + deviations

    # Whiten the tasks, so that W − VZ has the covariance I between its rows.
    whiten = jnp.linalg.inv(given.prior.residual_root)
    loadings = whiten @ given.prior.loadings
    latent_covariance, gain = latent_given_weights(loadings, loadings.T @ loadings, 1.0)
    latent_mean = gain @ whiten @ (weights - given.location)
    latent_noise = times_blocks(noise[n_tasks:], transposed_roots)
    latent = latent_mean + jnp.linalg.cholesky(latent_covariance) @ latent_noise
    return jnp.hstack([weights, given.intercepts]), latent
