"""These are the elementary random draws that the sampler's steps share."""

import numpy as np
from scipy.special import log_ndtr, ndtri_exp


def accepts(rng: np.random.Generator, log_ratio: np.ndarray | float) -> np.ndarray:
    """Make the Metropolis test, which accepts each proposal with probability min(1, ratio)."""
    return np.asarray(log_ratio > -rng.standard_exponential(np.shape(log_ratio)))


def draw_index(rng: np.random.Generator, log_masses: np.ndarray) -> tuple[int, float]:
    """Draw an index in proportion to its mass. Also give the logarithm of the total mass."""
    largest = log_masses.max()
    cumulative = np.exp(log_masses - largest).cumsum()
    index = cumulative.searchsorted(rng.random() * cumulative[-1])
    return int(index), largest + np.log(cumulative[-1])


def draw_indices_by_row(
    rng: np.random.Generator, log_masses: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """Draw an index for each entry of ``rows``, in proportion to the masses in that row."""
    n_rows, n_indices = log_masses.shape
    cumulative = np.exp(log_masses - log_masses.max(1, keepdims=True)).cumsum(1)
    # Row m's distribution function is shifted to run from m to m + 1, so one search serves all.
    stacked = cumulative / cumulative[:, -1:] + np.arange(n_rows)[:, None]
    levels = rows + rng.random(rows.shape)
    return np.searchsorted(stacked.ravel(), levels, side="right") % n_indices


def draw_many_indices(
    rng: np.random.Generator, log_probabilities: np.ndarray, n_draws: int
) -> np.ndarray:
    """Draw many indices from one distribution, more quickly than one by one."""
    counts = rng.multinomial(n_draws, np.exp(log_probabilities))
    return rng.permutation(np.repeat(np.arange(len(counts)), counts))


def truncated_normal(rng: np.random.Generator, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Draw a standard normal within each interval, by inverting its distribution function Φ.

    The interval is mirrored into the lower tail, where ln Φ is accurate. SciPy's ``truncnorm``
    takes ten times as long, and this runs in every sweep.
    """
    sign = np.where(low > -high, -1.0, 1.0)
    log_cdf_low = log_ndtr(np.minimum(sign * low, sign * high))
    log_cdf_high = log_ndtr(np.maximum(sign * low, sign * high))
    uniform = 1 - rng.random(low.shape)
    proportion_of_high = uniform + (1 - uniform) * np.exp(log_cdf_low - log_cdf_high)
    return sign * ndtri_exp(log_cdf_high + np.log(proportion_of_high))
