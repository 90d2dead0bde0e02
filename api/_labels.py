"""This module chooses what a picture shows, and writes the user's names on it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from os.path import commonprefix
from typing import Any

import numpy as np
from matplotlib.axis import Axis

from .inference.checks import listed
from .inference.posterior.summaries import descending_order

# A longer name than this is shortened.
MAX_LABEL_LENGTH = 28

# More names than this would overlap on an axis of the usual length.
_MAX_TICKS = 60


def _without_middle(text: str, max_length: int) -> str:
    """Keep the beginning and the end of a long text, since similar names can differ at either."""
    if len(text) <= max_length:
        return text
    n_trailing = max_length // 2
    return f"{text[: max_length - n_trailing - 1]}…{text[-n_trailing:]}"


def _around(text: str, position: int, max_length: int) -> str:
    """Keep the beginning of a long text, and the part around a position."""
    n_leading = max_length // 4
    n_around = max_length - n_leading - 2
    start = position - n_around // 2
    if start <= n_leading:
        return f"{text[: max_length - 1]}…"
    return f"{text[:n_leading]}…{text[start : start + n_around]}…"


def shortened(names: Iterable[object], max_length: int = MAX_LABEL_LENGTH) -> list[str]:
    """Shorten names to one line each. Those that would then look alike show where they differ."""
    texts = [" ".join(str(name).split()) for name in names]
    labels = [_without_middle(text, max_length) for text in texts]
    texts_of_label = defaultdict(set)
    for text, label in zip(texts, labels, strict=True):
        texts_of_label[label].add(text)
    first_differences = {
        label: len(commonprefix(list(alike)))  # noqa: RUF071 (these are not paths)
        for label, alike in texts_of_label.items()
        if len(alike) > 1
    }
    return [
        _around(text, first_differences[label], max_length) if label in first_differences else label
        for text, label in zip(texts, labels, strict=True)
    ]


def escaped(text: str) -> str:
    """Keep a text from being read as TeX."""
    return text.replace("$", r"\$")


def plain_labels(names: Iterable[object], max_length: int = MAX_LABEL_LENGTH) -> list[str]:
    """Write names on one line each, short enough for an axis, and safe from being read as TeX."""
    return [escaped(label) for label in shortened(names, max_length)]


def plain_label(name: object) -> str:
    """Write a single name as ``plain_labels`` does."""
    return plain_labels([name])[0]


def name_ticks(
    axis: Axis,
    names: Sequence[object],
    *,
    max_ticks: int = _MAX_TICKS,
    max_length: int = MAX_LABEL_LENGTH,
    **style: Any,
) -> None:
    """Put names at the positions 0, 1, 2, … of an axis, skipping evenly if they are too many."""
    stride = math.ceil(len(names) / max_ticks)
    positions = range(0, len(names), stride)
    labels = plain_labels([names[position] for position in positions], max_length)
    axis.set_ticks(positions, labels, fontsize=8, **style)


def names_at[Name](names: Sequence[Name], positions: np.ndarray) -> list[Name]:
    """Give the names at some positions."""
    return [names[position] for position in positions]


def positions_of_largest(sizes: np.ndarray, max_count: int) -> np.ndarray:
    """Give the positions of the largest sizes, in their original order."""
    return np.sort(descending_order(sizes)[:max_count])


def positions_of_names(
    argument: str, requested: Sequence[object], names: Sequence[object]
) -> np.ndarray:
    """Give the positions of the names that the user gave as this argument, or of a single name."""
    requested = [requested] if isinstance(requested, str) else list(requested)
    if not requested:
        raise ValueError(f"{argument} is empty, so there is nothing to plot.")
    position_of_name = {name: position for position, name in enumerate(names)}
    if unknown := [name for name in requested if name not in position_of_name]:
        raise ValueError(f"{listed(unknown)} is not among the {argument}, {listed(names)}.")
    return np.array([position_of_name[name] for name in requested])
