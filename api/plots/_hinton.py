"""This module draws Hinton diagrams. Lengths are in inches, or where it says so in cells."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import PolyCollection
from matplotlib.offsetbox import (
    AnchoredOffsetbox,
    AuxTransformBox,
    HPacker,
    TextArea,
    VPacker,
)
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from .._labels import MAX_LABEL_LENGTH, name_ticks, shortened
from ._overlay import Overlay, Shown, weights_caption
from ._style import (
    LARGE_FONT,
    LINE_HEIGHT,
    PAGE_HEIGHT,
    PAGE_WIDTH,
    RED,
    REFERENCE_LINE,
    SMALL_FONT,
    text_width,
    write_caption,
)

# Negative squares are much lighter than positive ones, so that grey print tells them apart.
_LIGHT_BLUE = "#74add1"

# With more features or rows than this, the squares would be too small to read. The diagram then
# shows the leading ones, as many as can all be named.
_MAX_CELLS_IN_LINE = 100
_N_LEADING = 30

# The largest square has this side, in cells.
_MAX_SIDE = 0.96
_MAX_CELL_SIZE = 0.3
# A name on an axis takes this much of its length.
_NAME_SPACING = 0.115
# With several fits, a row is named by its fit and its task.
_MAX_FIT_LABEL_LENGTH = 14
_MAX_ROW_NAME_LENGTH = _MAX_FIT_LABEL_LENGTH + len(": ") + MAX_LABEL_LENGTH

# The key has this size, and the squares in it stand for these multiples of a round weight.
_KEY_WIDTH = 1.0
_KEY_MULTIPLES = (1, 0.2, -0.2, -1)
_MIN_FIGURE_WIDTH = 4.0


def plot_hinton(
    weights: Any,
    *,
    ax: Axes | None = None,
    largest: float | None = None,
    tasks: Sequence[object] | None = None,
    features: Sequence[object] | None = None,
    top: int | None = None,
) -> Axes:
    """Draw a Hinton diagram, in which area is size, red is positive and blue is negative.

    Parameters
    ----------
    weights
        A posterior, an ArviZ tree or a NumPyro ``MCMC``, for the mean of its W, or any P×D array
        or frame. The entries of a dict of them are drawn one above another.
    ax
        Where to draw; by default a new figure.
    largest
        The size at which a square fills its cell. Give several diagrams the same one.
    tasks, features
        The names of those to draw, or for an array their positions. By default all are drawn, but
        of more than 100 only the leading 30. They keep their order.
    top
        How many leading features to draw.

    Returns
    -------
    matplotlib.axes.Axes
    """
    if largest is not None and not largest >= 0:
        raise ValueError(f"largest must be a positive size; got {largest!r}.")
    overlay = Overlay.of(weights, allows_matrix=True)
    shown_tasks, shown_features = _choose_cells(overlay, tasks, features, top)
    blocks = []
    for label, source in overlay.sources.items():
        means = source.mean_weights(overlay.positions_in(label, shown_features))
        blocks.append(means[overlay.positions_in(label, shown_tasks)])
    matrix = np.vstack(blocks)
    row_names: Sequence[object] = shown_tasks.names
    if len(blocks) > 1:
        row_names = [
            f"{label}: {task}"
            for label in shortened(overlay.sources, _MAX_FIT_LABEL_LENGTH)
            for task in shortened(row_names)
        ]

    is_new_figure = ax is None
    if ax is None:
        ax = _new_axes(row_names, shown_features.names)
    full_size = largest or np.abs(matrix).max() or 1.0
    _draw_squares(ax, matrix, full_size)
    for block in range(1, len(blocks)):
        ax.axhline(block * len(shown_tasks.names) - 0.5, **REFERENCE_LINE)
    _draw_key(ax, full_size)

    # A caller who gives the axes can title them, so they get a caption only if it is a warning.
    caption = weights_caption(shown_tasks, shown_features)
    is_complete = matrix.size == len(blocks) * shown_tasks.total * shown_features.total
    if is_new_figure:
        write_caption(ax.figure, caption)
    elif not is_complete:
        ax.set_title(caption, loc="left", fontsize=LARGE_FONT)
    cell_size = _cell_size(row_names, shown_features.names)
    names_per_cell = min(cell_size / _NAME_SPACING, 1)
    _label_axis(ax.xaxis, shown_features.names, names_per_cell, rotation=90)
    _label_axis(ax.yaxis, row_names, names_per_cell, max_length=_MAX_ROW_NAME_LENGTH)
    return ax


def _label_axis(axis: Axis, names: Sequence[object], names_per_cell: float, **style: Any) -> None:
    """Name as many cells as there is room for. All the positions of an array need only a scale."""
    if names == list(range(len(names))):
        axis.set_major_locator(
            MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)
        )
        axis.set_tick_params(labelsize=SMALL_FONT)
    else:
        name_ticks(axis, names, max_ticks=max(round(names_per_cell * len(names)), 1), **style)


def _choose_cells(
    overlay: Overlay,
    tasks: Sequence[object] | None,
    features: Sequence[object] | None,
    top: int | None,
) -> tuple[Shown, Shown]:
    """Choose the tasks and the features. Those that the user did not name keep their order."""
    n_fits = len(overlay.sources)
    n_tasks = len(overlay.first.names.get("task", ()))
    n_features = len(overlay.first.names.get("feature", ()))
    if n_fits * n_tasks > _MAX_CELLS_IN_LINE:
        n_tasks = max(_N_LEADING // n_fits, 1)
    if top is None:
        top = n_features if n_features <= _MAX_CELLS_IN_LINE else _N_LEADING
    shown_tasks, shown_features = overlay.choose_weights(tasks, features, n_tasks, top)
    if features is None:
        shown_features = shown_features.reordered(np.argsort(shown_features.positions))
    return shown_tasks, shown_features


def _frame_size(row_names: Sequence[object], column_names: Sequence[object]) -> tuple[float, float]:
    """Give the width and the height that the names, the key and the caption take."""
    width = text_width(shortened(row_names, _MAX_ROW_NAME_LENGTH)) + _KEY_WIDTH + LINE_HEIGHT
    height = text_width(shortened(column_names)) + 4 * LINE_HEIGHT
    return width, height


def _cell_size(row_names: Sequence[object], column_names: Sequence[object]) -> float:
    """Give the side of a cell at which the diagram fits on a page."""
    frame_width, frame_height = _frame_size(row_names, column_names)
    to_fit_width = (PAGE_WIDTH - frame_width) / len(column_names)
    to_fit_height = (PAGE_HEIGHT - frame_height) / len(row_names)
    return min(to_fit_width, to_fit_height, _MAX_CELL_SIZE)


def _new_axes(row_names: Sequence[object], column_names: Sequence[object]) -> Axes:
    """Make a figure that just holds the diagram, and give its axes."""
    frame_width, frame_height = _frame_size(row_names, column_names)
    cell_size = _cell_size(row_names, column_names)
    width = max(frame_width + cell_size * len(column_names), _MIN_FIGURE_WIDTH)
    height = frame_height + max(cell_size * len(row_names), len(_KEY_MULTIPLES) * LINE_HEIGHT)
    _, ax = plt.subplots(figsize=(width, height), layout="compressed")
    return ax


def _sides(weights: np.ndarray, full_size: float) -> np.ndarray:
    """Give the side of each weight's square, in cells."""
    return _MAX_SIDE * np.sqrt(np.abs(weights) / full_size).clip(max=1)


def _colors(weights: np.ndarray) -> np.ndarray:
    return np.where(weights > 0, RED, _LIGHT_BLUE)


def _draw_squares(ax: Axes, matrix: np.ndarray, full_size: float) -> None:
    """Draw a square for each entry of the matrix, with its first row on top."""
    n_rows, n_columns = matrix.shape
    row_of_cell, column_of_cell = np.indices(matrix.shape)
    centres = np.column_stack([column_of_cell.ravel(), row_of_cell.ravel()])
    corners = np.array([[-1, -1], [-1, 1], [1, 1], [1, -1]]) / 2
    sides = _sides(matrix.ravel(), full_size)
    squares = centres[:, None, :] + sides[:, None, None] * corners  # (cells, 4, 2)
    colors = _colors(matrix.ravel())
    ax.add_collection(PolyCollection(list(squares), facecolors=colors, linewidths=0))
    ax.set(xlim=(-0.6, n_columns - 0.4), ylim=(n_rows - 0.4, -0.6), aspect="equal")


def _draw_key(ax: Axes, full_size: float) -> None:
    """Draw squares of some round weights beside the axes. They keep the scale of the cells."""
    decade = 10 ** np.floor(np.log10(full_size))
    weights = decade * np.floor(full_size / decade) * np.array(_KEY_MULTIPLES)
    entries: list[Any] = []
    for weight, side, color in zip(
        weights, _sides(weights, full_size), _colors(weights), strict=True
    ):
        cell = AuxTransformBox(ax.transData)
        # An unseen strip gives every entry the same width, so that the numbers line up.
        cell.add_artist(Rectangle((-0.5, 0), 1, 0, linewidth=0, fill=False))
        cell.add_artist(Rectangle((-side / 2, -side / 2), side, side, color=color, linewidth=0))
        text = f"{weight:+g}".replace("-", "−")
        number = TextArea(text, textprops={"fontsize": SMALL_FONT})
        entries.append(HPacker(children=[cell, number], align="center", pad=0, sep=3))
    key = AnchoredOffsetbox(
        "center left",
        child=VPacker(children=entries, align="left", pad=0, sep=1),
        bbox_to_anchor=(1, 0.5),
        bbox_transform=ax.transAxes,
        frameon=False,
        pad=0.3,
        borderpad=0.2,
    )
    ax.add_artist(key).set_clip_on(False)
