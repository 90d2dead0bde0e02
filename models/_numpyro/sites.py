"""The distributions of the program's matrix-valued sites."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import log_ndtr
from numpyro.distributions import Distribution, Normal, TransformedDistribution, constraints
from numpyro.distributions.transforms import Transform

from .._layout import Blocks, inverse, log_root_determinant, times_blocks, transpose
from .._model import OFFSET_VARIANCE


class _GroupScaling(Transform):
    """ε ↦ location + R ε Lᵀ with L block-diagonal, on the columns ``order[:D_shrunk]``.

    The remaining columns, the covariates, are scaled to the offset's prior.
    """

    domain = codomain = constraints.real_matrix

    def __init__(self, location: Array, row_root: Array, roots: Blocks, order: Any):
        self.location, self.row_root, self.roots, self.order = location, row_root, roots, order

    def _split(self, matrix: Any) -> list[Array]:
        return jnp.split(jnp.asarray(matrix)[..., self.order], [self.location.shape[-1]], axis=-1)

    def _join(self, shrunk: Array, covariates: Array) -> Array:
        return jnp.concatenate([shrunk, covariates], axis=-1)[..., np.argsort(self.order)]

    def __call__(self, x: Any) -> Array:
        shrunk, covariates = self._split(x)
        shrunk = self.location + self.row_root @ times_blocks(shrunk, transpose(self.roots))
        return self._join(shrunk, covariates * OFFSET_VARIANCE**0.5)

    def _inverse(self, y: Any) -> Array:
        shrunk, covariates = self._split(y)
        white = times_blocks(shrunk - self.location, transpose(tuple(map(inverse, self.roots))))
        unmix = solve_triangular(self.row_root, jnp.eye(len(self.row_root)), lower=True)
        return self._join(unmix @ white, covariates / OFFSET_VARIANCE**0.5)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        n_rows, n_shrunk = self.location.shape
        per_row = sum(log_root_determinant(root).sum() for root in self.roots)
        per_row += (len(self.order) - n_shrunk) * np.log(OFFSET_VARIANCE) / 2
        total = n_rows * per_row + n_shrunk * log_root_determinant(self.row_root)
        return jnp.broadcast_to(total, jnp.shape(x)[:-2])

    def tree_flatten(self) -> Any:
        arrays = ("location", "row_root", "roots")
        order = {"order": tuple(np.asarray(self.order).tolist())}
        return tuple(getattr(self, name) for name in arrays), (arrays, order)


def grouped_normal(location: Array, row_root: Array, roots: Blocks, order: Any) -> Distribution:
    """MN(location, RRᵀ, blockdiag(LLᵀ)) as one site, whatever the number of groups.

    ``location`` and ``roots`` are in solver order; ``order`` says which column each one is.
    """
    base = Normal(0.0, 1.0).expand((len(row_root), len(order))).to_event(2)
    return TransformedDistribution(base, _GroupScaling(location, row_root, roots, order))


class MixedTargets(Distribution):
    """Gaussian cells and probit labels (eq. 13) side by side. Labels are drawn as 0 and 1."""

    support = constraints.real
    pytree_data_fields = ("location", "deviation", "is_probit")

    def __init__(self, location: Array, deviation: Array, is_probit: Any):
        self.location, self.deviation, self.is_probit = location, deviation, is_probit
        super().__init__(batch_shape=location.shape)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        latent = self.location + self.deviation * jax.random.normal(key, self.shape(sample_shape))
        return jnp.where(self.is_probit, latent > 0, latent)

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        label = log_ndtr(jnp.where(value > 0, self.location, -self.location))
        gaussian = Normal(self.location, self.deviation).log_prob(value)
        return jnp.where(self.is_probit, label, gaussian)
