"""Student-t noise has heavy tails, which suit a measurement that has outliers."""

from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import stdtr

from .._arrays import Array, namespace, special
from .._hyperparameters import learnt
from .base import Likelihood

if TYPE_CHECKING:
    from numpyro.distributions import Distribution

# This floor on dof − 2 avoids a division by zero where the variance is infinite anyway.
_MIN_EXCESS_DOF = 1e-300


class StudentT(Likelihood):
    """The target is y = f + σ·t, where the heavy tails of t keep an outlier from moving the fit.

    Parameters
    ----------
    dof
        The degrees of freedom of t, which must be positive. Fewer give heavier tails. By default
        they are learnt separately for each task, between 2.1 and 100.
    """

    dof: Any = learnt(5.0, low=2.1, high=100.0, spread=1.0)

    has_noise = True
    _has_outliers = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("dof")

    def distribution(self, f: Array, noise_std: Array) -> "Distribution":
        from numpyro import distributions

        return distributions.StudentT(self.dof, f, noise_std)

    def _allows(self, y: np.ndarray) -> np.ndarray:
        return np.ones(y.shape, bool)

    def _log_prob(self, y: Array, f: Array, noise: Array) -> Array:
        xp = namespace(f, self.dof)
        gammaln = special(f, self.dof).gammaln
        half_dof = self.dof / 2
        log_density_at_mode = (
            gammaln(half_dof + 0.5) - gammaln(half_dof) - xp.log(np.pi * self.dof * noise) / 2
        )
        return log_density_at_mode - (half_dof + 0.5) * xp.log1p((y - f) ** 2 / (self.dof * noise))

    def _moments(self, f: Array, noise: Array) -> tuple[Array, Array]:
        """Return f and the variance σ²·dof/(dof − 2), which is infinite unless dof exceeds 2."""
        excess_dof = np.maximum(self.dof - 2, _MIN_EXCESS_DOF)
        variance_of_t = np.where(self.dof > 2, self.dof / excess_dof, np.inf)
        return f, noise * variance_of_t

    def _predict(self, mean: Array, variance: Array, noise: Array) -> tuple[Array, Array]:
        _, variance_given_f = self._moments(mean, noise)
        return mean, variance + variance_given_f

    def _cdf(self, y: Array, f: Array, noise: Array) -> Array:
        return stdtr(self.dof, (y - f) / np.sqrt(noise))

    def _simulate(self, rng: np.random.Generator, f: Array, residual: Array, noise: Array) -> Array:
        return f + np.sqrt(noise) * rng.standard_t(self.dof, f.shape)
