"""This module limits how far the weights of labels move in one iteration.

A rare label's common precision is far too low for the few rows that a rare feature informs. That
feature's weight would overshoot to where those rows say nothing, and then swing much further back.
The limit is met by moving the sites' locations, so it does not change any fixed point.
"""

import numpy as np

from ...models._arrays import Array, namespace
from ..data.batches import Batch, open_batches
from ..data.problem import Problem
from ..numerics.backend import NUMPY
from ..numerics.design import Design
from . import tuning
from .linear import LinearStage
from .state import Sites

# This keeps the powers of a constant feature from being divided by.
_TINY = 1e-300


def _sum_fourth_powers(batch: Batch, is_wide: bool) -> Array:
    return batch.sample_weights @ np.square(batch.features**2)


def max_weight_moves(problem: Problem) -> np.ndarray | None:
    """Give how far each weight may move in an iteration, P×D, or None if no task has labels.

    The rows that inform the weight of a feature x have about the size √(Σx⁴/Σx²).
    """
    is_label = problem.hierarchy.likelihoods.is_label
    if not is_label.any():
        return None
    fourth_powers = open_batches(problem, NUMPY).sum(_sum_fourth_powers)
    inverse_sizes = np.sqrt((problem.column_squares + _TINY) / (fourth_powers + _TINY))
    return np.where(is_label[:, None], tuning.MAX_LATENT_MOVE * inverse_sizes, np.inf)


def excess_moves(old_weights: Array, new_weights: Array, max_moves: Array) -> Array:
    """Give how far each weight has moved beyond its limit, P×D."""
    xp = namespace(new_weights)
    limit = xp.maximum(max_moves, tuning.MAX_RELATIVE_WEIGHT_MOVE * abs(old_weights))
    move = new_weights - old_weights
    return move - move.clip(-limit, limit)


def sites_without_excess(sites: Sites, linear: LinearStage, design: Design, excess: Array) -> Sites:
    """Move the sites' locations so that the posterior mean falls by ``excess``.

    If a rotated task's sites have the variances u, its mean falls by δ when they fall by δ + u∘Gδ.
    """
    delta = linear.tasks.forward @ excess
    u = linear.tasks.variances[:, None] * sites.factor * sites.scale
    fall = excess + linear.tasks.backward @ (u * design.cross(design.response(delta)))
    return sites._replace(location=sites.location - fall)
