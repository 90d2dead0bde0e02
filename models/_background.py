"""How a dense background is divided between the groups of features."""

import numpy as np

from ._arrays import Array, Scalar, namespace


def background_weights(
    matrix: Array, is_gram: bool, sizes: np.ndarray, n_rows: Scalar, is_scaled: bool = True
) -> Array:
    """a_j ∝ 1/ℓ_j (D,), with a mean of 1 if it ``is_scaled``, where ℓ_j = max(1, Σ_k r²_jk − D/N).

    ℓ_j counts a feature's duplicates and neighbours. With equal weights, a block of duplicates
    would have so much background that it swallowed a real effect. A group's features share one
    scale and one ℓ, which no rotation within the group changes.

    ``matrix`` is XᵀX or the centred X, in solver order, and ``sizes`` are those of the groups.
    """
    xp, ends = namespace(matrix), np.cumsum(sizes)

    def group_means(values: Array) -> Array:
        return xp.repeat(xp.add.reduceat(values, ends - sizes) / sizes, sizes)

    squares = group_means(matrix.diagonal() if is_gram else xp.einsum("nj,nj->j", matrix, matrix))
    varies = squares > 1e-12 * squares.max()
    inverse = varies / xp.where(varies, squares, 1)
    inverse = inverse.astype(matrix.dtype)
    if is_gram:
        overlaps = matrix**2 @ inverse
    else:
        unit = matrix * inverse**0.5
        overlaps = xp.einsum("nj,nj->j", unit @ unit.T @ matrix, matrix)
    weights = 1 / xp.maximum(group_means(overlaps) * inverse - varies.sum() / n_rows, 1)
    return weights / weights.mean() if is_scaled else weights
