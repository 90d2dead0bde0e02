"""This module measures how far some z-scores disagree with the correlations R of their features.

Given the effects, z-scores from the same rows as R have the covariance R. A *mismatch* makes that
aR + bI, as when R is from a reference sample. A feature is *flipped* if its z-score and its
correlations code it with opposite signs. Here ``z`` is D×P.
"""

from typing import NamedTuple

import numpy as np

# This is added to the diagonal of R, to allow for z-scores that were rounded.
ROUNDING_SLACK = 1e-3

# The mismatch is sought on these grids, each of which starts at the value for exact summaries.
_A_GRID = np.geomspace(1, 1e3, 19)
_B_GRID = np.append(0, np.geomspace(1e-3, 1e3, 19))
# These are the values of t, the variance of the effects, over which the likelihood is maximised.
_EFFECT_VARIANCE_GRID = np.geomspace(1e-3, 1e6, 19)

# A mismatch that the user has not declared must raise the log-likelihood by this much.
_MIN_GAIN_TO_DETECT = 15.0
# A mismatch is plausible if its log-likelihood is within this of the maximum.
_MAX_PLAUSIBLE_LOSS = 2.0

# A feature may be flipped only if its z-score, given all the others, is above this.
_MIN_SURPRISING_Z = 6.0
# That z-score must also be this many times what any one feature predicts for it.
_MIN_SURPRISING_RATIO = 1.5
# The search stops at this many flips, since more would not be isolated slips of coding.
_MAX_FLIPS = 20

# This prevents division by zero if every z-score is zero.
_TINY = 1e-300


class Eigendecomposition(NamedTuple):
    """This holds the eigenvalues of R in ascending order, and its eigenvectors as columns."""

    values: np.ndarray
    vectors: np.ndarray

    def shrunk(self, proportion: float) -> "Eigendecomposition":
        """Move R this proportion of the way to the identity."""
        return self._replace(values=(1 - proportion) * self.values + proportion)

    def inverse(self) -> np.ndarray:
        """Invert R, with the slack for rounding on its diagonal."""
        return self.vectors / (self.values + ROUNDING_SLACK) @ self.vectors.T


class Mismatch(NamedTuple):
    """This says that, given the effects, z has the covariance aR + bI."""

    a: float
    b: float

    @property
    def inflation(self) -> float:
        """Give the variance of one z-score."""
        return self.a + self.b

    @property
    def shrinkage(self) -> float:
        """Give the proportion by which the correlations of z are closer to the identity than R."""
        return self.b / self.inflation


NO_MISMATCH = Mismatch(a=1.0, b=0.0)


def _profile_log_likelihoods(z: np.ndarray, eigen: Eigendecomposition) -> np.ndarray:
    """Compute each task's log-likelihood on the grid, (values of b, values of a, P).

    The effects are taken to be dense, with a variance t that is maximised over. Along an
    eigenvector of R with the eigenvalue s, z then has the variance as + b + ts².
    """
    s = eigen.values.clip(0)
    a = _A_GRID[None, :, None]
    b = _B_GRID[:, None, None]
    squared_projections = (eigen.vectors.T @ z) ** 2
    log_likelihoods = np.full((len(_B_GRID), len(_A_GRID), z.shape[1]), -np.inf)
    for t in _EFFECT_VARIANCE_GRID:
        variances = a * s + b + t * s**2 + ROUNDING_SLACK
        deviances = np.log(variances).sum(-1, keepdims=True) + 1 / variances @ squared_projections
        log_likelihoods = np.maximum(log_likelihoods, -deviances / 2)
    return log_likelihoods


def _estimate_mismatch(
    z: np.ndarray, eigen: Eigendecomposition, reference_size: float | None
) -> Mismatch:
    """Find the least mismatch that is plausible in every task.

    Correlations from a reference sample of B rows make a at least 1 + z²/B, for an effect with the
    z-score z. An effect that tasks share has the same error in each, so its sum of z² counts.
    """
    log_likelihoods = _profile_log_likelihoods(z, eigen)
    maxima = log_likelihoods.max((0, 1))
    gains_over_exact = maxima - log_likelihoods[0, 0]
    if reference_size is None and gains_over_exact.max() < _MIN_GAIN_TO_DETECT:
        return NO_MISMATCH

    # Each task takes its least plausible b first, as b weakens the correlations, and then a.
    is_plausible = log_likelihoods > maxima - _MAX_PLAUSIBLE_LOSS
    b_indices = is_plausible.any(1).argmax(0)
    a_indices = is_plausible[b_indices, :, np.arange(z.shape[1])].argmax(1)
    a = _A_GRID[a_indices].max()
    b = _B_GRID[b_indices].max()

    largest_sum_of_squares = (z**2).sum(1).max()
    sharing_factor = largest_sum_of_squares / max((z**2).max(), _TINY)
    reference_excess = 0.0 if reference_size is None else largest_sum_of_squares / reference_size
    return Mismatch(a=1 + max(sharing_factor * (a - 1), reference_excess), b=sharing_factor * b)


def _flipped_features(z: np.ndarray, correlation: np.ndarray, precision: np.ndarray) -> list[int]:
    """List the features that their neighbours contradict, but would not with the other sign.

    With Λ the ``precision``, which is the inverse of R, (Λz)_j/√Λ_jj is the z-score of feature j
    given all the others. The worst feature is flipped, and the search is then repeated.
    """
    z = z.copy()
    diagonal = np.diag(precision)[:, None]
    flipped: list[int] = []
    while len(flipped) < _MAX_FLIPS:
        residuals = precision @ z
        conditional_z = np.abs(residuals / np.sqrt(diagonal))
        squares_if_flipped = (residuals - 2 * diagonal * z) ** 2 / diagonal
        gains = (conditional_z**2 - squares_if_flipped).sum(1)
        worst = int(gains.argmax())

        largest_prediction = np.abs(correlation[worst, :, None] * z).max(0)
        threshold = np.maximum(_MIN_SURPRISING_Z, _MIN_SURPRISING_RATIO * largest_prediction)
        is_surprising = (conditional_z[worst] > threshold).any()
        if gains[worst] < _MIN_SURPRISING_Z**2 or not is_surprising:
            break
        z[worst] *= -1
        flipped.append(worst)
    return flipped


def find_mismatch(
    z: np.ndarray, correlation: np.ndarray, eigen: Eigendecomposition, reference_size: float | None
) -> tuple[Mismatch, list[int]]:
    """Estimate the mismatch, and list the flipped features.

    Flips are listed only if they explain the whole disagreement, or stand out from the mismatch.
    """
    flipped = _flipped_features(z, correlation, eigen.inverse())
    if flipped:
        corrected = z.copy()
        corrected[flipped] *= -1
        if _estimate_mismatch(corrected, eigen, reference_size=None) == NO_MISMATCH:
            return _estimate_mismatch(corrected, eigen, reference_size), flipped

    mismatch = _estimate_mismatch(z, eigen, reference_size)
    if mismatch == NO_MISMATCH:
        return mismatch, flipped
    precision = eigen.shrunk(mismatch.shrinkage).inverse()
    return mismatch, _flipped_features(z / mismatch.inflation**0.5, correlation, precision)
