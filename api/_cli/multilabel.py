"""This module has the data, baselines and scores of the paper's classification experiments.

The data sets, Yeast and Scene, are published by the Mulan project with a *standard split* into
training and test rows. OpenML has the same rows, in one table.
"""

import os
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.datasets import fetch_openml
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from .._files.dataset import read_dataset

METRICS = ("accuracy", "micro AUC", "macro AUC")

# The logistic baselines choose their penalty by cross-validation with this many folds.
_N_FOLDS = 5
# The published features have six decimals.
_FEATURE_TOLERANCE = 1e-6


class MultiLabelData(NamedTuple):
    """All rows of a data set, and its standard split."""

    X: np.ndarray
    Y: np.ndarray  # 0 or 1
    is_training: np.ndarray


class _OpenMLEntry(NamedTuple):
    """Where OpenML has a data set, and how to find the standard split in it."""

    data_id: int
    n_training_rows: int
    first_training_values: tuple[float, float]  # the first two features of the first training row


_OPENML_ENTRIES = {
    "yeast": _OpenMLEntry(40597, n_training_rows=1500, first_training_values=(0.0937, 0.139771)),
    "scene": _OpenMLEntry(40595, n_training_rows=1211, first_training_values=(0.646467, 0.666435)),
}


def load_multilabel(name: str, folder: str | None) -> MultiLabelData:
    """Load "yeast" or "scene" from a folder, or else from that of SBMTL_DATA, or from OpenML."""
    folder = folder or os.environ.get("SBMTL_DATA")
    if not folder:
        return _download(name)
    X_train, Y_train = _read_arff(Path(folder), f"{name}-train")
    X_test, Y_test = _read_arff(Path(folder), f"{name}-test")
    X = np.vstack([X_train, X_test])
    Y = np.vstack([Y_train, Y_test])
    return MultiLabelData(X, Y, is_training=np.arange(len(X)) < len(X_train))


def _read_arff(folder: Path, stem: str) -> tuple[np.ndarray, np.ndarray]:
    """Read X and Y from one of Mulan's files, in the folder or in its subfolder ``arff``."""
    for directory in (folder, folder / "arff"):
        for path in (directory / f"{stem}.arff", directory / f"{stem}.arff.gz"):
            if path.is_file():
                dataset = read_dataset(path)
                return dataset.X.to_numpy(float), dataset.Y.to_numpy(float)
    raise FileNotFoundError(
        f"{folder} has no {stem}.arff or {stem}.arff.gz, as Mulan publishes it."
    )


def _download(name: str) -> MultiLabelData:
    """Download a data set from OpenML, where the training rows come either first or last."""
    entry = _OPENML_ENTRIES[name]
    try:
        features, labels = fetch_openml(
            data_id=entry.data_id, return_X_y=True, as_frame=True, n_retries=1
        )
    except OSError as error:
        raise OSError(
            f"Could not download {name} from OpenML ({error}). If you are offline, put Mulan's "
            f"{name}-train.arff, {name}-test.arff and {name}.xml in a folder and pass it as --data."
        ) from error
    X = features.to_numpy(float)
    Y = np.isin(np.char.lower(labels.to_numpy(str)), ["true", "1"]).astype(float)

    is_close = np.isclose(X[:, :2], entry.first_training_values, rtol=0, atol=_FEATURE_TOLERANCE)
    n_test_rows = len(X) - entry.n_training_rows
    for first_row in np.flatnonzero(is_close.all(axis=1)):
        if first_row in (0, n_test_rows):
            is_training = np.zeros(len(X), dtype=bool)
            is_training[first_row : first_row + entry.n_training_rows] = True
            return MultiLabelData(X, Y, is_training)
    raise ValueError(
        f"OpenML's {name} does not show the standard split; pass Mulan's files as --data."
    )


def score_labels(Y: np.ndarray, probabilities: np.ndarray) -> dict[str, float]:
    """Give each of ``METRICS``. The paper's AUC pools all observations, so it is the micro AUC."""
    return {
        "accuracy": np.mean((probabilities > 0.5) == Y),
        "micro AUC": roc_auc_score(Y, probabilities, average="micro"),
        "macro AUC": roc_auc_score(Y, probabilities, average="macro"),
    }


# Each baseline learns from X and Y, and gives the probability of every label for X_test.


def _predict_per_label_logistic(X: np.ndarray, Y: np.ndarray, X_test: np.ndarray) -> np.ndarray:
    """Predict with a separate logistic regression for each label."""
    return np.column_stack([_predict_logistic(X, y, X_test, folds=_N_FOLDS) for y in Y.T])


def _predict_pooled_logistic(X: np.ndarray, Y: np.ndarray, X_test: np.ndarray) -> np.ndarray:
    """Predict with one logistic regression for all labels. A row's labels stay in one fold."""
    n_labels = Y.shape[1]
    fold_of_observation = np.repeat(np.arange(len(X)) % _N_FOLDS, n_labels)
    folds = [
        (np.flatnonzero(fold_of_observation != fold), np.flatnonzero(fold_of_observation == fold))
        for fold in range(_N_FOLDS)
    ]
    repeated_rows = np.repeat(X, n_labels, axis=0)
    probabilities = _predict_logistic(repeated_rows, Y.ravel(), X_test, folds=folds)
    return np.tile(probabilities[:, None], n_labels)


def _predict_majority(X: np.ndarray, Y: np.ndarray, X_test: np.ndarray) -> np.ndarray:
    """Predict each label's training frequency, whatever the features."""
    return np.tile(Y.mean(axis=0), (len(X_test), 1))


def _predict_logistic(
    X: np.ndarray,
    y: np.ndarray,
    X_test: np.ndarray,
    *,
    folds: int | list[tuple[np.ndarray, np.ndarray]],
) -> np.ndarray:
    """Predict one label by a logistic regression whose penalty is cross-validated on log loss.

    A label that is too rare for the folds gets its smoothed frequency.
    """
    n_positive = y.sum()
    n_negative = len(y) - n_positive
    if min(n_positive, n_negative) < _N_FOLDS:
        return np.full(len(X_test), (n_positive + 0.5) / (len(y) + 1))
    scaler = StandardScaler().fit(X)
    with warnings.catch_warnings(action="ignore"), threadpool_limits(1):
        model = LogisticRegressionCV(scoring="neg_log_loss", cv=folds).fit(scaler.transform(X), y)
    return model.predict_proba(scaler.transform(X_test))[:, 1]


BASELINES = {
    "per-label logistic": _predict_per_label_logistic,
    "pooled logistic": _predict_pooled_logistic,
    "majority": _predict_majority,
}
