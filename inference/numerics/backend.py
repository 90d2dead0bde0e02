"""Where the arithmetic runs: at once on NumPy, or compiled by JAX for a CPU or a GPU."""

import functools
import importlib.metadata
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from ...models._arrays import Array, namespace

_MOST_PROGRAMS = 40
"""Each compiled program holds memory, and a hundred or more of the process's limited mappings."""
_CACHED_CELLS, _FUSED_CELLS, _FEWEST_COLUMNS = 2**17, 2**24, 64
_WORK_THAT_REPAYS_A_GPU = 1e10
_USUAL_ITERATIONS = 50
_UNOPTIMIZED = {"xla_backend_optimization_level": 0}
_CELLS_THAT_REPAY_COMPILING, _SLOWER_ON_A_GPU = 1e6, 5


def map_arrays[T](function: Callable[..., Any], tree: T, *others: T) -> T:
    """Apply a function to the arrays in nested records and tuples, leaving ``None`` alone."""
    if tree is None:
        return tree
    if not isinstance(tree, tuple):
        return function(tree, *others)
    parts = [map_arrays(function, *items) for items in zip(tree, *others, strict=True)]
    return getattr(tree, "_make", tuple)(parts)  # type: ignore[return-value]


def add[T](first: T, second: T) -> T:
    return map_arrays(lambda a, b: a + b, first, second)


def subtract[T](first: T, second: T) -> T:
    return map_arrays(lambda a, b: a - b, first, second)


def to_host[T](tree: T) -> T:
    return map_arrays(np.asarray, tree)


_BLAS_LIMIT = threading.RLock()


@functools.cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Idle BLAS threads spin, and NumPy, SciPy and JAX each have their own to starve the rest.

    The limit is the whole process's, so of fits that overlap only one sets and lifts it.
    """
    with ExitStack() as stack:
        if _BLAS_LIMIT.acquire(blocking=False):
            stack.callback(_BLAS_LIMIT.release)
            stack.enter_context(_thread_pools().limit(limits=1, user_api="blas"))
        yield


class Backend:
    """NumPy, which has nothing to move or to compile."""

    is_compiled = False
    serial_size = 200  # smaller factorisations get one thread

    def put[T](self, tree: T) -> T:
        """Move arrays to where the work is done."""
        return tree

    def compile[F: Callable[..., Any]](self, function: F, *static: str) -> F:
        """The function as this backend runs it. ``static`` names the arguments with no arrays."""
        return function

    def float64(self) -> AbstractContextManager[object]:
        """A user's prior can call JAX even here."""
        return sys.modules["jax"].enable_x64(True) if "jax" in sys.modules else nullcontext()

    @contextmanager
    def running(self, factorized_size: int) -> Iterator[None]:
        """The context of a fit. No global setting outlasts it."""
        JAX.drop_many_programs()  # a prior without closed forms compiles on either backend
        with (
            self.float64(),
            one_blas_thread() if factorized_size < self.serial_size else nullcontext(),
            np.errstate(all="ignore"),  # the loop looks for results that are not finite
        ):
            yield


class JaxBackend(Backend):
    """JAX keeps every program that it compiles, so ours are counted, and dropped between fits."""

    is_compiled = True
    serial_size = 800

    def __init__(self) -> None:
        self.n_programs = 0
        self.compiled: dict[tuple[Callable[..., Any], tuple[str, ...]], Any] = {}

    def put[T](self, tree: T) -> T:
        import jax

        with self.float64():
            return jax.device_put(tree)

    def compile[F: Callable[..., Any]](
        self, function: F, *static: str, is_brief: bool = False
    ) -> F:
        """A brief program is not worth optimising."""
        import jax

        if (function, static) not in self.compiled:

            @functools.wraps(function)
            def traced(*arguments: object, **keywords: object) -> object:
                self.n_programs += 1
                return function(*arguments, **keywords)

            self.compiled[function, static] = jax.jit(
                traced, static_argnames=static, compiler_options=_UNOPTIMIZED if is_brief else None
            )
        return self.compiled[function, static]

    def run_once[T](
        self, function: Callable[..., T], *arguments: object, is_brief: bool = False
    ) -> T:
        """Compile a closure, call it, and keep no program."""
        import jax

        compiled: Any = jax.jit(function, compiler_options=_UNOPTIMIZED if is_brief else None)
        try:
            return jax.block_until_ready(compiled(*arguments))
        finally:
            compiled.clear_cache()

    def float64(self) -> AbstractContextManager[object]:
        import jax

        return jax.enable_x64(True)

    def drop_many_programs(self) -> None:
        if self.n_programs > _MOST_PROGRAMS:
            for function in list(self.compiled.values()):
                function.clear_cache()
            self.n_programs = 0


NUMPY, JAX = Backend(), JaxBackend()


def column_slices(array: Array, cells_per_column: int, fewest: int | None = None) -> list[slice]:
    """Cut the last axis so that the temporary cells that each column makes stay few.

    NumPy's then stay in the cache. JAX fuses most of its own away, and needs only a bound.
    """
    most_cells = _CACHED_CELLS if namespace(array) is np else _FUSED_CELLS
    step = max(fewest or _FEWEST_COLUMNS, most_cells // cells_per_column)
    return [slice(start, start + step) for start in range(0, array.shape[-1], step)]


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
