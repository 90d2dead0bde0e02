"""Counts, whose mean is exp(f)."""

from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import betainc, gammaincc

from .._arrays import Array, namespace, special
from .._hyperparameters import learnt
from .base import Likelihood, bounded_exp

if TYPE_CHECKING:
    from numpyro.distributions import Distribution

_LOG_RATES = -60.0, 34.0
"""Above the second, floats no longer hold every count."""


def _rate(f: Array) -> Array:
    return namespace(f).exp(f.clip(*_LOG_RATES))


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

    def _rough_predictor(self, y: Array) -> Array:
        return namespace(y).log(y + 0.5)

    def _moments(self, f: Array, noise: Array) -> tuple[Array, Array]:
        return _rate(f), _rate(f) + self._excess() * _rate(f) ** 2

    def _predict(self, mean: Array, variance: Array, noise: Array) -> tuple[Array, Array]:
        rate, spread = _rate(mean + variance / 2), bounded_exp(variance)
        return rate, rate + rate**2 * ((1 + self._excess()) * spread - 1)


class Poisson(_Counts):
    """Counts with the mean and the variance exp(f). A weight is a change in ln of the mean."""

    def distribution(self, f: Array, noise_std: Array) -> "Distribution":
        from numpyro import distributions

        return distributions.Poisson(_rate(f))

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

        return distributions.NegativeBinomial2(_rate(f), 1 / self.dispersion)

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
        return rng.poisson(rates.clip(0, np.exp(_LOG_RATES[1]))).astype(float)
