"""This module keeps a fit's expected counts to the size of the observed counts.

A log link lets a few effects multiply to a rate far above any count that was seen. A negative
binomial with a large dispersion hardly objects to that, and neither does a Poisson count with much
shared noise. So each task's expected count m is passed through m/(1 + m/K). The *ceiling* K is
infinite, unless the expected counts of the training rows are too large: in total, or in the rows
where they are largest.

Noise with a heavier tail than the model's has the opposite effect, and makes the expected counts
too small. They are then multiplied by a *factor*, as in Duan's smearing estimate.
"""

import functools

import numpy as np
from scipy.special import expit

from ..data.random_effects import RandomEffectTerm
from ..data.rows import Chunk, Rows
from ..numerics.backend import add
from .fit import Fit
from .mixtures import log_expected_counts, shared_noise_variance
from .new_rows import filled_rows, mean_predictor

# The expected counts of the training rows add up to within this factor of the observed ones.
_MAX_TOTAL_RATIO = 1.1
# The same ratio, with each row weighted by its expected rate, is at most this. A few rows decide
# it, so it needs more room for chance.
_MAX_WEIGHTED_RATIO = 1.5

# The rows are summed in bins of their log rates, 0.02 wide, so that one pass over them is enough.
_BIN_EDGES = np.linspace(-30, 34, 3201)
_BIN_CENTRES = (_BIN_EDGES[1:] + _BIN_EDGES[:-1]) / 2

# The search for ln K starts from far below the lowest bin.
_MIN_LOG_CEILING = -40.0

# It ends so far above the highest bin that a ceiling there changes nothing.
_MAX_LOG_CEILING = 80.0


def _typical_log_rate_variance(fit: Fit) -> np.ndarray:
    """Add up the shared noise and the uncertainty of a typical row's fit, for each task."""
    preprocessing = fit.preprocessing
    variance = shared_noise_variance(fit) + preprocessing.all_tasks(fit.estimates.fit_variance)
    for term, _ in preprocessing.encoding.terms_of(RandomEffectTerm):
        if term.variances is not None:
            variance = variance + np.average(term.variances[:-1], axis=0, weights=term.counts)
    return variance


def _sum_rows(fit: Fit, tasks: np.ndarray, chunk: Chunk) -> tuple[np.ndarray, np.ndarray]:
    """Sum each task's counts and its exposures in bins of the rows' log rates, (tasks, bins)."""
    rows = filled_rows(fit, chunk.features)
    predictor = mean_predictor(fit, rows)
    if chunk.offsets is not None:
        predictor = predictor + chunk.offsets  # the fit of features that screening has excluded
    log_counts = log_expected_counts(fit, rows, predictor)
    log_rates = (log_counts - rows.log_exposure).clip(_BIN_EDGES[0], _BIN_EDGES[-1])
    row_exposures = chunk.sample_weights[:, None] * np.exp(rows.log_exposure)
    exposures = np.where(np.isnan(chunk.targets), 0.0, row_exposures)

    counts = chunk.sample_weights[:, None] * np.nan_to_num(chunk.targets)

    def by_bin(values: np.ndarray) -> np.ndarray:
        sums = [np.histogram(log_rates[:, p], _BIN_EDGES, weights=values[:, p])[0] for p in tasks]
        return np.array(sums)

    return by_bin(counts), by_bin(exposures)


def _ceiling_and_factor(counts: np.ndarray, exposures: np.ndarray) -> tuple[float, float]:
    """Find the largest K at which one task's expected counts are not too large, and its factor."""

    def rates_and_factor(log_ceiling: float) -> tuple[np.ndarray, float]:
        # 1/(1 + m/K) is the logistic function of ln K − ln m.
        rates = np.exp(_BIN_CENTRES) * expit(log_ceiling - _BIN_CENTRES)
        factor = max(counts.sum() / _MAX_TOTAL_RATIO / (exposures @ rates), 1.0)
        return factor * rates, factor

    def excess(log_ceiling: float) -> float:
        rates, _ = rates_and_factor(log_ceiling)
        expected = exposures * rates
        in_total = expected.sum() / counts.sum() - _MAX_TOTAL_RATIO
        where_largest = rates @ expected / (rates @ counts) - _MAX_WEIGHTED_RATIO
        return max(in_total, where_largest)

    if excess(_MAX_LOG_CEILING) <= 0:
        return np.inf, rates_and_factor(_MAX_LOG_CEILING)[1]
    from scipy.optimize import brentq  # is slow to import

    log_ceiling = brentq(excess, _MIN_LOG_CEILING, _MAX_LOG_CEILING)
    return float(np.exp(log_ceiling)), rates_and_factor(log_ceiling)[1]


def with_expected_counts(fit: Fit, inputs: Rows[Chunk] | None) -> Fit:
    """Set the variance, the ceiling and the factor with which a fit gives its expected counts.

    ``inputs`` are the training rows, without the columns of any terms.
    """
    preprocessing = fit.preprocessing
    fitted = preprocessing.fitted
    count_tasks = fitted[preprocessing.likelihoods.is_count[fitted]]
    if inputs is None or not len(count_tasks):
        return fit

    n_tasks = len(preprocessing.y_mean)
    fit = fit.with_estimates(
        count_variance=_typical_log_rate_variance(fit),
        count_ceiling=np.full(n_tasks, np.inf),
        count_factor=np.ones(n_tasks),
    )
    counts, exposures = inputs.reduce(functools.partial(_sum_rows, fit, count_tasks), add)

    ceilings = np.full(n_tasks, np.inf)
    factors = np.ones(n_tasks)
    for task, task_counts, task_exposures in zip(count_tasks, counts, exposures, strict=True):
        ceilings[task], factors[task] = _ceiling_and_factor(task_counts, task_exposures)
    return fit.with_estimates(count_ceiling=ceilings, count_factor=factors)
