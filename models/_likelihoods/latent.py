"""Many targets are a non-decreasing function of a *latent* normal variable, z ~ N(f, σ²).

A Gaussian target is z itself, and a log-normal one is exp(z). A label, an ordinal level or a
censored value says only that z lies in an interval. All of them have closed forms, and VI and the
Gibbs sampler can fit them by treating z as an unknown.
"""

from typing import TYPE_CHECKING

import numpy as np

from .._arrays import Array, are_all_below, namespace
from .base import Likelihood, bounded_exp
from .quantiles import normal_mixture_quantile
from .truncated_normal import LOG_ROOT_2PI, log_mass, standard_ends, truncated_moments

if TYPE_CHECKING:
    from numpyro.distributions import Distribution

# The search for a cavity takes at most this many Newton steps.
_MAX_NEWTON_STEPS = 5
# It stops after a step of under this many standard deviations of the noise.
_NEWTON_TOLERANCE = 1e-4


class LatentGaussian(Likelihood):
    """This is the base class of the likelihoods that have a latent z.

    A subclass defines ``_observe``, which gives the target of each z, and ``_latent_interval``,
    which says where z lies given the target. The interval is a single point if z is known exactly.
    """

    def _observe(self, latent: Array) -> Array:
        """Return the target that each value of z gives."""
        raise NotImplementedError

    def _log_jacobian(self, y: Array) -> Array | float:
        """Return ln dz/dy, for the targets that give z exactly."""
        return 0.0

    def distribution(self, f: Array, noise_std: Array) -> "Distribution":
        from .._numpyro.sites import ObservedLatent

        return ObservedLatent(self, f, noise_std)

    def _allows(self, y: np.ndarray) -> np.ndarray:
        return np.ones(y.shape, bool)

    def _log_prob(self, y: Array, f: Array, noise: Array) -> Array:
        """Compute the log density if y gives z exactly, or else the log mass of z's interval."""
        xp = namespace(y, f, noise)
        low, high = self._latent_interval(y)
        is_exact = low == high
        latent = xp.where(is_exact, low, 0.0)  # an infinite end would make the gradient NaN
        log_density = (
            self._log_jacobian(y) - LOG_ROOT_2PI - (xp.log(noise) + (latent - f) ** 2 / noise) / 2
        )
        a, b = standard_ends(low, high, f, noise)
        return xp.where(is_exact, log_density, log_mass(a, b))

    def _log_predictive_density(
        self,
        y: Array,
        mean: Array,
        variance: Array,
        noise: Array,
        posterior_mean: Array | None = None,
    ) -> Array:
        """Integrate f out exactly, by adding its variance to that of the noise."""
        return self._log_prob(y, mean, variance + noise)

    def _predictive_derivatives(
        self, y: Array, mean: Array, variance: Array, noise: Array
    ) -> tuple[Array, Array]:
        """If z ~ N(m, s), the score is (⟨z⟩ − m)/s and the information is (1 − Var(z)/s)/s."""
        total_variance = variance + noise
        latent_mean, latent_variance, _ = self._latent_moments(y, mean, total_variance)
        score = (latent_mean - mean) / total_variance
        return score, (1 - latent_variance / total_variance) / total_variance

    def _quantile(self, proportion: float, mean: Array, variance: Array, noise: Array) -> Array:
        """Transform the quantile of z, since the target never falls as z rises."""
        return self._observe(normal_mixture_quantile(proportion, mean, variance + noise))

    def _simulate(self, rng: np.random.Generator, f: Array, residual: Array, noise: Array) -> Array:
        return self._observe(f + residual)

    def _information(self, mean: Array, noise: Array) -> Array:
        return 1 / noise

    def _latent_moments(self, y: Array, mean: Array, noise: Array) -> tuple[Array, Array, Array]:
        """Compute the mean, variance and entropy of N(mean, σ²), truncated to the interval of z."""
        xp = namespace(y, mean)
        low, high = self._latent_interval(y)
        is_exact = low == high
        standard = truncated_moments(*standard_ends(low, high, mean, noise))
        latent_mean = xp.where(is_exact, low, mean + noise**0.5 * standard.mean)
        latent_variance = xp.where(is_exact, 0.0, noise * standard.variance)
        entropy = xp.where(is_exact, 0.0, standard.entropy + xp.log(noise) / 2)
        return latent_mean, latent_variance, entropy

    def _match_site(
        self, y: Array, mean: Array, cavity_variance: Array, noise: Array
    ) -> tuple[Array, Array]:
        """Find the cavity's mean m by Newton's method, so that m + v·∂ ln Z/∂m is ``mean``.

        Here v is the cavity's variance.
        """
        cavity_mean = mean
        for _ in range(_MAX_NEWTON_STEPS):
            score, information = self._predictive_derivatives(
                y, cavity_mean, cavity_variance, noise
            )
            # The tilted variance over the cavity's is also the derivative of the tilted mean in m.
            variance_ratio = 1 - information * cavity_variance
            step = (mean - cavity_mean - cavity_variance * score) / variance_ratio
            cavity_mean = cavity_mean + step
            if are_all_below(step, _NEWTON_TOLERANCE * noise**0.5):
                break
        # The score is from before the last step, so it is extrapolated over that step.
        return score - information * step, information / variance_ratio


class Gaussian(LatentGaussian):
    """The target is normal, y ~ N(f, σ²), as in the paper's eq. 1."""

    has_noise = True
    _is_conjugate = True

    def distribution(self, f: Array, noise_std: Array) -> "Distribution":
        from numpyro import distributions

        return distributions.Normal(f, noise_std)

    def _observe(self, latent: Array) -> Array:
        return latent

    def _latent_interval(self, y: Array) -> tuple[Array, Array]:
        return y, y

    def _standardized(self, centre: float, scale: float) -> Likelihood:
        """Return a plain Gaussian, which also suits the working target of ``LogNormal``."""
        return Gaussian()

    def _log_prob(self, y: Array, f: Array, noise: Array) -> Array:
        xp = namespace(y, f, noise)
        squared_residual = (self._to_working(y) - f) ** 2
        return self._log_jacobian(y) - (xp.log(2 * np.pi * noise) + squared_residual / noise) / 2

    def _predict(self, mean: Array, variance: Array, noise: Array) -> tuple[Array, Array]:
        return mean, variance + noise

    def _predictive_derivatives(
        self, y: Array, mean: Array, variance: Array, noise: Array
    ) -> tuple[Array, Array]:
        return self._match_site(self._to_working(y), mean, variance, variance + noise)

    def _match_site(
        self, y: Array, mean: Array, cavity_variance: Array, noise: Array
    ) -> tuple[Array, Array]:
        """Return the score and the precision of the likelihood itself, which is its exact site."""
        return (y - mean) / noise, namespace(mean).broadcast_to(1 / noise, mean.shape)

    def _latent_moments(self, y: Array, mean: Array, noise: Array) -> tuple[Array, Array, Array]:
        zeros = namespace(y).zeros_like(y)
        return y, zeros, zeros


class LogNormal(Gaussian):
    """The target is positive and skewed, with ln y ~ N(f, σ²). A weight is a change in ln y."""

    _allowed_values_description = "values above zero"

    def distribution(self, f: Array, noise_std: Array) -> "Distribution":
        from numpyro import distributions

        return distributions.LogNormal(f, noise_std)

    def _allows(self, y: np.ndarray) -> np.ndarray:
        return y > 0

    def _to_working(self, y: Array) -> Array:
        return namespace(y).log(y)

    def _observe(self, latent: Array) -> Array:
        return bounded_exp(latent)

    def _log_jacobian(self, y: Array) -> Array:
        return -self._to_working(y)

    def _predict(self, mean: Array, variance: Array, noise: Array) -> tuple[Array, Array]:
        total_variance = variance + noise
        target_mean = bounded_exp(mean + total_variance / 2)
        mean_square = bounded_exp(mean + total_variance) ** 2
        return target_mean, mean_square * -np.expm1(-total_variance)
