"""This module fits the sparse part of W as a sum of single effects, over a background.

``one_effect`` defines a single effect. The effects are fitted by coordinate ascent: each in turn is
removed and placed again, given the residuals of all the others. An effect ranges only over the
*neighbours* of its *lead*, which is its likeliest group. The expected counts of the effects and the
variance of the background are learnt along the way, and effects are added and dropped.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg.blas import dgemm
from scipy.special import expit

from ...models._constants import DETECTABLE_Z_SQUARED
from ..conditionals.background import best_variance
from ..data.rows import row_slices
from ..numerics.backend import column_slices, one_blas_thread
from .one_effect import (
    Background,
    Effect,
    Odds,
    Regression,
    effect_posterior,
    posterior_odds,
)

# A group is a neighbour of a lead if their correlation is at least this.
_MIN_NEIGHBOUR_CORRELATION = 0.3
# A fit can spread one effect over near copies. So an effect starts with the fit's weights on all
# the groups whose correlation with its lead is above this.
_NEAR_COPY_CORRELATION = 0.9
# A group can be the lead of an initial effect if its squared z-scores in the fit sum to over this.
_MIN_LEAD_Z_SQUARED = 1

# An effect is dropped unless it has posterior odds above this, since it is then probably absent.
_MIN_ODDS_TO_KEEP = 0.25
# It must also have a Bayes factor above this, so that the prior alone cannot keep it.
_MIN_BAYES_FACTOR_TO_KEEP = 3.0
# A new effect is tried around any group whose odds alone are above this.
_MIN_ODDS_TO_TRY = 0.02
# It is tried only if the odds of the group and its neighbours sum to more than this. An effect with
# a lower sum would be too unlikely to keep.
_MIN_ODDS_TO_PLACE = 0.15
# A group that has been tried is tried again only once the logarithm of its odds has risen this far.
# A doubtful effect would otherwise be added and dropped for ever.
_MIN_RISE_TO_RETRY = 0.5

# The bound on v₀ is relaxed if the data leave less than this proportion of the background unknown.
_MIN_UNDETERMINED_TO_BOUND = 0.2
# This keeps that proportion from being zero.
_TINY = 1e-12
# This keeps the relative size of an effect finite if its old size was zero.
_TINY_SECOND_MOMENT = 1e-24

# The ascent has settled if no inclusion probability, and no ln λ, moves by more than this.
_TOLERANCE = 0.03
# One effect has settled if its probability and its relative size move by less than this.
_SETTLED_DISTANCE = 0.015
# Searching all the groups is costly, so until the ascent settles it is done only this often.
_ROUNDS_BETWEEN_SEARCHES = 5
# The ascent stops after this many rounds, even if it has not settled.
_MAX_ROUNDS = 30
# This limits rounds × effects × P(P + r), so hundreds of effects on hundreds of tasks get fewer.
_MAX_WORK = 1e9


class _InitialEffect(NamedTuple):
    """This is a part of the fit's weights, which a single effect will replace."""

    lead: int
    columns: np.ndarray


def _weighted_fit_squares(
    precisions: np.ndarray, weights: np.ndarray, features: np.ndarray
) -> float:
    """Give Σ λ·fit², where fit = weights·features. For one feature, the fit need not be formed."""
    if len(features) == 1:
        return float(weights[:, 0] ** 2 @ precisions @ features[0] ** 2)
    return float((precisions * (weights @ features) ** 2).sum())


def _distance(old: Effect, new: Effect) -> float:
    """Give the larger of the changes in an effect's probability on its lead, and in its size."""
    probability_change = new.probabilities[new.groups == old.lead].sum() - old.probabilities.max()
    size_ratio = np.sqrt(new.second_moment.sum() / (old.second_moment.sum() + _TINY_SECOND_MOMENT))
    return max(abs(probability_change), abs(size_ratio - 1))


def _max_background_variance(model: Regression) -> float:
    """Give the bound on v₀, which is relaxed if a background alone would be well determined.

    Such a background hides nothing, as each of its weights has a clear sign. It can then stand in
    for a dense set of large effects, which single effects fit poorly.
    """
    components = model.components
    task_variances = np.asarray(model.tasks.variances)
    variance = best_variance(components, task_variances, model.response**2)
    n_determined = (1 - components.precisions(variance * task_variances)).sum(1).mean()
    n_features = max(np.count_nonzero(model.features.norms), len(components.spectrum), 1)
    undetermined = 1 - n_determined / n_features + _TINY
    return model.max_background_variance * max(_MIN_UNDETERMINED_TO_BOUND / undetermined, 1) ** 2


class SingleEffects:
    """This is the state of the ascent."""

    expected_counts: np.ndarray  # (types, grid points)
    background: Background

    def __init__(self, model: Regression, weights: np.ndarray):
        """Start from the largest of a fit's weights, which are P×D and not rotated."""
        self.model = model
        self.features = model.features
        self.residuals = model.response.copy()
        self.effects: list[Effect] = []
        # These are the odds of one more effect on each group, in pieces, from the latest search.
        self.further_odds: list[Odds] = []
        self.n_rounds = 0
        self.max_background_variance = _max_background_variance(model)
        self._known_neighbours: dict[int, np.ndarray] = {}
        self._settled_leads: set[int] = set()
        self._log_odds_when_tried = np.full(self.features.n_groups, -np.inf)

        initial_effects = self._subtract_initial_effects(weights)
        n_tasks, n_rotated_rows = self.residuals.shape
        work_per_round = len(initial_effects) * n_tasks * (n_tasks + n_rotated_rows) + 1
        affordable_rounds = _MAX_WORK // work_per_round
        self.max_rounds = np.clip(affordable_rounds, _ROUNDS_BETWEEN_SEARCHES, _MAX_ROUNDS)

        self._update_expected_counts(n_unplaced=len(initial_effects))
        self._update_background()
        with one_blas_thread():
            for lead, columns in initial_effects:
                self.residuals += self._fit_of(weights, columns)
                self._place(lead, self._neighbours(lead))

    # --- The start ---

    def _fit_of(self, weights: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Give the rotated fit of some columns of the unrotated weights, P×r."""
        return self.model.tasks.forward @ weights[:, columns] @ self.features.matrix[columns]

    def _initial_leads(self, weights: np.ndarray) -> list[int]:
        """List the groups that may lead an initial effect, with the strongest first."""
        n_groups = self.features.n_groups
        by_column = self.features.norms**2 * ((self.model.tasks.forward @ weights) ** 2).sum(0)
        z_squared = self.features.group_sums(by_column, np.arange(n_groups))
        leads = np.argsort(-z_squared)[: np.count_nonzero(z_squared > _MIN_LEAD_Z_SQUARED)]
        clear_leads = leads[z_squared[leads] > DETECTABLE_Z_SQUARED]

        n_rotated_rows = self.residuals.shape[1]
        if n_groups > n_rotated_rows and len(clear_leads) > self.model.n_rows / 2:
            # The fit interpolates, and its effects would leave the background nothing.
            return []
        # It is quicker to find the neighbours of many groups at once than one by one.
        self._find_neighbours(np.sort(clear_leads))
        return leads.tolist()

    def _subtract_initial_effects(self, weights: np.ndarray) -> list[_InitialEffect]:
        """Gather the fit's weights into detectable effects, and subtract their fits."""
        initial_effects = []
        is_free = np.isfinite(self.model.log_group_shares)
        for lead in self._initial_leads(weights):
            if not is_free[lead]:
                continue
            neighbours = self._neighbours(lead)
            correlations = self.features.correlations(np.array([lead]), neighbours)[0]
            is_near_copy = (correlations > _NEAR_COPY_CORRELATION) | (neighbours == lead)
            groups = neighbours[is_free[neighbours] & is_near_copy]
            columns = self.features.columns_of(groups)
            fit = self._fit_of(weights, columns)
            if (fit**2).sum() > DETECTABLE_Z_SQUARED:
                is_free[groups] = False
                self.residuals -= fit
                initial_effects.append(_InitialEffect(lead, columns))
        return initial_effects

    # --- Neighbours ---

    def _find_neighbours(self, leads: np.ndarray) -> None:
        """Find and remember the neighbours of these groups, among those that can have an effect."""
        can_have_effect = np.isfinite(self.model.log_group_shares)
        floats_per_lead = self.features.n_columns * int(self.features.group_sizes.max())
        for rows in row_slices(len(leads), floats_per_lead):
            is_correlated = self.features.correlations(leads[rows]) >= _MIN_NEIGHBOUR_CORRELATION
            masks = is_correlated & can_have_effect
            for lead, is_neighbour in zip(leads[rows].tolist(), masks, strict=True):
                self._known_neighbours[lead] = np.flatnonzero(is_neighbour)

    def _neighbours(self, lead: int) -> np.ndarray:
        """List the neighbours of a group, which include the group itself."""
        if lead not in self._known_neighbours:
            self._find_neighbours(np.array([lead]))
        return self._known_neighbours[lead]

    # --- One effect ---

    def _factors_of_fit(self, effect: Effect) -> tuple[np.ndarray, np.ndarray]:
        """Give an effect's rotated mean weights and their features, whose product is its fit."""
        weights = np.asarray(self.model.tasks.forward) @ effect.mean
        return weights, self.features.matrix[self.features.columns_of(effect.groups)]

    def _subtract_fit(self, weights: np.ndarray, features: np.ndarray) -> None:
        """Subtract weights·features from the residuals, in one pass over them."""
        self.residuals = dgemm(
            alpha=-1, a=features.T, b=weights.T, beta=1, c=self.residuals.T, overwrite_c=True
        ).T

    def _odds(self, groups: np.ndarray, lead: int | None = None) -> Odds:
        """Give the odds of one more effect on each of these groups."""
        return posterior_odds(
            self.model,
            self.background,
            self.expected_counts,
            self.residuals,
            groups,
            lead=lead,
        )

    def _place(self, lead: int, groups: np.ndarray) -> Effect | None:
        """Add an effect among these groups and return it, unless it is probably absent."""
        odds = self._odds(groups, lead)
        log_odds = np.logaddexp.reduce(odds.log_odds_by_group())
        total_count = self.expected_counts.sum()
        prior_odds = total_count * np.exp(self.model.log_group_shares[groups]).sum()
        is_supported = log_odds > np.log(
            max(_MIN_ODDS_TO_KEEP, _MIN_BAYES_FACTOR_TO_KEEP * prior_odds)
        )
        if not is_supported:
            return None

        if_present = effect_posterior(self.model, self.background, odds, log_odds)
        if_present = if_present.without_negligible_groups(self.features)
        weights, features = self._factors_of_fit(if_present)

        # Ψ is held, but without this effect the noise would be estimated as larger. That would
        # reduce the effect's log-likelihood ratio from z²/2 to N ln(1 + z²/N)/2.
        z_squared = _weighted_fit_squares(self.background.precisions, weights, features)
        z_squared /= self.model.relative_design_effects[lead]
        n_rows = self.model.n_rows
        log_odds -= (z_squared - n_rows * np.log1p(z_squared / n_rows)) / 2
        probability = expit(log_odds)

        # The effect adds to the expected counts only as far as it would be believed if just one
        # effect were expected. Otherwise, doubtful effects would vouch for each other.
        probability_alone = expit(log_odds - np.log(total_count))
        effect = if_present.scaled(probability)
        self.effects.append(effect._replace(counts=probability_alone * if_present.counts))
        self._subtract_fit(probability * weights, features)
        return effect

    # --- The hyperparameters ---

    def _update_expected_counts(self, n_unplaced: int = 0) -> None:
        """Count the effects of each type and variance.

        One imaginary effect, and any that are not placed yet, are spread evenly over the variances.
        Half of them are shared, and the rates divide the other half.
        """
        n_rates = len(self.model.rates)
        n_points = len(self.model.shared_variances)
        type_proportions = np.append(max(n_rates, 1), np.ones(n_rates)) / max(2 * n_rates, 1)
        counts = np.outer(type_proportions, np.full(n_points, (1 + n_unplaced) / n_points))
        for effect in self.effects:
            counts += effect.counts
        self.expected_counts = counts

    def _fit_variances(self) -> np.ndarray:
        """Give the variance of the effects' fit in each rotated task and row, P×r."""
        weight_variances = np.zeros((len(self.residuals), self.features.n_columns))
        for effect in self.effects:
            columns = self.features.columns_of(effect.groups)
            weight_variances[:, columns] += effect.conditional_variance
        is_used = weight_variances.any(0)
        return weight_variances[:, is_used] @ self.features.squares[is_used]

    def _update_background(self) -> bool:
        """Estimate v₀, and say whether it was updated. A move too small to matter is not made."""
        components = self.model.components
        task_variances = np.asarray(self.model.tasks.variances)
        expected_squares = self.residuals**2 + self._fit_variances()
        variance = best_variance(components, task_variances, expected_squares)
        variance = min(variance, self.max_background_variance)
        if self.effects:
            precisions = components.precisions(variance * task_variances)
            if np.abs(np.log(precisions / self.background.precisions)).max() < _TOLERANCE:
                return False
        self.background = Background.of(self.model, variance)
        return True

    # --- The ascent ---

    def _inclusion_probabilities(self) -> np.ndarray:
        """Give the probability that some effect lies on each group, (Q,)."""
        has_none = np.ones(self.features.n_groups)
        for effect in self.effects:
            has_none[effect.groups] *= (1 - effect.probabilities).clip(0)
        return 1 - has_none

    def _search_for_effects(self) -> bool:
        """Try a new effect around each promising group, and say whether any was added."""
        n_effects_before = len(self.effects)
        all_groups = np.arange(self.features.n_groups)
        floats_per_group = self.model.shared_variances.size * int(self.features.group_sizes.max())
        pieces = column_slices(all_groups, floats_per_group)
        self.further_odds = [self._odds(all_groups[piece]) for piece in pieces]
        if self.n_rounds >= self.max_rounds:
            return False

        log_odds = np.concatenate([odds.log_odds_by_group() for odds in self.further_odds])
        is_untried = log_odds > np.log(_MIN_ODDS_TO_TRY)
        for lead in np.argsort(-log_odds)[: is_untried.sum()].tolist():
            if is_untried[lead]:
                neighbours = self._neighbours(lead)
                is_untried[neighbours] = False
                can_be_kept = np.logaddexp.reduce(log_odds[neighbours]) > np.log(_MIN_ODDS_TO_PLACE)
                has_risen = log_odds[lead] > self._log_odds_when_tried[lead] + _MIN_RISE_TO_RETRY
                if not (can_be_kept and has_risen):
                    continue
                self._log_odds_when_tried[lead] = log_odds[lead]
                if self._place(lead, neighbours):
                    self._settled_leads.difference_update(neighbours.tolist())
        return len(self.effects) > n_effects_before

    def _place_again(self, effect: Effect, tries_all_neighbours: bool) -> None:
        """Remove an effect and place it again. If it barely moves, note that it has settled."""
        weights, features = self._factors_of_fit(effect)
        self._subtract_fit(-weights, features)
        lead = effect.lead
        placed = self._place(
            lead, self._neighbours(lead) if tries_all_neighbours else effect.groups
        )
        if placed is not None and _distance(effect, placed) < _SETTLED_DISTANCE:
            self._settled_leads.add(placed.lead)

    def _run_round(self) -> bool:
        """Update the expected counts, v₀ and the effects in turn. Say whether anything has moved.

        Only every few rounds is each effect updated, and allowed to go back to a neighbour that it
        had all but ruled out. The other rounds pass over the effects that have settled.
        """
        is_full_round = self.n_rounds % _ROUNDS_BETWEEN_SEARCHES == 0
        self.n_rounds += 1
        pip_before = self._inclusion_probabilities()
        self._update_expected_counts()
        has_background_moved = self._update_background()
        if is_full_round or has_background_moved:
            self._settled_leads.clear()

        old_effects = self.effects
        self.effects = []
        with one_blas_thread():
            for effect in old_effects:
                if effect.lead in self._settled_leads:
                    self.effects.append(effect)
                else:
                    self._place_again(effect, tries_all_neighbours=is_full_round)

        if old_effects and has_background_moved:
            return True
        return np.abs(self._inclusion_probabilities() - pip_before).max() > _TOLERANCE

    def ascend(self) -> None:
        """Run rounds until the effects have settled, and a search finds no more.

        Until they have settled, there is also a search every few rounds.
        """
        while True:
            has_moved = self._run_round()
            if has_moved and self.n_rounds < self.max_rounds:
                if self.n_rounds % _ROUNDS_BETWEEN_SEARCHES == 0:
                    self._search_for_effects()
            elif not self._search_for_effects():
                return
