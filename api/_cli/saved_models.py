"""This module holds the commands that turn a saved model into a CSV table or a report.

A table is such a command's only result, so a reader that closes the pipe early has lost nothing
that it wanted.
"""

import dataclasses
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import sbmtl

from .._files.csv_output import write_csv
from .._files.dataset import Dataset
from .._report.scores import score_held_out
from ..inference.checks import listed
from ..inference.data.tables import Table, level_name
from ..inference.posterior.contrasts import checked_references
from ..inference.public import Posterior, fit_of
from ..inference.storage.sharing import MEANS_ONLY_NOTICE
from .console import Console, say
from .files import check_outputs, data_paths, load_model, read_new_rows, references_asked_for


def predict(arguments: Namespace, console: Console) -> None:
    """Write the predictions for the rows of a file."""
    console.only_printing_remains = True
    posterior, dataset = _load_model_and_rows(arguments, with_targets=arguments.given)
    if arguments.genetic_score:
        if arguments.given or arguments.interval:
            raise ValueError("--genetic-score takes neither --given nor --interval.")
        scores = pd.DataFrame(
            posterior.genetic_score(dataset.X), dataset.X.index, posterior.task_names
        )
        write_csv(scores.reset_index(), arguments.out)
        return
    _say_positive_labels(posterior)
    if arguments.given and posterior.model.noise != "correlated":
        say("The model's noise is not correlated, so the given targets change the others little.")
    given = dataset.Y if arguments.given else None
    table = _prediction_table(posterior, dataset.X, given=given, interval_level=arguments.interval)
    write_csv(table, arguments.out)


def score(arguments: Namespace, console: Console) -> None:
    """Write the accuracy of each task on the rows of a file, beside that of the baselines."""
    console.only_printing_remains = True
    posterior, dataset = _load_model_and_rows(arguments, with_targets=True)
    scores = score_held_out(posterior, dataset.X, dataset.Y)
    tables = []
    if scores.continuous:
        tables.append(_score_table(scores.continuous, measure="rmse"))
    if scores.binary:
        tables.append(_score_table(scores.binary, measure="log_loss"))
    if not tables:
        raise ValueError(f"{arguments.files[0]} has no value of any target to score.")
    write_csv(pd.concat(tables), arguments.out)


def signals(arguments: Namespace, console: Console) -> None:
    """Write the credible sets of features."""
    console.only_printing_remains = True
    check_outputs(outputs=[arguments.out], inputs=[arguments.model])
    table = load_model(arguments.model).signals(arguments.coverage)
    if "pips" in table:
        table["pips"] = table["pips"].map(lambda pips: [f"{pip:.3g}" for pip in pips])
    for column in table.columns.intersection(["features", "tasks", "places", "pips"]):
        table[column] = table[column].map("; ".join)
    write_csv(table.reset_index(), arguments.out)


def summary(arguments: Namespace, console: Console) -> None:
    """Write a row for the weight of each feature in each task."""
    console.only_printing_remains = True
    check_outputs(outputs=[arguments.out, arguments.score_file], inputs=[arguments.model])
    posterior = _with_references(load_model(arguments.model), arguments)
    if arguments.score_file:
        sbmtl.write_score_file(posterior, arguments.score_file)
        say(f"Use the weights with plink --score {arguments.score_file} 1 2 3 header sum.")
    if arguments.out or not arguments.score_file:
        write_csv(posterior.summary("weight"), arguments.out)


def heritability(arguments: Namespace, console: Console) -> None:
    """Write each task's heritability, or each pair's genetic correlation."""
    console.only_printing_remains = True
    check_outputs(outputs=[arguments.out], inputs=[arguments.model])
    posterior = load_model(arguments.model)
    table = (
        posterior.genetic_correlation("pair")
        if arguments.correlations
        else posterior.heritability()
    )
    write_csv(table.reset_index(), arguments.out)


def report(arguments: Namespace, console: Console) -> None:
    """Write the report of a saved model, with its accuracy on the rows of any file."""
    held_out: tuple[Any, Any] = (None, None)
    if arguments.files:
        posterior, dataset = _load_model_and_rows(arguments, with_targets=True)
        held_out = dataset.X, dataset.Y
    else:
        check_outputs(outputs=[arguments.out], inputs=[arguments.model])
        posterior = load_model(arguments.model)
    title = f"sbmtl report: {Path(arguments.model).name}"
    sbmtl.write_report(
        _with_references(posterior, arguments), arguments.out, *held_out, title=title
    )
    say(f"Wrote the report to {arguments.out}.")


def _with_references(posterior: Posterior, arguments: Namespace) -> Posterior:
    """Add the reference levels of --reference to those that the model was saved with."""
    fit = fit_of(posterior)
    asked_for = references_asked_for(arguments, fit.preprocessing.encoding.columns)
    references = checked_references(fit, dict(fit.schema.references) | asked_for)
    return Posterior(dataclasses.replace(fit, schema=fit.schema._replace(references=references)))


def _load_model_and_rows(arguments: Namespace, *, with_targets: bool) -> tuple[Posterior, Dataset]:
    """Load the model and read the new rows, and print the notices that bear on predictions."""
    check_outputs(outputs=[arguments.out], inputs=[*data_paths(arguments), arguments.model])
    posterior = load_model(arguments.model)
    dataset = read_new_rows(arguments, posterior, with_targets=with_targets)
    for notice in dataset.notices:
        say(notice)
    if MEANS_ONLY_NOTICE in posterior.notices:
        say(MEANS_ONLY_NOTICE)
    return posterior, dataset


def _say_positive_labels(posterior: Posterior) -> None:
    """Say, for the binary tasks, which label the predicted probability belongs to."""
    tasks_of_label: dict[object, list[str]] = {}
    for task, (_, positive_label) in posterior.classes.items():
        tasks_of_label.setdefault(positive_label, []).append(task)
    for positive_label, tasks in tasks_of_label.items():
        say(f"{listed(tasks)}: the probability of {positive_label!r}.")


def _prediction_table(
    posterior: Posterior, X: pd.DataFrame, *, given: Table, interval_level: float | None
) -> pd.DataFrame:
    """Tabulate the row's id, each task's prediction and its uncertainty, and the likeliest levels.

    A binary task's prediction is a probability, and has no standard deviation.
    """
    n_rows = len(X)
    mean, std = posterior.predict(X, return_std=True, given=given)
    uncertainty_by_suffix = {"sd": std}
    if interval_level is not None:
        lower, upper = posterior.predict_interval(X, interval_level, given=given)
        uncertainty_by_suffix |= {"lower": lower, "upper": upper}

    tasks = posterior.task_names
    columns: dict[str, Any] = {}

    def add_column(name: str, values: np.ndarray) -> None:
        """Add a derived column, under a name that no task and no other column has."""
        while name in tasks or name in columns:
            name += "_"
        columns[name] = values

    if X.index.name:
        columns[X.index.name] = X.index.to_numpy()
    is_label = fit_of(posterior).preprocessing.likelihoods.is_label
    for index, task in enumerate(tasks):
        columns[task] = mean.reshape(n_rows, -1)[:, index]
        for suffix, values in uncertainty_by_suffix.items():
            if suffix == "sd" and is_label[index]:
                continue
            add_column(f"{task}_{suffix}", values.reshape(n_rows, -1)[:, index])
    for target, levels in _likeliest_levels(posterior, X, given).items():
        add_column(f"{target}_likeliest" if target in tasks else target, levels)
    return pd.DataFrame(columns)


def _likeliest_levels(posterior: Posterior, X: pd.DataFrame, given: Table) -> dict[str, np.ndarray]:
    """Name each row's likeliest level, for each target that has levels and is not a label."""
    binary_targets = posterior.classes
    targets = [target for target in posterior.levels if target not in binary_targets]
    if not targets:
        return {}
    probabilities = posterior.predict_levels(X, given=given)
    likeliest = {}
    for target in targets:
        names = np.array([level_name(level) for level in posterior.levels[target]], dtype=object)
        likeliest[target] = names[probabilities[target].argmax(axis=1)]
    return likeliest


def _score_table(task_scores: list[dict[str, Any]], *, measure: str) -> pd.DataFrame:
    """Tabulate the scores of some tasks, with the columns of errors named for their measure."""
    column_names = {
        "model": measure,
        "baseline": f"baseline_{measure}",
        "covariates": f"covariates_{measure}",
    }
    return pd.DataFrame(task_scores).rename(columns=column_names).drop(columns="is_better")
