"""Integrals over any density of γ, in JAX.

They run over u, the value that NumPyro maps onto the density's support: ln γ if that is all the
positive numbers. In u a density is smooth even where its support ends, so equally spaced nodes
converge geometrically. Nodes run along the first axis, and groups along the last.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp
from numpyro import distributions

from ...models._arrays import Array
from ...models._hierarchy import Groups, inclusion, precision
from ...models._search_space import SearchSpace
from ...models.priors import Prior

NODES = 96
_REACH, _FALL = 40.0, 25.0
_LARGEST_NODE_MASS = 0.25
_PROFILE_NODES, _PROFILE_REACH, _PROFILE_FALL, _BULK_FALL = 6001, 60.0, 72.0, 18.0
_QUANTILES = np.array([0.1, 0.3, 0.5, 0.7, 0.9])
_CELL_NODES, _CELL_WEIGHTS = np.polynomial.legendre.leggauss(16)
_LOG_RANGE = 300.0


def log_density_of(distribution: distributions.Distribution, u: Array) -> tuple[Array, Array]:
    """ln γ, and the log density of u."""
    to_gamma = distributions.biject_to(distribution.support)
    gamma = to_gamma(u)
    value = distribution.log_prob(gamma) + to_gamma.log_abs_det_jacobian(u, gamma)
    return jnp.log(gamma), jnp.where(jnp.isfinite(value), value, -jnp.inf)


def zoom(
    log_integrand: Callable[[Array], Array], centre: Array, reach: float, n_nodes: int, fall: float
) -> Array:
    """Nodes that span where the integrand is within ``fall`` of its peak."""
    u = jnp.linspace(centre - reach, centre + reach, n_nodes)
    for _ in range(2):
        value, step = log_integrand(u), u[1] - u[0]
        kept = value >= value.max(0) - fall
        low, high = jnp.where(kept, u, jnp.inf).min(0), jnp.where(kept, u, -jnp.inf).max(0)
        u = jnp.linspace(low - step, high + step, n_nodes)
    return jax.lax.stop_gradient(u)


class Tilt(NamedTuple):
    """The density ∝ p(γ) γ^a exp(−bγ), as masses at nodes."""

    log_normalizer: Array  # ln ∫ p(γ) γ^a exp(−bγ) dγ
    log_gamma: Array
    edges: Array  # in ln γ, of the cells around the nodes
    masses: Array

    @property
    def is_resolved(self) -> Array:
        return self.masses.max(0) < _LARGEST_NODE_MASS


def tilt(
    distribution: distributions.Distribution, power: Array, rate: Array, n_nodes: int = NODES
) -> Tilt:
    def log_integrand(u: Array) -> Array:
        log_gamma, value = log_density_of(distribution, u)
        return value + power * log_gamma - rate * jnp.exp(log_gamma)

    u = zoom(log_integrand, jnp.log(power / rate), _REACH, n_nodes, _FALL)
    value, step = log_integrand(u), u[1] - u[0]
    total = logsumexp(value, axis=0)
    edges = jnp.concatenate([u - step / 2, u[-1:] + step / 2])
    return Tilt(
        log_normalizer=total + jnp.log(step),
        log_gamma=log_density_of(distribution, u)[0],
        edges=log_density_of(distribution, edges)[0],
        masses=jnp.exp(value - total),
    )


def tilt_prior(
    prior: Prior, point: Array, power: Array, rate: Array, n_nodes: int, n_tasks: int, known: Any
) -> Tilt:
    """At a point of its search. ``known`` is the fields of ``Groups`` after the first."""
    distribution = precision(SearchSpace(prior).at(point), Groups(n_tasks, *known))
    return tilt(distribution, power, rate, n_nodes)


def survey(prior: Prior, point: Array, n_tasks: int, known: Any) -> Any:
    """The fields of a ``Profile``."""
    distribution = precision(SearchSpace(prior).at(point), groups := Groups(n_tasks, *known))
    u = zoom(
        lambda u: log_density_of(distribution, u)[1],
        jnp.zeros(len(groups.sizes)),
        _PROFILE_REACH,
        _PROFILE_NODES,
        _PROFILE_FALL,
    )
    (t, value), step = log_density_of(distribution, u), u[1] - u[0]
    masses, slopes = jnp.exp(value) * step, jnp.diff(value, axis=0) / step
    slopes = jnp.where(jnp.isfinite(slopes), slopes, 0)
    # A tail that has not ended goes on as the power law that it has reached.
    below = jnp.where(slopes[0] > 0, masses[0] / (step * slopes[0]), 0)
    above = jnp.where(slopes[-1] < 0, masses[-1] / (step * -slopes[-1]), 0)
    proportions = masses / masses.sum(0)
    information = (slopes**2 * jnp.minimum(proportions[1:], proportions[:-1])).sum(0)
    variance = (proportions * (t - (proportions * t).sum(0)) ** 2).sum(0)
    is_bulk = value > value.max(0) - _BULK_FALL
    levels = below + jnp.cumsum(masses, axis=0) - masses / 2
    return {
        "mode": jnp.take_along_axis(t, value.argmax(0)[None], axis=0)[0],
        "low": jnp.where(is_bulk, t, jnp.inf).min(0),
        "high": jnp.where(is_bulk, t, -jnp.inf).max(0),
        "width": jnp.sqrt(jnp.minimum(variance, 1 / information)),
        "mass": masses.sum(0) + below + above,
        "quantiles": jax.vmap(jnp.interp, (None, 1, 1))(_QUANTILES, levels, t).ravel(),
    }


def _log_cell_masses(
    distribution: distributions.Distribution, edges: Array, tail: tuple[Array, Array]
) -> Array:
    """Above the first edge, between each two, and below the last. ``edges`` fall in ln γ."""
    support: Any = distribution.support
    lowest, highest = support.lower_bound, getattr(support, "upper_bound", jnp.inf)
    gamma = jnp.exp(edges.clip(-_LOG_RANGE, _LOG_RANGE))
    inside = gamma.clip(lowest * (1 + 1e-13), highest * (1 - 1e-13))
    u = distributions.biject_to(support).inv(inside)

    def log_density(u: Array) -> Array:
        """Beyond the range of floating point, it goes on as the power law that it ends in."""
        within = u.clip(-_LOG_RANGE, _LOG_RANGE)
        at_edge = log_density_of(distribution, within)[1]
        slope = at_edge - log_density_of(distribution, within - jnp.sign(u - within))[1]
        return at_edge + jnp.nan_to_num(jnp.minimum(slope, 0)) * jnp.abs(u - within)

    half, middle = (u[:-1] - u[1:]) / 2, (u[:-1] + u[1:]) / 2
    nodes = log_density_of(distribution, middle + half * _CELL_NODES[:, None, None])[1]
    cells = logsumexp(nodes + np.log(_CELL_WEIGHTS)[:, None, None], axis=0) + jnp.log(half)
    distances, log_weights = tail[0][:, None], jnp.log(tail[1])[:, None]
    above = logsumexp(log_density(u[0] + distances) + log_weights, axis=0)
    below = logsumexp(log_density(u[-1] - distances) + log_weights, axis=0)
    above = jnp.where(gamma[0] < highest, above, -jnp.inf)
    below = jnp.where(gamma[-1] > lowest, below, -jnp.inf)
    return jnp.vstack([above, cells, below])


def cell_masses(
    prior: Prior, point: Array, edges: Array, tail: tuple[Array, Array], n_tasks: int, known: Any
) -> Array:
    """(groups, 1 + edges), at a point of the prior's search.

    The first cell has the point mass. ``tail`` is the distances and weights of a rule on a
    half-line.
    """
    filled, groups = SearchSpace(prior).at(point), Groups(n_tasks, *known)
    by_group = edges[:, None] + jnp.zeros(len(groups.sizes))
    masses = jax.nn.softmax(_log_cell_masses(precision(filled, groups), by_group, tail), axis=0)
    proportion = inclusion(filled, groups)
    return jnp.asarray(proportion * masses).at[0].add(1 - proportion).T
