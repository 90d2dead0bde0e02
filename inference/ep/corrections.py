"""This module corrects the uncertainty of a fit, once EP has stopped.

The linear stage gives every row of a task the same precision. That leaves the means exact. But a
feature that is never observed together with the task then looks as well known as any other. So a
task with missing values, or with counts or the like, has its posterior covariance recomputed under
its own information (see ``information``), along the eigenvectors that the data help to determine.
So has a label under a random effect, as some levels are then far more informative than others.

The noise variance is a point estimate. So a task with few observations also gets heavier tails in
its predictions.
"""

import dataclasses
import math

import numpy as np
from scipy.linalg import block_diag

from ...models._arrays import Array, outer
from ...models._likelihoods.tasks import TaskLikelihoods
from ..data.batches import Batch, open_batches
from ..data.problem import Problem
from ..data.random_effects import RandomEffectTerm
from ..numerics.backend import NUMPY
from ..posterior.weights import Correction, GaussianWeights
from . import tuning
from .information import InformationBasis, information_basis, task_information
from .iteration import Iterate
from .linear import leave_one_out_variance
from .observation_passes import count_observations
from .observation_sites import PosteriorForRows, observation_sites, posterior_for_rows
from .state import Settings

# The information matrices of all the tasks have at most this many elements, which bounds memory.
_MAX_ELEMENTS = 1e7
# This is added to the diagonal of a precision matrix, so that it can be inverted.
_JITTER = 1e-12


def _batch_information(
    batch: Batch,
    posterior: PosteriorForRows,
    tasks: np.ndarray,
    is_wide: bool,
    likelihoods: TaskLikelihoods,
) -> Array:
    """Give a batch's part of the information matrices of these tasks."""
    assert posterior.information_basis is not None
    sites = observation_sites(batch, posterior, is_wide, likelihoods)
    precisions = sites.marginal_precision(posterior.loadings)[:, tasks]
    return task_information(batch, posterior.information_basis, precisions, is_wide)


def _count_determined_eigenvectors(
    weights: GaussianWeights, response_noise: Array, tasks: np.ndarray
) -> int:
    """Count the eigenvectors along which the data give some task a fair part of its precision."""
    covariance = weights.covariance
    variances = covariance.task_basis[tasks] ** 2 @ covariance.axis_variances()
    determined = variances * covariance.spectrum / response_noise[tasks, None]
    return int(np.count_nonzero(determined.max(0) > tuning.MIN_DETERMINED_TO_CORRECT))


def _prior_precision(
    weights: GaussianWeights, basis: InformationBasis, eigenvectors: np.ndarray
) -> Array:
    """Give the part of the sites' precision that stands for a prior, (tasks, directions²).

    The sites have been narrowed by data that a task may not have. Without those data, the task's
    weight on a feature could be as large as the other tasks' weights are. So each site is widened
    to that size. ``eigenvectors`` are the indices of those in the basis.
    """
    covariance = weights.covariance
    unit_vectors = covariance.unit_eigenvectors(eigenvectors)
    n_shrunk = unit_vectors.shape[1]
    n_intercepts = weights.intercept_variance.shape[1]

    task_variance = (covariance.task_basis**2 @ (1 / covariance.task_precision)).mean()
    site_variances = task_variance * covariance.roots[0].ravel() ** 2
    mean_squared_weights = (weights.mean[:, :n_shrunk] ** 2).mean(0)
    proportion_by_feature = site_variances / np.maximum(site_variances, mean_squared_weights)
    among_eigenvectors = (unit_vectors * proportion_by_feature) @ unit_vectors.T
    proportions = block_diag(among_eigenvectors, np.eye(n_intercepts))
    return proportions * outer(np.sqrt(basis.prior_proportion))


def _correction(
    weights: GaussianWeights,
    basis: InformationBasis,
    information: Array,
    tasks: np.ndarray,
    eigenvectors: np.ndarray,
) -> Correction | None:
    """Find the directions in which a task's own information changes its variance noticeably.

    The units are the standard deviations of the linear stage. In them, let the prior have the
    precision K, and let the data have diag(t) under the common precision. The covariance gains

        (K + information)⁻¹ − (K + diag(t))⁻¹
    """
    identity = np.eye(basis.std.shape[1])
    prior = _prior_precision(weights, basis, eigenvectors)
    true_precision = prior + information * outer(basis.std) + _JITTER * identity
    common_precision = prior + (1 - basis.prior_proportion + _JITTER)[:, None] * identity
    # For a task with nearly no noise these are ill-conditioned, and an inverse by LU decomposition
    # would be far from symmetric.
    true_covariance, common_covariance = np.linalg.pinv(
        [true_precision, common_precision], rtol=0, hermitian=True
    )
    gains, directions = np.linalg.eigh(true_covariance - common_covariance)

    variance_ratios = np.maximum(1 + gains, tuning.MIN_CORRECTED_VARIANCE)
    is_noticeable = np.abs(np.log(variance_ratios)) > np.log(tuning.MIN_CORRECTION_FACTOR)
    if not is_noticeable.any():
        return None
    task, direction = np.nonzero(is_noticeable)
    return Correction(
        eigenvectors, tasks[task], variance_ratios[task, direction], directions[task, :, direction]
    )


def correct_variances(
    problem: Problem, iterate: Iterate, settings: Settings, weights: GaussianWeights
) -> tuple[GaussianWeights, list[str]]:
    """Correct the covariance of each task that needs it. Also give a notice if that is partial."""
    likelihoods = problem.hierarchy.likelihoods
    has_missing = problem.source.has_missing[problem.preprocessing.fitted]
    has_random_effects = bool(problem.source.encoding.terms_of(RandomEffectTerm))
    has_uneven_levels = likelihoods.is_label & has_random_effects
    tasks = np.flatnonzero(has_missing | has_uneven_levels | likelihoods.needs_variance_correction)
    if len(tasks) == 0:
        return weights, []

    linear = iterate.linear
    response_noise = (linear.tasks.backward**2).sum(1)
    n_needed = _count_determined_eigenvectors(weights, response_noise, tasks)
    n_affordable = math.isqrt(int(_MAX_ELEMENTS / len(tasks)))
    n_used = min(n_needed, n_affordable)
    # The eigenvalues are in increasing order, so the leading eigenvectors are the last.
    n_eigenvalues = len(weights.covariance.spectrum)
    eigenvectors = np.arange(n_eigenvalues - n_used, n_eigenvalues)

    batches = open_batches(problem, NUMPY)
    posterior = posterior_for_rows(linear, iterate.working, settings, batches.is_wide)
    basis = information_basis(
        linear, posterior.eigenvectors, response_noise, problem.data.intercept_norms, tasks, n_used
    )
    posterior = posterior._replace(information_basis=basis)
    information = batches.sum(_batch_information, posterior, tasks, likelihoods=likelihoods)
    correction = _correction(weights, basis, information, tasks, eigenvectors)

    notices = []
    if n_used < n_needed:
        notices.append(
            f"With {len(tasks):,} tasks whose rows are unevenly informative, the standard "
            f"deviations allow for that along only {n_used:,} of {n_needed:,} directions, and "
            "can be too small."
        )
    return dataclasses.replace(weights, correction=correction), notices


def predictive_dof(problem: Problem, iterate: Iterate) -> np.ndarray | None:
    """Give the degrees of freedom of each task's Student-t predictions, (P,).

    They are those of the task's estimate of its noise. They are infinite for a task with enough
    observations, and the result is None if every task has enough.
    """
    has_noise = problem.data.has_noise
    n_observations = count_observations(problem)
    has_few = has_noise & (n_observations < tuning.MIN_ROWS_FOR_NORMAL_TAILS)
    if not (has_few.any() and problem.hierarchy.learns_noise):
        return None

    noise = np.diag(iterate.noise)
    linear = iterate.linear
    fitted_variance = linear.tasks.backward**2 @ leave_one_out_variance(linear, problem.data)
    dof = n_observations * noise / (noise + fitted_variance)
    if problem.hierarchy.noise == "shared":
        dof = dof[has_noise].sum()
    return np.where(has_few, np.maximum(dof, tuning.MIN_NOISE_DOF), np.inf)
