"""This module measures a fit's accuracy and calibration on held-out rows.

The model is compared with one or two baselines. The first always predicts the training average.
The second exists if the model has covariates, an exposure or random effects, and knows only those.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

from ..inference.data.preprocessing import Preprocessing
from ..inference.data.random_effects import RandomEffectTerm
from ..inference.data.rows import paired_targets
from ..inference.data.tables import Table
from ..inference.posterior.fit import Fit
from ..inference.posterior.prediction import predict_from_covariates
from ..inference.public import Posterior, fit_of
from ..models.likelihoods import Censored, Gaussian
from .meaning import is_fitted_in_logs

# Calibration is checked for central intervals of these probabilities. The tables show the last.
INTERVAL_LEVELS = np.array([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95])
# The calibration of labels is checked in this many bins of probability, of equal width.
_N_PROBABILITY_BINS = 10
# The model is called better than a baseline if a one-sided paired t test says so at the 5% level.
_CONFIDENCE_OF_GAIN = 0.95
# A baseline gives every label at least this probability, so that its log loss is finite.
_MIN_BASELINE_PROBABILITY = 1e-6


class HeldOutScores(NamedTuple):
    """The scores of a fit on held-out rows.

    ``continuous`` and ``binary`` have a dict for each task that has a held-out value. It holds the
    ``task``, the ``count`` of values, the errors of the ``model``, of the ``baseline`` and of any
    ``covariates`` alone, and whether the model ``is_better`` than both. The error is
    the RMSE of a continuous task, which also has the ``coverage`` of its 95% intervals. It is the
    log loss of a binary task, which also has its ``accuracy``, that of the ``majority`` label, and
    its ``auc``.
    """

    n_rows: int
    continuous: list[dict[str, Any]]
    binary: list[dict[str, Any]]
    coverage: np.ndarray | None  # of the central intervals at INTERVAL_LEVELS
    reliability: np.ndarray | None  # each bin's mean probability and observed frequency, (bins, 2)
    observed: np.ndarray  # N×P
    predicted: np.ndarray  # N×P


def score_held_out(posterior: Posterior, X: Table, Y: Table) -> HeldOutScores:
    """Score a posterior on rows that it was not fitted to."""
    fit = fit_of(posterior)
    preprocessing = fit.preprocessing
    mean, std = posterior.predict(X, return_std=True)
    n_rows = len(mean)
    mean = mean.reshape(n_rows, -1)
    std = std.reshape(n_rows, -1)
    targets = paired_targets(preprocessing.encoding, X, Y, n_rows)
    is_observed = ~np.isnan(targets)
    is_label = preprocessing.likelihoods.is_label
    is_covered = _is_in_intervals(posterior, X, targets, mean, std)

    predictions = {
        "model": mean,
        "baseline": np.broadcast_to(_training_averages(preprocessing), mean.shape),
    }
    if describe_baseline_inputs(fit):
        predictions["covariates"] = predict_from_covariates(fit, X)

    continuous: list[dict[str, Any]] = []
    binary: list[dict[str, Any]] = []
    for task in np.flatnonzero(is_observed.any(axis=0)).tolist():
        rows = is_observed[:, task]
        y = targets[rows, task]
        task_predictions = {name: values[rows, task] for name, values in predictions.items()}
        heading = {"task": posterior.task_names[task], "count": len(y)}
        if is_label[task]:
            binary.append(heading | _score_binary(y, task_predictions))
        else:
            scores = _score_continuous(y, task_predictions, is_covered[-1, rows, task])
            continuous.append(heading | scores)

    coverage = None
    is_checked = is_observed & _is_continuous(preprocessing)
    if is_checked.any():
        coverage = is_covered[:, is_checked].mean(axis=1)
    reliability = None
    if binary:
        is_observed_label = is_observed & is_label
        reliability = _reliability_curve(targets[is_observed_label], mean[is_observed_label])
    return HeldOutScores(
        n_rows, continuous, binary, coverage, reliability, observed=targets, predicted=mean
    )


def describe_baseline_inputs(fit: Fit) -> str:
    """Say what the second baseline knows, such as "covariates and exposure", or "" if nothing."""
    preprocessing = fit.preprocessing
    inputs = []
    if (preprocessing.group_of_feature < 0).any():
        inputs.append("covariates")
    if preprocessing.encoding.exposure is not None:
        inputs.append("exposure")
    if preprocessing.encoding.terms_of(RandomEffectTerm):
        inputs.append("random effects")
    if preprocessing.encoding.coordinates:
        inputs.append("time or place")
    return " and ".join(", ".join(inputs).rsplit(", ", 1))


def _training_averages(preprocessing: Preprocessing) -> np.ndarray:
    """Give each task's training average. For a task in logs, it is the mean of a log-normal."""
    averages = preprocessing.y_average.copy()
    in_logs = [is_fitted_in_logs(likelihood) for likelihood in preprocessing.likelihoods.by_task]
    averages[in_logs] = np.exp(averages[in_logs] + preprocessing.y_scale[in_logs] ** 2 / 2)
    return averages


def _is_continuous(preprocessing: Preprocessing) -> np.ndarray:
    """Mark the tasks that do not come in steps, so that any interval can hold what it states."""
    likelihoods = preprocessing.likelihoods
    return likelihoods.has_noise & [not isinstance(each, Censored) for each in likelihoods.by_task]


def _is_in_intervals(
    posterior: Posterior, X: Table, targets: np.ndarray, mean: np.ndarray, std: np.ndarray
) -> np.ndarray:
    """Say whether each target is in its central interval at each level, (levels, N, P).

    A Gaussian task's intervals are taken to be normal. Other tasks need their own quantiles, and
    those that come in steps are checked only at the last level.
    """
    normal_quantiles = ndtri((1 + INTERVAL_LEVELS) / 2)
    is_covered = np.abs(targets - mean) <= normal_quantiles[:, None, None] * std

    likelihoods = fit_of(posterior).preprocessing.likelihoods
    is_gaussian = np.array([likelihood == Gaussian() for likelihood in likelihoods.by_task])
    needs_quantiles = ~is_gaussian & ~likelihoods.is_label
    needs_every_level = (needs_quantiles & _is_continuous(fit_of(posterior).preprocessing)).any()
    for is_covered_at_level, level in zip(is_covered, INTERVAL_LEVELS, strict=True):
        if needs_every_level or (needs_quantiles.any() and level == INTERVAL_LEVELS[-1]):
            lower, upper = posterior.predict_interval(X, level)
            lower = lower.reshape(targets.shape)
            upper = upper.reshape(targets.shape)
            is_between = (lower <= targets) & (targets <= upper)
            is_covered_at_level[:, needs_quantiles] = is_between[:, needs_quantiles]
    return is_covered


def _score_continuous(
    y: np.ndarray, predictions: dict[str, np.ndarray], is_covered: np.ndarray
) -> dict[str, Any]:
    """Score a continuous task by the root mean square error, and by its intervals' coverage."""
    squared_errors = {name: (y - predicted) ** 2 for name, predicted in predictions.items()}
    scores = {name: np.sqrt(squares.mean()) for name, squares in squared_errors.items()}
    return scores | {"is_better": _beats_baselines(squared_errors), "coverage": is_covered.mean()}


def _score_binary(y: np.ndarray, probabilities: dict[str, np.ndarray]) -> dict[str, Any]:
    """Score a binary task by the log loss, the accuracy and the area under the ROC curve."""
    log_losses = {}
    for name, probability in probabilities.items():
        probability_of_outcome = np.where(y, probability, 1 - probability)
        if name != "model":
            probability_of_outcome = probability_of_outcome.clip(_MIN_BASELINE_PROBABILITY)
        log_losses[name] = -np.log(probability_of_outcome)

    from sklearn.metrics import roc_auc_score  # is slow to import

    scores = {name: losses.mean() for name, losses in log_losses.items()}
    has_both_labels = 0 < y.mean() < 1
    return scores | {
        "is_better": has_both_labels and _beats_baselines(log_losses),
        "accuracy": np.mean(y == (probabilities["model"] > 0.5)),
        "majority": np.mean(y == (probabilities["baseline"] > 0.5)),
        "auc": roc_auc_score(y, probabilities["model"]) if has_both_labels else None,
    }


def _beats_baselines(losses: dict[str, np.ndarray]) -> bool:
    """Say whether the model's losses are clearly below those of every baseline."""
    gains = np.array([losses[name] - losses["model"] for name in losses if name != "model"])
    n_rows = gains.shape[1]
    if n_rows < 2:
        return False
    critical_value = stdtrit(n_rows - 1, _CONFIDENCE_OF_GAIN)
    return bool((gains.mean(1) * np.sqrt(n_rows) > critical_value * gains.std(1, ddof=1)).all())


def _reliability_curve(labels: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Give the mean probability and the frequency of positive labels in each bin, (bins, 2)."""
    from sklearn.calibration import calibration_curve  # is slow to import

    frequencies, mean_probabilities = calibration_curve(
        labels, probabilities, pos_label=1, n_bins=_N_PROBABILITY_BINS, strategy="uniform"
    )
    return np.column_stack([mean_probabilities, frequencies])
