"""What a row's known targets say of its others, under any likelihood."""

import numpy as np

from ...models._arrays import diagonal
from ...models._likelihoods.tasks import TaskLikelihoods

_ITERATIONS, _DAMPING, _TOLERANCE = 30, 0.7, 1e-3
_WIDEST = 1e6
"""A site that says nothing has this many times the prior's variance."""


def conditional(
    likelihoods: TaskLikelihoods,
    targets: np.ndarray,
    mean: np.ndarray,
    covariance: np.ndarray,
    own_noise: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The means and variances of each row's latent normals, n×P, given its known targets.

    A priori they have this mean and covariance, (n, P, P), and a target has ``own_noise`` around
    its own. By expectation propagation, each known cell stands for a normal observation of it. For
    a Gaussian target the first iteration is exact.
    """
    is_known, identity = ~np.isnan(targets), np.eye(targets.shape[1])
    prior, both = diagonal(covariance), is_known[:, None] & is_known[..., None]
    cavity_mean, cavity_variance = mean, prior
    precisions, shifts = np.zeros((2, *mean.shape))
    for count in range(_ITERATIONS):
        slope, curvature = likelihoods.slopes(targets, cavity_mean, cavity_variance, own_noise)
        curvature = curvature.clip(1 / (_WIDEST * prior))
        wanted = 1 / (1 / curvature - cavity_variance).clip(1e-12 * prior)
        step = np.where(likelihoods.is_conjugate, 1, _DAMPING)
        precisions += step * (wanted - precisions)
        shifts += step * (wanted * (cavity_mean + slope / curvature - mean) - shifts)
        total = np.where(both, covariance + identity / precisions[..., None], identity)
        inverse, values = np.linalg.inv(total), is_known * shifts / precisions
        scores = np.einsum("npq,nq->np", inverse, values)
        own = diagonal(inverse)
        old = cavity_mean
        cavity_mean = mean + values - scores / own
        cavity_variance = np.where(is_known, (1 / own - 1 / precisions).clip(1e-9 * prior), prior)
        is_settled = count > 4 and np.abs((cavity_mean - old) / prior**0.5).max() < _TOLERANCE
        if is_settled or not (is_known & ~likelihoods.is_conjugate).any():
            break
    across = covariance * is_known[..., None]
    explained = (inverse @ across * across).sum(1)
    return mean + np.einsum("nk,nkp->np", scores, across), prior - explained
