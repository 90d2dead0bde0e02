"""This module discounts the evidence that a feature owes to a normal approximation.

The fit and the second model treat a feature's score statistic as normal. But a feature that is not
zero in only a few rows can meet a few extreme values, or a few cases of a disease, by chance. The
further the statistic's tail is from normal, the more the feature is judged by a permutation test
instead. Nothing changes for a common feature, or for normal scores.
"""

import numpy as np
from scipy.special import expit, logit

from ..data.problem import Problem
from ..posterior.credible_sets import DEFAULT_LEVEL, adjusted_group_lfsr
from ..posterior.fit import Fit
from .common_features import has_normal_tail
from .permutation_tests import FeatureTests, permutation_tests

# The models are fully trusted up to this ln of the ratio of the tails, since a sample of normal
# scores can give as much.
_HARMLESS_LOG_INFLATION = 0.5
# Beyond it, the trust falls like a normal density with this standard deviation. It is a half where
# the tails differ ninefold, and a fiftieth where they differ a hundredfold.
_LOG_INFLATION_SCALE = 1.45

# Each round of tests takes a pass over the rows, so there are at most this many.
_MAX_PASSES = 4
# A further pass must put back weights that explain this much of a task, relative to its noise.
_MIN_RESTORED_VARIANCE = 0.02
# A group with more than this share of its weights put back has too little left to be tested again.
_MAX_SHARE_TO_TEST = 0.5

# Odds against an effect that are below this are rounding errors, and count as this.
_MIN_ODDS_AGAINST = 1e-15


def _features_to_test(
    problem: Problem, fit: Fit, is_candidate: np.ndarray, level: float
) -> tuple[np.ndarray, np.ndarray]:
    """Mark the features to test, and give the share of each one's weights to start with, (D,) each.

    Covariates, interactions and random effects are in no credible set, and keep their weights. A
    candidate whose tail is known to be normal keeps them as far as the fit selects it.
    """
    preprocessing = fit.preprocessing
    group_of_feature = preprocessing.group_of_feature
    is_dense_term = preprocessing.encoding.is_dense_term
    is_eligible = (preprocessing.x_factor > 0) & (group_of_feature >= 0) & ~is_dense_term
    is_tested = is_eligible & np.isin(group_of_feature, group_of_feature[is_candidate])
    kept_shares = np.where(is_eligible, 0.0, 1.0)
    if not problem.is_complete:
        return is_tested, kept_shares

    features = np.flatnonzero(is_tested)
    is_normal = has_normal_tail(problem, features, level, _HARMLESS_LOG_INFLATION)
    is_spared = is_tested & ~np.isin(group_of_feature, group_of_feature[features[~is_normal]])
    selected_shares = (1 - adjusted_group_lfsr(fit) / DEFAULT_LEVEL).clip(0)
    return is_tested & ~is_spared, np.where(is_spared, selected_shares, kept_shares)


def _fitted_variance(fit: Fit, shares: np.ndarray) -> float:
    """Give the most that these shares of the weights explain in a task, relative to its noise.

    The features are taken to be uncorrelated.
    """
    feature_std = fit.preprocessing.feature_model.std * fit.preprocessing.x_factor
    variances = fit.standardized**2 @ (shares * feature_std) ** 2
    return float((variances / np.diag(fit.estimates.noise)).max())


def _test_groups(
    problem: Problem, fit: Fit, is_candidate: np.ndarray, n_weights: int
) -> FeatureTests:
    """Give each feature its group's best evidence in any round, and its latest inflation, (D,).

    The scores are first taken without the features' weights, so that they still hold the extreme
    values. True effects then count as noise, and can hide both weaker effects and heavy tails. So a
    group is put back as far as it passes Bonferroni's rule, and the others are tested again.
    """
    group_of_feature = fit.preprocessing.group_of_feature
    level = DEFAULT_LEVEL / n_weights
    is_tested, kept_shares = _features_to_test(problem, fit, is_candidate, level)
    # The covariates have the group −1, and so get the last entries, which stay 0.
    by_group = FeatureTests(*np.zeros((3, len(fit.preprocessing.group_names) + 1)))

    for _ in range(_MAX_PASSES):
        features = np.flatnonzero(is_tested)
        if not len(features):
            break
        tests = permutation_tests(problem, fit, features, kept_shares, level)
        groups = group_of_feature[features]
        by_group.log_inflation[groups] = 0
        for of_groups, of_features in zip(by_group, tests, strict=True):
            np.maximum.at(of_groups, groups, of_features)

        p_values = np.exp(-by_group.permutation_evidence[group_of_feature])
        new_shares = np.maximum(kept_shares, 1 - p_values / level)
        if _fitted_variance(fit, new_shares - kept_shares) < _MIN_RESTORED_VARIANCE:
            break
        kept_shares = new_shares
        is_tested &= kept_shares <= _MAX_SHARE_TO_TEST
    return FeatureTests(*(of_groups[group_of_feature] for of_groups in by_group))


def _trust(log_inflation: np.ndarray) -> np.ndarray:
    """Give the weight of the models' own odds, which falls smoothly from 1 as the tails part."""
    excess = (log_inflation - _HARMLESS_LOG_INFLATION).clip(0)
    return np.exp(-((excess / _LOG_INFLATION_SCALE) ** 2) / 2)


def tail_corrections(problem: Problem, fit: Fit, is_candidate: np.ndarray) -> np.ndarray:
    """Give the factor by which to multiply the probability of each feature's effect, (D,).

    Let q weights be expected to match a group's best statistic by chance, counting those that were
    screened out. Let d be the odds against its effect under normal tails, and w the ``_trust`` in
    them. The odds become d′ = dʷ q¹⁻ʷ if that is larger, and the factor is (1 + d)/(1 + d′). Only
    groups with a feature that ``is_candidate`` marks are tested.
    """
    if problem.source.rows is None:
        return np.ones(len(is_candidate))
    n_weights = problem.n_tasks * (len(is_candidate) + problem.n_excluded)
    tests = _test_groups(problem, fit, is_candidate, n_weights)
    log_q = np.log(n_weights) - tests.permutation_evidence

    assert fit.selection.pip is not None
    probability_against = np.minimum(1 - fit.selection.pip, adjusted_group_lfsr(fit))
    # Correlated features divide an effect's probability, but each has the whole of its evidence.
    log_d = np.minimum(
        logit(probability_against.clip(0)), np.log(n_weights) - tests.normal_evidence
    )
    log_d = log_d.clip(np.log(_MIN_ODDS_AGAINST))

    increase = (1 - _trust(tests.log_inflation)) * (log_q - log_d).clip(0)
    return expit(-log_d - increase) / expit(-log_d)
