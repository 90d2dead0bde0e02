"""This module moves whole effects to other groups, so that they jump between correlated features.

An effect keeps its type, its variance and its task set. Its weights are integrated out of the
choice of its new group, and are drawn afterwards.
"""

import numpy as np

from ..conditionals.bayes_factors import log_bayes_factor
from . import tuning
from .editable import EditableEffects
from .random_draws import accepts, draw_index
from .state import OFF, SHARED, TASK_SPECIFIC


def relocate(rng: np.random.Generator, effects: EditableEffects) -> None:
    """Remove a few effects in turn, and put each back on one of the groups that are off."""
    active_groups = rng.permutation(np.flatnonzero(effects.types))
    if len(active_groups) == effects.features.n_groups:
        return
    for group in active_groups[: tuning.MAX_RELOCATIONS].tolist():
        if effects.types[group] == SHARED:
            _relocate_shared(rng, effects, group)
        else:
            _relocate_task_specific(rng, effects, group)


def _draw_free_group(
    rng: np.random.Generator, effects: EditableEffects, log_odds: np.ndarray
) -> int:
    """Draw one of the groups that are off, in proportion to its odds."""
    return draw_index(rng, np.where(effects.types == OFF, log_odds, -np.inf))[0]


def _relocate_shared(rng: np.random.Generator, effects: EditableEffects, old_group: int) -> None:
    """Draw the group of a shared effect from its conditional posterior."""
    given = effects.given
    n_groups = given.features.n_groups
    grid_index = int(effects.grid_indices[old_group])
    effects.switch_off(old_group)

    by_weight = log_bayes_factor(*effects.message(0, n_groups), given.shared_variances(grid_index))
    log_bayes_factors = given.features.group_sums(by_weight.sum(0), np.arange(n_groups))
    log_prior_odds = given.log_masses.log_odds(SHARED) + given.log_masses.shared[:, grid_index]
    log_odds = log_bayes_factors + given.prior.by_group(log_prior_odds)
    effects.draw_shared(rng, _draw_free_group(rng, effects, log_odds), grid_index)


def _approximate_log_bayes_factors(
    effects: EditableEffects, takes_part: np.ndarray, v: float
) -> np.ndarray:
    """Approximate ln BF of an effect on this task set, for each group that is off.

    The set's tasks are rotated onto the eigenvectors of their mean information, which leaves their
    prior as it is, and are then taken to be independent. That is exact without a background.
    """
    given = effects.given
    features = given.features
    rotation = effects.rotation[:, takes_part]
    _, eigenvectors = np.linalg.eigh(rotation.T * given.precisions.sum(1) @ rotation)
    rotation = rotation @ eigenvectors
    h = rotation.T @ effects.scores @ features.matrix.T
    c = rotation.T**2 @ given.precisions @ features.squares.T
    by_column = log_bayes_factor(h, c, np.array(v)).sum(0)
    return features.group_sums(by_column, np.arange(features.n_groups))


def _relocate_task_specific(
    rng: np.random.Generator, effects: EditableEffects, old_group: int
) -> None:
    """Propose a group by approximate Bayes factors, and accept it according to the exact ones."""
    given = effects.given
    grid_index = int(effects.grid_indices[old_group])
    v = given.prior.task_specific_variances[grid_index]
    takes_part = effects.takes_part[old_group].copy()
    effects.switch_off(old_group)

    approximate = _approximate_log_bayes_factors(effects, takes_part, v)
    log_prior_odds = given.prior.by_group(given.log_masses.log_odds(TASK_SPECIFIC))
    new_group = _draw_free_group(rng, effects, approximate + log_prior_odds)

    group = old_group
    posterior = effects.likelihood(old_group).posterior(takes_part, v)
    if new_group != old_group:
        proposed = effects.likelihood(new_group).posterior(takes_part, v)
        log_ratio = proposed.log_bayes_factor - approximate[new_group]
        log_ratio -= posterior.log_bayes_factor - approximate[old_group]
        if accepts(rng, log_ratio):
            group = new_group
            posterior = proposed
    effects.set_task_specific(group, grid_index, posterior.draw(rng))
