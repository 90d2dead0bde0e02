"""This module draws the shrinkage of every group, along the features or the genome.

Lengths are in inches.
"""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.optimize import isotonic_regression

from .._labels import name_ticks, names_at, plain_labels, shortened
from ..inference.checks import check_count
from ..inference.public import fit_of
from . import _forest
from ._gamma import MAX_SPAN, as_scales
from ._genome import lay_out_genome
from ._overlay import Overlay, Shown
from ._sources import PosteriorSource, Source
from ._style import (
    LARGE_FONT,
    LINE_HEIGHT,
    PAGE_WIDTH,
    SMALL_FONT,
    finish_figure,
    fit_style,
    key_entry,
    text_width,
)
from ._truth import groups_with_effects

_AXIS_LABELS = {
    "shrinkage": "mean shrinkage factor κ",
    "scale": "median scale ∝ 1/γ",
    "gamma": "median γ",
}

_PANEL_HEIGHT = 2.4
# Up to this many groups are all named on the x axis. Of more, the leading ones are named on top.
_MAX_NAMES = 40
# Names on top stand this share of the panel's height above it, and this share of its width apart.
_NAMES_ABOVE_PANEL = 0.1
_NAME_SPACING = 1 / (_MAX_NAMES + 1)

# A group is named only if it rises this share of the panel's height above the typical group.
_MIN_RISE_TO_BE_NAMED = 0.1
# With more points than this, a PDF holds them as an image, and so stays small.
_MAX_VECTOR_POINTS = 2000
# Where the groups are few, the fits stand side by side over this share of each group's place.
_SHARE_OF_PLACE = 0.6


def plot_shrinkage(
    posteriors: Any, *, variable: str | None = None, truth: Any = None, top: int = 10
) -> Figure:
    """Draw every group's shrinkage along the features or the genome, and name the leading groups.

    The shrinkage factor is κ = 1/(1 + c · scale), where c is the information in the data about one
    of the group's weights. It is 0 for a group that is free, and 1 for a group that is switched
    off. The axis has 0 on top, so that the groups that matter stand out as peaks.

    Parameters
    ----------
    posteriors
        A posterior, an ArviZ tree or a NumPyro ``MCMC``, or a dict of them by label.
    variable
        ``"shrinkage"`` draws the posterior mean of κ. ``"scale"`` and ``"gamma"`` draw the median
        on a log axis. By default it is the first of these three that every fit has.
    truth
        The true W, P×D, or a true value for each group that is zero if the group has no effect.
        The groups that have an effect are marked along the top of the panel.
    top
        The most groups to name, up to 40. Only groups that stand out are named.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import sbmtl
    >>> data = sbmtl.datasets.simulate(60, 100, 3, 2, r_squared=0.8)
    >>> posterior = sbmtl.fit_ep(sbmtl.Model(sbmtl.priors.VarianceGamma()), data.X, data.Y)
    >>> sbmtl.plots.plot_shrinkage(posterior, truth=data.coef).savefig("shrinkage.png")
    """
    check_count("top", top, minimum=0)
    if top > _MAX_NAMES:
        raise ValueError(
            f"top can be at most {_MAX_NAMES}, as more names would overlap; got {top}."
        )
    overlay = Overlay.of(posteriors)
    variable = overlay.group_variable(variable, ("shrinkage", "scale", "gamma"))
    names = list(overlay.first.names["group"])
    everything = Shown("group", np.arange(len(names)), names, len(names), were_named=False)
    values = np.array(
        [
            _typical_values(source, variable, overlay.positions_in(label, everything))
            for label, source in overlay.sources.items()
        ]
    )  # (fits, Q)
    has_effect = None if truth is None else groups_with_effects(overlay.first, truth)

    figure, ax = plt.subplots(figsize=(PAGE_WIDTH, _PANEL_HEIGHT), layout="constrained")
    ax.tick_params(labelsize=SMALL_FONT)
    values, rises = _lay_out_values(ax, variable, values)
    places = _places_on_genome(ax, overlay.first)
    names_all = places is None and len(names) <= _MAX_NAMES
    if places is None:
        places = np.arange(len(names), dtype=float)
        margin = max(0.6, 0.01 * len(names))
        ax.set_xlim(-margin, len(names) - 1 + margin)
    is_placed = ~np.isnan(places)
    caption = f"Posterior of {_phrase(everything, is_placed)}"

    if names_all:
        names_height = _name_all_groups(ax, names)
        _draw_stems(ax, values)
    else:
        if not ax.get_xlabel():
            ax.set_xlabel("position among the groups")
            ax.xaxis.set_major_formatter("{x:,.0f}")
        leading = _leading_groups(np.where(is_placed, rises, 0), top)
        _draw_points(ax, places, values, rises)
        peaks = values[rises[:, leading].argmax(axis=0), leading]
        names_height = LINE_HEIGHT + _name_peaks(
            ax, names_at(names, leading), places[leading], peaks
        )
        if len(leading):
            caption += f", with the leading {len(leading)} named"
    ax.xaxis.label.set_fontsize(LARGE_FONT)

    key = [
        key_entry(label, **_point_style(index))
        for index, label in enumerate(plain_labels(overlay.sources))
    ]
    if has_effect is not None:
        true_places = places[has_effect & is_placed]
        along_top = np.full(len(true_places), 0.97)
        transform = ax.get_xaxis_transform()
        ax.plot(true_places, along_top, marker="x", transform=transform, **_forest.TRUTH_STYLE)
        key.append(key_entry("truly has an effect", marker="x", **_forest.TRUTH_STYLE))
    finish_figure(
        figure, height=_PANEL_HEIGHT + LINE_HEIGHT + names_height, caption=caption, key=key
    )
    return figure


def _typical_values(source: Source, variable: str, groups: np.ndarray) -> np.ndarray:
    """Give the mean shrinkage of these groups, or their median scale or γ."""
    if variable == "shrinkage":
        return source.mean_shrinkage()[groups]
    return _forest.forest_quantiles(source.group_draws(groups)[variable])[_forest.MEDIAN]


def _phrase(everything: Shown, is_placed: np.ndarray) -> str:
    """Say how many of the groups are shown."""
    if is_placed.all():
        return everything.phrase()
    return f"the {is_placed.sum():,} of {everything.total:,} groups that lie on the genome"


def _lay_out_values(ax: Axes, variable: str, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Set up the y axis, with the least shrunk on top.

    Give the values brought within it, and the share of its range by which each rises above the
    median group of its fit.
    """
    label = _AXIS_LABELS[variable]
    if variable == "shrinkage":
        ax.set_yticks([0, 0.25, 0.5, 0.75, 1], ["free 0", "0.25", "0.5", "0.75", "off 1"])
        ax.set_ylim(1.04, -0.1)
        heights = 1 - values
    else:
        power, scales, largest = as_scales(variable, values)
        if scales.min() < largest / MAX_SPAN:
            label += "\n(the bottom stands for all beyond it)"
        scales = scales.clip(largest / MAX_SPAN)
        span = max(largest / scales.min(), 10)
        bottom = largest / span**1.04
        top = largest * span**0.1
        ax.set(yscale="log", ylim=(bottom**power, top**power))
        ax.tick_params(which="minor", labelleft=False)
        values = scales**power
        heights = np.log(scales) / np.log(span)
    ax.set_ylabel(label, fontsize=LARGE_FONT)
    return values, heights - np.median(heights, axis=1, keepdims=True)


def _places_on_genome(ax: Axes, source: Source) -> np.ndarray | None:
    """Lay out the genome if the fit has one, and give the place of each group's first variant.

    A group that has no variant has the place NaN.
    """
    if not isinstance(source, PosteriorSource):
        return None
    fit = fit_of(source.posterior)
    variants = fit.schema.variants
    if variants is None:
        return None
    variant_places = lay_out_genome(ax, variants)
    group_of_variant = fit.preprocessing.group_of_feature[: len(variant_places)]
    groups, first_variants = np.unique(group_of_variant, return_index=True)
    is_group = groups >= 0  # a covariate's group is −1
    places = np.full(len(source.names["group"]), np.nan)
    places[groups[is_group]] = variant_places[first_variants[is_group]]
    return places


def _point_style(index: int) -> dict[str, Any]:
    """Give a fit's marker. Only the first is filled, so that the others do not hide it."""
    style = fit_style(index) | {"linestyle": "", "markersize": 4}
    return style if index == 0 else style | {"markerfacecolor": "none", "markersize": 5}


def _name_all_groups(ax: Axes, names: Sequence[object]) -> float:
    """Name every group on the x axis, and give the height that the names take."""
    names_width = text_width(shortened(names))
    is_upright = names_width * len(names) > 0.7 * PAGE_WIDTH
    name_ticks(ax.xaxis, names, rotation=90 if is_upright else 0)
    return names_width if is_upright else LINE_HEIGHT


def _draw_stems(ax: Axes, values: np.ndarray) -> None:
    """Draw a few groups' values, (fits, Q), as points on stems, with the fits side by side."""
    n_fits, n_groups = values.shape
    bottom, _ = ax.get_ylim()
    for index, fit_values in enumerate(values):
        style = _point_style(index)
        places = np.arange(n_groups) + _SHARE_OF_PLACE * ((index + 0.5) / n_fits - 0.5)
        ax.vlines(places, bottom, fit_values, style["color"], linewidth=0.9)
        ax.plot(places, fit_values, **style)


def _draw_points(ax: Axes, places: np.ndarray, values: np.ndarray, rises: np.ndarray) -> None:
    """Draw many groups' values, (fits, Q), with smaller points for those that do not stand out."""
    for index, (fit_values, fit_rises) in enumerate(zip(values, rises, strict=True)):
        style = _point_style(index)
        stands_out = fit_rises > _MIN_RISE_TO_BE_NAMED
        small = style | {"markersize": 2, "markeredgewidth": 0.5, "zorder": 1.5}
        for is_drawn, point_style in [(~stands_out, small), (stands_out, style)]:
            rasterized = bool(is_drawn.sum() > _MAX_VECTOR_POINTS)
            ax.plot(places[is_drawn], fit_values[is_drawn], rasterized=rasterized, **point_style)


def _leading_groups(rises: np.ndarray, max_count: int) -> np.ndarray:
    """Give the groups that rise highest in any fit, of those that stand out."""
    highest_rises = rises.max(axis=0)
    leading = np.argsort(-highest_rises, kind="stable")[:max_count]
    return leading[highest_rises[leading] > _MIN_RISE_TO_BE_NAMED]


def _spread_apart(shares: np.ndarray) -> np.ndarray:
    """Move increasing places between 0 and 1 as little as will leave room for a name at each.

    Less the room of the names before it, each place must be at least that of its predecessor. So
    the least-squares answer is an isotonic regression.
    """
    room_before = _NAME_SPACING * np.arange(len(shares))
    without_room = isotonic_regression(shares - room_before).x
    return (
        without_room.clip(_NAME_SPACING / 2, 1 - _NAME_SPACING / 2 - room_before[-1]) + room_before
    )


def _name_peaks(ax: Axes, names: Sequence[object], places: np.ndarray, peaks: np.ndarray) -> float:
    """Write names above the panel, each with a line to its point, and give the height they take."""
    if not names:
        return 0.0
    order = np.argsort(places, kind="stable")
    left, right = ax.get_xlim()
    name_shares = _spread_apart((places[order] - left) / (right - left))
    labels = plain_labels(names_at(names, order))
    line = {"arrowstyle": "-", "color": "0.6", "linewidth": 0.5, "shrinkA": 1, "shrinkB": 3}
    for label, share, place, peak in zip(
        labels, name_shares, places[order], peaks[order], strict=True
    ):
        ax.annotate(
            label,
            (place, peak),
            xytext=(share, 1 + _NAMES_ABOVE_PANEL),
            textcoords="axes fraction",
            arrowprops=line | {"relpos": (0.5, 0)},
            rotation=90,
            horizontalalignment="center",
            verticalalignment="bottom",
            fontsize=SMALL_FONT,
            zorder=1,
        )
    return text_width(labels) + _NAMES_ABOVE_PANEL * _PANEL_HEIGHT
