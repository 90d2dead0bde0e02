"""A safeguarded Newton search over a handful of hyperparameters, which compiles into a sweep."""

import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from ...models._arrays import Array

_SPACING = 1e-3
_STEP_LENGTHS = np.array([0.0, 1.0, 0.5, 0.2, 0.05, 0.01])
_SETTLED = 1e-5


@functools.cache
def _stencil(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Points around the origin, and the map from values there to a gradient and a Hessian.

    Differentiating the objectives twice would cost more to compile than a small fit takes to run.
    """
    points = np.array(list(itertools.product([0.0, -1.0, 1.0], repeat=size)))
    squares = np.einsum("na,nb->nab", points, points).reshape(len(points), -1) / 2
    fit = np.linalg.pinv(np.column_stack([np.ones(len(points)), points, squares]))
    return _SPACING * points, np.vstack(
        [fit[1 : size + 1] / _SPACING, fit[size + 1 :] / _SPACING**2]
    )


def _step(slope: Array, curvature: Array) -> Array:
    return slope / jnp.maximum(jnp.abs(curvature), jnp.abs(slope) / 2 + 1e-6)


def maximize(
    objective: Callable[[Array], Array], start: Array, bounds: Array, most_steps: int = 30
) -> Array:
    """Climb within ``bounds`` (2, n). No step lowers the objective or moves by more than 2."""
    size = len(start)
    if size == 0:
        return start
    offsets, to_derivatives = _stencil(size)
    low, high = bounds

    def step(carry: tuple[Array, Array, int]) -> tuple[Array, Array, int]:
        point, _, taken = carry
        values = jax.vmap(objective)(point + offsets)
        derivatives = to_derivatives @ (values - values[0])
        gradient, hessian = derivatives[:size], derivatives[size:].reshape(size, size)
        free = ~((point <= low) & (gradient < 0) | (point >= high) & (gradient > 0))
        curvature, axes = jnp.linalg.eigh(hessian * jnp.outer(free, free))
        slope = (gradient * free) @ axes
        # A bound can bend Newton's step into a descent, but never the coordinate-wise step.
        moves = [axes @ _step(slope, curvature), _step(gradient, jnp.diag(hessian))]
        moves = [_STEP_LENGTHS[:, None] * jnp.nan_to_num(move) for move in moves]
        trials = jnp.clip(point + jnp.vstack(moves), low, high)
        values = jax.vmap(objective)(trials)
        best = trials[jnp.argmax(jnp.where(jnp.isfinite(values), values, -jnp.inf))]
        return best, jnp.abs(best - point).max(), taken + 1

    def is_moving(carry: tuple[Array, Array, int]) -> Array:
        _, last_move, taken = carry
        return (last_move > _SETTLED) & (taken < most_steps)

    first: tuple[Array, Array, int] = jnp.clip(start, low, high), jnp.ones(()), 0
    return jax.lax.while_loop(is_moving, step, first)[0]
