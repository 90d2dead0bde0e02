"""This module draws from the prior of a fit and evaluates its density, for ArviZ's checks."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions import Normal

from ...models._arrays import Array, cholesky, inverse, log_root_determinant
from ...models._constants import INTERCEPT_VARIANCE
from ...models._hierarchy import Hierarchy, precision
from ...models._hyperparameters import learnt_ranges, with_values
from ...models._program import sample_coefficients, sample_intercepts
from ...models._sampling.noise import sample_noise
from ...models.priors import family_of, site_name
from ..numerics.backend import JAX
from ..numerics.quadrature import tilt
from .factors import Draws
from .scales import JAX_SEED_LIMIT


def internal_hierarchy(hierarchy: Hierarchy, fitted: np.ndarray) -> Hierarchy:
    """Give the hierarchy as the fit saw it: with only the fitted tasks, and a known Ω_i as I."""
    if family_of(hierarchy.prior) == "improper":
        raise ValueError("ARD is improper, so it has no prior draws. Use priors.StudentT().")
    return dataclasses.replace(hierarchy.take_tasks(fitted), known_roots=None)


def _map_over_draws(function: Callable[[Any], Any], arguments: Any, shape: tuple[int, ...]) -> Any:
    """Apply a JAX function to each draw of a tree of arrays, whose leading axes have this shape."""

    def flatten(array: np.ndarray) -> Array:
        return jnp.reshape(array, (-1, *array.shape[len(shape) :]))

    def unflatten(array: Array) -> np.ndarray:
        return np.array(array).reshape(*shape, *array.shape[1:])

    with JAX.running(0):
        flat_arguments = jax.tree.map(flatten, arguments)
        results = JAX.run_once(functools.partial(jax.lax.map, function), flat_arguments)
    return jax.tree.map(unflatten, results)


def draw_prior(
    hierarchy: Hierarchy, rng: np.random.Generator, shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray, Draws]:
    """Draw the internal weights, Ψ's Cholesky factor and every site, with this leading shape."""

    def draw(seed: Array) -> tuple[Array, Array, dict[str, Any]]:
        with handlers.trace() as trace, handlers.seed(rng_seed=jax.random.key(seed)):
            noise_root = sample_noise(hierarchy)
            coefficients = sample_coefficients(hierarchy, noise_root)
            intercepts = sample_intercepts(hierarchy)
        weights = jnp.column_stack([coefficients[:, hierarchy.layout.column_order], intercepts])
        return weights, noise_root, {name: site["value"] for name, site in trace.items()}

    seeds = rng.integers(JAX_SEED_LIMIT, size=shape)
    return _map_over_draws(draw, seeds, shape)


def _prior_of_gamma(hierarchy: Hierarchy, sites: dict[str, Array]) -> Any:
    """Give p(γ) in solver order, at the hyperparameters of one draw."""
    hyperparameters = {
        name: sites[site_name(hierarchy.prior, name)] for name in learnt_ranges(hierarchy.prior)
    }
    prior = with_values(hierarchy.prior, hyperparameters)
    return precision(prior, hierarchy.groups.take(hierarchy.layout.group_order))


def _group_log_densities(
    hierarchy: Hierarchy, weights: Array, sites: dict[str, Array], task_covariance: Array
) -> Array:
    """Give ln ∫ p(γ) MN(W_i | 0, Σ, Ω_i/γ) dγ for each group of one draw, in solver order.

    With r² = tr(Σ⁻¹ W_i Ω_i⁻¹ W_iᵀ), the matrix normal density is

        γ^(P·D_i/2) exp(−γr²/2) / (|Ω_i|^(P/2) |2πΣ|^(D_i/2))

    The methods divide the size of Σ ⊗ Ω_i differently between its two factors. But ``scale`` times
    γ is always its mean diagonal, so that is given to Ω_i, and Σ gets a mean diagonal of 1.
    """
    layout = hierarchy.layout
    n_tasks = hierarchy.n_tasks
    task_root = jnp.linalg.cholesky(task_covariance * n_tasks / jnp.trace(task_covariance))
    whitened_by_task = jnp.linalg.solve(task_root, weights)
    mean_diagonals = sites["scale"] * sites["gamma"]

    squared_distances = []  # r²
    log_group_determinants = []  # ln |Ω_i|^(P/2)
    start = 0
    for groups, (n_groups, size) in zip(layout.groups_by_size, layout.shapes, strict=True):
        omega = sites.get(f"Omega_{size}", jnp.eye(size))
        factors = mean_diagonals[groups] * size / jnp.einsum("...aa", omega)
        root = cholesky(factors[:, None, None] * omega)

        end = start + n_groups * size
        blocks = whitened_by_task[:, start:end].reshape(n_tasks, n_groups, size)
        whitened = jnp.einsum("gab,pgb->pga", inverse(root), blocks)
        squared_distances.append((whitened**2).sum((0, 2)))
        log_group_determinants.append(n_tasks * log_root_determinant(root))
        start = end

    sizes = layout.sizes[layout.group_order]
    log_integrals = tilt(
        _prior_of_gamma(hierarchy, sites),
        power=n_tasks * sizes / 2,
        rate=jnp.concatenate(squared_distances) / 2,
    ).log_normalizer
    log_task_determinant = log_root_determinant(task_root) + n_tasks * np.log(2 * np.pi) / 2
    return log_integrals - jnp.concatenate(log_group_determinants) - sizes * log_task_determinant


def log_prior(
    hierarchy: Hierarchy, weights: np.ndarray, sites: Draws, task_covariance: np.ndarray
) -> Draws:
    """Give the log prior densities of W and of μ at each draw, (chain, draw).

    That of W is given Σ, Ω and the hyperparameters. γ is integrated out, because some guides of VI
    draw it independently of W. ``task_covariance`` is used where Σ has no draws.
    """
    n_shrunk = len(hierarchy.layout.order)

    def log_densities(draw: tuple[Array, dict[str, Array]]) -> dict[str, Array]:
        drawn_weights, drawn_sites = draw
        shrunk = drawn_weights[:, :n_shrunk]
        unshrunk = drawn_weights[:, n_shrunk:]
        covariance = drawn_sites.get("task_covariance", task_covariance)
        by_group = _group_log_densities(hierarchy, shrunk, drawn_sites, covariance)
        by_unshrunk = jnp.asarray(Normal(0.0, INTERCEPT_VARIANCE**0.5).log_prob(unshrunk))
        return {"W": by_group.sum() + by_unshrunk[:, :-1].sum(), "mu": by_unshrunk[:, -1].sum()}

    return _map_over_draws(log_densities, (weights, sites), weights.shape[:2])
