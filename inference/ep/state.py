"""This module defines what EP carries from one iteration to the next, and what stays fixed."""

from typing import NamedTuple

import numpy as np

from ...models._arrays import Array, Scalar, namespace
from ..conditionals.hyperparameter_search import SearchState
from ..conditionals.task_specific_prior import TaskSpecificEstimates
from ..data.regression import Fits, Response
from . import tuning


class Settings(NamedTuple):
    """The sizes and options of a fit. They hold no arrays, so JAX can compile a step for them.

    Each of the K leading rotated tasks has its own prior variance. The remaining P − K are *pooled
    tasks*: they share one prior variance, and so one cavity precision. Many arrays therefore need
    only K + 1 rows, which are called *pools*. Each leading task is alone in its pool, and the last
    pool holds the pooled tasks. If no tasks are pooled, there are P pools.
    """

    n_tasks: int
    n_pools: int
    noise_structure: str  # one of ``NOISES``
    learns_noise: bool
    learns_task_covariance: bool
    tau: float | None  # the smallest eigenvalue of Σ, if that is fixed
    batch_shapes: tuple[tuple[int, int], ...]  # (groups, size) for each batch of groups of one size
    is_complete: bool  # whether all targets are Gaussian, and none is missing
    learns_loadings: bool = False
    learns_background: bool = False
    has_varying_information: bool = False  # whether some task's rows differ widely, as counts do
    has_factored_precision: bool = False  # whether Π⁻¹ is LLᵀ plus a diagonal matrix

    @property
    def pool_of_task(self) -> np.ndarray:
        """Give the pool of each rotated task, (P,)."""
        return np.minimum(np.arange(self.n_tasks), self.n_pools - 1)

    @property
    def pool_sizes(self) -> np.ndarray:
        """Give the number of rotated tasks in each pool."""
        return np.bincount(self.pool_of_task)

    @property
    def has_pooled_tasks(self) -> bool:
        """Say whether some rotated tasks share their prior variance."""
        return self.n_pools < self.n_tasks

    @property
    def finds_leading_tasks_only(self) -> bool:
        """Say whether so many tasks are pooled that it pays to skip their eigenvectors.

        Their variances are equal, so any orthonormal basis serves for them.
        """
        min_tasks = max(
            tuning.MIN_SIZE_FOR_SHORTCUTS, tuning.MIN_SIZE_RATIO_FOR_SHORTCUTS * self.n_pools
        )
        return self.n_tasks >= min_tasks

    @property
    def group_sizes(self) -> np.ndarray:
        """Give the number of features in each group, (Q,)."""
        counts, sizes = np.transpose(self.batch_shapes)
        return np.repeat(sizes, counts)

    def pool_sums(self, by_task: Array) -> Array:
        """Sum over the tasks of each pool, (P, ...) → (pools, ...)."""
        n_leading = self.n_pools - 1
        pooled = by_task[n_leading:].sum(0, keepdims=True)
        return namespace(by_task).concatenate([by_task[:n_leading], pooled])

    def pool_means(self, by_task: Array) -> Array:
        """Average over the tasks of each pool, (P, ...) → (pools, ...)."""
        return (self.pool_sums(by_task).T / self.pool_sizes).T

    def group_sums(self, by_feature: Array) -> Array:
        """Sum over the features of each group, (rows, D) → (rows, Q)."""
        sums = []
        start = 0
        for n_groups, size in self.batch_shapes:
            stop = start + n_groups * size
            batch = by_feature[:, start:stop]
            sums.append(batch if size == 1 else batch.reshape(-1, n_groups, size).sum(2))
            start = stop
        return sums[0] if len(sums) == 1 else namespace(by_feature).hstack(sums)

    def by_feature(self, by_group: Array) -> Array:
        """Repeat each group's column for each of its features, (rows, Q) → (rows, D)."""
        sizes = self.group_sizes
        if sizes.max() == 1:
            return by_group
        return by_group[:, np.repeat(np.arange(len(sizes)), sizes)]


class Sites(NamedTuple):
    """The Gaussian sites that stand in for the prior of the weights.

    The site of rotated weight (k, j) has the variance e_k · factor · scale_j, where e_k is the
    variance of rotated task k under Σ. The variances are stored relative to e_k, and the locations
    unrotated, so that both keep their meaning when Σ and Ψ move.
    """

    scale: Array  # (D,)
    factor: Scalar  # it is 1, unless the scale is being held to keep a decomposition valid
    location: Array  # P×D


class WorkingState(NamedTuple):
    """The working response, and the parameters of the likelihood that it stands in for.

    Complete Gaussian targets are their own working response, with Π⁻¹ = Ψ.
    """

    response: Response  # of the working response
    response_noise: Array  # Π⁻¹, its covariance between the tasks, P×P
    noise: Array  # Ψ = LLᵀ + diag(d), the model's noise covariance
    step_lengths: Array  # of each task's last Newton step, (P,); zero before the first
    scaled_score: Response  # the log-likelihood's score before that step; see ``_step_lengths``
    loadings: Array  # L, (P, factors); complete Gaussian targets need no factors
    loadings_move: Array  # the last change in L
    parameters: Array = np.zeros((0, 0))  # of the likelihoods, such as dispersions: (parameters, P)
    level_variances: Array = np.zeros((0, 0))  # the ``added_variances`` of ``levels``, P×L
    n_free_steps: Array = np.zeros(())  # that L has still to take with almost no prior

    @property
    def unique_noise(self) -> Array:
        """Give d, the noise variance that each task shares with no other task, (P,)."""
        return namespace(self.noise).diag(self.noise) - (self.loadings**2).sum(1)


class State(NamedTuple):
    """Everything from which an iteration starts."""

    sites: Sites
    working: WorkingState
    task_covariance: Array  # Σ
    search: SearchState  # for the hyperparameters of the prior
    fits: Fits  # the fitted values of the last linear stage
    background_variance: Scalar  # v₀, which is zero without a background
    task_specific: TaskSpecificEstimates | None  # None if the model has no such effects
