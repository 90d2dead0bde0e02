"""This module checks, imputes and summarises the encoded data, before anything is standardised."""

from typing import NamedTuple

import numpy as np

from ...models._layout import Label, resolve_groups
from ...models._model import TERM_OPTIONS, Model, has_terms, likelihoods_of, match_labels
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
from .named_products import Product
from .opening import Opened
from .outliers import outlier_notices, with_trimmed_moments
from .rows import Chunk, Rows, local_rows
from .statistics import Statistics, contents_of
from .summary import Summary, summarize
from .tables import Table

# Frequencies with a mean above this get a warning, as they may really be survey weights.
_MAX_MEAN_FREQUENCY = 100


_AUTO_ADVICE = ', or the regressor\'s likelihood="auto" to choose one for each target'


class Source(NamedTuple):
    """This holds the encoded and summarised data, from which any number of problems can be made."""

    encoding: Encoding
    summary: Summary
    feature_model: FeatureModel
    rows: Rows[Chunk] | None  # None if the data are Statistics
    whole: Chunk | None  # all the rows at once, if they are in memory
    notices: tuple[str, ...] = ()
    weight_factor: float = 1.0  # by which the given sample weights have been multiplied
    inputs: Rows[Chunk] | None = None  # as prediction takes rows: not imputed, and without terms
    preliminary_runs: tuple[Run, ...] = ()  # the fits from which its terms were chosen
    # The factor by which each feature's imputed values overstate its evidence, (D,).
    imputation_design_effects: np.ndarray | None = None

    @property
    def has_missing(self) -> np.ndarray:
        """Say whether each task has missing targets, (P,)."""
        return self.summary.n_missing[-len(self.encoding.tasks) :] > 0


def feature_groups(model: Model, encoding: Encoding) -> tuple[list[Label], list[int]]:
    """Give the label of each feature's group, and list the features that are covariates."""
    groups = model.groups
    # Only a fitted model lists the groups of terms. Those are dropped, since the terms are made
    # afresh and may have other columns.
    is_fitted = has_terms(model) and any(map(is_term, groups or ()))
    declared_covariates = model.covariates
    if is_fitted:
        groups = [group for group in groups if not is_term(group)]
        products = range(len(groups), len(model.groups))
        declared_covariates = [j for j in declared_covariates or () if j not in products]

    column_of_feature = encoding.column_of_feature[: encoding.n_user_features]
    labels, covariates = resolve_groups(
        groups, declared_covariates, encoding.columns, column_of_feature, is_fitted=is_fitted
    )
    for product, features in encoding.terms_of(Product):
        if np.isin(product.places, covariates).all():
            covariates += range(features.start, features.stop)
    term_labels = [term.group for term in encoding.terms for _ in term.names]
    return labels + term_labels, covariates


def with_data_order(model: Model, X: Table, Y: Table) -> Model:
    """Put the model's labelled values, such as a series of groups, in the order of the columns."""
    if not isinstance(X, Statistics):
        return match_labels(model, names_of(X), names_of(Y))
    encoding = contents_of(X).encoding
    columns = encoding.columns if encoding.columns_named else None
    targets = encoding.targets if encoding.tasks_named else None
    return match_labels(model, columns, targets)


def _may_repeat_rows(whole: Chunk | None) -> bool:
    """Say whether two rows may be equal. A table of counts lists each once, unlike a survey."""
    if whole is None:
        return True
    labels = np.column_stack([label_equal_rows(whole.features), label_equal_rows(whole.targets)])
    n_distinct = label_equal_rows(labels).max() + 1
    return n_distinct < len(labels)


def _frequency_notices(summary: Summary, whole: Chunk | None) -> list[str]:
    """Warn if large sample weights are taken for frequencies, but could be survey weights."""
    has_large_weights = summary.total > _MAX_MEAN_FREQUENCY * summary.n_rows
    if not (has_large_weights and _may_repeat_rows(whole)):
        return []
    notice = (
        f"These {summary.n_rows:,} rows look like a table of counts, so they stand for "
        f"{summary.total:,.0f} observations, and intervals shrink to match. If sample_weight "
        "holds survey weights, divide them by their mean."
    )
    return [WarningNotice(notice)]


def _likelihood_notices(encoding: Encoding, whole: Chunk) -> list[str]:
    """Suggest other likelihoods for the Gaussian tasks that seem to need them."""
    tasks = zip(encoding.tasks, encoding.likelihoods.by_task, whole.targets.T, strict=True)
    gaussian_tasks = (
        (name, values) for name, likelihood, values in tasks if likelihood == Gaussian()
    )
    return likelihood_hints(gaussian_tasks, 'likelihood="{likelihood}"' + _AUTO_ADVICE)


def _imputation_notice(encoding: Encoding, summary: Summary) -> str:
    """Say how many values of X are imputed, and in which columns."""
    # A missing level leaves all its indicators missing, so only the first is counted.
    columns, first_features = np.unique(encoding.column_of_feature, return_index=True)
    n_missing = summary.n_missing[first_features]
    names = listed(encoding.columns[j] for j in columns[n_missing > 0])
    return f"{n_missing.sum():,} missing feature values were imputed, in {names}."


def _is_wide(n_rows: int, n_features: int) -> bool:
    """Say whether to work with the rows themselves, as they are smaller than XᵀX."""
    return 0 < n_rows < n_features


def source_of_statistics(model: Model, statistics: Statistics) -> Source:
    """Check that the model needs no rows, and take the summary that the statistics hold."""
    if set(likelihoods_of(model, len(statistics.y_mean))) != {Gaussian()}:
        raise ValueError("Statistics serve Gaussian tasks only; labels and the rest need the rows.")
    if has_terms(model):
        raise ValueError(f"A model with {TERM_OPTIONS} needs the rows, not Statistics.")
    encoding, summary, weight_factor = contents_of(statistics)
    summary = summary.with_scaled_weights(weight_factor)
    return Source(
        encoding=encoding,
        summary=summary,
        feature_model=FeatureModel.of(summary, len(statistics.x_mean)),
        rows=None,
        whole=None,
        notices=(*summary.notices, *counting_notices(weight_factor, summary.total)),
        weight_factor=weight_factor,
    )


def source_of(
    model: Model,
    opened: Opened,
    may_use_gpu: bool = False,
    hints: bool = False,
    checks_values: bool = True,
    keeps_rows: bool = False,
) -> Source:
    """Summarise some opened rows, and impute their missing features if the encoding allows it.

    With ``hints``, a notice may suggest another likelihood. With ``checks_values``, there may be
    warnings of outliers and of very large weights. With ``keeps_rows``, the design is the rows
    themselves even if they outnumber the features.
    """
    encoding = opened.encoding
    rows = opened.rows
    whole = opened.whole
    n_features = len(encoding.features)

    # Summarise the rows.
    _, covariates = feature_groups(model, encoding)
    n_shrunk = n_features - len(covariates)
    is_wide = keeps_rows or (whole is not None and _is_wide(len(whole.targets), n_shrunk))
    on_gpu = may_use_gpu and not is_wide and whole is not None and repays_gpu(*whole.features.shape)
    backend = JAX if on_gpu else NUMPY
    summary = summarize(rows, with_scatter=not is_wide, backend=backend)

    # Check them.
    notices = []
    if checks_values:
        notices += _frequency_notices(summary, whole)
    if checks_values and whole is not None:
        notices += outlier_notices(encoding, summary, whole)
    notices += counting_notices(opened.weight_factor, summary.total)
    if hints and whole is not None:
        notices += _likelihood_notices(encoding, whole)

    # Impute their missing features, and prepare to impute those of new rows. Data that are empty
    # or that overflow are left for ``make_problem`` to refuse.
    is_usable = summary.n_rows > 0 and np.isfinite(summary.columns.squares).all()
    can_impute = encoding.impute and is_usable
    n_predictors = 0 if opened.imputes_means else encoding.n_user_features
    design_effects = None
    if can_impute and summary.n_missing[:n_features].any():
        notices.append(_imputation_notice(encoding, summary))
        means = summary.columns.mean[:n_features]
        rows, whole, design_effects = impute_rows(
            rows, means, encoding.likelihoods.is_count, is_wide=is_wide, n_predictors=n_predictors
        )
        if whole is not None:
            rows = local_rows(whole)
        summary = summarize(rows, with_scatter=not is_wide, backend=backend)
    feature_model = FeatureModel.of(summary, n_features)
    if can_impute and n_predictors:
        feature_model = feature_model.with_imputer(summary, whole, n_predictors)

    return Source(
        encoding=encoding,
        summary=with_trimmed_moments(rows, summary, encoding),
        feature_model=feature_model,
        rows=rows,
        whole=whole,
        notices=tuple(notices),
        weight_factor=opened.weight_factor,
        inputs=opened.rows if opened.inputs is None else opened.inputs,
        imputation_design_effects=design_effects,
    )
