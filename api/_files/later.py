"""Reading a file as a fitted model's training file was read, by applying its schema."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from sbmtl.inference._data.tables import level_name
from sbmtl.inference._helpers import File, check_choice, listed
from sbmtl.inference._posterior import Posterior, fit_of
from sbmtl.inference._results.fit import Schema
from sbmtl.models.likelihoods import Censored

from . import columns, roles
from .cells import read_cells
from .dataset import Dataset, row_ids, with_id
from .readers import read_table
from .table import Names, Table, as_list
from .targets import Choices, Kind, check_range, describe_targets, read_targets, with_limits


def apply(
    table: Table,
    schema: Schema,
    levels: Mapping[str, Sequence[str] | None],
    likelihoods: Mapping[str, Kind],
    notices: list[str],
) -> pd.DataFrame:
    """Read these columns as they were decided: categories with these levels, or else numbers."""
    found = {name: table.find(name) for name in levels}
    if absent := [name for name, column in found.items() if column is None]:
        raise ValueError(f"{table.path} lacks the column {listed(absent)}, which the model needs.")
    wanted = table.cells[list(found.values())].set_axis(list(found), axis=1)
    cells = read_cells(dataclasses.replace(table, cells=wanted), schema)
    for name, likelihood in likelihoods.items():
        if isinstance(likelihood, Censored):
            cells = with_limits(cells, name, likelihood)
    numeric = columns.numbers(cells, [name for name, known in levels.items() if not known])
    text = [
        columns.categories(cells, n, notices, known).rename(n)
        for n, known in levels.items()
        if known
    ]
    return pd.concat([numeric, *text], axis=1)[list(levels)]


def _apply_targets(
    table: Table, schema: Schema, posterior: Posterior, notices: list[str]
) -> pd.DataFrame:
    tasks = list(posterior.likelihoods)
    if not (present := [task for task in tasks if table.find(task)]):
        raise ValueError(f"{table.path} has none of the model's targets: {listed(tasks)}.")
    if absent := [task for task in tasks if task not in present]:
        notices.append(f"{table.path} lacks the target {listed(absent)}.")
    classes = {task: {level_name(v): v for v in pair} for task, pair in posterior.levels.items()}
    likelihoods = {task: posterior.likelihoods[task] for task in present}
    Y = apply(
        table, schema, {task: list(classes.get(task, ())) for task in present}, likelihoods, notices
    )
    for task, likelihood in likelihoods.items():
        check_range(table, task, Y[task], likelihood)
    for task in classes.keys() & present:
        Y[task] = Y[task].cat.rename_categories(classes[task])
    return Y.reindex(columns=tasks)


def read_features(
    path: File,
    posterior: Posterior,
    *,
    id: str | None = None,
    sheet: str | None = None,
    na_values: Names | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    transpose: bool = False,
    targets: bool = False,
) -> Dataset:
    """Read the columns that ``posterior`` was fitted to, by name, as ``sbmtl predict`` does.

    They are read as the training file was, and every row of the file is kept.

    Parameters
    ----------
    path
        A file of any format that :func:`read_dataset` reads.
    posterior
        The fit that is to predict.
    id, na_values, decimal, encoding
        As for :func:`read_dataset`; by default those of the fit.
    sheet, transpose
        As for :func:`read_dataset`.
    targets
        Read the targets too, to score or to condition on. One that the file lacks is all NaN.

    Returns
    -------
    Dataset
        With no targets, unless they are asked for.
    """
    table, schema = _open(path, posterior, id, sheet, na_values, decimal, encoding, transpose)
    X = _features(table, schema, posterior, id, notices := list(table.notices))
    Y = _apply_targets(table, schema, posterior, notices).set_axis(X.index) if targets else X[[]]
    return Dataset(X, Y, notices=tuple(notices))


def read_new_tasks(
    path: File,
    posterior: Posterior,
    targets: Names,
    choices: Choices,
    summary_rows: str | None,
    **options: Any,
) -> Dataset:
    """The model's features, and targets that it has not seen. The options are those of reading."""
    table, schema = _open(path, posterior, **options)
    cells = roles.data_rows(read_cells(table, schema), summary_rows, notices := list(table.notices))
    names, features = (
        table.select(targets, "--targets"),
        fit_of(posterior).preprocessing.encoding.columns,
    )
    if clash := [name for name in names if name in map(table.find, features)]:
        raise ValueError(f"{listed(clash)} in --targets is one of the model's features.")
    X = _features(cells.table, schema, posterior, options.get("id"), notices)
    Y, kinds = read_targets(cells, names, choices, notices)
    return Dataset(X, Y.set_axis(X.index), kinds, notices=(*describe_targets(Y, kinds), *notices))


def _open(
    path: File,
    posterior: Posterior,
    id: str | None = None,
    sheet: str | None = None,
    na_values: Names | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    transpose: bool = False,
) -> tuple[Table, Schema]:
    """The table, and the model's schema with what was given in its place."""
    check_choice("decimal", decimal, (None, ".", ","))
    fitted, schema = fit_of(posterior).preprocessing.encoding, fit_of(posterior).schema
    if na_values is not None:
        schema = schema._replace(na_values=tuple(as_list(na_values)))
    if decimal is not None:
        schema = schema._replace(decimal=decimal, other_decimal=())
    table = read_table(path, fitted.columns, sheet, encoding or schema.encoding, transpose)
    return with_id(table, id or schema.id, transpose), schema


def _features(
    table: Table, schema: Schema, posterior: Posterior, id: str | None, notices: list[str]
) -> pd.DataFrame:
    fitted = fit_of(posterior).preprocessing.encoding
    X = apply(table, schema, dict(zip(fitted.columns, fitted.levels, strict=True)), {}, notices)
    if id := id or table.find(schema.id or ""):
        X.index = row_ids(table, id)
    if fitted.impute and (n_missing := int(X.isna().to_numpy().sum())):
        notices.append(
            f"{n_missing:,} missing feature values were imputed, in "
            f"{listed(X.columns[X.isna().any()])}."
        )
    return X
