"""This module draws the forest of the weights, with a panel for each task."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

from .._labels import shortened
from . import _forest
from ._overlay import Overlay, weights_caption
from ._style import (
    LARGE_FONT,
    PAGE_WIDTH,
    REFERENCE_LINE,
    finish_figure,
    text_width,
    title_panels,
)
from ._truth import true_weights

# Unless the user names others, this many of the leading tasks are shown.
_MAX_TASKS = 5

# A panel needs this width in inches, of which this share is not the gap beside it.
_MIN_PANEL_WIDTH = 0.85
_SHARE_OF_PANEL = 0.85
# A task's name can be longer than a label, as it is broken into lines above its panel.
_MAX_TITLE_LENGTH = 40


def plot_weights(
    posteriors: Any,
    *,
    tasks: Sequence[object] | None = None,
    features: Sequence[object] | None = None,
    truth: Any = None,
    top: int | None = None,
    standardized: bool = False,
) -> Figure:
    """Draw a forest plot of W, with a row for each leading feature and a panel for each task.

    Parameters
    ----------
    posteriors
        A posterior, an ArviZ tree or a NumPyro ``MCMC``, or a dict of them by label.
    tasks, features
        The names of those to draw, in order. By default they are the leading features, most
        relevant first, in the 5 tasks where their effects are clearest.
    truth
        The true W, P×D, to mark. A frame is matched by its labels.
    top
        How many leading features to draw; by default 30, or as many as fit on a page.
    standardized
        Whether to draw the weights of standardised data, which compare across features and tasks.
        This needs a posterior among the fits. Draws of your own program are never rescaled.

    Returns
    -------
    matplotlib.figure.Figure
    """
    overlay = Overlay.of(posteriors)
    n_fits = len(overlay.sources)
    count = _forest.default_rows(n_fits) if top is None else top
    shown_tasks, shown_features = overlay.choose_weights(tasks, features, _MAX_TASKS, count)
    units = overlay.units(shown_tasks, shown_features, standardized=standardized)
    draws = overlay.weight_draws(shown_tasks, shown_features, units)
    quantiles = [_forest.forest_quantiles(each) for each in draws.values()]  # (5, tasks, features)
    true_values = None
    if truth is not None:
        weights = true_weights(overlay.first, truth)
        true_values = weights[shown_tasks.positions][:, shown_features.positions] / units

    n_panels = len(shown_tasks.names)
    names_width = text_width(shortened(shown_features.names))
    width = max(PAGE_WIDTH, names_width + _MIN_PANEL_WIDTH * n_panels)
    figure = plt.figure(figsize=(width, 1), layout="constrained")
    axes = figure.subplots(1, n_panels, sharex=standardized, squeeze=False)[0]
    for task, ax in enumerate(axes):
        # Only the first panel has ticks for the rows, as each tick is slow to draw.
        _forest.label_rows(ax, shown_features.names, has_names=task == 0)
        _forest.draw_intervals(ax, [each[:, task] for each in quantiles])
        ax.axvline(0, **REFERENCE_LINE)
        if true_values is not None:
            rows = range(len(shown_features.names))
            ax.plot(true_values[task], rows, marker="x", **_forest.TRUTH_STYLE)
        ax.margins(x=0.08)
        ax.xaxis.set_major_formatter("{x:g}")

    panel_width = (width - names_width) / n_panels
    titles_height = title_panels(
        list(axes), shown_tasks.names, _SHARE_OF_PANEL * panel_width, _MAX_TITLE_LENGTH
    )
    rows_height = len(shown_features.names) * _forest.row_height(n_fits)
    axes[n_panels // 2].set_xlabel(
        "standardised weight" if standardized else "weight", fontsize=LARGE_FONT
    )
    finish_figure(
        figure,
        height=titles_height + rows_height + _forest.X_AXIS_HEIGHT,
        caption=weights_caption(shown_tasks, shown_features),
        key=_forest.forest_key(draws, has_truth=truth is not None),
    )
    return figure
