"""Reading a file as a fitted model's training file was read, by applying its schema."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..inference.checks import check_choice, listed
from ..inference.data.tables import level_name
from ..inference.data.terms import RandomEffect
from ..inference.public import Posterior, fit_of
from ..inference.writing import File
from ..models.likelihoods import Censored
from . import columns, roles
from .cells import Cells, read_cells
from .dataset import Dataset, name_parts, row_ids
from .grid import Layout
from .plink import Cohort, is_bed, sample_tables
from .readers import read_table
from .table import Names, Table, as_list
from .targets import Choices, Kind, check_range, describe_targets, read_targets, with_limits


def apply(
    cells: Cells,
    levels: Mapping[str, Sequence[str] | None],
    likelihoods: Mapping[str, Kind],
    notices: list[str],
) -> pd.DataFrame:
    """Read these columns as they were decided: categories with these levels, or else numbers."""
    if not levels:
        return cells.numbers[[]]
    table = cells.table
    found = {name: column for name in levels if (column := table.find(name))}
    if absent := [name for name in levels if name not in found]:
        raise ValueError(f"{table.path} lacks the column {listed(absent)}, which the model needs.")
    cells = cells.renamed(found)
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


def _apply_targets(cells: Cells, posterior: Posterior, notices: list[str]) -> pd.DataFrame:
    table, tasks = cells.table, list(posterior.likelihoods)
    if not (present := [task for task in tasks if table.find(task)]):
        raise ValueError(f"{table.path} has none of the model's targets: {listed(tasks)}.")
    if absent := [task for task in tasks if task not in present]:
        notices.append(f"{table.path} lacks the target {listed(absent)}.")
    classes = {task: {level_name(v): v for v in pair} for task, pair in posterior.levels.items()}
    likelihoods = {task: posterior.likelihoods[task] for task in present}
    Y = apply(cells, {task: list(classes.get(task, ())) for task in present}, likelihoods, notices)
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
    ignore: Names = (),
    targets_file: File | None = None,
    targets: bool = False,
) -> Dataset:
    """Read the columns that ``posterior`` was fitted to, by name, as ``sbmtl predict`` does.

    They get the types that they had in the training file, and every row of the file is kept.

    Parameters
    ----------
    path
        A file of any format that :func:`read_dataset` reads.
    posterior
        The fit that is to predict.
    id, na_values
        As for :func:`read_dataset`; by default those of the fit.
    decimal, encoding
        By default the file's own, or the fit's where the file leaves that open.
    sheet, transpose, ignore
        As for :func:`read_dataset`.
    targets_file
        For a PLINK file, the table with its samples' covariates and any targets.
    targets
        Read the targets too, to score or to condition on. One that the file lacks is all NaN.

    Returns
    -------
    Dataset
        With no targets, unless they are asked for.
    """
    options = id, sheet, na_values, decimal, encoding, transpose, ignore, targets_file
    cells, cohort = _open(path, posterior, *options)
    X = _features(cells, cohort, posterior, id, notices := list(cells.notices))
    Y = _apply_targets(cells, posterior, notices) if targets else cells.numbers[[]]
    return Dataset(X, Y.set_axis(X.index), notices=tuple(notices))


def read_new_tasks(
    path: File,
    posterior: Posterior,
    targets: Names,
    choices: Choices,
    summary_rows: str | None,
    **options: Any,
) -> Dataset:
    """The model's features, and targets that it has not seen. The options are those of reading."""
    cells, cohort = _open(path, posterior, **options)
    cells = roles.data_rows(cells, summary_rows, notices := list[str]())
    table, features = cells.table, fit_of(posterior).preprocessing.encoding.columns
    names = table.select(targets, "--targets")
    if clash := [name for name in names if name in map(table.find, features)]:
        raise ValueError(f"{listed(clash)} in --targets is one of the model's features.")
    X = _features(cells, cohort, posterior, options.get("id"), notices)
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
    ignore: Names = (),
    targets_file: File | None = None,
) -> tuple[Cells, Cohort | None]:
    """The options overrule the file, and the file the model's schema."""
    check_choice("decimal", decimal, (None, ".", ","))
    names, usual = fit_of(posterior).preprocessing.encoding.columns, fit_of(posterior).schema
    schema = usual._replace(id=id or usual.id, decimal=decimal, other_decimal=())
    if na_values is not None:
        schema = schema._replace(na_values=tuple(as_list(na_values)))
    ignore = [*name_parts(ignore), *usual.annotations]
    layout = Layout(names, id, sheet, encoding, transpose, ignore, usual.id, usual.encoding)
    if not is_bed(path):
        if targets_file is not None:
            raise ValueError(f"--targets-file goes with a PLINK file here, which {path} is not.")
        return read_cells(read_table(path, layout), schema, usual), None
    if usual.variants is None:
        raise ValueError(
            f"The model is not of a PLINK file, so it has no alleles to match {path} by."
        )
    n_variants = len(usual.variants.positions)
    cohort, notices = Cohort.open(path).matched(path, names[:n_variants], usual.variants)
    layout = layout._replace(expected=names[n_variants:])
    second = None if targets_file is None else read_table(targets_file, layout)
    id = id or (usual.id if second is None or second.find(usual.id or "") else None)
    table, second, id = sample_tables(path, cohort, second, id, names[n_variants:])
    if second is not None:
        table = _with_columns_of(table, second, id)
    elif absent := [name for name in names[n_variants:] if not table.find(name)]:
        raise ValueError(
            f"The model needs {listed(absent)} too. Give a file of it in --targets-file."
        )
    return read_cells(table.noting(notices), schema._replace(id=id), usual), cohort


def _with_columns_of(samples: Table, second: Table, id: str) -> Table:
    """Every sample stays. One that the second table lacks has empty cells."""
    ours, theirs = row_ids(samples, id), row_ids(second, id)
    if theirs.has_duplicates or not (is_there := ours.isin(theirs)).any():
        raise ValueError(
            f"{second.path} must have each {id!r} of {samples.path} once at most, and some."
        )
    added = (
        second.cells.drop(columns=id).set_axis(theirs).reindex(ours).set_axis(samples.cells.index)
    )
    cells = pd.concat([samples.cells, added], axis=1)
    lone = [f"{second.path} lacks {(~is_there).sum():,} sample(s): {listed(ours[~is_there])}."]
    return dataclasses.replace(second, cells=cells, stored={}).noting(lone * (not is_there.all()))


def _features(
    cells: Cells, cohort: Cohort | None, posterior: Posterior, id: str | None, notices: list[str]
) -> Any:
    fitted = fit_of(posterior).preprocessing.encoding
    rest = slice(len(cohort.names) if cohort else 0, None)
    levels = dict(zip(fitted.columns[rest], fitted.levels[rest], strict=True))
    grouping = [term.column for term, _ in fitted.terms_of(RandomEffect)]
    X = apply(
        cells, {name: own for name, own in levels.items() if name not in grouping}, {}, notices
    )
    if fitted.impute and (n_missing := int(X.isna().to_numpy().sum())):
        notices.append(
            f"{n_missing:,} missing feature values were imputed, in "
            f"{listed(X.columns[X.isna().any()])}."
        )
    for name in grouping:
        column = cells.table.find(name)
        X[name] = np.nan if column is None else columns.levels_of(cells, column)
        if n_new := (~X[name].isin(levels[name] or ())).sum():
            notices.append(
                f"{n_new:,} row(s) have a {name!r} that the model does not hold, and get a wider "
                "interval."
            )
    if id := id or cells.table.find(cells.schema.id or ""):
        X.index = row_ids(cells.table, id)
    return X if cohort is None else cohort.features(cells.numbers.index, X)
