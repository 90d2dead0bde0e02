"""The draws of v₀ and of the background, which the effects' draws have integrated out.

Here ``residuals`` are those of the sparse part on the axes, P×r, with the tasks not rotated.
"""

from collections.abc import Callable

import numpy as np

from ...models._constants import BACKGROUND_PRIOR
from ..conditionals.background import Axes
from ..numerics.solver import TaskRotation
from . import tuning
from .state import accepts


def log_marginal(residuals: np.ndarray, variances: np.ndarray, tasks: TaskRotation) -> float:
    """ln p(R | v₀, Σ, Ψ), but for Ψ's determinant. ``variances`` are v₀·s, (r,)."""
    total = 1 + np.outer(tasks.variances, variances)
    return float(-(np.log(total) + (tasks.forward @ residuals) ** 2 / total).sum() / 2)


def draw_variance(
    rng: np.random.Generator,
    variance: float,
    residuals: np.ndarray,
    axes: Axes,
    tasks: TaskRotation,
    of_noise: Callable[[float], float] | None,
) -> tuple[float, float]:
    """v₀ and a factor for Ψ, by Metropolis steps: long ones for when the data say little, and
    then shorter ones.

    With more features than rows the background can pass for noise, so a step leaves their sum as it
    was. ``of_noise`` is what all else says of ln of the factor; without it, the factor is 1.
    """
    gains, squares = np.outer(tasks.variances, axes.spectrum), (tasks.forward @ residuals) ** 2

    def log_density(variance: float, factor: float) -> float:
        total = 1 + variance / factor * gains
        value = BACKGROUND_PRIOR.log_density(np.log(len(axes.weights) * variance))
        value -= (np.log(total) + squares / factor / total).sum() / 2
        return float(value) + (of_noise(np.log(factor)) if of_noise else 0)

    factor = 1.0
    value = log_density(variance, factor)
    typical = np.median(gains) if of_noise and gains.size else 0
    for step in tuning.BACKGROUND_STEPS:
        ratio = variance / factor * np.exp(step * rng.normal())
        new = (factor + typical * variance) / (1 + typical * ratio)
        if accepts(rng, (trial := log_density(new * ratio, new)) - value):
            variance, factor, value = new * ratio, new, trial
    return variance, factor


def draw_fits(
    rng: np.random.Generator, residuals: np.ndarray, variances: np.ndarray, tasks: TaskRotation
) -> np.ndarray:
    """The background's fit on these axes. Once rotated, it is N((1 − λ)R, 1 − λ)."""
    gains = np.outer(tasks.variances, variances)
    taken = gains / (1 + gains)
    rotated = taken * (tasks.forward @ residuals) + np.sqrt(taken) * rng.standard_normal(
        taken.shape
    )
    return np.asarray(tasks.backward) @ rotated


def draw_weights(
    rng: np.random.Generator, fits: np.ndarray, variance: float, covariance: np.ndarray, axes: Axes
) -> np.ndarray:
    """B, P×D: a draw from its prior, moved along the axes until it has these fits."""
    values, vectors = np.linalg.eigh(variance * covariance)
    free = vectors * values.clip(0) ** 0.5 @ rng.standard_normal((len(fits), len(axes.weights)))
    free *= np.sqrt(axes.weights)
    return free + axes.least_weights(fits - free @ axes.features)
