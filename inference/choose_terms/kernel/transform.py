"""This module transforms a feature to the input of a kernel.

The input is the mean of the feature's standardised rank and its clipped z-score. The rank spreads
out a skewed feature, and the z-score keeps the distances in the tails.
"""

import numpy as np
from scipy.stats import rankdata

from .working_sample import TINY

# The transform and the curves are tabulated at this many knots.
N_KNOTS = 65
# The z-scores are clipped at this size, so that an outlier does not squeeze the other values.
_MAX_Z_SCORE = 4.0


def standardized(x: np.ndarray) -> np.ndarray:
    """Standardise each column. A missing value stays NaN."""
    return (x - np.nanmean(x, 0)) / (np.nanstd(x, 0) + TINY * np.nanmax(np.abs(x), 0))


def transformed(x: np.ndarray) -> np.ndarray:
    """Transform each column, and standardise the result. A missing value stays NaN."""
    ranks = rankdata(x, axis=0, nan_policy="omit" if np.isnan(x).any() else "propagate")
    return standardized(standardized(ranks) + standardized(x).clip(-_MAX_Z_SCORE, _MAX_Z_SCORE))


def tabulated(x: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give up to ``N_KNOTS`` values of one feature x, and of its transform z at them."""
    is_observed = ~np.isnan(x)
    knots, first_rows = np.unique(x[is_observed], return_index=True)
    values = z[is_observed][first_rows]
    if len(knots) <= N_KNOTS:
        return knots, values
    evenly_spaced = np.linspace(values[0], values[-1], N_KNOTS)
    return np.interp(evenly_spaced, values, knots), evenly_spaced
