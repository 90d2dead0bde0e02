"""This module standardises the columns of an array that can have missing values."""

from typing import NamedTuple

import numpy as np


class StandardScores(NamedTuple):
    """These are standardised values, with each column's mean and standard deviation."""

    values: np.ndarray
    mean: np.ndarray
    std: np.ndarray  # 1 for a constant column


def standard_scores(values: np.ndarray) -> StandardScores:
    """Standardise a vector, or each column of a matrix, and put its missing values at the mean."""
    is_observed = np.isfinite(values)
    counts = is_observed.sum(0).clip(1)
    mean = np.where(is_observed, values, 0.0).sum(0) / counts
    centred = np.where(is_observed, values - mean, 0.0)
    std = np.sqrt((centred**2).sum(0) / counts)
    std = np.where(std == 0, 1.0, std)
    return StandardScores(centred / std, mean, std)
