"""From a user's file to features and targets.

A training file is read by deciding a schema, and every later file by applying it.
"""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pandas as pd

from sbmtl.inference._data.encoding import level_name
from sbmtl.inference._helpers.checks import check_choice, listed
from sbmtl.inference._helpers.files import File
from sbmtl.inference._posterior import Posterior, fit_of
from sbmtl.inference._results.schema import Schema

from . import columns, roles
from .cells import Cells, read_cells
from .readers import read_table
from .table import UNNAMED_FIRST, Names, Table, as_list, heading, tidy

type Options = Mapping[str, Names | None]
"""Those of ``read_dataset`` that name columns, and ``positive``."""


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """What :func:`read_dataset` and :func:`read_features` return."""

    X: pd.DataFrame
    """The features: floats and categories, with NaN where missing, indexed by the id if any."""
    Y: pd.DataFrame
    """The targets. A label is an ordered pair of categories, the positive one last."""
    likelihood: tuple[str, ...] = ()
    """``"probit"`` or ``"gaussian"`` for each target."""
    groups: tuple[str, ...] | None = None
    """A group per column of X."""
    covariates: tuple[str, ...] = ()
    """The columns of X that are not to be shrunk."""
    notices: tuple[str, ...] = ()
    """What was read, and each choice that was made on the way."""
    _schema: Schema = dataclasses.field(default=Schema(), repr=False)
    sample_weight: pd.Series | None = None
    """The instance weights of an ARFF file that has them."""


def schema_of(dataset: Dataset) -> Schema:
    return dataset._schema


def _hints(*patterns: Names | None) -> list[str]:
    return [part for names in patterns for name in as_list(names) for part in name.split(",")]


def _with_id(table: Table, id: str | None, is_transposed: bool = False) -> Table:
    """Row names have no heading of their own, so they answer to any that no column has."""
    if id is None or table.find(id) or not (is_transposed or table.names[0] == UNNAMED_FIRST):
        return table
    return dataclasses.replace(table, cells=table.cells.rename(columns={table.names[0]: id}))


def _ids(table: Table, id: str) -> pd.Index:
    name = table.select(id, "--id")[0]
    return pd.Index(table.texts(name).tolist(), name=name)


def _join(first: Cells, second: Cells, id: str, notices: list[str]) -> tuple[Cells, Cells]:
    """The rows that share an id, in the order of the first table."""
    ours, theirs = _ids(first.table, id), _ids(second.table, id)
    for cells, ids, others in [(first, ours, theirs), (second, theirs, ours)]:
        if (bad := ids.duplicated() | (ids == "")).any():
            problem = f"the id {ids[bad][0]!r} is empty or repeated, so the files cannot be joined."
            raise cells.table.error(str(ids.name), cells.numbers.index[bad][0], problem)
        if len(lone := ids.difference(others, sort=False)) == len(ids):
            raise ValueError(
                f"{first.table.path} and {second.table.path} have no {id!r} in common."
            )
        if len(lone):
            notices.append(
                f"Left out {len(lone)} row(s) of {cells.table.path} "
                f"whose id the other file lacks: {listed(lone)}."
            )
    position = theirs.get_indexer(ours)
    return first.take(first.numbers.index[position >= 0]), second.take(
        second.numbers.index[position[position >= 0]]
    )


def _describe(path: str, X: pd.DataFrame, Y: pd.DataFrame, schema: Schema) -> list[str]:
    kinds: dict[str, list[str]] = {}
    for name, dtype in Y.dtypes.items():
        kind = "Continuous targets"
        if dtype.kind != "f":
            kind = "Binary targets, counting {1!r} as 1 and {0!r} as 0".format(*dtype.categories)
        kinds.setdefault(kind, []).append(str(name))
    lines = [
        f"Read {len(X):,} rows from {path}: {X.shape[1]:,} feature columns, {Y.shape[1]:,} targets."
    ]
    lines += [f"{kind}: {listed(names, 20)}." for kind, names in kinds.items()]
    if categories := [
        f"{n!r} ({listed(d.categories)})" for n, d in X.dtypes.items() if d.kind != "f"
    ]:
        more = f" and {len(categories) - 20} more" if len(categories) > 20 else ""
        lines.append(f"Categories, one group each: {', '.join(categories[:20])}{more}.")
    if n_missing := int(Y.isna().to_numpy().sum()):
        lines.append(f"{n_missing:,} target values are missing; the rest of their rows is used.")
    return lines + schema.describe()


def _read_groups(
    file: File, table: Table, features: Sequence[str], encoding: str | None
) -> tuple[str, ...]:
    """A two-column file of features (names or globs) and their groups. The rest stand alone."""
    listing = read_table(file, ["feature", "group"], encoding=encoding)
    if len(listing.names) != 2:
        raise ValueError(f"{listing.path} must have two columns, feature and group.")
    entries = [[tidy(level_name(cell)) for cell in row] for row in listing.cells.to_numpy()]
    if table.find(listing.names[0]):  # there was no header
        entries.append(listing.names)
    assigned: dict[str, str] = {}
    for pattern, group in entries:
        for name in table.select(pattern, listing.path) if group else ():
            if assigned.setdefault(name, group) != group:
                raise ValueError(f"{listing.path} puts {name!r} in two groups.")
    return tuple(assigned.get(name, name) for name in features)


class _Parts(NamedTuple):
    """The part that each column plays."""

    targets: list[str]
    covariates: list[str]
    features: list[str]  # covariates included, and in the order of the files


def _assign_parts(
    table: Table,
    second: Table | None,
    both: Table,
    id: str | None,
    named: Options,
    notices: list[str],
) -> _Parts:
    home = second or table
    unwanted = {*table.select(id, "--id"), *home.select(id, "--id")}
    unwanted |= set(both.select(named["ignore"], "--ignore"))
    covariates = both.select(named["covariates"], "--covariates")
    targets = home.select(named["targets"] or home.default_targets, "--targets")
    if second is not None and not targets:
        targets = [name for name in second.names if name not in {*unwanted, *covariates}]
    if not targets:
        choices = listed(table.names, 10)
        raise ValueError(f"Say with --targets which columns of {table.path} to predict: {choices}.")
    taken = {*targets, *unwanted}
    if clash := [name for name in covariates if name in taken or name in table.default_targets]:
        raise ValueError(f"{listed(clash)} in --covariates is also a target, the id, or ignored.")
    among_targets = [*table.default_targets, *both.names[len(table.names) :]]
    if unused := [name for name in among_targets if name not in taken and name not in covariates]:
        notices.append(
            f"Left out {listed(unused, 20)}, named in neither --targets nor --covariates."
        )
    taken.update(unused)
    return _Parts(targets, covariates, [name for name in both.names if name not in taken])


def decide(
    table: Table,
    second: Table | None,
    schema: Schema,
    named: Options,
    groups: File | None,
    summary_rows: str | None,
) -> Dataset:
    """Read a training table, and the second one that has its targets if there is one."""
    notices, both = list(table.notices), table
    first = home = roles.data_rows(read_cells(table, schema), summary_rows, notices)
    if second is not None and schema.id is not None:
        notices += second.notices
        home = roles.data_rows(read_cells(second, schema), summary_rows, notices)
        first, home = _join(first, home, schema.id, notices)
        both = heading(table.path, dict.fromkeys(table.names + second.names))
    parts = _assign_parts(table, second, both, schema.id, named, notices)

    categorical = both.select(named["categorical"], "--categorical")
    kept = both.select(named["keep"], "--keep") + parts.covariates
    own = [name for name in parts.features if name in table.cells]
    X = roles.features(first, own, categorical, kept, notices)
    if joined := parts.features[len(own) :]:
        X = X.join(roles.features(home, joined, categorical, kept, notices).set_axis(X.index))
    binary = home.table.select(named["binary"], "--binary")
    continuous = home.table.select(named["continuous"], "--continuous")
    Y = roles.targets(home, parts.targets, binary, continuous, as_list(named["positive"]), notices)

    rows, schema = X.index, first.schema.including(home.schema, joined)
    X.index = Y.index = rows if schema.id is None else _ids(first.table, schema.id)
    return Dataset(
        X=X,
        Y=Y,
        likelihood=tuple("gaussian" if dtype.kind == "f" else "probit" for dtype in Y.dtypes),
        groups=None if groups is None else _read_groups(groups, both, list(X), schema.encoding),
        covariates=tuple(name for name in parts.covariates if name in X),
        notices=(*_describe(os.path.basename(table.path), X, Y, schema), *notices),
        _schema=schema,
        sample_weight=None
        if table.frequencies is None
        else table.frequencies[rows].set_axis(X.index),
    )


def apply(
    table: Table, schema: Schema, levels: Mapping[str, Sequence[str] | None], notices: list[str]
) -> pd.DataFrame:
    """Read these columns as they were decided: categories with these levels, or else numbers."""
    found = {name: table.find(name) for name in levels}
    if absent := [name for name, column in found.items() if column is None]:
        raise ValueError(f"{table.path} lacks the column {listed(absent)}, which the model needs.")
    wanted = table.cells[list(found.values())].set_axis(list(found), axis=1)
    cells = read_cells(dataclasses.replace(table, cells=wanted), schema)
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
    tasks = posterior.task_names
    if not (present := [task for task in tasks if table.find(task)]):
        raise ValueError(f"{table.path} has none of the model's targets: {listed(tasks)}.")
    if absent := [task for task in tasks if task not in present]:
        notices.append(f"{table.path} lacks the target {listed(absent)}.")
    classes = {task: {level_name(v): v for v in pair} for task, pair in posterior.classes.items()}
    Y = apply(table, schema, {task: list(classes.get(task, ())) for task in present}, notices)
    for task in classes.keys() & present:
        Y[task] = Y[task].cat.rename_categories(classes[task])
    return Y.reindex(columns=tasks)


def read_dataset(
    path: File,
    targets: Names | None = None,
    *,
    targets_file: File | None = None,
    id: str | None = None,
    ignore: Names = (),
    keep: Names = (),
    covariates: Names = (),
    categorical: Names = (),
    binary: Names = (),
    continuous: Names = (),
    positive: Names = (),
    groups: File | None = None,
    sheet: str | None = None,
    na_values: Names = (),
    decimal: str | None = None,
    not_na: Names = (),
    encoding: str | None = None,
    transpose: bool = False,
    summary_rows: str | None = None,
) -> Dataset:
    """Read CSV, TSV (also gzipped), Excel, Parquet, Stata, NPZ or ARFF, as ``sbmtl fit`` does.

    Columns are given by name or glob. An ambiguous file raises ValueError with the cause.

    Parameters
    ----------
    path
        The file with the features, and usually the targets.
    targets
        By default, those that an ARFF or NPZ file declares, or all of ``targets_file``.
    targets_file, id
        A second file with the targets, and the column that names the rows and joins the two.
    ignore, keep
        Columns to leave out, and ones to use although they look like identifiers.
    covariates, categorical
        Features that are not shrunk, and numbers that are really category codes.
    binary, continuous, positive
        Override the detected type of targets, and name the labels that count as 1.
    groups
        A file with two columns, feature and group.
    sheet, na_values, decimal
        The workbook's sheet, further spellings of a missing value, and ``"."`` or ``","``.
    not_na
        Spellings, such as ``"NA"``, that are a category and not a missing value.
    encoding
        Of a text file, if it is not Unicode or Windows-1252.
    transpose
        Whether the file has a row per feature and a column per sample.
    summary_rows
        ``"skip"`` or ``"keep"`` rows such as Total or Mean at either end, which are else an error.

    Returns
    -------
    Dataset
        For :func:`fit_dataset`. Its ``notices`` say what was chosen on the way.

    Examples
    --------
    >>> import pathlib, sbmtl
    >>> _ = pathlib.Path("study.csv").write_text("dose,ill\\n1.5,no\\n2.5,yes\\n4.0,yes\\n")
    >>> sbmtl.read_dataset("study.csv", targets="ill").likelihood
    ('probit',)
    """
    check_choice("decimal", decimal, (None, ".", ","))
    check_choice("summary_rows", summary_rows, (None, "skip", "keep"))
    if targets_file is not None and id is None:
        raise ValueError("--targets-file needs --id, the column that joins the two files.")
    hints = _hints(targets if targets_file is None else None, id, ignore, covariates)
    table = _with_id(read_table(path, hints, sheet, encoding, transpose), id, transpose)
    second = None
    if targets_file is not None:
        second = _with_id(read_table(targets_file, _hints(targets, id), encoding=encoding), id)
    schema = Schema(
        id=id,
        na_values=tuple(as_list(na_values)),
        not_na=tuple(as_list(not_na)),
        decimal=decimal,
        encoding=encoding,
    )
    named = {"targets": targets, "ignore": ignore, "keep": keep, "covariates": covariates}
    named |= {"categorical": categorical, "binary": binary, "continuous": continuous}
    return decide(table, second, schema, named | {"positive": positive}, groups, summary_rows)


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
    check_choice("decimal", decimal, (None, ".", ","))
    fitted, schema = fit_of(posterior).preprocessing.encoding, fit_of(posterior).schema
    if na_values is not None:
        schema = schema._replace(na_values=tuple(as_list(na_values)))
    if decimal is not None:
        schema = schema._replace(decimal=decimal, other_decimal=())
    table = read_table(path, fitted.columns, sheet, encoding or schema.encoding, transpose)
    table, notices = _with_id(table, id or schema.id, transpose), list(table.notices)
    X = apply(table, schema, dict(zip(fitted.columns, fitted.levels, strict=True)), notices)
    if id := id or table.find(schema.id or ""):
        X.index = _ids(table, id)
    if fitted.impute and (n_missing := int(X.isna().to_numpy().sum())):
        notices.append(
            f"{n_missing:,} missing feature values were imputed, in "
            f"{listed(X.columns[X.isna().any()])}."
        )
    Y = _apply_targets(table, schema, posterior, notices).set_axis(X.index) if targets else X[[]]
    return Dataset(X, Y, notices=tuple(notices))
