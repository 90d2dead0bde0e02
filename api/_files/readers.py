"""One reader for each file format, chosen by the file's ending."""

import csv
import datetime
import gzip
import io
import itertools
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from bs4 import UnicodeDammit

from sbmtl.inference._helpers import File, listed, require_memory

from .arff import read_arff
from .grid import Row, count_names, table_from_grid
from .table import Table, numbered

LARGEST_TEXT = 2 * 10**9
"""Bytes of text, or of a workbook, after decompression."""
_FLOATS_PER_TEXT_BYTE = 2
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_SAMPLE_ROWS = 60
_ENCODINGS = ["utf-8", "windows-1252"]  # in turn, unless there is a byte-order mark
_CONTROL = re.compile("[\x00-\x08\x0e-\x1f]")


def _check_size(path: Path, n_bytes: int) -> None:
    if n_bytes > LARGEST_TEXT:
        raise ValueError(f"{path} holds over {LARGEST_TEXT / 1e9:g} GB; convert it to Parquet.")
    require_memory(_FLOATS_PER_TEXT_BYTE * n_bytes, f"Reading {path}", "Convert it to Parquet.")


def _read_text(path: Path, encoding: str | None) -> str:
    _check_size(path, path.stat().st_size)
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        pieces = iter(lambda: file.read(10**6), b"")
        raw = b"".join(itertools.islice(pieces, LARGEST_TEXT // 10**6 + 1))
    _check_size(path, len(raw))
    text = (
        raw.decode(encoding)
        if encoding
        else UnicodeDammit(raw, user_encodings=_ENCODINGS).unicode_markup
    )
    if text is None or len(_CONTROL.findall(text[:10_000])) > len(text[:10_000]) / 20:
        raise ValueError(
            f"{path} is not text, nor has it the ending of another format that can be read. "
            "If it is text, give its --encoding."
        )
    return text


def _split(text: str, delimiter: str) -> Iterator[tuple[int, Row]]:
    """Each row, with the line on which it starts."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            yield line, [] if row == [""] and delimiter != "\0" else list(row)
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"row {line}: {error}. Is a quote left open?") from None


def _find_delimiter(text: str, expected: Sequence[str]) -> str:
    """The one that shows the expected names and rows of one width. csv.Sniffer trips on titles."""
    lines = text[: 10**6].splitlines()[:_SAMPLE_ROWS]
    if lines and count_names([[lines[0].strip('" ')]], expected) == [1]:
        return "\0"  # there is one column

    def agreement(delimiter: str) -> tuple[int, int]:
        rows = [row for line in lines if delimiter in line for _, row in _split(line, delimiter)]
        widths = Counter(len(row) for row in rows if len(row) > 1)
        return max(count_names(rows, expected), default=0), max(widths.values(), default=0)

    scores = {delimiter: agreement(delimiter) for delimiter in "\t;,| "}
    best = max("\t;,|", key=lambda delimiter: (scores[delimiter][1] > 1, scores[delimiter]))
    return best if 2 * scores[best][1] >= scores[" "][1] else " "


def _read_delimited(path: Path, text: str, expected: Sequence[str], transpose: bool) -> Table:
    text = re.sub(r"\Asep=.[ \t]*(?=[\r\n])", "", text)
    delimiter = _find_delimiter(text, expected)
    rows = dict(_split(text, delimiter))
    width = max(map(len, rows.values()), default=0)
    for line, following in itertools.pairwise([*rows, text.rstrip().count("\n") + 2]):
        for cell in map(str, rows[line] if following > line + 1 else ()):
            n_breaks = cell.rstrip().count("\n")
            if n_breaks and width > 1 and cell.count(delimiter) >= n_breaks * (width - 1):
                raise ValueError(
                    f"{path}, row {line}: a stray quote takes in the next {n_breaks} row(s). "
                    "Remove it."
                )
    return table_from_grid(str(path), rows, expected, transpose, delimiter)


def _as_shown(cell: object) -> object:
    """A workbook's cell as a CSV would have it, but that numbers stay numbers."""
    if isinstance(cell, bool | datetime.date | datetime.time | datetime.timedelta):
        return str(cell)
    return "" if cell is None else cell.strip() if isinstance(cell, str) else cell


def _read_workbook(
    path: Path, expected: Sequence[str], sheet: str | None, transpose: bool
) -> Table:
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    has_errors = False
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            _check_size(path, sum(member.file_size for member in archive.infolist()))
            sheets = (n for n in archive.namelist() if re.fullmatch(r"xl/worksheets/.*\.xml", n))
            has_errors = any(b' t="e"' in archive.read(name) for name in sheets)
    try:
        with CalamineWorkbook.from_path(path) as book:
            if sheet is not None and sheet not in book.sheet_names:
                raise ValueError(
                    f"{path} has no sheet {sheet!r}, but {listed(book.sheet_names, 20)}."
                )
            visible = [
                s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible
            ]
            grids: dict[str, list] = {
                name: book.get_sheet_by_name(name).to_python(skip_empty_area=False)
                for name in (visible if sheet is None else [sheet])
            }
    except CalamineError as error:
        raise ValueError(f"{path} cannot be read as a workbook: {error}") from None

    def promise(name: str) -> tuple[int, bool]:
        rows = grids[name][:_SAMPLE_ROWS]
        is_table = sum(len(row) - row.count("") > 1 for row in rows) > 1
        return max(count_names(rows, expected), default=0), is_table

    chosen = max(grids, key=promise)
    if has_errors:  # calamine, which is far faster, gives an empty cell for #DIV/0! and its like
        import openpyxl

        grids[chosen] = list(openpyxl.load_workbook(path, data_only=True)[chosen].values)
    rows = {number: list(map(_as_shown, row)) for number, row in enumerate(grids[chosen], 1)}
    place = f"{path} (sheet {chosen!r})" if len(grids) > 1 else str(path)
    return table_from_grid(place, rows, expected, transpose)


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


def _read_parquet(path: Path) -> Table:
    import pyarrow.dataset

    source = pyarrow.dataset.dataset(path, partitioning="hive")
    require_memory(4 * source.count_rows() * len(source.schema), f"Reading {path}", "Use --dask.")
    return typed_table(path, pd.read_parquet(path))


def _read_arrays(path: Path) -> Table:
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is not an NPZ archive.")
    with np.load(path, allow_pickle=False) as file:
        require_memory(sum(m.file_size for m in file.zip.infolist()) / 2, f"Reading {path}")
        if "X" not in file:
            raise ValueError(f"{path} must hold an array X, and Y to fit; it has {listed(file)}.")
        frames = []
        for key, names in [("X", "feature_names"), ("Y", "target_names")]:
            if key in file:
                frame = pd.DataFrame(file[key])
                frames.append(
                    numbered(frame, file.get(names, [f"{key.lower()}{j}" for j in frame]))
                )
    if len(frames[0]) != len(frames[-1]):
        raise ValueError(f"{path}: X has {len(frames[0])} rows, but Y has {len(frames[-1])}.")
    targets = tuple(frames[1].columns) if frames[1:] else ()
    return Table(str(path), pd.concat(frames, axis=1), default_targets=targets)


def read_table(
    file: File,
    expected: Sequence[str] = (),
    sheet: str | None = None,
    encoding: str | None = None,
    transpose: bool = False,
) -> Table:
    """Read any supported file. ``expected`` column names help to find the sheet and the header."""
    path = Path(file)
    if not path.exists():
        raise FileNotFoundError(f"There is no file {path}.")
    ending = ".parquet" if path.is_dir() else Path(path.name.lower().removesuffix(".gz")).suffix
    if sheet is not None and ending not in _WORKBOOKS:
        raise ValueError(f"A sheet was named, but {path} is not a workbook.")
    typed = {
        ".parquet": lambda: _read_parquet(path),
        ".pq": lambda: _read_parquet(path),
        ".dta": lambda: typed_table(path, pd.read_stata(path, order_categoricals=False)),
        ".npz": lambda: _read_arrays(path),
        ".arff": lambda: read_arff(path, _read_text(path, encoding)),
    }
    if transpose and ending in typed:
        raise ValueError(f"--transpose is for text files and workbooks, which {path} is not.")
    try:
        if ending in typed:
            return typed[ending]()
        if ending in _WORKBOOKS:
            return _read_workbook(path, expected, sheet, transpose)
        return _read_delimited(path, _read_text(path, encoding), expected, transpose)
    except (ValueError, OSError, EOFError, LookupError, zlib.error, zipfile.BadZipFile) as error:
        if path.name in str(error):
            raise
        raise ValueError(f"{path} cannot be read: {error}") from error
