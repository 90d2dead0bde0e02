"""This module reads Excel and OpenDocument workbooks.

The library calamine reads the values. What it does not tell of an .xlsx sheet comes from
``sheet_xml``.
"""

from pathlib import Path
from typing import NamedTuple

from ..inference.checks import listed
from .layout import N_SAMPLE_ROWS, Layout, Row, count_expected_names, count_filled, table_from_rows
from .sheet_xml import SheetScan, WorkbookXml, column_number, read_workbook_xml, row_number
from .table import MAX_NAMES_LISTED, Table

# Reading takes memory for every cell up to the last value, so one stray value can exhaust it.
# A sheet with more cells than this for each value is taken to have a stray value.
_MAX_CELLS_PER_VALUE = 100
# A sheet with no more cells than this is read however empty it is.
_MAX_CELLS_OF_SMALL_SHEET = 10**6

# Any other cell, such as a Boolean or a date, is read as the text that a CSV file would have.
_NUMBER_TYPES = (float, int)


class _Sheet(NamedTuple):
    rows: list[Row]
    scan: SheetScan


def _is_mostly_empty(n_rows: int, n_columns: int, n_values: int) -> bool:
    return n_rows * n_columns > max(_MAX_CELLS_OF_SMALL_SHEET, _MAX_CELLS_PER_VALUE * n_values)


def _stray_cells(scan: SheetScan) -> list[str]:
    """List the lowest and the rightmost cell, if they stretch the sheet far beyond its values."""
    row_ends = list(scan.row_ends.values())
    if not row_ends:
        return []
    lowest = row_ends[-1]
    rightmost = max(reversed(row_ends), key=column_number)
    if not _is_mostly_empty(row_number(lowest), column_number(rightmost), scan.n_values):
        return []
    return [lowest] if lowest == rightmost else [lowest, rightmost]


def _read_sheets(
    path: Path, sheet_name: str | None, xml: WorkbookXml
) -> tuple[dict[str, _Sheet], dict[str, str]]:
    """Read the named sheet, or else every visible one.

    Return the sheets that could hold the table, and how far out the values lie in those that are
    too empty to. Both are keyed by the sheet's name.
    """
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    sheets = {}
    extents = {}
    try:
        with CalamineWorkbook.from_path(path) as workbook:
            if sheet_name is None:
                names = [
                    sheet.name
                    for sheet in workbook.sheets_metadata
                    if sheet.visible == SheetVisibleEnum.Visible
                ]
            elif sheet_name in workbook.sheet_names:
                names = [sheet_name]
            else:
                choices = listed(workbook.sheet_names, MAX_NAMES_LISTED)
                raise ValueError(f"{path} has no sheet {sheet_name!r}, but {choices}.")

            for name in names:
                scan = SheetScan(xml.sheets.get(name))
                if stray_cells := _stray_cells(scan):
                    extents[name] = " and ".join(stray_cells)
                    continue
                rows: list = workbook.get_sheet_by_name(name).to_python(skip_empty_area=False)
                n_values = sum(map(count_filled, rows))
                if rows and _is_mostly_empty(len(rows), len(rows[0]), n_values):
                    extents[name] = f"row {len(rows)} and column {len(rows[0])}"
                else:
                    sheets[name] = _Sheet(rows, scan)
    except CalamineError as error:
        raise ValueError(f"{path} cannot be read as a workbook: {error}") from None
    return sheets, extents


class _SheetScore(NamedTuple):
    """This says how likely a sheet is to hold the table. Scores compare field by field."""

    n_expected_names: int  # in the row that has the most
    has_rows_and_columns: bool


def _score_sheet(sheet: _Sheet, layout: Layout) -> _SheetScore:
    rows = sheet.rows[:N_SAMPLE_ROWS]
    return _SheetScore(
        n_expected_names=max(count_expected_names(rows, layout.expected_names), default=0),
        has_rows_and_columns=sum(count_filled(row) > 1 for row in rows) > 1,
    )


def _numbered_rows(sheet: _Sheet) -> dict[int, Row]:
    """Give the cells as a CSV file would have them, except that numbers stay numbers."""
    rows = {
        number: [cell if type(cell) in _NUMBER_TYPES else str(cell).strip() for cell in row]
        for number, row in enumerate(sheet.rows, start=1)
    }
    for cell, error in sheet.scan.errors.items():  # calamine leaves these empty
        rows[row_number(cell)][column_number(cell) - 1] = error
    return rows


def read_workbook(path: Path, layout: Layout) -> Table:
    """Read the named sheet, or else the visible sheet that has most of the expected names."""
    xml = read_workbook_xml(path)
    sheets, extents = _read_sheets(path, layout.sheet, xml)
    scores = {name: _score_sheet(sheet, layout) for name, sheet in sheets.items()}
    problems = [
        f"{path}: the sheet {name!r} is nearly empty, but has values as far out as {extent}."
        for name, extent in extents.items()
    ]
    if problems and not any(score.n_expected_names for score in scores.values()):
        raise ValueError(f"{problems[0]} Delete any stray cell.")

    name = max(scores, key=lambda name: scores[name])
    has_several_sheets = len(sheets) + len(extents) > 1
    source = f"{path} (sheet {name!r})" if has_several_sheets else str(path)
    if uncalculated := sheets[name].scan.uncalculated_formulas(xml.calculates_on_load):
        raise ValueError(
            f"{source}, cell {uncalculated[0]} has a formula that was never calculated. Open the "
            "workbook in a spreadsheet program, and save it."
        )
    table = table_from_rows(source, _numbered_rows(sheets[name]), layout)
    return table.with_notices(f"{problem} It was not read." for problem in problems)
