"""Pictures of a posterior.

The functions that take several posteriors overlay them: pass a dict of them by label.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from sbmtl.inference._data.encoding import listed
from sbmtl.inference._posterior import Posterior

__all__ = ["plot_bound", "plot_gamma", "plot_hinton", "plot_task_correlation", "plot_weights"]

type Posteriors = Posterior | Mapping[str, Posterior]

_POSITIVE, _NEGATIVE = "#b2182b", "#2166ac"
_MOST_TICKS = 60
_LONGEST_LABEL = 28


def _label(name: Any) -> str:
    """A user's name as plain text, short enough for an axis."""
    text = " ".join(str(name).split())
    text = text if len(text) <= _LONGEST_LABEL else f"{text[:13]}…{text[-14:]}"
    return text.replace("$", r"\$")


def _name_ticks(axis: Any, names: Sequence[Any], **style: Any) -> None:
    shown = range(0, len(names), -(-len(names) // _MOST_TICKS))
    axis.set_ticks(shown, [_label(names[i]) for i in shown], fontsize=8, **style)


def _labelled(posteriors: Posteriors) -> dict[str, Posterior]:
    return (
        {posteriors.method: posteriors} if isinstance(posteriors, Posterior) else dict(posteriors)
    )


def _positions(names: Sequence[Any], wanted: Sequence[Any] | None, sizes: Any, most: int) -> Any:
    """Where the wanted names are; by default the largest few, in their own order."""
    if wanted is None:
        return np.sort(np.argsort(-sizes, kind="stable")[:most])
    if unknown := [name for name in wanted if name not in names]:
        raise ValueError(f"{listed(unknown)} is not among {listed(names)}.")
    return [names.index(name) for name in wanted]


def _forest(draws: dict[str, np.ndarray], names: Sequence[Any], axis_label: str) -> Figure:
    """An ArviZ forest plot, with 50% and 95% intervals, of (chain, draw, row) arrays."""
    import arviz as az
    import xarray as xr

    # ArviZ aligns the models' draws, so each is thinned to one chain of the same length.
    flat = {label: values.reshape(-1, len(names)) for label, values in draws.items()}
    length = min(map(len, flat.values()))
    stacked = np.stack([v[np.linspace(0, len(v) - 1, length).astype(int)] for v in flat.values()])
    coords = {
        "model": list(flat),
        "row": np.arange(len(names)),
        "chain": [0],
        "draw": range(length),
    }
    dataset = xr.Dataset({"value": (("model", "chain", "draw", "row"), stacked[:, None])}, coords)
    trees = {
        label: xr.DataTree.from_dict({"posterior": dataset.sel(model=label, drop=True)})
        for label in flat
    }
    height = 1.3 + len(names) * (0.11 + 0.08 * len(flat))
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # ArviZ's own
        plot = az.plot_forest(
            trees,
            combined=True,
            labels=["row"],
            ci_probs=(0.5, 0.95),
            point_estimate="median",
            backend="matplotlib",
            figure_kwargs={"figsize": (7, height), "width_ratios": [1, 3], "layout": "constrained"},
        )
    figure = plot.viz["figure"].item()
    labels, forest = figure.axes[:2]
    for text in labels.texts:
        text.set(text=_label(names[int(text.get_text())]), fontsize=8)
    labels.set_axis_off()
    forest.set_xlabel(axis_label)
    if len(flat) > 1:
        colors = plot.aes["color"]["mapping"].values
        handles = [plt.Line2D([], [], color=color) for color in colors]
        figure.legend(handles, map(_label, flat), loc="outside upper right", ncols=len(flat))
    return figure


def plot_gamma(
    posteriors: Posteriors, *, groups: Sequence[Any] | None = None, variable: str = "scale"
) -> Figure:
    """Draw an ArviZ forest plot of each group's γ, on a log axis.

    ``variable="scale"`` shows the prior variance of a weight in the group, which is γ's identified
    inverse and so compares across methods; ``"gamma"`` shows the raw precision. By default the
    50 most relevant groups are drawn.
    """
    if variable not in ("scale", "gamma"):
        raise ValueError(f'variable must be "scale" or "gamma"; got {variable!r}.')
    fits = _labelled(posteriors)
    first = next(iter(fits.values()))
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
    figure.axes[1].set_xscale("log")
    figure.axes[1].autoscale(axis="x")
    figure.axes[1].tick_params(which="minor", labelbottom=False)
    left, right = figure.axes[1].get_xlim()
    if variable == "scale":  # a sparse prior's null draws reach down through dozens of decades
        figure.axes[1].set_xlim(max(left, 1e-10 * right), right)
    return figure


def plot_weights(
    posteriors: Posteriors,
    *,
    tasks: Sequence[str] | None = None,
    features: Sequence[str] | None = None,
) -> Figure:
    """Draw an ArviZ forest plot of W; by default the 8 most relevant features in 5 tasks."""
    fits = _labelled(posteriors)
    first = next(iter(fits.values()))
    columns = _positions(first.feature_names, features, first._second_moments(), 8)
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
    figure.axes[1].axvline(0, color="0.6", linewidth=0.8, zorder=0)
    return figure


def _axes(ax: Axes | None, width: float, height: float) -> Axes:
    return ax or plt.subplots(figsize=(width, height), layout="constrained")[1]


def plot_hinton(
    weights: Posterior | np.ndarray, *, ax: Axes | None = None, largest: float | None = None
) -> Axes:
    """Draw a Hinton diagram of W, or of any P×D array: area is size, red positive, blue negative.

    A square fills its cell at the size ``largest``; give several diagrams the same one.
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
        _name_ticks(ax.xaxis, weights.feature_names, rotation=90)
        _name_ticks(ax.yaxis, weights.task_names)
    return ax


def plot_task_correlation(posterior: Posterior | np.ndarray, *, ax: Axes | None = None) -> Axes:
    """Draw the correlation between the weights of each pair of tasks, or any P×P correlation."""
    matrix = posterior.task_correlation if isinstance(posterior, Posterior) else posterior
    side = min(3.2 + 0.15 * len(matrix), 9)
    ax = _axes(ax, side + 1, side)
    image = ax.imshow(matrix, cmap="RdBu_r", vmin=-1, vmax=1, interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, shrink=0.8, label="correlation of weights")
    ax.locator_params(integer=True)
    if isinstance(posterior, Posterior):
        _name_ticks(ax.xaxis, posterior.task_names, rotation=90)
        _name_ticks(ax.yaxis, posterior.task_names)
    return ax


def plot_bound(posteriors: Posteriors, *, ax: Axes | None = None) -> Axes:
    """Draw VI's lower bound against the sweep."""
    ax = _axes(ax, 6, 3.2)
    for label, fit in _labelled(posteriors).items():
        ax.plot(np.arange(1, len(fit.elbo) + 1), fit.elbo, label=_label(label))
    ax.set(xlabel="sweep", ylabel="lower bound", xscale="log")
    ax.legend()
    return ax
