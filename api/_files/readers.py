"""This module chooses the reader of a file by the ending of its name."""

import zipfile
import zlib
from pathlib import Path
from xml.etree.ElementTree import ParseError
from xml.parsers.expat import ExpatError

from ..inference.writing import File
from .arff import read_arff
from .layout import Layout
from .table import Table
from .text import read_delimited
from .typed_formats import read_npz, read_parquet, read_stata
from .workbook import read_workbook

_WORKBOOK_ENDINGS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_TYPED_READERS = {
    ".parquet": read_parquet,
    ".pq": read_parquet,
    ".dta": read_stata,
    ".npz": read_npz,
}
# The libraries raise these for a file that is damaged, or is not of the format that it claims.
_READING_ERRORS = (
    ValueError,
    OSError,
    EOFError,
    LookupError,
    zlib.error,
    zipfile.BadZipFile,
    ParseError,
    ExpatError,
)


def _ending(path: Path) -> str:
    """Give the ending that names the format, before any .gz. A folder is read as Parquet."""
    if path.is_dir():
        return ".parquet"
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_text_file(path: Path) -> bool:
    """Say whether a file is there, and would be read as delimited text."""
    return path.is_file() and _ending(path) not in (*_TYPED_READERS, *_WORKBOOK_ENDINGS, ".arff")


def _read_format(path: Path, ending: str, layout: Layout) -> Table:
    if ending in _TYPED_READERS:
        return _TYPED_READERS[ending](path)
    if ending in _WORKBOOK_ENDINGS:
        return read_workbook(path, layout)
    if ending == ".arff":
        return read_arff(path, layout)
    return read_delimited(path, layout)


def read_table(file: File, layout: Layout) -> Table:
    """Read a file of any format but PLINK's genotypes. Every error names the file."""
    path = Path(file)
    if not path.exists():
        raise FileNotFoundError(f"There is no file {path}.")
    ending = _ending(path)
    if layout.sheet is not None and ending not in _WORKBOOK_ENDINGS:
        raise ValueError(f"A sheet was named, but {path} is not a workbook.")
    if layout.transpose and ending in (*_TYPED_READERS, ".arff"):
        raise ValueError(f"--transpose is for text files and workbooks, which {path} is not.")
    try:
        table = _read_format(path, ending, layout)
        id = layout.id or layout.training_id
        return table.with_row_names_as(id, is_transposed=layout.transpose)
    except _READING_ERRORS as error:
        if path.name in str(error):
            raise
        raise ValueError(f"{path} cannot be read: {error}") from error
