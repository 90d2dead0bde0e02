"""This module gives what the single effects and their background say of each weight and group."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from ..data.problem import Problem
from ..posterior.building import moments_if_acting
from ..posterior.weights import Rows
from .one_effect import Effect, effect_posterior
from .single_effects import SingleEffects

# An effect that acts on a weight with a lower probability than this is ignored in the weight's
# sign, because its conditional moments would be mostly rounding error.
_MIN_ACTION_PROBABILITY = 1e-9
# This keeps a division by a probability or a variance of zero finite.
_TINY = 1e-300


class Marginals(NamedTuple):
    """These summarise the standardised weights, P×D, and the groups, both in solver order."""

    mean: np.ndarray
    second_moment: np.ndarray
    lfsr: np.ndarray
    pip: np.ndarray  # (Q,)
    internal_mean: np.ndarray  # of the internal weights


class Moments(NamedTuple):
    """These are the mean and the variance of each of some internal weights, (P, columns)."""

    mean: np.ndarray
    variance: np.ndarray

    def standardized(self, to_standardized: Rows) -> "Moments":
        """Map the weights linearly to the standardised weights, as if they were independent."""
        return Moments(self.mean @ to_standardized.T, self.variance @ (to_standardized**2).T)

    def z_scores(self, to_standardized: Rows) -> np.ndarray:
        """Give the mean of each standardised weight, divided by its standard deviation."""
        mean, variance = self.standardized(to_standardized)
        return mean / np.sqrt(variance + _TINY)


class _SparsePart(NamedTuple):
    """This is the posterior of the sum of all the single effects."""

    mean: np.ndarray  # P×D
    variance: np.ndarray  # P×D
    action_probability: np.ndarray  # that some effect acts on each weight, P×D
    pip: np.ndarray  # the probability that some effect lies on each group, (Q,)


def _all_effects(fitted: SingleEffects) -> list[Effect]:
    """List the effects that were placed, and the chance of one more effect on each group."""
    effects = list(fitted.effects)
    for odds in fitted.further_odds:
        log_one_plus_odds = np.logaddexp(0, odds.log_odds_by_group())
        effects.append(effect_posterior(fitted.model, fitted.background, odds, log_one_plus_odds))
    return effects


def _sparse_part(fitted: SingleEffects) -> _SparsePart:
    """Add up the effects, as if they were independent."""
    features = fitted.features
    n_tasks = len(fitted.residuals)
    mean, variance = np.zeros((2, n_tasks, features.n_columns))
    none_acts = np.ones((n_tasks, features.n_groups))
    none_lies = np.ones(features.n_groups)
    for effect in _all_effects(fitted):
        columns = features.columns_of(effect.groups)
        mean[:, columns] += effect.mean
        variance[:, columns] += effect.second_moment - effect.mean**2
        none_acts[:, effect.groups] *= (1 - effect.task_probabilities).clip(0)
        none_lies[effect.groups] *= (1 - effect.probabilities).clip(0)

    action_probability = np.repeat(1 - none_acts, features.group_sizes, 1)
    action_probability[action_probability <= _MIN_ACTION_PROBABILITY] = 0
    return _SparsePart(mean, variance, action_probability, pip=1 - none_lies)


class _BackgroundPart(NamedTuple):
    """This is the posterior of the background's weights given the effects, each P×D."""

    mean: np.ndarray
    variance: np.ndarray
    # The proportion of an effect's variance that remains in the total weight. The background
    # takes up the remainder, by moving against the effect.
    variance_retained: np.ndarray


def _background_part(fitted: SingleEffects) -> _BackgroundPart:
    """Give the posterior of the background, in the unrotated tasks.

    Let a rotated weight of the background have the prior variance u and the information c. Given
    the effects, it has the variance u(1 − uc), and it cancels the part uc of any change in them.
    """
    model = fitted.model
    task_variances = fitted.background.variance * np.asarray(model.tasks.variances)
    u = np.outer(task_variances, model.components.weights)
    c = fitted.background.precisions @ model.features.squares.T
    uncancelled = (1 - u * c).clip(0)
    rotated_mean = model.components.mean(task_variances, fitted.residuals)
    to_tasks = model.backward_squares
    design_effects = model.relative_design_effects[model.features.group_of_column]
    return _BackgroundPart(
        mean=np.asarray(model.tasks.backward) @ rotated_mean,
        variance=to_tasks @ (u * uncancelled) * design_effects.clip(1),
        variance_retained=to_tasks @ (u * uncancelled**2) / (to_tasks @ u),
    )


def _likelier_sign_probability(
    action_probability: np.ndarray, z_with_effect: np.ndarray, z_without: np.ndarray
) -> np.ndarray:
    """Give the probability of the likelier sign of each weight.

    The background alone supports a sign only by the margin by which that sign is likelier than the
    opposite sign.
    """
    by_sign = []
    for sign in (1, -1):
        with_effect = ndtr(sign * z_with_effect)
        margin_without = (2 * ndtr(sign * z_without) - 1).clip(0)
        by_sign.append(action_probability * with_effect + (1 - action_probability) * margin_without)
    return np.maximum(*by_sign)


def marginals(problem: Problem, fitted: SingleEffects) -> Marginals:
    """Summarise each weight as a mixture of two normals: with an effect, and background alone.

    Without the effect, the background does not take its place, since a neighbour then has it.
    """
    features = fitted.features
    sparse = _sparse_part(fitted)
    background = _background_part(fitted)
    retained = background.variance_retained
    total = Moments(sparse.mean + background.mean, background.variance + retained * sparse.variance)

    can_act = sparse.action_probability > 0
    if_acting = Moments(
        *moments_if_acting(
            probability=sparse.action_probability,
            mean=np.where(can_act, sparse.mean, 0),
            second_moment=np.where(can_act, sparse.variance + sparse.mean**2, 0),
        )
    )
    with_effect = Moments(
        mean=total.mean + retained**0.5 * (if_acting.mean - sparse.mean),
        variance=background.variance + retained * if_acting.variance,
    )
    without_effect = Moments(background.mean, background.variance)

    # Duplicates are fitted as their first, and its effect lies on each of them equally often.
    order = problem.layout.order
    first_duplicate = np.argsort(problem.layout.column_order)[problem.duplicates.first[order]]
    n_duplicates = problem.duplicates.counts[order]
    pip_by_column = sparse.pip[features.group_of_column[first_duplicate]] / n_duplicates

    to_standardized = problem.within_groups
    sign_probability = _likelier_sign_probability(
        action_probability=sparse.action_probability[:, first_duplicate],
        z_with_effect=with_effect.z_scores(to_standardized),
        z_without=without_effect.z_scores(to_standardized),
    )
    mean, variance = total.standardized(to_standardized)
    return Marginals(
        mean=mean,
        second_moment=n_duplicates * (mean**2 + variance),
        lfsr=1 - sign_probability / n_duplicates,
        pip=pip_by_column[features.first_columns],
        internal_mean=total.mean,
    )
