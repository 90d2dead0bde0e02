"""The distributions of the program's matrix-valued sites."""

from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from numpyro.distributions import (
    Distribution,
    MultivariateNormal,
    Normal,
    TransformedDistribution,
    constraints,
)
from numpyro.distributions.transforms import Transform

from .._arrays import Array, Blocks, inverse, log_root_determinant, times_blocks, transpose
from .._constants import INTERCEPT_VARIANCE, LINK_SCALE
from .._hyperparameters import with_values
from .._layout import in_model_order


class _GroupScaling(Transform):
    """ε ↦ location + R ε Lᵀ with L block-diagonal, on the columns ``order[:D_shrunk]``.

    The remaining columns, the covariates, are scaled to the intercept's prior.
    """

    domain = codomain = constraints.real_matrix

    def __init__(self, location: Array, row_root: Array, roots: Blocks, order: np.ndarray):
        self.location, self.row_root, self.roots, self.order = location, row_root, roots, order

    def _split(self, matrix: Array) -> Sequence[Array]:
        return jnp.split(jnp.asarray(matrix)[..., self.order], [self.location.shape[-1]], axis=-1)

    def _join(self, shrunk: Array, covariates: Array) -> Array:
        return in_model_order(jnp.concatenate([shrunk, covariates], axis=-1), self.order)

    def __call__(self, x: Any) -> Array:
        shrunk, covariates = self._split(x)
        shrunk = self.location + self.row_root @ times_blocks(shrunk, transpose(self.roots))
        return self._join(shrunk, covariates * INTERCEPT_VARIANCE**0.5)

    def _inverse(self, y: Any) -> Array:
        shrunk, covariates = self._split(y)
        white = times_blocks(shrunk - self.location, transpose(tuple(map(inverse, self.roots))))
        whiten = solve_triangular(self.row_root, jnp.eye(len(self.row_root)), lower=True)
        return self._join(whiten @ white, covariates / INTERCEPT_VARIANCE**0.5)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        n_rows, n_shrunk = self.location.shape
        per_row = sum(log_root_determinant(root).sum() for root in self.roots)
        per_row += (len(self.order) - n_shrunk) * np.log(INTERCEPT_VARIANCE) / 2
        total = n_rows * per_row + n_shrunk * log_root_determinant(self.row_root)
        return jnp.broadcast_to(total, jnp.shape(x)[:-2])

    def tree_flatten(self) -> Any:
        arrays = ("location", "row_root", "roots")
        order = {"order": tuple(np.asarray(self.order).tolist())}
        return tuple(getattr(self, name) for name in arrays), (arrays, order)


def grouped_normal(
    location: Array, row_root: Array, roots: Blocks, order: np.ndarray
) -> Distribution:
    """MN(location, RRᵀ, blockdiag(LLᵀ)) as one site, whatever the number of groups.

    ``location`` and ``roots`` are in solver order; ``order`` says which column each one is.
    """
    base = Normal(0.0, 1.0).expand((len(row_root), len(order))).to_event(2)
    return TransformedDistribution(base, _GroupScaling(location, row_root, roots, order))


class SparseInverse(Distribution):
    """The correlation matrices of ``priors.GraphicalLasso``. The density lacks its constant."""

    support = constraints.corr_matrix
    pytree_data_fields = ("penalty",)
    _SWEEPS = 60

    def __init__(self, size: int, penalty: float):
        self.penalty = penalty
        super().__init__(event_shape=(size, size))

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        links = jnp.triu(jnp.linalg.inv(value), 1)
        return -self.penalty * jnp.log1p(jnp.abs(links) / LINK_SCALE).sum((-2, -1))

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        """By Metropolis steps of widely varying length, from I and on one entry at a time."""
        pairs = np.tile(np.transpose(np.triu_indices(self.event_shape[0], 1)), (self._SWEEPS, 1))

        def step(matrix: Any, arguments: Any) -> tuple[Any, None]:
            (i, j), key = arguments
            sign, length, level = jax.random.uniform(key, (3, *sample_shape))
            move = jnp.sign(sign - 0.5) * (LINK_SCALE / 10) ** length
            trial = matrix.at[..., i, j].add(move).at[..., j, i].add(move)
            is_kept = jnp.log(level) < self.log_prob(trial) - self.log_prob(matrix)
            is_kept &= jnp.isfinite(jnp.linalg.cholesky(trial)[..., -1, -1])
            return jnp.where(is_kept[..., None, None], trial, matrix), None

        start = jnp.broadcast_to(jnp.eye(self.event_shape[0]), self.shape(sample_shape))
        return jax.lax.scan(step, start, (pairs, jax.random.split(key, len(pairs))))[0]


class ObservedLatent(Distribution):
    """What a likelihood makes of the latent N(location, std²): a label, an ordinal level or a
    limit.
    """

    support = constraints.real
    pytree_data_fields = ("location", "std", "thresholds")
    pytree_aux_fields = ("kind",)

    def __init__(self, kind: Any, location: Array, std: Array):
        """Learnt thresholds are the one part of a kind that can be traced."""
        self.thresholds = vars(kind).get("thresholds")
        self.kind, self.location, self.std = with_values(kind, {"thresholds": None}), location, std
        super().__init__(batch_shape=jnp.broadcast_shapes(location.shape, jnp.shape(std)))

    def _kind(self) -> Any:
        return with_values(self.kind, {"thresholds": self.thresholds})

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        noise = self.std * jax.random.normal(key, self.shape(sample_shape))
        return self._kind()._observe(self.location + noise)

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        return self._kind()._log_prob(jnp.asarray(value), jnp.asarray(self.location), self.std**2)


class CorrelatedRows(Distribution):
    """Rows whose Gaussian cells, or their logarithms, are jointly normal. The rest are independent.

    The density is that of the cells that ``is_observed`` marks.
    """

    support = constraints.real_vector
    pytree_data_fields = ("cells", "location", "root", "is_observed", "is_gaussian", "is_log")

    def __init__(
        self,
        cells: Distribution,
        location: Array,
        root: Array,
        is_observed: Array,
        is_gaussian: Array,
        is_log: Array,
    ):
        self.cells, self.location, self.root = cells, location, root
        self.is_observed, self.is_gaussian, self.is_log = is_observed, is_gaussian, is_log
        super().__init__(batch_shape=location.shape[:-1], event_shape=location.shape[-1:])

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        joint_key, own_key = jax.random.split(key)
        joint = self.location + jax.random.normal(joint_key, self.shape(sample_shape)) @ self.root.T
        joint = jnp.where(self.is_log, jnp.exp(joint * self.is_log), joint)
        return jnp.where(self.is_gaussian, joint, self.cells.sample(own_key, sample_shape))

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        """A cell outside the joint part counts as a standard normal at 0, which is taken off."""
        is_joint, identity = self.is_observed & self.is_gaussian, jnp.eye(len(self.root))
        both = is_joint[..., :, None] & is_joint[..., None, :]
        normal = MultivariateNormal(0.0, jnp.where(both, self.root @ self.root.T, identity))
        logs = jnp.log(jnp.where(is_joint & self.is_log, value, 1.0))
        residuals = jnp.where(self.is_log, logs, value) - self.location
        joint = normal.log_prob(jnp.where(is_joint, residuals, 0.0)) - logs.sum(-1)
        own = jnp.where(self.is_observed & ~self.is_gaussian, self.cells.log_prob(value), 0.0)
        return joint + (~is_joint).sum(-1) * np.log(2 * np.pi) / 2 + own.sum(-1)


class SideBySide(Distribution):
    """Distributions of N×tasks cells, each over the columns of Y that ``tasks`` gives it."""

    support = constraints.real
    pytree_data_fields = ("parts",)
    pytree_aux_fields = ("tasks",)

    def __init__(self, parts: Sequence[Distribution], tasks: Sequence[np.ndarray]):
        self.parts = tuple(parts)
        self.tasks = tuple(tuple(columns.tolist()) for columns in tasks)
        super().__init__(batch_shape=(*parts[0].batch_shape[:-1], sum(map(len, tasks))))

    def _join(self, columns: list[Any]) -> Array:
        return in_model_order(jnp.concatenate(columns, axis=-1), np.concatenate(self.tasks))

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        pairs = zip(self.parts, jax.random.split(key, len(self.parts)), strict=True)
        return self._join(
            [part.sample(part_key, sample_shape).astype(float) for part, part_key in pairs]
        )

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        """What stands in a missing value is replaced by a value that the part allows."""
        logs = []
        for part, tasks in zip(self.parts, self.tasks, strict=True):
            own, support = value[..., np.array(tasks)], cast(Any, part.support)
            logs.append(part.log_prob(jnp.where(support(own), own, support.feasible_like(own))))
        return self._join(logs)
