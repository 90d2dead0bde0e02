"""This module imputes missing features from the others, by ridge regression.

The regression is within the training features, which are standardised here. Their correlation
matrix is C = ZᵀZ, where Z has r ≤ min(N, D) orthogonal rows, with the squared lengths s. Let M be
the missing features of a row, O its observed features, and λ the ridge penalty. Then

    H = Z_O Z_Oᵀ = diag(s) − Z_M Z_Mᵀ        T = (H + λI)⁻¹ Z_M

The regression is x_M = Tᵀ Z_O x_O, and its residuals have the covariance λ²TᵀT.
"""

import collections
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ..numerics.design import GramDesign, RowDesign
from .encoding import Encoding
from .imputation_from_targets import FilledChunk, refill_from_targets
from .products import Products, standardized_products
from .rows import Chunk, Rows, joined
from .summary import Summary, summarize
from .tables import Matrix
from .unusual_features import unusual_feature_warnings

# An eigenvalue below this fraction of the largest is zero but for rounding.
_MIN_RELATIVE_EIGENVALUE = 1e-11

# λ is chosen from this many values, which are evenly spaced on a log scale.
_N_PENALTIES = 20
# They start at this fraction of the smallest eigenvalue, where a penalty does almost nothing.
_MIN_PENALTY_TO_SMALLEST = 1e-2
# They never start below this fraction of the largest eigenvalue, which keeps the solves accurate.
_MIN_PENALTY_TO_LARGEST = 1e-10
# They end at this multiple of the largest eigenvalue, where the regression gives the mean.
_MAX_PENALTY_TO_LARGEST = 1e3
# To save time, only this many of a row's missing features take part in choosing its λ.
_MAX_FEATURES_FOR_PENALTY = 16
# Patterns are solved together in arrays of about this size, which fit in the processor's cache.
_VALUES_IN_A_BATCH = 100_000

# Training rows are imputed this many times, each time from the correlations of the last result.
_N_ROUNDS = 3

# These floors prevent division by zero where a regression fits the training rows exactly.
_MIN_RESIDUAL_DOF_FRACTION = 1e-12
_MIN_UNEXPLAINED_FRACTION = 1e-300
_MIN_ONE_MINUS_LEVERAGE = 1e-6

# This takes a last axis of P values to their squares, or to their P×P outer product.
type Squares = Callable[[np.ndarray], np.ndarray]


class Regressions(NamedTuple):
    """These are the ridge regressions of some *patterns*, which are sets of missing features.

    The patterns have equally many features and equally many rows, so they share each array.
    """

    rows: np.ndarray  # the positions of each pattern's rows, (patterns, n)
    missing: np.ndarray  # M, (patterns, missing)
    penalty: np.ndarray  # λ, (patterns,)
    gain: np.ndarray  # T, (patterns, r, missing)
    error_root: np.ndarray  # R, where RᵀR is the covariance of the error on a new row; shaped as T

    @property
    def entries(self) -> tuple[np.ndarray, np.ndarray]:
        """Index the missing values of an n×D array, which then have the shape of a prediction."""
        return self.rows[:, :, None], self.missing[:, None]


class Imputer(NamedTuple):
    """This holds what is needed to regress any standardised features on the others."""

    factor: np.ndarray  # Z, r×D
    n_rows: int

    @classmethod
    def learn(cls, products: Products, total: float, n_rows: int) -> "Imputer":
        """Find Z from the products of standardised rows, whose sample weights sum to ``total``."""
        n_features = products.matrix.shape[1]
        identity = (np.ones((n_features, 1, 1)),)  # It is in the form of 1×1 blocks.
        design = GramDesign(products.matrix) if products.is_gram else RowDesign(products.matrix)
        eigenvalues, basis, _ = map(np.asarray, design.decompose(identity))
        # The basis of a RowDesign is already scaled by the roots of the eigenvalues.
        factor = basis * np.sqrt(eigenvalues)[:, None] if products.is_gram else basis
        is_nonzero = eigenvalues > _MIN_RELATIVE_EIGENVALUE * eigenvalues.max()
        return cls(factor[is_nonzero] / np.sqrt(total), n_rows)

    def _eigenvalues(self) -> np.ndarray:
        """Compute s, (r,)."""
        return (self.factor**2).sum(1)

    def _residual_dof_fraction(self, dof: np.ndarray) -> np.ndarray:
        """Give the fraction of the rows' degrees of freedom that a fit with ``dof`` leaves.

        Generalised cross-validation divides the residuals by it, to give the errors on new rows.
        """
        return np.maximum(1 - dof / (self.n_rows - 1), _MIN_RESIDUAL_DOF_FRACTION)

    def _solve(
        self, s: np.ndarray, missing: np.ndarray, penalties: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Compute T, and the root R of the errors. Both are (patterns, penalties, r, missing).

        ``missing`` is (patterns, missing), and ``penalties`` is (patterns or 1, penalties).
        """
        n_missing = missing.shape[1]
        z_missing = self.factor.T[missing].mT[:, None]
        diagonal = s + penalties[..., None]
        scaled = z_missing / diagonal[..., None]
        if n_missing <= len(s):
            # Woodbury's identity needs only the inverse of a matrix of the size of M.
            gain = scaled @ np.linalg.inv(np.eye(n_missing) - z_missing.mT @ scaled)
        else:
            penalized = diagonal[..., None] * np.eye(len(s)) - z_missing @ z_missing.mT  # H + λI
            gain = np.linalg.solve(penalized, z_missing)

        inverse_trace = (1 / diagonal).sum(-1) + _sum_of_products(gain, scaled)  # tr (H + λI)⁻¹
        dof = len(s) - penalties * inverse_trace
        error_root = gain * (penalties / self._residual_dof_fraction(dof))[..., None, None]
        return gain, error_root

    def multiple_correlations(self) -> np.ndarray:
        """Say how well each feature of a new row is predicted from all the others, from 0 to 1.

        This is ``_solve`` for each single missing feature at once. Its arrays are (penalties, D).
        """
        squares = self.factor**2
        if not len(squares):
            return np.zeros(squares.shape[1])
        s = squares.sum(1)
        penalties = _candidate_penalties(s)[:, None]
        inverse_diagonal = 1 / (s + penalties)
        unexplained = (1 - inverse_diagonal @ squares).clip(_MIN_UNEXPLAINED_FRACTION)
        added_trace = inverse_diagonal**2 @ squares / unexplained
        dof = len(s) - penalties * (inverse_diagonal.sum(1, keepdims=True) + added_trace)

        squared_gains = added_trace / unexplained  # TᵀT
        error_variances = squared_gains * (penalties / self._residual_dof_fraction(dof)) ** 2
        explained_variances = squares.sum(0) - error_variances.min(0)
        return np.sqrt(explained_variances.clip(0, 1))

    def regressions(self, is_missing: np.ndarray) -> Iterator[Regressions]:
        """Yield the regressions of all the patterns of missing values in some rows, n×D.

        Each has the λ with the least expected error on a new row.
        """
        if not len(self.factor):  # No feature varies.
            return
        s = self._eigenvalues()
        penalties = _candidate_penalties(s)
        for rows, missing in _batches_of_patterns(is_missing, len(s)):
            _, error_roots = self._solve(s, missing[:, :_MAX_FEATURES_FOR_PENALTY], penalties[None])
            penalty = penalties[_sum_of_products(error_roots, error_roots).argmin(1)]
            gain, error_root = self._solve(s, missing, penalty[:, None])
            yield Regressions(rows, missing, penalty, gain[:, 0], error_root[:, 0])

    def _projected(self, regressions: Regressions, known: np.ndarray) -> np.ndarray:
        """Compute Z_O x_O for each pattern's rows, (patterns, n, r)."""
        return np.tensordot(known[regressions.rows], self.factor.T, 1)

    def predict(self, regressions: Regressions, known: np.ndarray) -> np.ndarray:
        """Predict x_M for each pattern's rows, (patterns, n, missing).

        ``known`` has all the standardised rows, which must be zero where they are missing.
        """
        return self._projected(regressions, known) @ regressions.gain

    def leverage(self, regressions: Regressions, known: np.ndarray) -> np.ndarray:
        """Compute 1 + x_Oᵀ(C_OO + λI)⁻¹x_O for each pattern's rows, (patterns, n).

        A training row's leverage is this times its proportion of the total sample weight.
        """
        penalty = regressions.penalty[:, None]
        diagonal = (self._eigenvalues() + penalty)[:, None]
        projected = self._projected(regressions, known)
        # Apply (H + λI)⁻¹ to it by Woodbury's identity, as a diagonal part and a correction for M.
        diagonal_part = (projected**2 / diagonal).sum(-1)
        along_missing = (projected / diagonal) @ self.factor.T[regressions.missing].mT
        correction = np.vecdot(along_missing, projected @ regressions.gain)
        squares = (known[regressions.rows] ** 2).sum(-1)
        return 1 + (squares - (diagonal_part + correction)) / penalty


def _sum_of_products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Multiply two stacks of matrices element by element, and sum each matrix."""
    return np.einsum("...rm,...rm->...", first, second)


def _candidate_penalties(s: np.ndarray) -> np.ndarray:
    """Give the values of λ to try, for the eigenvalues s."""
    lowest = max(_MIN_PENALTY_TO_LARGEST * s.max(), _MIN_PENALTY_TO_SMALLEST * s.min())
    return np.geomspace(lowest, _MAX_PENALTY_TO_LARGEST * s.max(), _N_PENALTIES)


def _batches_of_patterns(
    is_missing: np.ndarray, rank: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the ``rows`` and the ``missing`` of ``Regressions``, for all the incomplete rows."""
    rows_by_pattern = collections.defaultdict(list)
    for row in np.flatnonzero(is_missing.any(1)).tolist():
        rows_by_pattern[is_missing[row].tobytes()].append(row)

    counts = is_missing.sum(1).tolist()
    patterns_by_shape = collections.defaultdict(list)
    for rows_of_pattern in rows_by_pattern.values():
        patterns_by_shape[len(rows_of_pattern), counts[rows_of_pattern[0]]].append(rows_of_pattern)

    for (_, n_missing), patterns in patterns_by_shape.items():
        batch_size = 1 + _VALUES_IN_A_BATCH // (_N_PENALTIES * rank * n_missing)
        for batch in itertools.batched(patterns, batch_size):
            rows = np.array(batch)
            yield rows, is_missing[rows[:, 0]].nonzero()[1].reshape(len(rows), n_missing)


@dataclasses.dataclass(frozen=True, eq=False)
class FeatureModel:
    """This describes the training features, so that new rows can be checked and completed.

    Its arrays are (D,). Without an imputer, a missing feature gets its mean.
    """

    mean: np.ndarray
    std: np.ndarray  # zero for a constant
    span: np.ndarray  # the maximum less the minimum
    imputer: Imputer | None = None
    predictable: np.ndarray | None = None  # multiple correlations, if the imputer was not saved
    low: np.ndarray | None = None  # the minimum, which a file of an earlier release lacks

    @classmethod
    def of(cls, summary: Summary, n_features: int) -> "FeatureModel":
        """Describe the features of a summary, without an imputer."""
        columns = summary.columns.take(slice(n_features))
        varies = ~columns.is_constant & (columns.total > 0)
        variance = np.where(varies, columns.squares, 0) / np.where(varies, columns.total, 1)
        span = np.where(varies, columns.high - columns.low, 0.0)
        return cls(
            columns.mean, np.sqrt(variance), span, low=np.where(varies, columns.low, columns.mean)
        )

    @property
    def _divisors(self) -> np.ndarray:
        """Give the standard deviations, with ∞ for a constant, so that dividing makes it zero."""
        return np.where(self.std > 0, self.std, np.inf)

    def standardize(self, features: np.ndarray) -> np.ndarray:
        """Standardise some rows. A missing value, an unseen level and a constant become zero."""
        centered = np.where(np.isfinite(features), features - self.mean, 0.0)
        return centered / self._divisors

    def with_imputer(
        self, summary: Summary, whole: Chunk | None, n_predictors: int
    ) -> "FeatureModel":
        """Learn an imputer from complete rows: from their summary, or from ``whole`` when D > N.

        Only the first ``n_predictors`` features take part, which leaves out the terms' columns.
        """
        factor = 1 / self._divisors
        factor[n_predictors:] = 0
        products = standardized_products(summary, whole, factor)
        imputer = Imputer.learn(products, summary.total, summary.n_rows)
        return dataclasses.replace(self, imputer=imputer)

    def without_imputer(self, encoding: Encoding) -> "FeatureModel":
        """Keep only how well the imputer predicts each feature, to tell when its mean will do."""
        if self.imputer is None:
            return self
        correlations = self.imputer.multiple_correlations()

        # The indicators of a category go missing together, so they cannot predict each other.
        column_of_feature = encoding.column_of_feature
        for column in encoding.categories:
            is_indicator = column_of_feature == column
            if is_indicator.sum() < 2:
                continue
            for regressions in self.imputer.regressions(is_indicator[None]):
                error_variances = (regressions.error_root[0] ** 2).sum(0)
                correlations[is_indicator] = np.sqrt((1 - error_variances).clip(0))
        return dataclasses.replace(self, imputer=None, predictable=correlations)

    def unlike_training(self, features: Matrix, encoding: Encoding) -> list[str]:
        """Give warnings that name the user's features whose new values are unlike the old."""
        users = slice(encoding.n_user_features)
        return unusual_feature_warnings(
            features[:, users],
            encoding.features[users],
            mean=self.mean[users],
            std=self.std[users],
            span=self.span[users],
        )

    def _variance_around_means(
        self, is_missing: np.ndarray, encoding: Encoding, coef: np.ndarray, squares: Squares
    ) -> np.ndarray:
        """Compute the variance of Wx in each row, over missing values that were given their means.

        Features count as independent, but the indicators of a category exclude each other. Two
        indicators with the means p_j and p_k have the covariance −p_j p_k.
        """
        incomplete = np.flatnonzero(is_missing.any(0))
        feature_variances = np.where(is_missing[:, incomplete], self.std[incomplete] ** 2, 0.0)
        variance = np.tensordot(feature_variances, squares(coef.T[incomplete]), axes=1)

        column_of_feature = encoding.column_of_feature
        for category in np.flatnonzero(np.bincount(column_of_feature[incomplete]) > 1):
            is_indicator = column_of_feature == category
            mean_effects = (coef * self.mean).T[is_indicator]  # w_j p_j, (levels, P)
            cross_terms = squares(mean_effects.sum(0)) - squares(mean_effects).sum(0)
            lacks_category = is_missing[:, is_indicator.argmax()]
            variance[lacks_category] -= cross_terms
        return variance

    def fill(
        self,
        features: np.ndarray,
        encoding: Encoding,
        coef: np.ndarray,
        squares: Squares = np.square,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Fill the missing values of new rows, and give the variance that they add to each task.

        The variance is n×P. If ``squares`` gives outer products, it is a covariance, (n, P, P). An
        unseen level is like a level drawn at random, whatever the other features say.
        """
        is_missing = ~np.isfinite(features)
        filled = np.where(is_missing, self.mean, features)
        if self.imputer is None:
            return filled, self._variance_around_means(is_missing, encoding, coef, squares)

        is_imputed = np.isnan(features)
        is_unseen = is_missing & ~is_imputed
        variance = self._variance_around_means(is_unseen, encoding, coef, squares)
        known = self.standardize(features)
        for regressions in self.imputer.regressions(is_imputed):
            stds = self.std[regressions.missing][:, None]
            filled[regressions.entries] += stds * self.imputer.predict(regressions, known)
            task_error_root = (regressions.error_root * stds) @ coef.T[regressions.missing]
            for rows, root in zip(regressions.rows, task_error_root, strict=True):
                variance[rows] += squares(root).sum(0)
        return filled, variance


def _filled_with_means(means: np.ndarray, chunk: Chunk) -> FilledChunk:
    is_missing = np.isnan(chunk.features)
    features = np.where(is_missing, means, chunk.features)
    return FilledChunk(chunk._replace(features=features), is_missing)


def _filled_by_regression(model: FeatureModel, total: float, filled: FilledChunk) -> FilledChunk:
    """Impute each training row as if it had been left out, since it would otherwise repeat itself.

    The residual of a left-out row is its residual in the fit, divided by 1 − its leverage.
    """
    assert model.imputer is not None
    features = np.array(filled.chunk.features)
    standardized = model.standardize(features)
    known = np.where(filled.is_missing, 0.0, standardized)
    for regressions in model.imputer.regressions(filled.is_missing):
        entries = regressions.entries
        residuals = standardized[entries] - model.imputer.predict(regressions, known)
        proportions = filled.chunk.sample_weights[regressions.rows] / total
        leverages = proportions * model.imputer.leverage(regressions, known)
        divisors = (1 - leverages).clip(_MIN_ONE_MINUS_LEVERAGE)[..., None]
        features[entries] -= model.std[regressions.missing][:, None] * residuals / divisors
    return filled._replace(chunk=filled.chunk._replace(features=features))


def _gathered(rows: Rows[Chunk]) -> Chunk:
    """Collect all the rows in one chunk."""
    return joined(rows.reduce(lambda chunk: [chunk], operator.add))


class ImputedRows(NamedTuple):
    """These are the training rows, with no feature missing."""

    rows: Rows[Chunk]
    whole: Chunk | None  # the same rows, if they are local
    design_effects: np.ndarray | None  # by which the filled values overstate the evidence, (D,)


def impute_rows(
    rows: Rows[Chunk], means: np.ndarray, is_count: np.ndarray, is_wide: bool, n_predictors: int
) -> ImputedRows:
    """Fill the missing features of the training rows. ``is_count`` marks the tasks that are counts.

    They start at their means. If there are predictors, they are then regressed on the first
    ``n_predictors`` features, and lastly on the targets too.
    """
    if not n_predictors:
        n_rounds = 0
    elif is_wide:
        n_rounds = 1
    else:
        n_rounds = _N_ROUNDS

    filled = rows.map(functools.partial(_filled_with_means, means))
    for _ in range(n_rounds):
        rows = filled.map(operator.attrgetter("chunk"))
        summary = summarize(rows, with_scatter=not is_wide)
        model = FeatureModel.of(summary, len(means))
        model = model.with_imputer(summary, _gathered(rows) if is_wide else None, n_predictors)
        filled = filled.map(functools.partial(_filled_by_regression, model, summary.total))

    design_effects = None
    if n_predictors:
        filled, design_effects = refill_from_targets(filled, is_count, n_predictors, len(means))
    rows = filled.map(operator.attrgetter("chunk"))
    return ImputedRows(rows, _gathered(rows) if rows.is_local else None, design_effects)
