"""Measure time, memory and error beside MultiTaskLassoCV and adelie, each in a fresh process.

    python benchmarks/speed.py [peers|scikit-learn|real|scaling|nuts ...] [--adelie PYTHON]

adelie needs NumPy 1, so give the interpreter of an environment that has it. That environment need
not have sbmtl, which is imported only inside functions.

The *fresh* time runs from before a method's imports to the end of its fit. Run the benchmark where
sbmtl is installed with its bytecode, as its peers are. The *warm* time is that of a second fit.

The methods take turns, for seven rounds, or for two or more that fill three minutes. A row shows
the median run. Its ratio of times is the median over the rounds, with their range.
"""

import argparse
import functools
import json
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from isolation import measure, peak_gigabytes
from tables import Table

# Each shape has its numbers of rows, features, tasks and active features.
PEER_SHAPES = {
    "wide": (500, 5000, 20, 50),
    "tall": (20_000, 500, 50, 50),
    "many tasks": (500, 500, 500, 30),
}
SCALING_SHAPES = {
    "base": (1000, 2000, 10, 20),
    "10× rows": (10_000, 2000, 10, 20),
    "10× features": (1000, 20_000, 10, 20),
    "10× tasks": (1000, 2000, 100, 20),
}
# Each real data set has the estimator that fits it.
REAL_DATA = {
    "yeast": "classifier",
    "corel5k": "classifier",
    "delicious": "classifier",
    "mice_hs": "regressor",
}

PEERS = ("scikit-learn", "adelie")
N_FOLDS = 5
DEFAULT_PEER_TIME_LIMITS = [120, 600]
SBMTL_TIME_LIMIT = 900

MIN_ROUNDS = 2
DEFAULT_MAX_ROUNDS = 7
# Once the minimum is done, no round starts after this many seconds.
MAX_SECONDS_FOR_ROUNDS = 180

# A warm time against NUTS is the least of this many.
N_WARM_TIMINGS = 5


class Fitted(NamedTuple):
    """What is kept of any method's fit."""

    predict: Callable[[np.ndarray], np.ndarray]
    iterations: str  # with † if the fit did not converge, and empty for a peer


class Run(NamedTuple):
    """The measurements of one process. All but the first are written as cells of the table."""

    fresh_seconds: float
    warm_seconds: str
    iterations: str
    peak_gigabytes: str
    error: str


def fit_sbmtl(method: str, X: np.ndarray, Y: np.ndarray) -> Fitted:
    """Fit the classifier or the regressor, with its defaults."""
    import sbmtl

    if method == "classifier":
        estimator = sbmtl.SparseMultiTaskClassifier()
    else:
        estimator = sbmtl.SparseMultiTaskRegressor()
    estimator.fit(X, Y)
    mark = "" if estimator.converged_ else "†"
    return Fitted(estimator.posterior_.predict, iterations=f"{estimator.n_iter_}{mark}")


def scikit_learn_weights(X: np.ndarray, Y: np.ndarray) -> np.ndarray:
    """Give the weights of the cross-validated multi-task lasso, features × tasks."""
    from sklearn.linear_model import MultiTaskLassoCV

    return MultiTaskLassoCV(cv=N_FOLDS).fit(X, Y).coef_.T


def adelie_weights(X: np.ndarray, Y: np.ndarray) -> np.ndarray:
    """Cross-validate adelie's group lasso, and give the weights of its refit, features × tasks."""
    import adelie

    family = adelie.glm.multigaussian(Y)
    options = {"n_threads": 2, "progress_bar": False}
    validation = adelie.cv_grpnet(X, family, n_folds=N_FOLDS, seed=0, **options)
    penalties = validation.lmdas[: validation.best_idx + 1]
    path = adelie.grpnet(X, family, lmda_path=penalties, early_exit=False, **options)
    return path.betas[-1].toarray().reshape(X.shape[1], -1)


def fit_peer(method: str, X: np.ndarray, Y: np.ndarray) -> Fitted:
    """Fit a peer to standardised data."""
    feature_mean = X.mean(0)
    feature_std = X.std(0)
    target_mean = Y.mean(0)
    target_std = Y.std(0)
    standardized_X = np.asfortranarray((X - feature_mean) / feature_std)
    standardized_Y = (Y - target_mean) / target_std
    find_weights = scikit_learn_weights if method == "scikit-learn" else adelie_weights
    weights = find_weights(standardized_X, standardized_Y)

    def predict(X_test: np.ndarray) -> np.ndarray:
        return target_mean + target_std * (((X_test - feature_mean) / feature_std) @ weights)

    return Fitted(predict, iterations="")


def run_in_this_process(method: str, path: str, with_warm_fit: bool) -> Run:
    """Fit the data in a file, once or twice, and measure the fits."""
    data = dict(np.load(path))
    fit = fit_peer if method in PEERS else fit_sbmtl
    seconds = []
    for _ in range(2 if with_warm_fit else 1):
        start = time.perf_counter()
        fitted = fit(method, data["X"], data["Y"])
        seconds.append(time.perf_counter() - start)
    peak = peak_gigabytes()

    error = ""
    if "signal" in data:
        squared_errors = (fitted.predict(data["X_test"]) - data["signal"]) ** 2
        error = f"{np.mean(squared_errors):.4f}"
    return Run(
        fresh_seconds=seconds[0],
        warm_seconds=f"{seconds[1]:.3g}" if with_warm_fit else "",
        iterations=fitted.iterations,
        peak_gigabytes=f"{peak:.2f}",
        error=error,
    )


def simulated_data(shape: tuple[int, int, int, int]) -> dict[str, np.ndarray]:
    """Simulate training rows, and test rows with their true signal."""
    from sbmtl.datasets import simulate

    truth = simulate(*shape, feature_correlation=0.7)
    signal = truth.X_test @ truth.coef.T
    return {"X": truth.X, "Y": truth.Y, "X_test": truth.X_test, "signal": signal}


def real_data(name: str) -> dict[str, np.ndarray]:
    """Read the training rows of a data set, or all its rows if it has no standard split."""
    from problems import data_path

    with np.load(data_path(name)) as file:
        rows = file.get("train", slice(None))
        return {"X": file["X"][rows], "Y": file["Y"][rows]}


def ratio_with_range(runs: list[Run], baseline_runs: list[Run]) -> str:
    """Write the median ratio of two methods' fresh times in the same round, and its range."""
    ratios = [
        run.fresh_seconds / baseline.fresh_seconds
        for run, baseline in zip(runs, baseline_runs, strict=True)
    ]
    median = f"{np.median(ratios):.3g}"
    if len(ratios) == 1:
        return median
    return f"{median} ({min(ratios):.3g} to {max(ratios):.3g})"


class Race:
    """A race runs methods by turns on the same data, and adds their rows to the table of speeds.

    A run is None if it ran out of time.
    """

    def __init__(self, max_rounds: int, peer_time_limits: list[int], adelie_python: str | None):
        self.max_rounds = max_rounds
        self.peer_time_limits = dict(zip(PEERS, peer_time_limits, strict=True))
        self.adelie_python = adelie_python
        columns = ("Fresh, s", "Warm, s", "Iterations", "Peak GB", "Error", "Time ÷ sbmtl's")
        self.table = Table("speed", "Data", "Method", "Rounds", *columns, n_keys=2)

    def tabulate(
        self,
        name: str,
        data: dict[str, np.ndarray],
        methods: list[str],
        with_warm_fit: bool = False,
    ) -> None:
        """Add a row for each method. The other methods' times are divided by the first method's."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "data.npz")
            np.savez(path, **data)
            runs_by_method = self._run_rounds(methods, path, with_warm_fit)

        baseline_runs = runs_by_method[methods[0]]
        for method, runs in runs_by_method.items():
            if None in runs:
                cells = [f"over {self._time_limit(method)} s", "", "", "", "", ""]
            else:
                median_run = sorted(runs)[len(runs) // 2]
                has_ratio = method != methods[0] and None not in baseline_runs
                ratio = ratio_with_range(runs, baseline_runs) if has_ratio else ""
                cells = [f"{median_run.fresh_seconds:.1f}", *median_run[1:], ratio]
            self.table.add(name, method, len(runs), *cells)

    def _time_limit(self, method: str) -> int:
        return self.peer_time_limits.get(method, SBMTL_TIME_LIMIT)

    def _run_rounds(
        self, methods: list[str], path: Path, with_warm_fit: bool
    ) -> dict[str, list[Run | None]]:
        """Give each method's run in every round. A method that runs out of time drops out."""
        runs_by_method = {method: [] for method in methods}
        start = time.perf_counter()
        for n_rounds_done in range(self.max_rounds):
            is_late = time.perf_counter() - start > MAX_SECONDS_FOR_ROUNDS
            if is_late and n_rounds_done >= MIN_ROUNDS:
                break
            for method, runs in runs_by_method.items():
                if None not in runs:
                    runs.append(self._run_in_fresh_process(method, path, with_warm_fit))
        return runs_by_method

    def _run_in_fresh_process(self, method: str, path: Path, with_warm_fit: bool) -> Run | None:
        python = self.adelie_python if method == "adelie" else sys.executable
        arguments = ["--child", method, path, int(with_warm_fit)]
        fields = measure(__file__, arguments, self._time_limit(method), python)
        return None if fields is None else Run(*fields)


def paper_model() -> Any:
    """Declare the model that is fitted to the paper's simulation."""
    import sbmtl

    return sbmtl.Model(sbmtl.priors.StudentT(), rank=1, noise="shared")


def against_nuts() -> None:
    """Time VI and EP, when warm, and NUTS on the paper's simulation with 60 rows and σ = 1."""
    import sbmtl

    data = sbmtl.datasets.paper_simulation(60, noise=1.0)
    model = paper_model()
    vi = sbmtl.fit_vi(model, data.X, data.Y)

    def weights_by(fit: Callable[..., sbmtl.Posterior]) -> np.ndarray:
        return fit(model, data.X, data.Y).coef

    table = Table("against-nuts", "Method", "Seconds")
    for name, fit in [("VI", sbmtl.fit_vi), ("EP", sbmtl.fit_ep)]:
        seconds = timeit.repeat(functools.partial(weights_by, fit), number=1, repeat=N_WARM_TIMINGS)
        table.add(name, f"{min(seconds):.3f}")
    for collapse in (False, True):
        start = time.perf_counter()
        nuts = sbmtl.fit_nuts(vi.model, data.X, data.Y, collapse=collapse)
        table.add(f"NUTS, `collapse={collapse}`", f"{time.perf_counter() - start:.0f}")
        print(sbmtl.compare(vi, nuts))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["peers", "real", "scaling", "nuts"])
    parser.add_argument("--adelie", metavar="PYTHON")
    parser.add_argument("--shapes", nargs="+", choices=PEER_SHAPES, default=list(PEER_SHAPES))
    parser.add_argument("--rounds", type=int, default=DEFAULT_MAX_ROUNDS, help="at most this many")
    parser.add_argument(
        "--limits",
        type=int,
        nargs=2,
        default=DEFAULT_PEER_TIME_LIMITS,
        help="seconds for scikit-learn and adelie",
    )
    # This option is how the script calls itself in a fresh process.
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    if arguments.child:
        method, path, n_warm_fits = arguments.child
        print(json.dumps(run_in_this_process(method, path, with_warm_fit=int(n_warm_fits) > 0)))
        return

    race = Race(arguments.rounds, arguments.limits, arguments.adelie)
    if "peers" in arguments.parts:
        methods = ["regressor", "adelie"] if arguments.adelie else ["regressor"]
        for name in arguments.shapes:
            race.tabulate(name, simulated_data(PEER_SHAPES[name]), methods, with_warm_fit=True)
    if "scikit-learn" in arguments.parts:
        for name in arguments.shapes:
            race.tabulate(name, simulated_data(PEER_SHAPES[name]), ["scikit-learn"])
    if "real" in arguments.parts:
        for name, method in REAL_DATA.items():
            race.tabulate(name, real_data(name), [method])
    if "scaling" in arguments.parts:
        for name, shape in SCALING_SHAPES.items():
            race.tabulate(name, simulated_data(shape), ["regressor"])
    if "nuts" in arguments.parts:
        against_nuts()


if __name__ == "__main__":
    main()
