"""Targets that are a rising function of a latent Gaussian, z = f + noise."""

from typing import TYPE_CHECKING, Any

import numpy as np

from .._arrays import Array, namespace, special
from .base import Likelihood, bounded_exp
from .integrals import normal_quantile

if TYPE_CHECKING:
    from numpyro.distributions import Distribution

_FAR, _CAVITY_NEWTON_STEPS = 1e6, 5
_LOG_ROOT_2PI = np.log(2 * np.pi) / 2


def standard_ends(low: Array, high: Array, mean: Array, variance: Array) -> tuple[Array, Array]:
    """In standard deviations from the mean, and finite, so that their gradients are."""
    xp = namespace(low, mean, variance)

    def standard(end: Array, far: float) -> Array:
        is_finite = xp.isfinite(end)
        return xp.where(is_finite, (xp.where(is_finite, end, 0.0) - mean) / variance**0.5, far)

    is_exact = low == high  # any interval will do in its place
    a, b = standard(low, -_FAR), standard(high, _FAR)
    return xp.where(is_exact, -1.0, a), xp.where(is_exact, 1.0, b)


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

    def _quantile(self, proportion: float, mean: Array, variance: Array, noise: Array) -> Array:
        return self._observe(normal_quantile(proportion, mean, variance + noise))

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


def _limits(name: str, given: Any) -> float | tuple[float, ...] | None:
    try:
        values = None if given is None else np.unique(np.asarray(given, float))
    except (TypeError, ValueError):
        values = np.zeros(0)
    if values is not None and not (len(values) and np.isfinite(values).all()):
        raise ValueError(f"Censored: {name} must be one or more finite numbers; got {given!r}.")
    return None if values is None else values.item() if len(values) == 1 else tuple(values.tolist())


class Censored(LatentGaussian):
    """A normal quantity that an instrument reports only within its limits.

    Predictions are of what it would report, and weights are of the quantity itself.

    Parameters
    ----------
    lower
        A target at or below this stands for "less than this". If the limit differs between rows,
        give them all, and write each such row's own limit as its target.
    upper
        Likewise for "more than this".
    log
        Whether the quantity is log-normal, as concentrations are.
    """

    lower: Any = None
    upper: Any = None
    log: bool = False

    has_noise = True
    _needs = "values above zero, or at a limit"

    def __post_init__(self) -> None:
        for name in ("lower", "upper"):
            object.__setattr__(self, name, _limits(name, getattr(self, name)))
        lowers, uppers = self._each("lower"), self._each("upper")
        if not lowers + uppers:
            raise ValueError("Censored needs a limit: give lower, upper or both.")
        if lowers and uppers and lowers[-1] >= uppers[0]:
            raise ValueError("Censored: every lower limit must be below every upper one.")
        if self.log and min(lowers + uppers) <= 0:
            raise ValueError("Censored: with log=True, the limits must be above zero.")

    def _each(self, side: str) -> list[float]:
        return [] if (limits := getattr(self, side)) is None else np.ravel(limits).tolist()

    @property
    def _ends(self) -> tuple[float, float]:
        return min(self._each("lower"), default=-np.inf), max(self._each("upper"), default=np.inf)

    def _allows(self, y: np.ndarray) -> np.ndarray:
        return (y.clip(*self._ends) > 0) | (not self.log)

    def _to_working(self, y: Array) -> Array:
        y = y.clip(*self._ends)
        return namespace(y).log(y) if self.log else y

    def _constant_fit(self, average: Array, variance: Array, count: Array) -> tuple[Array, Array]:
        """The normal that has this mean and variance once it is cut at the outermost limits. If
        nearly all values are at a limit, it is far wider than they are.
        """
        from scipy.optimize import least_squares

        found = np.array(super()._constant_fit(average, variance, count))
        for p in np.flatnonzero(np.asarray(variance) > 0):
            centre, scale = float(average[p]), float(variance[p]) ** 0.5
            standard = self._standardized(centre, scale)

            def misfit(free: np.ndarray, standard: Likelihood = standard) -> list[Any]:
                std = np.exp(free[1:])
                mean, spread = standard._predict(free[:1] * std, 0 * std, std**2)
                return [mean[0], np.log(spread[0] + 1e-300)]

            z, log_std = least_squares(misfit, [0.0, 0.0], bounds=([-4.0, -1.0], [4.0, 12.0])).x
            found[:, p] = centre + scale * z * np.exp(log_std), scale**2 * np.exp(2 * log_std)
        return found[0], found[1]

    def _standardized(self, centre: float, scale: float) -> Likelihood:
        limits = {
            side: np.array(self._each(side)) for side in ("lower", "upper") if self._each(side)
        }
        moved = {
            side: (self._to_working(values) - centre) / scale for side, values in limits.items()
        }
        return Censored(lower=moved.get("lower"), upper=moved.get("upper"))

    def _latent_interval(self, y: Array) -> tuple[Array, Array]:
        xp, latent, y = namespace(y), self._to_working(y), y.clip(*self._ends)

        def is_at(side: str) -> Array:
            limits = np.array(self._each(side))
            return (
                xp.abs(y[..., None] - limits)
                <= 16 * xp.finfo(y.dtype).eps * (np.abs(limits) + 1e-30)
            ).any(-1)

        return xp.where(is_at("lower"), -np.inf, latent), xp.where(is_at("upper"), np.inf, latent)

    def _observe(self, latent: Array) -> Array:
        return (bounded_exp(latent) if self.log else latent).clip(*self._ends)

    def _log_slope(self, y: Array) -> Array | float:
        return -self._to_working(y) if self.log else 0.0

    def _predict(self, mean: Array, variance: Array, noise: Array) -> tuple[Array, Array]:
        total, ends = variance + noise, np.array(self._ends)
        with np.errstate(divide="ignore"):
            low, high = np.log(ends.clip(0)) if self.log else ends
        (a, b), std = standard_ends(low, high, mean, total), np.sqrt(total)
        if self.log:
            first, second = (
                bounded_exp(k * mean + k**2 * total / 2 + log_mass(a - k * std, b - k * std))
                for k in (1, 2)
            )
        else:
            mass, (shift, spread, _) = np.exp(log_mass(a, b)), truncated(a, b)
            first = mass * (mean + std * shift)
            second = mass * ((mean + std * shift) ** 2 + total * spread)
        for end, beyond in zip(np.nan_to_num(ends, posinf=0, neginf=0), (a, -b), strict=True):
            chance = special(beyond).ndtr(beyond)
            first, second = first + chance * end, second + chance * end**2
        return np.asarray(first), np.maximum(second - first**2, 0)
