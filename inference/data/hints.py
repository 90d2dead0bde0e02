"""This module suggests a likelihood for a target that is fitted as Gaussian but looks otherwise."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ..checks import each_of
from .excess_zeros import has_excess_zeros

# Fewer observations than this say too little about the shape of a distribution.
_MIN_OBSERVATIONS = 20
# Whole numbers with no more distinct values than this could be the levels of a rating.
_MAX_ORDINAL_LEVELS = 10
# A target is skewed if its skewness is above this.
_MIN_SKEWNESS = 1.0

# Excess zeros are sought in this many rows at most.
_MAX_ROWS_TESTED = 1000

# A count model differs from a continuous one at counts up to about this. Among larger values, a
# Gaussian or log-normal model does as well, whether they are counts or rounded measurements.
_MAX_SMALL_COUNT = 5
# Unless the target is skewed, at least this proportion of it must be small counts. A few zeros
# among large values are more likely a code for a missing value.
_MIN_SMALL_PROPORTION = 0.1
# Poisson counts have a variance equal to their mean. A ratio within this factor of 1 is like that.
_MAX_DISPERSION_FACTOR = 2


class _Hint(NamedTuple):
    """This says what a target looks like, and which likelihood suits that."""

    description: str
    likelihood: str


def _is_skewed(values: np.ndarray) -> bool:
    """Say whether the values have a long right tail."""
    standardized = (values - values.mean()) / values.std()
    return bool((standardized**3).mean() > _MIN_SKEWNESS)


def _suits_count_model(values: np.ndarray, is_skewed: bool) -> bool:
    """Say whether a count model is likely to fit these whole numbers better than a Gaussian."""
    is_small = values <= _MAX_SMALL_COUNT
    if is_skewed:
        return bool(is_small.any())
    if is_small.mean() < _MIN_SMALL_PROPORTION:
        return False
    dispersion = values.var(ddof=1) / values.mean()
    is_like_poisson = 1 / _MAX_DISPERSION_FACTOR < dispersion < _MAX_DISPERSION_FACTOR
    return bool(values.min() <= 1 or is_like_poisson)


def _hint(column: np.ndarray) -> _Hint | None:
    """Give the hint for one target, or None if a Gaussian likelihood seems to suit it."""
    values = column[~np.isnan(column)]
    if len(values) < _MIN_OBSERVATIONS or values.min() < 0 or np.ptp(values) == 0:
        return None
    is_positive = values.min() > 0
    is_skewed = _is_skewed(values)

    if (values % 1 == 0).all():
        has_few_levels = len(np.unique(values)) <= _MAX_ORDINAL_LEVELS
        if has_few_levels and is_positive:
            return _Hint("ordinal", "ordinal")
        if _suits_count_model(values, is_skewed):
            log_mean = np.log(values.mean())
            if has_excess_zeros(values[:_MAX_ROWS_TESTED, None], np.array([[log_mean]]))[0]:
                return _Hint("counts with excess zeros", "zero_inflated")
            description = "counts (or levels, for ordinal)" if has_few_levels else "counts"
            return _Hint(description, "negative_binomial")
    if is_skewed and is_positive:
        return _Hint("a skewed positive quantity", "lognormal")
    return None


def suggested_likelihood(values: np.ndarray) -> str:
    """Name the likelihood that a target's hint gives, which is ``"gaussian"`` if it has none."""
    hint = _hint(values)
    return "gaussian" if hint is None else hint.likelihood


def likelihood_hints(columns: Iterable[tuple[str, np.ndarray]], advice: str) -> list[str]:
    """Give one notice for each set of targets that get the same hint.

    ``columns`` gives each target's name and values. ``advice`` says how to choose a likelihood, and
    is a template with the fields ``name`` and ``likelihood``.
    """
    names_by_hint: dict[_Hint, list[str]] = {}
    for name, values in columns:
        hint = _hint(values)
        if hint is not None:
            names_by_hint.setdefault(hint, []).append(name)
    return [
        f"{each_of('target', names)} looks like {hint.description}, but is fitted as Gaussian. To "
        f"change that, use {advice.format(name=names[0], likelihood=hint.likelihood)}."
        for hint, names in names_by_hint.items()
    ]
