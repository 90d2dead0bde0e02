"""This module reads a training file into features and targets, and so decides its schema."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from ..inference.checks import check_choice, listed
from ..inference.posterior.schema import Schema
from ..inference.writing import File
from ..models._random_effects import RandomEffect
from .cells import Cells, read_cells
from .columns import read_coordinates, read_levels, read_numbers
from .features import read_training_features
from .layout import Layout
from .plink import Cohort, is_bed, open_cohort, sample_tables
from .readers import read_table
from .roles import (
    RoleOptions,
    Roles,
    all_columns,
    assign_roles,
    columns_named_by,
    id_as_random_effect,
    listed_random_effects,
    read_groups,
)
from .rows import join_rows, keep_data_rows
from .table import MAX_NAMES_LISTED, Names, Table, as_list, split_at_commas, table_of_names
from .targets import LikelihoodOrName, TargetOptions, describe_targets, read_targets


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """A dataset holds what :func:`read_dataset` or :func:`read_features` has read from a file."""

    X: Any
    """The features, as a frame of floats and categories. Missing values are NaN, and the index is
    the id if there is one. The features of a PLINK file stay on disk. The fits and ``predict`` take
    them as they are, and ``to_pandas()`` reads them all."""
    Y: pd.DataFrame
    """The targets. A label is an ordered pair of categories, with the positive one last."""
    likelihood: tuple[LikelihoodOrName, ...] = ()
    """The likelihood of each target, as :class:`Model` takes it."""
    groups: tuple[str, ...] | None = None
    """The group of each column of X."""
    covariates: tuple[str, ...] = ()
    """The columns of X that are not to be shrunk."""
    notices: tuple[str, ...] = ()
    """What was read, and each choice that was made on the way."""
    _schema: Schema = dataclasses.field(default=Schema(), repr=False)
    sample_weight: pd.Series | None = None
    """The instance weights of an ARFF file that has them."""
    random_effects: tuple[str | RandomEffect, ...] = ()
    """The columns of X that name subjects, sites or batches, as :class:`Model` takes them."""
    exposure: str | None = None
    """The column of X to which counts are proportional."""
    dependence: tuple[str, ...] = ()
    """The columns of X that hold the time or the coordinates. Dates are in days since 1970."""


def schema_of(dataset: Dataset) -> Schema:
    """Give the decisions by which the dataset was read, which are saved with its model."""
    return dataset._schema


class _TrainingCells(NamedTuple):
    """These are the data rows of the main file and of the targets' file, paired row by row.

    If there is only one file, both fields are the same.
    """

    main: Cells
    targets: Cells

    def holding(self, name: str) -> Cells:
        """Give the cells of the file that has this column."""
        return self.main if name in self.main.table.cells else self.targets

    def only_with_targets(self, names: list[str]) -> list[str]:
        """List those of the columns that the main file lacks."""
        return [name for name in names if name not in self.main.table.cells]


def _read_training_cells(
    table: Table,
    targets_table: Table | None,
    schema: Schema,
    summary_rows: str | None,
    notices: list[str],
) -> _TrainingCells:
    """Read the cells of each table, keep its data rows, and join the two by the schema's id."""
    cells = keep_data_rows(read_cells(table, schema), summary_rows, notices)
    if targets_table is None or schema.id is None:
        return _TrainingCells(cells, cells)
    target_cells = keep_data_rows(read_cells(targets_table, schema), summary_rows, notices)
    return _TrainingCells(*join_rows(cells, target_cells, schema.id, notices))


def _read_feature_columns(
    cells: _TrainingCells,
    columns: Table,
    roles: Roles,
    options: RoleOptions,
    notices: list[str],
    *,
    needs_feature: bool,
) -> pd.DataFrame:
    """Read the features from both files.

    The main table can have none if there are genotypes or random effects.
    """
    categorical = columns.select(options["categorical"], "--categorical")
    keep = columns.select(options["keep"], "--keep") + roles.covariates
    in_main_file = [name for name in roles.features if name in cells.main.table.cells]
    if in_main_file or needs_feature:
        X = read_training_features(cells.main, in_main_file, categorical, keep, notices)
    else:
        X = cells.main.no_columns()
    if in_targets_file := cells.only_with_targets(roles.features):
        added = read_training_features(cells.targets, in_targets_file, categorical, keep, notices)
        X = X.join(added.set_axis(X.index))
    return X


def _describe_contents(
    path: str,
    n_variants: int,
    X: pd.DataFrame,
    Y: pd.DataFrame,
    likelihoods: tuple[LikelihoodOrName, ...],
) -> list[str]:
    """Write the notices that say what was read."""
    notices = [
        f"Read {len(X):,} rows from {os.path.basename(path)}: "
        f"{n_variants + X.shape[1]:,} feature columns, {Y.shape[1]:,} targets.",
        *describe_targets(Y, likelihoods),
    ]
    categories = [
        f"{name!r} ({listed(dtype.categories)})"
        for name, dtype in X.dtypes.items()
        if dtype.kind != "f"
    ]
    if categories:
        listing = ", ".join(categories[:MAX_NAMES_LISTED])
        if len(categories) > MAX_NAMES_LISTED:
            listing += f" and {len(categories) - MAX_NAMES_LISTED} more"
        notices.append(f"Categories, one group each: {listing}.")
    if n_missing := int(Y.isna().to_numpy().sum()):
        notices.append(f"{n_missing:,} target values are missing; the rest of their rows is used.")
    return notices


def _add_columns_set_aside(
    X: pd.DataFrame,
    cells: _TrainingCells,
    columns_of_levels: list[str],
    roles: Roles,
    notices: list[str],
) -> None:
    """Add the columns of the random effects, the dependence and the exposure to X, in place."""
    for name in columns_of_levels + roles.dependence + roles.exposure:
        if name in columns_of_levels:
            values = read_levels(cells.holding(name), name, notices)
        elif name in roles.dependence:
            values = read_coordinates(cells.holding(name), name)
        else:
            values = read_numbers(cells.holding(name), [name])[name]
        X[name] = values.set_axis(X.index)


def dataset_from_tables(
    table: Table,
    schema: Schema,
    options: RoleOptions,
    choices: TargetOptions,
    *,
    groups_file: File | None,
    summary_rows: str | None,
    targets_table: Table | None = None,
    cohort: Cohort | None = None,
) -> Dataset:
    """Decide how to read a training table, and any second table that has its targets.

    ``schema`` holds what the user's options have decided already. With a ``cohort``, ``table`` is
    that of its samples, and its variants are the first features.
    """
    notices: list[str] = []
    cells = _read_training_cells(table, targets_table, schema, summary_rows, notices)
    columns = all_columns(table, targets_table)
    roles = assign_roles(table, targets_table, schema.id, options, notices)
    random_effects = roles.random_effects
    columns_of_levels = roles.columns_of_levels
    allows_random_effects = options["random_effects"] != ()
    if allows_random_effects and schema.id is not None:
        repeated_id = id_as_random_effect(cells.main.table, schema.id, notices)
        repeated_id = [name for name in repeated_id if name not in columns_of_levels]
        random_effects = random_effects + repeated_id
        columns_of_levels = columns_of_levels + repeated_id
    needs_feature = cohort is None and not (random_effects or roles.dependence)
    X = _read_feature_columns(cells, columns, roles, options, notices, needs_feature=needs_feature)
    Y, likelihoods = read_targets(cells.targets, roles.targets, choices, notices)

    schema = cells.main.schema.including(
        cells.targets.schema, cells.only_with_targets(roles.features)
    )
    schema = schema._replace(variants=cohort.variants if cohort else None)
    path = cohort.genotypes.path if cohort else table.path
    variant_names = cohort.variant_names if cohort else ()
    contents = _describe_contents(path, len(variant_names), X, Y, likelihoods)

    _add_columns_set_aside(X, cells, columns_of_levels, roles, notices)

    row_numbers = X.index
    if schema.id is not None:
        X.index = cells.main.table.row_ids(schema.id)
    Y.index = X.index
    sample_weight = None
    if table.sample_weights is not None:
        sample_weight = table.sample_weights[row_numbers].set_axis(X.index)
    groups = None
    if groups_file is not None:
        groupable = table_of_names(path, [*variant_names, *columns.names])
        groups = read_groups(groups_file, groupable, [*variant_names, *X], schema.encoding)

    return Dataset(
        X=X if cohort is None else cohort.features(row_numbers, X),
        Y=Y,
        likelihood=likelihoods,
        groups=groups,
        covariates=tuple(name for name in roles.covariates if name in X),
        notices=(*contents, *schema.describe(), *notices),
        _schema=schema,
        sample_weight=sample_weight,
        random_effects=tuple(random_effects),
        exposure=roles.exposure[0] if roles.exposure else None,
        dependence=tuple(roles.dependence),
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
    likelihood: Mapping[str, LikelihoodOrName] | None = None,
    random_effects: Names | RandomEffect | Sequence[str | RandomEffect] | None = None,
    exposure: str | None = None,
    dependence: Names = (),
) -> Dataset:
    """Read a training file, as ``sbmtl fit`` does.

    The file can be CSV or TSV (also gzipped), Excel, Parquet, Stata, NPZ, ARFF or PLINK. Columns
    are given by name or by glob. An ambiguous file raises ValueError with the cause.

    Parameters
    ----------
    path
        The file with the features, and usually the targets.
    targets
        The columns to predict. By default they are those that an ARFF or NPZ file declares, or all
        the columns of ``targets_file``.
    targets_file
        A second file with the targets.
    id
        The column that names the rows, and that joins the two files.
    ignore
        Columns to leave out. With ``transpose``, these can also be the file's own columns, such as
        a taxonomy.
    keep
        Columns to use although they look like identifiers.
    covariates
        Features that are not shrunk.
    categorical
        Columns of numbers that are really the codes of categories.
    binary, continuous
        Targets that have this type, whatever type is detected.
    positive
        The labels that count as 1.
    likelihood
        The likelihoods of some targets. Each is a name that :class:`Model` takes, an object, or the
        like of ``"ordinal:low,medium,high"``. A target with limits such as ``<0.25`` is censored.
    random_effects, exposure, dependence
        As for :class:`Model`. An ``id`` that repeats is a random effect too, unless
        ``random_effects`` is ``()``.
    groups
        A file with two columns, feature and group.
    sheet
        The sheet of a workbook.
    na_values
        Further spellings of a missing value.
    not_na
        Spellings, such as ``"NA"``, that are a category, or PLINK's ``"-9"`` if it is a value.
    decimal
        The decimal mark, ``"."`` or ``","``.
    encoding
        The encoding of a text file, if it is not Unicode or Windows-1252.
    transpose
        Whether the file has a row for each feature and a column for each sample.
    summary_rows
        Whether to ``"skip"`` or ``"keep"`` rows such as Total or Mean at the top or the bottom. By
        default they are an error.

    Returns
    -------
    Dataset
        The data for :func:`fit_dataset`. Its ``notices`` say what was chosen on the way.

    Examples
    --------
    >>> import pathlib, sbmtl
    >>> _ = pathlib.Path("study.csv").write_text("dose,ill\\n1.5,no\\n2.5,yes\\n4.0,yes\\n")
    >>> sbmtl.read_dataset("study.csv", targets="ill").likelihood
    ('probit',)
    """
    check_choice("decimal", decimal, (None, ".", ","))
    check_choice("summary_rows", summary_rows, (None, "skip", "keep"))
    declared_effects = None if random_effects is None else listed_random_effects(random_effects)
    cohort = None
    targets_table = None
    targets_layout = Layout(split_at_commas(targets, id), id=id, encoding=encoding)
    if is_bed(path):
        cohort = open_cohort(path)
        if targets_file is None:
            targets = targets or "PHENOTYPE"
        else:
            targets_table = read_table(targets_file, targets_layout._replace(sheet=sheet))
        needed_columns = split_at_commas(covariates, columns_named_by(declared_effects or ()))
        table, targets_table, id = sample_tables(path, cohort, targets_table, id, needed_columns)
    else:
        if targets_file is not None and id is None:
            raise ValueError("--targets-file needs --id, the column that joins the two files.")
        targets_in_main_file = targets if targets_file is None else None
        layout = Layout(
            expected_names=split_at_commas(targets_in_main_file, id, ignore, covariates),
            id=id,
            sheet=sheet,
            encoding=encoding,
            transpose=transpose,
            ignore=split_at_commas(ignore),
        )
        table = read_table(path, layout)
        if targets_file is not None:
            targets_table = read_table(targets_file, targets_layout)

    schema = Schema(
        id=id,
        na_values=tuple(as_list(na_values)),
        not_na=tuple(as_list(not_na)),
        decimal=decimal,
        encoding=encoding,
        annotations=table.annotations,
    )
    options: RoleOptions = {
        "targets": targets,
        "ignore": ignore,
        "keep": keep,
        "covariates": covariates,
        "categorical": categorical,
        "random_effects": declared_effects,
        "exposure": exposure,
        "dependence": dependence,
    }
    return dataset_from_tables(
        table,
        schema,
        options,
        TargetOptions(binary, continuous, positive, likelihood),
        groups_file=groups,
        summary_rows=summary_rows,
        targets_table=targets_table,
        cohort=cohort,
    )
