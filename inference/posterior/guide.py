"""The factors of the paper's guide, or the joint one, as a NumPyro guide with the model's sites.

Its parameters start at the fitted values, so that NumPyro's SVI can train it further.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import psis_diagnostic

from ...models._arrays import Array, Blocks, inverse, times_blocks, transpose
from ...models._constants import INTERCEPT_VARIANCE
from ...models._layout import Layout, in_model_order
from ...models._numpyro.sites import grouped_normal
from ...models.distributions import GIG
from ..numerics.backend import JAX, map_arrays
from ..numerics.solver import Covariance
from .factors import Factors, GroupCovariances, QGamma, QGammaTable, QLoadings
from .weights import GaussianWeights


class KroneckerNormal(dist.Distribution):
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


def parameter(name: str, value: Array, is_positive: bool = False) -> Any:
    constraint = dist.constraints.positive if is_positive else dist.constraints.real
    return jnp.asarray(numpyro.param(name, jnp.asarray(value, float), constraint=constraint))


def _gamma_site(q: QGamma | QGammaTable) -> dist.Distribution:
    if isinstance(q, QGammaTable):
        masses = parameter("gamma_masses", q.masses.clip(1e-30), is_positive=True)
        return _TabulatedGamma(q._replace(masses=masses / masses.sum(0)))
    omega, chi, phi = q.parameters()
    return GIG(parameter("gamma_omega", omega), chi, parameter("gamma_phi", phi, is_positive=True))


def covariance_sites(
    group_covariances: GroupCovariances, loadings: QLoadings, residual_shape: Array
) -> dict[str, dist.Distribution]:
    """q(Ω) and q(V)."""
    sites: dict[str, dist.Distribution] = {}
    for q in group_covariances:
        if q is not None:
            std = parameter(f"Omega_{q.size}_factor", np.ones(q.root.shape[:2]), is_positive=True)
            wishart = dist.InverseWishart(q.dof, scale_tril=jnp.asarray(std[..., None] * q.root))
            sites[f"Omega_{q.size}"] = wishart.to_event(1)
    if loadings.mean.size:
        std = parameter("V_factor", np.ones(len(loadings.covariance)), is_positive=True)
        roots = jnp.linalg.cholesky(residual_shape), jnp.linalg.cholesky(loadings.covariance) * std
        sites["V"] = dist.MatrixNormal(parameter("V_mean", loadings.mean), *roots)
    return sites


def _scale_sites(factors: Factors) -> dict[str, dist.Distribution]:
    """With q(γ), from factors that have it in model order."""
    above = covariance_sites(factors.group_covariances, factors.loadings, factors.residual_shape)
    return {"gamma": _gamma_site(factors.gamma).to_event(1)} | above


def intercept_parameters(weights: GaussianWeights, noise: np.ndarray) -> tuple[Array, Array]:
    """The means and standard deviations of the covariates' weights and of μ. The fit reports each
    task's marginal variance, but q is independent, and so has that given the other tasks.
    """
    gain = np.diag(noise) * np.diag(np.linalg.inv(noise))
    from_data = gain[:, None] * (1 / weights.intercept_variance - 1 / INTERCEPT_VARIANCE)
    std = parameter("intercepts_std", (from_data + 1 / INTERCEPT_VARIANCE) ** -0.5, True)
    return parameter("intercepts_mean", weights.mean[:, -std.shape[1] :]), std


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

    assert factors.latent is not None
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
    weights: GaussianWeights,
    factors: Factors,
    noise: np.ndarray,
    layout: Layout,
    known_roots: Blocks | None,
) -> Callable[..., None]:
    if known_roots is not None:
        weights, factors = _with_known_covariances(weights, factors, known_roots)

    def guide(*args: object, **kwargs: object) -> None:
        """q(γ) q(Ω) q(V) q(W) q(Z | W) q(μ). It takes the model's arguments and reads none."""
        for name, site in _scale_sites(_with_model_order(factors, layout)).items():
            numpyro.sample(name, site)
        mean = weights.mean[:, : len(layout.order)]
        intercepts, std = intercept_parameters(weights, noise)
        assert factors.latent is not None
        factored, latent = map_arrays(jnp.asarray, (weights.covariance, factors.latent))
        roots = tuple(
            root
            * parameter(f"W_{size}_factor", np.ones((count, size)), is_positive=True)[..., None]
            for root, (count, size) in zip(factored.roots, layout.shapes, strict=True)
        )
        centre = jnp.hstack([mean := parameter("W_mean", mean), intercepts[:, :-1]])
        q_weights = KroneckerNormal(
            centre, factored._replace(roots=roots), std[:, :-1], layout.column_order
        )
        drawn = jnp.asarray(numpyro.sample("W", q_weights))
        if len(latent.mean):
            location = parameter("Z_mean", latent.mean) + latent.gain @ (
                drawn[:, layout.order] - mean
            )
            root = jnp.linalg.cholesky(latent.covariance)
            numpyro.sample("Z", grouped_normal(location, root, latent.roots, layout.shrunk_order))
        numpyro.sample("mu", dist.Normal(intercepts[:, -1], std[:, -1]).to_event(1))

    return guide


def pareto_k(
    model: Callable[..., Any],
    guide: Callable[..., None],
    data: tuple[Array, Array],
    draws: int,
    seed: int,
) -> float:
    with JAX.running(0):
        return float(
            psis_diagnostic(jax.random.key(seed), {}, model, guide, *data, num_particles=draws)
        )
