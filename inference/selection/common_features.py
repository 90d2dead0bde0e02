"""This module finds the features whose score statistics are too near to normal to need testing.

A fit to complete Gaussian targets reads the rows only once, so permutation tests of all its
candidates would take longer than the fit. Let a standardised feature have the skewness γ and the
excess kurtosis κ, and let no standardised target exceed G in size. To the order of Edgeworth's
series, the statistic's tail at z then exceeds the normal tail by at most

    ln ratio = |γ| G z³ / (6 √N) + κ G² z⁴ / (24 N).
"""

import functools

import numpy as np
from scipy.special import ndtri

from ..data.problem import Problem
from ..data.rows import Chunk
from ..numerics.backend import add

# This keeps a division by a variance of zero finite.
_TINY = 1e-300


def _sum_powers(
    features: np.ndarray, means: np.ndarray, std: np.ndarray, chunk: Chunk
) -> np.ndarray:
    """Sum the third and the fourth powers of these standardised features, (2, features)."""
    x = (chunk.features[:, features] - means) / std
    squares = x**2
    return np.array([chunk.sample_weights @ (squares * x), chunk.sample_weights @ squares**2])


def has_normal_tail(
    problem: Problem, features: np.ndarray, level: float, max_log_ratio: float
) -> np.ndarray:
    """Mark those of the features whose bound is within this ratio, for a test at this level."""
    columns = problem.source.summary.columns
    std = np.sqrt(columns.variance + _TINY)
    extremes = np.maximum(columns.high - columns.mean, columns.mean - columns.low) / std
    target_columns = len(problem.preprocessing.x_mean) + problem.preprocessing.fitted
    n_rows = float(problem.data.total)
    z = -ndtri(level / 2)
    scale = z * extremes[target_columns].max() / np.sqrt(n_rows)

    def is_within_ratio(skewness: np.ndarray, kurtosis: np.ndarray) -> np.ndarray:
        from_skewness = np.abs(skewness) * scale * z**2 / 6
        from_kurtosis = (kurtosis - 3).clip(0) * scale**2 * z**2 / 24
        return from_skewness + from_kurtosis <= max_log_ratio

    # A feature's extreme value bounds its moments. With very many rows, that saves the pass.
    is_normal = is_within_ratio(extremes[features], extremes[features] ** 2)
    if is_normal.all():
        return is_normal
    sum_powers = functools.partial(_sum_powers, features, columns.mean[features], std[features])
    assert problem.source.rows is not None
    return is_within_ratio(*problem.source.rows.reduce(sum_powers, add) / n_rows)
