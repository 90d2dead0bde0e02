"""What the single effects and their background say of each weight, group and set."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import ndtr

from ..conditionals.group_features import Features
from ..data.problem import Problem
from ..data.products import DUPLICATE_CORRELATION
from ..posterior.credible_sets import LEAST_PURITY
from ..posterior.fit import NestedSets
from ..posterior.weights import Rows
from .single_effects import Effect, SingleEffects, expectations

_WHOLE = 0.9999
"""Of an effect's probability. No set is listed that holds more."""


class Marginals(NamedTuple):
    """Of the standardised weights, P×D, and of the groups, in solver order."""

    mean: np.ndarray
    second: np.ndarray
    lfsr: np.ndarray
    pip: np.ndarray  # (Q,)


def _given_action(
    acts: np.ndarray, mean: np.ndarray, second: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance of a weight, if an effect acts on it."""
    mean, second = np.array([mean, second]) / np.maximum(acts, 1e-300)
    return mean, np.maximum(second - mean**2, 0)


def _z_scores(mean: np.ndarray, variance: np.ndarray, within: Rows) -> np.ndarray:
    return mean @ within.T / np.sqrt(variance @ (within**2).T + 1e-300)


def _all_effects(found: SingleEffects) -> list[Effect]:
    """Those that were placed, and the chance of one more on each group."""
    return found.effects + [
        expectations(found.model, found.background, own, np.logaddexp(0, own.by_group()))
        for own in found.further
    ]


def marginals(problem: Problem, found: SingleEffects) -> Marginals:
    """A weight is a mixture of two normals: the background with an effect, and without.

    Given the effects, the background has the variance u(1 − uc), and takes up the part uc of any
    change in them. Alone, it counts for a sign only as far as that is likelier than the other. It
    does not then take the effect's place, as a neighbour has that.
    """
    model, features, (_, backward, e) = found.model, found.model.features, found.model.tasks
    mean, variance = np.zeros((2, len(e), len(features.group)))
    idle = np.ones((len(e), len(features.sizes)))
    absent = np.ones(len(features.sizes))
    for effect in _all_effects(found):
        columns = features.columns(effect.groups)
        mean[:, columns] += effect.mean
        variance[:, columns] += effect.second - effect.mean**2
        idle[:, effect.groups] *= (1 - effect.acts).clip(0)
        absent[effect.groups] *= (1 - effect.probabilities).clip(0)
    acts = np.repeat(1 - idle, features.sizes, 1)
    acts = np.where(acts > 1e-9, acts, 0)
    with_effect, spread = _given_action(acts, mean * (acts > 0), (variance + mean**2) * (acts > 0))
    u = np.outer(found.background.variance * e, model.axes.weights)
    left = (1 - u * (found.background.precisions @ features.squares.T)).clip(0)
    of_dense = backward**2 @ (u * left)
    kept = backward**2 @ (u * left**2) / (backward**2 @ u)
    total = mean + backward @ model.axes.mean(
        found.background.variance * np.asarray(e), found.residuals
    )
    within = problem.within_groups
    on = _z_scores(total + kept**0.5 * (with_effect - mean), of_dense + kept * spread, within)
    off = _z_scores(total - mean, of_dense, within)
    order, duplicates = problem.layout.order, problem.duplicates
    first = np.argsort(problem.layout.column_order)[duplicates.first[order]]
    acts, m = acts[:, first], duplicates.counts[order]
    signs = [acts * ndtr(s * on) + (1 - acts) * (2 * ndtr(s * off) - 1).clip(0) for s in (1, -1)]
    total, variance = total @ within.T, (of_dense + kept * variance) @ (within**2).T
    pip = ((1 - absent)[features.group[first]] / m)[features.edges[:-1]]
    return Marginals(total, m * (total**2 + variance), 1 - np.maximum(*signs) / m, pip)


def nested_sets(problem: Problem, found: SingleEffects) -> tuple[NestedSets, ...]:
    within = problem.within_groups
    return tuple(_sets_of(problem, found.model.features, within, own) for own in found.effects)


def _sets_of(
    problem: Problem, features: Features, within: sparse.csr_array, effect: Effect
) -> NestedSets:
    """Its groups, likeliest first, but for any that would make the set impure."""
    order, first = problem.layout.order, problem.duplicates.first
    ranked = np.argsort(-effect.probabilities, kind="stable")
    reached = effect.probabilities[ranked].cumsum()
    ranked = ranked[: 1 + reached.searchsorted(_WHOLE * reached[-1])]
    least, members, steps = np.ones(len(ranked)), list[int](), []
    is_open, total, purity = np.ones(len(ranked), bool), 0.0, 1.0
    alike = features.correlations(effect.groups[ranked], effect.groups[ranked])
    for place in range(len(ranked)):
        if is_open[place] and least[place] >= LEAST_PURITY:
            added = is_open & (alike[place] > DUPLICATE_CORRELATION)
            own = order[features.columns(effect.groups[ranked[added]])]
            members += np.flatnonzero((first[:, None] == own).any(1)).tolist()
            total = total + effect.probabilities[ranked[added]].sum()
            purity = min(purity, least[place])
            steps.append((len(members), min(total, 1.0), purity))
            is_open, least = is_open & ~added, np.minimum(least, alike[place])
    columns, sizes = features.columns(effect.groups), features.sizes[effect.groups]
    given = _given_action(np.repeat(effect.acts, sizes, 1), effect.mean, effect.second)
    z = np.abs(_z_scores(*given, within[columns][:, columns].toarray()))
    wrong = np.minimum(np.minimum.reduceat(ndtr(-z), sizes.cumsum() - sizes, 1) * sizes, 0.5)
    clear = (effect.acts * (1 - wrong)).sum(1) / reached[-1]
    ends, probabilities, purities = np.transpose(steps)
    return NestedSets(np.array(members), ends.astype(int), probabilities, purities, 1 - clear)
