"""This module looks in a saved model for the products XᵀX of its training features.

A file that is to be shared must not hold them, since training rows can be read back from them.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

# An array is tried as a factor of XᵀX only if it has at least this many values for each feature.
MIN_VALUES_PER_FEATURE = 10
# This is added to each feature's scale, so that a column of zeros causes no division by zero.
MIN_SCALE = 1e-150
# Correlations that vary by less than this are constant, apart from rounding.
MIN_CORRELATION_STD = 1e-12


def saved_arrays(path: Path) -> list[np.ndarray]:
    """Read every array of a saved model, flattened."""
    with xr.open_datatree(path) as tree:
        variables = [variable for node in tree.subtree for variable in node.data_vars.values()]
        return [variable.values.ravel() for variable in variables]


def possible_factors(array: np.ndarray, n_features: int) -> list[np.ndarray]:
    """Read a flat array as a matrix with a column for each feature, in both possible orders."""
    if array.size % n_features:
        return []
    return [array.reshape(-1, n_features), array.reshape(n_features, -1).T]


def _possible_products(path: Path, n_features: int) -> Iterator[np.ndarray]:
    """Yield each matrix that would be XᵀX, if an array of the file were XᵀX or a factor of it."""
    for array in saved_arrays(path):
        if array.dtype.kind != "f" or array.size < MIN_VALUES_PER_FEATURE * n_features:
            continue
        for factor in possible_factors(array, n_features):
            yield factor.T @ factor
            if len(factor) == n_features:
                yield factor


def _chance_correlations(correlations: np.ndarray) -> pd.Series:
    """Give each pair's correlation, minus the mean for pairs that are as far apart.

    What neighbouring features have in common by design says nothing about the training rows.
    """
    first, second = np.triu_indices(len(correlations), 1)
    by_pair = pd.Series(correlations[first, second])
    return by_pair - by_pair.groupby(second - first).transform("mean")


def leaked_correlation(path: Path, features: np.ndarray) -> float:
    """Say how well any array of a saved model gives the chance correlations of the features.

    The result is the largest absolute correlation between the true ones and those of an array.
    """
    true_correlations = _chance_correlations(np.corrcoef(features.T))
    largest_agreement = 0.0
    for product in _possible_products(path, n_features=features.shape[1]):
        scale = np.sqrt(np.abs(np.diag(product))) + MIN_SCALE
        # An array that is no matrix of products can give values far beyond those of correlations.
        recovered = _chance_correlations((product / np.outer(scale, scale)).clip(-2, 2))
        if recovered.std() > MIN_CORRELATION_STD:
            agreement = abs(np.corrcoef(recovered, true_correlations)[0, 1])
            largest_agreement = max(largest_agreement, agreement)
    return largest_agreement
