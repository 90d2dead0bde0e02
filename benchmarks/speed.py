"""Time, memory and error beside MultiTaskLassoCV and adelie, each in a fresh process.

    python benchmarks/speed.py [peers|scikit-learn|real|scaling|nuts ...] [--adelie PYTHON]

adelie needs NumPy 1, so give the interpreter of an environment that has it.
The fresh time runs from before
the method's imports to the end of its fit. Run it where sbmtl is installed with its bytecode, as
its peers are. The methods take turns, for seven rounds, or for two or more that fill three minutes.
A row is the median run, and its ratio the median over rounds, with the range.
"""

import argparse
import json
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
from isolation import measure, peak_gigabytes
from tables import Table

PEERS = "scikit-learn", "adelie"
FEWEST_ROUNDS, MOST_ROUNDS, ENOUGH_SECONDS = 2, 7, 180
SHAPES = {
    "wide": (500, 5000, 20, 50),
    "tall": (20_000, 500, 50, 50),
    "many tasks": (500, 500, 500, 30),
}
SCALING = {
    "base": (1000, 2000, 10, 20),
    "10× rows": (10_000, 2000, 10, 20),
    "10× features": (1000, 20_000, 10, 20),
    "10× tasks": (1000, 2000, 100, 20),
}
REAL = {
    "yeast": "classifier",
    "corel5k": "classifier",
    "delicious": "classifier",
    "mice_hs": "regressor",
}


def fit_sbmtl(method, X, Y):
    import sbmtl

    is_classifier = method.endswith("classifier")
    make = sbmtl.SparseMultiTaskClassifier if is_classifier else sbmtl.SparseMultiTaskRegressor
    fitted = make().fit(X, Y)
    return fitted.posterior_.predict, f"{fitted.n_iter_}{'' if fitted.converged_ else '†'}"


def fit_peer(method, X, Y):
    x_mean, x_scale, y_mean, y_scale = X.mean(0), X.std(0), Y.mean(0), Y.std(0)
    X, Y = np.asfortranarray((X - x_mean) / x_scale), (Y - y_mean) / y_scale
    if method == "scikit-learn":
        from sklearn.linear_model import MultiTaskLassoCV

        coef = MultiTaskLassoCV(cv=5).fit(X, Y).coef_.T
    else:
        import adelie

        family, options = adelie.glm.multigaussian(Y), {"n_threads": 2, "progress_bar": False}
        folds = adelie.cv_grpnet(X, family, n_folds=5, seed=0, **options)
        path = adelie.grpnet(
            X, family, lmda_path=folds.lmdas[: folds.best_idx + 1], early_exit=False, **options
        )
        coef = path.betas[-1].toarray().reshape(X.shape[1], -1)
    return lambda new: y_mean + y_scale * (((new - x_mean) / x_scale) @ coef), ""


def child(method, file, repeat):
    data = dict(np.load(file))
    fit = fit_peer if method in PEERS else fit_sbmtl
    seconds = []
    for _ in range(1 + int(repeat)):
        start = time.perf_counter()
        predict, iterations = fit(method, data["X"], data["Y"])
        seconds.append(time.perf_counter() - start)
    warm = f"{seconds[1]:.1f}" if seconds[1:] else ""
    cells = [seconds[0], warm, iterations, f"{peak_gigabytes():.2f}"]
    error = (
        f"{np.mean((predict(data['X_test']) - data['signal']) ** 2):.4f}"
        if "signal" in data
        else ""
    )
    print(json.dumps([*cells, error]))


def simulated(shape):
    from sbmtl.datasets import simulate

    truth = simulate(*shape, feature_correlation=0.7)
    return {
        "X": truth.X,
        "Y": truth.Y,
        "X_test": truth.X_test,
        "signal": truth.X_test @ truth.coef.T,
    }


def published(name):
    from problems import data_path

    data = np.load(data_path(name))
    rows = data.get("train", slice(None))
    return {"X": data["X"][rows], "Y": data["Y"][rows]}


def rounds(calls, most):
    """Each call's cells in every round. One that runs out of time is not made again."""
    runs, start = [[] for _ in calls], time.perf_counter()
    for n_done in range(most):
        if n_done >= FEWEST_ROUNDS and time.perf_counter() - start > ENOUGH_SECONDS:
            break
        for call, earlier in zip(calls, runs, strict=True):
            if None not in earlier:
                earlier.append(call())
    return runs


def ratio_with_range(runs, ours):
    if runs is ours or None in ours:
        return ""
    ratios = [theirs[0] / own[0] for theirs, own in zip(runs, ours, strict=True)]
    extremes = f" ({min(ratios):.3g} to {max(ratios):.3g})" if len(ratios) > 1 else ""
    return f"{np.median(ratios):.3g}{extremes}"


def run(table, name, data, methods, arguments, warm=False):
    """The other methods' times are divided by the first one's."""
    limits = [dict(zip(PEERS, arguments.limits, strict=True)).get(m, 900) for m in methods]
    with tempfile.TemporaryDirectory() as folder:
        np.savez(file := Path(folder, "data.npz"), **data)

        def call(method, limit):
            python = getattr(arguments, method, sys.executable)
            repeat = int(warm and method not in PEERS)
            return lambda: measure(__file__, ["--child", method, file, repeat], limit, python)

        found = rounds(list(map(call, methods, limits)), arguments.rounds)
    for method, limit, runs in zip(methods, limits, found, strict=True):
        if None in runs:
            table.add(name, method, len(runs), f"over {limit} s", *[""] * 5)
            continue
        fresh, *cells = sorted(runs)[len(runs) // 2]
        table.add(name, method, len(runs), f"{fresh:.1f}", *cells, ratio_with_range(runs, found[0]))


def best_of(function, repeats=5):
    return min(timeit.repeat(function, number=1, repeat=repeats))


def against_nuts():
    """Warm times on the paper's simulation with 60 rows and σ = 1, and VI's acceleration."""
    import sbmtl

    truth, model = (
        sbmtl.datasets.paper_simulation(60, noise=1.0),
        sbmtl.Model(sbmtl.priors.StudentT(), rank=1, noise="shared"),
    )
    X, Y = truth.X, truth.Y
    vi = sbmtl.fit_vi(model, X, Y)
    table = Table("against-nuts", "Method", "Seconds")
    for name, fit in [("VI", sbmtl.fit_vi), ("EP", sbmtl.fit_ep)]:
        table.add(name, f"{best_of(lambda fit=fit: fit(model, X, Y).coef):.3f}")
    for collapse in (False, True):
        start = time.perf_counter()
        nuts = sbmtl.fit_nuts(vi.model, X, Y, collapse=collapse)
        table.add(f"NUTS, `collapse={collapse}`", f"{time.perf_counter() - start:.0f}")
        print(sbmtl.compare(vi, nuts))
    table = Table(
        "acceleration",
        "rows",
        "σ",
        "seed",
        "plain sweeps",
        "accelerated sweeps to the same ELBO",
        n_keys=3,
    )
    for n_rows, noise, seed in [
        (n, s, seed) for n, s in [(60, 1.0), (60, 0.1), (30, 0.1)] for seed in range(2)
    ]:
        truth = sbmtl.datasets.paper_simulation(n_rows, noise=noise, seed=seed)
        plain, fast = (
            sbmtl.fit_vi(
                model,
                truth.X,
                truth.Y,
                guide="paper",
                start="uniform",
                accelerate=flag,
                tol=tol,
                max_iter=20_000,
            ).elbo
            for flag, tol in [(False, 1e-7), (True, 1e-10)]
        )
        table.add(
            n_rows,
            noise,
            seed,
            len(plain),
            np.argmax(fast >= plain[-1]) + 1 if fast[-1] >= plain[-1] else "another optimum",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["peers", "real", "scaling", "nuts"])
    parser.add_argument("--adelie", metavar="PYTHON")
    parser.add_argument("--rounds", type=int, default=MOST_ROUNDS, help="at most this many")
    parser.add_argument(
        "--limits", type=int, nargs=2, default=[60, 300], help="seconds for scikit-learn and adelie"
    )
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        return child(*arguments.child)
    measures = "Rounds", "Fresh, s", "Warm, s", "Iterations", "Peak GB", "Error", "Time ÷ sbmtl's"
    table = Table("speed", "Data", "Method", *measures, n_keys=2)
    for name, shape in SHAPES.items() if "peers" in arguments.parts else ():
        methods = ["regressor", *["adelie"] * bool(arguments.adelie)]
        run(table, name, simulated(shape), methods, arguments, warm=True)
    for name, shape in SHAPES.items() if "scikit-learn" in arguments.parts else ():
        run(table, name, simulated(shape), ["scikit-learn"], arguments)
    for name, method in REAL.items() if "real" in arguments.parts else ():
        run(table, name, published(name), [method], arguments)
    for name, shape in SCALING.items() if "scaling" in arguments.parts else ():
        run(table, name, simulated(shape), ["regressor"], arguments)
    if "nuts" in arguments.parts:
        against_nuts()


if __name__ == "__main__":
    main()
