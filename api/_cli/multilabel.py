"""Yeast and Scene, and the baselines and scores of the paper's classification experiments."""

import os
import warnings
from pathlib import Path

import numpy as np
from sklearn.datasets import fetch_openml
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from .._files.dataset import read_dataset

METRICS = ("accuracy", "micro AUC", "macro AUC")
_OPENML = {"yeast": (40597, 1500, (0.0937, 0.139771)), "scene": (40595, 1211, (0.646467, 0.666435))}
"""The id, the number of training rows, and how the first of them begins."""
_FOLDS = 5


def _read_part(folder: Path, name: str) -> tuple[np.ndarray, np.ndarray]:
    for place in (folder, folder / "arff"):
        for path in (place / f"{name}.arff", place / f"{name}.arff.gz"):
            if path.is_file():
                dataset = read_dataset(path)
                return dataset.X.to_numpy(float), dataset.Y.to_numpy(float)
    raise FileNotFoundError(
        f"{folder} has no {name}.arff or {name}.arff.gz, as Mulan publishes it."
    )


def load_multilabel(name: str, folder: str | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """X, 0/1 labels, and the mask of the standard training rows."""
    if folder := folder or os.environ.get("SBMTL_DATA"):
        train, test = (_read_part(Path(folder), f"{name}-{part}") for part in ("train", "test"))
        X = np.vstack([train[0], test[0]])
        Y = np.vstack([train[1], test[1]])
        n_train = len(train[0])
        return X, Y, np.arange(len(X)) < n_train
    data_id, n_train, beginning = _OPENML[name]
    try:
        features, labels = fetch_openml(
            data_id=data_id, return_X_y=True, as_frame=True, n_retries=1
        )
    except OSError as error:
        raise OSError(
            f"Could not download {name} from OpenML ({error}). If you are offline, put Mulan's "
            f"{name}-train.arff, {name}-test.arff and {name}.xml in a folder and pass it as --data."
        ) from error
    Y = np.isin(np.char.lower(labels.to_numpy(str)), ["true", "1"]).astype(float)
    X = features.to_numpy(float)
    firsts = np.flatnonzero(np.isclose(X[:, :2], beginning, rtol=0, atol=1e-6).all(1))
    if not (first := [row for row in firsts if row in (0, len(X) - n_train)]):
        raise ValueError(
            f"OpenML's {name} does not show the standard split; pass Mulan's files as --data."
        )
    return X, Y, np.roll(np.arange(len(X)) < n_train, first[0])


def scores(Y: np.ndarray, probabilities: np.ndarray) -> dict[str, float]:
    """The paper's AUC is pooled over all cells, which is the micro average."""
    aucs = (roc_auc_score(Y, probabilities, average=average) for average in ("micro", "macro"))
    return dict(zip(METRICS, [np.mean((probabilities > 0.5) == Y), *aucs], strict=True))


def _logistic(
    X: np.ndarray, y: np.ndarray, X_test: np.ndarray, folds: object = _FOLDS
) -> np.ndarray:
    """Cross-validated on log loss. A label too rare for the folds gets its smoothed rate."""
    if min(y.sum(), len(y) - y.sum()) < _FOLDS:
        return np.full(len(X_test), (y.sum() + 0.5) / (len(y) + 1))
    scaler = StandardScaler().fit(X)
    with warnings.catch_warnings(action="ignore"), threadpool_limits(1):
        model = LogisticRegressionCV(scoring="neg_log_loss", cv=folds).fit(scaler.transform(X), y)
    return model.predict_proba(scaler.transform(X_test))[:, 1]


def per_label_logistic(X: np.ndarray, Y: np.ndarray, X_test: np.ndarray) -> np.ndarray:
    return np.column_stack([_logistic(X, y, X_test) for y in Y.T])


def pooled_logistic(X: np.ndarray, Y: np.ndarray, X_test: np.ndarray) -> np.ndarray:
    """One model for all labels. A row's cells stay in one fold."""
    fold = np.repeat(np.arange(len(X)) % _FOLDS, Y.shape[1])
    folds = [(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in range(_FOLDS)]
    probabilities = _logistic(np.repeat(X, Y.shape[1], axis=0), Y.ravel(), X_test, folds)
    return np.tile(probabilities[:, None], Y.shape[1])


def majority(X: np.ndarray, Y: np.ndarray, X_test: np.ndarray) -> np.ndarray:
    return np.tile(Y.mean(0), (len(X_test), 1))


BASELINES = {
    "per-label logistic": per_label_logistic,
    "pooled logistic": pooled_logistic,
    "majority": majority,
}
