"""This module joins the tables of a training set by their ids.

One table can have several rows for an id, such as a subject's visits. The other tables' rows are
then repeated to match.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..inference.checks import counted, listed
from .cells import Cells
from .pivoting import HOW_TO_PIVOT


class Part(NamedTuple):
    """These are the rows of one table that are used, and where they go in the joined table."""

    cells: Cells
    positions: np.ndarray  # among those rows, of each joined row

    def read[T: (pd.Series, pd.DataFrame)](self, read_cells: Callable[[Cells], T]) -> T:
        """Read something from each of the table's rows, and give it for each joined row."""
        return read_cells(self.cells).iloc[self.positions].reset_index(drop=True)

    @property
    def rows(self) -> pd.Index:
        """Give each joined row's number in this file."""
        return self.cells.rows[self.positions]


def _in_plain_digits(ids: pd.Index) -> pd.Index:
    """Write ids such as 12.0 and １２ as 12, unless that would make two different ids equal."""
    plain = ids.astype(str).str.normalize("NFKC").str.replace(r"^(\d+)\.0+$", r"\1", regex=True)
    return plain if plain.nunique() == ids.nunique() else ids


def _checked_ids(tables: Sequence[Cells], id: str) -> list[pd.Index]:
    """Give each table's ids. Refuse one that is empty, and repeats in more than one table."""
    all_ids = [_in_plain_digits(cells.table.row_ids(id)) for cells in tables]
    has_repeats = False
    for cells, ids in zip(tables, all_ids, strict=True):
        is_unusable = (ids == "") | (ids.duplicated() & has_repeats)
        if is_unusable.any():
            problem = (
                f"the id {ids[is_unusable][0]!r} is empty or repeated, so the files cannot be "
                f"joined. Only one file can have several rows for an id. {HOW_TO_PIVOT}"
            )
            raise cells.table.error(str(ids.name), cells.rows[is_unusable][0], problem)
        has_repeats |= ids.has_duplicates
    return all_ids


def join_tables(tables: Sequence[Cells], id: str | None, notices: list[str]) -> list[Part]:
    """Keep the ids that all the tables have, in the order of the first or of one that repeats."""
    if len(tables) == 1:
        return [Part(tables[0], np.arange(len(tables[0].rows)))]
    assert id is not None
    all_ids = _checked_ids(tables, id)
    leading = next((ids for ids in all_ids if ids.has_duplicates), all_ids[0])
    joined = leading[np.logical_and.reduce([leading.isin(ids) for ids in all_ids])]
    if joined.empty:
        paths = " and ".join(cells.table.path for cells in tables)
        raise ValueError(f"{paths} have no {id!r} in common.")

    parts = []
    for cells, ids in zip(tables, all_ids, strict=True):
        is_used = ids.isin(joined)
        if not is_used.all():
            notices.append(
                f"Left out {counted((~is_used).sum(), 'row')} of {cells.table.path} "
                f"whose id the other file lacks: {listed(ids[~is_used])}."
            )
        positions = np.arange(len(joined)) if ids is leading else ids[is_used].get_indexer(joined)
        parts.append(Part(cells.take_rows(cells.rows[is_used]), positions))
    return parts
