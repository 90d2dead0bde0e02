"""A backend decides where arithmetic runs: directly on NumPy, or compiled by JAX for a CPU or GPU.

A *tree*, as in JAX, is an array, ``None``, or a tuple or named tuple of trees. JAX is slow to
import, so it is imported only inside the functions that need it.
"""

import functools
import importlib.metadata
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from ...models._arrays import Array, namespace

# Each compiled program holds memory, and a hundred or more of the limited number of memory mappings
# that a process may have. Above this many programs, all are dropped before the next fit.
_MAX_PROGRAMS = 40
# These compiler options shorten compilation, for a program that runs too briefly to repay more.
_UNOPTIMIZED = {"xla_backend_optimization_level": 0}

# NumPy's temporary arrays stay in the processor's cache if they have at most this many elements.
_CACHED_VALUES = 2**17
# JAX fuses most of its temporary arrays away, so its limit serves only to bound memory.
_MAX_JAX_TEMPORARY_SIZE = 2**24
# Slices with fewer columns than this would spend too much of their time in Python's loop.
_FEWEST_COLUMNS = 64

# A GPU repays the cost of starting it from this many multiplications in each iteration.
_WORK_THAT_REPAYS_A_GPU = 1e10
# Work that is done once in a fit is spread over this many iterations.
_TYPICAL_ITERATIONS = 50
# Compiling for a CPU repays its cost if each iteration passes over this many observations.
_MIN_OBSERVATIONS_TO_COMPILE = 1e6
# Compiling for a GPU takes about this many times as long as compiling for a CPU.
_GPU_COMPILE_TIME_RATIO = 5


def map_arrays[T](function: Callable[..., Any], tree: T, *more_trees: T) -> T:
    """Apply a function to each array of a tree, and leave ``None`` alone.

    Given several trees of one structure, the function receives the matching array of each.
    """
    if tree is None:
        return tree
    if not isinstance(tree, tuple):
        return function(tree, *more_trees)
    branches = [map_arrays(function, *items) for items in zip(tree, *more_trees, strict=True)]
    rebuild = getattr(tree, "_make", tuple)  # Only a named tuple has _make.
    return rebuild(branches)  # type: ignore[return-value]


def add[T](first: T, second: T) -> T:
    """Add two trees, array by array."""
    return map_arrays(operator.add, first, second)


def subtract[T](first: T, second: T) -> T:
    """Subtract the second tree from the first, array by array."""
    return map_arrays(operator.sub, first, second)


def to_host[T](tree: T) -> T:
    """Convert each array of a tree to a NumPy array in main memory."""
    return map_arrays(np.asarray, tree)


# The thread that has limited BLAS holds this lock.
_BLAS_LIMIT_LOCK = threading.RLock()


@functools.cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Limit BLAS to one thread within this context.

    NumPy, SciPy and JAX each have their own BLAS threads. These spin when idle, and so starve the
    threads of the other two libraries.

    The limit applies to the whole process. If fits overlap, only one of them sets and lifts it.
    """
    with ExitStack() as stack:
        if _BLAS_LIMIT_LOCK.acquire(blocking=False):
            stack.callback(_BLAS_LIMIT_LOCK.release)
            stack.enter_context(_thread_pools().limit(limits=1, user_api="blas"))
        yield


class Backend:
    """This backend runs on NumPy, which has no arrays to move and nothing to compile."""

    is_compiled = False
    # A fit that factorises smaller matrices than this gets one BLAS thread.
    min_threaded_size = 200

    def put[T](self, tree: T) -> T:
        """Move a tree's arrays to where the work is done."""
        return tree

    def compile[F: Callable[..., Any]](self, function: F, *static: str) -> F:
        """Return the function in the form that this backend runs.

        ``static`` names the arguments that hold no arrays.
        """
        return function

    def float64(self) -> AbstractContextManager[object]:
        """Return a context in which JAX, if it is loaded, computes in float64.

        A user's prior can call JAX even on this backend.
        """
        if "jax" in sys.modules:
            return sys.modules["jax"].enable_x64(True)
        return nullcontext()

    @contextmanager
    def running(self, factorized_size: int) -> Iterator[None]:
        """Set precision, threads and warnings for one fit, and restore them afterwards.

        ``factorized_size`` is the number of rows of the largest matrix that the fit factorises.
        """
        # A prior without closed forms compiles programs on either backend.
        JAX.drop_programs_if_too_many()
        is_small = factorized_size < self.min_threaded_size
        with (
            self.float64(),
            one_blas_thread() if is_small else nullcontext(),
            np.errstate(all="ignore"),  # Each method checks that its results are finite.
        ):
            yield


class JaxBackend(Backend):
    """This backend compiles with JAX, for a CPU or a GPU.

    JAX keeps every program that it compiles. The backend therefore counts the programs compiled
    through it, and drops them between fits when there are too many.
    """

    is_compiled = True
    min_threaded_size = 800

    def __init__(self) -> None:
        self.n_programs = 0
        # The keys are a function and the names of its static arguments.
        self.compiled: dict[tuple[Callable[..., Any], tuple[str, ...]], Any] = {}

    def put[T](self, tree: T) -> T:
        import jax

        with self.float64():
            return jax.device_put(tree)

    def compile[F: Callable[..., Any]](
        self, function: F, *static: str, is_brief: bool = False
    ) -> F:
        """Return the function wrapped by ``jax.jit``, reusing the wrapper of an earlier call.

        ``static`` names the arguments that hold no arrays. ``is_brief`` says that the program runs
        too briefly to be worth optimising.
        """
        import jax

        key = (function, static)
        if key not in self.compiled:

            @functools.wraps(function)
            def counted(*arguments: object, **keywords: object) -> object:
                # JAX runs this Python code only when it traces a new program.
                self.n_programs += 1
                return function(*arguments, **keywords)

            options = _UNOPTIMIZED if is_brief else None
            self.compiled[key] = jax.jit(counted, static_argnames=static, compiler_options=options)
        return self.compiled[key]

    def compile_closure(self, function: Callable[..., Any], *, is_brief: bool = True) -> Any:
        """Wrap a function by ``jax.jit``, with a program that lasts only as long as the wrapper."""
        import jax

        return jax.jit(function, compiler_options=_UNOPTIMIZED if is_brief else None)

    def run_once[T](
        self, function: Callable[..., T], *arguments: object, is_brief: bool = False
    ) -> T:
        """Compile a function, call it, and drop its program.

        This suits a closure, whose program no later fit could reuse.
        """
        import jax

        compiled = self.compile_closure(function, is_brief=is_brief)
        try:
            return jax.block_until_ready(compiled(*arguments))
        finally:
            compiled.clear_cache()

    def float64(self) -> AbstractContextManager[object]:
        """Return a context in which JAX computes in float64."""
        import jax

        return jax.enable_x64(True)

    def drop_programs_if_too_many(self) -> None:
        """Free this backend's programs if there are too many. A user's programs are not touched."""
        if self.n_programs > _MAX_PROGRAMS:
            for function in list(self.compiled.values()):
                function.clear_cache()
            self.n_programs = 0


NUMPY = Backend()
JAX = JaxBackend()


def column_slices(array: Array, values_per_column: int, fewest: int | None = None) -> list[slice]:
    """Cut the last axis of an array into slices, so that work on one slice needs little memory.

    ``values_per_column`` is the number of temporary elements that the work makes for each column.
    ``fewest`` replaces the usual minimum number of columns in a slice.
    """
    max_elements = _CACHED_VALUES if namespace(array) is np else _MAX_JAX_TEMPORARY_SIZE
    min_columns = fewest or _FEWEST_COLUMNS
    width = max(min_columns, max_elements // values_per_column)
    return [slice(start, start + width) for start in range(0, array.shape[-1], width)]


@functools.cache
def has_gpu() -> bool:
    """Say whether JAX would run on a GPU.

    JAX is imported only if one of its plugins for accelerators is installed.
    """
    if not importlib.metadata.entry_points(group="jax_plugins"):
        return False
    import jax

    return jax.default_backend() == "gpu"


def repays_gpu(n_rows: int, n_features: int) -> bool:
    """Say whether there is a GPU, and the features are large enough to be worth using it.

    The measure is the multiplications of one iteration, plus its share of those that form XᵀX.
    """
    rank = min(n_rows, n_features)
    multiplications = rank * n_features * (rank + n_rows / _TYPICAL_ITERATIONS)
    return multiplications >= _WORK_THAT_REPAYS_A_GPU and has_gpu()


def repays_compiling(n_observations: int) -> bool:
    """Say whether to compile a fit that passes over this many observations in each iteration."""
    gain_per_cost = n_observations / _MIN_OBSERVATIONS_TO_COMPILE
    if gain_per_cost < 1:
        return False
    # The question of a GPU comes last, because answering it can import JAX.
    return bool(gain_per_cost >= _GPU_COMPILE_TIME_RATIO) or not has_gpu()
