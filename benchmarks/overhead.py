"""Measure the time that a large fit spends outside its matrix products and factorisations.

    python benchmarks/overhead.py [genotypes|wide|tall ...]

``genotypes`` is a fit on NumPy. It is compared with the *bare* time of the same products and
eigendecompositions on their own.

``wide`` and ``tall`` are fits that take the path of a GPU, on whatever device JAX has. Compiling,
compiled programs and uploads count as the device's time, and everything else as the host's.
"""

import argparse
import collections
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
from isolation import measure, peak_gigabytes
from tables import Table

import sbmtl
from sbmtl.inference.data.summary import Summary
from sbmtl.inference.ep.iteration import Iteration
from sbmtl.inference.numerics import backend as backends
from sbmtl.inference.numerics.backend import JaxBackend
from sbmtl.inference.numerics.design import RowDesign


class Shape(NamedTuple):
    n_rows: int
    n_features: int
    n_tasks: int
    n_active: int


SHAPES = {
    "genotypes": Shape(2000, 100_000, 10, 20),
    "wide": Shape(4000, 40_000, 50, 50),
    "tall": Shape(200_000, 2000, 100, 50),
}
# Each feature is this multiple of the one before it, plus noise.
NEIGHBOR_CORRELATION = 0.7
# The noise has this variance, 1 − 0.7², so that every feature has unit variance.
INNOVATION_VARIANCE = 0.51
# A genotype is the number of these thresholds that its normal feature exceeds.
GENOTYPE_THRESHOLDS = (0, 1.3)

# The bare time is the mean of this many measurements.
N_BARE_MEASUREMENTS = 4
# A thin product is brief, so its time is the least of this many.
N_THIN_PRODUCT_TIMINGS = 3
# An array on the device is large if it has more elements than this.
MIN_LARGE_ARRAY_SIZE = 10**6
# An unused array has two references: that of its dict, and the argument of ``sys.getrefcount``.
UNUSED_REFERENCE_COUNT = 2


def simulate(name: str) -> tuple[np.ndarray, np.ndarray]:
    """Simulate X, whose neighbouring features correlate, and Y, of which X explains half."""
    n_rows, n_features, n_tasks, n_active = SHAPES[name]
    rng = np.random.default_rng(0)
    features = rng.standard_normal((n_features, n_rows), np.float32)
    for j in range(1, n_features):
        innovation = INNOVATION_VARIANCE**0.5 * features[j]
        features[j] = NEIGHBOR_CORRELATION * features[j - 1] + innovation
    if name == "genotypes":
        low, high = GENOTYPE_THRESHOLDS
        features = (features > low).astype(np.uint8) + (features > high)
    else:
        features = features.astype(float)

    active_features = features[rng.choice(n_features, n_active, replace=False)].T
    specific_effects = rng.normal(size=(n_active, n_tasks))
    shared_effects = rng.normal(size=(n_active, 1))
    signal = active_features @ (specific_effects + shared_effects)
    Y = signal / signal.std(0) + rng.normal(size=signal.shape)
    return np.ascontiguousarray(features.T), Y


def seconds_of(function: Callable[..., object], *arguments: object) -> float:
    """Time one call."""
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def decompose_rows(X: np.ndarray) -> None:
    scipy.linalg.eigh(X @ X.T, driver="evd")


def thin_product_seconds(left: np.ndarray, right: np.ndarray) -> float:
    return min(seconds_of(np.matmul, left, right) for _ in range(N_THIN_PRODUCT_TIMINGS))


def bare_seconds(counts: collections.Counter[str], shape: Shape) -> float:
    """Time the matrix algebra of a fit on its own.

    ``counts`` has the fit's number of iterations, and its number of decompositions in each dtype.
    A decomposition is that of XXᵀ, followed by a rotation of X. The check of the residuals makes
    one more in float64, without the rotation. Each iteration has three thin products: XWᵀ in
    float64, and two of the form RX in float32.
    """
    n_rows, n_features, n_tasks, _ = shape
    rng = np.random.default_rng(0)
    seconds = 0.0
    for dtype in ("float32", "float64"):
        X = rng.random((n_rows, n_features), dtype)
        W = rng.random((n_tasks, n_features), dtype)
        R = rng.random((n_tasks, n_rows), dtype)

        n_rotations = counts[dtype]
        n_decompositions = n_rotations + 1 if dtype == "float64" else n_rotations
        seconds += n_decompositions * seconds_of(decompose_rows, X)
        if n_rotations:
            seconds += n_rotations * seconds_of(np.matmul, X[:, :n_rows].copy(), X)
        if dtype == "float64":
            seconds += counts["iterations"] * thin_product_seconds(X, W.T)
        else:
            seconds += 2 * counts["iterations"] * thin_product_seconds(R, X)
    return seconds


def count_iterations(counts: collections.Counter[str]) -> None:
    """Make every iteration of EP in this process add to ``counts["iterations"]``."""
    step = Iteration.step

    def counted_step(*arguments: Any, **options: Any) -> Any:
        counts["iterations"] += 1
        return step(*arguments, **options)

    Iteration.step = counted_step


def count_decompositions(counts: collections.Counter[str]) -> None:
    """Make every decomposition of a wide design in this process add to the count of its dtype."""
    decompose = RowDesign.decompose

    def counted_decompose(design: RowDesign, roots: tuple[np.ndarray, ...]) -> Any:
        counts[roots[0].dtype.name] += 1
        return decompose(design, roots)

    RowDesign.decompose = counted_decompose


class DeviceClock:
    """This clock adds up the time of the calls that would run on a GPU.

    Freeing a card's memory is not the host's work. The clock therefore holds each large array that
    a timed call returns, and lets it go during a later timed call, once nothing else uses it.
    """

    def __init__(self) -> None:
        self.call_seconds: list[float] = []
        self.held_arrays: dict[int, Any] = {}

    def timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function, so that the clock runs until its results are ready."""
        import jax

        def timed_function(*arguments: Any, **options: Any) -> Any:
            start = time.perf_counter()
            n_earlier_calls = len(self.call_seconds)
            self._free_unused_arrays()
            result = jax.block_until_ready(function(*arguments, **options))
            for leaf in jax.tree.leaves(result):
                if isinstance(leaf, jax.Array) and leaf.size > MIN_LARGE_ARRAY_SIZE:
                    self.held_arrays[id(leaf)] = leaf
            # This call's time replaces those of the timed calls within it.
            self.call_seconds[n_earlier_calls:] = [time.perf_counter() - start]
            return result

        return timed_function

    def _free_unused_arrays(self) -> None:
        for key in list(self.held_arrays):
            if sys.getrefcount(self.held_arrays[key]) == UNUSED_REFERENCE_COUNT:
                del self.held_arrays[key]


def take_path_of_gpu(clock: DeviceClock) -> None:
    """Make fits in this process act as if there were a GPU, and time what they would run on it."""
    compile_function = JaxBackend.compile

    def compile_timed(*arguments: Any, **options: Any) -> Callable[..., Any]:
        return clock.timed(compile_function(*arguments, **options))

    backends.has_gpu = lambda: True
    JaxBackend.compile = compile_timed
    JaxBackend.put = clock.timed(JaxBackend.put)
    Summary.of = clock.timed(Summary.of)
    Summary.merge = clock.timed(Summary.merge)


def measure_fit(name: str, folder: str) -> list[object]:
    """Fit the data in a folder, in this process, and give the cells of their row."""
    X = np.load(Path(folder, "X.npy"))
    Y = np.load(Path(folder, "Y.npy"))
    counts = collections.Counter()
    clock = DeviceClock()
    count_iterations(counts)
    if name == "genotypes":
        count_decompositions(counts)
    else:
        take_path_of_gpu(clock)

    fit_seconds = seconds_of(sbmtl.SparseMultiTaskRegressor().fit, X, Y)
    peak = peak_gigabytes()
    if clock.call_seconds:
        algebra_seconds = sum(clock.call_seconds)
    else:
        measurements = [bare_seconds(counts, SHAPES[name]) for _ in range(N_BARE_MEASUREMENTS)]
        algebra_seconds = np.mean(measurements)
    return [
        counts["iterations"],
        f"{fit_seconds:.1f}",
        f"{algebra_seconds:.1f}",
        f"{fit_seconds - algebra_seconds:.1f}",
        f"{fit_seconds / algebra_seconds:.2f}",
        f"{peak:.1f}",
    ]


def write_data(name: str, folder: str) -> None:
    """Simulate the data of one shape, and save them for the fresh process."""
    X, Y = simulate(name)
    np.save(Path(folder, "X.npy"), X)
    np.save(Path(folder, "Y.npy"), Y)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(SHAPES))
    # This option is how the script calls itself in a fresh process.
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        print(json.dumps(measure_fit(*arguments.child)))
        return

    columns = ("iterations", "fit, s", "bare or device, s", "the rest, s", "ratio", "peak GB")
    table = Table("overhead", "data", *columns)
    for name in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            write_data(name, folder)
            table.add(name, *measure(__file__, ["--child", name, folder], time_limit=None))


if __name__ == "__main__":
    main()
