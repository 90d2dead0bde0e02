"""This module holds the command cv, which scores a model on rows that its fits did not see."""

import dataclasses
import warnings
from argparse import Namespace
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold

import sbmtl

from .._files.csv_output import write_csv
from .._files.dataset import Dataset
from ..inference.data.encoding import subjects_of
from ..inference.data.rows import paired_targets
from ..inference.posterior.prediction import log_predictives
from ..inference.public import Posterior, fit_of
from ..models.likelihoods import Gaussian, StudentT
from .console import Console, say
from .files import check_outputs, data_paths, read_training_data
from .fitting import fit_as_asked, take_rows

# The baseline is a fit whose only feature is a constant of this name.
_CONSTANT = "(constant)"


class _Losses(NamedTuple):
    """These describe each held-out row and target, N×targets, with NaN where it is missing."""

    loss: np.ndarray  # the squared error of a measurement, and otherwise minus the log probability
    label: np.ndarray  # 0 or 1, for a binary target
    probability: np.ndarray  # of that label being 1


def _is_measurement(likelihood: object) -> bool:
    return type(likelihood) in (Gaussian, StudentT)


def _losses(posterior: Posterior, held_out: Dataset) -> _Losses:
    fit = fit_of(posterior)
    encoding = fit.preprocessing.encoding
    X, Y = held_out.X, held_out.Y
    targets = paired_targets(encoding, X, Y, len(Y))
    mean = posterior.predict(X).reshape(targets.shape)
    is_measurement = list(map(_is_measurement, encoding.likelihoods.by_task))
    by_task = np.where(is_measurement, (targets - mean) ** 2, -log_predictives(fit, X, Y))

    # A target with classes is scored in the task of the class that was observed.
    first_tasks = [tasks.start for tasks in encoding.tasks_of_target]
    is_binary = (encoding.likelihoods.is_label & ~encoding.likelihoods.is_class)[first_tasks]
    labels = np.where(is_binary, targets[:, first_tasks], np.nan)
    return _Losses(np.fmax.reduceat(by_task, first_tasks, axis=1), labels, mean[:, first_tasks])


def _without_features(dataset: Dataset) -> Dataset:
    """Keep only the targets and any exposure."""
    X = pd.DataFrame({_CONSTANT: 0.0}, index=dataset.Y.index)
    if dataset.exposure is not None:
        X[dataset.exposure] = dataset.X[dataset.exposure].to_numpy()
    return Dataset(
        X,
        dataset.Y,
        dataset.likelihood,
        sample_weight=dataset.sample_weight,
        exposure=dataset.exposure,
    )


def _row_of_table(
    is_measurement: bool, losses: _Losses, baseline: np.ndarray, subjects: np.ndarray
) -> dict[str, object]:
    """Score one target. The standard error is that of its gain over the baseline, by subject."""
    is_observed = ~np.isnan(losses.loss)
    loss, baseline = losses.loss[is_observed], baseline[is_observed]
    gains = baseline - loss
    by_subject = np.bincount(subjects[is_observed], gains - gains.mean())
    score, baseline_score = loss.mean(), baseline.mean()
    standard_error = np.linalg.norm(by_subject) / len(loss)
    if is_measurement:
        score, baseline_score = score**0.5, baseline_score**0.5
        standard_error /= score + baseline_score or 1
    labels = losses.label[is_observed]
    has_both_labels = 0 < labels.mean() < 1
    return {
        "count": len(loss),
        "measure": "rmse" if is_measurement else "log_loss",
        "score": score,
        "baseline": baseline_score,
        "standard_error": standard_error,
        "auc": roc_auc_score(labels, losses.probability[is_observed]) if has_both_labels else None,
    }


def cv(arguments: Namespace, console: Console) -> None:
    """Write each target's cross-validated score, beside that of a fit without features."""
    if arguments.dask:
        raise ValueError("cv needs the rows in memory, so it cannot be used with --dask.")
    check_outputs(outputs=[arguments.out], inputs=[*data_paths(arguments), arguments.groups])
    dataset = read_training_data(arguments)
    console.say_notices(dataset.notices)
    dataset = dataclasses.replace(dataset, notices=())
    subjects = subjects_of(dataset.X, dataset.random_effects)
    unit = "rows" if subjects is None else "levels of the random effect"
    if subjects is None:
        subjects = np.arange(len(dataset.Y))
    if not 2 <= arguments.folds <= subjects.max() + 1:
        raise ValueError(
            f"--folds must be from 2 to the {subjects.max() + 1:,} {unit}; got {arguments.folds}."
        )

    shape = (len(_Losses._fields), *dataset.Y.shape)
    of_model, of_baseline = np.empty(shape), np.empty(shape)
    constants = _without_features(dataset)
    splitter = GroupKFold(arguments.folds, shuffle=True, random_state=arguments.seed)
    for fold, (_, test_rows) in enumerate(splitter.split(subjects, groups=subjects), 1):
        say(f"Fitting fold {fold} of {arguments.folds} of the {unit}.")
        is_test = np.isin(np.arange(len(subjects)), test_rows)
        posterior = fit_as_asked(take_rows(dataset, ~is_test), arguments, arguments.method)
        of_model[:, is_test] = _losses(posterior, take_rows(dataset, is_test))
        with warnings.catch_warnings(action="ignore"):  # The model's own fit has given them.
            baseline = sbmtl.fit_dataset(take_rows(constants, ~is_test), progress=False)
        of_baseline[:, is_test] = _losses(baseline, take_rows(constants, is_test))

    console.only_printing_remains = True
    rows = [
        {"task": name}
        | _row_of_table(
            _is_measurement(likelihood), _Losses(*of_model[..., k]), of_baseline[0, :, k], subjects
        )
        for k, (name, likelihood) in enumerate(posterior.likelihoods.items())
    ]
    write_csv(pd.DataFrame(rows), arguments.out)
