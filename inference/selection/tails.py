"""This module checks whether a rare feature's evidence survives a target with extreme values.

A feature that is not zero in only a few rows can meet one or two extreme values by chance. Let g_n
be the score of the observation in row n, which for a Gaussian target is its scaled residual. The
feature's score statistic Σ_n x_n g_n is compared with the distribution that it would have if each
g_n were drawn from their empirical distribution. A saddlepoint approximation gives that tail.

Both x and g are reduced to histograms, which can be summed over chunks of rows.
"""

import functools
from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr, logsumexp

from ...models._likelihoods.tasks import TaskLikelihoods
from ..data.batches import internal_batch
from ..data.preprocessing import Preprocessing
from ..data.problem import Problem
from ..data.rows import Chunk
from ..data.terms import Interactions, RandomEffect
from ..numerics.backend import add
from ..posterior.fit import Estimates, Fit
from .working_data import fitted_likelihoods, observation_scores

# The bins have this width in asinh of a standardised value, so they widen in the tails.
_BIN_WIDTH = 0.15
# This many bins, centred on zero, reach about 80,000 standard deviations to each side.
_N_BINS = 161
# The saddlepoint is sought at these multiples of a normal's. Heavy tails only make it smaller.
_RELATIVE_TILTS = np.geomspace(0.003, 1, 40)

# A feature is rare if it has a value this many standard deviations beyond a normal sample's range.
_RARE_FEATURE_MARGIN = 1.0
# A task has extreme values if it has a score this many standard deviations beyond that range.
_EXTREME_SCORE_MARGIN = 0.5

# A feature's tail probability is computed in at most this many tasks, those of its best z-scores.
_MAX_TASKS_TESTED = 5
# A group whose correction is above this is confirmed: it is not corrected at all.
_MIN_CONFIRMED_CORRECTION = 0.95
# Each test of the unconfirmed groups takes a pass over the rows, so there are at most this many.
_MAX_PASSES = 4

# This keeps a division by a variance of zero finite.
_TINY = 1e-300


def _is_beyond_normal_range(
    distance: np.ndarray, variance: np.ndarray, n_rows: float, margin: float
) -> np.ndarray:
    """Tell whether a value this far from its mean is beyond a normal sample's, by a margin.

    The largest of N standard normal values is about √(2 ln N).
    """
    return distance**2 > (np.sqrt(2 * np.log(n_rows)) + margin) ** 2 * variance


class Histograms(NamedTuple):
    """These are the histograms of some columns, (columns, bins)."""

    counts: np.ndarray  # of the rows in each bin
    sums: np.ndarray  # of their values

    @classmethod
    def of(cls, values: np.ndarray, sample_weights: np.ndarray) -> "Histograms":
        """Bin each column of some standardised values."""
        n_columns = values.shape[1]
        bins = np.rint(np.arcsinh(values) / _BIN_WIDTH) + _N_BINS // 2
        bins = bins.clip(0, _N_BINS - 1).astype(int)
        flat_bins = (bins + _N_BINS * np.arange(n_columns)).ravel()

        def totals(addends: np.ndarray) -> np.ndarray:
            flat_totals = np.bincount(flat_bins, addends.ravel(), minlength=n_columns * _N_BINS)
            return flat_totals.reshape(n_columns, _N_BINS)

        row_weights = np.broadcast_to(sample_weights[:, None], values.shape)
        return cls(counts=totals(row_weights), sums=totals(row_weights * values))

    def distribution(self, column: int) -> "Distribution":
        """Give one column's empirical distribution, with each bin at the mean of its values."""
        is_occupied = self.counts[column] > 0
        counts = self.counts[column, is_occupied]
        sums = self.sums[column, is_occupied]
        return Distribution(values=sums / counts - sums.sum() / counts.sum(), counts=counts)


class Distribution(NamedTuple):
    """This is a discrete distribution with a mean of zero."""

    values: np.ndarray
    counts: np.ndarray  # of the rows that have each value

    @property
    def variance(self) -> float:
        return np.average(self.values**2, weights=self.counts)


def log_tail_probability(statistic: float, feature: Distribution, scores: Distribution) -> float:
    """Give ln of the probability that Σ_n x_n g_n lies beyond this statistic, on its side of zero.

    The x_n are fixed, and the g_n are drawn independently. The result is the tail of a normal at

        z²/2 = max_t (t·statistic − K(t)),

    where K is the cumulant generating function of the sum.
    """
    variance = feature.counts @ feature.values**2 * scores.variance
    tilts = _RELATIVE_TILTS * statistic / (variance + _TINY)
    log_probabilities = np.log(scores.counts / scores.counts.sum())
    exponents = tilts[:, None, None] * feature.values[:, None] * scores.values
    cumulants = logsumexp(exponents + log_probabilities, -1) @ feature.counts
    half_z_squared = (tilts * statistic - cumulants).max(initial=0)
    return log_ndtr(-np.sqrt(2 * half_z_squared))


class _RowSums(NamedTuple):
    """This is what a pass over the rows collects, for the features that are being tested."""

    statistics: np.ndarray  # Σ_n x_n g_n, (features, P)
    feature_histograms: Histograms
    score_histograms: Histograms


def _sum_rows(
    preprocessing: Preprocessing,
    estimates: Estimates,
    likelihoods: TaskLikelihoods,
    features: np.ndarray,
    weights: np.ndarray,
    chunk: Chunk,
) -> _RowSums:
    """Collect one chunk's sums for these features, with the scores taken at these weights."""
    batch = internal_batch(preprocessing, chunk)
    fits = batch.predictor(*np.hsplit(weights, [batch.features.shape[1]]))
    with np.errstate(invalid="ignore"):  # The NaN of a missing value is masked.
        scores = observation_scores(
            np.asarray(batch.targets), np.asarray(fits), estimates, likelihoods
        ).score
    g = scores * np.sqrt(np.diag(estimates.noise))
    centred = chunk.features[:, features] - preprocessing.x_mean[features]
    x = centred / preprocessing.feature_model.std[features]
    return _RowSums(
        statistics=x.T * chunk.sample_weights @ g,
        feature_histograms=Histograms.of(x, chunk.sample_weights),
        score_histograms=Histograms.of(g, chunk.sample_weights),
    )


class _Tests(NamedTuple):
    """These are the results for each feature that was tested."""

    is_suspect: np.ndarray  # whether its evidence comes from a task with extreme values
    expected_matches: np.ndarray  # how many weights would match its best statistic by chance


def _test_features(sums: _RowSums, leading_tasks: np.ndarray, n_weights: int) -> _Tests | None:
    """Test each feature's score statistics, or give None if no feature is suspect.

    A feature is suspect if a task with extreme values has its best z-score, or is its leading task,
    the one in which the fit gives it the largest weight.
    """
    n_features, n_tasks = sums.statistics.shape
    n_rows = sums.score_histograms.counts[0].sum()
    scores_by_task = [sums.score_histograms.distribution(task) for task in range(n_tasks)]
    variances = np.array([scores.variance for scores in scores_by_task])
    largest = np.array([np.abs(scores.values).max() for scores in scores_by_task])
    has_extremes = _is_beyond_normal_range(largest, variances, n_rows, _EXTREME_SCORE_MARGIN)

    strengths = np.abs(sums.statistics) / np.sqrt(variances + _TINY)
    best_tasks = np.argsort(-strengths)[:, :_MAX_TASKS_TESTED]
    is_suspect = has_extremes[best_tasks[:, 0]] | has_extremes[leading_tasks]
    if not is_suspect.any():
        return None

    log_tails = np.zeros(n_features)
    for j in range(n_features):
        feature = sums.feature_histograms.distribution(j)
        log_tails[j] = min(
            log_tail_probability(sums.statistics[j, task], feature, scores_by_task[task])
            for task in best_tasks[j]
        )
    two_sided = 2 * np.exp(log_tails)
    return _Tests(is_suspect, expected_matches=n_weights * two_sided)


def _groups_with_rare_features(problem: Problem, preprocessing: Preprocessing) -> np.ndarray:
    """List the groups that have a rare feature, apart from interactions and random effects."""
    group_of_feature = preprocessing.group_of_feature
    columns = problem.source.summary.columns.take(slice(len(group_of_feature)))
    distance = np.maximum(columns.high - columns.mean, columns.mean - columns.low)
    n_rows = columns.total[0]
    is_rare = _is_beyond_normal_range(distance, columns.variance, n_rows, _RARE_FEATURE_MARGIN)
    is_shrunk = (preprocessing.x_factor > 0) & (group_of_feature >= 0)
    is_dense_term = preprocessing.encoding.made_by(Interactions, RandomEffect)
    return np.unique(group_of_feature[is_rare & is_shrunk & ~is_dense_term])


def _pass_over_rows(
    problem: Problem, fit: Fit, features: np.ndarray, omitted_groups: np.ndarray
) -> _RowSums:
    """Collect the sums for these features, at the fit without the weights of some groups."""
    preprocessing = fit.preprocessing
    group_of_column = preprocessing.group_of_feature[preprocessing.column_order]
    is_omitted = np.append(np.isin(group_of_column, omitted_groups), False)  # The last is μ.
    weights = np.where(is_omitted, 0, fit.weights.mean)
    likelihoods = fitted_likelihoods(problem, fit)
    sum_rows = functools.partial(
        _sum_rows, preprocessing, fit.estimates, likelihoods, features, weights
    )
    assert problem.source.rows is not None
    return problem.source.rows.reduce(sum_rows, add)


def tail_corrections(problem: Problem, fit: Fit, is_candidate: np.ndarray) -> np.ndarray:
    """Give the factor by which to multiply the probability of each feature's effect, (D,).

    If q weights would match the best statistic of a suspect group by chance, its factor is
    1/(1 + q). Only groups with a feature that ``is_candidate`` marks are tested.

    The scores are taken at the fit without the groups that have a rare feature, so that they still
    hold the extreme values. A group that is confirmed is put back, and the others are tested again.
    """
    preprocessing = fit.preprocessing
    group_of_feature = preprocessing.group_of_feature
    if problem.source.rows is None:
        return np.ones(len(group_of_feature))
    omitted_groups = _groups_with_rare_features(problem, preprocessing)
    unconfirmed = np.intersect1d(omitted_groups, group_of_feature[is_candidate])
    leading_tasks = (fit.standardized**2 / np.diag(fit.estimates.noise)[:, None]).argmax(0)
    # The covariates have the group −1, and so get the last entry, which stays 1.
    corrections = np.ones(len(preprocessing.group_names) + 1)

    for _ in range(_MAX_PASSES):
        if not len(unconfirmed):
            break
        is_tested = np.isin(group_of_feature, unconfirmed) & (preprocessing.x_factor > 0)
        features = np.flatnonzero(is_tested)
        sums = _pass_over_rows(problem, fit, features, omitted_groups)
        tests = _test_features(sums, leading_tasks[features], n_weights=fit.estimates.lfsr.size)
        corrections[unconfirmed] = 1
        if tests is None:
            break

        best_by_group = np.zeros(len(corrections))
        np.maximum.at(best_by_group, group_of_feature[features], 1 / (1 + tests.expected_matches))
        suspect_groups = group_of_feature[features[tests.is_suspect]]
        corrections[suspect_groups] = best_by_group[suspect_groups]

        confirmed = unconfirmed[best_by_group[unconfirmed] > _MIN_CONFIRMED_CORRECTION]
        if not len(confirmed):
            break
        corrections[confirmed] = 1
        omitted_groups = np.setdiff1d(omitted_groups, confirmed)
        unconfirmed = np.setdiff1d(unconfirmed, confirmed)
    return corrections[group_of_feature]
