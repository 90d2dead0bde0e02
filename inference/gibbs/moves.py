"""These moves change several groups at once, which the chains need among collinear features.

An *exchange* adds, drops or moves one effect, or one task's part in an effect, while the weights of
other effects adapt. A *regrouping* splits a task-specific effect between two collinear features, or
merges two such effects. Both moves involve only groups of one feature, so a group's index here is
also its column.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import log_expit

from ..conditionals.bayes_factors import log_bayes_factor
from ..conditionals.group_features import RotatedFeatures
from ..data.products import COLLINEAR_CORRELATION
from ..data.rows import row_slices
from . import tuning
from .effects import Block, Conditional, draw_block, draw_variances, max_block_size
from .random_draws import draw_index
from .state import OFF, SHARED, TASK_SPECIFIC, Effects

# This is the label of a feature that is in no cluster.
_NO_CLUSTER = -1


# --- The exchange ---


class _ExchangeChoice(NamedTuple):
    """This says what an exchange will place: a shared effect, or one task's part in an effect.

    The window's *holders* are its groups that have a shared effect, or in whose effect that task
    takes part.
    """

    task: int | None  # None for a shared effect
    staying: np.ndarray  # the holders that stay as they are
    set_aside: int | None  # the holder that is removed first, if any


def _draw_window(rng: np.random.Generator, n_groups: int) -> slice:
    """Draw a range of consecutive groups, so that those at the two ends are covered as often."""
    width = min(n_groups, tuning.MAX_WINDOW)
    start = int(np.clip(rng.integers(-width, n_groups + 1), 0, n_groups - width))
    return slice(start, start + width)


def _choose_exchange(
    rng: np.random.Generator, effects: Effects, window: slice, given: Conditional
) -> _ExchangeChoice | None:
    """Set aside one holder or none of each kind, and then choose a kind by the holders that stay.

    The kinds are each task, and last the shared effects. Of a kind's n holders, each is set aside
    with probability 1/(n + 1), and none is with that probability too. The result is None if no
    holder stays, as none could then adapt.
    """
    holds = np.vstack([given.task_sets(effects)[window].T, effects.types[window] == SHARED])
    counts = holds.sum(1)
    rank_set_aside = rng.integers(counts + 1)
    has_one_aside = rank_set_aside < counts
    n_staying = np.where(has_one_aside, counts - 1, counts)
    if not n_staying.any():
        return None

    kind = int(np.searchsorted(n_staying.cumsum(), rng.integers(n_staying.sum()), side="right"))
    task = kind if kind < given.prior.n_tasks else None
    holders = window.start + np.flatnonzero(holds[kind])
    if not has_one_aside[kind]:
        return _ExchangeChoice(task, holders, set_aside=None)
    set_aside = holders[rank_set_aside[kind]]
    return _ExchangeChoice(task, holders[holders != set_aside], set_aside)


def _set_aside(effects: Effects, group: int, task: int | None) -> Effects:
    """Remove a group's shared effect, or one task's part in its task-specific effect."""
    if task is None:
        return effects.switched_off(group)
    weights = effects.weights_of(group)
    weights[task] = 0
    return effects.with_task_weights(group, effects.grid_indices[group], weights)


def _log_prior_odds(
    effects: Effects, task: int | None, grid_index: int, window: slice, given: Conditional
) -> np.ndarray:
    """Give the log prior odds that each group of the window becomes a holder, against staying.

    A group that is off would get the variance at ``grid_index``. Its odds are divided by the
    probability of that variance under the prior of the first class, from which it is proposed.
    """
    log_masses = given.log_masses
    types = effects.types[window]
    if task is None:
        by_class = log_masses.log_odds(SHARED) + log_masses.shared[:, grid_index]
        log_odds = given.prior.by_group(by_class, window) - log_masses.shared[0, grid_index]
        return np.where(types == OFF, log_odds, -np.inf)

    alone = log_masses.log_odds(TASK_SPECIFIC) + given.set_prior.log_masses[1]
    log_odds = np.where(types == OFF, given.prior.by_group(alone, window), -np.inf)
    takes_part = given.task_sets(effects)[window]
    can_join = (types == TASK_SPECIFIC) & ~takes_part[:, task]
    log_odds[can_join] = given.set_prior.log_odds_of_joining(takes_part[can_join].sum(1))
    return log_odds


def _log_bayes_factors_beside(
    block: Block, features: RotatedFeatures, window: slice, v: np.ndarray
) -> np.ndarray:
    """Give ln BF of adding each feature j of the window to the block, with its variance v_j.

    The weights of the block B are integrated out. If S is their posterior covariance, then

        h = h_j − C_jB S h_B        c = C_jj − C_jB S C_Bj
    """
    candidates = features.matrix[window]
    cross_information = block.cross_information(candidates)
    regression = block.solve(cross_information)
    block_h = block.prior_std * (block.scores @ block.features.T)
    h = block.scores @ candidates.T - np.einsum("kb,kbj->kj", block_h, regression)
    c = block.precisions @ features.squares[window].T
    c -= np.einsum("kbj,kbj->kj", cross_information, regression)
    return log_bayes_factor(h, c.clip(0), v * block.task_variances[:, None]).sum(0)


def exchange(rng: np.random.Generator, effects: Effects, given: Conditional) -> Effects:
    """Add, drop or move one holder in a random window, while the other holders there adapt.

    One holder or none is set aside. Then one group of the window becomes a holder, or none does.
    The holders' weights are integrated out of this choice, and are drawn afterwards.
    """
    n_single_features = int(np.count_nonzero(given.features.group_sizes == 1))
    window = _draw_window(rng, n_single_features)
    choice = _choose_exchange(rng, effects, window, given)
    if choice is None or len(choice.staying) >= max_block_size(given):
        return effects

    # A group that is off would get the variance of the effect that was removed, or else a new one.
    task = choice.task
    log_prior = given.log_masses.shared[0] if task is None else given.log_masses.task_specific
    grid_index, _ = draw_index(rng, log_prior)
    if choice.set_aside is not None:
        old_grid_index = effects.grid_indices[choice.set_aside]
        effects = _set_aside(effects, choice.set_aside, task)
        if effects.types[choice.set_aside] == OFF:
            grid_index = old_grid_index
    grid_indices = np.where(effects.types == OFF, grid_index, effects.grid_indices)

    holders = choice.staying
    block = Block.of(effects, task, np.flatnonzero(np.isin(effects.columns, holders)), given)
    variances = given.prior.grid.points[grid_indices[window]]
    log_odds = _log_bayes_factors_beside(block, given.features, window, variances)
    log_odds += _log_prior_odds(effects, task, grid_index, window, given)
    # A state with n holders leads to these staying holders with probability 1/(n + 1). So each
    # state is weighed by its posterior divided by its n + 1.
    log_odds += np.log((len(holders) + 1) / (len(holders) + 2))

    # The last option, whose log odds are zero, is to add no holder.
    offset, _ = draw_index(rng, np.append(log_odds, 0))
    if offset < len(log_odds):
        group = window.start + offset
        effect_type = SHARED if task is None else TASK_SPECIFIC
        weights = effects.weights_of(group)
        effects = effects.with_effect(group, effect_type, grid_indices[group], weights)
        holders = np.append(holders, group)
    return draw_block(rng, effects, task, np.flatnonzero(np.isin(effects.columns, holders)), given)


# --- The regrouping ---


def collinear_clusters(features: RotatedFeatures) -> np.ndarray:
    """Label each group of one feature with its cluster, or with −1 if it is in none.

    Each feature in turn, unless it has a cluster already, starts one with the unclustered features
    that are collinear with it. A cluster has two features or more, and is labelled by its founder.
    """
    groups = np.flatnonzero(features.group_sizes == 1)
    clusters = np.full(len(groups), _NO_CLUSTER)
    for rows in row_slices(len(groups), len(groups)):
        collinear_pairs = features.correlations(groups[rows], groups) > COLLINEAR_CORRELATION
        for group, is_collinear in zip(groups[rows], collinear_pairs, strict=True):
            if clusters[group] != _NO_CLUSTER:
                continue
            is_member = is_collinear & (clusters == _NO_CLUSTER)
            if is_member.sum() > 1:
                clusters[is_member] = group
    return clusters


class _Split(NamedTuple):
    """This is one way to split an effect: some of its tasks move to a partner."""

    partner: int  # its position among the free groups of the cluster
    moves: np.ndarray  # whether each task moves, (P,)


class _Splitter:
    """This proposes and weighs the splits of a task-specific effect, which is called the anchor.

    A task that moves takes its weight along, with the sign of the two features' correlation. So
    the fitted values change by that weight times the difference d of the two features.
    """

    def __init__(self, merged: Effects, anchor: int, free: np.ndarray, given: Conditional):
        self.given = given
        self.weights = merged.weights_of(anchor)
        self.log_prior_odds = given.prior.by_group(given.log_masses.log_odds(TASK_SPECIFIC), free)

        features = given.features.matrix
        self.signs = np.where(features[free] @ features[anchor] < 0, -1.0, 1.0)
        differences = self.signs[:, None] * features[free] - features[anchor]
        # This is the likelihood message to a weight on d, (free groups, rotated tasks).
        self.h = differences @ given.scores(merged).T
        self.c = differences**2 @ given.precisions.T

        # Each task's log odds of moving are its gain in log-likelihood if it moves alone.
        rotation = given.tasks.forward
        gains = self.h @ rotation * self.weights - self.c @ rotation**2 * self.weights**2 / 2
        self.log_odds_of_moving = np.where(self.weights != 0, gains, -np.inf)
        log_totals = self.log_prior_odds + np.logaddexp(0, self.log_odds_of_moving).sum(1)
        self.log_partner_probabilities = log_totals - np.logaddexp.reduce(log_totals)

    def propose(self, rng: np.random.Generator) -> _Split:
        """Draw a partner, and then whether each task moves to it."""
        partner, _ = draw_index(rng, self.log_partner_probabilities)
        moves = rng.logistic(size=len(self.weights)) < self.log_odds_of_moving[partner]
        return _Split(partner, moves)

    def _log_prior_density(self, weights: np.ndarray) -> float:
        """Give ln p(task set, weights) with v summed out, but for a constant for each weight."""
        size = np.count_nonzero(weights)
        v = self.given.prior.task_specific_variances
        by_variance = self.given.log_masses.task_specific
        by_variance = by_variance - (size * np.log(v) + weights @ weights / v) / 2
        return self.given.set_prior.log_masses[size] + np.logaddexp.reduce(by_variance)

    def log_importance_weight(self, split: _Split) -> float:
        """Give the log of a split's posterior odds against the merger, over its proposal's mass.

        It is −∞ if the split leaves either feature without a task.
        """
        partner = split.partner
        moved = np.where(split.moves, self.weights, 0)
        rotated = self.given.tasks.forward @ moved
        log_likelihood_ratio = self.h[partner] @ rotated - self.c[partner] @ rotated**2 / 2

        log_prior_ratio = self.log_prior_odds[partner] - self._log_prior_density(self.weights)
        log_prior_ratio += self._log_prior_density(moved)
        log_prior_ratio += self._log_prior_density(self.weights - moved)

        log_odds = self.log_odds_of_moving[partner]
        log_proposal = log_expit(np.where(split.moves, log_odds, -log_odds)).sum()
        log_proposal += self.log_partner_probabilities[partner]
        return log_likelihood_ratio + log_prior_ratio - log_proposal


def _draw_occupied_cluster(
    rng: np.random.Generator, effects: Effects, clusters: np.ndarray
) -> np.ndarray | None:
    """Draw one of the clusters that hold a task-specific effect, and list its groups."""
    is_task_specific = effects.types[: len(clusters)] == TASK_SPECIFIC
    labels = np.unique(clusters[is_task_specific & (clusters != _NO_CLUSTER)])
    if not len(labels):
        return None
    return np.flatnonzero(clusters == labels[rng.integers(len(labels))])


def regroup(
    rng: np.random.Generator, effects: Effects, clusters: np.ndarray, given: Conditional
) -> Effects:
    """Split a task-specific effect between two collinear features, or merge two such effects.

    Two of a cluster's effects are drawn with replacement, as the anchor and its partner. If they
    differ, and share no task, they are merged on the anchor. The move then chooses between that
    merger and a few splits of it, by their importance weights. A current split is one of those.
    """
    cluster = _draw_occupied_cluster(rng, effects, clusters)
    if cluster is None:
        return effects
    anchor, partner = rng.choice(cluster[effects.types[cluster] == TASK_SPECIFIC], size=2)
    grid_index = effects.grid_indices[anchor]
    merged = effects
    if partner != anchor:
        anchor_weights = effects.weights_of(anchor)
        partner_weights = effects.weights_of(partner)
        if (anchor_weights * partner_weights).any():
            return effects
        sign = -1 if given.features.matrix[partner] @ given.features.matrix[anchor] < 0 else 1
        merged_weights = anchor_weights + sign * partner_weights
        merged = effects.switched_off(partner).with_task_weights(anchor, grid_index, merged_weights)

    free = cluster[merged.types[cluster] == OFF]
    if not len(free):
        return effects
    splitter = _Splitter(merged, anchor, free, given)
    splits = [splitter.propose(rng) for _ in range(tuning.N_SPLIT_CANDIDATES)]
    if partner != anchor:
        splits[0] = _Split(int(free.searchsorted(partner)), moves=partner_weights != 0)

    # A cluster with n effects leads to this anchor and partner with probability 1/n².
    n_effects = np.count_nonzero(merged.types[cluster] == TASK_SPECIFIC)
    log_odds = np.array([splitter.log_importance_weight(split) for split in splits])
    log_odds += 2 * np.log(n_effects / (n_effects + 1)) - np.log(len(splits))

    # The last option, whose log odds are zero, is the merger.
    option, _ = draw_index(rng, np.append(log_odds, 0))
    regrouped = merged
    if option < len(splits):
        split = splits[option]
        moved = np.where(split.moves, splitter.weights, 0)
        signed = splitter.signs[split.partner] * moved
        regrouped = regrouped.with_task_weights(anchor, grid_index, splitter.weights - moved)
        regrouped = regrouped.with_task_weights(free[split.partner], grid_index, signed)
    # The variances were summed out of the choice, so they must be drawn again.
    return draw_variances(rng, regrouped, given)
