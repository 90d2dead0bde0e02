"""This module draws forest plots of posterior draws, and marks true values on them.

A forest plot has a row for each quantity, with the median and intervals of each posterior.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure

from ._labels import plain_label
from .inference.public import Posterior, fit_of
from .models._structure import has_labels, in_order

# The intervals of several posteriors are spread over this share of the height of their row.
_SHARE_OF_ROW = 0.6


def draw_forest(
    draws_by_label: Mapping[str, np.ndarray], row_names: Sequence[object], xlabel: str
) -> Figure:
    """Draw medians with 50% and 95% credible intervals, from (chain, draw, row) arrays."""
    n_rows = len(row_names)
    n_posteriors = len(draws_by_label)
    height = 1.3 + n_rows * (0.11 + 0.08 * n_posteriors)
    figure, ax = plt.subplots(figsize=(7, height), layout="constrained")

    legend_handles = []
    for index, draws in enumerate(draws_by_label.values()):
        offset = _SHARE_OF_ROW * ((index + 0.5) / n_posteriors - 0.5)
        heights = np.arange(n_rows) + offset
        color = f"C{index}"
        lower_95, lower_50, median, upper_50, upper_95 = np.quantile(
            draws, [0.025, 0.25, 0.5, 0.75, 0.975], axis=(0, 1)
        )
        ax.hlines(heights, lower_95, upper_95, color, linewidth=1)
        thick_lines = ax.hlines(heights, lower_50, upper_50, color, linewidth=3)
        ax.plot(median, heights, "o", color=color, markerfacecolor="white", markersize=4)
        legend_handles.append(thick_lines)

    ax.set_yticks(range(n_rows), [plain_label(name) for name in row_names], fontsize=8)
    ax.set(xlabel=xlabel, ylim=(n_rows - 0.5, -0.5))
    if n_posteriors > 1:
        labels = [plain_label(label) for label in draws_by_label]
        figure.legend(legend_handles, labels, loc="outside upper right", ncols=n_posteriors)
    return figure


def mark_truth(figure: Figure, values: np.ndarray) -> None:
    """Mark each row's true value with a cross, or with an arrow at the edge if it is off the axis.

    An infinite value is off any axis. A value to the left of a log axis is off it too, since the
    axis cannot be stretched to zero.
    """
    ax = figure.axes[0]
    heights = np.array(ax.get_yticks())
    left, right = ax.get_xlim()
    is_log_axis = ax.get_xscale() == "log"
    is_below = (values < left) & is_log_axis
    is_above = np.isinf(values) & ~is_below
    is_on_axis = ~is_below & ~is_above

    style: dict[str, Any] = {"color": "black", "linestyle": "", "zorder": 5}
    ax.plot(values[is_on_axis], heights[is_on_axis], marker="x", label="truth", **style)
    # Under this transform, x = 0 is the left edge and x = 1 is the right edge.
    transform = ax.get_yaxis_transform()
    at_edge: dict[str, Any] = {
        **style,
        "transform": transform,
        "clip_on": False,
        "in_layout": False,
    }
    ax.plot(np.zeros(is_below.sum()), heights[is_below], marker="<", **at_edge)
    ax.plot(np.ones(is_above.sum()), heights[is_above], marker=">", **at_edge)
    if is_log_axis:
        largest_value = values[is_on_axis].max(initial=0)
        ax.set_xlim(left, max(right, 2 * largest_value))
    figure.legend(*ax.get_legend_handles_labels(), loc="outside upper left")


def true_weights(posterior: Posterior, truth: Any) -> np.ndarray:
    """Read the user's true W as a P×D array. A frame is matched by its labels."""
    if has_labels(truth) and truth.ndim == 2:
        truth = truth.rename(index=str, columns=str)
        truth = truth.loc[posterior.task_names, posterior.feature_names]
    weights = np.atleast_2d(np.asarray(truth, dtype=float))
    if weights.shape != posterior.coef.shape:
        raise ValueError(f"truth must be the {posterior.coef.shape} weights; got {weights.shape}.")
    return weights


def true_group_values(posterior: Posterior, truth: Any, variable: str) -> np.ndarray:
    """Give the true ``variable`` of each group, as the user gave it or from the true W."""
    has_terms = bool(fit_of(posterior).preprocessing.encoding.terms)
    if np.ndim(truth) == 2 and variable == "scale" and not has_terms:
        return _scales_of_weights(posterior, true_weights(posterior, truth))

    group_names = [str(name) for name in posterior.group_names]
    if has_labels(truth):
        truth = in_order("truth", truth, group_names, "the groups")
    if np.shape(truth) != (len(group_names),):
        raise ValueError(f"truth must have one value for each of {len(group_names)} groups.")
    return np.asarray(truth, dtype=float)


def _scales_of_weights(posterior: Posterior, weights: np.ndarray) -> np.ndarray:
    """Give each group's mean square standardised weight, over its features and the fitted tasks."""
    preprocessing = fit_of(posterior).preprocessing
    fitted_tasks = preprocessing.fitted
    n_features = len(preprocessing.x_mean)

    # A standardised weight of 1 has this size in the user's units, or zero for a constant feature.
    unit = preprocessing.user_scale(np.ones((len(fitted_tasks), n_features)))
    standardized = weights / np.where(unit > 0, unit, np.inf)
    mean_squares = (standardized[fitted_tasks] ** 2).mean(axis=0)

    # Covariates have the group −1, so they fall into the first bin, which is dropped.
    bins = preprocessing.group_of_feature + 1
    return np.bincount(bins, weights=mean_squares)[1:] / np.bincount(bins)[1:]
