"""This module draws how the tasks are related to each other."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from .._labels import name_ticks, plain_label
from ..inference.public import Posterior
from ._style import BLUE, RED, new_axes

# More names than this would overlap, unless they point away from the circle.
_MAX_TASKS_WITH_HORIZONTAL_NAMES = 16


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
    ax = ax or new_axes(width=side + 1, height=side)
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
    ax = ax or new_axes(width=side, height=side)

    # The tasks go clockwise from the top of the unit circle.
    angles = np.pi / 2 - np.linspace(0, 2 * np.pi, n_tasks, endpoint=False)
    nodes = np.column_stack([np.cos(angles), np.sin(angles)])

    linked_pairs = np.argwhere(np.triu(np.abs(partial_correlation) > threshold, k=1))
    links = partial_correlation[linked_pairs[:, 0], linked_pairs[:, 1]]
    colors = np.where(links > 0, RED, BLUE)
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
