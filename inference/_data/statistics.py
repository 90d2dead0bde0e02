"""Sufficient statistics, which stand in for the rows."""

import dataclasses
from typing import Literal

import numpy as np
from scipy import linalg

from ...models._structure import has_labels, in_order
from ...models.likelihoods import Gaussian
from .._helpers import listed, require_memory, warn
from .encoding import Encoding
from .opening import open_rows
from .rows import Chunk, Rows, encode_chunk, local_rows
from .summary import Columns, Summary, summarize
from .tables import Table, is_dask

_ROUNDING, _MOST_REPAIR = 1e-6, 0.02
"""How far below zero an eigenvalue can be unremarked, and how far it can be mended."""
_SLACK = 1e-3
"""Added to the diagonal in the checks, to allow for z-scores that were rounded."""
_SURPRISING_Z, _SURPRISING_RATIO = 6.0, 1.5
_SAME_ROWS = "Both must come from the same rows, in one order and with one coding of each feature."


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
    _summary: Summary

    @classmethod
    def from_data(cls, X: Table, Y: Table, *, sample_weight: Table = None) -> "Statistics":
        """Summarise rows in one pass.

        Parameters
        ----------
        X, Y
            N×D features and N×P complete targets: arrays, data frames or Dask collections.
        sample_weight
            How many times each row counts.

        Returns
        -------
        Statistics
        """
        opened = open_rows(X, Y, sample_weight, lambda n: [Gaussian()] * n, impute=False)
        return statistics_of_rows(opened.encoding, opened.rows)

    @classmethod
    def from_summary(
        cls, z: Table, correlation: Table, n: float, *, target_correlation: Table = None
    ) -> "Statistics":
        """Rebuild the statistics of standardised columns from published summaries.

        Summaries that no rows could give are refused, and suspect ones get a warning.

        Parameters
        ----------
        z
            Features × tasks: each the slope of one target on one feature, over its standard error.
        correlation
            Between the features, in the same rows. A frame is matched to the index of ``z``.
        n
            The number of those rows.
        target_correlation
            Between the targets. Without it, the noise cannot be correlated.

        Returns
        -------
        Statistics
            Weights fitted to them are in standard deviations.
        """
        encoding, summary = summarize_z_scores(z, correlation, n, target_correlation)
        for notice in summary.notices:
            warn(notice)
        return cls(encoding, summary)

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
        return Statistics(ours, self._summary.merge(other._summary))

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


def contents_of(statistics: Statistics) -> tuple[Encoding, Summary]:
    return statistics._encoding, statistics._summary


def statistics_of_rows(encoding: Encoding, rows: Rows[Chunk]) -> Statistics:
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
    return Statistics(encoding, summary)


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
    return statistics + statistics_of_rows(statistics._encoding, local_rows(chunk))


def _numbers(name: str, table: Table) -> np.ndarray:
    try:
        values = np.array(table, dtype=float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers alone: {error}.") from None
    if len(bad := np.argwhere(~np.isfinite(values))):
        raise ValueError(f"{name} has a missing or infinite value, at {tuple(bad[0].tolist())}.")
    return values


def _is_definite(matrix: np.ndarray, slack: float) -> bool:
    return not linalg.lapack.dpotrf(matrix + slack * np.eye(len(matrix)))[1]


def _correlations(name: str, given: Table, names: list[str] | None, size: int) -> np.ndarray:
    if names is not None and has_labels(given):
        given = in_order(name, given, names, "z")
    matrix = _numbers(name, given)
    if matrix.shape != (size, size):
        raise ValueError(f"{name} must be {size}×{size} to match z; got shape {matrix.shape}.")
    if np.abs(matrix - matrix.T).max() > _SLACK:
        raise ValueError(f"{name} is not symmetric.")
    if np.abs(np.diag(matrix) - 1).max() > _SLACK or np.abs(matrix).max() > 1 + _SLACK:
        raise ValueError(f"{name} must have ones on its diagonal, and nothing beyond ±1.")
    return (matrix + matrix.T) / 2


def _repair(name: str, matrix: np.ndarray) -> tuple[float, list[str]]:
    """What must be added to the diagonal, and a notice if that is more than rounding."""
    if _is_definite(matrix, _ROUNDING):
        return 0.0, []
    lowest = linalg.eigvalsh(matrix, subset_by_index=[0, 0])[0]
    fault = f"{name} is not positive semidefinite: it has the eigenvalue {lowest:.2g}."
    if lowest < -_MOST_REPAIR:
        raise ValueError(f"{fault} Compute it from one set of complete rows, and keep its digits.")
    return -2 * lowest, [f"{fault} Rounding can do that, so it was shrunk towards the identity."]


def _mismatches(
    z: np.ndarray, marginal: np.ndarray, joint: np.ndarray, encoding: Encoding, has_targets: bool
) -> list[str]:
    """Refuse z-scores that no rows could give, and name those that their neighbours contradict.

    With Λ the inverse correlations, (Λz)_j/√Λ_jj is a feature's z-score given all the others.
    """
    size = len(z)
    precision = linalg.inv(joint[:size, :size] + _SLACK * np.eye(size), assume_a="pos")
    given_rest = np.abs(precision @ z) / np.sqrt(np.diag(precision))[:, None]
    suspect = [
        encoding.columns[j]
        for j in np.argsort(-given_rest.max(1))[:20]
        if (
            given_rest[j]
            > np.maximum(
                _SURPRISING_Z, _SURPRISING_RATIO * np.abs(joint[j, :size, None] * z).max(0)
            )
        ).any()
    ]
    suspects = f" Check the sign of {listed(suspect)}." if suspect else ""
    if (explained := (marginal * (precision @ marginal)).sum(0)).max() > 1 + _SLACK:
        raise ValueError(
            f"z does not match correlation and n: together they would explain "
            f"{explained.max():.0%} of the variance of {encoding.tasks[explained.argmax()]!r}. "
            f"{_SAME_ROWS}{suspects}"
        )
    left = joint[size:, size:] - marginal.T @ precision @ marginal
    if has_targets and not _is_definite(left, _MOST_REPAIR):
        raise ValueError(
            "target_correlation does not match z: it must be the correlation of the targets "
            "themselves, and not of their noise."
        )
    notice = f"Some z-scores contradict those of correlated features. {_SAME_ROWS}{suspects}"
    return [notice] if suspect else []


def _encoding(z: Table, correlation: Table, size: int) -> Encoding:
    """Features are named by the index of z, or else by that of the correlations."""
    named = next((table for table in (z, correlation) if has_labels(table)), None)
    features: Table = np.zeros((1, size))
    if named is not None and len(named) == size:
        import pandas as pd

        features = pd.DataFrame(features, columns=named.index)
    return Encoding.learn(features, z, [Gaussian()] * (np.size(z) // size))


def summarize_z_scores(
    z: Table, correlation: Table, n: float, target_correlation: Table
) -> tuple[Encoding, Summary]:
    """Standardised columns, in which a feature and a target correlate z/√(z² + n − 2)."""
    if not (isinstance(n, int | float | np.number) and 3 <= n < np.inf):
        raise ValueError(f"n must be the number of rows, at least 3; got {n!r}.")
    scores = _numbers("z", z)
    if scores.ndim not in (1, 2) or not scores.size:
        raise ValueError(f"z must be features × tasks; got shape {scores.shape}.")
    scores = scores.reshape(size := len(scores), -1)
    width, encoding = size + scores.shape[1], _encoding(z, correlation, size)
    require_memory(6 * width**2, f"Correlations of {width:,} columns")
    names = list(encoding.columns) if has_labels(z) else None
    features, targets = _correlations("correlation", correlation, names, size), np.eye(width - size)
    if has_targets := target_correlation is not None:
        names = list(encoding.tasks) if encoding.tasks_named else None
        targets = _correlations("target_correlation", target_correlation, names, len(targets))
    added, notices = _repair("correlation", features)
    marginal = scores / np.sqrt((scores**2 + n - 2) * (1 + added))
    features = (features + added * np.eye(size)) / (1 + added)
    joint = np.block([[features, marginal], [marginal.T, targets]])
    notices += _mismatches(scores, marginal, joint, encoding, has_targets)
    ones = np.ones(width)
    return encoding, Summary(
        n_rows=int(np.ceil(n)),
        total=float(n),
        n_missing=np.zeros(width, int),
        columns=Columns(total=n * ones, mean=0 * ones, squares=n * ones, low=-ones, high=ones),
        scatter=n * joint,
        has_target_products=has_targets or len(targets) == 1,
        notices=tuple(notices),
    )
