"""This module finds each weight's own information, for the task-specific effects.

EP and VI give all the rows of a task one common precision. That is far too little for the rows in
which a rare label is positive. A rare feature that meets two such rows by chance would then look
like proof of an effect on that label, and its weight would overshoot.

So a task-specific effect is judged under the observed information at the current mean. That is the
information of the weight's likelihood message, times

    κ_pj = (Σ_n x_nj² π_np / Σ_n x_nj²) / (the mean of π_np over the rows)

Here π_np is the precision of an observation's site, with the uncertainty of its fitted value added
to its variance. κ is near 1 for a feature that varies evenly over the rows.

κ is never taken below 1. The message's score moves with the common precision when other weights
move, and less information would magnify those moves until the fit diverged. A Gaussian task
keeps κ = 1, as its values are never extreme, and any other κ would favour these effects unfairly.
"""

from typing import NamedTuple

import numpy as np

from ...models._arrays import Array, namespace
from ...models._likelihoods.tasks import TaskLikelihoods
from ..data.batches import Batch, open_batches
from ..data.problem import Problem
from ..data.regression import Data
from ..numerics.backend import NUMPY

# This keeps the information of a constant feature from being divided by.
_TINY = 1e-300


class InformationSums(NamedTuple):
    """The sums over rows that give κ."""

    by_weight: Array  # Σ_n x_nj² π_np, P×D
    by_task: Array  # Σ_n π_np, (P,)


def information_sums(batch: Batch, precisions: Array, cavity_variances: Array) -> InformationSums:
    """Give one batch's part of the sums, from its sites and their cavities, each (rows, P)."""
    precisions = precisions.clip(0)
    weighted = batch.sample_weights[:, None] * precisions / (1 + precisions * cavity_variances)
    return InformationSums(weighted.T @ batch.features**2, weighted.sum(0))


def relative_information(sums: InformationSums, data: Data, likelihoods: TaskLikelihoods) -> Array:
    """Give κ, P×D, from the sums over all the rows."""
    xp = namespace(sums.by_weight)
    under_common_precision = xp.outer(sums.by_task / data.total, data.design.squares())
    kappa = sums.by_weight / (under_common_precision + _TINY)
    return xp.where(likelihoods.is_conjugate[:, None], 1.0, kappa.clip(1))


def _sum_fourth_powers(batch: Batch, is_wide: bool) -> Array:
    return batch.sample_weights @ np.square(batch.features**2)


def informative_sizes(problem: Problem) -> np.ndarray:
    """Give each feature's typical size in the rows that inform its weight, √(Σx⁴/Σx²), (D,)."""
    fourth_powers = open_batches(problem, NUMPY).sum(_sum_fourth_powers)
    return np.sqrt((fourth_powers + _TINY) / (problem.column_squares + _TINY))
