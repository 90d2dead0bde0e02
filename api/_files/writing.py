"""Writing tables that a spreadsheet will not run as formulas."""

import re
import sys
from typing import Any

import pandas as pd

from sbmtl.inference._helpers.files import write_whole

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[-+]?\d+\.?\d*")


def _as_text(value: Any) -> Any:
    is_formula = isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value)
    return f"'{value}" if is_formula else value


def write_csv(table: pd.DataFrame, path: str | None) -> None:
    """Write UTF-8 to a file, replacing it only once whole, or to standard output."""
    table = table.apply(lambda column: column.map(_as_text) if column.dtype.kind == "O" else column)
    table = table.rename(columns=_as_text)
    content = table.to_csv(index=False, lineterminator="\n").encode()
    if path is not None:
        return write_whole(path, content)
    sys.stdout.flush()
    sys.stdout.buffer.write(content)
    sys.stdout.buffer.flush()
