"""The report's pictures, as data URIs. Each stays legible by showing only the leading rows."""

import base64
import io
import math
from typing import Any

import numpy as np
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text

from .. import plots
from .._labels import leading, name_ticks, plain_label
from ..inference.posterior.summaries import (
    descending_order,
    own_second_moments,
    standardized_weights,
)
from ..inference.public import Posterior, fit_of
from .scores import LEVELS, HeldOut

MOST_FEATURES, MOST_TASKS, MOST_PANELS, MOST_CURVES = 40, 30, 12, 6
_MOST_POINTS, _MOST_LINES = 1000, 5000


_MOST_LINKED_TASKS, _LEAST_LINK = 120, 0.05


def _canvas(width: float, height: float, columns: int = 1) -> tuple[Figure, Any]:
    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, figure.subplots(1, columns)


def _embed(figure: Figure) -> str:
    """A character that the font lacks is drawn as a box. The tables show such names whole."""
    known = font_manager.get_font(
        font_manager.findfont(font_manager.FontProperties())
    ).get_charmap()

    def drawable(text: Text) -> str:
        return "".join(c if ord(c) in known or c.isspace() else "□" for c in text.get_text())

    for axis in (axis for ax in figure.axes for axis in (ax.xaxis, ax.yaxis)):
        if any(drawable(label) != label.get_text() for label in axis.get_ticklabels()):
            axis.set_ticklabels(list(map(drawable, axis.get_ticklabels())))
    for text in figure.findobj(Text):
        text.set_text(drawable(text))
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110, bbox_inches="tight")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def _leading_tasks(posterior: Posterior) -> np.ndarray:
    return leading((1 - posterior.lfsr).sum(1), MOST_TASKS)


def signals(posterior: Posterior) -> str:
    figure, ax = _canvas(10, 3.8)
    plots.plot_signals(posterior, ax=ax)
    return _embed(figure)


def scales(posterior: Posterior) -> str:
    """Every group's relevance, and the posterior of the leading groups' 1/γ."""
    relevance, names = posterior.relevance, posterior.group_names
    top = descending_order(relevance)[:20]
    figure, (overview, detail) = _canvas(10, 2.6 + 0.14 * len(top), 2)
    drawn = leading(relevance, _MOST_LINES)
    overview.vlines(
        drawn, 0, np.sqrt(relevance[drawn]), linewidth=np.clip(150 / len(relevance), 0.8, 8)
    )
    overview.set(ylabel="typical standardised weight", ylim=(0, None))
    name_ticks(overview.xaxis, names, most=25, rotation=90)
    if fit_of(posterior).scales is None:
        detail.remove()
        return _embed(figure)
    n_draws = 4 * int(np.clip(2_500_000 // fit_of(posterior).weights.mean.size, 10, 100))
    draws = posterior.to_arviz(draws=n_draws)["posterior"]["scale"].data[..., top]
    low, middle, high = np.quantile(draws, [0.05, 0.5, 0.95], axis=(0, 1))
    detail.errorbar(
        middle, range(len(top)), xerr=[middle - low, high - middle], fmt="o", markersize=4
    )
    detail.set(xscale="log", xlabel="scale ∝ 1/γ, with 90% interval", ylim=(len(top) - 0.5, -0.5))
    detail.tick_params(which="minor", labelbottom=False)
    name_ticks(detail.yaxis, [names[i] for i in top])
    return _embed(figure)


def weights(posterior: Posterior) -> str:
    columns = leading(own_second_moments(fit_of(posterior)), MOST_FEATURES)
    rows, standardized = _leading_tasks(posterior), standardized_weights(fit_of(posterior))
    figure, ax = _canvas(3 + 0.19 * len(columns), 2.2 + 0.19 * len(rows))
    plots.plot_hinton(standardized[np.ix_(rows, columns)], ax=ax)
    name_ticks(ax.xaxis, np.array(posterior.feature_names)[columns].tolist(), rotation=90)
    name_ticks(ax.yaxis, np.array(posterior.task_names)[rows].tolist())
    return _embed(figure)


def curves(posterior: Posterior, features: list[str]) -> str | None:
    if not features:
        return None
    figure = Figure(layout="constrained")
    return _embed(plots.plot_effects(posterior, features=features[:MOST_CURVES], figure=figure))


def task_correlation(posterior: Posterior) -> str:
    rows = _leading_tasks(posterior)
    names, side = np.array(posterior.task_names)[rows].tolist(), 3.2 + 0.14 * len(rows)
    figure, ax = _canvas(side + 1, side)
    plots.plot_task_correlation(posterior.task_correlation[np.ix_(rows, rows)], ax=ax)
    name_ticks(ax.xaxis, names, rotation=90)
    name_ticks(ax.yaxis, names)
    return _embed(figure)


def noise_network(posterior: Posterior) -> str | None:
    """None if the tasks are too many to name, or no two are linked."""
    if (
        len(posterior.coef) > _MOST_LINKED_TASKS
        or (np.triu(posterior.network("noise").abs(), 1) < _LEAST_LINK).all()
    ):
        return None
    side = min(4.5 + 0.06 * len(posterior.coef), 9)
    figure, ax = _canvas(side, side)
    plots.plot_network(posterior, of="noise", threshold=_LEAST_LINK, ax=ax)
    return _embed(figure)


def predictions(posterior: Posterior, held_out: HeldOut) -> str:
    """A panel for each of the first outcomes. A label's values are spread out to be seen."""
    tasks = np.flatnonzero(~np.isnan(held_out.observed).all(0))[:MOST_PANELS]
    n_rows, n_columns = math.ceil(len(tasks) / 4), min(len(tasks), 4)
    figure = Figure(figsize=(2.6 * n_columns, 2.5 * n_rows), layout="constrained")
    rng, is_label = np.random.default_rng(0), fit_of(posterior).preprocessing.likelihoods.is_label
    for panel, p in enumerate(tasks):
        ax, name = figure.add_subplot(n_rows, n_columns, panel + 1), posterior.task_names[p]
        rows = np.flatnonzero(~np.isnan(held_out.observed[:, p]))
        rows = rows[:: math.ceil(len(rows) / _MOST_POINTS)]
        observed, predicted = held_out.observed[rows, p], held_out.predicted[rows, p]
        if is_label[p]:
            observed = observed + rng.uniform(-0.15, 0.15, len(rows))
            name_ticks(ax.xaxis, posterior.classes.get(name, ("no", "yes")))
        else:
            ax.axline((predicted[0], predicted[0]), slope=1, color="0.7", zorder=0)
        ax.scatter(observed, predicted, s=9, alpha=0.6, linewidths=0)
        ax.set(xlabel="observed", ylabel="probability" if is_label[p] else "predicted")
        ax.set_title(plain_label(name), fontsize=10)
    return _embed(figure)


def calibration(held_out: HeldOut) -> str:
    curves: list[Any] = []
    if held_out.coverage is not None:
        curves.append((LEVELS, held_out.coverage, "stated interval", "proportion of values inside"))
    if held_out.reliability is not None:
        curves.append(
            (*held_out.reliability.T, "predicted probability", "proportion that were positive")
        )
    figure, axes = _canvas(3.8 * len(curves), 3.5, len(curves))
    for ax, (stated, observed, xlabel, ylabel) in zip(np.atleast_1d(axes), curves, strict=True):
        ax.plot([0, 1], [0, 1], color="0.7")
        ax.plot(stated, observed, "o-")
        ax.set(xlabel=xlabel, ylabel=ylabel)
    return _embed(figure)


def bound(posterior: Posterior) -> str:
    figure, ax = _canvas(6, 3)
    plots.plot_bound(posterior, ax=ax)
    return _embed(figure)
