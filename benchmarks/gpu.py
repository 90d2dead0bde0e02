"""Compare EP on NumPy with EP compiled by JAX, which uses a GPU if it has one.

python benchmarks/gpu.py
"""

import time
import warnings
from typing import Any

import jax
import numpy as np
from tables import Table

from sbmtl import SparseMultiTaskRegressor
from sbmtl.datasets import simulate

# Each case has its numbers of rows, features, tasks and active groups, the options of its
# simulation, and its likelihood.
CASES: dict[str, tuple[tuple[int, int, int, int], dict[str, Any], str]] = {
    "Wide": ((500, 5000, 20, 20), {}, "gaussian"),
    "Groups, missing targets": ((300, 600, 8, 6), {"group_size": 5, "missing": 0.3}, "gaussian"),
    "Student-t": ((1200, 80, 15, 8), {}, "student_t"),
    "Counts": ((1000, 60, 20, 6), {}, "poisson"),
    "Labels": ((10_000, 500, 200, 30), {"labels": True}, "probit"),
    "Large": ((3000, 20_000, 30, 50), {}, "gaussian"),
    "Tall": ((100_000, 2000, 50, 50), {}, "gaussian"),
}


def timed_fit(X: np.ndarray, Y: np.ndarray, **options: Any) -> tuple[np.ndarray, float]:
    """Fit by EP, and give the predictions of some rows and the seconds that the fit took."""
    start = time.perf_counter()
    regressor = SparseMultiTaskRegressor(method="ep", **options).fit(X, Y)
    seconds = time.perf_counter() - start
    return regressor.predict(X[:1000]), seconds


def main() -> None:
    print(jax.devices()[0].device_kind, "with JAX", jax.__version__)
    table = Table("gpu", "Data", "Shape", "NumPy", "JAX, first", "JAX, again", "Difference")
    for name, (shape, simulation_options, likelihood) in CASES.items():
        data = simulate(*shape, seed=0, **simulation_options)
        Y = data.Y
        if likelihood == "poisson":
            Y = np.random.default_rng(0).poisson(np.exp(Y / Y.std() / 2))
        options = {"likelihood": likelihood}
        if "group_size" in simulation_options:
            options["groups"] = data.groups
        expected, on_numpy = timed_fit(data.X, Y, backend="numpy", **options)
        _, first = timed_fit(data.X, Y, backend="jax", **options)
        predictions, again = timed_fit(data.X, Y, backend="jax", **options)
        difference = np.std(predictions - expected) / np.std(expected)
        seconds = (f"{value:.1f}" for value in (on_numpy, first, again))
        table.add(name, "×".join(f"{n:,}" for n in shape[:3]), *seconds, f"{difference:.0e}")


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    main()
