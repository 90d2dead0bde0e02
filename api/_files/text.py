"""This module reads delimited text, such as CSV, whether plain or gzipped."""

import csv
import gzip
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import chardet

from ..inference.checks import counted
from ..inference.memory import require_memory
from .layout import N_SAMPLE_ROWS, Layout, Row, count_expected_names, table_from_rows
from .table import Table

# Text or a workbook that is larger than this, once decompressed, is better read from Parquet.
MAX_TEXT_BYTES = 2 * 10**9
# Reading needs the memory of about this many floats for each byte of text.
_FLOATS_PER_TEXT_BYTE = 2
# A file is decompressed in pieces of this size, so that a huge one is refused early.
_PIECE_BYTES = 10**7
# The delimiter is found from the rows within this many characters of the start.
_MAX_SAMPLE_CHARACTERS = 10**6

# These encodings can be told from the bytes alone.
_UNICODE_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# A few accented letters cannot tell one code page from another, so only one is ever considered.
_DEFAULT_CODE_PAGE = "windows-1252"

# Of two delimiters that fit equally well, the earlier is chosen.
_DELIMITERS = "\t;,|"
# Ordinary text has spaces too, so a space must fit over this many times as many rows to be chosen.
_MIN_ADVANTAGE_OF_SPACES = 2
# A file of one column is split at a character that text does not have.
_NO_DELIMITER = "\0"
# Excel reads a first line such as "sep=;" as naming the delimiter.
_EXCEL_DELIMITER_LINE = re.compile(r"\Asep=.[ \t]*(?=[\r\n])")


def check_size(path: Path, n_bytes: int, part: str = "") -> None:
    """Refuse a file that is too large to read. ``part`` says if only its start was measured."""
    if n_bytes > MAX_TEXT_BYTES:
        raise ValueError(f"{path} holds over {MAX_TEXT_BYTES / 1e9:g} GB; convert it to Parquet.")
    require_memory(
        _FLOATS_PER_TEXT_BYTE * n_bytes, f"Reading {part}{path}", "Convert it to Parquet."
    )


def _read_bytes(path: Path) -> bytes:
    """Read a file, and decompress it if its name ends in .gz."""
    check_size(path, path.stat().st_size)
    content = bytearray()
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        while piece := file.read(_PIECE_BYTES):
            content += piece
            check_size(path, len(content), part=f"the first {len(content) / 1e6:,.0f} MB of ")
    return bytes(content)


def _refuse_mixed_encodings(path: Path, content: bytes) -> None:
    """Refuse a file of which only some rows are UTF-8, as its categories would split in two."""
    is_utf8_by_row = {
        number: "\ufffd" not in line.decode(errors="replace")
        for number, line in enumerate(content.splitlines(), 1)
        if not line.isascii()
    }
    if len(set(is_utf8_by_row.values())) > 1:
        row = next(number for number, is_utf8 in is_utf8_by_row.items() if not is_utf8)
        raise ValueError(
            f"{path}, row {row} is not UTF-8, as other rows are. Save the file in one encoding, "
            "or give its --encoding."
        )


def read_text(path: Path, layout: Layout) -> tuple[str, list[str]]:
    """Give a file's text, with a notice if it is not Unicode and its encoding was not given."""
    content = _read_bytes(path)
    if layout.encoding:
        return content.decode(layout.encoding).removeprefix("\ufeff"), []
    code_page = layout.training_encoding or _DEFAULT_CODE_PAGE
    encoding = chardet.detect(
        content,
        max_bytes=MAX_TEXT_BYTES,
        include_encodings=[*_UNICODE_ENCODINGS, code_page],
        no_match_encoding=None,
    )["encoding"]
    if encoding is None:
        raise ValueError(
            f"{path} is not text in Unicode or {code_page}, nor has it the ending of another "
            "format that can be read. If it is text, give its --encoding."
        )
    notices = []
    if encoding.lower() not in _UNICODE_ENCODINGS:
        _refuse_mixed_encodings(path, content)
        notices.append(
            f"{path} is not UTF-8, and was read as {code_page}. If not, give its --encoding."
        )
    return content.decode(encoding), notices


def _split_rows(text: str, delimiter: str) -> Iterator[tuple[int, Row]]:
    """Yield the line on which each row starts, and the row. A blank line has no cells."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            is_blank = row == [""] and delimiter != _NO_DELIMITER
            yield line, [] if is_blank else list(row)
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"row {line}: {error}. Is a quote left open?") from None


class _DelimiterScore(NamedTuple):
    """This says how well a delimiter splits some lines. Scores compare field by field."""

    splits_several_rows: bool
    n_expected_names: int  # in the row that has the most
    n_rows_of_one_width: int


def _score_delimiter(lines: list[str], delimiter: str, expected: Sequence[str]) -> _DelimiterScore:
    rows = [row for line in lines if delimiter in line for _, row in _split_rows(line, delimiter)]
    n_rows_by_width = Counter(len(row) for row in rows if len(row) > 1)
    n_rows_of_one_width = max(n_rows_by_width.values(), default=0)
    return _DelimiterScore(
        splits_several_rows=n_rows_of_one_width > 1,
        n_expected_names=max(count_expected_names(rows, expected), default=0),
        n_rows_of_one_width=n_rows_of_one_width,
    )


def _find_delimiter(text: str, expected: Sequence[str]) -> str:
    """Find the delimiter that shows the expected names, and gives rows of one width.

    ``csv.Sniffer`` is not used, because a title above the table misleads it.
    """
    lines = text[:_MAX_SAMPLE_CHARACTERS].splitlines()[:N_SAMPLE_ROWS]
    if lines and count_expected_names([[lines[0].strip('" ')]], expected) == [1]:
        return _NO_DELIMITER  # the whole first line is one name
    scores = {delimiter: _score_delimiter(lines, delimiter, expected) for delimiter in _DELIMITERS}
    best = max(scores, key=lambda delimiter: scores[delimiter])
    n_rows_by_spaces = _score_delimiter(lines, " ", expected).n_rows_of_one_width
    if n_rows_by_spaces > _MIN_ADVANTAGE_OF_SPACES * scores[best].n_rows_of_one_width:
        return " "
    return best


def _refuse_stray_quotes(path: Path, text: str, rows: dict[int, Row], delimiter: str) -> None:
    """Refuse a cell that spans lines, if it has enough delimiters to be whole rows of the table."""
    delimiters_per_row = max(map(len, rows.values()), default=0) - 1
    if delimiters_per_row < 1:
        return
    n_lines = text.rstrip().count("\n") + 1
    for line, next_row_line in itertools.pairwise([*rows, n_lines + 1]):
        if next_row_line <= line + 1:
            continue
        for cell in map(str, rows[line]):
            n_line_breaks = cell.rstrip().count("\n")
            if n_line_breaks and cell.count(delimiter) >= n_line_breaks * delimiters_per_row:
                raise ValueError(
                    f"{path}, row {line}: a stray quote takes in the next "
                    f"{counted(n_line_breaks, 'row')}. Remove it."
                )


def read_delimited(path: Path, layout: Layout) -> Table:
    """Read a text file whose cells are separated by tabs, semicolons, commas, bars or spaces."""
    text, notices = read_text(path, layout)
    text = _EXCEL_DELIMITER_LINE.sub("", text)
    delimiter = _find_delimiter(text, layout.expected_names)
    rows = dict(_split_rows(text, delimiter))
    _refuse_stray_quotes(path, text, rows, delimiter)
    return table_from_rows(str(path), rows, layout, delimiter).with_notices(notices)
