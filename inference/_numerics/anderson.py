"""Anderson acceleration of a fixed-point iteration x ↦ g(x)."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Memory(NamedTuple):
    """The latest images g(x) and residuals g(x) − x, in a ring, and how many were seen."""

    images: Array
    residuals: Array
    seen: Array


def extrapolate(
    memory: Memory | None, image: Array, residual: Array, depth: int
) -> tuple[Memory, Array]:
    """Record one step, and return the move from ``image`` to the mixture of least residual."""
    if memory is None:
        rings = jnp.zeros((depth, image.size)), jnp.zeros((depth, residual.size))
        memory = Memory(*rings, jnp.zeros((), int))
    slot = memory.seen % depth
    images, residuals = memory.images.at[slot].set(image), memory.residuals.at[slot].set(residual)
    differences = jnp.where(jnp.arange(depth)[:, None] <= memory.seen, residuals - residual, 0)
    normal = differences @ differences.T
    normal += (1e-10 * jnp.trace(normal) + 1e-300) * jnp.eye(depth)
    mixture = jnp.linalg.solve(normal, -differences @ residual)
    return Memory(images, residuals, memory.seen + 1), mixture @ images - mixture.sum() * image
