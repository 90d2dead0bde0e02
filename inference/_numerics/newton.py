"""Safeguarded Newton steps for a handful of hyperparameters."""

import functools
import itertools
from collections.abc import Callable

import numpy as np

from ...models._arrays import Array, namespace

_STEP_LENGTHS = np.array([0.0, 1.0, 0.5, 0.2, 0.05, 0.01])
_SETTLED = 1e-5


@functools.cache
def _stencil(size: int, spacing: float) -> tuple[np.ndarray, np.ndarray]:
    """Points around the origin, and the map from values there to a gradient and a Hessian.

    Differentiating the objectives twice would cost more to compile than a small fit takes to run.
    """
    points = np.array(list(itertools.product([0.0, -1.0, 1.0], repeat=size)))
    squares = np.einsum("na,nb->nab", points, points).reshape(len(points), -1) / 2
    fit = np.linalg.pinv(np.column_stack([np.ones(len(points)), points, squares]))
    return spacing * points, np.vstack([fit[1 : size + 1] / spacing, fit[size + 1 :] / spacing**2])


def newton_moves(
    objective: Callable[[Array], Array], point: Array, bounds: Array, spacing: float = 1e-3
) -> Array:
    """Newton's move uphill and the coordinate-wise one, (2, n), each at most 2 along any axis.

    A bound can bend the first into a descent, but never the second. The objective takes a row for
    each point. A wider ``spacing`` of its differences suffers less from rounding.
    """
    xp, size, (low, high) = namespace(point), len(point), bounds
    steps, to_derivatives = _stencil(size, spacing)
    values = objective(point + steps)
    derivatives = xp.nan_to_num(to_derivatives @ (values - values[0]))
    gradient, hessian = derivatives[:size], derivatives[size:].reshape(size, size)
    free = ~((point <= low) & (gradient < 0) | (point >= high) & (gradient > 0))
    curvature, axes = xp.linalg.eigh(hessian * xp.outer(free, free))

    def step(slope: Array, curvature: Array) -> Array:
        return slope / xp.maximum(xp.abs(curvature), xp.abs(slope) / 2 + 1e-6)

    along_axes = axes @ step((gradient * free) @ axes, curvature)
    return xp.nan_to_num(xp.stack([along_axes, step(gradient, xp.diag(hessian))]))


def maximize(
    objective: Callable[[Array], Array], start: Array, bounds: Array, most_steps: int = 30
) -> Array:
    """Climb within ``bounds`` (2, n), in a loop that JAX compiles. No step lowers the objective."""
    import jax
    import jax.numpy as jnp

    if len(start) == 0:
        return start
    low, high = bounds

    def step(carry: tuple[Array, Array, int]) -> tuple[Array, Array, int]:
        point, _, taken = carry
        moves = _STEP_LENGTHS[:, None] * newton_moves(jax.vmap(objective), point, bounds)[:, None]
        trials = jnp.clip(point + moves.reshape(-1, len(start)), low, high)
        values = jax.vmap(objective)(trials)
        best = trials[jnp.argmax(jnp.where(jnp.isfinite(values), values, -jnp.inf))]
        return best, jnp.abs(best - point).max(), taken + 1

    def is_moving(carry: tuple[Array, Array, int]) -> Array:
        _, last_move, taken = carry
        return (last_move > _SETTLED) & (taken < most_steps)

    first: tuple[Array, Array, int] = jnp.clip(start, low, high), jnp.ones(()), 0
    return jax.lax.while_loop(is_moving, step, first)[0]
