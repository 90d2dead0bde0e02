"""What a small fit costs in a fresh process, and what many of them leave behind.

python benchmarks/starting.py [fresh] [numpy] [jax] [vi]
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
from isolation import measure, peak_gigabytes
from tables import Table

N_SHAPES = 200


def small_data(n_features):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, n_features))
    return X, X[:, :3] @ rng.normal(size=(3, 3)) + rng.normal(size=(60, 3))


def first_fit(name):
    """Imports included."""
    X, Y = small_data(20)
    start = time.perf_counter()
    if name == "ridge":
        from sklearn.linear_model import RidgeCV as Estimator
    else:
        from sbmtl import SparseMultiTaskRegressor as Estimator
    Estimator().fit(X, Y)
    return time.perf_counter() - start, "jax" in sys.modules


def many_shapes(name):
    """The peak memory and the most memory maps so far, after each quarter of the fits."""
    from sbmtl import SparseMultiTaskRegressor

    options = {"method": "vi"} if name == "vi" else {"backend": name}
    most_maps, quarters = 0, []
    for done in range(1, N_SHAPES + 1):
        SparseMultiTaskRegressor(noise="per_task", **options).fit(*small_data(3 + done))
        most_maps = max(most_maps, Path("/proc/self/maps").read_text().count("\n"))
        if done % (N_SHAPES // 4) == 0:
            quarters.append(f"{peak_gigabytes():.2f} GB, {most_maps:,}")
    return quarters


def main(parts):
    if "fresh" in parts:
        names = "sbmtl", "ridge"
        runs = [[measure(__file__, ["first_fit", name], 60) for name in names] for _ in range(7)]
        table = Table("starting", "Estimator", "Median, s", "Imports JAX")
        for name, (seconds, imports_jax) in zip(names, np.transpose(runs, (1, 2, 0)), strict=True):
            table.add(name, f"{np.median(seconds):.2f}", imports_jax.any())
    if kinds := [part for part in parts if part != "fresh"]:
        table = Table("many-shapes", "Fits", *(str(N_SHAPES * q // 4) for q in range(1, 5)))
    for kind in kinds:
        table.add(kind, *measure(__file__, ["many_shapes", kind], limit=3600))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["first_fit", name]:
            print(json.dumps(first_fit(name)))
        case ["many_shapes", name]:
            print(json.dumps(many_shapes(name)))
        case parts:
            main(parts or ["fresh", "numpy", "jax", "vi"])
