"""Whether there is a GPU, and whether a problem is large enough for it or for compiling."""

import functools
import importlib.metadata

_WORK_THAT_REPAYS_A_GPU = 1e10
_USUAL_ITERATIONS = 50
_CELLS_THAT_REPAY_COMPILING, _SLOWER_ON_A_GPU = 1e6, 5


@functools.cache
def has_gpu() -> bool:
    """JAX is loaded only if one of its plugins for accelerators is installed."""
    if not importlib.metadata.entry_points(group="jax_plugins"):
        return False
    import jax

    return jax.default_backend() == "gpu"


def repays_gpu(n_rows: int, n_features: int) -> bool:
    """By the multiplications of one iteration, with its share of those that make XᵀX."""
    n_axes = min(n_rows, n_features)
    work = n_axes * n_features * (n_axes + n_rows / _USUAL_ITERATIONS)
    return work >= _WORK_THAT_REPAYS_A_GPU and has_gpu()


def repays_compiling(n_cells: int) -> bool:
    """For a pass over this many cells in each iteration. Compiling takes longer for a GPU."""
    repaid = n_cells / _CELLS_THAT_REPAY_COMPILING
    return bool(repaid >= 1 and (repaid >= _SLOWER_ON_A_GPU or not has_gpu()))
