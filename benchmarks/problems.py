"""This module has the simulations and real data sets that the benchmarks share, and their scores.

The real data sets are read from the folder that ``SBMTL_DATA`` names.
"""

import os
import runpy
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sbmtl.datasets import Simulation, simulate

# A figure for a simulation is a mean over this many seeds, unless its benchmark says otherwise.
N_SEEDS = 10

# Each simulation has its numbers of rows, features, tasks and active groups, and then its options.
SIMULATIONS = {
    "sparse 100×500×5": ((100, 500, 5, 10), {}),
    "strong signal 100×300×5": ((100, 300, 5, 8), {"r_squared": 0.7}),
    "correlated columns 200×1000×20": ((200, 1000, 20, 20), {"feature_correlation": 0.7}),
    "dense 100×200×10": ((100, 200, 10, 200), {"r_squared": 0.8}),
    "grouped 100×500×5": ((100, 500, 5, 4), {"group_size": 5}),
    "30% missing 150×300×10": ((150, 300, 10, 10), {"missing": 0.3}),
    "shared noise 100×500×10": ((100, 500, 10, 10), {"noise_correlation": 0.6}),
}
REGRESSION = [
    "atp1d",
    "cookie",
    "enb",
    "jura",
    "mice_eqtl",
    "n3finemapping",
    "oes10",
    "sarcos_test",
    "school",
    "scpf",
    "sf2",
    "tecator",
    "yeast_cellcycle",
    "mice_hs",
]
MULTILABEL = ["emotions", "enron", "flags", "scene", "yeast", "corel5k", "delicious"]

# A data set with no standard split gets this many seeded splits. mice_hs is large, and gets one.
N_RANDOM_SPLITS = 3
# A seeded split trains on this proportion of the rows.
TRAINING_PROPORTION = 0.7
# The school data are usually split with this proportion instead.
SCHOOL_TRAINING_PROPORTION = 0.3
# Probabilities are raised to this, so that a confident mistake has a finite log loss.
MIN_PROBABILITY = 1e-15


class Split(NamedTuple):
    """The training rows and test rows of a real data set."""

    X: np.ndarray
    Y: np.ndarray
    X_test: np.ndarray
    Y_test: np.ndarray
    groups: np.ndarray | None  # the group of each feature


def simulation(name: str, seed: int) -> Simulation:
    """Draw one of ``SIMULATIONS``."""
    sizes, options = SIMULATIONS[name]
    return simulate(*sizes, seed=seed, **options)


def data_path(name: str) -> Path:
    """Give the path of a real data set."""
    return Path(os.environ["SBMTL_DATA"]) / f"{name}.npz"


def _peers_folder() -> Path:
    return Path(os.environ["SBMTL_DATA"]).parent / "peers"


def genotype_simulations() -> dict[str, Any]:
    """Run the module that simulates traits on real genotypes, and return its variables.

    ``NAMES`` lists its designs. ``problem(name, seed)`` gives a dict of X, Y, X_test, the true
    ``signal`` of the test rows, and the true W (features × tasks).
    """
    return runpy.run_path(str(_peers_folder() / "genotypes.py"))


def some_tasks_simulations() -> dict[str, Any]:
    """Run the module that simulates effects on some of the tasks, and return its variables.

    ``KINDS`` lists its designs. ``problem(kind, seed, noise_correlation)`` gives the data, and
    ``error(estimator, data)`` the error of a fit, as a proportion of the signal's variance.
    """
    return runpy.run_path(str(Path(os.environ["SBMTL_DATA"]).parent / "cases" / "some_tasks.py"))


def recorded_peer_results() -> pd.DataFrame:
    """Read the peers' results on the genotype simulations, by problem, method and seed."""
    return pd.read_csv(_peers_folder() / "reference.csv")


def relative_signal_error(predictions: np.ndarray, signal: np.ndarray) -> float:
    """Give the mean squared error against the true signal, as a proportion of that signal."""
    return np.mean((predictions - signal) ** 2) / np.mean(signal**2)


def random_training_rows(
    n_rows: int, seed: int, proportion: float = TRAINING_PROPORTION
) -> np.ndarray:
    """Mark a random choice of this proportion of the rows."""
    return np.random.default_rng(seed).permutation(n_rows) < proportion * n_rows


def real_splits(name: str) -> Iterator[Split]:
    """Yield the standard split of a data set if it has one, and otherwise its seeded splits.

    A missing feature is replaced by its mean over the training rows.
    """
    with np.load(data_path(name)) as file:
        X = file["X"].astype(float)
        Y = file["Y"].astype(float)
        groups = file.get("groups")
        standard_split = file.get("train")

    if standard_split is not None:
        training_masks = [standard_split.astype(bool)]
    else:
        n_splits = 1 if name == "mice_hs" else N_RANDOM_SPLITS
        proportion = SCHOOL_TRAINING_PROPORTION if name == "school" else TRAINING_PROPORTION
        training_masks = [
            random_training_rows(len(X), seed, proportion) for seed in range(n_splits)
        ]

    for is_training in training_masks:
        imputed = np.where(np.isnan(X), np.nanmean(X[is_training], axis=0), X)
        yield Split(
            X=imputed[is_training],
            Y=Y[is_training],
            X_test=imputed[~is_training],
            Y_test=Y[~is_training],
            groups=groups,
        )


def scaled_error(split: Split, predictions: np.ndarray) -> float:
    """Divide each task's mean squared test error by its training variance, and average them.

    A task is left out if it is constant in the training rows, or missing in all the test rows.
    """
    squared_errors = (predictions - split.Y_test) ** 2
    variances = np.nanvar(split.Y, axis=0)
    is_scored = (variances > 0) & ~np.isnan(squared_errors).all(0)
    task_errors = np.nanmean(squared_errors[:, is_scored], axis=0)
    return float(np.mean(task_errors / variances[is_scored]))


def log_loss(split: Split, probabilities: np.ndarray) -> float:
    """Give the mean negative log probability of the test labels."""
    probability_of_truth = np.where(split.Y_test > 0, probabilities, 1 - probabilities)
    return float(-np.log(probability_of_truth.clip(MIN_PROBABILITY)).mean())
