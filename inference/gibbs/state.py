"""These records hold the state of a chain: one value of every unknown."""

from typing import NamedTuple

import numpy as np

# These are the effect types.
OFF = 0
SHARED = 1
TASK_SPECIFIC = 2


class Effects(NamedTuple):
    """This is the sparse part of W, with the effect type and the prior variance of each group.

    Groups of one feature come first in solver order, so such a group's index is also its column.
    The task set of a task-specific effect is where its weights are not zero.
    """

    types: np.ndarray  # (Q,)
    grid_indices: np.ndarray  # of each group's variance v, (Q,); meaningless if the group is off
    columns: np.ndarray  # the features of the active groups, in any order
    weights: np.ndarray  # of those features, (P, len(columns))

    def weights_of(self, group: int) -> np.ndarray:
        """Give the weights of a group of one feature, (P,). They are zero if it is off."""
        return self.weights[:, self.columns == group].sum(1)

    def with_effect(
        self, group: int, effect_type: int, grid_index: int, weights: np.ndarray
    ) -> "Effects":
        """Replace the effect of a group of one feature. Its weights, (P,), then come last."""
        others = self.switched_off(group)
        types, grid_indices = self._with_type(group, effect_type, grid_index)
        columns = np.append(others.columns, group)
        return Effects(types, grid_indices, columns, np.column_stack([others.weights, weights]))

    def switched_off(self, group: int) -> "Effects":
        """Remove the effect of a group of one feature."""
        types, grid_indices = self._with_type(group, OFF, 0)
        stays = self.columns != group
        return Effects(types, grid_indices, self.columns[stays], self.weights[:, stays])

    def with_task_weights(self, group: int, grid_index: int, weights: np.ndarray) -> "Effects":
        """Give a group of one feature these task-specific weights, or no effect if all are zero."""
        if not weights.any():
            return self.switched_off(group)
        return self.with_effect(group, TASK_SPECIFIC, grid_index, weights)

    def n_tasks_by_group(self, group_of_column: np.ndarray) -> np.ndarray:
        """Count the tasks that each group acts on, (Q,)."""
        counts = np.zeros(len(self.types), int)
        counts[group_of_column[self.columns]] = np.count_nonzero(self.weights, axis=0)
        return counts

    def _with_type(
        self, group: int, effect_type: int, grid_index: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Copy the types and the grid indices, with new values for one group."""
        types = self.types.copy()
        types[group] = effect_type
        grid_indices = self.grid_indices.copy()
        grid_indices[group] = grid_index
        return types, grid_indices


class TaskCovariance(NamedTuple):
    """These are the parts of Σ = VVᵀ + τC. They are not used if Σ is fixed."""

    loadings: np.ndarray  # V, P×K
    tau: float


class Noise(NamedTuple):
    """This is the noise covariance Ψ. Unless it is fixed, it is LLᵀ + diag(d)."""

    matrix: np.ndarray  # Ψ
    diagonal: np.ndarray  # d, the variance of the noise that a task does not share
    loadings: np.ndarray  # L, (P, factors)

    def scaled(self, factor: float) -> "Noise":
        """Multiply Ψ by a number."""
        return Noise(factor * self.matrix, factor * self.diagonal, factor**0.5 * self.loadings)


class State(NamedTuple):
    """This holds one value of every unknown."""

    effects: Effects
    intercepts: np.ndarray  # (P, covariates + 1)
    hyperparameters: np.ndarray  # in the order that ``EffectPrior`` describes
    rate_proportions: np.ndarray  # π, which is empty if the model has no task-specific effects
    task_covariance: TaskCovariance
    noise: Noise
    background_variance: float  # v₀, or zero if the model has no background
    background_fits: np.ndarray  # BX̃ᵀ, P×r
    latent_targets: np.ndarray | None  # Y with its latent values filled in, N×P, if it has any
    likelihood_parameters: np.ndarray  # such as ordinal thresholds, (parameters, P)
