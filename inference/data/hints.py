"""Targets that are fitted as Gaussian, but look like something else."""

from collections.abc import Iterable

import numpy as np

from ..checks import listed

_FEWEST, _MOST_LEVELS, _SKEWED = 20, 10, 1.0


def _hint(values: np.ndarray) -> tuple[str, str] | None:
    """What it looks like, and the likelihood for that."""
    if len(values := values[~np.isnan(values)]) < _FEWEST or values.min() < 0 or not np.ptp(values):
        return None
    is_skewed = (((values - values.mean()) / values.std()) ** 3).mean() > _SKEWED
    if not (values % 1).any():
        is_few = len(np.unique(values)) <= _MOST_LEVELS
        if is_few and values.min() > 0:
            return "ordinal", "ordinal"
        if values.min() <= 1 or is_skewed or 0.5 < values.var(ddof=1) / values.mean() < 2:
            return "counts" + " (or levels, for ordinal)" * is_few, "negative_binomial"
    return ("a skewed positive quantity", "lognormal") if is_skewed and values.min() > 0 else None


def likelihood_hints(columns: Iterable[tuple[str, np.ndarray]], advice: str) -> list[str]:
    """``advice`` is a template with the fields ``name`` and ``likelihood``."""
    alike: dict[tuple[str, str], list[str]] = {}
    for name, values in columns:
        if hint := _hint(values):
            alike.setdefault(hint, []).append(name)
    return [
        f"Target {listed(names)} looks like {what}, but is fitted as Gaussian. To change that, use "
        f"{advice.format(name=names[0], likelihood=likelihood)}."
        for (what, likelihood), names in alike.items()
    ]
