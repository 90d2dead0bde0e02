"""The one preprocessing step: from a model and the user's data to what every method works on."""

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
from ..checks import listed
from ..numerics.design import Design, GramDesign, RowDesign
from ..numerics.grid import check_mass, scale_direction
from ..numerics.linalg import times_sparse
from .preprocessing import Preprocessing
from .products import Duplicates, Products, find_duplicates, make_feature_map, standardized_products
from .regression import Data, Response, noise_variances
from .rows import Chunk, row_slices
from .source import Source, feature_groups
from .summary import Columns
from .term_priors import with_term_priors
from .terms import Curve, RandomEffect

_FEWEST_OBSERVATIONS = 3
_NO_BACKGROUND = 1e-4
_SMALLEST_SIGNAL, _LARGEST_VARIANCE = 0.01, 1e4
"""Of the least variance that the data could detect, and of that at which one feature explains Y."""


class ExcludedFeatures(NamedTuple):
    """Features that a problem leaves out. They have no effect but their part of its background."""

    n_features: int
    axes: tuple[np.ndarray, ...]  # of all features together: see ``background.Axes``
    fits: np.ndarray | None = None  # of that part, as a response, once they are known


@dataclasses.dataclass(frozen=True)
class Problem:
    """A model made specific to one data set. Its arrays are NumPy's."""

    declared: Model  # with groups and covariates by feature; all tasks
    hierarchy: Hierarchy  # of the fitted, standardised tasks; a known Ω_i is in the feature map
    preprocessing: Preprocessing
    duplicates: Duplicates
    data: Data
    column_squares: np.ndarray  # the diagonal of G
    is_complete: bool  # whether every cell is an observed Gaussian, so that no rows are needed
    weight_variance: float  # of a weight, if all features together explained half of Y
    source: Source
    notices: tuple[str, ...]
    excluded: ExcludedFeatures | None = None

    @property
    def n_excluded(self) -> int:
        return 0 if self.excluded is None else self.excluded.n_features

    def whole_fits(self, weights: Array, intercepts: Array) -> np.ndarray:
        """The response of these weights' fits, and of those outside."""
        own = np.asarray(self.data.fits(weights, intercepts).response.of_features)
        return (
            own if self.excluded is None or self.excluded.fits is None else own + self.excluded.fits
        )

    @property
    def n_tasks(self) -> int:
        return self.hierarchy.n_tasks

    @property
    def layout(self) -> Layout:
        return self.hierarchy.layout

    @property
    def n_axes(self) -> int:
        """min(N, D), the size of the matrix that each iteration factorises."""
        return len(self.data.design.matrix)

    @property
    def within_groups(self) -> sparse.csr_array:
        """From the shrunk internal weights to the standardised ones, in solver order."""
        return self.preprocessing.feature_map[self.layout.order][:, : len(self.layout.order)]

    def split(self, weights: np.ndarray) -> list[np.ndarray]:
        """(P, D + 1) internal weights as the shrunk ones and the intercepts."""
        return np.hsplit(weights, [len(self.layout.order)])

    def log_variances(
        self, n_points: int, task_variance: float, noise_proportion: float, anchor: float | None
    ) -> np.ndarray:
        """An even grid of ln v, for a Σ of this size, from far below what the data can detect to
        far above any sensible weight. A narrow prior needs a point at its mode, the ``anchor``.
        """
        n_features = len(self.layout.order)
        explains_all = 2 * self.weight_variance * n_features / task_variance
        lowest = _SMALLEST_SIGNAL * noise_proportion / (self.data.total + n_features)
        low, high = np.log(explains_all * np.array([lowest, _LARGEST_VARIANCE]))
        logs = np.linspace(low, high, n_points)
        return logs if anchor is None else logs + (np.log(anchor) - logs[0]) % (logs[1] - logs[0])

    def base_rates(self) -> np.ndarray:
        """Each task's fit without features, on the internal scale."""
        record = self.preprocessing
        seen = self.source.summary.columns.take(len(record.x_mean) + record.fitted)
        level = record.likelihoods.take(record.fitted).apply(
            lambda likelihood: likelihood._constant_fit, seen.mean, seen.variance, seen.total
        )[0]
        return (level - record.y_mean[record.fitted]) / record.y_scale[record.fitted]

    def initial_noise(self) -> np.ndarray:
        """Ψ as it was fixed, or else half of each target's variance."""
        if self.hierarchy.noise_covariance is not None:
            return self.hierarchy.noise_covariance
        if not self.hierarchy.learns_noise:
            return np.eye(self.n_tasks)
        halves, ones = self.data.target_variance / 2, np.ones(self.n_tasks)
        return np.diag(noise_variances(self.data, halves, ones, self.hierarchy.noise))


def _check_source(source: Source, targets: Columns) -> None:
    summary, tasks = source.summary, source.encoding.tasks
    if summary.n_rows == 0:
        raise ValueError("There is nothing to fit: X has no rows, or every sample_weight is zero.")
    if summary.total < _FEWEST_OBSERVATIONS:
        raise ValueError(
            f"A fit needs at least {_FEWEST_OBSERVATIONS} distinct rows; got "
            f"{summary.total:g} sample(s)."
        )
    if empty := [task for task, count in zip(tasks, targets.total, strict=True) if count == 0]:
        raise ValueError(f"Column {listed(empty)} of Y has no observed value: it is all NaN.")
    if not np.isfinite(summary.columns.squares).all():
        name = (*source.encoding.features, *tasks)[np.isfinite(summary.columns.squares).argmin()]
        raise ValueError(f"Column {name!r} has values too large to square; change its unit.")


def _has_pair(chunk: Chunk) -> bool:
    return bool((np.count_nonzero(~np.isnan(chunk.targets), axis=1) > 1).any())


def _shows_noise_correlations(source: Source) -> bool:
    """Whether some row has two targets, or Statistics have their products."""
    if source.rows is None or not source.has_missing.any():
        return source.summary.has_target_products
    return source.rows.reduce(_has_pair, operator.or_)


def _target_units(
    model: Model, likelihoods: TaskLikelihoods, targets: Columns, is_fitted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The centre and the unit of each target; f and σ for one that gets an intercept only."""
    offset, noise = likelihoods.apply(
        lambda likelihood: likelihood._constant_fit, targets.mean, targets.variance, targets.total
    )
    centre, variance = np.where(is_fitted, 0.0, offset), np.where(is_fitted, 1.0, noise)
    scaled = is_fitted & likelihoods.has_noise
    if model.standardize and scaled.any():
        own = np.asarray(noise)[scaled]
        centre[scaled] = np.asarray(offset)[scaled]
        variance[scaled] = own.mean() if model.noise == "shared" else own
    return centre, np.sqrt(variance)


def _make_data(
    source: Source, record: Preprocessing, products: Products, covariate_norms: np.ndarray
) -> Data:
    """Rows in ``products`` are overwritten, and become the design."""
    n_features, total = len(record.x_mean), source.summary.total
    n_shrunk = n_features - len(covariate_norms)
    scale, columns = record.y_scale[record.fitted], n_features + record.fitted
    targets = source.summary.columns.take(columns)
    mean = (targets.mean - record.y_mean[record.fitted]) / scale
    design: Design
    if source.summary.scatter is None:
        assert source.whole is not None
        internal = record.internal_targets(source.whole.targets)
        response = np.where(np.isnan(internal), mean, internal).T * np.sqrt(
            source.whole.sample_weights
        )
        mapped = products.matrix
        for part in row_slices(*mapped.shape):
            mapped[part] = times_sparse(mapped[part], record.feature_map)
        design = RowDesign(mapped[:, :n_shrunk])
        by_covariate = response @ mapped[:, n_shrunk:]
        target_products = response @ response.T
    else:
        scatter = source.summary.scatter[columns] / scale[:, None]
        cross = times_sparse(scatter[:, :n_features] * record.x_factor, record.feature_map)
        gram = times_sparse(products.matrix, record.feature_map)
        gram = times_sparse(gram.T, record.feature_map)
        design = GramDesign(np.ascontiguousarray(gram[:n_shrunk, :n_shrunk]))
        response, by_covariate = cross[:, :n_shrunk], cross[:, n_shrunk:]
        target_products = scatter[:, columns] / scale + total * np.outer(mean, mean)
    likelihoods = record.likelihoods.take(record.fitted)
    has_noise, variance = likelihoods.has_noise, targets.variance
    if len(record.fitted):
        constant_fit = likelihoods.apply(
            lambda own: own._constant_fit, targets.mean, variance, targets.total
        )
        variance = np.asarray(constant_fit[1])
    return Data(
        design=design,
        intercept_norms=np.append(covariate_norms, total),
        total=np.array(total),
        response=Response(response, np.column_stack([by_covariate, total * mean])),
        target_products=target_products,
        target_variance=np.where(has_noise, variance / scale**2, 1.0),
        has_noise=has_noise,
    )


def _by_feature(
    model: Model, labels: list[Label], covariates: list[int], weights: Array | None
) -> Model:
    """The model with its groups and covariates given by feature, where that says anything."""
    is_plain = model.groups is None and not has_terms(model) and len(set(labels)) == len(labels)
    is_plain &= not isinstance(model.group_covariance, dict) and model.annotations is None
    return dataclasses.replace(
        model,
        groups=None if is_plain and not isinstance(model.prior, ByGroup) else labels,
        covariates=covariates or None,
        prior_weights=weights,
    )


def _tie_duplicates(
    model: Model, hierarchy: Hierarchy, products: Products
) -> tuple[Duplicates, Hierarchy]:
    """Ungrouped duplicates, and a hierarchy that gives the first of them all their odds."""
    layout, known = hierarchy.layout, model.group_covariance
    group, is_single = layout.group_of_column, layout.sizes == 1
    if isinstance(known, dict):
        is_single[positions("group_covariance", list(known), layout.names)] = False
    duplicates = find_duplicates((group >= 0) & is_single[group], products)
    for own in (hierarchy.parts, hierarchy.annotations and hierarchy.annotations.values):
        if own is not None:  # features whose priors differ can be told apart
            differs = (own[group] != own[group[duplicates.first]]).reshape(len(group), -1).any(1)
            duplicates.first[differs], duplicates.sign[differs] = np.flatnonzero(differs), 1
    if not len(later := np.flatnonzero(duplicates.first != np.arange(len(group)))):
        return duplicates, hierarchy
    weights = hierarchy.prior_weights
    weights = np.ones(len(is_single)) if weights is None else np.array(weights)
    np.add.at(weights, group[duplicates.first[later]], weights[group[later]])
    return duplicates, dataclasses.replace(hierarchy, prior_weights=weights)


def _declaration_notices(model: Model, hierarchy: Hierarchy) -> list[str]:
    notices, prior = [], hierarchy.prior
    if model.rank and model.task_covariance is not None:
        notices.append("task_covariance says all of Σ, so rank is not used.")
    is_improper = family_of(prior) == "improper"
    if model.hold_scale:
        notices.append("Σ is held to a mean diagonal of 1, so the prior's scale is in force.")
    elif (
        hierarchy.learns_tau
        and not is_improper
        and scale_direction(prior, hierarchy.n_tasks) is None
    ):
        notices.append(
            f"{prior!r} fixes its scale, but the size of Σ is learnt and takes its place. Declare "
            "hold_scale=True to keep that scale in force."
        )
    return notices


def make_problem(
    model: Model,
    source: Source,
    *,
    tie_duplicates: bool = False,
    orthogonal_groups: bool = False,
    may_correlate: bool = True,
) -> Problem:
    """Standardise.

    With ``tie_duplicates`` single features that are duplicates are fitted as one, and with
    ``orthogonal_groups`` each group is rotated to its principal axes. ``may_correlate``
    settles ``noise="auto"``.
    """
    encoding, summary, notices = source.encoding, source.summary, list(source.notices)
    n_features = len(encoding.features)
    features = summary.columns.take(slice(n_features))
    targets = summary.columns.take(slice(n_features, None))
    _check_source(source, targets)
    if model.noise == "auto":
        may_correlate = may_correlate and _shows_noise_correlations(source)
        model = with_noise_settled(model, encoding.likelihoods, may_correlate)
    if model.noise == "correlated" and not summary.has_target_products:
        raise ValueError('noise="correlated" needs the target_correlation of these Statistics.')

    is_fitted = ~targets.is_constant & (targets.total >= _FEWEST_OBSERVATIONS)
    if idle := [encoding.tasks[p] for p in np.flatnonzero(~is_fitted)]:
        notices.append(
            f"Target {listed(idle)} is constant or has under {_FEWEST_OBSERVATIONS} "
            "observations, so it gets an intercept only."
        )
    varies = ~features.is_constant & (features.squares > 0)
    is_scaled = varies & model.standardize & (np.arange(n_features) < encoding.n_own)
    x_factor = varies / np.sqrt(np.where(is_scaled, features.variance, 1))
    products = standardized_products(summary, source.whole, x_factor)

    labels, covariates = feature_groups(model, encoding)
    model = with_term_priors(model, labels, covariates)
    names, group_of_feature = number_groups(labels, covariates)
    weights = weights_by_group(model.prior_weights, names)
    layout = make_layout(labels, covariates)
    declared = _by_feature(model, labels, covariates, weights)
    declared = with_likelihoods(declared, encoding.kinds)
    hierarchy = resolve(declared, layout, encoding.likelihoods, summary.total)
    check_mass(model.prior, hierarchy.groups)
    notices += _declaration_notices(model, hierarchy)
    duplicates = Duplicates.none(n_features)
    if tie_duplicates:
        duplicates, hierarchy = _tie_duplicates(model, hierarchy, products)

    feature_map, norms = make_feature_map(
        layout,
        products,
        summary.total,
        orthogonal_groups,
        hierarchy.known_roots,
        duplicates,
        encoding.made_by(RandomEffect),
    )
    y_mean, y_scale = _target_units(model, hierarchy.likelihoods, targets, is_fitted)
    record = Preprocessing(
        encoding=encoding,
        group_names=tuple(names),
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
    )
    squares = products.diagonal[layout.order]
    data = _make_data(source, record, products, norms)
    design = data.design
    if hierarchy.known_roots is not None:
        squares = squares * np.concatenate([(r**2).sum(2).ravel() for r in hierarchy.known_roots])
    feature_variance = squares.sum() / summary.total
    target_variance = data.target_variance.mean() if is_fitted.any() else 0.0
    units = zip(encoding.likelihoods.of_task, y_mean, y_scale, strict=True)
    internal = TaskLikelihoods(
        tuple(likelihood._standardized(*unit) for likelihood, *unit in units)
    )
    weight_variance = float(target_variance / 2 / (feature_variance or 1.0))
    n_rows = summary.total
    if not model.standardize and weight_variance:  # as many standardised rows would say as much
        n_rows /= 2 * weight_variance * len(layout.order)
    hierarchy = dataclasses.replace(
        hierarchy, likelihoods=internal, known_roots=None, n_rows=n_rows
    )
    if hierarchy.has_background:
        sizes, is_gram = layout.sizes[layout.group_order], isinstance(design, GramDesign)
        shares = background_weights(np.asarray(design.matrix), is_gram, sizes, summary.total)
        is_curve = encoding.made_by(Curve)[layout.order]  # it would widen the features' background
        shares = np.where(is_curve, _NO_BACKGROUND, shares)
        hierarchy = dataclasses.replace(hierarchy, background_weights=shares)
    record = dataclasses.replace(record, n_rows=n_rows)
    return Problem(
        declared=declared,
        hierarchy=hierarchy.take_tasks(record.fitted),
        preprocessing=record,
        duplicates=duplicates,
        data=data,
        column_squares=np.asarray(design.squares()),
        is_complete=bool(
            (hierarchy.likelihoods.is_conjugate & ~source.has_missing)[is_fitted].all()
        ),
        weight_variance=weight_variance,
        source=source,
        notices=tuple(notices),
    )


def correlations(source: Source, features: np.ndarray) -> np.ndarray:
    """Of these features with each feature, (n, D). Those of a constant are zero."""
    summary, mean, std = source.summary, source.feature_model.mean, source.feature_model.std

    def products(chunk: Chunk) -> np.ndarray:
        centred = (chunk.features[:, features] - mean[features]).T * chunk.sample_weights
        return centred @ chunk.features - np.outer(centred.sum(1), mean)

    if summary.scatter is not None:
        scatter = summary.scatter[features, : len(std)]
    else:
        assert source.rows is not None
        scatter = source.rows.reduce(products, np.add)
    norms = np.where(std > 0, std * np.sqrt(summary.total), np.inf)
    return scatter / norms[features, None] / norms


def correlations_above(
    source: Source, rows: np.ndarray, columns: np.ndarray, least: float
) -> sparse.csr_array:
    """D×D: those between two lists of features that are at least this large in size."""
    block, size = correlations(source, rows)[:, columns], len(source.feature_model.mean)
    first, second = np.nonzero(np.abs(block) >= least)
    entries = block[first, second], (rows[first], columns[second])
    return sparse.csr_array(entries, shape=(size, size))
