"""Targets that are a rising function of a latent Gaussian, z = f + noise."""

from typing import TYPE_CHECKING

import numpy as np

from .._arrays import Array, namespace, special
from .base import Likelihood, bounded_exp
from .integrals import normal_quantile

if TYPE_CHECKING:
    from numpyro.distributions import Distribution

_FAR, _CAVITY_NEWTON_STEPS = 1e6, 5
_LOG_ROOT_2PI = np.log(2 * np.pi) / 2


def standard_ends(low: Array, high: Array, mean: Array, variance: Array) -> tuple[Array, Array]:
    """In deviations from the mean, and finite, so that their gradients are."""
    xp = namespace(low, mean, variance)

    def standard(end: Array, far: float) -> Array:
        is_finite = xp.isfinite(end)
        return xp.where(is_finite, (xp.where(is_finite, end, 0.0) - mean) / variance**0.5, far)

    is_exact = low == high  # any interval will do in its place
    return xp.where(is_exact, -1.0, standard(low, -_FAR)), xp.where(
        is_exact, 1.0, standard(high, _FAR)
    )


def log_mass(a: Array, b: Array) -> Array:
    """ln(Φ(b) − Φ(a)), from whichever tail is the nearer."""
    xp, log_ndtr, is_upper = namespace(a, b), special(a, b).log_ndtr, a + b > 0
    smaller, larger = log_ndtr(xp.where(is_upper, -b, a)), log_ndtr(xp.where(is_upper, -a, b))
    return larger + xp.log(-xp.expm1(xp.minimum(smaller - larger, -1e-30)))


def truncated(a: Array, b: Array) -> tuple[Array, Array, Array]:
    """The mean, variance and entropy of a standard normal between a and b."""
    xp, log_total = namespace(a, b), log_mass(a, b)
    at_a, at_b = (xp.exp(end**2 / -2 - _LOG_ROOT_2PI - log_total) for end in (a, b))
    mean, edges = at_a - at_b, a * at_a - b * at_b
    return mean, xp.clip(1 + edges - mean**2, 0, 1), _LOG_ROOT_2PI + log_total + (1 + edges) / 2


class LatentGaussian(Likelihood):
    """A subclass says where z lies given the target, and which target a z gives."""

    def _observe(self, latent: Array) -> Array:
        raise NotImplementedError

    def _log_slope(self, y: Array) -> Array | float:
        """ln dz/dy, where the target is z itself or a smooth function of it."""
        return 0.0

    def distribution(self, f: Array, noise_std: Array) -> "Distribution":
        from .._numpyro.sites import ObservedLatent

        return ObservedLatent(self, f, noise_std)

    def _allows(self, y: np.ndarray) -> np.ndarray:
        return np.ones(y.shape, bool)

    def _log_prob(self, y: Array, f: Array, noise: Array) -> Array:
        xp, (low, high) = namespace(y, f, noise), self._latent_interval(y)
        exact = xp.where(is_exact := low == high, low, 0.0)
        density = (
            self._log_slope(y) - _LOG_ROOT_2PI - (xp.log(noise) + (exact - f) ** 2 / noise) / 2
        )
        return xp.where(is_exact, density, log_mass(*standard_ends(low, high, f, noise)))

    def _log_density(
        self, y: Array, mean: Array, variance: Array, noise: Array, near: Array | None = None
    ) -> Array:
        return self._log_prob(y, mean, variance + noise)

    def _quantile(self, share: float, mean: Array, variance: Array, noise: Array) -> Array:
        return self._observe(normal_quantile(share, mean, variance + noise))

    def _simulate(self, rng: np.random.Generator, f: Array, residual: Array, noise: Array) -> Array:
        return self._observe(f + residual)

    def _information(self, mean: Array, noise: Array) -> Array:
        return 1 / noise

    def _latent_moments(self, y: Array, mean: Array, noise: Array) -> tuple[Array, Array, Array]:
        xp, (low, high) = namespace(y, mean), self._latent_interval(y)
        shift, spread, entropy = truncated(*standard_ends(low, high, mean, noise))
        return (
            xp.where(is_exact := low == high, low, mean + noise**0.5 * shift),
            xp.where(is_exact, 0.0, noise * spread),
            xp.where(is_exact, 0.0, entropy + xp.log(noise) / 2),
        )

    def _match_site(
        self, y: Array, mean: Array, cavity_variance: Array, noise: Array
    ) -> tuple[Array, Array]:
        """Newton's method finds the cavity's mean m, for which m + v·∂ln Z/∂m is ``mean``."""
        total, cavity_mean = noise + cavity_variance, mean
        for _ in range(_CAVITY_NEWTON_STEPS):
            latent, spread, _ = self._latent_moments(y, cavity_mean, total)
            slope, curvature = (latent - cavity_mean) / total, (1 - spread / total) / total
            kept = 1 - curvature * cavity_variance
            step = (mean - cavity_mean - cavity_variance * slope) / kept
            cavity_mean = cavity_mean + step
        return slope - curvature * step, curvature / kept


class Gaussian(LatentGaussian):
    """y ~ N(f, σ²), eq. 1."""

    has_noise = _is_conjugate = True

    def distribution(self, f: Array, noise_std: Array) -> "Distribution":
        from numpyro import distributions

        return distributions.Normal(f, noise_std)

    def _observe(self, latent: Array) -> Array:
        return latent

    def _latent_interval(self, y: Array) -> tuple[Array, Array]:
        return y, y

    def _standardized(self, centre: float, scale: float) -> Likelihood:
        return Gaussian()

    def _log_prob(self, y: Array, f: Array, noise: Array) -> Array:
        xp, squares = namespace(y, f, noise), (self._to_working(y) - f) ** 2
        return self._log_slope(y) - (xp.log(2 * np.pi * noise) + squares / noise) / 2

    def _predict(self, mean: Array, variance: Array, noise: Array) -> tuple[Array, Array]:
        return mean, variance + noise

    def _match_site(
        self, y: Array, mean: Array, cavity_variance: Array, noise: Array
    ) -> tuple[Array, Array]:
        return (y - mean) / noise, namespace(mean).broadcast_to(1 / noise, mean.shape)

    def _latent_moments(self, y: Array, mean: Array, noise: Array) -> tuple[Array, Array, Array]:
        zeros = namespace(y).zeros_like(y)
        return y, zeros, zeros


class LogNormal(Gaussian):
    """ln y ~ N(f, σ²), for a positive and skewed quantity. A weight is a change in ln y."""

    _needs = "values above zero"

    def distribution(self, f: Array, noise_std: Array) -> "Distribution":
        from numpyro import distributions

        return distributions.LogNormal(f, noise_std)

    def _allows(self, y: np.ndarray) -> np.ndarray:
        return y > 0

    def _to_working(self, y: Array) -> Array:
        return namespace(y).log(y)

    def _observe(self, latent: Array) -> Array:
        return bounded_exp(latent)

    def _log_slope(self, y: Array) -> Array:
        return -self._to_working(y)

    def _predict(self, mean: Array, variance: Array, noise: Array) -> tuple[Array, Array]:
        total = variance + noise
        first = bounded_exp(mean + total / 2)
        return first, bounded_exp(mean + total) ** 2 * -np.expm1(-total)
