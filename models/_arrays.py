"""These helpers let a formula be written once, and run on NumPy or JAX arrays alike.

By convention, ``xp`` is whichever of ``numpy`` and ``jax.numpy`` suits the arrays at hand.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.special

if TYPE_CHECKING:
    import jax


type Array = np.ndarray | jax.Array
type Scalar = float | Array

# A block-diagonal D×D matrix with one block for each group of features. Groups of the same size
# are stacked, so the tuple holds one (groups, size, size) array for each size. See ``_layout.py``.
type Blocks = tuple[Array, ...]

# A value of any other type belongs to JAX.
_NUMPY_TYPES = (np.ndarray, np.generic, float, int)
# This floor gives a variable that has no variance a correlation of 0, and not NaN.
_MIN_VARIANCE = 1e-300
# Above this, ln(1 + exp(x)) rounds to x.
_SOFTPLUS_IS_LINEAR_ABOVE = 40.0


def namespace(*arrays: Scalar) -> ModuleType:
    """Return ``jax.numpy`` if any of the arrays is JAX's, and otherwise ``numpy``."""
    for array in arrays:
        if not isinstance(array, _NUMPY_TYPES):
            return importlib.import_module("jax.numpy")
    return np


def special(*arrays: Scalar) -> ModuleType:
    """Return the module of special functions, SciPy's or JAX's, that suits the arrays."""
    if namespace(*arrays) is np:
        return scipy.special
    return importlib.import_module("jax.scipy.special")


def are_all_below(values: Array, limit: Scalar) -> bool:
    """Say whether a loop can stop, as every value is within ±limit or is NaN.

    The answer is always no for JAX's arrays, since a compiled loop has a fixed length.
    """
    return namespace(values, limit) is np and not np.any(np.abs(values) >= limit)


def softplus(x: Array) -> Array:
    """Compute ln(1 + exp(x)). NumPy's ``logaddexp`` is avoided because it is slow."""
    xp = namespace(x)
    if xp is not np:
        return xp.logaddexp(0, x)
    return np.maximum(x, np.log1p(np.exp(np.minimum(x, _SOFTPLUS_IS_LINEAR_ABOVE))))


def diagonal(matrices: Array) -> Any:
    """Return the diagonal of each matrix, (..., P, P) → (..., P)."""
    return namespace(matrices).einsum("...aa->...a", matrices)


def outer(vectors: Array) -> Any:
    """Return the outer product of each vector with itself, (..., P) → (..., P, P)."""
    return vectors[..., :, None] * vectors[..., None, :]


def correlation_of(covariance: Array) -> Array:
    """Rescale each covariance matrix, (..., P, P), to a correlation matrix."""
    std = namespace(covariance).sqrt(diagonal(covariance).clip(_MIN_VARIANCE))
    return covariance / std[..., :, None] / std[..., None, :]


def _split_columns(matrix: Array, blocks: Blocks) -> list[Array]:
    """Cut the columns of a (..., D) matrix into one (..., groups, size) array for each size."""
    columns_by_size = []
    start = 0
    for block in blocks:
        n_groups, size, _ = block.shape
        stop = start + n_groups * size
        columns_by_size.append(matrix[..., start:stop].reshape(*matrix.shape[:-1], n_groups, size))
        start = stop
    return columns_by_size


def times_blocks(matrix: Array, blocks: Blocks) -> Array:
    """Multiply a (..., D) matrix on the right by a block-diagonal matrix."""
    xp = namespace(matrix, *blocks)
    products = []
    for columns, block in zip(_split_columns(matrix, blocks), blocks, strict=True):
        n_groups, size, _ = block.shape
        if size == 1:
            product = columns * block[..., 0]
        else:
            product = xp.einsum("...ga,gab->...gb", columns, block)
        products.append(product.reshape(*matrix.shape[:-1], n_groups * size))
    return products[0] if len(products) == 1 else xp.concatenate(products, axis=-1)


def diagonal_blocks(left: Array, right: Array, like: Blocks) -> Blocks:
    """Compute only the diagonal blocks of leftᵀ·right, where both are (rows, D).

    The blocks have the shapes of those in ``like``, whose values are not used.
    """
    xp = namespace(left, right)
    pairs = zip(_split_columns(left, like), _split_columns(right, like), strict=True)
    blocks = []
    for left_columns, right_columns in pairs:
        if left_columns.shape[-1] == 1:
            blocks.append((left_columns * right_columns).sum(0)[..., None])
        else:
            blocks.append(xp.einsum("rga,rgb->gab", left_columns, right_columns))
    return tuple(blocks)


def transpose(blocks: Blocks) -> Blocks:
    """Transpose a block-diagonal matrix."""
    return tuple(block.mT for block in blocks)


def cholesky(block: Array) -> Array:
    """Return the lower Cholesky factor of each matrix in a stack, with a shortcut for 1×1."""
    xp = namespace(block)
    return xp.sqrt(block) if block.shape[-1] == 1 else xp.linalg.cholesky(block)


def inverse(block: Array) -> Array:
    """Invert each matrix in a stack, with a shortcut for 1×1."""
    return 1 / block if block.shape[-1] == 1 else namespace(block).linalg.inv(block)


def log_root_determinant(root: Array) -> Array:
    """Return ln det L for each Cholesky factor L in a stack, which is half of ln det LLᵀ."""
    xp = namespace(root)
    return xp.log(xp.diagonal(root, axis1=-2, axis2=-1)).sum(-1)
