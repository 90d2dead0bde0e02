"""This module chooses what a picture shows, and writes the user's names on it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axis import Axis

from .inference.posterior.summaries import descending_order

# A long name keeps its beginning and its end, since similar names can differ at either.
_N_LEADING_CHARACTERS = 13
_N_TRAILING_CHARACTERS = 14
_MAX_LABEL_LENGTH = _N_LEADING_CHARACTERS + len("…") + _N_TRAILING_CHARACTERS

# More names than this would overlap on an axis of the usual length.
_MAX_TICKS = 60


def plain_label(name: object) -> str:
    """Write a name on one line, short enough for an axis, and safe from being read as TeX."""
    text = " ".join(str(name).split())
    if len(text) > _MAX_LABEL_LENGTH:
        text = f"{text[:_N_LEADING_CHARACTERS]}…{text[-_N_TRAILING_CHARACTERS:]}"
    return text.replace("$", r"\$")


def name_ticks(
    axis: Axis, names: Sequence[object], *, max_ticks: int = _MAX_TICKS, **style: Any
) -> None:
    """Put names at the positions 0, 1, 2, … of an axis, skipping evenly if they are too many."""
    stride = math.ceil(len(names) / max_ticks)
    positions = range(0, len(names), stride)
    labels = [plain_label(names[position]) for position in positions]
    axis.set_ticks(positions, labels, fontsize=8, **style)


def names_at[Name](names: Sequence[Name], positions: np.ndarray) -> list[Name]:
    """Give the names at some positions."""
    return [names[position] for position in positions]


def positions_of_largest(sizes: np.ndarray, max_count: int) -> np.ndarray:
    """Give the positions of the largest sizes, in their original order."""
    return np.sort(descending_order(sizes)[:max_count])
