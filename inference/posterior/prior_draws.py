"""Draws from the prior of a fit, and its density, for ArviZ's checks."""

import dataclasses
import functools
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
from ...models._program import sample_coefficients, sample_intercepts, sample_noise
from ...models.priors import family_of, site_name
from ..numerics.backend import JAX
from ..numerics.quadrature import tilt
from .factors import Draws


def internal(hierarchy: Hierarchy, fitted: np.ndarray) -> Hierarchy:
    """As the fit saw it."""
    if family_of(hierarchy.prior) == "improper":
        raise ValueError("ARD is improper, so it has no prior draws. Use priors.StudentT().")
    return dataclasses.replace(hierarchy.take_tasks(fitted), known_roots=None)


def _over_draws(function: Any, arguments: Any, shape: tuple[int, ...]) -> Any:
    with JAX.running(0):
        flat = jax.tree.map(lambda a: jnp.reshape(a, (-1, *a.shape[len(shape) :])), arguments)
        results = JAX.run_once(functools.partial(jax.lax.map, function), flat)
    return jax.tree.map(lambda a: np.array(a).reshape(*shape, *a.shape[1:]), results)


def draw_prior(
    hierarchy: Hierarchy, rng: np.random.Generator, shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray, Draws]:
    """Internal weights, Ψ's Cholesky factor, and every site."""

    def draw(seed: Array) -> tuple[Array, Array, dict[str, Any]]:
        with handlers.trace() as trace, handlers.seed(rng_seed=jax.random.key(seed)):
            root = sample_noise(hierarchy)
            weights = sample_coefficients(hierarchy, root)[:, hierarchy.layout.column_order]
            weights = jnp.column_stack([weights, sample_intercepts("mu", (hierarchy.n_tasks,))])
        return weights, root, {name: site["value"] for name, site in trace.items()}

    return _over_draws(draw, rng.integers(2**31, size=shape), shape)


def _group_log_densities(
    hierarchy: Hierarchy, weights: Array, sites: dict[str, Array], task_covariance: Array
) -> Array:
    """ln ∫ p(γ) MN(W_i | 0, Σ, Ω_i/γ) dγ for each group, in solver order."""
    layout, n_tasks = hierarchy.layout, hierarchy.n_tasks
    task_root = jnp.linalg.cholesky(task_covariance * n_tasks / jnp.trace(task_covariance))
    white, sizes = jnp.linalg.solve(task_root, weights), layout.sizes[layout.group_order]
    radii, log_roots, start = [], [], 0
    for groups, (count, size) in zip(layout.buckets, layout.shapes, strict=True):
        omega = sites.get(f"Omega_{size}", jnp.eye(size))
        # ``scale`` times γ is the size of Σ ⊗ Ω_i, whatever the method makes of each.
        factor = (sites["scale"] * sites["gamma"])[groups] * size / jnp.einsum("...aa", omega)
        root = cholesky(factor[:, None, None] * omega)
        blocks = white[:, start : start + count * size].reshape(n_tasks, count, size)
        radii.append((jnp.einsum("gab,pgb->pga", inverse(root), blocks) ** 2).sum((0, 2)))
        log_roots.append(n_tasks * log_root_determinant(root))
        start += count * size
    names = learnt_ranges(hierarchy.prior)
    prior = with_values(hierarchy.prior, {n: sites[site_name(hierarchy.prior, n)] for n in names})
    mixing = precision(prior, hierarchy.groups.take(layout.group_order))
    integral = tilt(mixing, n_tasks * sizes / 2, jnp.concatenate(radii) / 2).log_normalizer
    per_feature = log_root_determinant(task_root) + n_tasks * np.log(2 * np.pi) / 2
    return integral - jnp.concatenate(log_roots) - sizes * per_feature


def log_prior(
    hierarchy: Hierarchy, weights: np.ndarray, sites: Draws, task_covariance: np.ndarray
) -> Draws:
    """Of W given Σ, Ω and the hyperparameters, and of μ: (chain, draw) each.

    γ is integrated out, as VI and EP draw it apart from W. ``task_covariance`` is used where Σ has
    no draws.
    """
    n_shrunk = len(hierarchy.layout.order)

    def of_draw(draw: tuple[Array, dict[str, Array]]) -> dict[str, Array]:
        weights, sites = draw
        covariance = sites.get("task_covariance", task_covariance)
        shrunk = _group_log_densities(hierarchy, weights[:, :n_shrunk], sites, covariance).sum()
        intercepts = jnp.asarray(
            Normal(0.0, INTERCEPT_VARIANCE**0.5).log_prob(weights[:, n_shrunk:])
        )
        return {"W": shrunk + intercepts[:, :-1].sum(), "mu": intercepts[:, -1].sum()}

    return _over_draws(of_draw, (weights, sites), weights.shape[:2])
