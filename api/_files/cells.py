"""What each cell of a table is: missing, a number, or a word. All columns are read at once."""

import dataclasses
from collections.abc import Iterable, Mapping
from numbers import Number
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..inference.checks import listed
from ..inference.posterior.fit import Schema
from .table import Table, fold

MISSING = r"|na|n/a|n\.a\.|#n/a|<na>|nan|null|\?|\."
_DASHES = "[-–—]+"  # missing too, except beside a plus
_CURRENCY = "[$€£¥₹₩]"
UNIT = f"%|{_CURRENCY}"
BRACKETED = rf"({_CURRENCY} ?)?\( ?([^-+()]*?) ?\)( ?(?:{UNIT}))?"  # a negative, in accounts
_PLAIN = r"-?(0\.\d+|\d+\.(\d\d?|\d{4,}))(e[-+]?\d+)?"  # this point cannot mark thousands


def read_numbers(texts: pd.Series, decimal: str) -> np.ndarray:
    """Folded texts as numbers, or NaN. Thousands marks and currencies go, and 5% is 0.05."""
    texts = texts.str.replace(f"^{BRACKETED}$", r"-\1\2\3", regex=True)
    thousands, mark = "[ '’.]" if decimal == "," else "[ '’,]", f"[{decimal}]"
    digits = rf"(?:(?:\d+|[1-9]\d{{0,2}}(?:{thousands}\d{{3}})+)(?:{mark}\d*)?|{mark}\d+)"
    prefix = rf"(?:[-+]?(?:{_CURRENCY} ?)?|{_CURRENCY} ?[-+])"
    is_number = texts.str.fullmatch(rf"{prefix}{digits}(?:e[-+]?\d+)?(?: ?(?:{UNIT}))?")
    found, values = texts[is_number], np.full(len(texts), np.nan)
    plain = found.str.replace(f"[^-0-9e{decimal}]", "", regex=True).str.replace(decimal, ".")
    numbers = plain.astype("float64[pyarrow]").to_numpy(float)
    values[is_number] = numbers / np.where(found.str.endswith("%"), 100, 1)
    values[texts.isin(["inf", "+inf", "-inf", "infinity", "+infinity", "-infinity"])] = np.inf
    return values


def _texts(values: Iterable[object]) -> pd.Series:
    """What is not text matches no pattern."""
    return pd.Series([v if isinstance(v, str) else "e" for v in values], dtype="string[pyarrow]")


def _folded(values: Iterable[object]) -> pd.Series:
    return _texts(fold(v).replace("−", "-") if isinstance(v, str) else v for v in values)


@dataclasses.dataclass(frozen=True)
class Cells:
    """Frames with the rows and columns of the table."""

    table: Table
    schema: Schema  # with the decimal marks decided
    with_units: pd.Index  # the columns that hold a percent or currency sign, or brackets
    numbers: pd.DataFrame  # NaN for a word or a missing value
    is_missing: pd.DataFrame
    is_suspect: pd.DataFrame  # whether nothing tells the decimal mark from thousands
    notices: tuple[str, ...] = ()

    def take(self, rows: pd.Index) -> "Cells":
        table = dataclasses.replace(self.table, cells=self.table.cells.loc[rows])
        frames = (frame.loc[rows] for frame in (self.numbers, self.is_missing, self.is_suspect))
        numbers, is_missing, is_suspect = frames
        return dataclasses.replace(
            self, table=table, numbers=numbers, is_missing=is_missing, is_suspect=is_suspect
        )

    def renamed(self, found: Mapping[str, str]) -> "Cells":
        """Only the columns that are the values of ``found``, named by its keys."""
        cells, *frames = (
            frame[list(found.values())].set_axis(list(found), axis=1)
            for frame in (self.table.cells, self.numbers, self.is_missing, self.is_suspect)
        )
        others = tuple(name for name, own in found.items() if own in self.schema.other_decimal)
        schema = self.schema._replace(other_decimal=others)
        return Cells(dataclasses.replace(self.table, cells=cells), schema, pd.Index([]), *frames)


class _Distinct(NamedTuple):
    """The distinct cells of the columns that have no numeric type, and where each stands."""

    codes: np.ndarray  # (rows, such columns)
    texts: pd.Series  # folded
    by_point: np.ndarray  # the number that each cell is under that decimal mark, or NaN
    by_comma: np.ndarray

    @classmethod
    def of(cls, cells: np.ndarray) -> "_Distinct":
        """Plain decimals, which fill most large files, are converted at once and count as one."""
        written = _texts(cells.ravel())
        is_plain = written.str.fullmatch(_PLAIN).to_numpy(bool).reshape(cells.shape)
        codes = np.full(cells.shape, -2)
        codes[~is_plain], values = pd.factorize(cells[~is_plain])
        values = np.append(values, ["0.5", ""])  # for the codes −2 and −1
        texts = _folded(values)
        is_typed = [isinstance(value, Number) for value in values]  # as in a workbook
        by_point, by_comma = (
            np.where(is_typed, values, read_numbers(texts, mark)).astype(float)[codes]
            for mark in ".,"
        )
        by_point[is_plain] = written[is_plain.ravel()].astype("float64[pyarrow]")
        return cls(codes, texts, by_point, by_comma)

    def matches(self, pattern: str) -> np.ndarray:
        return self.texts.str.fullmatch(f"(?:{pattern})").to_numpy(bool)[self.codes]


def _decide_marks(
    distinct: _Distinct, names: pd.Index, table: Table, schema: Schema, usual: Schema
) -> tuple[Schema, np.ndarray | bool]:
    """A column has the mark that reads more of its cells, or else the one that the table has.

    What the table leaves open is as in the ``usual`` schema. Also returns the cells that nothing
    decides.
    """
    by_point, by_comma = distinct.by_point, distinct.by_comma
    comma_lead = np.isnan(by_point).sum(0) - np.isnan(by_comma).sum(0)
    comma_lead[names == table.find(schema.id or "")] = 0
    if comma_lead.any():
        sign, mark = (1, ",") if comma_lead.sum() > 0 else (-1, ".")
        is_other = sign * comma_lead < 0
        is_other |= (comma_lead == 0) & names.isin(usual.other_decimal) & (usual.decimal == mark)
        return schema._replace(decimal=mark, other_decimal=tuple(names[is_other])), False
    differs = np.nan_to_num(by_point) != np.nan_to_num(by_comma)
    has_comma = distinct.matches(".*,.*")
    is_point = table.delimiter == "," and (differs & ~has_comma).any()  # as in 1.250,2.125
    if usual.decimal == "." or (usual.decimal and not is_point):
        return schema._replace(decimal=usual.decimal, other_decimal=usual.other_decimal), False
    if not differs.any():
        return schema, False
    return schema._replace(decimal="."), differs & (has_comma | (table.delimiter == ";"))


def _with_ordinary_minus_nine(values: np.ndarray, names: pd.Index) -> tuple[str, ...]:
    """The columns whose other values reach −9, unless it is far commoner than those near it."""
    found = []
    for j in np.flatnonzero(((values <= -8) & (values != -9)).any(0)):
        near, counts = np.unique(values[np.abs(values[:, j] + 9) <= 3, j], return_counts=True)
        if counts[near == -9].sum() <= 1 + 2 * counts[near != -9].max(initial=1):
            found.append(names[j])
    return tuple(found)


def read_cells(table: Table, schema: Schema, usual: Schema | None = None) -> Cells:
    """Apply the schema, and decide from the table what it leaves open."""
    frame = table.cells
    is_text = np.array([dtype.kind not in "biuf" for dtype in frame.dtypes])
    names, distinct = frame.columns[is_text], _Distinct.of(frame.loc[:, is_text].to_numpy(object))
    codes, texts, by_point, by_comma = distinct
    is_suspect = np.zeros(frame.shape, bool)
    if schema.decimal is None:
        usual = usual or Schema()
        schema, is_suspect[:, is_text] = _decide_marks(distinct, names, table, schema, usual)

    values = np.empty(frame.shape)
    has_comma = names.isin(schema.other_decimal) != (schema.decimal == ",")
    values[:, is_text] = np.where(has_comma, by_comma, by_point)
    values[:, ~is_text] = frame.loc[:, ~is_text].to_numpy(float, na_value=np.nan)
    for name in frame.columns.intersection(list(table.stored)):
        values[:, frame.columns.get_loc(name)] = table.stored[name][frame.index]

    is_missing, added = np.isnan(values), _folded(schema.na_values)
    has_plus = (distinct.matches(r".*\+.*") & is_missing[:, is_text]).any(0)
    is_spelled = distinct.matches(MISSING) | texts.isin(added).to_numpy(bool)[codes]
    is_missing[:, is_text] = is_spelled | (distinct.matches(_DASHES) & ~has_plus)
    is_missing |= np.isin(values, read_numbers(added, "."))
    if schema.with_minus_nine is None:
        known = np.where(is_missing, np.nan, values)
        schema = schema._replace(with_minus_nine=_with_ordinary_minus_nine(known, frame.columns))
    notices = []
    if table.is_plink and "-9" not in schema.not_na:
        ordinary = [table.find(name) for name in schema.with_minus_nine or ()]
        if (is_code := (values == -9) & ~is_missing & ~frame.columns.isin(ordinary)).any():
            is_missing |= is_code
            notices.append(
                f"{table.path}: read -9 as missing, as PLINK does, in {is_code.sum():,} cell(s) of "
                f"{listed(frame.columns[is_code.any(0)], 20)}. Use --not-na=-9 if it is a value."
            )
    return Cells(
        table=table,
        schema=schema,
        with_units=names[distinct.matches(f".*(?:{UNIT}).*|{BRACKETED}").any(0)],
        numbers=pd.DataFrame(np.where(is_missing, np.nan, values), frame.index, frame.columns),
        is_missing=pd.DataFrame(is_missing, frame.index, frame.columns),
        is_suspect=pd.DataFrame(is_suspect, frame.index, frame.columns),
        notices=(*table.notices, *notices),
    )
