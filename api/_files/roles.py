"""Deciding, from a training file, which rows are data and what each column is."""

import re

import numpy as np
import pandas as pd

from ..inference.checks import listed, warn
from . import columns
from .cells import Cells
from .table import UNNAMED_FIRST, Table, fold

MOST_LEVELS = 1000
_ID_NAME = re.compile(r"(.*[\W_])?(id|ids|identifier)|id_[12]")
_INDEX_NAME = re.compile(rf"{UNNAMED_FIRST}|unnamed: 0(\.\d+)*|\.\.\.1|level_0|__index_level_\d+__")
_PEDIGREE = "FID", "IID", "SID", "PAT", "MAT"
_NUMBERING_NAME = re.compile(
    r"(.*[\W_])?(index|idx|row|no\.?|nr|number|sample|subject|patient)|#|(unnamed: |\.\.\.)[\d.]+"
)
_SUMMARY = re.compile(
    r"((grand |sub)?totals?|sum|average|avg|mean|median"
    r"|s\.?d|st(d|andard)?\.? ?dev(iation)?|std)[.:]?"
)
_BESIDE_SUMMARY = re.compile(
    r"(n|count|s\.?e\.?m?|cv|var(iance)?|min(imum)?|max(imum)?|range)[.:]?"
)
_MISSING_CODES = [-99999, -9999, -999, -99, -9, 999, 9999, 99999]


def _summary_rows(cells: pd.DataFrame) -> dict[int, str]:
    """The rows at either end whose first text is a word like Mean, which no other row has there."""
    found: dict[int, str] = {}
    for rows in (cells.index, cells.index[::-1]):
        run = {}
        for row in rows[: len(rows) // 2]:
            name, label = next((n, fold(str(c))) for n, c in cells.loc[row].items() if c != "")
            is_word = _SUMMARY.fullmatch(label) or _BESIDE_SUMMARY.fullmatch(label)
            if not is_word or (cells[name] == cells.at[row, name]).sum() > 1:
                break
            run[row] = str(cells.at[row, name])
        found |= run if any(_SUMMARY.fullmatch(fold(label)) for label in run.values()) else {}
    return dict(sorted(found.items()))


def data_rows(cells: Cells, summary_rows: str | None, notices: list[str]) -> Cells:
    """Without the rows that hold nothing, and those that sum the others up."""
    path, rows = cells.table.path, cells.numbers.index
    notices += cells.notices
    if (is_blank := cells.is_missing.to_numpy().all(1)).any():
        notices.append(
            f"{path}: skipped {is_blank.sum()} row(s) with no value: "
            f"{listed(rows[is_blank].tolist())}."
        )
        cells = cells.take(rows[~is_blank])
    if summary_rows == "keep" or not (found := _summary_rows(cells.table.cells)):
        return cells
    named, labels = listed(found, 20), listed(found.values(), 20)
    if summary_rows is None:
        raise ValueError(
            f"{path}, row {named} looks like a totals row or other summary ({labels}). Use "
            "--summary-rows skip to leave such rows out, or --summary-rows keep if they are data."
        )
    notices.append(f"{path}: skipped {len(found)} summary row(s): {named} ({labels}).")
    return cells.take(cells.numbers.index.drop(list(found)))


def read_columns(
    cells: Cells,
    names: list[str],
    as_text: list[str],
    as_numbers: list[str],
    remedy: str,
    notices: list[str],
) -> pd.DataFrame:
    """Each column as floats, or as categories if it is declared so or is mostly words."""
    has_words = (cells.numbers[names].isna() & ~cells.is_missing[names]).to_numpy().any(0)
    declared = cells.table.cells.select_dtypes("category").columns
    wordy = [
        name for name in np.array(names, object)[has_words] if columns.is_mostly_words(cells, name)
    ]
    text = {*as_text, *declared, *wordy, *cells.table.unusable} - set(as_numbers)
    numeric = [name for name in names if name not in text]
    frame = columns.numbers(cells, numeric, remedy)
    notices += columns.unit_notices(cells, numeric)
    by_name = {name: columns.categories(cells, name, notices) for name in names if name in text}
    for name in set(by_name) - set(as_text):
        columns.refuse_unusable(cells, name, by_name[name])
    return pd.concat([frame, *(v.rename(n) for n, v in by_name.items())], axis=1)[names]


def identifiers(table: Table) -> list[str]:
    """Whatever they hold: an index that was saved with the table, and PLINK's pedigree."""
    pedigree = set(map(table.find, _PEDIGREE)) if table.is_plink else set()
    return [name for name in table.names if name in pedigree or _INDEX_NAME.fullmatch(fold(name))]


def _is_named_id(name: str) -> bool:
    return bool(_ID_NAME.fullmatch(fold(name)) or re.search("[a-z]I[dD]$", name))


def _text_is_id(name: str, values: pd.Series) -> bool:
    n_distinct, count = values.nunique(), values.count()
    return n_distinct == count > 2 or n_distinct > (
        20 if _is_named_id(name) else max(20, count / 2)
    )


def _numeric_ids(numeric: pd.DataFrame) -> list[str]:
    """Whole numbers that count the rows, or are named like an id."""
    values = numeric.to_numpy()
    counts, steps = (~np.isnan(values)).sum(0), np.diff(np.sort(values, axis=0), axis=0)
    n_distinct = 1 + (steps > 0).sum(0)
    is_counter = (counts >= 10) & np.isin(values[0], (0, 1)) & (np.diff(values, axis=0) == 1).all(0)
    is_whole = ~(np.nan_to_num(values) % 1).any(0) & (n_distinct > 2)
    return [
        name
        for j, name in zip(np.flatnonzero(is_whole), numeric.columns[is_whole], strict=True)
        if is_counter[j]
        or _is_named_id(name)
        or (n_distinct[j] == counts[j] and _NUMBERING_NAME.fullmatch(fold(name)))
    ]


def warn_of_codes(frame: pd.DataFrame, notices: list[str]) -> None:
    """A value such as −999, far from the rest or alone in its sign, stands for a missing value."""
    values = frame.select_dtypes("number")
    for name in values.columns[np.isin(values, _MISSING_CODES).any(0)]:
        is_code = values[name].isin(_MISSING_CODES)
        rest = values[name][~is_code].dropna()
        for code, count in values[name][is_code].value_counts().items():
            if code < 0 <= rest.min() or (rest - code).abs().min() > rest.max() - rest.min():
                notices.append(
                    f"Column {name!r} has {count} value(s) of {code:g}, far from the rest. "
                    f"Use --na-values={code:g} if that means missing."
                )
                warn(notices[-1])


def features(
    cells: Cells, names: list[str], categorical: list[str], kept: list[str], notices: list[str]
) -> pd.DataFrame:
    frame = read_columns(
        cells,
        names,
        categorical,
        [],
        " If it is a category, name the column in --categorical.",
        notices,
    )
    numeric = frame.select_dtypes("number")
    counts, values = frame.count(), numeric.to_numpy()
    highest = np.fmax.reduce(values, initial=-np.inf)
    lowest = np.fmin.reduce(values, initial=np.inf)
    text = frame.columns.difference(numeric.columns, sort=False)
    exempt = {*categorical, *kept, *cells.table.cells.select_dtypes("category").columns}
    suspects = {
        *identifiers(cells.table),
        *_numeric_ids(numeric),
        *(n for n in text if _text_is_id(n, frame[n])),
    }
    ids = [name for name in names if name in suspects and name not in exempt]
    empty = frame.columns[counts == 0].tolist()
    notices += [f"Left out column {name!r}, which is empty." for name in empty]
    notices += [
        f"Left out column {name!r}, which looks like an identifier. Name it in --id to "
        "carry it through, or in --keep or --categorical to use it as a feature."
        for name in ids
    ]
    frame = frame.drop(columns=[*empty, *ids])
    if frame.columns.empty:
        raise ValueError(f"{cells.table.path} has no column left to use as a feature.")
    n_levels = frame[frame.columns.intersection(text)].nunique()
    for name in n_levels.index[n_levels > MOST_LEVELS]:
        raise ValueError(
            f"{cells.table.path}: column {name!r} has over {MOST_LEVELS} categories; ignore it."
        )
    constant = [*numeric.columns[highest == lowest], *n_levels.index[n_levels == 1]]
    if with_missing := [name for name in constant if counts[name] < len(frame)]:
        notices.append(
            f"Column {listed(with_missing, 20)} has one value and empty cells, so it is "
            "constant and says nothing. If an empty cell means 0 or no, write that in."
        )
    warn_of_codes(frame, notices)
    return frame
