"""Test error of the estimators' defaults beside cross-validated scikit-learn models.

SBMTL_DATA=DIR python benchmarks/accuracy.py [--only NAME ...] [--methods NAME ...]
"""

import argparse
import multiprocessing
import os
import warnings

import numpy as np
import peers
import problems
from isolation import print_row

import sbmtl

COLUMNS = {
    "simulation": ["EP", "EP ungrouped", "VI", "multi-task lasso", "ridge", "per-task lasso"],
    "regression": ["EP", "VI", "multi-task lasso", "ridge", "per-task lasso"],
    "multilabel": ["EP", "VI", "logistic"],
}
PEERS = {
    "multi-task lasso": peers.multitask_lasso,
    "ridge": peers.ridge,
    "per-task lasso": peers.per_task_lasso,
    "logistic": peers.logistic,
}


def error(kind, method, data):
    """The error, and whether the fit converged."""
    converged = True
    if method in PEERS:
        predictions = PEERS[method](data.X, data.Y, data.X_test)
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
        predictions, converged = fitted.posterior_.predict(data.X_test), fitted.converged_
    if kind == "simulation":
        return data.signal_error(predictions), converged
    score = problems.log_loss if kind == "multilabel" else problems.scaled_error
    return score(data, predictions), converged


class Worker:
    """One process that keeps its compilations, and is replaced when a fit overruns."""

    def __init__(self, limit):
        self.limit, self.context = limit, multiprocessing.get_context("spawn")
        self.pool = self.context.Pool(1)

    def cell(self, kind, method, splits):
        first = splits[0]
        if method == "multi-task lasso" and np.isnan(first.Y).any():
            return "n/a"
        if "ungrouped" in method and len(set(first.groups)) == len(first.groups):
            return "n/a"
        try:
            runs = [self.pool.apply_async(error, (kind, method, s)).get(self.limit) for s in splits]
        except multiprocessing.TimeoutError:
            self.pool.terminate()
            self.pool = self.context.Pool(1)
            return f"over {self.limit} s"
        errors, converged = zip(*runs, strict=True)
        return f"{np.mean(errors):.4f}" + "†" * (not all(converged))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", help="kinds or names of data sets")
    parser.add_argument("--methods", nargs="+", help="columns to run")
    parser.add_argument("--limit", type=int, default=300, help="seconds per fit")
    arguments = parser.parse_args()
    worker = Worker(arguments.limit)
    names = problems.SIMULATIONS, problems.REGRESSION, problems.MULTILABEL
    for (kind, methods), sets in zip(COLUMNS.items(), names, strict=True):
        methods = [m for m in methods if m in (arguments.methods or methods)]
        sets = [name for name in sets if not arguments.only or {kind, name} & {*arguments.only}]
        if kind != "simulation" and "SBMTL_DATA" not in os.environ:
            print(f"Skipping the {kind} sets: SBMTL_DATA is not set.")
        elif methods and sets:
            print_row(kind, *methods, header=True)
            for name in sets:
                if kind == "simulation":
                    splits = [problems.simulation(name, seed) for seed in range(3)]
                else:
                    splits = list(problems.real_splits(name))
                print_row(name, *(worker.cell(kind, method, splits) for method in methods))
            print()
    worker.pool.terminate()


if __name__ == "__main__":
    main()
