"""This module sets up the second model, a sum of single effects, from a problem and its fit.

The second model takes Σ and Ψ from the fit, and starts from the fit's weights. The columns of
interactions, dependence and random effects are *dense terms*. They have no single effects, but are
a part of the background, and so are in no credible set.
"""

import numpy as np

from ...models._arrays import Array
from ...models._background import background_weights
from ...models._hierarchy import Hierarchy
from ...models._structure import weights_by_group
from ..conditionals.background import Eigenbasis
from ..conditionals.group_features import RotatedFeatures
from ..conditionals.working_response import WorkingResponse
from ..data.problem import Problem
from ..numerics.design import GramDesign
from ..numerics.solver import rotate_tasks
from ..posterior.fit import Fit
from ..posterior.summaries import second_moments
from .design_effects.estimate import DesignEffects
from .one_effect import Regression, variance_grids
from .single_effects import SingleEffects

# A typical feature's mean squared weight counts as at least this number over N. Otherwise, in a fit
# that shrinks nearly every weight to zero, a dense term would be infinitely larger.
_MIN_TYPICAL_Z_SQUARED = 0.01
# A dense term's relative variance in the background is at least this, since it must be positive.
_MIN_RELATIVE_VARIANCE = 1e-9


def is_dense_term(problem: Problem) -> np.ndarray:
    """Mark the columns of the dense terms, in solver order."""
    return problem.source.encoding.is_dense_term[problem.layout.order]


def _with_dense_terms(
    problem: Problem, fit: Fit, relative_variances: np.ndarray, max_typical: float
) -> np.ndarray:
    """Set the relative variances a of the dense terms in the background.

    Each term is put as far above a typical feature as its mean squared weight is in the fit. A
    typical feature's counts as at most ``max_typical``, so that the bound on v₀ spares the terms.
    """
    is_dense = is_dense_term(problem)
    if not is_dense.any():
        return relative_variances
    encoding = problem.source.encoding
    mean_squares = second_moments(fit)
    for _, columns in encoding.terms_and_features:
        if encoding.is_dense_term[columns].any():
            mean_squares[columns] = mean_squares[columns].mean()
    mean_squares = mean_squares[problem.layout.order]

    of_features = (mean_squares / relative_variances)[~is_dense]
    typical = np.median(of_features) if len(of_features) else 0.0
    typical = min(typical + _MIN_TYPICAL_Z_SQUARED / problem.data.total, max_typical)
    return np.where(is_dense, mean_squares / typical + _MIN_RELATIVE_VARIANCE, relative_variances)


def hierarchy_with_background(problem: Problem) -> Hierarchy:
    """Give the problem's hierarchy, with a background's relative variances even if it has none."""
    if problem.hierarchy.has_background:
        return problem.hierarchy
    # Single precision is enough here, once the columns are scaled so that nothing overflows.
    design = problem.data.design
    is_gram = isinstance(design, GramDesign)
    largest_squares = problem.column_squares.max()
    unit = largest_squares if is_gram else largest_squares**0.5
    scaled = np.divide(design.matrix, unit, dtype=np.float32)
    group_sizes = problem.layout.sizes[problem.layout.group_order]
    weights = background_weights(scaled, is_gram, group_sizes, problem.data.total)
    return problem.hierarchy.with_background_weights(np.asarray(weights, float))


def principal_components(problem: Problem, fit: Fit, hierarchy: Hierarchy) -> Eigenbasis:
    """Give the principal components of the features, weighted as they are in the background."""
    if problem.excluded is not None:
        return Eigenbasis(*problem.excluded.eigenbasis_fields)
    design = type(problem.data.design)(np.asarray(problem.data.design.matrix))
    max_typical = float(hierarchy.max_background_variance(1.0)) / 2
    weights = np.asarray(hierarchy.background_weights)
    return Eigenbasis.of(design, _with_dense_terms(problem, fit, weights, max_typical))


def _fitted_prior_weights(problem: Problem, fit: Fit) -> Array | None:
    """Give each group's prior weight, with what the fit has learnt from any annotations."""
    declared = weights_by_group(fit.model.prior_weights, list(problem.layout.names))
    annotations = problem.hierarchy.annotations
    if annotations is None or fit.model.annotations is None:
        # EP and VI have already turned any annotations into the fitted model's prior weights.
        return declared
    effects = np.array(list((fit.estimates.annotation_effects or {}).values()))
    slopes = effects * np.nan_to_num(annotations.std, posinf=0)
    weights = annotations.weights(declared, slopes)
    return weights / weights.mean()


def _log_group_shares(
    problem: Problem, fit: Fit, features: RotatedFeatures, can_have_effect: np.ndarray
) -> np.ndarray:
    """Give ln of each group's share of the expected effects, in solver order, (Q,).

    The shares are proportional to the prior weights. ``can_have_effect`` marks columns, and a group
    with no such column has no share. Each feature that screening excluded has a weight of 1.
    """
    layout = problem.layout
    prior_weights = _fitted_prior_weights(problem, fit)
    if prior_weights is None:
        prior_weights = np.ones(len(layout.names))
    # A covariate has the group −1, and so gets the zero at the end.
    by_feature = np.append(prior_weights, 0)[layout.group_of_column]
    # Duplicates are fitted as their first, which therefore gets the prior weights of them all.
    by_feature = np.bincount(problem.duplicates.first, by_feature, minlength=len(by_feature))
    by_group = by_feature[layout.order][features.first_columns]

    is_eligible = np.logical_or.reduceat(can_have_effect, features.first_columns)
    total = by_group[is_eligible].sum() + problem.n_excluded
    with np.errstate(divide="ignore"):
        return np.log(np.where(is_eligible, by_group, 0) / (total or 1))


def fit_second_model(
    problem: Problem,
    fit: Fit,
    working: WorkingResponse[np.ndarray],
    design_effects: DesignEffects,
    hierarchy: Hierarchy,
    components: Eigenbasis,
) -> SingleEffects:
    """Fit the sum of single effects to the working response."""
    noise = design_effects.typical * working.noise
    tasks = rotate_tasks(np.linalg.cholesky(noise), fit.estimates.task_covariance)
    is_dense = is_dense_term(problem)
    features = RotatedFeatures(components.features, problem.layout, is_unused=is_dense)
    can_have_effect = (problem.column_squares > 0) & ~is_dense
    features.norms[~can_have_effect] = 0  # Such a column then correlates with nothing.

    weights = np.where(is_dense, 0, fit.weights.mean[:, : features.n_columns])
    shared_variances, specific_variances = variance_grids(features, tasks, weights)
    by_group = design_effects.by_feature[problem.layout.order[features.first_columns]]
    model = Regression(
        features=features,
        components=components,
        tasks=tasks,
        response=np.asarray(tasks.forward @ working.response @ components.response_rotation),
        log_group_shares=_log_group_shares(problem, fit, features, can_have_effect),
        n_rows=float(problem.data.total),
        shared_variances=shared_variances,
        specific_variances=specific_variances,
        rates=problem.hierarchy.task_rates if problem.n_tasks > 1 else np.zeros(0),
        max_background_variance=float(hierarchy.max_background_variance(tasks.mean_variance)),
        forward_squares=np.asarray(tasks.forward) ** 2,
        backward_squares=np.asarray(tasks.backward) ** 2,
        relative_design_effects=by_group / design_effects.typical,
    )
    single_effects = SingleEffects(model, weights)
    single_effects.ascend()
    return single_effects
