"""This module reads a later file as a fitted model's training file was read, by its schema.

The user's options overrule what the file shows, and what the file shows overrules the schema.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..inference.checks import check_choice, counted, listed
from ..inference.data.random_effects import RandomEffectTerm, innermost_level
from ..inference.data.tables import level_name
from ..inference.public import Posterior, fit_of
from ..inference.writing import File
from ..models.likelihoods import Censored
from .cells import Cells, read_cells
from .censoring import replace_limits
from .columns import read_categories, read_coordinates, read_levels, read_numbers
from .dataset import Dataset
from .genetics.cohort import Cohort, Files, are_filesets, listed_files, open_cohort
from .genetics.samples import fileset_table, read_sample_table, with_id_named
from .genetics.variants import as_table, check_enough_matched, match_variants
from .layout import Layout
from .readers import read_table
from .rows import keep_data_rows
from .table import Names, Table, as_list, split_at_commas
from .targets import LikelihoodOrName, TargetOptions, check_range, describe_targets, read_targets


class _ReadingOptions(NamedTuple):
    """These are the options of ``read_features`` that say how to read the file."""

    id: str | None = None
    sheet: str | None = None
    na_values: Names | None = None
    decimal: str | None = None
    encoding: str | None = None
    transpose: bool = False
    ignore: Names = ()
    targets_file: File | None = None
    covariates_file: File | None = None
    genotypes_only: bool = False


def _add_columns_by_id(fam_table: Table, targets_table: Table, id: str) -> Table:
    """Join two tables, keeping every sample. A sample that the second lacks has empty cells."""
    sample_ids = fam_table.row_ids(id)
    target_ids = targets_table.row_ids(id)
    has_row = sample_ids.isin(target_ids)
    if target_ids.has_duplicates or not has_row.any():
        raise ValueError(
            f"{targets_table.path} must have a row for some {id!r} of {fam_table.path}, and no "
            f"{id!r} more than once."
        )
    repeated = [name for name in targets_table.names if fam_table.find(name)]
    added = targets_table.cells.drop(columns=repeated).set_axis(target_ids).reindex(sample_ids)
    cells = pd.concat([fam_table.cells, added.set_axis(fam_table.cells.index)], axis=1)
    joined = dataclasses.replace(targets_table, cells=cells, numbers_behind_labels={})
    if has_row.all():
        return joined
    absent = sample_ids[~has_row]
    return joined.with_notices(
        [f"{targets_table.path} lacks {counted(len(absent), 'sample')}: {listed(absent)}."]
    )


def _with_further_tables(table: Table, others: Sequence[Table], id: str) -> Table:
    for other in others:
        table = _add_columns_by_id(table, other, id)
    return table


def _open_genotypes(
    paths: list[File], posterior: Posterior, layout: Layout, options: _ReadingOptions
) -> tuple[Cohort, Table, str]:
    """Give PLINK filesets with the model's variants, the table of their samples, and its id."""
    fit = fit_of(posterior)
    if fit.schema.variants is None:
        raise ValueError(
            f"The model is not of a PLINK file, so it has no alleles to match {paths[0]} by."
        )
    columns = fit.preprocessing.encoding.columns
    n_variants = len(fit.schema.variants.positions)
    wanted = as_table(fit.schema.variants, columns[:n_variants])
    cohort = open_cohort(paths)
    matches = match_variants(wanted, cohort.variants, cohort.path)
    notices = check_enough_matched(matches, wanted.index, cohort.path)
    cohort = cohort.as_matched(wanted, matches)

    covariates = [] if options.genotypes_only else list(columns[n_variants:])
    layout = layout._replace(expected_names=covariates)
    files = {"PHENO": options.targets_file, "COV": options.covariates_file}
    others, id = with_id_named(
        [read_sample_table(file, layout, cohort, prefix) for prefix, file in files.items() if file],
        layout,
    )
    needed = [*covariates, *fit.preprocessing.encoding.targets]
    table = _with_further_tables(fileset_table(cohort, id, needed, others), others, id)
    if not others and (absent := [name for name in covariates if not table.find(name)]):
        raise ValueError(
            f"The model needs {listed(absent)} too. Give a file of it in --covariates-file or "
            "--targets-file, or ask for the --genetic-score alone."
        )
    return cohort, table.with_notices(notices), id


def _open_file(
    path: Files, posterior: Posterior, options: _ReadingOptions
) -> tuple[Cells, Cohort | None]:
    """Read the cells of a file. For a PLINK file, they are those of its samples."""
    check_choice("decimal", options.decimal, (None, ".", ","))
    fit = fit_of(posterior)
    training_schema = fit.schema
    schema = training_schema._replace(
        id=options.id or training_schema.id, decimal=options.decimal, other_decimal=()
    )
    if options.na_values is not None:
        schema = schema._replace(na_values=tuple(as_list(options.na_values)))
    layout = Layout(
        expected_names=fit.preprocessing.encoding.columns,
        id=options.id,
        sheet=options.sheet,
        encoding=options.encoding,
        transpose=options.transpose,
        ignore=[*split_at_commas(options.ignore), *training_schema.annotations],
        training_id=training_schema.id,
        training_encoding=training_schema.encoding,
    )
    paths = listed_files(path)
    if are_filesets(paths):
        cohort, table, id = _open_genotypes(paths, posterior, layout, options)
        return read_cells(table, schema._replace(id=id), training_schema), cohort
    if options.genotypes_only:
        raise ValueError(f"A genetic score needs a PLINK fileset, which {paths[0]} is not.")

    table = read_table(paths[0], layout)
    files = [file for file in (options.targets_file, options.covariates_file) if file]
    if files and schema.id is None:
        raise ValueError("A further file needs --id, the column that joins it to the first.")
    if files:
        id = table.select(schema.id, "--id")[0]
        plain = Layout([id], id=id, encoding=options.encoding)
        table = _with_further_tables(table, [read_table(file, plain) for file in files], id)
    return read_cells(table, schema, training_schema), None


def read_fitted_columns(
    cells: Cells,
    levels_by_name: Mapping[str, Sequence[str] | None],
    likelihoods: Mapping[str, LikelihoodOrName],
    notices: list[str],
    coordinates: Sequence[str] = (),
) -> pd.DataFrame:
    """Read each column as categories if it has fitted levels, and otherwise as numbers.

    ``likelihoods`` has those of the columns that are targets, since these can be censored. The
    ``coordinates`` can be dates.
    """
    if not levels_by_name:
        return cells.no_columns()
    table = cells.table
    column_by_name = {}
    for name in levels_by_name:
        if column := table.find(name):
            column_by_name[name] = column
    if absent := [name for name in levels_by_name if name not in column_by_name]:
        raise ValueError(f"{table.path} lacks the column {listed(absent)}, which the model needs.")
    cells = cells.take_columns(column_by_name)

    for name, likelihood in likelihoods.items():
        if isinstance(likelihood, Censored):
            cells = replace_limits(cells, name, likelihood)
    numeric = [name for name, levels in levels_by_name.items() if not levels]
    numbers = read_numbers(cells, [name for name in numeric if name not in coordinates])
    numbers = numbers.assign(**{name: read_coordinates(cells, name) for name in coordinates})
    categories = [
        read_categories(cells, name, notices, fitted_levels=levels)
        for name, levels in levels_by_name.items()
        if levels
    ]
    return pd.concat([numbers, *categories], axis=1)[list(levels_by_name)]


def _read_fitted_features(
    cells: Cells, cohort: Cohort | None, posterior: Posterior, id: str | None, notices: list[str]
) -> Any:
    """Read the model's features. The column of a random effect can be absent."""
    table = cells.table
    encoding = fit_of(posterior).preprocessing.encoding
    n_variants = len(cohort.variant_names) if cohort else 0
    levels_by_name = dict(
        zip(encoding.columns[n_variants:], encoding.levels[n_variants:], strict=True)
    )
    random_effects = dict.fromkeys(term.column for term, _ in encoding.terms_of(RandomEffectTerm))
    fixed_effects = {
        name: levels for name, levels in levels_by_name.items() if name not in random_effects
    }
    coordinates = [encoding.columns[column] for column in encoding.coordinates]
    X = read_fitted_columns(cells, fixed_effects, {}, notices, coordinates)
    if encoding.impute and (n_missing := int(X.isna().to_numpy().sum())):
        notices.append(
            f"{n_missing:,} missing feature values were imputed, in "
            f"{listed(X.columns[X.isna().any()])}."
        )

    for name in random_effects:
        column = table.find(name)
        # The file has only the last part of a nested level's name.
        levels = levels_by_name[name] or ()
        if any(encoding.columns[path[-1]] == name for path in encoding.nesting):
            levels = tuple(set(map(innermost_level, levels)))
        X[name] = np.nan if column is None else read_levels(cells, column, notices, levels)
        is_new_level = ~X[name].isin(levels)
        if is_new_level.any():
            notices.append(
                f"In {counted(is_new_level.sum(), 'row')}, {name!r} has a value that the model "
                "does not hold. Such rows get a wider interval."
            )
    id = id or table.find(cells.schema.id)
    if id:
        X.index = table.row_ids(id)
    return X if cohort is None else cohort.features(cells.rows, X)


def _read_fitted_targets(cells: Cells, posterior: Posterior, notices: list[str]) -> pd.DataFrame:
    """Read the model's targets. A target that the file lacks is all NaN."""
    table = cells.table
    tasks = list(posterior.likelihoods)
    present = [task for task in tasks if table.find(task)]
    if not present:
        raise ValueError(f"{table.path} has none of the model's targets: {listed(tasks)}.")
    if absent := [task for task in tasks if task not in present]:
        notices.append(f"{table.path} lacks the target {listed(absent)}.")

    # A model that was fitted in Python can have levels that are not text.
    level_by_text = {
        task: {level_name(level): level for level in levels}
        for task, levels in posterior.levels.items()
    }
    level_texts = {task: list(level_by_text.get(task, ())) for task in present}
    likelihoods = {task: posterior.likelihoods[task] for task in present}
    Y = read_fitted_columns(cells, level_texts, likelihoods, notices)
    for task in present:
        if table.is_plink and sorted(level_texts[task]) == ["1", "2"]:
            Y[task] = Y[task].mask(Y[task] == "0").cat.remove_unused_categories()  # PLINK's unknown
        check_range(table, task, Y[task], likelihoods[task])
        if task in level_by_text:
            Y[task] = Y[task].cat.rename_categories(level_by_text[task])
    return Y.reindex(columns=tasks)


def read_features(
    path: Files,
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
    covariates_file: File | None = None,
    genotypes_only: bool = False,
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
        As for :func:`read_dataset`. By default they are those of the fit.
    decimal, encoding
        As for :func:`read_dataset`. By default they are those that the file shows, or those of the
        fit if the file leaves them open.
    sheet, transpose, ignore
        As for :func:`read_dataset`.
    targets_file, covariates_file
        Further tables with a row for each id, such as the covariates of a PLINK file's samples.
    genotypes_only
        Whether to read a PLINK file without covariates, for :meth:`~Posterior.genetic_score`.
    targets
        Whether to read the targets too, to score or to condition on. A target that the file lacks
        is all NaN.

    Returns
    -------
    Dataset
        The features, with no targets unless they are asked for.
    """
    options = _ReadingOptions(
        id=id,
        sheet=sheet,
        na_values=na_values,
        decimal=decimal,
        encoding=encoding,
        transpose=transpose,
        ignore=ignore,
        targets_file=targets_file,
        covariates_file=covariates_file,
        genotypes_only=genotypes_only,
    )
    cells, cohort = _open_file(path, posterior, options)
    notices = list(cells.notices)
    if genotypes_only and cohort is not None:
        X = cohort.features(
            cells.rows, pd.DataFrame(index=cells.table.row_ids(str(cells.schema.id)))
        )
    else:
        X = _read_fitted_features(cells, cohort, posterior, id, notices)
    Y = _read_fitted_targets(cells, posterior, notices) if targets else cells.no_columns()
    return Dataset(X, Y.set_axis(X.index), notices=tuple(notices))


def read_new_tasks(
    path: Files,
    posterior: Posterior,
    targets: Names,
    choices: TargetOptions,
    summary_rows: str | None,
    **reading_options: Any,
) -> Dataset:
    """Read the model's features, and targets that it has not seen, as ``sbmtl transfer`` does.

    The further options are those of ``read_features``.
    """
    options = _ReadingOptions(**reading_options)
    cells, cohort = _open_file(path, posterior, options)
    notices: list[str] = []
    cells = keep_data_rows(cells, summary_rows, notices)
    target_names = cells.table.select(targets, "--targets")
    feature_columns = set(map(cells.table.find, fit_of(posterior).preprocessing.encoding.columns))
    if clash := [name for name in target_names if name in feature_columns]:
        raise ValueError(f"{listed(clash)} in --targets is one of the model's features.")

    X = _read_fitted_features(cells, cohort, posterior, options.id, notices)
    Y, likelihoods = read_targets(cells, target_names, choices, notices)
    notices = describe_targets(Y, likelihoods) + notices
    return Dataset(X, Y.set_axis(X.index), likelihood=likelihoods, notices=tuple(notices))
