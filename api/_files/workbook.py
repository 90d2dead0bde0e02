"""Excel and OpenDocument workbooks.

calamine reads the values. What it does not tell of an .xlsx sheet is looked up in the sheet's XML:
how far its cells reach, which of them are errors, and which formulas were never calculated.
"""

import datetime
import re
import zipfile
from pathlib import Path
from xml.etree import ElementTree

from ..inference.checks import listed
from .grid import SAMPLE_ROWS, Layout, Row, count_names, table_from_grid
from .table import Table
from .text import check_size

_CELL = r'<(?:\w+:)?c (?=[^>]*?\br="([A-Z]+)(\d+)")'
_FILLED = re.compile(rf"{_CELL}[^>]*[^/]>")
_ERROR = re.compile(rf'{_CELL}[^>]*\bt="e"[^>]*>.*?<(?:\w+:)?v>([^<]*)')
_FORMULA = re.compile(
    rf"{_CELL}([^>]*)><(?:\w+:)?f\b(?:[^>]*/>|[^>]*>[^<]*<[^>]*>)(?:<(?:\w+:)?v\b[^>]*>([^<]*))?"
)
_MOST_CELLS_PER_VALUE, _SMALL_SHEET = 100, 10**6


def _sheets_as_xml(path: Path) -> tuple[dict[str, str], bool]:
    """Each sheet of an .xlsx by its name, and whether its writer left the calculating to Excel."""
    if not zipfile.is_zipfile(path):
        return {}, False
    with zipfile.ZipFile(path) as archive:
        check_size(path, sum(member.file_size for member in archive.infolist()))
        if "xl/workbook.xml" not in archive.namelist():
            return {}, False
        book, links = archive.read("xl/workbook.xml"), archive.read("xl/_rels/workbook.xml.rels")
        targets = {link.get("Id"): link.get("Target", "") for link in ElementTree.XML(links)}
        sheets = {}
        for sheet in ElementTree.XML(book).iterfind(".//{*}sheet"):
            (link,) = (value for key, value in sheet.items() if key.endswith("}id"))
            member = "xl/" + targets[link].removeprefix("/").removeprefix("xl/")
            sheets[sheet.attrib["name"]] = archive.read(member).decode()
    return sheets, b'fullCalcOnLoad="1"' in book


def _column_number(letters: str) -> int:
    return sum((ord(letter) - 64) * 26**place for place, letter in enumerate(reversed(letters)))


def _is_mostly_empty(n_rows: int, n_columns: int, n_values: int) -> bool:
    return n_rows * n_columns > max(_SMALL_SHEET, _MOST_CELLS_PER_VALUE * n_values)


def _stray_cells(xml: str) -> list[str]:
    """The outermost cells, if they stretch the sheet far beyond its values."""
    if not (cells := _FILLED.findall(xml)):
        return []
    letters = max({column for column, _ in cells}, key=_column_number)
    if not _is_mostly_empty(int(cells[-1][1]), _column_number(letters), len(cells)):
        return []
    rightmost = next(cell for cell in reversed(cells) if cell[0] == letters)
    return list(dict.fromkeys(map("".join, [cells[-1], rightmost])))


def _refuse_uncalculated(place: str, xml: str, is_left_to_excel: bool) -> None:
    """Libraries that write formulas store no value for them, or a zero for all."""
    formulas = _FORMULA.findall(xml) if re.search(r"[<:]f[ >]", xml) else []
    are_zeros = is_left_to_excel and all(value == "0" for *_, value in formulas)
    for column, row, attributes, value in formulas:
        if are_zeros or not (value or 't="str"' in attributes):
            raise ValueError(
                f"{place}, cell {column}{row} has a formula that was never calculated. Open the "
                "workbook in a spreadsheet program, and save it."
            )


def _as_shown(cell: object) -> object:
    """A workbook's cell as a CSV would have it, but that numbers stay numbers."""
    if isinstance(cell, bool | datetime.date | datetime.time | datetime.timedelta):
        return str(cell)
    return cell.strip() if isinstance(cell, str) else cell


def _grids(
    path: Path, sheet: str | None, xml: dict[str, str]
) -> tuple[dict[str, list[Row]], dict[str, str]]:
    """The cells of the sheets that could hold the table, and the reach of those too empty to."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    grids, reaches = dict[str, list](), {}
    try:
        with CalamineWorkbook.from_path(path) as book:
            if sheet is not None and sheet not in book.sheet_names:
                names = listed(book.sheet_names, 20)
                raise ValueError(f"{path} has no sheet {sheet!r}, but {names}.")
            shown = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
            for name in shown if sheet is None else [sheet]:
                if strays := _stray_cells(xml.get(name, "")):
                    reaches[name] = " and ".join(strays)
                    continue
                grid = book.get_sheet_by_name(name).to_python(skip_empty_area=False)
                n_values = sum(len(row) - row.count("") for row in grid)
                if grid and _is_mostly_empty(len(grid), len(grid[0]), n_values):
                    reaches[name] = f"row {len(grid)} and column {len(grid[0])}"
                else:
                    grids[name] = grid
    except CalamineError as error:
        raise ValueError(f"{path} cannot be read as a workbook: {error}") from None
    return grids, reaches


def read_workbook(path: Path, layout: Layout) -> Table:
    xml, is_left_to_excel = _sheets_as_xml(path)
    grids, reaches = _grids(path, layout.sheet, xml)

    def promise(name: str) -> tuple[int, bool]:
        rows = grids[name][:SAMPLE_ROWS]
        is_table = sum(len(row) - row.count("") > 1 for row in rows) > 1
        return max(count_names(rows, layout.expected), default=0), is_table

    problems = [
        f"{path}: the sheet {name!r} is nearly empty, but has values as far out as {reach}."
        for name, reach in reaches.items()
    ]
    if problems and not any(promise(name)[0] for name in grids):
        raise ValueError(f"{problems[0]} Delete any stray cell.")
    chosen = max(grids, key=promise)
    place = f"{path} (sheet {chosen!r})" if len(grids) + len(reaches) > 1 else str(path)
    rows = {number: list(map(_as_shown, row)) for number, row in enumerate(grids[chosen], 1)}
    _refuse_uncalculated(place, own := xml.get(chosen, ""), is_left_to_excel)
    for column, row, error in _ERROR.findall(own) if 't="e"' in own else ():
        rows[int(row)][_column_number(column) - 1] = error  # calamine leaves it empty
    return table_from_grid(place, rows, layout).noting(f"{p} It was not read." for p in problems)
