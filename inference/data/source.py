"""Checking, encoding and summarising the user's data, before anything is standardised."""

import functools
import math
from typing import NamedTuple

import numpy as np

from ...models._layout import Label, resolve_groups
from ...models._model import Model, has_terms, likelihoods_of, match_labels
from ...models._structure import is_term, names_of
from ...models.likelihoods import Gaussian
from ..checks import listed
from ..numerics.backend import JAX, NUMPY, repays_gpu
from ..status import Run, WarningNotice
from .copies import counting_notices
from .encoding import Encoding
from .hashing import label_equal_rows
from .hints import likelihood_hints
from .imputation import FeatureModel, impute_rows
from .opening import Opened
from .rows import Chunk, Rows, local_rows
from .statistics import Statistics, contents_of
from .summary import Columns, Summary, summarize
from .tables import Table, dense_floats

_OUTLIER_Z = 30
_FEWEST_ROWS = 20
_SAMPLED_ROWS, _SAMPLED_CELLS = (200, 2000), 8_000_000
"""Quantiles take as many rows, within that range, as keep to this many cells."""
_NORMAL_5_TO_95_RANGE = 3.29
_LEAST_Z_OF_AN_OUTLIER = 3.5
"""Fewer than 5% of the values can be that far out, which puts them this many standard deviations
away."""
_LARGEST_MEAN_SAMPLE_WEIGHT = 100
_TRIMMED_Z, _TRIMMING_ROUNDS = 3, 10


def _columns_with_outliers(values: np.ndarray, columns: Columns, are_targets: bool) -> list[int]:
    """Those with values far from the median, by the quantiles of evenly spaced rows.

    A feature that is mostly one value, as a rare genotype is, is meant to be far from it at times.
    """
    farthest = np.maximum(columns.high - columns.mean, columns.mean - columns.low).clip(0)
    is_suspect = farthest**2 * columns.total > _LEAST_Z_OF_AN_OUTLIER**2 * columns.squares
    suspects = np.flatnonzero(is_suspect)
    n_sampled = np.clip(_SAMPLED_CELLS // max(len(suspects), 1), *_SAMPLED_ROWS)
    sample = dense_floats(values[:: math.ceil(values.shape[0] / n_sampled)][:, suspects])
    counts, ordered = (~np.isnan(sample)).sum(0), np.sort(sample, axis=0)  # NaN sorts last
    places = np.round(np.outer([0.05, 0.25, 0.5, 0.75, 0.95], counts - 1)).astype(int)
    low, first, median, third, high = np.take_along_axis(ordered, places, axis=0)
    robust_std = (high - low) / _NORMAL_5_TO_95_RANGE
    distance = np.maximum(columns.high[suspects] - median, median - columns.low[suspects])
    is_outlier = (
        (robust_std > 0) & ((third > first) | are_targets) & (distance > _OUTLIER_Z * robust_std)
    )
    return suspects[is_outlier & (counts >= _FEWEST_ROWS)].tolist()


def _may_repeat_rows(whole: Chunk | None) -> bool:
    """A table of counts lists each row once, and a survey does not."""
    if whole is None:
        return True
    labels = np.column_stack([label_equal_rows(whole.features), label_equal_rows(whole.targets)])
    return label_equal_rows(labels).max() < len(labels) - 1


def _suspect_value_notices(encoding: Encoding, summary: Summary, whole: Chunk | None) -> list[str]:
    """Give warnings of outliers, and of weights that are taken for frequencies."""
    features, notices = encoding.features, []
    if summary.total > _LARGEST_MEAN_SAMPLE_WEIGHT * summary.n_rows and _may_repeat_rows(whole):
        notices.append(
            f"These {summary.n_rows:,} rows look like a table of counts, so they stand for "
            f"{summary.total:,.0f} observations, and intervals shrink to match. If sample_weight "
            "holds survey weights, divide them by their mean."
        )
    if whole is not None and summary.n_rows >= _FEWEST_ROWS:
        far = f"has values over {_OUTLIER_Z} robust standard deviations from its median."
        tasks = _columns_with_outliers(
            whole.targets, summary.columns.take(slice(len(features), None)), are_targets=True
        )
        if names := [encoding.tasks[p] for p in tasks if encoding.likelihoods.is_conjugate[p]]:
            notices.append(
                f"Target {listed(names)} {far} The noise is taken as Gaussian, so they can "
                "dominate the fit: check them, or use the likelihood student_t, under EP."
            )
        columns, X = summary.columns.take(slice(encoding.n_own)), whole.features
        if isinstance(X, np.ndarray) and (
            outliers := _columns_with_outliers(X, columns, are_targets=False)
        ):
            notices.append(
                f"Feature {listed(features[j] for j in outliers)} {far} They can decide its "
                "weight: check them for a code that means missing, or transform the feature."
            )
    return [WarningNotice(notice) for notice in notices]


class Source(NamedTuple):
    """Encoded data. There are no ``rows`` behind Statistics, and no ``whole`` behind Dask."""

    encoding: Encoding
    summary: Summary
    feature_model: FeatureModel
    rows: Rows[Chunk] | None
    whole: Chunk | None
    notices: tuple[str, ...] = ()
    weight_factor: float = 1.0  # by which the given sample weights have been multiplied
    inputs: Rows[Chunk] | None = None  # as prediction takes rows: not imputed, and not expanded
    preliminary_runs: tuple[Run, ...] = ()  # the fits from which its terms were chosen

    @property
    def has_missing(self) -> np.ndarray:
        """Whether each task has missing targets."""
        return self.summary.n_missing[-len(self.encoding.tasks) :] > 0


def feature_groups(model: Model, encoding: Encoding) -> tuple[list[Label], list[int]]:
    """A label per feature, and the features that are covariates."""
    own = encoding.column_of_feature[: encoding.n_own]
    groups = model.groups
    is_fitted = has_terms(model) and any(map(is_term, groups or ()))
    if is_fitted:  # its terms are made afresh, and may have other columns
        groups = [group for group in groups if not is_term(group)]
    labels, covariates = resolve_groups(groups, model.covariates, encoding.columns, own, is_fitted)
    return labels + [term.group for term in encoding.terms for _ in term.names], covariates


def _typical_moments(rows: Rows[Chunk], summary: Summary, encoding: Encoding) -> Summary:
    """With the mean and variance of each heavy-tailed target taken without its far values, which
    would otherwise set its unit.
    """
    tasks = np.flatnonzero(
        [likelihood._has_outliers for likelihood in encoding.likelihoods.of_task]
    )
    columns, own = Columns(*map(np.copy, summary.columns)), len(encoding.features) + tasks
    for _ in range(_TRIMMING_ROUNDS if len(tasks) and columns.total[own].all() else 0):
        reach = _TRIMMED_Z * np.sqrt(columns.take(own).variance)
        trim = functools.partial(_trimmed, tasks, columns.mean[own], reach)
        kept = rows.reduce(trim, Summary.merge).columns
        if not (
            is_narrower := ~kept.is_constant & (kept.variance < 0.8 * columns.take(own).variance)
        ).any():
            break
        columns.mean[own[is_narrower]] = kept.mean[is_narrower]
        columns.squares[own[is_narrower]] = (kept.variance * columns.total[own])[is_narrower]
    return summary._replace(columns=columns)


def _trimmed(tasks: np.ndarray, mean: np.ndarray, reach: np.ndarray, chunk: Chunk) -> Summary:
    targets = chunk.targets[:, tasks]
    targets[np.abs(targets - mean) > reach] = np.nan
    return Summary.of(Chunk(targets[:, :0], targets, chunk.sample_weights), with_scatter=False)


def with_data_order(model: Model, X: Table, Y: Table) -> Model:
    """The model with its labelled values matched to the columns of the data."""
    if not isinstance(X, Statistics):
        return match_labels(model, names_of(X), names_of(Y))
    encoding = contents_of(X)[0]
    columns = encoding.columns if encoding.columns_named else None
    tasks = encoding.targets if encoding.tasks_named else None
    return match_labels(model, columns, tasks)


def _missing_notices(encoding: Encoding, summary: Summary) -> list[str]:
    columns, firsts = np.unique(encoding.column_of_feature, return_index=True)
    n_missing = summary.n_missing[firsts]
    names = listed(encoding.columns[j] for j in columns[n_missing > 0])
    notice = f"{n_missing.sum():,} missing feature values were imputed, in {names}."
    return [notice] if n_missing.any() else []


def source_of_statistics(model: Model, statistics: Statistics) -> Source:
    if set(likelihoods_of(model, len(statistics.y_mean))) != {Gaussian()}:
        raise ValueError("Statistics serve Gaussian tasks only; labels and the rest need the rows.")
    if has_terms(model):
        raise ValueError("smooth, random_effects and exposure need the rows, not Statistics.")
    encoding, summary, factor = contents_of(statistics)
    summary = summary.with_scaled_weights(factor)
    features = FeatureModel.of(summary, len(statistics.x_mean))
    notices = (*summary.notices, *counting_notices(factor, summary.total))
    return Source(encoding, summary, features, None, None, notices, factor)


def _is_wide(n_rows: int, n_features: int) -> bool:
    """Say whether to work with the rows themselves, as they are smaller than XᵀX."""
    return 0 < n_rows < n_features


def source_of(
    model: Model,
    opened: Opened,
    may_use_gpu: bool = False,
    hints: bool = False,
    checks_values: bool = True,
    keeps_rows: bool = False,
) -> Source:
    """With ``keeps_rows``, the design is the rows even if they outnumber the features."""
    encoding, rows, whole, takes_means, weight_factor, inputs = opened
    inputs = rows if inputs is None else inputs
    n_features, n_used = len(encoding.features), 0 if takes_means else encoding.n_own
    n_shrunk = n_features - len(feature_groups(model, encoding)[1])
    is_wide = keeps_rows or (whole is not None and _is_wide(len(whole.targets), n_shrunk))
    on_gpu = may_use_gpu and not is_wide and whole is not None and repays_gpu(*whole.features.shape)
    backend = JAX if on_gpu else NUMPY
    summary = summarize(rows, with_scatter=not is_wide, backend=backend)
    notices = _suspect_value_notices(encoding, summary, whole) if checks_values else []
    notices += counting_notices(weight_factor, summary.total)
    if whole is not None and hints:
        tasks = zip(encoding.tasks, encoding.likelihoods.of_task, whole.targets.T, strict=True)
        gaussian = ((name, values) for name, own, values in tasks if own == Gaussian())
        notices += likelihood_hints(gaussian, 'likelihood="{likelihood}", under EP')
    can_impute = (
        encoding.impute and summary.n_rows > 0 and np.isfinite(summary.columns.squares).all()
    )
    if can_impute and (of_missing := _missing_notices(encoding, summary)):
        rows, whole = impute_rows(rows, summary.columns.mean[:n_features], is_wide, n_used)
        rows = rows if whole is None else local_rows(whole)
        summary, notices = summarize(rows, not is_wide, backend), notices + of_missing
    features = FeatureModel.of(summary, n_features)
    if can_impute and n_used:
        features = features.with_imputer(summary, whole, n_used)
    summary = _typical_moments(rows, summary, encoding)
    return Source(encoding, summary, features, rows, whole, tuple(notices), weight_factor, inputs)
