"""A folder of Parquet files as a data set that stays on disk."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from ..inference.posterior.fit import Schema
from ..inference.writing import File
from .cells import read_cells
from .columns import levels_of
from .dataset import Dataset, Options, decide, schema_of
from .later import apply
from .readers import parquet_schema, typed_table
from .roles import MOST_LEVELS
from .table import heading
from .targets import Choices, Kind

_FIRST_ROWS = 1000


def _telling_rows(part: pd.DataFrame, targets: list[int]) -> pd.DataFrame:
    """The rows that show each column's extremes, and the values of its text and its targets."""
    part, rows = part.reset_index(drop=True), set()
    for j, (_, column) in enumerate(part.items()):
        if (column := column.dropna()).dtype.kind in "biuf" and len(column):
            rows |= {column.idxmin(), column.idxmax()}
        if column.dtype.kind not in "biuf" or j in targets:
            most = 4 if column.dtype.kind in "biuf" else MOST_LEVELS + 1
            distinct = column.astype(str).drop_duplicates()
            rows |= {
                *distinct.index[:most],
                *distinct.index[distinct.str.contains("[<>≤≥]")][:most],
            }
    return part.loc[sorted(rows)]


def _read_file(fragment: Any, schema: Any) -> pd.DataFrame:
    return fragment.to_table(schema=schema).to_pandas()


def _apply(
    part: pd.DataFrame, path: File, schema: Schema, like: pd.DataFrame, likelihoods: dict[str, Kind]
) -> pd.DataFrame:
    if part.empty:
        return like
    cells = read_cells(typed_table(path, part), schema)
    grouping = like.select_dtypes("string").columns
    types = like.dtypes.drop(grouping)
    levels = {str(n): None if d.kind == "f" else list(d.categories) for n, d in types.items()}
    found = apply(cells, levels, likelihoods, []).assign(
        **{n: levels_of(cells, n) for n in grouping}
    )
    return found[like.columns].astype(like.dtypes).set_axis(part.index)


def read_partitioned(
    path: File, schema: Schema, named: Options, choices: Choices, groups: File | None
) -> Dataset:
    """Decide the schema as in memory, from a sample of the rows, and apply it to each partition."""
    import dask.dataframe as dd
    from pyarrow.parquet import ParquetDataset

    options, _, notices = parquet_schema(path)
    if options:  # Dask's reader cannot be given the columns of all files
        frame = dd.from_map(_read_file, ParquetDataset(path).fragments, **options)
    else:
        frame = dd.read_parquet(path)
    if not len(frame.columns):
        raise ValueError(f"{path} holds no Parquet files.")
    frame = frame.reset_index(drop=frame.index.name is None)
    names = heading(str(path), frame.columns)
    targets = np.flatnonzero(np.isin(names.names, names.select(named["targets"], "--targets")))
    telling = frame.map_partitions(_telling_rows, targets.tolist(), meta=frame._meta).compute()
    sample = pd.concat([frame.partitions[0].compute()[:_FIRST_ROWS], telling], ignore_index=True)
    dataset = decide(
        typed_table(path, sample.drop_duplicates()), None, schema, named, choices, groups, "keep"
    )
    like = pd.concat([dataset.X, dataset.Y], axis=1).iloc[:0].reset_index(drop=True)
    like = like.astype(
        dict.fromkeys(dataset.random_effects, "string")
    )  # a sample lacks some levels
    likelihoods = dict(zip(dataset.Y, dataset.likelihood, strict=True))
    rows = frame.map_partitions(
        _apply, path, schema_of(dataset), like=like, likelihoods=likelihoods, meta=like
    )
    read = f"Reading {path} in {frame.npartitions} partitions. Counts below are of a sample."
    X, Y = rows[list(dataset.X)], rows[list(dataset.Y)]
    return dataclasses.replace(dataset, X=X, Y=Y, notices=(read, *notices, *dataset.notices))
