"""Anderson acceleration of a fixed-point iteration x ↦ g(x)."""

from typing import NamedTuple

from ...models._arrays import Array, namespace


class Memory(NamedTuple):
    """The latest images g(x) and residuals g(x) − x, newest first, and how many were seen."""

    images: Array
    residuals: Array
    seen: Array


def extrapolate(
    memory: Memory | None, image: Array, residual: Array, depth: int
) -> tuple[Memory, Array]:
    """Record one step, and return the move from ``image`` to the mixture of least residual."""
    xp = namespace(image)
    if memory is None:
        memory = Memory(
            images=xp.zeros((depth, image.size)),
            residuals=xp.zeros((depth, residual.size)),
            seen=xp.zeros((), int),
        )
    images = xp.vstack([image, memory.images[:-1]])
    residuals = xp.vstack([residual, memory.residuals[:-1]])
    differences = xp.where(xp.arange(depth)[:, None] <= memory.seen, residuals - residual, 0)
    normal = differences @ differences.T
    ridge = (1e-10 * xp.trace(normal) + 1e-300) * xp.eye(depth)
    mixture = xp.linalg.solve(normal + ridge, -differences @ residual)
    return Memory(images, residuals, memory.seen + 1), mixture @ images - mixture.sum() * image
