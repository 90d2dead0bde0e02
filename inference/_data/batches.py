"""What the pass over rows shares between VI and EP, for labels and missing targets."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import erfcx

from .preprocessing import Preprocessing
from .rows import Chunk, LocalRows, Rows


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


@functools.cache
def _compiled(kernel: Callable[..., Any], flags: tuple[str, ...]) -> Callable[..., Any]:
    """Kernels travel to workers unjitted, by name, so that each process compiles them once."""
    return jax.jit(kernel, static_argnames=flags)


@jax.jit
def _add_on_device(left: Any, right: Any) -> Any:
    return jax.tree.map(jnp.add, left, right)


def _run_on_worker(kernel: Callable[..., Any], arrays: Any, flags: Any, block: Block) -> Any:
    with jax.enable_x64(True):
        return jax.device_get(_compiled(kernel, tuple(flags))(block, *arrays, **flags))


def sum_over_rows[T](blocks: Rows, kernel: Callable[..., T], *arrays: Any, **flags: bool) -> T:
    """Add up ``kernel(block, *arrays, **flags)``. No state stays with the rows between passes."""
    if isinstance(blocks, LocalRows):
        run = _compiled(kernel, tuple(flags))
        return blocks.reduce(  # waiting keeps streamed blocks from piling up in the queue
            lambda block: jax.block_until_ready(run(block, *arrays, **flags)), _add_on_device
        )
    # Only NumPy arrays travel: a JAX array would be unpickled as float32.
    work = functools.partial(_run_on_worker, kernel, jax.device_get(arrays), flags)
    return blocks.reduce(work, functools.partial(jax.tree.map, np.add))


def inverse_mills(z: Array) -> Array:
    """pdf(z)/Φ(z), with finite values and gradients however far into either tail."""
    return np.sqrt(2 / np.pi) / erfcx(-jnp.minimum(z, 25.0) / np.sqrt(2))
