"""This module draws the effect of one group at a time, given the effects of all the other groups.

The group's weights are integrated out while its effect type and variance are drawn. To be off or
shared has an exact Bayes factor, which is cheap for many groups at once. A task-specific effect
needs a Metropolis–Hastings step for the one group, which is called a *trial*.

Trials are costly, so they go mostly to the groups whose type is in doubt. A group gets one with the
probability γ if it has such an effect, and β if it has not. The trial's ratio allows for both, so
the scan is exact for any β and γ that depend only on the other groups.
"""

from typing import NamedTuple

import numpy as np

from ..conditionals.bayes_factors import log_bayes_factor
from ..conditionals.task_specific import TaskMessages, log_bayes_factors_without_links
from . import tuning
from .editable import EditableEffects, Message
from .random_draws import draw_indices_by_row, draw_many_indices
from .state import OFF, SHARED, TASK_SPECIFIC
from .task_effect import switch_type

# A group's *options* are to be off, and then a shared effect at each of its candidate variances.
_OFF_OPTION = 0
_FIRST_SHARED_OPTION = 1


class _Trials(NamedTuple):
    """This says which groups of a window get a trial."""

    is_tried: np.ndarray
    # ln(γ·P(task-specific)/βZ), where Z sums the options' prior probabilities times their BF.
    log_prior_ratios: np.ndarray


class _Scanner:
    """This holds the random numbers that decide the groups' choices in one scan."""

    def __init__(self, rng: np.random.Generator, effects: EditableEffects):
        self.rng = rng
        self.effects = effects
        self.given = effects.given
        self.prior = effects.given.prior
        self.features = effects.given.features

        n_shared = tuning.N_SHARED_CANDIDATES
        n_groups = self.features.n_groups
        self.shared_candidates, self.task_specific_candidates = self._draw_candidate_variances()
        self.log_type_masses = self.prior.by_group(self.given.log_masses.types.T)  # (3, Q)
        # The prior probability of a shared effect is divided equally among its candidates.
        self.log_option_masses = self.log_type_masses[[OFF] + [SHARED] * n_shared]
        self.log_option_masses[_FIRST_SHARED_OPTION:] -= np.log(n_shared)
        # Once this noise is added to the log posterior masses, the largest sum is a draw.
        self.gumbel_noise = -np.log(rng.standard_exponential(self.log_option_masses.shape))
        self.log_trial_uniforms = -rng.standard_exponential(n_groups)

    def _draw_candidate_variances(self) -> tuple[np.ndarray, np.ndarray]:
        """Draw grid indices from the prior: (candidates, Q) shared, and (Q,) task-specific.

        An active group's current variance replaces its first candidate. That makes a choice among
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

        types = self.effects.types
        current = self.effects.grid_indices
        shared[0] = np.where(types == SHARED, current, shared[0])
        return shared, np.where(types == TASK_SPECIFIC, current, task_specific)

    def _log_posterior_masses(self, message: Message, start: int, stop: int) -> np.ndarray:
        """Give ln(prior probability × BF) of each option in a window, (options, groups)."""
        groups = self.features.group_of_column[self.features.column_range(start, stop)]
        u = self.given.shared_variances(self.shared_candidates[:, None, groups])
        by_column = log_bayes_factor(*message, u).sum(1)
        by_group = self.features.group_sums(by_column, np.arange(start, stop))
        log_masses = self.log_option_masses[:, start:stop].copy()
        log_masses[_FIRST_SHARED_OPTION:] += by_group
        return log_masses

    def _rough_log_masses(self, message: Message, start: int, stop: int) -> np.ndarray:
        """Give ln(prior probability × BF) of a task-specific effect, if no tasks were linked."""
        groups = np.arange(start, stop)
        sizes = self.features.group_sizes[start:stop]
        set_prior = self.given.set_prior
        # The weights are measured in units of their prior standard deviation, so that v is 1.
        v = self.prior.task_specific_variances[self.task_specific_candidates[groups]].repeat(sizes)
        h = self.given.information.to_columns(message.h, groups) * np.sqrt(v)
        c = self.given.information.variances_to_columns(message.c, groups) * v
        messages = TaskMessages.from_rotated(h, c, self.effects.rotation, sizes)
        by_rate = log_bayes_factors_without_links(messages, set_prior.rates, np.ones(1))[:, 0]
        log_bayes_factors = np.logaddexp.reduce(set_prior.log_proportions[:, None] + by_rate)
        return self.log_type_masses[TASK_SPECIFIC, start:stop] + log_bayes_factors

    def _trials(self, message: Message, log_masses: np.ndarray, start: int, stop: int) -> _Trials:
        """Choose the groups of a window that get a trial.

        β is the rough odds of a task-specific effect against the options, and γ is its inverse,
        each up to 1. Links between the tasks can make those odds far out if the effect is strong.
        So γ has a floor, and so has β unless the group is likely to have no effect at all.
        """
        if not self.prior.has_task_specific_effects:
            return _Trials(np.zeros(stop - start, bool), np.full(stop - start, -np.inf))
        rough = self._rough_log_masses(message, start, stop)
        log_total = np.logaddexp.reduce(log_masses)
        log_floor = np.log(tuning.MIN_TRIAL_PROBABILITY)
        log_beta = np.clip(rough - log_total, np.minimum(rough, log_floor), 0)
        log_gamma = np.clip(log_total - rough, log_floor, 0)

        is_task_specific = self.effects.types[start:stop] == TASK_SPECIFIC
        log_probabilities = np.where(is_task_specific, log_gamma, log_beta)
        log_prior = self.log_type_masses[TASK_SPECIFIC, start:stop]
        return _Trials(
            is_tried=self.log_trial_uniforms[start:stop] < log_probabilities,
            log_prior_ratios=log_gamma + log_prior - log_beta - log_total,
        )

    def _try_task_specific(self, group: int, log_prior_ratio: float) -> bool:
        """Make a group's trial, and tell whether it has a task-specific effect afterwards.

        If it has, its weights are drawn, and then the part that each task takes.
        """
        grid_index = self.task_specific_candidates[group]
        v = self.prior.task_specific_variances[grid_index]
        set_prior = self.given.set_prior
        likelihood = self.effects.likelihood(group)
        takes_part = self.effects.takes_part[group]
        posterior = switch_type(self.rng, likelihood, takes_part, v, set_prior, log_prior_ratio)
        if posterior is None:
            return False
        weights = likelihood.draw_each_task(self.rng, posterior.draw(self.rng), v, set_prior)
        self.effects.set_task_specific(group, grid_index, weights)
        return True

    def _take_option(self, group: int, option: int) -> None:
        """Switch a group off, or give it a shared effect at one of its candidate variances."""
        if option == _OFF_OPTION:
            self.effects.switch_off(group)
        else:
            grid_index = self.shared_candidates[option - _FIRST_SHARED_OPTION, group]
            self.effects.draw_shared(self.rng, group, grid_index)

    def advance(self, start: int, stop: int) -> int:
        """Draw a window's groups up to the first that changes, and give the group after it.

        The groups before that one stay as they are, and so leave the scores unchanged.
        """
        message = self.effects.message(start, stop)
        log_masses = self._log_posterior_masses(message, start, stop)
        options = (log_masses + self.gumbel_noise[:, start:stop]).argmax(0)
        types = self.effects.types[start:stop]
        current_options = np.where(types == OFF, _OFF_OPTION, _FIRST_SHARED_OPTION)
        # A task-specific effect can take an option only after a trial.
        takes_new_option = (options != current_options) & (types != TASK_SPECIFIC)
        trials = self._trials(message, log_masses, start, stop)
        for offset in np.flatnonzero(trials.is_tried | takes_new_option).tolist():
            group = start + offset
            was_task_specific = types[offset] == TASK_SPECIFIC
            log_prior_ratio = trials.log_prior_ratios[offset]
            if trials.is_tried[offset] and self._try_task_specific(group, log_prior_ratio):
                return group + 1
            if takes_new_option[offset] or was_task_specific:
                self._take_option(group, options[offset])
                return group + 1
        return stop


def _next_width(width: int, n_groups_done: int) -> int:
    """Make the next window twice the scan's last advance, but let it narrow only gradually."""
    narrowest = (width + tuning.MIN_WINDOW) // 2
    return min(max(2 * n_groups_done, narrowest), tuning.MAX_WINDOW)


def scan(rng: np.random.Generator, effects: EditableEffects) -> None:
    """Draw the effect of every group in turn, evaluating a window of groups at once."""
    scanner = _Scanner(rng, effects)
    n_groups = effects.features.n_groups
    start = 0
    width = tuning.MIN_WINDOW
    while start < n_groups:
        stop = scanner.advance(start, min(start + width, n_groups))
        width = _next_width(width, n_groups_done=stop - start)
        start = stop
