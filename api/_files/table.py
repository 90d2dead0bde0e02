"""A file's cells before any column is given a role."""

import dataclasses
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from sbmtl.inference._helpers.checks import listed

_INVISIBLE = re.compile("[\x00-\x08\x0e-\x1f\u200b\ufeff]")


def tidy(text: str) -> str:
    """Text without the differences that a reader cannot see."""
    return " ".join(_INVISIBLE.sub("", unicodedata.normalize("NFC", text)).split())


def fold(text: str) -> str:
    """The form in which names and labels are compared."""
    return unicodedata.normalize("NFKC", tidy(text)).casefold()


@dataclasses.dataclass(frozen=True)
class Table:
    """``cells`` is indexed by the row numbers that a user sees in the file."""

    path: str
    cells: pd.DataFrame
    delimiter: str | None = None
    default_targets: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        names = self.cells.columns
        if names.has_duplicates:
            repeated = names[names.duplicated()].unique()
            raise ValueError(f"{self.path} has more than one column named {listed(repeated)}.")
        if self.cells.empty:
            raise ValueError(f"{self.path} has no data rows.")

    def find(self, name: str) -> str | None:
        """The column with this name, or failing that the only one that differs in case."""
        if tidy(name) in self.cells.columns:
            return tidy(name)
        alike = [column for column in self.cells.columns if fold(column) == fold(name)]
        return alike[0] if len(alike) == 1 else None

    def error(self, column: str, row: Any, problem: str) -> ValueError:
        return ValueError(f"{self.path}, row {row}, column {column!r}: {problem}")


def numbered(frame: pd.DataFrame, names: Iterable[Any] | None = None) -> pd.DataFrame:
    """Tidy the names, and count the rows from one."""
    names = [tidy(str(name)) for name in (frame.columns if names is None else names)]
    return frame.set_axis(names, axis=1).set_axis(np.arange(1, len(frame) + 1))
