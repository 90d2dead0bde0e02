"""Delimited text, plain or gzipped."""

import csv
import gzip
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from bs4 import UnicodeDammit

from ..inference.memory import require_memory
from .grid import SAMPLE_ROWS, Layout, Row, count_names, table_from_grid
from .table import Table

LARGEST_TEXT = 2 * 10**9
"""Bytes of text, or of a workbook, after decompression."""
_FLOATS_PER_TEXT_BYTE = 2
_CONTROL = re.compile("[\x00-\x08\x0e-\x1f]")
_ASSUMED = "windows-1252"
_ANY_BYTES = "iso-8859-1"  # tried last, so that the library neither guesses nor replaces


def check_size(path: Path, n_bytes: int, part: str = "") -> None:
    if n_bytes > LARGEST_TEXT:
        raise ValueError(f"{path} holds over {LARGEST_TEXT / 1e9:g} GB; convert it to Parquet.")
    require_memory(
        _FLOATS_PER_TEXT_BYTE * n_bytes, f"Reading {part}{path}", "Convert it to Parquet."
    )


def _unpacked(path: Path) -> bytes:
    check_size(path, path.stat().st_size)
    raw = bytearray()
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        while piece := file.read(10**7):
            raw += piece
            check_size(path, len(raw), f"the first {len(raw) / 1e6:,.0f} MB of ")
    return bytes(raw)


def _refuse_mixture(path: Path, raw: bytes) -> None:
    """Rows that were appended in another encoding would split each category in two."""
    accented = {n: line for n, line in enumerate(raw.splitlines(), 1) if not line.isascii()}
    others = [n for n, line in accented.items() if "\ufffd" in line.decode(errors="replace")]
    if len(others) < len(accented):
        raise ValueError(
            f"{path}, row {others[0]} is not UTF-8, as other rows are. Save the file in one "
            "encoding, or give its --encoding."
        )


def read_text(path: Path, layout: Layout) -> tuple[str, list[str]]:
    """The text, and a notice if its encoding had to be assumed."""
    raw, assumed = _unpacked(path), layout.usual_encoding or _ASSUMED
    if layout.encoding:
        text, used = raw.decode(layout.encoding).removeprefix("\ufeff"), "utf"
    else:
        found = UnicodeDammit(raw, user_encodings=["utf-8", assumed, _ASSUMED, _ANY_BYTES])
        text, used = found.unicode_markup or "", found.original_encoding or "utf"
    is_binary = len(_CONTROL.findall(text[:10_000])) > len(text[:10_000]) / 20
    if is_binary or used == _ANY_BYTES != assumed:
        raise ValueError(
            f"{path} is not text in Unicode or {assumed}, nor has it the ending of another format "
            "that can be read. If it is text, give its --encoding."
        )
    if used.startswith("utf"):
        return text, []
    _refuse_mixture(path, raw)
    return text, [f"{path} is not UTF-8, and was read as {used}. If not, give its --encoding."]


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
    lines = text[: 10**6].splitlines()[:SAMPLE_ROWS]
    if lines and count_names([[lines[0].strip('" ')]], expected) == [1]:
        return "\0"  # there is one column

    def agreement(delimiter: str) -> tuple[int, int]:
        rows = [row for line in lines if delimiter in line for _, row in _split(line, delimiter)]
        widths = Counter(len(row) for row in rows if len(row) > 1)
        return max(count_names(rows, expected), default=0), max(widths.values(), default=0)

    scores = {delimiter: agreement(delimiter) for delimiter in "\t;,| "}
    best = max("\t;,|", key=lambda delimiter: (scores[delimiter][1] > 1, scores[delimiter]))
    return best if 2 * scores[best][1] >= scores[" "][1] else " "


def read_delimited(path: Path, layout: Layout) -> Table:
    text, notices = read_text(path, layout)
    text = re.sub(r"\Asep=.[ \t]*(?=[\r\n])", "", text)
    delimiter = _find_delimiter(text, layout.expected)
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
    return table_from_grid(str(path), rows, layout, delimiter).noting(notices)
