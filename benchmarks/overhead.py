"""What a large fit spends outside its matrix products and factorisations.

    python benchmarks/overhead.py [genotypes|wide|tall ...]

genotypes  A fit on NumPy, beside the same products and eigendecompositions on their own.
wide, tall A fit that takes the path of a GPU, on whatever device JAX has. Compiling, compiled
           programs and uploads are the device's time, and the rest is the host's.
"""

import argparse
import collections
import functools
import json
import sys
import tempfile
import time
from pathlib import Path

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

SHAPES = {
    "genotypes": (2000, 100_000, 10, 20),
    "wide": (4000, 40_000, 50, 50),
    "tall": (200_000, 2000, 100, 50),
}


def simulated(name):
    """Features whose neighbours correlate, and that explain half of each target. Genotypes are
    those features cut into 0, 1 and 2.
    """
    n_rows, n_features, n_tasks, n_active = SHAPES[name]
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_features, n_rows), np.float32)
    for j in range(1, n_features):
        X[j] = 0.7 * X[j - 1] + 0.51**0.5 * X[j]
    X = (X > 0).astype(np.uint8) + (X > 1.3) if name == "genotypes" else X.astype(float)
    active = X[rng.choice(n_features, n_active, replace=False)].T
    signal = active @ (rng.normal(size=(n_active, n_tasks)) + rng.normal(size=(n_active, 1)))
    return np.ascontiguousarray(X.T), signal / signal.std(0) + rng.normal(size=signal.shape)


def seconds_of(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def bare_seconds(counts, n_rows, n_features, n_tasks):
    """Of the decompositions that the fit made, of the one more that checks its residuals, and of
    three thin products in each iteration.
    """
    total, rng = 0.0, np.random.default_rng(0)
    for dtype in "float32", "float64":
        X = rng.random((n_rows, n_features), dtype)
        W, R = (rng.random((n_tasks, size), dtype) for size in (n_features, n_rows))
        of_axes = seconds_of(lambda X=X: scipy.linalg.eigh(X @ X.T, driver="evd"))
        total += (counts[dtype] + (dtype == "float64")) * of_axes
        if counts[dtype]:
            total += counts[dtype] * seconds_of(np.matmul, X[:, :n_rows].copy(), X)
        thin, n_thin = ((X, W.T), 1) if dtype == "float64" else ((R, X), 2)
        total += n_thin * counts["iterations"] * min(seconds_of(np.matmul, *thin) for _ in range(3))
    return total


def counted(function, counts, key):
    def wrapper(*arguments):
        counts[key(*arguments)] += 1
        return function(*arguments)

    return wrapper


def timed(function, seconds, held):
    """A call's time replaces those of the timed calls within it. The device's large arrays are held
    until a timed call finds them unused, since a card's memory is not the host's to free.
    """
    import jax

    def wrapper(*arguments, **options):
        start, n_earlier = time.perf_counter(), len(seconds)
        for key in [key for key in held if sys.getrefcount(held[key]) == 2]:
            del held[key]
        result = jax.block_until_ready(function(*arguments, **options))
        arrays = (leaf for leaf in jax.tree.leaves(result) if isinstance(leaf, jax.Array))
        held.update({id(array): array for array in arrays if array.size > 10**6})
        seconds[n_earlier:] = [time.perf_counter() - start]
        return result

    return wrapper


def child(name, folder):
    X, Y = (np.load(Path(folder, f"{part}.npy")) for part in "XY")
    counts, on_device, held = collections.Counter(), [], {}
    Iteration.step = counted(Iteration.step, counts, lambda *_: "iterations")
    if name == "genotypes":
        RowDesign.decompose = counted(RowDesign.decompose, counts, lambda _, L: L[0].dtype.name)
    else:
        backends.has_gpu, compile = functools.partial(bool, True), JaxBackend.compile
        JaxBackend.compile = lambda *arguments: timed(compile(*arguments), on_device, held)
        JaxBackend.put, Summary.of, Summary.merge = (
            timed(f, on_device, held) for f in (JaxBackend.put, Summary.of, Summary.merge)
        )
    total = seconds_of(sbmtl.SparseMultiTaskRegressor().fit, X, Y)
    peak = peak_gigabytes()
    inside = sum(on_device) or np.mean([bare_seconds(counts, *SHAPES[name][:3]) for _ in range(4)])
    cells = f"{total:.1f}", f"{inside:.1f}", f"{total - inside:.1f}", f"{total / inside:.2f}"
    print(json.dumps([counts["iterations"], *cells, f"{peak:.1f}"]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(SHAPES))
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        return child(*arguments.child)
    columns = "fit, s", "bare or device, s", "the rest, s", "ratio", "peak GB"
    table = Table("overhead", "data", "iterations", *columns)
    for name in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            for part, array in zip("XY", simulated(name), strict=True):
                np.save(Path(folder, part), array)
            table.add(name, *measure(__file__, ["--child", name, folder], limit=None))


if __name__ == "__main__":
    main()
