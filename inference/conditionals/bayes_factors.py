"""The Bayes factor of a group's weights against zero, which every method needs.

In suitable coordinates, all that the data say of a group is a product of one Gaussian likelihood
message exp(hw − cw²/2) for each coordinate w. If w has the prior N(0, u), then

    ln BF = (h²s − ln(1 + uc))/2, where s = u/(1 + uc),

and the posterior of w is N(hs, s). A group's log Bayes factor is the sum over its coordinates.

``log_bayes_factor`` is this formula as it stands. The other functions give the same numbers, in the
arrangements that are quickest for the inner loops of VI and EP.
"""

from typing import Any

import numpy as np

from ...models._arrays import Array, namespace

# This many factors 1 + uc can be multiplied before their logarithm is taken, with no overflow.
_FACTORS_PER_LOGARITHM = {"float32": 2, "float64": 12}


def log_bayes_factor(h: Array, c: Array, u: Array) -> Any:
    """Give ln BF for each coordinate. The three arguments broadcast against each other."""
    xp = namespace(h, c, u)
    one_plus_uc = 1 + u * c
    return (h**2 * u / one_plus_uc - xp.log(one_plus_uc)) / 2


def log_bayes_factors_on_grid(
    h: np.ndarray, c: np.ndarray, grid: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Give each group's ln BF at each variance of a grid, which all its coordinates share.

    ``h`` and ``c`` are (groups, coordinates), and the result is (points, groups). The shrinkage
    factors s/u are returned too, as (groups, points, coordinates).
    """
    by_coordinate = np.multiply.outer(c.T, grid)
    by_coordinate += 1
    np.reciprocal(by_coordinate, out=by_coordinate)
    shrinkage = by_coordinate.transpose(1, 2, 0)
    twice_log_factors = grid * (shrinkage @ h[..., None] ** 2)[..., 0]
    n_factors = _FACTORS_PER_LOGARITHM["float64"]
    for first in range(0, len(by_coordinate), n_factors):
        twice_log_factors += np.log(by_coordinate[first : first + n_factors].prod(0))
    return twice_log_factors.T / 2, shrinkage


def pooled_log_bayes_factors(half_squares: Array, c: Array, grid: Array, n_pooled: int) -> Array:
    """Give each feature's ln BF over all tasks at each variance of a grid, (points, features).

    The arguments are (rows, features), in units in which u is the grid's variance in every row.
    Each row is one task, but the last stands for ``n_pooled`` tasks that share its c.
    ``half_squares`` holds h²/2, summed over a row's tasks.
    """
    xp = namespace(c)
    one_plus_uc = 1 + grid[:, None] * c[:, None]
    explained = xp.einsum("kj,kgj->gj", half_squares, 1 / one_plus_uc)

    last = len(c) - 1
    n_factors = _FACTORS_PER_LOGARITHM[c.dtype.name]
    log_determinant = n_pooled * xp.log(one_plus_uc[last])
    for first in range(0, last, n_factors):
        factors = one_plus_uc[first : min(first + n_factors, last)]
        log_determinant = log_determinant + xp.log(factors.prod(0))
    return grid[:, None] * explained - log_determinant / 2
