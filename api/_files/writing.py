"""Writing tables that a spreadsheet will not run as formulas."""

import re
import sys
from typing import Any

import pandas as pd

from sbmtl.inference._helpers.files import replacing

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[-+]?\d+\.?\d*")


def _as_text(value: Any) -> Any:
    is_formula = isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value)
    return f"'{value}" if is_formula else value


def write_csv(table: pd.DataFrame, path: str | None) -> None:
    """Write UTF-8 to a file, replacing it only once whole, or to standard output."""
    table = table.apply(lambda column: column.map(_as_text) if column.dtype.kind == "O" else column)
    table = table.rename(columns=_as_text)
    if path is None:
        sys.stdout.flush()
        sys.stdout.buffer.write(table.to_csv(index=False, lineterminator="\n").encode())
        sys.stdout.buffer.flush()
        return
    with replacing(path) as draft:
        table.to_csv(draft, index=False, lineterminator="\n", compression=None)
