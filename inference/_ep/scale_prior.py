"""The prior of a group's variance as masses on a grid."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ...models._numpyro.gig import is_zero
from ...models.priors import Custom, Prior

N_POINTS = 40
_SMALLEST_MASS = 1e-200
_LOG_RANGE = 300.0
_CELL_NODES, _CELL_WEIGHTS = np.polynomial.legendre.leggauss(3)
_TAIL_STEP = 0.5
_TAIL_DISTANCES = np.exp(np.arange(-7, 18, _TAIL_STEP))


def _log_density(prior: Prior, n_tasks: int, sizes: np.ndarray, log_gamma: Array) -> Array:
    """The unnormalised density of ln γ, (sizes, points)."""
    within = jnp.clip(log_gamma, -_LOG_RANGE, _LOG_RANGE)
    if isinstance(prior, Custom):
        # Beyond the range of floating point, the tail goes on as the power law that it ends in.
        inner = within - jnp.sign(log_gamma - within)
        at_edge, inside = (_custom_log_density(prior.distribution, t) for t in (within, inner))
        slope = jnp.nan_to_num(jnp.minimum(at_edge - inside, 0))
        return (at_edge + slope * jnp.abs(log_gamma - within))[None]
    omega, chi, phi = prior.gig(n_tasks, sizes[:, None])
    value = omega * log_gamma
    for coefficient, power in [(chi, -within), (phi, within)]:
        if not is_zero(coefficient):
            value = value - coefficient * jnp.exp(power) / 2
    return jnp.broadcast_to(value, (len(sizes), len(log_gamma)))


def _custom_log_density(law: Any, log_gamma: Array) -> Array:
    value = law.log_prob(jnp.exp(log_gamma)) + log_gamma
    return jnp.where(law.support(jnp.exp(log_gamma)) & ~jnp.isnan(value), value, -jnp.inf)


def prior_masses(prior: Prior, n_tasks: int, sizes: np.ndarray, log_grid: Array) -> Array:
    """π, (sizes, 1 + points): the mass of 1/γ below the grid, then in the cell of each point.

    The last cell takes the upper tail, unless the prior is improper.
    """
    half = (log_grid[1] - log_grid[0]) / 2
    cells = (log_grid[:, None] + half * _CELL_NODES).ravel()
    below, above = log_grid[0] - half - _TAIL_DISTANCES, log_grid[-1] + half + _TAIL_DISTANCES
    density = _log_density(prior, n_tasks, sizes, -jnp.concatenate([below, cells, above]))
    n_tail, tail_weights = len(_TAIL_DISTANCES), np.log(_TAIL_STEP * _TAIL_DISTANCES)
    upper_weights = tail_weights if prior._is_proper else tail_weights - np.inf
    weights = np.concatenate(
        [tail_weights, np.tile(np.log(_CELL_WEIGHTS), N_POINTS), upper_weights]
    )
    density += weights + np.repeat([0, 1, 0], [n_tail, len(cells), n_tail]) * jnp.log(half)
    cell = np.repeat([0, *range(1, N_POINTS + 1), N_POINTS], [n_tail, *[3] * N_POINTS, n_tail])
    mass = jnp.exp(density - density.max(1, keepdims=True)) @ np.eye(N_POINTS + 1)[cell]
    return mass / mass.sum(1, keepdims=True) + _SMALLEST_MASS
