"""This module draws the effect of one group at a time, given the effects of all the other groups.

The group's weights are integrated out while its effect type and variance are drawn. As
``conditionals.group_features`` explains, each of its coordinates w has the likelihood
exp(hw − cw²/2). The pair (h, c) is called the *likelihood message*. Under the prior N(0, u), the
posterior of w is N(hs, s), where s = u/(1 + uc).
"""

from typing import NamedTuple

import numpy as np

from ..conditionals.bayes_factors import log_bayes_factor
from . import tuning
from .effects import Conditional
from .random_draws import draw_index, draw_indices_by_row, draw_many_indices
from .state import OFF, SHARED, TASK_SPECIFIC, Effects


class _Message(NamedTuple):
    """This is the likelihood message to each coordinate of some groups, (P, columns)."""

    h: np.ndarray
    c: np.ndarray


class _Options(NamedTuple):
    """These are the options among which each group chooses in one scan.

    The options are, in order: to be off, a shared effect at each of its candidate variances, and an
    effect on each task alone, if the model has such effects.
    """

    types: np.ndarray  # the effect type of each option, (options,)
    candidate_of_option: np.ndarray  # its row in ``grid_indices``, (options,)
    # Each group's candidate variances, (candidates, Q). The last is for task-specific effects.
    grid_indices: np.ndarray
    # Each option's log prior odds plus standard Gumbel noise, (options, Q). Once the log Bayes
    # factors are added, the largest sum is a draw from the posterior.
    noisy_log_odds: np.ndarray


class _Scanner:
    """This holds the effects in a form that can be changed in place, a group at a time."""

    def __init__(self, rng: np.random.Generator, effects: Effects, given: Conditional):
        self.rng = rng
        self.given = given
        self.prior = given.prior
        self.features = given.features
        self.rotation = np.asarray(given.tasks.forward)

        self.types = effects.types.copy()
        self.grid_indices = effects.grid_indices.copy()
        self.rotated_weights = np.zeros((self.prior.n_tasks, self.features.n_columns))
        self.rotated_weights[:, effects.columns] = self.rotation @ effects.weights
        self.scores = given.scores(effects)

    def _shared_message(self, start: int, stop: int) -> _Message:
        """Give the message to a shared effect, for the groups from ``start`` up to ``stop``."""
        groups = np.arange(start, stop)
        columns = self.features.column_range(start, stop)
        information = self.given.shared_information
        c = information.eigenvalues[:, columns]
        h = information.to_coordinates(self.scores @ self.features.matrix[columns].T, groups)
        # Each group's message must leave out its current weights, which the scores include.
        h += c * information.to_coordinates(self.rotated_weights[:, columns], groups)
        return _Message(h, c)

    def _task_specific_message(self, shared: _Message, start: int, stop: int) -> _Message:
        """Turn the message to a shared effect into the message to an effect on each task alone."""
        groups = np.arange(start, stop)
        information = self.given.task_specific_information
        by_task = self.rotation.T @ self.given.shared_information.to_columns(shared.h, groups)
        return _Message(
            h=information.to_coordinates(by_task, groups),
            c=information.eigenvalues[:, self.features.column_range(start, stop)],
        )

    def _message(self, effect_type: int, start: int, stop: int) -> _Message:
        """Give the message to an effect of this type."""
        shared = self._shared_message(start, stop)
        if effect_type == SHARED:
            return shared
        return self._task_specific_message(shared, start, stop)

    def _prior_variances(self, effect_type: int, grid_index: int) -> np.ndarray:
        """Give u for each task, (P, 1). It is zero in a task that the effect does not act on."""
        if effect_type == SHARED:
            task_variances = np.asarray(self.given.tasks.variances)
        else:
            task_variances = np.zeros(self.prior.n_tasks)
            task_variances[effect_type - TASK_SPECIFIC] = self.prior.task_variance
        return self.prior.grid.points[grid_index] * task_variances[:, None]

    def _draw_weights(self, group: int, effect_type: int, grid_index: int) -> np.ndarray:
        """Draw the rotated weights that a group has if it is given this effect."""
        h, c = self._message(effect_type, group, group + 1)
        u = self._prior_variances(effect_type, grid_index)
        s = u / (1 + u * c)
        coordinates = h * s + np.sqrt(s) * self.rng.standard_normal(s.shape)
        groups = np.array([group])
        if effect_type == SHARED:
            return self.given.shared_information.to_columns(coordinates, groups)
        return self.rotation @ self.given.task_specific_information.to_columns(coordinates, groups)

    def _assign(self, group: int, effect_type: int, grid_index: int) -> None:
        """Set a group's effect type and variance, draw its weights, and update the scores."""
        columns = self.features.column_range(group, group + 1)
        old_weights = self.rotated_weights[:, columns]
        if effect_type == OFF:
            new_weights = np.zeros_like(old_weights)
        else:
            new_weights = self._draw_weights(group, effect_type, grid_index)
        change_in_fits = (new_weights - old_weights) @ self.features.matrix[columns]
        self.scores -= self.given.precisions * change_in_fits
        self.rotated_weights[:, columns] = new_weights
        self.types[group] = effect_type
        self.grid_indices[group] = grid_index

    def _log_posterior_odds(self, effect_type: int, grid_index: int) -> np.ndarray:
        """Give each group's log odds of having this effect against being off, up to a constant."""
        n_groups = self.features.n_groups
        h, c = self._message(effect_type, 0, n_groups)
        u = self._prior_variances(effect_type, grid_index)
        acts = u[:, 0] > 0
        by_column = log_bayes_factor(h[acts], c[acts], u[acts]).sum(0)
        log_bayes_factors = self.features.group_sums(by_column, np.arange(n_groups))

        log_prior_odds = self.given.log_masses.log_odds(effect_type)
        if effect_type == SHARED:
            log_prior_odds = log_prior_odds + self.given.log_masses.shared[:, grid_index]
        return log_bayes_factors + self.prior.by_group(log_prior_odds)

    def relocate(self) -> None:
        """Remove a few effects in turn, and put each back on one of the groups that are off."""
        active_groups = self.rng.permutation(np.flatnonzero(self.types))
        if len(active_groups) == self.features.n_groups:
            return
        for old_group in active_groups[: tuning.MAX_RELOCATIONS]:
            effect_type = int(self.types[old_group])
            grid_index = int(self.grid_indices[old_group])
            self._assign(old_group, OFF, grid_index)
            log_odds = self._log_posterior_odds(effect_type, grid_index)
            new_group, _ = draw_index(self.rng, np.where(self.types == OFF, log_odds, -np.inf))
            self._assign(new_group, effect_type, grid_index)

    def _draw_candidate_variances(self) -> np.ndarray:
        """Draw each group's candidate grid indices from the prior, (candidates, Q).

        An active group's current variance replaces one of its candidates. That makes a choice among
        the candidates leave the posterior unchanged, at far less cost than the whole grid.
        """
        log_masses = self.given.log_masses
        shape = (tuning.N_SHARED_CANDIDATES, self.features.n_groups)
        if len(log_masses.shared) > 1:
            rows = np.broadcast_to(self.prior.shared_rows(log_masses), shape)
            shared = draw_indices_by_row(self.rng, log_masses.shared, rows)
        else:
            n_draws = shape[0] * shape[1]
            shared = draw_many_indices(self.rng, log_masses.shared[0], n_draws).reshape(shape)
        task_specific = draw_many_indices(self.rng, log_masses.task_specific, shape[1])

        shared[0] = np.where(self.types == SHARED, self.grid_indices, shared[0])
        task_specific = np.where(self.types >= TASK_SPECIFIC, self.grid_indices, task_specific)
        return np.vstack([shared, task_specific])

    def _draw_options(self) -> _Options:
        """Draw all the random numbers that decide the groups' choices in one scan."""
        n_shared = tuning.N_SHARED_CANDIDATES
        n_tasks = self.prior.n_tasks
        n_task_specific = n_tasks if self.prior.has_task_specific_effects else 0
        types = [OFF, *[SHARED] * n_shared, *range(TASK_SPECIFIC, TASK_SPECIFIC + n_task_specific)]
        candidate_of_option = [0, *range(n_shared), *[n_shared] * n_task_specific]
        grid_indices = self._draw_candidate_variances()

        # The prior odds of a type are divided equally among its options.
        shared_log_odds = self.given.log_masses.log_odds(SHARED) - np.log(n_shared)
        task_log_odds = self.given.log_masses.log_odds(TASK_SPECIFIC) - np.log(n_tasks)
        exponentials = self.rng.standard_exponential((len(types), self.features.n_groups))
        noisy_log_odds = -np.log(exponentials)
        noisy_log_odds[1 : 1 + n_shared] += self.prior.by_group(shared_log_odds)
        noisy_log_odds[1 + n_shared :] += self.prior.by_group(task_log_odds)
        return _Options(
            np.array(types), np.array(candidate_of_option), grid_indices, noisy_log_odds
        )

    def _log_bayes_factors(self, variances: np.ndarray, start: int, stop: int) -> np.ndarray:
        """Give ln BF of each option, (options, groups), for the groups from ``start`` to ``stop``.

        ``variances`` holds the candidates v of every column, (candidates, D).
        """
        v = variances[:, self.features.column_range(start, stop)]
        shared = self._shared_message(start, stop)
        shared_u = v[:-1, None] * self.given.tasks.variances[:, None]
        by_option = [np.zeros_like(v[:1]), log_bayes_factor(*shared, shared_u).sum(1)]
        if self.prior.has_task_specific_effects:
            task_specific = self._task_specific_message(shared, start, stop)
            by_option.append(log_bayes_factor(*task_specific, self.prior.task_variance * v[-1]))
        return self.features.group_sums(np.concatenate(by_option), np.arange(start, stop))

    def scan(self) -> None:
        """Draw each group's effect type and variance in turn.

        Most groups stay as they are, and then leave the scores unchanged. So a window of groups is
        evaluated at once, and the scan jumps to the first group in it that changes.
        """
        n_groups = self.features.n_groups
        options = self._draw_options()
        variances = self.prior.grid.points[options.grid_indices[:, self.features.group_of_column]]
        current_choices = options.types.searchsorted(self.types)

        start = 0
        width = tuning.MIN_WINDOW
        while start < n_groups:
            stop = min(start + width, n_groups)
            log_bayes_factors = self._log_bayes_factors(variances, start, stop)
            choices = (log_bayes_factors + options.noisy_log_odds[:, start:stop]).argmax(0)
            changes = np.flatnonzero(choices != current_choices[start:stop])
            if len(changes):
                group = start + changes[0]
                choice = choices[changes[0]]
                grid_index = options.grid_indices[options.candidate_of_option[choice], group]
                self._assign(group, int(options.types[choice]), grid_index)
                stop = group + 1
            width = _next_width(width, n_groups_done=stop - start)
            start = stop

    def effects(self) -> Effects:
        """Give the current effects, in the unrotated tasks."""
        type_of_column = self.types[self.features.group_of_column]
        columns = np.flatnonzero(type_of_column)
        types = type_of_column[columns]
        tasks = np.arange(self.prior.n_tasks)[:, None]
        # The rotation leaves rounding errors where a task-specific effect must be exactly zero.
        acts = (types == SHARED) | (types == TASK_SPECIFIC + tasks)
        weights = np.where(acts, self.given.tasks.backward @ self.rotated_weights[:, columns], 0.0)
        return Effects(self.types, self.grid_indices, columns, weights)


def _next_width(width: int, n_groups_done: int) -> int:
    """Make the next window twice the scan's last advance, but let it narrow only gradually."""
    narrowest = (width + tuning.MIN_WINDOW) // 2
    return min(max(2 * n_groups_done, narrowest), tuning.MAX_WINDOW)


def draw_groups(rng: np.random.Generator, effects: Effects, given: Conditional) -> Effects:
    """Relocate a few effects, and then draw the effect of every group in turn."""
    scanner = _Scanner(rng, effects, given)
    scanner.relocate()
    scanner.scan()
    return scanner.effects()
