"""This module holds a file's cells before any column is given a role.

Text is compared in two forms. *Tidy* text lacks the differences that a reader cannot see. *Folded*
text also lacks differences of case, and of the forms of a character, such as ² for 2.
"""

import dataclasses
import fnmatch
import functools
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd

from ..inference.checks import listed
from ..inference.data.tables import level_name

type Names = str | Sequence[str]

# A first column that has no heading gets this name.
UNNAMED_FIRST_COLUMN = "column 1"
# A message that lists what the user chose, or could choose, shows this many before "and 3 more".
MAX_NAMES_LISTED = 20
# A message that only shows what a file's columns are like needs fewer.
MAX_COLUMNS_LISTED = 10

# These are the endings of the tables that go with PLINK's genotypes.
_PLINK_FILE_NAME = re.compile(r".*\.(pheno?|phen|covar|cov|psam|fam|eigenvec)(\.gz)?")
# These are the control characters other than white space, the zero-width space and the BOM.
_INVISIBLE_CHARACTER = re.compile("[\x00-\x08\x0e-\x1f\u200b\ufeff]")


def tidy(text: str) -> str:
    """Remove the differences between texts that a reader cannot see."""
    visible = _INVISIBLE_CHARACTER.sub("", unicodedata.normalize("NFC", text))
    return " ".join(visible.split())


def fold(text: str) -> str:
    """Give the form in which names and labels are compared."""
    return unicodedata.normalize("NFKC", tidy(text)).casefold()


def fold_heading(name: str) -> str:
    """Fold a column's name, and drop the # with which some programs start a header."""
    return fold(name).removeprefix("#")


def as_list(names: Names | None) -> list[str]:
    """Give one name, several names or None as a list."""
    if names is None:
        return []
    return [names] if isinstance(names, str) else list(names)


def split_at_commas(*options: Names | None) -> list[str]:
    """List the names in these options, before a table is known whose names could hold commas."""
    return [part for names in options for name in as_list(names) for part in name.split(",")]


@dataclasses.dataclass(frozen=True)
class Table:
    """A table has the cells of a file as they are written, and what its format says of them."""

    path: str  # as messages name the file
    cells: pd.DataFrame  # indexed by the row numbers that a user sees in the file
    delimiter: str | None = None
    default_targets: tuple[str, ...] = ()  # the targets that the file itself declares
    notices: tuple[str, ...] = ()
    # For each column that is neither numbers nor categories, this says what it holds instead.
    unusable_columns: Mapping[str, str] = dataclasses.field(default_factory=dict)
    sample_weights: pd.Series | None = None
    # The cells of a Stata variable show its value labels, and its numbers are kept here.
    numbers_behind_labels: Mapping[str, pd.Series] = dataclasses.field(default_factory=dict)
    annotations: tuple[str, ...] = ()  # the columns of a transposed file that are not samples

    def __post_init__(self) -> None:
        repeated = self.cells.columns[self.cells.columns.duplicated()]
        if len(repeated):
            raise ValueError(f"{self.path} has more than one column named {listed(set(repeated))}.")
        if self.cells.empty:
            raise ValueError(f"{self.path} has no data rows.")

    @functools.cached_property
    def names(self) -> list[str]:
        """List the names of the columns."""
        return self.cells.columns.tolist()

    @functools.cached_property
    def _names_by_folded_heading(self) -> dict[str, list[str]]:
        names_by_heading: dict[str, list[str]] = {}
        for name in self.names:
            names_by_heading.setdefault(fold_heading(name), []).append(name)
        return names_by_heading

    @property
    def is_plink(self) -> bool:
        """Say whether the table is in PLINK's style, by its column IID or by its file's ending."""
        has_iid = "iid" in self._names_by_folded_heading
        return has_iid or bool(_PLINK_FILE_NAME.fullmatch(self.path.lower()))

    @property
    def declared_categorical(self) -> pd.Index:
        """Give the columns that the file itself declares to be categories."""
        return self.cells.select_dtypes("category").columns

    def with_notices(self, notices: Iterable[str]) -> "Table":
        """Put these notices before those that the table has."""
        return dataclasses.replace(self, notices=(*notices, *self.notices))

    def with_row_names_as(self, id: str | None, is_transposed: bool) -> "Table":
        """Call the row names ``id``, if the table has row names and no column of that name.

        Row names have no heading of their own, so they answer to any name that is free.
        """
        has_row_names = is_transposed or self.names[0] == UNNAMED_FIRST_COLUMN
        if id is None or self.find(id) or not has_row_names:
            return self
        return dataclasses.replace(self, cells=self.cells.rename(columns={self.names[0]: id}))

    def find(self, name: str | None) -> str | None:
        """Find the column of this name, or else the only one that differs in case or a first #."""
        name = tidy(name or "")
        if name in self.cells.columns:
            return name
        similar_names = self._names_by_folded_heading.get(fold_heading(name), [])
        return similar_names[0] if len(similar_names) == 1 else None

    def split_patterns(self, patterns: Names | None) -> list[str]:
        """Split lists of names or globs at their commas, unless a column's name has the commas."""
        single_patterns = []
        for pattern in as_list(patterns):
            if "," not in pattern or self.find(pattern):
                single_patterns.append(pattern)
            else:
                single_patterns += [part for part in pattern.split(",") if part.strip()]
        return single_patterns

    def _match(self, pattern: str) -> list[str]:
        """List the column that has this name, or else those that match it as a glob."""
        if column := self.find(pattern):
            return [column]
        glob = fold(pattern)
        return [name for name in self.names if fnmatch.fnmatchcase(fold(name), glob)]

    def matching(self, *options: Names | None) -> list[str]:
        """List the columns that these names or globs stand for, if any."""
        patterns = (pattern for names in options for pattern in self.split_patterns(names))
        return [name for pattern in patterns for name in self._match(pattern)]

    def select(self, patterns: Names | None, option: str) -> list[str]:
        """List the columns that these names or globs stand for. An error names the ``option``."""
        selected = []
        for pattern in self.split_patterns(patterns):
            matches = self._match(pattern)
            if not matches:
                raise ValueError(
                    f"{self.path} has no column {pattern!r}, named in {option}. Its columns are "
                    f"{listed(self.names, MAX_COLUMNS_LISTED)}. If those are samples, use "
                    "--transpose."
                )
            selected += matches
        return list(dict.fromkeys(selected))

    def texts(self, name: str) -> pd.Series:
        """Give the tidy text of every cell of a column."""
        codes, distinct_values = self.cells[name].factorize()
        distinct_texts = [tidy(level_name(value)) for value in distinct_values.tolist()]
        distinct_texts.append("")  # for the code −1, which a missing cell has
        texts = np.array(distinct_texts, dtype=object)[codes]
        return pd.Series(texts, index=self.cells.index, dtype=object)

    def row_ids(self, id: str) -> pd.Index:
        """Give the text of the id column, as an index."""
        name = self.select(id, "--id")[0]
        return pd.Index(self.texts(name).tolist(), name=name)

    def error(self, column: str, row: object, problem: str) -> ValueError:
        """Make an error that says where in the file the problem is."""
        return ValueError(f"{self.path}, row {row}, column {column!r}: {problem}")


def number_rows(frame: pd.DataFrame, names: Iterable[object] | None = None) -> pd.DataFrame:
    """Count a frame's rows from 1, and tidy its column names or replace them by ``names``."""
    tidy_names = [tidy(str(name)) for name in (frame.columns if names is None else names)]
    return frame.set_axis(tidy_names, axis=1).set_axis(np.arange(1, len(frame) + 1))


def table_of_names(path: str, names: Iterable[str]) -> Table:
    """Make a table to select these names from, before or without their cells."""
    one_row = pd.DataFrame(0, index=[0], columns=list(names))
    return Table(path, number_rows(one_row))
