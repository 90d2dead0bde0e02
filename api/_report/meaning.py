"""What a weight means, in words and in the user's units."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from ..inference.data.preprocessing import Preprocessing
from ..inference.data.tables import level_name
from ..inference.posterior.fit import Fit
from ..models.likelihoods import Censored, Gaussian, Likelihood, LogNormal, Ordinal, StudentT


def is_logged(likelihood: Likelihood) -> bool:
    return isinstance(likelihood, LogNormal) or getattr(likelihood, "log", False)


def _comparison(record: Preprocessing, feature: int) -> tuple[str, float, float]:
    """In words, and the feature's distance from its mean before and after.

    A number takes a round step of at most half its range.
    """
    column = record.encoding.column_of_feature[feature]
    name, levels = record.encoding.columns[column], record.encoding.levels[column]
    indicator, mean = record.encoding.features[feature], record.x_mean[feature]
    if levels and len(levels) == 2:
        return f"With {indicator} rather than {levels[0]}", -mean, 1 - mean
    if levels:
        return f"With {indicator} rather than an average {name}", 0.0, 1.0
    span = record.feature_model.span[feature]
    if span in (0, 1):
        return f"With 1 more of {name}", -(mean % 1), 1 - mean % 1
    step = 10 ** np.floor(np.log10(span / 2))
    return f"With {step:g} more of {name}", 0.0, step


def _latent_std(fit: Fit, task: int) -> float:
    """Across the training rows, of the value that is cut into labels or levels."""
    record, explained = fit.preprocessing, fit.selection.explained
    variances = np.diag(fit.estimates.noise) if explained is None else explained.sum(1)
    return float(record.y_scale[task] * np.sqrt(record.all_tasks(variances, fill=1.0)[task]))


def meaning(fit: Fit, row: Mapping[str, Any]) -> str:
    """Of a row of the summary: a difference, a ratio, or a change in the average probability."""
    record, encoding, name = fit.preprocessing, fit.preprocessing.encoding, row["task"]
    if row.get("curved"):
        return f"The effect of {row['feature']} is curved: see the curves below."
    task = encoding.tasks.index(name)
    comparison, before, after = _comparison(record, encoding.features.index(row["feature"]))
    weights = np.array([row["coef"], row["lower"], row["upper"]])
    likelihood, changes = record.likelihoods.of_task[task], weights * (after - before)
    if record.likelihoods.is_label[task] or isinstance(likelihood, Ordinal):
        target, rate, event = encoding.target_of_task[task], record.y_average[task], name
        if isinstance(likelihood, Ordinal):
            rate, event = 0.5, f"a level of {name} above the usual"
        elif len(encoding.tasks_of_target[target]) == 1:
            event = f"{name}={level_name(encoding.classes(target)[1])}"
        shifts = np.append(0, changes) + weights[0] * before
        chances = 100 * ndtr(ndtri(rate) + shifts / _latent_std(fit, task))
        words = "the chance of {} goes from {:.3g}% to {:.3g}% ({:.3g}% to {:.3g}%)"
        return f"{comparison}, {words.format(event, *chances)}."
    if likelihood._is_whole or is_logged(likelihood):
        subject = f"the rate of {name}" if likelihood._is_whole else name
        words = "{} is {:.3g} times as high ({:.3g} to {:.3g})"
        return f"{comparison}, {words.format(subject, *np.exp(changes))}."
    is_direct = isinstance(likelihood, Gaussian | StudentT | Censored)
    subject = name if is_direct else f"the linear predictor of {name}"
    sign, direction = (1, "higher") if changes[0] >= 0 else (-1, "lower")
    size, ends = sign * changes[0], np.sort(sign * changes[1:]) + 0.0
    return f"{comparison}, {subject} is {size:.3g} {direction} ({ends[0]:.3g} to {ends[1]:.3g})."
