"""This module has the passes over all features, and the eigendecomposition of the kernel.

A block of columns is in single precision, and is the pass's own copy, which it overwrites.
"""

import functools
from typing import NamedTuple

import numpy as np

from ....models._arrays import Array, namespace
from ....models._background import background_weights
from ...data.blocks import EncodedBlocks
from ...data.summary import Columns
from ...numerics.backend import Backend

# A feature's correlated neighbours, which lower its a_j, are sought in a window of this many
# columns.
_WINDOW_WIDTH = 256
# An eigenvalue of the kernel is only the rounding of single precision if it is under this fraction
# of the largest.
_MIN_RELATIVE_EIGENVALUE = 1e-6
# A column's total sample weight is floored here, so that an empty column does not divide by zero.
_MIN_TOTAL_WEIGHT = 1e-30


class RowAdjustment(NamedTuple):
    """This holds what turns a standardised column into an internal one."""

    sample_weights: np.ndarray
    # These orthonormal columns span the covariates, with each row multiplied by its weight's root.
    covariate_basis: np.ndarray


def _inverse_std(columns: Columns) -> np.ndarray:
    """Give 1 over each column's standard deviation, or zero for a constant."""
    varies = ~columns.is_constant & (columns.squares > 0)
    std = np.sqrt(np.where(varies, columns.variance, 1))
    return np.where(varies, 1 / std, 0.0)


class FeatureMoments(NamedTuple):
    """This holds what the first pass learns of each feature. Features lie along the last axis."""

    columns: Columns  # with the missing values at their means
    n_missing: np.ndarray
    covariate_loadings: np.ndarray  # the standardised column's coordinates in the covariates' basis
    background_weights: np.ndarray  # a

    @property
    def inverse_std(self) -> np.ndarray:
        """Give the factor that standardises each feature, which is zero for a constant."""
        return _inverse_std(self.columns)

    @property
    def squared_norms(self) -> np.ndarray:
        """Give the sum of squares of each internal column."""
        standardized = np.where(self.inverse_std > 0, self.columns.total, 0)
        explained_by_covariates = (self.covariate_loadings**2).sum(0)
        return (standardized - explained_by_covariates).clip(0)


def _zero_if_nan(values: np.ndarray) -> np.ndarray:
    return np.nan_to_num(values, posinf=np.inf, neginf=-np.inf)


def standardize_in_place(block: np.ndarray, rows: RowAdjustment) -> FeatureMoments:
    """Standardise a block of columns and weight its rows, in place, and give its moments.

    Missing values become zero, which is the mean. The covariates are not yet regressed out, and
    each a_j is still 1.
    """
    n_columns = block.shape[1]
    sample_weights = rows.sample_weights.astype(block.dtype)
    total_weight = rows.sample_weights.sum()
    low = _zero_if_nan(np.fmin.reduce(block))
    high = _zero_if_nan(np.fmax.reduce(block))

    # The minimum is subtracted first, so that single precision loses nothing to a large mean.
    block -= low
    is_missing = np.isnan(block)
    np.copyto(block, 0, where=is_missing)
    n_missing = np.count_nonzero(is_missing, axis=0)
    missing_weight = sample_weights @ is_missing if n_missing.any() else 0
    observed_weight = np.maximum(total_weight - missing_weight, _MIN_TOTAL_WEIGHT)
    shifted_mean = sample_weights @ block / observed_weight.astype(block.dtype)
    block -= shifted_mean
    np.copyto(block, 0, where=is_missing)

    if (sample_weights != 1).any():
        block *= np.sqrt(sample_weights)[:, None]
    columns = Columns(
        total=np.full(n_columns, total_weight, dtype=float),
        mean=low + shifted_mean.astype(float),
        squares=np.einsum("nj,nj->j", block, block).astype(float),
        low=low.astype(float),
        high=high.astype(float),
    )
    block *= _inverse_std(columns).astype(block.dtype)
    loadings = rows.covariate_basis.T.astype(block.dtype) @ block
    return FeatureMoments(columns, n_missing, loadings.astype(float), np.ones(n_columns))


def _window_gram_matrices(block: Array) -> Array:
    """Give XᵀX for each window of columns, (windows, width, width)."""
    windows = block.T.reshape(-1, _WINDOW_WIDTH, len(block))
    # NumPy exploits the symmetry of a product only if it is given one matrix at a time.
    return namespace(block).stack([window @ window.T for window in windows])


def _block_kernel(block: Array, root_weights: Array) -> Array:
    """Give this block's part of K, from the roots of its a_j."""
    scaled = block * root_weights
    return scaled @ scaled.T


def _summarize_block(
    rows: RowAdjustment, backend: Backend, columns: slice, block: np.ndarray
) -> tuple[Array, FeatureMoments]:
    """Give one block's part of K, and the moments of its features."""
    n_columns = block.shape[1]
    moments = standardize_in_place(block, rows)
    if len(moments.covariate_loadings):
        loadings = moments.covariate_loadings.astype(np.float32)
        basis = rows.covariate_basis.astype(np.float32)
        # A block is stored column by column, and these transposes keep that order.
        block -= (loadings.T @ basis.T).T
    n_padding_columns = -n_columns % _WINDOW_WIDTH
    if n_padding_columns:
        block = np.pad(block.T, [(0, n_padding_columns), (0, 0)]).T

    on_device = backend.put(block)
    gram_matrices = np.asarray(backend.compile(_window_gram_matrices)(on_device))
    group_sizes = np.ones(_WINDOW_WIDTH, int)
    n_rows = rows.sample_weights.sum()
    weights_by_window = [
        background_weights(gram, is_gram=True, sizes=group_sizes, n_rows=n_rows)
        for gram in gram_matrices
    ]
    weights = np.concatenate(weights_by_window)
    kernel = backend.compile(_block_kernel)(on_device, np.sqrt(weights, dtype=np.float32))
    moments = moments._replace(background_weights=weights[:n_columns].astype(float))
    return np.asarray(kernel), moments


def kernel_and_moments(
    X: EncodedBlocks, rows: RowAdjustment, backend: Backend, *, progress: bool
) -> tuple[np.ndarray, list[FeatureMoments]]:
    """Make the first pass. Give K, and the moments of each block, with the a_j not yet rescaled."""
    summarize = functools.partial(_summarize_block, rows, backend)
    return X.sweep(summarize, "Reading" if progress else None)


def _eigh(kernel: Array) -> tuple[Array, Array]:
    """Decompose the kernel in single precision, and overwrite it."""
    xp = namespace(kernel)
    if xp is not np:
        return xp.linalg.eigh(kernel)
    from scipy.linalg import eigh  # NumPy's would compute in float64

    return eigh(kernel.T, driver="evd", overwrite_a=True, check_finite=False)


def decompose_kernel(
    kernel: np.ndarray, n_null: int, backend: Backend
) -> tuple[np.ndarray, np.ndarray]:
    """Give the r positive eigenvalues s of K, and their eigenvectors U, N×r. K is overwritten.

    At least ``n_null`` eigenvalues are zero: those of the constant and of the covariates.
    """
    eigenvalues, eigenvectors = map(np.asarray, backend.compile(_eigh)(backend.put(kernel)))
    n_negligible = int(eigenvalues.searchsorted(_MIN_RELATIVE_EIGENVALUE * eigenvalues[-1]))
    n_dropped = max(n_null, n_negligible)
    return eigenvalues[n_dropped:].astype(float), eigenvectors[:, n_dropped:].astype(float)


def _cross_products(block: Array, response: Array) -> Array:
    """Give the product of each column of a response, N×P, with each feature, (P, features)."""
    return (block.T @ response).T


def _score_block(
    means: np.ndarray, response: np.ndarray, backend: Backend, columns: slice, block: np.ndarray
) -> tuple[int, np.ndarray]:
    """Give the scores of one block's centred features. There is nothing to sum over the blocks."""
    block -= means[columns].astype(block.dtype)
    np.copyto(block, 0, where=np.isnan(block))
    return 0, np.asarray(backend.compile(_cross_products)(backend.put(block), response))


def feature_scores(
    X: EncodedBlocks,
    rows: RowAdjustment,
    moments: FeatureMoments,
    response: np.ndarray,
    backend: Backend,
    *,
    progress: bool,
) -> np.ndarray:
    """Make a pass that gives the product of a response, P×N, with each internal column, P×D.

    The response must be orthogonal to the covariates, so that they need not be regressed out. The
    further columns of X, which follow its blocks, get a score of zero.
    """
    weighted_response = (response * np.sqrt(rows.sample_weights)).T.astype(np.float32)
    score_block = functools.partial(_score_block, moments.columns.mean, weighted_response, backend)
    _, scores_by_block = X.sweep(score_block, "Screening" if progress else None)
    further_scores = np.zeros((len(response), X.frame_features.shape[1]))
    return np.hstack([*scores_by_block, further_scores]) * moments.inverse_std
