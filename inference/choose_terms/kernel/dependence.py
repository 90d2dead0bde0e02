"""This module learns the kernel of ``dependence``, on time or on coordinates."""

import numpy as np

from ....models._structure import DEPENDENCE
from ...data.kernels import Dependence
from . import fourier, marginal_likelihood
from .marginal_likelihood import Kernel, MarginalLikelihood
from .working_sample import WorkingSample

# The length scales are learnt from this many patches of neighbouring rows, since rows taken at
# random would be too far apart to show a short one.
_N_PATCHES = 7
# The search starts from the best of these length scales, in standard deviations.
_INITIAL_LENGTH_SCALES = np.geomspace(2, 0.002, 7)
# A learnt kernel must beat white noise by this much log-likelihood for each of its parameters.
_MIN_GAIN_PER_PARAMETER = 1.5


def _patches_of_rows(z: np.ndarray) -> np.ndarray:
    """List the first row's nearest neighbours, then those of the next row left, and so on."""
    is_left = np.ones(len(z), bool)
    for _ in range(_N_PATCHES):
        left = np.flatnonzero(is_left)
        distances = ((z[left] - z[left[:1]]) ** 2).sum(1)
        is_left[left[np.argsort(distances)[: marginal_likelihood.MAX_ROWS // _N_PATCHES]]] = False
    return np.flatnonzero(~is_left)


def _learn_kernel(likelihood: MarginalLikelihood) -> Kernel:
    """Learn the kernel. If it is no better than white noise, take the longest initial length scale.

    Independent rows are best fitted by a length scale so short that the kernel is white. That would
    need a column for each row, and no fit could tell its variance from that of the noise.
    """
    n_rows, n_coordinates = likelihood.z.shape
    initial_scales = np.outer(1 / _INITIAL_LENGTH_SCALES, np.ones(n_coordinates))
    learnt = likelihood.best(initial_scales)
    white = np.eye(n_rows)
    gain = (
        likelihood.by_task(learnt, likelihood.correlations(learnt))
        - likelihood.by_task(likelihood.best_variances_at(white), white)
    ).sum()
    if gain > _MIN_GAIN_PER_PARAMETER * (n_coordinates + 1):
        return learnt
    return likelihood.best_variances(initial_scales[0])


def learn_dependence(
    sample: WorkingSample, places: np.ndarray, names: list[str], scaling: np.ndarray, n_rows: float
) -> Dependence:
    """Make the term, whose columns have a total variance of 1.

    The sample's rows are in random order. ``scaling`` describes the coordinates of all ``n_rows``.
    """
    mean, std, _, _ = scaling
    sample = sample.take(np.flatnonzero(np.isfinite(sample.inputs[:, places]).all(1)))
    z = (sample.inputs[:, places] - mean) / std
    rows = _patches_of_rows(z)
    patches = sample.take(rows)
    kernel = _learn_kernel(MarginalLikelihood(patches, z[rows], patches.linear_columns))

    columns, values = fourier.fourier_columns(
        z[: fourier.MAX_ROWS], kernel.inverse_scales, kernel.variance * n_rows
    )
    columns = fourier.divided(columns, values.var(0).sum() ** 0.5)
    group = ", ".join(names) + DEPENDENCE
    return Dependence(group, places, scaling, std / kernel.inverse_scales, columns)
