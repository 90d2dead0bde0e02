"""The fitted factors as a NumPyro guide, with the sites of the model."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from ...models._layout import Layout, inverse, times_blocks, transpose
from ...models._numpyro.sites import grouped_normal
from ...models.distributions import GIG
from .._numerics.solver import Covariance
from .scales import VariationalScales
from .weights import GaussianWeights


class _KroneckerNormal(dist.Distribution):
    """q(W): the solver's Gaussian on the shrunk columns, and independent covariates."""

    support = dist.constraints.real_matrix
    pytree_data_fields = ("location", "factors", "covariate_deviation", "order")

    def __init__(self, location: Any, factors: Covariance, covariate_deviation: Any, order: Any):
        self.location, self.factors, self.order = location, factors, order
        self.covariate_deviation = covariate_deviation
        super().__init__(event_shape=location.shape)

    def _split(self, matrix: Array) -> list[Array]:
        return jnp.split(matrix, [self.factors.basis.shape[1]], axis=-1)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        shrunk, covariates = self._split(jax.random.normal(key, self.shape(sample_shape)))
        shrunk = times_blocks(self.factors.color(shrunk), transpose(self.factors.roots))
        shift = jnp.concatenate([shrunk, covariates * self.covariate_deviation], axis=-1)
        return (self.location + shift)[..., jnp.argsort(self.order)]

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        factors = self.factors
        shrunk, covariates = self._split(value[..., self.order] - self.location)
        white = times_blocks(shrunk, transpose(tuple(map(inverse, factors.roots))))
        white = jnp.linalg.inv(factors.task_basis) @ white
        from_data = (white @ factors.basis.T) ** 2 * (1.0 if factors.is_wide else factors.spectrum)
        radius = (from_data.sum(-1) + factors.task_precision * (white**2).sum(-1)).sum(-1)
        constant = factors.log_determinant() + np.prod(white.shape[-2:]) * np.log(2 * np.pi)
        rest = dist.Normal(0.0, self.covariate_deviation).log_prob(covariates).sum((-2, -1))
        return rest - (radius + constant) / 2


def _scale_laws(scales: VariationalScales, layout: Layout) -> dict[str, Any]:
    """q(γ), q(Ω) and q(V), by site."""
    in_model_order = jax.tree.map(lambda v: v[np.argsort(layout.group_order)], scales.gamma)
    laws: dict[str, Any] = {"gamma": GIG(*in_model_order.parameters()).to_event(1)}
    for q in filter(None, scales.omegas):
        law = dist.InverseWishart(q.dof, scale_tril=jnp.asarray(q.root))
        laws[f"Omega_{q.root.shape[1]}"] = law.to_event(1)
    mean, covariance = scales.loadings
    if mean.size:
        roots = jnp.eye(len(mean)), jnp.linalg.cholesky(covariance)
        laws["V"] = dist.MatrixNormal(jnp.asarray(mean), *roots)
    return laws


def draw_scale_sites(
    scales: VariationalScales, layout: Layout, seed: int, shape: tuple[int, ...]
) -> dict[str, np.ndarray]:
    @jax.jit
    def draw(key: Array) -> dict[str, Array]:
        laws = _scale_laws(scales, layout).items()
        return {n: law.sample(jax.random.fold_in(key, i), shape) for i, (n, law) in enumerate(laws)}

    with jax.enable_x64(True):
        return jax.tree.map(np.array, draw(jax.random.key(seed)))


def make_guide(
    weights: GaussianWeights, scales: VariationalScales, layout: Layout
) -> Callable[..., None]:
    def guide(*args: Any, **kwargs: Any) -> None:
        """q(γ) q(Ω) q(V) q(W) q(Z | W) q(μ). It takes the model's arguments and reads none."""
        for name, law in _scale_laws(scales, layout).items():
            numpyro.sample(name, law)
        mean, deviation = jnp.asarray(weights.mean), jnp.sqrt(weights.offset_variance)
        factors, latent = jax.tree.map(jnp.asarray, (weights.covariance, scales.latent))
        law = _KroneckerNormal(mean[:, :-1], factors, deviation[:, :-1], layout.column_order)
        drawn = jnp.asarray(numpyro.sample("W", law))
        if len(latent.mean):
            shift = drawn[:, layout.order] - mean[:, : len(layout.order)]
            location, root = (
                latent.mean + latent.gain @ shift,
                jnp.linalg.cholesky(latent.covariance),
            )
            order = np.argsort(np.argsort(layout.order))
            numpyro.sample("Z", grouped_normal(location, root, latent.roots, order))
        numpyro.sample("mu", dist.Normal(mean[:, -1], deviation[:, -1]).to_event(1))

    return guide
