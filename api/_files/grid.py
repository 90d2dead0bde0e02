"""Finding the table in a grid of cells, as people lay it out in spreadsheets and CSV files."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from .table import Table, fold, tidy

_HEADER_SEARCH_ROWS = 50
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?|average:?|mean:?")
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")


def _texts(row: Iterable[Any]) -> list[str]:
    return [text for cell in row if (text := tidy(str(cell)))]


def header_position(rows: Sequence[Sequence[Any]], expected: Sequence[str]) -> int:
    """The first row that is as full as the table, unless a row near it has the expected names."""
    texts = [_texts(row) for row in rows[:_HEADER_SEARCH_ROWS]]
    width = np.median([len(row) for row in texts[len(texts) // 2 :]])
    wanted = {fold(name) for name in expected}
    scores = [
        (len(wanted & set(map(fold, row))), len(row) >= 0.7 * width and len(row) >= min(2, width))
        for row in texts
    ]
    return scores.index(max(scores))


def table_from_grid(
    path: str,
    numbered_rows: list[tuple[int, Sequence[Any]]],
    expected: Sequence[str],
    delimiter: str | None = None,
) -> Table:
    """Skip titles, empty columns, and rows that are empty or hold only dashes.

    ``expected`` names help to find the header.
    """
    filled = [
        (n, row) for n, row in numbered_rows if any(str(cell).strip(" \t\xa0-–—") for cell in row)
    ]
    if not filled:
        raise ValueError(f"{path} is empty.")
    top = header_position([row for _, row in filled[:_HEADER_SEARCH_ROWS]], expected)
    (header_number, header), body = filled[top], filled[top + 1 :]
    names = [
        tidy(str(int(c)) if isinstance(c, float) and c.is_integer() else str(c)) for c in header
    ]
    notices = (
        [f"{path}: skipped {top} row(s) above the header in row {header_number}."] if top else []
    )
    if not expected and all(_NUMBER.fullmatch(name) for name in _texts(names)):
        raise ValueError(f"{path}, row {header_number}: expected column names, but found numbers.")
    if not body:
        raise ValueError(f"{path} has a header but no data rows.")

    width = max(j for j, name in enumerate(names) if name) + 1
    for number, row in body:
        if len(row) < width or _texts(row[len(names) :]):
            raise ValueError(
                f"{path}, row {number} has {len(row)} cell(s), but the header in row "
                f"{header_number} has {len(names)}. Remove notes, and quote any text or number "
                f"that holds {delimiter!r}."
            )
    if len(body) > 1 and _TOTAL.fullmatch(fold(label := _texts(body[-1][1])[0])):
        position = [tidy(str(cell)) for cell in body[-1][1]].index(label)
        if all(fold(str(row[position])) != fold(label) for _, row in body[:-1]):
            raise ValueError(
                f"{path}, row {body[-1][0]} looks like a totals row ({label!r}); remove it."
            )

    cells = np.full((len(body), len(names)), "", dtype=object)
    for target, (_, row) in zip(cells, body, strict=True):
        target[: len(row)] = row[: len(names)]
    kept = [j for j, name in enumerate(names) if name or _texts(cells[:, j])]
    names = [names[j] or f"column {j + 1}" for j in kept]
    frame = pd.DataFrame(cells[:, kept], [number for number, _ in body], names, dtype=object)
    return Table(path, frame, delimiter, notices=tuple(notices))
