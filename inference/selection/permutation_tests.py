"""This module tests features against the scores of the rows, as if the two were paired at random.

Let g_n be the score of row n, which for a Gaussian target is its scaled residual. A feature's
statistic is Σ_n x_n g_n, where g is the score of one task or a sum of the scores of several tasks.
One pass over the rows collects the statistics, and the histograms from which their tails follow.
"""

import functools
from typing import NamedTuple

import numpy as np
from scipy.special import betaln, chdtrc, log_ndtr, ndtri

from ...models._likelihoods.tasks import TaskLikelihoods
from ..data.batches import internal_batch
from ..data.preprocessing import Preprocessing
from ..data.problem import Problem
from ..data.rows import Chunk, Rows
from ..numerics.backend import add
from ..posterior.fit import Estimates, Fit
from .saddlepoint import Binned, calibrated_z_scores, effective_rows, z_scores
from .working_data import fitted_likelihoods, row_scores

# A feature is tested singly in at most this many tasks, those of its best z-scores.
_MAX_SINGLE_TASKS = 3
# Its leading tasks are the fewest that hold this proportion of its squared weights.
_LEADING_PROPORTION = 0.9
# By chance, the rows of a feature seldom include more outlying rows than this.
_MAX_OUTLIERS_MET = 3
# This keeps the logarithm of a tail, and a division by a length of zero, finite.
_TINY = 1e-300


class FeatureTests(NamedTuple):
    """These are the results for each feature. Its evidence is −ln p of its best test."""

    normal_evidence: np.ndarray  # if its statistics are normal
    permutation_evidence: np.ndarray  # if the rows are paired at random
    # This is ln of how many times too often chance alone passes a test that assumes a normal tail.
    log_inflation: np.ndarray


class _Combinations(NamedTuple):
    """These are sums of the tasks' scores, along which each feature is tested as well."""

    coefficients: np.ndarray  # of unit length, (combinations, features, P)
    n_tasks: np.ndarray  # in each sum, (combinations, features)

    @classmethod
    def along(cls, weights: np.ndarray) -> "_Combinations":
        """Sum the scores along each feature's weights, (features, P), in units of the noise.

        One sum is over all the tasks, and the other is over the feature's leading tasks.
        """
        squares = weights**2
        ascending = np.sort(squares)
        is_minor = ascending.cumsum(1) < (1 - _LEADING_PROPORTION) * squares.sum(1, keepdims=True)
        smallest_leading = np.where(is_minor, np.inf, ascending).min(1, keepdims=True)
        is_included = np.array([np.ones(weights.shape, bool), squares >= smallest_leading])

        coefficients = np.where(is_included, weights, 0)
        lengths = np.linalg.norm(coefficients, axis=2, keepdims=True)
        return cls(coefficients / (lengths + _TINY), n_tasks=is_included.sum(2))

    def log_multiplicities(self) -> np.ndarray:
        """Give ln of the number of ways to choose as many tasks as each sum has."""
        n_all = self.coefficients.shape[2]
        return -np.log(n_all + 1) - betaln(self.n_tasks + 1, n_all - self.n_tasks + 1)


class _RowSums(NamedTuple):
    """This is what a pass over the rows collects. The counts have the bins on their last axis."""

    feature_counts: np.ndarray  # (features, bins)
    task_counts: np.ndarray  # of the scores, (P, bins)
    task_statistics: np.ndarray  # Σ_n x_n g_n, (features, P)
    combination_counts: np.ndarray  # (combinations, features, bins)
    combination_statistics: np.ndarray  # (combinations, features)


def _sum_rows(
    preprocessing: Preprocessing,
    estimates: Estimates,
    likelihoods: TaskLikelihoods,
    weights: np.ndarray,
    features: np.ndarray,
    coefficients: np.ndarray,
    chunk: Chunk,
) -> _RowSums:
    """Collect one chunk's sums for these features, with the scores taken at these weights."""
    batch = internal_batch(preprocessing, chunk)
    fits = np.asarray(batch.predictor(*np.hsplit(weights, [batch.features.shape[1]])))
    with np.errstate(invalid="ignore"):  # The NaN of a missing value is masked.
        scores = row_scores(batch, fits, estimates, likelihoods).score
    scores = scores * np.sqrt(np.diag(estimates.noise))
    centred = chunk.features[:, features] - preprocessing.x_mean[features]

    x = Binned.of(centred / preprocessing.feature_model.std[features], chunk.sample_weights)
    g = Binned.of(scores, chunk.sample_weights)
    combined = [Binned.of(scores @ of_sum.T, chunk.sample_weights) for of_sum in coefficients]
    weighted_x = x.values.T * chunk.sample_weights
    return _RowSums(
        feature_counts=x.counts,
        task_counts=g.counts,
        task_statistics=weighted_x @ g.values,
        combination_counts=np.array([of_sum.counts for of_sum in combined]),
        combination_statistics=np.array(
            [np.vecdot(weighted_x, of_sum.values.T) for of_sum in combined]
        ),
    )


def _without_offsets(chunk: Chunk) -> Chunk:
    return chunk._replace(offsets=None)


def _rows_without_excluded_fits(problem: Problem) -> Rows[Chunk]:
    """Give the rows, without the offsets that hold the fit of any features that were screened out.

    That fit shrinks every extreme value except those that a tested feature has taken, which would
    then seem to be the most extreme of all.
    """
    rows = problem.source.rows
    assert rows is not None
    return rows if problem.excluded is None else rows.map(_without_offsets)


def _evidence(
    sums: _RowSums, combinations: _Combinations, z_by_task: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Give −ln p of each feature's best test, under the normal tail and under random pairing.

    A sum over k tasks follows the fit's weights, which follow the data. So its z² is judged as a χ²
    with k degrees of freedom, which it cannot exceed, and its p allows for the choice of the k
    tasks. Like the choice of a single task, the choice of k is one among P, and is not counted.
    """
    best_tasks = np.argsort(-np.abs(z_by_task).T, axis=0)[:_MAX_SINGLE_TASKS]
    single_z = np.take_along_axis(z_by_task.T, best_tasks, axis=0)
    combined_z = z_scores(sums.combination_statistics, sums.feature_counts, sums.combination_counts)

    # Each of these arrays has a row for each test, and a column for each feature.
    z = np.concatenate([single_z, combined_z])
    score_counts = np.concatenate([sums.task_counts[best_tasks], sums.combination_counts])
    dof = np.concatenate([np.ones(single_z.shape), combinations.n_tasks])
    log_choices = np.concatenate([np.zeros(single_z.shape), combinations.log_multiplicities()])
    calibrated_z = calibrated_z_scores(z, sums.feature_counts, score_counts)

    def best_evidence(z: np.ndarray) -> np.ndarray:
        return -(np.log(chdtrc(dof, z**2) + _TINY) + log_choices).min(0)

    return best_evidence(z), best_evidence(calibrated_z)


def _log_inflation(sums: _RowSums, tasks: np.ndarray, level: float) -> np.ndarray:
    """Compare the two tails where a normal statistic would just pass a test at this level.

    The result is ln of the largest ratio of the tails, on either side, (features,). It is taken in
    the ``tasks``, which have a column for each feature, and in the sum over all tasks.

    That sum shows rows that are outlying in many tasks at once. But it would also show the rows of
    a true effect, so it counts less for a feature of more rows than outliers could account for.
    """
    critical_z = -ndtri(level / 2)
    both_sides = np.reshape([-critical_z, critical_z], (2, 1, 1))
    score_counts = np.concatenate([sums.task_counts[tasks], sums.combination_counts[:1]])
    calibrated_z = calibrated_z_scores(both_sides, sums.feature_counts, score_counts)
    log_ratios = log_ndtr(-np.abs(calibrated_z).min(0)) - log_ndtr(-critical_z)
    log_ratios[-1] *= np.minimum(_MAX_OUTLIERS_MET / effective_rows(sums.feature_counts), 1)
    return log_ratios.max(0)


def permutation_tests(
    problem: Problem, fit: Fit, features: np.ndarray, kept_shares: np.ndarray, level: float
) -> FeatureTests:
    """Test these features, with the scores taken at a share of each feature's weights, (D,).

    The inflation is that of a test at ``level``. A feature's strongest tasks, in which it is
    measured, are those of its best z-score and of its largest weight.
    """
    preprocessing = fit.preprocessing
    weights = fit.standardized.T[features] / np.sqrt(np.diag(fit.estimates.noise))
    combinations = _Combinations.along(weights)
    share_of_column = np.append(kept_shares[preprocessing.column_order], 1)  # The last is μ.
    sum_rows = functools.partial(
        _sum_rows,
        preprocessing,
        fit.estimates,
        fitted_likelihoods(problem, fit),
        share_of_column * fit.weights.mean,
        features,
        combinations.coefficients,
    )
    sums = _rows_without_excluded_fits(problem).reduce(sum_rows, add)

    z_by_task = z_scores(sums.task_statistics, sums.feature_counts[:, None], sums.task_counts)
    normal_evidence, permutation_evidence = _evidence(sums, combinations, z_by_task)
    strongest_tasks = np.abs([z_by_task, weights]).argmax(2)
    log_inflation = _log_inflation(sums, strongest_tasks, level)
    return FeatureTests(normal_evidence, permutation_evidence, log_inflation)
