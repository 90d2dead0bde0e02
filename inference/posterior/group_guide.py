"""The factors of the ``"groups"`` guide as a NumPyro guide, with the sites of the model.

The cavities are its parameters. q(γ_i) is the prior times their evidence, with no grid.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import logsumexp

from ...models._arrays import Array, Blocks, inverse, times_blocks, transpose
from ...models._hierarchy import Hierarchy, inclusion, precision
from ...models._layout import Layout, in_model_order, scaled_roots
from ...models._numpyro.sites import grouped_normal
from ...models._program import shared_site
from ..conditionals.bayes_factors import log_bayes_factor
from ..numerics.quadrature import log_density_of, zoom
from .groups import Cavities, GroupFactors, side_by_side
from .guide import KroneckerNormal, covariance_sites, intercept_parameters, parameter
from .weights import GaussianWeights

_REACH, _FALL = 60.0, 25.0


class _LogLinear(dist.Distribution):
    """A density whose logarithm is linear between even nodes, (n, Q), and goes on so beyond them.

    Under a sparse prior most of ln γ's mass can lie in such a tail, beyond any float. Draws stop
    short of that, where the ratio to the prior's density is the same.
    """

    support = dist.constraints.real
    pytree_data_fields = ("nodes", "logs")

    def __init__(self, nodes: Array, logs: Array):
        self.nodes, self.logs = nodes, jnp.maximum(logs, logs.max(0) - 4 * _FALL)
        super().__init__(batch_shape=nodes.shape[1:])

    def _pieces(self) -> tuple[Array, Array, Array, Array]:
        """The start of each, ln of the density and its slope there, and ln of its mass. The first
        is the lower tail, which runs backwards from its start.
        """
        step = self.nodes[1] - self.nodes[0]
        rises = jnp.diff(self.logs, axis=0)
        rises = jnp.where(jnp.abs(rises) < 1e-9, 1e-9, rises)
        tails = jnp.abs(rises[np.array([0, -1])]) / step
        slopes = jnp.vstack([tails[0], rises / step, -tails[1]])
        lengths = jnp.vstack([1 / tails[0], step * jnp.expm1(rises) / rises, 1 / tails[1]])
        starts, logs = (jnp.vstack([own[0], own]) for own in (self.nodes, self.logs))
        return starts, logs, slopes, logs + jnp.log(lengths)

    def log_mass(self) -> Array:
        return logsumexp(self._pieces()[3], axis=0)

    def _at(self, ends: Array, values: Array, *arrays: Array) -> list[Array]:
        """The entries of the piece that each value falls in."""
        piece = jax.vmap(jnp.searchsorted, -1, -1)(ends, values)
        return [array[piece, np.arange(ends.shape[1])] for array in arrays]

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        (starts, logs, slopes, masses), total = self._pieces(), self.log_mass()
        ends = jnp.cumsum(jnp.exp(masses - total), axis=0)[:-1]
        levels = jax.random.uniform(key, self.shape(sample_shape), minval=1e-12)
        start, log, slope, below = self._at(
            ends, levels, starts, logs, slopes, jnp.vstack([ends[0], ends])
        )
        drawn = (
            start
            + jnp.log1p((slope * (levels - below) * jnp.exp(total - log)).clip(1e-12 - 1)) / slope
        )
        return drawn.clip(max=0.4 * np.log(jnp.finfo(drawn.dtype).max))

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        start, log, slope = self._at(self.nodes, value, *self._pieces()[:3])
        return log + slope * (value - start) - self.log_mass()


class _GivenPrecisions(dist.Distribution):
    """q(W | γ): independent normals for the groups' coordinates, and for the covariates."""

    support = dist.constraints.real_matrix
    pytree_data_fields = ("mean_", "std", "bases", "task_basis", "order")

    def __init__(self, mean: Array, std: Array, bases: Blocks, task_basis: Array, order: Array):
        self.mean_, self.std, self.bases = mean, std, bases
        self.task_basis, self.order = task_basis, order
        super().__init__(event_shape=mean.shape)

    def _times(self, bases: Blocks, values: Array) -> Array:
        """Each rotated task's row times its own blocks."""
        by_task = jax.vmap(lambda row, own: times_blocks(row, transpose(own)), (-2, 1), -2)
        return by_task(values, bases)

    def _split(self, matrix: Array) -> list[jax.Array]:
        return jnp.split(matrix, [sum(len(own) * own.shape[-1] for own in self.bases)], axis=-1)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        z, rest = self._split(
            self.mean_ + self.std * jax.random.normal(key, self.shape(sample_shape))
        )
        weights = jnp.concatenate([self.task_basis @ self._times(self.bases, z), rest], axis=-1)
        return weights[..., jnp.argsort(self.order)]

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        shrunk, rest = self._split(value[..., self.order])
        z = self._times(tuple(map(inverse, self.bases)), jnp.linalg.inv(self.task_basis) @ shrunk)
        volume = sum(jnp.linalg.slogdet(own)[1].sum() for own in self.bases)
        volume += z.shape[-1] * jnp.linalg.slogdet(self.task_basis)[1]
        logs = dist.Normal(self.mean_, self.std).log_prob(jnp.concatenate([z, rest], axis=-1))
        return jnp.sum(logs, (-2, -1)) - volume


def _by_bucket(layout: Layout, by_group: Array) -> list[Any]:
    return [by_group[..., groups] for groups in layout.buckets]


def _sample_gamma(
    hierarchy: Hierarchy, cavities: list[Cavities], size: float
) -> tuple[Array, Array]:
    """γ, and whether each group is included, in model order."""
    layout, prior = hierarchy.layout, precision(hierarchy.prior, hierarchy.groups)
    n_nodes = int(np.clip(150 * np.sqrt(hierarchy.n_tasks * layout.sizes.max()), 256, 4096))

    def tilted(is_included: Array) -> _LogLinear:
        def log_integrand(u: Array) -> Array:
            log_gamma, of_prior = log_density_of(prior, u)
            evidence = []
            for own, v in zip(
                cavities, _by_bucket(layout, size * jnp.exp(-log_gamma)), strict=True
            ):
                logs = log_bayes_factor(own.linear, own.precision, v[..., None, None])
                evidence.append(logs.sum((-2, -1)))
            return of_prior + is_included * in_model_order(jnp.hstack(evidence), layout.group_order)

        nodes = zoom(log_integrand, jnp.zeros(len(layout.sizes)), _REACH, n_nodes, _FALL)
        return _LogLinear(nodes, log_integrand(nodes))

    is_included: Any = jnp.ones(len(layout.sizes))
    if hierarchy.has_point_mass:
        chance = inclusion(hierarchy.prior, hierarchy.groups)
        logits = jnp.log(chance) - jnp.log1p(-chance) + tilted(is_included).log_mass()
        is_included = numpyro.sample(
            "included", dist.Bernoulli(logits=logits.clip(max=1e3)).to_event(1)
        )
    site = dist.TransformedDistribution(tilted(is_included), dist.biject_to(prior.support))
    return jnp.asarray(numpyro.sample("gamma", site.to_event(1))), is_included


def make_group_guide(
    weights: GaussianWeights, q: GroupFactors, hierarchy: Hierarchy
) -> Callable[..., None]:
    """The fit saw a known Ω_i = LLᵀ as I, so the model's weights are its own times Lᵀ."""
    layout, (s_z, gain) = hierarchy.layout, q.latent()
    known = hierarchy.known_roots or scaled_roots(layout, np.ones(len(layout.order)))

    def sample_latent(name: str, given: Array, roots: Blocks) -> None:
        if len(s_z):
            site = grouped_normal(gain @ given, np.linalg.cholesky(s_z), roots, layout.shrunk_order)
            numpyro.sample(name, site)

    def sample_background(sparse: Array) -> None:
        assert q.background is not None
        white: Any = times_blocks(sparse, transpose(tuple(map(inverse, known))))
        response = parameter("B_response", q.background.response)
        mean = q.background._replace(response=response).mean(q.tasks, white)
        variances = q.background.variance * q.background.axes.weights
        covariance = q.background.covariance(q.tasks, layout)
        covariance = covariance._replace(roots=scaled_roots(layout, variances, known))
        site = KroneckerNormal(
            times_blocks(mean, transpose(known)),
            covariance,
            jnp.ones((len(mean), 0)),
            layout.shrunk_order,
        )
        dense = jnp.asarray(numpyro.sample("B", site))[:, layout.shrunk_order]
        sample_latent("Z_background", dense, scaled_roots(layout, variances / q.size, known))

    def guide(*args: object, **kwargs: object) -> None:
        """It takes the model's arguments and reads none."""
        for name, site in covariance_sites(
            q.group_covariances, q.loadings, q.residual / q.tau
        ).items():
            numpyro.sample(name, site)
        cavities: list[Any] = []
        for own, root in zip(q.cavities, q.roots, strict=True):
            if hierarchy.group_penalty and (size := root.shape[1]) > 1:
                numpyro.sample(
                    f"Omega_{size}", dist.Delta(jnp.asarray(root @ root.mT), event_dim=3)
                )
            std, name = np.sqrt(own.precision + 1e-30), f"W_{root.shape[1]}"
            scores = parameter(f"{name}_z_scores", own.linear / std)
            cavities.append(
                own._replace(
                    precision=parameter(f"{name}_precision", std**2, True), linear=std * scores
                )
            )
        gamma, is_included = _sample_gamma(hierarchy, cavities, q.size)

        means, variances, bases, roots = [], [], [], []
        for b, (own, groups) in enumerate(zip(cavities, layout.buckets, strict=True)):
            seen = is_included[groups, None, None]
            s = own._replace(precision=seen * own.precision).given(q.size / gamma[groups])
            means.append(seen * own.linear * s)
            variances.append(s)
            bases.append(known[b][:, None] @ own.basis)
            roots.append(known[b] @ q.roots[b] / jnp.sqrt(gamma[groups, None, None]))
        intercepts, spread = intercept_parameters(
            weights, np.asarray(q.tasks.backward @ q.tasks.backward.T)
        )
        given = _GivenPrecisions(
            jnp.hstack([side_by_side(means), intercepts[:, :-1]]),
            jnp.hstack([side_by_side(variances) ** 0.5, spread[:, :-1]]),
            tuple(bases),
            q.tasks.backward,
            layout.column_order,
        )
        shared = jnp.asarray(numpyro.sample(shared_site(hierarchy), given))[:, layout.order]
        sample_latent("Z", shared, tuple(roots))
        if q.background is not None:
            sample_background(shared * is_included[layout.group_of_column[layout.order]])
        numpyro.sample("mu", dist.Normal(intercepts[:, -1], spread[:, -1]).to_event(1))

    return guide
