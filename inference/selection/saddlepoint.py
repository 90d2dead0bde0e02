"""This module gives the tail of a statistic Σ_n x_n g_n, when the x_n and g_n are paired at random.

The tail is a saddlepoint approximation, and needs only the histograms of x and of g. Those can be
summed over chunks of rows. All values are rounded to their bins, and so must be the values in the
statistic, which can then never exceed what the histograms allow.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import erfcx, ndtri_exp

from ..numerics.backend import column_slices

# The bins have this width in asinh of a standardised value, so they widen in the tails.
_BIN_WIDTH = 0.2
# This many bins, centred on zero, reach about 80,000 standard deviations to each side.
_N_BINS = 121
_BIN_VALUES = np.sinh(_BIN_WIDTH * (np.arange(_N_BINS) - _N_BINS // 2))

# The interval that holds the saddlepoint is halved this many times, which leaves about 2% of it.
_N_BISECTIONS = 6
# A tail counts as the normal's if it is known to be within this of it, in ln p.
_NEGLIGIBLE_LOG_RATIO = 0.25
# A z-score below this is no evidence under any tail, and is left as it is.
_MIN_Z_SCORE = 1e-3
# This keeps a division by a variance of zero finite.
_TINY = 1e-300


class Binned(NamedTuple):
    """These are some columns of standardised values, rounded to their bins."""

    values: np.ndarray  # (n, columns)
    counts: np.ndarray  # of the rows in each bin, (columns, bins)

    @classmethod
    def of(cls, values: np.ndarray, sample_weights: np.ndarray) -> "Binned":
        """Round and count the values in each column."""
        n_columns = values.shape[1]
        positions = np.rint(np.arcsinh(values) / _BIN_WIDTH) + _N_BINS // 2
        bins = positions.clip(0, _N_BINS - 1).astype(int)
        flat_bins = (bins + _N_BINS * np.arange(n_columns)).ravel()
        flat_weights = np.repeat(sample_weights, n_columns)
        counts = np.bincount(flat_bins, flat_weights, minlength=n_columns * _N_BINS)
        return cls(_BIN_VALUES[bins], counts.reshape(n_columns, _N_BINS))


def _means(counts: np.ndarray) -> np.ndarray:
    return counts @ _BIN_VALUES / counts.sum(-1)


def _variances(counts: np.ndarray) -> np.ndarray:
    deviations = _BIN_VALUES - _means(counts)[..., None]
    variances = (counts * deviations**2).sum(-1) / counts.sum(-1)
    return np.where(np.count_nonzero(counts, axis=-1) > 1, variances, 0)


def effective_rows(counts: np.ndarray) -> np.ndarray:
    """Give (Σx²)²/Σx⁴ of each centred column, which for a rare variant counts its carriers."""
    squares = (_BIN_VALUES - _means(counts)[..., None]) ** 2
    return (np.vecdot(counts, squares) ** 2 + _TINY) / (np.vecdot(counts, squares**2) + _TINY)


def z_scores(statistics: np.ndarray, x_counts: np.ndarray, g_counts: np.ndarray) -> np.ndarray:
    """Standardise each Σ_n x_n g_n by its mean and its variance under random pairing.

    The counts have the bins on their last axis, and otherwise broadcast against the statistics. The
    z-score is zero if x or g is constant.
    """
    n_rows = x_counts.sum(-1)
    centred = statistics - n_rows * _means(x_counts) * _means(g_counts)
    variances = n_rows * _variances(x_counts) * _variances(g_counts)
    return np.where(variances > 0, centred / np.sqrt(variances + _TINY), 0)


class _Distributions(NamedTuple):
    """These are discrete distributions with mean 0 and variance 1, (distributions, points)."""

    values: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, counts: np.ndarray) -> "_Distributions":
        """Standardise some histograms, and leave out as many of their empty bins as possible."""
        n_points = np.count_nonzero(counts, axis=1).max()
        bins = np.argsort(counts == 0, axis=1, kind="stable")[:, :n_points]
        values = (_BIN_VALUES[bins] - _means(counts)[:, None]) / _variances(counts)[:, None] ** 0.5
        kept_counts = np.take_along_axis(counts, bins, axis=1)
        return cls(np.where(kept_counts > 0, values, 0), kept_counts)


class _Sums(NamedTuple):
    """These are sums of independent terms, each a fixed value times a value drawn at random.

    Every sum has the mean 0 and the variance 1.
    """

    terms: np.ndarray  # (sums, fixed values, drawn values)
    counts: np.ndarray  # of the terms that have each fixed value, (sums, fixed values)
    probabilities: np.ndarray  # of each drawn value, (sums, 1, drawn values)

    @classmethod
    def of(cls, fixed: _Distributions, drawn: _Distributions) -> "_Sums":
        n_rows = fixed.counts.sum(1)[:, None, None]
        terms = fixed.values[:, :, None] * drawn.values[:, None, :] / np.sqrt(n_rows)
        return cls(terms, fixed.counts, drawn.counts[:, None, :] / n_rows)

    def take(self, is_kept: np.ndarray) -> "_Sums":
        return _Sums(*(field[is_kept] for field in self))

    def cumulants(self, tilts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Give each sum's cumulant generating function K(t) at its tilt t, with K′ and K″."""
        exponents = tilts[:, None, None] * self.terms
        largest = exponents.max(2)
        tilted = self.probabilities * np.exp(exponents - largest[..., None])
        totals = tilted.sum(2)
        means = np.vecdot(tilted, self.terms) / totals
        variances = np.vecdot(tilted, self.terms**2) / totals - means**2
        return (
            np.vecdot(self.counts, largest + np.log(totals)),
            np.vecdot(self.counts, means),
            np.vecdot(self.counts, variances.clip(0)),
        )


def _log_upper_tails(sums: _Sums, z: np.ndarray) -> np.ndarray:
    """Give ln of the probability that each sum exceeds its z, which is positive.

    The saddlepoint t solves K′(t) = z, and the tail is Esscher's (Robinson, 1982):

        p = exp(K(t) − tz) · exp(u²/2) Φ(−u),    u = t √K″(t).

    If no term can exceed m, then t is at least ln(1 + mz)/m, by Bennett's inequality. It is sought
    up to a normal's saddlepoint, z, since only a lighter tail would have a larger one.
    """
    largest_terms = sums.terms.max((1, 2))
    low = np.log1p(largest_terms * z) / largest_terms
    high = z
    for _ in range(_N_BISECTIONS):
        middle = np.sqrt(low * high)
        _, means, _ = sums.cumulants(middle)
        low, high = np.where(means < z, [middle, high], [low, middle])

    tilts = np.sqrt(low * high)
    cumulants, _, variances = sums.cumulants(tilts)
    return cumulants - tilts * z + np.log(erfcx(tilts * np.sqrt(variances / 2)) / 2)


def _equivalent_sizes(x: _Distributions, g: _Distributions, z: np.ndarray) -> np.ndarray:
    """Give the z-score at which a normal has the upper tail that Σ_n x_n g_n has at z, at most z.

    That tail is approximated in two ways: with the x_n fixed and the g_n drawn independently from
    their histogram, and with the roles exchanged. Either way can draw an extreme value twice, which
    no pairing does, so the lighter of the two tails is taken.
    """
    both_ways = [_Sums.of(x, g), _Sums.of(g, x)]
    is_heavy = np.ones(len(z), bool)
    for sums in both_ways:
        cumulants, _, _ = sums.take(is_heavy).cumulants(z[is_heavy])
        is_heavy[is_heavy] = cumulants > z[is_heavy] ** 2 / 2 + _NEGLIGIBLE_LOG_RATIO

    sizes = z.copy()
    if is_heavy.any():
        log_tails = [_log_upper_tails(sums.take(is_heavy), z[is_heavy]) for sums in both_ways]
        lighter = np.min(log_tails, axis=0).clip(max=0)
        sizes[is_heavy] = np.clip(-ndtri_exp(lighter), 0, z[is_heavy])
    return sizes


def calibrated_z_scores(z: np.ndarray, x_counts: np.ndarray, g_counts: np.ndarray) -> np.ndarray:
    """Shrink each z-score until its normal tail is its tail under random pairing.

    The shapes are as in ``z_scores``.
    """
    z, n_x_bins, n_g_bins = np.broadcast_arrays(
        z, np.count_nonzero(x_counts, axis=-1), np.count_nonzero(g_counts, axis=-1)
    )
    x_counts = np.broadcast_to(x_counts, (*z.shape, _N_BINS))
    g_counts = np.broadcast_to(g_counts, (*z.shape, _N_BINS))
    sizes = np.abs(z)
    tested = np.flatnonzero((sizes > _MIN_Z_SCORE) & (n_x_bins > 1) & (n_g_bins > 1))

    for piece in column_slices(tested, int((n_x_bins * n_g_bins).max())):
        tests = np.unravel_index(tested[piece], z.shape)
        x = _Distributions.of(x_counts[tests])
        g = _Distributions.of(g_counts[tests])
        # The lower tail of a sum is the upper tail of its negative.
        x = x._replace(values=np.sign(z[tests])[:, None] * x.values)
        sizes[tests] = _equivalent_sizes(x, g, sizes[tests])
    return np.sign(z) * sizes
