"""This module holds the effects in a form that can be changed in place, a group at a time.

As ``conditionals.group_features`` explains, each coordinate w of a group's rotated weights has the
likelihood exp(hw − cw²/2), given the other groups. The pair (h, c) is called the *likelihood
message*. Under the prior N(0, u), the posterior of w is N(hs, s), where s = u/(1 + uc).
"""

from typing import NamedTuple

import numpy as np

from .effects import Conditional
from .state import OFF, SHARED, TASK_SPECIFIC, Effects
from .task_effect import GroupLikelihood


class Message(NamedTuple):
    """This is the likelihood message to each coordinate of some groups, (P, columns)."""

    h: np.ndarray
    c: np.ndarray


class EditableEffects:
    """These are the effects, with the scores that they leave."""

    def __init__(self, effects: Effects, given: Conditional):
        self.given = given
        self.features = given.features
        self.rotation = np.asarray(given.tasks.forward)

        self.types = effects.types.copy()
        self.grid_indices = effects.grid_indices.copy()
        self.takes_part = given.task_sets(effects)
        self.rotated_weights = np.zeros((given.prior.n_tasks, self.features.n_columns))
        self.rotated_weights[:, effects.columns] = self.rotation @ effects.weights
        self.scores = given.scores(effects)

    def message(self, start: int, stop: int) -> Message:
        """Give the message to a shared effect, for the groups from ``start`` up to ``stop``."""
        groups = np.arange(start, stop)
        columns = self.features.column_range(start, stop)
        information = self.given.information
        c = information.eigenvalues[:, columns]
        h = information.to_coordinates(self.scores @ self.features.matrix[columns].T, groups)
        # Each group's message must leave out its current weights, which the scores include.
        h += c * information.to_coordinates(self.rotated_weights[:, columns], groups)
        return Message(h, c)

    def likelihood(self, group: int) -> GroupLikelihood:
        """Give the likelihood of one group's weights, on its own columns."""
        columns = self.features.column_range(group, group + 1)
        features = self.features.matrix[columns]
        information = (self.given.precisions[:, None] * features) @ features.T
        score = self.scores @ features.T + np.matvec(information, self.rotated_weights[:, columns])
        return GroupLikelihood(score, information, self.rotation)

    def switch_off(self, group: int) -> None:
        """Remove a group's effect."""
        n_features = self.features.group_sizes[group]
        self._assign(group, OFF, 0, np.zeros((len(self.rotation), n_features)))

    def draw_shared(self, rng: np.random.Generator, group: int, grid_index: int) -> None:
        """Give a group a shared effect with this variance, and draw its weights."""
        h, c = self.message(group, group + 1)
        u = self.given.shared_variances(grid_index)
        s = u / (1 + u * c)
        coordinates = h * s + np.sqrt(s) * rng.standard_normal(s.shape)
        rotated_weights = self.given.information.to_columns(coordinates, np.array([group]))
        self._assign(group, SHARED, grid_index, rotated_weights)

    def set_task_specific(self, group: int, grid_index: int, weights: np.ndarray) -> None:
        """Give a group a task-specific effect, with these weights in the unrotated tasks."""
        self._assign(group, TASK_SPECIFIC, grid_index, self.rotation @ weights)
        self.takes_part[group] = weights.any(1)

    def _assign(
        self, group: int, effect_type: int, grid_index: int, rotated_weights: np.ndarray
    ) -> None:
        """Replace a group's effect, empty its task set, and update the scores."""
        columns = self.features.column_range(group, group + 1)
        change = rotated_weights - self.rotated_weights[:, columns]
        self.scores -= self.given.precisions * (change @ self.features.matrix[columns])
        self.rotated_weights[:, columns] = rotated_weights
        self.types[group] = effect_type
        self.grid_indices[group] = grid_index
        self.takes_part[group] = False

    def effects(self) -> Effects:
        """Give the current effects, in the unrotated tasks."""
        columns = np.flatnonzero(self.types[self.features.group_of_column])
        groups = self.features.group_of_column[columns]
        # The rotation leaves rounding errors where a task-specific effect must be exactly zero.
        acts = (self.types[groups] == SHARED) | self.takes_part[groups].T
        weights = np.where(acts, self.given.tasks.backward @ self.rotated_weights[:, columns], 0.0)
        return Effects(self.types, self.grid_indices, columns, weights)
