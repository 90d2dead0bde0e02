"""This module lists the credible sets of each single effect, at every coverage at once.

An effect's groups join its set in order of their probability, so each set contains the one before.
"""

import numpy as np
from scipy import sparse
from scipy.special import ndtr

from ..conditionals.group_features import RotatedFeatures
from ..data.problem import Problem
from ..data.products import DUPLICATE_CORRELATION
from ..posterior.building import moments_if_acting
from ..posterior.credible_sets import MIN_PURITY
from ..posterior.fit import NestedSets
from .marginals import Moments
from .one_effect import Effect
from .single_effects import SingleEffects

# The sets stop growing at this proportion of an effect's probability, to leave out its long tail.
_MAX_COVERAGE = 0.9999


def nested_sets(problem: Problem, fitted: SingleEffects) -> tuple[NestedSets, ...]:
    """Give the nested credible sets of each effect."""
    to_standardized = problem.within_groups
    return tuple(
        _sets_of(problem, fitted.features, to_standardized, effect) for effect in fitted.effects
    )


def _features_with_duplicates(
    problem: Problem, features: RotatedFeatures, groups: np.ndarray
) -> list[int]:
    """List the features of these groups and their duplicates, by their positions in X."""
    members = problem.layout.order[features.columns_of(groups)]
    return np.flatnonzero(np.isin(problem.duplicates.first, members)).tolist()


def _lfsr_by_task(
    features: RotatedFeatures, to_standardized: sparse.csr_array, effect: Effect
) -> np.ndarray:
    """Give the lfsr of an effect in each task, given that the effect is present, (P,).

    A group's chance of a wrong sign is that of its clearest weight, times its number of weights.
    """
    columns = features.columns_of(effect.groups)
    sizes = features.group_sizes[effect.groups]
    action_probability = np.repeat(effect.task_probabilities, sizes, 1)
    if_acting = Moments(*moments_if_acting(action_probability, effect.mean, effect.second_moment))
    z = if_acting.z_scores(to_standardized[columns][:, columns].toarray())

    clearest = np.minimum.reduceat(ndtr(-np.abs(z)), sizes.cumsum() - sizes, 1)
    wrong_sign = np.minimum(clearest * sizes, 0.5)
    right_sign = (effect.task_probabilities * (1 - wrong_sign)).sum(1)
    return 1 - right_sign / effect.probabilities.sum()


def _sets_of(
    problem: Problem, features: RotatedFeatures, to_standardized: sparse.csr_array, effect: Effect
) -> NestedSets:
    """Add an effect's groups to its set, likeliest first, but skip any that make it impure."""
    ranking = np.argsort(-effect.probabilities, kind="stable")
    cumulative = effect.probabilities[ranking].cumsum()
    ranking = ranking[: 1 + cumulative.searchsorted(_MAX_COVERAGE * cumulative[-1])]
    groups = effect.groups[ranking]
    group_probabilities = effect.probabilities[ranking]
    correlations = features.correlations(groups, groups)

    members: list[int] = []
    ends = []
    probabilities = []
    purities = []
    probability = 0.0
    purity = 1.0
    is_outside = np.ones(len(groups), bool)
    weakest_correlation = np.ones(len(groups))  # of each group with any member so far
    for rank in range(len(groups)):
        if not is_outside[rank] or weakest_correlation[rank] < MIN_PURITY:
            continue
        # Duplicates join together, since nothing tells them apart.
        is_joining = is_outside & (correlations[rank] > DUPLICATE_CORRELATION)
        members += _features_with_duplicates(problem, features, groups[is_joining])
        probability += group_probabilities[is_joining].sum()
        purity = min(purity, weakest_correlation[rank])
        ends.append(len(members))
        probabilities.append(min(probability, 1.0))
        purities.append(purity)
        is_outside &= ~is_joining
        weakest_correlation = np.minimum(weakest_correlation, correlations[rank])

    return NestedSets(
        features=np.array(members),
        ends=np.array(ends),
        probabilities=np.array(probabilities),
        purities=np.array(purities),
        lfsr=_lfsr_by_task(features, to_standardized, effect),
    )
