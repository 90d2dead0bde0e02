"""Quantities with limits of detection."""

from typing import Any

import numpy as np

from .._arrays import Array, namespace, special
from .base import Likelihood, bounded_exp
from .latent import LatentGaussian, log_mass, standard_ends, truncated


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
