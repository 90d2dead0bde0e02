"""Labels, and classes as one label each."""

from typing import Any

import numpy as np

from .._arrays import Array, namespace, special
from .base import Likelihood
from .integrals import normal_quantile
from .latent import LatentGaussian

_SMALLEST_PROBABILITY = 1e-15
_HALLEY_STEPS = 2


def inverse_mills(z: Array) -> Array:
    """pdf(z)/Φ(z), with finite values and gradients however far into either tail."""
    return np.sqrt(2 / np.pi) / special(z).erfcx(namespace(z).minimum(z, 25.0) / -np.sqrt(2))


class Probit(LatentGaussian):
    """A label that is positive with probability Φ(f), eq. 13."""

    # Below, t is the label's sign.

    _reads = "labels"
    _needs = "binary labels, as 0 and 1 or as −1 and 1"

    def _allows(self, y: np.ndarray) -> np.ndarray:
        return (y == 0) | (np.abs(y) == 1)

    def _constant_fit(self, average: Array, variance: Array, count: Array) -> tuple[Array, Array]:
        rate = (average * count + 0.5) / (count + 1)  # half a count of each keeps f finite
        return special(rate).ndtri(rate), np.ones_like(rate)

    def _information(self, mean: Array, noise: Array) -> Array:
        return inverse_mills(mean) * inverse_mills(-mean)

    def _sensitivity(self, mean: Array, variance: Array) -> Array:
        total = 1 + variance
        return namespace(mean).exp(-(mean**2) / total) / (2 * np.pi * total)

    def _predict(self, mean: Array, variance: Array, noise: Array) -> tuple[Array, Array]:
        probability = special(mean).ndtr(mean / np.sqrt(variance + noise))
        probability = probability.clip(_SMALLEST_PROBABILITY, 1 - _SMALLEST_PROBABILITY)
        return probability, probability * (1 - probability)

    def _log_prob(self, y: Array, f: Array, noise: Array) -> Array:
        return special(f).log_ndtr(namespace(y, f).where(y > 0, f, -f) / noise**0.5)

    def _quantile(self, share: float, mean: Array, variance: Array, noise: Array) -> Array:
        """Of the label's probability."""
        return special(mean).ndtr(normal_quantile(share, mean / np.sqrt(noise), variance / noise))

    def _observe(self, latent: Array) -> Array:
        return (latent > 0).astype(latent.dtype)

    def _match_site(
        self, y: Array, mean: Array, cavity_variance: Array, noise: Array
    ) -> tuple[Array, Array]:
        """The cavity's margin z solves z + a·h(z) = t·mean/√(1 + v), where a = v/(1 + v), v is the
        cavity's variance and h the inverse Mills ratio. Solving for it spares a site per cell.

        Halley's method starts from the root under h ≈ (√(z² + 8/π) − z)/2, and ends within 10⁻⁶.
        """
        xp = namespace(mean)
        slope_of_margin = xp.where(y > 0, 1.0, -1.0) / xp.sqrt(1 + cavity_variance)
        precision, tilted_margin = slope_of_margin**2, slope_of_margin * mean
        share = cavity_variance * precision
        gap = tilted_margin - xp.sqrt(tilted_margin**2 + 8 / np.pi * precision)
        z = tilted_margin + cavity_variance * gap / 2
        for _ in range(_HALLEY_STEPS):
            hazard = inverse_mills(z)
            fall = hazard * (hazard + z)  # −h′
            bend = fall * (2 * hazard + z) - hazard  # h″
            miss, slope = z + share * hazard - tilted_margin, 1 - share * fall
            step = miss * slope / (slope**2 - share * bend * miss / 2)
            z = z - step
        hazard = hazard + step * (fall + step * bend / 2)
        curvature = xp.clip(fall + step * bend, 0, 1) * precision
        return slope_of_margin * hazard, curvature / (1 - curvature * cavity_variance)

    def _latent_moments(self, y: Array, mean: Array, noise: Array) -> tuple[Array, Array, Array]:
        """Eq. 14, N(ν, 1) cut off at zero: with h = pdf(tν)/Φ(tν), its mean is ν + th and its
        variance 1 − h(h + tν).
        """
        sign = namespace(mean).where(y > 0, 1.0, -1.0)
        margin = sign * mean
        hazard = inverse_mills(margin)
        entropy = (1 + np.log(2 * np.pi) - margin * hazard) / 2 + special(mean).log_ndtr(margin)
        return mean + sign * hazard, 1 - hazard * (hazard + margin), entropy

    def _latent_interval(self, y: Array) -> tuple[Array, Array]:
        return np.where(y > 0, 0, -np.inf), np.where(y > 0, np.inf, 0)


class Categorical(Probit):
    """Classes in no order. Each class becomes a task, the label ``target=class``, and a row's
    probabilities are divided by their sum. A target with two classes is one plain label.
    """

    _reads = "classes"

    def _with_levels(self, levels: tuple[Any, ...]) -> Likelihood:
        return self if len(levels) > 2 else Probit()
