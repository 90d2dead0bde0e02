"""These moves change several groups at once, which the chains need among collinear features.

An *exchange* adds, drops or moves one effect while the weights of other effects adapt. A
*regrouping* swaps one shared effect for several task-specific effects, or the reverse. Both moves
involve only groups of one feature, so a group's index here is also its column.
"""

from typing import NamedTuple

import numpy as np

from ..conditionals.bayes_factors import log_bayes_factor
from ..conditionals.group_features import RotatedFeatures
from ..data.products import COLLINEAR_CORRELATION
from ..data.rows import row_slices
from . import tuning
from .effects import Block, Conditional, draw_block, max_block_size
from .random_draws import accepts, draw_index, draw_indices_by_row
from .state import OFF, SHARED, TASK_SPECIFIC, Effects

# This is the label of a feature that is in no cluster.
_NO_CLUSTER = -1


def _draw_new_grid_index(rng: np.random.Generator, effect_type: int, given: Conditional) -> int:
    """Draw the variance of an effect that has no group yet, from the prior of the first class."""
    log_masses = given.log_masses
    log_prior = log_masses.shared[0] if effect_type == SHARED else log_masses.task_specific
    return draw_index(rng, log_prior)[0]


def _log_prior_odds(
    effect_type: int, grid_index: int, groups: np.ndarray | slice, given: Conditional
) -> np.ndarray:
    """Give the log prior odds that each of these groups has this effect, against being off.

    The odds are divided by the probability that ``_draw_new_grid_index`` proposes the variance.
    """
    log_masses = given.log_masses
    log_odds = log_masses.log_odds(effect_type)
    if effect_type == SHARED:
        log_odds = log_odds + log_masses.shared[:, grid_index] - log_masses.shared[0, grid_index]
    else:
        log_odds = log_odds - np.log(given.prior.n_tasks)
    return given.prior.by_group(log_odds, groups)


# --- The exchange ---


class _ExchangeChoice(NamedTuple):
    """This says which effect an exchange will place."""

    effect_type: int
    n_staying: int  # the number of effects of that type in the window that stay where they are
    set_aside: int | None  # the group whose effect is removed first, or None to place a new effect


def _draw_window(rng: np.random.Generator, n_groups: int) -> slice:
    """Draw a range of consecutive groups, so that those at the two ends are covered as often."""
    width = min(n_groups, tuning.MAX_WINDOW)
    start = int(np.clip(rng.integers(-width, n_groups + 1), 0, n_groups - width))
    return slice(start, start + width)


def _choose_exchange(
    rng: np.random.Generator, effects: Effects, window: slice
) -> _ExchangeChoice | None:
    """Set aside one effect or none of each type, and then choose a type by the effects that stay.

    Of a type's n effects in the window, each is set aside with probability 1/(n + 1), and none is
    with that probability too. The result is None if no effect stays, as none could then adapt.
    """
    types = effects.types[window]
    counts = np.bincount(types, minlength=TASK_SPECIFIC)
    rank_set_aside = rng.integers(counts + 1)
    has_one_aside = rank_set_aside < counts
    n_staying = np.where(has_one_aside, counts - 1, counts)
    n_staying[OFF] = 0
    if not n_staying.any():
        return None

    staying_effect = rng.integers(n_staying.sum())
    effect_type = int(np.searchsorted(n_staying.cumsum(), staying_effect, side="right"))
    set_aside = None
    if has_one_aside[effect_type]:
        set_aside = window.start + np.flatnonzero(types == effect_type)[rank_set_aside[effect_type]]
    return _ExchangeChoice(effect_type, n_staying[effect_type], set_aside)


def _positions_in_window(
    effects: Effects, effect_type: int, window: slice, given: Conditional
) -> np.ndarray:
    """Find the positions in ``effects.columns`` of the window's effects of this type."""
    positions = given.positions_of_type(effects, effect_type)
    columns = effects.columns[positions]
    return positions[(window.start <= columns) & (columns < window.stop)]


def _log_bayes_factors_beside(
    block: Block, features: RotatedFeatures, window: slice, v: float
) -> np.ndarray:
    """Give ln BF of one more effect of the block's type, at each feature j of the window.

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
    """Add, drop or move one effect in a random window, while the others of its type there adapt.

    One effect or none is set aside. That effect, or a new one, is then put on one of the window's
    groups that are off, or on none. The weights of the effects of its type in the window are
    integrated out of this choice, and are drawn afterwards.
    """
    n_single_features = int(np.count_nonzero(given.features.group_sizes == 1))
    window = _draw_window(rng, n_single_features)
    choice = _choose_exchange(rng, effects, window)
    if choice is None or choice.n_staying >= max_block_size(given):
        return effects

    effect_type = choice.effect_type
    if choice.set_aside is None:
        grid_index = _draw_new_grid_index(rng, effect_type, given)
    else:
        grid_index = effects.grid_indices[choice.set_aside]
        effects = effects.switched_off(choice.set_aside)

    positions = _positions_in_window(effects, effect_type, window, given)
    block = Block.of(effects, effect_type, positions, given)
    variance = given.prior.grid.points[grid_index]
    log_odds = _log_bayes_factors_beside(block, given.features, window, variance)
    log_odds += _log_prior_odds(effect_type, grid_index, window, given)
    # A state with n effects of this type leads to these staying effects with probability 1/(n + 1).
    # So each state is weighed by its posterior divided by its n + 1.
    log_odds += np.log((choice.n_staying + 1) / (choice.n_staying + 2))
    log_odds = np.where(effects.types[window] == OFF, log_odds, -np.inf)

    # The last option, whose log odds are zero, is to place no effect.
    offset, _ = draw_index(rng, np.append(log_odds, 0))
    if offset < len(log_odds):
        effects = effects.switched_on(window.start + offset, effect_type, grid_index)
    positions = _positions_in_window(effects, effect_type, window, given)
    return draw_block(rng, effects, effect_type, positions, given)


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


class _TaskEffect(NamedTuple):
    """This is a task-specific effect within a cluster."""

    member: int  # the position of its feature in the cluster
    grid_index: int
    weight: float


def _draw_occupied_cluster(
    rng: np.random.Generator, effects: Effects, clusters: np.ndarray
) -> np.ndarray | None:
    """Draw one of the clusters that hold an effect, and list its groups."""
    is_active = effects.types[: len(clusters)] != OFF
    labels = np.unique(clusters[is_active & (clusters != _NO_CLUSTER)])
    if not len(labels):
        return None
    return np.flatnonzero(clusters == labels[rng.integers(len(labels))])


def _task_effects_in(effects: Effects, cluster: np.ndarray) -> dict[int, _TaskEffect]:
    """Collect a cluster's task-specific effects by task. A task with several keeps its last."""
    by_task = {}
    for member in np.flatnonzero(effects.types[cluster] >= TASK_SPECIFIC).tolist():
        group = cluster[member]
        task = int(effects.types[group]) - TASK_SPECIFIC
        weight = effects.weights[task, effects.columns == group].item()
        by_task[task] = _TaskEffect(member, effects.grid_indices[group], weight)
    return by_task


def _weigh_task_effects(
    rng: np.random.Generator,
    cluster: np.ndarray,
    scores: np.ndarray,
    current: dict[int, _TaskEffect],
    given: Conditional,
) -> tuple[dict[int, _TaskEffect], float]:
    """Propose at most one effect in the cluster for each task, and give ln Z for the proposal.

    Each task in turn gets an effect on one free feature, or no effect, in proportion to the
    posterior odds given the earlier tasks' effects. Z is the product of the totals of those odds.
    It is the importance weight of the proposal, against the cluster being empty.

    If the cluster has ``current`` effects, they take the place of the draws, and Z is their weight.
    ``scores`` are those with the cluster empty.
    """
    prior = given.prior
    features = given.features.matrix[cluster]
    rotation = given.tasks.forward
    log_prior_odds = prior.by_group(given.log_masses.log_odds(TASK_SPECIFIC), cluster)
    log_prior_odds -= np.log(prior.n_tasks)

    grid_indices = draw_indices_by_row(
        rng, given.log_masses.task_specific[None], rows=np.zeros(prior.n_tasks, int)
    )
    for task, effect in current.items():
        grid_indices[task] = effect.grid_index
    u = (prior.grid.points[grid_indices] * prior.task_variance)[:, None]
    s = 1 / (1 / u + given.task_specific_information.eigenvalues[:, cluster])
    log_occam_factors = np.log(s / u) / 2

    by_task = dict(current)
    log_z = 0.0
    log_odds = np.zeros(len(cluster) + 1)  # The last option is to have no effect.
    for task in range(prior.n_tasks):
        h = features @ (rotation[:, task] @ scores)
        log_odds[:-1] = log_prior_odds + log_occam_factors[task] + h**2 * s[task] / 2
        member, log_total = draw_index(rng, log_odds)
        log_z += log_total
        if not current and member < len(cluster):
            variance = s[task, member]
            weight = rng.normal(h[member] * variance, variance**0.5)
            by_task[task] = _TaskEffect(member, grid_indices[task], weight)
        if task in by_task:
            effect = by_task[task]
            fits = np.outer(effect.weight * rotation[:, task], features[effect.member])
            scores = scores - given.precisions * fits
            log_prior_odds[effect.member] = -np.inf
    return by_task, log_z


def _weigh_shared_effect(
    rng: np.random.Generator,
    cluster: np.ndarray,
    scores: np.ndarray,
    grid_index: int,
    given: Conditional,
) -> tuple[int, float]:
    """Propose a group for one shared effect, and give its log odds summed over the cluster."""
    h = scores @ given.features.matrix[cluster].T
    c = given.shared_information.eigenvalues[:, cluster]
    u = given.prior.grid.points[grid_index] * np.asarray(given.tasks.variances)[:, None]
    log_odds = log_bayes_factor(h, c, u).sum(0)
    log_odds += _log_prior_odds(SHARED, grid_index, cluster, given)
    member, log_z = draw_index(rng, log_odds)
    return cluster[member], log_z


def regroup(
    rng: np.random.Generator, effects: Effects, clusters: np.ndarray, given: Conditional
) -> Effects:
    """Propose to swap one shared effect for task-specific effects in its cluster, or the reverse.

    The move applies to a cluster that holds either a single shared effect, or only task-specific
    effects on different tasks. It is accepted by the ratio of the two sides' importance weights.
    """
    cluster = _draw_occupied_cluster(rng, effects, clusters)
    if cluster is None:
        return effects
    active_groups = cluster[effects.types[cluster] != OFF]
    current = _task_effects_in(effects, cluster)
    is_shared = effects.types[active_groups].tolist() == [SHARED]
    if not is_shared and len(current) < len(active_groups):
        return effects

    emptied = effects
    for group in active_groups:
        emptied = emptied.switched_off(group)
    scores = given.scores(emptied)
    by_task, task_specific_log_z = _weigh_task_effects(rng, cluster, scores, current, given)
    if is_shared:
        grid_index = effects.grid_indices[active_groups[0]]
    else:
        grid_index = _draw_new_grid_index(rng, SHARED, given)
    shared_group, shared_log_z = _weigh_shared_effect(rng, cluster, scores, grid_index, given)

    if is_shared:
        if not by_task or not accepts(rng, task_specific_log_z - shared_log_z):
            return effects
        return _with_task_effects(emptied, cluster, by_task)
    if not accepts(rng, shared_log_z - task_specific_log_z):
        return effects
    merged = emptied.switched_on(shared_group, SHARED, grid_index)
    last_position = np.array([len(merged.columns) - 1])
    return draw_block(rng, merged, SHARED, last_position, given)


def _with_task_effects(
    effects: Effects, cluster: np.ndarray, by_task: dict[int, _TaskEffect]
) -> Effects:
    """Add these task-specific effects of a cluster, with their weights."""
    for task, effect in by_task.items():
        group = cluster[effect.member]
        effects = effects.switched_on(group, TASK_SPECIFIC + task, effect.grid_index)
        effects.weights[task, -1] = effect.weight
    return effects
