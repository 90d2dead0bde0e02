"""This module looks up, in the XML of an .xlsx workbook, what calamine does not tell of a sheet.

That is how far its values reach, which cells are errors, and which formulas were never calculated.
A cell is named by its *reference*, such as B3.
"""

import string
import zipfile
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree
from xml.parsers import expat

from .text import check_size

_WORKBOOK_PART = "xl/workbook.xml"
_RELATIONSHIPS_PART = "xl/_rels/workbook.xml.rels"


class WorkbookXml(NamedTuple):
    """This is the XML of a workbook's sheets. A format other than .xlsx has none."""

    sheets: dict[str, bytes]  # by name
    calculates_on_load: bool = False  # whether its writer left the formulas for Excel to calculate


def read_workbook_xml(path: Path) -> WorkbookXml:
    """Unpack the XML of each sheet, after checking that the workbook is not too large."""
    if not zipfile.is_zipfile(path):
        return WorkbookXml({})
    with zipfile.ZipFile(path) as archive:
        check_size(path, sum(member.file_size for member in archive.infolist()))
        if _WORKBOOK_PART not in archive.namelist():
            return WorkbookXml({})
        workbook = ElementTree.XML(archive.read(_WORKBOOK_PART))
        relationships = ElementTree.XML(archive.read(_RELATIONSHIPS_PART))
        part_by_id = {link.get("Id"): link.get("Target", "") for link in relationships}
        sheets = {}
        for sheet in workbook.iterfind(".//{*}sheet"):
            (link_id,) = (value for key, value in sheet.items() if key.endswith("}id"))
            part = "xl/" + part_by_id[link_id].removeprefix("/").removeprefix("xl/")
            sheets[sheet.attrib["name"]] = archive.read(part)
    calculates_on_load = workbook.find("{*}calcPr[@fullCalcOnLoad='1']") is not None
    return WorkbookXml(sheets, calculates_on_load)


def column_number(reference: str) -> int:
    """Give the column of a reference, counting A as 1 and AA as 27."""
    number = 0
    for letter in reference.rstrip(string.digits):
        number = len(string.ascii_uppercase) * number + string.ascii_uppercase.index(letter) + 1
    return number


def row_number(reference: str) -> int:
    """Give the row of a reference."""
    return int(reference.lstrip(string.ascii_uppercase))


class SheetScan:
    """A scan finds how far a sheet's values reach, and which cells have a formula or an error.

    A cell is an element ``<c r="B3" t="TYPE">``. It can hold a formula ``<f>``, and then a value
    ``<v>`` or an inline string ``<is>``. The type ``e`` is an error, and ``str`` is a formula's
    text. The format allows a cell to have no reference, and such a cell is passed over.

    The scan uses expat directly, because building a tree takes twice as long. It reads text only
    for formulas and errors.
    """

    def __init__(self, xml: bytes | None):
        self.n_values = 0
        self.row_ends: dict[int, str] = {}  # the last cell with a value, in each row that has one
        self.formula_types: dict[str, str | None] = {}  # by reference, as are the next two
        self.formula_results: dict[str, str] = {}
        self.errors: dict[str, str] = {}

        self._n_rows = 0
        self._cell: dict[str, str] = {}  # the attributes of the cell that the parser is in
        self._parser = expat.ParserCreate(intern=None)  # interning every tag takes time
        self._parser.StartElementHandler = self._start_sheet
        if xml is not None:
            self._parser.Parse(xml, True)

    def _start_sheet(self, tag: str, attributes: dict[str, str]) -> None:
        """Take from the root any prefix that the tags have, as in ``<x:worksheet>``."""
        prefix = tag[: tag.find(":") + 1]
        self._row_tag = f"{prefix}row"
        self._cell_tag = f"{prefix}c"
        self._formula_tag = f"{prefix}f"
        self._value_tags = (f"{prefix}v", f"{prefix}is")
        self._parser.StartElementHandler = self._start_element

    def _start_element(self, tag: str, attributes: dict[str, str]) -> None:
        if tag == self._cell_tag:
            self._cell = attributes
        elif tag in self._value_tags and "r" in self._cell:
            reference = self._cell["r"]
            self.n_values += 1
            self.row_ends[self._n_rows] = reference
            if reference in self.formula_types or self._cell.get("t") == "e":
                self._start_reading_value()
        elif tag == self._formula_tag and "r" in self._cell:
            self.formula_types[self._cell["r"]] = self._cell.get("t")
        elif tag == self._row_tag:
            self._n_rows += 1

    def _start_reading_value(self) -> None:
        self._value_pieces: list[str] = []
        self._parser.CharacterDataHandler = self._value_pieces.append
        self._parser.EndElementHandler = self._finish_reading_value

    def _finish_reading_value(self, tag: str) -> None:
        self._parser.CharacterDataHandler = None
        self._parser.EndElementHandler = None
        reference = self._cell["r"]
        value = "".join(self._value_pieces)
        if reference in self.formula_types:
            self.formula_results[reference] = value
        if self._cell.get("t") == "e":
            self.errors[reference] = value

    def uncalculated_formulas(self, calculates_on_load: bool) -> list[str]:
        """List the cells whose formulas were never calculated.

        Libraries that write formulas store no result for them, or else a zero for all. Only a
        formula that gives text can have an empty result.
        """
        results = {cell: self.formula_results.get(cell, "") for cell in self.formula_types}
        if calculates_on_load and all(result == "0" for result in results.values()):
            return list(results)
        return [
            cell
            for cell, result in results.items()
            if not result and self.formula_types[cell] != "str"
        ]
