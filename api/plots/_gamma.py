"""This module draws the forest of the groups' scales, precisions or shrinkage factors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from . import _forest
from ._overlay import Overlay, Shown
from ._style import LARGE_FONT, PAGE_WIDTH, finish_figure, fit_style, key_entry
from ._truth import true_group_values

_AXIS_LABELS = {
    "scale": "scale ∝ 1/γ (large: the group matters)",
    "gamma": "γ (small: the group matters)",
    "shrinkage": "shrinkage factor κ (0: the group is free; 1: it is switched off)",
}

# The data cannot tell a group from zero once its shrinkage factor is above this.
_UNDETECTABLE_SHRINKAGE = 0.99
_UNDETECTABLE_COLOR = "0.92"
# Nearer than this to 0 or 1, a shrinkage factor has too few digits to give its odds.
_MIN_DISTANCE_FROM_BOUNDS = 1e-9

# A null group's draws reach through dozens of decades. So a log axis ends this factor beyond the
# limit of detection, or where that is not known, once it spans this factor.
_FACTOR_BEYOND_DETECTION = 2.0
MAX_SPAN = 1e8
# It spans at least this factor, so that it has a labelled tick.
_MIN_SPAN = 10.0
# If every scale is below this, it ends at 1 rather than magnify the far tail of the prior.
_NEGLIGIBLE_SCALE = 1e-10
# Its limits are moved out by this factor, so that rounding cannot put a value beyond them.
_SLACK = 1.001

# A log axis has a margin of this share of its length at each end. A truth that is off the axis is
# marked within the margin, this share of the length from the edge.
_MARGIN = 0.045
_TRUTH_FROM_EDGE = 0.015
_OFF_AXIS_TRUTH_STYLE = _forest.TRUTH_STYLE | {"markerfacecolor": "white"}


def plot_gamma(
    posteriors: Any,
    *,
    groups: Sequence[object] | None = None,
    variable: str | None = None,
    truth: Any = None,
    top: int | None = None,
) -> Figure:
    """Draw a forest plot of the leading groups' γ, sorted so that the largest scale is on top.

    Values that the data cannot tell from a group that is switched off are shaded. The posterior
    there is only the prior's tail, so an interval that runs on through it ends in an arrowhead.

    Parameters
    ----------
    posteriors
        A posterior, an ArviZ tree or a NumPyro ``MCMC``, or a dict of them by label.
    groups
        The names of the groups to draw, in order; by default the leading groups.
    variable
        ``"scale"`` is the prior variance of a weight in the group, which is γ's identified inverse
        and so compares across methods. ``"gamma"`` is the raw precision. Both have a log axis.
        ``"shrinkage"`` is as in :func:`plot_shrinkage`. By default it is the first of these three
        that every fit has.
    truth
        Values to mark, one per group. For a posterior's scale or shrinkage it can be the true W,
        P×D, whose mean square on the standardised scale is then taken as the true scale.
    top
        How many leading groups to draw; by default 30, or as many as fit on a page.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import sbmtl
    >>> X, Y = sbmtl.datasets.simulate(60, 10, 3, 2)[:2]
    >>> priors = {"sparse": sbmtl.priors.VarianceGamma(), "Laplace": sbmtl.priors.Laplace()}
    >>> fits = {name: sbmtl.fit_ep(sbmtl.Model(prior), X, Y) for name, prior in priors.items()}
    >>> sbmtl.plots.plot_gamma(fits).savefig("gamma.png")
    """
    overlay = Overlay.of(posteriors)
    variable = overlay.group_variable(variable, ("scale", "gamma", "shrinkage"))
    n_fits = len(overlay.sources)
    count = _forest.default_rows(n_fits) if top is None else top
    rows = read_rows(overlay, variable, groups=groups, truth=truth, top=count)

    height = len(rows.groups.names) * _forest.row_height(n_fits) + _forest.X_AXIS_HEIGHT
    figure, ax = plt.subplots(figsize=(PAGE_WIDTH, height), layout="constrained")
    key = draw_rows(ax, rows)
    finish_figure(figure, height=height, caption=f"Posterior of {rows.groups.phrase()}", key=key)
    return figure


class Rows(NamedTuple):
    """These are the rows of the forest, from the top down."""

    variable: str
    groups: Shown
    quantiles: dict[str, np.ndarray]  # of each fit, (5, rows)
    detection: np.ndarray | None  # the variable's value at the limit of detection, (rows,)
    truth: np.ndarray | None  # (rows,)


def read_rows(
    overlay: Overlay,
    variable: str,
    *,
    top: int,
    groups: Sequence[object] | None = None,
    truth: Any = None,
) -> Rows:
    """Choose the groups, and summarise each fit's draws of them."""
    shown = overlay.choose("group", groups, overlay.first.group_sizes, top)
    draws = {
        label: source.group_draws(overlay.positions_in(label, shown))
        for label, source in overlay.sources.items()
    }
    first_draws = draws[overlay.first_label]
    order = np.arange(len(shown.names))
    if groups is None:
        order = _order_of_rows(first_draws[variable], variable)
    shown = shown.reordered(order)

    quantiles = {
        label: _forest.forest_quantiles(each[variable][:, order]) for label, each in draws.items()
    }
    detection = _detection_limits(first_draws, variable)
    if detection is not None:
        detection = detection[order]
    if truth is not None:
        truth = true_group_values(overlay.first, truth, variable)[shown.positions]
    return Rows(variable, shown, quantiles, detection, truth)


def draw_rows(ax: Axes, rows: Rows) -> list[Artist]:
    """Draw the forest, and give the entries of its key."""
    _forest.label_rows(ax, rows.groups.names)
    ax.set_xlabel(_AXIS_LABELS[rows.variable], fontsize=LARGE_FONT)
    key = _forest.forest_key(rows.quantiles, has_truth=rows.truth is not None)
    if rows.variable != "shrinkage":
        return key + _draw_on_log_axis(ax, rows)

    _forest.draw_intervals(ax, list(rows.quantiles.values()))
    ax.set_xlim(-0.02, 1.02)
    if rows.truth is not None:
        ax.plot(rows.truth, range(len(rows.truth)), marker="x", **_forest.TRUTH_STYLE)
    return key


def _order_of_rows(draws: np.ndarray, variable: str) -> np.ndarray:
    """Sort the groups by their medians, least shrunk first. Ties keep their order."""
    medians = _forest.forest_quantiles(draws)[_forest.MEDIAN]
    return np.argsort(-medians if variable == "scale" else medians, kind="stable")


def _detection_limits(draws: dict[str, np.ndarray], variable: str) -> np.ndarray | None:
    """Give each group's scale or γ at the limit of detection, if the draws have its shrinkage.

    Since κ = 1/(1 + c · scale), the scale is proportional to the odds (1 − κ)/κ, and γ is inversely
    proportional to them. So each draw can be moved to the odds at the limit.
    """
    if variable == "shrinkage" or "shrinkage" not in draws:
        return None
    is_usable = np.abs(draws["shrinkage"] - 0.5) < 0.5 - _MIN_DISTANCE_FROM_BOUNDS
    if not is_usable.any():
        return None
    shrinkage = np.where(is_usable, draws["shrinkage"], 0.5)
    odds_ratio = (1 / _UNDETECTABLE_SHRINKAGE - 1) / (1 / shrinkage - 1)
    at_limit = draws[variable] * (odds_ratio if variable == "scale" else 1 / odds_ratio)
    by_group = np.ma.median(np.ma.masked_where(~is_usable, at_limit), axis=0)

    # A group without usable draws takes the typical limit. But if every draw is undetectable, as
    # for a constant feature, the limit lies beyond them all.
    limits = by_group.filled(np.ma.median(by_group))
    is_never_detected = (draws["shrinkage"] > _UNDETECTABLE_SHRINKAGE).all(axis=0)
    least_shrunk = np.max if variable == "scale" else np.min
    beyond_draws = least_shrunk(np.vstack([limits, draws[variable]]), axis=0)
    return np.where(is_never_detected, beyond_draws, limits)


def as_scales(variable: str, values: np.ndarray) -> tuple[int, np.ndarray, float]:
    """Turn values into positive scales, since a log axis of γ is the mirror image of theirs.

    Give the power that converts either way, the scales, and the largest that an axis must reach.
    """
    power = 1 if variable == "scale" else -1
    scales = values.clip(1 / _forest.HUGE, _forest.HUGE) ** power
    largest = scales.max()
    return power, scales, largest if largest > _NEGLIGIBLE_SCALE else 1.0


def _log_limits(
    variable: str, values: np.ndarray, detection: np.ndarray | None
) -> tuple[float, float]:
    """Choose the range of a log axis, which holds these values as far as they are detectable."""
    power, scales, largest = as_scales(variable, values)
    if detection is None:
        smallest = max(scales.min(), largest / MAX_SPAN)
    else:
        detectable_scales = detection**power
        smallest = max(scales.min(), detectable_scales.min() / _FACTOR_BEYOND_DETECTION)
    largest = max(largest, _MIN_SPAN * smallest)
    left, right = sorted([smallest**power, largest**power])
    return left / _SLACK, right * _SLACK


def _draw_on_log_axis(ax: Axes, rows: Rows) -> list[Artist]:
    """Draw the forest of the scale or of γ, and give the entries that it adds to the key."""
    variable, _, quantiles_by_label, detection, true_values = rows
    quantiles = list(quantiles_by_label.values())
    values = np.concatenate(quantiles, axis=None)
    if true_values is not None:
        values = np.append(values, true_values[np.isfinite(true_values) & (true_values > 0)])
    left, right = _log_limits(variable, values, detection)
    margin = (right / left) ** _MARGIN
    ax.set(xscale="log", xlim=(left / margin, right * margin))
    ax.tick_params(which="minor", labelbottom=False)
    _forest.draw_intervals(ax, quantiles, (left, right))

    key: list[Artist] = []
    arrowhead = "<" if variable == "scale" else ">"
    if true_values is not None and _mark_truth(ax, true_values, left, right):
        key.append(key_entry("truth, off the axis", marker=arrowhead, **_OFF_AXIS_TRUTH_STYLE))
    if any(each.min() < left or each.max() > right for each in quantiles):
        color = fit_style(0)["color"] if len(quantiles) == 1 else "0.25"
        key.append(
            key_entry("runs off the axis", marker=arrowhead, color=color, **_forest.ARROWHEAD_STYLE)
        )
    if detection is not None:
        edge = left / margin if variable == "scale" else right * margin
        is_on_axis = detection > edge if variable == "scale" else detection < edge
        if is_on_axis.any():
            boundaries = np.arange(len(detection) + 1) - 0.5
            shading: dict[str, Any] = {"color": _UNDETECTABLE_COLOR, "linewidth": 0, "zorder": 0}
            ax.stairs(
                detection, boundaries, baseline=edge, orientation="horizontal", fill=True, **shading
            )
            key.append(Patch(label="below detection", **shading))
    return key


def _mark_truth(ax: Axes, values: np.ndarray, left: float, right: float) -> bool:
    """Mark true values by crosses, or beyond the limits by arrows. Say if there are any arrows."""
    rows = np.arange(len(values))
    is_below = values < left
    is_above = values > right
    is_within = ~is_below & ~is_above
    ax.plot(values[is_within], rows[is_within], marker="x", **_forest.TRUTH_STYLE)

    # Under this transform, x = 0 is the left edge and x = 1 is the right edge.
    style: dict[str, Any] = _OFF_AXIS_TRUTH_STYLE | {"transform": ax.get_yaxis_transform()}
    ax.plot(np.full(is_below.sum(), _TRUTH_FROM_EDGE), rows[is_below], marker="<", **style)
    ax.plot(np.full(is_above.sum(), 1 - _TRUTH_FROM_EDGE), rows[is_above], marker=">", **style)
    return not is_within.all()
