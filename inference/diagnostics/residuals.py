"""This module tests a fit's residuals for curves, unequal noise, skew and excess zeros.

Here an observation's *residual* is its score, the derivative of its log-likelihood in its fitted
value, so that every likelihood has residuals. The tests use a sample of the rows. Each that finds
something gives a notice, which says what was seen and what to do.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from ...models.likelihoods import ZeroInflated
from ..checks import each_of, listed
from ..data.copies import count_chunk
from ..data.encoding import smooth_features
from ..data.excess_zeros import has_excess_zeros
from ..data.problem import Problem
from ..data.rows import Chunk, Rows, sample_rows
from ..posterior.fit import Fit
from ..posterior.mixtures import shared_noise_variance
from ..selection.design_effects.estimate import DesignEffects
from ..selection.working_data import fitted_likelihoods, fitted_values, observation_scores
from ..status import WarningNotice

# Each of the three tests has this significance level, over all features and tasks together.
_SIGNIFICANCE_LEVEL = 0.01
# The tests rely on the normal approximation, and so need at least this many rows.
_MIN_ROWS = 20

# To keep the tests cheap, the sample holds about this many values...
_N_SAMPLED_VALUES = 200_000
# ...where a target counts as this many features, because its residual takes more work.
_COST_OF_TARGET = 10
# But the sample has at least this many rows, if the data have them...
_MIN_SAMPLED_ROWS = 200
# ...and at most this many.
_MAX_SAMPLED_ROWS = 2000

# Standardised values are clipped at this size, so that a few outliers cannot decide a test.
_MAX_STANDARDIZED_VALUE = 3.0
# With many rows, even a harmless departure is significant. So a skewness must also exceed this.
_MIN_SKEWNESS = 0.5
# A curve is also a warning if it explains more than this proportion of a task's residual variance.
_MIN_EXPLAINED_TO_WARN = 0.2

# Sample weights are frequencies if their mean exceeds 1 by more than this.
_ROUNDING = 1e-6
# Excess zeros are sought among about this many counts at most.
_MAX_TESTED_COUNTS = 10_000
# This is added to a variance, so that standardising a constant gives zero.
_TINY_VARIANCE = 1e-20
# This is added to a sum of squares of standardised values, which is zero for a constant.
_TINY_SUM_OF_SQUARES = 1e-6


# --- The sample of residuals ---


class ResidualSample(NamedTuple):
    """This holds some rows. Every column is standardised, and is zero where a target is missing."""

    features: np.ndarray  # the user's own, without the columns of any terms; clipped
    residuals: np.ndarray  # n×P
    fitted_values: np.ndarray  # n×P
    is_observed: np.ndarray  # n×P
    # The variance that the fit gives each residual of a label, n×P. Other tasks have zero.
    min_variances: np.ndarray
    design_effect: float = 1.0  # by which dependent rows multiply the variance of a sum

    def critical_z(self, n_tests: int) -> float:
        """Give the size that a z-score must exceed, with Bonferroni's correction for n tests."""
        return -ndtri(_SIGNIFICANCE_LEVEL / 2 / max(n_tests, 1)) * self.design_effect**0.5


def _standardize(values: np.ndarray, is_observed: np.ndarray) -> np.ndarray:
    """Give each column's observed values a mean of 0 and a variance of 1, and the others zero."""
    counts = is_observed.sum(0).clip(1)
    means = (values * is_observed).sum(0) / counts
    centred = np.where(is_observed, values - means, 0)
    return centred / np.sqrt((centred**2).sum(0) / counts + _TINY_VARIANCE)


def _clipped_features(problem: Problem, fit: Fit, rows: Chunk) -> np.ndarray:
    """Standardise and clip the user's own features, in single precision. A constant gives zero."""
    feature_model = problem.source.feature_model
    users_features = slice(fit.preprocessing.encoding.n_user_features)
    std = np.where(feature_model.std > 0, feature_model.std, np.inf)
    z = (rows.features[:, users_features] - feature_model.mean[users_features]).astype(np.float32)
    z *= 1 / std[users_features].astype(np.float32)
    return z.clip(-_MAX_STANDARDIZED_VALUE, _MAX_STANDARDIZED_VALUE, out=z)


def _residuals_of(problem: Problem, fit: Fit, rows: Chunk) -> ResidualSample:
    """Compute the residuals of these rows."""
    fitted = fitted_values(fit, rows)
    targets = fit.preprocessing.internal_targets(rows.targets)
    is_observed = ~np.isnan(targets)
    likelihoods = fitted_likelihoods(problem, fit)
    with np.errstate(invalid="ignore"):  # the NaN of a missing target is masked
        scores, information = observation_scores(targets, fitted, fit.estimates, likelihoods)
    score_variances = (scores**2).sum(0) / is_observed.sum(0).clip(1) + _TINY_VARIANCE
    return ResidualSample(
        features=_clipped_features(problem, fit, rows),
        residuals=_standardize(scores, is_observed),
        fitted_values=_standardize(fitted, is_observed),
        is_observed=is_observed,
        min_variances=np.where(likelihoods.is_label, information / score_variances, 0.0),
    )


def _sample_size(problem: Problem) -> int:
    """Give the number of rows to test."""
    cost_per_row = len(problem.preprocessing.x_mean) + _COST_OF_TARGET * problem.n_tasks
    return int(np.clip(_N_SAMPLED_VALUES // cost_per_row, _MIN_SAMPLED_ROWS, _MAX_SAMPLED_ROWS))


def _sample_observations(rows: Rows[Chunk], in_memory: Chunk | None, n_wanted: int) -> Chunk:
    """Sample rows that are one observation each, as the tests assume.

    ``in_memory`` holds all the rows, if they are in memory.
    """
    sample = sample_rows(rows, in_memory, n_wanted)
    if in_memory is None:
        # Rows that are not in memory still have copies to merge.
        sample = count_chunk(sample)[0]
        mean_weight = sample.sample_weights.mean()
    else:
        mean_weight = in_memory.sample_weights.mean()
    if mean_weight <= 1 + _ROUNDING:
        return sample

    # The weights are frequencies. Take evenly spaced rows of the table that they stand for.
    cumulative_weights = sample.sample_weights.cumsum()
    n_observations = cumulative_weights[-1]
    spacing = max(n_observations / n_wanted, 1)
    positions = np.arange(0.5, n_observations, spacing)
    return sample.take(cumulative_weights.searchsorted(positions))


# --- Score tests ---


def _z_scores(
    columns: np.ndarray, residuals: np.ndarray, min_variances: np.ndarray | None = None
) -> np.ndarray:
    """Test whether each column x predicts each task's residuals g, (columns, tasks).

    The z-score is Σxg over the larger of two standard errors: that for equal noise, and the
    sandwich estimate. The sandwich uses g less its regression bx on the column, or else a strong
    effect would count as noise:

        Σ x²(g − bx)² = Σ x²g² − b(2Σ x³g − bΣ x⁴)

    Both are too small for a rare label, whose variance comes mostly from rows that could have had
    the label and did not. So the residuals count as having at least their ``min_variances``.
    """
    g = residuals.astype(columns.dtype)
    x_squared = columns**2
    sum_xg = columns.T @ g
    sum_x2 = x_squared.sum(0)[:, None]
    sum_x3g = (x_squared * columns).T @ g
    sum_x4 = (x_squared**2).sum(0)[:, None]
    b = sum_xg / (sum_x2 + _TINY_SUM_OF_SQUARES)

    sandwich_variance = x_squared.T @ g**2 - b * (2 * sum_x3g - b * sum_x4)
    equal_noise_variance = sum_x2 * (g**2).mean(0)
    variance = np.maximum(sandwich_variance, equal_noise_variance)
    if min_variances is not None:
        variance = np.maximum(variance, x_squared.T @ min_variances.astype(columns.dtype))
    return sum_xg / np.sqrt(variance + _TINY_SUM_OF_SQUARES)


def _centred(columns: np.ndarray) -> np.ndarray:
    return columns - columns.mean(0)


def _regress_out(columns: np.ndarray, predictors: np.ndarray) -> np.ndarray:
    """Subtract from each column its regression on the matching column of ``predictors``."""
    sums_of_squares = (predictors * predictors).sum(0) + _TINY_SUM_OF_SQUARES
    coefficients = (columns * predictors).sum(0) / sums_of_squares
    return columns - predictors * coefficients


class CurvatureScores(NamedTuple):
    """This says how clearly each feature has a curved effect."""

    scores: np.ndarray  # its largest z-score over the critical value, so that over 1 is significant
    tasks: np.ndarray  # the task that has this z-score


def curvature_scores(sample: ResidualSample) -> CurvatureScores:
    """Test whether the square or the cube of each feature predicts the residuals of any task."""
    # These are the feature's orthogonal polynomials.
    linear = _centred(sample.features)
    quadratic = _regress_out(_centred(linear * linear), linear)
    cubic = _regress_out(_regress_out(_centred(linear * quadratic), linear), quadratic)

    quadratic_z = np.abs(_z_scores(quadratic, sample.residuals, sample.min_variances))
    cubic_z = np.abs(_z_scores(cubic, sample.residuals, sample.min_variances))
    z = np.maximum(quadratic_z, cubic_z)
    critical_z = sample.critical_z(quadratic_z.size + cubic_z.size)
    return CurvatureScores(scores=z.max(1, initial=0) / critical_z, tasks=z.argmax(1))


# --- The tests, and their notices ---


def _explained_by_cubic(sample: ResidualSample, feature: int, task: int) -> float:
    """Give the proportion of a task's residual variance that a cubic in one feature explains."""
    is_observed = sample.is_observed[:, task]
    powers = np.vander(sample.features[is_observed, feature], 4)
    coefficients = np.linalg.lstsq(powers, sample.residuals[is_observed, task])[0]
    return float(np.var(powers @ coefficients))


def _curve_notices(fit: Fit, sample: ResidualSample) -> list[str]:
    """Report the features whose effects are curved, but are fitted as straight lines."""
    preprocessing = fit.preprocessing
    encoding = preprocessing.encoding
    scores, clearest_tasks = curvature_scores(sample)

    # A category's indicators can seem curved once missing values have been imputed.
    is_category = np.array([bool(levels) for levels in encoding.levels])
    is_indicator = is_category[encoding.column_of_feature[: len(scores)]]
    scores[is_indicator] = 0
    scores[smooth_features(fit.model, encoding)] = 0  # The fit has weighed their curves itself.
    n_curved = np.count_nonzero(scores > 1)
    if not n_curved:
        return []

    curved_features = np.argsort(-scores)[:n_curved]
    clearest_feature = curved_features[0]
    task = clearest_tasks[clearest_feature]
    target = preprocessing.fitted[task]
    notice = (
        f"The effect of {listed(encoding.features[j] for j in curved_features)} is curved, most "
        f"clearly on the target {encoding.tasks[target]!r}, but this fit gives it a straight line. "
        "To fit curves, use smooth=True (--smooth on the command line)."
    )
    is_strong = _explained_by_cubic(sample, clearest_feature, task) > _MIN_EXPLAINED_TO_WARN
    return [WarningNotice(notice) if is_strong else notice]


def _unequal_noise_notices(fit: Fit, sample: ResidualSample, is_gaussian: np.ndarray) -> list[str]:
    """Report the Gaussian tasks whose residuals change in size with a feature or with their fit."""
    encoding = fit.preprocessing.encoding
    is_observed = sample.is_observed[:, is_gaussian]
    sizes = np.abs(sample.residuals[:, is_gaussian]).clip(max=_MAX_STANDARDIZED_VALUE)
    sizes = _standardize(sizes, is_observed)
    z_by_feature = _z_scores(_centred(sample.features), sizes)

    # Each task is tested against its own fitted values, again with the larger of two variances.
    fitted = sample.fitted_values[:, is_gaussian]
    products = fitted.clip(-_MAX_STANDARDIZED_VALUE, _MAX_STANDARDIZED_VALUE) * sizes
    variances = np.maximum((products**2).sum(0), is_observed.sum(0))
    z_by_fit = products.sum(0) / np.sqrt(variances + 1)

    z = np.vstack([z_by_feature, z_by_fit])
    is_unequal = np.abs(z).max(0) > sample.critical_z(z.size)
    if not is_unequal.any():
        return []

    names = np.array(encoding.tasks, object)[fit.preprocessing.fitted[is_gaussian]]
    predictor, task = np.unravel_index(np.abs(z).argmax(), z.shape)
    is_feature = predictor < len(z_by_feature)
    cause = repr(encoding.features[predictor]) if is_feature else "its fitted value"
    trend = "grows" if z[predictor, task] > 0 else "falls"
    return [
        f"The noise of {listed(names[is_unequal])} is unequal from row to row: for "
        f"{names[task]!r}, it {trend} with {cause}. Prediction intervals are therefore too narrow "
        "for the noisier rows. If the target is positive, give it the likelihood lognormal. "
        "Otherwise, fit the noisier rows separately."
    ]


def _skew_notices(fit: Fit, sample: ResidualSample, is_gaussian: np.ndarray) -> list[str]:
    """Report the Gaussian tasks whose residuals are skewed."""
    counts = sample.is_observed.sum(0).clip(1)
    skewness = np.abs((sample.residuals**2 * sample.residuals).sum(0) / counts)
    # A sample skewness has the variance 6/n. Its tails are longer than a normal's, and the inverse
    # hyperbolic sine draws them in.
    z = 2 * np.arcsinh(skewness / 2) * np.sqrt(counts / 6)
    is_skewed = (
        is_gaussian & (skewness > _MIN_SKEWNESS) & (z > sample.critical_z(is_gaussian.sum()))
    )
    if not is_skewed.any():
        return []

    preprocessing = fit.preprocessing
    names = [preprocessing.encoding.tasks[target] for target in preprocessing.fitted[is_skewed]]
    return [
        f"The errors of this fit for {listed(names)} are skewed: most of the large ones lie on one "
        "side. Prediction intervals are symmetric, and so are too short on that side. Use the "
        "likelihood lognormal for a positive amount, or negative_binomial for a count, or else "
        "transform the target."
    ]


def _excess_zero_notices(fit: Fit, rows: Chunk) -> list[str]:
    """Report the counts that have more zeros than their likelihood can give."""
    preprocessing = fit.preprocessing
    likelihoods = preprocessing.likelihoods.take(preprocessing.fitted)
    is_inflated = np.array([isinstance(each, ZeroInflated) for each in likelihoods.by_task])
    tasks = np.flatnonzero(likelihoods.is_count & ~is_inflated)
    if not len(tasks):
        return []
    rows = rows.take(slice(None, None, 1 + len(rows.targets) * len(tasks) // _MAX_TESTED_COUNTS))
    log_means = fitted_values(fit, rows) + shared_noise_variance(fit)[preprocessing.fitted] / 2
    targets = preprocessing.fitted[tasks]
    names = np.array(preprocessing.encoding.tasks)[targets][
        has_excess_zeros(rows.targets[:, targets], log_means[:, tasks])
    ]
    if not len(names):
        return []
    return [
        f"{each_of('target', names.tolist())} has far more zeros than its likelihood expects, so "
        "its prediction intervals are wrong. Give it the likelihood zero_inflated."
    ]


def check_residuals(problem: Problem, fit: Fit, design_effects: DesignEffects) -> list[str]:
    """Run the tests, and give notices that say what the model lacks and what to do.

    Dependent rows divide the evidence of each test. Unequal noise divides that for curves too.
    """
    source = problem.source
    if source.rows is None or source.summary.n_rows < _MIN_ROWS:
        return []
    rows = _sample_observations(source.rows.cheap_subset(), source.whole, _sample_size(problem))
    sample = _residuals_of(problem, fit, rows)._replace(
        design_effect=design_effects.from_dependence
    )

    for_curves = max(sample.design_effect, design_effects.typical)
    notices = _curve_notices(fit, sample._replace(design_effect=for_curves))
    notices += _excess_zero_notices(fit, rows)
    is_gaussian = problem.hierarchy.likelihoods.is_conjugate
    if is_gaussian.any():
        notices += _unequal_noise_notices(fit, sample, is_gaussian)
        notices += _skew_notices(fit, sample, is_gaussian)
    return notices
