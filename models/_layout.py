"""Feature groups, gathered into buckets of equal size so that work is vectorised over them."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

type Blocks = tuple[Array, ...]
"""A block-diagonal matrix: one (groups, size, size) array per bucket."""


class Layout(NamedTuple):
    """Where each group sits.

    In *solver order* the shrunk columns run bucket by bucket and group by group.
    """

    group_of_column: np.ndarray  # (D,), −1 for a covariate
    sizes: np.ndarray  # (Q,)
    buckets: tuple[np.ndarray, ...]  # the groups of each size
    order: np.ndarray  # the shrunk columns, in solver order
    covariates: np.ndarray

    @property
    def shapes(self) -> tuple[tuple[int, int], ...]:
        """(number of groups, their size) for each bucket."""
        return tuple((len(groups), int(self.sizes[groups[0]])) for groups in self.buckets)

    @property
    def group_order(self) -> np.ndarray:
        return np.concatenate(self.buckets)

    @property
    def column_order(self) -> np.ndarray:
        """The shrunk columns in solver order, then the covariates."""
        return np.concatenate([self.order, self.covariates])


def number_groups(
    labels: Sequence[Hashable], covariates: Sequence[int]
) -> tuple[list[Any], np.ndarray]:
    """Name the groups (integers ascending, others as they come) and number each column's."""
    unshrunk = set(covariates)
    names: list[Any] = list(dict.fromkeys(g for j, g in enumerate(labels) if j not in unshrunk))
    if not names:
        raise ValueError("Every column is a covariate; at least one must be left to shrink.")
    if all(isinstance(name, int) for name in names):
        names.sort()
    index = {name: i for i, name in enumerate(names)}
    return names, np.array([-1 if j in unshrunk else index[g] for j, g in enumerate(labels)])


def make_layout(group_of_column: np.ndarray) -> Layout:
    shrunk = np.flatnonzero(group_of_column >= 0)
    group = group_of_column[shrunk]
    sizes = np.bincount(group)
    return Layout(
        group_of_column,
        sizes,
        tuple(np.flatnonzero(sizes == size) for size in np.unique(sizes)),
        shrunk[np.lexsort((group, sizes[group]))],
        np.flatnonzero(group_of_column < 0),
    )


def split_columns(matrix: Array, blocks: Blocks) -> list[Array]:
    """Cut (..., D) into one (..., groups, size) array per bucket."""
    ends = np.cumsum([block.shape[0] * block.shape[1] for block in blocks])
    parts = jnp.split(matrix, ends[:-1], axis=-1)
    return [p.reshape(p.shape[:-1] + b.shape[:2]) for p, b in zip(parts, blocks, strict=True)]


def times_blocks(matrix: Array, blocks: Blocks) -> Array:
    """(..., D) times a block-diagonal matrix."""
    products = [
        part * block[..., 0] if block.shape[1] == 1 else jnp.einsum("...ga,gab->...gb", part, block)
        for part, block in zip(split_columns(matrix, blocks), blocks, strict=True)
    ]
    flat = [p.reshape(*p.shape[:-2], p.shape[-2] * p.shape[-1]) for p in products]
    return jnp.concatenate(flat, axis=-1)


def diagonal_blocks(left: Array, right: Array, like: Blocks) -> Blocks:
    """The diagonal blocks of leftᵀ·right, both (rows, D)."""
    return tuple(
        (a * b).sum(0)[..., None] if a.shape[-1] == 1 else jnp.einsum("rga,rgb->gab", a, b)
        for a, b in zip(split_columns(left, like), split_columns(right, like), strict=True)
    )


def transpose(blocks: Blocks) -> Blocks:
    return tuple(block.mT for block in blocks)


def cholesky(block: Array) -> Array:
    return jnp.sqrt(block) if block.shape[-1] == 1 else jnp.linalg.cholesky(block)


def inverse(block: Array) -> Array:
    return 1 / block if block.shape[-1] == 1 else jnp.linalg.inv(block)


def log_root_determinant(root: Array) -> Array:
    """ln det of each triangular block."""
    return jnp.log(jnp.diagonal(root, axis1=-2, axis2=-1)).sum(-1)
