"""A workbook's table is found, and its errors, formulas and stray cells are named."""

import zipfile

import openpyxl
import pandas as pd
import pytest
from file_helpers import BASE, N_ROWS, ROUNDED, assert_is_base
from numpy.testing import assert_array_equal

from sbmtl import read_dataset


def save_workbook(**cells):
    """Save BASE as a workbook, with these further cells."""
    book = openpyxl.Workbook()
    for row in [list(BASE), *BASE.to_numpy().tolist()]:
        book.active.append(row)
    for reference, value in cells.items():
        book.active[reference] = value
    book.save("data.xlsx")
    return "data.xlsx"


def replace_in_xml(path, old, new):
    """Copy a workbook, with some bytes of its XML replaced."""
    with zipfile.ZipFile(path) as source, zipfile.ZipFile("new.xlsx", "w") as copy:
        assert any(old in source.read(name) for name in source.namelist())
        for name in source.namelist():
            copy.writestr(name, source.read(name).replace(old, new))
    return "new.xlsx"


def test_formulas_need_their_results():
    with pytest.raises(ValueError, match="cell B3 has a formula that was never calculated"):
        read_dataset(save_workbook(B3="=A3*2"), "y")
    with zipfile.ZipFile("data.xlsx") as archive:
        sheet = archive.read("xl/worksheets/sheet1.xml")
    empty_result = sheet.split(b"</f>")[1].split(b"</c>")[0]
    calculated = replace_in_xml("data.xlsx", empty_result, b"<v>7.5</v>")
    assert read_dataset(calculated, "y").X["b"].iloc[1] == 7.5
    with pytest.raises(ValueError, match="never calculated"):
        read_dataset(replace_in_xml("data.xlsx", empty_result, b"<v>0</v>"), "y")


def test_a_stray_cell_is_named_and_blocks_only_its_own_sheet():
    with pytest.raises(ValueError, match="as far out as ZZ100000"):
        read_dataset(save_workbook(ZZ100000="x"), "y")
    book = openpyxl.load_workbook(save_workbook())
    book.create_sheet("notes", 0)["XFD1048576"] = "x"
    book.save("data.xlsx")
    assert_is_base(read_dataset("data.xlsx", "y"))


def test_an_error_cell_is_found_in_strict_open_xml():
    usual = b"http://schemas.openxmlformats.org/spreadsheetml/2006/main"
    strict = b"http://purl.oclc.org/ooxml/spreadsheetml/main"
    path = replace_in_xml(save_workbook(B3="#N/A"), usual, strict)
    assert list(read_dataset(path, "y").X.isna().sum()) == [0, 1]


def test_an_error_cell_is_a_word_and_a_hidden_sheet_is_not_read():
    with pd.ExcelWriter("data.xlsx") as book:
        (ROUNDED * 0).to_excel(book, sheet_name="old", index=False)
        ROUNDED.assign(c=["#DIV/0!", *range(N_ROWS - 1)]).to_excel(
            book, sheet_name="new", index=False
        )
        book.sheets["old"].sheet_state = "hidden"
        book.book.active = 1
    with pytest.raises(ValueError, match="row 2, column 'c': '#DIV/0!' is not a number"):
        read_dataset("data.xlsx", "y")
    dataset = read_dataset("data.xlsx", "y", na_values="#DIV/0!", keep="c")
    assert_array_equal(dataset.X["a"], ROUNDED["a"])


def test_a_sheet_whose_xml_is_damaged_is_named():
    with pytest.raises(ValueError, match=r"new\.xlsx cannot be read"):
        read_dataset(replace_in_xml(save_workbook(), b"</sheetData>", b""), "y")
