"""Finding the table in a grid of cells, as people lay it out in spreadsheets and CSV files."""

import fnmatch
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..inference.checks import listed
from ..inference.data.tables import level_name
from .cells import MISSING
from .table import UNNAMED_FIRST, Table, fold, tidy

type Row = list[object]

SAMPLE_ROWS = 60
_HEADER_SEARCH_ROWS = 50
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")
_TYPE = re.compile(
    r"[0dcpb]|<?(num(eric|ber)?|continuous|categorical|discrete|nominal|ordinal|binary|factor|fct"
    r"|str(ing)?|text|char(acter)?|chr|object|int(eger|\d+)?|float\d*|double|dbl|bool(ean)?)>?"
)


class Layout(NamedTuple):
    """What is known of a file before it is read."""

    expected: Sequence[str] = ()  # column names, which help to find the sheet and the header
    id: str | None = None
    sheet: str | None = None
    encoding: str | None = None
    transpose: bool = False
    ignore: Sequence[str] = ()  # names or globs
    usual_id: str | None = None  # those of a model's training file
    usual_encoding: str | None = None


def count_names(rows: Sequence[Row], expected: Sequence[str]) -> list[int]:
    """How many of the expected names each row holds, as far as the first that holds all."""
    wanted, counts = set(map(fold, expected)), []
    for row in rows:
        counts.append(len(wanted & set("\0".join(map(str, row)).casefold().split("\0"))))
        if wanted and counts[-1] == len(wanted):
            break
    return counts


def _is_numbers(cells: Row) -> bool:
    return bool(cells) and all(_NUMBER.fullmatch(str(cell)) for cell in cells if cell != "")


def _header_position(path: str, rows: list[Row], expected: Sequence[str]) -> int:
    """The first row that is as full as the table, unless a row near it has the expected names."""
    fill = [len(row) - row.count("") for row in rows]
    width = float(np.median(fill[len(rows) // 2 :]))
    is_full = [count >= max(0.7 * width, min(2, width)) for count in fill]
    is_full[0] |= fill[0] == len(rows[0]) > 1 and fill[0] + 1 >= width  # over R's row names
    scores = list(zip(count_names(rows, expected), is_full, strict=False))
    top = scores.index(max(scores))
    if any(is_full[:top]) and scores[top][0] == 1 and _is_numbers(rows[top][1:]):
        raise ValueError(f"{path} has the name {rows[top][0]!r} beside a row; use --transpose.")
    return top


def _is_type_line(body: list[Row]) -> bool:
    """QIIME 2's, Oxford's 0 0 D C P B, or words like "numeric" that no later row has there."""
    first = [fold(level_name(cell)) for cell in body[0]]
    if first[0].startswith("#q2:"):
        return True
    cells = first[1:] if first[0].startswith("#") else first
    words = {j: cell for j, cell in enumerate(body[0]) if first[j] not in ("", "0")}
    if len(body) < 3 or not words or not all(_TYPE.fullmatch(cell) for cell in cells if cell):
        return False
    is_known = first[0] == "0" or (len(words) > 1 and min(len(first[j]) for j in words) > 1)
    return is_known and not any(row[j : j + 1] == [words[j]] for row in body[1:] for j in words)


def _has_row_names(
    path: str, header: Row, body: list[Row], delimiter: str | None, layout: Layout
) -> bool:
    """R leaves their heading out, so that each row has a cell more than the header.

    So has a row with a delimiter at its end, or with a decimal comma between commas.
    """
    firsts = {str(row[0]) for row in body if len(row) == len(header) + 1} - {""}
    if len(firsts) < len(body):
        return False
    are_numbers = _is_numbers(list(firsts))
    if any(row[-1] != "" for row in body):
        return not (delimiter == "," and are_numbers)
    headings = [fold(str(name)).removeprefix("#") for name in header]
    id = fold(layout.id or layout.usual_id or "").removeprefix("#")
    if id == headings[0] or (are_numbers and not all(map(str.isdigit, firsts))):
        return False
    if layout.id and id not in headings and not layout.transpose:
        return True
    raise ValueError(
        f"{path} has a cell more in each row than in its header, and the last is empty. Either "
        f"{body[0][0]!r} is a row name, so that {header[0]!r} starts with {body[0][1]!r}: then "
        "give --id a name that no column has. Or each row ends in a delimiter, so that it starts "
        f"with {body[0][0]!r}: then end the header in one too, or give --id {header[0]!r}."
    )


def _annotations(grid: np.ndarray, ignore: Sequence[str]) -> np.ndarray:
    """Of a file with a column per sample, the columns that describe its features instead.

    They are those that are to be ignored, and those with words in the rows that have numbers.
    """
    headings, firsts = ([fold(level_name(cell)) for cell in own] for own in (grid[0], grid[1:, 0]))
    patterns = [fold(p).removeprefix("#") for p in ignore if not fnmatch.filter(firsts, fold(p))]
    is_ignored = np.array(
        [any(fnmatch.fnmatchcase(h.removeprefix("#"), p) for p in patterns) for h in headings]
    )
    sample = np.vectorize(lambda cell: fold(str(cell)), [object])(grid[1:SAMPLE_ROWS])
    is_number = np.vectorize(lambda text: bool(re.match(r"\W*\d", text)))(sample)
    is_word = ~is_number & np.vectorize(lambda text: not re.fullmatch(MISSING, text))(sample)
    numeric = is_number[:, ~is_ignored].sum(1) > is_word[:, ~is_ignored].sum(1)
    has_words = ~is_number[numeric].any(0) & (is_word[numeric].sum(0) > 1)
    has_words[np.argmin(is_ignored)] = False  # it names the features
    return is_ignored | has_words


def _transposed(path: str, grid: np.ndarray, ignore: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """With the names of the columns that were left out."""
    is_annotation = _annotations(grid, ignore)
    left_out, grid = list(map(level_name, grid[0, is_annotation])), grid[:, ~is_annotation]
    if grid.shape[1] < 2:
        raise ValueError(f"{path} has no sample left, without {listed(left_out)}.")
    names = pd.Index(grid[1:, 0])
    if len(repeated := names[names.duplicated() & (names != "")].unique()):
        raise ValueError(
            f"{path}: the column {grid[0, 0]!r}, which is to name the features, has more than one "
            f"{listed(repeated)}. If their names are in a later column, list the columns that "
            "hold neither names nor samples in --ignore."
        )
    return grid.T, left_out


def table_from_grid(
    path: str, rows: dict[int, Row], layout: Layout, delimiter: str | None = None
) -> Table:
    """Skip titles, a line of types, empty lines and empty columns."""
    expected, transpose = layout.expected, layout.transpose
    numbers = [number for number, row in rows.items() if row.count("") < len(row)]
    if not numbers:
        raise ValueError(f"{path} is empty.")
    candidates = [rows[number] for number in numbers[:_HEADER_SEARCH_ROWS]]
    top = _header_position(path, candidates, () if transpose else expected)
    header, start = rows[numbers[top]], numbers[top]
    notices = [f"{path}: skipped {top} row(s) above the header in row {start}."] if top else []
    if not expected and _is_numbers(header):
        raise ValueError(f"{path}, row {start}: expected column names, but found numbers.")
    end = max(number for number, row in rows.items() if row)
    body = {number: row for number, row in rows.items() if start < number <= end}
    if len(header) == 1:
        body = {number: row or [""] for number, row in body.items()}
    if empty := [number for number, row in body.items() if not row]:
        notices.append(f"{path}: skipped {len(empty)} empty line(s): {listed(empty)}.")
    if not (body := {number: row for number, row in body.items() if row}):
        raise ValueError(f"{path} has a header but no data rows.")
    if _is_type_line(list(body.values())) and len(body) > 1:
        notices.append(f"{path}: skipped row {min(body)}, which gives the columns' types.")
        del body[min(body)]
    if _has_row_names(path, header, list(body.values()), delimiter, layout):
        header = ["", *header]

    width = max(j for j, name in enumerate(header) if name != "") + 1
    grid = np.full((1 + len(body), len(header)), "", dtype=object)
    for cells, (number, row) in zip(grid, [(start, header), *body.items()], strict=True):
        is_short = len(row) < width and row.count("") < len(row)
        if is_short or any(cell != "" for cell in row[len(header) :]):
            raise ValueError(
                f"{path}, row {number} has {len(row)} cell(s), but the header in row {start} has "
                f"{len(header)}. Remove notes, and quote any text or number that "
                f"holds {delimiter!r}."
            )
        cells[: len(row)] = row[: len(header)]
    index, annotations = list(body), list[str]()
    if transpose:
        grid, annotations = _transposed(path, grid, layout.ignore)
        if annotations:
            notices.append(f"{path}: left out {listed(annotations)}, which describe the features.")
        path, index = f"{path} (transposed)", list(range(2, len(grid) + 1))
    kept = np.flatnonzero((grid != "").any(0))
    names = [tidy(level_name(grid[0, j])) or f"column {j + 1}" for j in kept]
    names[0] = UNNAMED_FIRST if names[0] == "Unnamed: 0" else names[0]
    frame = pd.DataFrame(grid[1:, kept], index, names, dtype=object)
    return Table(path, frame, delimiter, notices=tuple(notices), annotations=tuple(annotations))
