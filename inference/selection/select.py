"""This module decides which features matter, in agreement with the credible sets.

It starts from the method's estimates, and makes them more cautious where features are correlated
or rare, and where the rows are unequal or dependent.
"""

import dataclasses

import numpy as np
from scipy.special import ndtr

from ..conditionals.group_features import RotatedFeatures
from ..conditionals.working_response import WorkingResponse
from ..data.problem import Problem
from ..data.products import COLLINEAR_CORRELATION
from ..data.rows import row_slices
from ..numerics.backend import NUMPY
from ..posterior.building import inclusion_by_feature
from ..posterior.credible_sets import DEFAULT_LEVEL, MIN_PURITY, min_std_for_lfsr, with_pip
from ..posterior.fit import Fit, SelectionSource
from ..posterior.weights import GaussianWeights, IndependentWeights
from .design_effects.estimate import DesignEffects, design_effects
from .explained import explained_variance
from .genetic_variance import genetic_variance
from .marginals import Marginals, marginals
from .nested_sets import nested_sets
from .second_model import (
    fit_second_model,
    hierarchy_with_background,
    is_dense_term,
    principal_components,
)
from .single_effects import SingleEffects
from .tails import tail_corrections
from .working_data import working_response_at

# A feature is far from being selected, and needs no second look, unless it has an lfsr below this.
_MAX_CANDIDATE_LFSR = 0.2
# It is also looked at if its inclusion probability is above this.
_MIN_CANDIDATE_PIP = 0.01
# The second model rejects a group if the lfsr of each of its weights is above this.
_MIN_REJECTED_LFSR = 0.5
# Two models that differ only in how they divide effects have fitted values that differ by about
# this proportion, κ, of their posterior variance.
_USUAL_DISAGREEMENT = 0.25
# From this design effect on, a group is judged wholly as the second model judges it.
_DESIGN_EFFECT_OF_FULL_DOUBT = 1.3
# This keeps a variance of zero from being divided by.
_TINY = 1e-300


def select(problem: Problem, fit: Fit) -> tuple[Fit, DesignEffects]:
    """Give the fit with its selection: which features matter, and how much they explain.

    A sampler that can switch groups off finds its sets among its draws. Any other method gets them
    from a second model, of single effects. That model also judges the groups that have a design
    effect, under every method.
    """
    with NUMPY.running(max(problem.n_components, problem.n_tasks)):
        working = working_response_at(problem, fit)
        estimates = fit.estimates
        pip = np.zeros(estimates.lfsr.shape[1]) if estimates.pip is None else estimates.pip
        effects = design_effects(problem, fit, _is_candidate(estimates.lfsr.min(0), pip))
        hierarchy = hierarchy_with_background(problem)
        components = principal_components(problem, fit, hierarchy)
        if fit.selection.source != SelectionSource.DRAWS or effects.causes:
            single_effects = fit_second_model(problem, fit, working, effects, hierarchy, components)
            fit = _with_second_model(problem, fit, working, effects, single_effects)
        fit = _with_design_effects(fit, effects)
        fit = _with_tail_corrections(problem, fit)
        fit = fit.with_selection(names_tasks_by_lfsr=True)
        explained = explained_variance(problem, fit, working)
        genetic = genetic_variance(problem, fit, working, components)
        return fit.with_selection(explained=explained, genetic=genetic), effects


def _is_candidate(smallest_lfsr: np.ndarray, pip: np.ndarray) -> np.ndarray:
    """Mark the features or groups that are near enough to selection to need a second look."""
    return (smallest_lfsr < _MAX_CANDIDATE_LFSR) | (pip > _MIN_CANDIDATE_PIP)


def _with_second_model(
    problem: Problem,
    fit: Fit,
    working: WorkingResponse[np.ndarray],
    effects: DesignEffects,
    single_effects: SingleEffects,
) -> Fit:
    """Give the fit the second model's credible sets, and its inclusion probabilities if needed."""
    features = single_effects.features
    second_model = marginals(problem, single_effects)

    by_group = effects.by_feature[problem.layout.order[features.first_columns]]
    doubt = np.interp(by_group, [1, _DESIGN_EFFECT_OF_FULL_DOUBT], [0, 1])
    # A sampler has already weighed correlated features against each other.
    if fit.chains is None:
        doubt[_is_in_doubt(problem, fit, features, second_model)] = 1
    doubt[is_dense_term(problem)[features.first_columns]] = 0
    fit = _reconciled(problem, fit, features, second_model, working, doubt)
    if fit.selection.pip is None:
        fit = fit.with_selection(pip=inclusion_by_feature(problem, second_model.pip))
    if fit.selection.source == SelectionSource.DRAWS:
        return fit
    sets = nested_sets(problem, single_effects)
    return fit.with_selection(source=SelectionSource.SINGLE_EFFECTS, sets=sets)


def _with_design_effects(fit: Fit, effects: DesignEffects) -> Fit:
    """Widen each weight by √δ, as far as it has an effect, and give the covariates their lfsr."""
    if not effects.causes:
        return fit
    selection = fit.selection
    assert selection.pip is not None
    widening = np.sqrt(1 + (effects.by_weight - 1) * selection.pip)
    is_widened_covariate = (fit.preprocessing.group_of_feature < 0) & (widening > 1)
    covariate_lfsr = ndtr(-np.abs(fit.standardized) / (fit.estimates.std * widening + _TINY))
    return fit.with_selection(
        std=np.maximum(selection.std, fit.estimates.std * widening),
        lfsr=np.where(is_widened_covariate, covariate_lfsr, selection.lfsr),
        design_effects=effects.by_feature,
    )


def _is_correlated(
    problem: Problem,
    fit: Fit,
    features: RotatedFeatures,
    second_model: Marginals,
    min_correlation: float,
) -> np.ndarray:
    """Mark the duplicates, and the candidates that correlate this much with another group, (Q,)."""
    fit_lfsr = _smallest_by_group(features, fit.estimates.lfsr[:, problem.layout.order])
    candidates = np.flatnonzero(_is_candidate(fit_lfsr, second_model.pip))
    has_duplicates = problem.duplicates.counts[problem.layout.order] > 1
    is_correlated = has_duplicates[features.first_columns]
    floats_per_group = features.n_columns * int(features.group_sizes.max())
    for rows in row_slices(len(candidates), floats_per_group):
        groups = candidates[rows]
        n_close = (features.correlations(groups) >= min_correlation).sum(1)
        is_correlated[groups] |= n_close > 1  # Each group is close to itself.
    return is_correlated


def _smallest_by_group(features: RotatedFeatures, lfsr: np.ndarray) -> np.ndarray:
    """Give each group's smallest lfsr, (Q,), from those of the weights in solver order."""
    return np.minimum.reduceat(lfsr.min(0), features.first_columns)


def _approximates_declared_model(problem: Problem) -> bool:
    """Say whether the declared model has the second model's parts, as the estimators' does."""
    return problem.hierarchy.has_background and problem.hierarchy.task_specific


def _is_in_doubt(
    problem: Problem, fit: Fit, features: RotatedFeatures, second_model: Marginals
) -> np.ndarray:
    """Mark the groups on which EP or VI may be too confident, (Q,).

    These methods tend to give the whole effect to one of several correlated features. So a group is
    in doubt if it is correlated with another, or if the second model rejects the fit's selection.
    """
    if is_dense_term(problem).any() and fit.elbo is not None:
        # VI's guide can make the features independent of the dense terms, which understates the
        # uncertainty of every feature.
        return np.ones(features.n_groups, bool)

    fit_lfsr = _smallest_by_group(features, fit.estimates.lfsr[:, problem.layout.order])
    second_lfsr = _smallest_by_group(features, second_model.lfsr)
    is_rejected = (fit_lfsr < DEFAULT_LEVEL) & (second_lfsr > _MIN_REJECTED_LFSR)
    could_share_set = _is_correlated(problem, fit, features, second_model, MIN_PURITY)
    return could_share_set | is_rejected


def _total_fit_variance(problem: Problem, fit: Fit) -> np.ndarray:
    """Give the posterior variance of each task's fitted values, summed over the rows, (P,)."""
    if isinstance(fit.weights, GaussianWeights):
        return np.asarray(fit.weights.covariance.fit_variance())
    return fit.estimates.fit_variance * problem.data.total


def _with_effects_divided(
    problem: Problem,
    fit: Fit,
    features: RotatedFeatures,
    second_model: Marginals,
    noise: np.ndarray,
) -> Fit:
    """Move the mean weights of collinear features towards the second model's, as far as is safe.

    The second model divides an effect among correlated features as their probabilities say, which
    barely moves the fitted values. If it would move them far, the two models disagree on more than
    that, as they do on spectra. So the weights move the proportion κE/(κE + d) of the way. Here d
    is the sum of squares of the whole move, and E is the fit's total posterior variance, both of
    the fitted values and relative to the noise of the working response.
    """
    is_collinear = _is_correlated(problem, fit, features, second_model, COLLINEAR_CORRELATION)
    weights, intercepts = problem.split(fit.weights.mean)
    move = np.where(is_collinear[features.group_of_column], second_model.internal_mean - weights, 0)
    noise_precisions = 1 / np.diag(noise)
    distance = noise_precisions @ problem.data.fits(move, np.zeros_like(intercepts)).squares()
    allowance = _USUAL_DISAGREEMENT * noise_precisions @ _total_fit_variance(problem, fit) + _TINY
    assert isinstance(fit.weights, GaussianWeights | IndependentWeights)
    mean = np.hstack([weights + move * allowance / (allowance + distance), intercepts])
    return dataclasses.replace(fit, weights=dataclasses.replace(fit.weights, mean=mean))


def _reconciled(
    problem: Problem,
    fit: Fit,
    features: RotatedFeatures,
    second_model: Marginals,
    working: WorkingResponse[np.ndarray],
    doubt: np.ndarray,
) -> Fit:
    """Give each group in doubt the larger lfsr of the two models, and moments to match.

    ``doubt`` says how far each group moves that way, from 0 to 1.
    """
    estimates = fit.estimates
    order = problem.layout.order
    if estimates.pip is not None:
        fit_pip = estimates.pip[order[features.first_columns]]
        pip = doubt * second_model.pip + (1 - doubt) * fit_pip
        fit = fit.with_selection(pip=inclusion_by_feature(problem, pip))
    if not doubt.any():
        return fit

    # The second model is in solver order, and the fit is in the order of X.
    solver_columns = np.flatnonzero(doubt[features.group_of_column])
    by_column = doubt[features.group_of_column[solver_columns]]
    columns = order[solver_columns]
    # A guide and a sampler keep their means, as those belong to their draws.
    has_guide = fit.elbo is not None and problem.excluded is None
    if _approximates_declared_model(problem) and not has_guide and fit.chains is None:
        fit = _with_effects_divided(problem, fit, features, second_model, np.asarray(working.noise))
    lfsr = estimates.lfsr.copy()
    lfsr[:, columns] += by_column * (second_model.lfsr[:, solver_columns] - lfsr[:, columns]).clip(
        0
    )

    # This is the mean squared error of the fit's mean, if the second model is right.
    mean = fit.standardized[:, columns]
    cross_term = 2 * second_model.mean[:, solver_columns] * mean
    squared_error = second_model.second_moment[:, solver_columns] - cross_term + mean**2
    std = estimates.std.copy()
    lower_bounds = [
        std[:, columns],
        std[:, columns] + by_column * (squared_error.clip(0) ** 0.5 - std[:, columns]),
        min_std_for_lfsr(fit, lfsr)[:, columns],
    ]
    std[:, columns] = np.max(lower_bounds, axis=0)
    return fit.with_selection(lfsr=lfsr, std=std)


def _with_tail_corrections(problem: Problem, fit: Fit) -> Fit:
    """Discount the probabilities of rare features whose evidence may be an extreme value's.

    Afterwards, a group that is still selected is given an inclusion probability that agrees, unless
    that probability was counted among draws.
    """
    selection = fit.selection
    assert selection.pip is not None
    corrections = tail_corrections(
        problem, fit, _is_candidate(selection.lfsr.min(0), selection.pip)
    )
    lfsr = 1 - corrections * (1 - selection.lfsr)
    # An interval widens only for the rise in its lfsr, so a slight correction changes it little.
    earlier_shortfall = (min_std_for_lfsr(fit, selection.lfsr) - selection.std).clip(0)
    std = np.maximum(selection.std, min_std_for_lfsr(fit, lfsr) - earlier_shortfall)
    is_corrected = corrections < 1
    fit = fit.with_selection(
        lfsr=np.where(is_corrected, lfsr, selection.lfsr),
        std=np.where(is_corrected, std, selection.std),
    )
    if selection.source == SelectionSource.DRAWS:
        return fit.with_selection(pip=corrections * selection.pip)
    return with_pip(fit, corrections * selection.pip)
