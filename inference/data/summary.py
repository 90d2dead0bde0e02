"""This module computes the means and centred cross-products of the columns of [X Y].

Those of different rows can be merged without loss of precision.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np

from ...models._arrays import namespace
from ..numerics.backend import NUMPY, Backend, to_host
from .rows import Chunk, Rows

# A column is constant, but for rounding, if its range is within this fraction of its size.
_CONSTANT_TOLERANCE = 1e-12


class Columns(NamedTuple):
    """This describes the observed values of each column. Every field has one entry per column."""

    total: np.ndarray  # of their sample weights
    mean: np.ndarray
    squares: np.ndarray  # the weighted sum of squares about the mean
    low: np.ndarray  # the minimum
    high: np.ndarray  # the maximum

    @property
    def variance(self) -> np.ndarray:
        return self.squares / self.total

    @property
    def is_constant(self) -> np.ndarray:
        size = np.maximum(np.abs(self.low), np.abs(self.high))
        return self.high - self.low <= _CONSTANT_TOLERANCE * size

    def take(self, columns: slice | np.ndarray) -> "Columns":
        """Take some of the columns."""
        return Columns(*(field[columns] for field in self))


class _Moments(NamedTuple):
    """These are the arrays of a ``Summary``."""

    n_missing: np.ndarray
    columns: Columns
    scatter: np.ndarray | None


def _moments(chunk: Chunk, with_scatter: bool) -> _Moments:
    """Compute the moments of one chunk.

    NumPy skips the passes for missing values and sample weights if the rows have none. JAX cannot,
    since its compiled code does not branch on the values.
    """
    xp = namespace(chunk.targets)
    is_numpy = xp is np
    values = xp.hstack([chunk.features, chunk.targets])
    sample_weights = xp.array(chunk.sample_weights)
    low = values.min(0, initial=np.inf)  # It is NaN for a column with a missing value.

    if is_numpy and not np.isnan(low).any():
        high = values.max(0, initial=-np.inf)
        n_missing = np.zeros(len(low), int)
        total = np.full(len(low), sample_weights.sum())
        mean = sample_weights @ values / np.where(total > 0, total, 1)
        values -= mean
    else:
        is_observed = ~xp.isnan(values)
        low = values.min(0, initial=np.inf, where=is_observed)
        high = values.max(0, initial=-np.inf, where=is_observed)
        n_missing = len(values) - is_observed.sum(0)
        total = sample_weights @ is_observed
        mean = sample_weights @ xp.where(is_observed, values, 0) / xp.where(total > 0, total, 1)
        values = xp.where(is_observed, values - mean, 0)

    if not is_numpy or (sample_weights != 1).any():
        values *= xp.sqrt(sample_weights)[:, None]
    squares = xp.einsum("nj,nj->j", values, values)
    scatter = values.T @ values if with_scatter else None
    return _Moments(n_missing, Columns(total, mean, squares, low, high), scatter)


class Summary(NamedTuple):
    """This holds the moments of the D + P columns of [X Y]."""

    n_rows: int
    total: float  # of the sample weights
    n_missing: np.ndarray  # in each column
    columns: Columns
    scatter: np.ndarray | None  # the centred cross-products, which are left out when D > N
    has_target_products: bool = True  # if not, ``scatter`` has zeros between different targets
    notices: tuple[str, ...] = ()  # about the data that it was made from
    is_from_z_scores: bool = False  # if so, the columns are standardised
    # The variance that was added to each target's, to stand for its having fewer rows, (P,).
    added_noise: np.ndarray | None = None

    @classmethod
    def of(cls, chunk: Chunk, with_scatter: bool, backend: Backend = NUMPY) -> "Summary":
        """Summarise one chunk. The arrays of the result stay on the backend."""
        compute_moments = backend.compile(_moments, "with_scatter")
        moments = compute_moments(backend.put(chunk), with_scatter)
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

    def merge(self, second: "Summary") -> "Summary":
        """Give the summary of these rows, a, together with a second set, b.

        This is the pairwise update of Chan, Golub and LeVeque, which never forms raw moments:

            S = S_a + S_b + ddᵀ        d = (mean_b − mean_a) √(n_a n_b/(n_a + n_b))
        """
        xp = namespace(self.columns.mean)
        a = self.columns
        b = second.columns
        total = a.total + b.total
        mean_difference = b.mean - a.mean
        proportion_in_b = b.total / xp.where(total > 0, total, 1)
        d = mean_difference * xp.sqrt(a.total * proportion_in_b)
        columns = Columns(
            total=total,
            mean=a.mean + proportion_in_b * mean_difference,
            squares=a.squares + b.squares + d**2,
            low=xp.minimum(a.low, b.low),
            high=xp.maximum(a.high, b.high),
        )

        scatter = None
        if self.scatter is not None and second.scatter is not None:
            scatter = xp.outer(d, d)
            scatter += self.scatter
            scatter += second.scatter
        added = [
            part.total * part.added_noise for part in (self, second) if part.added_noise is not None
        ]
        return Summary(
            added_noise=np.sum(added, axis=0) / (self.total + second.total) if added else None,
            n_rows=self.n_rows + second.n_rows,
            total=self.total + second.total,
            n_missing=self.n_missing + second.n_missing,
            columns=columns,
            scatter=scatter,
            has_target_products=self.has_target_products and second.has_target_products,
            notices=self.notices + second.notices,
            is_from_z_scores=self.is_from_z_scores or second.is_from_z_scores,
        )


@dataclasses.dataclass(frozen=True)
class SummarizedRows(Rows[Chunk]):
    """These rows are not in memory, and keep their summary so that no pass has to find it again."""

    rows: Rows[Chunk]
    summary: Summary  # with the cross-products

    is_local: ClassVar[bool] = False

    def map[T](self, function: Callable[[Chunk], T]) -> Rows[T]:
        return self.rows.map(function)

    def reduce[T](self, function: Callable[[Chunk], T], combine: Callable[[T, T], T]) -> T:
        return self.rows.reduce(function, combine)

    def cheap_subset(self) -> Rows[Chunk]:
        return self.rows.cheap_subset()


def summarize(rows: Rows[Chunk], with_scatter: bool, backend: Backend = NUMPY) -> Summary:
    """Summarise all the rows in at most one pass. The arrays of the result are NumPy's."""
    if isinstance(rows, SummarizedRows):
        return rows.summary if with_scatter else rows.summary._replace(scatter=None)
    summarize_chunk = functools.partial(Summary.of, with_scatter=with_scatter, backend=backend)
    with backend.float64():
        summary = rows.reduce(summarize_chunk, Summary.merge)
    n_missing, columns, scatter = to_host((summary.n_missing, summary.columns, summary.scatter))
    return summary._replace(n_missing=n_missing, columns=columns, scatter=scatter)
