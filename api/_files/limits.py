"""Limits of detection, such as <0.25, among a target's numbers."""

import dataclasses

import numpy as np
import pandas as pd

from sbmtl.models.likelihoods import Censored

from .cells import Cells, read_numbers
from .table import fold

_NUDGE = 1e-9
"""A measured value that equals a limit is moved by this share, or it would stand for that limit."""


def written_limits(cells: Cells, name: str) -> pd.DataFrame:
    """For each row that has one, its ``value`` and whether it ``is_lower``."""
    is_word = cells.numbers[name].isna() & ~cells.is_missing[name]
    texts = cells.table.texts(name)[is_word].map(fold).astype("string[pyarrow]")
    parts = texts.str.replace("−", "-").str.extract("^([<≤>≥])=? ?(.+)$").dropna()
    values = read_numbers(parts[1], cells.schema.mark(name))
    found = pd.DataFrame({"value": values, "is_lower": parts[0].isin(["<", "≤"])})
    return found[np.isfinite(values)]


def censored(cells: Cells, name: str, limits: pd.DataFrame, log: bool) -> Censored:
    """With these limits, and a further one if a measured value lies beyond them all."""
    measured, sides = cells.numbers[name].dropna(), {}
    for side, sign, rows in [("lower", 1, limits["is_lower"]), ("upper", -1, ~limits["is_lower"])]:
        if own := limits["value"][rows].tolist():
            outermost = sign * (sign * measured).min()
            if sign * outermost < min(sign * limit for limit in own):
                own.append(outermost - sign * _NUDGE * (abs(outermost) or 1))
            sides[side] = own
    try:
        return Censored(lower=sides.get("lower"), upper=sides.get("upper"), log=log)
    except ValueError as error:
        raise cells.table.error(name, limits.index[0], str(error)) from None


def with_limits(cells: Cells, name: str, kind: Censored) -> Cells:
    """With each written limit as the number that stands for it."""
    limits, values = written_limits(cells, name), cells.numbers[name].copy()
    for side, sign, rows in [("lower", 1, limits["is_lower"]), ("upper", -1, ~limits["is_lower"])]:
        values[values.isin(kind._each(side))] += sign * _NUDGE * values.abs().replace(0, 1)
        for row in limits.index[rows & ~limits["value"].isin(kind._each(side))]:
            written = cells.table.texts(name)[row]
            raise cells.table.error(name, row, f"{written!r} is not one of the limits of {kind!r}.")
    values[limits.index] = limits["value"]
    return dataclasses.replace(cells, numbers=cells.numbers.assign(**{name: values}))
