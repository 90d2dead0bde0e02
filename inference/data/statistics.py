"""Sufficient statistics, which stand in for the rows."""

import dataclasses
from typing import Literal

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

_STANDARD_TOLERANCE = 0.1
"""Of the means and variances of columns that count as standardised."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Statistics:
    """All that complete Gaussian targets say about the weights, in memory independent of N.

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
        """
        opened = open_rows(Model(StudentT()), X, Y, sample_weight, impute=False)  # any prior
        return _statistics_of_opened(opened)

    @classmethod
    def from_summary(
        cls,
        z: Table,
        correlation: Table,
        n: float,
        *,
        target_correlation: Table = None,
        reference_size: float | None = None,
    ) -> "Statistics":
        """Rebuild the statistics of standardised columns from published summaries.

        Where the z-scores and the correlations cannot be from the same rows, as when only the
        z-scores are adjusted for covariates, that is allowed for, with a warning. Summaries that
        are beyond that are refused.

        Parameters
        ----------
        z
            Features × tasks: each the slope of one target on one feature, over its standard error.
        correlation
            Between the features. A frame is matched to the index of ``z``.
        n
            The number of rows behind the z-scores.
        target_correlation
            Between the targets. Without it, the noise cannot be correlated.
        reference_size
            If ``correlation`` is from another sample, the number of its rows. Its errors blur the
            z-scores, so the result counts as fewer than ``n`` rows.

        Returns
        -------
        Statistics
            Weights fitted to them are in standard deviations.
        """
        return cls(*summarize_z_scores(z, correlation, n, target_correlation, reference_size))

    def merge(self, other: "Statistics") -> "Statistics":
        """Combine the statistics of two sets of rows.

        Parameters
        ----------
        other
            Of the same columns, in the same order and with the same categories.

        Returns
        -------
        Statistics
            Of both sets together.
        """
        ours, theirs = self._encoding, other._encoding
        if (ours.columns, ours.tasks) != (theirs.columns, theirs.tasks):
            raise ValueError("Statistics can be merged only with the same columns in one order.")
        for column, a, b in zip(ours.columns, ours.levels, theirs.levels, strict=True):
            if a != b:
                raise ValueError(
                    f"Column {column!r} has different categories in the two parts. "
                    "Give it one categorical type that lists them all."
                )
        parts = self._summary, other._summary
        if any(own.is_from_z_scores for own in parts):
            for own in (part.columns for part in parts if not part.is_from_z_scores):
                offsets = np.maximum(np.abs(own.mean), np.abs(own.variance - 1)) * ~own.is_constant
                if offsets.max() > _STANDARD_TOLERANCE:
                    name = (*ours.features, *ours.tasks)[offsets.argmax()]
                    raise ValueError(
                        f"Statistics from z-scores are in standard deviations, but column {name!r} "
                        "of the other part is in a unit of its own. Standardise its X and Y first."
                    )
        summary = self._summary.merge(other._summary)
        n_observations = self._weight_factor * self.n + other._weight_factor * other.n
        return Statistics(ours, summary, n_observations / summary.total if summary.total else 1.0)

    def __add__(self, other: "Statistics") -> "Statistics":
        return self.merge(other)

    def __radd__(self, start: Literal[0]) -> "Statistics":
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


def contents_of(statistics: Statistics) -> tuple[Encoding, Summary, float]:
    return statistics._encoding, statistics._summary, statistics._weight_factor


def statistics_of_summary(encoding: Encoding, summary: Summary, factor: float) -> Statistics:
    """Wrap the summary of rows whose given weights have been multiplied by this factor."""
    return Statistics(encoding, summary.with_scaled_weights(1 / factor), factor)


def _statistics_of_opened(opened: Opened) -> Statistics:
    counted = opened.counted()
    return statistics_of_rows(counted.encoding, counted.rows, counted.weight_factor)


def statistics_of_rows(encoding: Encoding, rows: Rows[Chunk], factor: float) -> Statistics:
    """Summarise rows whose given weights have been multiplied by this factor."""
    n_features = len(encoding.features)
    width = n_features + len(encoding.tasks)
    require_memory(4 * width**2, f"Cross-products of {width:,} columns")
    summary = summarize(rows, with_scatter=True)
    for task, n_missing in zip(encoding.tasks, summary.n_missing[n_features:], strict=True):
        if n_missing:
            raise ValueError(
                f"Statistics need complete targets, but column {task!r} of Y has {n_missing} "
                "missing. Pass the rows themselves to the fit."
            )
    return statistics_of_summary(encoding, summary, factor)


def add_rows(statistics: Statistics, X: Table, Y: Table, sample_weight: Table) -> Statistics:
    """Add rows that may show only some of the categories, or the columns in another order."""
    if is_dask(X):
        return statistics + Statistics.from_data(X, Y, sample_weight=sample_weight)
    chunk = encode_chunk(statistics._encoding, X, Y, sample_weight)
    if not np.isfinite(chunk.features.sum()):
        raise ValueError(
            "X has a category that the first batch lacked. Give the column a categorical type "
            "that lists them all."
        )
    opened = Opened(statistics._encoding, local_rows(chunk), chunk)
    return statistics + _statistics_of_opened(opened)
