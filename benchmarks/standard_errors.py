"""This module writes an estimate with its standard error, for a cell of a table."""

import numpy as np
from numpy.typing import ArrayLike


def mean_and_error(values: ArrayLike, digits: int = 3) -> str:
    """Write the mean of independent values, and its standard error."""
    standard_error = np.std(values, ddof=1) / np.sqrt(len(values))
    return f"{np.mean(values):.{digits}f} ± {standard_error:.{digits}f}"


def ratio_and_error(numerators: np.ndarray, denominators: np.ndarray, digits: int = 2) -> str:
    """Write the ratio of the means of paired values, and its standard error.

    By the delta method, r = mean(a)/mean(b) varies as the mean of r + (a − rb)/mean(b) does.
    """
    mean_denominator = np.mean(denominators)
    ratio = np.mean(numerators) / mean_denominator
    linearized = ratio + (numerators - ratio * denominators) / mean_denominator
    return mean_and_error(linearized, digits)
