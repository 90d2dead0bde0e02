"""Writing a table as CSV, so that a spreadsheet takes none of its text for a formula."""

import re
import sys
from typing import Any

import pandas as pd

from ..inference.writing import write_whole

# A spreadsheet runs a cell that starts like this as a formula, unless it is a plain number.
_FORMULA_START = re.compile(r"\s*[=+\-@]|[\t\r]")
_PLAIN_NUMBER = re.compile(r"[-+]?\d+\.?\d*")


def _escape_formula(value: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(value, str) and _FORMULA_START.match(value):
        return value if _PLAIN_NUMBER.fullmatch(value) else f"'{value}"
    return value


def _escape_formulas(column: pd.Series) -> pd.Series:
    return column.map(_escape_formula) if column.dtype.kind == "O" else column


def write_csv(table: pd.DataFrame, path: str | None) -> None:
    """Write UTF-8 to standard output, or to a file that is replaced only once it is whole."""
    table = table.apply(_escape_formulas).rename(columns=_escape_formula)
    content = table.to_csv(index=False, lineterminator="\n").encode()
    if path is not None:
        write_whole(path, content)
        return
    sys.stdout.flush()
    sys.stdout.buffer.write(content)
    sys.stdout.buffer.flush()
