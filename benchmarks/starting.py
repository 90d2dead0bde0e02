"""Measure what a small fit costs in a fresh process, and the memory that many such fits leave held.

    python benchmarks/starting.py [fresh] [numpy] [jax] [vi]

``fresh`` times the first fit of a process. Each other part fits data of many shapes in one process,
by EP on that backend or by VI.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
from isolation import measure, peak_gigabytes
from tables import Table

N_ROWS = 60
N_TASKS = 3
N_ACTIVE = 3

# The time of a first fit is the median of this many runs.
N_ROUNDS = 7
MAX_SECONDS_FOR_FIRST_FIT = 60
# Each shape has one more feature than the last, so that JAX must compile anew.
N_SHAPES = 200
MAX_SECONDS_FOR_ALL_SHAPES = 3600
# Memory is reported after each quarter of the fits.
REPORTED_FITS = [N_SHAPES * quarter // 4 for quarter in (1, 2, 3, 4)]


def small_data(n_features: int) -> tuple[np.ndarray, np.ndarray]:
    """Simulate X and Y, without importing sbmtl."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(N_ROWS, n_features))
    signal = X[:, :N_ACTIVE] @ rng.normal(size=(N_ACTIVE, N_TASKS))
    return X, signal + rng.normal(size=(N_ROWS, N_TASKS))


def first_fit(estimator_name: str) -> tuple[float, bool]:
    """Time the import of an estimator and its first fit, and say whether they loaded JAX."""
    X, Y = small_data(n_features=20)
    start = time.perf_counter()
    if estimator_name == "ridge":
        from sklearn.linear_model import RidgeCV as Estimator
    else:
        from sbmtl import SparseMultiTaskRegressor as Estimator
    Estimator().fit(X, Y)
    return time.perf_counter() - start, "jax" in sys.modules


def many_shapes(part: str) -> list[str]:
    """Fit every shape, and report the peak memory and the most memory maps at each quarter."""
    from sbmtl import SparseMultiTaskRegressor

    options = {"method": "vi"} if part == "vi" else {"backend": part}
    max_maps = 0
    cells = []
    for n_fits in range(1, N_SHAPES + 1):
        X, Y = small_data(n_features=N_ACTIVE + n_fits)
        SparseMultiTaskRegressor(noise="per_task", **options).fit(X, Y)
        n_maps = Path("/proc/self/maps").read_text().count("\n")
        max_maps = max(max_maps, n_maps)
        if n_fits in REPORTED_FITS:
            cells.append(f"{peak_gigabytes():.2f} GB, {max_maps:,}")
    return cells


def tabulate_first_fits() -> None:
    """Time sbmtl and ridge regression by turns, each run in a fresh process."""
    runs = {"sbmtl": [], "ridge": []}
    for _ in range(N_ROUNDS):
        for name in runs:
            runs[name].append(measure(__file__, ["first_fit", name], MAX_SECONDS_FOR_FIRST_FIT))
    table = Table("starting", "Estimator", "Median, s", "Imports JAX")
    for name, results in runs.items():
        seconds, imports_jax = zip(*results, strict=True)
        table.add(name, f"{np.median(seconds):.2f}", any(imports_jax))


def tabulate_many_shapes(parts: list[str]) -> None:
    """Run ``many_shapes`` in a fresh process for each part."""
    table = Table("many-shapes", "Fits", *map(str, REPORTED_FITS))
    for part in parts:
        table.add(part, *measure(__file__, ["many_shapes", part], MAX_SECONDS_FOR_ALL_SHAPES))


def main(parts: list[str]) -> None:
    if "fresh" in parts:
        tabulate_first_fits()
    parts_with_many_shapes = [part for part in parts if part != "fresh"]
    if parts_with_many_shapes:
        tabulate_many_shapes(parts_with_many_shapes)


if __name__ == "__main__":
    # The first two cases are how this script calls itself in a fresh process.
    match sys.argv[1:]:
        case ["first_fit", name]:
            print(json.dumps(first_fit(name)))
        case ["many_shapes", name]:
            print(json.dumps(many_shapes(name)))
        case parts:
            main(parts or ["fresh", "numpy", "jax", "vi"])
