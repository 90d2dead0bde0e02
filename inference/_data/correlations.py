"""Correlations of a few features with the rest, without a copy of the rows."""

import numpy as np
from scipy import sparse

from .rows import Chunk
from .source import Source


def correlations(source: Source, features: np.ndarray) -> np.ndarray:
    """Of these features with each feature, (n, D). Those of a constant are zero."""
    summary, mean, std = source.summary, source.feature_model.mean, source.feature_model.std

    def products(chunk: Chunk) -> np.ndarray:
        centred = (chunk.features[:, features] - mean[features]).T * chunk.frequencies
        return centred @ chunk.features - np.outer(centred.sum(1), mean)

    if summary.scatter is not None:
        scatter = summary.scatter[features, : len(std)]
    else:
        assert source.rows is not None
        scatter = source.rows.reduce(products, np.add)
    norms = np.where(std > 0, std * np.sqrt(summary.total), np.inf)
    return scatter / norms[features, None] / norms


def correlations_above(
    source: Source, rows: np.ndarray, columns: np.ndarray, least: float
) -> sparse.csr_array:
    """D×D: those between two lists of features that are at least this large in size."""
    block, size = correlations(source, rows)[:, columns], len(source.feature_model.mean)
    first, second = np.nonzero(np.abs(block) >= least)
    entries = block[first, second], (rows[first], columns[second])
    return sparse.csr_array(entries, shape=(size, size))
