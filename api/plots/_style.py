"""This module holds what the pictures share: colours, sizes, the caption and the key.

Lengths are in inches.
"""

import math
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path

from .._labels import MAX_LABEL_LENGTH, escaped, shortened

# Red is positive and blue is negative. Blue is also the colour of a picture that needs only one.
RED = "#b2182b"
BLUE = "#2166ac"
# A line of reference, such as zero or the diagonal, is thin and lies behind the data.
REFERENCE_LINE: dict[str, Any] = {"color": "0.6", "linewidth": 0.8, "zorder": 0.5}

# These are Okabe and Ito's colours, which colour-blind readers can tell apart. Each fit also has
# its own marker, for grey print.
_FIT_COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9")
_FIT_MARKERS = "osD^vPh"

PAGE_WIDTH = 7.0
PAGE_HEIGHT = 9.0

# The sizes of text, in points.
SMALL_FONT = 8
LARGE_FONT = 9

# A line of text, with the space between lines, is this high.
LINE_HEIGHT = 0.17
# An entry of the key needs this width beside its text, for its symbol and the gaps.
_KEY_SYMBOL_WIDTH = 0.5
_POINTS_PER_INCH = 72


def fit_style(index: int) -> dict[str, Any]:
    """Give the colour and the marker of the fit that has this place among those overlaid."""
    return {
        "color": _FIT_COLORS[index % len(_FIT_COLORS)],
        "marker": _FIT_MARKERS[index % len(_FIT_MARKERS)],
    }


def text_width(texts: Iterable[str], fontsize: float = SMALL_FONT) -> float:
    """Measure the widest of these texts."""
    font = FontProperties(size=fontsize)
    widths = [text_to_path.get_text_width_height_descent(text, font, False)[0] for text in texts]
    return max(widths) / _POINTS_PER_INCH


def wrapped(text: str, width: float, fontsize: float = SMALL_FONT) -> str:
    """Break a text into lines that are no wider than ``width``."""
    n_characters = len(text)
    lines = [text]
    while text_width(lines, fontsize) > width and n_characters > 2:
        n_characters -= 1
        lines = textwrap.wrap(text, n_characters)
    return "\n".join(lines)


def title_panels(
    axes: Sequence[Axes], names: Sequence[object], width: float, max_length: int = MAX_LABEL_LENGTH
) -> float:
    """Write a name above each of a row of panels of this width, and give the height they take."""
    titles = [escaped(wrapped(label, width)) for label in shortened(names, max_length)]
    for ax, title in zip(axes, titles, strict=True):
        ax.set_title(title, fontsize=SMALL_FONT, pad=4)
    return LINE_HEIGHT * max(len(title.splitlines()) for title in titles)


def new_axes(*, width: float, height: float) -> Axes:
    """Make a figure of this size, and give its axes."""
    _, ax = plt.subplots(figsize=(width, height), layout="constrained")
    return ax


def key_entry(label: str, **style: Any) -> Line2D:
    """Make an entry of a key. It is a marker without a line, unless the style says otherwise."""
    defaults: dict[str, Any] = {"color": "0.25", "linestyle": "", "markersize": 4.5}
    return Line2D([], [], label=label, **(defaults | style))


def write_caption(figure: Figure | SubFigure, caption: str) -> int:
    """Write a caption at the top left of a figure, and give its number of lines."""
    caption = wrapped(caption, 0.96 * figure.bbox.width / figure.dpi, LARGE_FONT)
    figure.suptitle(caption, x=0.01, horizontalalignment="left", fontsize=LARGE_FONT)
    return len(caption.splitlines())


def finish_figure(figure: Figure, *, height: float, caption: str, key: Sequence[Artist]) -> None:
    """Put a caption above the panels and a key below them, and make the figure tall enough.

    ``height`` is that of the panels, with their titles and the labels of their axes.
    """
    width = figure.get_figwidth()
    n_caption_lines = write_caption(figure, caption)
    labels = [str(entry.get_label()) for entry in key]
    max_columns = max(int(width / (text_width(labels) + _KEY_SYMBOL_WIDTH)), 1)
    n_key_rows = math.ceil(len(key) / max_columns)
    figure.legend(
        key,
        labels,
        loc="outside lower center",
        ncols=math.ceil(len(key) / n_key_rows),
        fontsize=SMALL_FONT,
        frameon=False,
        columnspacing=1.2,
    )
    n_lines = n_caption_lines + n_key_rows + 1  # one line's worth is for the margins
    figure.set_figheight(height + LINE_HEIGHT * n_lines)
