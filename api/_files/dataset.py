"""From a user's training file to features and targets, by deciding a schema."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from ..inference.checks import check_choice, listed
from ..inference.data.tables import level_name
from ..inference.posterior.fit import Schema
from ..inference.writing import File
from . import columns, roles
from .cells import Cells, read_cells
from .grid import Layout
from .plink import Cohort, is_bed, sample_tables
from .readers import read_table
from .table import Names, Table, as_list, heading, tidy
from .targets import Choices, Kind, describe_targets, read_targets

_FEWEST_REPEATS = 0.05

type Options = Mapping[str, Names | None]
"""Those of ``read_dataset`` that give columns their parts."""


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """What :func:`read_dataset` and :func:`read_features` return."""

    X: Any
    """The features: a frame of floats and categories, with NaN where missing, indexed by the id if
    any. A PLINK file's stay on disk; the fits and ``predict`` take them, and ``to_pandas()`` reads
    them all."""
    Y: pd.DataFrame
    """The targets. A label is an ordered pair of categories, the positive one last."""
    likelihood: tuple[Kind, ...] = ()
    """That of each target, as :class:`Model` takes it."""
    groups: tuple[str, ...] | None = None
    """A group per column of X."""
    covariates: tuple[str, ...] = ()
    """The columns of X that are not to be shrunk."""
    notices: tuple[str, ...] = ()
    """What was read, and each choice that was made on the way."""
    _schema: Schema = dataclasses.field(default=Schema(), repr=False)
    sample_weight: pd.Series | None = None
    """The instance weights of an ARFF file that has them."""
    random_effects: tuple[str, ...] = ()
    """The columns of X that name subjects, sites or batches."""
    exposure: str | None = None
    """The column of X to which counts are proportional."""


def schema_of(dataset: Dataset) -> Schema:
    return dataset._schema


def name_parts(*patterns: Names | None) -> list[str]:
    return [part for names in patterns for name in as_list(names) for part in name.split(",")]


def row_ids(table: Table, id: str) -> pd.Index:
    name = table.select(id, "--id")[0]
    return pd.Index(table.texts(name).tolist(), name=name)


def _join(first: Cells, second: Cells, id: str, notices: list[str]) -> tuple[Cells, Cells]:
    """The rows that share an id, in the order of the first table."""
    ours, theirs = row_ids(first.table, id), row_ids(second.table, id)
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
    first = first.take(first.numbers.index[position >= 0])
    return first, second.take(second.numbers.index[position[position >= 0]])


def _describe(
    path: str,
    n_variants: int,
    X: pd.DataFrame,
    Y: pd.DataFrame,
    likelihoods: tuple[Kind, ...],
    schema: Schema,
) -> list[str]:
    n_columns = n_variants + X.shape[1]
    lines = [
        f"Read {len(X):,} rows from {path}: {n_columns:,} feature columns, {Y.shape[1]:,} targets."
    ]
    lines += describe_targets(Y, likelihoods)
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
    listing = read_table(file, Layout(["feature", "group"], encoding=encoding))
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
    random_effects: list[str]
    exposure: list[str]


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
    ignorable = heading(both.path, dict.fromkeys([*both.names, *table.annotations]))
    unwanted |= set(ignorable.select(named["ignore"], "--ignore"))
    covariates = both.select(named["covariates"], "--covariates")
    targets = home.select(named["targets"] or home.default_targets, "--targets")
    random_effects = both.select(named["random_effects"], "--random-effects")
    if len(exposure := both.select(named["exposure"], "--exposure")) > 1:
        raise ValueError(f"--exposure takes one column; got {listed(exposure)}.")
    unwanted |= {*random_effects, *exposure}
    if second is not None and not targets:
        others = {*unwanted, *covariates, *roles.identifiers(second)}
        targets = [name for name in second.names if name not in others]
    if not targets:
        choices = listed(table.names, 10)
        raise ValueError(f"Say with --targets which columns of {table.path} to predict: {choices}.")
    if clash := [name for name in targets if name in random_effects + exposure]:
        raise ValueError(f"{listed(clash)} in --targets is also a random effect or the exposure.")
    taken = {*targets, *unwanted}
    if clash := [name for name in covariates if name in taken or name in table.default_targets]:
        raise ValueError(f"{listed(clash)} in --covariates is also a target, the id, or ignored.")
    among_targets = [*table.default_targets, *both.names[len(table.names) :]]
    if unused := [name for name in among_targets if name not in taken and name not in covariates]:
        notices.append(
            f"Left out {listed(unused, 20)}, named in neither --targets nor --covariates."
        )
    taken.update(unused)
    features = [name for name in both.names if name not in taken]
    return _Parts(targets, covariates, features, random_effects, exposure)


def _repeated_id(table: Table, id: str, notices: list[str]) -> list[str]:
    """The id, if it repeats often enough for its rows' agreement to matter."""
    ids = row_ids(table, id)
    n_levels, n_rows = ids[ids != ""].nunique(), (ids != "").sum()
    if n_levels < 2 or n_levels >= (1 - _FEWEST_REPEATS) * n_rows:
        return []
    notices.append(
        f"The id {ids.name!r} repeats, so it is a random effect. Use --no-random-effects if rows "
        "with one id are unrelated."
    )
    return [str(ids.name)]


def decide(
    table: Table,
    second: Table | None,
    schema: Schema,
    named: Options,
    choices: Choices,
    groups: File | None,
    summary_rows: str | None,
    cohort: Cohort | None = None,
) -> Dataset:
    """Read a training table, and the second one that has its targets if there is one.

    With a ``cohort``, the table is that of its samples, and its variants are features too.
    """
    notices, both = list[str](), table
    first = home = roles.data_rows(read_cells(table, schema), summary_rows, notices)
    if second is not None and schema.id is not None:
        home = roles.data_rows(read_cells(second, schema), summary_rows, notices)
        first, home = _join(first, home, schema.id, notices)
        both = heading(table.path, dict.fromkeys(table.names + second.names))
    parts = _assign_parts(table, second, both, schema.id, named, notices)

    categorical = both.select(named["categorical"], "--categorical")
    kept = both.select(named["keep"], "--keep") + parts.covariates
    own = [name for name in parts.features if name in table.cells]
    X = first.numbers[[]]
    if own or cohort is None:
        X = roles.features(first, own, categorical, kept, notices)
    if joined := parts.features[len(own) :]:
        X = X.join(roles.features(home, joined, categorical, kept, notices).set_axis(X.index))
    Y, likelihoods = read_targets(home, parts.targets, choices, notices)
    rows, schema = X.index, first.schema.including(home.schema, joined)
    path, variants = (cohort.calls.path, cohort.names) if cohort else (table.path, ())
    described = _describe(os.path.basename(path), len(variants), X, Y, likelihoods, schema)

    random_effects = parts.random_effects
    if named["random_effects"] != () and schema.id is not None:
        repeated = _repeated_id(first.table, schema.id, notices)
        random_effects = list(dict.fromkeys(random_effects + repeated))
    for name in random_effects + parts.exposure:
        cells = first if name in table.cells else home
        if name in random_effects:
            X[name] = columns.levels_of(cells, name).set_axis(rows)
        else:
            X[name] = columns.numbers(cells, [name])[name].set_axis(rows)

    X.index = Y.index = rows if schema.id is None else row_ids(first.table, schema.id)
    by_feature = None
    if groups is not None:
        every = heading(path, [*variants, *both.names])
        by_feature = _read_groups(groups, every, [*variants, *X], schema.encoding)
    weights = table.sample_weights
    return Dataset(
        X=X if cohort is None else cohort.features(rows, X),
        Y=Y,
        likelihood=likelihoods,
        groups=by_feature,
        covariates=tuple(name for name in parts.covariates if name in X),
        notices=(*described, *notices),
        random_effects=tuple(random_effects),
        exposure=next(iter(parts.exposure), None),
        _schema=schema._replace(variants=cohort.variants if cohort else None),
        sample_weight=None if weights is None else weights[rows].set_axis(X.index),
    )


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
    likelihood: Mapping[str, Kind] | None = None,
    random_effects: Names | None = None,
    exposure: str | None = None,
) -> Dataset:
    """Read CSV, TSV (also gzipped), Excel, Parquet, Stata, NPZ, ARFF or PLINK, as ``sbmtl fit``
    does.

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
        Columns to leave out, and ones to use although they look like identifiers. With
        ``transpose``, ``ignore`` also takes the file's own columns, such as a taxonomy.
    covariates, categorical
        Features that are not shrunk, and numbers that are really category codes.
    binary, continuous, positive
        Override the detected type of targets, and name the labels that count as 1.
    likelihood
        By target, its name for :class:`Model`, ``"ordinal:low,medium,high"`` or an object. A target
        with limits such as ``<0.25`` is censored.
    random_effects, exposure
        As for :class:`Model`. An ``id`` that repeats is a random effect too, unless this is ``()``.
    groups
        A file with two columns, feature and group.
    sheet, na_values, decimal
        The workbook's sheet, further spellings of a missing value, and ``"."`` or ``","``.
    not_na
        Spellings, such as ``"NA"``, that are a category, or PLINK's ``"-9"`` if it is a value.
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
    cohort = Cohort.open(path) if is_bed(path) else None
    if targets_file is not None and id is None and cohort is None:
        raise ValueError("--targets-file needs --id, the column that joins the two files.")
    if cohort is None:
        hints = name_parts(targets if targets_file is None else None, id, ignore, covariates)
        table = read_table(path, Layout(hints, id, sheet, encoding, transpose, name_parts(ignore)))
    second = None
    if targets_file is not None:
        layout = Layout(name_parts(targets, id), id, sheet if cohort else None, encoding)
        second = read_table(targets_file, layout)
    if cohort is not None:
        table, second, id = sample_tables(
            path, cohort, second, id, name_parts(covariates, random_effects)
        )
        targets = targets or (None if second else "PHENOTYPE")
    schema = Schema(
        id=id,
        na_values=tuple(as_list(na_values)),
        not_na=tuple(as_list(not_na)),
        decimal=decimal,
        encoding=encoding,
        annotations=table.annotations,
    )
    named: dict[str, Names | None] = {"targets": targets, "ignore": ignore, "keep": keep}
    named |= {"covariates": covariates, "categorical": categorical, "exposure": exposure}
    named["random_effects"] = None if random_effects is None else tuple(as_list(random_effects))
    choices = Choices(binary, continuous, positive, likelihood)
    return decide(table, second, schema, named, choices, groups, summary_rows, cohort)
