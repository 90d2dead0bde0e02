"""The estimator's defaults on structure that real data have: linkage, copies, gaps and few rows.

SBMTL_DATA=DIR python benchmarks/structure.py [genotypes given contrast overlap few noise]

``genotypes`` reads the simulations and the peers' recorded errors from ``peers``, beside DIR.
"""

import sys
import time
import warnings

import numpy as np
import pandas as pd
import problems
from isolation import mean_and_error, print_row
from sklearn.linear_model import RidgeCV

from sbmtl import SparseMultiTaskRegressor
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
    print_row("Problem", "EP", *methods, "EP ÷ best peer", "EP, ten seeds", header=True)
    for name in simulations["NAMES"]:
        errors = [error(name, seed) for seed in range(problems.N_SEEDS)]
        ours = np.mean(errors[: recorded["seed"].nunique()])
        theirs = [f"{peers[name][m]:.3f}" if m in peers[name] else "not run" for m in methods]
        ratio = f"{ours / peers[name].min():.2f}"
        print_row(name, f"{ours:.3f}", *theirs, ratio, mean_and_error(errors))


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
    print(f"RMSE {alone:.3f}, and {informed:.3f} given the rest; the worst ratio is {worst:.2f}.")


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

    print_row("Features", *(rows := (60, 100, 200, 1000)), header=True)
    for width in (5, 20, 50):
        print_row(width, *(f"{max(ratio(n, width, s) for s in range(10)):.2f}" for n in rows))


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
    print(
        f"{exact.mean():.3f} against {jittered.mean():.3f}; at worst {max(exact / jittered):.2f}."
    )


def few():
    """Coverage of 95% intervals, with 10 rows and for one task with 8 of 100."""

    def covered(data, n_seen):
        Y = data.Y.copy()
        Y[n_seen:, 0] = np.nan
        lower, upper = fitted(data.X, Y).predict_interval(data.X_test)
        inside = (lower < data.Y_test) & (data.Y_test < upper)
        return inside[:, 0].mean() if n_seen < len(Y) else inside.mean()

    print_row("Features, tasks, active", "10 rows", "A task with 8", header=True)
    for shape in [(5, 3, 2), (8, 4, 8), (20, 6, 3), (200, 6, 5)]:
        rates = [
            np.mean([covered(simulate(n_rows, *shape, seed=seed), seen) for seed in range(40)])
            for n_rows, seen in [(10, 10), (100, 8)]
        ]
        print_row(shape, *(f"{rate:.1%}" for rate in rates))


def noise():
    """How often correlated noise is chosen, and its time over that of one independent fit."""
    print_row("Rows, features, tasks", "R²", "Correlation", "Chosen of 20", "Time", header=True)
    for shape in [(30, 100, 3), (100, 500, 5), (200, 20, 2)]:
        for r_squared, correlation in [(1e-6, 0.8), (0.5, 0.8), (0.5, 0.0)]:
            count, seconds = 0, dict.fromkeys(["per_task", "auto"], 0.0)
            for seed in range(20):
                options = {"r_squared": r_squared, "noise_correlation": correlation}
                data = simulate(*shape, 5, seed=seed, **options)
                for kind in seconds:
                    start = time.process_time()
                    model = fitted(data.X, data.Y, noise=kind)
                    seconds[kind] += time.process_time() - start
                count += model.posterior_.model.noise == "correlated"
            cost = seconds["auto"] / seconds["per_task"]
            print_row(shape, f"{r_squared:.1f}", correlation, count, f"{cost:.1f}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (genotypes, given, contrast, overlap, few, noise)}
    warnings.simplefilter("ignore", UserWarning)
    for name in sys.argv[1:] or parts:
        print(f"\n{name}")
        parts[name]()
