"""Each cell is recognised as a number or a missing value, however it is written."""

import numpy as np
import pytest
from file_helpers import (
    N_ROWS,
    ROUNDED,
    fit_and_reload,
    notices_of,
    plink_style_table,
    read_content,
    read_with_column,
    save,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from sbmtl import read_dataset, read_features


@pytest.mark.parametrize("separator", ["\t", ";", "|"])
def test_the_other_columns_decide_the_decimal_mark(separator):
    frame = ROUNDED.assign(c=np.resize(["1.234", "2.500", "980"], N_ROWS))
    dataset = read_dataset(save(frame, sep=separator, decimal=","), "y")
    assert list(dataset.X["c"][:3]) == [1234, 2500, 980]
    assert "The decimal mark is ','" in notices_of(dataset)


@settings(max_examples=60)
@given(
    st.lists(st.integers(-(10**9), 10**9), min_size=3, max_size=6, unique=True),
    st.sampled_from(
        [(",", ".", ""), (";", ",", ""), (";", ",", "."), ("\t", ".", ","), ("\t", ",", "\xa0")]
    ),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_numbers_survive_any_locale(cents, marks, encoding):
    delimiter, decimal_mark, thousands_mark = marks
    to_locale = {ord(","): thousands_mark, ord("."): decimal_mark}
    content = f"x{delimiter}y\n"
    for row, amount in enumerate(cents):
        written = f"{amount / 100:,.2f}".translate(to_locale)
        content += f"{written}{delimiter}{row}\n"
    dataset = read_content(content.encode(encoding), targets="y")
    assert_array_equal(dataset.X["x"], np.array(cents) / 100)


def test_a_dash_is_a_level_beside_a_plus_and_otherwise_missing():
    assert list(read_with_column(["-", "1+", "2+"]).X["c"][:3]) == ["-", "1+", "2+"]
    assert read_with_column(["-", "left", "right"]).X["c"].count() == 20
    assert read_with_column(["-", "+1.5", "2"]).X["c"].count() == 20


def test_values_and_names_that_only_look_special_are_kept():
    rows = ["+,None,3,1.5", "-,low,3,None", "-,low,5,3", "+,None,4,4"]
    dataset = read_content("\n".join(["marker,dose,pain index,y", *rows]), targets="y")
    assert list(dataset.X.iloc[1]) == ["-", "low", 3]
    assert dataset.X.isna().sum().sum() == 0
    assert dataset.Y["y"].count() == 3


def test_plinks_minus_nine_is_missing_unless_it_is_an_ordinary_value():
    dataset = read_dataset(save(plink_style_table(), sep=" "), "y,ill", id="IID")
    assert list(dataset.X) == ["a", "b", "change"]
    assert dataset.likelihood == ("gaussian", "probit")
    assert list(dataset.Y.isna().sum()) == [2, 2]
    assert list(dataset.X.isna().sum()) == [2, 0, 0]
    assert "read -9 as missing" in notices_of(dataset)
    later = read_features(save("IID a b change\nx 0.5 -9 -9\n"), fit_and_reload(dataset))
    assert_array_equal(later.X, [[0.5, np.nan, -9]])


def test_a_pile_of_minus_nines_is_missing_even_within_the_range():
    change = np.where(np.arange(N_ROWS) % 3, np.linspace(-20, 20, N_ROWS), -9)
    table = plink_style_table().assign(change=change)
    assert read_dataset(save(table), "change", id="IID").Y["change"].isna().sum() == 10


def test_minus_nine_elsewhere_or_on_request_is_a_value_with_a_warning():
    with_ids = plink_style_table()
    without_ids = with_ids.iloc[:, 2:]
    for table, options in [(with_ids, {"not_na": "-9"}), (without_ids, {})]:
        with pytest.warns(UserWarning, match="--na-values=-9"):
            assert read_dataset(save(table), "ill", **options).Y["ill"].min() == -9
