"""A sheet's XML is understood however it is spelled."""

import pytest

from sbmtl._files.sheet_xml import SheetScan, column_number, row_number

SHEET = b"""<x:worksheet xmlns:x="urn:sheet" xmlns:xm="urn:extension">
  <x:sheetData>
    <x:row>
      <x:c r="A1" t="inlineStr"><x:is><x:t>name</x:t></x:is></x:c>
      <x:c t='e' r='B1'> <x:f>1/0</x:f> <x:v>#DIV/0!</x:v> </x:c>
      <x:c r="C1" t="str"><x:f>""</x:f><x:v/></x:c>
      <x:c r="D1"><x:f t="shared" si="0"/></x:c>
      <!-- <x:c r="E1"><x:v>1</x:v></x:c> -->
      <x:c r="ZZ1" s="1"></x:c>
    </x:row>
  </x:sheetData>
  <x:extLst><xm:f>A1:B1</xm:f></x:extLst>
</x:worksheet>"""


def test_a_scan_finds_values_errors_and_formulas_without_results():
    scan = SheetScan(SHEET)
    assert scan.n_values == 3
    assert list(scan.row_ends.values()) == ["C1"]
    assert scan.errors == {"B1": "#DIV/0!"}
    assert scan.uncalculated_formulas(calculates_on_load=False) == ["D1"]


@pytest.mark.parametrize(
    ("reference", "column", "row"), [("A1", 1, 1), ("AA10", 27, 10), ("XFD1048576", 2**14, 2**20)]
)
def test_a_reference_gives_its_column_and_row(reference, column, row):
    assert column_number(reference) == column
    assert row_number(reference) == row
