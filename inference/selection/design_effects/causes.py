"""This module estimates design effects from unequal noise, levels' own slopes, and rows in order.

Each estimate has the shape (1 + P, K). Its first row pools the tasks, and the others are for each
task alone. No estimate is below 1.
"""

from typing import NamedTuple

import numpy as np
from scipy import fft, sparse

from ...data.random_effects import level_membership

# A cause starts to count at this z-score, and counts fully at one more.
MIN_Z_SCORE = 3.0
# A test of one task, or of one feature, needs this much more, as there are many such tests.
EXTRA_Z_SCORE = 0.75
# The levels of a declared random effect are expected to differ, so their test needs this much less.
_Z_SCORE_SPARED_FOR_LEVELS = 1.0
# Sample weights count fully as a cause once their squared coefficient of variation reaches this.
_FULL_WEIGHT_VARIATION = 0.1

# A feature that varies in under the first of these numbers of rows is left to ``tails``, whose
# permutation tests suit it better. From the second on, its unequal noise counts fully.
_ROWS_OF_RARE_FEATURE = (15, 30)

# The rows are sorted by a target if at most this proportion of its changes go the rarer way...
_MAX_REVERSED_PROPORTION = 0.05
# ...or if it changes at most this often, as the indicator of a class does.
_MAX_CHANGES_IF_SORTED = 4

# This keeps a sum of squares of zero from being divided by.
TINY = 1e-12


class Scores(NamedTuple):
    """These are the parts of the features' scores, Σ_n w_n x_n g_n, at some weights."""

    columns: np.ndarray  # x, less its regression on the features that have an effect, n×K
    # The scores g of the observations, n×P, and zero where one is missing. Each task's are scaled
    # so that their squares have the same weighted sum as the information.
    residuals: np.ndarray
    information: np.ndarray  # the variance of g under the model, n×P, with a mean of about 1
    sample_weights: np.ndarray  # w, (n,)
    score_weights: np.ndarray  # see ``Sample``

    def with_residuals(self, residuals: np.ndarray) -> "Scores":
        """Scale these residuals, and put them in."""
        w = self.sample_weights
        scale = np.sqrt(w @ self.information / (w @ residuals**2 + TINY))
        return self._replace(residuals=scale * residuals)

    def model_variances(self) -> np.ndarray:
        """Give the variance of each feature's score under the model, (1 + P, K)."""
        information = with_mean_of_tasks(self.information) * self.sample_weights[:, None]
        return information.T @ self.columns**2 + TINY


def with_mean_of_tasks(by_task: np.ndarray) -> np.ndarray:
    """Put the mean over the tasks, which are the last axis, before them."""
    return np.concatenate([by_task.mean(-1, keepdims=True), by_task], axis=-1)


def confidence(z_scores: np.ndarray, extra: float = 0.0) -> np.ndarray:
    """Turn z-scores, (1 + P, tests), into the proportion of each estimate that counts."""
    thresholds = np.full((len(z_scores), 1), MIN_Z_SCORE + extra)
    thresholds[1:] += EXTRA_Z_SCORE
    return (z_scores - thresholds).clip(0, 1)


def z_scores_of_products(products: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Test whether each column of products has a positive mean.

    ``variances`` are those of a product of independent factors. Rare values, which the products may
    happen to lack, make these larger than the products' own mean squares.
    """
    squares = np.maximum((products**2).sum(0), len(products) * variances)
    return products.sum(0) / np.sqrt(squares + TINY)


def z_scores_by_task(products: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Do the same for the mean over the tasks and for each task, (1 + P, 1)."""
    with_pooled = np.append(variances.mean() / len(variances), variances)
    return z_scores_of_products(with_mean_of_tasks(products), with_pooled)[:, None]


def discounted(estimates: np.ndarray, proportions: np.ndarray | float) -> np.ndarray:
    """Keep only these proportions of the estimates' excess over 1."""
    return 1 + proportions * (estimates - 1).clip(0)


def regress_out(columns: np.ndarray, predictors: np.ndarray) -> np.ndarray:
    """Subtract from the columns their least-squares regression on the predictors and a constant."""
    design = np.column_stack([predictors, np.ones(len(predictors), predictors.dtype)])
    return columns - design @ np.linalg.lstsq(design.T @ design, design.T @ columns)[0]


# --- Unequal noise, and sample weights ---


def _z_scores_of_unequal_noise(scores: Scores, squares: np.ndarray) -> np.ndarray:
    """Test whether g² exceeds its expectation where each column of ``squares`` is large.

    The result is (1 + P, columns). The variance of g² is taken to be constant, or else to grow with
    the information as it does for counts, whichever gives the lower z-score.
    """
    excess = with_mean_of_tasks(scores.residuals**2 - scores.information)
    information = with_mean_of_tasks(scores.information)
    excess_squares = (excess**2).sum(0)[:, None]
    weighted = scores.sample_weights[:, None] * (squares - squares.mean(0))
    if_constant = (weighted**2).mean(0)
    if_growing = (information**2 / ((information**2).sum(0) + TINY)).T @ weighted**2
    variances = excess_squares * np.maximum(if_constant, if_growing)
    return excess.T @ weighted / np.sqrt(variances + TINY)


def weight_confidence(score_weights: np.ndarray) -> float:
    """Give the proportion of an estimate that counts, without a test, because of the weights."""
    variation = score_weights.var() / score_weights.mean() ** 2
    return min(float(variation) / _FULL_WEIGHT_VARIATION, 1.0)


def from_unequal_noise(scores: Scores, n_varying_rows: np.ndarray) -> np.ndarray:
    """Give Σ_n w_n² x_n² g_n², over its value under the model.

    A feature is tested both by itself and together with the others, since one size often scales a
    row's features and its noise alike. ``n_varying_rows`` counts the rows in which each feature
    differs from its median.
    """
    squares = scores.columns**2
    row_factors = scores.sample_weights * scores.score_weights
    sandwich = (with_mean_of_tasks(scores.residuals**2) * row_factors[:, None]).T @ squares

    row_sizes = (squares / (squares.mean(0) + TINY)).mean(1, keepdims=True)
    z_scores = _z_scores_of_unequal_noise(scores, np.hstack([row_sizes, squares]))
    together = confidence(z_scores[:, :1])
    alone = confidence(z_scores[:, 1:], EXTRA_Z_SCORE)
    proportions = np.maximum(together, alone) * np.interp(
        n_varying_rows, _ROWS_OF_RARE_FEATURE, [0, 1]
    )
    proportions[0] = proportions[0].clip(weight_confidence(scores.score_weights))
    return discounted(sandwich / scores.model_variances(), proportions)


# --- Levels with slopes of their own ---


def _variance_within_levels(scores: Scores, membership: sparse.csr_array) -> np.ndarray:
    """Give the variance of g within levels, over that of independent scores of its size, (P,).

    The fitted effects take most of each level's mean out of g. What is left within the levels is
    then larger than the mean square of g suggests, by up to k/(k − 1) for levels of k rows.
    """
    w = scores.sample_weights[:, None]
    totals = membership @ (w * (scores.information > 0)) + TINY
    between = ((membership @ (w * scores.residuals)) ** 2 / totals).sum(0)
    information = w * scores.information
    expected = (membership @ (information * scores.score_weights[:, None]) / totals).sum(0)
    # One is added to both sums of squares, as both are zero if each level has one row.
    total = information.sum(0) + 1
    return ((total - between) / (total - expected).clip(1)).clip(1)


def from_levels(scores: Scores, codes: np.ndarray) -> np.ndarray:
    """Give Σ_levels (Σ_n w_n x_n g_n)², over its value under the model.

    Under the model it has the variance 2Σs², where a level has the share s of the information. Its
    cube root is nearly normal, as Wilson and Hilferty found for a χ².
    """
    membership = level_membership(codes, codes.max() + 1)
    n_levels = np.count_nonzero(membership.sum(1))
    by_row = scores.columns * scores.sample_weights[:, None]
    residuals = scores.residuals / np.sqrt(_variance_within_levels(scores, membership))
    sandwich = np.array([((membership * task @ by_row) ** 2).sum(0) for task in residuals.T])
    sandwich = with_mean_of_tasks(sandwich.T).T * n_levels / max(n_levels - 1, 1)
    estimates = sandwich / scores.model_variances()

    mean_information = scores.information.mean(1)
    by_level = sparse.csr_array(membership * mean_information) @ (by_row * scores.columns)
    variances = 2 * (by_level**2).sum(0) / (by_level.sum(0) ** 2 + TINY)
    products = scores.residuals.T @ scores.residuals
    n_independent_tasks = np.trace(products) ** 2 / ((products**2).sum() + TINY)
    z_scores = 3 * (np.cbrt(estimates) - 1) / np.sqrt(variances + TINY)
    z_scores[0] *= np.sqrt(n_independent_tasks)
    return discounted(estimates, confidence(z_scores, -_Z_SCORE_SPARED_FOR_LEVELS))


# --- Rows in time order, or in blocks ---


def _autocorrelations(series: np.ndarray, n_lags: int) -> np.ndarray:
    """Give each column's autocorrelations at the lags from 1 to ``n_lags``, (n_lags, columns)."""
    length = fft.next_fast_len(len(series) + n_lags, real=True)
    power = np.abs(fft.rfft(series, length, axis=0)) ** 2
    products = fft.irfft(power, length, axis=0)
    return products[1 : n_lags + 1] / (products[0] + TINY)


def sorting_columns(targets: np.ndarray) -> np.ndarray:
    """Give columns that span the smooth functions of any targets by which the rows are sorted.

    A feature that has an effect on such a target is autocorrelated through it, although the rows
    are independent.
    """
    columns = [np.zeros((len(targets), 0))]
    for target in targets.T:
        is_observed = ~np.isnan(target)
        steps = np.diff(target[is_observed])
        n_up, n_down = np.count_nonzero(steps > 0), np.count_nonzero(steps < 0)
        is_monotone = min(n_up, n_down) <= _MAX_REVERSED_PROPORTION * (n_up + n_down)
        if is_monotone or n_up + n_down <= _MAX_CHANGES_IF_SORTED:
            ranks = np.sort(target).searchsorted(target) / len(target) - 0.5
            powers = np.column_stack([target, ranks, ranks**2, ranks**3])
            columns.append(np.where(is_observed[:, None], powers, 0.0))
    return np.hstack(columns)


def from_order(scores: Scores, sorted_by: np.ndarray) -> np.ndarray:
    """Give 1 + 2Σ_k r_x(k) r_g(k), for the autocorrelations at lag k, while r_g is positive.

    ``sorted_by`` holds the ``sorting_columns``. A row that repeats the row before is left out,
    so that copies count as a sample weight does.
    """
    is_new = np.ones(len(sorted_by), bool)
    is_new[1:] = np.diff(scores.residuals, axis=0).any(1)
    residuals = scores.residuals[is_new] - scores.residuals[is_new].mean(0)
    is_observed = scores.information[is_new] > 0
    pair_rates = (is_observed[1:] & is_observed[:-1]).mean(0)
    variances = pair_rates * (residuals.var(0) / (is_observed.mean(0) + TINY)) ** 2
    proportions = confidence(z_scores_by_task(residuals[1:] * residuals[:-1], variances))
    if not proportions.any():
        return np.ones((len(proportions), scores.columns.shape[1]))

    n_lags = len(residuals) // 2
    of_residuals = with_mean_of_tasks(_autocorrelations(residuals, n_lags))
    of_residuals *= np.logical_and.accumulate(of_residuals > 0)
    n_lags = int(of_residuals.any(1).sum())
    columns = regress_out(scores.columns, sorted_by)
    of_columns = _autocorrelations((columns * scores.score_weights[:, None])[is_new], n_lags)
    return discounted(1 + 2 * of_residuals[:n_lags].T @ of_columns, proportions)
