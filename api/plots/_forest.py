"""This module draws a forest plot, which has a row for each quantity.

A row has the median, and the central 50% and 95% credible intervals, of each fit. Lengths are in
inches.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.markers import CARETLEFTBASE, CARETRIGHTBASE

from .._labels import plain_labels
from ._style import SMALL_FONT, fit_style, key_entry

_PROBABILITIES = (0.025, 0.25, 0.5, 0.75, 0.975)
MEDIAN = _PROBABILITIES.index(0.5)

# By default a forest has no more rows than this, and fewer if they would be taller than this.
_MAX_ROWS = 30
_MAX_HEIGHT_OF_ROWS = 6.6

# A row has this height for each fit, and this gap before the next row.
_HEIGHT_PER_FIT = 0.07
_GAP_BETWEEN_ROWS = 0.07
_MIN_ROW_HEIGHT = 0.17

# The ticks and the label of the x axis take this height.
X_AXIS_HEIGHT = 0.5

_THIN_LINE = 0.9
_THICK_LINE = 2.6
_MEDIAN_STYLE: dict[str, Any] = {"markerfacecolor": "white", "markersize": 4, "linestyle": ""}
ARROWHEAD_STYLE: dict[str, Any] = {"linestyle": "", "markersize": 5.5, "markeredgewidth": 0}
TRUTH_STYLE: dict[str, Any] = {"color": "black", "linestyle": "", "markersize": 4.5, "zorder": 5}

# Infinite draws are brought within this, so that quantiles can be interpolated.
HUGE = 1e100


def row_height(n_fits: int) -> float:
    """Give the height of a row."""
    return max(_GAP_BETWEEN_ROWS + _HEIGHT_PER_FIT * n_fits, _MIN_ROW_HEIGHT)


def default_rows(n_fits: int) -> int:
    """Give the number of rows that fit on a page."""
    return int(np.clip(_MAX_HEIGHT_OF_ROWS / row_height(n_fits), 1, _MAX_ROWS))


def forest_quantiles(draws: np.ndarray) -> np.ndarray:
    """Give the five quantiles that a row shows, (5, ...), of draws of shape (draws, ...)."""
    return np.quantile(draws.clip(-HUGE, HUGE), _PROBABILITIES, axis=0)


def label_rows(ax: Axes, names: Sequence[object], *, has_names: bool = True) -> None:
    """Lay out the rows from the top down, with a faint line between each and the next."""
    n_rows = len(names)
    labels = plain_labels(names) if has_names else []
    ax.set_yticks(range(len(labels)), labels)
    ax.set_ylim(n_rows - 0.5, -0.5)
    ax.tick_params(labelsize=SMALL_FONT)
    ax.tick_params(axis="y", length=0)
    across_panel = ax.get_yaxis_transform()
    boundaries = np.arange(n_rows - 1) + 0.5
    ax.hlines(boundaries, 0, 1, "0.85", transform=across_panel, linewidth=0.4, zorder=0.4)


def draw_intervals(
    ax: Axes,
    quantiles_of_fits: Sequence[np.ndarray],
    limits: tuple[float, float] = (-np.inf, np.inf),
) -> None:
    """Draw each fit's quantiles, (5, rows).

    An interval that passes one of the limits is cut off there, and ends in an arrowhead. A median
    beyond the limits is not drawn, so that nothing seems to lie at a limit.
    """
    n_fits = len(quantiles_of_fits)
    spacing = _HEIGHT_PER_FIT / row_height(n_fits)
    left, right = limits
    for index, quantiles in enumerate(quantiles_of_fits):
        style = fit_style(index)
        color = style["color"]
        heights = np.arange(quantiles.shape[1]) + spacing * (index - (n_fits - 1) / 2)
        lower_95, lower_50, median, upper_50, upper_95 = quantiles.clip(left, right)
        ax.hlines(heights, lower_95, upper_95, color, linewidth=_THIN_LINE)
        ax.hlines(heights, lower_50, upper_50, color, linewidth=_THICK_LINE)
        is_within = median == quantiles[MEDIAN]
        ax.plot(median[is_within], heights[is_within], **style, **_MEDIAN_STYLE)

        cuts = [
            (quantiles[0] < left, lower_95, CARETLEFTBASE),
            (quantiles[-1] > right, upper_95, CARETRIGHTBASE),
        ]
        for is_cut, ends, arrowhead in cuts:
            if is_cut.any():
                ax.plot(
                    ends[is_cut], heights[is_cut], marker=arrowhead, color=color, **ARROWHEAD_STYLE
                )


def forest_key(labels: Iterable[str], *, has_truth: bool) -> list[Artist]:
    """Make the entries of the key for the fits, the intervals and the truth."""
    labels = plain_labels(labels)
    line: dict[str, Any] = {"linestyle": "-", "solid_capstyle": "butt"}
    key: list[Artist] = []
    if len(labels) > 1:
        for index, label in enumerate(labels):
            style = _MEDIAN_STYLE | line | fit_style(index)
            key.append(key_entry(label, **style))
    else:
        line["color"] = fit_style(0)["color"]
    key += [
        key_entry("median", marker="o", **(line | _MEDIAN_STYLE)),
        key_entry("50% interval", linewidth=_THICK_LINE, **line),
        key_entry("95% interval", linewidth=_THIN_LINE, **line),
    ]
    if has_truth:
        key.append(key_entry("truth", marker="x", **TRUTH_STYLE))
    return key
