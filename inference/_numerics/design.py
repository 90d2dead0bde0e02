"""The features as the solver holds them: G = XᵀX, or X itself when D > N. Rows carry the square
root of their frequency.

Anything with a value per row and task, such as Y, is held as a *response* to match: C = YᵀX (P×D)
beside G, and Yᵀ (P×N) beside X. Both designs have the same methods.
"""

import itertools
from typing import NamedTuple

import numpy as np

from ...models._arrays import Array, namespace
from ...models._blocks import Blocks, times_blocks

_STRIP_ROWS = 512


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

    def dual(self, weights: Array) -> Array:
        """The matrix whose product with a transposed response is (X Wᵀ)ᵀ Y."""
        return weights

    def fit_squares(self, weights: Array) -> Array:
        """The diagonal of W G Wᵀ."""
        return (weights * self.response(weights)).sum(1)

    def decompose(self, roots: Blocks) -> Spectrum:
        values, vectors = _eigh_of_lower(times_blocks(times_blocks(self.matrix, roots).T, roots))
        return Spectrum(values, vectors.T, vectors)

    def coordinates(self, response: Array, roots: Blocks, spectrum: Spectrum) -> Array:
        """The array R with R B = C L."""
        return times_blocks(response, roots) @ spectrum.vectors


class RowDesign(NamedTuple):
    matrix: Array  # X

    def response(self, weights: Array) -> Array:
        return weights @ self.matrix.T

    def cross(self, response: Array) -> Array:
        return response @ self.matrix

    def dual(self, weights: Array) -> Array:
        return self.response(weights)

    def fit_squares(self, weights: Array) -> Array:
        return (self.response(weights) ** 2).sum(1)

    def decompose(self, roots: Blocks) -> Spectrum:
        """Through the N×N matrix X L Lᵀ Xᵀ, which is Woodbury's identity (section 4.1)."""
        white = times_blocks(self.matrix, roots)
        values, vectors = _eigh_of_lower(_lower_gram(white))
        return Spectrum(values, vectors.T @ white, vectors)

    def coordinates(self, response: Array, roots: Blocks, spectrum: Spectrum) -> Array:
        return response @ spectrum.vectors


type Design = GramDesign | RowDesign


def _eigh_of_lower(matrix: Array) -> tuple[Array, Array]:
    """The eigendecomposition of a positive semidefinite matrix, read from its lower triangle."""
    xp = namespace(matrix)
    options = {} if xp is np else {"symmetrize_input": False}
    values, vectors = xp.linalg.eigh(matrix, **options)
    return xp.maximum(values, 0), vectors


def _lower_gram(rows: Array) -> Array:
    """The lower triangle of rows·rowsᵀ. NumPy sees the symmetry; JAX is spared it by strips."""
    xp, n_rows = namespace(rows), len(rows)
    if xp is np:
        return rows @ rows.T
    edges = np.linspace(0, n_rows, 2 + min(n_rows // _STRIP_ROWS, 4)).astype(int)
    strips = [(rows[a:b] @ rows[:b].T, n_rows - b) for a, b in itertools.pairwise(edges)]
    return xp.vstack([xp.pad(strip, [(0, 0), (0, width)]) for strip, width in strips])
