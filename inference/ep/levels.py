"""This module gives each level of a random effect its own information.

The linear stage gives all the rows of a task one common precision. But a subject whose labels are
all alike, whose counts are all zero, or whose target is missing says little about its own effect.
If that effect counted as well determined, the variance between subjects would come out too small,
and so would the errors of the features that are constant within a subject.

So two steps allow for κ, the information of a level's rows over the common precision: the cavities
of those rows, and the Bayes factors of the term's variance. Below, z_nj is the indicator of level j
in row n, times the feature of any slope, and there are L levels in all.
"""

from typing import NamedTuple

import numpy as np

from ...models._arrays import Array
from ..data.batches import Batch
from ..numerics.solver import TaskRotation
from .linear import Cavity
from .state import Settings, Sites

# This keeps a sum over a level that has no rows from being divided by.
_TINY = 1e-300


class LevelSums(NamedTuple):
    """The sums over the rows of each level."""

    information: Array  # Σ z²π, for the precisions π of the observations' sites, P×L
    squares: Array  # Σ z², (L,)
    fourth_powers: Array  # Σ z⁴, (L,)


class LevelInformation(NamedTuple):
    """What the levels' own information changes, in P×L arrays."""

    relative: Array  # κ
    added_variances: Array  # a row's cavity gains z² times this variance


def level_sums(batch: Batch, precisions: Array) -> LevelSums | None:
    """Give a batch's part of the sums, or None if there are no levels. ``precisions`` is n×P."""
    if batch.level_squares is None:
        return None
    weighted = batch.sample_weights[:, None] * batch.level_squares
    return LevelSums(
        information=precisions.clip(0).T @ weighted,
        squares=weighted.sum(0),
        fourth_powers=(weighted * batch.level_squares).sum(0),
    )


def _task_shares(tasks: TaskRotation, settings: Settings) -> Array:
    """Give the share of each task's common precision that lies in each pool, (pools, P)."""
    squared_rotation = tasks.forward**2
    return settings.pool_sums(squared_rotation) / squared_rotation.sum(0)


def _site_variances(tasks: TaskRotation, sites: Sites, columns: Array, settings: Settings) -> Array:
    """Give the prior variance of each level's effect in each pool, (pools, L)."""
    return tasks.variances[: settings.n_pools, None] * sites.factor * sites.scale[columns]


def level_information(
    sums: LevelSums, tasks: TaskRotation, sites: Sites, columns: Array, settings: Settings
) -> LevelInformation:
    """Compare each level's own information with the common precision.

    In units of that precision, let the prior and the other tasks give a level's effect the
    precision λ. Without one typical row, which has z² = Σz⁴/Σz², the effect has the variance

        1/(λ + κ(Σz² − z²))

    The linear stage has that with κ = 1. ``columns`` are the places of the levels' columns.
    """
    common_precisions = (tasks.forward**2).sum(0)[:, None]
    kappa = sums.information / (common_precisions * sums.squares + _TINY)

    u = _site_variances(tasks, sites, columns, settings)
    shares = _task_shares(tasks, settings).T
    undetermined = 1 / (1 + u * sums.squares)
    prior_precisions = (shares @ undetermined) / (shares @ (u * undetermined))
    other_rows = (sums.squares - sums.fourth_powers / (sums.squares + _TINY)).clip(0)
    own_variances = 1 / (prior_precisions + kappa * other_rows)
    common_variances = 1 / (prior_precisions + other_rows)
    return LevelInformation(kappa, (own_variances - common_variances) / common_precisions)


def log_bayes_factor_changes(
    kappa: np.ndarray,
    cavity: Cavity,
    tasks: TaskRotation,
    sites: Sites,
    grid: np.ndarray,
    columns: np.ndarray,
    settings: Settings,
) -> np.ndarray:
    """Give what κ adds to each group's log Bayes factor for each grid point, (points, Q).

    The term −ln(1 + uc)/2 becomes −ln(1 + κuc)/2. The term in h² stays, because the means are exact
    already. A rotated task gets the κ at which the data determine as much of a level's effect as
    they do on average in the tasks that it mixes. All arrays are on the host.
    """
    c = cavity.precision[:, columns]
    u = _site_variances(tasks, sites, columns, settings)
    undetermined = 1 / (1 + (u * c)[:, None] * kappa)  # (pools, P, L)
    task_weights = _task_shares(tasks, settings)[..., None] * undetermined
    kappa_by_pool = (task_weights * kappa).sum(1) / task_weights.sum(1)

    uc = grid[:, None, None] * tasks.variances[: settings.n_pools, None] * c
    changes = np.zeros((len(grid), len(sites.scale)))
    changes[:, columns] = settings.pool_sizes @ np.log((1 + uc) / (1 + kappa_by_pool * uc)) / 2
    return np.asarray(settings.group_sums(changes))
