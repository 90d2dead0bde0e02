"""This module gives the posterior of one single effect, given the residuals of all the others.

A *single effect* lies on one group. It is either *shared*, with the covariance vΣ between tasks, or
*task-specific*, and acts on one task alone. That is its *type*, and its variance v lies on a grid.

Each type and variance has an *expected count*: the number of such effects that the prior expects
among all the groups. A group has a fixed share of that count. The posterior odds that the effect
is of some type and variance and lies on some group, against its being absent, are

    expected count × the group's share × Bayes factor.

The rows and tasks are rotated as in ``conditionals.background``, and the background is integrated
out. Σ and Ψ are held at the fit's values.
"""

from typing import NamedTuple

import numpy as np

from ...models._constants import DETECTABLE_Z_SQUARED
from ..conditionals.background import Eigenbasis
from ..conditionals.bayes_factors import log_bayes_factor
from ..conditionals.group_features import Information, RotatedFeatures
from ..numerics.solver import TaskRotation

# These index the types of effect. With a single task, there are only shared effects.
SHARED = 0
TASK_SPECIFIC = 1

# An alternative is ignored if it is less likely than the best one by this factor.
NEGLIGIBLE_RATIO = 1e-12
# The grid of variances spans at least this factor, however small the fit's weights are.
_MIN_GRID_SPAN = 10
# These keep the logarithm finite for a group whose odds are zero.
_MIN_LOG_ODDS = -1e300
_TINY = 1e-300


class Regression(NamedTuple):
    """This is the part of the second model that stays fixed while it is fitted."""

    features: RotatedFeatures
    components: Eigenbasis  # the principal components that are the rotated rows
    tasks: TaskRotation
    response: np.ndarray  # in the rotated tasks and rows, P×r
    log_group_shares: np.ndarray  # (Q,); −∞ for a group that cannot have an effect
    n_rows: float
    prior_variances: np.ndarray  # of a weight, (types, grid points, P): see ``variance_grid``
    backward_squares: np.ndarray  # the squared entries of F⁻¹, which map variances back, P×P


def variance_grid(
    features: RotatedFeatures, tasks: TaskRotation, weights: np.ndarray
) -> np.ndarray:
    """Give a weight's prior variance for each type and grid point, (types, grid points, P).

    The grid rises by factors of e, from what the data can just detect to the largest effect among
    the fit's ``weights``, P×D. A shared effect's variances are for the rotated tasks, and a
    task-specific effect's for the unrotated tasks.
    """
    n_tasks = len(weights)
    column_squares = features.norms[features.norms > 0] ** 2
    typical_squares = float(np.median(column_squares)) if len(column_squares) else 1.0
    smallest = DETECTABLE_Z_SQUARED / typical_squares
    largest_in_fit = float(((tasks.forward @ weights) ** 2).sum(0).max())
    largest = max(largest_in_fit, _MIN_GRID_SPAN * smallest)
    grid = smallest * np.exp(np.arange(np.log(largest / smallest) + 1))[:, None]

    # P tasks together can detect a variance that is √P times smaller.
    shared = grid * (tasks.variances / tasks.variances.mean() / np.sqrt(n_tasks))
    if n_tasks == 1:
        return np.array([shared])
    noise_precisions = (tasks.forward**2).sum(0)  # the diagonal of Ψ⁻¹
    return np.array([shared, grid / noise_precisions])


class Background(NamedTuple):
    """This is the background's variance, with the precisions and information that it implies."""

    variance: float  # v₀
    precisions: np.ndarray  # λ, of each residual, P×r
    information: tuple[Information, ...]  # for each type of effect

    @classmethod
    def of(cls, model: Regression, variance: float) -> "Background":
        """Integrate out a background with this variance."""
        precisions = model.components.precisions(variance * np.asarray(model.tasks.variances))
        information = model.features.information(precisions, np.asarray(model.tasks.forward))
        n_types = len(model.prior_variances)
        return cls(variance, precisions, information[:n_types])


class Odds(NamedTuple):
    """These are the posterior odds of one more effect, on each of some groups."""

    groups: np.ndarray
    scores: list[np.ndarray]  # h for each type, in the groups' coordinates, (P, columns)
    # For shared effects these are (grid points, 1, groups), and for task-specific effects they are
    # (grid points, P, groups).
    log_odds: list[np.ndarray]

    def log_odds_by_group(self) -> np.ndarray:
        """Sum the odds over the types, the variances and the tasks, and give their logarithms."""
        stacked = np.vstack([of_type.reshape(-1, len(self.groups)) for of_type in self.log_odds])
        largest = stacked.max(0).clip(_MIN_LOG_ODDS)
        return largest + np.log(np.exp(stacked - largest).sum(0) + _TINY)

    def restricted_to(self, is_included: np.ndarray, features: RotatedFeatures) -> "Odds":
        """Keep only the groups that a mask marks."""
        is_included_column = np.repeat(is_included, features.group_sizes[self.groups])
        return Odds(
            groups=self.groups[is_included],
            scores=[h[:, is_included_column] for h in self.scores],
            log_odds=[of_type[..., is_included] for of_type in self.log_odds],
        )


def posterior_odds(
    model: Regression,
    background: Background,
    expected_counts: np.ndarray,
    residuals: np.ndarray,
    groups: np.ndarray,
) -> Odds:
    """Give the odds of one more effect on each of these groups.

    ``expected_counts`` is (types, grid points), and ``residuals`` are rotated, P×r.
    """
    features = model.features
    columns = features.columns_of(groups)
    rotated_scores = background.precisions * residuals @ features.matrix[columns].T

    odds = Odds(groups, scores=[], log_odds=[])
    for effect_type, information in enumerate(background.information):
        is_shared = effect_type == SHARED
        scores = rotated_scores if is_shared else model.tasks.forward.T @ rotated_scores
        h = information.to_coordinates(scores, groups)
        c = information.eigenvalues[:, columns]
        log_bayes_factors = log_bayes_factor(h, c, model.prior_variances[effect_type, ..., None])

        log_counts = np.log(expected_counts[effect_type, :, None, None])
        log_prior_odds = log_counts + model.log_group_shares[groups]
        if is_shared:
            log_bayes_factors = log_bayes_factors.sum(1, keepdims=True)
        else:
            log_prior_odds -= np.log(len(h))  # The tasks divide the count equally.
        odds.scores.append(h)
        odds.log_odds.append(features.group_sums(log_bayes_factors, groups) + log_prior_odds)
    return odds


class Effect(NamedTuple):
    """This holds posterior expectations for one effect, which lies on at most one of ``groups``.

    The moments are those of its weights on the groups' columns, (P, columns). They count a weight
    as zero where the effect is elsewhere or absent.
    """

    groups: np.ndarray
    probabilities: np.ndarray  # that it lies on each group, (groups,)
    counts: np.ndarray  # what it adds to the expected counts, (types, grid points)
    task_probabilities: np.ndarray  # that it lies on a group and acts on a task, (P, groups)
    mean: np.ndarray  # in the unrotated tasks
    second_moment: np.ndarray  # in the unrotated tasks
    # This is the mean variance given the group, the type and the grid point, in the rotated tasks.
    conditional_variance: np.ndarray

    def scaled(self, probability: float) -> "Effect":
        """Turn expectations given that the effect is present into unconditional expectations."""
        return Effect(self.groups, *(probability * expectation for expectation in self[1:]))


def effect_posterior(
    model: Regression, background: Background, odds: Odds, log_total: np.ndarray
) -> Effect:
    """Give an effect's expectations, under probabilities that are its odds divided by a total.

    ``log_total`` is one number, or one for each group. Given its group, its type and its prior
    variance u, a coordinate of the effect is N(hs, s), where s = u/(1 + uc).
    """
    groups = odds.groups
    columns = model.features.columns_of(groups)
    sizes = model.features.group_sizes[groups]
    n_tasks = len(model.response)
    probabilities = [np.exp(of_type - log_total) for of_type in odds.log_odds]
    negligible = NEGLIGIBLE_RATIO * max(of_type.max() for of_type in probabilities)

    mean, second_moment, conditional_variance = np.zeros((3, n_tasks, len(columns)))
    for effect_type, information in enumerate(background.information):
        is_likely_point = probabilities[effect_type].max((1, 2)) > negligible
        if not is_likely_point.any():
            continue
        # The first axis of each of these arrays runs over the likely grid points.
        by_column = np.repeat(probabilities[effect_type][is_likely_point], sizes, -1)
        u = model.prior_variances[effect_type, is_likely_point, :, None]
        s = u / (1 + u * information.eigenvalues[:, columns])
        coordinate_means = odds.scores[effect_type] * s
        means = np.array([information.to_columns(values, groups) for values in coordinate_means])

        variance = information.variances_to_columns((by_column * s).sum(0), groups)
        if effect_type == SHARED:
            means = np.tensordot(model.tasks.backward, means, (1, 1)).swapaxes(0, 1)
            conditional_variance += variance
            variance = model.backward_squares @ variance
        else:
            conditional_variance += model.tasks.forward**2 @ variance
        mean += (by_column * means).sum(0)
        second_moment += (by_column * means**2).sum(0) + variance

    task_probabilities = np.zeros((n_tasks, len(groups)))
    for of_type in probabilities:
        task_probabilities += of_type.sum(0)
    return Effect(
        groups=groups,
        probabilities=np.sum([of_type.sum((0, 1)) for of_type in probabilities], axis=0),
        counts=np.array([of_type.sum((1, 2)) for of_type in probabilities]),
        task_probabilities=task_probabilities,
        mean=mean,
        second_moment=second_moment,
        conditional_variance=conditional_variance,
    )
