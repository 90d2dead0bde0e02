"""This module decides whether each cell of a table is missing, a number or a word.

A *word* is any cell that is neither of the first two. A *text column* is one that the file's format
gives no numeric type, as is every column of a CSV file. All columns are read at once, because a
table can have very many. The patterns here match folded text.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from numbers import Number
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..inference.checks import counted, listed
from ..inference.posterior.schema import Schema
from .table import MAX_NAMES_LISTED, Table, fold

# These are NumPy's kinds of Booleans, integers and floats.
NUMERIC_KINDS = "biuf"

# These are the usual spellings of a missing value. The first is the empty cell.
MISSING_PATTERN = r"|na|n/a|n\.a\.|#n/a|<na>|nan|null|\?|\."
# Dashes are missing too, except in a column that also has a plus.
_DASHES_PATTERN = "[-–—]+"
_CURRENCY_PATTERN = "[$€£¥₹₩]"
UNIT_PATTERN = f"%|{_CURRENCY_PATTERN}"
# Accounts write a negative number in brackets. The groups are a currency, the number and a unit.
BRACKETED_PATTERN = rf"({_CURRENCY_PATTERN} ?)?\( ?([^-+()]*?) ?\)( ?(?:{UNIT_PATTERN}))?"
# A plain decimal has a point that cannot mark thousands: it follows 0, or not three digits follow.
_PLAIN_DECIMAL_PATTERN = r"-?(0\.\d+|\d+\.(\d\d?|\d{4,}))(e[-+]?\d+)?"
_INFINITIES = ("inf", "+inf", "-inf", "infinity", "+infinity", "-infinity")

# This text matches no pattern, so it stands for a cell that is not text.
_NOT_TEXT = "e"
# This text stands for every plain decimal.
_ANY_PLAIN_DECIMAL = "0.5"

# PLINK writes this for a missing value.
_PLINK_MISSING = -9
# It can be an ordinary value only in a column with another value as low as this.
_MAX_MINIMUM_TO_REACH_MINUS_NINE = -8
# Its count is compared with the counts of the values within this distance of it.
_MAX_DISTANCE_OF_NEIGHBOURS = 3
# It is ordinary if its count is at most 1 more than this many times that of any such neighbour.
_MAX_COUNT_RATIO_TO_NEIGHBOURS = 2


def _number_pattern(decimal_mark: str) -> str:
    """Give the pattern of a number with this decimal mark, and any thousands marks and unit."""
    thousands_mark = "[ '’.]" if decimal_mark == "," else "[ '’,]"
    whole_part = rf"(?:\d+|[1-9]\d{{0,2}}(?:{thousands_mark}\d{{3}})+)"
    digits = rf"(?:{whole_part}(?:[{decimal_mark}]\d*)?|[{decimal_mark}]\d+)"
    sign_and_currency = rf"(?:[-+]?(?:{_CURRENCY_PATTERN} ?)?|{_CURRENCY_PATTERN} ?[-+])"
    exponent = r"(?:e[-+]?\d+)?"
    unit = f"(?: ?(?:{UNIT_PATTERN}))?"
    return sign_and_currency + digits + exponent + unit


def parse_numbers(texts: pd.Series, decimal_mark: str) -> np.ndarray:
    """Give the number that each folded text is, or NaN.

    Thousands marks and currencies are dropped, 5% is 0.05, and (5) is −5.
    """
    texts = texts.str.replace(f"^{BRACKETED_PATTERN}$", r"-\1\2\3", regex=True)
    is_number = texts.str.fullmatch(_number_pattern(decimal_mark))
    number_texts = texts[is_number]
    bare_texts = number_texts.str.replace(f"[^-0-9e{decimal_mark}]", "", regex=True)
    numbers = bare_texts.str.replace(decimal_mark, ".").astype("float64[pyarrow]").to_numpy(float)

    values = np.full(len(texts), np.nan)
    values[is_number] = numbers / np.where(number_texts.str.endswith("%"), 100, 1)
    values[texts.isin(_INFINITIES)] = np.inf
    return values


def _as_texts(values: Iterable[object]) -> pd.Series:
    """Hold the values as Arrow strings, which are matched quickly."""
    texts = [value if isinstance(value, str) else _NOT_TEXT for value in values]
    return pd.Series(texts, dtype="string[pyarrow]")


def _as_folded_texts(values: Iterable[object]) -> pd.Series:
    """Hold the values as folded Arrow strings, with a hyphen for each minus sign."""
    return _as_texts(
        fold(value).replace("−", "-") if isinstance(value, str) else value for value in values
    )


@dataclasses.dataclass(frozen=True)
class Cells:
    """This says what each cell of a table is. Its frames have the table's rows and columns."""

    table: Table
    schema: Schema  # with the decimal marks decided
    columns_with_units: pd.Index  # those that hold a percent sign, a currency or brackets
    numbers: pd.DataFrame  # NaN for a word or a missing value
    is_missing: pd.DataFrame
    is_ambiguous: pd.DataFrame  # whether nothing tells its decimal mark from a thousands mark
    notices: tuple[str, ...] = ()

    @property
    def rows(self) -> pd.Index:
        """Give the row numbers that a user sees in the file."""
        return self.numbers.index

    def is_word(self, columns: str | list[str]) -> pd.Series | pd.DataFrame:
        """Mark the words in one column, or in a list of columns."""
        return self.numbers[columns].isna() & ~self.is_missing[columns]

    def no_columns(self) -> pd.DataFrame:
        """Give a frame with these rows and no columns."""
        return self.numbers[[]]

    def take_rows(self, rows: pd.Index) -> "Cells":
        """Keep only the rows with these numbers."""
        return dataclasses.replace(
            self,
            table=dataclasses.replace(self.table, cells=self.table.cells.loc[rows]),
            numbers=self.numbers.loc[rows],
            is_missing=self.is_missing.loc[rows],
            is_ambiguous=self.is_ambiguous.loc[rows],
        )

    def take_columns(self, column_by_new_name: Mapping[str, str]) -> "Cells":
        """Keep only these columns, under their new names."""

        def take(frame: pd.DataFrame) -> pd.DataFrame:
            columns = frame[list(column_by_new_name.values())]
            return columns.set_axis(list(column_by_new_name), axis=1)

        other_decimal = tuple(
            new_name
            for new_name, column in column_by_new_name.items()
            if column in self.schema.other_decimal
        )
        return Cells(
            table=dataclasses.replace(self.table, cells=take(self.table.cells)),
            schema=self.schema._replace(other_decimal=other_decimal),
            columns_with_units=pd.Index([]),
            numbers=take(self.numbers),
            is_missing=take(self.is_missing),
            is_ambiguous=take(self.is_ambiguous),
        )


class _TextColumns(NamedTuple):
    """This holds the cells of the text columns, so that each distinct text is examined once.

    The arrays are (rows, text columns).
    """

    names: pd.Index
    distinct_texts: pd.Series  # folded
    codes: np.ndarray  # the position of each cell among the distinct texts
    numbers_by_point: np.ndarray  # what each cell is if the decimal mark is a point, or else NaN
    numbers_by_comma: np.ndarray

    def matches(self, pattern: str) -> np.ndarray:
        """Mark the cells whose whole text matches the pattern."""
        return self.distinct_texts.str.fullmatch(f"(?:{pattern})").to_numpy(bool)[self.codes]

    def is_among(self, texts: pd.Series) -> np.ndarray:
        """Mark the cells that have one of these folded texts."""
        return self.distinct_texts.isin(texts).to_numpy(bool)[self.codes]


def _parse_text_columns(frame: pd.DataFrame) -> _TextColumns:
    """Read every cell as a number under each decimal mark.

    Plain decimals fill most large files, so they are converted at once and count as one text.
    """
    cells = frame.to_numpy(object)
    written = _as_texts(cells.ravel())
    is_plain = written.str.fullmatch(_PLAIN_DECIMAL_PATTERN).to_numpy(bool).reshape(cells.shape)

    # Plain decimals get the code −2, and ``factorize`` gives a null the code −1.
    codes = np.full(cells.shape, -2)
    codes[~is_plain], distinct_values = pd.factorize(cells[~is_plain])
    distinct_values = np.append(distinct_values, [_ANY_PLAIN_DECIMAL, ""])
    distinct_texts = _as_folded_texts(distinct_values)
    # A workbook's column can mix text with cells that are numbers already.
    is_number = [isinstance(value, Number) for value in distinct_values]

    def numbers_by(decimal_mark: str) -> np.ndarray:
        parsed = parse_numbers(distinct_texts, decimal_mark)
        return np.where(is_number, distinct_values, parsed).astype(float)[codes]

    numbers_by_point = numbers_by(".")
    numbers_by_point[is_plain] = written[is_plain.ravel()].astype("float64[pyarrow]")
    return _TextColumns(frame.columns, distinct_texts, codes, numbers_by_point, numbers_by(","))


def _marks_that_read_more(
    text: _TextColumns, table: Table, schema: Schema, training_schema: Schema
) -> Schema | None:
    """Give each column the decimal mark that reads more of its cells, or else the table's mark.

    Return None if both marks read equally many cells in every column.
    """
    n_unread_by_point = np.isnan(text.numbers_by_point).sum(axis=0)
    n_unread_by_comma = np.isnan(text.numbers_by_comma).sum(axis=0)
    lead_of_comma = n_unread_by_point - n_unread_by_comma
    lead_of_comma[text.names == table.find(schema.id)] = 0
    if not lead_of_comma.any():
        return None

    if lead_of_comma.sum() > 0:
        table_mark = ","
        has_other_mark = lead_of_comma < 0
    else:
        table_mark = "."
        has_other_mark = lead_of_comma > 0
    if training_schema.decimal == table_mark:
        # A column that was an exception in training stays one, unless its cells say otherwise.
        has_other_mark |= (lead_of_comma == 0) & text.names.isin(training_schema.other_decimal)
    return schema._replace(decimal=table_mark, other_decimal=tuple(text.names[has_other_mark]))


def _decide_decimal_marks(
    text: _TextColumns, table: Table, schema: Schema, training_schema: Schema
) -> tuple[Schema, np.ndarray]:
    """Decide the decimal marks from the cells, or else as in the training file.

    Return the schema with the marks, and a mask of the cells that nothing decides.
    """
    none_ambiguous = np.zeros(text.codes.shape, dtype=bool)
    decided = _marks_that_read_more(text, table, schema, training_schema)
    if decided is not None:
        return decided, none_ambiguous

    depends_on_mark = np.nan_to_num(text.numbers_by_point) != np.nan_to_num(text.numbers_by_comma)
    has_comma = text.matches(".*,.*")
    # Between commas, as in 1.250,2.125, a point is a decimal mark.
    shows_point = table.delimiter == "," and (depends_on_mark & ~has_comma).any()
    if training_schema.decimal == "." or (training_schema.decimal and not shows_point):
        as_in_training = schema._replace(
            decimal=training_schema.decimal, other_decimal=training_schema.other_decimal
        )
        return as_in_training, none_ambiguous
    if not depends_on_mark.any():
        return schema, none_ambiguous
    # Semicolons are the delimiter where the decimal mark is a comma, so they cast doubt on a point.
    is_ambiguous = depends_on_mark if table.delimiter == ";" else depends_on_mark & has_comma
    return schema._replace(decimal="."), is_ambiguous


def _read_numbers(
    table: Table, text: _TextColumns, is_text: np.ndarray, schema: Schema
) -> np.ndarray:
    """Give the number in every cell of the table, or NaN, under the schema's decimal marks."""
    frame = table.cells
    has_decimal_comma = text.names.isin(schema.other_decimal) != (schema.decimal == ",")
    values = np.empty(frame.shape)
    values[:, is_text] = np.where(has_decimal_comma, text.numbers_by_comma, text.numbers_by_point)
    values[:, ~is_text] = frame.loc[:, ~is_text].to_numpy(float, na_value=np.nan)
    for name in frame.columns.intersection(list(table.numbers_behind_labels)):
        values[:, frame.columns.get_loc(name)] = table.numbers_behind_labels[name][frame.index]
    return values


def _mark_missing(
    values: np.ndarray, text: _TextColumns, is_text: np.ndarray, schema: Schema
) -> np.ndarray:
    """Mark the cells that have a usual spelling of a missing value, or one of the schema's."""
    na_values = _as_folded_texts(schema.na_values)
    is_spelled_missing = text.matches(MISSING_PATTERN) | text.is_among(na_values)
    has_word_with_plus = (text.matches(r".*\+.*") & np.isnan(values[:, is_text])).any(axis=0)
    is_missing_dash = text.matches(_DASHES_PATTERN) & ~has_word_with_plus

    is_missing = np.isnan(values)
    is_missing[:, is_text] = is_spelled_missing | is_missing_dash
    return is_missing | np.isin(values, parse_numbers(na_values, "."))


def _columns_with_ordinary_minus_nine(values: np.ndarray, names: pd.Index) -> tuple[str, ...]:
    """List the columns whose other values reach −9, unless it is far commoner than they are."""
    is_as_low = (values <= _MAX_MINIMUM_TO_REACH_MINUS_NINE) & (values != _PLINK_MISSING)
    ordinary = []
    for position in np.flatnonzero(is_as_low.any(axis=0)):
        column = values[:, position]
        is_near = np.abs(column - _PLINK_MISSING) <= _MAX_DISTANCE_OF_NEIGHBOURS
        near_values, counts = np.unique(column[is_near], return_counts=True)
        n_minus_nines = counts[near_values == _PLINK_MISSING].sum()
        n_of_commonest_neighbour = counts[near_values != _PLINK_MISSING].max(initial=1)
        if n_minus_nines <= 1 + _MAX_COUNT_RATIO_TO_NEIGHBOURS * n_of_commonest_neighbour:
            ordinary.append(names[position])
    return tuple(ordinary)


def _blank_plink_missing(
    table: Table, schema: Schema, values: np.ndarray, is_missing: np.ndarray, notices: list[str]
) -> None:
    """Make each −9 missing, in place, except in the columns where it is an ordinary value."""
    names = table.cells.columns
    is_ordinary = names.isin([table.find(name) for name in schema.with_minus_nine or ()])
    is_code = (values == _PLINK_MISSING) & ~is_ordinary
    if is_code.any():
        values[is_code] = np.nan
        is_missing[is_code] = True
        notices.append(
            f"{table.path}: read -9 as missing, as PLINK does, in {counted(is_code.sum(), 'cell')} "
            f"of {listed(names[is_code.any(axis=0)], MAX_NAMES_LISTED)}. Use --not-na=-9 if it is "
            "a value."
        )


def read_cells(table: Table, schema: Schema, training_schema: Schema | None = None) -> Cells:
    """Apply the schema to a table, and decide from the table what the schema leaves open.

    If the table leaves its decimal mark open too, a ``training_schema`` decides it.
    """
    frame = table.cells
    is_text = np.array([dtype.kind not in NUMERIC_KINDS for dtype in frame.dtypes])
    text = _parse_text_columns(frame.loc[:, is_text])
    is_ambiguous = np.zeros(frame.shape, dtype=bool)
    if schema.decimal is None:
        schema, is_ambiguous[:, is_text] = _decide_decimal_marks(
            text, table, schema, training_schema or Schema()
        )

    values = _read_numbers(table, text, is_text, schema)
    is_missing = _mark_missing(values, text, is_text, schema)
    values[is_missing] = np.nan
    if schema.with_minus_nine is None:
        ordinary = _columns_with_ordinary_minus_nine(values, frame.columns)
        schema = schema._replace(with_minus_nine=ordinary)
    notices = list(table.notices)
    if table.is_plink and str(_PLINK_MISSING) not in schema.not_na:
        _blank_plink_missing(table, schema, values, is_missing, notices)

    has_units = text.matches(f".*(?:{UNIT_PATTERN}).*|{BRACKETED_PATTERN}").any(axis=0)
    return Cells(
        table=table,
        schema=schema,
        columns_with_units=text.names[has_units],
        numbers=pd.DataFrame(values, frame.index, frame.columns),
        is_missing=pd.DataFrame(is_missing, frame.index, frame.columns),
        is_ambiguous=pd.DataFrame(is_ambiguous, frame.index, frame.columns),
        notices=tuple(notices),
    )
