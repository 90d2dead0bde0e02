"""This module estimates the covariance of what the features explain, and how well it is known.

The features in credible sets are taken at their fitted weights. What they leave is rotated to the
principal components of all the features, where component i has the covariance s_i B + Ψ. The
eigenvalues s have a mean of 1 over all N directions, so B is the background's covariance in a row.
The fit's own Σ also describes the large effects, and is shrunk, so B is estimated afresh.
"""

import numpy as np
from scipy.linalg import eigh

from ..conditionals.background import Eigenbasis
from ..conditionals.working_response import WorkingResponse
from ..data.problem import Problem
from ..posterior.credible_sets import in_signals
from ..posterior.fit import Fit, GeneticVariance

# The estimate of B reweighs the components this many times.
_N_ROUNDS = 4
# The background counts as at most this multiple of the noise, when the components are weighed.
_MAX_RATIO_TO_NOISE = 1e3
_TINY = 1e-12


def _background_covariance(
    residuals: np.ndarray, spectrum: np.ndarray, n_rows: float, noise: np.ndarray
) -> np.ndarray:
    """Regress the components' products rrᵀ on s, as in Fisher's scoring for REML.

    ``residuals`` is (P, components). The directions in which no feature varies count as having the
    products Ψ. So do a few more, which decide the estimate if the eigenvalues are all alike.
    """
    design = np.array([spectrum, np.ones(len(spectrum))])
    n_other = max(n_rows - len(spectrum), 1.0)
    ratio = 0.0
    for _ in range(_N_ROUNDS):
        weighted = design / (1 + ratio * spectrum) ** 2
        inverse = np.linalg.pinv(weighted @ design.T + np.diag([0, n_other]))[0]
        covariance = residuals * (inverse @ weighted) @ residuals.T + inverse[1] * n_other * noise
        ratio = np.mean(covariance.diagonal() / noise.diagonal()).clip(0, _MAX_RATIO_TO_NOISE)
    return covariance


def _variance_of_background(
    spectrum: np.ndarray, n_rows: float, background: np.ndarray, noise: np.ndarray
) -> np.ndarray:
    """Give the posterior variance of the background's mean square in each task, (P,).

    With λ = sb + σ² and κ = sb/λ, that mean square has the expectation Σ (κ²r² + κσ²)/N. It varies
    with b and σ², whose covariance is the inverse of Fisher's information, and also given them.
    """
    s = spectrum
    b, noise = background[:, None], noise[:, None]
    total = s * b + noise
    kappa = s * b / total
    given_variances = (2 * (kappa * noise) ** 2 + 4 * kappa**3 * total * noise).sum(1)

    by_kappa = (2 * kappa * total + noise) / total**2
    gradient = np.stack([(by_kappa * s * noise).sum(1), (kappa - by_kappa * s * b).sum(1)], axis=1)
    design = np.array([s, np.ones(len(s))])
    information = design / total[:, None] ** 2 @ design.T / 2
    information[:, 1, 1] += max(n_rows - len(s), 1.0) / noise[:, 0] ** 2 / 2
    from_variances = np.einsum("pa,pab,pb->p", gradient, np.linalg.pinv(information), gradient)
    return (given_variances + from_variances) / n_rows**2


def genetic_variance(
    problem: Problem, fit: Fit, working: WorkingResponse[np.ndarray], components: Eigenbasis
) -> GeneticVariance:
    """Estimate the covariance of the features' fit, and the standard errors of its diagonal."""
    n_rows = float(problem.data.total)
    noise = np.asarray(working.noise)
    order = problem.layout.order
    weights, _ = problem.split(fit.weights.mean)
    is_random = problem.source.encoding.is_random[order]
    features = components.features
    large = np.where(in_signals(fit)[order] & ~is_random, weights, 0) @ features
    of_random_effects = np.where(is_random, weights, 0) @ features
    residuals = working.response @ components.response_rotation - large - of_random_effects
    spectrum = components.spectrum * n_rows / (components.spectrum.sum() + _TINY)

    # Rotate the tasks so that Ψ = I and B is diagonal. The posterior is then that of a ridge.
    ratios, forward = eigh(_background_covariance(residuals, spectrum, n_rows, noise), noise)
    ratios = ratios.clip(0)
    backward = noise @ forward
    shrinkage = 1 - 1 / (1 + np.outer(ratios, spectrum))
    mean = large + backward @ (shrinkage * (forward.T @ residuals))
    covariance = (mean @ mean.T + backward * shrinkage.sum(1) @ backward.T) / n_rows

    background = backward**2 @ ratios
    variance = _variance_of_background(spectrum, n_rows, background, noise.diagonal())
    residual_variances = np.outer(background, spectrum) + noise.diagonal()[:, None]
    # The large effects are estimated against the background too, and can trade off with it.
    information = (large**2 / residual_variances).sum(1) + _TINY
    variance += 4 * ((large**2).sum(1) / n_rows) ** 2 / information
    return GeneticVariance(covariance, np.sqrt(variance))
