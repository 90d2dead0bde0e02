"""Held-out accuracy and calibration, beside a baseline that ignores the features."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri
from sklearn.metrics import roc_auc_score

from sbmtl.inference._posterior import Posterior

LEVELS = np.array([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95])


class HeldOut(NamedTuple):
    n_rows: int
    continuous: list[dict[str, Any]]
    binary: list[dict[str, Any]]
    coverage: np.ndarray | None  # of central intervals at LEVELS
    reliability: np.ndarray | None  # rows of mean probability and observed rate


def _continuous(y: np.ndarray, mean: np.ndarray, std: np.ndarray, usual: float) -> dict[str, Any]:
    error, baseline = (np.sqrt(np.mean((y - guess) ** 2)) for guess in (mean, usual))
    covered = np.mean(np.abs(y - mean) <= ndtri(0.975) * std)
    return {"error": error, "baseline": baseline, "coverage": covered}


def _binary(y: np.ndarray, chance: np.ndarray, rate: float) -> dict[str, Any]:
    error, baseline = (
        -np.log(np.where(y > 0, guess, 1 - guess)).mean()
        for guess in (chance, np.clip(rate, 1e-6, 1 - 1e-6))
    )
    return {
        "error": error,
        "baseline": baseline,
        "accuracy": np.mean(y == (chance > 0.5)),
        "majority": np.mean(y == (rate > 0.5)),
        "auc": roc_auc_score(y, chance) if 0 < y.mean() < 1 else None,
    }


def score_held_out(posterior: Posterior, X: Any, Y: Any) -> HeldOut:
    """Score a posterior on rows that it was not fitted to."""
    record = posterior._record
    targets, is_probit = record.encoding.encode_targets(Y), record.encoding.is_probit
    mean, std = (part.reshape(len(part), -1) for part in posterior.predict(X, return_std=True))
    if len(mean) != len(targets):
        raise ValueError(f"X has {len(mean)} rows, but Y has {len(targets)}.")
    seen = ~np.isnan(targets)
    continuous: list[dict[str, Any]] = []
    binary: list[dict[str, Any]] = []
    for p in np.flatnonzero(seen.any(0)):
        y, guess, spread = (part[seen[:, p], p] for part in (targets, mean, std))
        row = {"task": posterior.task_names[p], "count": len(y)}
        if is_probit[p]:
            binary.append(row | _binary(y, guess, record.y_average[p]))
        else:
            continuous.append(row | _continuous(y, guess, spread, record.y_average[p]))

    coverage = reliability = None
    if continuous:
        distance = (np.abs(targets - mean) / std)[seen & ~is_probit]
        coverage = np.array([np.mean(distance <= ndtri((1 + level) / 2)) for level in LEVELS])
    if binary:
        chance, labels = mean[seen & is_probit], targets[seen & is_probit]
        bins = np.minimum((10 * chance).astype(int), 9)
        reliability = np.array(
            [(chance[bins == b].mean(), labels[bins == b].mean()) for b in np.unique(bins)]
        )
    return HeldOut(len(targets), continuous, binary, coverage, reliability)
