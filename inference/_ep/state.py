"""What EP carries between iterations. Features are in solver order."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ...models.priors import Prior
from .._data.problem import Targets


class Settings(NamedTuple):
    """The part of a fit that is fixed at compile time.

    Rotated tasks fall into *classes* that share a prior variance, and with it a cavity
    precision: the K leading tasks have one each, and the other P − K share the last.
    """

    prior: Prior
    sizes: tuple[int, ...]  # the group sizes that have a prior of their own
    n_tasks: int
    n_classes: int
    learns_covariance: bool
    learns_size: bool  # of Σ, which is needed when the prior's own scale is fixed
    tau: float | None
    anchor: float | None  # a variance to put on the grid: the mode of a prior that is wholly fixed

    @property
    def class_sizes(self) -> np.ndarray:
        return np.bincount(self.class_of_task)

    @property
    def class_of_task(self) -> np.ndarray:
        return np.minimum(np.arange(self.n_tasks), self.n_classes - 1)

    def class_means(self, per_task: Array) -> Array:
        last = self.n_classes - 1
        return jnp.concatenate([per_task[:last], per_task[last:].mean(0, keepdims=True)])


class Groups(NamedTuple):
    of_feature: Any  # (D,)
    size_index: Any  # into Settings.sizes; padded to (D,) with empty groups, to fix the shapes


class Controls(NamedTuple):
    """What the driver can change without recompiling."""

    damping: Any
    cap: Any  # on a site's variance, as a multiple of the weight's second moment
    bounds: Any  # of the hyperparameter search, (2, n)
    unit: Any  # a weight variance at which one feature would explain all of Y


class Sites(NamedTuple):
    """Weight (k, j) has a Gaussian site of variance e_k · ratio_k · scale_j.

    Variances are relative to e, and locations unrotated, so that both keep their meaning when Σ
    and Ψ move.
    """

    scale: Any  # (D,)
    ratio: Any  # (classes,)
    location: Any  # P×D


class Likelihood(NamedTuple):
    """The Gaussian likelihood that the linear stage sees, and the model's own noise."""

    targets: Targets  # Y, or pseudo-observations
    site_noise: Any  # Ψ of the linear stage, P×P
    noise: Any  # the true Ψ
    step: Any  # how far each task's pseudo-observations moved, (P,); zero at the start
    gradient: Any  # of the log-likelihood at the last means, as Targets


class Search(NamedTuple):
    """The prior's learnt hyperparameters, then ln of Σ's size if that is learnt."""

    point: Any
    move: Any  # the last one
    reach: Any  # the most that the next may be


class State(NamedTuple):
    sites: Sites
    likelihood: Likelihood
    task_covariance: Any
    search: Search
    mean: Any  # of W in the last linear stage
    offset_mean: Any
