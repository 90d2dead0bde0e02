"""The features as the solver holds them: G = XᵀX, or X itself when D > N. Rows carry the square
root of their sample weight.

Anything with a value per row and task, such as Y, is held as a *response* to match: C = YᵀX (P×D)
beside G, and Yᵀ (P×N) beside X.
"""

import itertools
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import scipy.linalg

from ...models._arrays import Array, Blocks, namespace, times_blocks
from .backend import one_blas_thread

_STRIP_ROWS, _STRIP_COLUMNS = 512, 4096
_THREADED_SIZE = 1500
"""Below this, SciPy's threads lose more in contending with NumPy's than they gain."""


class Spectrum(NamedTuple):
    """The eigendecomposition of LᵀGL, for a block-diagonal L."""

    values: Array  # s, (min(N, D),)
    basis: Array  # B: the eigenvectors as rows, each times √s when D > N
    vectors: Array  # those of the matrix that was factorised, as columns: D×D, or N×N


class GramDesign(NamedTuple):
    matrix: Array  # G

    def response(self, weights: Array) -> Array:
        """The response of the fits X Wᵀ."""
        return weights @ self.matrix

    def cross(self, response: Array) -> Array:
        """C = YᵀX."""
        return response

    def dual(self, weights: Array, response: Array) -> Array:
        """Of W and its response, the one whose product with a transposed response is (X Wᵀ)ᵀ Y."""
        return weights

    def squares(self) -> Array:
        """The diagonal of G."""
        return self.matrix.diagonal().clip(0)

    def decompose(self, roots: Blocks) -> Spectrum:
        values, vectors = _eigh_of_lower(times_blocks(times_blocks(self.matrix, roots).T, roots))
        return Spectrum(values, vectors.T, vectors)

    def coordinates(self, response: Array, roots: Blocks, spectrum: Spectrum) -> Array:
        """The array R with R B = C L."""
        return times_blocks(response, roots) @ spectrum.vectors


class RowDesign(NamedTuple):
    matrix: Array  # X

    def response(self, weights: Array) -> Array:
        return (self.matrix @ weights.T).T  # BLAS is quicker this way round

    def cross(self, response: Array) -> Array:
        return response @ self.matrix

    def dual(self, weights: Array, response: Array) -> Array:
        return response

    def squares(self) -> Array:
        """The diagonal of G."""
        return namespace(self.matrix).einsum("nj,nj->j", self.matrix, self.matrix)

    def decompose(self, roots: Blocks) -> Spectrum:
        """Through the N×N matrix X L Lᵀ Xᵀ, which is Woodbury's identity (section 4.1).

        On NumPy, roots in float32 make it work in float32, and leave the basis so.
        """
        white = _times_roots(self.matrix, roots)
        values, vectors = _eigh_of_lower(_lower_gram(white))
        return Spectrum(values, _rotated(white, vectors), vectors.astype(float))

    def coordinates(self, response: Array, roots: Blocks, spectrum: Spectrum) -> Array:
        return response @ spectrum.vectors


type Design = GramDesign | RowDesign


def principal_axes(design: Design) -> tuple[Array, Array]:
    """The eigenvalues of G, and as columns the axes that a response has its coordinates on."""
    is_gram = isinstance(design, GramDesign)
    return _eigh_of_lower(design.matrix if is_gram else _lower_gram(design.matrix))


def _times_roots(matrix: Array, roots: Blocks) -> Array:
    """A new array. Roots in float32 are those of single features."""
    if roots[0].dtype == np.float32:
        return np.multiply(matrix, roots[0].ravel(), dtype=np.float32)
    return times_blocks(matrix, roots)


def _rotated(white: Array, vectors: Array) -> Array:
    """vectorsᵀ·white. NumPy overwrites ``white``, which spares a copy of the size of X."""
    if not isinstance(white, np.ndarray):
        return vectors.T @ white
    for start in range(0, white.shape[1], _STRIP_COLUMNS):
        strip = white[:, start : start + _STRIP_COLUMNS]
        strip[:] = vectors.T @ strip
    return white


def _eigh_of_lower(matrix: Array) -> tuple[Array, Array]:
    """The eigendecomposition of a positive semidefinite matrix, read from its lower triangle.

    One in float32 is overwritten.
    """
    xp = namespace(matrix)
    if matrix.dtype == np.float32:  # NumPy's own would compute in float64
        with one_blas_thread() if len(matrix) < _THREADED_SIZE else nullcontext():
            values, vectors = scipy.linalg.eigh(
                matrix.T, lower=False, driver="evd", overwrite_a=True, check_finite=False
            )
    else:
        values, vectors = xp.linalg.eigh(
            matrix, **({} if xp is np else {"symmetrize_input": False})
        )
    return xp.maximum(values, 0).astype(float), vectors


def _lower_gram(rows: Array) -> Array:
    """The lower triangle of rows·rowsᵀ. NumPy sees the symmetry; JAX is spared it by strips."""
    xp, n_rows = namespace(rows), len(rows)
    if xp is np:
        return rows @ rows.T
    edges = np.linspace(0, n_rows, 2 + min(n_rows // _STRIP_ROWS, 4)).astype(int)
    strips = [(rows[a:b] @ rows[:b].T, n_rows - b) for a, b in itertools.pairwise(edges)]
    return xp.vstack([xp.pad(strip, [(0, 0), (0, width)]) for strip, width in strips])
