"""The Gaussian over W with precision Ψ⁻¹ ⊗ G + S⁻¹ ⊗ A, which VI, EP and NUTS share.

One eigendecomposition on the task side and one on the feature side diagonalise it. The second is
D×D, or N×N by Woodbury's identity when D > N. A enters through a block-diagonal root L, with
LLᵀ = A⁻¹.
"""

import itertools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from ...models._layout import Blocks, diagonal_blocks, log_root_determinant, times_blocks, transpose

_STRIP_ROWS = 512


class Design(NamedTuple):
    """G = XᵀX, or X itself when D > N; either way with rows weighted.

    Targets are held as a *response*: C = YᵀX (P×D) beside G, and Yᵀ (P×N) beside X.
    """

    matrix: Array

    @property
    def is_wide(self) -> bool:
        return self.matrix.shape[0] < self.matrix.shape[1]

    def response(self, weights: Array) -> Array:
        """The response of the targets X Wᵀ."""
        return weights @ self.matrix.T

    def cross(self, response: Any) -> Any:
        """C = YᵀX."""
        return response @ self.matrix if self.is_wide else response

    def inner(self, weights: Array, response: Array) -> Array:
        """(X Wᵀ)ᵀ Y, P×P."""
        return (self.response(weights) if self.is_wide else weights) @ response.T

    def inner_diagonal(self, weights: Array, response: Array) -> Array:
        return ((self.response(weights) if self.is_wide else weights) * response).sum(1)


class TaskRotation(NamedTuple):
    """F and F⁻¹ with FΨFᵀ = I and FSFᵀ = diag(variances), the largest first."""

    forward: Array
    backward: Array
    variances: Array


def rotate_tasks(noise_root: Array, covariance: Array) -> TaskRotation:
    """Diagonalise S against Ψ, given Ψ's Cholesky factor, or its deviations if it is diagonal."""
    if noise_root.ndim == 1:
        values, vectors = jnp.linalg.eigh(-covariance / jnp.outer(noise_root, noise_root))
        forward, backward = vectors.T / noise_root, noise_root[:, None] * vectors
    else:
        whiten = solve_triangular(noise_root, jnp.eye(len(noise_root)), lower=True)
        values, vectors = jnp.linalg.eigh(-whiten @ covariance @ whiten.T)
        forward, backward = vectors.T @ whiten, noise_root @ vectors
    return TaskRotation(forward, backward, jnp.maximum(-values, -1e-15 * values[0]))


class Covariance(NamedTuple):
    """Cov(W). The rotated tasks, W = T W̃, are independent, and with B the basis

        Cov(W̃_k) = L (α_k I + Bᵀ diag(β_k) B) Lᵀ.

    B holds the eigenvectors of LᵀGL, each multiplied by the root of its eigenvalue when D > N.
    """

    roots: Any  # L
    basis: Any  # B, (min(N, D), D)
    spectrum: Any  # s, the eigenvalues
    task_basis: Any  # T, P×P
    task_precision: Any  # ρ: rotated task k has the prior precision ρ_k A

    @property
    def is_wide(self) -> bool:
        return self.basis.shape[0] < self.basis.shape[1]

    def gains(self) -> tuple[Any, Any]:
        """α, (P,), and β, (P, min(N, D))."""
        rho = self.task_precision
        inverse = 1 / (self.spectrum + rho[:, None])
        return (1 / rho, -inverse / rho[:, None]) if self.is_wide else (0 * rho, inverse)

    def degrees_of_freedom(self) -> Any:
        """tr(G Cov(W̃_k)) for each rotated task."""
        return (self.spectrum / (self.spectrum + self.task_precision[:, None])).sum(1)

    def task_traces(self, precision: Blocks) -> Array:
        """⟨δW A δWᵀ⟩, P×P, for any block-diagonal A."""
        white = tuple(r.mT @ a @ r for r, a in zip(self.roots, precision, strict=True))
        alpha, beta = self.gains()
        traces = alpha * sum(jnp.einsum("gaa->", block) for block in white)
        traces += beta @ (times_blocks(self.basis, white) * self.basis).sum(1)
        return (self.task_basis * traces) @ self.task_basis.T

    def white_blocks(self, task_weights: Array) -> Blocks:
        """The diagonal blocks of Σ_k weight_k L⁻¹ Cov(W̃_k) L⁻ᵀ."""
        alpha, beta = self.gains()
        blocks = diagonal_blocks(
            self.basis * (task_weights @ beta)[:, None], self.basis, self.roots
        )
        return tuple(b + task_weights @ alpha * jnp.eye(b.shape[1]) for b in blocks)

    def feature_blocks(self, task_matrix: Array) -> Blocks:
        """⟨δW_iᵀ M δW_i⟩ for each group, for any P×P matrix M."""
        white = self.white_blocks((self.task_basis * (task_matrix @ self.task_basis)).sum(0))
        return tuple(r @ b @ r.mT for r, b in zip(self.roots, white, strict=True))

    def log_determinant(self) -> Array:
        (n_axes, n_features), rho = self.basis.shape, self.task_precision
        total = 2 * len(rho) * sum(log_root_determinant(root).sum() for root in self.roots)
        total += 2 * n_features * jnp.linalg.slogdet(self.task_basis)[1]
        total -= jnp.log(self.spectrum + rho[:, None]).sum()
        return total - (n_features - n_axes) * jnp.log(rho).sum()

    def color(self, noise: Any) -> Any:
        """Turn standard normal noise, (..., P, D), into δW L⁻ᵀ."""
        rho = self.task_precision[:, None]
        total = self.spectrum + rho
        if self.is_wide:
            shrink = 1 / (total + (rho * total) ** 0.5)
            white = (noise - (noise @ self.basis.T * shrink) @ self.basis) / rho**0.5
        else:
            white = (noise / total**0.5) @ self.basis
        return self.task_basis @ white


class Solution(NamedTuple):
    """The posterior of W. ``row_axes`` (N×N) are the eigenvectors of X A⁻¹ Xᵀ when D > N."""

    mean: Array
    covariance: Covariance
    rotated_shift: Array  # F (mean − location)
    row_axes: Array | None


def _lower_gram(rows: Array) -> Array:
    """rows·rowsᵀ, leaving out most of the upper triangle, which eigh does not read."""
    n_rows = len(rows)
    edges = np.linspace(0, n_rows, 2 + min(n_rows // _STRIP_ROWS, 4)).astype(int)
    strips = [(rows[a:b] @ rows[:b].T, n_rows - b) for a, b in itertools.pairwise(edges)]
    return jnp.vstack([jnp.pad(strip, [(0, 0), (0, width)]) for strip, width in strips])


def solve(
    design: Design, response: Array, roots: Blocks, tasks: TaskRotation, location: Array
) -> Solution:
    """Condition the prior W ~ MN(location, S, A⁻¹) on a response observed with noise Ψ."""
    precision = 1 / tasks.variances
    residual = tasks.forward @ (response - design.response(location))
    white = times_blocks(design.matrix, roots)
    if design.is_wide:
        spectrum, row_axes = jnp.linalg.eigh(_lower_gram(white), symmetrize_input=False)
        basis, projected = row_axes.T @ white, residual @ row_axes
    else:
        spectrum, axes = jnp.linalg.eigh(times_blocks(white.T, roots), symmetrize_input=False)
        basis, projected, row_axes = axes.T, times_blocks(residual, roots) @ axes, None
    spectrum = jnp.maximum(spectrum, 0)
    shift = times_blocks((projected / (spectrum + precision[:, None])) @ basis, transpose(roots))
    covariance = Covariance(roots, basis, spectrum, tasks.backward, precision)
    return Solution(location + tasks.backward @ shift, covariance, shift, row_axes)
