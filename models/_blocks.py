"""Algebra of block-diagonal matrices, with the blocks of one size stacked in a bucket."""

from ._arrays import Array, namespace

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
