"""A censored target is a normal or log-normal quantity that is known only within limits."""

from typing import Any, Literal

import numpy as np

from .._arrays import Array, namespace, special
from .base import Likelihood, bounded_exp
from .latent import LatentGaussian
from .truncated_normal import log_mass, standard_ends, truncated_moments

type Side = Literal["lower", "upper"]

_SIDES: tuple[Side, Side] = ("lower", "upper")

# Standardising rounds a target, so it counts as being at a limit within this many machine epsilons.
_LIMIT_TOLERANCE_IN_EPSILONS = 16

# That tolerance is relative to the limit's magnitude plus this, so that zero has a tolerance too.
_MIN_LIMIT_MAGNITUDE = 1e-30

# When a normal is matched to censored targets, its mean stays within this many of its standard
# deviations of their average.
_MAX_STDS_TO_MEAN = 4.0

# The logarithm of its standard deviation, over that of the targets, stays within these bounds.
_MIN_LOG_STD_RATIO = -1.0
_MAX_LOG_STD_RATIO = 12.0

# This is added to a variance that can round to zero, so that its logarithm is finite.
_MIN_VARIANCE = 1e-300


def _checked_limits(side: Side, declared: Any) -> float | tuple[float, ...] | None:
    """Check the limits on one side. Return a single one as a float, and several in rising order."""
    if declared is None:
        return None
    message = f"Censored: {side} must be one or more finite numbers; got {declared!r}."
    try:
        limits = np.unique(np.asarray(declared, float))
    except (TypeError, ValueError):
        raise ValueError(message) from None
    if not len(limits) or not np.isfinite(limits).all():
        raise ValueError(message)
    return limits.item() if len(limits) == 1 else tuple(limits.tolist())


class Censored(LatentGaussian):
    """The target is a normal quantity that an instrument reports only within its limits.

    Predictions are of what the instrument would report, but weights are of the quantity itself.

    Parameters
    ----------
    lower
        A target at or below this limit stands for "less than this". If the limit differs between
        rows, give all the limits, and write the limit of each censored row as its target.
    upper
        Likewise, a target at or above this limit stands for "more than this".
    log
        Whether the quantity is log-normal, as concentrations are.
    """

    lower: Any = None
    upper: Any = None
    log: bool = False

    has_noise = True
    _allowed_values_description = "values above zero, or at a limit"

    def __post_init__(self) -> None:
        for side in _SIDES:
            object.__setattr__(self, side, _checked_limits(side, getattr(self, side)))
        lower_limits = self._limits("lower")
        upper_limits = self._limits("upper")
        if not lower_limits and not upper_limits:
            raise ValueError("Censored needs a limit: give lower, upper or both.")
        if lower_limits and upper_limits and max(lower_limits) >= min(upper_limits):
            raise ValueError("Censored: every lower limit must be below every upper one.")
        if self.log and min(lower_limits + upper_limits) <= 0:
            raise ValueError("Censored: with log=True, the limits must be above zero.")

    def _limits(self, side: str) -> list[float]:
        """List the limits on one side, ``"lower"`` or ``"upper"``, in rising order."""
        limits = getattr(self, side)
        return [] if limits is None else np.ravel(limits).tolist()

    @property
    def _outermost_limits(self) -> tuple[float, float]:
        """Return the lowest and the highest limit. A side that has none gets an infinite one."""
        return min(self._limits("lower"), default=-np.inf), max(
            self._limits("upper"), default=np.inf
        )

    def _allows(self, y: np.ndarray) -> np.ndarray:
        if not self.log:
            return np.ones(y.shape, bool)
        return y.clip(*self._outermost_limits) > 0

    def _to_working(self, y: Array) -> Array:
        y = y.clip(*self._outermost_limits)
        return namespace(y).log(y) if self.log else y

    def _standardized(self, centre: float, scale: float) -> Likelihood:
        def standardized_limits(side: Side) -> Array | None:
            limits = self._limits(side)
            return (self._to_working(np.array(limits)) - centre) / scale if limits else None

        return Censored(lower=standardized_limits("lower"), upper=standardized_limits("upper"))

    def _constant_fit(self, average: Array, variance: Array, count: Array) -> tuple[Array, Array]:
        """Find the normal that has this mean and variance once it is clipped at the outer limits.

        If nearly all the targets are at a limit, that normal is far wider than they are.
        """
        f, noise = np.array(super()._constant_fit(average, variance, count))
        for task in np.flatnonzero(np.asarray(variance) > 0):
            centre = float(average[task])
            scale = float(variance[task]) ** 0.5
            mean_in_stds, log_std = _match_standard_moments(self._standardized(centre, scale))
            f[task] = centre + scale * mean_in_stds * np.exp(log_std)
            noise[task] = scale**2 * np.exp(2 * log_std)
        return f, noise

    def _is_at_limit(self, y: Array, side: Side) -> Array:
        """Tell whether each target equals any of the limits on one side, to within rounding."""
        xp = namespace(y)
        limits = np.array(self._limits(side))
        relative_tolerance = _LIMIT_TOLERANCE_IN_EPSILONS * xp.finfo(y.dtype).eps
        tolerances = relative_tolerance * (np.abs(limits) + _MIN_LIMIT_MAGNITUDE)
        return (xp.abs(y[..., None] - limits) <= tolerances).any(-1)

    def _latent_interval(self, y: Array) -> tuple[Array, Array]:
        xp = namespace(y)
        latent = self._to_working(y)
        reported = y.clip(*self._outermost_limits)
        low = xp.where(self._is_at_limit(reported, "lower"), -np.inf, latent)
        high = xp.where(self._is_at_limit(reported, "upper"), np.inf, latent)
        return low, high

    def _observe(self, latent: Array) -> Array:
        quantity = bounded_exp(latent) if self.log else latent
        return quantity.clip(*self._outermost_limits)

    def _log_jacobian(self, y: Array) -> Array | float:
        return -self._to_working(y) if self.log else 0.0

    def _predict(self, mean: Array, variance: Array, noise: Array) -> tuple[Array, Array]:
        """Add up ⟨y⟩ and ⟨y²⟩ over the range between the outermost limits, and over each limit."""
        total_variance = variance + noise
        limits = np.array(self._outermost_limits)
        with np.errstate(divide="ignore"):
            low, high = np.log(limits.clip(0)) if self.log else limits
        a, b = standard_ends(low, high, mean, total_variance)

        partial_moments = _partial_lognormal_moments if self.log else _partial_normal_moments
        target_mean, mean_square = partial_moments(mean, total_variance, a, b)

        # An infinite limit has no probability, so a zero can stand in its place.
        lower, upper = np.nan_to_num(limits, posinf=0, neginf=0)
        ndtr = special(a, b).ndtr
        for limit, probability in [(lower, ndtr(a)), (upper, ndtr(-b))]:
            target_mean = target_mean + probability * limit
            mean_square = mean_square + probability * limit**2
        return np.asarray(target_mean), np.maximum(mean_square - target_mean**2, 0)


def _partial_normal_moments(
    mean: Array, variance: Array, a: Array, b: Array
) -> tuple[Array, Array]:
    """Integrate z and z² against N(z | mean, variance), from a to b standard deviations."""
    probability = np.exp(log_mass(a, b))
    standard = truncated_moments(a, b)
    mean_within = mean + np.sqrt(variance) * standard.mean
    mean_square_within = mean_within**2 + variance * standard.variance
    return probability * mean_within, probability * mean_square_within


def _partial_lognormal_moments(
    mean: Array, variance: Array, a: Array, b: Array
) -> tuple[Array, Array]:
    """Integrate exp(z) and exp(2z) against N(z | mean, variance), from a to b standard deviations.

    The factor exp(kz) shifts the normal by k·variance, and scales it by its moment generating
    function at k.
    """
    std = np.sqrt(variance)

    def partial_moment(k: int) -> Array:
        return bounded_exp(k * mean + k**2 * variance / 2 + log_mass(a - k * std, b - k * std))

    return partial_moment(1), partial_moment(2)


def _match_standard_moments(likelihood: Likelihood) -> tuple[float, float]:
    """Find the normal z that gives the censored target a mean of 0 and a variance of 1.

    Return its mean over its standard deviation, and the logarithm of its standard deviation.
    """
    from scipy.optimize import least_squares

    def residuals(point: np.ndarray) -> list[Any]:
        mean_in_stds, log_std = point[:, None]
        std = np.exp(log_std)
        target_mean, target_variance = likelihood._predict(
            mean=mean_in_stds * std, variance=np.zeros(1), noise=std**2
        )
        return [target_mean[0], np.log(target_variance[0] + _MIN_VARIANCE)]

    bounds = ([-_MAX_STDS_TO_MEAN, _MIN_LOG_STD_RATIO], [_MAX_STDS_TO_MEAN, _MAX_LOG_STD_RATIO])
    mean_in_stds, log_std = least_squares(residuals, x0=[0.0, 0.0], bounds=bounds).x
    return mean_in_stds, log_std
