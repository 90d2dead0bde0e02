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

from ._labels import leading, name_ticks, plain_label
from .inference.checks import listed
from .inference.compare import check_same_names
from .inference.posterior.credible_sets import has_signals
from .inference.posterior.fit import Variants
from .inference.posterior.summaries import method_std, own_second_moments, own_signals
from .inference.public import Posterior, fit_of
from .models._structure import has_labels, in_order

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

_POSITIVE, _NEGATIVE = "#b2182b", "#2166ac"
_SET_COLORS, _MOST_SETS_NAMED = [f"C{i}" for i in range(10) if i != 7], 12  # C7 is grey


def _labelled(posteriors: Posteriors) -> dict[str, Posterior]:
    return (
        {posteriors.method: posteriors} if isinstance(posteriors, Posterior) else dict(posteriors)
    )


def _positions(
    names: Sequence[object], wanted: Sequence[object] | None, sizes: np.ndarray, most: int
) -> np.ndarray:
    """Where the wanted names are; by default the largest few, in their own order."""
    if wanted is None:
        return leading(sizes, most)
    if unknown := [name for name in wanted if name not in names]:
        raise ValueError(f"{listed(unknown)} is not among {listed(names)}.")
    return np.array([names.index(name) for name in wanted])


def _true_weights(posterior: Posterior, truth: Any) -> np.ndarray:
    if has_labels(truth) and truth.ndim == 2:
        truth = truth.rename(index=str, columns=str)
        truth = truth.loc[posterior.task_names, posterior.feature_names]
    weights = np.atleast_2d(np.asarray(truth, dtype=float))
    if weights.shape != posterior.coef.shape:
        raise ValueError(f"truth must be the {posterior.coef.shape} weights; got {weights.shape}.")
    return weights


def _true_values(posterior: Posterior, truth: Any, variable: str) -> np.ndarray:
    """One per group, as given or from the true W."""
    if (
        np.ndim(truth) == 2
        and variable == "scale"
        and not fit_of(posterior).preprocessing.encoding.terms
    ):
        record = fit_of(posterior).preprocessing
        unit = record.user_scale(np.ones((len(record.fitted), len(record.x_mean))))
        squares = (_true_weights(posterior, truth) / np.where(unit > 0, unit, np.inf)) ** 2
        group = record.group_of_feature + 1
        return np.bincount(group, squares[record.fitted].mean(0))[1:] / np.bincount(group)[1:]
    if has_labels(truth):
        truth = in_order("truth", truth, list(map(str, posterior.group_names)), "the groups")
    if np.shape(truth) != (n_groups := len(posterior.group_names),):
        raise ValueError(f"truth must have one value for each of {n_groups} groups.")
    return np.asarray(truth, dtype=float)


def _mark_truth(figure: Figure, values: np.ndarray) -> None:
    """A value that a log axis cannot show gets an arrow at that edge."""
    ax = figure.axes[0]
    rows, (left, right) = np.array(ax.get_yticks()), ax.get_xlim()
    is_below = (values < left) & (ax.get_xscale() == "log")
    is_above = np.isinf(values) & ~is_below
    inside = ~is_below & ~is_above
    style: dict[str, Any] = {"color": "black", "linestyle": "", "zorder": 5}
    ax.plot(values[inside], rows[inside], marker="x", label="truth", **style)
    at_edge = {"transform": ax.get_yaxis_transform(), "clip_on": False, "in_layout": False, **style}
    ax.plot(np.zeros(is_below.sum()), rows[is_below], marker="<", **at_edge)
    ax.plot(np.ones(is_above.sum()), rows[is_above], marker=">", **at_edge)
    if ax.get_xscale() == "log":
        ax.set_xlim(left, max(right, 2 * values[inside].max(initial=0)))
    figure.legend(*ax.get_legend_handles_labels(), loc="outside upper left")


def _forest(draws: dict[str, np.ndarray], names: Sequence[object], axis_label: str) -> Figure:
    """Medians with 50% and 95% credible intervals, of (chain, draw, row) arrays."""
    height = 1.3 + len(names) * (0.11 + 0.08 * len(draws))
    figure, ax = plt.subplots(figsize=(7, height), layout="constrained")
    handles = []
    for i, values in enumerate(draws.values()):
        rows, color = np.arange(len(names)) + 0.6 * ((i + 0.5) / len(draws) - 0.5), f"C{i}"
        ends = np.quantile(values, [0.025, 0.25, 0.5, 0.75, 0.975], axis=(0, 1))
        ax.hlines(rows, ends[0], ends[4], color, linewidth=1)
        handles.append(ax.hlines(rows, ends[1], ends[3], color, linewidth=3))
        ax.plot(ends[2], rows, "o", color=color, markerfacecolor="white", markersize=4)
    ax.set_yticks(range(len(names)), list(map(plain_label, names)), fontsize=8)
    ax.set(xlabel=axis_label, ylim=(len(names) - 0.5, -0.5))
    if len(draws) > 1:
        figure.legend(handles, map(plain_label, draws), loc="outside upper right", ncols=len(draws))
    return figure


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
        One, or a dict of them by label.
    groups
        The names of those to draw; by default the 50 most relevant.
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
    fits = _labelled(posteriors)
    first = next(iter(fits.values()))
    if bare := [label for label, fit in fits.items() if fit_of(fit).scales is None]:
        raise ValueError(f"The fit {bare[0]!r} holds no draws of γ. Use plot_signals or relevance.")
    shown = _positions(first.group_names, groups, first.relevance, 50)
    draws = {
        label: fit.to_arviz()["posterior"][variable].data[..., shown] for label, fit in fits.items()
    }
    meaning = (
        "scale ∝ 1/γ (large: the group matters)"
        if variable == "scale"
        else "γ (small: the group matters)"
    )
    figure = _forest(draws, [first.group_names[i] for i in shown], meaning)
    figure.axes[0].set_xscale("log")
    figure.axes[0].autoscale(axis="x")
    figure.axes[0].tick_params(which="minor", labelbottom=False)
    left, right = figure.axes[0].get_xlim()
    if variable == "scale":  # a sparse prior's null draws reach down through dozens of decades
        figure.axes[0].set_xlim(max(left, 1e-10 * right), right)
    if truth is not None:
        _mark_truth(figure, _true_values(first, truth, variable)[shown])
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
        One, or a dict of them by label.
    tasks, features
        The names of those to draw; by default the 8 most relevant features in 5 tasks.
    truth
        The true W, P×D, to mark. A frame is matched by its labels.

    Returns
    -------
    matplotlib.figure.Figure
    """
    fits = _labelled(posteriors)
    first = next(iter(fits.values()))
    columns = _positions(first.feature_names, features, own_second_moments(fit_of(first)), 8)
    rows = _positions(first.task_names, tasks, (1 - first.lfsr[:, columns]).sum(1), 5)
    feature, task = (index.ravel() for index in np.meshgrid(columns, rows, indexing="ij"))
    draws = {
        label: fit.to_arviz()["posterior"]["W"].data[..., task, feature]
        for label, fit in fits.items()
    }
    names = [
        f"{first.feature_names[j]} → {first.task_names[p]}"
        for j, p in zip(feature, task, strict=True)
    ]
    figure = _forest(draws, names, "weight")
    figure.axes[0].axvline(0, color="0.6", linewidth=0.8, zorder=0)
    if truth is not None:
        _mark_truth(figure, _true_weights(first, truth)[task, feature])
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
    encoding, table = fit_of(posterior).preprocessing.encoding, posterior.summary()
    column_of = dict(zip(encoding.features, encoding.column_of_feature, strict=True))
    ranked = list(dict.fromkeys(encoding.columns[column_of[name]] for name in table.index))
    features = ranked[:6] if features is None else features
    counts = table["task"][table["selected"]].value_counts().reindex(posterior.task_names)
    shown = _positions(posterior.task_names, tasks, counts.fillna(0).to_numpy(), 4)
    figure = figure or plt.figure(layout="constrained")
    figure.set_size_inches(0.6 + 2.1 * len(features), 0.6 + 1.7 * len(shown))
    axes = figure.subplots(len(shown), len(features), sharex="col", sharey="row", squeeze=False)
    for column, feature in zip(axes.T, features, strict=True):
        by_task = posterior.effect(feature).set_index("task")
        for ax, task in zip(column, (posterior.task_names[p] for p in shown), strict=True):
            x, effect, lower, upper = (own.to_numpy() for _, own in by_task.loc[[task]].items())
            if x.dtype.kind == "f":
                ax.fill_between(x, lower, upper, color=_NEGATIVE, alpha=0.25, linewidth=0)
                ax.plot(x, effect, color=_NEGATIVE)
            else:
                ax.errorbar(range(len(x)), effect, upper - effect, fmt="o", color=_NEGATIVE)
                name_ticks(ax.xaxis, x.tolist(), most=12, rotation=90)
            ax.axhline(0, color="0.6", linewidth=0.8, zorder=0)
            ax.set(xlabel=plain_label(feature), ylabel=plain_label(task))
            ax.label_outer()
    return figure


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
    names = [fit.method.upper() for fit in (reference, posterior)]
    names = names if names[0] != names[1] else ["reference", "posterior"]
    figure, axes = plt.subplots(1, 2, figsize=(8, 4), layout="constrained")
    stds = [method_std(fit_of(fit))[:, : fit.coef.shape[1]] for fit in (reference, posterior)]
    varies = (stds[0] > 0) & (stds[1] > 0)
    pairs = {"coef": [reference.coef, posterior.coef], "coef_std": stds}
    for ax, (attribute, pair) in zip(axes, pairs.items(), strict=True):
        x, y = (values[varies] for values in pair)
        ax.scatter(x, y, s=12, alpha=0.6, linewidths=0, color=_NEGATIVE)
        if attribute == "coef_std" and len(x) and np.ptp(np.log10([x, y])) > 1.5:
            ax.set(xscale="log", yscale="log")
        ends = [min(ax.get_xlim()[0], ax.get_ylim()[0]), max(ax.get_xlim()[1], ax.get_ylim()[1])]
        if attribute == "coef_std" and ax.get_xscale() == "linear":
            ends[0] = 0
        ax.plot(ends, ends, color="0.6", linewidth=0.8, zorder=0)
        title = "mean of each weight" if attribute == "coef" else "its standard deviation"
        ax.set(xlabel=names[0], ylabel=names[1], xlim=ends, ylim=ends, title=title, aspect="equal")
    return figure


def _axes(ax: Axes | None, width: float, height: float) -> Axes:
    return ax or plt.subplots(figsize=(width, height), layout="constrained")[1]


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
    ax = _axes(ax, min(1.5 + 0.2 * n_features, 12), min(1.2 + 0.2 * n_tasks, 12))
    half = np.sqrt(np.abs(matrix) / (largest or np.abs(matrix).max() or 1)).clip(max=1) * 0.48
    centres = np.indices(matrix.shape)[::-1].reshape(2, -1).T
    corners = np.array([[-1, -1], [-1, 1], [1, 1], [1, -1]])
    squares = centres[:, None] + half.reshape(-1, 1, 1) * corners
    colors = np.where(matrix.ravel() > 0, _POSITIVE, _NEGATIVE)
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
    ax = _axes(ax, side + 1, side)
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
    partial = posterior.network(of).to_numpy()
    side = min(4 + 0.06 * len(partial), 9)
    ax = _axes(ax, side, side)
    angles = np.pi / 2 - np.linspace(0, 2 * np.pi, len(partial), endpoint=False)
    places = np.column_stack([np.cos(angles), np.sin(angles)])
    pairs = np.argwhere(np.triu(np.abs(partial) > threshold, 1))
    links = partial[*pairs.T]
    colors = np.where(links > 0, _POSITIVE, _NEGATIVE)
    ax.add_collection(
        LineCollection(list(places[pairs]), colors=colors, linewidths=7 * np.abs(links))
    )
    ax.scatter(places[:, 0], places[:, 1], s=50, color="white", edgecolors="black", zorder=3)
    for name, (x, y) in zip(posterior.task_names, places, strict=True):
        turn = np.degrees(np.arctan(y / x)) if len(partial) > 16 else 0
        style: dict[str, Any] = {"ha": "left" if x > 0 else "right", "va": "center", "fontsize": 9}
        ax.text(1.1 * x, 1.1 * y, plain_label(name), rotation=turn, rotation_mode="anchor", **style)
    ax.set(
        xlim=(-1.4, 1.4),
        ylim=(-1.4, 1.4),
        aspect="equal",
        title=f"Direct links between the tasks' {of}",
    )
    ax.set_axis_off()
    return ax


def _along_the_genome(ax: Axes, variants: Variants) -> np.ndarray:
    """Each variant's place, with the chromosomes end to end, named, and every other one shaded."""
    codes, names = pd.factorize(np.array(variants.chromosomes, object))
    lengths = np.zeros(len(names))
    np.maximum.at(lengths, codes, variants.positions + 1)
    starts = lengths.cumsum() - lengths
    for start, length in zip(starts[1::2], lengths[1::2], strict=True):
        ax.axvspan(start, start + length, color="0.95", zorder=0)
    step = 1 + len(names) // 40
    ax.set_xticks((starts + lengths / 2)[::step], list(map(plain_label, names[::step])), fontsize=8)
    ax.set(xlabel="chromosome", xlim=(0, lengths.sum()))
    return starts[codes] + variants.positions


def plot_signals(posterior: Posterior, *, coverage: float = 0.95, ax: Axes | None = None) -> Axes:
    """Draw the inclusion probabilities along the features or the genome, coloured by credible set.

    Parameters
    ----------
    posterior
        From any method.
    coverage
        That of :meth:`~sbmtl.Posterior.signals`.
    ax
        Where to draw; by default a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    fit, pip, names = fit_of(posterior), posterior.pip, posterior.feature_names
    ax = _axes(ax, 9, 3.4)
    shrunk = np.flatnonzero(fit.preprocessing.group_of_feature[: len(pip)] >= 0)
    places = np.arange(len(pip), dtype=float)
    if (variants := fit.schema.variants) is not None:
        places[: len(variants.positions)] = _along_the_genome(ax, variants)
        shrunk = shrunk[pip[shrunk] > 0]
    else:
        name_ticks(ax.xaxis, names, most=30, rotation=90)
    ax.scatter(places[shrunk], pip[shrunk], s=10, color="0.65", linewidths=0)
    signals = own_signals(fit, coverage) if has_signals(fit) else []
    for number, (features, *_) in enumerate(signals):
        more = f" and {len(features) - 1} more" if len(features) > 1 else ""
        ax.scatter(
            places[features],
            pip[features],
            s=30,
            color=_SET_COLORS[number % len(_SET_COLORS)],
            marker="o^sD"[number // len(_SET_COLORS) % 4],
            label=f"{number}: {plain_label(names[features[0]])}{more}",
        )
    if signals:
        shown = (part[:_MOST_SETS_NAMED] for part in ax.get_legend_handles_labels())
        ax.legend(*shown, title="signal", fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
    ax.set(ylabel="inclusion probability", ylim=(-0.03, 1.03))
    return ax


def plot_bound(posteriors: Posteriors, *, ax: Axes | None = None) -> Axes:
    """Draw VI's ELBO against the sweep.

    Parameters
    ----------
    posteriors
        One from :func:`~sbmtl.fit_vi`, or a dict of them by label.
    ax
        Where to draw; by default a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    ax = _axes(ax, 6, 3.2)
    for label, fit in _labelled(posteriors).items():
        ax.plot(np.arange(1, len(fit.elbo) + 1), fit.elbo, label=plain_label(label))
    ax.set(xlabel="sweep", ylabel="ELBO", xscale="log")
    ax.legend()
    return ax
