"""Pictures of a posterior.

The functions that take several posteriors overlay them: pass a dict of them by label.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure

from ._forest import draw_forest, mark_truth, true_group_values, true_weights
from ._labels import name_ticks, names_at, plain_label, positions_of_largest
from .inference.checks import listed
from .inference.compare import check_same_names
from .inference.posterior.credible_sets import has_signals
from .inference.posterior.fit import Signal
from .inference.posterior.schema import Variants
from .inference.posterior.summaries import method_std, user_second_moments, user_signals
from .inference.public import Posterior, fit_of

__all__ = [
    "plot_bound",
    "plot_comparison",
    "plot_effects",
    "plot_gamma",
    "plot_hinton",
    "plot_network",
    "plot_signals",
    "plot_task_correlation",
    "plot_weights",
]

type Posteriors = Posterior | Mapping[str, Posterior]

# Red is positive and blue is negative. Blue is also the colour of a picture that needs only one.
_RED = "#b2182b"
_BLUE = "#2166ac"
# A line of reference, such as zero or the diagonal, is thin and lies behind the data.
_REFERENCE_LINE: dict[str, Any] = {"color": "0.6", "linewidth": 0.8, "zorder": 0}
# Signals take each colour in turn, and then the next marker. C7 is grey, as other features are.
_SIGNAL_COLORS = [f"C{index}" for index in range(10) if index != 7]
_SIGNAL_MARKERS = "o^sD"

# Unless the user names others, a picture shows this many of the leading groups, features and tasks.
_MAX_GROUPS_IN_FOREST = 50
_MAX_FEATURES_IN_FOREST = 8
_MAX_TASKS_IN_FOREST = 5
_MAX_FEATURES_WITH_EFFECTS = 6
_MAX_TASKS_WITH_EFFECTS = 4

# More names than these would overlap.
_MAX_LEVELS_NAMED = 12
_MAX_FEATURES_NAMED = 30
_MAX_CHROMOSOMES_NAMED = 40
_MAX_SIGNALS_NAMED = 12
_MAX_TASKS_WITH_HORIZONTAL_NAMES = 16

# A sparse prior's null draws reach down through dozens of decades, so the axis of scales ends at
# this fraction of its largest value.
_MIN_RELATIVE_SCALE = 1e-10
# Standard deviations that span more decades than this are compared on log axes.
_MAX_DECADES_ON_LINEAR_AXES = 1.5
# The largest square of a Hinton diagram has just under half a cell on each side of its centre.
_MAX_HALF_SIDE = 0.48


def plot_gamma(
    posteriors: Posteriors,
    *,
    groups: Sequence[object] | None = None,
    variable: str = "scale",
    truth: Any = None,
) -> Figure:
    """Draw a forest plot of each group's γ, on a log axis.

    Parameters
    ----------
    posteriors
        A posterior, or a dict of them by label.
    groups
        The names of the groups to draw; by default the 50 most relevant.
    variable
        ``"scale"`` is the prior variance of a weight in the group, which is γ's identified inverse
        and so compares across methods. ``"gamma"`` is the raw precision.
    truth
        Values to mark, one per group. For ``"scale"`` it can be the true W, P×D, whose mean square
        on the standardised scale is then marked. An arrow stands for a value off the axis.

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
    if variable not in ("scale", "gamma"):
        raise ValueError(f'variable must be "scale" or "gamma"; got {variable!r}.')
    by_label = _by_label(posteriors)
    for label, posterior in by_label.items():
        if fit_of(posterior).scales is None:
            raise ValueError(
                f"The fit {label!r} holds no draws of γ. Use plot_signals or relevance."
            )
    first = next(iter(by_label.values()))
    shown = _positions_to_show(first.group_names, groups, first.relevance, _MAX_GROUPS_IN_FOREST)
    draws = {
        label: _draws_of(posterior, variable)[..., shown] for label, posterior in by_label.items()
    }
    if variable == "scale":
        xlabel = "scale ∝ 1/γ (large: the group matters)"
    else:
        xlabel = "γ (small: the group matters)"
    figure = draw_forest(draws, names_at(first.group_names, shown), xlabel)

    ax = figure.axes[0]
    ax.set_xscale("log")
    ax.autoscale(axis="x")
    ax.tick_params(which="minor", labelbottom=False)
    left, right = ax.get_xlim()
    if variable == "scale":
        ax.set_xlim(max(left, _MIN_RELATIVE_SCALE * right), right)
    if truth is not None:
        mark_truth(figure, true_group_values(first, truth, variable)[shown])
    return figure


def plot_weights(
    posteriors: Posteriors,
    *,
    tasks: Sequence[str] | None = None,
    features: Sequence[str] | None = None,
    truth: Any = None,
) -> Figure:
    """Draw a forest plot of W.

    Parameters
    ----------
    posteriors
        A posterior, or a dict of them by label.
    tasks, features
        The names of those to draw; by default the 8 most relevant features in 5 tasks.
    truth
        The true W, P×D, to mark. A frame is matched by its labels.

    Returns
    -------
    matplotlib.figure.Figure
    """
    by_label = _by_label(posteriors)
    first = next(iter(by_label.values()))
    mean_squares = user_second_moments(fit_of(first))
    shown_features = _positions_to_show(
        first.feature_names, features, mean_squares, _MAX_FEATURES_IN_FOREST
    )
    expected_correct_signs = (1 - first.lfsr[:, shown_features]).sum(axis=1)
    shown_tasks = _positions_to_show(
        first.task_names, tasks, expected_correct_signs, _MAX_TASKS_IN_FOREST
    )

    # The plot has a row for each pair, with the tasks of one feature together.
    feature_of_row = np.repeat(shown_features, len(shown_tasks))
    task_of_row = np.tile(shown_tasks, len(shown_features))
    row_names = [
        f"{first.feature_names[feature]} → {first.task_names[task]}"
        for feature, task in zip(feature_of_row, task_of_row, strict=True)
    ]
    draws = {
        label: _draws_of(posterior, "W")[..., task_of_row, feature_of_row]
        for label, posterior in by_label.items()
    }
    figure = draw_forest(draws, row_names, "weight")
    figure.axes[0].axvline(0, **_REFERENCE_LINE)
    if truth is not None:
        mark_truth(figure, true_weights(first, truth)[task_of_row, feature_of_row])
    return figure


def plot_effects(
    posterior: Posterior,
    *,
    features: Sequence[str] | None = None,
    tasks: Sequence[str] | None = None,
    figure: Figure | None = None,
) -> Figure:
    """Draw each column's effect on each task, with its 95% interval.

    Parameters
    ----------
    posterior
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
        features = _columns_by_relevance(posterior, summary)[:_MAX_FEATURES_WITH_EFFECTS]
    # The leading tasks are those in which most selected features have their clearest effect.
    clearest_tasks = summary["task"][summary["selected"]]
    counts = clearest_tasks.value_counts().reindex(posterior.task_names).fillna(0).to_numpy()
    shown_tasks = _positions_to_show(posterior.task_names, tasks, counts, _MAX_TASKS_WITH_EFFECTS)
    task_names = names_at(posterior.task_names, shown_tasks)

    figure = figure or plt.figure(layout="constrained")
    figure.set_size_inches(0.6 + 2.1 * len(features), 0.6 + 1.7 * len(task_names))
    axes = figure.subplots(
        len(task_names), len(features), sharex="col", sharey="row", squeeze=False
    )
    for column_of_axes, feature in zip(axes.T, features, strict=True):
        effects = posterior.effect(feature).set_index("task")
        for ax, task in zip(column_of_axes, task_names, strict=True):
            _draw_effect(ax, effects.loc[[task]])
            ax.set(xlabel=plain_label(feature), ylabel=plain_label(task))
            ax.label_outer()
    return figure


def _columns_by_relevance(posterior: Posterior, summary: pd.DataFrame) -> list[str]:
    """Name the columns of X, in the order in which their features first appear in the summary."""
    encoding = fit_of(posterior).preprocessing.encoding
    column_of_feature = dict(zip(encoding.features, encoding.column_of_feature, strict=True))
    columns = [encoding.columns[column_of_feature[feature]] for feature in summary.index]
    return list(dict.fromkeys(columns))


def _draw_effect(ax: Axes, table: pd.DataFrame) -> None:
    """Draw a number's effect as a curve in a band, or a category's as points with error bars."""
    values = table["value"].to_numpy()
    effect = table["effect"].to_numpy()
    lower = table["lower"].to_numpy()
    upper = table["upper"].to_numpy()
    if values.dtype.kind == "f":
        ax.fill_between(values, lower, upper, color=_BLUE, alpha=0.25, linewidth=0)
        ax.plot(values, effect, color=_BLUE)
    else:
        ax.errorbar(range(len(values)), effect, yerr=upper - effect, fmt="o", color=_BLUE)
        name_ticks(ax.xaxis, values.tolist(), max_ticks=_MAX_LEVELS_NAMED, rotation=90)
    ax.axhline(0, **_REFERENCE_LINE)


def plot_comparison(posterior: Posterior, reference: Posterior) -> Figure:
    """Draw the means of two posteriors' weights against each other, and their standard deviations.

    Parameters
    ----------
    posterior, reference
        As for :func:`~sbmtl.compare`. A standard deviation below the diagonal is overconfident.

    Returns
    -------
    matplotlib.figure.Figure
    """
    check_same_names(posterior, reference)
    reference_std = _std_by_method(reference)
    posterior_std = _std_by_method(posterior)
    is_uncertain = (reference_std > 0) & (posterior_std > 0)
    means = np.array([reference.coef[is_uncertain], posterior.coef[is_uncertain]])
    stds = np.array([reference_std[is_uncertain], posterior_std[is_uncertain]])

    figure, (mean_ax, std_ax) = plt.subplots(1, 2, figsize=(8, 4), layout="constrained")
    for ax, (x, y) in [(mean_ax, means), (std_ax, stds)]:
        ax.scatter(x, y, s=12, alpha=0.6, linewidths=0, color=_BLUE)
    needs_log_axes = stds.size > 0 and np.ptp(np.log10(stds)) > _MAX_DECADES_ON_LINEAR_AXES
    if needs_log_axes:
        std_ax.set(xscale="log", yscale="log")
    _draw_diagonal(mean_ax, from_zero=False)
    _draw_diagonal(std_ax, from_zero=not needs_log_axes)

    if reference.method == posterior.method:
        axis_labels = {"xlabel": "reference", "ylabel": "posterior"}
    else:
        axis_labels = {"xlabel": reference.method.upper(), "ylabel": posterior.method.upper()}
    mean_ax.set(title="mean of each weight", **axis_labels)
    std_ax.set(title="its standard deviation", **axis_labels)
    return figure


def _std_by_method(posterior: Posterior) -> np.ndarray:
    """Give the standard deviations of ``coef`` as the method found them, before any widening."""
    n_features = posterior.coef.shape[1]
    return method_std(fit_of(posterior))[:, :n_features]


def _draw_diagonal(ax: Axes, *, from_zero: bool) -> None:
    """Give both axes the same limits and scale, and draw the line of equality."""
    left, right = ax.get_xlim()
    bottom, top = ax.get_ylim()
    start = 0 if from_zero else min(left, bottom)
    limits = (start, max(right, top))
    ax.plot(limits, limits, **_REFERENCE_LINE)
    ax.set(xlim=limits, ylim=limits, aspect="equal")


def plot_hinton(
    weights: Posterior | np.ndarray, *, ax: Axes | None = None, largest: float | None = None
) -> Axes:
    """Draw a Hinton diagram, in which area is size, red is positive and blue is negative.

    Parameters
    ----------
    weights
        A posterior, for the mean of its W, or any P×D array.
    ax
        Where to draw; by default a new figure.
    largest
        The size at which a square fills its cell. Give several diagrams the same one.

    Returns
    -------
    matplotlib.axes.Axes
    """
    matrix = np.atleast_2d(weights.coef if isinstance(weights, Posterior) else weights)
    n_tasks, n_features = matrix.shape
    ax = ax or _new_axes(width=min(1.5 + 0.2 * n_features, 12), height=min(1.2 + 0.2 * n_tasks, 12))

    sizes = np.abs(matrix).ravel()
    full_size = largest or sizes.max() or 1
    half_sides = _MAX_HALF_SIDE * np.sqrt(sizes / full_size).clip(max=1)
    task_of_cell, feature_of_cell = np.indices(matrix.shape)
    centres = np.column_stack([feature_of_cell.ravel(), task_of_cell.ravel()])
    corners = np.array([[-1, -1], [-1, 1], [1, 1], [1, -1]])
    squares = centres[:, None, :] + half_sides[:, None, None] * corners  # (cells, 4, 2)
    colors = np.where(matrix.ravel() > 0, _RED, _BLUE)
    ax.add_collection(PolyCollection(list(squares), facecolors=colors, linewidths=0))
    ax.set(xlim=(-0.6, n_features - 0.4), ylim=(n_tasks - 0.4, -0.6), aspect="equal")
    if isinstance(weights, Posterior):
        name_ticks(ax.xaxis, weights.feature_names, rotation=90)
        name_ticks(ax.yaxis, weights.task_names)
    return ax


def plot_task_correlation(posterior: Posterior | np.ndarray, *, ax: Axes | None = None) -> Axes:
    """Draw the correlation between the weights of each pair of tasks.

    Parameters
    ----------
    posterior
        A posterior, or any P×P correlation matrix.
    ax
        Where to draw; by default a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    matrix = posterior.task_correlation if isinstance(posterior, Posterior) else posterior
    side = min(3.2 + 0.15 * len(matrix), 9)
    ax = ax or _new_axes(width=side + 1, height=side)
    image = ax.imshow(matrix, cmap="RdBu_r", vmin=-1, vmax=1, interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, shrink=0.8, label="correlation of weights")
    ax.locator_params(integer=True)
    if isinstance(posterior, Posterior):
        name_ticks(ax.xaxis, posterior.task_names, rotation=90)
        name_ticks(ax.yaxis, posterior.task_names)
    return ax


def plot_network(
    posterior: Posterior, *, of: str = "effects", threshold: float = 0.05, ax: Axes | None = None
) -> Axes:
    """Draw the tasks on a circle, with a line between those that are directly linked.

    A line is as wide as its partial correlation is large, red if positive and blue if negative.

    Parameters
    ----------
    posterior, of
        As for :meth:`~sbmtl.Posterior.network`.
    threshold
        Smaller partial correlations are left out.
    ax
        Where to draw; by default a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    partial_correlation = posterior.network(of).to_numpy()
    n_tasks = len(partial_correlation)
    side = min(4 + 0.06 * n_tasks, 9)
    ax = ax or _new_axes(width=side, height=side)

    # The tasks go clockwise from the top of the unit circle.
    angles = np.pi / 2 - np.linspace(0, 2 * np.pi, n_tasks, endpoint=False)
    nodes = np.column_stack([np.cos(angles), np.sin(angles)])

    linked_pairs = np.argwhere(np.triu(np.abs(partial_correlation) > threshold, k=1))
    links = partial_correlation[linked_pairs[:, 0], linked_pairs[:, 1]]
    colors = np.where(links > 0, _RED, _BLUE)
    lines = LineCollection(list(nodes[linked_pairs]), colors=colors, linewidths=7 * np.abs(links))
    ax.add_collection(lines)

    ax.scatter(nodes[:, 0], nodes[:, 1], s=50, color="white", edgecolors="black", zorder=3)
    has_radial_names = n_tasks > _MAX_TASKS_WITH_HORIZONTAL_NAMES
    for name, (x, y) in zip(posterior.task_names, nodes, strict=True):
        ax.text(
            1.1 * x,
            1.1 * y,
            plain_label(name),
            rotation=np.degrees(np.arctan(y / x)) if has_radial_names else 0,
            rotation_mode="anchor",
            horizontalalignment="left" if x > 0 else "right",
            verticalalignment="center",
            fontsize=9,
        )
    ax.set(xlim=(-1.4, 1.4), ylim=(-1.4, 1.4), aspect="equal")
    ax.set_title(f"Direct links between the tasks' {of}")
    ax.set_axis_off()
    return ax


def plot_signals(posterior: Posterior, *, coverage: float = 0.95, ax: Axes | None = None) -> Axes:
    """Draw the inclusion probabilities along the features or the genome, coloured by credible set.

    Parameters
    ----------
    posterior
        A fit by any method.
    coverage
        The least probability of a set, as for :meth:`~sbmtl.Posterior.signals`.
    ax
        Where to draw; by default a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    fit = fit_of(posterior)
    pip = posterior.pip
    names = posterior.feature_names
    ax = ax or _new_axes(width=9, height=3.4)

    is_shown = fit.preprocessing.group_of_feature[: len(pip)] >= 0  # a covariate's group is −1
    positions = np.arange(len(pip), dtype=float)
    variants = fit.schema.variants
    if variants is None:
        name_ticks(ax.xaxis, names, max_ticks=_MAX_FEATURES_NAMED, rotation=90)
    else:
        positions[: len(variants.positions)] = _lay_out_genome(ax, variants)
        is_shown &= pip > 0
    ax.scatter(positions[is_shown], pip[is_shown], s=10, color="0.65", linewidths=0)

    signals = user_signals(fit, coverage) if has_signals(fit) else []
    for number, signal in enumerate(signals):
        n_cycles, color_index = divmod(number, len(_SIGNAL_COLORS))
        ax.scatter(
            positions[signal.features],
            pip[signal.features],
            s=30,
            color=_SIGNAL_COLORS[color_index],
            marker=_SIGNAL_MARKERS[n_cycles % len(_SIGNAL_MARKERS)],
            label=f"{number}: {_signal_label(signal, names)}",
        )
    if signals:
        handles, labels = ax.get_legend_handles_labels()
        ax.legend(
            handles[:_MAX_SIGNALS_NAMED],
            labels[:_MAX_SIGNALS_NAMED],
            title="signal",
            fontsize=8,
            loc="upper left",
            bbox_to_anchor=(1, 1),
        )
    ax.set(ylabel="inclusion probability", ylim=(-0.03, 1.03))
    return ax


def _signal_label(signal: Signal, feature_names: Sequence[str]) -> str:
    """Name a signal by its likeliest feature."""
    likeliest = plain_label(feature_names[signal.features[0]])
    n_others = len(signal.features) - 1
    return f"{likeliest} and {n_others} more" if n_others else likeliest


def _lay_out_genome(ax: Axes, variants: Variants) -> np.ndarray:
    """Lay the chromosomes end to end along the x axis, and give each variant's position on it.

    The chromosomes are named, and every second one is shaded.
    """
    chromosome_of_variant, names = pd.factorize(np.array(variants.chromosomes, dtype=object))
    lengths = np.zeros(len(names))
    np.maximum.at(lengths, chromosome_of_variant, variants.positions + 1)
    starts = lengths.cumsum() - lengths
    for start, length in zip(starts[1::2], lengths[1::2], strict=True):
        ax.axvspan(start, start + length, color="0.95", zorder=0)

    stride = 1 + len(names) // _MAX_CHROMOSOMES_NAMED
    centres = starts + lengths / 2
    ax.set_xticks(centres[::stride], [plain_label(name) for name in names[::stride]], fontsize=8)
    ax.set(xlabel="chromosome", xlim=(0, lengths.sum()))
    return starts[chromosome_of_variant] + variants.positions


def plot_bound(posteriors: Posteriors, *, ax: Axes | None = None) -> Axes:
    """Draw VI's ELBO against the sweep.

    Parameters
    ----------
    posteriors
        A posterior from :func:`~sbmtl.fit_vi`, or a dict of them by label.
    ax
        Where to draw; by default a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    ax = ax or _new_axes(width=6, height=3.2)
    for label, posterior in _by_label(posteriors).items():
        sweeps = np.arange(1, len(posterior.elbo) + 1)
        ax.plot(sweeps, posterior.elbo, label=plain_label(label))
    ax.set(xlabel="sweep", ylabel="ELBO", xscale="log")
    ax.legend()
    return ax


def _new_axes(*, width: float, height: float) -> Axes:
    """Make a figure of this size in inches, and give its axes."""
    _, ax = plt.subplots(figsize=(width, height), layout="constrained")
    return ax


def _by_label(posteriors: Posteriors) -> dict[str, Posterior]:
    """Give the posteriors by their labels. A single one is labelled with its method."""
    if isinstance(posteriors, Posterior):
        return {posteriors.method: posteriors}
    return dict(posteriors)


def _draws_of(posterior: Posterior, variable: str) -> np.ndarray:
    """Give the draws of a variable, (chain, draw, ...)."""
    return posterior.to_arviz()["posterior"][variable].data


def _positions_to_show(
    names: Sequence[object], requested: Sequence[object] | None, sizes: np.ndarray, max_count: int
) -> np.ndarray:
    """Give the positions of the requested names, or by default those of the largest sizes."""
    if requested is None:
        return positions_of_largest(sizes, max_count)
    unknown = [name for name in requested if name not in names]
    if unknown:
        raise ValueError(f"{listed(unknown)} is not among {listed(names)}.")
    return np.array([names.index(name) for name in requested])
