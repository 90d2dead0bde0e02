"""This module estimates a Σ or an Ω_i that the user has declared, from a fit with both held fixed.

The fit leaves each group a likelihood message, and a posterior of its variance v. With those as
they are, the declared values move to maximise

    Σ_i ⟨ln BF_i(v)⟩ + ln p(the values, on their unconstrained scales)

The weights are integrated out of the Bayes factors, so this moves far faster than the EM algorithm.
Only the shared effects count. What the background says of Σ and Ω_i is left out.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from ...models._arrays import Array
from ...models._hierarchy import Hierarchy
from ...models._sampling.covariances import (
    sample_declared_group_covariances,
    sample_learnt_task_covariance,
)
from ..numerics.backend import JAX
from ..numerics.solver import TaskRotation
from ..numerics.unconstrained import Climb, climb, evaluate, n_values, site_shapes

# A step takes at most this many iterations of L-BFGS.
_MAX_ITERATIONS = 50
# A point of the grid is left out of the sums if no group of a batch has this much mass there.
_NEGLIGIBLE_PROBABILITY = 1e-6
# This is added to the number of weights that the data determine, which can be zero.
_MIN_COUNT = 1e-3
# This is added to a precision that is divided by.
_TINY = 1e-300


class BatchEvidence(NamedTuple):
    """This is what a fit says of a batch of G groups of one size.

    Given v, a group's coordinates z are N(0, vI) under the fit's Σ and Ω_i, and the data say
    exp(h·z − c·z²/2). The standardised weights of rotated task k are √e_k·basis·z.
    """

    basis: np.ndarray  # (G, P, size, size)
    precision: np.ndarray  # c, (G, P, size)
    linear: np.ndarray  # h, (G, P, size)
    probabilities: np.ndarray  # of each v, (points, G)


class Evidence(NamedTuple):
    """This is all that a fit says of Σ and of the Ω_i."""

    batches: list[BatchEvidence]
    variances: np.ndarray  # the grid of v
    tasks: TaskRotation


class Covariances(NamedTuple):
    """These are the declared matrices at some values."""

    between_tasks: Array | None  # Σ of all the tasks; None if it is not learnt
    within_groups: dict[int, Array]  # by size, (G, size, size); empty if none is learnt
    log_prior: Array


def _grid_terms(batch: BatchEvidence, variances: np.ndarray) -> list[tuple[float, np.ndarray]]:
    """Pair each v that matters with its probabilities, (G, 1, 1)."""
    points = np.flatnonzero(batch.probabilities.max(1) > _NEGLIGIBLE_PROBABILITY)
    return [(variances[point], batch.probabilities[point, :, None, None]) for point in points]


def task_scatter(evidence: Evidence) -> tuple[np.ndarray, float]:
    """Give a scatter T, P×P, and a count n, for which −(n ln|Σ| + tr Σ⁻¹T)/2 has the true gradient.

    In the coordinates, twice that gradient is Σ⟨(hs)(hs)ᵀ/v − diag(cs)⟩, where s = v/(1 + vc). The
    count is the largest Σ⟨cs⟩ of any rotated task, the number of weights that its data determine.
    """
    n_tasks = len(evidence.tasks.variances)
    products = np.zeros((n_tasks, n_tasks))
    counts = np.zeros(n_tasks)
    for batch in evidence.batches:
        # The tasks' coordinates can have different bases, so the first task's serves for all.
        to_common_basis = np.linalg.pinv(batch.basis[:, :1]) @ batch.basis
        for v, probability in _grid_terms(batch, evidence.variances):
            s = v / (1 + v * batch.precision)
            means = np.matvec(to_common_basis, batch.linear * s) * np.sqrt(probability / v)
            products += np.tensordot(means, means, axes=([0, 2], [0, 2]))
            counts += (probability * batch.precision * s).sum((0, 2))
    count = counts.max() + _MIN_COUNT
    to_tasks = np.asarray(evidence.tasks.backward * evidence.tasks.variances**0.5)
    return to_tasks @ (products + np.diag(count - counts)) @ to_tasks.T, float(count)


def _task_terms(
    scatter: np.ndarray, count: float, covariance: np.ndarray
) -> tuple[float, np.ndarray]:
    """Give −(n ln|Σ| + tr Σ⁻¹T)/2 and its gradient."""
    inverse = np.linalg.inv(covariance)
    value = -(count * np.linalg.slogdet(covariance).logabsdet + (inverse * scatter).sum()) / 2
    return value, (inverse @ scatter @ inverse - count * inverse) / 2


def group_terms(
    batch: BatchEvidence, variances: np.ndarray, covariances: np.ndarray
) -> tuple[float, np.ndarray]:
    """Give Σ_i ⟨ln BF_i(v)⟩ under these Ω_i, (G, size, size), and its gradient in them.

    Let R = diag(√c)·basis⁻¹, and RΩRᵀ = U diag(d) Uᵀ. With the z-scores t = Uᵀh/√c,

        ln BF(v) = Σ (t²·vd/(1 + vd) − ln(1 + vd))/2
    """
    root_precision = np.sqrt(batch.precision + _TINY)
    to_z_scores = root_precision[..., None] * np.linalg.pinv(batch.basis)
    d, eigenvectors = np.linalg.eigh(to_z_scores @ covariances[:, None] @ to_z_scores.mT)
    d = d.clip(0)
    t = np.matvec(eigenvectors.mT, batch.linear / root_precision)

    value = 0.0
    gradient = np.zeros_like(eigenvectors)
    for v, probability in _grid_terms(batch, variances):
        retained = 1 / (1 + v * d)
        value += (probability * (t**2 * (1 - retained) + np.log(retained))).sum() / 2
        score = (t * retained)[..., None]
        information = retained[..., None] * np.eye(d.shape[-1])
        gradient += v / 2 * probability[..., None] * (score * score.mT - information)
    to_eigenvectors = eigenvectors.mT @ to_z_scores
    return value, (to_eigenvectors.mT @ gradient @ to_eigenvectors).sum(1)


class CovarianceSearch:
    """The declared statements of Σ and of the Ω_i, as a function of one unconstrained vector."""

    def __init__(self, hierarchy: Hierarchy):
        self.hierarchy = hierarchy
        self.shapes = site_shapes(self._statements)

    def _statements(self) -> tuple[Array | None, dict[int, Array]]:
        hierarchy = self.hierarchy
        between_tasks = None
        if hierarchy.learnt_task_covariance is not None:
            between_tasks = sample_learnt_task_covariance(hierarchy)
        if not hierarchy.learnt_group_covariances:
            return between_tasks, {}
        return between_tasks, sample_declared_group_covariances(hierarchy)

    def _covariances(self, vector: Array) -> tuple[Covariances, dict[str, Array]]:
        evaluation = evaluate(self._statements, self.shapes, vector)
        between_tasks, within_groups = evaluation.result
        return Covariances(between_tasks, within_groups, evaluation.log_density), evaluation.sites

    @functools.cached_property
    def _compiled(self) -> tuple[Any, Any]:
        """Compile the function, and the chain rule from gradients in its result to the vector."""

        def chain(vector: Array, gradients: Covariances) -> Array:
            return jax.vjp(self._covariances, vector, has_aux=True)[1](gradients)[0]

        return JAX.compile_closure(self._covariances), JAX.compile_closure(chain)

    def at(self, vector: np.ndarray) -> tuple[Covariances, dict[str, np.ndarray]]:
        """Give the matrices at a vector, and the values of the sites."""
        return jax.tree.map(np.asarray, self._compiled[0](vector))

    def start(self) -> np.ndarray:
        """Give the mode of the prior."""
        return self._climb(
            np.zeros(n_values(self.shapes)), lambda covariances, gradients: 0.0
        ).point

    def step(self, vector: np.ndarray, evidence: Evidence) -> Climb:
        """Move to the best values for what a fit at this vector has said."""
        learnt = self.hierarchy.learnt_task_covariance
        scatter = None if learnt is None else task_scatter(evidence)

        def log_likelihood(covariances: Any, gradients: Any) -> float:
            total = 0.0
            if learnt is not None and scatter is not None:
                fitted = np.ix_(learnt.indices, learnt.indices)
                term, gradient = _task_terms(*scatter, covariances.between_tasks[fitted])
                gradients.between_tasks[fitted] = gradient
                total += term
            for batch in evidence.batches:
                size = batch.linear.shape[-1]
                if size in self._learnt_sizes:
                    matrices = covariances.within_groups[size]
                    term, gradient = group_terms(batch, evidence.variances, matrices)
                    gradients.within_groups[size] = gradient
                    total += term
            return total

        return self._climb(vector, log_likelihood)

    def _climb(
        self, vector: np.ndarray, log_likelihood: Callable[[Covariances, Covariances], float]
    ) -> Climb:
        """Add the log prior to a function that writes its gradients into its second argument."""

        def value_and_gradient(trial: np.ndarray) -> tuple[float, Array]:
            covariances, _ = self.at(trial)
            if not all(np.isfinite(part).all() for part in jax.tree.leaves(covariances)):
                return np.nan, trial
            gradients = jax.tree.map(np.zeros_like, covariances)._replace(log_prior=np.ones(()))
            value = float(covariances.log_prior) + log_likelihood(covariances, gradients)
            return value, self._compiled[1](trial, gradients)

        return climb(value_and_gradient, vector, _MAX_ITERATIONS)

    @property
    def _learnt_sizes(self) -> set[int]:
        learnt_covariances = self.hierarchy.learnt_group_covariances
        return {size for learnt in learnt_covariances for size in learnt.sizes.tolist()}
