"""A column is read as numbers or as categories, and what is doubtful is named."""

import datetime

import openpyxl
import pytest
from file_helpers import (
    BASE,
    ROUNDED,
    assert_is_base,
    notices_of,
    read_content,
    read_with_column,
    save,
)
from numpy.testing import assert_allclose

from sbmtl import read_dataset


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (["68.8%", "5 %", "-0.5%"], [0.688, 0.05, -0.005]),
        (["$3,640.97", "-$816.78", "$-2"], [3640.97, -816.78, -2]),
        (["12.5 €", "1 200.5 €", "0"], [12.5, 1200.5, 0]),
    ],
)
def test_percentages_and_money_are_numbers(written, meant):
    dataset = read_with_column(written)
    assert_allclose(dataset.X["c"][:3], meant)
    assert f"read {written[0]!r} as {meant[0]}" in notices_of(dataset)
    assert_allclose(read_dataset("data.csv", "c").Y["c"][:3], meant)


@pytest.mark.parametrize("written", [["5%", "6%", "7"], ["$5", "$6", "€7"]])
def test_mixed_units_are_refused(written):
    with pytest.raises(ValueError, match=r"row 4, column 'c': .* has another unit"):
        read_with_column(written)


def test_losses_in_brackets_are_negative_unless_every_value_has_them():
    def written(value):
        return f"(${-value:,.4f})" if value < 0 else f"${value:,.4f}"

    dataset = read_dataset(save(BASE.assign(a=BASE["a"].map(written))), "y")
    assert_is_base(dataset)
    assert "read '($" in notices_of(dataset)
    with pytest.raises(ValueError, match=r"row 2, column 'a'.*may not be a negative"):
        read_dataset(save(BASE.assign(a=BASE["a"].abs().map("({})".format))), "y")


def test_a_detection_limit_is_never_a_category_unless_declared():
    values = ["<0.01", "<0.01", "<0.01", "0.02"]
    with pytest.raises(ValueError, match=r"'<0\.01' is not a number.*--na-values.*--categorical"):
        read_with_column(values)
    assert read_with_column(values, na_values="<0.01").X["c"].count() == 7
    assert read_with_column(values, categorical="c").X["c"].nunique() == 2
    assert read_with_column(["<18", "18-65", ">65"]).X["c"].nunique() == 3


@pytest.mark.parametrize("options", [{}, {"categorical": "c"}])
def test_the_notice_of_a_missing_spelling_names_the_option_that_keeps_it(options):
    assert "--not-na=NA" in notices_of(read_with_column(["EU", "NA", "AS"], **options))
    assert list(read_with_column(["EU", "NA"], not_na="NA", **options).X["c"][:2]) == ["EU", "NA"]


def test_short_codes_keep_their_case():
    dataset = read_content("snp,y\nAA,1.5\nAa,2\naa,3\nAA,4\n", targets="y")
    assert list(dataset.X["snp"]) == ["AA", "Aa", "aa", "AA"]


@pytest.mark.parametrize("measured", [[0.1, -1.5, 2.0], [2500, 5000, 9000]])
def test_a_code_for_missing_is_warned_of(measured):
    with pytest.warns(UserWarning, match="'c' has 7 value.* --na-values=-999"):
        read_with_column([*measured, -999])
    assert read_with_column([*measured, -999], na_values="-999").X["c"].count() == 23


@pytest.mark.parametrize(
    "values",
    [
        [datetime.time(9, minute) for minute in range(3)],
        [datetime.timedelta(hours=hours) for hours in (2, 30, 50)],
        [datetime.date(2020, 1, day) for day in (1, 2, 3)],
    ],
    ids=["times", "durations", "dates"],
)
def test_times_get_the_error_that_dates_get(values):
    frame = ROUNDED.assign(c=values * 10)
    book = openpyxl.Workbook()
    for row in [list(frame), *frame.astype(object).itertuples(index=False)]:
        book.active.append(list(row))
    book.save("data.xlsx")
    frame.to_parquet("data.parquet")
    for name in ("data.xlsx", "data.parquet", save(frame)):
        with pytest.raises(ValueError, match="'c' holds dates or times"):
            read_dataset(name, "y")
        assert list(read_dataset(name, "y", ignore="c").X) == ["a", "b"]
