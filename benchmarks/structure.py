"""The estimator's defaults on structure that real data have: linkage, duplicates and few rows.

SBMTL_DATA=DIR python benchmarks/structure.py [PART ...]

``genotypes`` reads the simulations and the peers' recorded errors from ``peers``, beside DIR.
"""

import sys
import warnings

import numpy as np
import pandas as pd
import problems
from isolation import mean_and_error
from sklearn.linear_model import RidgeCV
from tables import Table

from sbmtl import SparseMultiTaskClassifier, SparseMultiTaskRegressor
from sbmtl.datasets import simulate


def fitted(X, Y, **options):
    return SparseMultiTaskRegressor(**options).fit(X, Y)


def genotypes():
    simulations, recorded = problems.genotype_simulations()
    peers = recorded.groupby(["problem", "method"])["error"].mean()

    def error(name, seed):
        data = simulations["problem"](name, seed)
        predicted = fitted(data["X"], data["Y"]).predict(data["X_test"])
        return np.mean((predicted - data["signal"]) ** 2) / np.mean(data["signal"] ** 2)

    methods = list(recorded["method"].unique())
    table = Table("genotypes", "Effects", "EP", *methods, "EP ÷ best peer", "EP, ten seeds")
    for name in simulations["NAMES"]:
        errors = [error(name, seed) for seed in range(problems.N_SEEDS)]
        ours = np.mean(errors[: recorded["seed"].nunique()])
        theirs = [f"{peers[name][m]:.3f}" if m in peers[name] else "not run" for m in methods]
        ratio = f"{ours / peers[name].min():.2f}"
        table.add(name, f"{ours:.3f}", *theirs, ratio, mean_and_error(errors))


def given():
    """Jura's cadmium, from place, rock and land use alone, and then given the other metals."""
    with np.load(problems.data_path("jura")) as file:
        table = pd.DataFrame(
            np.hstack([file["X"], file["Y"]]),
            columns=[*file["feature_names"], *file["target_names"]],
        )
    metals = ["Cd", "Co", "Cu", "Cr", "Ni", "Pb", "Zn"]
    X, Y, errors = table.drop(columns=metals), table[metals], []
    for seed in range(10):
        train = np.random.default_rng(seed).permutation(len(X)) < 0.7 * len(X)
        model, truth = fitted(X[train], Y[train]), Y[~train]
        guesses = [model.predict(X[~train], given=k) for k in (None, truth.assign(Cd=np.nan))]
        errors.append([np.mean((guess[:, 0] - truth["Cd"]) ** 2) ** 0.5 for guess in guesses])
    (alone, informed), worst = np.mean(errors, 0), max(b / a for a, b in errors)
    table = Table("given", "Target", "RMSE", "Given the others", "Worst ratio")
    table.add("Cadmium", f"{alone:.2f}", f"{informed:.2f}", f"{worst:.2f}")


def labels():
    """The test log loss of each label from the features alone, and then given the other labels."""
    table = Table("given-labels", "Data", "Log loss", "Given the others", "Ratio")
    for name in ("emotions", "yeast", "scene"):
        split = next(problems.real_splits(name))
        model = SparseMultiTaskClassifier().fit(split.X, split.Y).posterior_
        informed = np.empty(split.Y_test.shape)
        for p in range(informed.shape[1]):
            others = np.where(np.arange(informed.shape[1]) == p, np.nan, split.Y_test)
            informed[:, p] = model.predict(split.X_test, given=others)[:, p]
        alone, given = (
            problems.log_loss(split, p) for p in (model.predict(split.X_test), informed)
        )
        table.add(name, f"{alone:.3f}", f"{given:.3f}", f"{given / alone:.2f}")


def contrast():
    """y = 10(x₀ − x₁) + noise, where x₁ = x₀ + noise/10: the worst error over ridge's."""

    def ratio(n_rows, n_features, seed):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(n_rows + 2000, n_features))
        X[:, 1] = X[:, 0] + 0.1 * X[:, 1]
        Y = 10 * (X[:, [0]] - X[:, [1]]) + 0.5 * rng.normal(size=(len(X), 2))
        models = SparseMultiTaskRegressor(), RidgeCV(np.logspace(-6, 6, 49))
        guesses = (model.fit(X[:n_rows], Y[:n_rows]).predict(X[n_rows:]) for model in models)
        return np.divide(*(np.mean((guess - Y[n_rows:]) ** 2) for guess in guesses))

    rows = 60, 100, 200, 1000
    table = Table("contrast", "Features", *(f"{n} rows" for n in rows))
    for width in (5, 20, 50):
        table.add(width, *(f"{max(ratio(n, width, s) for s in range(10)):.2f}" for n in rows))


def overlap():
    """Thirty groups of five, each with a copy of a column of the next, against jittered copies."""

    def error(seed, jitter):
        rng = np.random.default_rng(seed)
        distinct, W = rng.normal(size=(1080, 121)), np.zeros((121, 3))
        W[8:13], W[60:65] = rng.normal(size=(2, 5, 3))
        X = distinct[:, (4 * np.arange(30)[:, None] + np.arange(5)).ravel()]
        X, signal = X + jitter * rng.normal(size=X.shape), distinct @ W
        Y = signal[:80] + 0.5 * rng.normal(size=(80, 3))
        model = fitted(X[:80], Y, groups=np.repeat(np.arange(30), 5))
        return np.mean((model.predict(X[80:]) - signal[80:]) ** 2)

    exact, jittered = np.array([[error(seed, j) for seed in range(10)] for j in (0, 0.01)])
    table = Table("overlap", "Shared columns", "Error")
    table.add("Exact duplicates", mean_and_error(exact))
    table.add("Jittered", mean_and_error(jittered))


def few():
    """Coverage of 95% intervals, with 10 rows and for one task with 8 of 100."""

    def covered(data, n_seen):
        Y = data.Y.copy()
        Y[n_seen:, 0] = np.nan
        lower, upper = fitted(data.X, Y).predict_interval(data.X_test)
        inside = (lower < data.Y_test) & (data.Y_test < upper)
        return inside[:, 0].mean() if n_seen < len(Y) else inside.mean()

    table = Table("few-rows", "Features, tasks, active", "10 rows", "A task with 8")
    for shape in [(5, 3, 2), (8, 4, 8), (20, 6, 3), (200, 6, 5)]:
        rates = [
            np.mean([covered(simulate(n_rows, *shape, seed=seed), seen) for seed in range(40)])
            for n_rows, seen in [(10, 10), (100, 8)]
        ]
        table.add(shape, *(f"{rate:.1%}" for rate in rates))


def replicates():
    """The error, with a target given twice or with more tasks than rows, and the features found."""
    table = Table("replicates", "Data", "Error", "Active features selected")
    cases = {
        "100×300×5": ((100, 300, 5, 8), slice(None)),
        "The same, with one target twice": ((100, 300, 5, 8), [0, 1, 2, 3, 4, 0]),
        "60×200×150": ((60, 200, 150, 8), slice(None)),
    }
    for name, (shape, tasks) in cases.items():
        errors, found = [], []
        for seed in range(10):
            data = simulate(*shape, seed=seed)
            model = fitted(data.X, data.Y[:, tasks])
            errors.append(data.signal_error(model.predict(data.X_test)[:, : shape[2]]))
            found.append(model.support_[data.active].mean())
        table.add(name, mean_and_error(errors), f"{np.mean(found):.0%}")


if __name__ == "__main__":
    every = genotypes, given, labels, contrast, overlap, few, replicates
    parts = {part.__name__: part for part in every}
    warnings.simplefilter("ignore", UserWarning)
    for name in sys.argv[1:] or parts:
        parts[name]()
