"""This module turns the factors of the paper's guide, or the joint guide, into a NumPyro guide.

The guide has the sites of the model. Its parameters start at the fitted values, so that NumPyro's
SVI can train it further. A covariance is trained through positive factors on its root, which start
at 1.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import psis_diagnostic

from ...models._arrays import Array, Blocks, times_blocks, transpose
from ...models._constants import INTERCEPT_VARIANCE
from ...models._layout import Layout, in_model_order
from ...models._numpyro.sites import grouped_normal
from ...models.distributions import GIG
from ..numerics.backend import JAX, map_arrays
from .factors import Factors, GroupCovariances, QGamma, QGammaTable, QLatent, QLoadings
from .guide_distributions import KroneckerNormal, TabulatedGamma
from .weights import GaussianWeights

# NumPyro trains the logarithm of a positive parameter, so one that can be zero is raised to this.
MIN_POSITIVE_PARAMETER = 1e-30


def parameter(name: str, initial_value: Array, *, is_positive: bool = False) -> Any:
    """Declare a parameter of the guide, and give its current value."""
    constraint = dist.constraints.positive if is_positive else dist.constraints.real
    value = numpyro.param(name, jnp.asarray(initial_value, float), constraint=constraint)
    return jnp.asarray(value)


def _root_factors(name: str, shape: tuple[int, ...]) -> Any:
    """Declare the positive factors by which SVI can rescale the root of a covariance."""
    return parameter(f"{name}_factor", np.ones(shape), is_positive=True)


# The sites above W.


def _gamma_site(q: QGamma | QGammaTable) -> dist.Distribution:
    """Give q(γ)."""
    if isinstance(q, QGammaTable):
        masses = parameter("gamma_masses", q.masses.clip(MIN_POSITIVE_PARAMETER), is_positive=True)
        return TabulatedGamma(q._replace(masses=masses / masses.sum(0)))
    omega, chi, phi = q.parameters()
    return GIG(parameter("gamma_omega", omega), chi, parameter("gamma_phi", phi, is_positive=True))


def covariance_sites(
    group_covariances: GroupCovariances, loadings: QLoadings, residual_shape: Array
) -> dict[str, dist.Distribution]:
    """Give q(Ω) and q(V), by the names of their sites."""
    sites: dict[str, dist.Distribution] = {}
    for q in group_covariances:
        if q is not None:
            name = f"Omega_{q.size}"
            root = _root_factors(name, q.root.shape[:2])[..., None] * q.root
            sites[name] = dist.InverseWishart(q.dof, scale_tril=jnp.asarray(root)).to_event(1)

    if loadings.mean.size:
        rank = len(loadings.covariance)
        row_root = jnp.linalg.cholesky(residual_shape)
        column_root = jnp.linalg.cholesky(loadings.covariance) * _root_factors("V", (rank,))
        sites["V"] = dist.MatrixNormal(parameter("V_mean", loadings.mean), row_root, column_root)
    return sites


def _with_gamma_in_model_order(factors: Factors, layout: Layout) -> Factors:
    """Reorder q(γ), whose site has the groups in the model's order."""
    gamma = map_arrays(lambda values: in_model_order(values, layout.group_order), factors.gamma)
    return factors._replace(gamma=gamma)


def _scale_sites(factors: Factors) -> dict[str, dist.Distribution]:
    """Give q(γ), q(Ω) and q(V), from factors that have γ in model order."""
    sites = covariance_sites(factors.group_covariances, factors.loadings, factors.residual_shape)
    return {"gamma": _gamma_site(factors.gamma).to_event(1)} | sites


def _sample_scale_sites(factors: Factors, key: Array, shape: tuple[int, ...]) -> dict[str, Any]:
    """Draw γ, Ω and V, each with a separate key."""
    return {
        name: site.sample(jax.random.fold_in(key, index), shape)
        for index, (name, site) in enumerate(_scale_sites(factors).items())
    }


def draw_scale_sites(
    factors: Factors, layout: Layout, seed: int, shape: tuple[int, ...]
) -> dict[str, np.ndarray]:
    """Draw γ, Ω and V from their factors, with this leading shape."""
    with JAX.running(0):
        factors = _with_gamma_in_model_order(factors, layout)
        draws = JAX.compile(_sample_scale_sites, "shape")(factors, jax.random.key(seed), shape)
    return {name: np.array(values) for name, values in draws.items()}


# The weights, and the whole guide.


def unshrunk_parameters(weights: GaussianWeights, noise: np.ndarray) -> tuple[Array, Array]:
    """Declare the means and standard deviations of the covariates' weights and, last, of μ.

    The fit reports each task's marginal variance. But q is independent between tasks, so it has the
    variance given the other tasks, in which the data's precision is Ψ_pp (Ψ⁻¹)_pp times as large.
    """
    prior_precision = 1 / INTERCEPT_VARIANCE
    precision_ratios = np.diag(noise) * np.diag(np.linalg.inv(noise))
    data_precision = precision_ratios[:, None] * (1 / weights.intercept_variance - prior_precision)
    std = parameter("intercepts_std", (data_precision + prior_precision) ** -0.5, is_positive=True)
    n_unshrunk = std.shape[1]
    mean = parameter("intercepts_mean", weights.mean[:, -n_unshrunk:])
    return mean, std


def _with_known_covariances(
    weights: GaussianWeights, latent: QLatent, known_roots: Blocks
) -> tuple[GaussianWeights, QLatent]:
    """Give q(W) and q(Z | W) for the model's W and Z, where Ω_i = LLᵀ is known.

    The fit saw Ω_i = I, so the model's W and Z are the fit's times Lᵀ.
    """

    def model_mean(mean: Array) -> Array:
        return times_blocks(mean, transpose(known_roots))

    def model_roots(roots: Blocks) -> Blocks:
        return tuple(known @ root for known, root in zip(known_roots, roots, strict=True))

    n_shrunk = latent.mean.shape[1]
    shrunk, unshrunk = np.hsplit(weights.mean, [n_shrunk])
    weights = dataclasses.replace(
        weights,
        mean=np.hstack([model_mean(shrunk), unshrunk]),
        covariance=weights.covariance._replace(roots=model_roots(weights.covariance.roots)),
    )
    return weights, latent._replace(mean=model_mean(latent.mean), roots=model_roots(latent.roots))


def _sample_weights(
    weights: GaussianWeights, layout: Layout, covariate_mean: Array, covariate_std: Array
) -> Array:
    """Sample the site W, and give its shrunk columns less their mean, in solver order."""
    covariance = map_arrays(jnp.asarray, weights.covariance)
    roots = tuple(
        root * _root_factors(f"W_{size}", (n_groups, size))[..., None]
        for root, (n_groups, size) in zip(covariance.roots, layout.shapes, strict=True)
    )
    shrunk_mean = parameter("W_mean", weights.mean[:, : len(layout.order)])
    site = KroneckerNormal(
        location=jnp.hstack([shrunk_mean, covariate_mean]),
        factored=covariance._replace(roots=roots),
        covariate_std=covariate_std,
        order=layout.column_order,
    )
    return jnp.asarray(numpyro.sample("W", site))[:, layout.order] - shrunk_mean


def _sample_latent(q: QLatent, layout: Layout, weight_deviations: Array) -> None:
    """Sample the site Z, given the shrunk columns of W less their mean."""
    q = map_arrays(jnp.asarray, q)
    mean = parameter("Z_mean", q.mean) + q.gain @ weight_deviations
    row_root = jnp.linalg.cholesky(q.covariance)
    numpyro.sample("Z", grouped_normal(mean, row_root, q.roots, layout.shrunk_order))


def make_guide(
    weights: GaussianWeights,
    factors: Factors,
    noise: np.ndarray,
    layout: Layout,
    known_roots: Blocks | None,
) -> Callable[..., None]:
    """Make the guide q(γ) q(Ω) q(V) q(W) q(Z | W) q(μ)."""
    assert factors.latent is not None
    latent = factors.latent
    if known_roots is not None:
        weights, latent = _with_known_covariances(weights, latent, known_roots)

    def guide(*args: object, **kwargs: object) -> None:
        """Sample q(γ) q(Ω) q(V) q(W) q(Z | W) q(μ). The model's arguments are taken and ignored."""
        for name, site in _scale_sites(_with_gamma_in_model_order(factors, layout)).items():
            numpyro.sample(name, site)
        unshrunk_mean, unshrunk_std = unshrunk_parameters(weights, noise)
        deviations = _sample_weights(weights, layout, unshrunk_mean[:, :-1], unshrunk_std[:, :-1])
        if len(latent.mean):
            _sample_latent(latent, layout, deviations)
        numpyro.sample("mu", dist.Normal(unshrunk_mean[:, -1], unshrunk_std[:, -1]).to_event(1))

    return guide


def pareto_k(
    model: Callable[..., Any],
    guide: Callable[..., None],
    data: tuple[Array, Array],
    draws: int,
    seed: int,
) -> float:
    """Give the Pareto k of the guide's importance ratios, from this many draws."""
    with JAX.running(0):
        key = jax.random.key(seed)
        return float(psis_diagnostic(key, {}, model, guide, *data, num_particles=draws))
