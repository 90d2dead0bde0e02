"""What each cell of a table is: missing, a number, or a word. All columns are read at once."""

import dataclasses
from numbers import Number

import numpy as np
import pandas as pd

from sbmtl.inference._results.schema import Schema

from .table import Table, fold

_MISSING = r"|na|n/a|n\.a\.|#n/a|<na>|nan|null|\?|\."
_DASHES = "[-–—]+"  # missing too, except beside a plus
_CURRENCY = "[$€£¥₹₩]"
UNIT = f"%|{_CURRENCY}"


def read_numbers(texts: pd.Series, decimal: str) -> np.ndarray:
    """Folded texts as numbers, or NaN. Thousands marks and currencies go, and 5% is 0.05."""
    thousands, mark = "[ '’.]" if decimal == "," else "[ '’,]", f"[{decimal}]"
    digits = rf"(?:(?:\d+|[1-9]\d{{0,2}}(?:{thousands}\d{{3}})+)(?:{mark}\d*)?|{mark}\d+)"
    prefix = rf"(?:[-+]?(?:{_CURRENCY} ?)?|{_CURRENCY} ?[-+])"
    is_number = texts.str.fullmatch(rf"{prefix}{digits}(?:e[-+]?\d+)?(?: ?(?:{UNIT}))?")
    found, values = texts[is_number], np.full(len(texts), np.nan)
    has_extras = found.str.contains(f"[^-0-9e{decimal}]")
    plain = found.mask(
        has_extras, found[has_extras].str.replace(f"[^-0-9e{decimal}]", "", regex=True)
    )
    numbers = plain.str.replace(decimal, ".").astype("float64[pyarrow]").to_numpy(float)
    values[is_number] = numbers / np.where(found.str.endswith("%"), 100, 1)
    values[texts.isin(["inf", "+inf", "-inf", "infinity", "+infinity", "-infinity"])] = np.inf
    return values


def _folded(values: np.ndarray) -> pd.Series:
    """Plain numbers are spared the pass in Python."""
    texts = pd.Series([v if isinstance(v, str) else "0" for v in values], dtype="string[pyarrow]")
    is_odd = ~texts.str.fullmatch(r"[-+0-9.,e]*")
    texts[is_odd] = [fold(text).replace("−", "-") for text in texts[is_odd].tolist()]
    return texts


@dataclasses.dataclass(frozen=True)
class Cells:
    """Frames with the rows and columns of the table."""

    table: Table
    schema: Schema  # with the decimal marks decided
    with_units: pd.Index  # the columns that hold a percent or currency sign
    numbers: pd.DataFrame  # NaN for a word or a missing value
    is_missing: pd.DataFrame
    is_doubtful: pd.DataFrame  # whether nothing tells the decimal mark from thousands

    def take(self, rows: pd.Index) -> "Cells":
        table = dataclasses.replace(self.table, cells=self.table.cells.loc[rows])
        frames = (frame.loc[rows] for frame in (self.numbers, self.is_missing, self.is_doubtful))
        return Cells(table, self.schema, self.with_units, *frames)


def _decide_marks(names: pd.Index, comma_lead: np.ndarray, differ: bool, schema: Schema) -> Schema:
    """A column has the mark that reads more of its cells, or else the one that the table has."""
    if schema.decimal is not None or not (comma_lead.any() or differ):
        return schema
    usual = 1 if comma_lead.sum() > 0 else -1
    others = tuple(names[usual * comma_lead < 0])
    return schema._replace(decimal="," if usual > 0 else ".", other_decimal=others)


def read_cells(table: Table, schema: Schema) -> Cells:
    """Apply the schema. The decimal mark is decided from the table only if the schema has none."""
    frame = table.cells
    is_text = np.array([dtype.kind not in "biuf" for dtype in frame.dtypes])
    names, raw = frame.columns[is_text], frame.loc[:, is_text].to_numpy(object)
    codes, distinct = pd.factorize(raw.ravel())
    codes, distinct = codes.reshape(raw.shape), np.append(distinct, "")  # code −1 is empty too
    texts = _folded(distinct)
    by_point, by_comma = read_numbers(texts, "."), read_numbers(texts, ",")
    is_typed = np.array([not isinstance(value, str) for value in distinct])  # as in a workbook
    typed = [value if isinstance(value, Number) else np.nan for value in distinct[is_typed]]
    by_point[is_typed] = by_comma[is_typed] = typed

    lead = (np.isnan(by_point).astype(int) - np.isnan(by_comma))[codes].sum(0)
    differs = np.abs(np.nan_to_num(by_point) - np.nan_to_num(by_comma)) > 0
    has_evidence = schema.decimal is not None or lead.any()
    hints_at_comma = texts.str.contains(",").to_numpy(bool) | (table.delimiter == ";")
    schema = _decide_marks(names, lead, differs.any(), schema)
    has_comma = names.isin(schema.other_decimal) != (schema.decimal == ",")

    values, is_missing, is_doubtful = np.empty(frame.shape), *np.zeros((2, *frame.shape), bool)
    values[:, ~is_text] = frame.loc[:, ~is_text].to_numpy(float, na_value=np.nan)
    values[:, is_text] = np.where(has_comma, by_comma[codes], by_point[codes])
    is_doubtful[:, is_text] = (differs & hints_at_comma & (not has_evidence))[codes]
    added = _folded(np.array(schema.na_values, object))
    is_spelled = (texts.str.fullmatch(f"(?:{_MISSING})") | texts.isin(added)).to_numpy(bool)
    has_plus = (
        texts.str.contains("+", regex=False).to_numpy(bool)
        & np.isnan(by_point)
        & np.isnan(by_comma)
    )[codes].any(0)
    is_dash = texts.str.fullmatch(_DASHES).to_numpy(bool)[codes]
    is_missing[:, is_text] = (is_spelled & ~is_typed)[codes] | (is_dash & ~has_plus)
    is_missing[:, ~is_text] = np.isnan(values[:, ~is_text])
    is_missing |= np.isin(values, read_numbers(added, "."))
    values[is_missing] = np.nan
    frames = (
        pd.DataFrame(a, frame.index, frame.columns) for a in (values, is_missing, is_doubtful)
    )
    has_unit = texts.str.contains(UNIT).to_numpy(bool)[codes].any(0)
    return Cells(table, schema, names[has_unit], *frames)
