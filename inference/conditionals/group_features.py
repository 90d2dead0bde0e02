"""This module gives the likelihood of a group's weights, with the background integrated out.

The rows and the tasks are rotated as in ``background``, which leaves r rotated rows. Let R be the
residuals without group i, and λ their precisions. As a function of the group's weights w in rotated
task k, the likelihood is

    exp(hᵀw − wᵀCw/2),    h = X̃_iᵀ(λ_k∘R_k),    C = X̃_iᵀ diag(λ_k) X̃_i

So h is the score at zero, and C is the information. A group's *coordinates* are its weights along
the eigenvectors of C. In those coordinates the likelihood has one factor for each weight.

An effect on the unrotated task p alone has a likelihood of the same form, with Σ_k F_kp² λ_k in
place of λ_k, and Σ_k F_kp h_k in place of h. Here F is the rotation of the tasks.

Groups and columns are in solver order, and every array of groups must be sorted.
"""

from typing import NamedTuple

import numpy as np

from ...models._layout import Layout


class Information(NamedTuple):
    """This is the eigendecomposition of the information C, for each group and task."""

    eigenvalues: np.ndarray  # c, P×D
    # Each batch of groups of one size has an array, (groups, P, size, size), under the index of its
    # first group. A batch whose C is diagonal has none.
    eigenvectors: dict[int, np.ndarray]
    group_sizes: np.ndarray

    def to_coordinates(self, values: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Rotate values on the columns of these groups, (P, columns), into their coordinates."""
        return self._rotate(values, groups, "pga,gpab->pgb")

    def to_columns(self, values: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Rotate values in the coordinates of these groups back to their columns."""
        return self._rotate(values, groups, "pgb,gpab->pga")

    def variances_to_columns(self, variances: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Give the variance of each column's weight, from those of independent coordinates."""
        return self._rotate(variances, groups, "pgb,gpab->pga", power=2)

    def _rotate(
        self, values: np.ndarray, groups: np.ndarray, subscripts: str, power: int = 1
    ) -> np.ndarray:
        """Multiply each group's values by its eigenvectors, with their entries to this power."""
        if not self.eigenvectors:
            return values
        rotated = values.copy()
        for first_group, eigenvectors in self.eigenvectors.items():
            low, high = groups.searchsorted([first_group, first_group + len(eigenvectors)])
            size = eigenvectors.shape[-1]
            first_column = self.group_sizes[groups[:low]].sum()
            batch = rotated[:, first_column : first_column + (high - low) * size]
            by_group = batch.reshape(len(batch), high - low, size)
            matrices = eigenvectors[groups[low:high] - first_group] ** power
            batch[:] = np.einsum(subscripts, by_group, matrices).reshape(batch.shape)
        return rotated


class RotatedFeatures:
    """This holds the features on the rotated rows, X̃ᵀ, and their division into groups."""

    def __init__(self, matrix: np.ndarray, layout: Layout, is_unused: np.ndarray | None = None):
        """``is_unused`` marks the columns that can have no effect, whose C is not decomposed."""
        self.is_unused = np.zeros(len(matrix), bool) if is_unused is None else is_unused
        self.matrix = matrix  # X̃ᵀ, D×r
        self.squares = matrix**2
        self.norms = np.sqrt(self.squares.sum(1))
        self.layout = layout
        self.group_sizes = layout.sizes[layout.group_order]
        # Group i has the columns from edges[i] up to edges[i + 1].
        self.edges = np.append(0, self.group_sizes.cumsum())
        self.n_groups = len(self.group_sizes)
        self.n_columns = len(matrix)
        self.group_of_column = np.repeat(np.arange(self.n_groups), self.group_sizes)

    @property
    def first_columns(self) -> np.ndarray:
        """Give the first column of each group, (Q,)."""
        return self.edges[:-1]

    def column_range(self, start: int, stop: int) -> slice:
        """Give the columns of the groups from ``start`` up to ``stop``."""
        return slice(self.edges[start], self.edges[stop])

    def columns_of(self, groups: np.ndarray) -> np.ndarray:
        """List the columns of these groups."""
        if self.n_groups == self.n_columns:
            return groups
        sizes = self.group_sizes[groups]
        n_columns_skipped = self.edges[groups + 1] - sizes.cumsum()
        return np.repeat(n_columns_skipped, sizes) + np.arange(sizes.sum())

    def group_sums(self, values: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Sum values within each of these groups. Their last axis runs over the groups' columns."""
        if values.shape[-1] == len(groups):
            return values
        sizes = self.group_sizes[groups]
        return np.add.reduceat(values, sizes.cumsum() - sizes, axis=-1)

    def information(
        self, precisions: np.ndarray, rotation: np.ndarray
    ) -> tuple[Information, Information]:
        """Give C for shared effects and for task-specific effects, from λ, P×r, and F, P×P."""
        shared = self.decompose(precisions)
        if shared.eigenvectors:
            task_specific = self.decompose(rotation.T**2 @ precisions)
        else:
            task_specific = shared._replace(eigenvalues=rotation.T**2 @ shared.eigenvalues)
        return shared, task_specific

    def decompose(self, precisions: np.ndarray, *, is_diagonal: bool = False) -> Information:
        """Find the eigenvalues and eigenvectors of X̃_iᵀ diag(λ_k) X̃_i, for every i and k.

        ``is_diagonal`` promises that these matrices are diagonal. They are if λ is constant, and
        the columns within each group are orthogonal.
        """
        eigenvalues = precisions @ self.squares.T
        eigenvectors = {}
        batches = zip(self.layout.column_slices, self.layout.shapes, strict=True)
        for columns, (n_groups, size) in batches:
            if size == 1 or is_diagonal or self.is_unused[columns].all():
                continue
            by_group = self.matrix[columns].reshape(n_groups, size, -1)
            blocks = np.stack([by_group * row @ by_group.mT for row in precisions], axis=1)
            values, vectors = np.linalg.eigh(blocks)
            eigenvalues[:, columns] = values.clip(0).swapaxes(0, 1).reshape(len(precisions), -1)
            eigenvectors[int(self.group_of_column[columns.start])] = vectors
        return Information(eigenvalues, eigenvectors, self.group_sizes)

    def correlations(self, groups: np.ndarray, with_groups: np.ndarray | None = None) -> np.ndarray:
        """Give the largest absolute correlation between the columns of each pair of groups.

        The result has a row for each of ``groups``, and a column for each of ``with_groups``, which
        by default are all the groups.
        """
        left = self.columns_of(groups)
        left_sizes = self.group_sizes[groups]
        right: np.ndarray | slice = slice(None)
        right_sizes = self.group_sizes
        if with_groups is not None:
            right = self.columns_of(with_groups)
            right_sizes = self.group_sizes[with_groups]

        # A column of norm zero holds only rounding errors, so it correlates with nothing.
        norms = np.where(self.norms > 0, self.norms, np.inf)
        correlations = np.abs(self.matrix[left] @ self.matrix[right].T)
        correlations /= np.outer(norms[left], norms[right])
        for axis, sizes in enumerate([left_sizes, right_sizes]):
            if correlations.shape[axis] > len(sizes):
                correlations = np.maximum.reduceat(correlations, sizes.cumsum() - sizes, axis)
        return correlations
