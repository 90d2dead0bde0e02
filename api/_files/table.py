"""A file's cells before any column is given a role."""

import dataclasses
import fnmatch
import functools
import re
import sys
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..inference.checks import listed
from ..inference.data.tables import level_name
from ..inference.writing import write_whole

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[-+]?\d+\.?\d*")


type Names = str | Sequence[str]

UNNAMED_FIRST = "column 1"
_PLINK_ENDING = re.compile(r".*\.(pheno?|phen|covar|cov|psam|fam)(\.gz)?")
_INVISIBLE = re.compile("[\x00-\x08\x0e-\x1f\u200b\ufeff]")


def tidy(text: str) -> str:
    """Text without the differences that a reader cannot see."""
    return " ".join(_INVISIBLE.sub("", unicodedata.normalize("NFC", text)).split())


def fold(text: str) -> str:
    """The form in which names and labels are compared."""
    return unicodedata.normalize("NFKC", tidy(text)).casefold()


def as_list(names: Names | None) -> list[str]:
    return [] if names is None else [names] if isinstance(names, str) else list(names)


@dataclasses.dataclass(frozen=True)
class Table:
    """``cells`` is indexed by the row numbers that a user sees in the file."""

    path: str
    cells: pd.DataFrame
    delimiter: str | None = None
    default_targets: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()
    unusable: Mapping[str, str] = dataclasses.field(default_factory=dict)  # what such columns hold
    sample_weights: pd.Series | None = None
    stored: Mapping[str, pd.Series] = dataclasses.field(default_factory=dict)  # behind labels
    annotations: tuple[str, ...] = ()  # the columns of a transposed file that are no samples

    def __post_init__(self) -> None:
        if len(repeated := self.cells.columns[self.cells.columns.duplicated()]):
            raise ValueError(f"{self.path} has more than one column named {listed(set(repeated))}.")
        if self.cells.empty:
            raise ValueError(f"{self.path} has no data rows.")

    @functools.cached_property
    def names(self) -> list[str]:
        return self.cells.columns.tolist()

    @functools.cached_property
    def _by_spelling(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name in self.names:
            found.setdefault(fold(name).removeprefix("#"), []).append(name)
        return found

    @property
    def is_plink(self) -> bool:
        return "iid" in self._by_spelling or bool(_PLINK_ENDING.fullmatch(self.path.lower()))

    def noting(self, notices: Iterable[str]) -> "Table":
        return dataclasses.replace(self, notices=(*notices, *self.notices))

    def with_id(self, id: str | None, is_transposed: bool) -> "Table":
        """Row names have no heading of their own, so they answer to any that no column has."""
        if id is None or self.find(id) or not (is_transposed or self.names[0] == UNNAMED_FIRST):
            return self
        return dataclasses.replace(self, cells=self.cells.rename(columns={self.names[0]: id}))

    def find(self, name: str) -> str | None:
        """The column with this name, or else the only one that differs in case or a leading #."""
        if tidy(name) in self.cells.columns:
            return tidy(name)
        alike = self._by_spelling.get(fold(name).removeprefix("#"), [])
        return alike[0] if len(alike) == 1 else None

    def split_patterns(self, patterns: Names | None) -> list[str]:
        """Split lists of names or globs at their commas, unless a column's name has those."""
        found: list[str] = []
        for pattern in as_list(patterns):
            is_single = "," not in pattern or self.find(pattern)
            found += [pattern] if is_single else filter(str.strip, pattern.split(","))
        return found

    def select(self, patterns: Names | None, option: str) -> list[str]:
        """The columns that these names or globs stand for."""
        chosen = []
        for pattern in self.split_patterns(patterns):
            if found := self.find(pattern):
                chosen.append(found)
            elif matches := [c for c in self.names if fnmatch.fnmatchcase(fold(c), fold(pattern))]:
                chosen += matches
            else:
                raise ValueError(
                    f"{self.path} has no column {pattern!r}, named in {option}. Its columns are "
                    f"{listed(self.names, 10)}. If those are samples, use --transpose."
                )
        return list(dict.fromkeys(chosen))

    def texts(self, name: str) -> pd.Series:
        """The tidy text of every cell of a column."""
        codes, distinct = self.cells[name].factorize()
        found = [tidy(level_name(value)) for value in distinct.tolist()]
        return pd.Series(np.array([*found, ""], object)[codes], self.cells.index, object)

    def error(self, column: str, row: object, problem: str) -> ValueError:
        return ValueError(f"{self.path}, row {row}, column {column!r}: {problem}")


def numbered(frame: pd.DataFrame, names: Iterable[object] | None = None) -> pd.DataFrame:
    """Tidy the names, and count the rows from one."""
    names = [tidy(str(name)) for name in (frame.columns if names is None else names)]
    return frame.set_axis(names, axis=1).set_axis(np.arange(1, len(frame) + 1))


def heading(path: str, names: Iterable[str]) -> Table:
    """A table to select names from, before or without its cells."""
    return Table(path, numbered(pd.DataFrame(0, [0], list(names))))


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
