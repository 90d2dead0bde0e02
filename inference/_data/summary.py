"""Means and centred cross-products that can be merged without loss of precision."""

import functools
from typing import NamedTuple

import numpy as np

from .rows import Chunk, Rows


class Columns(NamedTuple):
    """Per column, over its observed cells: total frequency, mean, centred squares, and range."""

    total: np.ndarray
    mean: np.ndarray
    squares: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @property
    def variance(self) -> np.ndarray:
        return self.squares / self.total

    @property
    def is_constant(self) -> np.ndarray:
        return self.high - self.low <= 1e-12 * np.maximum(np.abs(self.low), np.abs(self.high))

    def take(self, columns: slice | np.ndarray) -> "Columns":
        return Columns(*(part[columns] for part in self))


class Summary(NamedTuple):
    """Moments of the columns of [X Y]. ``scatter`` is left out when D > N."""

    n_rows: int
    total: float  # of the frequencies
    n_missing: np.ndarray  # per column
    columns: Columns
    scatter: np.ndarray | None
    has_target_products: bool = True  # if not, ``scatter`` has zeros in their place
    notices: tuple[str, ...] = ()  # of what it was made from

    @classmethod
    def of(cls, chunk: Chunk, with_scatter: bool) -> "Summary":
        values, frequencies = np.hstack([chunk.features, chunk.targets]), chunk.frequencies
        low = np.fmin.reduce(values, axis=0, initial=np.inf)
        high = np.fmax.reduce(values, axis=0, initial=-np.inf)
        missing = np.isnan(values)
        count = frequencies @ ~missing if missing.any() else np.full(len(low), frequencies.sum())
        values[missing] = 0
        mean = np.ascontiguousarray(frequencies) @ values / np.where(count > 0, count, 1)
        values -= mean
        values[missing] = 0
        values *= np.sqrt(frequencies)[:, None]
        columns = Columns(count, mean, np.einsum("nj,nj->j", values, values), low, high)
        scatter = values.T @ values if with_scatter else None
        return cls(
            n_rows=len(values),
            total=float(frequencies.sum()),
            n_missing=missing.sum(0),
            columns=columns,
            scatter=scatter,
        )

    def merge(self, other: "Summary") -> "Summary":
        """The pairwise update of Chan, Golub and LeVeque, which never forms raw moments."""
        a, b = self.columns, other.columns
        count, gap = a.total + b.total, b.mean - a.mean
        share = b.total / np.where(count > 0, count, 1)
        between = gap * np.sqrt(a.total * share)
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
            self.total + other.total,
            self.n_missing + other.n_missing,
            columns,
            scatter,
            self.has_target_products and other.has_target_products,
            self.notices + other.notices,
        )


def summarize(rows: Rows[Chunk], with_scatter: bool) -> Summary:
    return rows.reduce(functools.partial(Summary.of, with_scatter=with_scatter), Summary.merge)
