"""The likelihood message to one group's weights, over a background that is integrated out.

Rows and tasks are rotated as in ``background``. Given the residuals R without group i, task k says
exp(hᵀw − wᵀCw/2) of its weights, with h = X̃_iᵀ(λ_k∘R_k) and C = X̃_iᵀ diag(λ_k) X̃_i. Along the
eigenvectors of C, the group's *coordinates*, that factorises. An effect on task p alone has the
same form, with Σ_k F_kp² λ_k for λ and Σ_k F_kp h_k for h.

Groups are in solver order, and lists of them are sorted.
"""

from typing import NamedTuple

import numpy as np

from ...models._layout import Layout


class Curvature(NamedTuple):
    """The eigendecomposition of C for each group and task."""

    values: np.ndarray  # c, P×D
    vectors: dict[int, np.ndarray]  # by the first group of each bucket, (G, P, size, size)
    sizes: np.ndarray

    def coordinates(self, values: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """From a value for each task and each column of these groups."""
        return self._times(values, groups, "pga,gpab->pgb")

    def columns(self, values: np.ndarray, groups: np.ndarray, power: int = 1) -> np.ndarray:
        """Back again. With the power 2 it maps variances."""
        return self._times(values, groups, "pgb,gpab->pga", power)

    def _times(
        self, values: np.ndarray, groups: np.ndarray, rule: str, power: int = 1
    ) -> np.ndarray:
        values = values.copy() if self.vectors else values
        for first, vectors in self.vectors.items():
            low, high = groups.searchsorted([first, first + len(vectors)])
            start, size = self.sizes[groups[:low]].sum(), vectors.shape[-1]
            part = values[:, start : start + (high - low) * size]
            by_group = part.reshape(len(part), high - low, size)
            own = vectors[groups[low:high] - first] ** power
            part[:] = np.einsum(rule, by_group, own).reshape(part.shape)
        return values


class Features:
    """X̃ᵀ, D×r, and its groups."""

    def __init__(self, matrix: np.ndarray, layout: Layout):
        self.matrix, self.squares, self.layout = matrix, matrix**2, layout
        self.sizes = layout.sizes[layout.group_order]
        self.edges = np.append(0, self.sizes.cumsum())
        self.group = np.repeat(np.arange(len(self.sizes)), self.sizes)
        self.norms = np.sqrt(self.squares.sum(1))

    def columns(self, groups: np.ndarray) -> np.ndarray:
        if len(self.sizes) == len(self.group):
            return groups
        sizes = self.sizes[groups]
        return np.repeat(self.edges[groups + 1] - sizes.cumsum(), sizes) + np.arange(sizes.sum())

    def group_sums(self, values: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Over the columns of each of these groups, along the last axis."""
        if values.shape[-1] == len(groups):
            return values
        return np.add.reduceat(values, self.sizes[groups].cumsum() - self.sizes[groups], axis=-1)

    def curvatures(
        self, precisions: np.ndarray, forward: np.ndarray, is_diagonal: bool = False
    ) -> tuple[Curvature, Curvature]:
        """For shared and for task-specific effects, under λ and F.

        C is diagonal if λ is constant and each group's columns are orthogonal.
        """
        shared = self._curvature(precisions, is_diagonal)
        if shared.vectors:
            return shared, self._curvature(forward.T**2 @ precisions, is_diagonal)
        return shared, shared._replace(values=forward.T**2 @ shared.values)

    def _curvature(self, precisions: np.ndarray, is_diagonal: bool) -> Curvature:
        values, vectors, layout = precisions @ self.squares.T, {}, self.layout
        for columns, (count, size) in zip(layout.column_slices, layout.shapes, strict=True):
            if size > 1 and not is_diagonal:
                x = self.matrix[columns].reshape(count, size, -1)
                blocks = np.stack([x * row @ x.mT for row in precisions], axis=1)
                own, vectors[int(self.group[columns.start])] = np.linalg.eigh(blocks)
                values[:, columns] = own.clip(0).swapaxes(0, 1).reshape(len(values), -1)
        return Curvature(values, vectors, self.sizes)

    def correlations(self, groups: np.ndarray, others: np.ndarray | None = None) -> np.ndarray:
        """The largest |r| between a column of each of these groups and one of each other."""
        rows = self.columns(groups)
        columns = slice(None) if others is None else self.columns(others)
        found = np.abs(self.matrix[rows] @ self.matrix[columns].T)
        norms = np.where(self.norms > 0, self.norms, np.inf)  # a null column holds only rounding
        found /= np.outer(norms[rows], norms[columns])
        for axis, sizes in enumerate(
            [self.sizes[groups], self.sizes[... if others is None else others]]
        ):
            if found.shape[axis] > len(sizes):
                found = np.maximum.reduceat(found, sizes.cumsum() - sizes, axis)
        return found
