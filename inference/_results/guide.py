"""The fitted factors of VI as a NumPyro guide, with the sites of the model."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions import Normal

from ...models._arrays import (
    Array,
    Blocks,
    cholesky,
    inverse,
    log_root_determinant,
    times_blocks,
    transpose,
)
from ...models._constants import INTERCEPT_VARIANCE
from ...models._hierarchy import Hierarchy, precision
from ...models._hyperparameters import learnt_ranges, with_values
from ...models._layout import Layout, in_model_order
from ...models._numpyro.sites import grouped_normal
from ...models._program import sample_coefficients, sample_intercepts, sample_noise
from ...models.distributions import GIG
from ...models.priors import family_of, site_name
from .._numerics.backend import JAX, map_arrays
from .._numerics.quadrature import tilt
from .._numerics.solver import Covariance
from .factors import Draws, Factors, QGammaTable
from .weights import GaussianWeights


class _KroneckerNormal(dist.Distribution):
    """q(W): the solver's Gaussian on the shrunk columns, and independent covariates.

    The arguments are in solver order, and ``order`` says which column each one is.
    """

    support = dist.constraints.real_matrix
    pytree_data_fields = ("location", "factored", "covariate_std", "order")

    def __init__(self, location: Array, factored: Covariance, covariate_std: Array, order: Array):
        self.location, self.factored = location, factored
        self.covariate_std, self.order = covariate_std, order
        super().__init__(event_shape=location.shape)

    def _split(self, matrix: Array) -> Sequence[Array]:
        return jnp.split(matrix, [self.factored.basis.shape[1]], axis=-1)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        shrunk, covariates = self._split(jax.random.normal(key, self.shape(sample_shape)))
        shrunk = times_blocks(self.factored.color(shrunk), transpose(self.factored.roots))
        shift = jnp.concatenate([shrunk, covariates * self.covariate_std], axis=-1)
        return (self.location + shift)[..., jnp.argsort(self.order)]

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        factored = self.factored
        shrunk, covariates = self._split(value[..., self.order] - self.location)
        white = times_blocks(shrunk, transpose(tuple(map(inverse, factored.roots))))
        white = jnp.linalg.inv(factored.task_basis) @ white
        by_axis = 1.0 if factored.is_low_rank else factored.spectrum
        from_data = ((white @ factored.basis.T) ** 2 * by_axis).sum(-1)
        radius = (from_data + factored.task_precision * (white**2).sum(-1)).sum(-1)
        constant = factored.log_determinant() + np.prod(white.shape[-2:]) * np.log(2 * np.pi)
        rest = dist.Normal(0.0, self.covariate_std).log_prob(covariates).sum((-2, -1))
        return rest - (radius + constant) / 2


class _TabulatedGamma(dist.Distribution):
    """The distribution of a ``QGammaTable``."""

    support = dist.constraints.positive
    pytree_data_fields = ("edges", "masses")

    def __init__(self, table: QGammaTable):
        self.edges, self.masses = jnp.asarray(table.edges), jnp.asarray(table.masses)
        super().__init__(batch_shape=self.masses.shape[1:])

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        reached = jnp.cumulative_sum(self.masses, axis=0, include_initial=True)
        levels = jax.random.uniform(key, self.shape(sample_shape))
        return jnp.exp(jax.vmap(jnp.interp, -1, -1)(levels, reached, self.edges))

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        def of_group(log_gamma: Array, edges: Array, masses: Array) -> Array:
            densities = jnp.pad(masses / jnp.diff(edges), 1)
            return jnp.log(densities[jnp.searchsorted(edges, log_gamma)]) - log_gamma

        return jax.vmap(of_group, -1, -1)(jnp.log(value), self.edges, self.masses)


def _with_model_order(factors: Factors, layout: Layout) -> Factors:
    gamma = map_arrays(lambda values: in_model_order(values, layout.group_order), factors.gamma)
    return factors._replace(gamma=gamma)


def _scale_sites(factors: Factors) -> dict[str, dist.Distribution]:
    """q(γ), q(Ω) and q(V), from factors whose γ is in model order."""
    given = factors.gamma
    gamma = _TabulatedGamma(given) if isinstance(given, QGammaTable) else GIG(*given.parameters())
    sites: dict[str, dist.Distribution] = {"gamma": gamma.to_event(1)}
    for q in factors.group_covariances:
        if q is not None:
            wishart = dist.InverseWishart(q.dof, scale_tril=jnp.asarray(q.root))
            sites[f"Omega_{q.size}"] = wishart.to_event(1)
    mean, covariance = factors.loadings
    if mean.size:
        roots = jnp.linalg.cholesky(factors.residual_shape), jnp.linalg.cholesky(covariance)
        sites["V"] = dist.MatrixNormal(jnp.asarray(mean), *roots)
    return sites


def _draw(factors: Factors, key: Array, shape: tuple[int, ...]) -> dict[str, Any]:
    return {
        name: site.sample(jax.random.fold_in(key, i), shape)
        for i, (name, site) in enumerate(_scale_sites(factors).items())
    }


def draw_scale_sites(
    factors: Factors, layout: Layout, seed: int, shape: tuple[int, ...]
) -> dict[str, np.ndarray]:
    with JAX.running(0):
        ordered = _with_model_order(factors, layout)
        draws = JAX.compile(_draw, "shape")(ordered, jax.random.key(seed), shape)
    return {name: np.array(values) for name, values in draws.items()}


def _with_known_covariances(
    weights: GaussianWeights, factors: Factors, known_roots: Blocks
) -> tuple[GaussianWeights, Factors]:
    """The fit saw Ω_i = I, so the model's W and Z are its own times Lᵀ, where LLᵀ = Ω_i."""

    def colored(roots: Blocks) -> Blocks:
        return tuple(known @ root for known, root in zip(known_roots, roots, strict=True))

    latent, (shrunk, rest) = factors.latent, np.hsplit(weights.mean, [factors.latent.mean.shape[1]])
    weights = dataclasses.replace(
        weights,
        mean=np.hstack([times_blocks(shrunk, transpose(known_roots)), rest]),
        covariance=weights.covariance._replace(roots=colored(weights.covariance.roots)),
    )
    latent = latent._replace(
        mean=times_blocks(latent.mean, transpose(known_roots)), roots=colored(latent.roots)
    )
    return weights, factors._replace(latent=latent)


def make_guide(
    weights: GaussianWeights, factors: Factors, layout: Layout, known_roots: Blocks | None
) -> Callable[..., None]:
    if known_roots is not None:
        weights, factors = _with_known_covariances(weights, factors, known_roots)

    def guide(*args: object, **kwargs: object) -> None:
        """q(γ) q(Ω) q(V) q(W) q(Z | W) q(μ). It takes the model's arguments and reads none."""
        for name, site in _scale_sites(_with_model_order(factors, layout)).items():
            numpyro.sample(name, site)
        mean, std = jnp.asarray(weights.mean), jnp.sqrt(weights.intercept_variance)
        factored, latent = map_arrays(jnp.asarray, (weights.covariance, factors.latent))
        q_weights = _KroneckerNormal(mean[:, :-1], factored, std[:, :-1], layout.column_order)
        drawn = jnp.asarray(numpyro.sample("W", q_weights))
        if len(latent.mean):
            shift = drawn[:, layout.order] - mean[:, : len(layout.order)]
            location = latent.mean + latent.gain @ shift
            root = jnp.linalg.cholesky(latent.covariance)
            numpyro.sample("Z", grouped_normal(location, root, latent.roots, layout.shrunk_order))
        numpyro.sample("mu", dist.Normal(mean[:, -1], std[:, -1]).to_event(1))

    return guide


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
