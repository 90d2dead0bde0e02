"""Checking, encoding and summarising the user's data, before anything is standardised."""

import functools
from typing import NamedTuple

import numpy as np

from ...models._layout import Label, resolve_groups
from ...models._model import Model, likelihoods_of
from ...models.likelihoods import TaskLikelihoods
from .._helpers.checks import listed, warn
from .._helpers.memory import require_memory
from .encoding import Encoding
from .opening import Opened, open_rows
from .rows import Chunk, Rows
from .statistics import Statistics, contents_of
from .summary import Summary, summarize
from .tables import Table

_OUTLIER_DEVIATIONS = 30
_FEWEST_FOR_OUTLIERS = 20
_NORMAL_5_TO_95_RANGE = 3.29


class Source(NamedTuple):
    """Encoded data. There are no ``rows`` behind Statistics, and no ``whole`` behind Dask."""

    encoding: Encoding
    summary: Summary
    rows: Rows[Chunk] | None
    whole: Chunk | None
    notices: tuple[str, ...] = ()

    @property
    def has_gaps(self) -> np.ndarray:
        """Whether each task has missing targets."""
        return self.summary.n_missing[-len(self.encoding.tasks) :] > 0


def feature_groups(model: Model, encoding: Encoding) -> tuple[list[Label], list[int]]:
    """A label per feature, and the features that are covariates."""
    return resolve_groups(
        model.groups, model.covariates, encoding.columns, encoding.column_of_feature
    )


def _has_outlier(column: np.ndarray) -> bool:
    values = column[~np.isnan(column)]
    if len(values) < _FEWEST_FOR_OUTLIERS:
        return False
    low, median, high = np.quantile(values, [0.05, 0.5, 0.95], method="nearest")
    robust_std = (high - low) / _NORMAL_5_TO_95_RANGE
    return robust_std > 0 and np.abs(values - median).max() > _OUTLIER_DEVIATIONS * robust_std


def _outlier_notices(likelihoods: TaskLikelihoods, encoding: Encoding, whole: Chunk) -> list[str]:
    gaussian = np.flatnonzero(likelihoods.is_conjugate)
    found = [encoding.tasks[p] for p in gaussian if _has_outlier(whole.targets[:, p])]
    if not found:
        return []
    message = (
        f"Target {listed(found)} has values over {_OUTLIER_DEVIATIONS} robust deviations from its "
        "median. The noise is taken as Gaussian, so they can dominate the fit: check them, or "
        "transform the target."
    )
    warn(message)
    return [message]


def _checked(likelihoods: TaskLikelihoods, chunk: Chunk) -> Chunk:
    likelihoods.check(chunk.targets)
    return chunk


def _fill_gaps(means: np.ndarray, chunk: Chunk) -> Chunk:
    return chunk._replace(features=np.where(np.isnan(chunk.features), means, chunk.features))


def _impute(opened: Opened) -> tuple[Opened, list[str]]:
    encoding, rows, whole = opened
    summary = summarize(rows, with_scatter=False)
    first_features = np.unique(encoding.column_of_feature, return_index=True)[1]
    n_missing = summary.n_missing[first_features]
    if not n_missing.any():
        return opened, []
    fill = functools.partial(_fill_gaps, summary.columns.mean[: len(encoding.features)])
    notice = (
        f"{n_missing.sum():,} missing feature values were replaced by their column's "
        f"mean, in {listed(encoding.columns[j] for j in np.flatnonzero(n_missing))}."
    )
    filled = None if whole is None else fill(whole.dense())
    return Opened(encoding, rows.map(fill), filled), [notice]


def read_source(
    model: Model, X: Table, Y: Table = None, sample_weight: Table = None, impute: bool = False
) -> Source:
    """Check, encode and summarise the data. A ``Source`` was read already, and passes through."""
    if isinstance(X, Source):
        return X
    if isinstance(X, Statistics):
        if Y is not None or sample_weight is not None:
            raise ValueError("Statistics already hold the targets and weights; pass them alone.")
        if not likelihoods_of(model, len(X.y_mean)).is_conjugate.all():
            raise ValueError("Statistics serve Gaussian tasks only; labels need the rows.")
        return Source(*contents_of(X), rows=None, whole=None)

    opened = open_rows(X, Y, sample_weight, lambda n: likelihoods_of(model, n).is_label, impute)
    n_features, n_tasks = len(opened.encoding.features), len(opened.encoding.tasks)
    n_shrunk = n_features - len(feature_groups(model, opened.encoding)[1])
    n_axes = n_shrunk if opened.whole is None else min(len(opened.whole.targets), n_shrunk)
    require_memory(
        8 * n_features * (n_axes + 2 * n_tasks + 100) + 12 * n_tasks**2,
        f"A fit with {n_features:,} features and {n_tasks:,} tasks",
        "Use fewer features or tasks.",
    )
    (encoding, rows, whole), notices = _impute(opened) if impute else (opened, [])
    likelihoods = likelihoods_of(model, n_tasks)
    if whole is None:
        rows = rows.map(functools.partial(_checked, likelihoods))
    else:
        likelihoods.check(whole.targets)
        notices += _outlier_notices(likelihoods, encoding, whole)
    is_wide = 0 < n_axes < n_shrunk
    summary = summarize(rows, with_scatter=not is_wide)
    return Source(encoding, summary, rows, whole, tuple(notices))
