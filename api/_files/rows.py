"""This module decides which rows of a training file are data."""

import re

import pandas as pd

from ..inference.checks import counted, listed
from .cells import Cells
from .table import MAX_NAMES_LISTED, fold

# A row that starts with one of these words sums up the other rows.
_SUMMARY_WORD = re.compile(
    r"((grand |sub)?totals?|sum|average|avg|mean|median"
    r"|s\.?d|st(d|andard)?\.? ?dev(iation)?|std)[.:]?"
)
# These words could be data, so they mark a summary only next to a row with one of those above.
_WEAK_SUMMARY_WORD = re.compile(
    r"(n|count|s\.?e\.?m?|cv|var(iance)?|min(imum)?|max(imum)?|range)[.:]?"
)


def _leading_summary_rows(cells: pd.DataFrame, rows: pd.Index) -> dict[int, str]:
    """Give the word of each summary row with which ``rows`` start.

    Such a row's first filled cell is a word like Mean, which no other row has in that column.
    """
    word_by_row = {}
    for row in rows:
        name, cell = next((name, cell) for name, cell in cells.loc[row].items() if cell != "")
        word = fold(str(cell))
        is_summary_word = _SUMMARY_WORD.fullmatch(word) or _WEAK_SUMMARY_WORD.fullmatch(word)
        if not is_summary_word or (cells[name] == cell).sum() > 1:
            break
        word_by_row[row] = str(cell)
    if any(_SUMMARY_WORD.fullmatch(fold(word)) for word in word_by_row.values()):
        return word_by_row
    return {}


def _find_summary_rows(cells: pd.DataFrame) -> dict[int, str]:
    """Give the word of each summary row at the top or the bottom of the table, by row number."""
    half = len(cells) // 2
    at_top = _leading_summary_rows(cells, cells.index[:half])
    at_bottom = _leading_summary_rows(cells, cells.index[::-1][:half])
    return dict(sorted((at_top | at_bottom).items()))


def keep_data_rows(cells: Cells, summary_rows: str | None, notices: list[str]) -> Cells:
    """Leave out the rows that hold nothing, and deal with those that sum up the others.

    ``summary_rows`` is "skip" or "keep". If it is None, such a row is an error.
    """
    path = cells.table.path
    notices += cells.notices
    is_blank = cells.is_missing.to_numpy().all(axis=1)
    if is_blank.any():
        notices.append(
            f"{path}: skipped {counted(is_blank.sum(), 'row')} with no value: "
            f"{listed(cells.rows[is_blank].tolist())}."
        )
        cells = cells.take_rows(cells.rows[~is_blank])
    if summary_rows == "keep":
        return cells

    word_by_row = _find_summary_rows(cells.table.cells)
    if not word_by_row:
        return cells
    row_numbers = listed(word_by_row, MAX_NAMES_LISTED)
    words = listed(word_by_row.values(), MAX_NAMES_LISTED)
    if summary_rows is None:
        raise ValueError(
            f"{path}, row {row_numbers} looks like a totals row or other summary ({words}). Use "
            "--summary-rows skip to leave such rows out, or --summary-rows keep if they are data."
        )
    notices.append(
        f"{path}: skipped {counted(len(word_by_row), 'summary row')}: {row_numbers} ({words})."
    )
    return cells.take_rows(cells.rows.drop(list(word_by_row)))
