"""The simulations and real data sets that the accuracy benchmark runs on."""

import os
import runpy
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from sbmtl.datasets import simulate

N_SEEDS = 10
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
    *("atp1d", "cookie", "enb", "jura", "mice_eqtl", "n3finemapping", "oes10", "sarcos_test"),
    *("school", "scpf", "sf2", "tecator", "yeast_cellcycle", "mice_hs"),
]
MULTILABEL = ["emotions", "enron", "flags", "scene", "yeast", "corel5k", "delicious"]


class Split(NamedTuple):
    X: np.ndarray
    Y: np.ndarray
    X_test: np.ndarray
    Y_test: np.ndarray
    groups: np.ndarray | None


def simulation(name, seed):
    shape, options = SIMULATIONS[name]
    return simulate(*shape, seed=seed, **options)


def data_path(name):
    return Path(os.environ["SBMTL_DATA"]) / f"{name}.npz"


def genotype_simulations():
    """The module that makes them, as a dict, and the peers' recorded results."""
    folder = Path(os.environ["SBMTL_DATA"]).parent / "peers"
    return runpy.run_path(str(folder / "genotypes.py")), pd.read_csv(folder / "reference.csv")


def real_splits(name, n_random=3):
    """The standard split if there is one; otherwise seeded splits that train on 70% of the rows.

    School trains on 30%, as is usual for it, and mice_hs is split once.
    Missing features get their training mean.
    """
    with np.load(data_path(name)) as file:
        X, Y = file["X"].astype(float), file["Y"].astype(float)
        groups, standard = file.get("groups"), file.get("train")
    n_random = 1 if name == "mice_hs" else n_random
    share = 0.3 if name == "school" else 0.7
    random = (
        np.random.default_rng(s).permutation(len(X)) < share * len(X) for s in range(n_random)
    )
    for train in random if standard is None else [standard.astype(bool)]:
        filled = np.where(np.isnan(X), np.nanmean(X[train], axis=0), X)
        yield Split(filled[train], Y[train], filled[~train], Y[~train], groups)


def scaled_error(split, predictions):
    """Test mean squared error of each task over its training variance, averaged over tasks."""
    errors, variances = (predictions - split.Y_test) ** 2, np.nanvar(split.Y, axis=0)
    scored = (variances > 0) & ~np.isnan(errors).all(0)
    return float(np.mean(np.nanmean(errors[:, scored], axis=0) / variances[scored]))


def log_loss(split, probabilities):
    chance = np.where(split.Y_test > 0, probabilities, 1 - probabilities)
    return float(-np.log(chance.clip(1e-15)).mean())
