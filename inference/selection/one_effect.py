"""This module gives the posterior of one single effect, given the residuals of all the others.

A *single effect* lies on one group. It is either *shared*, with the covariance vΣ between tasks, or
*task-specific* with one of a few rates, as in ``conditionals.task_specific``. That is its *type*.
Its variance v lies on a grid.

Each type and variance has an *expected count*: the number of such effects that the prior expects
among all the groups. A group has a fixed share of that count. The posterior odds that the effect
is of some type and variance and lies on some group, against its being absent, are

    expected count × the group's share × Bayes factor.

The rows and tasks are rotated as in ``conditionals.background``, and the background is integrated
out. Σ and Ψ are held at the fit's values.

Unequal or dependent rows overstate the evidence by a design effect. That of a typical feature is
already in Ψ. The score and the information of each group are divided by the remaining factor.
"""

from typing import NamedTuple

import numpy as np

from ...models._constants import DETECTABLE_Z_SQUARED
from ..conditionals.background import Eigenbasis
from ..conditionals.bayes_factors import log_bayes_factor
from ..conditionals.group_features import Information, RotatedFeatures
from ..conditionals.task_specific import (
    Components,
    TaskMessages,
    fit_likely_components,
    log_bayes_factors_without_links,
)
from ..numerics.solver import TaskRotation

# An alternative is ignored if it is less likely than the best one by this factor.
NEGLIGIBLE_RATIO = 1e-8
# In choosing the task-specific components to fit, no group counts as less likely than the best
# group by more than this factor.
_MIN_RATIO_TO_BEST_GROUP = 1e-2
# If more than this many groups compete for an effect, they are screened before any odds are found.
_MAX_GROUPS_WITHOUT_SCREEN = 3
# To pass the screen, a group needs this proportion of the best group's χ² statistic, less a margin.
_MIN_PROPORTION_OF_BEST = 0.7
# The margin is this constant, plus this many standard deviations of the statistic under the null.
_SCREEN_MARGIN = 30
_SCREEN_STDS = 3
# The grid of variances spans at least this factor, however small the fit's weights are.
_MIN_GRID_SPAN = 10
# This keeps the logarithm finite for a group whose odds are zero.
_MIN_LOG_ODDS = -1e300
# So does this.
_TINY = 1e-300


class Regression(NamedTuple):
    """This is the part of the second model that stays fixed while it is fitted."""

    features: RotatedFeatures
    components: Eigenbasis  # the principal components that are the rotated rows
    tasks: TaskRotation
    response: np.ndarray  # in the rotated tasks and rows, P×r
    log_group_shares: np.ndarray  # (Q,); −∞ for a group that cannot have an effect
    n_rows: float
    shared_variances: np.ndarray  # of a weight in each rotated task, (grid points, P)
    specific_variances: np.ndarray  # of a weight in each unrotated task, (grid points, P)
    rates: np.ndarray  # of the task-specific effects; a single task has none
    max_background_variance: float
    forward_squares: np.ndarray  # the squared entries of F, which map variances forward, P×P
    backward_squares: np.ndarray  # the squared entries of F⁻¹, which map variances back, P×P
    relative_design_effects: np.ndarray  # each group's δ over that of a typical feature, (Q,)


def variance_grids(
    features: RotatedFeatures, tasks: TaskRotation, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Give a weight's prior variance in a shared and in a task-specific effect, (grid points, P).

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
    noise_precisions = (tasks.forward**2).sum(0)  # the diagonal of Ψ⁻¹
    return shared, grid / noise_precisions


class Background(NamedTuple):
    """This is the background's variance, with the precisions and information that it implies."""

    variance: float  # v₀
    precisions: np.ndarray  # λ, of each residual, P×r
    shared_information: Information
    specific_information: Information

    @classmethod
    def of(cls, model: Regression, variance: float) -> "Background":
        """Integrate out a background with this variance."""
        precisions = model.components.precisions(variance * np.asarray(model.tasks.variances))
        information = model.features.information(precisions, np.asarray(model.tasks.forward))
        return cls(variance, precisions, *information)


class Odds(NamedTuple):
    """These are the posterior odds of one more effect, on each of some groups."""

    groups: np.ndarray
    scores: np.ndarray  # X̃ᵀ(λ∘R)/δ of the rotated tasks, on the groups' columns, (P, columns)
    information: np.ndarray  # the eigenvalues of C/δ for a shared effect, (P, columns)
    shared_log_odds: np.ndarray  # (grid points, groups)
    # The task-specific components that could matter. Their groups are positions in ``groups``.
    components: Components
    component_log_odds: np.ndarray

    def log_odds_by_group(self) -> np.ndarray:
        """Sum the odds over the types and the variances, and give their logarithms."""
        owners = self.components.groups
        largest = self.shared_log_odds.max(0).clip(_MIN_LOG_ODDS)
        np.maximum.at(largest, owners, self.component_log_odds)
        shared = np.exp(self.shared_log_odds - largest).sum(0)
        specific = np.exp(self.component_log_odds - largest[owners])
        return largest + np.log(shared + np.bincount(owners, specific, len(shared)) + _TINY)


def _task_messages(
    model: Regression,
    background: Background,
    scores: np.ndarray,
    groups: np.ndarray,
    design_effects: np.ndarray,
) -> TaskMessages:
    """Give the messages to task-specific effects on these groups, in their coordinates."""
    features = model.features
    rotation = np.asarray(model.tasks.forward)
    shared = background.shared_information
    specific = background.specific_information
    sizes = features.group_sizes[groups]

    def times_information(coordinates: np.ndarray, positions: np.ndarray) -> np.ndarray:
        listed = groups[positions]
        weights = rotation @ specific.to_columns(coordinates, listed)
        products = shared.eigenvalues[:, features.columns_of(listed)]
        products /= np.repeat(design_effects[positions], sizes[positions])
        products *= shared.to_coordinates(weights, listed)
        return specific.to_coordinates(rotation.T @ shared.to_columns(products, listed), listed)

    eigenvalues = specific.eigenvalues[:, features.columns_of(groups)]
    return TaskMessages(
        score=specific.to_coordinates(rotation.T @ scores, groups),
        information=eigenvalues / np.repeat(design_effects, sizes),
        sizes=sizes,
        times_information=times_information,
    )


def _passes_screen(
    model: Regression, background: Background, scores: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    """Mark the groups whose χ² statistic is not far below that of the best group.

    Most neighbours cannot compete for a clear effect, and the screen avoids computing their odds.
    A group's statistic is the sum of its squared z-scores, less their number, plus twice its log
    prior share. It is taken in the rotated tasks or in the original ones, whichever gives more.
    """
    features = model.features
    columns = features.columns_of(groups)
    n_weights = len(scores) * features.group_sizes[groups]
    excess = np.full(len(groups), -np.inf)
    for values, information in [
        (scores, background.shared_information),
        (np.asarray(model.tasks.forward).T @ scores, background.specific_information),
    ]:
        squares = information.to_coordinates(values, groups) ** 2
        z_squared = squares / (information.eigenvalues[:, columns] + _TINY)
        excess = np.maximum(excess, features.group_sums((z_squared - 1).sum(0), groups))
    excess += 2 * model.log_group_shares[groups] - 2 * model.log_group_shares[groups].max()
    margin = _SCREEN_MARGIN + _SCREEN_STDS * np.sqrt(2 * n_weights.max())
    best = excess.max()
    # A proportion of a negative statistic would lie above it, and could exclude the best group.
    required = _MIN_PROPORTION_OF_BEST * best if best > 0 else best
    return excess >= required - margin


def posterior_odds(
    model: Regression,
    background: Background,
    expected_counts: np.ndarray,
    residuals: np.ndarray,
    groups: np.ndarray,
    *,
    lead: int | None = None,
) -> Odds:
    """Give the odds of one more effect on each of these groups.

    ``expected_counts`` is (types, grid points), with the shared type first. ``residuals`` are
    rotated, P×r. A task-specific component is left out if it is far less likely than the best
    alternative on its own group, or than no effect on that group.

    If they have a ``lead``, the groups compete for one effect. A component is then also left out if
    another group is far likelier. And all have the lead's design effect, because the errors in
    their own would decide between near copies.
    """
    features = model.features
    columns = features.columns_of(groups)
    design_effects = model.relative_design_effects[groups if lead is None else [lead] * len(groups)]
    by_column = np.repeat(design_effects, features.group_sizes[groups])
    scores = background.precisions * residuals @ features.matrix[columns].T / by_column
    if lead is not None and len(groups) > _MAX_GROUPS_WITHOUT_SCREEN:
        is_kept = _passes_screen(model, background, scores * by_column**0.5, groups)
        is_kept_column = np.repeat(is_kept, features.group_sizes[groups])
        groups, design_effects = groups[is_kept], design_effects[is_kept]
        columns, by_column, scores = (
            array[..., is_kept_column] for array in (columns, by_column, scores)
        )
    log_prior_odds = np.log(expected_counts)[..., None] + model.log_group_shares[groups]

    information = background.shared_information
    eigenvalues = information.eigenvalues[:, columns] / by_column
    by_weight = log_bayes_factor(
        information.to_coordinates(scores, groups),
        eigenvalues,
        model.shared_variances[..., None],
    )
    shared_log_odds = log_prior_odds[0] + features.group_sums(by_weight.sum(1), groups)

    messages = _task_messages(model, background, scores, groups, design_effects)
    rough_log_odds = log_prior_odds[1:] + log_bayes_factors_without_links(
        messages, model.rates, model.specific_variances
    )
    best = np.maximum(shared_log_odds.max(0), rough_log_odds.max((0, 1), initial=0))
    if lead is not None:
        best = best.clip(best.max() + np.log(_MIN_RATIO_TO_BEST_GROUP))
    components = fit_likely_components(
        messages, model.rates, model.specific_variances, rough_log_odds - best
    )
    component_log_odds = log_prior_odds[1:][components.places] + components.log_bayes_factors
    return Odds(groups, scores, eigenvalues, shared_log_odds, components, component_log_odds)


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
    # This is the mean variance given the group, the tasks and the grid point, in the rotated tasks.
    conditional_variance: np.ndarray

    @property
    def lead(self) -> int:
        """Give the likeliest group."""
        return int(self.groups[self.probabilities.argmax()])

    def scaled(self, probability: float) -> "Effect":
        """Turn expectations given that the effect is present into unconditional expectations."""
        return Effect(self.groups, *(probability * expectation for expectation in self[1:]))

    def without_negligible_groups(self, features: RotatedFeatures) -> "Effect":
        """Leave out the groups on which the effect almost surely does not lie."""
        is_kept = self.probabilities > NEGLIGIBLE_RATIO * self.probabilities.sum()
        is_kept_column = np.repeat(is_kept, features.group_sizes[self.groups])
        return Effect(
            groups=self.groups[is_kept],
            probabilities=self.probabilities[is_kept],
            counts=self.counts,
            task_probabilities=self.task_probabilities[:, is_kept],
            mean=self.mean[:, is_kept_column],
            second_moment=self.second_moment[:, is_kept_column],
            conditional_variance=self.conditional_variance[:, is_kept_column],
        )


def _shared_part(
    model: Regression, background: Background, odds: Odds, probabilities: np.ndarray
) -> Effect:
    """Give what a shared effect adds to the expectations, from its probabilities, (points, groups).

    Given its group and its prior variance u, a coordinate is N(hs, s), where s = u/(1 + uc).
    """
    groups = odds.groups
    information = background.shared_information
    is_likely_point = probabilities.max(1) >= NEGLIGIBLE_RATIO * probabilities.max()

    # The first axis of each of these arrays runs over the likely grid points.
    by_column = np.repeat(probabilities[is_likely_point, None], information.group_sizes[groups], -1)
    u = model.shared_variances[is_likely_point, :, None]
    s = u / (1 + u * odds.information)
    coordinate_means = information.to_coordinates(odds.scores, groups) * s
    rotated_means = [information.to_columns(values, groups) for values in coordinate_means]
    means = np.asarray(model.tasks.backward) @ np.array(rotated_means)
    variance = information.variances_to_columns((by_column * s).sum(0), groups)

    counts = np.zeros((1 + len(model.rates), len(probabilities)))
    counts[0] = probabilities.sum(1)
    return Effect(
        groups=groups,
        probabilities=probabilities.sum(0),
        counts=counts,
        task_probabilities=np.tile(probabilities.sum(0), (len(variance), 1)),
        mean=(by_column * means).sum(0),
        second_moment=(by_column * means**2).sum(0) + model.backward_squares @ variance,
        conditional_variance=variance,
    )


def _task_specific_part(
    model: Regression, background: Background, odds: Odds, probabilities: np.ndarray
) -> Effect:
    """Give what the task-specific components add to the expectations, from their probabilities."""
    groups = odds.groups
    components = odds.components
    information = background.specific_information
    n_columns = odds.scores.shape[1]

    by_task = components.task_probabilities(probabilities)
    by_column = components.columns.repeated(by_task)
    means = information.to_columns(components.mean, groups[components.groups])
    variance = components.totals(by_column * components.variance, n_columns)
    variance = information.variances_to_columns(variance, groups)

    counts = np.zeros((1 + len(model.rates), len(model.specific_variances)))
    np.add.at(counts[1:], (components.rate_indices, components.variance_indices), probabilities)
    first_columns = np.cumsum(information.group_sizes[groups]) - information.group_sizes[groups]
    return Effect(
        groups=groups,
        probabilities=np.bincount(components.groups, probabilities, len(groups)),
        counts=counts,
        task_probabilities=components.totals(by_column, n_columns)[:, first_columns],
        mean=components.totals(by_column * means, n_columns),
        second_moment=components.totals(by_column * means**2, n_columns) + variance,
        conditional_variance=model.forward_squares @ variance,
    )


def effect_posterior(
    model: Regression, background: Background, odds: Odds, log_total: np.ndarray
) -> Effect:
    """Give an effect's expectations, under probabilities that are its odds divided by a total.

    ``log_total`` is one number, or one for each group.
    """
    log_total = np.broadcast_to(log_total, len(odds.groups))
    shared = _shared_part(model, background, odds, np.exp(odds.shared_log_odds - log_total))
    if not len(odds.component_log_odds):
        return shared
    probabilities = np.exp(odds.component_log_odds - log_total[odds.components.groups])
    specific = _task_specific_part(model, background, odds, probabilities)
    sums = (left + right for left, right in zip(shared[1:], specific[1:], strict=True))
    return Effect(odds.groups, *sums)
