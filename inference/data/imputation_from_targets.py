"""This module lets the targets help to fill in the missing features of the training rows.

A feature that is filled from the other features alone gets too small a weight if it is missing
because of the outcome. So each incomplete feature is regressed on the targets and on a few other
features together, in the rows that have it, and its missing values are drawn from that regression.
The mean alone would tie the feature too closely to the targets. This is one imputation by chained
equations, whose draws are adjusted to have exactly the expected sums of squares and products.

The draws count only as far as the targets clearly predict the feature. Otherwise they would add
noise, and turn a chance correlation into evidence.
"""

import functools
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri, ndtri

from .hashing import hash_rows
from .rows import Chunk, Rows, sample_rows
from .standard_scores import standard_scores

# The regressions are learnt from a sample of about this many values, within these numbers of rows.
_N_SAMPLED_VALUES = 2_000_000
_ROW_LIMITS = (1_000, 20_000)
# At most this many incomplete features are refilled: those most correlated with a target.
_MAX_REFILLED = 30
# They are regressed on each other, on at most this many further features...
_MAX_FURTHER_FEATURES = 30
# ...and on at most this many targets. No kind of predictor exceeds this proportion of the rows.
_MAX_TARGETS = 10
_MAX_PREDICTORS_PER_ROW = 0.05
# The chained regressions are learnt, and applied, in this many sweeps.
_N_SWEEPS = 4
# The targets start to count at this significance level, over all the incomplete features. They
# count fully at twice the critical χ².
_SIGNIFICANCE_LEVEL = 0.05
# A standardised target is clipped at this size, so that an outlier cannot decide a regression.
_MAX_STANDARDIZED_TARGET = 5.0
# This penalty, for each row, allows for collinear predictors.
_RIDGE = 1e-6
# A hash is cut down to one of this many seeds, which a float can hold exactly.
_N_SEEDS = 2**52
# This keeps a variance of zero from being divided by.
_TINY = 1e-300


class FilledChunk(NamedTuple):
    """These training rows have had their missing features filled."""

    chunk: Chunk
    is_missing: np.ndarray  # which values those were, n×D


class _Variables(NamedTuple):
    """These are the C features and targets that take part. The features come first."""

    features: np.ndarray
    tasks: np.ndarray
    is_count: np.ndarray  # of those tasks, which enter as ln(1 + y)
    mean: np.ndarray  # (C,)
    std: np.ndarray  # (C,)

    def of(self, filled: FilledChunk) -> tuple[np.ndarray, np.ndarray]:
        """Give their standardised values and a constant, (n, C + 1), and mark the missing ones."""
        targets = _on_linear_scale(filled.chunk.targets[:, self.tasks], self.is_count)
        values = (
            np.hstack([filled.chunk.features[:, self.features], targets]) - self.mean
        ) / self.std
        of_targets = values[:, len(self.features) :]
        of_targets.clip(-_MAX_STANDARDIZED_TARGET, _MAX_STANDARDIZED_TARGET, out=of_targets)
        is_missing = np.hstack([filled.is_missing[:, self.features], np.isnan(targets)])
        return np.column_stack([np.nan_to_num(values), np.ones(len(values))]), is_missing


class _Regression(NamedTuple):
    """This is the regression of one variable on all the others."""

    variable: int
    slopes: np.ndarray  # (C + 1,), with a zero for the variable itself
    residual_std: float
    share: float  # γ, the proportion of the way from the earlier fill to this regression
    explained: float = 0.0  # ρ², the partial R² of the targets


def _on_linear_scale(targets: np.ndarray, is_count: np.ndarray) -> np.ndarray:
    return np.where(is_count, np.log1p(np.abs(targets)), targets)


def _choose_variables(sample: FilledChunk, is_count: np.ndarray, n_features: int) -> _Variables:
    """Choose the incomplete features that seem related to a target, and what best predicts them."""
    is_missing = sample.is_missing[:, :n_features]
    x, x_mean, x_std = standard_scores(
        np.where(is_missing, np.nan, sample.chunk.features[:, :n_features])
    )
    y, y_mean, y_std = standard_scores(_on_linear_scale(sample.chunk.targets, is_count))
    with_targets = (x.T @ y) ** 2 / ((x**2).T @ y**2 + _TINY)  # squared z-scores
    max_count = 1 + int(_MAX_PREDICTORS_PER_ROW * len(x))

    def leading(scores: np.ndarray, count: int) -> np.ndarray:
        count = min(count, max_count, int(np.count_nonzero(scores)))
        return np.argsort(-scores, kind="stable")[:count]

    refilled = leading(with_targets.max(1) * is_missing.any(0), _MAX_REFILLED)
    with_refilled = (x[:, refilled].T @ x) ** 2 / len(x)
    usefulness = np.maximum(with_refilled.max(0, initial=0), with_targets.max(1))
    usefulness[refilled] = 0
    features = np.append(refilled, leading(usefulness, _MAX_FURTHER_FEATURES))
    tasks = leading(with_targets[refilled].max(0, initial=0), _MAX_TARGETS)
    return _Variables(
        features,
        tasks,
        is_count[tasks],
        mean=np.append(x_mean[features], y_mean[tasks]),
        std=np.append(x_std[features], y_std[tasks]),
    )


def _least_squares(
    products: np.ndarray, variable: int, is_used: np.ndarray
) -> tuple[np.ndarray, float]:
    """Regress a variable on some others, from their mean products. Give slopes and mean square."""
    slopes = np.zeros(len(products))
    penalized = products[np.ix_(is_used, is_used)] + _RIDGE * np.eye(is_used.sum())
    slopes[is_used] = np.linalg.solve(penalized, products[is_used, variable])
    return slopes, max(products[variable, variable] - slopes @ products[:, variable], _RIDGE)


def _learn_regression(
    values: np.ndarray, weights: np.ndarray, variable: int, variables: _Variables, n_tests: int
) -> _Regression:
    """Regress a variable on the others, in the rows that have it, and test the targets' part."""
    n_features, n_tasks = len(variables.features), len(variables.tasks)
    products = (values.T * weights) @ values / (weights.sum() + _TINY)
    positions = np.arange(len(products))
    is_other = positions != variable
    slopes, mean_square = _least_squares(products, variable, is_other)
    dof = weights.sum() - is_other.sum()
    if dof < 1:
        return _Regression(variable, slopes, 0.0, share=0.0)
    residual_std = float(np.sqrt(mean_square * weights.sum() / dof))
    if variable >= n_features:
        return _Regression(variable, slopes, residual_std, share=1.0)

    is_target = (positions >= n_features) & (positions < n_features + n_tasks)
    _, without_targets = _least_squares(products, variable, is_other & ~is_target)
    chi_squared = dof * np.log(without_targets / mean_square)
    share = chi_squared / chdtri(n_tasks, _SIGNIFICANCE_LEVEL / n_tests) - 1
    explained = 1 - mean_square / without_targets
    return _Regression(variable, slopes, residual_std, float(np.clip(share, 0, 1)), explained)


def _standard_noise(filled: FilledChunk, n_variables: int) -> np.ndarray:
    """Draw a standard normal value for each row and variable, from the row's own observed values.

    So the draws depend neither on the order of the rows nor on how they are divided into chunks.
    """
    observed = np.where(filled.is_missing, np.nan, filled.chunk.features)
    row_hashes = hash_rows(np.hstack([observed, filled.chunk.targets]))
    seeds = (row_hashes[:, None] + np.arange(n_variables, dtype=np.uint64)) % _N_SEEDS
    uniform = (hash_rows(seeds.reshape(-1, 1)) % _N_SEEDS + 0.5) / _N_SEEDS
    return ndtri(uniform).reshape(seeds.shape)


class _Draw(NamedTuple):
    """This fills a variable with (1 − γ)x₀ + aᵀx + bz, for its earlier fill x₀ and the noise z."""

    regression: _Regression
    slopes: np.ndarray  # a
    noise_factor: float  # b

    @classmethod
    def of(
        cls, regression: _Regression, values: np.ndarray, earlier: np.ndarray, noise: np.ndarray
    ) -> "_Draw":
        """Plan the draws for the rows that lack the variable, in which its regression gives m.

        They have the mean x₀ + γ(m − x₀), and the variance γσ² + γ(1 − γ)·Var(m − x₀). Whatever γ
        is, that leaves a weight unbiased if the values are missing completely at random. Given
        enough rows, their noise is made uncorrelated with the other variables.
        """
        variable, slopes, residual_std, share, _ = regression
        move = values @ slopes - earlier
        std = np.sqrt(share * residual_std**2 + share * (1 - share) * np.mean(move**2))
        if len(values) <= 2 * values.shape[1]:
            return cls(regression, share * slopes, std)
        with_noise = values.copy()
        with_noise[:, variable] = noise
        products = with_noise.T @ with_noise / len(values)
        is_other = np.arange(len(products)) != variable
        noise_slopes, mean_square = _least_squares(products, variable, is_other)
        factor = std / np.sqrt(mean_square)
        return cls(regression, share * slopes - factor * noise_slopes, factor)

    def fill(self, values: np.ndarray, earlier: np.ndarray, noise: np.ndarray) -> np.ndarray:
        from_earlier = (1 - self.regression.share) * earlier
        return from_earlier + values @ self.slopes + self.noise_factor * noise


def _learn_draws(sample: FilledChunk, variables: _Variables, n_tests: int) -> list[_Draw]:
    """Run the chained equations on the sample, and give the draws of the last sweep."""
    values, is_missing = variables.of(sample)
    earlier = values.copy()
    noise = _standard_noise(sample, is_missing.shape[1])
    weights = sample.chunk.sample_weights
    draws = {}
    for _ in range(_N_SWEEPS):
        for j in np.flatnonzero(is_missing.any(0)).tolist():
            rows = is_missing[:, j]
            regression = _learn_regression(values[~rows], weights[~rows], j, variables, n_tests)
            draws[j] = _Draw.of(regression, values[rows], earlier[rows, j], noise[rows, j])
            values[rows, j] = draws[j].fill(values[rows], earlier[rows, j], noise[rows, j])
    return [draw for draw in draws.values() if draw.regression.share]


def _refilled(variables: _Variables, draws: list[_Draw], filled: FilledChunk) -> FilledChunk:
    """Run the chained equations on a chunk."""
    values, is_missing = variables.of(filled)
    earlier = values.copy()
    noise = _standard_noise(filled, is_missing.shape[1])
    for draw in draws * _N_SWEEPS:
        j = draw.regression.variable
        rows = is_missing[:, j]
        values[rows, j] = draw.fill(values[rows], earlier[rows, j], noise[rows, j])

    n_features = len(variables.features)
    features = np.array(filled.chunk.features)
    features[:, variables.features] += ((values - earlier)[:, :-1] * variables.std)[:, :n_features]
    return filled._replace(chunk=filled.chunk._replace(features=features))


def _with_marks_as_features(filled: FilledChunk) -> Chunk:
    return filled.chunk._replace(features=np.hstack([filled.chunk.features, filled.is_missing]))


def refill_from_targets(
    filled: Rows[FilledChunk], is_count: np.ndarray, n_features: int, width: int
) -> tuple[Rows[FilledChunk], np.ndarray]:
    """Refill the missing values among the first ``n_features`` of ``width`` features.

    Also give each feature's design effect, 1/(1 − γm), where the proportion m of it is missing. By
    that factor the fit will overstate its evidence, as it takes the draws for observations. The
    draws also seem to explain some of the noise, so every other feature has at least 1/(1 − γmρ²).
    """
    n_wanted = int(np.clip(_N_SAMPLED_VALUES // width, *_ROW_LIMITS))
    marked = sample_rows(filled.map(_with_marks_as_features), None, n_wanted)
    features, marks = np.hsplit(marked.features, 2)
    sample = FilledChunk(marked._replace(features=features), marks > 0)

    design_effects = np.ones(width)
    variables = _choose_variables(sample, is_count, n_features)
    if not len(variables.tasks):
        return filled, design_effects
    draws = _learn_draws(sample, variables, int(sample.is_missing.any(0).sum()))
    for variable, _, _, share, explained in (draw.regression for draw in draws):
        if variable < len(variables.features):
            feature = variables.features[variable]
            drawn = share * sample.is_missing[:, feature].mean()
            lost_information = np.where(np.arange(width) == feature, drawn, drawn * explained)
            design_effects = np.maximum(design_effects, 1 / (1 - lost_information))
    if (design_effects == 1).all():
        return filled, design_effects
    return filled.map(functools.partial(_refilled, variables, draws)), design_effects
