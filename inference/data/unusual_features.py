"""This module warns of features whose values in new rows are unlike those in the training rows.

``mean``, ``std`` and ``span`` describe each feature in the training rows. The span is the range.
"""

import math
from collections.abc import Sequence

import numpy as np

from ..checks import each_of
from .tables import Matrix, dense_floats

# A new value is an outlier if it is more than this many training ranges from the training mean.
_MAX_RANGES_FROM_MEAN = 10

# A change of unit shows in any rows, so about this many evenly spaced rows are examined.
_N_SAMPLED_ROWS = 100
# A median may move by one training range. That of n rows may move by this over √n, if that is more.
_MAX_SHIFT_OF_ONE_ROW = 3
# It may also move by this fraction of the training mean, which is a drift and not a change of unit.
_MAX_RELATIVE_DRIFT = 1 / 3
# A feature has shrunk if all its new values are this many times smaller than a typical old one.
_MIN_SHRINKAGE_FACTOR = 20
# That needs this many values that are not zero, since zero is the same in any unit.
_MIN_NONZERO_VALUES = 5
# This prevents division by the range of a constant.
_TINY = 1e-300


def _has_outlier(features: Matrix, mean: np.ndarray, span: np.ndarray) -> np.ndarray:
    """Say for each feature whether its least or greatest new value is an outlier."""
    if isinstance(features, np.ndarray):
        extremes = np.array([np.fmin.reduce(features), np.fmax.reduce(features)], float)
    else:
        extremes = np.array([features.min(0).toarray(), features.max(0).toarray()], float)
    distances = np.abs(np.where(np.isfinite(extremes), extremes - mean, 0))
    return distances.max(0) > _MAX_RANGES_FROM_MEAN * span


def _is_in_other_unit(
    features: Matrix, mean: np.ndarray, std: np.ndarray, span: np.ndarray
) -> np.ndarray:
    """Say for each feature whether its median has moved far, or all its values are near zero."""
    step = math.ceil(features.shape[0] / _N_SAMPLED_ROWS)
    sample = dense_floats(features[::step])
    ordered = np.sort(np.where(np.isfinite(sample), sample, np.nan), axis=0)  # NaN sorts last.
    counts = np.isfinite(ordered).sum(0).clip(1)
    medians = np.take_along_axis(ordered, counts[None] // 2, axis=0)[0]

    allowed_ranges = np.maximum(1, _MAX_SHIFT_OF_ONE_ROW / np.sqrt(counts))
    allowed_shift = np.maximum(allowed_ranges * span, _MAX_RELATIVE_DRIFT * np.abs(mean))
    is_shifted = np.abs(medians - mean) > allowed_shift

    # 4σ²/range is the range of a balanced binary feature, but is small if large values are rare.
    typical_size = np.maximum(np.abs(mean), 4 * std**2 / span.clip(_TINY))
    sizes = np.abs(ordered)
    is_small = np.fmax.reduce(sizes) < typical_size / _MIN_SHRINKAGE_FACTOR
    has_enough_values = (sizes > 0).sum(0) >= _MIN_NONZERO_VALUES
    return is_shifted | (is_small & has_enough_values)


def unusual_feature_warnings(
    features: Matrix, names: Sequence[str], mean: np.ndarray, std: np.ndarray, span: np.ndarray
) -> list[str]:
    """Give a warning of features with outliers, and one of features that are in another unit."""
    if not features.shape[0]:
        return []
    has_outlier = _has_outlier(features, mean, span)
    is_in_other_unit = _is_in_other_unit(features, mean, std, span) & ~has_outlier
    faults = {
        f"has values over {_MAX_RANGES_FROM_MEAN} times its training range from its mean": (
            has_outlier
        ),
        "is on another scale than in the training rows": is_in_other_unit,
    }

    messages = []
    for fault, has_fault in faults.items():
        faulty_names = [names[j] for j in np.flatnonzero(has_fault & (span > 0)).tolist()]
        if faulty_names:
            messages.append(
                f"{each_of('feature', faulty_names)} {fault}, so those predictions mean little. "
                "Check its unit, and any code for a missing value."
            )
    return messages
