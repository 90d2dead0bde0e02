"""Missing features from the others, by ridge regression within the training features.

Features are standardised here. Their correlation matrix is C = ZᵀZ, where Z has min(N, D)
orthogonal rows of squared length s. For the missing features M of a row, and the others O, let
H = Z_O Z_Oᵀ = diag(s) − Z_M Z_Mᵀ and T = (H + λI)⁻¹Z_M. The regression is then x_M = Tᵀ Z_O x_O,
and its residuals have the covariance λ²TᵀT.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ..checks import listed
from ..numerics.design import GramDesign, RowDesign
from .encoding import Encoding
from .products import Products, standardized_products
from .rows import Chunk, Rows, joined
from .summary import Summary, summarize
from .tables import Matrix, dense_floats

_OUTLIER_RANGES, _SHRUNK_BY, _FEWEST_SHRUNK, _SAMPLED_ROWS = 10, 20, 5, 100
_ROUNDS = 3
_N_PENALTIES = 20
_SMALLEST_EIGENVALUE = 1e-11
_MOST_FOR_PENALTY = 16
"""Of a row's missing features, this many choose its λ."""


type Squares = Callable[[np.ndarray], np.ndarray]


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
        """``products`` are those of standardised rows, whose sample weights sum to ``total``."""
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

    def _penalties(self) -> np.ndarray:
        s = (self.factor**2).sum(1)
        return np.geomspace(max(1e-10 * s.max(), 1e-2 * s.min()), 1e3 * s.max(), _N_PENALTIES)

    def multiple_correlations(self) -> np.ndarray:
        """Say how well each feature of a new row is predicted from all the others, from 0 to 1.

        This is ``_solve`` for each single missing feature at once.
        """
        squares = self.factor**2
        if not len(squares):
            return np.zeros(squares.shape[1])
        penalties = self._penalties()[:, None]
        inverses = 1 / (squares.sum(1) + penalties)
        unexplained = (1 - inverses @ squares).clip(1e-300)
        gains = inverses**2 @ squares / unexplained
        dof = len(squares) - penalties * (inverses.sum(1, keepdims=True) + gains)
        left_over = np.maximum(1 - dof / (self.n_rows - 1), 1e-12)
        errors = gains / unexplained * (penalties / left_over) ** 2
        return np.sqrt((squares.sum(0) - errors.min(0)).clip(0, 1))

    def regressions(self, is_missing: np.ndarray) -> Iterator[Regression]:
        """One for each pattern of missing values, with the λ of least expected error."""
        if not len(self.factor):  # no feature varies
            return
        s, by_pattern = (self.factor**2).sum(1), dict[bytes, list[int]]()
        penalties = self._penalties()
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
        """1 + x_Oᵀ(C_OO + λI)⁻¹x_O. Times a training row's weight over N, it is its leverage."""
        diagonal = (self.factor**2).sum(1) + regression.penalty
        projected = known @ self.factor.T
        by_missing = (projected / diagonal) @ self.factor[:, regression.missing]
        explained = (projected**2 / diagonal).sum(1) + (
            by_missing * (projected @ regression.gain)
        ).sum(1)
        return 1 + ((known**2).sum(1) - explained) / regression.penalty


@dataclasses.dataclass(frozen=True, eq=False)
class FeatureModel:
    """Arrays are (D,). Without an imputer, a missing feature gets its mean."""

    mean: np.ndarray
    std: np.ndarray  # zero for a constant
    span: np.ndarray  # from the least value to the greatest
    imputer: Imputer | None = None
    predictable: np.ndarray | None = None  # multiple correlations, if the imputer was not saved

    @classmethod
    def of(cls, summary: Summary, n_features: int) -> "FeatureModel":
        columns = summary.columns.take(slice(n_features))
        varies = ~columns.is_constant & (columns.total > 0)
        std = np.sqrt(np.where(varies, columns.squares, 0) / np.where(varies, columns.total, 1))
        return cls(columns.mean, std, np.where(varies, columns.high - columns.low, 0.0))

    def standardize(self, features: np.ndarray) -> np.ndarray:
        """With zero for a missing value, an unseen level and a constant."""
        centred = np.where(np.isfinite(features), features - self.mean, 0.0)
        return centred / np.where(self.std > 0, self.std, np.inf)

    def with_imputer(self, summary: Summary, whole: Chunk | None, n_own: int) -> "FeatureModel":
        """From the scatter of rows that have no missing values, or from those rows when D > N.

        The terms' columns, which follow the user's own, take no part.
        """
        factor = (np.arange(len(self.std)) < n_own) / np.where(self.std > 0, self.std, np.inf)
        products = standardized_products(summary, whole, factor)
        return dataclasses.replace(
            self, imputer=Imputer.learn(products, summary.total, summary.n_rows)
        )

    def without_imputer(self, encoding: Encoding) -> "FeatureModel":
        """Keep only how much the imputer knew of each feature, to tell when its mean will do."""
        if self.imputer is None:
            return self
        predictable = self.imputer.multiple_correlations()
        columns = encoding.column_of_feature
        for column in encoding.categories:  # a category's indicators go missing together
            if len(indicators := np.flatnonzero(columns == column)) > 1:
                for regression in self.imputer.regressions((columns == column)[None]):
                    errors = (regression.error_root**2).sum(0)
                    predictable[indicators] = np.sqrt((1 - errors).clip(0))
        return dataclasses.replace(self, imputer=None, predictable=predictable)

    def _is_in_other_unit(self, features: Matrix) -> np.ndarray:
        """Whether the median is well outside the training range, by a factor and not a mere drift,
        or all values are near zero.
        """
        mean, std, span = (own[: features.shape[1]] for own in (self.mean, self.std, self.span))
        sample = dense_floats(features[:: -(-features.shape[0] // _SAMPLED_ROWS)])
        ordered = np.sort(np.where(np.isfinite(sample), sample, np.nan), axis=0)  # NaN sorts last
        counts = np.isfinite(ordered).sum(0).clip(1)
        medians = np.take_along_axis(ordered, counts[None] // 2, axis=0)[0]
        least = np.maximum(span * np.maximum(1, 3 / np.sqrt(counts)), np.abs(mean) / 3)
        is_shifted = np.abs(medians - mean) > least
        typical = np.maximum(np.abs(mean), 4 * std**2 / span.clip(1e-300))
        is_shrunk = np.fmax.reduce(np.abs(ordered)) < typical / _SHRUNK_BY
        return is_shifted | (is_shrunk & ((np.abs(ordered) > 0).sum(0) >= _FEWEST_SHRUNK))

    def unlike_training(self, features: Matrix, encoding: Encoding) -> list[str]:
        """Warnings that name the features of new rows that the training rows say nothing of."""
        if not features.shape[0]:
            return []
        features, own = features[:, : encoding.n_own], slice(encoding.n_own)
        mean, span, every_name = self.mean[own], self.span[own], encoding.features[own]
        if isinstance(features, np.ndarray):
            extremes = np.array([np.fmin.reduce(features), np.fmax.reduce(features)], float)
        else:
            extremes = np.array([features.min(0).toarray(), features.max(0).toarray()], float)
        distance = np.abs(np.where(np.isfinite(extremes), extremes - mean, 0)).max(0)
        is_outlier = distance > _OUTLIER_RANGES * span
        problems = {
            f"has values over {_OUTLIER_RANGES} times its training range from its mean": is_outlier,
            "is on another scale than in the training rows": self._is_in_other_unit(features)
            & ~is_outlier,
        }
        return [
            f"Feature {listed(names)} {problem}, so those predictions mean little. Check its unit, "
            "and any code for a missing value."
            for problem, has_it in problems.items()
            if len(names := np.array(every_name, object)[has_it & (span > 0)])
        ]

    def _variance_around_means(
        self, is_missing: np.ndarray, encoding: Encoding, coef: np.ndarray, squares: Squares
    ) -> np.ndarray:
        """Var(W·x) over the missing values. The indicators of one column exclude each other."""
        j, column = np.flatnonzero(is_missing.any(0)), encoding.column_of_feature
        variance = np.tensordot(is_missing[:, j] * self.std[j] ** 2, squares(coef.T[j]), 1)
        for category in np.flatnonzero(np.bincount(column[j]) > 1):
            proportions = (coef * self.mean).T[column == category]
            cross_terms = squares(proportions.sum(0)) - squares(proportions).sum(0)
            variance[is_missing[:, np.argmax(column == category)]] -= cross_terms
        return variance

    def fill(
        self,
        features: np.ndarray,
        encoding: Encoding,
        coef: np.ndarray,
        squares: Squares = np.square,
    ) -> tuple[np.ndarray, np.ndarray]:
        """New rows without their missing values, and the variance that these add to each task, n×P.

        With outer products for ``squares``, it is the covariance, (n, P, P). An unseen level is
        like a level drawn at random, whatever the other features say.
        """
        is_missing = ~np.isfinite(features)
        filled = np.where(is_missing, self.mean, features)
        is_imputed = np.isnan(features) & (self.imputer is not None)
        variance = self._variance_around_means(is_missing & ~is_imputed, encoding, coef, squares)
        if self.imputer is not None:
            known = self.standardize(features)
            for regression in self.imputer.regressions(is_imputed):
                rows, missing = regression.rows, regression.missing
                imputed = self.imputer.predict(regression, known[rows])
                filled[np.ix_(rows, missing)] += self.std[missing] * imputed
                errors = regression.error_root @ (coef[:, missing] * self.std[missing]).T
                variance[rows] += squares(errors).sum(0)
        return filled, variance


class _Filled(NamedTuple):
    chunk: Chunk
    is_missing: np.ndarray


def _with_means(means: np.ndarray, chunk: Chunk) -> _Filled:
    is_missing = np.isnan(chunk.features)
    return _Filled(chunk._replace(features=np.where(is_missing, means, chunk.features)), is_missing)


def _refilled(model: FeatureModel, total: float, filled: _Filled) -> _Filled:
    """Each training row is imputed as if it were left out, or it would only repeat itself."""
    assert model.imputer is not None
    features = np.array(filled.chunk.features)
    current = model.standardize(features)
    known = np.where(filled.is_missing, 0.0, current)
    for regression in model.imputer.regressions(filled.is_missing):
        rows, missing = regression.rows, regression.missing
        proportions, cells = filled.chunk.sample_weights[rows] / total, np.ix_(rows, missing)
        left_over = 1 - proportions * model.imputer.leverage(regression, known[rows])
        residuals = current[cells] - model.imputer.predict(regression, known[rows])
        features[cells] -= model.std[missing] * residuals / left_over.clip(1e-6)[:, None]
    return filled._replace(chunk=filled.chunk._replace(features=features))


def _gathered(rows: Rows[Chunk]) -> Chunk:
    return joined(rows.reduce(lambda chunk: [chunk], operator.add))


def impute_rows(
    rows: Rows[Chunk], means: np.ndarray, is_wide: bool, n_own: int
) -> tuple[Rows[Chunk], Chunk | None]:
    """Fill the missing values with the means, and then a few times from the first ``n_own``
    features, if any.
    """
    filled = rows.map(functools.partial(_with_means, means))
    for _ in range(0 if not n_own else 1 if is_wide else _ROUNDS):
        rows = filled.map(operator.attrgetter("chunk"))
        summary = summarize(rows, with_scatter=not is_wide)
        model = FeatureModel.of(summary, len(means))
        model = model.with_imputer(summary, _gathered(rows) if is_wide else None, n_own)
        filled = filled.map(functools.partial(_refilled, model, summary.total))
    rows = filled.map(operator.attrgetter("chunk"))
    return rows, _gathered(rows) if rows.is_local else None
