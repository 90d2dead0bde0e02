"""What EP carries between iterations."""

from typing import NamedTuple

import numpy as np

from ...models._arrays import Array, namespace
from ..conditionals.hyperparameter_search import SearchState
from ..data.regression import Fits, Response
from . import tuning


class Settings(NamedTuple):
    """The part of a fit that holds no arrays.

    Rotated tasks fall into *classes* that share a prior variance, and with it a cavity
    precision: the K leading tasks have one each, and the other P − K share the last.
    """

    n_tasks: int
    n_classes: int
    noise: str  # one of NOISES
    learns_noise: bool
    learns_covariance: bool
    tau: float | None
    shapes: tuple[tuple[int, int], ...]  # of the layout
    is_complete: bool
    learns_loadings: bool = False
    has_own_steps: bool = False  # whether some task takes them; see ``curvature``

    @property
    def class_of_task(self) -> np.ndarray:
        return np.minimum(np.arange(self.n_tasks), self.n_classes - 1)

    @property
    def class_sizes(self) -> np.ndarray:
        return np.bincount(self.class_of_task)

    @property
    def finds_leading_only(self) -> bool:
        """Whether the pooled tasks are many. Any axes will do for them."""
        return self.n_tasks >= max(tuning.MANY_AXES, tuning.AXES_PER_TASK * self.n_classes)

    def class_sums(self, per_task: Array) -> Array:
        last = self.n_classes - 1
        pooled = per_task[last:].sum(0, keepdims=True)
        return namespace(per_task).concatenate([per_task[:last], pooled])

    def class_means(self, per_task: Array) -> Array:
        return (self.class_sums(per_task).T / self.class_sizes).T

    def group_sums(self, by_feature: Array) -> Array:
        """P×D to P×Q."""
        sums, start = [], 0
        for n_groups, size in self.shapes:
            part = by_feature[:, start : start + n_groups * size]
            sums.append(part if size == 1 else part.reshape(-1, n_groups, size).sum(2))
            start += n_groups * size
        return sums[0] if len(sums) == 1 else namespace(by_feature).hstack(sums)

    def by_feature(self, by_group: Array) -> Array:
        """Repeat each group's column for each of its features."""
        counts, sizes = np.transpose(self.shapes)
        if sizes.max() == 1:
            return by_group
        return by_group[:, np.repeat(np.arange(counts.sum()), np.repeat(sizes, counts))]


class Sites(NamedTuple):
    """Weight (k, j) has a Gaussian site of variance e_k · ratio_k · scale_j.

    e_k is the variance of rotated task k under Σ. Variances are relative to it, and locations
    unrotated, so that both keep their meaning when Σ and Ψ move.
    """

    scale: Array  # (D,)
    ratio: Array  # (classes,)
    location: Array  # P×D


class PseudoData(NamedTuple):
    """The Gaussian observations that stand in for the likelihood, and the model's own noise."""

    response: Response  # of Y itself, if it is complete
    site_noise: Array  # their covariance, P×P
    noise: Array  # Ψ
    step: Array  # the length of each task's last Newton step, (P,); zero before the first
    gradient: Response  # of the log-likelihood at the last means, times that covariance
    loadings: Array  # L, P×r; complete Gaussian targets need none
    loadings_move: Array  # their last change
    parameters: Array = np.zeros((0, 0))  # the likelihoods' own, (K, P)

    @property
    def own_noise(self) -> Array:
        """d, (P,)."""
        return namespace(self.noise).diag(self.noise) - (self.loadings**2).sum(1)


class SlabState(NamedTuple):
    """Of the task-specific effects. On the host."""

    odds: np.ndarray = np.zeros(tuning.SLAB_POINTS)  # of acting on one task, by the slab's point
    n_specific: np.ndarray = np.zeros(())  # the expected number of groups that do
    growth: np.ndarray = np.ones(())  # the most that it may grow by, over the damping factor


class State(NamedTuple):
    sites: Sites
    pseudo_data: PseudoData
    task_covariance: Array  # Σ
    search: SearchState
    fits: Fits  # of the last linear stage
    slab: SlabState = SlabState()
