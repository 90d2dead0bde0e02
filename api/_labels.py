"""Choosing the rows of a picture, and writing the user's names on it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axis import Axis

from .inference.posterior.summaries import descending_order

_LONGEST_LABEL = 28


def plain_label(name: object) -> str:
    """A user's name as plain text, short enough for an axis."""
    text = " ".join(str(name).split())
    text = text if len(text) <= _LONGEST_LABEL else f"{text[:13]}…{text[-14:]}"
    return text.replace("$", r"\$")


def name_ticks(axis: Axis, names: Sequence[object], most: int = 60, **style: Any) -> None:
    shown = range(0, len(names), math.ceil(len(names) / most))
    axis.set_ticks(shown, [plain_label(names[i]) for i in shown], fontsize=8, **style)


def leading(sizes: np.ndarray, most: int) -> np.ndarray:
    """The positions of the largest few, in their own order."""
    return np.sort(descending_order(sizes)[:most])
