"""This module reads the binary formats whose columns have types: Parquet, Stata and NumPy's NPZ."""

import dataclasses
import datetime
import struct
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..inference.checks import listed
from ..inference.data.tables import level_name
from ..inference.memory import require_memory
from ..inference.writing import File
from .table import Table, number_rows, tidy

# Reading holds about this many copies of the values at once.
_COPIES_OF_VALUES = 4
_BYTES_PER_FLOAT = 8
# A folder can have thousands of files that lack a column, so only this many are named.
_MAX_NOTICES_OF_ABSENT_COLUMNS = 5
# A Stata variable is a category if over this share of its distinct values have labels. A rating
# scale has fewer labels: at its ends and in its middle.
_MIN_LABELLED_SHARE_OF_CATEGORY = 2 / 3


def _describe_unusable(column: pd.Series) -> str | None:
    """Say what a column holds, if its first value is neither a number nor a category."""
    first_value = next(iter(column.dropna()), None)
    if isinstance(first_value, np.ndarray | list | dict | bytes):
        return "lists or records"
    if isinstance(first_value, datetime.date | datetime.time | datetime.timedelta):
        return "dates or times"
    return None


def table_from_frame(path: File, frame: pd.DataFrame) -> Table:
    """Make a table of a frame whose columns have types. A named index becomes a column."""
    has_named_index = any(frame.index.names)
    cells = number_rows(frame.reset_index(drop=not has_named_index))
    unusable_columns = {}
    for name, column in cells.select_dtypes(exclude=["floating", "integer", "bool"]).items():
        if contents := _describe_unusable(column):
            unusable_columns[str(name)] = contents
    for name in unusable_columns:
        cells[name] = cells[name].map(str, na_action="ignore").astype(object)
    return Table(str(path), cells, unusable_columns=unusable_columns)


class ParquetSurvey(NamedTuple):
    """This is what the metadata of a Parquet file, or of a folder of them, tell."""

    # Left to themselves, the libraries read only the columns of a folder's first file. If those are
    # not all, this is an Arrow schema with the columns of every file.
    unified_schema: Any | None
    n_cells: int
    notices: list[str]


def survey_parquet(path: File) -> ParquetSurvey:
    """Find the columns and the size of a Parquet file or folder, without reading its rows."""
    import pyarrow.parquet

    dataset = pyarrow.parquet.ParquetDataset(path)
    schema_by_file = {part.path: part.physical_schema for part in dataset.fragments}
    try:
        unified_schema = pyarrow.unify_schemas(
            [dataset.schema, *schema_by_file.values()], promote_options="permissive"
        )
    except TypeError as error:
        raise ValueError(f"The files of {path} disagree on a column's type. {error}") from None

    all_names = {name for schema in schema_by_file.values() for name in schema.names}
    notices = []
    for file, schema in schema_by_file.items():
        if absent := sorted(all_names.difference(schema.names)):
            notices.append(
                f"{file} lacks the column {listed(absent)}, which is missing in its rows."
            )
    n_rows = sum(part.count_rows() for part in dataset.fragments)
    return ParquetSurvey(
        unified_schema=None if unified_schema == dataset.schema else unified_schema,
        n_cells=n_rows * len(unified_schema),
        notices=notices[:_MAX_NOTICES_OF_ABSENT_COLUMNS],
    )


def exact_integer_options() -> dict[str, Any]:
    """Give Arrow's options by which long integers with nulls, such as ids, do not become floats."""
    import pyarrow

    types = {pyarrow.int64(): pd.Int64Dtype(), pyarrow.uint64(): pd.UInt64Dtype()}
    return {"types_mapper": types.get}


def read_parquet(path: Path) -> Table:
    """Read a Parquet file, or a folder of them, into memory."""
    import pyarrow.parquet

    survey = survey_parquet(path)
    require_memory(_COPIES_OF_VALUES * survey.n_cells, f"Reading {path}", "Use --dask.")
    if survey.unified_schema is None:
        arrow_table = pyarrow.parquet.read_table(path)
    else:  # Given a schema, Arrow would lose the levels of a column that the folders' names hold.
        fragments = pyarrow.parquet.ParquetDataset(path).fragments
        parts = [fragment.to_table(schema=survey.unified_schema) for fragment in fragments]
        arrow_table = pyarrow.concat_tables(parts)
    frame = arrow_table.to_pandas(**exact_integer_options())
    return table_from_frame(path, frame).with_notices(survey.notices)


def _show_value_labels(
    name: str, numbers: pd.Series, labels: Mapping[float, str], notices: list[str]
) -> pd.Series:
    """Replace a Stata variable's numbers by their labels, as categories if most have one."""
    distinct_values = sorted(numbers.dropna().unique().tolist())
    text_by_value = {value: labels.get(value, level_name(value)) for value in distinct_values}
    texts = numbers.map(text_by_value).astype(object)
    labelled_values = [value for value in distinct_values if value in labels]
    if len(labelled_values) > _MIN_LABELLED_SHARE_OF_CATEGORY * len(distinct_values):
        levels = list(dict.fromkeys(text_by_value.values()))
        return texts.astype(pd.CategoricalDtype(levels))
    if labelled_values:
        notices.append(
            f"Column {name!r} holds numbers, of which only {listed(labelled_values)} have labels: "
            f"{listed(map(labels.get, labelled_values))}. List in --na-values any that means "
            "missing, or name the column in --categorical."
        )
    return texts


def read_stata(path: Path) -> Table:
    """Read a Stata file. A labelled variable shows its labels, and keeps its numbers as well."""
    try:
        with pd.read_stata(path, iterator=True, convert_categoricals=False) as reader:
            frame = reader.read()
            label_sets = reader.value_labels()
            label_set_by_variable = dict(zip(frame, reader._lbllist, strict=True))
    except (struct.error, ValueError) as error:
        raise ValueError(f"{path} is cut short or damaged, or is not Stata's ({error}).") from None

    table = table_from_frame(path, frame)
    numbers_behind_labels = {}
    notices: list[str] = []
    for variable, label_set in label_set_by_variable.items():
        name = tidy(variable)
        labels = label_sets.get(label_set)
        if labels and table.cells[name].dtype.kind in "iuf":
            numbers = table.cells[name]
            numbers_behind_labels[name] = numbers
            table.cells[name] = _show_value_labels(name, numbers, labels, notices)
    table = dataclasses.replace(table, numbers_behind_labels=numbers_behind_labels)
    return table.with_notices(notices)


def _decode_bytes(array: np.ndarray) -> np.ndarray:
    return np.strings.decode(array) if array.dtype.kind == "S" else array


def _frame_from_npz(archive: Mapping[str, np.ndarray], key: str, names_key: str) -> pd.DataFrame:
    """Give the array X or Y as a frame. Columns without names are x0, x1, ... or y0, y1, ..."""
    frame = pd.DataFrame(_decode_bytes(archive[key]))
    if names_key in archive:
        return number_rows(frame, _decode_bytes(archive[names_key]))
    return number_rows(frame, [f"{key.lower()}{column}" for column in frame])


def read_npz(path: Path) -> Table:
    """Read the array X of an NPZ archive, and as the targets any array Y."""
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is not an NPZ archive.")
    with np.load(path, allow_pickle=False) as archive:
        n_floats = sum(member.file_size for member in archive.zip.infolist()) / _BYTES_PER_FLOAT
        require_memory(_COPIES_OF_VALUES * n_floats, f"Reading {path}")
        if "X" not in archive:
            raise ValueError(
                f"{path} must hold an array X, and Y to fit; it has {listed(archive)}."
            )
        X = _frame_from_npz(archive, "X", "feature_names")
        if "Y" not in archive:
            return Table(str(path), X)
        Y = _frame_from_npz(archive, "Y", "target_names")
    if len(X) != len(Y):
        raise ValueError(f"{path}: X has {len(X)} rows, but Y has {len(Y)}.")
    return Table(str(path), pd.concat([X, Y], axis=1), default_targets=tuple(Y.columns))
