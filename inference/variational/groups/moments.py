"""This module takes expectations under the factors q(γ_i, W_i) of one batch of groups.

Each factor is a mixture, whose *components* are the normals N(hs, s) at the variances of the grid.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...posterior.groups import LikelihoodMessages
from .weights import ConditionalPosterior, cache_sized_slices

# A point of the grid is left out of a sum if no group gives it more probability than this.
_NEGLIGIBLE_PROBABILITY = 1e-14


class Mixtures(NamedTuple):
    """This holds the components of some groups. The first component is always that of v = 0."""

    groups: slice  # within their batch
    messages: LikelihoodMessages
    prior_variances: np.ndarray  # v, (components, 1)
    probabilities: np.ndarray  # (components, G, 1, 1)
    posterior_variances: np.ndarray  # s, (components, G, P, size)

    @property
    def posterior_means(self) -> np.ndarray:
        """Give hs, the mean of the coordinates in each component, (components, G, P, size)."""
        return self.messages.linear * self.posterior_variances


def mixtures_in_slices(
    messages: LikelihoodMessages, probabilities: np.ndarray, grid: np.ndarray
) -> Iterator[Mixtures]:
    """Yield the mixtures of a batch, a few groups at a time, without negligible components."""
    for groups in cache_sized_slices(messages, grid):
        has_mass = probabilities[1:, groups].max(1) > _NEGLIGIBLE_PROBABILITY
        is_component = np.append(True, has_mass)
        v = np.append(0, grid)[is_component, None]
        sliced_messages = messages.take(groups)
        yield Mixtures(
            groups=groups,
            messages=sliced_messages,
            prior_variances=v,
            probabilities=probabilities[is_component, groups, None, None],
            posterior_variances=sliced_messages.posterior_variances(v),
        )


class Moments(NamedTuple):
    """This holds the second moments of the rotated weights w, whose mean given v is m."""

    covariances: np.ndarray  # Cov(w_ik), (G, P, size, size)
    task_scatter: np.ndarray  # Σ_i ⟨m Ω_i⁻¹ mᵀ/v⟩, P×P
    effective_counts: np.ndarray  # Σ ⟨s⟩c, the number of features that inform each task, (P,)
    group_scatter: np.ndarray  # ⟨wᵀ diag(e)⁻¹ w/v⟩, (G, size, size)


def _sum_of_outer_products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Take outer products along the last axis, and sum them over the first."""
    if left.shape[-1] == 1:
        return np.einsum("g...,g...->...", left, right)[..., None]
    return np.moveaxis(left, 0, -1) @ np.moveaxis(right, 0, -2)


def _weight_covariances(messages: LikelihoodMessages, variances: np.ndarray) -> np.ndarray:
    """Give the covariances of the weights, for independent coordinates with these variances."""
    return messages.basis * variances[..., None, :] @ messages.basis.mT


def _mixture_moments(
    mixtures: Mixtures, mean: np.ndarray, roots: np.ndarray, task_variances: np.ndarray
) -> Moments:
    """Give the moments of a few groups, from their ⟨z⟩ and the roots of their Ω_i."""
    messages = mixtures.messages
    p = mixtures.probabilities
    v = mixtures.prior_variances[..., None, None]
    m = messages.weights(mixtures.posterior_means)
    mean_s = (p * mixtures.posterior_variances).sum(0)
    leverages = mean_s * messages.precision

    # The covariance is that within the components, plus that between their means.
    deviations = m - messages.weights(mean)
    covariance_within = _weight_covariances(messages, mean_s)
    covariance_between = _sum_of_outer_products(p * deviations, deviations)

    # Sums of products of these give ⟨mmᵀ/v⟩. The component of v = 0 adds nothing to that.
    scaled_means = m[1:] * np.sqrt(p[1:] / v[1:])
    if roots.shape[-1] == 1:
        whitened_means = scaled_means / roots
    else:
        whitened_means = scaled_means @ np.linalg.inv(roots).mT
    task_vectors = whitened_means.swapaxes(-1, -2).reshape(-1, len(task_variances))

    # The variance within the components adds ⟨s/v⟩ = 1 − ⟨s⟩c to each coordinate's ⟨z²/v⟩.
    scatter_within = _weight_covariances(messages, 1 - leverages)
    scatter_by_task = _sum_of_outer_products(scaled_means, scaled_means) + scatter_within
    return Moments(
        covariances=covariance_within + covariance_between,
        task_scatter=task_vectors.T @ task_vectors,
        effective_counts=leverages.sum((0, 2)),
        group_scatter=np.tensordot(1 / task_variances, scatter_by_task, (0, 1)),
    )


def batch_moments(
    messages: LikelihoodMessages,
    posterior: ConditionalPosterior,
    grid: np.ndarray,
    roots: np.ndarray,
    task_variances: np.ndarray,
) -> Moments:
    """Give the moments of a batch. ``roots`` are those of Ω_i, and ``task_variances`` is e."""
    parts = []
    for mixtures in mixtures_in_slices(messages, posterior.probabilities, grid):
        groups = mixtures.groups
        part = _mixture_moments(mixtures, posterior.mean[groups], roots[groups], task_variances)
        parts.append(part)
    return Moments(
        covariances=np.concatenate([part.covariances for part in parts]),
        task_scatter=np.sum([part.task_scatter for part in parts], axis=0),
        effective_counts=np.sum([part.effective_counts for part in parts], axis=0),
        group_scatter=np.concatenate([part.group_scatter for part in parts]),
    )
