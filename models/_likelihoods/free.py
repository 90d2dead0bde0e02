"""Targets with no latent Gaussian: counts, and heavy tails."""

from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import betainc, gammaincc, stdtr

from .._arrays import Array, namespace, special
from .._hyperparameters import learnt
from .base import Likelihood, bounded_exp

if TYPE_CHECKING:
    from numpyro.distributions import Distribution

_LARGEST_RATE = 1e15
"""Beyond it, floats no longer hold every count."""


class StudentT(Likelihood):
    """y = f + σ·t, whose heavy tails keep a wild value from moving the fit.

    Parameters
    ----------
    dof
        The degrees of freedom of t; positive. The fewer, the heavier the tails. By default each
        task learns its own, between 2.1 and 100.
    """

    dof: Any = learnt(5.0, low=2.1, high=100.0, spread=1.0)

    has_noise = _has_outliers = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("dof")

    def distribution(self, f: Array, noise_std: Array) -> "Distribution":
        from numpyro import distributions

        return distributions.StudentT(self.dof, f, noise_std)

    def _allows(self, y: np.ndarray) -> np.ndarray:
        return np.ones(y.shape, bool)

    def _log_prob(self, y: Array, f: Array, noise: Array) -> Array:
        xp, gammaln, half = namespace(f, self.dof), special(f, self.dof).gammaln, self.dof / 2
        constant = gammaln(half + 0.5) - gammaln(half) - xp.log(np.pi * self.dof * noise) / 2
        return constant - (half + 0.5) * xp.log1p((y - f) ** 2 / (self.dof * noise))

    def _moments(self, f: Array, noise: Array) -> tuple[Array, Array]:
        return f, noise * np.where(
            self.dof > 2, self.dof / np.maximum(self.dof - 2, 1e-300), np.inf
        )

    def _predict(self, mean: Array, variance: Array, noise: Array) -> tuple[Array, Array]:
        return mean, variance + self._moments(mean, noise)[1]

    def _cdf(self, y: Array, f: Array, noise: Array) -> Array:
        return stdtr(self.dof, (y - f) / np.sqrt(noise))

    def _simulate(self, rng: np.random.Generator, f: Array, residual: Array, noise: Array) -> Array:
        return f + np.sqrt(noise) * rng.standard_t(self.dof, f.shape)


def _rate(f: Array) -> Array:
    return bounded_exp(f).clip(0, _LARGEST_RATE)


class _Counts(Likelihood):
    """With the mean exp(f), and the variance mean + dispersion·mean²."""

    _is_whole = True
    _needs = "whole numbers, zero or more"

    def _excess(self) -> Any:
        return 0.0

    def _allows(self, y: np.ndarray) -> np.ndarray:
        return (y >= 0) & (y == np.round(y))

    def _constant_fit(self, average: Array, variance: Array, count: Array) -> tuple[Array, Array]:
        return np.log(average + 0.5 / count), np.ones_like(average)

    def _moments(self, f: Array, noise: Array) -> tuple[Array, Array]:
        return _rate(f), _rate(f) + self._excess() * _rate(f) ** 2

    def _predict(self, mean: Array, variance: Array, noise: Array) -> tuple[Array, Array]:
        rate, spread = _rate(mean + variance / 2), bounded_exp(variance)
        return rate, rate + rate**2 * ((1 + self._excess()) * spread - 1)


class Poisson(_Counts):
    """Counts with the mean and the variance exp(f). A weight is a change in ln of the mean."""

    def distribution(self, f: Array, noise_std: Array) -> "Distribution":
        from numpyro import distributions

        return distributions.Poisson(bounded_exp(f))

    def _log_prob(self, y: Array, f: Array, noise: Array) -> Array:
        return y * f - bounded_exp(f) - special(y).gammaln(y + 1)

    def _cdf(self, y: Array, f: Array, noise: Array) -> Array:
        return np.where(y < 0, 0.0, gammaincc(np.maximum(y, 0) + 1, _rate(f)))

    def _simulate(self, rng: np.random.Generator, f: Array, residual: Array, noise: Array) -> Array:
        return rng.poisson(_rate(f)).astype(float)


class NegativeBinomial(_Counts):
    """Counts with the mean m = exp(f) that vary more than Poisson ones, as most real counts do.

    Parameters
    ----------
    dispersion
        The variance is m + dispersion·m²; positive. By default each task learns its own.
    """

    dispersion: Any = learnt(0.5, low=1e-4, high=1e3)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("dispersion")

    def _excess(self) -> Any:
        return self.dispersion

    def distribution(self, f: Array, noise_std: Array) -> "Distribution":
        from numpyro import distributions

        return distributions.NegativeBinomial2(bounded_exp(f), 1 / self.dispersion)

    def _log_prob(self, y: Array, f: Array, noise: Array) -> Array:
        xp, gammaln, size = namespace(f, y), special(f, y).gammaln, 1 / self.dispersion
        log_odds = f - xp.log(size)
        constant = gammaln(y + size) - gammaln(size) - gammaln(y + 1)
        return constant + y * log_odds - (y + size) * xp.logaddexp(0, log_odds)

    def _cdf(self, y: Array, f: Array, noise: Array) -> Array:
        chance = 1 / (1 + self.dispersion * _rate(f))
        return np.where(y < 0, 0.0, betainc(1 / self.dispersion, np.maximum(y, 0) + 1, chance))

    def _simulate(self, rng: np.random.Generator, f: Array, residual: Array, noise: Array) -> Array:
        rates = rng.gamma(1 / self.dispersion, self.dispersion * _rate(f))
        return rng.poisson(rates.clip(0, _LARGEST_RATE)).astype(float)
