"""The Gaussian over W with precision Ψ⁻¹ ⊗ G + S⁻¹ ⊗ A, which VI, EP and NUTS share.

Ψ is the noise covariance and G = XᵀX. The prior has the covariance S between tasks, and the
block-diagonal precision A between features, which enters through a root L with LLᵀ = A⁻¹. One
eigendecomposition on the task side and one on the feature side diagonalise the whole.
"""

import functools
from typing import NamedTuple

import numpy as np
import scipy.linalg

from ...models._arrays import (
    Array,
    Blocks,
    diagonal_blocks,
    log_root_determinant,
    namespace,
    times_blocks,
    transpose,
)
from .backend import one_blas_thread
from .design import Design, Spectrum


class TaskRotation(NamedTuple):
    """F and F⁻¹ with FΨFᵀ = I and FSFᵀ = diag(variances), the largest first.

    The rows of FW are the *rotated tasks*, which are independent under prior and posterior.
    """

    forward: Array
    backward: Array
    variances: Array

    @property
    def mean_variance(self) -> Array:
        """tr S/P."""
        return (self.backward**2 @ self.variances).mean()


def _lowest_eigh(matrix: np.ndarray, n_lowest: int) -> tuple[np.ndarray, np.ndarray]:
    """These eigenvalues and their vectors; then the mean of the rest, and any axes that span it."""
    if not np.isfinite(matrix).all():
        raise np.linalg.LinAlgError
    with one_blas_thread():
        values, lowest = scipy.linalg.eigh(matrix, subset_by_index=(0, n_lowest - 1))
        vectors = scipy.linalg.qr(lowest)[0]
    n_rest = len(matrix) - n_lowest
    return np.append(values, [(np.trace(matrix) - values.sum()) / n_rest] * n_rest), vectors


def rotate_tasks(noise_root: Array, covariance: Array, n_leading: int = 0) -> TaskRotation:
    """Diagonalise S against Ψ, given Ψ's Cholesky factor, or that factor's diagonal alone.

    With ``n_leading``, on NumPy, S is first made to have one variance for all but so many tasks.
    """
    xp = namespace(noise_root, covariance)
    eigh = functools.partial(_lowest_eigh, n_lowest=n_leading) if n_leading else xp.linalg.eigh
    if noise_root.ndim == 1:
        values, vectors = eigh(-covariance / xp.outer(noise_root, noise_root))
        forward, backward = vectors.T / noise_root, noise_root[:, None] * vectors
    else:
        whiten = xp.linalg.inv(noise_root)
        values, vectors = eigh(-whiten @ covariance @ whiten.T)
        forward, backward = vectors.T @ whiten, noise_root @ vectors
    return TaskRotation(forward, backward, xp.maximum(-values, -1e-15 * values[0]))


class Covariance(NamedTuple):
    """Cov(W). With W = T W̃, and B and s from the design's ``Spectrum``,

    Cov(W̃_k) = L (α_k I + Bᵀ diag(β_k) B) Lᵀ.
    """

    roots: Blocks  # L
    basis: Array  # B, (min(N, D), D)
    spectrum: Array  # s
    task_basis: Array  # T = F⁻¹, P×P
    task_precision: Array  # ρ: rotated task k has the prior precision ρ_k A

    @property
    def is_low_rank(self) -> bool:
        """Whether B has fewer rows than columns, and so is a correction to the prior's α_k I."""
        return self.basis.shape[0] < self.basis.shape[1]

    def axis_variances(self) -> Array:
        """1/(s + ρ_k), (P, min(N, D))."""
        return 1 / (self.spectrum + self.task_precision[:, None])

    def unit_axes(self, axes: Array) -> Array:
        """These rows of B, each of length 1."""
        return self.basis[axes] / (self.spectrum[axes, None] ** 0.5 if self.is_low_rank else 1)

    def gains(self) -> tuple[Array, Array]:
        """α, (P,), and β, (P, min(N, D))."""
        rho, variances = self.task_precision, self.axis_variances()
        return (1 / rho, -variances / rho[:, None]) if self.is_low_rank else (0 * rho, variances)

    def degrees_of_freedom(self) -> Array:
        """tr(G Cov(W̃_k)) for each rotated task."""
        return self.axis_variances() @ self.spectrum

    def fit_variance(self) -> Array:
        """Σ_n Var(w_pᵀx_n) for each task."""
        return self.task_basis**2 @ self.degrees_of_freedom()

    def task_traces(self, precision: Blocks) -> Array:
        """⟨δW A δWᵀ⟩, P×P, for any block-diagonal A."""
        white = tuple(r.mT @ a @ r for r, a in zip(self.roots, precision, strict=True))
        alpha, beta = self.gains()
        of_identity = sum(block.diagonal(axis1=1, axis2=2).sum() for block in white)
        by_axis = (times_blocks(self.basis, white) * self.basis).sum(1)
        return (self.task_basis * (alpha * of_identity + beta @ by_axis)) @ self.task_basis.T

    def feature_blocks(self, task_matrix: Array) -> Blocks:
        """⟨δW_iᵀ M δW_i⟩ for each group, for any P×P matrix M."""
        xp, (alpha, beta) = namespace(task_matrix), self.gains()
        proportions = (self.task_basis * (task_matrix @ self.task_basis)).sum(0)
        blocks = diagonal_blocks(self.basis * (proportions @ beta)[:, None], self.basis, self.roots)
        return tuple(
            root @ (block + proportions @ alpha * xp.eye(block.shape[1])) @ root.mT
            for root, block in zip(self.roots, blocks, strict=True)
        )

    def log_determinant(self) -> Array:
        xp, rho = namespace(self.basis), self.task_precision
        n_axes, n_features = self.basis.shape
        return (
            2 * len(rho) * sum(log_root_determinant(root).sum() for root in self.roots)
            + 2 * n_features * xp.linalg.slogdet(self.task_basis)[1]
            - xp.log(self.spectrum + rho[:, None]).sum()
            - (n_features - n_axes) * xp.log(rho).sum()
        )

    def color(self, noise: Array) -> Array:
        """Turn standard normal noise, (..., P, D), into δW L⁻ᵀ."""
        rho = self.task_precision[:, None]
        total = self.spectrum + rho
        if self.is_low_rank:
            shrink = 1 / (total + (rho * total) ** 0.5)
            white = (noise - (noise @ self.basis.T * shrink) @ self.basis) / rho**0.5
        else:
            white = (noise / total**0.5) @ self.basis
        return self.task_basis @ white


class Solution(NamedTuple):
    """The posterior of W."""

    mean: Array
    covariance: Covariance
    rotated_shift: Array  # F (mean − location)
    by_axis: Array  # the R that makes that R B Lᵀ
    eigenvectors: Array  # those of ``Spectrum``

    @property
    def spectrum(self) -> Spectrum:
        return Spectrum(self.covariance.spectrum, self.covariance.basis, self.eigenvectors)


def solve(
    design: Design,
    response: Array,
    roots: Blocks,
    tasks: TaskRotation,
    location: Array,
    spectrum: Spectrum | None = None,
) -> Solution:
    """Condition the prior W ~ MN(location, S, A⁻¹) on a response observed with noise Ψ.

    ``spectrum`` is the design's under these roots, if that is at hand.
    """
    spectrum = spectrum or design.decompose(roots)
    covariance = Covariance(
        roots=roots,
        basis=spectrum.basis,
        spectrum=spectrum.values,
        task_basis=tasks.backward,
        task_precision=1 / tasks.variances,
    )
    residual = tasks.forward @ (response - design.response(location))
    by_axis = design.coordinates(residual, roots, spectrum) * covariance.axis_variances()
    shift = times_blocks(by_axis.astype(spectrum.basis.dtype) @ spectrum.basis, transpose(roots))
    return Solution(location + tasks.backward @ shift, covariance, shift, by_axis, spectrum.vectors)
