"""This module finds the curves and the interactions that a linear fit has left in its residuals.

They make the residuals large where a feature is extreme, and alike where rows are near. That would
pass for a design effect, and would count against the very features that have an effect.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from .causes import TINY, regress_out
from .sample import MAX_STANDARDIZED_VALUE

# The squares, cubes and products of this many features are tested: those with the most evidence.
_N_TESTED_FEATURES = 10
# The tests have this significance level in all.
_SIGNIFICANCE_LEVEL = 0.05
# At most this many curves and products are kept.
_MAX_TERMS = 8
# Between neighbours, real curves have a slope of 1 and spurious ones of 0. This divides the two.
_MIN_LOCAL_SLOPE = 0.75


class Curves(NamedTuple):
    """These are some squares, cubes and products of the sampled columns."""

    columns: np.ndarray  # n×T, orthogonal to the features from which they are made
    factors: np.ndarray  # the two sampled columns that make each, which can be the same, (2, T)

    def hold_locally(
        self, residuals: np.ndarray, differences: Callable[[np.ndarray], np.ndarray]
    ) -> bool:
        """Say whether the terms also predict the differences between neighbours."""
        fitted = differences(residuals - regress_out(residuals, self.columns))
        return (fitted * differences(residuals)).sum() > _MIN_LOCAL_SLOPE * (fitted**2).sum()

    def taken_out_of(self, residuals: np.ndarray, is_real: np.ndarray) -> np.ndarray:
        """Regress out the terms that have a factor whose effect ``is_real``, (K,)."""
        is_used = is_real[self.factors].any(0)
        return regress_out(residuals, self.columns[:, is_used]) if is_used.any() else residuals


def find_curves(columns: np.ndarray, strength: np.ndarray, residuals: np.ndarray) -> Curves:
    """Keep the terms that clearly predict the residuals, by tests that allow for unequal noise."""
    tested = np.argsort(-strength, kind="stable")[:_N_TESTED_FEATURES]
    x = columns[:, tested].clip(-MAX_STANDARDIZED_VALUE, MAX_STANDARDIZED_VALUE).astype(np.float32)
    first, second = np.triu_indices(len(tested))
    terms = regress_out(np.hstack([x[:, first] * x[:, second], x * x * x]), x)
    factors = np.hstack([tested[[first, second]], [tested, tested]])

    g = residuals.astype(np.float32)
    squares = terms * terms
    variances = np.maximum(squares.T @ (g * g), np.outer(squares.sum(0), (g * g).mean(0)))
    chi_squared = ((terms.T @ g) ** 2 / (variances + TINY)).sum(1)
    is_clear = chi_squared > chdtri(g.shape[1], _SIGNIFICANCE_LEVEL / terms.shape[1])
    kept = np.argsort(-chi_squared, kind="stable")[: min(is_clear.sum(), _MAX_TERMS)]
    return Curves(terms[:, kept].astype(float), factors[:, kept])
