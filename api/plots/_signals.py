"""This module draws the inclusion probabilities and the credible sets."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from .._labels import name_ticks, plain_label
from ..inference.posterior.credible_sets import has_signals
from ..inference.posterior.fit import Signal
from ..inference.posterior.summaries import user_signals
from ..inference.public import Posterior, fit_of
from ._genome import lay_out_genome
from ._sources import require_features
from ._style import new_axes

# Signals take each colour in turn, and then the next marker. C7 is grey, as other features are.
_SIGNAL_COLORS = [f"C{index}" for index in range(10) if index != 7]
_SIGNAL_MARKERS = "o^sD"

# More names than these would overlap.
_MAX_FEATURES_NAMED = 30
_MAX_SIGNALS_NAMED = 12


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
    require_features(posterior)
    fit = fit_of(posterior)
    pip = posterior.pip
    names = posterior.feature_names
    ax = ax or new_axes(width=9, height=3.4)

    is_shown = fit.preprocessing.group_of_feature[: len(pip)] >= 0  # a covariate's group is −1
    positions = np.arange(len(pip), dtype=float)
    variants = fit.schema.variants
    if variants is None:
        name_ticks(ax.xaxis, names, max_ticks=_MAX_FEATURES_NAMED, rotation=90)
    else:
        positions[: len(variants.positions)] = lay_out_genome(ax, variants)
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
