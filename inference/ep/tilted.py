"""The tilted distribution of a group is the cavities of its weights times its exact prior.

A group's variance v = 1/γ is either zero or a point v_g of the grid. Given v_g, a rotated weight
has the prior variance u = v_g·e_k. With the cavity exp(hw − cw²/2), it is then

    N(hs, s), where s = u/(1 + uc)

So the tilted distribution is a mixture of normals, weighted by the prior and by the Bayes factors.

The sums over the grid are taken in units of each pool's smallest u. They are then sums of pure
numbers, which fit in float32 whatever the units of the data are.
"""

from typing import NamedTuple

import numpy as np

from ...models._arrays import Array, namespace
from ..conditionals.bayes_factors import pooled_log_bayes_factors
from ..numerics.backend import column_slices
from ..numerics.solver import TaskRotation
from .background import Background
from .linear import Cavity
from .state import Settings
from .task_specific import TaskSpecific

# The top of the grid is skipped as far as no group has this much probability at a point.
_NEGLIGIBLE_PROBABILITY = 1e-16


class Tilted(NamedTuple):
    """The tilted distribution of every group."""

    cavity: Cavity  # of the sparse part
    background: Background
    grid: Array  # v_g
    probabilities: Array  # of zero and of each v_g, for the group of each feature: (1 + points, D)
    task_specific: TaskSpecific | None = None  # the components that have the remaining probability


class Moments(NamedTuple):
    """Expectations over the variance of each feature's group, where f = s/√u."""

    mean_s: Array  # ⟨s⟩, (pools, D)
    variance_of_s: Array  # Var(s), (pools, D)
    f_times_pooled_f: Array  # ⟨f_k f_l⟩, where l is the last pool: (pools, D)
    leading_scatter: Array  # Σ_j ⟨(hf)(hf)ᵀ⟩ among the K leading tasks, K×K


def log_bayes_factors(
    cavity: Cavity, grid: Array, tasks: TaskRotation, settings: Settings, dtype: type = float
) -> Array:
    """Give each feature's log Bayes factor for each grid point against zero, (points, D).

    It is Σ_k (h²s − ln(1 + uc))/2, and the sum is taken in ``dtype``.
    """
    c, h = cavity
    unit = grid[0] * tasks.variances[: settings.n_pools, None]
    scaled_grid: Array = (grid / grid[0]).astype(dtype)
    scaled_c = (unit * c).astype(dtype)
    half_squares = (unit / 2 * settings.pool_sums(h**2)).astype(dtype)
    n_pooled = settings.n_tasks - settings.n_pools + 1
    pieces = [
        pooled_log_bayes_factors(half_squares[:, j], scaled_c[:, j], scaled_grid, n_pooled)
        for j in column_slices(scaled_c, len(grid) * settings.n_pools)
    ]
    return namespace(h).hstack(pieces, dtype=float)


def group_log_bayes_factors(
    cavity: Cavity, grid: Array, tasks: TaskRotation, settings: Settings, dtype: type
) -> Array:
    """Give each group's log Bayes factor for zero and for each grid point, (1 + points, Q)."""
    by_feature = log_bayes_factors(cavity, grid, tasks, settings, dtype)
    # The new first row is for v = 0, whose log Bayes factor against itself is zero.
    return namespace(by_feature).pad(settings.group_sums(by_feature), [(1, 0), (0, 0)])


def _sum_over_grid(
    c: Array, leading_h: Array, inverse_u: Array, probabilities: Array, probability_off_grid: Array
) -> Moments:
    """Give the moments of a few features, in units of each pool's smallest u.

    ``inverse_u`` is (points, 1), and ``probabilities`` is (points, features). With the probability
    that is off the grid, s is zero.
    """
    xp = namespace(c)
    n_leading = len(leading_h)
    s = 1 / (inverse_u + c[:, None])  # (pools, points, features)
    mean_s = xp.einsum("kgj,gj->kj", s, probabilities)

    # For a clear effect, ⟨s²⟩ − ⟨s⟩² would lose the variance to cancellation.
    squared_deviations = (s - mean_s[:, None]) ** 2
    variance_on_grid = xp.einsum("kgj,gj->kj", squared_deviations, probabilities)

    weighted_hf = s[:n_leading] * xp.sqrt(probabilities * inverse_u) * leading_h[:, None]
    weighted_hf = weighted_hf.reshape(n_leading, s[0].size)
    return Moments(
        mean_s=mean_s,
        variance_of_s=variance_on_grid + probability_off_grid * mean_s**2,
        f_times_pooled_f=xp.einsum("kgj,gj->kj", s, probabilities * inverse_u * s[-1]),
        leading_scatter=weighted_hf @ weighted_hf.T,
    )


def tilted_moments(
    tilted: Tilted, tasks: TaskRotation, settings: Settings, dtype: type = float
) -> Moments:
    """Take the expectations that the updates of the sites and of Σ need, summing in ``dtype``."""
    c, h = tilted.cavity
    xp = namespace(h)
    grid = tilted.grid[:, None]
    probabilities = tilted.probabilities[1:]
    if xp is np:
        # The top of the grid seldom holds any mass. JAX cannot skip it, as its shapes are fixed.
        has_mass = probabilities.max(1) > _NEGLIGIBLE_PROBABILITY
        n_points = 1 + np.flatnonzero(has_mass).max(initial=0)
        grid = grid[:n_points]
        probabilities = probabilities[:n_points]
    # A group that is off the grid is either zero or has a task-specific effect.
    off_grid = (1 - probabilities.sum(0)).clip(0)

    # Only the update of Σ uses the scatter of the leading tasks.
    n_leading = settings.n_pools - 1 if settings.learns_task_covariance else 0
    unit = grid[0] * tasks.variances[: settings.n_pools, None]
    scaled_c: Array = (c * unit).astype(dtype)
    scaled_h: Array = (h[:n_leading] * unit[:n_leading] ** 0.5).astype(dtype)
    inverse_u = (grid[0] / grid).astype(dtype)
    probabilities = probabilities.astype(dtype)

    pieces = [
        _sum_over_grid(scaled_c[:, j], scaled_h[:, j], inverse_u, probabilities[:, j], off_grid[j])
        for j in column_slices(scaled_c, len(grid) * settings.n_pools)
    ]
    mean_s, variance_of_s, f_times_pooled_f, leading_scatter = zip(*pieces, strict=True)
    return Moments(
        mean_s=xp.hstack(mean_s) * unit,
        variance_of_s=xp.hstack(variance_of_s) * unit**2,
        f_times_pooled_f=xp.hstack(f_times_pooled_f) * (unit * unit[-1]) ** 0.5,
        leading_scatter=xp.stack(leading_scatter).sum(0, dtype=float),
    )
