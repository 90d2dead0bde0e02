"""This module gives the posterior of a task-specific effect, which acts on some of the tasks.

Each task takes part with the probability ρ, the *rate*, given that at least one does. A task that
takes part has the weights N(0, v). The other tasks have weights of zero.

Here the tasks are not rotated. What the data say of a group's weights w is the likelihood message
exp(hᵀw − wᵀAw/2). The information A has the diagonal c, and otherwise links only different tasks.
Without those links the tasks are independent, and the Bayes factor against zero is exact:

    B_p = Π exp(h²s/2)/√(1 + vc), over the group's weights in task p, where s = v/(1 + vc)
    B   = (Π_p (1 − ρ + ρB_p) − (1 − ρ)^P) / (1 − (1 − ρ)^P)

Shared noise links the tasks. They then get a mean-field approximation: the same formulas, with h
replaced by h̃ = h − (A − diag c)m, where m is the mean of the weights. That bounds ln B from below.

A *component* is one group with one rate and one variance.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..numerics.backend import column_slices
from .bayes_factors import log_bayes_factor

# A component is too unlikely to be fitted if its odds against the shared prior are below this.
MIN_COMPONENT_ODDS = 3e-4

# The mean field takes at most this many steps. Each updates all tasks at once, in no order.
_MAX_MEAN_FIELD_STEPS = 6
# A component stops sooner once it has settled, by default to this tolerance.
_MIN_SQUARED_MOVE = 1e-4
# Each goes at most this many times as far as a plain update, which is slow along shared noise.
_MAX_STEP_LENGTH = 20.0
# A task's log Bayes factor is split at this limit, so that its exponential cannot overflow.
_MAX_EXPONENT = 40.0
# It is floored here, so that its exponential cannot underflow.
_MIN_EXPONENT = -300.0
# The mean field holds about this many arrays at once, which should fit in the processor's cache.
_N_TEMPORARY_ARRAYS = 8
# This keeps a step of zero from being divided by.
_TINY = 1e-300


class Columns(NamedTuple):
    """These are the columns of a list of groups, in which a group can appear several times."""

    indices: np.ndarray  # among the columns of all the groups
    sizes: np.ndarray  # of each group in the list

    @classmethod
    def of(cls, groups: np.ndarray, all_sizes: np.ndarray) -> "Columns":
        """List the columns of these groups, given the sizes of all the groups."""
        sizes = all_sizes[groups]
        if all_sizes.max(initial=1) == 1:
            return cls(groups, sizes)
        n_columns_skipped = all_sizes.cumsum()[groups] - sizes.cumsum()
        return cls(np.repeat(n_columns_skipped, sizes) + np.arange(sizes.sum()), sizes)

    def sums(self, by_column: np.ndarray) -> np.ndarray:
        """Sum the last axis within each group."""
        if len(self.indices) == len(self.sizes):
            return by_column
        return np.add.reduceat(by_column, self.sizes.cumsum() - self.sizes, axis=-1)

    def repeated(self, by_group: np.ndarray) -> np.ndarray:
        """Repeat each group's value, on the last axis, for each of its columns."""
        if len(self.indices) == len(self.sizes):
            return by_group
        return np.repeat(by_group, self.sizes, axis=-1)


class TaskMessages(NamedTuple):
    """These are the likelihood messages of G groups, whose columns lie side by side."""

    score: np.ndarray  # h, (P, columns)
    information: np.ndarray  # c, (P, columns)
    sizes: np.ndarray  # (G,)
    # Given weights on the columns of a sorted list of groups, and that list, this gives Aw.
    times_information: Callable[[np.ndarray, np.ndarray], np.ndarray]
    # The logarithm of a constant factor of each message, which every Bayes factor includes.
    log_constants: np.ndarray | float = 0.0

    @classmethod
    def from_rotated(
        cls, score: np.ndarray, information: np.ndarray, rotation: np.ndarray, sizes: np.ndarray
    ) -> "TaskMessages":
        """Unrotate messages in which every rotated weight is independent, each (P, columns).

        For the rotation F, a column has the score Fᵀh and the information Fᵀdiag(c)F.
        """

        def times_information(weights: np.ndarray, groups: np.ndarray) -> np.ndarray:
            columns = Columns.of(groups, sizes).indices
            return rotation.T @ (information.take(columns, axis=1) * (rotation @ weights))

        return cls(rotation.T @ score, rotation.T**2 @ information, sizes, times_information)

    @classmethod
    def from_factors(
        cls,
        score: np.ndarray,
        own_information: np.ndarray,
        factors: np.ndarray,
        factor_information: np.ndarray,
        sizes: np.ndarray,
    ) -> "TaskMessages":
        """Make messages whose information is diag(δ) + Bᵀdiag(β)B, where B has only a few rows.

        δ is ``own_information``, (P, columns), and β is ``factor_information``, (rows, columns).
        """

        def times_information(weights: np.ndarray, groups: np.ndarray) -> np.ndarray:
            columns = Columns.of(groups, sizes).indices
            along_factors = factor_information.take(columns, axis=1) * (factors @ weights)
            return own_information.take(columns, axis=1) * weights + factors.T @ along_factors

        information = own_information + factors.T**2 @ factor_information
        return cls(score, information.clip(0), sizes, times_information)

    def with_information_times(
        self, factors: np.ndarray, mean: np.ndarray, mode: np.ndarray
    ) -> "TaskMessages":
        """Multiply each weight's information by a factor κ, and keep the score at ``mean``.

        A becomes diag(√κ)·A·diag(√κ). The old message peaks at ``mode``, and the new one is scaled
        down if it would be higher there. Otherwise any strong effect would gain from κ, against a
        prior that is still judged by the old message. All three arguments are (P, columns).
        """
        roots = np.sqrt(factors)

        def times_information(weights: np.ndarray, groups: np.ndarray) -> np.ndarray:
            group_roots = roots.take(Columns.of(groups, self.sizes).indices, axis=1)
            return group_roots * self.times_information(group_roots * weights, groups)

        all_groups = np.arange(len(self.sizes))

        def times_added_information(weights: np.ndarray) -> np.ndarray:
            old_product = self.times_information(weights, all_groups)
            return times_information(weights, all_groups) - old_product

        added_score = times_added_information(mean)
        gain_by_weight = mode * (added_score - times_added_information(mode) / 2)
        gain_at_mode = Columns.of(all_groups, self.sizes).sums(gain_by_weight.sum(0))
        return TaskMessages(
            self.score + added_score,
            factors * self.information,
            self.sizes,
            times_information,
            self.log_constants - gain_at_mode.clip(0),
        )


class Components(NamedTuple):
    """These are the posteriors of n components, sorted by group.

    Each is a product over the tasks, less the case in which no task takes part. So the expectation
    of any function that vanishes at zero is its expectation under the product, over ``nonempty``.
    """

    groups: np.ndarray  # (n,)
    rate_indices: np.ndarray  # (n,)
    variance_indices: np.ndarray  # (n,)
    columns: Columns
    log_bayes_factors: np.ndarray  # (n,)
    takes_part: np.ndarray  # the probability of each task under the product, (P, n)
    nonempty: np.ndarray  # the probability under the product that some task takes part, (n,)
    mean: np.ndarray  # h̃s, of a weight whose task takes part, (P, columns)
    variance: np.ndarray  # s, (P, columns)

    @property
    def places(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Give the components' places in an array of shape (rates, variances, G)."""
        return self.rate_indices, self.variance_indices, self.groups

    def task_probabilities(self, probabilities: np.ndarray) -> np.ndarray:
        """Give the probability of each component and each task together, (P, n)."""
        return self.takes_part * (probabilities / self.nonempty)

    def totals(self, values: np.ndarray, n_columns: int) -> np.ndarray:
        """Add up values on the components' columns, (rows, columns), by the groups' own columns."""
        indices = self.columns.indices
        totals = np.zeros((len(values), n_columns))
        if len(indices) > len(self.groups):  # The columns of single features are in order already.
            order = np.argsort(indices, kind="stable")
            indices, values = indices[order], values[:, order]
        columns, starts = np.unique(indices, return_index=True)
        totals[:, columns] = np.add.reduceat(values, starts, axis=1)
        return totals

    def moments(
        self, probabilities: np.ndarray, rotation: np.ndarray, n_columns: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Give what the components add to ⟨Fw⟩ and to ⟨(Fw)²⟩, each (P, n_columns).

        The components have these probabilities, and F is the rotation. Every task of a group must
        have its messages in the same coordinates.
        """
        weights = self.columns.repeated(probabilities / self.nonempty)
        takes_part = self.columns.repeated(self.takes_part)
        mean = takes_part * self.mean
        variance = takes_part * self.variance + mean * (self.mean - mean)
        rotated_mean = rotation @ mean
        weighted_mean = weights * rotated_mean
        from_variances = rotation**2 @ self.totals(weights * variance, n_columns)
        from_means = self.totals(weighted_mean * rotated_mean, n_columns)
        return self.totals(weighted_mean, n_columns), from_means + from_variances


def _log_one_minus_exp(exponent: np.ndarray) -> np.ndarray:
    """Give ln(1 − exp(exponent)), for a negative exponent."""
    return np.log(-np.expm1(exponent))


def _log_mean_over_subsets(log_total: np.ndarray, rates: np.ndarray, n_tasks: int) -> np.ndarray:
    """Give ln B, from T = Σ_p ln(1 + ρB_p/(1 − ρ)).

    The product Π_p (1 − ρ + ρB_p) is (1 − ρ)^P·exp(T), of which the empty set has exp(−T).
    """
    log_empty = n_tasks * np.log1p(-rates)
    return log_empty + log_total + _log_one_minus_exp(-log_total) - _log_one_minus_exp(log_empty)


def _split_exponential(exponents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give exp(x) up to a limit, and the sum over the tasks of how far x exceeds that limit."""
    capped = np.minimum(exponents, _MAX_EXPONENT)
    return np.exp(np.maximum(capped, _MIN_EXPONENT)), (exponents - capped).sum(-2)


def log_bayes_factors_without_links(
    messages: TaskMessages, rates: np.ndarray, variances: np.ndarray
) -> np.ndarray:
    """Give every component's ln B as if the tasks were independent, (rates, variances, G).

    ``variances`` has a row for each value of v, which holds one number or one for each task.
    """
    n_tasks = len(messages.score)
    n_groups = len(messages.sizes)
    columns = Columns.of(np.arange(n_groups), messages.sizes)
    log_totals = np.empty((len(rates), len(variances), n_groups))
    v = np.reshape(variances, (len(variances), -1, 1))
    odds_of_rates = (rates / (1 - rates))[:, None, None, None]
    for part in column_slices(v.T, len(rates) * messages.score.size + 1, fewest=1):
        by_weight = log_bayes_factor(messages.score, messages.information, v[part])
        by_task, excess = _split_exponential(columns.sums(by_weight))
        log_totals[:, part] = np.log1p(odds_of_rates * by_task).sum(-2) + excess
    return (
        _log_mean_over_subsets(log_totals, rates[:, None, None], n_tasks) + messages.log_constants
    )


class _MeanField(NamedTuple):
    """This holds what stays fixed while some components are fitted."""

    messages: TaskMessages
    groups: np.ndarray  # (n,)
    columns: Columns
    c: np.ndarray  # (P, columns)
    s: np.ndarray  # (P, columns)
    log_odds_at_zero: np.ndarray  # of each task's taking part, if h̃ is zero: (P, n)

    def take(self, is_kept: np.ndarray) -> "_MeanField":
        """Keep only some of the components."""
        groups = self.groups[is_kept]
        is_kept_column = self.columns.repeated(is_kept)
        c, s = self.c[:, is_kept_column], self.s[:, is_kept_column]
        columns = Columns.of(groups, self.messages.sizes)
        return _MeanField(self.messages, groups, columns, c, s, self.log_odds_at_zero[:, is_kept])

    def log_odds(self, shifted_h: np.ndarray) -> np.ndarray:
        return self.log_odds_at_zero + self.columns.sums(shifted_h**2 * self.s) / 2

    def implied_mean(self, shifted_h: np.ndarray) -> np.ndarray:
        odds_against = np.exp(-self.log_odds(shifted_h).clip(-_MAX_EXPONENT, _MAX_EXPONENT))
        return shifted_h * self.s / self.columns.repeated(1 + odds_against)

    def times_links(self, weights: np.ndarray) -> np.ndarray:
        """Multiply by L = A − diag c."""
        return self.messages.times_information(weights, self.groups) - self.c * weights

    def inner(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return self.columns.sums(np.einsum("pj,pj->j", left, right))


def _shifted_scores(field: _MeanField, h: np.ndarray, tolerances: np.ndarray) -> np.ndarray:
    """Find h̃. Most components settle after a step or two, and then leave the search.

    The mean m starts on the clearest task alone. Each step then moves it towards the mean that h̃
    implies, as far as is best along that line if the tasks keep their probabilities.
    """
    first_log_odds = field.log_odds(h)
    is_clearest = field.columns.repeated(first_log_odds == first_log_odds.max(0))
    m = is_clearest * field.implied_mean(h)
    result = shifted_h = h - field.times_links(m)
    places = np.arange(h.shape[1])  # in the result, of the columns that are still in the search
    direction = last_move = np.zeros_like(m)
    last_squared_length = np.full(len(field.groups), np.inf)

    for _ in range(_MAX_MEAN_FIELD_STEPS):
        move = field.implied_mean(shifted_h) - m
        squared_length = field.inner(move, move / field.s)
        is_moving = squared_length >= tolerances
        if not is_moving.any():
            break
        if not is_moving.all():
            kept = field.columns.repeated(is_moving)
            m, shifted_h, move, last_move, direction, places = (
                array[..., kept] for array in (m, shifted_h, move, last_move, direction, places)
            )
            field = field.take(is_moving)
            squared_length, last_squared_length, tolerances = (
                array[is_moving] for array in (squared_length, last_squared_length, tolerances)
            )

        # These are the conjugate directions of Polak and Ribière.
        scaled_move = move / field.s
        momentum = (field.inner(move - last_move, scaled_move) / last_squared_length).clip(0, 1)
        direction = move + field.columns.repeated(momentum) * direction
        last_move, last_squared_length = move, squared_length + _TINY

        linked_direction = field.times_links(direction)
        curvature = field.inner(direction, direction / field.s + linked_direction)
        step = field.inner(direction, scaled_move) / np.maximum(curvature, _TINY)
        step = field.columns.repeated(step.clip(0, _MAX_STEP_LENGTH))
        m += step * direction
        shifted_h -= step * linked_direction
        if shifted_h is not result:
            result[:, places] = shifted_h
    return result


def _mean_field(
    messages: TaskMessages,
    groups: np.ndarray,
    rates: np.ndarray,
    variances: np.ndarray,
    tolerances: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """Fit some components, and give the last five fields of ``Components``.

    ``rates`` is (n,), and ``variances`` is (P or 1, n). With L = A − diag c, the bound is

        ln B(h̃) + ((h − h̃)ᵀm − mᵀLm/2) / P(some task takes part)
    """
    columns = Columns.of(groups, messages.sizes)
    h = messages.score.take(columns.indices, axis=1)
    c = messages.information.take(columns.indices, axis=1)
    v = columns.repeated(variances)
    one_plus_vc = 1 + v * c
    log_odds_at_zero = np.log(rates / (1 - rates)) - columns.sums(np.log(one_plus_vc)) / 2
    field = _MeanField(messages, groups, columns, c, v / one_plus_vc, log_odds_at_zero)
    shifted_h = _shifted_scores(field, h, tolerances)

    odds, excess = _split_exponential(field.log_odds(shifted_h))
    log_total = np.log1p(odds).sum(0) + excess
    takes_part = odds / (1 + odds)
    nonempty = -np.expm1(-log_total)
    mean_if_taking_part = shifted_h * field.s
    m = columns.repeated(takes_part) * mean_if_taking_part
    correction = field.inner(m, h - shifted_h - field.times_links(m) / 2) / nonempty
    log_bayes_factors = _log_mean_over_subsets(log_total, rates, len(h)) + correction
    constants = messages.log_constants
    log_bayes_factors += constants[groups] if isinstance(constants, np.ndarray) else constants
    return log_bayes_factors, takes_part, nonempty, mean_if_taking_part, field.s


def fit_components(
    messages: TaskMessages,
    rates: np.ndarray,
    variances: np.ndarray,
    is_wanted: np.ndarray,
    tolerance: np.ndarray | float = _MIN_SQUARED_MOVE,
) -> Components:
    """Give the posteriors of the components that a mask marks, (rates, variances, G).

    ``variances`` is as for ``log_bayes_factors_without_links``. A component has settled once the
    squared length of its next move, in standard deviations, is under ``tolerance``, which
    broadcasts against the mask.
    """
    groups, rate_indices, variance_indices = np.nonzero(is_wanted.transpose(2, 0, 1))
    variances_by_task = np.reshape(variances, (len(variances), -1)).T
    columns = Columns.of(groups, messages.sizes)
    if not len(groups):
        one_each, by_task = np.zeros(0), np.zeros((len(messages.score), 0))
        posteriors = [one_each, by_task, one_each, by_task, by_task]
        return Components(groups, rate_indices, variance_indices, columns, *posteriors)

    values_per_component = len(messages.score) * int(messages.sizes.max())
    tolerances = np.broadcast_to(tolerance, is_wanted.shape)[rate_indices, variance_indices, groups]
    parts = [
        _mean_field(
            messages,
            groups[part],
            rates[rate_indices[part]],
            variances_by_task[:, variance_indices[part]],
            tolerances[part],
        )
        for part in column_slices(groups, _N_TEMPORARY_ARRAYS * values_per_component)
    ]
    posteriors = [np.concatenate(field, axis=-1) for field in zip(*parts, strict=True)]
    return Components(groups, rate_indices, variance_indices, columns, *posteriors)


def fit_likely_components(
    messages: TaskMessages, rates: np.ndarray, variances: np.ndarray, rough_log_odds: np.ndarray
) -> Components:
    """Fit the components that could matter, by their rough odds against the alternatives.

    An error in a component counts only in proportion to its probability, so an unlikely one is
    fitted less precisely. ``rough_log_odds`` is (rates, variances, G).
    """
    min_log_odds = np.log(MIN_COMPONENT_ODDS)
    log_probabilities = rough_log_odds - rough_log_odds.max((0, 1), initial=0)
    tolerances = _MIN_SQUARED_MOVE * np.exp(-log_probabilities.clip(min_log_odds))
    return fit_components(messages, rates, variances, rough_log_odds > min_log_odds, tolerances)
