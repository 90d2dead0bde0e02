"""This module checks the covariances that a user declares in code, and matches them to the data.

Σ or Ω_i can be *declared* as a ``priors.Covariance``, or as a NumPyro distribution of matrices.
Such a declaration is *learnt* unless it is a ``Covariance`` whose values are all fixed.
"""

import dataclasses
import sys
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from ._arrays import Array
from ._covariance_priors import Covariance
from ._hyperparameters import is_traced, learnt_ranges, with_values

# A matrix can differ from its transpose by this proportion of its largest entry, for rounding.
_SYMMETRY_TOLERANCE = 1e-5
# This proportion of a matrix's trace is added to its diagonal, because a smoothness kernel is
# singular to within rounding.
RELATIVE_JITTER = 1e-8


class LearntCovariance(NamedTuple):
    """This is a learnt declaration of Σ or of some Ω_i, made specific to the data."""

    declaration: Any
    field: str  # where the model has it, for messages
    indices: np.ndarray  # the fitted tasks, or the groups in model order
    sizes: np.ndarray  # the number of all the tasks, (1,), or the size of each of those groups
    site_names: Mapping[str, str] = {}  # of a ``Covariance``'s learnt values


@dataclasses.dataclass(frozen=True, repr=False)
class DescribedDistribution:
    """This stands for a user's distribution in a loaded model, since a file holds no code."""

    description: str

    def __repr__(self) -> str:
        return self.description


class DescribedCovariance(Covariance):
    """This stands for a user's ``Covariance`` in a loaded model, by the matrices that it gave."""

    description: str
    matrices: tuple[np.ndarray, ...]  # one of each size that the model needed

    def __repr__(self) -> str:
        return self.description

    def matrix(self, size: int) -> np.ndarray:
        for matrix in self.matrices:
            if len(matrix) == size:
                return matrix
        raise ValueError(
            f"The file holds no {size}×{size} matrix of {self.description}. Declare it again."
        )


def is_distribution(value: object) -> bool:
    """Tell whether a value is a NumPyro distribution, without loading NumPyro."""
    distributions = sys.modules.get("numpyro.distributions")
    return distributions is not None and isinstance(value, distributions.Distribution)


def is_declared(value: object) -> bool:
    return isinstance(value, Covariance | DescribedDistribution) or is_distribution(value)


def is_learnt(value: object) -> bool:
    return bool(learnt_ranges(value)) if isinstance(value, Covariance) else is_declared(value)


def _has_support(distribution: Any, *names: str) -> bool:
    from numpyro.distributions import constraints

    return any(distribution.support is getattr(constraints, name) for name in names)


def is_of_correlations(declaration: object) -> bool:
    """Tell whether a declaration is a distribution of correlation matrices, which have no size."""
    return is_distribution(declaration) and _has_support(
        declaration, "corr_matrix", "corr_cholesky"
    )


def is_of_roots(distribution: Any) -> bool:
    """Tell whether a distribution is of the Cholesky factors of matrices."""
    return _has_support(distribution, "corr_cholesky", "lower_cholesky")


def check_matrix_distribution(field: str, distribution: Any) -> None:
    """Refuse a distribution unless it is of one positive definite matrix, or of its root."""
    is_of_matrices = _has_support(distribution, "corr_matrix", "positive_definite")
    if distribution.batch_shape or not (is_of_matrices or is_of_roots(distribution)):
        raise ValueError(
            f"{field} needs a distribution of one covariance or correlation matrix, such as LKJ or "
            f"InverseWishart; {type(distribution).__name__} has the shape {distribution.shape()} "
            f"and the support {distribution.support}."
        )


def matrix_of(covariance: Covariance, size: int) -> Array:
    """Call the ``matrix`` of a covariance whose values are all filled in, and check the result."""
    jax = sys.modules.get("jax")
    is_tracing = any(map(is_traced, vars(covariance).values()))
    method = f"{type(covariance).__name__}.matrix"
    try:
        with nullcontext() if jax is None or is_tracing else jax.enable_x64(True):
            matrix = covariance.matrix(size)
    except TypeError as error:
        raise TypeError(
            f"{method}(self, size) failed: {str(error).splitlines()[0]} Its learnt values are JAX "
            "arrays, so write jax.numpy in place of math and numpy."
        ) from error
    if np.shape(matrix) != (size, size):
        raise ValueError(
            f"{method} must return a {size}×{size} matrix; got the shape {np.shape(matrix)}."
        )
    if is_traced(matrix):
        return matrix

    matrix = np.array(matrix, dtype=float)
    requirement = f"{covariance!r} must give a symmetric, positive semidefinite matrix"
    if not np.isfinite(matrix).all():
        raise ValueError(f"{requirement}; it is not finite.")
    if np.abs(matrix - matrix.T).max() > _SYMMETRY_TOLERANCE * np.abs(matrix).max():
        raise ValueError(f"{requirement}; it is not symmetric.")
    smallest_eigenvalue = np.linalg.eigvalsh(matrix)[0]
    if not smallest_eigenvalue > -RELATIVE_JITTER * np.trace(matrix):
        raise ValueError(f"{requirement}; it has the eigenvalue {smallest_eigenvalue:.3g}.")
    return matrix


def with_jitter(matrix: Array) -> Array:
    """Raise the diagonal of a positive semidefinite matrix, so that it has a Cholesky factor."""
    return matrix + RELATIVE_JITTER * matrix.trace() * np.eye(len(matrix))


def refuse_described(field: str, declaration: object) -> None:
    """Refuse to use a distribution of which a loaded model has only a description."""
    if isinstance(declaration, DescribedDistribution):
        raise ValueError(
            f"The file holds only a description of {field}, {declaration}. To fit or simulate, "
            "declare it again with dataclasses.replace(posterior.model, ...)."
        )


def learnt_covariance(
    declaration: Any, field: str, indices: np.ndarray, sizes: np.ndarray
) -> LearntCovariance:
    """Check that a learnt declaration gives matrices of these sizes."""
    refuse_described(field, declaration)
    for size in np.unique(sizes).tolist():
        if isinstance(declaration, Covariance):
            starts = {name: bounds.start for name, bounds in learnt_ranges(declaration).items()}
            matrix_of(with_values(declaration, starts), size)
        elif declaration.event_shape != (size, size):
            raise ValueError(
                f"{field} is a distribution of matrices of the shape {declaration.event_shape}, "
                f"but one of the shape {(size, size)} is needed."
            )
    return LearntCovariance(declaration, field, indices, sizes)


def with_site_names(
    covariances: list[LearntCovariance], taken_names: set[str]
) -> list[LearntCovariance]:
    """Give each learnt value a site of its own name, with its field's as a prefix if need be."""
    taken_names = set(taken_names)
    named = []
    for covariance in covariances:
        site_names = {}
        if isinstance(covariance.declaration, Covariance):
            for name in learnt_ranges(covariance.declaration):
                site_names[name] = f"{covariance.field}_{name}" if name in taken_names else name
        taken_names.update(site_names.values())
        named.append(covariance._replace(site_names=site_names))
    return named
