"""What a fit remembers of its features, to fill the gaps in new rows and to notice wild values."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from .._helpers.checks import listed, warn
from .encoding import Encoding
from .imputation import Imputer
from .products import standardized_products
from .rows import Chunk, Rows
from .summary import Summary, summarize
from .tables import Matrix

_WILD_RANGES = 10
_ROUNDS = 3


@dataclasses.dataclass(frozen=True, eq=False)
class FeatureModel:
    """Arrays are (D,). Without an imputer, a missing feature gets its mean."""

    mean: np.ndarray
    std: np.ndarray  # zero for a constant
    span: np.ndarray  # from the least value to the greatest
    imputer: Imputer | None = None

    @classmethod
    def of(cls, summary: Summary, n_features: int) -> "FeatureModel":
        columns = summary.columns.take(slice(n_features))
        varies = ~columns.is_constant & (columns.total > 0)
        std = np.sqrt(np.where(varies, columns.squares, 0) / np.where(varies, columns.total, 1))
        return cls(columns.mean, std, np.where(varies, columns.high - columns.low, 0.0))

    def standardize(self, features: np.ndarray) -> np.ndarray:
        """With zero for a gap, an unseen level and a constant."""
        centred = np.where(np.isfinite(features), features - self.mean, 0.0)
        return centred / np.where(self.std > 0, self.std, np.inf)

    def with_imputer(self, summary: Summary, whole: Chunk | None) -> "FeatureModel":
        """From the scatter of rows that have no gaps, or from those rows when D > N."""
        factor = 1 / np.where(self.std > 0, self.std, np.inf)
        products = standardized_products(summary, whole, factor)
        return dataclasses.replace(
            self, imputer=Imputer.learn(products, summary.total, summary.n_rows)
        )

    def warn_if_wild(self, features: Matrix, encoding: Encoding) -> None:
        if not features.shape[0]:
            return
        if isinstance(features, np.ndarray):
            extremes = np.array([np.fmin.reduce(features), np.fmax.reduce(features)], float)
        else:
            extremes = np.array([features.min(0).toarray(), features.max(0).toarray()], float)
        distance = np.abs(np.where(np.isfinite(extremes), extremes - self.mean, 0)).max(0)
        if len(wild := np.flatnonzero((distance > _WILD_RANGES * self.span) & (self.span > 0))):
            warn(
                f"Feature {listed(np.array(encoding.features, object)[wild])} has values over "
                f"{_WILD_RANGES} times its training range from its mean, so those predictions "
                "mean little. Check its unit, and any code for a missing value."
            )

    def _variance_around_means(
        self, is_gap: np.ndarray, encoding: Encoding, coef: np.ndarray, coef_std: np.ndarray
    ) -> np.ndarray:
        """Var(W·x) over the gaps alone. The indicators of one column exclude each other."""
        variance = (is_gap * self.std**2) @ (coef**2 + coef_std**2).T
        column = encoding.column_of_feature
        for category in np.flatnonzero(np.bincount(column, is_gap.any(0)) > 1):
            shares = (coef * self.mean)[:, column == category]
            cross_terms = shares.sum(1) ** 2 - (shares**2).sum(1)
            variance[is_gap[:, np.argmax(column == category)]] -= cross_terms
        return variance.clip(0)

    def fill(
        self, features: np.ndarray, encoding: Encoding, coef: np.ndarray, coef_std: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """New rows without their gaps, and the variance that these add to each task, n×P.

        An unseen level is like a level drawn at random, whatever the other features say.
        """
        is_gap = ~np.isfinite(features)
        filled = np.where(is_gap, self.mean, features)
        is_imputed = np.isnan(features) & (self.imputer is not None)
        variance = self._variance_around_means(is_gap & ~is_imputed, encoding, coef, coef_std)
        if self.imputer is not None:
            known = self.standardize(features)
            for regression in self.imputer.regressions(is_imputed):
                rows, missing = regression.rows, regression.missing
                imputed = self.imputer.predict(regression, known[rows])
                filled[np.ix_(rows, missing)] += self.std[missing] * imputed
                errors = regression.error_root @ (coef[:, missing] * self.std[missing]).T
                variance[rows] += (errors**2).sum(0)
        return filled, variance


class _Filled(NamedTuple):
    chunk: Chunk
    is_gap: np.ndarray


def _with_means(means: np.ndarray, chunk: Chunk) -> _Filled:
    is_gap = np.isnan(chunk.features)
    return _Filled(chunk._replace(features=np.where(is_gap, means, chunk.features)), is_gap)


def _refilled(model: FeatureModel, total: float, filled: _Filled) -> _Filled:
    """Each training row is imputed as if it were left out, or it would only repeat itself."""
    assert model.imputer is not None
    features = np.array(filled.chunk.features)
    current = model.standardize(features)
    known = np.where(filled.is_gap, 0.0, current)
    for regression in model.imputer.regressions(filled.is_gap):
        rows, missing = regression.rows, regression.missing
        shares, cells = filled.chunk.frequencies[rows] / total, np.ix_(rows, missing)
        left_over = 1 - shares * model.imputer.leverage(regression, known[rows])
        residuals = current[cells] - model.imputer.predict(regression, known[rows])
        features[cells] -= model.std[missing] * residuals / left_over.clip(1e-6)[:, None]
    return filled._replace(chunk=filled.chunk._replace(features=features))


def _chunk_of(filled: _Filled) -> Chunk:
    return filled.chunk


def _gathered(rows: Rows[Chunk]) -> Chunk:
    chunks = rows.reduce(lambda chunk: [chunk], lambda first, second: first + second)
    return Chunk(*map(np.concatenate, zip(*chunks, strict=True)))


def impute_rows(
    rows: Rows[Chunk], means: np.ndarray, is_wide: bool
) -> tuple[Rows[Chunk], Chunk | None]:
    """Fill the gaps with the means, and then from the other features, a few times over."""
    filled = rows.map(functools.partial(_with_means, means))
    for _ in range(1 if is_wide else _ROUNDS):
        rows = filled.map(_chunk_of)
        summary = summarize(rows, with_scatter=not is_wide)
        model = FeatureModel.of(summary, len(means))
        model = model.with_imputer(summary, _gathered(rows) if is_wide else None)
        filled = filled.map(functools.partial(_refilled, model, summary.total))
    rows = filled.map(_chunk_of)
    return rows, _gathered(rows) if rows.is_local else None
