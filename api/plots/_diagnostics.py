"""This module draws the pictures that judge a method: against a reference, and by its ELBO."""

from collections.abc import Mapping

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .._labels import plain_label
from ..inference.compare import check_same_names
from ..inference.posterior.summaries import method_std
from ..inference.public import Posterior, fit_of
from ._style import BLUE, REFERENCE_LINE, new_axes

# Standard deviations that span more decades than this are compared on log axes.
_MAX_DECADES_ON_LINEAR_AXES = 1.5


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
        ax.scatter(x, y, s=12, alpha=0.6, linewidths=0, color=BLUE)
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
    ax.plot(limits, limits, **REFERENCE_LINE)
    ax.set(xlim=limits, ylim=limits, aspect="equal")


def plot_bound(posteriors: Posterior | Mapping[str, Posterior], *, ax: Axes | None = None) -> Axes:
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
    ax = ax or new_axes(width=6, height=3.2)
    if isinstance(posteriors, Posterior):
        posteriors = {posteriors.method: posteriors}
    for label, posterior in posteriors.items():
        sweeps = np.arange(1, len(posterior.elbo) + 1)
        ax.plot(sweeps, posterior.elbo, label=plain_label(label))
    ax.set(xlabel="sweep", ylabel="ELBO", xscale="log")
    ax.legend()
    return ax
