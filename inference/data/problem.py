"""This module makes the ``Problem`` that every method works on, from a model and a ``Source``.

It is the one place where data are standardised. ``Preprocessing`` defines the internal coordinates.
"""

import dataclasses
import operator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ...models._arrays import Array
from ...models._background import background_weights
from ...models._hierarchy import Hierarchy
from ...models._layout import Label, Layout, make_layout, number_groups
from ...models._likelihoods.tasks import TaskLikelihoods
from ...models._model import Model, has_terms, resolve, with_likelihoods, with_noise_settled
from ...models._structure import positions, weights_by_group
from ...models.priors import ByGroup, family_of
from ..checks import each_of, listed
from ..numerics.design import GramDesign
from ..numerics.grid import check_mass, scale_direction
from .curves import Curve
from .internal_data import intercept_only_fit, make_data
from .preprocessing import Preprocessing
from .prestandardized import PrestandardizedModel
from .products import Duplicates, Products, find_duplicates, make_feature_map, standardized_products
from .random_effects import RandomEffectTerm
from .regression import Data, NoisePrior, noise_variances
from .rows import Chunk
from .source import Source, feature_groups
from .summary import Columns
from .term_priors import with_term_priors

# A slope, an intercept and a noise variance need at least this many observations.
_MIN_OBSERVATIONS = 3
# A curve's columns get this negligible part in the background, or they would widen the features'.
_CURVE_BACKGROUND_WEIGHT = 1e-4
# A grid of variances starts at this fraction of the least variance that the data could detect.
_GRID_START_FACTOR = 0.01
# It ends at this multiple of the variance at which one feature would explain all of Y.
_GRID_END_FACTOR = 1e4


class ExcludedFeatures(NamedTuple):
    """These features were screened out of a problem. They act only through its background."""

    n_features: int
    eigenbasis_fields: tuple[np.ndarray, ...]  # the background's ``Eigenbasis``, over all features
    fits: np.ndarray | None = None  # their fitted values as a response, once those are known


@dataclasses.dataclass(frozen=True)
class Problem:
    """This is a model made specific to one data set. Its arrays are NumPy's."""

    declared: Model  # for all the tasks, with its groups and covariates given by feature
    hierarchy: Hierarchy  # of the fitted, standardised tasks; a known Ω_i is in the feature map
    preprocessing: Preprocessing
    duplicates: Duplicates
    data: Data
    column_squares: np.ndarray  # the diagonal of G = XᵀX
    is_complete: bool  # whether every target is an observed Gaussian, so that no rows are needed
    weight_variance: float  # of a weight, if all the features together explained half of Y
    source: Source
    notices: tuple[str, ...]
    excluded: ExcludedFeatures | None = None

    @property
    def n_excluded(self) -> int:
        """Count the features that were screened out."""
        return 0 if self.excluded is None else self.excluded.n_features

    @property
    def n_tasks(self) -> int:
        """Count the fitted tasks."""
        return self.hierarchy.n_tasks

    @property
    def layout(self) -> Layout:
        return self.hierarchy.layout

    @property
    def n_components(self) -> int:
        """Give min(N, D), which is the size of the matrix that each iteration factorises."""
        return len(self.data.design.matrix)

    @property
    def within_groups(self) -> sparse.csr_array:
        """Give the map from the shrunk internal weights to standardised ones, in solver order."""
        order = self.layout.order
        return self.preprocessing.feature_map[order][:, : len(order)]

    def with_priors_of(self, data: Data) -> "Problem":
        """Take the conjugate priors of the intercepts and of the noise from other data."""
        own_data = self.data._replace(
            intercept_prior=data.intercept_prior, noise_prior=data.noise_prior
        )
        return dataclasses.replace(self, data=own_data)

    def split(self, weights: np.ndarray) -> list[np.ndarray]:
        """Split internal weights, (P, D + 1), into the shrunk weights and the intercepts."""
        return np.hsplit(weights, [len(self.layout.order)])

    def fits_with_excluded(self, weights: Array, intercepts: Array) -> np.ndarray:
        """Give the features' response to the fitted values, including any excluded features'."""
        response = np.asarray(self.data.fits(weights, intercepts).response.of_features)
        if self.excluded is None or self.excluded.fits is None:
            return response
        return response + self.excluded.fits

    def log_variances(
        self, n_points: int, task_variance: float, noise_proportion: float, anchor: float | None
    ) -> np.ndarray:
        """Make an even grid of ln v, where a weight has the variance v times ``task_variance``.

        It runs from far below what the data can detect, if ``noise_proportion`` of Y is noise, to
        far above any sensible weight. It is shifted to pass through an ``anchor``, since a narrow
        prior needs a point at its mode.
        """
        n_features = len(self.layout.order)
        # One feature with this variance would explain all of Y.
        full_variance = 2 * self.weight_variance * n_features / task_variance
        start_fraction = _GRID_START_FACTOR * noise_proportion / (self.data.total + n_features)
        low, high = np.log(full_variance * np.array([start_fraction, _GRID_END_FACTOR]))
        grid = np.linspace(low, high, n_points)
        if anchor is None:
            return grid
        spacing = grid[1] - grid[0]
        return grid + (np.log(anchor) - grid[0]) % spacing

    def intercept_only_predictor(self) -> np.ndarray:
        """Give each task's linear predictor in a fit without features, on the internal scale."""
        preprocessing = self.preprocessing
        fitted = preprocessing.fitted
        targets = self.source.summary.columns.take(len(preprocessing.x_mean) + fitted)
        predictor = intercept_only_fit(preprocessing.likelihoods.take(fitted), targets).predictor
        return (predictor - preprocessing.y_mean[fitted]) / preprocessing.y_scale[fitted]

    def initial_noise(self) -> np.ndarray:
        """Give the initial Ψ. If it is learnt, it starts at half of each target's variance."""
        if self.hierarchy.noise_covariance is not None:
            return self.hierarchy.noise_covariance
        if not self.hierarchy.learns_noise:
            return np.eye(self.n_tasks)
        half_variances = self.data.target_variance / 2
        counts = np.ones(self.n_tasks)
        return np.diag(noise_variances(self.data, half_variances, counts, self.hierarchy.noise))


# The steps of ``make_problem`` that concern the data.


def _check_source(source: Source, targets: Columns) -> None:
    """Refuse data that are empty, too few or too large to fit."""
    summary = source.summary
    tasks = source.encoding.tasks
    if summary.n_rows == 0:
        raise ValueError("There is nothing to fit: X has no rows, or every sample_weight is zero.")
    if summary.total < _MIN_OBSERVATIONS:
        raise ValueError(
            f"A fit needs at least {_MIN_OBSERVATIONS} distinct rows; got "
            f"{summary.total:g} sample(s)."
        )
    empty_tasks = [tasks[p] for p in np.flatnonzero(targets.total == 0)]
    if empty_tasks:
        raise ValueError(
            f"{each_of('column', empty_tasks)} of Y has no observed value: it is all NaN."
        )
    overflows = ~np.isfinite(summary.columns.squares)
    if overflows.any():
        name = (*source.encoding.features, *tasks)[overflows.argmax()]
        raise ValueError(f"Column {name!r} has values too large to square; change its unit.")


def _unfitted_task_notices(tasks: tuple[str, ...], is_fitted: np.ndarray) -> list[str]:
    if is_fitted.all():
        return []
    names = listed(tasks[p] for p in np.flatnonzero(~is_fitted))
    return [
        f"Target {names} is constant or has under {_MIN_OBSERVATIONS} observations, so it gets an "
        "intercept only."
    ]


def _feature_factors(features: Columns, n_scaled: int) -> np.ndarray:
    """Give what each centred feature is multiplied by, (D,).

    That is 1/std for the first ``n_scaled`` features, 1 for the others, and 0 for any constant.
    """
    varies = ~features.is_constant & (features.squares > 0)
    is_scaled = varies & (np.arange(len(varies)) < n_scaled)
    std = np.sqrt(np.where(is_scaled, features.variance, 1))
    return np.where(varies, 1 / std, 0.0)


def _target_units(
    model: Model, likelihoods: TaskLikelihoods, targets: Columns, is_fitted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Give the centre and the unit of each task, (P,) each.

    A task that gets an intercept only has that intercept and its noise's standard deviation.
    """
    predictor, noise_variance = intercept_only_fit(likelihoods, targets)
    center = np.where(is_fitted, 0.0, predictor)
    variance = np.where(is_fitted, 1.0, noise_variance)
    is_scaled = is_fitted & likelihoods.has_noise
    if model.standardize and is_scaled.any():
        center[is_scaled] = predictor[is_scaled]
        # Tasks that share one noise variance must keep one unit.
        variances = noise_variance[is_scaled]
        variance[is_scaled] = variances.mean() if model.noise == "shared" else variances
    return center, np.sqrt(variance)


def _weight_variance(data: Data, feature_squares: np.ndarray, hierarchy: Hierarchy) -> float:
    """Give the variance of a weight at which all the features together would explain half of Y.

    ``feature_squares`` are the sums of squares of the shrunk standardised features.
    """
    if not len(data.target_variance):
        return 0.0
    if hierarchy.known_roots is not None:
        known_variances = [(roots**2).sum(2).ravel() for roots in hierarchy.known_roots]
        feature_squares = feature_squares * np.concatenate(known_variances)
    total_feature_variance = feature_squares.sum() / data.total
    return float(data.target_variance.mean() / 2 / (total_feature_variance or 1.0))


# The steps that concern the model.


def _has_row_with_two_targets(chunk: Chunk) -> bool:
    return bool((np.count_nonzero(~np.isnan(chunk.targets), axis=1) > 1).any())


def _can_estimate_noise_correlations(source: Source) -> bool:
    """Say whether some row has two targets, or whether Statistics have the targets' products."""
    if source.rows is None or not source.has_missing.any():
        return source.summary.has_target_products
    return source.rows.reduce(_has_row_with_two_targets, operator.or_)


def _with_noise_chosen(model: Model, source: Source, may_correlate: bool) -> Model:
    """Settle ``noise="auto"``, and check that the data can support the choice."""
    if model.noise == "auto":
        may_correlate = may_correlate and _can_estimate_noise_correlations(source)
        model = with_noise_settled(model, source.encoding.likelihoods, may_correlate)
    if model.noise == "correlated" and not source.summary.has_target_products:
        raise ValueError('noise="correlated" needs the target_correlation of these Statistics.')
    return model


def _declared_by_feature(
    model: Model, labels: list[Label], covariates: list[int], prior_weights: Array | None
) -> Model:
    """Give the model's groups and covariates by feature. Groups that say nothing are left out."""
    has_shared_group = len(set(labels)) < len(labels)
    needs_group_names = (
        model.groups is not None
        or has_terms(model)
        or isinstance(model.group_covariance, dict)
        or model.annotations is not None
        or isinstance(model.prior, ByGroup)
    )
    return dataclasses.replace(
        model,
        groups=labels if has_shared_group or needs_group_names else None,
        covariates=covariates or None,
        prior_weights=prior_weights,
    )


def _declaration_notices(model: Model, hierarchy: Hierarchy) -> list[str]:
    """Say where one part of the model overrides another."""
    notices = []
    if model.rank and model.task_covariance is not None:
        notices.append("task_covariance says all of Σ, so rank is not used.")

    prior = hierarchy.prior
    if model.hold_scale:
        notices.append("Σ is held to a mean diagonal of 1, so the prior's scale is in force.")
    elif (
        hierarchy.learns_tau
        and family_of(prior) != "improper"
        and scale_direction(prior, hierarchy.n_tasks) is None
    ):
        notices.append(
            f"{prior!r} fixes its scale, but the size of Σ is learnt and takes its place. Declare "
            "hold_scale=True to keep that scale in force."
        )
    return notices


def _duplicates_to_tie(model: Model, hierarchy: Hierarchy, products: Products) -> Duplicates:
    """Find the duplicates among features that are groups by themselves, and have equal priors."""
    layout = hierarchy.layout
    group_of_feature = layout.group_of_column
    can_tie_group = layout.sizes == 1
    if isinstance(model.group_covariance, dict):
        with_known_variance = list(model.group_covariance)
        can_tie_group[positions("group_covariance", with_known_variance, layout.names)] = False
    is_shrunk = group_of_feature >= 0
    duplicates = find_duplicates(is_shrunk & can_tie_group[group_of_feature], products)

    # Features whose priors differ can be told apart, so each of them is put in a set by itself.
    annotations = None if hierarchy.annotations is None else hierarchy.annotations.values
    for by_group in (hierarchy.parts, annotations):
        if by_group is None:
            continue
        by_feature = by_group[group_of_feature].reshape(len(group_of_feature), -1)
        differs = (by_feature != by_feature[duplicates.first]).any(1)
        duplicates.first[differs] = np.flatnonzero(differs)
        duplicates.sign[differs] = 1
    return duplicates


def _with_pooled_prior_weights(hierarchy: Hierarchy, duplicates: Duplicates) -> Hierarchy:
    """Give the first feature of each set of duplicates the prior odds of the whole set."""
    later_members = np.flatnonzero(duplicates.first != np.arange(len(duplicates.first)))
    if not len(later_members):
        return hierarchy
    layout = hierarchy.layout
    if hierarchy.prior_weights is None:
        weights = np.ones(len(layout.sizes))
    else:
        weights = np.array(hierarchy.prior_weights)
    later_groups = layout.group_of_column[later_members]
    first_groups = layout.group_of_column[duplicates.first[later_members]]
    np.add.at(weights, first_groups, weights[later_groups])
    return dataclasses.replace(hierarchy, prior_weights=weights)


def _internal_hierarchy(
    hierarchy: Hierarchy, preprocessing: Preprocessing, data: Data
) -> Hierarchy:
    """Restate the hierarchy in internal coordinates, still for all the tasks."""
    units = zip(
        preprocessing.likelihoods.by_task, preprocessing.y_mean, preprocessing.y_scale, strict=True
    )
    likelihoods = tuple(likelihood._standardized(mean, scale) for likelihood, mean, scale in units)
    hierarchy = dataclasses.replace(
        hierarchy,
        likelihoods=TaskLikelihoods(likelihoods),
        known_roots=None,  # They are part of the feature map.
        n_rows=preprocessing.n_rows,
    )
    if not hierarchy.has_background:
        return hierarchy

    layout = hierarchy.layout
    weights = background_weights(
        np.asarray(data.design.matrix),
        is_gram=isinstance(data.design, GramDesign),
        sizes=layout.sizes[layout.group_order],
        n_rows=float(data.total),
    )
    is_curve = preprocessing.encoding.made_by(Curve)[layout.order]
    hierarchy = hierarchy.with_background_weights(weights)
    weights = np.where(is_curve, _CURVE_BACKGROUND_WEIGHT, hierarchy.background_weights)
    return dataclasses.replace(hierarchy, background_weights=weights)


def make_problem(
    model: Model,
    source: Source,
    *,
    tie_duplicates: bool = False,
    orthogonal_groups: bool = False,
    may_correlate: bool = True,
) -> Problem:
    """Standardise the data, and restate the model in the same coordinates.

    With ``tie_duplicates``, ungrouped features that are duplicates are fitted as one. With
    ``orthogonal_groups``, each group is rotated to its principal components. ``may_correlate`` says
    whether ``noise="auto"`` may choose correlated noise.
    """
    encoding = source.encoding
    summary = source.summary
    n_features = len(encoding.features)
    features = summary.columns.take(slice(n_features))
    targets = summary.columns.take(slice(n_features, None))
    _check_source(source, targets)
    model = _with_noise_chosen(model, source, may_correlate)

    # Choose the tasks to fit, and standardise the features. The terms are scaled already.
    is_fitted = ~targets.is_constant & (targets.total >= _MIN_OBSERVATIONS)
    x_factor = _feature_factors(
        features, n_scaled=encoding.n_reported_features if model.standardize else 0
    )
    products = standardized_products(summary, source.whole, x_factor)

    # Make the model specific to these features and tasks.
    labels, covariates = feature_groups(model, encoding)
    model = with_term_priors(model, labels, covariates)
    group_names, group_of_feature = number_groups(labels, covariates)
    prior_weights = weights_by_group(model.prior_weights, group_names)
    layout = make_layout(labels, covariates)
    declared = _declared_by_feature(model, labels, covariates, prior_weights)
    declared = with_likelihoods(declared, encoding.target_likelihoods)
    hierarchy = resolve(declared, layout, encoding.likelihoods, summary.total)
    check_mass(model.prior, hierarchy.groups)
    notices = (
        *source.notices,
        *_unfitted_task_notices(encoding.tasks, is_fitted),
        *_declaration_notices(model, hierarchy),
    )
    duplicates = Duplicates.none(n_features)
    # A prior that is written as statements can tell duplicates apart, as by their positions.
    if tie_duplicates and family_of(model.prior) != "coupled":
        duplicates = _duplicates_to_tie(model, hierarchy, products)
        hierarchy = _with_pooled_prior_weights(hierarchy, duplicates)

    # Define the internal coordinates, and put the data into them.
    feature_map, covariate_norms = make_feature_map(
        layout,
        products,
        count=summary.total,
        orthogonal_groups=orthogonal_groups,
        known_roots=hierarchy.known_roots,
        duplicates=duplicates,
        is_random=encoding.made_by(RandomEffectTerm),
    )
    y_mean, y_scale = _target_units(model, hierarchy.likelihoods, targets, is_fitted)
    preprocessing = Preprocessing(
        encoding=encoding,
        group_names=tuple(group_names),
        group_of_feature=group_of_feature,
        x_mean=features.mean,
        x_factor=x_factor,
        feature_map=feature_map,
        column_order=layout.column_order,
        fitted=np.flatnonzero(is_fitted),
        y_average=targets.mean,
        y_mean=y_mean,
        y_scale=y_scale,
        feature_model=source.feature_model,
        n_rows=summary.total,
    )
    feature_squares = products.diagonal[layout.order]
    data = make_data(source, preprocessing, products, covariate_norms)
    if model.noise_prior is not None:
        data = data._replace(noise_prior=NoisePrior(*np.zeros((2, len(preprocessing.fitted)))))

    # Put the model into them too.
    weight_variance = _weight_variance(data, feature_squares, hierarchy)
    is_standardized = model.standardize or isinstance(model, PrestandardizedModel)
    if not is_standardized and weight_variance:
        # The hyperpriors expect standardised data, of which this many rows would say as much.
        equivalent_rows = summary.total / (2 * weight_variance * len(layout.order))
        preprocessing = dataclasses.replace(preprocessing, n_rows=equivalent_rows)
    hierarchy = _internal_hierarchy(hierarchy, preprocessing, data)

    is_observed_gaussian = hierarchy.likelihoods.is_conjugate & ~source.has_missing
    return Problem(
        declared=declared,
        hierarchy=hierarchy.take_tasks(preprocessing.fitted),
        preprocessing=preprocessing,
        duplicates=duplicates,
        data=data,
        column_squares=np.asarray(data.design.squares()),
        is_complete=bool(is_observed_gaussian[is_fitted].all()),
        weight_variance=weight_variance,
        source=source,
        notices=notices,
    )
