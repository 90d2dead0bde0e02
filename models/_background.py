"""This module divides the variance of a dense background between the groups of features.

``Model(background=True)`` adds to W a term B of many tiny effects, whose column j is N(0, v₀a_jΣ).
The variance v₀ is fixed or learnt. The relative variances a_j depend on X alone.
"""

import numpy as np

from ._arrays import Array, Scalar, namespace

# A feature counts as constant if its sum of squares is at most this fraction of the largest.
_MIN_RELATIVE_SUM_OF_SQUARES = 1e-12


def background_weights(matrix: Array, is_gram: bool, sizes: np.ndarray, n_rows: Scalar) -> Array:
    """Compute 1/ℓ_j, to which a feature's relative variance a_j is proportional, (D,).

        ℓ_j = max(1, Σ_k r²_jk − D/N)

    Here r_jk is the correlation of features j and k, so ℓ_j counts a feature's duplicates and
    neighbours (geneticists call it the LD score), and D/N is what chance alone adds to the sum.
    With equal a_j, a block of duplicates would have so much background that it swallowed a real
    effect. The features of a group share one scale and one ℓ, which no rotation within the group
    changes.

    Parameters
    ----------
    matrix
        XᵀX if ``is_gram``, and otherwise the centred X. Its columns are in solver order.
    sizes
        The number of features in each group, in solver order.
    n_rows
        N.
    """
    xp = namespace(matrix)
    group_starts = np.cumsum(sizes) - sizes

    def average_within_groups(values: Array) -> Array:
        return xp.repeat(xp.add.reduceat(values, group_starts) / sizes, sizes)

    sums_of_squares = matrix.diagonal() if is_gram else xp.einsum("nj,nj->j", matrix, matrix)
    sums_of_squares = average_within_groups(sums_of_squares)
    varies = sums_of_squares > _MIN_RELATIVE_SUM_OF_SQUARES * sums_of_squares.max()
    # The mask in the numerator leaves constant features out of every sum below.
    inverse_squares = varies / xp.where(varies, sums_of_squares, 1)
    inverse_squares = inverse_squares.astype(matrix.dtype)

    # Both branches give Σ_k (x_jᵀx_k)²/‖x_k‖². The second forms no D×D matrix.
    if is_gram:
        squared_projections = matrix**2 @ inverse_squares
    else:
        unit_columns = matrix * inverse_squares**0.5
        squared_projections = xp.einsum("nj,nj->j", unit_columns @ unit_columns.T @ matrix, matrix)
    total_r_squared = average_within_groups(squared_projections) * inverse_squares
    chance_r_squared = varies.sum() / n_rows

    return 1 / xp.maximum(total_r_squared - chance_r_squared, 1)
