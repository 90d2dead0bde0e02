"""This module holds the public class of sufficient statistics, which stand in for the rows."""

import dataclasses
from typing import Literal, NamedTuple

import numpy as np

from ...models._model import Model
from ...models.priors import StudentT
from ..memory import require_memory
from .encoding import Encoding
from .opening import Opened, open_rows
from .rows import Chunk, Rows, encode_chunk, local_rows
from .summary import Summary, summarize
from .tables import Table, is_dask
from .z_scores import summarize_z_scores

# A column counts as standardised if its mean is within this of 0, and its variance of 1.
_STANDARDIZED_TOLERANCE = 0.1
# A feature whose range is unknown is taken to reach this many standard deviations each way.
_REACH = 3


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Statistics:
    """Sufficient statistics of a data set whose targets are complete and Gaussian.

    They hold all that the rows say about the weights, in memory that does not grow with N.

    Make them with :meth:`from_data` or :meth:`from_summary`, add those of different rows with
    ``+`` or :meth:`merge`, and pass them to :func:`fit_ep`, :func:`fit_gibbs` or :func:`fit_vi` in
    place of ``X, Y``.

    Examples
    --------
    >>> import sbmtl
    >>> X, Y = sbmtl.datasets.simulate(100, 8, 3, 2)[:2]
    >>> sbmtl.Statistics.from_data(X[:60], Y[:60]) + sbmtl.Statistics.from_data(X[60:], Y[60:])
    Statistics(n=100, features=8, tasks=3)
    """

    _encoding: Encoding
    _summary: Summary  # under the sample weights as they were given, so that parts can be added
    _weight_factor: float = 1.0  # which makes those weights add up to the observations

    @classmethod
    def from_data(cls, X: Table, Y: Table, *, sample_weight: Table = None) -> "Statistics":
        """Summarise rows in one pass.

        Parameters
        ----------
        X, Y
            N×D features and N×P complete targets: arrays, data frames or Dask collections.
        sample_weight
            How much each row counts. Copies of a row are recognised within one call, and not
            between statistics that are added.

        Returns
        -------
        Statistics
            The statistics of these rows.
        """
        gaussian_model = Model(StudentT())  # The prior does not affect how the rows are read.
        return _statistics_of_opened(open_rows(gaussian_model, X, Y, sample_weight, impute=False))

    @classmethod
    def from_summary(
        cls,
        z: Table,
        correlation: Table,
        n: Table,
        *,
        target_correlation: Table = None,
        reference_size: float | None = None,
    ) -> "Statistics":
        """Rebuild the statistics of standardised columns from published summaries.

        The z-scores and the correlations may not be from the same rows, as when only the z-scores
        are adjusted for covariates. A moderate mismatch is allowed for, with a warning, and a
        larger one is refused.

        Parameters
        ----------
        z
            The z-scores, features × tasks. Each is the slope of one target on one feature, divided
            by its standard error.
        correlation
            The correlations between the features. A frame is matched to the index of ``z``.
        n
            The number of rows behind the z-scores, or one such number for each target.
        target_correlation
            The correlations between the targets. Without them, the noise cannot be correlated.
        reference_size
            If ``correlation`` is from another sample, the number of its rows. Its errors blur the
            z-scores, so the result counts as fewer than ``n`` rows.

        Returns
        -------
        Statistics
            Weights that are fitted to them are in standard deviations.
        """
        return cls(*summarize_z_scores(z, correlation, n, target_correlation, reference_size))

    def merge(self, other: "Statistics") -> "Statistics":
        """Combine the statistics of two sets of rows.

        Parameters
        ----------
        other
            Statistics of the same columns, in the same order and with the same categories.

        Returns
        -------
        Statistics
            The statistics of both sets together.
        """
        _check_same_columns(self._encoding, other._encoding)
        if self._summary.is_from_z_scores != other._summary.is_from_z_scores:
            from_rows = other if self._summary.is_from_z_scores else self
            _check_standardized(self._encoding, from_rows._summary)

        summary = self._summary.merge(other._summary)
        n_observations = self._weight_factor * self.n + other._weight_factor * other.n
        weight_factor = n_observations / summary.total if summary.total else 1.0
        return Statistics(self._encoding, summary, weight_factor)

    def __add__(self, other: "Statistics") -> "Statistics":
        return self.merge(other)

    def __radd__(self, start: Literal[0]) -> "Statistics":
        """Allow ``sum``, which starts from zero."""
        return self if start == 0 else NotImplemented

    def __repr__(self) -> str:
        return f"Statistics(n={self.n:g}, features={len(self.x_mean)}, tasks={len(self.y_mean)})"

    @property
    def n(self) -> float:
        """The number of rows, counting their ``sample_weight``."""
        return self._summary.total

    @property
    def x_mean(self) -> np.ndarray:
        """The mean of each feature."""
        return self._summary.columns.mean[: -len(self._encoding.tasks)].copy()

    @property
    def y_mean(self) -> np.ndarray:
        """The mean of each target."""
        return self._summary.columns.mean[-len(self._encoding.tasks) :].copy()

    @property
    def cross_products(self) -> np.ndarray:
        """The centred cross-products of [X Y], (D + P)×(D + P)."""
        return np.array(self._summary.scatter)


def _check_same_columns(first: Encoding, second: Encoding) -> None:
    """Refuse to merge statistics whose columns or categories differ."""
    if first.columns != second.columns or first.tasks != second.tasks:
        raise ValueError("Statistics can be merged only with the same columns in one order.")
    for j, column in enumerate(first.columns):
        if first.levels[j] != second.levels[j]:
            raise ValueError(
                f"Column {column!r} has different categories in the two parts. "
                "Give it one categorical type that lists them all."
            )


def _check_standardized(encoding: Encoding, summary: Summary) -> None:
    """Refuse to merge the summary of some rows with z-scores, unless the rows are standardised."""
    columns = summary.columns
    departures = np.maximum(np.abs(columns.mean), np.abs(columns.variance - 1))
    departures[columns.is_constant] = 0
    if departures.max() > _STANDARDIZED_TOLERANCE:
        name = (*encoding.features, *encoding.tasks)[departures.argmax()]
        raise ValueError(
            f"Statistics from z-scores are in standard deviations, but column {name!r} "
            "of the other part is in a unit of its own. Standardise its X and Y first."
        )


class Contents(NamedTuple):
    """These are the private fields of a ``Statistics``."""

    encoding: Encoding
    summary: Summary
    weight_factor: float


def contents_of(statistics: Statistics) -> Contents:
    """Give the rest of the package what the statistics hide from the user."""
    return Contents(statistics._encoding, statistics._summary, statistics._weight_factor)


def in_units(statistics: Statistics, mean: np.ndarray, std: np.ndarray) -> Statistics:
    """Give the standardised features of some z-scores these means and standard deviations."""
    encoding, summary, factor = contents_of(statistics)
    assert summary.scatter is not None
    shift = np.pad(mean, (0, len(encoding.tasks)))
    scale = np.pad(std, (0, len(encoding.tasks)), constant_values=1)
    old = summary.columns
    columns = old._replace(
        mean=shift,
        squares=old.squares * scale**2,
        low=shift + old.low * _REACH * scale,
        high=shift + old.high * _REACH * scale,
    )
    scatter = summary.scatter * np.outer(scale, scale)
    return Statistics(encoding, summary._replace(columns=columns, scatter=scatter), factor)


def statistics_of_summary(encoding: Encoding, summary: Summary, factor: float) -> Statistics:
    """Wrap the summary of rows whose given weights have been multiplied by this factor."""
    return Statistics(encoding, summary.with_scaled_weights(1 / factor), factor)


def statistics_of_rows(encoding: Encoding, rows: Rows[Chunk], factor: float) -> Statistics:
    """Summarise rows whose given weights have been multiplied by this factor."""
    n_features = len(encoding.features)
    n_columns = n_features + len(encoding.tasks)
    require_memory(4 * n_columns**2, f"Cross-products of {n_columns:,} columns")
    summary = summarize(rows, with_scatter=True)
    for task, n_missing in zip(encoding.tasks, summary.n_missing[n_features:], strict=True):
        if n_missing:
            raise ValueError(
                f"Statistics need complete targets, but column {task!r} of Y has {n_missing} "
                "missing. Pass the rows themselves to the fit."
            )
    return statistics_of_summary(encoding, summary, factor)


def _statistics_of_opened(opened: Opened) -> Statistics:
    merged = opened.with_copies_merged()
    return statistics_of_rows(merged.encoding, merged.rows, merged.weight_factor)


def add_rows(statistics: Statistics, X: Table, Y: Table, sample_weight: Table) -> Statistics:
    """Add rows that may show only some of the categories, or the columns in another order."""
    if is_dask(X):
        return statistics + Statistics.from_data(X, Y, sample_weight=sample_weight)
    chunk = encode_chunk(statistics._encoding, X, Y, sample_weight)
    has_unseen_level = not np.isfinite(chunk.features.sum())
    if has_unseen_level:
        raise ValueError(
            "X has a category that the first batch lacked. Give the column a categorical type "
            "that lists them all."
        )
    opened = Opened(statistics._encoding, local_rows(chunk), chunk)
    return statistics + _statistics_of_opened(opened)
