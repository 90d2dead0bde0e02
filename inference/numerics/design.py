"""A design holds the features for the solver: as G = XᵀX, or as X itself when D > N.

Each row of X has been multiplied by the square root of its sample weight.

An N×P array with a value for each row and task, such as Y, is held in a form that matches the
design, called its *response*:

    design        holds       response of Y
    GramDesign    G, D×D      YᵀX, P×D
    RowDesign     X, N×D      Yᵀ, P×N

The two designs have the same methods, so most code need not know which it has.
"""

import itertools
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import scipy.linalg

from ...models._arrays import Array, Blocks, namespace, times_blocks
from .backend import one_blas_thread

# JAX forms the lower triangle of XXᵀ in horizontal strips, with one more for each so many rows.
_ROWS_PER_STRIP = 512
# Each strip is a separate product to compile, and further strips would save little arithmetic.
_MAX_STRIPS = 5
# NumPy rotates X in place, so many columns at a time, to keep the temporary array small.
_COLUMNS_PER_STRIP = 4096
# On smaller matrices, SciPy's threads lose more by contending with NumPy's than they gain.
_MIN_THREADED_SIZE = 1500


class Spectrum(NamedTuple):
    """This is the eigendecomposition of LᵀGL, for a block-diagonal L.

    When D ≤ N, LᵀGL = Bᵀ diag(s) B. When D > N, LᵀGL = BᵀB.
    """

    values: Array  # s, the eigenvalues, (min(N, D),)
    basis: Array  # B, the eigenvectors as rows, each times √s when D > N, (min(N, D), D)
    vectors: Array  # as columns, the eigenvectors of the matrix that was factorised: D×D or N×N


class GramDesign(NamedTuple):
    """This design holds G = XᵀX, whose size does not grow with the number of rows."""

    matrix: Array  # G, D×D

    def response(self, weights: Array) -> Array:
        """Return the response of the fitted values XWᵀ, which is WG, P×D."""
        return weights @ self.matrix

    def cross(self, response: Array) -> Array:
        """Return YᵀX, P×D, from the response of Y."""
        return response

    def dual(self, weights: Array, response: Array) -> Array:
        """Return the array U for which U·(response of Y)ᵀ = (XWᵀ)ᵀY, whatever Y is.

        The arguments are W and the response of its fitted values. For this design U is W.
        """
        return weights

    def squares(self) -> Array:
        """Return each feature's sum of squares, which is the diagonal of G."""
        return self.matrix.diagonal().clip(0)

    def decompose(self, roots: Blocks) -> Spectrum:
        """Decompose LᵀGL, where ``roots`` are the blocks of L."""
        gram_times_roots = times_blocks(self.matrix, roots)
        values, vectors = _eigh_of_lower(times_blocks(gram_times_roots.T, roots))
        return Spectrum(values, vectors.T, vectors)

    def coordinates(self, response: Array, roots: Blocks, spectrum: Spectrum) -> Array:
        """Return the array R, (P, min(N, D)), for which RB = YᵀXL."""
        return times_blocks(response, roots) @ spectrum.vectors


class RowDesign(NamedTuple):
    """This design holds X, so that no D×D array is formed when D > N."""

    matrix: Array  # X, N×D

    def response(self, weights: Array) -> Array:
        """Return the response of the fitted values XWᵀ, which is WXᵀ, P×N."""
        return (self.matrix @ weights.T).T  # BLAS is quicker this way round.

    def cross(self, response: Array) -> Array:
        """Return YᵀX, P×D, from the response of Y."""
        return response @ self.matrix

    def dual(self, weights: Array, response: Array) -> Array:
        """Return the array U for which U·(response of Y)ᵀ = (XWᵀ)ᵀY, whatever Y is.

        The arguments are W and the response of its fitted values. For this design U is the latter.
        """
        return response

    def squares(self) -> Array:
        """Return each feature's sum of squares, which is the diagonal of G."""
        return namespace(self.matrix).einsum("nj,nj->j", self.matrix, self.matrix)

    def decompose(self, roots: Blocks) -> Spectrum:
        """Decompose LᵀGL through the N×N matrix XLLᵀXᵀ, where ``roots`` are the blocks of L.

        This amounts to Woodbury's identity (section 4.1 of the paper). On NumPy, roots in float32
        make the work run in float32, and the basis is then returned in float32.
        """
        scaled_rows = _times_roots(self.matrix, roots)
        values, vectors = _eigh_of_lower(_lower_gram(scaled_rows))
        basis = _rotate_rows(scaled_rows, vectors)
        return Spectrum(values, basis, vectors.astype(float))

    def coordinates(self, response: Array, roots: Blocks, spectrum: Spectrum) -> Array:
        """Return the array R, (P, min(N, D)), for which RB = YᵀXL."""
        return response @ spectrum.vectors


type Design = GramDesign | RowDesign


def principal_components(design: Design) -> tuple[Array, Array]:
    """Return the eigenvalues and eigenvectors of XᵀX, or of XXᵀ if the design holds X.

    Either way, a response times the eigenvectors has a column for each principal component.
    """
    if isinstance(design, GramDesign):
        return _eigh_of_lower(design.matrix)
    return _eigh_of_lower(_lower_gram(design.matrix))


def _times_roots(matrix: Array, roots: Blocks) -> Array:
    """Return XL as a new array, in the precision of the roots."""
    if roots[0].dtype == np.float32:
        # Roots come in float32 only when every group is a single feature, so L is diagonal.
        return np.multiply(matrix, roots[0].ravel(), dtype=np.float32)
    return times_blocks(matrix, roots)


def _rotate_rows(rows: Array, vectors: Array) -> Array:
    """Return vectorsᵀ·rows. On NumPy this overwrites ``rows``, to save a copy the size of X."""
    if not isinstance(rows, np.ndarray):
        return vectors.T @ rows
    for start in range(0, rows.shape[1], _COLUMNS_PER_STRIP):
        strip = rows[:, start : start + _COLUMNS_PER_STRIP]
        strip[:] = vectors.T @ strip
    return rows


def _eigh_of_lower(matrix: Array) -> tuple[Array, Array]:
    """Return the eigenvalues and eigenvectors of a positive semidefinite matrix.

    Only its lower triangle is read. A matrix in float32 is overwritten.
    """
    xp = namespace(matrix)
    if matrix.dtype == np.float32:
        # NumPy's eigh would compute in float64, so SciPy's is used.
        with one_blas_thread() if len(matrix) < _MIN_THREADED_SIZE else nullcontext():
            values, vectors = scipy.linalg.eigh(
                matrix.T, lower=False, driver="evd", overwrite_a=True, check_finite=False
            )
    elif xp is np:
        values, vectors = xp.linalg.eigh(matrix)
    else:
        values, vectors = xp.linalg.eigh(matrix, symmetrize_input=False)
    return xp.maximum(values, 0).astype(float), vectors


def _lower_gram(rows: Array) -> Array:
    """Return a matrix whose lower triangle is that of rows·rowsᵀ.

    NumPy notices that the product is symmetric, and halves its work. JAX does not, so it is given
    horizontal strips that each stop at the diagonal.
    """
    xp = namespace(rows)
    if xp is np:
        return rows @ rows.T
    n_rows = len(rows)
    n_strips = min(1 + n_rows // _ROWS_PER_STRIP, _MAX_STRIPS)
    edges = np.linspace(0, n_rows, n_strips + 1).astype(int)
    strips = [rows[start:stop] @ rows[:stop].T for start, stop in itertools.pairwise(edges)]
    return xp.vstack([xp.pad(strip, [(0, 0), (0, n_rows - strip.shape[1])]) for strip in strips])
