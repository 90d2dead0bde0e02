"""Formulas are written once, and run on whichever kind of array they are given."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.special

if TYPE_CHECKING:
    import jax


type Array = np.ndarray | jax.Array
type Scalar = float | Array


def namespace(*arrays: Scalar) -> ModuleType:
    """``jax.numpy`` if any of the arrays is JAX's, and otherwise ``numpy``."""
    if all(isinstance(array, np.ndarray | np.generic | float | int) for array in arrays):
        return np
    return importlib.import_module("jax.numpy")


def special(*arrays: Scalar) -> ModuleType:
    """The special functions that go with :func:`namespace`."""
    if namespace(*arrays) is np:
        return scipy.special
    return importlib.import_module("jax.scipy.special")


def diagonal(matrices: Array) -> Any:
    """Of (..., P, P)."""
    return namespace(matrices).einsum("...aa->...a", matrices)


def outer(vectors: Array) -> Any:
    """Of each of (..., P) with itself."""
    return vectors[..., :, None] * vectors[..., None, :]


def correlation_of(covariance: Array) -> Array:
    """Of (..., P, P)."""
    std = namespace(covariance).sqrt(diagonal(covariance).clip(1e-300))
    return covariance / std[..., :, None] / std[..., None, :]


type Blocks = tuple[Array, ...]
"""One (groups, size, size) array per bucket."""


def _split_columns(matrix: Array, blocks: Blocks) -> list[Array]:
    """Cut (..., D) into one (..., groups, size) array per bucket."""
    parts, start = [], 0
    for n_groups, size, _ in (block.shape for block in blocks):
        columns = matrix[..., start : start + n_groups * size]
        parts.append(columns.reshape(*matrix.shape[:-1], n_groups, size))
        start += n_groups * size
    return parts


def times_blocks(matrix: Array, blocks: Blocks) -> Array:
    """(..., D) times a block-diagonal matrix."""
    xp, products = namespace(matrix, *blocks), []
    for part, block in zip(_split_columns(matrix, blocks), blocks, strict=True):
        n_groups, size, _ = block.shape
        product = part * block[..., 0] if size == 1 else xp.einsum("...ga,gab->...gb", part, block)
        products.append(product.reshape(*matrix.shape[:-1], n_groups * size))
    return products[0] if len(products) == 1 else xp.concatenate(products, axis=-1)


def diagonal_blocks(left: Array, right: Array, like: Blocks) -> Blocks:
    """The diagonal blocks of leftᵀ·right, both (rows, D)."""
    xp = namespace(left, right)
    return tuple(
        (a * b).sum(0)[..., None] if a.shape[-1] == 1 else xp.einsum("rga,rgb->gab", a, b)
        for a, b in zip(_split_columns(left, like), _split_columns(right, like), strict=True)
    )


def transpose(blocks: Blocks) -> Blocks:
    return tuple(block.mT for block in blocks)


def cholesky(block: Array) -> Array:
    xp = namespace(block)
    return xp.sqrt(block) if block.shape[-1] == 1 else xp.linalg.cholesky(block)


def inverse(block: Array) -> Array:
    return 1 / block if block.shape[-1] == 1 else namespace(block).linalg.inv(block)


def log_root_determinant(root: Array) -> Array:
    """ln det of each triangular block."""
    xp = namespace(root)
    return xp.log(xp.diagonal(root, axis1=-2, axis2=-1)).sum(-1)
