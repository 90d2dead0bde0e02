"""This module draws W as a heat map, in which each cell also shows its credible interval.

Lengths are in inches.
"""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PolyCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from .._labels import name_ticks, shortened
from ._overlay import Overlay, Shown, weights_caption
from ._sources import PosteriorSource
from ._style import (
    LINE_HEIGHT,
    PAGE_WIDTH,
    SMALL_FONT,
    finish_figure,
    key_entry,
    text_width,
    title_panels,
)
from ._truth import true_weights

# Unless the user names others, this many features are shown, and this many columns in all panels.
_MAX_FEATURES = 30
_MAX_COLUMNS = 20

_CELL_HEIGHT = 0.19
_MIN_CELL_WIDTH = 0.19
_MAX_CELL_WIDTH = 0.6
_MIN_FIGURE_WIDTH = 4.5
_MIN_PANEL_HEIGHT = 1.2  # the colour bar's label needs this
_COLOR_BAR_WIDTH = 0.9  # with its labels
_GAP_BETWEEN_PANELS = 0.1

# These are the corners of a cell's three parts, from its centre. The y axis points down.
_LOWER_END = np.array([[-0.5, -0.5], [-0.1, 0.5], [-0.5, 0.5]])
_MEAN = np.array([[-0.5, -0.5], [0.1, -0.5], [0.5, 0.5], [-0.1, 0.5]])
_UPPER_END = -_LOWER_END

# An interval leaves out this probability at each end.
_TAIL = 0.025

# A sign is written in white on a colour beyond this share of the colour bar's range.
_DARK_SHARE = 0.55


def plot_heatmap(
    posteriors: Any,
    *,
    tasks: Sequence[object] | None = None,
    features: Sequence[object] | None = None,
    truth: Any = None,
    top: int | None = None,
    standardized: bool = False,
) -> Figure:
    """Draw W as a heat map, with a row for each leading feature and a panel for each fit.

    The middle of a cell has the colour of the posterior mean. Its left and right corners have those
    of the ends of the 95% credible interval, so a cell of one colour is a weight that is well
    determined. A cell has a sign if its interval leaves out zero. For a posterior, the weight's
    :attr:`~sbmtl.Posterior.lfsr`, which allows for correlated features, must also be below 0.025.

    Parameters
    ----------
    posteriors
        A posterior, an ArviZ tree or a NumPyro ``MCMC``, or a dict of them by label.
    tasks, features
        The names of those to draw, in order. By default they are the leading features, most
        relevant first, in as many tasks as fit on a page.
    truth
        The true W, P×D, which gets a panel of its own. A frame is matched by its labels.
    top
        How many leading features to draw; by default 30.
    standardized
        As for :func:`plot_weights`. Use it if the features or the tasks differ in their units.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import sbmtl
    >>> data = sbmtl.datasets.simulate(60, 10, 3, 2)
    >>> posterior = sbmtl.fit_ep(sbmtl.Model(sbmtl.priors.VarianceGamma()), data.X, data.Y)
    >>> sbmtl.plots.plot_heatmap(posterior, truth=data.coef).savefig("weights.png")
    """
    overlay = Overlay.of(posteriors)
    titles = [*overlay.sources] if truth is None else [*overlay.sources, "truth"]
    n_panels = len(titles)
    shown_tasks, shown_features = overlay.choose_weights(
        tasks, features, max(_MAX_COLUMNS // n_panels, 1), _MAX_FEATURES if top is None else top
    )
    units = overlay.units(shown_tasks, shown_features, standardized=standardized)
    draws = overlay.weight_draws(shown_tasks, shown_features, units)
    panels = [_interval_and_mean(each) for each in draws.values()]
    sure_signs = [
        _sure_signs(overlay, label, shown_tasks, shown_features, panel)
        for label, panel in zip(draws, panels, strict=True)
    ]
    if truth is not None:
        weights = true_weights(overlay.first, truth)
        true_values = weights[shown_tasks.positions][:, shown_features.positions] / units
        panels.append(np.stack([true_values] * 3))
        sure_signs.append(np.sign(true_values))

    n_columns = n_panels * len(shown_tasks.names)
    names_width = text_width(shortened(shown_features.names))
    frame_width = names_width + _COLOR_BAR_WIDTH + _GAP_BETWEEN_PANELS * n_panels
    cell_width = np.clip((PAGE_WIDTH - frame_width) / n_columns, _MIN_CELL_WIDTH, _MAX_CELL_WIDTH)
    width = max(frame_width + cell_width * n_columns, _MIN_FIGURE_WIDTH)
    task_names_width = text_width(shortened(shown_tasks.names))
    has_upright_names = task_names_width > 0.9 * cell_width

    figure = plt.figure(figsize=(width, 1), layout="constrained")
    axes = list(figure.subplots(1, n_panels, squeeze=False)[0])
    largest = np.abs(panels).max() or 1.0
    colors = ScalarMappable(Normalize(-largest, largest), "RdBu_r")
    for ax, panel, signs in zip(axes, panels, sure_signs, strict=True):
        _draw_cells(ax, panel, colors)
        _mark_signs(ax, signs, is_dark=np.abs(panel[1]) > _DARK_SHARE * largest)
        rotation = 90 if has_upright_names else 0
        name_ticks(ax.xaxis, shown_tasks.names, max_ticks=n_columns, rotation=rotation)
        ax.set_yticks([])
        ax.tick_params(length=0)
    name_ticks(axes[0].yaxis, shown_features.names, max_ticks=len(shown_features.names))

    rows_height = max(_CELL_HEIGHT * len(shown_features.names), _MIN_PANEL_HEIGHT)
    bar_height = min(rows_height, 2 * _MIN_PANEL_HEIGHT)
    bar = figure.colorbar(colors, ax=axes, shrink=bar_height / rows_height, pad=0.02)
    bar.set_label("standardised weight" if standardized else "weight", fontsize=SMALL_FONT)
    bar.ax.tick_params(labelsize=SMALL_FONT)

    height = rows_height + LINE_HEIGHT + (task_names_width if has_upright_names else LINE_HEIGHT)
    if n_panels > 1:
        height += title_panels(axes, titles, (width - frame_width) / n_panels)
    caption = weights_caption(shown_tasks, shown_features)
    finish_figure(figure, height=height, caption=caption, key=_key())
    return figure


def _interval_and_mean(draws: np.ndarray) -> np.ndarray:
    """Give the lower end of the 95% interval, the mean and the upper end, (3, tasks, features)."""
    lower, upper = np.quantile(draws, [_TAIL, 1 - _TAIL], axis=0)
    return np.stack([lower, draws.mean(axis=0), upper])


def _sure_signs(
    overlay: Overlay, label: str, tasks: Shown, features: Shown, panel: np.ndarray
) -> np.ndarray:
    """Give each weight's sign where this fit is sure of it, and else zero, (tasks, features)."""
    lower, mean, upper = panel
    is_sure = (lower > 0) | (upper < 0)
    source = overlay.sources[label]
    if isinstance(source, PosteriorSource):
        cells = np.ix_(overlay.positions_in(label, tasks), overlay.positions_in(label, features))
        is_sure &= source.posterior.lfsr[cells] < _TAIL
    return np.where(is_sure, np.sign(mean), 0)


def _draw_cells(ax: Axes, panel: np.ndarray, colors: ScalarMappable) -> None:
    """Draw the three parts of every cell, with white lines between the cells."""
    _, n_tasks, n_features = panel.shape
    centres = np.indices((n_tasks, n_features)).reshape(2, -1).T  # (cells, 2)
    for corners, values in zip([_LOWER_END, _MEAN, _UPPER_END], panel, strict=True):
        parts = PolyCollection(
            list(centres[:, None] + corners),
            array=values.ravel(),
            norm=colors.norm,
            cmap=colors.cmap,
            edgecolors="face",  # which closes the seams between the parts
            linewidths=0.3,
        )
        ax.add_collection(parts)
    ax.vlines(np.arange(1, n_tasks) - 0.5, -0.5, n_features - 0.5, "white", linewidth=1.5)
    ax.hlines(np.arange(1, n_features) - 0.5, -0.5, n_tasks - 0.5, "white", linewidth=1.5)
    ax.set(xlim=(-0.5, n_tasks - 0.5), ylim=(n_features - 0.5, -0.5))


def _mark_signs(ax: Axes, signs: np.ndarray, is_dark: np.ndarray) -> None:
    """Write the signs that are not zero on their cells, so that grey print has them."""
    for marker, has_sign in [("+", signs > 0), ("_", signs < 0)]:
        color = np.where(is_dark[has_sign], "white", "black")
        tasks, features = np.nonzero(has_sign)
        ax.scatter(tasks, features, s=22, c=color, marker=marker, linewidths=0.9, zorder=3)


def _key() -> list[Any]:
    """Explain the parts of a cell, and the signs."""
    part: dict[str, Any] = {"markersize": 10, "markeredgewidth": 0, "color": "0.55"}
    upright = np.array([1, -1])  # a marker's y axis points up
    return [
        key_entry("2.5% quantile", marker=_LOWER_END * upright, **part),
        key_entry("mean", marker=_MEAN * upright, **part),
        key_entry("97.5% quantile", marker=_UPPER_END * upright, **part),
        key_entry("P(positive) > 0.975", marker="+", color="black"),
        key_entry("P(negative) > 0.975", marker="_", color="black"),
    ]
