"""Expected counts that are of the size of the observed ones.

A log link lets a few effects multiply to a rate far above any count that was seen. A negative
binomial with a large dispersion hardly objects to that, and neither does a Poisson count with much
shared noise. So each task's expected count m is passed through m/(1 + m/K). The ceiling K is
infinite, unless the expected counts of the training rows would add up to too much.
"""

import functools

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

from ..data.rows import Chunk, Rows
from ..data.terms import RandomEffect
from ..numerics.backend import add
from .fit import Fit
from .prediction import filled_rows, log_expected_counts, mean_predictor, shared_and_own

# The expected counts of the training rows add up to at most this multiple of the observed ones.
_MAX_TOTAL_RATIO = 1.1

# The rows are summed in bins of their log rates, so that one pass over them is enough.
_BIN_EDGES = np.linspace(-30, 34, 3201)
_BIN_CENTRES = (_BIN_EDGES[1:] + _BIN_EDGES[:-1]) / 2
_LOG_CEILING_LIMITS = (-40.0, 80.0)


def _typical_log_rate_variance(fit: Fit) -> np.ndarray:
    """Add up the shared noise and the uncertainty of a typical row's fit, for each task."""
    record = fit.preprocessing
    shared_noise = shared_and_own(fit, np.diag(record.task_matrix(fit.estimates.noise)))[0]
    variance = shared_noise + record.all_tasks(fit.estimates.fit_variance)
    for term, _ in record.encoding.terms_of(RandomEffect):
        if term.variances is not None:
            variance = variance + np.average(term.variances[:-1], axis=0, weights=term.counts)
    return variance


def _sum_rows(fit: Fit, tasks: np.ndarray, chunk: Chunk) -> tuple[np.ndarray, np.ndarray]:
    """Give each task's total count, and its rows' total exposure in each bin of their log rates."""
    rows = filled_rows(fit, chunk.features)
    log_counts = log_expected_counts(fit, rows, mean_predictor(fit, rows))
    log_rates = (log_counts - rows.log_exposure).clip(_BIN_EDGES[0], _BIN_EDGES[-1])
    is_observed = ~np.isnan(chunk.targets)
    exposures = chunk.sample_weights[:, None] * np.exp(rows.log_exposure) * is_observed
    bins = [np.histogram(log_rates[:, p], _BIN_EDGES, weights=exposures[:, p])[0] for p in tasks]
    return chunk.sample_weights @ np.nan_to_num(chunk.targets[:, tasks]), np.array(bins)


def _ceiling(observed_total: float, exposure_by_bin: np.ndarray) -> float:
    """Find the largest K at which the expected counts do not add up to too much."""
    expected_by_bin = exposure_by_bin * np.exp(_BIN_CENTRES)

    def excess(log_ceiling: float) -> float:
        total = expected_by_bin @ expit(log_ceiling - _BIN_CENTRES)
        return total - _MAX_TOTAL_RATIO * observed_total

    if excess(_LOG_CEILING_LIMITS[1]) <= 0:
        return np.inf
    return float(np.exp(brentq(excess, *_LOG_CEILING_LIMITS)))


def with_expected_counts(fit: Fit, inputs: Rows[Chunk] | None) -> Fit:
    """Settle how a fit gives expected counts, from its training rows before any term's columns."""
    record = fit.preprocessing
    tasks = record.fitted[record.likelihoods.is_count[record.fitted]]
    if inputs is None or not len(tasks):
        return fit
    ceilings = np.full(len(record.y_mean), np.inf)
    fit = fit.with_estimates(count_variance=_typical_log_rate_variance(fit), count_ceiling=ceilings)
    totals, bins = inputs.reduce(functools.partial(_sum_rows, fit, tasks), add)
    ceilings = ceilings.copy()
    ceilings[tasks] = list(map(_ceiling, totals, bins))
    return fit.with_estimates(count_ceiling=ceilings)
