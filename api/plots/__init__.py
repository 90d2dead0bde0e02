"""Pictures of a posterior.

The pictures of γ and W take a :class:`~sbmtl.Posterior`, an ArviZ tree or a NumPyro ``MCMC`` that
has been run. To compare several, pass a dict of them by label. See :doc:`figures`.
"""

from ._diagnostics import plot_bound, plot_comparison
from ._effects import plot_effects
from ._gamma import plot_gamma
from ._heatmap import plot_heatmap
from ._hinton import plot_hinton
from ._shrinkage import plot_shrinkage
from ._signals import plot_signals
from ._tasks import plot_network, plot_task_correlation
from ._weights import plot_weights

__all__ = [
    "plot_bound",
    "plot_comparison",
    "plot_effects",
    "plot_gamma",
    "plot_heatmap",
    "plot_hinton",
    "plot_network",
    "plot_shrinkage",
    "plot_signals",
    "plot_task_correlation",
    "plot_weights",
]
