"""This module solves for the Gaussian posterior of W, P×D, which VI, EP and NUTS all need.

Its precision is

    Ψ⁻¹ ⊗ G + S⁻¹ ⊗ A

    Ψ    the covariance of the noise, P×P
    G    XᵀX, D×D
    S    the prior covariance between tasks, P×P
    A    the prior precision between features, D×D and block-diagonal

A enters through a block-diagonal root L, with LLᵀ = A⁻¹. One eigendecomposition on the side of the
tasks and one on the side of the features diagonalise the whole, so no PD×PD matrix is formed.

Below, δW is W minus its posterior mean, and ⟨·⟩ is a posterior expectation.
"""

from typing import Any, NamedTuple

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

# A rotated task's variance is at least this fraction of the largest, despite any rounding.
_MIN_VARIANCE_RATIO = 1e-15


class TaskRotation(NamedTuple):
    """This is the matrix F for which FΨFᵀ = I and FSFᵀ = diag(variances).

    The rows of FW are the *rotated tasks*. They are independent under both prior and posterior.
    """

    forward: Array  # F, P×P
    backward: Array  # F⁻¹
    variances: Array  # in decreasing order, (P,)

    @property
    def mean_variance(self) -> Array:
        """Return tr(S)/P, the mean prior variance of the original tasks."""
        return (self.backward**2 @ self.variances).mean()


def _lowest_eigh(matrix: np.ndarray, n_lowest: int) -> tuple[np.ndarray, np.ndarray]:
    """Decompose a symmetric matrix, with all but its lowest eigenvalues replaced by their mean.

    The eigenvectors of that repeated eigenvalue are any orthonormal basis of the remaining space.
    """
    if not np.isfinite(matrix).all():
        raise np.linalg.LinAlgError
    with one_blas_thread():
        lowest_values, lowest_vectors = scipy.linalg.eigh(matrix, subset_by_index=(0, n_lowest - 1))
        vectors = scipy.linalg.qr(lowest_vectors)[0]
    n_pooled = len(matrix) - n_lowest
    pooled_value = (np.trace(matrix) - lowest_values.sum()) / n_pooled
    return np.append(lowest_values, [pooled_value] * n_pooled), vectors


def _inverse_of_lower(root: Array) -> Array:
    """Invert a lower triangular matrix. NumPy's general inverse would take six times as long."""
    if not isinstance(root, np.ndarray):
        return namespace(root).linalg.inv(root)
    inverse, is_singular = scipy.linalg.lapack.dtrtri(root, lower=True)
    if is_singular:
        raise np.linalg.LinAlgError
    return inverse


def rotate_tasks(noise_root: Array, covariance: Array, n_leading: int = 0) -> TaskRotation:
    """Diagonalise the prior covariance S and the noise covariance Ψ together.

    ``noise_root`` is the Cholesky factor of Ψ or, if Ψ is diagonal, just that factor's diagonal.

    If ``n_leading`` is positive, only so many rotated tasks keep their own variances, and the
    remaining tasks are pooled at their mean variance. That works on NumPy only.
    """
    xp = namespace(noise_root, covariance)

    def eigh(matrix: Any) -> tuple[Array, Array]:
        return _lowest_eigh(matrix, n_leading) if n_leading else xp.linalg.eigh(matrix)

    # Eigenvalues come in increasing order, so S is negated to put the largest variance first.
    if noise_root.ndim == 1:
        negated_variances, vectors = eigh(-covariance / xp.outer(noise_root, noise_root))
        forward = vectors.T / noise_root
        backward = noise_root[:, None] * vectors
    else:
        whiten = _inverse_of_lower(noise_root)
        negated_variances, vectors = eigh(-whiten @ covariance @ whiten.T)
        forward = vectors.T @ whiten
        backward = noise_root @ vectors
    min_variance = -_MIN_VARIANCE_RATIO * negated_variances[0]
    return TaskRotation(forward, backward, xp.maximum(-negated_variances, min_variance))


class Covariance(NamedTuple):
    """This is the posterior covariance of W, in factored form.

    Write W = TW̃, where the rows of W̃ are the independent rotated tasks. With B and s from the
    design's ``Spectrum``, and α and β from ``gains``, rotated task k has

        Cov(W̃_k) = L (α_k I + Bᵀ diag(β_k) B) Lᵀ
    """

    roots: Blocks  # L
    basis: Array  # B, (min(N, D), D)
    spectrum: Array  # s, (min(N, D),)
    task_basis: Array  # T = F⁻¹, P×P
    task_precision: Array  # ρ, (P,): rotated task k has the prior precision ρ_k A

    @property
    def is_low_rank(self) -> bool:
        """Say whether D > N. If so, the term in B is a low-rank correction to the prior's α_k I."""
        return self.basis.shape[0] < self.basis.shape[1]

    def axis_variances(self) -> Array:
        """Return 1/(s + ρ_k), each rotated task's variance on each eigenvector, (P, min(N, D))."""
        return 1 / (self.spectrum + self.task_precision[:, None])

    def unit_eigenvectors(self, indices: Array) -> Array:
        """Return the eigenvectors with these indices: rows of B, each scaled to length 1."""
        lengths = self.spectrum[indices, None] ** 0.5 if self.is_low_rank else 1
        return self.basis[indices] / lengths

    def gains(self) -> tuple[Array, Array]:
        """Return the coefficients α, (P,), and β, (P, min(N, D)), of the factored form."""
        rho = self.task_precision
        variances = self.axis_variances()
        if self.is_low_rank:
            return 1 / rho, -variances / rho[:, None]
        return 0 * rho, variances

    def degrees_of_freedom(self) -> Array:
        """Return tr(G Cov(W̃_k)), the effective number of weights of each rotated task, (P,)."""
        return self.axis_variances() @ self.spectrum

    def fit_variance(self) -> Array:
        """Return Σ_n Var(w_pᵀx_n), the total variance of each task's fitted values, (P,)."""
        return self.task_basis**2 @ self.degrees_of_freedom()

    def task_traces(self, precision: Blocks) -> Array:
        """Return ⟨δW A δWᵀ⟩, P×P, for any block-diagonal A, given as ``precision``."""
        whitened = tuple(  # LᵀAL
            root.mT @ block @ root for root, block in zip(self.roots, precision, strict=True)
        )
        alpha, beta = self.gains()
        trace = sum(block.diagonal(axis1=1, axis2=2).sum() for block in whitened)
        along_basis = (times_blocks(self.basis, whitened) * self.basis).sum(1)
        rotated_traces = alpha * trace + beta @ along_basis
        return (self.task_basis * rotated_traces) @ self.task_basis.T

    def feature_blocks(self, task_matrix: Array) -> Blocks:
        """Return ⟨δW_iᵀ M δW_i⟩, D_i×D_i, for each group i. M, ``task_matrix``, is any P×P."""
        xp = namespace(task_matrix)
        alpha, beta = self.gains()
        # The rotated tasks are independent, so only the diagonal of TᵀMT matters.
        task_weights = (self.task_basis * (task_matrix @ self.task_basis)).sum(0)
        total_alpha = task_weights @ alpha
        total_beta = task_weights @ beta
        blocks = diagonal_blocks(self.basis * total_beta[:, None], self.basis, self.roots)
        return tuple(
            root @ (block + total_alpha * xp.eye(block.shape[1])) @ root.mT
            for root, block in zip(self.roots, blocks, strict=True)
        )

    def log_determinant(self) -> Array:
        """Return the log determinant of the whole PD×PD covariance.

        It is 2P ln|L| + 2D ln|T| − Σ_k Σ_j ln(s_j + ρ_k), where s is padded with zeros to length D.
        """
        xp = namespace(self.basis)
        rho = self.task_precision
        n_eigenvalues, n_features = self.basis.shape
        return (
            2 * len(rho) * sum(log_root_determinant(root).sum() for root in self.roots)
            + 2 * n_features * xp.linalg.slogdet(self.task_basis)[1]
            - xp.log(self.spectrum + rho[:, None]).sum()
            - (n_features - n_eigenvalues) * xp.log(rho).sum()
        )

    def color(self, noise: Array) -> Array:
        """Turn standard normal noise, (..., P, D), into draws of δW L⁻ᵀ.

        Multiplying the result by Lᵀ gives draws of δW.
        """
        rho = self.task_precision[:, None]
        precisions = self.spectrum + rho
        if self.is_low_rank:
            # Draw from the prior, and shrink the draw along the directions that the data inform.
            shrinkage = 1 / (precisions + (rho * precisions) ** 0.5)
            correction = (noise @ self.basis.T * shrinkage) @ self.basis
            rotated = (noise - correction) / rho**0.5
        else:
            rotated = (noise / precisions**0.5) @ self.basis
        return self.task_basis @ rotated


class Solution(NamedTuple):
    """This is the posterior of W, with the intermediate results that callers reuse."""

    mean: Array  # P×D
    covariance: Covariance
    rotated_shift: Array  # F (posterior mean − prior mean), P×D
    by_axis: Array  # the R for which that shift is R B Lᵀ, (P, min(N, D))
    eigenvectors: Array  # ``Spectrum.vectors``

    @property
    def spectrum(self) -> Spectrum:
        """Return the decomposition of the design, for another solve with the same roots."""
        return Spectrum(self.covariance.spectrum, self.covariance.basis, self.eigenvectors)


def solve(
    design: Design,
    response: Array,
    roots: Blocks,
    tasks: TaskRotation,
    location: Array,
    spectrum: Spectrum | None = None,
) -> Solution:
    """Condition the matrix normal prior W ~ MN(location, S, A⁻¹) on targets with the noise Ψ.

    ``response`` holds the targets in the design's form, ``roots`` are the blocks of L, and
    ``tasks`` carries S and Ψ. Pass ``spectrum`` if ``design.decompose(roots)`` is already at hand.
    """
    if spectrum is None:
        spectrum = design.decompose(roots)
    covariance = Covariance(
        roots=roots,
        basis=spectrum.basis,
        spectrum=spectrum.values,
        task_basis=tasks.backward,
        task_precision=1 / tasks.variances,
    )
    rotated_residual = tasks.forward @ (response - design.response(location))
    residual_coordinates = design.coordinates(rotated_residual, roots, spectrum)
    shift_coordinates = residual_coordinates * covariance.axis_variances()
    # The cast keeps a basis in float32 from being copied to float64.
    whitened_shift = shift_coordinates.astype(spectrum.basis.dtype) @ spectrum.basis
    rotated_shift = times_blocks(whitened_shift, transpose(roots))
    return Solution(
        mean=location + tasks.backward @ rotated_shift,
        covariance=covariance,
        rotated_shift=rotated_shift,
        by_axis=shift_coordinates,
        eigenvectors=spectrum.vectors,
    )
