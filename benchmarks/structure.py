"""Test the estimators' defaults on difficulties of real data, such as linkage and few rows.

    SBMTL_DATA=DIR python benchmarks/structure.py [PART ...]

The parts are some, genotypes, given, labels, contrast, overlap, few and replicates. ``some`` reads
its simulations from the folder ``cases`` beside DIR. ``genotypes`` reads its simulations, and the
peers' recorded errors, from the folder ``peers``.
"""

import itertools
import sys
import warnings

import numpy as np
import pandas as pd
import problems
from sklearn.linear_model import RidgeCV
from standard_errors import mean_and_error
from tables import Table

from sbmtl import SparseMultiTaskClassifier, SparseMultiTaskRegressor
from sbmtl.datasets import Simulation, simulate

SEEDS = range(problems.N_SEEDS)

N_SOME_TASKS_SEEDS = 4

JURA_METALS = ["Cd", "Co", "Cu", "Cr", "Ni", "Pb", "Zn"]

CONTRAST_ROWS = (60, 100, 200, 1000)
CONTRAST_FEATURES = (5, 20, 50)
N_CONTRAST_TEST_ROWS = 2000
RIDGE_PENALTIES = np.logspace(-6, 6, 49)

N_OVERLAPPING_GROUPS = 30
OVERLAPPING_GROUP_SIZE = 5
# Noise of this standard deviation turns exact duplicates into near ones.
JITTER_STD = 0.01

# Each row has its numbers of features, tasks and active features.
FEW_ROWS_SHAPES = [(5, 3, 2), (8, 4, 8), (20, 6, 3), (200, 6, 5)]
# Coverage varies much between such small data sets, so they get more seeds.
N_FEW_ROWS_SEEDS = 40


def effects_on_some_tasks() -> None:
    """Compare the default fit with one whose effects must act on all the tasks."""
    simulations = problems.some_tasks_simulations()
    columns = "Effects", "Noise correlation", "Default", "`task_specific=False`"
    table = Table("some-tasks", *columns, n_keys=2)
    for kind, correlation in itertools.product(simulations["KINDS"], (0.0, 0.5)):
        data_sets = [
            simulations["problem"](kind, seed, correlation) for seed in range(N_SOME_TASKS_SEEDS)
        ]
        cells = []
        for task_specific in (True, False):
            regressor = SparseMultiTaskRegressor(task_specific=task_specific)
            cells.append(
                mean_and_error([simulations["error"](regressor, data) for data in data_sets])
            )
        table.add(kind, correlation, *cells)


def linked_genotypes() -> None:
    """Compare EP's error on the genotype simulations with the peers' recorded errors."""
    simulations = problems.genotype_simulations()
    peer_results = problems.recorded_peer_results()
    mean_peer_errors = peer_results.groupby(["problem", "method"])["error"].mean()
    peer_names = list(peer_results["method"].unique())
    n_peer_seeds = peer_results["seed"].nunique()

    table = Table("genotypes", "Effects", "EP", *peer_names, "EP ÷ best peer", "EP, ten seeds")
    for name in simulations["NAMES"]:
        errors = []
        for seed in SEEDS:
            data = simulations["problem"](name, seed)
            regressor = SparseMultiTaskRegressor().fit(data["X"], data["Y"])
            predictions = regressor.predict(data["X_test"])
            errors.append(problems.relative_signal_error(predictions, data["signal"]))
        error_on_peer_seeds = np.mean(errors[:n_peer_seeds])
        peer_errors = mean_peer_errors[name]
        peer_cells = [
            f"{peer_errors[peer]:.3f}" if peer in peer_errors else "not run" for peer in peer_names
        ]
        table.add(
            name,
            f"{error_on_peer_seeds:.3f}",
            *peer_cells,
            f"{error_on_peer_seeds / peer_errors.min():.2f}",
            mean_and_error(errors),
        )


def cadmium_given_other_metals() -> None:
    """Predict jura's cadmium from place, rock and land use, and then given the other metals too."""
    with np.load(problems.data_path("jura")) as file:
        names = [*file["feature_names"], *file["target_names"]]
        jura = pd.DataFrame(np.hstack([file["X"], file["Y"]]), columns=names)
    X = jura.drop(columns=JURA_METALS)
    Y = jura[JURA_METALS]

    def cadmium_error(predictions: np.ndarray, Y_test: pd.DataFrame) -> float:
        cadmium = predictions[:, JURA_METALS.index("Cd")]
        return np.mean((cadmium - Y_test["Cd"]) ** 2) ** 0.5

    errors_alone = []
    errors_given = []
    for seed in SEEDS:
        is_training = problems.random_training_rows(len(X), seed)
        regressor = SparseMultiTaskRegressor().fit(X[is_training], Y[is_training])
        X_test = X[~is_training]
        Y_test = Y[~is_training]
        other_metals = Y_test.assign(Cd=np.nan)
        errors_alone.append(cadmium_error(regressor.predict(X_test), Y_test))
        errors_given.append(cadmium_error(regressor.predict(X_test, given=other_metals), Y_test))

    table = Table("given", "Target", "RMSE", "Given the others", "Worst ratio")
    table.add(
        "Cadmium",
        f"{np.mean(errors_alone):.2f}",
        f"{np.mean(errors_given):.2f}",
        f"{np.divide(errors_given, errors_alone).max():.2f}",
    )


def labels_given_other_labels() -> None:
    """Predict each label from the features alone, and then given all the other labels too."""
    table = Table("given-labels", "Data", "Log loss", "Given the others", "Ratio")
    for name in ("emotions", "yeast", "scene"):
        split = next(problems.real_splits(name))
        posterior = SparseMultiTaskClassifier().fit(split.X, split.Y).posterior_
        probabilities = np.empty(split.Y_test.shape)
        for task in range(split.Y_test.shape[1]):
            other_labels = split.Y_test.copy()
            other_labels[:, task] = np.nan
            probabilities[:, task] = posterior.predict(split.X_test, given=other_labels)[:, task]
        loss_alone = problems.log_loss(split, posterior.predict(split.X_test))
        loss_given = problems.log_loss(split, probabilities)
        table.add(name, f"{loss_alone:.3f}", f"{loss_given:.3f}", f"{loss_given / loss_alone:.2f}")


def contrast_error_ratio(n_rows: int, n_features: int, seed: int) -> float:
    """Divide EP's test error by ridge's, for y = 10(x₀ − x₁) + noise with x₁ = x₀ + noise/10."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows + N_CONTRAST_TEST_ROWS, n_features))
    X[:, 1] = X[:, 0] + 0.1 * X[:, 1]
    Y = 10 * (X[:, [0]] - X[:, [1]]) + 0.5 * rng.normal(size=(len(X), 2))

    def error_of(estimator: SparseMultiTaskRegressor | RidgeCV) -> float:
        predictions = estimator.fit(X[:n_rows], Y[:n_rows]).predict(X[n_rows:])
        return np.mean((predictions - Y[n_rows:]) ** 2)

    return error_of(SparseMultiTaskRegressor()) / error_of(RidgeCV(RIDGE_PENALTIES))


def collinear_contrast() -> None:
    """Tabulate the worst ratio to ridge's error, when only a difference of two features matters."""
    table = Table("contrast", "Features", *(f"{n_rows} rows" for n_rows in CONTRAST_ROWS))
    for n_features in CONTRAST_FEATURES:
        cells = []
        for n_rows in CONTRAST_ROWS:
            worst_ratio = max(contrast_error_ratio(n_rows, n_features, seed) for seed in SEEDS)
            cells.append(f"{worst_ratio:.2f}")
        table.add(n_features, *cells)


def overlap_error(seed: int, jitter_std: float) -> float:
    """Give the error against the true signal, when each group shares a column with the next."""
    rng = np.random.default_rng(seed)
    n_train = 80
    n_test = 1000
    n_tasks = 3
    # The last column of each group is the first column of the next.
    first_columns = (OVERLAPPING_GROUP_SIZE - 1) * np.arange(N_OVERLAPPING_GROUPS)
    columns_by_group = first_columns[:, None] + np.arange(OVERLAPPING_GROUP_SIZE)
    n_distinct = columns_by_group.max() + 1

    distinct_features = rng.normal(size=(n_train + n_test, n_distinct))
    W = np.zeros((n_distinct, n_tasks))
    for active_group in (2, 15):
        W[columns_by_group[active_group]] = rng.normal(size=(OVERLAPPING_GROUP_SIZE, n_tasks))
    signal = distinct_features @ W
    X = distinct_features[:, columns_by_group.ravel()]
    X = X + jitter_std * rng.normal(size=X.shape)
    Y = signal[:n_train] + 0.5 * rng.normal(size=(n_train, n_tasks))

    groups = np.repeat(np.arange(N_OVERLAPPING_GROUPS), OVERLAPPING_GROUP_SIZE)
    regressor = SparseMultiTaskRegressor(groups=groups).fit(X[:n_train], Y)
    return np.mean((regressor.predict(X[n_train:]) - signal[n_train:]) ** 2)


def overlapping_groups() -> None:
    """Compare groups that share exact duplicates with groups that share jittered copies."""
    table = Table("overlap", "Shared columns", "Error")
    for name, jitter_std in [("Exact duplicates", 0), ("Jittered", JITTER_STD)]:
        table.add(name, mean_and_error([overlap_error(seed, jitter_std) for seed in SEEDS]))


def covered_test_targets(data: Simulation, Y: np.ndarray) -> np.ndarray:
    """Fit these training targets, and mark the test targets that lie in their 95% intervals."""
    lower, upper = SparseMultiTaskRegressor().fit(data.X, Y).predict_interval(data.X_test)
    return (lower < data.Y_test) & (data.Y_test < upper)


def coverage_with_ten_rows(shape: tuple[int, int, int], seed: int) -> float:
    data = simulate(10, *shape, seed=seed)
    return covered_test_targets(data, data.Y).mean()


def coverage_of_rare_task(shape: tuple[int, int, int], seed: int) -> float:
    """Give the coverage of the first task, when it is observed in only 8 of 100 rows."""
    data = simulate(100, *shape, seed=seed)
    Y = data.Y.copy()
    Y[8:, 0] = np.nan
    return covered_test_targets(data, Y)[:, 0].mean()


def few_rows() -> None:
    """Check the coverage of predictive intervals when a task has very few observations."""
    table = Table("few-rows", "Features, tasks, active", "10 rows", "A task with 8")
    seeds = range(N_FEW_ROWS_SEEDS)
    for shape in FEW_ROWS_SHAPES:
        with_ten_rows = np.mean([coverage_with_ten_rows(shape, seed) for seed in seeds])
        of_rare_task = np.mean([coverage_of_rare_task(shape, seed) for seed in seeds])
        table.add(shape, f"{with_ten_rows:.1%}", f"{of_rare_task:.1%}")


def replicated_targets() -> None:
    """Check the error and the selection when a target is given twice, or tasks outnumber rows."""
    table = Table("replicates", "Data", "Error", "Active features selected")
    # Each case has a shape, and the columns of Y that are fitted.
    cases = {
        "100×300×5": ((100, 300, 5), slice(None)),
        "The same, with one target twice": ((100, 300, 5), [0, 1, 2, 3, 4, 0]),
        "60×200×150": ((60, 200, 150), slice(None)),
    }
    for name, ((n_rows, n_features, n_tasks), fitted_tasks) in cases.items():
        errors = []
        recalls = []
        for seed in SEEDS:
            data = simulate(n_rows, n_features, n_tasks, n_active=8, seed=seed)
            regressor = SparseMultiTaskRegressor().fit(data.X, data.Y[:, fitted_tasks])
            errors.append(data.signal_error(regressor.predict(data.X_test)[:, :n_tasks]))
            recalls.append(regressor.support_[data.active].mean())
        table.add(name, mean_and_error(errors), f"{np.mean(recalls):.0%}")


PARTS = {
    "some": effects_on_some_tasks,
    "genotypes": linked_genotypes,
    "given": cadmium_given_other_metals,
    "labels": labels_given_other_labels,
    "contrast": collinear_contrast,
    "overlap": overlapping_groups,
    "few": few_rows,
    "replicates": replicated_targets,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
