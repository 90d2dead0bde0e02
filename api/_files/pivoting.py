"""This module turns a *long* table, with a row for each id and target, into a column per target."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd

from ..inference.checks import counted, listed
from .table import Table

HOW_TO_PIVOT = (
    "If it is a long table, with a row for each id and target, give --pivot NAMES,VALUES with the "
    "columns of the targets' names and of their values."
)
# A column is taken to name the targets of a long table only if it has this many names.
_MIN_TARGETS_OF_LONG_TABLE = 3


def refuse_long_table(table: Table, id: str) -> None:
    """Refuse a table of targets that has just an id, a name and a value in each row."""
    ids = table.row_ids(id)
    others = [name for name in table.names if name != ids.name]
    if len(others) != 2 or not ids.has_duplicates:
        return
    for names, values in (others, others[::-1]):
        texts = table.texts(names)
        is_words = pd.to_numeric(texts, errors="coerce").isna().all()
        is_key = pd.MultiIndex.from_arrays([ids, texts]).is_unique
        if is_words and is_key and texts.nunique() >= _MIN_TARGETS_OF_LONG_TABLE:
            raise ValueError(
                f"{table.path} looks like a long table, with a row for each {ids.name!r} and "
                f"{names!r}. To make each {names!r} a target, give --pivot {names},{values}. If "
                "its rows are repeated visits, name the --targets."
            )


def _with_absent_filled(
    wide: pd.DataFrame, table: Table, values: str, absent: str | None
) -> tuple[pd.DataFrame, list[str]]:
    """Fill the cells that have no row. A table that never says 0 may have left its zeros out."""
    n_absent = int(wide.isna().to_numpy().sum())
    if not n_absent:
        return wide, []
    numbers = pd.to_numeric(table.texts(values), errors="coerce").dropna()
    if absent is None and len(numbers) and (numbers > 0).all():
        raise ValueError(
            f"{table.path} lacks {counted(n_absent, 'row')}, and has no {values!r} of 0. Say what "
            "an absent row means, with --absent zero or --absent missing."
        )
    absent = absent or "missing"
    notice = f"{table.path} lacks {counted(n_absent, 'row')}, whose values are taken as {absent}."
    return wide.fillna("0" if absent == "zero" else ""), [notice]


def pivoted(
    table: Table,
    id: str | None,
    columns: Sequence[str],
    absent: str | None,
    ignored: Sequence[str],
    other_ids: Sequence[str],
) -> Table:
    """Give each name in the first of ``columns`` a column of the second's values, as a target.

    Any other column must have one value for each id, unless it is ``ignored``. If absent rows are
    zeros, then so are all the targets of any ``other_ids``, which another file has.
    """
    selected = table.select(columns, "--pivot")
    if id is None or len(selected) != 2:
        raise ValueError("--pivot takes two columns, NAMES,VALUES, and needs --id.")
    names, values = selected
    ids = table.row_ids(id)
    targets = table.texts(names)
    keys = pd.MultiIndex.from_arrays([ids, targets])
    is_unusable = keys.duplicated() | (ids == "") | (targets == "")
    if is_unusable.any():
        row = is_unusable.idxmax()
        problem = f"its {ids.name!r} and {names!r} are empty, or are those of an earlier row."
        raise table.error(names, row, problem)

    others = table.cells.drop(columns=selected)
    n_values = others.groupby(ids.to_numpy(), sort=False).nunique().max()
    if varying := [name for name in others if n_values[name] > 1 and name not in ignored]:
        raise ValueError(
            f"{table.path}: {listed(varying)} differs between the rows of one {ids.name!r}, so it "
            "cannot be pivoted. Name it in --ignore."
        )
    first_rows = others[~ids.duplicated()]
    wide = table.texts(values).set_axis(keys).unstack().loc[ids.unique(), targets.unique()]
    if absent == "zero":
        added = pd.Index(other_ids).difference(ids, sort=False)
        numbers = table.cells.index.max() + 1 + np.arange(len(added))
        first_rows = pd.concat([first_rows, pd.DataFrame({ids.name: added}, numbers, dtype=object)])
        wide = wide.reindex(wide.index.append(added))
    wide, notices = _with_absent_filled(wide, table, values, absent)
    cells = pd.concat([first_rows, wide.set_axis(first_rows.index).astype(object)], axis=1)
    table = dataclasses.replace(table, cells=cells, default_targets=tuple(wide.columns))
    return table.with_notices(notices)
