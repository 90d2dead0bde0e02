"""This module reads a censored target, whose column has limits such as <0.25 among its numbers.

A censored likelihood takes a value that equals one of its limits to be censored there. So a written
limit is read as its number, and a measured value that equals a limit is moved a little away.
"""

import dataclasses

import numpy as np
import pandas as pd

from ..models.likelihoods import Censored
from .cells import Cells, parse_numbers
from .table import fold

# A measured value is kept apart from a limit by this proportion of its size.
_RELATIVE_GAP = 1e-9
# The measured values lie in this direction from a limit on each side.
_DIRECTION_BY_SIDE = {"lower": 1, "upper": -1}
_SIDE_BY_SIGN = {"<": "lower", "≤": "lower", ">": "upper", "≥": "upper"}
_LIMIT_PATTERN = "^(?P<sign>[<≤>≥])=? ?(?P<number>.+)$"


def written_limits(cells: Cells, name: str) -> pd.DataFrame:
    """Give the ``value`` and the ``side``, "lower" or "upper", for each row that has a limit."""
    words = cells.table.texts(name)[cells.is_word(name)].map(fold).astype("string[pyarrow]")
    parts = words.str.replace("−", "-").str.extract(_LIMIT_PATTERN).dropna()
    values = parse_numbers(parts["number"], cells.schema.decimal_mark(name))
    limits = pd.DataFrame({"value": values, "side": parts["sign"].map(_SIDE_BY_SIGN)})
    return limits[np.isfinite(values)]


def _limits_on_side(limits: pd.DataFrame, side: str, measured: pd.Series) -> list[float] | None:
    """List one side's limits, and a further one if a measured value lies beyond them all."""
    values = limits["value"][limits["side"] == side].tolist()
    if not values:
        return None
    if side == "lower":
        outermost = measured.min()
        is_beyond_limits = outermost < min(values)
    else:
        outermost = measured.max()
        is_beyond_limits = outermost > max(values)
    if is_beyond_limits:
        gap = _RELATIVE_GAP * (abs(outermost) or 1)
        values.append(outermost - _DIRECTION_BY_SIDE[side] * gap)
    return values


def censored_likelihood(cells: Cells, name: str, limits: pd.DataFrame, *, log: bool) -> Censored:
    """Make the likelihood of a target that has these written limits."""
    measured = cells.numbers[name].dropna()
    lower = _limits_on_side(limits, "lower", measured)
    upper = _limits_on_side(limits, "upper", measured)
    try:
        return Censored(lower=lower, upper=upper, log=log)
    except ValueError as error:
        raise cells.table.error(name, limits.index[0], str(error)) from None


def replace_limits(cells: Cells, name: str, likelihood: Censored) -> Cells:
    """Replace each written limit of a target by its number. It must be one of the likelihood's."""
    limits = written_limits(cells, name)
    values = cells.numbers[name].copy()
    for side, direction in _DIRECTION_BY_SIDE.items():
        known_limits = likelihood._limits(side)
        gaps = _RELATIVE_GAP * values.abs().replace(0, 1)
        values[values.isin(known_limits)] += direction * gaps

        is_unknown = (limits["side"] == side) & ~limits["value"].isin(known_limits)
        if is_unknown.any():
            row = is_unknown.idxmax()
            written = cells.table.texts(name)[row]
            problem = f"{written!r} is not one of the limits of {likelihood!r}."
            raise cells.table.error(name, row, problem)
    values[limits.index] = limits["value"]
    return dataclasses.replace(cells, numbers=cells.numbers.assign(**{name: values}))
