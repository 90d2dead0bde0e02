"""From a user's file to features and targets."""

import dataclasses
import fnmatch
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from sbmtl.inference._data.encoding import level_name
from sbmtl.inference._helpers.checks import check_choice, listed
from sbmtl.inference._helpers.files import File
from sbmtl.inference._posterior import Posterior, fit_of
from sbmtl.inference._results.fit import Reading

from .columns import Parser
from .readers import read_table
from .table import Table, fold, tidy

type Names = str | Sequence[str]

MOST_LEVELS = 1000
_ID_NAME = re.compile(r"(.*[\W_])?(id|ids|identifier)")
_NUMBERING_NAME = re.compile(
    r"(.*[\W_])?(index|idx|row|no\.?|nr|number|sample|subject|patient)|column 1|#"
)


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
    _reading: Reading = dataclasses.field(default=Reading(), repr=False)


def reading_of(dataset: Dataset) -> Reading:
    return dataset._reading


def as_list(names: Names | None) -> list[str]:
    return [] if names is None else [names] if isinstance(names, str) else list(names)


def select(table: Table, patterns: Names | None, option: str) -> list[str]:
    """The columns that these names or globs stand for."""
    columns, chosen = table.cells.columns, []
    for pattern in as_list(patterns):
        if found := table.find(pattern):
            chosen.append(found)
        elif "," in pattern:
            chosen += select(table, [part for part in pattern.split(",") if part.strip()], option)
        elif matches := [c for c in columns if fnmatch.fnmatchcase(fold(c), fold(pattern))]:
            chosen += matches
        else:
            raise ValueError(
                f"{table.path} has no column {pattern!r}, named in {option}. "
                f"Its columns are {listed(columns, 10)}."
            )
    return list(dict.fromkeys(chosen))


def _hints(*patterns: Names | None) -> list[str]:
    return [part for names in patterns for name in as_list(names) for part in name.split(",")]


def _ids(table: Table, name: str) -> pd.Index:
    cells = table.cells[select(table, name, "--id")[0]]
    return pd.Index([tidy(level_name(c)) if pd.notna(c) else "" for c in cells], name=cells.name)


def _join(table: Table, other: Table, id: str, notices: list[str]) -> tuple[Table, Table]:
    """The rows that share an id, in the order of the first table."""
    ours, theirs = _ids(table, id), _ids(other, id)
    for source, ids in [(table, ours), (other, theirs)]:
        if (bad := ids.duplicated() | (ids == "")).any():
            problem = f"the id {ids[bad][0]!r} is empty or repeated, so the files cannot be joined."
            raise source.error(str(ids.name), source.cells.index[bad][0], problem)
    position = theirs.get_indexer(ours)
    if not (n_shared := int((position >= 0).sum())):
        raise ValueError(f"{table.path} and {other.path} have no {id!r} in common.")
    for source in (table, other):
        if n_left := len(source.cells) - n_shared:
            notices.append(
                f"Left out {n_left} row(s) of {source.path} whose id the other file lacks."
            )
    return (
        dataclasses.replace(table, cells=table.cells[position >= 0]),
        dataclasses.replace(other, cells=other.cells.iloc[position[position >= 0]]),
    )


def _looks_like_id(name: str, values: pd.Series) -> bool:
    n_distinct, count = values.nunique(), values.count()
    is_named_id = bool(_ID_NAME.fullmatch(fold(name)) or re.search("[a-z]I[dD]$", name))
    if isinstance(values.dtype, pd.CategoricalDtype):
        return n_distinct == count > 2 or n_distinct > (20 if is_named_id else max(20, count / 2))
    present = values.dropna().to_numpy()
    if (present % 1).any() or n_distinct <= 2:
        return False
    is_counter = count >= 10 and present[0] in (0, 1) and bool((np.diff(present) == 1).all())
    is_numbering = n_distinct == count and bool(_NUMBERING_NAME.fullmatch(fold(name)))
    return is_named_id or is_counter or is_numbering


def _features(
    parser: Parser, names: list[str], categorical: list[str], kept: list[str]
) -> pd.DataFrame:
    columns, path = {}, parser.table.path
    for name in names:
        values = None if name in categorical else parser.numbers(name)
        if values is None:
            values = parser.categories(name)
            if name not in categorical:
                parser.refuse_dates(name, values)
        is_declared = isinstance(parser.table.cells[name].dtype, pd.CategoricalDtype)
        if not values.count():
            parser.notices.append(f"Left out column {name!r}, which is empty.")
        elif name not in (*categorical, *kept) and not is_declared and _looks_like_id(name, values):
            parser.notices.append(
                f"Left out column {name!r}, which looks like an identifier. Name it in --id to "
                "carry it through, or in --keep or --categorical to use it as a feature."
            )
        elif values.dtype.kind != "f" and values.nunique() > MOST_LEVELS:
            raise ValueError(
                f"{path}: column {name!r} has over {MOST_LEVELS} categories; ignore it."
            )
        else:
            columns[name] = values
    if not columns:
        raise ValueError(f"{path} has no column left to use as a feature.")
    return pd.DataFrame(columns)


def _targets(
    parser: Parser, names: list[str], binary: list[str], continuous: list[str], positive: list[str]
) -> pd.DataFrame:
    columns = {}
    for name in names:
        values = parser.numbers(name, required=name in continuous)
        values = parser.categories(name) if values is None else values
        if not values.count():
            raise ValueError(f"{parser.table.path}: the target {name!r} has no value.")
        is_label = (
            values.dtype.kind != "f" or values.nunique() == 2 or values.dropna().isin([0, 1]).all()
        )
        if name in binary or (is_label and name not in continuous):
            values = parser.labels(name, values, positive)
        columns[name] = values
    counted = {fold(v.cat.categories[1]) for v in columns.values() if v.dtype.kind != "f"}
    if unused := [label for label in positive if fold(label) not in counted]:
        raise ValueError(f"No binary target has the label {listed(unused)}, named in --positive.")
    return pd.DataFrame(columns)


def _describe(path: str, X: pd.DataFrame, Y: pd.DataFrame) -> list[str]:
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
    if categories := [name for name, dtype in X.dtypes.items() if dtype.kind != "f"]:
        lines.append(f"Categories, one group each: {listed(categories, 20)}.")
    if n_missing := int(Y.isna().to_numpy().sum()):
        lines.append(f"{n_missing:,} target values are missing; the rest of their rows is used.")
    return lines


def read_groups(file: File, table: Table, features: Sequence[str]) -> tuple[str, ...]:
    """A two-column file of features (names or globs) and their groups. The rest stand alone."""
    listing = read_table(file, ["feature", "group"])
    if listing.cells.shape[1] != 2:
        raise ValueError(f"{listing.path} must have two columns, feature and group.")
    entries = [(str(a), tidy(level_name(b))) for a, b in listing.cells.to_numpy()]
    if table.find(listing.cells.columns[0]):  # there was no header
        entries.append(tuple(listing.cells.columns))
    assigned: dict[str, str] = {}
    for pattern, group in entries:
        for name in select(table, pattern, listing.path) if group else ():
            if assigned.setdefault(name, group) != group:
                raise ValueError(f"{listing.path} puts {name!r} in two groups.")
    return tuple(assigned.get(name, name) for name in features)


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
) -> Dataset:
    """Read CSV, TSV (also gzipped), Excel, Parquet, NPZ or ARFF, as ``sbmtl fit`` does.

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
    own_targets = targets if targets_file is None else None
    table = target_table = read_table(path, _hints(own_targets, id, ignore, covariates), sheet)
    notices = list(table.notices)
    if targets_file is not None:
        if id is None:
            raise ValueError("--targets-file needs --id, the column that joins the two files.")
        other = read_table(targets_file, _hints(targets, id))
        notices += other.notices
        table, target_table = _join(table, other, id, notices)
    names = select(target_table, targets or target_table.default_targets, "--targets")
    if targets_file is not None and not names:
        names = [c for c in target_table.cells if c not in select(target_table, id, "--id")]
    if not names:
        raise ValueError(
            f"Say with --targets which columns of {path} to predict: {listed(table.cells, 10)}."
        )

    left_out = {
        *names,
        *table.default_targets,
        *select(table, id, "--id"),
        *select(table, ignore, "--ignore"),
    }
    unshrunk = select(table, covariates, "--covariates")
    if clash := [name for name in unshrunk if name in left_out]:
        raise ValueError(f"{listed(clash)} in --covariates is also a target, the id, or ignored.")
    X = _features(
        Parser(table, as_list(na_values), decimal, notices),
        [name for name in table.cells if name not in left_out],
        select(table, categorical, "--categorical"),
        select(table, keep, "--keep") + unshrunk,
    )
    Y = _targets(
        Parser(target_table, as_list(na_values), decimal, notices),
        names,
        select(target_table, binary, "--binary"),
        select(target_table, continuous, "--continuous"),
        as_list(positive),
    )
    X.index = Y.index = X.index if id is None else _ids(table, id)
    return Dataset(
        X,
        Y,
        tuple("gaussian" if dtype.kind == "f" else "probit" for dtype in Y.dtypes),
        None if groups is None else read_groups(groups, table, list(X)),
        tuple(name for name in unshrunk if name in X),
        (*_describe(os.path.basename(table.path), X, Y), *notices),
        Reading(id=id, na_values=tuple(as_list(na_values))),
    )


def read_features(
    path: File,
    posterior: Posterior,
    *,
    id: str | None = None,
    sheet: str | None = None,
    na_values: Names | None = None,
    decimal: str | None = None,
) -> Dataset:
    """Read the columns that ``posterior`` was fitted to, by name, as ``sbmtl predict`` does.

    Parameters
    ----------
    path
        A file of any format that :func:`read_dataset` reads.
    posterior
        The fit that is to predict.
    id, sheet, na_values, decimal
        As for :func:`read_dataset`. ``id`` and ``na_values`` default to those of the fit.

    Returns
    -------
    Dataset
        With no targets.
    """
    check_choice("decimal", decimal, (None, ".", ","))
    encoding, reading = fit_of(posterior).preprocessing.encoding, fit_of(posterior).reading
    table = read_table(path, encoding.columns, sheet)
    spellings = reading.na_values if na_values is None else as_list(na_values)
    parser, columns = Parser(table, spellings, decimal, list(table.notices)), {}
    found = {name: table.find(name) for name in encoding.columns}
    if absent := [name for name, column in found.items() if column is None]:
        raise ValueError(f"{table.path} lacks the column {listed(absent)}, which the model needs.")
    for (name, column), levels in zip(found.items(), encoding.levels, strict=True):
        assert column is not None
        columns[name] = (
            parser.categories(column, levels) if levels else parser.numbers(column, True)
        )
    X: Any = pd.DataFrame(columns)
    id = id or (table.find(reading.id) if reading.id else None)
    X.index = X.index if id is None else _ids(table, id)
    if encoding.impute and (n_missing := int(X.isna().to_numpy().sum())):
        parser.notices.append(
            f"{n_missing:,} missing feature values were replaced by the training mean."
        )
    return Dataset(X, X[[]], notices=tuple(parser.notices))
