"""Test error of the estimators' defaults beside cross-validated linear models.

SBMTL_DATA=DIR python benchmarks/accuracy.py [--only NAME ...] [--methods NAME ...]

† marks a fit that did not converge, and ‡ a peer that chose the most flexible model on its grid.
"""

import argparse
import multiprocessing
import os
import re
import warnings

import numpy as np
import peers
import problems
from isolation import mean_and_error
from tables import Table

import sbmtl

COLUMNS = {
    "simulation": [
        "EP",
        "EP ungrouped",
        "VI",
        "multi-task lasso",
        "per-task lasso",
        "ridge",
        "PLS",
    ],
    "regression": ["EP", "VI", "multi-task lasso", "per-task lasso", "ridge", "PLS"],
    "multilabel": ["EP", "VI", "logistic"],
}
PEERS = {
    "multi-task lasso": peers.multitask_lasso,
    "ridge": peers.ridge,
    "per-task lasso": peers.per_task_lasso,
    "PLS": peers.pls,
    "logistic": peers.logistic,
}


def error(kind, method, data):
    """The error, and its mark."""
    if method in PEERS:
        predictions, at_end = PEERS[method](data.X, data.Y, data.X_test)
        mark = "‡" * bool(at_end)
    else:
        make = (
            sbmtl.SparseMultiTaskClassifier
            if kind == "multilabel"
            else sbmtl.SparseMultiTaskRegressor
        )
        fitted = make(
            method=method[:2].lower(), groups=None if "ungrouped" in method else data.groups
        )
        with warnings.catch_warnings(action="ignore"):
            fitted.fit(data.X, data.Y)
        predictions, mark = fitted.posterior_.predict(data.X_test), "†" * (not fitted.converged_)
    if kind == "simulation":
        return data.signal_error(predictions), mark
    score = problems.log_loss if kind == "multilabel" else problems.scaled_error
    return score(data, predictions), mark


class Worker:
    """One process that keeps its compilations, and is replaced when a fit overruns."""

    def __init__(self, limit):
        self.limit, self.context = limit, multiprocessing.get_context("spawn")
        self.pool = self.context.Pool(1)

    def cell(self, kind, method, splits):
        """The error on each split and the marks, or no errors and the reason."""
        first = splits[0]
        if method == "multi-task lasso" and np.isnan(first.Y).any():
            return None, "n/a"
        if "ungrouped" in method and len(set(first.groups)) == len(first.groups):
            return None, "n/a"
        try:
            runs = [self.pool.apply_async(error, (kind, method, s)).get(self.limit) for s in splits]
        except multiprocessing.TimeoutError:
            self.pool.terminate()
            self.pool = self.context.Pool(1)
            return None, f"over {self.limit} s"
        errors, marks = zip(*runs, strict=True)
        return np.array(errors), max(marks)


def shown(kind, errors, mark):
    if errors is None:
        return mark
    return (mean_and_error(errors) if kind == "simulation" else f"{errors.mean():.4f}") + mark


def fill_table(worker, kind, names, methods):
    """The last column compares EP with the peer that did best on each row's test data."""
    columns = COLUMNS[kind]
    table = Table(f"accuracy-{kind}", "Data", *columns, "EP ÷ best peer")
    for name in names:
        if kind == "simulation":
            splits = [problems.simulation(name, seed) for seed in range(problems.N_SEEDS)]
        else:
            splits = list(problems.real_splits(name))
        cells = {method: shown(kind, *worker.cell(kind, method, splits)) for method in methods}
        saved = table.rows().get((name,), [""] * (len(columns) + 2))
        row = [cells.get(method, old) for method, old in zip(columns, saved[1:-1], strict=True)]
        found = (re.match(r"[0-9.]+", cell) for cell in row)
        errors = {method: float(f[0]) for method, f in zip(columns, found, strict=True) if f}
        rivals = [errors[method] for method in errors if method in PEERS]
        ratio = f"{errors['EP'] / min(rivals):.2f}" if rivals and "EP" in errors else ""
        table.add(name, *row, ratio)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", help="kinds or names of data sets")
    parser.add_argument("--methods", nargs="+", help="columns to run")
    parser.add_argument("--limit", type=int, default=150, help="seconds per fit")
    arguments = parser.parse_args()
    worker = Worker(arguments.limit)
    names = problems.SIMULATIONS, problems.REGRESSION, problems.MULTILABEL
    for (kind, methods), sets in zip(COLUMNS.items(), names, strict=True):
        methods = [m for m in methods if m in (arguments.methods or methods)]
        sets = [name for name in sets if not arguments.only or {kind, name} & {*arguments.only}]
        if kind != "simulation" and "SBMTL_DATA" not in os.environ:
            print(f"Skipping the {kind} sets: SBMTL_DATA is not set.")
        elif methods and sets:
            fill_table(worker, kind, sets, methods)
    worker.pool.terminate()


if __name__ == "__main__":
    main()
