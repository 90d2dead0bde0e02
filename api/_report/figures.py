"""This module draws the report's pictures, each as a PNG in a data URI.

A picture stays legible, however large the fit, by showing only the leading features and tasks.
Sizes are in inches.
"""

import base64
import io
import math
from typing import Any, NamedTuple

import numpy as np
from matplotlib import font_manager, rc_context
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.text import Text

from .. import plots
from .._labels import name_ticks, names_at, plain_label, positions_of_largest
from ..inference.posterior.summaries import (
    standardized_weights,
    user_second_moments,
)
from ..inference.public import Posterior, fit_of
from ..plots._gamma import draw_rows, read_rows
from ..plots._overlay import Overlay
from .scores import INTERVAL_LEVELS, HeldOutScores

# The names on a picture's axes stay legible up to these numbers. The page quotes the first three.
MAX_FEATURES = 40
MAX_TASKS = 30
MAX_PREDICTION_PANELS = 12
_MAX_CURVES = 6
_MAX_GROUPS_WITH_INTERVALS = 20
_MAX_GROUPS_NAMED = 25
_MAX_TASKS_IN_NETWORK = 120
_PANELS_PER_ROW = 4

# More marks than these would only cover each other.
_MAX_POINTS_PER_PANEL = 1000
_MAX_RELEVANCE_LINES = 5000

# The network leaves out weaker links than this.
_MIN_PARTIAL_CORRELATION = 0.05
# Observed labels are spread out by up to this much, so that their points can be told apart.
_LABEL_JITTER = 0.15

_DOTS_PER_INCH = 110
_MARGIN = 0.1
_DIAGONAL_COLOR = "0.7"


def draw_signals(posterior: Posterior) -> str:
    """Draw the inclusion probabilities, coloured by signal."""
    figure, ax = _new_figure(width=10, height=3.8)
    plots.plot_signals(posterior, ax=ax)
    return _to_data_uri(figure)


def draw_scales(posterior: Posterior) -> str:
    """Draw every group's relevance, and the posterior of the leading groups' scales, 1/γ."""
    relevance = posterior.relevance
    n_rows = min(len(relevance), _MAX_GROUPS_WITH_INTERVALS)
    figure, (relevance_ax, intervals_ax) = _new_figure(
        width=10, height=2.6 + 0.14 * n_rows, n_panels=2
    )

    shown = positions_of_largest(relevance, _MAX_RELEVANCE_LINES)
    linewidth = np.clip(150 / len(relevance), 0.8, 8)
    relevance_ax.vlines(shown, 0, np.sqrt(relevance[shown]), linewidth=linewidth)
    relevance_ax.set(ylabel="typical standardised weight", ylim=(0, None))
    name_ticks(relevance_ax.xaxis, posterior.group_names, max_ticks=_MAX_GROUPS_NAMED, rotation=90)

    if fit_of(posterior).scales is None:
        intervals_ax.remove()
    else:
        rows = read_rows(Overlay.of(posterior), "scale", top=n_rows)
        key = draw_rows(intervals_ax, rows)
        intervals_ax.legend(handles=key, loc="upper left", bbox_to_anchor=(1, 1), fontsize=8)
    return _to_data_uri(figure)


def draw_weights(posterior: Posterior) -> str:
    """Draw a Hinton diagram of the standardised weights."""
    fit = fit_of(posterior)
    features = positions_of_largest(user_second_moments(fit), MAX_FEATURES)
    tasks = _tasks_with_clearest_effects(posterior)
    figure, ax = _new_figure(width=3 + 0.19 * len(features), height=2.2 + 0.19 * len(tasks))
    plots.plot_hinton(standardized_weights(fit)[np.ix_(tasks, features)], ax=ax)
    name_ticks(ax.xaxis, names_at(posterior.feature_names, features), rotation=90)
    name_ticks(ax.yaxis, names_at(posterior.task_names, tasks))
    return _to_data_uri(figure)


def draw_curves(posterior: Posterior, curved_features: list[str]) -> str:
    """Draw the effects of the first of the curved features."""
    figure = Figure(layout="constrained")
    plots.plot_effects(posterior, features=curved_features[:_MAX_CURVES], figure=figure)
    return _to_data_uri(figure)


def draw_task_correlation(posterior: Posterior) -> str:
    """Draw the correlation between the tasks' weights."""
    tasks = _tasks_with_clearest_effects(posterior)
    names = names_at(posterior.task_names, tasks)
    side = 3.2 + 0.14 * len(tasks)
    figure, ax = _new_figure(width=side + 1, height=side)
    plots.plot_task_correlation(posterior.task_correlation[np.ix_(tasks, tasks)], ax=ax)
    name_ticks(ax.xaxis, names, rotation=90)
    name_ticks(ax.yaxis, names)
    return _to_data_uri(figure)


def draw_noise_network(posterior: Posterior) -> str | None:
    """Draw the links between the tasks' noise, unless there are too many tasks, or no links."""
    n_tasks = len(posterior.coef)
    if n_tasks > _MAX_TASKS_IN_NETWORK:
        return None
    link_strengths = np.triu(posterior.network("noise").abs(), k=1)
    if (link_strengths < _MIN_PARTIAL_CORRELATION).all():
        return None
    side = min(4.5 + 0.06 * n_tasks, 9)
    figure, ax = _new_figure(width=side, height=side)
    plots.plot_network(posterior, of="noise", threshold=_MIN_PARTIAL_CORRELATION, ax=ax)
    return _to_data_uri(figure)


def draw_predictions(posterior: Posterior, held_out: HeldOutScores) -> str:
    """Draw the predicted values against the observed, in a panel for each of the first tasks."""
    is_observed = ~np.isnan(held_out.observed)
    tasks = np.flatnonzero(is_observed.any(axis=0))[:MAX_PREDICTION_PANELS]
    n_panel_rows = math.ceil(len(tasks) / _PANELS_PER_ROW)
    n_panel_columns = min(len(tasks), _PANELS_PER_ROW)
    figure = Figure(figsize=(2.6 * n_panel_columns, 2.5 * n_panel_rows), layout="constrained")

    rng = np.random.default_rng(0)
    is_label = fit_of(posterior).preprocessing.likelihoods.is_label
    for panel, task in enumerate(tasks, start=1):
        ax = figure.add_subplot(n_panel_rows, n_panel_columns, panel)
        task_name = posterior.task_names[task]
        observed_rows = np.flatnonzero(is_observed[:, task])
        stride = math.ceil(len(observed_rows) / _MAX_POINTS_PER_PANEL)
        rows = observed_rows[::stride]
        observed = held_out.observed[rows, task]
        predicted = held_out.predicted[rows, task]

        if is_label[task]:
            observed = observed + rng.uniform(-_LABEL_JITTER, _LABEL_JITTER, len(rows))
            name_ticks(ax.xaxis, posterior.classes.get(task_name, ("no", "yes")))
        else:
            ax.axline((predicted[0], predicted[0]), slope=1, color=_DIAGONAL_COLOR, zorder=0)
        ax.scatter(observed, predicted, s=9, alpha=0.6, linewidths=0)
        ax.set(xlabel="observed", ylabel="probability" if is_label[task] else "predicted")
        ax.set_title(plain_label(task_name), fontsize=10)
    return _to_data_uri(figure)


class _CalibrationCurve(NamedTuple):
    stated: np.ndarray
    observed: np.ndarray
    xlabel: str
    ylabel: str


def draw_calibration(held_out: HeldOutScores) -> str | None:
    """Draw the observed frequencies against the stated ones, for intervals and for labels."""
    curves = []
    if held_out.coverage is not None:
        curves.append(
            _CalibrationCurve(
                stated=INTERVAL_LEVELS,
                observed=held_out.coverage,
                xlabel="stated interval",
                ylabel="proportion of values inside",
            )
        )
    if held_out.reliability is not None:
        curves.append(
            _CalibrationCurve(
                stated=held_out.reliability[:, 0],
                observed=held_out.reliability[:, 1],
                xlabel="predicted probability",
                ylabel="proportion that were positive",
            )
        )
    if not curves:
        return None
    figure, axes = _new_figure(width=3.8 * len(curves), height=3.5, n_panels=len(curves))
    for ax, curve in zip(np.atleast_1d(axes), curves, strict=True):
        ax.plot([0, 1], [0, 1], color=_DIAGONAL_COLOR)
        ax.plot(curve.stated, curve.observed, "o-")
        ax.set(xlabel=curve.xlabel, ylabel=curve.ylabel)
    return _to_data_uri(figure)


def draw_elbo(posterior: Posterior) -> str:
    """Draw VI's ELBO against the sweep."""
    figure, ax = _new_figure(width=6, height=3)
    plots.plot_bound(posterior, ax=ax)
    return _to_data_uri(figure)


def _tasks_with_clearest_effects(posterior: Posterior) -> np.ndarray:
    expected_correct_signs = (1 - posterior.lfsr).sum(axis=1)
    return positions_of_largest(expected_correct_signs, MAX_TASKS)


def _new_figure(*, width: float, height: float, n_panels: int = 1) -> tuple[Figure, Any]:
    """Make a figure with a row of panels. It is unknown to pyplot, so it need not be closed."""
    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, figure.subplots(1, n_panels)


def _to_data_uri(figure: Figure) -> str:
    """Encode a figure so that the page can hold it."""
    _replace_missing_glyphs(figure)
    # Left to itself, ``savefig`` would lay the figure out again, and draw it twice.
    FigureCanvasAgg(figure)
    figure.set_dpi(_DOTS_PER_INCH)
    ConstrainedLayoutEngine().execute(figure)
    with rc_context({"figure.autolayout": False, "figure.constrained_layout.use": False}):
        figure.set_layout_engine(None)
    buffer = io.BytesIO()
    bounds = figure.get_tightbbox().padded(_MARGIN)
    figure.savefig(buffer, format="png", dpi=_DOTS_PER_INCH, bbox_inches=bounds)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def _replace_missing_glyphs(figure: Figure) -> None:
    """Put a box for each character that the font lacks. The tables show such names whole."""
    font_path = font_manager.findfont(font_manager.FontProperties())
    known_code_points = font_manager.get_font(font_path).get_charmap()

    def drawable(text: Text) -> str:
        return "".join(
            character if ord(character) in known_code_points or character.isspace() else "□"
            for character in text.get_text()
        )

    # An axis writes its tick labels anew whenever it is drawn, so they must be set through it.
    for ax in figure.axes:
        for axis in (ax.xaxis, ax.yaxis):
            labels = axis.get_ticklabels()
            if any(drawable(label) != label.get_text() for label in labels):
                axis.set_ticklabels([drawable(label) for label in labels])
    for text in figure.findobj(Text):
        text.set_text(drawable(text))
