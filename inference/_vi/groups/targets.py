"""Labels and missing targets, which enter the ELBO through ⟨ln p(y | f)⟩ of the observed cells.

The paper's guide fills such cells in, and so charges W's variance as if all had been seen. Here the
expectation is by quadrature, taking each fit f as normal. The weights are updated on Gaussian
pseudo-observations that have its slope, and each task's mean curvature.
"""

from typing import NamedTuple

import numpy as np

from ....models._arrays import Blocks, times_blocks
from ....models._likelihoods.tasks import ScoreSums, TaskLikelihoods
from ..._data.batches import Batch
from ..._data.regression import Data, Fits, Intercepts, Response, noise_variances
from ..._numerics.backend import map_arrays

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(9)
_WEIGHTS /= _WEIGHTS.sum()


class Fitted(NamedTuple):
    """What a batch of rows needs to know of q."""

    dual: np.ndarray  # of the mean weights
    intercepts: Intercepts
    covariances: Blocks  # of the sparse part, (G, P, size, size)
    axes: np.ndarray  # ``Axes.of_response``
    axis_variances: np.ndarray  # of the background's fit along each, P×r; r = 0 if there is none
    noise: np.ndarray  # σ², (P,)
    parameters: np.ndarray


class CellSums(NamedTuple):
    """Over each task's cells, with v the variance of a fit."""

    log_likelihood: np.ndarray
    slope: Response  # of that, in each cell's mean
    variance: np.ndarray  # Σ v, missing cells too
    curvature: np.ndarray  # Σ v × −the second derivative
    n_observed: np.ndarray
    noise_slope: np.ndarray  # in ln σ²
    scores: ScoreSums


def _variances(batch: Batch, q: Fitted, is_wide: bool) -> np.ndarray:
    x, variances = batch.features, batch.intercepts**2 @ q.intercepts.variance.T
    if all(own.shape[-1] == 1 for own in q.covariances):
        variances += x**2 @ q.covariances[0][..., 0, 0]
    else:
        by_task = zip(*(own.swapaxes(0, 1) for own in q.covariances), strict=True)
        variances += np.transpose([np.vecdot(times_blocks(x, own), x) for own in by_task])
    if q.axis_variances.size:
        squares = q.axes**2 / batch.sample_weights[:, None] if is_wide else (x @ q.axes) ** 2
        variances += squares @ q.axis_variances.T
    return np.asarray(variances)


def sum_cells(batch: Batch, q: Fitted, is_wide: bool, likelihoods: TaskLikelihoods) -> CellSums:
    """For f = mean + √v·ε, Stein gives the slope ⟨εℓ⟩/√v and the curvature ⟨(1 − ε²)ℓ⟩/v."""
    y, counts = np.asarray(batch.targets), np.asarray(batch.sample_weights)
    variance = _variances(batch, q, is_wide)
    mean, std = batch.fits(q.dual, q.intercepts.mean, is_wide), np.sqrt(variance)
    logs, slope, curvature, of_noise = np.zeros((4, *y.shape))
    of_parameters = np.zeros((len(q.parameters), *y.shape))
    for node, weight in zip(_NODES, _WEIGHTS, strict=True):
        f = mean + node * std
        at, noise_slope, slopes = likelihoods.scores(y, f, 0 * f, q.noise, f, q.parameters)
        logs += weight * at
        slope += weight * node * at
        curvature += weight * (1 - node**2) * at
        of_noise += weight * noise_slope
        of_parameters += weight * slopes
    of_normal = np.nan_to_num(((y - mean) ** 2 + variance) / q.noise - 1) / 2
    return CellSums(
        log_likelihood=counts @ logs,
        slope=batch.response(slope / std, is_wide),
        variance=counts @ variance,
        curvature=counts @ curvature,
        n_observed=counts @ ~np.isnan(y),
        noise_slope=counts @ np.where(likelihoods.is_conjugate, of_normal, of_noise),
        scores=ScoreSums.of(of_parameters, counts),
    )


def update_noise(noise: np.ndarray, sums: CellSums, data: Data, structure: str) -> np.ndarray:
    """σ² = squared error/(cells − their leverage), at which the slope in ln σ² is zero."""
    left = np.maximum(sums.n_observed - sums.curvature, sums.n_observed / 10)
    errors = noise * np.maximum(left + 2 * sums.noise_slope, left / 4)
    return np.asarray(noise_variances(data, errors, left, structure))


def update_pseudo_observations(
    response: Response, old_precision: np.ndarray, fits: Fits, sums: CellSums, step: float
) -> tuple[Response, np.ndarray]:
    """They are fit + slope/π, which is a Newton step with the Hessian πG, and π is the mean
    curvature. Each moves by ``step``.
    """
    wanted = np.maximum(sums.curvature / sums.variance, old_precision / 10)
    precision = old_precision + step * (wanted - old_precision)

    def moved(old: np.ndarray, fit: np.ndarray, slope: np.ndarray) -> np.ndarray:
        old_slope = (old - fit) * old_precision[:, None]
        return fit + (old_slope + step * (slope - old_slope)) / precision[:, None]

    return map_arrays(moved, response, fits.response, sums.slope), precision
