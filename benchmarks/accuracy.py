"""Compare the test error of the estimators' defaults with that of cross-validated linear models.

    SBMTL_DATA=DIR python benchmarks/accuracy.py [--only NAME ...] [--methods NAME ...]

† marks a fit that did not converge, and ‡ a peer that chose the most flexible model on its grid.
"""

import argparse
import multiprocessing
import os
import re
import warnings
from collections.abc import Sequence

import numpy as np
import peers
import problems
from standard_errors import mean_and_error
from tables import Table

import sbmtl
from sbmtl.datasets import Simulation

type Data = Simulation | problems.Split

# There are three kinds of data. Each has a table, with these rows and these columns.
DATA_SETS = {
    "simulation": list(problems.SIMULATIONS),
    "regression": problems.REGRESSION,
    "multilabel": problems.MULTILABEL,
}
REGRESSION_PEERS = ["multi-task lasso", "per-task lasso", "ridge", "PLS"]
METHODS = {
    "simulation": ["EP", "EP ungrouped", "VI", *REGRESSION_PEERS],
    "regression": ["EP", "VI", *REGRESSION_PEERS],
    "multilabel": ["EP", "VI", "logistic"],
}
PEERS = {
    "multi-task lasso": peers.multitask_lasso,
    "ridge": peers.ridge,
    "per-task lasso": peers.per_task_lasso,
    "PLS": peers.pls,
    "logistic": peers.logistic,
}

DEFAULT_SECONDS_PER_FIT = 150
# A cell that holds a result begins with the error.
LEADING_NUMBER = re.compile(r"[0-9.]+")


def predict(kind: str, method: str, data: Data) -> tuple[np.ndarray, str]:
    """Fit one method, and give its predictions of the test rows and the mark for its cell."""
    if method in PEERS:
        predictions, is_at_grid_end = PEERS[method](data.X, data.Y, data.X_test)
        return predictions, "‡" if is_at_grid_end else ""

    if kind == "multilabel":
        estimator_class = sbmtl.SparseMultiTaskClassifier
    else:
        estimator_class = sbmtl.SparseMultiTaskRegressor
    estimator = estimator_class(
        method="vi" if method == "VI" else "ep",
        groups=None if method == "EP ungrouped" else data.groups,
    )
    with warnings.catch_warnings(action="ignore"):
        estimator.fit(data.X, data.Y)
    return estimator.posterior_.predict(data.X_test), "" if estimator.converged_ else "†"


def error_and_mark(kind: str, method: str, data: Data) -> tuple[float, str]:
    """Fit one method, and give its test error and the mark for its cell."""
    predictions, mark = predict(kind, method, data)
    if kind == "simulation":
        return data.signal_error(predictions), mark
    if kind == "multilabel":
        return problems.log_loss(data, predictions), mark
    return problems.scaled_error(data, predictions), mark


class Worker:
    """A process that runs fits. It keeps what it has compiled, until a fit runs out of time."""

    def __init__(self, time_limit: int):
        self.time_limit = time_limit
        self.context = multiprocessing.get_context("spawn")
        self.pool = self.context.Pool(1)

    def error_and_mark(self, kind: str, method: str, data: Data) -> tuple[float, str]:
        """Run one fit. If it runs out of time, replace the process and raise the TimeoutError."""
        try:
            return self.pool.apply_async(error_and_mark, (kind, method, data)).get(self.time_limit)
        except multiprocessing.TimeoutError:
            self.pool.terminate()
            self.pool = self.context.Pool(1)
            raise


def is_applicable(method: str, data: Data) -> bool:
    """Say whether a method can fit the data, and does not merely repeat another method."""
    if method == "multi-task lasso":
        return not np.isnan(data.Y).any()
    if method == "EP ungrouped":
        return len(set(data.groups)) < len(data.groups)
    return True


def measure_cell(worker: Worker, kind: str, method: str, splits: Sequence[Data]) -> str:
    """Write a method's mean error over the splits, or the reason why it has none."""
    if not is_applicable(method, splits[0]):
        return "n/a"
    try:
        results = [worker.error_and_mark(kind, method, split) for split in splits]
    except multiprocessing.TimeoutError:
        return f"over {worker.time_limit} s"
    errors, marks = zip(*results, strict=True)
    mark = max(marks)  # empty only if no split has a mark
    if kind == "simulation":
        return mean_and_error(errors) + mark
    return f"{np.mean(errors):.4f}{mark}"


def ratio_to_best_peer(cells: dict[str, str]) -> str:
    """Divide EP's error by the lowest test error of any peer, as the cells show them."""
    errors = {}
    for method, cell in cells.items():
        if number := LEADING_NUMBER.match(cell):
            errors[method] = float(number[0])
    peer_errors = [error for method, error in errors.items() if method in PEERS]
    if "EP" not in errors or not peer_errors:
        return ""
    return f"{errors['EP'] / min(peer_errors):.2f}"


def fill_table(worker: Worker, kind: str, names: list[str], methods: list[str]) -> None:
    """Run these methods on these data sets. The other methods keep their saved cells."""
    table = Table(f"accuracy-{kind}", "Data", *METHODS[kind], "EP ÷ best peer")
    for name in names:
        if kind == "simulation":
            splits = [problems.simulation(name, seed) for seed in range(problems.N_SEEDS)]
        else:
            splits = list(problems.real_splits(name))
        new_cells = {method: measure_cell(worker, kind, method, splits) for method in methods}
        saved_row = table.rows().get((name,), [""] * len(table.columns))
        saved_cells = dict(zip(METHODS[kind], saved_row[1:-1], strict=True))
        cells = saved_cells | new_cells
        table.add(name, *cells.values(), ratio_to_best_peer(cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", help="kinds or names of data sets")
    parser.add_argument("--methods", nargs="+", help="columns to run")
    parser.add_argument(
        "--limit", type=int, default=DEFAULT_SECONDS_PER_FIT, help="seconds per fit"
    )
    arguments = parser.parse_args()

    worker = Worker(arguments.limit)
    for kind, names in DATA_SETS.items():
        if kind != "simulation" and "SBMTL_DATA" not in os.environ:
            print(f"Skipping the {kind} sets: SBMTL_DATA is not set.")
            continue
        methods = METHODS[kind]
        if arguments.methods:
            methods = [method for method in methods if method in arguments.methods]
        if arguments.only and kind not in arguments.only:
            names = [name for name in names if name in arguments.only]
        if methods and names:
            fill_table(worker, kind, names, methods)
    worker.pool.terminate()


if __name__ == "__main__":
    main()
