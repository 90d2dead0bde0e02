"""One reader for each file format, chosen by the file's ending."""

import csv
import gzip
import io
import itertools
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import charset_normalizer
import numpy as np
import pandas as pd

from sbmtl.inference._helpers.checks import listed
from sbmtl.inference._helpers.memory import require_memory

from .arff import read_arff
from .grid import table_from_grid
from .table import Table, fold, numbered

LARGEST_TEXT = 2 * 10**9
"""Bytes of text, or of a workbook, after decompression."""
_FLOATS_PER_TEXT_BYTE = 2
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_SAMPLE_ROWS = 60
_UNICODE_AND_WESTERN = ["utf_8", "utf_16", "utf_32", "cp1252"]


def _check_size(path: Path, n_bytes: int) -> None:
    if n_bytes > LARGEST_TEXT:
        raise ValueError(f"{path} holds over {LARGEST_TEXT / 1e9:g} GB; convert it to Parquet.")
    require_memory(_FLOATS_PER_TEXT_BYTE * n_bytes, f"Reading {path}", "Convert it to Parquet.")


def _read_text(path: Path) -> str:
    _check_size(path, path.stat().st_size)
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        raw = b"".join(
            itertools.islice(iter(lambda: file.read(10**6), b""), LARGEST_TEXT // 10**6 + 1)
        )
    _check_size(path, len(raw))
    matches = charset_normalizer.from_bytes(raw, cp_isolation=_UNICODE_AND_WESTERN, threshold=1.0)
    if not (
        ranked := sorted(matches, key=lambda match: "utf_8" not in match.could_be_from_charset)
    ):
        raise ValueError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8.")
    return str(ranked[0])


def _rows(text: str, delimiter: str, strict: bool) -> Any:
    stream = io.StringIO(text, newline="")
    return csv.reader(stream, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _find_delimiter(text: str) -> str:
    """The one that cuts the most rows to the same width; csv.Sniffer stumbles over title rows."""

    def agreement(delimiter: str) -> int:
        rows = itertools.islice(_rows(text[: 10**7], delimiter, False), _SAMPLE_ROWS)
        try:
            return max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)
        except csv.Error:
            return 0

    return max("\t;,|", key=agreement)


def _read_delimited(path: Path, expected: Sequence[str]) -> Table:
    text = re.sub(r"\Asep=.[ \t]*(?=[\r\n])", "", _read_text(path))
    delimiter = _find_delimiter(text)
    reader = _rows(text, delimiter, False)
    try:
        rows = [(reader.line_num, row) for row in reader]
    except csv.Error as error:
        raise ValueError(f"{path}, row {reader.line_num}: {error}. Is a quote left open?") from None
    if rows and any(cell.count("\n") and cell.count(delimiter) > 1 for cell in rows[-1][1][-1:]):
        raise ValueError(
            f"{path}: a quote in row {rows[-2][0] + 1 if rows[1:] else 1} is never closed."
        )
    return table_from_grid(str(path), rows, expected, delimiter)


def _read_workbook(path: Path, expected: Sequence[str], sheet: str | None) -> Table:
    from python_calamine import CalamineError, CalamineWorkbook

    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            _check_size(path, sum(member.file_size for member in archive.infolist()))
    try:
        with CalamineWorkbook.from_path(path) as book:
            if sheet is not None and sheet not in book.sheet_names:
                raise ValueError(
                    f"{path} has no sheet {sheet!r}; it has {listed(book.sheet_names, 20)}."
                )
            grids = {
                name: book.get_sheet_by_name(name).to_python(skip_empty_area=False)
                for name in (book.sheet_names if sheet is None else [sheet])
            }
    except CalamineError as error:
        raise ValueError(f"{path} cannot be read as a workbook: {error}") from None
    wanted = set(map(fold, expected))

    def promise(name: str) -> tuple[int, bool]:
        rows = grids[name][:_SAMPLE_ROWS]
        is_table = sum(sum(cell != "" for cell in row) > 1 for row in rows) > 1
        return len(wanted & {fold(str(cell)) for row in rows for cell in row}), is_table

    chosen = max(grids, key=promise)
    place = f"{path} (sheet {chosen!r})" if len(grids) > 1 else str(path)
    return table_from_grid(place, list(enumerate(grids[chosen], 1)), expected)


def _read_parquet(path: Path) -> Table:
    import pyarrow.dataset

    source = pyarrow.dataset.dataset(path, partitioning="hive")
    require_memory(4 * source.count_rows() * len(source.schema), f"Reading {path}", "Use --dask.")
    frame = pd.read_parquet(path)
    return Table(str(path), numbered(frame.reset_index(drop=not any(frame.index.names))))


def _read_arrays(path: Path) -> Table:
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is not an NPZ archive.")
    with np.load(path, allow_pickle=False) as file:
        require_memory(sum(m.file_size for m in file.zip.infolist()) / 2, f"Reading {path}")
        if "X" not in file:
            raise ValueError(f"{path} must hold an array X, and Y to fit; it has {listed(file)}.")
        frames = []
        for key, names in [("X", "feature_names"), ("Y", "target_names")][: 1 + ("Y" in file)]:
            frame = pd.DataFrame(file[key])
            frames.append(numbered(frame, file.get(names, [f"{key.lower()}{j}" for j in frame])))
    if len(frames[0]) != len(frames[-1]):
        raise ValueError(f"{path}: X has {len(frames[0])} rows, but Y has {len(frames[-1])}.")
    targets = tuple(frames[1].columns) if frames[1:] else ()
    return Table(str(path), pd.concat(frames, axis=1), default_targets=targets)


def read_table(file: Any, expected: Sequence[str] = (), sheet: str | None = None) -> Table:
    """Read any supported file. ``expected`` column names help to find the sheet and the header."""
    path = Path(file)
    if not path.exists():
        raise FileNotFoundError(f"There is no file {path}.")
    ending = Path(path.name.lower().removesuffix(".gz")).suffix
    if sheet is not None and ending not in _WORKBOOKS:
        raise ValueError(f"A sheet was named, but {path} is not a workbook.")
    try:
        if path.is_dir() or ending in (".parquet", ".pq"):
            return _read_parquet(path)
        if ending in _WORKBOOKS:
            return _read_workbook(path, expected, sheet)
        if ending == ".npz":
            return _read_arrays(path)
        if ending == ".arff":
            return read_arff(path, _read_text(path))
        return _read_delimited(path, expected)
    except (ValueError, OSError, EOFError, zlib.error, zipfile.BadZipFile) as error:
        if path.stem in str(error):
            raise
        raise ValueError(f"{path} cannot be read: {error}") from error
