"""Missing features from the others, by ridge regression within the training features.

Features are standardised here. Their correlation matrix is C = ZᵀZ, where Z has min(N, D)
orthogonal rows of squared length s. For the missing features M of a row, and the others O, let
H = Z_O Z_Oᵀ = diag(s) − Z_M Z_Mᵀ and T = (H + λI)⁻¹Z_M. The regression is then x_M = Tᵀ Z_O x_O,
and its residuals have the covariance λ²TᵀT.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._numerics.design import GramDesign, RowDesign
from .products import Products

_N_PENALTIES = 20
_SMALLEST_EIGENVALUE = 1e-11
_MOST_FOR_PENALTY = 16
"""Of a row's missing features, this many choose its λ."""


class Regression(NamedTuple):
    """For the rows that lack the same features."""

    rows: np.ndarray
    missing: np.ndarray
    penalty: float  # λ
    gain: np.ndarray  # T
    error_root: np.ndarray  # R, where RᵀR is the covariance of the error on a new row


class Imputer(NamedTuple):
    factor: np.ndarray  # Z
    n_rows: int

    @classmethod
    def learn(cls, products: Products, total: float, n_rows: int) -> "Imputer":
        """``products`` are those of standardised rows, whose frequencies sum to ``total``."""
        identity = (np.ones((products.matrix.shape[1], 1, 1)),)
        design = (GramDesign if products.is_gram else RowDesign)(products.matrix)
        values, basis, _ = map(np.asarray, design.decompose(identity))
        factor = basis * np.sqrt(values)[:, None] if products.is_gram else basis
        return cls(factor[values > _SMALLEST_EIGENVALUE * values.max()] / np.sqrt(total), n_rows)

    def _solve(
        self, s: np.ndarray, missing: np.ndarray, penalties: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """T and R for each λ. Generalised cross-validation makes R that of new rows."""
        columns, diagonal = self.factor[:, missing], s + penalties[:, None]
        scaled = columns / diagonal[..., None]
        if len(missing) <= len(s):  # by Woodbury's identity
            gain = scaled @ np.linalg.inv(np.eye(len(missing)) - columns.T @ scaled)
        else:
            gain = np.linalg.solve(
                diagonal[..., None] * np.eye(len(s)) - columns @ columns.T, columns[None]
            )
        dof = len(s) - penalties * ((1 / diagonal).sum(1) + (gain * scaled).sum((1, 2)))
        left_over = np.maximum(1 - dof / (self.n_rows - 1), 1e-12)
        return gain, gain * (penalties / left_over)[:, None, None]

    def regressions(self, is_missing: np.ndarray) -> Iterator[Regression]:
        """One for each pattern of gaps, with the λ of least expected error."""
        if not len(self.factor):  # no feature varies
            return
        s, by_pattern = (self.factor**2).sum(1), dict[bytes, list[int]]()
        penalties = np.geomspace(max(1e-10 * s.max(), 1e-2 * s.min()), 1e3 * s.max(), _N_PENALTIES)
        for row in np.flatnonzero(is_missing.any(1)).tolist():
            by_pattern.setdefault(is_missing[row].tobytes(), []).append(row)
        for rows in by_pattern.values():
            missing = np.flatnonzero(is_missing[rows[0]])
            errors = self._solve(s, missing[:_MOST_FOR_PENALTY], penalties)[1]
            best = penalties[[np.argmin((errors**2).sum((1, 2)))]]
            (gain,), (error_root,) = self._solve(s, missing, best)
            yield Regression(np.array(rows), missing, float(best[0]), gain, error_root)

    def predict(self, regression: Regression, known: np.ndarray) -> np.ndarray:
        """x_M, from rows that are zero where they are missing."""
        return known @ self.factor.T @ regression.gain

    def leverage(self, regression: Regression, known: np.ndarray) -> np.ndarray:
        """1 + x_Oᵀ(C_OO + λI)⁻¹x_O. Times a training row's share of all, it is its leverage."""
        diagonal = (self.factor**2).sum(1) + regression.penalty
        projected = known @ self.factor.T
        by_missing = (projected / diagonal) @ self.factor[:, regression.missing]
        explained = (projected**2 / diagonal).sum(1) + (
            by_missing * (projected @ regression.gain)
        ).sum(1)
        return 1 + ((known**2).sum(1) - explained) / regression.penalty
