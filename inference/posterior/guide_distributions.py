"""This module has the NumPyro distributions that VI's guides need and NumPyro lacks.

The two distributions of W take their parameters in solver order, with the covariates last. Their
``order`` says which of the model's columns each column is, and their values are in model order.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import logsumexp

from ...models._arrays import Array, Blocks, inverse, times_blocks, transpose
from ..numerics.solver import Covariance
from .factors import QGammaTable

# A log density at a node is held within this of its peak, so that the slopes between nodes are
# finite.
_MAX_LOG_DENSITY_DROP = 100.0

# Between two nodes the log density changes by at least this, as the change is divided by.
_MIN_RISE = 1e-9

# The inverse distribution function is not evaluated nearer than this to where it is infinite.
_MIN_TAIL_PROBABILITY = 1e-12

# A draw of ln γ is at most this fraction of the logarithm of the largest float, so that even the
# square of γ is finite.
_MAX_FRACTION_OF_LOG_RANGE = 0.4


class KroneckerNormal(dist.Distribution):
    """This is q(W): the solver's Gaussian on the shrunk columns, and independent covariates."""

    support = dist.constraints.real_matrix
    pytree_data_fields = ("location", "factored", "covariate_std", "order")

    def __init__(self, location: Array, factored: Covariance, covariate_std: Array, order: Array):
        self.location = location
        self.factored = factored
        self.covariate_std = covariate_std
        self.order = order
        super().__init__(event_shape=location.shape)

    def _split(self, matrix: Array) -> Sequence[Array]:
        """Split a matrix in solver order into its shrunk columns and its covariates."""
        n_shrunk = self.factored.basis.shape[1]
        return jnp.split(matrix, [n_shrunk], axis=-1)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        """Draw W."""
        noise = jax.random.normal(key, self.shape(sample_shape))
        shrunk_noise, covariate_noise = self._split(noise)
        shrunk = times_blocks(self.factored.color(shrunk_noise), transpose(self.factored.roots))
        deviations = jnp.concatenate([shrunk, covariate_noise * self.covariate_std], axis=-1)
        return (self.location + deviations)[..., jnp.argsort(self.order)]

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        """Give the log density of W.

        In the terms of ``Covariance``, the rows of T⁻¹ δW L⁻ᵀ are independent. Row k has the
        precision ρ_k I from the prior, plus the whitened XᵀX from the data.
        """
        factored = self.factored
        shrunk, covariates = self._split(value[..., self.order] - self.location)
        whitened = times_blocks(shrunk, transpose(tuple(map(inverse, factored.roots))))
        rotated = jnp.linalg.inv(factored.task_basis) @ whitened

        # A low-rank basis has its eigenvalues in its lengths already.
        eigenvalues = 1.0 if factored.is_low_rank else factored.spectrum
        from_data = ((rotated @ factored.basis.T) ** 2 * eigenvalues).sum(-1)
        from_prior = factored.task_precision * (rotated**2).sum(-1)
        squared_distance = (from_data + from_prior).sum(-1)

        n_shrunk_weights = np.prod(rotated.shape[-2:])
        log_determinant = factored.log_determinant() + n_shrunk_weights * np.log(2 * np.pi)
        by_covariate = dist.Normal(0.0, self.covariate_std).log_prob(covariates)
        return by_covariate.sum((-2, -1)) - (squared_distance + log_determinant) / 2


class GroupwiseNormal(dist.Distribution):
    """This is q(W | γ) of the ``"groups"`` guide.

    The coordinates z of the groups, and the covariates' weights, are independent normals. A rotated
    task's weights are its ``bases`` times z, and W is ``task_basis`` times those rotated weights.
    ``bases`` has an array for each batch of groups, (G, P, size, size).
    """

    support = dist.constraints.real_matrix
    pytree_data_fields = ("location", "std", "bases", "task_basis", "order")

    def __init__(self, location: Array, std: Array, bases: Blocks, task_basis: Array, order: Array):
        self.location = location
        self.std = std
        self.bases = bases
        self.task_basis = task_basis
        self.order = order
        super().__init__(event_shape=location.shape)

    def _split(self, matrix: Array) -> Sequence[Array]:
        """Split a matrix in solver order into its shrunk columns and its covariates."""
        n_shrunk = sum(len(basis) * basis.shape[-1] for basis in self.bases)
        return jnp.split(matrix, [n_shrunk], axis=-1)

    @staticmethod
    def _times_by_task(bases: Blocks, rows: Array) -> Array:
        """Multiply each rotated task's row, in (..., P, D), by that task's blocks."""

        def times(row: Array, blocks: Blocks) -> Array:
            return times_blocks(row, transpose(blocks))

        return jax.vmap(times, in_axes=(-2, 1), out_axes=-2)(rows, bases)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        """Draw W."""
        noise = jax.random.normal(key, self.shape(sample_shape))
        z, covariates = self._split(self.location + self.std * noise)
        shrunk = self.task_basis @ self._times_by_task(self.bases, z)
        return jnp.concatenate([shrunk, covariates], axis=-1)[..., jnp.argsort(self.order)]

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        """Give the log density of W, by changing variables to z."""
        shrunk, covariates = self._split(value[..., self.order])
        rotated = jnp.linalg.inv(self.task_basis) @ shrunk
        z = self._times_by_task(tuple(map(inverse, self.bases)), rotated)

        log_jacobian = sum(jnp.linalg.slogdet(basis).logabsdet.sum() for basis in self.bases)
        log_jacobian += z.shape[-1] * jnp.linalg.slogdet(self.task_basis).logabsdet
        independent = jnp.concatenate([z, covariates], axis=-1)
        log_densities = dist.Normal(self.location, self.std).log_prob(independent)
        return jnp.sum(log_densities, (-2, -1)) - log_jacobian


class TabulatedGamma(dist.Distribution):
    """This is the distribution of γ that a ``QGammaTable`` describes."""

    support = dist.constraints.positive
    pytree_data_fields = ("edges", "masses")

    def __init__(self, table: QGammaTable):
        self.edges = jnp.asarray(table.edges)
        self.masses = jnp.asarray(table.masses)
        super().__init__(batch_shape=self.masses.shape[1:])

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        """Draw γ, by inverting the distribution function of ln γ."""
        cumulative = jnp.cumulative_sum(self.masses, axis=0, include_initial=True)
        uniforms = jax.random.uniform(key, self.shape(sample_shape))
        interpolate_by_group = jax.vmap(jnp.interp, in_axes=-1, out_axes=-1)
        return jnp.exp(interpolate_by_group(uniforms, cumulative, self.edges))

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        """Give the log density of γ, which is −∞ outside the table."""

        def for_one_group(log_gamma: Array, edges: Array, masses: Array) -> Array:
            densities = jnp.pad(masses / jnp.diff(edges), 1)  # of ln γ
            return jnp.log(densities[jnp.searchsorted(edges, log_gamma)]) - log_gamma

        by_group = jax.vmap(for_one_group, in_axes=-1, out_axes=-1)
        return by_group(jnp.log(value), self.edges, self.masses)


class _Pieces(NamedTuple):
    """These are the pieces of a ``PiecewiseLogLinear``, as arrays of (nodes + 1, Q).

    The first piece is the lower tail, which runs backwards from its start. The last is the upper
    tail. Densities and masses are not normalised.
    """

    starts: Array
    log_densities: Array  # at the start
    slopes: Array  # of the log density
    log_masses: Array


def _piece_of(boundaries: Array, values: Array) -> tuple[Array, Array]:
    """Give the index, into an array of (pieces, Q), of the piece in which each value falls.

    ``boundaries`` lie between the pieces, (pieces − 1, Q), and ``values`` are (..., Q).
    """
    search_by_group = jax.vmap(jnp.searchsorted, in_axes=-1, out_axes=-1)
    return search_by_group(boundaries, values), np.arange(boundaries.shape[1])


class PiecewiseLogLinear(dist.Distribution):
    """This is a density whose logarithm is linear between evenly spaced nodes, (nodes, Q).

    The logarithm continues in a straight line beyond the first and last nodes. Under a sparse prior
    most of ln γ's mass can lie in such a tail, beyond any float. Draws stop short of that, at a
    point where the ratio to the prior's density is the same.
    """

    support = dist.constraints.real
    pytree_data_fields = ("nodes", "log_densities")

    def __init__(self, nodes: Array, log_densities: Array):
        self.nodes = nodes
        floor = log_densities.max(0) - _MAX_LOG_DENSITY_DROP
        self.log_densities = jnp.maximum(log_densities, floor)
        super().__init__(batch_shape=nodes.shape[1:])

    def _pieces(self) -> _Pieces:
        """Cut the density at its nodes."""
        step = self.nodes[1] - self.nodes[0]
        rises = jnp.diff(self.log_densities, axis=0)
        rises = jnp.where(jnp.abs(rises) < _MIN_RISE, _MIN_RISE, rises)

        # Each tail falls away at the rate of the piece next to it.
        lower_rate = jnp.abs(rises[0]) / step
        upper_rate = jnp.abs(rises[-1]) / step
        slopes = jnp.vstack([lower_rate, rises / step, -upper_rate])

        # A piece's mass is the density at its start times this width.
        widths = jnp.vstack([1 / lower_rate, step * jnp.expm1(rises) / rises, 1 / upper_rate])
        starts = jnp.vstack([self.nodes[0], self.nodes])
        log_densities = jnp.vstack([self.log_densities[0], self.log_densities])
        return _Pieces(starts, log_densities, slopes, log_masses=log_densities + jnp.log(widths))

    def log_mass(self) -> Array:
        """Give the logarithm of the integral of the density before it is normalised, (Q,)."""
        return logsumexp(self._pieces().log_masses, axis=0)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        """Draw by inverting the distribution function.

        In a piece with the density d at its start and the slope b, the probability between the
        start and a distance x beyond it is d(exp(bx) − 1)/b.
        """
        pieces = self._pieces()
        log_mass = self.log_mass()
        cumulative_at_nodes = jnp.cumsum(jnp.exp(pieces.log_masses - log_mass), axis=0)[:-1]
        cumulative_at_starts = jnp.vstack([cumulative_at_nodes[0], cumulative_at_nodes])

        uniforms = jax.random.uniform(key, self.shape(sample_shape), minval=_MIN_TAIL_PROBABILITY)
        piece = _piece_of(cumulative_at_nodes, uniforms)
        slope = pieces.slopes[piece]
        probability_from_start = uniforms - cumulative_at_starts[piece]
        inverse_density = jnp.exp(log_mass - pieces.log_densities[piece])
        growth = slope * probability_from_start * inverse_density  # exp(bx) − 1
        draws = pieces.starts[piece] + jnp.log1p(growth.clip(_MIN_TAIL_PROBABILITY - 1)) / slope
        return draws.clip(max=_MAX_FRACTION_OF_LOG_RANGE * np.log(jnp.finfo(draws.dtype).max))

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        """Give the normalised log density."""
        pieces = self._pieces()
        piece = _piece_of(self.nodes, value)
        rise = pieces.slopes[piece] * (value - pieces.starts[piece])
        return pieces.log_densities[piece] + rise - self.log_mass()
