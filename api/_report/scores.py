"""Held-out accuracy and calibration, beside a baseline that knows only the covariates."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit
from sklearn.calibration import calibration_curve
from sklearn.metrics import roc_auc_score

from ..inference.data.preprocessing import Preprocessing
from ..inference.data.rows import paired_targets
from ..inference.data.tables import Table
from ..inference.data.terms import RandomEffect
from ..inference.posterior.fit import Fit
from ..inference.posterior.prediction import predict_from_covariates
from ..inference.public import Posterior, fit_of
from ..models.likelihoods import Gaussian
from .meaning import is_logged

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


def _against_baselines(
    losses: np.ndarray, average: Callable[[np.ndarray], float]
) -> dict[str, Any]:
    """``losses`` are those of the model, of the training average, and of any covariates alone."""
    names = "error", "baseline", "covariates"
    found = dict(zip(names, map(average, losses), strict=False))
    return found | {"is_better": _is_clear(losses[-1] - losses[0])}


def _continuous(y: np.ndarray, guesses: np.ndarray, covered: np.ndarray) -> dict[str, Any]:
    errors = _against_baselines((y - guesses) ** 2, lambda squares: np.sqrt(squares.mean()))
    return errors | {"coverage": covered.mean()}


def _binary(y: np.ndarray, guesses: np.ndarray) -> dict[str, Any]:
    (probability, rate, *_), has_both = guesses, 0 < y.mean() < 1
    chances = np.where(y, guesses, 1 - guesses)
    chances[1:] = chances[1:].clip(1e-6)
    losses = _against_baselines(-np.log(chances), np.mean)
    return losses | {
        "accuracy": np.mean(y == (probability > 0.5)),
        "majority": np.mean(y == (rate > 0.5)),
        "auc": roc_auc_score(y, probability) if has_both else None,
        "is_better": has_both and losses["is_better"],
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


def _usual(record: Preprocessing) -> np.ndarray:
    """The training averages. Of a target that is fitted in logs, it is that of a log-normal."""
    averages, in_logs = record.y_average.copy(), list(map(is_logged, record.likelihoods.of_task))
    averages[in_logs] = np.exp((averages + record.y_scale**2 / 2)[in_logs])
    return averages


def known_columns(fit: Fit) -> str:
    """What a baseline knows beside the training average, in words; empty if nothing."""
    encoding = fit.preprocessing.encoding
    parts = {
        "covariates": (fit.preprocessing.group_of_feature < 0).any(),
        "exposure": encoding.exposure is not None,
        "random effects": encoding.terms_of(RandomEffect),
    }
    return " and ".join(name for name, is_there in parts.items() if is_there)


def score_held_out(posterior: Posterior, X: Table, Y: Table) -> HeldOut:
    """Score a posterior on rows that it was not fitted to."""
    record = fit_of(posterior).preprocessing
    mean, std = (part.reshape(len(part), -1) for part in posterior.predict(X, return_std=True))
    targets = paired_targets(record.encoding, X, Y, len(mean))
    is_label = record.likelihoods.is_label
    seen, inside = ~np.isnan(targets), _inside(posterior, X, targets, mean, std)
    continuous: list[dict[str, Any]] = []
    binary: list[dict[str, Any]] = []
    guesses = [mean, np.broadcast_to(_usual(record), mean.shape)]
    if known_columns(fit_of(posterior)):
        guesses.append(predict_from_covariates(fit_of(posterior), X))
    for p in np.flatnonzero(seen.any(0)).tolist():
        y, covered = targets[seen[:, p], p], inside[-1, seen[:, p], p]
        own = np.array([guess[seen[:, p], p] for guess in guesses])
        row = {"task": posterior.task_names[p], "count": len(y)}
        if is_label[p]:
            binary.append(row | _binary(y, own))
        else:
            continuous.append(row | _continuous(y, own, covered))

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
