"""Values in the training rows that are more likely a mistake than data."""

import math

import numpy as np

from .._helpers.checks import listed, warn
from .encoding import Encoding
from .rows import Chunk
from .summary import Columns, Summary
from .tables import dense_floats

_OUTLIER_DEVIATIONS = 30
_FEWEST_ROWS = 20
_SAMPLED_ROWS, _SAMPLED_CELLS = (200, 2000), 8_000_000
"""Quantiles take as many rows, within that range, as keep to this many cells."""
_NORMAL_5_TO_95_RANGE = 3.29
_LEAST_Z_OF_AN_OUTLIER = 3.5
"""Fewer than 5% of the values can be that far out, which puts them this many deviations away."""
_LARGEST_MEAN_FREQUENCY = 100


def _wild_columns(values: np.ndarray, columns: Columns, are_targets: bool) -> list[int]:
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
    is_wild = (
        (robust_std > 0)
        & ((third > first) | are_targets)
        & (distance > _OUTLIER_DEVIATIONS * robust_std)
    )
    return suspects[is_wild & (counts >= _FEWEST_ROWS)].tolist()


def warn_of_doubtful_values(encoding: Encoding, summary: Summary, whole: Chunk | None) -> list[str]:
    """Returns the warnings, as notices."""
    features, notices = encoding.features, []
    if summary.total > _LARGEST_MEAN_FREQUENCY * summary.n_rows:
        notices.append(
            f"sample_weight counts frequencies, so these {summary.n_rows:,} rows stand for "
            f"{summary.total:,.0f}, and intervals shrink to match. "
            "Divide survey weights by their mean."
        )
    if whole is not None and summary.n_rows >= _FEWEST_ROWS:
        far = f"has values over {_OUTLIER_DEVIATIONS} robust deviations from its median."
        tasks = _wild_columns(
            whole.targets, summary.columns.take(slice(len(features), None)), are_targets=True
        )
        if names := [encoding.tasks[p] for p in tasks if encoding.likelihoods.is_conjugate[p]]:
            notices.append(
                f"Target {listed(names)} {far} The noise is taken as Gaussian, so they can "
                "dominate the fit: check them, or use the likelihood student_t."
            )
        columns, X = summary.columns.take(slice(len(features))), whole.features
        if isinstance(X, np.ndarray) and (wild := _wild_columns(X, columns, are_targets=False)):
            notices.append(
                f"Feature {listed(features[j] for j in wild)} {far} They can decide its weight: "
                "check them for a code that means missing, or transform the feature."
            )
    for notice in notices:
        warn(notice)
    return notices
