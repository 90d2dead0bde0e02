"""This module combines the causes of a design effect, and repeats until the estimates settle.

A fit spends some of any dependence on features that have no effect, which hides it from the
residuals. So the residuals are taken without the effects that fail to hold between close rows. Then
each feature loses its weights as far as δ explains its evidence, the residuals show more of the
dependence, and δ grows. The fit's own weights are not changed.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...data.problem import Problem
from ...data.random_effects import level_membership
from ...posterior.fit import Fit
from ..working_data import ObservationScores, fitted_likelihoods, observation_scores
from .causes import (
    TINY,
    Scores,
    from_levels,
    from_order,
    from_unequal_noise,
    regress_out,
    sorting_columns,
    weight_confidence,
)
from .curves import find_curves
from .local_effects import LocalEffects, local_effects
from .neighbours import Neighbourhoods, from_neighbours
from .sample import Sample, take_sample

# The tests rely on the normal approximation, and so need at least this many rows.
_MIN_ROWS = 20
# There are at most this many rounds...
_MAX_ROUNDS = 6
# ...and they stop once no group's kept share of its weights falls by more than this.
_TOLERANCE = 0.05
# A feature that keeps more than this share of its weights may have a real curve too.
_MIN_SHARE_OF_REAL_EFFECT = 0.5

# The features are regressed on at most this many active ones, and on at most this share of n.
_MAX_ACTIVE_FEATURES = 50
_MAX_ACTIVE_PROPORTION = 0.2
# This penalty, for each row, leaves near copies of an active feature with near copies of its δ.
_ACTIVE_RIDGE = 0.05
# The covariates have this penalty, which only allows for their being collinear.
_COVARIATE_RIDGE = 1e-6
# A feature that varies in few rows shows its usual value as the median of about this many rows.
_N_ROWS_FOR_MEDIANS = 200
# A row's leverage counts as at most this.
_MAX_LEVERAGE = 0.75
# Every observation counts as having this much more information, relative to its task's mean. An
# outlier under Student-t noise has none.
_ADDED_INFORMATION = 0.02


class Cause(NamedTuple):
    """This is one reason for design effects."""

    kind: str  # "noise", "weights", "order", "neighbours", "levels" or "imputation"
    by_feature: np.ndarray  # δ from this cause alone, (D,)
    column: str = ""  # of the random effect, for "levels"


class DesignEffects(NamedTuple):
    """These are the factors by which the evidence is overstated. None of them is below 1."""

    by_weight: np.ndarray  # (P, D); equal within a group, but a covariate has one for each task
    typical: float  # of a feature that is taken at random
    causes: list[Cause]

    @classmethod
    def none(cls, fit: Fit) -> "DesignEffects":
        """Give those of independent rows."""
        return cls(np.ones(fit.estimates.std.shape), 1.0, [])

    @property
    def by_feature(self) -> np.ndarray:
        """Give each feature's largest δ, (D,)."""
        return self.by_weight.max(0)

    @property
    def from_dependence(self) -> float:
        """Give the largest δ that is due to the rows' order or to their neighbours."""
        dependent = (cause for cause in self.causes if cause.kind in ("order", "neighbours"))
        return max((float(cause.by_feature.max()) for cause in dependent), default=1.0)


class _Evidence(NamedTuple):
    """This is what the fit claims for the K sampled features, which fall into groups."""

    group_of_column: np.ndarray  # from zero, (K,); each covariate is a group by itself
    weights: np.ndarray  # standardised, and zero for a covariate, P×K
    z_squared: np.ndarray  # of each weight, P×K
    strength: np.ndarray  # its group's total z², over what chance could give any group, (K,)

    def by_group(self, design_effects: np.ndarray) -> np.ndarray:
        """Reduce an estimate, (1 + P, K), to the δ that divides each group's total z² as much."""
        by_task = np.maximum(design_effects[0], design_effects[1:])
        z_squared = self.z_squared + TINY
        before = np.bincount(self.group_of_column, z_squared.sum(0))
        after = np.bincount(self.group_of_column, (z_squared / by_task).sum(0))
        return (before / after)[self.group_of_column]


def _evidence(problem: Problem, fit: Fit, sample: Sample, information: np.ndarray) -> _Evidence:
    """Work out the evidence from the observations' information, n×P."""
    groups = fit.preprocessing.group_of_feature[sample.features]
    groups = np.where(sample.is_covariate, -1 - np.arange(len(groups)), groups)
    _, group_of_column, sizes = np.unique(groups, return_inverse=True, return_counts=True)

    weights = np.where(sample.is_covariate, 0.0, fit.standardized[:, sample.features])
    precisions = (information.T * sample.sample_weights) @ sample.columns**2 / sample.proportion
    z_squared = weights**2 * precisions
    # This is the bound of Laurent and Massart on a χ², for the largest among all the groups.
    dof = problem.n_tasks * sizes
    log_n_groups = np.log(1 + len(problem.layout.sizes) + problem.n_excluded)
    by_chance = dof + 2 * np.sqrt(dof * log_n_groups) + 2 * log_n_groups
    strength = np.bincount(group_of_column, z_squared.sum(0)) / by_chance
    return _Evidence(group_of_column, weights, z_squared, strength[group_of_column])


def _within_levels(sample: Sample, row_weights: np.ndarray) -> np.ndarray:
    """Subtract from the columns most of each level's means, as its random effect would."""
    columns = sample.columns
    for codes in sample.levels.values():
        membership = level_membership(codes, codes.max() + 1)
        totals = membership @ row_weights + row_weights.mean()
        columns = columns - membership.T @ (membership * row_weights @ columns / totals[:, None])
    return columns


def _regressed_columns(
    sample: Sample, active: np.ndarray, row_weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Give the columns less their ridge regression on the active ones, and each row's leverage.

    The regression is on the covariates and a constant too. What it leaves of an active column is
    proportional to what a regression on the other columns would leave.
    """
    columns = _within_levels(sample, row_weights)
    covariates = np.flatnonzero(sample.is_covariate)
    predictors = np.column_stack(
        [columns[:, active], columns[:, covariates], np.ones(len(columns))]
    )
    weighted = predictors.T * row_weights
    products = weighted @ predictors
    ridges = np.repeat([_ACTIVE_RIDGE, _COVARIATE_RIDGE], [len(active), len(covariates) + 1])
    gains = np.linalg.solve(products + np.diag(ridges * products.diagonal() + TINY), weighted)

    remainders = columns - predictors @ (gains @ columns)
    remainders /= np.sqrt((remainders**2).mean(0)) + TINY
    leverage = (predictors * gains.T).sum(1) * sample.score_weights / sample.sample_weights
    return remainders, leverage.clip(0, _MAX_LEVERAGE)


def _in_standard_units(
    sample: Sample, score: np.ndarray, information: np.ndarray, active: np.ndarray
) -> Scores:
    """Put the observations' scores and information, n×P each, into the units of ``Scores``."""
    w = sample.sample_weights
    is_observed = ~np.isnan(sample.targets)
    information = information / (w @ information / (w @ is_observed + TINY) + TINY)
    information += _ADDED_INFORMATION * is_observed
    columns, leverage = _regressed_columns(sample, active, w * information.mean(1))
    unscaled = Scores(columns, score, information, w, sample.score_weights)
    return unscaled.with_residuals(score / (1 - leverage[:, None]))


def _active_columns(evidence: _Evidence, kept_shares: np.ndarray, n_rows: int) -> np.ndarray:
    """List the columns that still seem to have an effect, with the clearest first."""
    strength = evidence.strength * kept_shares**2
    max_count = min(_MAX_ACTIVE_FEATURES, int(_MAX_ACTIVE_PROPORTION * n_rows))
    return np.argsort(-strength)[: min(np.count_nonzero(strength > 1), max_count)]


class _Estimates(NamedTuple):
    """These are the estimates from each cause, (1 + P, K)."""

    noise: np.ndarray
    order: np.ndarray
    neighbours: np.ndarray
    levels: dict[str, np.ndarray]  # by the random effect's column

    @property
    def from_dependence(self) -> np.ndarray:
        """Give the larger of two estimates, as both can show the same dependence."""
        return np.maximum(self.order, self.neighbours)

    @property
    def combined(self) -> np.ndarray:
        """Combine them all. The sum over levels already allows for unequal noise."""
        return np.max([self.noise * self.from_dependence, *self.levels.values()], axis=0)


class _Estimator:
    """This holds what the rounds of one estimate share."""

    def __init__(self, problem: Problem, fit: Fit, sample: Sample):
        self.sample = sample
        self.estimates = fit.estimates
        self.likelihoods = fitted_likelihoods(problem, fit)
        self.at_fit = self._derivatives(sample.fitted_values)
        score, information = self.at_fit
        self.evidence = _evidence(problem, fit, sample, information)
        self.neighbourhoods = Neighbourhoods.of(sample, self.evidence.group_of_column)
        self.sorted_by = sorting_columns(sample.targets)
        stride = max(len(sample.columns) // _N_ROWS_FOR_MEDIANS, 1)
        is_varying = sample.columns != np.median(sample.columns[::stride], axis=0)
        self.n_varying_rows = sample.sample_weights @ is_varying
        self.curves = find_curves(sample.columns, self.evidence.strength, score)

        spaces = self.neighbourhoods.whole
        self.are_curves_real = self.curves.hold_locally(score, spaces[0].differences)
        if self.are_curves_real:
            score = self.curves.taken_out_of(score, is_real=~sample.is_covariate)

        def local_effects_by(differences: Callable[[np.ndarray], np.ndarray]) -> LocalEffects:
            return local_effects(
                differences(sample.columns),
                differences(score),
                self.evidence.weights,
                information.mean(0),
            )

        local = [local_effects_by(space.differences) for space in spaces]
        self.share_between_neighbours = min(effects.overall for effects in local)
        # Sorting by a target takes every effect out of the differences between adjacent rows.
        if not self.sorted_by.size:
            local.append(local_effects_by(functools.partial(np.diff, axis=0)))
        self.local_shares = np.min([effects.by_column for effects in local], axis=0)

    def _derivatives(self, fitted_values: np.ndarray) -> ObservationScores:
        with np.errstate(invalid="ignore"):  # the NaN of a missing target is masked
            score, information = observation_scores(
                self.sample.targets, fitted_values, self.estimates, self.likelihoods
            )
        return ObservationScores(score, information.clip(0))

    def _scores(self, kept_shares: np.ndarray) -> Scores:
        """Give the scores of a fit that keeps only these shares of each column's weights."""
        sample = self.sample
        derivatives = self.at_fit
        if (kept_shares < 1).any():
            lost_fit = sample.columns @ ((1 - kept_shares) * self.evidence.weights).T
            lost_fit = regress_out(lost_fit, sample.columns[:, sample.is_covariate])
            derivatives = self._derivatives(sample.fitted_values - lost_fit)
        active = _active_columns(self.evidence, kept_shares, len(sample.targets))
        return _in_standard_units(sample, *derivatives, active)

    def estimate(self, kept_shares: np.ndarray) -> _Estimates:
        """Estimate δ from each cause, at a fit that keeps these shares of the weights."""
        sample = self.sample
        scores = self._scores(kept_shares)
        order = from_order(scores, self.sorted_by)
        levels = {name: from_levels(scores, codes) for name, codes in sample.levels.items()}

        is_real = (kept_shares > _MIN_SHARE_OF_REAL_EFFECT) | self.are_curves_real
        is_real &= ~sample.is_covariate
        straight = scores.with_residuals(self.curves.taken_out_of(scores.residuals, is_real))
        # Neighbours that are also adjacent in the file are in the sample together.
        proportion = 1.0 if (order > 1).any() else sample.proportion
        neighbours = from_neighbours(
            straight, self.neighbourhoods, proportion, self.share_between_neighbours
        )
        return _Estimates(
            from_unequal_noise(straight, self.n_varying_rows), order, neighbours, levels
        )

    def settled_estimate(self) -> _Estimates:
        """Take weights away as far as δ explains their evidence, until no more go."""
        kept_shares = self.local_shares
        estimates = self.estimate(kept_shares)
        if (kept_shares < 1).any() and (estimates.from_dependence == 1).all():
            kept_shares = np.ones(len(kept_shares))  # The effects are curved, and not spurious.
            estimates = self.estimate(kept_shares)

        for _ in range(_MAX_ROUNDS):
            excess = self.evidence.by_group(estimates.combined) - 1
            new_shares = (1 - excess / (self.evidence.strength + TINY)).clip(0, kept_shares)
            falls = (kept_shares - new_shares)[~self.sample.is_covariate]
            if falls.max(initial=0) < _TOLERANCE:
                break
            kept_shares = new_shares
            estimates = self.estimate(kept_shares)
        return estimates


def _for_all_features(fit: Fit, sample: Sample, by_column: np.ndarray) -> np.ndarray:
    """Extend the sampled features' δ to all features, (D,). The others get the typical δ."""
    by_feature = np.full(len(fit.preprocessing.x_mean), _typical(sample, by_column))
    by_feature[sample.features] = by_column
    return by_feature


def _typical(sample: Sample, by_column: np.ndarray) -> float:
    """Give the median δ of the features that stand for all."""
    return float(np.median(by_column[sample.is_typical])) if sample.is_typical.any() else 1.0


def _from_rows(problem: Problem, fit: Fit, is_candidate: np.ndarray) -> DesignEffects:
    """Estimate δ from the scores of the rows."""
    if problem.source.rows is None or problem.source.summary.n_rows < _MIN_ROWS:
        return DesignEffects.none(fit)
    sample = take_sample(problem, fit, is_candidate)
    if not len(sample.features) or len(sample.targets) < _MIN_ROWS:
        return DesignEffects.none(fit)
    estimator = _Estimator(problem, fit, sample)
    estimates = estimator.settled_estimate()
    evidence = estimator.evidence
    combined = estimates.combined
    by_column = evidence.by_group(combined)

    by_weight = np.tile(_for_all_features(fit, sample, by_column), (problem.n_tasks, 1))
    by_task = np.maximum(combined[0], combined[1:])
    by_weight[:, sample.features[sample.is_covariate]] = by_task[:, sample.is_covariate]
    by_cause = {
        **{("levels", name): estimate for name, estimate in estimates.levels.items()},
        (
            "weights" if weight_confidence(sample.score_weights) == 1 else "noise",
            "",
        ): estimates.noise,
        ("order", ""): estimates.order,
        ("neighbours", ""): estimates.neighbours,
    }
    causes = [
        Cause(kind, _for_all_features(fit, sample, evidence.by_group(estimate)), column)
        for (kind, column), estimate in by_cause.items()
        if (estimate > 1).any()
    ]
    return DesignEffects(by_weight, _typical(sample, by_column), causes)


def design_effects(problem: Problem, fit: Fit, is_candidate: np.ndarray) -> DesignEffects:
    """Estimate δ for the covariates, and for the groups of the features that are candidates.

    It includes the factor by which any imputed values overstate their features' evidence.
    """
    effects = _from_rows(problem, fit, is_candidate)
    by_feature = problem.source.imputation_design_effects
    if by_feature is None or (by_feature == 1).all():
        return effects
    groups = fit.preprocessing.group_of_feature
    by_group = np.ones(groups.max() + 2)  # The covariates have the group −1, which is the last.
    np.maximum.at(by_group, groups, by_feature)
    by_feature = np.where(groups < 0, by_feature, by_group[groups])
    causes = [*effects.causes, Cause("imputation", by_feature)]
    return DesignEffects(effects.by_weight * by_feature, effects.typical * by_feature.min(), causes)
