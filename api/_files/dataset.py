"""This module reads a training file into features and targets, and so decides its schema."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pandas as pd

from ..inference.checks import check_choice, counted, listed
from ..inference.data.encoding import Encoding, ImpossibleExposureError
from ..inference.posterior.schema import Schema
from ..inference.writing import File
from ..models._model import Model
from ..models._random_effects import RandomEffect
from ..models.priors import Laplace
from .cells import Cells, read_cells
from .columns import read_coordinates, read_levels, read_numbers
from .features import identifiers_by_name, read_training_features
from .genetics.cohort import Cohort, Files, are_filesets, listed_files, open_cohort
from .genetics.samples import fileset_table, phenotype_names, read_sample_table, with_id_named
from .genetics.variants import as_record
from .joining import Part, join_tables
from .layout import Layout
from .pivoting import pivoted, refuse_long_table
from .readers import read_table
from .roles import (
    RoleOptions,
    Roles,
    Tables,
    assign_roles,
    columns_named_by,
    id_as_random_effect,
    listed_random_effects,
    read_groups,
)
from .rows import keep_data_rows
from .table import MAX_NAMES_LISTED, Names, Table, as_list, fold, split_at_commas, table_of_names
from .targets import LikelihoodOrName, TargetOptions, describe_targets, read_targets


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """A dataset holds what :func:`read_dataset` or :func:`read_features` has read from a file."""

    X: Any
    """The features, as a frame of floats and categories. Missing values are NaN, and the index is
    the id if there is one. The features of a PLINK file stay on disk. The fits and ``predict`` take
    them as they are, and ``to_pandas()`` reads them all."""
    Y: Any
    """A frame of targets. A label is an ordered pair of categories, with the positive one last."""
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


def _holding(parts: list[Part], name: str) -> Part:
    """Give the first table that has this column."""
    return next(part for part in parts if name in part.cells.table.cells)


def _read_feature_columns(
    parts: list[Part],
    columns: Table,
    roles: Roles,
    options: RoleOptions,
    notices: list[str],
    *,
    needs_feature: bool,
) -> pd.DataFrame:
    """Read the features from all the files. The main table can have none, unless it needs one."""
    categorical = columns.select(options["categorical"], "--categorical")
    keep = columns.select(options["keep"], "--keep") + roles.covariates
    frames = [pd.DataFrame(index=range(len(parts[0].positions)))]
    left = roles.features
    for part in parts:
        names = [name for name in left if name in part.cells.table.cells]
        left = [name for name in left if name not in part.cells.table.cells]
        if names or (needs_feature and not roles.features):
            read = functools.partial(
                read_training_features,
                names=names,
                categorical=categorical,
                keep=keep,
                notices=notices,
            )
            frames.append(part.read(read))
    return pd.concat(frames, axis=1)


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


def _read_exposures(cells: Cells, name: str) -> pd.Series:
    values = read_numbers(cells, [name])[name]
    is_unusable = ~(values >= 0)
    if is_unusable.any():
        raise cells.table.error(name, is_unusable.idxmax(), "an exposure must be zero or more.")
    return values


def _add_columns_set_aside(
    X: pd.DataFrame,
    parts: list[Part],
    columns_of_levels: list[str],
    roles: Roles,
    notices: list[str],
) -> None:
    """Add the columns of the random effects, the dependence and the exposure to X, in place."""
    for name in columns_of_levels + roles.dependence + roles.exposure:
        read: Callable[..., pd.Series] = _read_exposures
        if name in columns_of_levels:
            read = functools.partial(read_levels, notices=notices)
        elif name in roles.dependence:
            read = read_coordinates
        X[name] = _holding(parts, name).read(functools.partial(read, name=name))


def _check_exposures(
    exposures: pd.Series,
    Y: pd.DataFrame,
    likelihoods: tuple[LikelihoodOrName, ...],
    part: Part,
    notices: list[str],
) -> None:
    """Refuse a target that cannot go with its exposure, by its row in the file."""
    model = Model(Laplace(), likelihood=likelihoods, exposure=0)
    X = exposures.to_frame().assign(**{f"not {exposures.name}": 0.0})
    encoding = Encoding.learn(model, X, Y)
    try:
        encoding.check_exposures(encoding.encode_features(X), encoding.encode_targets(Y))
    except ImpossibleExposureError as error:
        raise ValueError(
            f"{part.cells.table.path}, row {part.rows[error.row]}: {error.problem}"
        ) from None
    if n_empty := int((exposures == 0).sum()):
        notices.append(f"The counts of {counted(n_empty, 'row')} with no exposure are left out.")


def dataset_from_tables(
    tables: Tables,
    schema: Schema,
    options: RoleOptions,
    choices: TargetOptions,
    *,
    groups_file: File | None,
    summary_rows: str | None,
    cohort: Cohort | None = None,
) -> Dataset:
    """Decide how to read the tables of a training set.

    ``schema`` holds what the user's options have decided already. With a ``cohort``, the main table
    is that of its samples, and its variants are the first features.
    """
    notices: list[str] = []
    all_cells = [
        keep_data_rows(read_cells(each, schema), summary_rows, notices) for each in tables.given
    ]
    parts = join_tables(all_cells, schema.id, notices)
    main = parts[0]
    with_targets = parts[0 if tables.targets is None else 1]
    columns = tables.all_columns()
    roles = assign_roles(tables, schema.id, options, notices)

    ids = None if schema.id is None else main.cells.table.row_ids(schema.id)[main.positions]
    random_effects = roles.random_effects
    columns_of_levels = roles.columns_of_levels
    if ids is not None and options["random_effects"] != () and ids.name not in columns_of_levels:
        repeated_id = id_as_random_effect(ids, notices)
        random_effects = random_effects + repeated_id
        columns_of_levels = columns_of_levels + repeated_id
    needs_feature = cohort is None and not (random_effects or roles.dependence)
    X = _read_feature_columns(parts, columns, roles, options, notices, needs_feature=needs_feature)
    Y, likelihoods = read_targets(with_targets.cells, roles.targets, choices, notices)
    Y = Y.iloc[with_targets.positions]

    schema = main.cells.schema
    for part in parts[1:]:
        schema = schema.including(
            part.cells.schema, [name for name in X if _holding(parts, name) is part]
        )
    schema = schema._replace(variants=as_record(cohort.variants) if cohort else None)
    path = cohort.path if cohort else tables.main.path
    variant_names = cohort.variant_names if cohort else ()
    contents = _describe_contents(path, len(variant_names), X, Y, likelihoods)
    _add_columns_set_aside(X, parts, columns_of_levels, roles, notices)
    for name in roles.exposure:
        _check_exposures(X[name], Y, likelihoods, with_targets, notices)

    X.index = Y.index = main.rows if ids is None else ids
    sample_weight = None
    if tables.main.sample_weights is not None:
        sample_weight = tables.main.sample_weights[main.rows].set_axis(X.index)
    groups = None
    if groups_file is not None:
        groupable = table_of_names(path, [*variant_names, *columns.names])
        groups = read_groups(groups_file, groupable, [*variant_names, *X], schema.encoding)

    return Dataset(
        X=X if cohort is None else cohort.features(main.rows, X),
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


def _tables_of_cohort(
    cohort: Cohort,
    targets_file: File | None,
    covariates_file: File | None,
    layout: Layout,
    options: RoleOptions,
) -> tuple[Tables, str]:
    """Read the tables of a cohort's samples, and name the column that joins them.

    The fileset's own phenotypes are the targets if no other file has any, or if they are named.
    """
    files = {"PHENO": targets_file, "COV": covariates_file}
    read = {
        prefix: read_sample_table(file, layout, cohort, prefix)
        for prefix, file in files.items()
        if file
    }
    others, id = with_id_named(list(read.values()), layout)
    by_prefix = dict(zip(read, others, strict=True))
    of_targets = by_prefix.get("PHENO")

    named = split_at_commas(
        options["covariates"], columns_named_by(options["random_effects"] or ())
    )
    phenotypes = phenotype_names(cohort)
    if of_targets is not None:
        claimed = {
            id,
            *identifiers_by_name(of_targets),
            *of_targets.matching(options["covariates"], options["ignore"]),
        }
        if options["targets"] or not claimed.issuperset(of_targets.names):
            wanted = set(map(fold, split_at_commas(options["targets"])))
            phenotypes = [
                name for name in phenotypes if fold(name) in wanted and not of_targets.find(name)
            ]
    main = fileset_table(cohort, id, [*named, *phenotypes], others)
    phenotypes = [
        name for name in phenotypes if name in main.names and fold(name) not in map(fold, named)
    ]
    if of_targets is None:
        return Tables(
            dataclasses.replace(main, default_targets=tuple(phenotypes)), None, by_prefix.get("COV")
        ), id

    if phenotypes:
        by_id = main.cells.set_index(id)[phenotypes].reindex(of_targets.row_ids(id)).fillna("")
        cells = of_targets.cells.join(by_id.set_axis(of_targets.cells.index))
        of_targets = dataclasses.replace(of_targets, cells=cells)
        main = dataclasses.replace(main, cells=main.cells.drop(columns=phenotypes))
    return Tables(main, of_targets, by_prefix.get("COV")), id


def _tables_of_files(
    path: File,
    targets_file: File | None,
    covariates_file: File | None,
    layout: Layout,
    targets: list[str],
) -> Tables:
    """Read a table of features, and any further tables. ``layout`` is that of the first."""
    for option, file in [("--targets-file", targets_file), ("--covariates-file", covariates_file)]:
        if file is not None and layout.id is None:
            raise ValueError(f"{option} needs --id, the column that joins the two files.")
    plain = Layout(split_at_commas(layout.id), id=layout.id, encoding=layout.encoding)
    with_targets = plain._replace(expected_names=[*targets, *plain.expected_names])
    if targets_file is None:
        layout = layout._replace(expected_names=[*targets, *layout.expected_names])
    return Tables(
        read_table(path, layout),
        None if targets_file is None else read_table(targets_file, with_targets),
        None if covariates_file is None else read_table(covariates_file, plain),
    )


def _with_targets_pivoted(
    tables: Tables, id: str | None, pivot: Names | None, absent: str | None, options: RoleOptions
) -> Tables:
    """Pivot the table of the targets if that is asked for, or else check that it is not long."""
    field = "main" if tables.targets is None else "targets"
    table = getattr(tables, field)
    if pivot:
        wide = pivoted(
            table,
            id,
            as_list(pivot),
            absent,
            table.matching(options["ignore"]),
            [] if id is None else tables.main.row_ids(id).unique().tolist(),
        )
        return tables._replace(**{field: wide})
    if id is not None and tables.targets is not None and not options["targets"]:
        refuse_long_table(table, id)
    return tables


def read_dataset(
    path: Files,
    targets: Names | None = None,
    *,
    targets_file: File | None = None,
    covariates_file: File | None = None,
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
    likelihood: Mapping[str, LikelihoodOrName] | str | None = None,
    random_effects: Names | RandomEffect | Sequence[str | RandomEffect] | None = None,
    exposure: str | None = None,
    dependence: Names = (),
    pivot: Names | None = None,
    absent: str | None = None,
) -> Dataset:
    """Read a training file, as ``sbmtl fit`` does.

    The file can be CSV or TSV (also gzipped), Excel, Parquet, Stata, NPZ, ARFF or PLINK. Columns
    are given by name or by glob. An ambiguous file raises ValueError with the cause.

    Parameters
    ----------
    path
        The file with the features, and usually the targets. It can also be several PLINK filesets
        of the same samples, as a list or a glob.
    targets
        The columns to predict. By default they are those that an ARFF or NPZ file declares, or all
        the columns of ``targets_file``.
    targets_file
        A second file with the targets.
    covariates_file
        A file whose columns are covariates: all of them, unless ``covariates`` names some.
    id
        The column that names the rows, and that joins the files. One file can have several rows
        for an id, such as a subject's visits.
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
        One name applies to all targets, and ``"auto"`` follows the advice of the notices.
    random_effects, exposure, dependence
        As for :class:`Model`. An ``id`` that repeats is a random effect too, unless
        ``random_effects`` is ``()``.
    pivot, absent
        If the targets are a long table, its column of their names and that of their values. An id
        and name without a row is ``"zero"`` or ``"missing"``, as ``absent`` says.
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
    check_choice("absent", absent, (None, "zero", "missing"))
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
    paths = listed_files(path)
    target_names = split_at_commas(pivot or targets)
    cohort = None
    if are_filesets(paths):
        cohort = open_cohort(paths)
        layout = Layout(split_at_commas(target_names, id), id=id, sheet=sheet, encoding=encoding)
        tables, id = _tables_of_cohort(cohort, targets_file, covariates_file, layout, options)
    else:
        layout = Layout(
            expected_names=split_at_commas(id, ignore, covariates),
            id=id,
            sheet=sheet,
            encoding=encoding,
            transpose=transpose,
            ignore=split_at_commas(ignore),
        )
        tables = _tables_of_files(paths[0], targets_file, covariates_file, layout, target_names)

    schema = Schema(
        id=id,
        na_values=tuple(as_list(na_values)),
        not_na=tuple(as_list(not_na)),
        decimal=decimal,
        encoding=encoding,
        annotations=tables.main.annotations,
    )
    return dataset_from_tables(
        _with_targets_pivoted(tables, id, pivot, absent, options),
        schema,
        options,
        TargetOptions(binary, continuous, positive, likelihood),
        groups_file=groups,
        summary_rows=summary_rows,
        cohort=cohort,
    )
