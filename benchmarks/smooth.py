"""Measure curves, interactions and dependence, beside trees and support vector machines.

    SBMTL_DATA=DIR uv run --with lightgbm python benchmarks/smooth.py [PART ...]

The parts are trees, labels, linear, dependence and time.
"""

import sys
import time
import warnings
from typing import Any

import numpy as np
import pandas as pd
import peers
import problems
from row_designs import autoregressive
from scipy.spatial.distance import cdist
from scipy.stats import gmean
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from tables import Table

from sbmtl import SparseMultiTaskClassifier, SparseMultiTaskRegressor
from sbmtl.datasets import simulate

TREE_PEERS = {"Extra trees": peers.extra_trees, "LightGBM": peers.lightgbm}
# The trees are run only on data sets that have fewer features than this.
FEATURE_LIMIT_FOR_TREES = 500
# Each shape has its numbers of rows, features, tasks and active features.
LINEAR_SHAPES = [(60, 10, 3, 3), (200, 30, 4, 5), (100, 500, 5, 10), (2000, 20, 7, 8)]
LABEL_SETS = ("emotions", "scene", "yeast")

# Dependent rows have this shape, and their first features have these effects on every task.
DEPENDENT_ROWS, DEPENDENT_FEATURES, DEPENDENT_TASKS = 400, 20, 3
DEPENDENT_EFFECTS = np.linspace(0.05, 0.3, 6)

# Fits are timed at these numbers of rows, and LightGBM is tuned over these settings.
TIMED_ROWS = (2000, 8000, 32_000)
LIGHTGBM_SETTINGS = {"num_leaves": [7, 31, 127]}


def fit(X: Any, Y: np.ndarray, **options: Any) -> SparseMultiTaskRegressor:
    return SparseMultiTaskRegressor(**options).fit(X, Y)


def regressor_error(splits: list[problems.Split], smooth: bool) -> float:
    """Give the regressor's mean test error over the splits."""
    errors = []
    for split in splits:
        regressor = fit(split.X, split.Y, groups=split.groups, smooth=smooth)
        errors.append(problems.scaled_error(split, regressor.predict(split.X_test)))
    return np.mean(errors)


def peer_error(splits: list[problems.Split], peer: peers.Peer) -> float:
    """Give a peer's mean test error over the splits."""
    errors = []
    for split in splits:
        predictions = peer(split.X, split.Y, split.X_test).predictions
        errors.append(problems.scaled_error(split, predictions))
    return np.mean(errors)


def errors_of_trees(table: Table, name: str, splits: list[problems.Split]) -> list[float]:
    """Give the trees' saved errors on a data set. If it has none and is narrow, measure them."""
    saved_cells = dict(zip(table.columns, table.rows().get((name,), []), strict=False))
    saved_errors = [float(saved_cells[peer]) for peer in TREE_PEERS if saved_cells.get(peer)]
    n_features = splits[0].X.shape[1]
    if saved_errors or n_features >= FEATURE_LIMIT_FOR_TREES:
        return saved_errors
    return [peer_error(splits, peer) for peer in TREE_PEERS.values()]


def add_errors(table: Table, name: str, linear: float, smooth: float, *trees: float) -> None:
    """Add a row of errors, with empty cells if the trees were not run."""
    tree_cells = [f"{error:.4f}" for error in trees] or [""] * len(TREE_PEERS)
    table.add(name, f"{linear:.4f}", f"{smooth:.4f}", *tree_cells, f"{smooth / linear:.2f}")


def curves_against_trees() -> None:
    """Compare the errors of linear fits, smooth fits and trees on the real regression data."""
    table = Table("smooth", "Data", "Linear", "smooth=True", *TREE_PEERS, "smooth ÷ linear")
    rows_with_trees = []
    for name in problems.REGRESSION:
        splits = list(problems.real_splits(name))
        linear_error = regressor_error(splits, smooth=False)
        smooth_error = regressor_error(splits, smooth=True)
        tree_errors = errors_of_trees(table, name, splits)
        add_errors(table, name, linear_error, smooth_error, *tree_errors)
        if tree_errors:
            rows_with_trees.append([linear_error, smooth_error, *tree_errors])
    add_errors(table, f"Geometric mean, under {FEATURE_LIMIT_FOR_TREES}", *gmean(rows_with_trees))


def curves_on_linear_data() -> None:
    """Measure what ``smooth=True`` costs when no feature is curved."""
    table = Table(
        "smooth-linear", "Shape", "Error ÷ linear fit's", "Called curved or interacting", "Seconds"
    )
    for n_rows, n_features, n_tasks, n_active in LINEAR_SHAPES:
        smooth_errors = []
        linear_errors = []
        seconds = []
        n_called_curved = 0
        for seed in range(problems.N_SEEDS):
            data = simulate(n_rows, n_features, n_tasks, n_active, seed=seed)
            start = time.perf_counter()
            smooth_fit = fit(data.X, data.Y, smooth=True)
            seconds.append(time.perf_counter() - start)
            linear_fit = fit(data.X, data.Y)
            smooth_errors.append(data.signal_error(smooth_fit.predict(data.X_test)))
            linear_errors.append(data.signal_error(linear_fit.predict(data.X_test)))
            n_called_curved += smooth_fit.summary()[["curved", "interacts"]].any(axis=1).sum()
        table.add(
            f"{n_rows}×{n_features}×{n_tasks}",
            f"{sum(smooth_errors) / sum(linear_errors):.2f}",
            f"{n_called_curved} of {problems.N_SEEDS * n_features}",
            f"{np.median(seconds):.1f}",
        )


def labels_against_peers() -> None:
    """Compare log losses on the paper's label sets. Each peer has a model for each label."""
    from lightgbm import LGBMClassifier  # not a dependency of the project

    classifiers = {
        "SVC": make_pipeline(StandardScaler(), SVC(probability=True, random_state=0)),
        "Extra trees": ExtraTreesClassifier(random_state=0),
        "LightGBM": LGBMClassifier(verbose=-1, n_jobs=1),
    }
    table = Table("smooth-labels", "Data", "Linear", "smooth=True", *classifiers)
    for name in LABEL_SETS:
        (split,) = problems.real_splits(name)
        fits = (SparseMultiTaskClassifier(smooth=smooth) for smooth in (False, True))
        probabilities = [fit.fit(split.X, split.Y).posterior_.predict(split.X_test) for fit in fits]
        for peer in classifiers.values():
            by_label = [peer.fit(split.X, y).predict_proba(split.X_test)[:, 1] for y in split.Y.T]
            probabilities.append(np.column_stack(by_label))
        table.add(name, *(f"{problems.log_loss(split, each):.4f}" for each in probabilities))


def dependent_rows(kind: str, seed: int) -> tuple[pd.DataFrame, pd.DataFrame, np.ndarray]:
    """Simulate features, coordinates and targets. The features and the errors are dependent."""
    rng = np.random.default_rng(seed)
    width = DEPENDENT_FEATURES + DEPENDENT_TASKS
    if kind == "Series":
        coordinates = pd.DataFrame({"time": np.arange(DEPENDENT_ROWS)})
        fields = autoregressive(rng, DEPENDENT_ROWS, width, 0.9)
    else:
        coordinates = pd.DataFrame(rng.uniform(size=(DEPENDENT_ROWS, 2)), columns=["east", "north"])
        root = np.linalg.cholesky(np.exp(-cdist(coordinates, coordinates) / 0.25))
        fields = root @ rng.normal(size=(DEPENDENT_ROWS, width))
    features, errors = np.hsplit(fields, [DEPENDENT_FEATURES])
    signal = features[:, : len(DEPENDENT_EFFECTS)] @ DEPENDENT_EFFECTS
    Y = signal[:, None] + errors + 0.5 * rng.normal(size=errors.shape)
    return pd.DataFrame(features).add_prefix("x"), coordinates, Y


def selection_with_dependence() -> None:
    """Count true and false selections, with the coordinates as covariates and as dependence."""
    table = Table("dependence", "Rows", "Targets", "True selections", "False selections", n_keys=2)
    n_true = len(DEPENDENT_EFFECTS)
    for kind in ("Series", "Spatial fields"):
        for likelihood in ("gaussian", "probit"):
            counts = np.zeros((2, DEPENDENT_FEATURES), int)
            for seed in range(2 * problems.N_SEEDS):
                features, coordinates, Y = dependent_rows(kind, seed)
                Y = Y > 0 if likelihood == "probit" else Y
                for count, option in zip(counts, ("covariates", "dependence"), strict=True):
                    options = {option: list(coordinates), "likelihood": likelihood}
                    count += fit(features.join(coordinates), Y, **options).support_[: len(count)]
            cells = (" → ".join(map(str, part.sum(1))) for part in np.hsplit(counts, [n_true]))
            table.add(kind, likelihood, *cells)


def time_against_lightgbm() -> None:
    """Time fits of 20 features and 7 tasks, in which five features are curved and interact."""
    from lightgbm import LGBMRegressor  # not a dependency of the project

    table = Table("smooth-time", "Rows", "Seconds", "Error", "LightGBM's seconds", "Its error")
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(4, 7))
    for n_rows in TIMED_ROWS:
        X = rng.normal(size=(n_rows + 2000, 20))
        a, b, c, d, e = X[:, :5].T
        signal = np.column_stack([np.sin(a * b), np.abs(c), np.tanh(d) * e, a]) @ mixing
        Y = (signal + rng.normal(size=signal.shape))[:n_rows]
        tuned = GridSearchCV(LGBMRegressor(verbose=-1), LIGHTGBM_SETTINGS, cv=5)

        start = time.perf_counter()
        ours = fit(X[:n_rows], Y, smooth=True).predict(X[n_rows:])
        middle = time.perf_counter()
        theirs = np.column_stack([tuned.fit(X[:n_rows], y).predict(X[n_rows:]) for y in Y.T])
        end = time.perf_counter()
        errors = [f"{np.mean((each - signal[n_rows:]) ** 2):.3f}" for each in (ours, theirs)]
        table.add(
            f"{n_rows:,}", f"{middle - start:.0f}", errors[0], f"{end - middle:.0f}", errors[1]
        )


PARTS = {
    "trees": curves_against_trees,
    "labels": labels_against_peers,
    "linear": curves_on_linear_data,
    "dependence": selection_with_dependence,
    "time": time_against_lightgbm,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
