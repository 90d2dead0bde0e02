"""The passes over all features. Each block is centred, scaled and freed of the covariates."""

import functools
from typing import NamedTuple

import numpy as np

from ....models._arrays import Array, namespace
from ....models._background import background_weights
from ...data.blocks import EncodedBlocks
from ...data.summary import Columns
from ...numerics.backend import Backend

_WINDOW = 256
"""A feature's neighbours are counted among this many columns."""
_NULL_EIGENVALUE = 1e-6


class Rows(NamedTuple):
    sample_weights: np.ndarray
    covariates: np.ndarray  # orthonormal, in rows that carry the roots of their sample weights


class Moments(NamedTuple):
    """Of each feature, along the last axis."""

    columns: Columns  # with the missing values at their means
    n_missing: np.ndarray
    loadings: np.ndarray  # of its standardised column on the covariates' axes
    weights: np.ndarray  # a, before it is scaled to a mean of 1

    @property
    def factor(self) -> np.ndarray:
        """1 over the standard deviation, or zero for a constant."""
        varies = ~self.columns.is_constant & (self.columns.squares > 0)
        return varies / np.sqrt(np.where(varies, self.columns.variance, 1))

    @property
    def squares(self) -> np.ndarray:
        """Of the internal columns."""
        return ((self.factor > 0) * self.columns.total - (self.loadings**2).sum(0)).clip(0)


def _centre(block: np.ndarray, mean: np.ndarray) -> None:
    """In place, with zero for a missing value."""
    block -= mean.astype(block.dtype)
    np.copyto(block, 0, where=np.isnan(block))


def moments_of(block: np.ndarray, rows: Rows) -> Moments:
    """Leaves the block standardised, with its rows weighted. Its a is still 1."""
    counts, total = rows.sample_weights.astype(block.dtype), rows.sample_weights.sum()
    low, high = (
        np.nan_to_num(f.reduce(block), posinf=np.inf, neginf=-np.inf) for f in (np.fmin, np.fmax)
    )
    block -= low  # so that single precision loses nothing to a large mean
    is_missing = np.isnan(block)
    np.copyto(block, 0, where=is_missing)
    n_missing = np.count_nonzero(is_missing, axis=0)
    seen = total - (counts @ is_missing if n_missing.any() else 0)
    mean = counts @ block / np.maximum(seen, 1e-30).astype(block.dtype)
    block -= mean
    np.copyto(block, 0, where=is_missing)
    if (counts != 1).any():
        block *= np.sqrt(counts)[:, None]
    squares = np.einsum("nj,nj->j", block, block)
    found = (np.full(len(low), total), low + mean.astype(float), squares, low, high)
    moments = Moments(Columns(*np.array(found, float)), n_missing, np.zeros(0), np.ones(len(low)))
    block *= moments.factor.astype(block.dtype)
    return moments._replace(loadings=(rows.covariates.T.astype(block.dtype) @ block).astype(float))


def _window_products(block: Array) -> Array:
    windows = block.T.reshape(-1, _WINDOW, len(block))
    return namespace(block).stack([own @ own.T for own in windows])  # NumPy sees each symmetry


def _outer(block: Array, roots: Array) -> Array:
    block = block * roots
    return block @ block.T


def _of_block(rows: Rows, backend: Backend, _: slice, block: np.ndarray) -> tuple[Array, Moments]:
    moments, n_columns = moments_of(block, rows), block.shape[1]
    if len(moments.loadings):
        block -= (moments.loadings.T.astype(np.float32) @ rows.covariates.T.astype(np.float32)).T
    if padding := -n_columns % _WINDOW:
        block = np.pad(block.T, [(0, padding), (0, 0)]).T
    placed, ones = backend.put(block), np.ones(_WINDOW, int)
    grams, total = np.asarray(backend.compile(_window_products)(placed)), rows.sample_weights.sum()
    weights = np.concatenate([background_weights(g, True, ones, total, False) for g in grams])
    kernel = backend.compile(_outer)(placed, np.sqrt(weights, dtype=np.float32))
    return np.asarray(kernel), moments._replace(weights=weights[:n_columns].astype(float))


def _eigh(kernel: Array) -> tuple[Array, Array]:
    if (xp := namespace(kernel)) is not np:
        return xp.linalg.eigh(kernel)
    from scipy.linalg import eigh  # NumPy's own would compute in float64

    return eigh(kernel.T, driver="evd", overwrite_a=True, check_finite=False)


def survey(
    X: EncodedBlocks, rows: Rows, backend: Backend, progress: bool
) -> tuple[list[Moments], np.ndarray]:
    """The moments of each block, and K."""
    kernel, parts = X.sweep(functools.partial(_of_block, rows, backend), "Reading" * progress)
    return parts, kernel


def axes_of(kernel: np.ndarray, n_null: int, backend: Backend) -> tuple[np.ndarray, np.ndarray]:
    """s and U, without the axes of the constant and the covariates. K is overwritten."""
    values, vectors = map(np.asarray, backend.compile(_eigh)(backend.put(kernel)))
    first = max(n_null, int(values.searchsorted(_NULL_EIGENVALUE * values[-1])))
    return values[first:].astype(float), vectors[:, first:].astype(float)


def _product(block: Array, columns: Array) -> Array:
    return (block.T @ columns).T


def _cross(
    means: np.ndarray, columns: np.ndarray, backend: Backend, own: slice, block: np.ndarray
) -> tuple[int, np.ndarray]:
    _centre(block, means[own])
    return 0, np.asarray(backend.compile(_product)(backend.put(block), columns))


def scores(
    X: EncodedBlocks,
    rows: Rows,
    moments: Moments,
    response: np.ndarray,
    backend: Backend,
    label: str | None,
) -> np.ndarray:
    """Of a response that is free of the covariates, with each internal column: P×D."""
    columns = (response * np.sqrt(rows.sample_weights)).T.astype(np.float32)
    parts = X.sweep(functools.partial(_cross, moments.columns.mean, columns, backend), label)[1]
    return np.hstack([*parts, np.zeros((len(response), X.further.shape[1]))]) * moments.factor
