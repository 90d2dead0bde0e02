"""This module warns of outliers in the training rows, and keeps them from setting a task's unit."""

import functools
import math

import numpy as np

from ..checks import each_of
from ..status import WarningNotice
from .encoding import Encoding
from .rows import Chunk, Rows
from .summary import Columns, Summary
from .tables import dense_floats

# A value is an outlier if it is more than this many robust standard deviations from the median.
_OUTLIER_Z = 30
# The robust standard deviation is the range from the 5% to the 95% quantile, divided by this.
_NORMAL_5_TO_95_RANGE = 3.29
# Fewer observations than this do not give those quantiles.
_MIN_OBSERVATIONS = 20
# Fewer than 5% of the values can be outliers, which puts them at least this many ordinary standard
# deviations from the mean. A column without such a value needs no quantiles.
_MIN_ORDINARY_Z = 3.5

# The quantiles come from evenly spaced rows, with about this many values in all.
_SAMPLED_VALUES = 8_000_000
# There are at least this many of those rows, so that the outer quantiles are stable.
_MIN_SAMPLED_ROWS = 200
# More rows than this would add nothing.
_MAX_SAMPLED_ROWS = 2000

# The moments of a heavy-tailed target leave out values beyond this many standard deviations.
_TRIMMING_Z = 3
# Trimming is accepted, and repeated, while it cuts the variance to less than this fraction.
_MAX_TRIMMED_VARIANCE_RATIO = 0.8
# Each round of trimming is a pass over the rows, so there are at most this many.
_MAX_TRIMMING_ROUNDS = 10


def _columns_with_outliers(values: np.ndarray, columns: Columns, are_targets: bool) -> list[int]:
    """List the columns that have an outlier. ``columns`` summarises the same values.

    A feature that is mostly one value, as a rare genotype is, is meant to be far from it at times.
    So a feature whose quartiles are equal is not listed.
    """
    distance_from_mean = np.maximum(columns.high - columns.mean, columns.mean - columns.low).clip(0)
    is_suspect = distance_from_mean**2 * columns.total > _MIN_ORDINARY_Z**2 * columns.squares
    suspects = np.flatnonzero(is_suspect)

    affordable_rows = _SAMPLED_VALUES // max(len(suspects), 1)
    n_sampled = np.clip(affordable_rows, _MIN_SAMPLED_ROWS, _MAX_SAMPLED_ROWS)
    step = math.ceil(values.shape[0] / n_sampled)
    sample = dense_floats(values[::step][:, suspects])
    counts = (~np.isnan(sample)).sum(0)
    ordered = np.sort(sample, axis=0)  # NaN sorts last.
    ranks = np.round(np.outer([0.05, 0.25, 0.5, 0.75, 0.95], counts - 1)).astype(int)
    q05, q25, median, q75, q95 = np.take_along_axis(ordered, ranks, axis=0)

    robust_std = (q95 - q05) / _NORMAL_5_TO_95_RANGE
    can_be_judged = (robust_std > 0) & (counts >= _MIN_OBSERVATIONS)
    if not are_targets:
        can_be_judged &= q75 > q25
    distance = np.maximum(columns.high[suspects] - median, median - columns.low[suspects])
    return suspects[can_be_judged & (distance > _OUTLIER_Z * robust_std)].tolist()


def outlier_notices(encoding: Encoding, summary: Summary, whole: Chunk) -> list[str]:
    """Give warnings of outliers in the Gaussian targets, and in the user's features if dense."""
    if summary.n_rows < _MIN_OBSERVATIONS:
        return []
    notices: list[str] = []
    fault = f"has values over {_OUTLIER_Z} robust standard deviations from its median."

    target_columns = summary.columns.take(slice(len(encoding.features), None))
    tasks = _columns_with_outliers(whole.targets, target_columns, are_targets=True)
    task_names = [encoding.tasks[p] for p in tasks if encoding.likelihoods.is_conjugate[p]]
    if task_names:
        notices.append(
            f"{each_of('target', task_names)} {fault} The noise is taken as Gaussian, so they can "
            "dominate the fit: check them, or use the likelihood student_t."
        )

    if isinstance(whole.features, np.ndarray):
        feature_columns = summary.columns.take(slice(encoding.n_user_features))
        features = _columns_with_outliers(whole.features, feature_columns, are_targets=False)
        if features:
            notices.append(
                f"{each_of('feature', [encoding.features[j] for j in features])} {fault} They can "
                "decide its weight: check them for a code that means missing, or transform the "
                "feature."
            )
    return [WarningNotice(notice) for notice in notices]


def _trimmed_summary(
    tasks: np.ndarray, mean: np.ndarray, max_distance: np.ndarray, chunk: Chunk
) -> Summary:
    """Summarise these tasks of a chunk, without the targets that are too far from their mean."""
    targets = chunk.targets[:, tasks]
    targets[np.abs(targets - mean) > max_distance] = np.nan
    no_features = targets[:, :0]
    return Summary.of(Chunk(no_features, targets, chunk.sample_weights), with_scatter=False)


def with_trimmed_moments(rows: Rows[Chunk], summary: Summary, encoding: Encoding) -> Summary:
    """Recompute the mean and variance of each task that has a heavy-tailed likelihood.

    Its far values are left out, since they would otherwise set the unit in which it is fitted.
    """
    tasks = np.flatnonzero(
        [likelihood._has_outliers for likelihood in encoding.likelihoods.by_task]
    )
    positions = len(encoding.features) + tasks
    if not len(tasks) or not summary.columns.total[positions].all():
        return summary

    columns = Columns(*map(np.copy, summary.columns))
    for _ in range(_MAX_TRIMMING_ROUNDS):
        current = columns.take(positions)
        max_distance = _TRIMMING_Z * np.sqrt(current.variance)
        summarize_chunk = functools.partial(_trimmed_summary, tasks, current.mean, max_distance)
        trimmed = rows.reduce(summarize_chunk, Summary.merge).columns

        is_narrower = trimmed.variance < _MAX_TRIMMED_VARIANCE_RATIO * current.variance
        is_accepted = is_narrower & ~trimmed.is_constant
        if not is_accepted.any():
            break
        columns.mean[positions[is_accepted]] = trimmed.mean[is_accepted]
        columns.squares[positions[is_accepted]] = (trimmed.variance * current.total)[is_accepted]
    return summary._replace(columns=columns)
