"""Pictures of a posterior.

The functions that take several posteriors overlay them: pass a dict of them by label.
"""

import warnings
from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from sbmtl._labels import leading, name_ticks, plain_label
from sbmtl.inference._helpers.checks import listed
from sbmtl.inference._posterior import Posterior, fit_of
from sbmtl.inference._results.selection import second_moments

__all__ = ["plot_bound", "plot_gamma", "plot_hinton", "plot_task_correlation", "plot_weights"]

type Posteriors = Posterior | Mapping[str, Posterior]

_POSITIVE, _NEGATIVE = "#b2182b", "#2166ac"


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


def _forest(draws: dict[str, np.ndarray], names: Sequence[object], axis_label: str) -> Figure:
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
        text.set(text=plain_label(names[int(text.get_text())]), fontsize=8)
    labels.set_axis_off()
    forest.set_xlabel(axis_label)
    if len(flat) > 1:
        colors = plot.aes["color"]["mapping"].values
        handles = [plt.Line2D([], [], color=color) for color in colors]
        figure.legend(handles, map(plain_label, flat), loc="outside upper right", ncols=len(flat))
    return figure


def plot_gamma(
    posteriors: Posteriors, *, groups: Sequence[object] | None = None, variable: str = "scale"
) -> Figure:
    """Draw an ArviZ forest plot of each group's γ, on a log axis.

    Parameters
    ----------
    posteriors
        One, or a dict of them by label.
    groups
        The names of those to draw; by default the 50 most relevant.
    variable
        ``"scale"`` is the prior variance of a weight in the group, which is γ's identified inverse
        and so compares across methods. ``"gamma"`` is the raw precision.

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
    """Draw an ArviZ forest plot of W.

    Parameters
    ----------
    posteriors
        One, or a dict of them by label.
    tasks, features
        The names of those to draw; by default the 8 most relevant features in 5 tasks.

    Returns
    -------
    matplotlib.figure.Figure
    """
    fits = _labelled(posteriors)
    first = next(iter(fits.values()))
    columns = _positions(first.feature_names, features, second_moments(fit_of(first)), 8)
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


def plot_bound(posteriors: Posteriors, *, ax: Axes | None = None) -> Axes:
    """Draw VI's lower bound against the sweep.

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
    ax.set(xlabel="sweep", ylabel="lower bound", xscale="log")
    ax.legend()
    return ax
