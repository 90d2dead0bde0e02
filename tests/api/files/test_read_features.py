"""A training file decides how every later file is read."""

import numpy as np
import pandas as pd
import pytest
from file_helpers import BASE, N_ROWS, ROUNDED, fit_and_reload, run_command, save, study
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import sbmtl
from sbmtl import read_dataset, read_features

FEATURES = ["a", "income", "site", "marker", "grade", "flag"]


def with_thousands_points(number):
    return "" if pd.isna(number) else f"{number:,.0f}".replace(",", ".")


def save_in_german_style(frame, name):
    """Save the study with decimal commas, and with points between the thousands of its incomes."""
    frame = frame.assign(income=frame["income"].map(with_thousands_points))
    return save(frame, name, sep="\t", decimal=",")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Give the model that the command line fits to the study, saved in German style."""
    folder = tmp_path_factory.mktemp("model")
    path = save_in_german_style(study(), folder / "t.tsv")
    options = "--targets y --id id --categorical site --not-na NA"
    assert run_command(f"fit {path} {options} --out {folder}/m.nc") == 0
    return sbmtl.load(folder / "m.nc")


@settings(max_examples=40, suppress_health_check=["function_scoped_fixture"])
@given(
    rows=st.lists(st.integers(0, 59), min_size=1, max_size=5),
    blanks=st.lists(st.sets(st.sampled_from(FEATURES)) | st.just(FEATURES), min_size=5, max_size=5),
    columns=st.permutations(FEATURES),
)
def test_any_subset_of_rows_predicts_from_a_file_as_in_memory(model, rows, blanks, columns):
    frame = study().iloc[rows][columns].reset_index(drop=True).astype({"flag": str})
    for row, names in zip(frame.index, blanks, strict=False):
        frame.loc[row, list(names)] = np.nan
    from_file = read_features(save_in_german_style(frame, "new.tsv"), model).X
    expected = model.predict(frame, return_std=True)
    assert_allclose(model.predict(from_file, return_std=True), expected, rtol=1e-12)


def test_codes_that_a_spreadsheet_saved_again_are_the_fitted_levels(model):
    frame = study()[:3].astype({"flag": str})
    resaved = frame.assign(site=[1, 2, 10], flag=frame["flag"].str.upper())
    resaved.to_excel("new.xlsx", index=False)
    for name in (save_in_german_style(resaved, "new.tsv"), "new.xlsx"):
        assert_allclose(model.predict(read_features(name, model).X), model.predict(frame))


def test_a_last_row_that_begins_with_a_fitted_level_is_no_summary(model):
    frame = study()[:5][["grade", *FEATURES[:4], "flag"]].astype({"flag": str})
    X = read_features(save_in_german_style(frame, "new.tsv"), model).X
    assert X["grade"].iloc[-1] == "average"


def test_another_decimal_mark_is_read_unless_the_option_forbids_it(model):
    frame = study()[:3].astype({"flag": str})
    from_file = read_features(save(frame), model).X
    assert_allclose(model.predict(from_file), model.predict(frame))
    with pytest.raises(ValueError, match=r"with the decimal mark ','.*--decimal"):
        read_features("data.csv", model, decimal=",")


def test_a_single_column_can_have_decimal_commas_and_an_empty_line():
    dataset = read_dataset(save(ROUNDED[["a", "y"]], sep=";", decimal=","), "y")
    X = read_features(save("a\n1,5\n\n2,5\n"), sbmtl.fit_dataset(dataset)).X
    assert_array_equal(X["a"], [1.5, np.nan, 2.5])


@pytest.mark.parametrize(
    ("later", "by_point_model", "by_comma_model"),
    [
        ("a,b\n0.6074,1\n", 0.6074, 0.6074),
        ("a;b\n0,6074;1\n", 0.6074, 0.6074),
        ("a,b\n1.250,1\n", 1.25, 1.25),
        ("a;b;unused\n1,250;1;0,5\n", 1.25, 1.25),
        ("a;b\n1,250;1\n", 1250, 1.25),
        ("a;b\n1.250;1\n", 1.25, 1250),
    ],
)
@pytest.mark.filterwarnings("ignore:Feature 'a' has values")
def test_a_later_file_has_its_own_decimal_mark(later, by_point_model, by_comma_model):
    for mark, expected in [(".", by_point_model), (",", by_comma_model)]:
        model = fit_and_reload(read_dataset(save(BASE, sep=";", decimal=mark), "y"))
        assert read_features(save(later), model).X["a"].item() == expected


def test_a_later_file_has_its_own_encoding():
    towns = BASE.assign(town=np.resize(["Омск", "Тула"], N_ROWS)).to_csv(index=False)
    model = fit_and_reload(read_dataset(save(towns.encode("cp1251")), "y", encoding="cp1251"))
    for encoding in ("utf-8", "cp1251"):
        assert set(read_features(save(towns.encode(encoding)), model).X["town"]) == {"Омск", "Тула"}
