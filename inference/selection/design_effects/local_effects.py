"""This module checks whether the fit's effects also hold between rows that are close together.

A fit can spend nearly all of a slow drift, or of a few clusters, on features that have no effect.
Its residuals then look independent. But a real effect also shows in the difference between two
adjacent rows, where the drift cancels, and a spurious one does not. This is Hausman's test.

Let f_j be the fit of feature j. The differences of the residuals are regressed on those of every
f_j. The slope is 0 if the effect is real, and −1 if it is spurious.
"""

from typing import NamedTuple

import numpy as np

from .causes import MIN_Z_SCORE, TINY

# Differences that share a row are not independent, which multiplies a χ² by up to this.
_OVERLAP_FACTOR = 1.5
# Each slope has a normal prior with this standard deviation, around the slope of the whole fit.
_SLOPE_STD = 0.5


class LocalEffects(NamedTuple):
    """This says how much of the fit holds between close rows. Unless shown otherwise, all does."""

    by_column: np.ndarray  # from 0 to 1, (K,)
    overall: float


def local_effects(
    column_differences: np.ndarray,
    score_differences: np.ndarray,
    weights: np.ndarray,
    information: np.ndarray,
) -> LocalEffects:
    """Test the effects of the ``weights``, P×K, by differences of the columns and of the scores.

    ``information`` is that of a typical observation of each task, (P,).
    """
    precisions = 1 / ((score_differences**2).mean(0) + TINY)
    scaled_weights = weights * information[:, None]  # the effects on the scores
    weighted = scaled_weights * precisions[:, None]
    products = (column_differences.T @ column_differences) * (scaled_weights.T @ weighted)
    with_scores = ((score_differences.T @ column_differences) * weighted).sum(0)

    overall_slope = with_scores.sum() / (products.sum() + TINY)
    penalized = products + np.eye(len(products)) / _SLOPE_STD**2
    remaining = with_scores - overall_slope * products.sum(1)
    slopes = overall_slope + np.linalg.solve(penalized, remaining)

    dof = 1 + np.trace(np.linalg.solve(penalized, products))
    chi_squared = slopes @ with_scores / _OVERLAP_FACTOR
    z_of_all = np.sqrt(2 * max(chi_squared, 0)) - np.sqrt(2 * dof - 1)  # Fisher's approximation
    z_overall = -overall_slope * np.sqrt(max(products.sum(), 0) / _OVERLAP_FACTOR)
    confidence = np.clip(max(z_of_all, z_overall) - MIN_Z_SCORE, 0, 1)
    return LocalEffects(
        by_column=1 + confidence * slopes.clip(-1, 0),
        overall=float(1 + confidence * np.clip(overall_slope, -1, 0)),
    )
