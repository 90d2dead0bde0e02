"""This module warns of outliers in the training rows, and limits their harm under heavy tails.

They then set neither a task's unit nor, through one row's leverage, a feature's weight.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from ..checks import each_of
from ..status import WarningNotice
from .encoding import Encoding
from .opening import Opened
from .rows import Chunk, Rows, local_rows, sample_rows
from .summary import Columns, Summary, summarize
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

# Under heavy tails, one row may add at most this proportion to a feature's usual sum of squares...
_MAX_LEVERAGE = 0.1
# ...but any value within this many robust standard deviations of the median keeps its full weight.
_MIN_Z_TO_DISCOUNT = 5
# At most this proportion of the rows lose weight. If more would, the features are merely skewed.
_MAX_DISCOUNTED_PROPORTION = 0.03

# The moments of a heavy-tailed target leave out values beyond this many standard deviations.
_TRIMMING_Z = 3
# Trimming is accepted, and repeated, while it cuts the variance to less than this fraction.
_MAX_TRIMMED_VARIANCE_RATIO = 0.8
# Each round of trimming is a pass over the rows, so there are at most this many.
_MAX_TRIMMING_ROUNDS = 10


class _Spread(NamedTuple):
    """This describes some columns in a way that outliers cannot change."""

    median: np.ndarray
    std: np.ndarray  # the robust standard deviation
    can_be_judged: np.ndarray
    is_mostly_one_value: np.ndarray  # whether its quartiles are equal

    @classmethod
    def of(cls, sample: np.ndarray) -> "_Spread":
        counts = (~np.isnan(sample)).sum(0)
        ordered = np.sort(sample, axis=0)  # NaN sorts last.
        ranks = np.round(np.outer([0.05, 0.25, 0.5, 0.75, 0.95], counts - 1)).astype(int)
        q05, q25, median, q75, q95 = np.take_along_axis(ordered, ranks, axis=0)
        std = (q95 - q05) / _NORMAL_5_TO_95_RANGE
        return cls(median, std, (std > 0) & (counts >= _MIN_OBSERVATIONS), q75 == q25)

    def distance_of_extremes(self, columns: Columns) -> np.ndarray:
        """Give how far each column's furthest value lies from its median."""
        return np.maximum(columns.high - self.median, self.median - columns.low)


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
    spread = _Spread.of(dense_floats(values[::step][:, suspects]))
    can_be_judged = spread.can_be_judged & (are_targets | ~spread.is_mostly_one_value)
    distance = spread.distance_of_extremes(columns.take(suspects))
    return suspects[can_be_judged & (distance > _OUTLIER_Z * spread.std)].tolist()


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
                "feature. The likelihood student_t limits their effect."
            )
    return [WarningNotice(notice) for notice in notices]


def _excess_distances(
    features: np.ndarray, median: np.ndarray, max_distance: np.ndarray, chunk: Chunk
) -> np.ndarray:
    """Give how many times too far each row's furthest feature lies from its median, or else 1."""
    ratios = np.abs(dense_floats(chunk.features[:, features]) - median) / max_distance
    return np.fmax.reduce(ratios, axis=1, initial=1.0)


def _with_leverage_limited(
    features: np.ndarray, median: np.ndarray, max_distance: np.ndarray, chunk: Chunk
) -> Chunk:
    """Weigh each row by 1/r², if one of these features lies r times too far from its median."""
    excess = _excess_distances(features, median, max_distance, chunk)
    return chunk._replace(sample_weights=chunk.sample_weights / excess**2)


def with_limited_leverage(opened: Opened) -> tuple[Opened, list[str]]:
    """Discount the rows that have an extreme feature value, if any task has heavy-tailed noise.

    Such a likelihood discounts a row with a large residual. But a row with a huge feature pulls the
    fit through itself, and so has none. These are the weights of Mallows's robust regression.
    """
    encoding = opened.encoding
    if not any(likelihood._has_outliers for likelihood in encoding.likelihoods.by_task):
        return opened, []
    columns = summarize(opened.rows, with_scatter=False).columns
    n_rows = np.clip(_SAMPLED_VALUES // len(columns.mean), _MIN_SAMPLED_ROWS, _MAX_SAMPLED_ROWS)
    sample = sample_rows(opened.rows, opened.whole, int(n_rows))
    spread = _Spread.of(sample.features[:, : encoding.n_user_features])
    users = columns.take(slice(encoding.n_user_features))
    max_distance = spread.std * np.sqrt(_MAX_LEVERAGE * users.total).clip(_MIN_Z_TO_DISCOUNT)
    judged = np.flatnonzero(spread.can_be_judged & ~spread.is_mostly_one_value)
    excess = _excess_distances(judged, spread.median[judged], max_distance[judged], sample)
    max_distance *= np.quantile(excess, 1 - _MAX_DISCOUNTED_PROPORTION, method="lower")
    features = judged[(spread.distance_of_extremes(users) > max_distance)[judged]]
    if not len(features):
        return opened, []

    limit = functools.partial(
        _with_leverage_limited, features, spread.median[features], max_distance[features]
    )
    notice = (
        f"{each_of('feature', [encoding.features[j] for j in features])} has an extreme value. As "
        "the noise has heavy tails, such rows were given less weight, so that no one row decides "
        "a feature's effect."
    )
    if opened.whole is None:
        return opened._replace(rows=opened.rows.map(limit)), [notice]
    whole = limit(opened.whole)
    return opened._replace(rows=local_rows(whole), whole=whole), [notice]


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
