"""This module shortens the moves of the labels' mean weights, where they would overshoot.

Every weight moves towards its tilted mean at once, as if no other weight moved. Near copies of one
feature would then each take its whole effect. Also, a rare label's common precision is far too low
for the few rows that a rare feature informs. Either way, those rows' fitted values would reach a
tail in which they say nothing, and would then swing much further back.

Only the path changes, and no fixed point does. But a needless limit does harm: the prior then lags
behind the likelihood, and the weights of collinear features can run far apart.
"""

from typing import NamedTuple

import numpy as np

from ...models._arrays import Array, Scalar, namespace
from ...models._likelihoods.discrete import Probit
from ..conditionals.weight_information import informative_sizes
from ..data.problem import Problem
from ..numerics.design import Design
from . import tuning

# This keeps a move or a feature of zero from being divided by.
_TINY = 1e-300


class MoveLimits(NamedTuple):
    """This holds what limits the moves. It stays fixed during a fit."""

    is_label: Array  # (P, 1)
    column_squares: Array  # the diagonal of G, (D,)
    max_moves: Array  # of a label's weight on each feature, (D,)
    # A row at a label's boundary has this many times the information of one at its base rate, (P,).
    information_ratios: Array

    @classmethod
    def of(cls, problem: Problem) -> "MoveLimits | None":
        """Find the limits, if there are labels."""
        is_label = problem.hierarchy.likelihoods.is_label
        if not is_label.any():
            return None
        max_moves = tuning.MAX_LATENT_MOVE / informative_sizes(problem)
        base_levels = np.where(is_label, problem.intercept_only_predictor(), 0.0)
        at_boundary, at_base_rate = (
            Probit()._information(f, noise=np.ones(())) for f in (np.zeros(()), base_levels)
        )
        ratios = at_boundary / at_base_rate
        return cls(is_label[:, None], problem.column_squares, max_moves, ratios)

    def shortened(self, move: Array, weights: Array, damping: Scalar, design: Design) -> Array:
        """Shorten a damped move of the unrotated weights, P×D.

        A task's move m has the *overlap* mᵀGm/Σ_j G_jj m_j², which is k if it is spread evenly over
        k copies. The overlap times the damping factor is limited. But the linear stage already
        shares a move among copies, as far as the common precision shows it their information. So
        the overlap counts only up to the information ratio, which is near 1 for a common label.
        """
        xp = namespace(weights)
        limit = xp.maximum(self.max_moves, tuning.MAX_RELATIVE_WEIGHT_MOVE * xp.abs(weights))
        clipped = move.clip(-limit, limit)
        response = design.response(clipped)
        fit_squares = (design.dual(clipped, response) * response).sum(1)
        overlap = fit_squares / (clipped**2 @ self.column_squares + _TINY)
        overlap = xp.minimum(overlap, self.information_ratios)
        excess = xp.maximum(damping * overlap / tuning.MAX_OVERLAP, 1)
        return xp.where(self.is_label, clipped / excess[:, None], move)
