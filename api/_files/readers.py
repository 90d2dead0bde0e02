"""Choosing a reader by the file's ending, and those of the formats that have types."""

import dataclasses
import datetime
import struct
import zipfile
import zlib
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import numpy as np
import pandas as pd

from ..inference.checks import listed
from ..inference.data.tables import level_name
from ..inference.memory import require_memory
from ..inference.writing import File
from .arff import read_arff
from .grid import Layout
from .table import Table, numbered, tidy
from .text import read_delimited, read_text
from .workbook import read_workbook

_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_DAMAGE = ValueError, OSError, EOFError, LookupError, zlib.error, zipfile.BadZipFile, ParseError
_LABELLED_AS_CATEGORIES = 2 / 3
"""Of a Stata variable's distinct values. A scale has fewer labels: its ends and its middle."""


def typed_table(path: File, frame: pd.DataFrame) -> Table:
    """A frame from a format that has types. A named index is a column."""
    cells = numbered(frame.reset_index(drop=not any(frame.index.names)))
    kinds = {
        np.ndarray | list | dict | bytes: "lists or records",
        datetime.date | datetime.time | datetime.timedelta: "dates or times",
    }
    unusable = {
        str(name): what
        for name, column in cells.select_dtypes(exclude=["floating", "integer", "bool"]).items()
        for kind, what in kinds.items()
        if isinstance(next(iter(column.dropna()), None), kind)
    }
    for name in unusable:
        cells[name] = cells[name].map(str, na_action="ignore").astype(object)
    return Table(str(path), cells, unusable=unusable)


def parquet_schema(path: File) -> tuple[dict[str, Any], int, list[str]]:
    """The option that reads the columns of all files, the number of cells, and any notice.

    Left to themselves, the libraries read the columns of a folder's first file.
    """
    import pyarrow.parquet

    source = pyarrow.parquet.ParquetDataset(path)
    by_file = {part.path: part.physical_schema for part in source.fragments}
    try:
        every = [source.schema, *by_file.values()]
        whole = pyarrow.unify_schemas(every, promote_options="permissive")
    except TypeError as error:
        raise ValueError(f"The files of {path} disagree on a column's type. {error}") from None
    stored = dict.fromkeys(name for own in by_file.values() for name in own.names)
    lacking = {file: stored.keys() - own.names for file, own in by_file.items()}
    notices = [
        f"{file} lacks the column {listed(sorted(names))}, which is missing in its rows."
        for file, names in lacking.items()
        if names
    ]
    n_cells = len(whole) * sum(part.count_rows() for part in source.fragments)
    return {} if whole == source.schema else {"schema": whole}, n_cells, notices[:5]


def _read_parquet(path: Path, _: Layout) -> Table:
    options, n_cells, notices = parquet_schema(path)
    require_memory(4 * n_cells, f"Reading {path}", "Use --dask.")
    return typed_table(path, pd.read_parquet(path, **options)).noting(notices)


def _read_stata(path: Path, _: Layout) -> Table:
    """A labelled variable shows its labels, and keeps its numbers beside them."""
    try:
        with pd.read_stata(path, iterator=True, convert_categoricals=False) as reader:
            frame, label_sets = reader.read(), reader.value_labels()
            labels_of = dict(zip(frame, map(label_sets.get, reader._lbllist), strict=True))
    except (struct.error, ValueError) as error:
        raise ValueError(f"{path} is cut short or damaged, or is not Stata's ({error}).") from None
    table, stored, notices = typed_table(path, frame), {}, []
    for name, labels in ((tidy(name), own) for name, own in labels_of.items() if own):
        if (numbers := table.cells[name]).dtype.kind not in "iuf":
            continue
        shown = {
            v: labels.get(v, level_name(v)) for v in sorted(numbers.dropna().unique().tolist())
        }
        used = [value for value in shown if value in labels]
        stored[name], table.cells[name] = numbers, numbers.map(shown).astype(object)
        if len(used) > _LABELLED_AS_CATEGORIES * len(shown):
            levels = pd.CategoricalDtype(list(dict.fromkeys(shown.values())))
            table.cells[name] = table.cells[name].astype(levels)
        elif used:
            notices.append(
                f"Column {name!r} holds numbers, of which only {listed(used)} have labels: "
                f"{listed(map(labels.get, used))}. List in --na-values any that means missing, or "
                "name the column in --categorical."
            )
    return dataclasses.replace(table, stored=stored).noting(notices)


def _read_arrays(path: Path, _: Layout) -> Table:
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is not an NPZ archive.")
    with np.load(path, allow_pickle=False) as file:
        require_memory(sum(m.file_size for m in file.zip.infolist()) / 2, f"Reading {path}")
        if "X" not in file:
            raise ValueError(f"{path} must hold an array X, and Y to fit; it has {listed(file)}.")

        def decoded(key: str) -> np.ndarray:
            return np.strings.decode(own) if (own := file[key]).dtype.kind == "S" else own

        frames = []
        for key, names in [("X", "feature_names"), ("Y", "target_names")]:
            if key in file:
                frame = pd.DataFrame(decoded(key))
                unnamed = [f"{key.lower()}{j}" for j in frame]
                frames.append(numbered(frame, decoded(names) if names in file else unnamed))
    if len(frames[0]) != len(frames[-1]):
        raise ValueError(f"{path}: X has {len(frames[0])} rows, but Y has {len(frames[-1])}.")
    targets = tuple(frames[1].columns) if frames[1:] else ()
    return Table(str(path), pd.concat(frames, axis=1), default_targets=targets)


def _read_arff(path: Path, layout: Layout) -> Table:
    text, notices = read_text(path, layout)
    return read_arff(path, text).noting(notices)


_TYPED = {
    ".parquet": _read_parquet,
    ".pq": _read_parquet,
    ".dta": _read_stata,
    ".npz": _read_arrays,
    ".arff": _read_arff,
}


def read_table(file: File, layout: Layout) -> Table:
    """Read any supported file."""
    path = Path(file)
    if not path.exists():
        raise FileNotFoundError(f"There is no file {path}.")
    ending = ".parquet" if path.is_dir() else Path(path.name.lower().removesuffix(".gz")).suffix
    if layout.sheet is not None and ending not in _WORKBOOKS:
        raise ValueError(f"A sheet was named, but {path} is not a workbook.")
    if layout.transpose and ending in _TYPED:
        raise ValueError(f"--transpose is for text files and workbooks, which {path} is not.")
    reader = _TYPED.get(ending, read_workbook if ending in _WORKBOOKS else read_delimited)
    try:
        return reader(path, layout).with_id(layout.id or layout.usual_id, layout.transpose)
    except _DAMAGE as error:
        if path.name in str(error):
            raise
        raise ValueError(f"{path} cannot be read: {error}") from error
