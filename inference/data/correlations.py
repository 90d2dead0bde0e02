"""This module computes the correlations between chosen features, without forming all D×D."""

import numpy as np
from scipy import sparse

from .rows import Chunk
from .source import Source


def correlations(source: Source, features: np.ndarray) -> np.ndarray:
    """Correlate these features with every feature, (features, D). A constant gives zeros."""
    summary = source.summary
    mean = source.feature_model.mean
    std = source.feature_model.std

    def scatter_of_chunk(chunk: Chunk) -> np.ndarray:
        weighted = (chunk.features[:, features] - mean[features]).T * chunk.sample_weights
        # Correcting the product afterwards avoids a centred copy of all the features.
        return weighted @ chunk.features - np.outer(weighted.sum(1), mean)

    if summary.scatter is not None:
        scatter = summary.scatter[features, : len(std)]
    else:
        assert source.rows is not None
        scatter = source.rows.reduce(scatter_of_chunk, np.add)
    norms = np.where(std > 0, std * np.sqrt(summary.total), np.inf)
    return scatter / norms[features, None] / norms


def correlations_above(
    source: Source, rows: np.ndarray, columns: np.ndarray, threshold: float
) -> sparse.csr_array:
    """Give the correlations of two lists of features that reach the threshold in absolute value.

    The result is D×D, with entries only in the listed ``rows`` and ``columns``.
    """
    block = correlations(source, rows)[:, columns]
    block_rows, block_columns = np.nonzero(np.abs(block) >= threshold)
    positions = (rows[block_rows], columns[block_columns])
    n_features = len(source.feature_model.mean)
    return sparse.csr_array(
        (block[block_rows, block_columns], positions), shape=(n_features, n_features)
    )
