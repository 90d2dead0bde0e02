"""Checking, encoding and summarising the user's data, before anything is standardised."""

import functools
import warnings
from typing import Any, NamedTuple

import numpy as np

from ...models._model import Model
from .._helpers.memory import require_memory
from .encoding import Encoding, listed
from .rows import Chunk, Rows, open_rows
from .statistics import Statistics, Summary, summarize

_OUTLIER_DEVIATIONS = 30


class Source(NamedTuple):
    """Encoded data. There are no ``rows`` behind Statistics, and no ``whole`` behind Dask."""

    encoding: Encoding
    summary: Summary
    rows: Rows | None
    whole: Chunk | None
    notices: tuple[str, ...] = ()


def _fill_gaps(means: np.ndarray, chunk: Chunk) -> Chunk:
    return chunk._replace(features=np.where(np.isnan(chunk.features), means, chunk.features))


def _outlier_notices(whole: Chunk, encoding: Encoding) -> list[str]:
    found = []
    for p in np.flatnonzero(~encoding.is_probit):
        values = whole.targets[:, p][~np.isnan(whole.targets[:, p])]
        if len(values) >= 20:
            low, middle, high = np.quantile(values, [0.05, 0.5, 0.95], method="nearest")
            if np.abs(values - middle).max() > _OUTLIER_DEVIATIONS * (high - low) / 3.29 > 0:
                found.append(encoding.tasks[p])
    message = (
        f"Target {listed(found)} has values over {_OUTLIER_DEVIATIONS} robust deviations from its "
        "median. The noise is taken as Gaussian, so they can dominate the fit: check them, or "
        "transform the target."
    )
    return [message] if found else []


def _summarize_rows(encoding: Encoding, rows: Rows, whole: Chunk | None, is_wide: bool) -> Source:
    n_features, notices = len(encoding.features), []
    if encoding.impute:
        first = summarize(rows, with_scatter=False)
        by_column = first.n_missing[np.unique(encoding.source, return_index=True)[1]]
        if by_column.any():
            fill = functools.partial(_fill_gaps, first.columns.mean[:n_features])
            rows, whole = rows.map(fill), whole and fill(whole.dense())
            names = [encoding.columns[j] for j in np.flatnonzero(by_column)]
            notices.append(
                f"{by_column.sum():,} missing feature values were replaced by their column's "
                f"mean, in {listed(names)}."
            )
    return Source(encoding, summarize(rows, not is_wide), rows, whole, tuple(notices))


def read_source(model: Model, X: Any, Y: Any, sample_weight: Any, impute: bool) -> Source:
    """Check, encode and summarise the data."""
    if not isinstance(model, Model):
        raise TypeError(f"model must be a Model, such as Model(priors.StudentT()); got {model!r}.")
    if isinstance(X, Statistics):
        if Y is not None or sample_weight is not None:
            raise ValueError("Statistics already hold the targets and weights; pass them alone.")
        if model._is_probit(len(X.y_mean)).any():
            raise ValueError("Statistics serve Gaussian tasks only; labels need the rows.")
        return Source(X._encoding, X._summary, None, None)
    encoding, rows, whole = open_rows(X, Y, sample_weight, model._is_probit, impute)
    n_features, n_tasks = len(encoding.features), len(encoding.tasks)
    n_shrunk = n_features - len(feature_groups(model, encoding)[1])
    n_axes = n_shrunk if whole is None else min(len(whole.weights), n_shrunk)
    require_memory(
        8 * n_features * (n_axes + 2 * n_tasks + 100) + 12 * n_tasks**2,
        f"A fit with {n_features:,} features and {n_tasks:,} tasks",
        "Use fewer features or tasks.",
    )
    source = _summarize_rows(encoding, rows, whole, is_wide=0 < n_axes < n_shrunk)
    outliers = [] if whole is None else _outlier_notices(whole, encoding)
    for message in outliers:
        warnings.warn(message, stacklevel=4)
    return source._replace(notices=(*source.notices, *outliers))


def feature_groups(model: Model, encoding: Encoding) -> tuple[list[Any], list[int]]:
    """A label per feature, and the features that are covariates.

    ``groups`` and positions in ``covariates`` count input columns, unless ``groups`` has one label
    per feature after categories were expanded, as a fitted model's has.
    """
    source, labels = encoding.source, model.groups
    if labels is None:
        labels = encoding.columns
    elif len(labels) == len(source):
        source = np.arange(len(source))
    elif len(labels) != len(encoding.columns):
        raise ValueError(
            f"groups has {len(labels)} labels, but X has {len(encoding.columns)} columns."
        )
    unshrunk = np.zeros(len(source), bool)
    for covariate in model.covariates or ():
        if covariate in encoding.columns:
            unshrunk |= encoding.source == encoding.columns.index(covariate)
        elif covariate in range(len(labels)):
            unshrunk |= source == covariate
        else:
            raise ValueError(
                f"Covariate {covariate!r} is neither the name nor the position of a column of X."
            )
    return [labels[j] for j in source], np.flatnonzero(unshrunk).tolist()
