"""This module finds the table among rows of cells, as people lay it out in spreadsheets and CSV.

The *header* is the row of column names, and the *body* is the rows below it. An empty cell is "".
A *transposed* file has a row for each feature and a column for each sample. Its *annotations* are
the columns that describe the features instead, such as a taxonomy.
"""

import fnmatch
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..inference.checks import counted, listed
from ..inference.data.tables import level_name
from .cells import MISSING_PATTERN
from .table import UNNAMED_FIRST_COLUMN, Table, fold, fold_heading, tidy

type Row = list[object]

# The header is looked for among this many rows that are not empty.
_N_HEADER_CANDIDATES = 50
# The delimiter, the sheet and the annotations are chosen from this many rows, which reach past it.
N_SAMPLE_ROWS = 60
# A row with fewer filled cells than this share of a typical row's is a title or a note.
_MIN_FILL_OF_HEADER = 0.7
# With fewer rows than this, a line of types cannot be told from data.
_MIN_ROWS_WITH_TYPE_LINE = 3

# This matches a number with either decimal mark, and with any thousands marks.
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")
# This matches the start of a number, after any sign, currency or limit.
_NUMBER_START = re.compile(r"\W*\d")
# This matches Oxford's one-letter codes, and the names that programs give to a column's type.
_TYPE_NAME = re.compile(
    r"[0dcpb]|<?(num(eric|ber)?|continuous|categorical|discrete|nominal|ordinal|binary|factor|fct"
    r"|str(ing)?|text|char(acter)?|chr|object|int(eger|\d+)?|float\d*|double|dbl|bool(ean)?)>?"
)


class Layout(NamedTuple):
    """A layout is what is known of a file before it is read."""

    expected_names: Sequence[str] = ()  # of columns; they help to find the sheet and the header
    id: str | None = None
    sheet: str | None = None
    encoding: str | None = None
    transpose: bool = False
    ignore: Sequence[str] = ()  # names or globs
    # If the file is read for a fitted model, these were given for the model's training file.
    training_id: str | None = None
    training_encoding: str | None = None


def count_filled(row: Row) -> int:
    """Count the cells of a row that are not empty."""
    return len(row) - row.count("")


def count_expected_names(rows: Sequence[Row], expected_names: Sequence[str]) -> list[int]:
    """Count the expected names in each row, as far as the first row that holds them all."""
    expected = set(map(fold, expected_names))
    counts = []
    for row in rows:
        # A row can have a million cells, so its case is folded in one call.
        texts = "\0".join(map(str, row)).casefold().split("\0")
        counts.append(len(expected.intersection(texts)))
        if expected and counts[-1] == len(expected):
            break
    return counts


def _are_numbers(cells: Row) -> bool:
    """Say whether there are cells, and each is a number or empty."""
    return bool(cells) and all(_NUMBER.fullmatch(str(cell)) for cell in cells if cell != "")


def _header_position(path: str, rows: list[Row], expected_names: Sequence[str]) -> int:
    """Find the first row that is as full as the table, unless another has more expected names."""
    n_filled = [count_filled(row) for row in rows]
    typical_width = float(np.median(n_filled[len(rows) // 2 :]))
    # A single cell is a title, unless the table has a single column.
    min_filled = max(_MIN_FILL_OF_HEADER * typical_width, min(2, typical_width))
    is_full = [count >= min_filled for count in n_filled]
    # R writes no heading over its row names, so its header is one cell short.
    if n_filled[0] == len(rows[0]) > 1 and n_filled[0] + 1 >= typical_width:
        is_full[0] = True

    n_names = count_expected_names(rows, expected_names)
    position = max(range(len(n_names)), key=lambda row: (n_names[row], is_full[row]))
    is_within_table = any(is_full[:position])
    if is_within_table and n_names[position] == 1 and _are_numbers(rows[position][1:]):
        raise ValueError(
            f"{path} has the name {rows[position][0]!r} beside a row; use --transpose."
        )
    return position


def _find_header(path: str, rows: dict[int, Row], layout: Layout, notices: list[str]) -> int:
    """Give the number of the header's row, below any titles."""
    filled_rows = [number for number, row in rows.items() if count_filled(row)]
    if not filled_rows:
        raise ValueError(f"{path} is empty.")
    candidates = [rows[number] for number in filled_rows[:_N_HEADER_CANDIDATES]]
    expected_names = () if layout.transpose else layout.expected_names
    n_titles = _header_position(path, candidates, expected_names)
    header_number = filled_rows[n_titles]
    if n_titles:
        notices.append(
            f"{path}: skipped {counted(n_titles, 'row')} above the header in row {header_number}."
        )
    if not layout.expected_names and _are_numbers(rows[header_number]):
        raise ValueError(f"{path}, row {header_number}: expected column names, but found numbers.")
    return header_number


def _starts_with_type_line(body: list[Row]) -> bool:
    """Say whether the first row gives the types of the columns.

    That is QIIME 2's ``#q2:types``, Oxford's ``0 0 D C P B``, or words such as "numeric" that no
    later row has in the same column.
    """
    texts = [fold(level_name(cell)) for cell in body[0]]
    if texts[0].startswith("#q2:"):
        return True
    type_names = texts[1:] if texts[0].startswith("#") else texts
    word_columns = [column for column, text in enumerate(texts) if text not in ("", "0")]
    if len(body) < _MIN_ROWS_WITH_TYPE_LINE or not word_columns:
        return False
    if not all(_TYPE_NAME.fullmatch(name) for name in type_names if name):
        return False

    is_oxford = texts[0] == "0"
    are_whole_words = len(word_columns) > 1 and all(len(texts[j]) > 1 for j in word_columns)
    if not (is_oxford or are_whole_words):
        return False
    return not any(
        column < len(row) and row[column] == body[0][column]
        for row in body[1:]
        for column in word_columns
    )


def _find_body(
    path: str, rows: dict[int, Row], header_number: int, notices: list[str]
) -> dict[int, Row]:
    """Give the rows below the header, without empty lines and any line of types."""
    last_number = max(number for number, row in rows.items() if row)
    body = {number: row for number, row in rows.items() if header_number < number <= last_number}
    if len(rows[header_number]) == 1:  # in a single column, an empty line is an empty cell
        body = {number: row or [""] for number, row in body.items()}
    if empty_lines := [number for number, row in body.items() if not row]:
        notices.append(
            f"{path}: skipped {counted(len(empty_lines), 'empty line')}: {listed(empty_lines)}."
        )
        body = {number: row for number, row in body.items() if row}
    if not body:
        raise ValueError(f"{path} has a header but no data rows.")
    if len(body) > 1 and _starts_with_type_line(list(body.values())):
        type_line = min(body)
        notices.append(f"{path}: skipped row {type_line}, which gives the columns' types.")
        del body[type_line]
    return body


def _has_row_names(
    path: str, header: Row, body: list[Row], delimiter: str | None, layout: Layout
) -> bool:
    """Say whether each row starts with a name that has no heading, as R writes it.

    Each row then has one cell more than the header. But so has a row that ends in a delimiter, or
    that has a decimal comma between commas. Raise ValueError if these cannot be told apart.
    """
    row_names = {str(row[0]) for row in body if len(row) == len(header) + 1} - {""}
    if len(row_names) < len(body):
        return False
    are_numbers = _are_numbers(list(row_names))
    if any(row[-1] != "" for row in body):
        could_be_decimal_commas = delimiter == "," and are_numbers
        return not could_be_decimal_commas

    headings = [fold_heading(str(name)) for name in header]
    id = fold_heading(layout.id or layout.training_id or "")
    are_measurements = are_numbers and not all(map(str.isdigit, row_names))
    if id == headings[0] or are_measurements:
        return False
    if layout.id and id not in headings and not layout.transpose:
        return True
    raise ValueError(
        f"{path} has a cell more in each row than in its header, and the last is empty. Either "
        f"{body[0][0]!r} is a row name, so that {header[0]!r} starts with {body[0][1]!r}: then "
        "give --id a name that no column has. Or each row ends in a delimiter, so that it starts "
        f"with {body[0][0]!r}: then end the header in one too, or give --id {header[0]!r}."
    )


def _stack_rows(
    path: str, header_number: int, header: Row, body: dict[int, Row], delimiter: str | None
) -> np.ndarray:
    """Stack the header and the body into one array, and refuse a row of the wrong length."""
    min_length = max(column for column, name in enumerate(header) if name != "") + 1
    grid = np.full((1 + len(body), len(header)), "", dtype=object)
    grid[0] = header
    for grid_row, (number, row) in zip(grid[1:], body.items(), strict=True):
        is_too_short = len(row) < min_length and count_filled(row) > 0
        is_too_long = count_filled(row[len(header) :]) > 0
        if is_too_short or is_too_long:
            raise ValueError(
                f"{path}, row {number} has {counted(len(row), 'cell')}, but the header in row "
                f"{header_number} has {len(header)}. Remove notes, and quote any text or number "
                f"that holds {delimiter!r}."
            )
        grid_row[: len(row)] = row[: len(header)]
    return grid


def _mark_ignored_columns(grid: np.ndarray, ignore: Sequence[str]) -> np.ndarray:
    """Mark the columns of a transposed file that match a pattern which no feature matches."""
    feature_names = [fold(level_name(cell)) for cell in grid[1:, 0]]
    globs = [
        fold_heading(pattern)
        for pattern in ignore
        if not fnmatch.filter(feature_names, fold(pattern))
    ]
    headings = [fold_heading(level_name(cell)) for cell in grid[0]]
    return np.array([any(fnmatch.fnmatchcase(name, glob) for glob in globs) for name in headings])


def _mark_annotations(grid: np.ndarray, ignore: Sequence[str]) -> np.ndarray:
    """Mark the columns that are to be ignored, and those with words in the rows of numbers."""
    is_ignored = _mark_ignored_columns(grid, ignore)
    texts = np.vectorize(lambda cell: fold(str(cell)), otypes=[object])(grid[1:N_SAMPLE_ROWS])
    is_number = np.vectorize(lambda text: bool(_NUMBER_START.match(text)))(texts)
    is_missing = np.vectorize(lambda text: bool(re.fullmatch(MISSING_PATTERN, text)))(texts)
    is_word = ~is_number & ~is_missing

    is_numeric_row = is_number[:, ~is_ignored].sum(axis=1) > is_word[:, ~is_ignored].sum(axis=1)
    has_numbers = is_number[is_numeric_row].any(axis=0)
    has_only_words = ~has_numbers & (is_word[is_numeric_row].sum(axis=0) > 1)
    # The first column that is not ignored names the features.
    has_only_words[np.argmin(is_ignored)] = False
    return is_ignored | has_only_words


def _transpose(path: str, grid: np.ndarray, ignore: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """Give the grid with a row for each sample, and the names of the annotations left out."""
    is_annotation = _mark_annotations(grid, ignore)
    annotations = [level_name(name) for name in grid[0, is_annotation]]
    grid = grid[:, ~is_annotation]
    if grid.shape[1] < 2:
        raise ValueError(f"{path} has no sample left, without {listed(annotations)}.")
    feature_names = pd.Index(grid[1:, 0])
    repeated = feature_names[feature_names.duplicated() & (feature_names != "")].unique()
    if len(repeated):
        raise ValueError(
            f"{path}: the column {grid[0, 0]!r}, which is to name the features, has more than one "
            f"{listed(repeated)}. If their names are in a later column, list the columns that "
            "hold neither names nor samples in --ignore."
        )
    return grid.T, annotations


def _frame_from_grid(grid: np.ndarray, row_numbers: list[int]) -> pd.DataFrame:
    """Name the columns by the grid's first row, and leave out those that are wholly empty."""
    columns = np.flatnonzero((grid != "").any(axis=0))
    names = [tidy(level_name(grid[0, column])) or f"column {column + 1}" for column in columns]
    if names[0] == "Unnamed: 0":  # as pandas calls a first column without a heading
        names[0] = UNNAMED_FIRST_COLUMN
    return pd.DataFrame(grid[1:, columns], index=row_numbers, columns=names, dtype=object)


def table_from_rows(
    path: str, rows: dict[int, Row], layout: Layout, delimiter: str | None = None
) -> Table:
    """Find the table, skipping titles, a line of types, empty lines and empty columns.

    ``rows`` is keyed by the row numbers that a user sees in the file.
    """
    notices: list[str] = []
    header_number = _find_header(path, rows, layout, notices)
    header = rows[header_number]
    body = _find_body(path, rows, header_number, notices)
    if _has_row_names(path, header, list(body.values()), delimiter, layout):
        header = ["", *header]
    grid = _stack_rows(path, header_number, header, body, delimiter)

    row_numbers = list(body)
    annotations: list[str] = []
    if layout.transpose:
        grid, annotations = _transpose(path, grid, layout.ignore)
        if annotations:
            notices.append(f"{path}: left out {listed(annotations)}, which describe the features.")
        path = f"{path} (transposed)"
        row_numbers = list(range(2, len(grid) + 1))
    cells = _frame_from_grid(grid, row_numbers)
    return Table(path, cells, delimiter, notices=tuple(notices), annotations=tuple(annotations))
