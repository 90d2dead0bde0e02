"""This module reads a folder of Parquet files as a dataset that stays on disk, with Dask.

The schema is decided in memory, from a sample of the rows. It is then applied to each partition, as
it would be to a later file.
"""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from ..inference.posterior.schema import Schema
from ..inference.writing import File
from ..models._random_effects import groupings_of
from .cells import NUMERIC_KINDS, read_cells
from .columns import read_categories
from .dataset import Dataset, dataset_from_tables, schema_of
from .features import MAX_LEVELS
from .later_files import read_fitted_columns
from .roles import RoleOptions, Tables
from .table import Names, table_of_names
from .targets import LikelihoodOrName, TargetOptions
from .typed_formats import exact_integer_options, survey_parquet, table_from_frame

# The sample starts with this many rows from the top, which show what is typical.
_N_LEADING_ROWS = 1000
# This many distinct numbers show that a target is neither a label nor PLINK's 0, 1 and 2.
_N_DISTINCT_NUMBERS = 4
# This many distinct texts show every level of a category, or that it has too many.
_N_DISTINCT_TEXTS = MAX_LEVELS + 1


def _informative_rows(partition: pd.DataFrame, target_positions: list[int]) -> pd.DataFrame:
    """Give the rows that show each column's extremes, and the values of text and of targets."""
    partition = partition.reset_index(drop=True)
    rows = set()
    for position, (_, column) in enumerate(partition.items()):
        column = column.dropna()
        is_numeric = column.dtype.kind in NUMERIC_KINDS
        if is_numeric and len(column):
            rows.update([column.idxmin(), column.idxmax()])
        if not is_numeric or position in target_positions:
            n_distinct = _N_DISTINCT_NUMBERS if is_numeric else _N_DISTINCT_TEXTS
            distinct_texts = column.astype(str).drop_duplicates()
            limits = distinct_texts[distinct_texts.str.contains("[<>≤≥]")]
            rows.update(distinct_texts.index[:n_distinct], limits.index[:n_distinct])
    return partition.loc[sorted(rows)]


def _sample_rows(path: File, frame: Any, targets: Names | None) -> pd.DataFrame:
    """Collect from a Dask frame the rows that the schema is decided by, in one pass."""
    columns = table_of_names(str(path), frame.columns)
    is_target = np.isin(columns.names, columns.select(targets, "--targets"))
    target_positions = np.flatnonzero(is_target).tolist()
    informative = frame.map_partitions(_informative_rows, target_positions, meta=frame._meta)
    leading = frame.partitions[0].compute()[:_N_LEADING_ROWS]
    return pd.concat([leading, informative.compute()], ignore_index=True).drop_duplicates()


def _read_fragment(fragment: Any, schema: Any) -> pd.DataFrame:
    """Read one file of a folder, with the columns of this Arrow schema."""
    return fragment.to_table(schema=schema).to_pandas(**exact_integer_options())


def _open_folder(path: File, unified_schema: Any | None) -> Any:
    """Open a folder as a Dask frame, with the columns of all files. A named index is a column."""
    import dask.dataframe as dd
    from pyarrow.parquet import ParquetDataset

    if unified_schema is None:
        frame = dd.read_parquet(path, arrow_to_pandas=exact_integer_options())
    else:  # Dask's reader cannot be given a schema
        frame = dd.from_map(_read_fragment, ParquetDataset(path).fragments, schema=unified_schema)
    if not len(frame.columns):
        raise ValueError(f"{path} holds no Parquet files.")
    return frame.reset_index(drop=frame.index.name is None)


def _empty_partition(sample: Dataset) -> pd.DataFrame:
    """Give a frame with no rows, and the columns and types of a partition that has been read.

    The sample lacks some levels of a random effect, so that column is text and not categories.
    """
    template = pd.concat([sample.X, sample.Y], axis=1).iloc[:0].reset_index(drop=True)
    names = list(sample.X.columns)
    columns = [names[grouping.column] for grouping in groupings_of(sample.random_effects, names)]
    return template.astype(dict.fromkeys(columns, "string"))


def _read_partition(
    partition: pd.DataFrame,
    path: File,
    schema: Schema,
    template: pd.DataFrame,
    likelihoods: dict[str, LikelihoodOrName],
    coordinates: tuple[str, ...],
) -> pd.DataFrame:
    """Read a partition by the schema, into the columns and types of ``template``."""
    if partition.empty:
        return template
    cells = read_cells(table_from_frame(path, partition), schema)
    random_effects = template.select_dtypes("string").columns
    levels_by_name = {
        str(name): None if dtype.kind == "f" else list(dtype.categories)
        for name, dtype in template.dtypes.drop(random_effects).items()
    }
    frame = read_fitted_columns(cells, levels_by_name, likelihoods, [], coordinates)
    frame = frame.assign(
        **{name: read_categories(cells, name, notices=[]) for name in random_effects}
    )
    return frame[template.columns].astype(template.dtypes).set_axis(partition.index)


def read_partitioned(
    path: File, schema: Schema, options: RoleOptions, choices: TargetOptions, groups: File | None
) -> Dataset:
    """Read Parquet as ``read_dataset`` does, but give X and Y as Dask frames."""
    survey = survey_parquet(path)
    frame = _open_folder(path, survey.unified_schema)
    sample_table = table_from_frame(path, _sample_rows(path, frame, options["targets"]))
    sample = dataset_from_tables(
        Tables(sample_table), schema, options, choices, groups_file=groups, summary_rows="keep"
    )

    template = _empty_partition(sample)
    rows = frame.map_partitions(
        _read_partition,
        path,
        schema_of(sample),
        template=template,
        likelihoods=dict(zip(sample.Y, sample.likelihood, strict=True)),
        coordinates=sample.dependence,
        meta=template,
    )
    notice = f"Reading {path} in {frame.npartitions} partitions. Counts below are of a sample."
    return dataclasses.replace(
        sample,
        X=rows[list(sample.X)],
        Y=rows[list(sample.Y)],
        notices=(notice, *survey.notices, *sample.notices),
    )
