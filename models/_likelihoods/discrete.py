"""Likelihoods of labels, classes, ordinal levels and counts."""

from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy.special import betainc, gammaincc, gammaincinv, ndtri

from .._arrays import Array, namespace, special
from .._hyperparameters import Range, learnt, with_values
from .base import Likelihood, bounded_exp
from .integrals import even_nodes, normal_quantile, whole_quantiles
from .latent import LatentGaussian

if TYPE_CHECKING:
    from numpyro.distributions import Distribution

_SMALLEST_PROBABILITY = 1e-15
_HALLEY_STEPS = 2
_GAP, _SPAN = Range(start=0.8, low=1e-3, high=30.0, spread=1.0), 3.2
"""Between thresholds. With many levels it is centred lower, so that the gaps add up to the span."""
_LOG_RATES = -60.0, 34.0
"""Above the second, floats no longer hold every count."""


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

    def _quantile(self, proportion: float, mean: Array, variance: Array, noise: Array) -> Array:
        """Of the label's probability."""
        return special(mean).ndtr(
            normal_quantile(proportion, mean / np.sqrt(noise), variance / noise)
        )

    def _observe(self, latent: Array) -> Array:
        return (latent > 0).astype(latent.dtype)

    def _match_site(
        self, y: Array, mean: Array, cavity_variance: Array, noise: Array
    ) -> tuple[Array, Array]:
        """The cavity's margin z solves z + a·h(z) = t·mean/√(σ² + v), where a = v/(σ² + v), v is
        the cavity's variance and h the inverse Mills ratio. Solving for it spares a site per cell.

        Halley's method starts from the root under h ≈ (√(z² + 8/π) − z)/2, and ends within 10⁻⁶.
        """
        xp = namespace(mean)
        slope_of_margin = xp.where(y > 0, 1.0, -1.0) / xp.sqrt(noise + cavity_variance)
        precision, tilted_margin = slope_of_margin**2, slope_of_margin * mean
        proportion = cavity_variance * precision
        gap = tilted_margin - xp.sqrt(tilted_margin**2 + 8 / np.pi * precision)
        z = tilted_margin + cavity_variance * gap / 2
        for _ in range(_HALLEY_STEPS):
            hazard = inverse_mills(z)
            fall = hazard * (hazard + z)  # −h′
            bend = fall * (2 * hazard + z) - hazard  # h″
            miss, slope = z + proportion * hazard - tilted_margin, 1 - proportion * fall
            step = miss * slope / (slope**2 - proportion * bend * miss / 2)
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


class Ordinal(LatentGaussian):
    """Ordinal levels. A row's level is the count of thresholds that f + N(0, 1) exceeds.

    Predictions are in the levels' own numbers or, if they are words, count from 0.

    Parameters
    ----------
    levels
        The levels, lowest first. By default they are the numbers that the target has, or the
        categories of an ordered categorical.
    thresholds
        Rising, and one fewer than the levels. By default they are learnt, and sum to zero.
    """

    levels: Any = None
    thresholds: Any = None

    _reads = "ordinal"
    _needs = "one of its levels"

    def __post_init__(self) -> None:
        for name in ("levels", "thresholds"):
            if (given := getattr(self, name)) is not None:
                object.__setattr__(self, name, tuple(np.ravel(given).tolist()))
        if self.levels is not None and not 1 < len(set(self.levels)) == len(self.levels):
            raise ValueError(f"Ordinal needs two or more different levels; got {self.levels}.")
        if self.levels is not None and (np.diff(self._values) <= 0).any():
            raise ValueError(f"Ordinal: levels that are numbers must rise; got {self.levels}.")
        if self.thresholds is not None:
            n_levels = len(self.thresholds) + 1 if self.levels is None else len(self.levels)
            if len(self.thresholds) + 1 != n_levels or not (np.diff(self.thresholds) > 0).all():
                raise ValueError("Ordinal: thresholds must rise, and be one fewer than the levels.")

    @property
    def _values(self) -> list[float]:
        if self.levels is None:
            raise ValueError("Ordinal needs its levels here: give Ordinal(levels=...).")
        are_words = any(isinstance(level, str) for level in self.levels)
        return list(map(float, range(len(self.levels)) if are_words else self.levels))

    def _with_levels(self, levels: tuple[Any, ...]) -> Likelihood:
        return Ordinal(levels=levels, thresholds=self.thresholds)

    @property
    def _gap(self) -> Range:
        return _GAP._replace(start=min(_GAP.start, _SPAN / (len(self._values) - 1)))

    def _ranges(self) -> dict[str, Range]:
        n_gaps = len(self._values) - 2 if self.thresholds is None else 0
        return {f"gap_{k + 1}": self._gap for k in range(n_gaps)}

    def _learnt(self) -> list[str]:
        return ["thresholds"]

    def _at(self, free: Array) -> Self:
        if self.thresholds is not None:
            return self
        xp = namespace(free)
        edges = xp.cumulative_sum(
            xp.exp(free[: len(self._values) - 2]), axis=0, include_initial=True
        )
        return with_values(self, {"thresholds": edges - edges.mean(0)})

    def _allows(self, y: np.ndarray) -> np.ndarray:
        return np.isin(y, self._values)

    def _constant_fit(self, average: Array, variance: Array, count: Array) -> tuple[Array, Array]:
        evenly = np.arange(len(self._values)) * self._gap.start
        return np.asarray(np.interp(average, self._values, evenly - evenly.mean())), 1 + 0 * average

    def _latent_interval(self, y: Array) -> tuple[Array, Array]:
        xp, low, high = namespace(y, self.thresholds[0]), -np.inf + 0 * y, np.inf + 0 * y
        for below, above, edge in zip(
            self._values, self._values[1:], self.thresholds, strict=False
        ):
            low, high = xp.where(y == above, edge, low), xp.where(y == below, edge, high)
        return low, high

    def _observe(self, latent: Array) -> Array:
        return namespace(latent).array(self._values)[sum(latent > edge for edge in self.thresholds)]

    def _probabilities(self, mean: Array, variance: Array, noise: Array) -> np.ndarray:
        """Of each level, along a new first axis."""
        below = [
            special(mean).ndtr((edge - mean) / np.sqrt(variance + noise))
            for edge in self.thresholds
        ]
        return np.diff(below, axis=0, prepend=0, append=1)

    def _predict(self, mean: Array, variance: Array, noise: Array) -> tuple[Array, Array]:
        probabilities = self._probabilities(mean, variance, noise)
        first, second = (np.tensordot(np.power(self._values, k), probabilities, 1) for k in (1, 2))
        return np.asarray(first), np.maximum(second - first**2, 0)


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

    def _quantile(self, proportion: float, mean: Array, variance: Array, noise: Array) -> Array:
        """The search starts from the gamma and log-normal parts' quantiles, and the cdf takes as
        few nodes as the count's own spread allows.
        """
        mean, variance = np.broadcast_arrays(mean, variance)
        shape = np.shape(mean)[1:]
        excess = np.broadcast_to(self._excess(), np.shape(mean)[1:]).ravel()
        mean, variance = (np.reshape(own, (len(own), -1)) for own in (mean, variance))
        centre, spread = mean.mean(0), np.sqrt(mean.var(0) + variance.mean(0))
        own = np.sqrt(excess + 1 / (1 + _rate(centre)))
        of_gamma = np.log(gammaincinv(own**-2, proportion) * own**2 + 1e-300)
        guesses = _rate(centre + np.sign(of_gamma) * np.hypot(of_gamma, ndtri(proportion) * spread))

        def cdf(values: np.ndarray, cells: np.ndarray) -> np.ndarray:
            found = np.empty(len(cells))
            widths = np.sqrt(np.minimum(excess[cells], 1) + 1 / (1 + values))
            strides = np.clip(
                2.5 * widths / (variance[:, cells].max(0) ** 0.5 + 1e-9), 1, 3
            ).astype(int)
            for stride in np.unique(strides):
                j = cells[is_own := strides == stride]
                nodes, weights = (part[::stride] for part in even_nodes(mean[:, j], variance[:, j]))
                below = with_values(self, {"dispersion": excess[j]})._cdf(
                    values[is_own], nodes, noise
                )
                found[is_own] = np.tensordot(weights / weights.sum(), below, 1).mean(0)
            return found

        return whole_quantiles(cdf, proportion, np.floor(guesses)).reshape(shape)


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
