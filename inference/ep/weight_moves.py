"""This module shortens the moves of the mean weights, where they would overshoot.

Every weight moves towards its tilted mean at once, as if no other weight moved. Near copies of one
feature would then each take its whole effect. Also, a rare label's common precision is far too low
for the few rows that a rare feature informs. Either way, those rows' fitted values would reach a
tail in which they say nothing, and would then swing much further back.

Only the path changes, and no fixed point does. But a needless limit does harm: the prior then lags
behind the likelihood, and the weights of collinear features can run far apart. So only the moves of
labels are always limited. Those of other tasks are limited once the fit has proved unstable.
"""

from typing import NamedTuple

import numpy as np

from ...models._arrays import Array, Scalar, namespace
from ...models._likelihoods.discrete import Probit
from ..conditionals.weight_information import informative_sizes
from ..data.problem import Problem
from ..numerics.design import Design
from ..numerics.solver import TaskRotation
from . import tuning
from .linear import LinearStage
from .state import Sites

# This keeps a move or a feature of zero from being divided by.
_TINY = 1e-300


def _determined_proportions(tasks: TaskRotation, sites: Sites, column_squares: Array) -> Array:
    """Give the proportion of each weight's precision that comes from the data, P×D.

    The other weights are taken as known. In a rotated task, the data then give the precision G_jj,
    and a site of variance s gives 1/s. The proportion is therefore sG_jj/(1 + sG_jj). For an
    original task, it is averaged over the rotated tasks, each weighted by its part of that task's
    information.
    """
    ratios = tasks.variances[:, None] * (sites.factor * sites.scale * column_squares)
    information = tasks.forward.T**2
    return information @ (ratios / (1 + ratios)) / information.sum(1, keepdims=True)


class MoveLimits(NamedTuple):
    """This holds what limits the moves. It stays fixed during a fit."""

    is_label: Array  # (P, 1)
    column_squares: Array  # the diagonal of G, (D,)
    max_moves: Scalar  # of a label's weight on each feature, (D,)
    # A row at a label's boundary has this many times the information of one at its base rate, (P,).
    information_ratios: Array

    @classmethod
    def of(cls, problem: Problem) -> "MoveLimits":
        """Find the limits for this problem."""
        is_label = problem.hierarchy.likelihoods.is_label
        if not is_label.any():
            return cls(is_label[:, None], problem.column_squares, np.inf, np.ones(len(is_label)))
        max_moves = tuning.MAX_LATENT_MOVE / informative_sizes(problem)
        base_levels = np.where(is_label, problem.intercept_only_predictor(), 0.0)
        at_boundary, at_base_rate = (
            Probit()._information(f, noise=np.ones(())) for f in (np.zeros(()), base_levels)
        )
        ratios = at_boundary / at_base_rate
        return cls(is_label[:, None], problem.column_squares, max_moves, ratios)

    def shortened(
        self, move: Array, linear: LinearStage, sites: Sites, damping: Scalar, design: Design
    ) -> Array:
        """Shorten a damped move of the unrotated weights, P×D.

        A task's move m has the *overlap* mᵀGm/Σ_j G_jj m_j², which is k if it is spread evenly over
        k copies. The overlap times the damping factor is limited.

        The linear stage can divide a move among the copies by itself, and no limit is then needed.
        It fails to do so in two cases. For a rare label, the common precision is too low, by up to
        the information ratio. With many tasks, the sites that they share can be so narrow that only
        a small proportion of a weight's precision comes from the data. So the overlap is capped at
        the information ratio divided by that proportion, which is near 1 if neither case holds.
        """
        weights = linear.solution.mean
        xp = namespace(weights)
        limit = xp.maximum(self.max_moves, tuning.MAX_RELATIVE_WEIGHT_MOVE * xp.abs(weights))
        move = xp.where(self.is_label, move.clip(-limit, limit), move)

        response = design.response(move)
        fit_squares = (design.dual(move, response) * response).sum(1)
        separate_squares = move**2 * self.column_squares + _TINY
        overlap = fit_squares / separate_squares.sum(1)
        determined = _determined_proportions(linear.tasks, sites, self.column_squares)
        mean_determined = xp.average(determined, axis=1, weights=separate_squares)
        overlap = xp.minimum(overlap, self.information_ratios / (mean_determined + _TINY))

        excess = xp.maximum(damping * overlap / tuning.MAX_OVERLAP, 1)[:, None]
        return xp.where(self.is_label | is_unstable(damping), move / excess, move)


def is_unstable(damping: Scalar) -> Scalar:
    """Tell from a fit's damping factor whether it has diverged, or has swung widely."""
    return damping < tuning.CAUTIOUS_DAMPING
