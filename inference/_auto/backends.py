"""Choosing where EP runs."""

from .._data.problem import Problem
from .._numerics import gpu
from .._numerics.backend import JAX, NUMPY, Backend

BACKENDS = ("auto", "numpy", "jax")
_CELLS_THAT_REPAY_COMPILING = 1e6
"""Of labels: NumPy makes dozens of passes over them in each iteration, which JAX fuses."""
_COMPILING_FOR_A_GPU = 5
"""It takes about this many times as long as for a CPU."""


def choose_backend(name: str, problem: Problem) -> Backend:
    if name != "auto":
        return JAX if name == "jax" else NUMPY
    if problem.source.backend.is_compiled:
        return JAX
    n_rows = problem.source.summary.n_rows
    n_cells = n_rows * (~problem.hierarchy.likelihoods.is_conjugate).sum()
    repaid = n_cells / _CELLS_THAT_REPAY_COMPILING
    if repaid >= 1 and (repaid >= _COMPILING_FOR_A_GPU or not gpu.has_gpu()):
        return JAX
    return JAX if gpu.repays_gpu(n_rows, len(problem.layout.order)) else NUMPY
