"""Choosing where EP runs."""

import importlib.metadata

from .._data.problem import Problem
from .._numerics.backend import JAX, NUMPY, Backend

BACKENDS = ("auto", "numpy", "jax")
_CELLS_THAT_REPAY_COMPILING = 1e6
"""Of labels: NumPy makes dozens of passes over them in each iteration, which JAX fuses."""
_WORK_THAT_REPAYS_A_GPU = 1e10
"""min(N, D)²·D."""


def _has_gpu() -> bool:
    """JAX is loaded only if one of its plugins for accelerators is installed."""
    if not importlib.metadata.entry_points(group="jax_plugins"):
        return False
    import jax

    return jax.default_backend() == "gpu"


def choose_backend(name: str, problem: Problem) -> Backend:
    if name != "auto":
        return JAX if name == "jax" else NUMPY
    n_cells = problem.source.summary.n_rows * (~problem.hierarchy.likelihoods.is_conjugate).sum()
    if n_cells >= _CELLS_THAT_REPAY_COMPILING:
        return JAX
    return JAX if problem.work >= _WORK_THAT_REPAYS_A_GPU and _has_gpu() else NUMPY
