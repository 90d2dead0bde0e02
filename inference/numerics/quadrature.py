"""This module integrates over any density of a group's precision γ, in JAX.

The integrals run over u, the unconstrained value that NumPyro maps onto the density's support. If
the support is all the positive numbers, u is ln γ. In u a density is smooth even where its support
ends, so a rule with equally spaced nodes converges geometrically.

In every array, nodes run along the first axis and groups along the last.

The functions that are compiled take a ``Groups`` in two pieces: ``n_tasks``, which must be static,
and ``group_arrays``, its remaining fields. Their ``point`` is a value of the prior's learnt
hyperparameters, in its ``SearchSpace``.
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

# The nodes are narrowed onto the integrand this many times, since the first ones can be coarse.
_N_NARROWINGS = 2

# A conditional posterior of γ has one narrow peak, which this many nodes usually resolve.
N_POSTERIOR_NODES = 96
# Its peak is sought this far to each side, in u, of where the likelihood alone would put it.
_POSTERIOR_REACH = 40.0
# Its mass is negligible where its log density is this far below the peak.
_POSTERIOR_LOG_DROP = 25.0
# If one node holds this much of its mass, the peak is too narrow for the nodes.
_MAX_NODE_MASS = 0.25

# A prior can have both a narrow spike and heavy tails, so its profile takes many more nodes.
_N_PROFILE_NODES = 6001
# Its mass is sought this far to each side of u = 0.
_PROFILE_REACH = 60.0
# Its nodes end where the log density is this far below the peak: 12 standard deviations, if normal.
_PROFILE_LOG_DROP = 72.0
# Its bulk ends where the log density is this far below the peak: 6 standard deviations, if normal.
_BULK_LOG_DROP = 18.0
# These quantiles show whether a hyperparameter shifts the whole of a prior, or changes its shape.
_QUANTILE_LEVELS = np.array([0.1, 0.3, 0.5, 0.7, 0.9])

# Each bin of a grid is integrated by this Gauss–Legendre rule on [−1, 1].
_BIN_NODES, _BIN_WEIGHTS = np.polynomial.legendre.leggauss(16)
# |ln γ| and |u| are limited to this, so that γ stays well within the range of floating point.
_MAX_ABS_LOG_GAMMA = 300.0
# The edge of a bin is kept inside the support by this relative margin, so that its u is finite.
_SUPPORT_MARGIN = 1e-13


def log_density_of(distribution: distributions.Distribution, u: Array) -> tuple[Array, Array]:
    """Return ln γ at u, and the log density of u, which is −∞ wherever it is not finite."""
    to_gamma = distributions.biject_to(distribution.support)
    gamma = to_gamma(u)
    log_density = distribution.log_prob(gamma) + to_gamma.log_abs_det_jacobian(u, gamma)
    return jnp.log(gamma), jnp.where(jnp.isfinite(log_density), log_density, -jnp.inf)


def zoom(
    log_integrand: Callable[[Array], Array],
    centre: Array,
    reach: float,
    n_nodes: int,
    log_drop: float,
) -> Array:
    """Place equally spaced nodes over the range where the integrand matters, (nodes, groups).

    That is where its logarithm is within ``log_drop`` of its peak. The search starts from the
    interval ``centre`` ± ``reach``.
    """
    u = jnp.linspace(centre - reach, centre + reach, n_nodes)
    for _ in range(_N_NARROWINGS):
        log_values = log_integrand(u)
        step = u[1] - u[0]
        is_near_peak = log_values >= log_values.max(0) - log_drop
        low = jnp.where(is_near_peak, u, jnp.inf).min(0)
        high = jnp.where(is_near_peak, u, -jnp.inf).max(0)
        u = jnp.linspace(low - step, high + step, n_nodes)
    return jax.lax.stop_gradient(u)


class GammaPosterior(NamedTuple):
    """This is the conditional posterior ∝ p(γ) γ^a exp(−bγ) of each group, as masses at nodes."""

    log_normalizer: Array  # ln ∫ p(γ) γ^a exp(−bγ) dγ, (groups,)
    log_gamma: Array  # at the nodes, (nodes, groups)
    edges: Array  # in ln γ, of the bins around the nodes, (nodes + 1, groups)
    masses: Array  # (nodes, groups)

    @property
    def is_resolved(self) -> Array:
        """Say, for each group, whether the mass is spread over enough nodes to be trusted."""
        return self.masses.max(0) < _MAX_NODE_MASS


def tilt(
    distribution: distributions.Distribution,
    power: Array,
    rate: Array,
    n_nodes: int = N_POSTERIOR_NODES,
) -> GammaPosterior:
    """Multiply the prior p(γ) by the likelihood γ^power exp(−rate·γ), and normalise the product."""

    def log_integrand(u: Array) -> Array:
        log_gamma, log_prior = log_density_of(distribution, u)
        return log_prior + power * log_gamma - rate * jnp.exp(log_gamma)

    likelihood_peak = jnp.log(power / rate)
    u = zoom(log_integrand, likelihood_peak, _POSTERIOR_REACH, n_nodes, _POSTERIOR_LOG_DROP)
    log_values = log_integrand(u)
    step = u[1] - u[0]
    log_total = logsumexp(log_values, axis=0)
    edges_in_u = jnp.concatenate([u - step / 2, u[-1:] + step / 2])
    return GammaPosterior(
        log_normalizer=log_total + jnp.log(step),
        log_gamma=log_density_of(distribution, u)[0],
        edges=log_density_of(distribution, edges_in_u)[0],
        masses=jnp.exp(log_values - log_total),
    )


def gamma_posterior(
    prior: Prior,
    point: Array,
    power: Array,
    rate: Array,
    n_nodes: int,
    n_tasks: int,
    group_arrays: Any,
) -> GammaPosterior:
    """Return the conditional posterior ∝ p(γ) γ^power exp(−rate·γ), under a declared prior p."""
    distribution = precision(SearchSpace(prior).at(point), Groups(n_tasks, *group_arrays))
    return tilt(distribution, power, rate, n_nodes)


def profile_fields(prior: Prior, point: Array, n_tasks: int, group_arrays: Any) -> Any:
    """Summarise the prior of ln γ in each group, as a dictionary of the fields of a ``Profile``."""
    groups = Groups(n_tasks, *group_arrays)
    distribution = precision(SearchSpace(prior).at(point), groups)
    u = zoom(
        lambda u: log_density_of(distribution, u)[1],
        jnp.zeros(len(groups.sizes)),
        _PROFILE_REACH,
        _N_PROFILE_NODES,
        _PROFILE_LOG_DROP,
    )
    log_gamma, log_density = log_density_of(distribution, u)
    step = u[1] - u[0]
    masses = jnp.exp(log_density) * step
    slopes = jnp.diff(log_density, axis=0) / step
    slopes = jnp.where(jnp.isfinite(slopes), slopes, 0)

    # A tail that has not ended at the last node goes on as the power law that it has reached.
    mass_below = jnp.where(slopes[0] > 0, masses[0] / (step * slopes[0]), 0)
    mass_above = jnp.where(slopes[-1] < 0, masses[-1] / (step * -slopes[-1]), 0)

    # The variance measures the whole density. The Fisher information reveals a narrow part of it.
    proportions = masses / masses.sum(0)
    information = (slopes**2 * jnp.minimum(proportions[1:], proportions[:-1])).sum(0)
    mean = (proportions * log_gamma).sum(0)
    variance = (proportions * (log_gamma - mean) ** 2).sum(0)

    is_bulk = log_density > log_density.max(0) - _BULK_LOG_DROP
    cumulative_masses = mass_below + jnp.cumsum(masses, axis=0) - masses / 2
    interpolate_each_group = jax.vmap(jnp.interp, in_axes=(None, 1, 1))
    return {
        "mode": jnp.take_along_axis(log_gamma, log_density.argmax(0)[None], axis=0)[0],
        "low": jnp.where(is_bulk, log_gamma, jnp.inf).min(0),
        "high": jnp.where(is_bulk, log_gamma, -jnp.inf).max(0),
        "width": jnp.sqrt(jnp.minimum(variance, 1 / information)),
        "mass": masses.sum(0) + mass_below + mass_above,
        "quantiles": interpolate_each_group(_QUANTILE_LEVELS, cumulative_masses, log_gamma).ravel(),
    }


def _extended_log_density(distribution: distributions.Distribution, u: Array) -> Array:
    """Return the log density of u, continued as a power law beyond the range of floating point."""
    clipped = u.clip(-_MAX_ABS_LOG_GAMMA, _MAX_ABS_LOG_GAMMA)
    at_clipped = log_density_of(distribution, clipped)[1]
    one_unit_inwards = clipped - jnp.sign(u - clipped)
    outward_slope = at_clipped - log_density_of(distribution, one_unit_inwards)[1]
    return at_clipped + jnp.nan_to_num(jnp.minimum(outward_slope, 0)) * jnp.abs(u - clipped)


def _log_bin_masses(
    distribution: distributions.Distribution, edges: Array, tail_rule: tuple[Array, Array]
) -> Array:
    """Return the log masses above the first edge, between each two edges, and below the last.

    ``edges`` are decreasing values of ln γ, (edges, groups). The result is (edges + 1, groups).
    """
    support: Any = distribution.support
    lowest = support.lower_bound
    highest = getattr(support, "upper_bound", jnp.inf)
    gamma = jnp.exp(edges.clip(-_MAX_ABS_LOG_GAMMA, _MAX_ABS_LOG_GAMMA))
    gamma_in_support = gamma.clip(lowest * (1 + _SUPPORT_MARGIN), highest * (1 - _SUPPORT_MARGIN))
    u = distributions.biject_to(support).inv(gamma_in_support)

    half_widths = (u[:-1] - u[1:]) / 2
    midpoints = (u[:-1] + u[1:]) / 2
    at_nodes = log_density_of(distribution, midpoints + half_widths * _BIN_NODES[:, None, None])[1]
    log_bin_weights = np.log(_BIN_WEIGHTS)[:, None, None]
    in_bins = logsumexp(at_nodes + log_bin_weights, axis=0) + jnp.log(half_widths)

    tail_distances, tail_weights = tail_rule
    distances = tail_distances[:, None]
    log_tail_weights = jnp.log(tail_weights)[:, None]

    def log_tail_mass(nodes: Array) -> Array:
        return logsumexp(_extended_log_density(distribution, nodes) + log_tail_weights, axis=0)

    above = jnp.where(gamma[0] < highest, log_tail_mass(u[0] + distances), -jnp.inf)
    below = jnp.where(gamma[-1] > lowest, log_tail_mass(u[-1] - distances), -jnp.inf)
    return jnp.vstack([above, in_bins, below])


def bin_masses(
    prior: Prior,
    point: Array,
    edges: Array,
    tail_rule: tuple[Array, Array],
    n_tasks: int,
    group_arrays: Any,
) -> Array:
    """Return the prior's masses above the first edge, between each two edges, and below the last.

    ``edges`` are decreasing values of ln γ, and the result is (groups, edges + 1). Its first column
    includes any point mass at zero variance. ``tail_rule`` is the distances and the weights of a
    quadrature rule on a half-line.
    """
    prior_at_point = SearchSpace(prior).at(point)
    groups = Groups(n_tasks, *group_arrays)
    edges_by_group = edges[:, None] + jnp.zeros(len(groups.sizes))
    log_masses = _log_bin_masses(precision(prior_at_point, groups), edges_by_group, tail_rule)
    slab_masses = jax.nn.softmax(log_masses, axis=0)
    inclusion_probability = inclusion(prior_at_point, groups)
    masses = jnp.asarray(inclusion_probability * slab_masses)
    return masses.at[0].add(1 - inclusion_probability).T
