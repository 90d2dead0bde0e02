"""A count has a log link: given f, its expected value is m = exp(f).

Its variance is m + dispersion·m², where the dispersion of a Poisson count is zero.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import betainc, gammaincc, gammaincinv, ndtri

from .._arrays import Array, namespace, softplus, special
from .._hyperparameters import learnt, with_values
from .base import Likelihood, bounded_exp
from .integrals import even_rule, normal_rule
from .quantiles import count_quantile

if TYPE_CHECKING:
    from numpyro.distributions import Distribution

# The logarithm of an expected count is at least this, so that the count's variance is never zero.
_MIN_LOG_COUNT = -60.0

# It is at most this, since floats cannot hold every whole number that is much larger.
_MAX_LOG_COUNT = 34.0

# This is added to a count before its logarithm is taken, so that a count of zero gives a finite f.
_PSEUDOCOUNT = 0.5

# A gamma quantile can round to zero, so this is added before its logarithm is taken.
_MIN_GAMMA_QUANTILE = 1e-300

# A count's distribution function is averaged over f by one of these rules. The less f varies, the
# fewer nodes are needed. Each rule serves up to a ratio of f's standard deviation to the count's
# coefficient of variation, at which its error reaches about 2·10⁻⁵. The last has no limit.
_MAX_RATIOS = (0.003, 0.1, 0.25, 0.45, 0.6, 0.75, 0.95, 1.2, 1.7)
_RULES = (*map(normal_rule, (1, 2, 3, 5, 7, 9, 12)), *map(even_rule, (17, 25, 49)))


def _expected_count(f: Array) -> Array:
    return namespace(f).exp(f.clip(_MIN_LOG_COUNT, _MAX_LOG_COUNT))


def _approximate_quantile(
    proportion: float, mean: Array, variance: Array, dispersion: np.ndarray
) -> Array:
    """Approximate a count's quantile, by treating it as a log-normal times a gamma variable.

    The log-normal is exp(f). The gamma has a mean of 1, and the coefficient of variation that the
    count has given f. On the log scale, the distances of their quantiles from their centres add as
    standard deviations do. ``mean`` and ``variance`` are (components, observations).
    """
    mixture_mean = mean.mean(0)
    mixture_std = np.sqrt(mean.var(0) + variance.mean(0))
    normal_distance = ndtri(proportion) * mixture_std

    variation = np.sqrt(dispersion + 1 / (1 + _expected_count(mixture_mean)))
    gamma_quantile = gammaincinv(variation**-2, proportion) * variation**2
    gamma_distance = np.log(gamma_quantile + _MIN_GAMMA_QUANTILE)

    distance = np.sign(gamma_distance) * np.hypot(gamma_distance, normal_distance)
    return _expected_count(mixture_mean + distance)


def _choose_rules(counts: np.ndarray, variance: Array, dispersion: np.ndarray) -> np.ndarray:
    """Choose among ``_RULES``, for the distribution function at each count."""
    variation = np.sqrt(np.minimum(dispersion, 1) + 1 / (1 + counts))
    return np.searchsorted(_MAX_RATIOS, variance.max(0) ** 0.5 / variation)


class _Counts(Likelihood):
    """This base class has what depends only on a count's mean and dispersion."""

    _is_count = True
    _allowed_values_description = "whole numbers, zero or more"

    @property
    def _dispersion(self) -> Any:
        return 0.0

    def _allows(self, y: np.ndarray) -> np.ndarray:
        return (y >= 0) & (y == np.round(y))

    def _constant_fit(self, average: Array, variance: Array, count: Array) -> tuple[Array, Array]:
        return np.log(average + _PSEUDOCOUNT / count), np.ones_like(average)

    def _rough_predictor(self, y: Array) -> Array:
        return namespace(y).log(y + _PSEUDOCOUNT)

    def _moments(self, f: Array, noise: Array) -> tuple[Array, Array]:
        expected = _expected_count(f)
        return expected, expected + self._dispersion * expected**2

    def _predict(self, mean: Array, variance: Array, noise: Array) -> tuple[Array, Array]:
        """Use the moments of the log-normal m = exp(f), for which ⟨m²⟩ = ⟨m⟩²·exp(variance)."""
        expected = _expected_count(mean + variance / 2)
        predictive_dispersion = (1 + self._dispersion) * bounded_exp(variance) - 1
        return expected, expected + expected**2 * predictive_dispersion

    def _quantile(self, proportion: float, mean: Array, variance: Array, noise: Array) -> Array:
        """Search the whole numbers for the quantile, starting from an approximation to it."""
        mean, variance = np.broadcast_arrays(mean, variance)
        n_components, *shape = mean.shape
        # The search takes the observations as one vector.
        mean = mean.reshape(n_components, -1)
        variance = variance.reshape(n_components, -1)
        dispersion = np.broadcast_to(self._dispersion, shape).ravel()

        def mixture_cdf(counts: np.ndarray, observations: np.ndarray) -> np.ndarray:
            rules = _choose_rules(counts, variance[:, observations], dispersion[observations])
            probabilities = np.empty(len(observations))
            for rule in np.unique(rules):
                has_rule = rules == rule
                batch = observations[has_rule]
                nodes, weights = _RULES[rule]
                f = mean[:, batch] + nodes[:, None, None] * variance[:, batch] ** 0.5
                likelihood = with_values(self, {"dispersion": dispersion[batch]})
                cdf_at_nodes = likelihood._cdf(counts[has_rule], f, noise)
                probabilities[has_rule] = np.tensordot(weights, cdf_at_nodes, 1).mean(0)
            return probabilities

        initial_values = np.floor(_approximate_quantile(proportion, mean, variance, dispersion))
        return count_quantile(mixture_cdf, proportion, initial_values).reshape(shape)


class Poisson(_Counts):
    """The target is a count whose mean and variance are both exp(f).

    A weight is a change in the logarithm of the mean.
    """

    def distribution(self, f: Array, noise_std: Array) -> "Distribution":
        from numpyro import distributions

        return distributions.Poisson(_expected_count(f))

    def _log_prob(self, y: Array, f: Array, noise: Array) -> Array:
        return y * f - bounded_exp(f) - special(y).gammaln(y + 1)

    def _cdf(self, y: Array, f: Array, noise: Array) -> Array:
        return np.where(y < 0, 0.0, gammaincc(np.maximum(y, 0) + 1, _expected_count(f)))

    def _simulate(self, rng: np.random.Generator, f: Array, residual: Array, noise: Array) -> Array:
        return rng.poisson(_expected_count(f)).astype(float)


class NegativeBinomial(_Counts):
    """The target is a count with the mean m = exp(f), which varies more than a Poisson count does.

    Most real counts vary in this way.

    Parameters
    ----------
    dispersion
        A positive number, which makes the variance m + dispersion·m². By default it is learnt
        separately for each task.
    """

    dispersion: Any = learnt(0.5, low=1e-4, high=1e3)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("dispersion")

    @property
    def _dispersion(self) -> Any:
        return self.dispersion

    def distribution(self, f: Array, noise_std: Array) -> "Distribution":
        from numpyro import distributions

        return distributions.NegativeBinomial2(_expected_count(f), 1 / self.dispersion)

    def _log_prob(self, y: Array, f: Array, noise: Array) -> Array:
        xp = namespace(f, y)
        gammaln = special(f, y).gammaln
        size = 1 / self.dispersion
        log_odds = f - xp.log(size)
        log_binomial_coefficient = gammaln(y + size) - gammaln(size) - gammaln(y + 1)
        return log_binomial_coefficient + y * log_odds - (y + size) * softplus(log_odds)

    def _cdf(self, y: Array, f: Array, noise: Array) -> Array:
        size = 1 / self.dispersion
        success_probability = 1 / (1 + self.dispersion * _expected_count(f))
        return np.where(y < 0, 0.0, betainc(size, np.maximum(y, 0) + 1, success_probability))

    def _simulate(self, rng: np.random.Generator, f: Array, residual: Array, noise: Array) -> Array:
        """Draw Poisson counts whose means have a gamma distribution."""
        means = rng.gamma(1 / self.dispersion, self.dispersion * _expected_count(f))
        return rng.poisson(means.clip(0, np.exp(_MAX_LOG_COUNT))).astype(float)


class ZeroInflated(NegativeBinomial):
    """The target is zero with a fixed probability, and otherwise a negative binomial count.

    Its mean, over both kinds of row, is exp(f). So a weight is a change in the logarithm of the
    mean, as for the other counts.

    Parameters
    ----------
    dispersion
        That of the negative binomial. By default it is learnt separately for each task.
    zero_probability
        The probability of an excess zero. By default it is learnt separately for each task.
    """

    zero_probability: Any = learnt(0.2, low=1e-4, high=0.99)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.zero_probability is not None and not 0 < self.zero_probability < 1:
            raise ValueError(
                f"zero_probability must lie between 0 and 1; got {self.zero_probability!r}."
            )

    @property
    def _dispersion(self) -> Any:
        return (self.dispersion + self.zero_probability) / (1 - self.zero_probability)

    def _log_mean_of_others(self, f: Array) -> Array:
        """Give the log mean of the rows that are not excess zeros."""
        return f - namespace(f, self.zero_probability).log1p(-self.zero_probability)

    def distribution(self, f: Array, noise_std: Array) -> "Distribution":
        from numpyro import distributions

        others = super().distribution(self._log_mean_of_others(f), noise_std)
        return distributions.ZeroInflatedDistribution(others, gate=self.zero_probability)

    def _rough_predictor(self, y: Array) -> Array:
        return namespace(y).where(y > 0, super()._rough_predictor(y), np.nan)

    def _log_prob(self, y: Array, f: Array, noise: Array) -> Array:
        xp = namespace(f, y, self.zero_probability)
        of_others = super()._log_prob(y, self._log_mean_of_others(f), noise)
        of_others = of_others + xp.log1p(-self.zero_probability)
        log_excess = xp.log(self.zero_probability)
        return xp.where(y == 0, log_excess + softplus(of_others - log_excess), of_others)

    def _cdf(self, y: Array, f: Array, noise: Array) -> Array:
        of_others = super()._cdf(y, self._log_mean_of_others(f), noise)
        return np.where(y < 0, 0.0, self.zero_probability + (1 - self.zero_probability) * of_others)

    def _simulate(self, rng: np.random.Generator, f: Array, residual: Array, noise: Array) -> Array:
        others = super()._simulate(rng, self._log_mean_of_others(f), residual, noise)
        return others * (rng.random(others.shape) >= self.zero_probability)

    def _quantile(self, proportion: float, mean: Array, variance: Array, noise: Array) -> Array:
        """Take the negative binomial's quantile at what the zeros leave of the proportion."""
        mean, variance = np.broadcast_arrays(self._log_mean_of_others(mean), variance)
        quantiles = np.zeros(mean.shape[1:])
        by_task = np.broadcast_arrays(self.zero_probability, self.dispersion, mean[0, 0])[:2]
        for task, (zeros, dispersion) in enumerate(zip(*by_task, strict=True)):
            if proportion > zeros:
                quantiles[:, [task]] = NegativeBinomial(dispersion=float(dispersion))._quantile(
                    (proportion - zeros) / (1 - zeros),
                    mean[..., [task]],
                    variance[..., [task]],
                    np.ones(1),
                )
        return quantiles
