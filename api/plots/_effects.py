"""This module draws the effect of each column of X, as a curve or as a point for each level."""

from collections.abc import Sequence

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .._labels import name_ticks, names_at, plain_label, positions_of_largest, positions_of_names
from ..inference.public import Posterior, fit_of
from ._sources import require_features
from ._style import BLUE, REFERENCE_LINE

# Unless the user names others, the picture shows this many of the leading features and tasks.
_MAX_FEATURES_WITH_EFFECTS = 6
_MAX_TASKS_WITH_EFFECTS = 4

# More names than this would overlap.
_MAX_LEVELS_NAMED = 12


def plot_effects(
    posterior: Posterior,
    *,
    features: Sequence[str] | None = None,
    tasks: Sequence[str] | None = None,
    scale: str = "link",
    figure: Figure | None = None,
) -> Figure:
    """Draw each column's effect on each task, with its 95% interval.

    Parameters
    ----------
    posterior, scale
        As for :meth:`~sbmtl.Posterior.effect`.
    features, tasks
        The names of those to draw; by default the 6 most relevant columns, in 4 tasks.
    figure
        Where to draw; by default a new one.

    Returns
    -------
    matplotlib.figure.Figure
    """
    summary = posterior.summary()
    if features is None:
        require_features(posterior)
        features = _columns_by_relevance(posterior, summary)[:_MAX_FEATURES_WITH_EFFECTS]
    # The leading tasks are those in which most selected features have their clearest effect.
    clearest_tasks = summary["task"][summary["selected"]]
    counts = clearest_tasks.value_counts().reindex(posterior.task_names).fillna(0).to_numpy()
    if tasks is None:
        shown_tasks = positions_of_largest(counts, _MAX_TASKS_WITH_EFFECTS)
    else:
        shown_tasks = positions_of_names("tasks", tasks, posterior.task_names)
    task_names = names_at(posterior.task_names, shown_tasks)

    figure = figure or plt.figure(layout="constrained")
    figure.set_size_inches(0.6 + 2.1 * len(features), 0.6 + 1.7 * len(task_names))
    axes = figure.subplots(
        len(task_names), len(features), sharex="col", sharey="row", squeeze=False
    )
    for column_of_axes, feature in zip(axes.T, features, strict=True):
        effects = posterior.effect(feature, scale=scale).set_index("task")
        for ax, task in zip(column_of_axes, task_names, strict=True):
            _draw_effect(ax, effects.loc[[task]])
            if scale == "link":
                ax.axhline(0, **REFERENCE_LINE)
            ax.set(xlabel=plain_label(feature), ylabel=plain_label(task))
            ax.label_outer()
    return figure


def _columns_by_relevance(posterior: Posterior, summary: pd.DataFrame) -> list[str]:
    """Name the columns of X, in the order in which their features first appear in the summary."""
    encoding = fit_of(posterior).preprocessing.encoding
    users = slice(encoding.n_user_features)
    column_of = dict(zip(encoding.features[users], encoding.column_of_feature[users], strict=True))
    columns = [encoding.columns[column_of[name]] for name in summary.index if name in column_of]
    return list(dict.fromkeys(columns))


def _draw_effect(ax: Axes, table: pd.DataFrame) -> None:
    """Draw a number's effect as a curve in a band, or a category's as points with error bars."""
    values = table["value"].to_numpy()
    effect = table["effect"].to_numpy()
    lower = table["lower"].to_numpy()
    upper = table["upper"].to_numpy()
    if values.dtype.kind == "f":
        ax.fill_between(values, lower, upper, color=BLUE, alpha=0.25, linewidth=0)
        ax.plot(values, effect, color=BLUE)
    else:
        ax.errorbar(range(len(values)), effect, yerr=upper - effect, fmt="o", color=BLUE)
        name_ticks(ax.xaxis, values.tolist(), max_ticks=_MAX_LEVELS_NAMED, rotation=90)
