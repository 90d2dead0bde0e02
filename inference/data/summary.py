"""Means and centred cross-products that can be merged without loss of precision."""

import functools
from typing import NamedTuple

import numpy as np

from ...models._arrays import namespace
from ..numerics.backend import NUMPY, Backend, to_host
from .rows import Chunk, Rows


class Columns(NamedTuple):
    """Per column, over its observed cells: total sample weight, mean, centred squares and range."""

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


def _moments(chunk: Chunk, with_scatter: bool) -> tuple[np.ndarray, Columns, np.ndarray | None]:
    """NumPy makes no pass for missing values or sample weights that the rows do not have."""
    xp, sample_weights = namespace(chunk.targets), chunk.sample_weights
    values, sample_weights = xp.hstack([chunk.features, chunk.targets]), xp.array(sample_weights)
    low, high = values.min(0, initial=np.inf), values.max(0, initial=-np.inf)
    n_missing, count = xp.zeros(len(low), int), xp.full(len(low), sample_weights.sum())
    if xp is np and not np.isnan(low).any():
        values -= (mean := sample_weights @ values / np.where(count > 0, count, 1))
    else:
        seen = ~xp.isnan(values)
        low = values.min(0, initial=np.inf, where=seen)
        high = values.max(0, initial=-np.inf, where=seen)
        n_missing, count = len(values) - seen.sum(0), sample_weights @ seen
        mean = sample_weights @ xp.where(seen, values, 0) / xp.where(count > 0, count, 1)
        values = xp.where(seen, values - mean, 0)
    if xp is not np or (sample_weights != 1).any():
        values *= xp.sqrt(sample_weights)[:, None]
    columns = Columns(count, mean, xp.einsum("nj,nj->j", values, values), low, high)
    return n_missing, columns, values.T @ values if with_scatter else None


class Summary(NamedTuple):
    """Moments of the columns of [X Y]. ``scatter`` is left out when D > N."""

    n_rows: int
    total: float  # of the sample weights
    n_missing: np.ndarray  # per column
    columns: Columns
    scatter: np.ndarray | None
    has_target_products: bool = True  # if not, ``scatter`` has zeros in their place
    notices: tuple[str, ...] = ()  # of what it was made from
    is_from_z_scores: bool = False  # and so standardised

    @classmethod
    def of(cls, chunk: Chunk, with_scatter: bool, backend: Backend = NUMPY) -> "Summary":
        """Its arrays stay on the backend."""
        moments = backend.compile(_moments, "with_scatter")(backend.put(chunk), with_scatter)
        return cls(len(chunk.targets), float(chunk.sample_weights.sum()), *moments)

    def with_scaled_weights(self, factor: float) -> "Summary":
        """Give the summary of the same rows with every sample weight multiplied by the factor."""
        if factor == 1:
            return self
        columns = self.columns._replace(
            total=factor * self.columns.total, squares=factor * self.columns.squares
        )
        scatter = None if self.scatter is None else factor * self.scatter
        return self._replace(total=factor * self.total, columns=columns, scatter=scatter)

    def merge(self, other: "Summary") -> "Summary":
        """The pairwise update of Chan, Golub and LeVeque, which never forms raw moments."""
        xp, a, b = namespace(self.columns.mean), self.columns, other.columns
        count, gap = a.total + b.total, b.mean - a.mean
        proportion = b.total / xp.where(count > 0, count, 1)
        between = gap * xp.sqrt(a.total * proportion)
        columns = Columns(
            count,
            a.mean + proportion * gap,
            a.squares + b.squares + between**2,
            xp.minimum(a.low, b.low),
            xp.maximum(a.high, b.high),
        )
        scatter = None
        if self.scatter is not None and other.scatter is not None:
            scatter = xp.outer(between, between)
            scatter += self.scatter
            scatter += other.scatter
        return Summary(
            self.n_rows + other.n_rows,
            self.total + other.total,
            self.n_missing + other.n_missing,
            columns,
            scatter,
            self.has_target_products and other.has_target_products,
            self.notices + other.notices,
            self.is_from_z_scores or other.is_from_z_scores,
        )


def summarize(rows: Rows[Chunk], with_scatter: bool, backend: Backend = NUMPY) -> Summary:
    of_chunk = functools.partial(Summary.of, with_scatter=with_scatter, backend=backend)
    with backend.float64():
        found = rows.reduce(of_chunk, Summary.merge)
    n_missing, columns, scatter = to_host((found.n_missing, found.columns, found.scatter))
    return found._replace(n_missing=n_missing, columns=columns, scatter=scatter)
