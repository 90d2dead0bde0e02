"""Measuring how two posteriors differ in one quantity, and how much of that is Monte Carlo error.

A quantity, such as W, has many *entries*, which lie along the last axis of every array here.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

# Two exact methods are said to differ with at most about this probability.
SIGNIFICANCE_LEVEL = 0.01

# A difference beyond Monte Carlo error is still small if the means are within this many standard
# deviations...
MAX_SMALL_DIFFERENCE = 0.3
# ...and the smaller standard deviation is at least this proportion of the larger.
MIN_SMALL_RATIO = 0.8

# Exact moments have no Monte Carlo error, so their differences are measured against this rounding.
_ROUNDING = 1e-6
# This is added before a logarithm or a division, as a sampler can hold an entry at exactly zero.
_TINY = 1e-300


def effective_sizes(draws: np.ndarray, method: str = "mean") -> np.ndarray:
    """Give each entry's effective sample size, from draws of shape (chain, draw, entries).

    An entry that never varies gets the number of draws.
    """
    from arviz_stats.base import array_stats

    sizes = np.full(draws.shape[-1], float(draws.shape[0] * draws.shape[1]))
    varies = np.ptp(draws, axis=(0, 1)) > 0
    if varies.any():
        sizes[varies] = array_stats.ess(np.moveaxis(draws[..., varies], -1, 0), method=method)
    return sizes


class Moments(NamedTuple):
    """These are one posterior's moments of a quantity, with what their errors depend on."""

    mean: np.ndarray
    std: np.ndarray
    kurtosis: np.ndarray
    size_for_mean: np.ndarray  # the effective sample size; infinite if the moments are exact
    size_for_variance: np.ndarray  # the same for the squared deviations
    # The error of the mean of ln(std) over the entries, which allows for their dependence.
    common_error: float

    @classmethod
    def of_draws(cls, draws: np.ndarray, *, are_independent: bool) -> "Moments":
        """Estimate the moments from draws of shape (chain, draw, entries)."""

        def sizes(values: np.ndarray) -> np.ndarray:
            if are_independent:
                return np.full(values.shape[-1], float(values.shape[0] * values.shape[1]))
            return effective_sizes(values)

        mean = draws.mean((0, 1))
        std = np.where(np.ptp(draws, axis=(0, 1)) > 0, draws.std((0, 1)), 0.0)
        squares = ((draws - mean) / np.where(std > 0, std, np.inf)) ** 2
        # To first order, each draw moves ln(std) by half of its squared z-score.
        common = squares.mean(-1, keepdims=True) / 2
        return cls(
            mean=mean,
            std=std,
            kurtosis=(squares**2).mean((0, 1)).clip(1),
            size_for_mean=sizes(draws),
            size_for_variance=sizes(squares),
            common_error=float(common.std() / np.sqrt(sizes(common)[0])),
        )

    def made_exact(self, mean: np.ndarray, std: np.ndarray) -> "Moments":
        """Put exact moments in place of the estimates."""
        infinite = np.full_like(mean, np.inf)
        return Moments(mean, std, self.kurtosis, infinite, infinite, common_error=0.0)


class Difference(NamedTuple):
    """This is how one quantity differs from the reference, in the entries where that varies."""

    entries: np.ndarray  # the positions of those entries
    shifts: np.ndarray  # of the mean, in the reference's standard deviations
    shift_errors: np.ndarray
    ratios: np.ndarray  # of the standard deviation to the reference's
    ratio_errors: np.ndarray  # relative to the ratio
    median_ratio_error: float  # relative to the median ratio

    @classmethod
    def between(cls, judged: Moments, reference: Moments) -> "Difference":
        """Compare two sets of moments.

            Var(mean) = σ²/ESS,    Var(ln std) = (kurtosis − 1)/(4·ESS)

        A sample that has missed a long tail understates both σ and the kurtosis. So each is taken
        from whichever posterior has the larger.
        """
        entries = np.flatnonzero(reference.std > 0)
        unit = reference.std[entries]
        ratios = judged.std[entries] / unit
        kurtosis = np.maximum(judged.kurtosis, reference.kurtosis)
        mean_variances = 1 / judged.size_for_mean + 1 / reference.size_for_mean
        square_variances = 1 / judged.size_for_variance + 1 / reference.size_for_variance
        ratio_errors = np.sqrt((kurtosis - 1) * square_variances / 4)[entries]

        # The median of n independent errors has π/2 times the variance of their mean.
        from_median = (np.pi / 2 - 1) * np.median(ratio_errors) ** 2 / len(entries)
        from_mean = judged.common_error**2 + reference.common_error**2
        return cls(
            entries=entries,
            shifts=(judged.mean - reference.mean)[entries] / unit,
            shift_errors=np.maximum(ratios, 1) * np.sqrt(mean_variances[entries]),
            ratios=ratios,
            ratio_errors=ratio_errors,
            median_ratio_error=float(np.sqrt(from_mean + from_median)),
        )

    @property
    def log_ratios(self) -> np.ndarray:
        return np.log(self.ratios + _TINY)

    def table_row(self) -> dict[str, float]:
        """Give the figures that ``Comparison.table`` describes."""
        distances = np.abs(self.shifts)
        median_ratio = np.median(self.ratios)
        worst = np.abs(self.log_ratios).argmax()
        return {
            "count": len(self.entries),
            "mean_difference": distances.mean(),
            "max_difference": distances.max(),
            "std_ratio": median_ratio,
            "worst_std_ratio": self.ratios[worst],
            "mcse_difference": np.median(self.shift_errors),
            "mcse_std_ratio": median_ratio * self.median_ratio_error,
            "mcse_worst_std_ratio": self.ratios[worst] * self.ratio_errors[worst],
        }


class Finding(NamedTuple):
    """This holds the differences in one quantity that Monte Carlo error does not explain."""

    shift: float | None  # the largest such distance between two means
    median_ratio: float | None  # if the standard deviations differ as a whole
    worst_ratio: float | None  # the most extreme of those that differ by themselves

    @property
    def ratios(self) -> list[float]:
        return [ratio for ratio in (self.median_ratio, self.worst_ratio) if ratio is not None]

    @property
    def is_empty(self) -> bool:
        return self.shift is None and not self.ratios

    @property
    def is_small(self) -> bool:
        are_ratios_near = all(MIN_SMALL_RATIO <= r <= 1 / MIN_SMALL_RATIO for r in self.ratios)
        return are_ratios_near and (self.shift or 0.0) <= MAX_SMALL_DIFFERENCE


def find_differences(difference: Difference, n_quantities: int) -> Finding:
    """Test each mean, each ratio and the median ratio, with Bonferroni's correction."""
    level = SIGNIFICANCE_LEVEL / n_quantities / len(Finding._fields)
    critical_z = -ndtri(level / 2)
    critical_z_of_entry = -ndtri(level / 2 / len(difference.entries))

    distances = np.abs(difference.shifts)
    is_shifted = distances > critical_z_of_entry * difference.shift_errors + _ROUNDING

    # The gap is relative to the larger standard deviation, as the smaller may have missed a tail.
    gaps = 1 - np.exp(-np.abs(difference.log_ratios))
    is_rescaled = gaps > critical_z_of_entry * difference.ratio_errors + _ROUNDING
    worst = np.where(is_rescaled, gaps, 0).argmax()

    # A sample's standard deviation is too small by about its squared relative error.
    bias = np.median(difference.ratio_errors) ** 2
    median_ratio = float(np.median(difference.ratios))
    allowed = critical_z * difference.median_ratio_error + bias + _ROUNDING
    return Finding(
        shift=float(distances[is_shifted].max()) if is_shifted.any() else None,
        median_ratio=median_ratio if abs(np.log(median_ratio + _TINY)) > allowed else None,
        worst_ratio=float(difference.ratios[worst]) if is_rescaled.any() else None,
    )
