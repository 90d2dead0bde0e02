"""Features that the data cannot tell from a neighbour, whatever EP's rates say."""

import numpy as np

from .._data.correlations import correlations
from .._data.problem import Problem
from .._data.rows import row_slices
from .._helpers.checks import listed
from . import tuning

_MOST_NAMED = 5


def near_copies(problem: Problem, rotated_weights: np.ndarray) -> np.ndarray:
    """Pairs of a feature that has a clear effect and one that could stand in for it, (n, 2).

    Were a feature with the squared z-score z² swapped for one that correlates r with it, twice the
    log-likelihood would fall by about z²(1 − r²). The weights are standardised, P×D.
    """
    record, summary = problem.preprocessing, problem.source.summary
    group, pairs = record.group_of_feature, []
    squares = summary.columns.squares[: len(group)] * record.x_factor**2
    z_squared = squares * problem.copies.counts**2 * (rotated_weights**2).sum(0)
    if not len(clear := np.flatnonzero((group >= 0) & (z_squared > tuning.CLEAR_Z_SQUARED))):
        return np.zeros((0, 2), int)
    for rows in row_slices(len(clear), len(group)):
        j = clear[rows]
        r_squared = correlations(problem.source, j) ** 2
        is_near = r_squared > tuning.NEAR_CORRELATION**2
        is_near &= z_squared[j, None] * (1 - r_squared) < tuning.NEAR_DEVIANCE
        is_near &= (group >= 0) & (group != group[j, None])
        nearest = np.argsort(np.where(is_near, -r_squared, 0), kind="stable")[:, :_MOST_NAMED]
        feature, place = np.nonzero(np.take_along_axis(is_near, nearest, 1))
        pairs.append(np.column_stack([j[feature], nearest[feature, place]]))
    return np.vstack(pairs)


def copy_notices(problem: Problem, pairs: np.ndarray) -> list[str]:
    names, counts = np.array(problem.preprocessing.encoding.features), problem.copies.counts
    notices, untied = [], pairs[np.not_equal(*problem.copies.first[pairs].T), 0]
    if (counts > 1).any():
        notices.append(
            f"Feature {listed(names[counts > 1].tolist())} has an exact copy, up to its unit. "
            "Copies are fitted as one: they divide the weight and its probability between them, "
            "and are selected together."
        )
    if len(untied):
        notices.append(
            f"Feature {listed(names[np.unique(untied)].tolist())} has a near copy that the data "
            "cannot tell from it, so its lfsr is unreliable: the effect may be the copy's. The "
            "summary names them, and the Gibbs sampler gives their probabilities."
        )
    return notices
