"""Whether a rare feature's evidence survives a target with extreme values.

A feature with few carriers can sit on one or two of them by chance. Its score Σ_n x_n g_n is
therefore referred to the saddlepoint tail that it has if the residuals g_n are drawn from their own
distribution. Both x and g are binned, so that they can be summed over the rows.
"""

import functools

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
from .working_data import fitted_likelihoods, slopes

_BIN_WIDTH, _BINS = 0.15, 161
"""Of asinh of a standardised value."""

_TILTS = np.geomspace(0.003, 1, 40)
"""The saddlepoint is sought at these multiples of a normal's."""

_MOST_TASKS, _MOST_PASSES, _CONFIRMED = 5, 4, 0.95


def _is_far(reach: np.ndarray, variance: np.ndarray, n_rows: float, margin: float) -> np.ndarray:
    """Whether a value this far from its mean is beyond those of a normal sample, by a margin."""
    return reach**2 > (np.sqrt(2 * np.log(n_rows)) + margin) ** 2 * variance


def _histograms(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The rows in each bin of each column, and the sum of their values: (2, columns, bins)."""
    bins = (np.rint(np.arcsinh(values) / _BIN_WIDTH) + _BINS // 2).clip(0, _BINS - 1).astype(int)
    bins, size = (bins + _BINS * np.arange(values.shape[1])).ravel(), _BINS * values.shape[1]
    sums = [np.bincount(bins, (counts[:, None] * values**k).ravel(), size) for k in (0, 1)]
    return np.reshape(sums, (2, -1, _BINS))


def _centred(histogram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    counts, sums = histogram[:, histogram[0] > 0]
    return counts, sums / counts - sums.sum() / counts.sum()


def _log_tail(score: float, feature: np.ndarray, task: np.ndarray) -> float:
    """That of a normal with z²/2 = max_t (t·score − K(t)), where K is its cumulant function."""
    (n_x, x), (n_g, g) = _centred(feature), _centred(task)
    tilts = _TILTS * score / (n_x @ x**2 * np.average(g**2, weights=n_g) + 1e-300)
    cumulants = logsumexp(tilts[:, None, None] * x[:, None] * g + np.log(n_g / n_g.sum()), -1) @ n_x
    return log_ndtr(-np.sqrt(2 * (tilts * score - cumulants).max(initial=0)))


def _sum_rows(
    record: Preprocessing,
    estimates: Estimates,
    likelihoods: TaskLikelihoods,
    features: np.ndarray,
    weights: np.ndarray,
    chunk: Chunk,
) -> tuple[np.ndarray, ...]:
    batch, counts = internal_batch(record, chunk), chunk.sample_weights
    mean = batch.predictor(*np.hsplit(weights, [batch.features.shape[1]]))
    with np.errstate(invalid="ignore"):  # the NaN of a missing value is masked
        g = slopes(np.asarray(batch.targets), np.asarray(mean), estimates, likelihoods)[0]
    g = g * np.sqrt(np.diag(estimates.noise))
    x = (chunk.features[:, features] - record.x_mean[features]) / record.feature_model.std[features]
    return x.T * counts @ g, _histograms(x, counts), _histograms(g, counts)


def _chances(
    scores: np.ndarray,
    of_features: np.ndarray,
    of_tasks: np.ndarray,
    leading: np.ndarray,
    n_tests: int,
) -> tuple[np.ndarray, np.ndarray]:
    """How many weights would match each feature's best score by chance, and whether that score, or
    its ``leading`` weight, is in a task with extreme values.
    """
    n_rows, tasks = of_tasks[0, 0].sum(), list(map(_centred, of_tasks.swapaxes(0, 1)))
    variances = np.array([counts @ g**2 / n_rows for counts, g in tasks])
    is_skewed = _is_far(np.array([np.abs(g).max() for _, g in tasks]), variances, n_rows, 0.5)
    best = np.argsort(-np.abs(scores) / np.sqrt(variances + 1e-300))[:, :_MOST_TASKS]
    is_suspect, logs = is_skewed[best[:, 0]] | is_skewed[leading], np.zeros(len(scores))
    for j in range(len(scores) * bool(is_suspect.any())):
        logs[j] = min(_log_tail(scores[j, p], of_features[:, j], of_tasks[:, p]) for p in best[j])
    return 2 * n_tests * np.exp(logs), is_suspect


def credibility(problem: Problem, fit: Fit, is_candidate: np.ndarray) -> np.ndarray:
    """What the probability of each feature's effect is to be multiplied by, (D,).

    The residuals are those of the fit without the groups that have a rare feature, so that the
    extreme values are in them. A group that passes is put back, and the rest are tried again.
    """
    record, rows, estimates = fit.preprocessing, problem.source.rows, fit.estimates
    group, varies = record.group_of_feature, record.x_factor > 0
    own = problem.source.summary.columns.take(slice(len(group)))
    is_own = ~record.encoding.made_by(Interactions, RandomEffect)
    reach = np.maximum(own.high - own.mean, own.mean - own.low)
    rare = np.unique(
        group[_is_far(reach, own.variance, own.total[0], 1.0) & varies & (group >= 0) & is_own]
    )
    left, factors = np.intersect1d(rare, group[is_candidate]), np.ones(len(record.group_names) + 1)
    standardized = fit.standardized
    leading = (standardized**2 / np.diag(estimates.noise)[:, None]).argmax(0)
    for _ in range(_MOST_PASSES):
        if rows is None or not len(left):
            break
        features = np.flatnonzero(np.isin(group, left) & varies)
        weights = fit.weights.mean * np.append(~np.isin(group[record.column_order], rare), True)
        given = record, estimates, fitted_likelihoods(problem, fit), features, weights
        scores, of_features, of_tasks = rows.reduce(functools.partial(_sum_rows, *given), add)
        chances, is_suspect = _chances(
            scores, of_features, of_tasks, leading[features], estimates.lfsr.size
        )
        factors[left] = 1
        if not is_suspect.any():
            break
        found = np.zeros(len(factors))
        np.maximum.at(found, group[features], 1 / (1 + chances))
        factors[group[features[is_suspect]]] = found[group[features[is_suspect]]]
        passed = left[found[left] > _CONFIRMED]
        rare, left, factors[passed] = np.setdiff1d(rare, passed), np.setdiff1d(left, passed), 1
        if not len(passed):
            break
    return factors[group]
