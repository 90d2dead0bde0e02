"""Labels and ordinal levels say in which interval a latent z ~ N(f, σ²) lies.

Such a target cannot show the scale of z, so the variance of its noise is fixed at 1. If part of
that noise is shared with other tasks and counted in f, then σ² is the part that remains.
"""

from typing import Any, Self

import numpy as np

from .._arrays import Array, namespace, special
from .._hyperparameters import Range, with_values
from .base import Likelihood
from .latent import LatentGaussian
from .quantiles import normal_mixture_quantile
from .truncated_normal import inverse_mills

# A predicted probability stays this far from 0 and from 1, so that its logarithm is finite.
MIN_PROBABILITY = 1e-15

# Halley's method converges cubically, so a probit's site needs only this many steps.
_N_HALLEY_STEPS = 2

# This is the range of each learnt gap between two neighbouring thresholds of an ordinal target.
_GAP_RANGE = Range(start=0.8, low=1e-3, high=30.0, spread=1.0)

# With many levels the gaps start smaller, so that together they span no more than this.
_MAX_INITIAL_SPAN = 3.2


class Probit(LatentGaussian):
    """The target is a label that is positive with probability Φ(f), as in the paper's eq. 13."""

    # Below, t = ±1 is the label's sign, and h is the inverse Mills ratio. A *margin* is t times the
    # mean of z over its standard deviation, so that the label has the probability Φ(margin).

    _read_as = "labels"
    _allowed_values_description = "binary labels, as 0 and 1 or as −1 and 1"

    def _allows(self, y: np.ndarray) -> np.ndarray:
        return (y == 0) | (np.abs(y) == 1)

    def _observe(self, latent: Array) -> Array:
        return (latent > 0).astype(latent.dtype)

    def _latent_interval(self, y: Array) -> tuple[Array, Array]:
        is_positive = y > 0
        return np.where(is_positive, 0, -np.inf), np.where(is_positive, np.inf, 0)

    def _constant_fit(self, average: Array, variance: Array, count: Array) -> tuple[Array, Array]:
        # Half an imaginary label of each sign keeps f finite.
        probability = (average * count + 0.5) / (count + 1)
        return special(probability).ndtri(probability), np.ones_like(probability)

    def _log_prob(self, y: Array, f: Array, noise: Array) -> Array:
        margin = namespace(y, f).where(y > 0, f, -f) / noise**0.5
        return special(f).log_ndtr(margin)

    def _predict(self, mean: Array, variance: Array, noise: Array) -> tuple[Array, Array]:
        probability = special(mean).ndtr(mean / np.sqrt(variance + noise))
        probability = probability.clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY)
        return probability, probability * (1 - probability)

    def _predictive_derivatives(
        self, y: Array, mean: Array, variance: Array, noise: Array
    ) -> tuple[Array, Array]:
        margin_per_unit = np.where(y > 0, 1.0, -1.0) / np.sqrt(variance + noise)
        margin = margin_per_unit * mean
        h = inverse_mills(margin)
        return margin_per_unit * h, margin_per_unit**2 * h * (h + margin)

    def _quantile(self, proportion: float, mean: Array, variance: Array, noise: Array) -> Array:
        """Compute a quantile of the label's probability Φ(f/σ), and not of the label itself."""
        margin = normal_mixture_quantile(proportion, mean / np.sqrt(noise), variance / noise)
        return special(mean).ndtr(margin)

    def _information(self, mean: Array, noise: Array) -> Array:
        """Compute the Fisher information, pdf(f)²/(Φ(f)Φ(−f))."""
        return inverse_mills(mean) * inverse_mills(-mean)

    def _sensitivity(self, mean: Array, variance: Array) -> Array:
        """Compute the squared derivative of the predicted probability in the mean of f."""
        total_variance = 1 + variance
        return namespace(mean).exp(-(mean**2) / total_variance) / (2 * np.pi * total_variance)

    def _match_site(
        self, y: Array, mean: Array, cavity_variance: Array, noise: Array
    ) -> tuple[Array, Array]:
        """Find the site by solving for the cavity's margin u, which spares EP from storing it.

        If the cavity has the variance v, then u solves

            u + a·h(u) = t·mean/√(σ² + v),    where a = v/(σ² + v).

        Halley's method starts from the root under σ² = 1 and h(u) ≈ (√(u² + 8/π) − u)/2. It ends
        within 10⁻⁶ if σ² is indeed 1, and within about 10⁻⁴ at σ² = 0.1. The derivatives that it
        uses are h′ = −h·(h + u) and h″ = −h′·(2h + u) − h.
        """
        xp = namespace(mean)
        margin_per_unit = xp.where(y > 0, 1.0, -1.0) / xp.sqrt(noise + cavity_variance)
        latent_precision = margin_per_unit**2
        tilted_margin = margin_per_unit * mean
        a = cavity_variance * latent_precision

        root = xp.sqrt(tilted_margin**2 + 8 / np.pi * latent_precision)
        u = tilted_margin + cavity_variance * (tilted_margin - root) / 2
        for _ in range(_N_HALLEY_STEPS):
            h = inverse_mills(u)
            minus_h_prime = h * (h + u)
            h_double_prime = minus_h_prime * (2 * h + u) - h
            residual = u + a * h - tilted_margin
            derivative = 1 - a * minus_h_prime
            step = residual * derivative / (derivative**2 - a * h_double_prime * residual / 2)
            u = u - step

        # Taylor series carry h and −h′ over the last step, which saves evaluating them again.
        h = h + step * (minus_h_prime + step * h_double_prime / 2)
        minus_h_prime = xp.clip(minus_h_prime + step * h_double_prime, 0, 1)
        score = margin_per_unit * h
        information = minus_h_prime * latent_precision
        return score, information / (1 - information * cavity_variance)

    def _latent_moments(self, y: Array, mean: Array, noise: Array) -> tuple[Array, Array, Array]:
        """Compute the moments of the paper's eq. 14, which is N(ν, 1) truncated at zero.

        With ν = ``mean`` and h = h(tν), its mean is ν + th and its variance is 1 − h·(h + tν).
        """
        sign = namespace(mean).where(y > 0, 1.0, -1.0)
        margin = sign * mean
        h = inverse_mills(margin)
        entropy = (1 + np.log(2 * np.pi) - margin * h) / 2 + special(mean).log_ndtr(margin)
        return mean + sign * h, 1 - h * (h + margin), entropy


class Ordinal(LatentGaussian):
    """The target is an ordered level, set by the number of thresholds that f + N(0, 1) exceeds.

    Predictions use the levels' numbers. Levels that are words are numbered 0, 1, 2 and so on.

    Parameters
    ----------
    levels
        The levels, lowest first. By default they are the numbers that the target has, or the
        categories of an ordered categorical.
    thresholds
        The thresholds, which must rise, and be one fewer than the levels. By default they are
        learnt, and sum to zero.
    """

    levels: Any = None
    thresholds: Any = None

    _read_as = "ordinal"
    _allowed_values_description = "one of its levels"

    def __post_init__(self) -> None:
        for name in ("levels", "thresholds"):
            declared = getattr(self, name)
            if declared is not None:
                object.__setattr__(self, name, tuple(np.ravel(declared).tolist()))

        if self.levels is not None:
            has_repeats = len(set(self.levels)) < len(self.levels)
            if len(self.levels) < 2 or has_repeats:
                raise ValueError(f"Ordinal needs two or more different levels; got {self.levels}.")
            if (np.diff(self._level_numbers) <= 0).any():
                raise ValueError(f"Ordinal: levels that are numbers must rise; got {self.levels}.")

        if self.thresholds is not None:
            fits_levels = self.levels is None or len(self.thresholds) == len(self.levels) - 1
            if not fits_levels or not (np.diff(self.thresholds) > 0).all():
                raise ValueError("Ordinal: thresholds must rise, and be one fewer than the levels.")

    @property
    def _level_numbers(self) -> list[float]:
        """Return the number that stands for each level."""
        if self.levels is None:
            raise ValueError("Ordinal needs its levels here: give Ordinal(levels=...).")
        are_words = any(isinstance(level, str) for level in self.levels)
        numbers = range(len(self.levels)) if are_words else self.levels
        return [float(number) for number in numbers]

    def _with_levels(self, levels: tuple[Any, ...]) -> Likelihood:
        return Ordinal(levels=levels, thresholds=self.thresholds)

    # The intercept already shifts all the thresholds together. So the parameters that are learnt
    # are the gaps between them, of which there are two fewer than there are levels.

    @property
    def _gap_range(self) -> Range:
        n_thresholds = len(self._level_numbers) - 1
        return _GAP_RANGE._replace(start=min(_GAP_RANGE.start, _MAX_INITIAL_SPAN / n_thresholds))

    def _ranges(self) -> dict[str, Range]:
        if self.thresholds is not None:
            return {}
        n_gaps = len(self._level_numbers) - 2
        return {f"gap_{index + 1}": self._gap_range for index in range(n_gaps)}

    def _learnt_fields(self) -> list[str]:
        return ["thresholds"]

    def _with_free_parameters(self, free: Array) -> Self:
        """Return a copy whose thresholds have these log gaps, and sum to zero."""
        if self.thresholds is not None:
            return self
        xp = namespace(free)
        n_gaps = len(self._level_numbers) - 2
        thresholds = xp.cumulative_sum(xp.exp(free[:n_gaps]), axis=0, include_initial=True)
        return with_values(self, {"thresholds": thresholds - thresholds.mean(0)})

    def _allows(self, y: np.ndarray) -> np.ndarray:
        return np.isin(y, self._level_numbers)

    def _observe(self, latent: Array) -> Array:
        n_exceeded = sum(latent > threshold for threshold in self.thresholds)
        return namespace(latent).array(self._level_numbers)[n_exceeded]

    def _latent_interval(self, y: Array) -> tuple[Array, Array]:
        xp = namespace(y, self.thresholds[0])
        values = self._level_numbers
        # Adding 0·y gives the ends the shape of y, and makes them NaN where it is missing.
        low = -np.inf + 0 * y
        high = np.inf + 0 * y
        for index, threshold in enumerate(self.thresholds):
            high = xp.where(y == values[index], threshold, high)
            low = xp.where(y == values[index + 1], threshold, low)
        return low, high

    def _constant_fit(self, average: Array, variance: Array, count: Array) -> tuple[Array, Array]:
        """Space the levels by the initial gap, and interpolate the average level among them."""
        positions = np.arange(len(self._level_numbers)) * self._gap_range.start
        f = np.interp(average, self._level_numbers, positions - positions.mean())
        return np.asarray(f), np.ones_like(average)

    def _probabilities(self, mean: Array, variance: Array, noise: Array) -> np.ndarray:
        """Compute the predictive probability of each level, along a new first axis."""
        std = np.sqrt(variance + noise)
        cumulative = [special(mean).ndtr((threshold - mean) / std) for threshold in self.thresholds]
        return np.diff(cumulative, axis=0, prepend=0, append=1)

    def _predict(self, mean: Array, variance: Array, noise: Array) -> tuple[Array, Array]:
        probabilities = self._probabilities(mean, variance, noise)
        values = np.array(self._level_numbers)
        target_mean = np.tensordot(values, probabilities, 1)
        mean_square = np.tensordot(values**2, probabilities, 1)
        return np.asarray(target_mean), np.maximum(mean_square - target_mean**2, 0)
