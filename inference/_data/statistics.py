"""Means and centred cross-products that can be merged without loss of precision."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from .._helpers.memory import require_memory
from .encoding import Encoding, is_dask
from .rows import Chunk, LocalRows, Rows, encode_chunk, open_rows


class Columns(NamedTuple):
    """Per column, over its observed cells: total weight, mean, centred squares, and range."""

    weight: np.ndarray
    mean: np.ndarray
    squares: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @property
    def variance(self) -> np.ndarray:
        return self.squares / self.weight

    @property
    def is_constant(self) -> np.ndarray:
        return self.high - self.low <= 1e-12 * np.maximum(np.abs(self.low), np.abs(self.high))

    def take(self, columns: Any) -> "Columns":
        return Columns(*(part[columns] for part in self))


class Summary(NamedTuple):
    """Moments of the columns of [X Y]. ``scatter`` is left out when D > N."""

    n_rows: int
    weight: float
    n_missing: np.ndarray  # per column
    columns: Columns
    scatter: np.ndarray | None

    @classmethod
    def of(cls, chunk: Chunk, with_scatter: bool) -> "Summary":
        values, weights = np.hstack([chunk.features, chunk.targets]), chunk.weights
        low = np.fmin.reduce(values, axis=0, initial=np.inf)
        high = np.fmax.reduce(values, axis=0, initial=-np.inf)
        missing = np.isnan(values)
        count = weights @ ~missing if missing.any() else np.full(len(low), weights.sum())
        values[missing] = 0
        mean = np.ascontiguousarray(weights) @ values / np.where(count > 0, count, 1)
        values -= mean
        values[missing] = 0
        values *= np.sqrt(weights)[:, None]
        columns = Columns(count, mean, np.einsum("nj,nj->j", values, values), low, high)
        scatter = values.T @ values if with_scatter else None
        return cls(len(values), float(weights.sum()), missing.sum(0), columns, scatter)

    def merge(self, other: "Summary") -> "Summary":
        """The pairwise update of Chan, Golub and LeVeque, which never forms raw moments."""
        a, b = self.columns, other.columns
        count, gap = a.weight + b.weight, b.mean - a.mean
        share = b.weight / np.where(count > 0, count, 1)
        between = gap * np.sqrt(a.weight * share)
        columns = Columns(
            count,
            a.mean + share * gap,
            a.squares + b.squares + between**2,
            np.minimum(a.low, b.low),
            np.maximum(a.high, b.high),
        )
        scatter = None
        if self.scatter is not None and other.scatter is not None:
            scatter = self.scatter + other.scatter + np.outer(between, between)
        return Summary(
            self.n_rows + other.n_rows,
            self.weight + other.weight,
            self.n_missing + other.n_missing,
            columns,
            scatter,
        )


def summarize(rows: Rows, with_scatter: bool) -> Summary:
    return rows.reduce(functools.partial(Summary.of, with_scatter=with_scatter), Summary.merge)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Statistics:
    """All that complete Gaussian targets say about the weights, in memory independent of N.

    Make them with :meth:`from_data`, add those of different rows with ``+`` or :meth:`merge`,
    and pass them to :func:`fit_vi` or :func:`fit_ep` in place of ``X, Y``.
    """

    _encoding: Encoding
    _summary: Summary

    @classmethod
    def from_data(cls, X: Any, Y: Any, *, sample_weight: Any = None) -> "Statistics":
        """Summarise arrays, data frames or Dask collections in one pass."""
        encoding, rows, _ = open_rows(X, Y, sample_weight, lambda n: np.zeros(n, bool), False)
        return cls._from_rows(encoding, rows)

    @classmethod
    def _from_rows(cls, encoding: Encoding, rows: Rows) -> "Statistics":
        width = len(encoding.features) + len(encoding.tasks)
        require_memory(4 * width**2, f"Cross-products of {width:,} columns")
        summary = summarize(rows, with_scatter=True)
        for task, n_missing in zip(encoding.tasks[::-1], summary.n_missing[::-1], strict=False):
            if n_missing:
                raise ValueError(
                    f"Statistics need complete targets, but column {task!r} of Y has {n_missing} "
                    "missing. Pass the rows themselves to the fit."
                )
        return cls(encoding, summary)

    def _with_rows(self, X: Any, Y: Any, sample_weight: Any) -> "Statistics":
        """Add rows that may show only some of the categories, or the columns in another order."""
        if is_dask(X):
            return self + Statistics.from_data(X, Y, sample_weight=sample_weight)
        chunk = encode_chunk(self._encoding, X, Y, sample_weight)
        if np.isnan(chunk.features.sum()):
            raise ValueError(
                "X has a category that the first batch lacked. Give the column a categorical type "
                "that lists them all."
            )
        return self + Statistics._from_rows(self._encoding, LocalRows.of(chunk))

    def merge(self, other: "Statistics") -> "Statistics":
        """Return the statistics of both sets of rows together."""
        ours, theirs = self._encoding, other._encoding
        if (ours.columns, ours.tasks) != (theirs.columns, theirs.tasks):
            raise ValueError("Statistics can be merged only with the same columns in one order.")
        for column, a, b in zip(ours.columns, ours.levels, theirs.levels, strict=True):
            if a != b:
                raise ValueError(
                    f"Column {column!r} has different categories in the two parts. "
                    "Give it one categorical type that lists them all."
                )
        return Statistics(ours, self._summary.merge(other._summary))

    def __add__(self, other: "Statistics") -> "Statistics":
        return self.merge(other)

    def __radd__(self, start: int) -> "Statistics":
        return self if start == 0 else NotImplemented

    def __repr__(self) -> str:
        return f"Statistics(n={self.n:g}, features={len(self.x_mean)}, tasks={len(self.y_mean)})"

    @property
    def n(self) -> float:
        """The number of rows, counting their weights."""
        return self._summary.weight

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
