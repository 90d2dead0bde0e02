"""Labels and missing targets, which enter the ELBO through ⟨ln p(y | f)⟩ of the observed cells.

The paper's guide fills such cells in, and so charges W's variance as if all had been seen. Here the
expectation is by quadrature, taking each fit f as normal. The weights are updated on Gaussian
pseudo-observations that have its slope, and the rows' mean curvature. Of a row's fits, only the
variances of the rotated tasks are kept; their covariances add nothing on average over the rows.
"""

from typing import NamedTuple

import numpy as np

from ....models._arrays import Blocks, times_blocks
from ....models._likelihoods.tasks import ScoreSums, TaskLikelihoods
from ...conditionals.working_response import WorkingResponse, implied_score, newton_step
from ...data.batches import Batch
from ...data.regression import Data, Fits, Intercepts, Response, noise_variances
from ...numerics.backend import map_arrays

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(9)
_WEIGHTS /= _WEIGHTS.sum()
_ROW_CELLS = 2**20
_LONGEST_STEP = 0.9
"""Of the curvature, which is zero for labels that the fit separates."""


class Fitted(NamedTuple):
    """What a batch of rows needs to know of q."""

    dual: np.ndarray  # of the mean weights
    intercepts: Intercepts
    to_tasks: np.ndarray  # undoes the rotation
    covariances: Blocks  # of the rotated sparse part, (G, P, size, size)
    axes: np.ndarray  # ``Axes.of_response``
    axis_variances: np.ndarray  # of the background's rotated fit, P×r; r = 0 if there is none
    noise: np.ndarray  # Ψ
    joint: np.ndarray  # the tasks whose noise is correlated
    parameters: np.ndarray


class CellSums(NamedTuple):
    """Over the rows. Λ_n is minus the second derivative of a row's log-likelihood in its fits."""

    log_likelihood: float
    slope: Response  # of that, in each cell's mean
    variance: np.ndarray  # Σ v for the variance v of a fit, missing cells too, (P,)
    curvature: np.ndarray  # Σ vΛ_n, P×P
    left: np.ndarray  # Σ (Λ_n − Λ_n Cov Λ_n), which is Ψ⁻¹ times the rows that the fit leaves
    noise_slope: np.ndarray  # twice that in Ψ
    scores: ScoreSums


def _rotated_variances(batch: Batch, q: Fitted, is_wide: bool) -> np.ndarray:
    x = np.asarray(batch.features)
    if all(own.shape[-1] == 1 for own in q.covariances):
        variances = x**2 @ np.asarray(q.covariances[0])[..., 0, 0]
    else:
        by_task = zip(*(own.swapaxes(0, 1) for own in q.covariances), strict=True)
        variances = np.transpose([np.vecdot(times_blocks(x, own), x) for own in by_task])
    if q.axis_variances.size:
        squares = q.axes**2 / batch.sample_weights[:, None] if is_wide else (x @ q.axes) ** 2
        variances += squares @ q.axis_variances.T
    return variances


def _joint_rows(
    residuals: np.ndarray, rotated: np.ndarray, own: np.ndarray, counts: np.ndarray, q: Fitted
) -> tuple[float, np.ndarray, np.ndarray]:
    """Of the tasks whose noise is correlated: the log-likelihood; its slopes Λ_n r_n; and Σ vΛ_n
    with Σ (Λ_n − Λ_n Cov Λ_n). Λ_n inverts the block of Ψ that a row has, and ``own`` is the
    variance of its intercepts.
    """
    noise, to_tasks = q.noise[np.ix_(q.joint, q.joint)], q.to_tasks[q.joint]
    patterns, which = np.unique(~np.isnan(residuals), axis=0, return_inverse=True)
    both = patterns[:, :, None] & patterns[:, None]
    blocks = np.where(both, noise, np.eye(len(noise)))
    constants = np.linalg.slogdet(blocks)[1] + patterns.sum(1) * np.log(2 * np.pi)
    precisions, residuals = (np.linalg.inv(blocks) * both)[which], np.nan_to_num(residuals)
    slopes = (precisions @ residuals[..., None])[..., 0]
    covariances = to_tasks * rotated[:, None] @ to_tasks.T + own[:, None] * np.eye(len(noise))
    std, explained = np.einsum("naa->na", covariances) ** 0.5, precisions @ covariances
    misfits = constants[which] + np.vecdot(slopes, residuals) + np.einsum("naa->n", explained)
    by_row = precisions * std[:, None] * std[..., None], precisions - explained @ precisions
    return -counts @ misfits / 2, slopes, np.tensordot(counts, by_row, (0, 1))


def sum_cells(batch: Batch, q: Fitted, is_wide: bool, likelihoods: TaskLikelihoods) -> CellSums:
    """For f = mean + √v·ε, Stein gives the slope ⟨εℓ⟩/√v and the curvature ⟨(1 − ε²)ℓ⟩/v."""
    y, counts, noise = np.array(batch.targets), np.asarray(batch.sample_weights), np.diag(q.noise)
    rotated = _rotated_variances(batch, q, is_wide)
    of_intercepts = np.asarray(batch.intercepts**2 @ q.intercepts.variance.T)
    mean = np.asarray(batch.fits(q.dual, q.intercepts.mean, is_wide))
    variance = rotated @ q.to_tasks.T**2 + of_intercepts
    residuals, y[:, q.joint] = (y - mean)[:, q.joint], np.nan

    logs, slope, curvature, of_noise = np.zeros((4, *y.shape))
    of_parameters, std = np.zeros((len(q.parameters), *y.shape)), np.sqrt(variance)
    for node, weight in zip(_NODES, _WEIGHTS, strict=True):
        f = mean + node * std
        at, noise_slope, slopes = likelihoods.scores(y, f, 0 * f, noise, f, q.parameters)
        logs += weight * at
        slope += weight * node * at / std
        curvature += weight * (1 - node**2) * at
        of_noise += weight * 2 * noise_slope
        of_parameters += weight * slopes
    of_normal = np.nan_to_num(((y - mean) ** 2 + variance) / noise - 1)
    total, curvature = counts @ logs.sum(1), np.diag(counts @ curvature)
    left = (np.diag(counts @ ~np.isnan(y)) - curvature) / noise
    of_noise = np.diag(counts @ np.where(likelihoods.is_conjugate, of_normal, of_noise) / noise)

    block, step = np.ix_(q.joint, q.joint), max(_ROW_CELLS // len(noise) ** 2, 1)
    for rows in (slice(i, i + step) for i in range(0, len(y) * bool(len(q.joint)), step)):
        own = of_intercepts[rows, q.joint]
        added, slopes, sums = _joint_rows(residuals[rows], rotated[rows], own, counts[rows], q)
        total, slope[rows, q.joint] = total + added, slopes
        curvature[block] += sums[0]
        left[block] += sums[1]
        of_noise[block] += slopes.T * counts[rows] @ slopes - sums[1]
    scores = ScoreSums.of(of_parameters, counts)
    response = batch.response(slope, is_wide)
    return CellSums(total, response, counts @ variance, curvature, left, of_noise, scores)


def noise_scatter(
    noise: np.ndarray, sums: CellSums, tasks: np.ndarray, step: float
) -> tuple[np.ndarray, float]:
    """The scatter of n rows of these tasks' noise, and n, that give the ELBO its slope in Ψ."""
    block = np.ix_(tasks, tasks)
    n = max(np.linalg.eigvals(noise[block] @ sums.left[block]).real.max(), 1.0) / step
    return n * noise[block] + noise[block] @ sums.noise_slope[block] @ noise[block], float(n)


def update_noise(noise: np.ndarray, sums: CellSums, data: Data, structure: str) -> np.ndarray:
    """σ² = squared error/(cells − their leverage), at which the slope in σ² is zero."""
    left = np.maximum(noise * np.diag(sums.left), 1.0)
    errors = noise * np.maximum(left + noise * np.diag(sums.noise_slope), left / 4)
    return np.asarray(noise_variances(data, errors, left, structure))


def update_pseudo_observations(
    response: Response, old_precision: np.ndarray, fits: Fits, sums: CellSums, step: float
) -> WorkingResponse[Response]:
    """They are fit + Π⁻¹·slope, which is a Newton step with the Hessian Π ⊗ G, and Π is the mean
    curvature. Each moves by ``step``. Returns their covariance too, Π⁻¹.
    """
    wanted = sums.curvature / np.sqrt(np.outer(sums.variance, sums.variance))
    share = min(step, _LONGEST_STEP) if old_precision.any() else 1.0
    covariance = np.linalg.inv(old_precision + share * (wanted - old_precision))
    old_score = implied_score(response, fits.response, old_precision)
    score = map_arrays(lambda old, new: old + step * (new - old), old_score, sums.slope)
    return WorkingResponse(newton_step(fits.response, score, covariance), covariance)
