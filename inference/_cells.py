"""What the pass over rows shares between VI and EP, for labels and missing targets."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import erfcx

from ._preprocessing import Preprocessing
from ._rows import Chunk, Rows


class Block(NamedTuple):
    """Rows in internal coordinates."""

    features: Array  # (n, D_shrunk)
    offsets: Array  # (n, covariates + 1)
    targets: Array  # (n, P), NaN where missing
    weights: Array  # (n,)

    def project(self, cells: Array, is_wide: bool) -> tuple[Array, Array]:
        """An n×P array as a response of the features and of the offsets."""
        weighted = cells.T * self.weights
        response = cells.T * jnp.sqrt(self.weights) if is_wide else weighted @ self.features
        return response, weighted @ self.offsets


def make_block(preprocessing: Preprocessing, multiple: int, chunk: Chunk) -> Block:
    """Pad with rows of weight zero to a multiple of a size, so that few shapes are compiled."""
    internal = preprocessing.internal_features(chunk.features)
    n_shrunk = np.count_nonzero(preprocessing.group_of_feature >= 0)
    targets = preprocessing.internal_targets(chunk.targets)
    parts = internal[:, :n_shrunk], internal[:, n_shrunk:], targets, chunk.weights
    padding = [(0, -len(internal) % multiple), (0, 0)]
    with jax.enable_x64(True):
        return Block(*(jax.device_put(np.pad(part, padding[: part.ndim])) for part in parts))


def _run(kernel: Callable[..., Any], arguments: Any, block: Block) -> Any:
    with jax.enable_x64(True):
        return kernel(block, *arguments)


def _add(left: Any, right: Any) -> Any:
    with jax.enable_x64(True):
        return jax.block_until_ready(_add_trees(left, right))


@jax.jit
def _add_trees(left: Any, right: Any) -> Any:
    return jax.tree.map(jnp.add, left, right)


def sum_over_rows[T](blocks: Rows, kernel: Callable[..., T], *arguments: Any) -> T:
    """Add up ``kernel(block, *arguments)``. No state stays with the rows between passes."""
    return blocks.reduce(functools.partial(_run, kernel, arguments), _add)


def inverse_mills(z: Array) -> Array:
    """pdf(z)/Φ(z), with finite values and gradients however far into either tail."""
    return np.sqrt(2 / np.pi) / erfcx(-jnp.minimum(z, 25.0) / np.sqrt(2))
