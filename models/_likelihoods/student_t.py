"""Noise with heavy tails."""

from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import stdtr

from .._arrays import Array, namespace, special
from .._hyperparameters import learnt
from .base import Likelihood

if TYPE_CHECKING:
    from numpyro.distributions import Distribution


class StudentT(Likelihood):
    """y = f + σ·t, whose heavy tails keep an outlier from moving the fit.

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
