"""Finding the table in a grid of cells, as people lay it out in spreadsheets and CSV files."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from sbmtl.inference._data.tables import level_name
from sbmtl.inference._helpers import listed

from .table import UNNAMED_FIRST, Table, fold, tidy

type Row = list[object]

_HEADER_SEARCH_ROWS = 50
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")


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


def _has_row_names(header: Row, body: list[Row], delimiter: str | None) -> bool:
    """R leaves their heading out. Between commas, a decimal comma would look the same."""
    firsts = {row[0] for row in body if len(row) == len(header) + 1 and row[-1] != ""}
    return len(firsts) == len(body) and not (delimiter == "," and _is_numbers(list(firsts)))


def table_from_grid(
    path: str,
    rows: dict[int, Row],
    expected: Sequence[str],
    transpose: bool,
    delimiter: str | None = None,
) -> Table:
    """Skip titles, empty lines and empty columns. ``expected`` names help to find the header."""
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
    if _has_row_names(header, list(body.values()), delimiter):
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
    index = list(body)
    if transpose:
        path, grid, index = f"{path} (transposed)", grid.T, list(range(2, len(header) + 1))
    kept = np.flatnonzero((grid != "").any(0))
    names = [tidy(level_name(grid[0, j])) or f"column {j + 1}" for j in kept]
    names[0] = UNNAMED_FIRST if names[0] == "Unnamed: 0" else names[0]
    frame = pd.DataFrame(grid[1:, kept], index, names, dtype=object)
    return Table(path, frame, delimiter, notices=tuple(notices))
