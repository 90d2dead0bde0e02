"""This module draws the background and its variance v₀, which the effects' draws integrate out.

Here ``residuals`` are the sparse part's residuals R, P×r, in the rotated rows but the unrotated
tasks. In rotated task k and rotated row n, the noise has the variance 1, and the background's fit
has the variance v₀ e_k s_n. That is called its *signal-to-noise ratio*.
"""

from collections.abc import Callable

import numpy as np

from ...models._constants import BACKGROUND_PRIOR
from ..conditionals.background import Eigenbasis
from ..data.regression import Data, residual_products
from ..numerics.solver import TaskRotation
from . import tuning
from .random_draws import accepts
from .state import State


def log_prior(variance: float, max_variance: float, n_features: int) -> float:
    """Give the log prior density of a learnt ln v₀, which is −∞ above its bound."""
    if variance > max_variance:
        return -np.inf
    return float(BACKGROUND_PRIOR.log_density(np.log(n_features * variance)))


def log_marginal_likelihood(
    residuals: np.ndarray, row_variances: np.ndarray, tasks: TaskRotation
) -> float:
    """Give ln p(R | v₀, Σ, Ψ), without the determinant of Ψ. ``row_variances`` are v₀·s, (r,)."""
    variances = 1 + np.outer(tasks.variances, row_variances)
    return float(-(np.log(variances) + (tasks.forward @ residuals) ** 2 / variances).sum() / 2)


def draw_variance_and_noise_scale(
    rng: np.random.Generator,
    variance: float,
    max_variance: float,
    residuals: np.ndarray,
    components: Eigenbasis,
    tasks: TaskRotation,
    log_noise_scale_density: Callable[[float], float] | None,
    n_residuals: float,
) -> tuple[float, float]:
    """Draw v₀, up to its bound, together with a factor that multiplies Ψ, by Metropolis steps.

    With more features than rows, the background can pass for noise. So each step changes the ratio
    of the two, and keeps the geometric mean of the variances of all ``n_residuals`` residuals. That
    count includes the rows beyond the rotated ones, which hold only noise. So in tall data, whose
    noise is well known, the factor stays near 1.

    ``log_noise_scale_density`` gives what everything but these residuals says about the logarithm
    of the factor. If it is None, Ψ cannot be rescaled, and the factor is 1.
    """
    n_features = len(components.weights)
    unit_signal_to_noise = np.outer(tasks.variances, components.spectrum)  # at v₀ = 1
    squares = (tasks.forward @ residuals) ** 2

    def log_density(variance: float, noise_scale: float) -> float:
        value = log_prior(variance, max_variance, n_features)
        if value == -np.inf:
            return value
        total_to_noise = 1 + variance / noise_scale * unit_signal_to_noise
        deviance = (np.log(total_to_noise) + squares / noise_scale / total_to_noise).sum()
        value -= deviance / 2
        if log_noise_scale_density is not None:
            value += log_noise_scale_density(np.log(noise_scale))
        return value

    def mean_log_total_to_noise(ratio: float) -> float:
        if log_noise_scale_density is None:
            return 0.0
        return np.log1p(ratio * unit_signal_to_noise).sum() / n_residuals

    noise_scale = 1.0
    mean_log_total = mean_log_total_to_noise(variance)
    current_log_density = log_density(variance, noise_scale)
    for step_size in tuning.BACKGROUND_STEP_SIZES:
        ratio = variance / noise_scale * np.exp(step_size * rng.normal())
        proposed_scale = np.exp(mean_log_total - mean_log_total_to_noise(ratio))
        proposed_variance = proposed_scale * ratio
        proposed_log_density = log_density(proposed_variance, proposed_scale)
        if accepts(rng, proposed_log_density - current_log_density):
            variance = proposed_variance
            noise_scale = proposed_scale
            current_log_density = proposed_log_density
    return variance, noise_scale


def draw_fits(
    rng: np.random.Generator, residuals: np.ndarray, row_variances: np.ndarray, tasks: TaskRotation
) -> np.ndarray:
    """Draw the background's fit in some rotated rows, whose v₀·s are ``row_variances``.

    In the rotated tasks, the fit is N((1 − λ)R, 1 − λ), where λ = 1/(1 + v₀ e_k s_n).
    """
    signal_to_noise = np.outer(tasks.variances, row_variances)
    shrinkage = signal_to_noise / (1 + signal_to_noise)  # 1 − λ
    mean = shrinkage * (tasks.forward @ residuals)
    rotated_fits = mean + np.sqrt(shrinkage) * rng.standard_normal(shrinkage.shape)
    return np.asarray(tasks.backward) @ rotated_fits


def draw_weights(
    rng: np.random.Generator,
    fits: np.ndarray,
    variance: float,
    task_covariance: np.ndarray,
    components: Eigenbasis,
) -> np.ndarray:
    """Draw the background's weights B, P×D, given its fits.

    A draw from the prior is moved by the likeliest change that gives it those fits.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(variance * task_covariance)
    root = eigenvectors * eigenvalues.clip(0) ** 0.5
    prior_draw = root @ rng.standard_normal((len(fits), len(components.weights)))
    prior_draw *= np.sqrt(components.weights)
    return prior_draw + components.likeliest_weights(fits - prior_draw @ components.features)


def pure_noise_products(data: Data, state: State) -> np.ndarray:
    """Give RᵀR, P×P, for the part of Y that no weights can fit, and so can only be noise.

    That part is what is left by fitted values that match Y in all the rotated rows.
    """
    saturated = data.fits(state.effects.weights, state.intercepts, data.response.of_features)
    return np.asarray(residual_products(data, saturated))
