"""Held-out accuracy and calibration, beside a baseline that ignores the features."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit
from sklearn.calibration import calibration_curve
from sklearn.metrics import roc_auc_score

from sbmtl.inference._data.preprocessing import Preprocessing
from sbmtl.inference._data.rows import paired_targets
from sbmtl.inference._data.tables import Table
from sbmtl.inference._posterior import Posterior, fit_of
from sbmtl.models.likelihoods import Gaussian, LogNormal

LEVELS = np.array([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95])


class HeldOut(NamedTuple):
    n_rows: int
    continuous: list[dict[str, Any]]
    binary: list[dict[str, Any]]
    coverage: np.ndarray | None  # of central intervals at LEVELS
    reliability: np.ndarray | None  # rows of mean probability and observed rate
    observed: np.ndarray  # N×P
    predicted: np.ndarray


def _is_clear(gains: np.ndarray) -> bool:
    """Whether the mean gain over the baseline, row by row, is beyond chance at the 5% level."""
    if len(gains) < 2:
        return False
    return bool(
        gains.mean() * np.sqrt(len(gains)) > stdtrit(len(gains) - 1, 0.95) * gains.std(ddof=1)
    )


def _continuous(
    y: np.ndarray, mean: np.ndarray, covered: np.ndarray, usual: float
) -> dict[str, Any]:
    error, baseline = (np.sqrt(np.mean((y - guess) ** 2)) for guess in (mean, usual))
    is_better = _is_clear((y - usual) ** 2 - (y - mean) ** 2)
    return {
        "error": error,
        "baseline": baseline,
        "coverage": covered.mean(),
        "is_better": is_better,
    }


def _binary(y: np.ndarray, probability: np.ndarray, rate: float) -> dict[str, Any]:
    usual = np.full(len(y), np.clip(rate, 1e-6, 1 - 1e-6))
    losses, baseline = (-np.log(np.where(y, guess, 1 - guess)) for guess in (probability, usual))
    return {
        "error": losses.mean(),
        "baseline": baseline.mean(),
        "accuracy": np.mean(y == (probability > 0.5)),
        "majority": np.mean(y == (rate > 0.5)),
        "auc": roc_auc_score(y, probability) if 0 < y.mean() < 1 else None,
        "is_better": 0 < y.mean() < 1 and _is_clear(baseline - losses),
    }


def _inside(
    posterior: Posterior, X: Table, targets: np.ndarray, mean: np.ndarray, std: np.ndarray
) -> np.ndarray:
    """Whether each target is in its central interval at each level, (levels, N, P)."""
    inside = np.abs(targets - mean) <= ndtri((1 + LEVELS[:, None, None]) / 2) * std
    likelihoods = fit_of(posterior).preprocessing.likelihoods
    is_other = (
        np.array([likelihood != Gaussian() for likelihood in likelihoods.of_task])
        & ~likelihoods.is_label
    )
    for own, level in zip(inside, LEVELS if is_other.any() else (), strict=False):
        lower, upper = (end.reshape(mean.shape) for end in posterior.predict_interval(X, level))
        own[:, is_other] = ((lower <= targets) & (targets <= upper))[:, is_other]
    return inside


def _usual(record: Preprocessing, p: int) -> float:
    """The training average. Of a target that is fitted in logs, it is that of a log-normal."""
    is_logged = record.likelihoods.of_task[p] == LogNormal() or getattr(
        record.likelihoods.of_task[p], "log", False
    )
    return (
        np.exp(record.y_average[p] + record.y_scale[p] ** 2 / 2)
        if is_logged
        else record.y_average[p]
    )


def score_held_out(posterior: Posterior, X: Table, Y: Table) -> HeldOut:
    """Score a posterior on rows that it was not fitted to."""
    record = fit_of(posterior).preprocessing
    mean, std = (part.reshape(len(part), -1) for part in posterior.predict(X, return_std=True))
    targets = paired_targets(record.encoding, X, Y, len(mean))
    is_label = record.likelihoods.is_label
    seen, inside = ~np.isnan(targets), _inside(posterior, X, targets, mean, std)
    continuous: list[dict[str, Any]] = []
    binary: list[dict[str, Any]] = []
    for p in np.flatnonzero(seen.any(0)).tolist():
        y, guess, covered = (part[seen[:, p], p] for part in (targets, mean, inside[-1]))
        row = {"task": posterior.task_names[p], "count": len(y)}
        if is_label[p]:
            binary.append(row | _binary(y, guess, record.y_average[p]))
        else:
            continuous.append(row | _continuous(y, guess, covered, _usual(record, p)))

    coverage = reliability = None
    if continuous:
        coverage = inside[:, seen & ~is_label].mean(1)
    if binary:
        cells = seen & is_label
        rates, stated = calibration_curve(
            targets[cells], mean[cells], pos_label=1, n_bins=10, strategy="uniform"
        )
        reliability = np.column_stack([stated, rates])
    return HeldOut(len(targets), continuous, binary, coverage, reliability, targets, mean)
