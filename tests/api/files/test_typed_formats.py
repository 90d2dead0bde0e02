"""Stata, Parquet and NPZ files are read with the types that they declare."""

import numpy as np
import pytest
from file_helpers import BASE, N_ROWS, ROUNDED, assert_is_base, fit_and_reload, notices_of, save
from numpy.testing import assert_allclose, assert_array_equal

import sbmtl
from sbmtl import read_dataset, read_features
from sbmtl._cli.main import main


def save_stata(values, labels):
    """Save BASE with a further variable q, which repeats these values and has these labels."""
    frame = BASE.assign(q=np.resize(values, N_ROWS))
    frame.to_stata("data.dta", write_index=False, value_labels={"q": labels})
    return "data.dta"


def test_a_stata_variable_with_few_labels_is_numbers():
    ages = read_dataset(save_stata([31, 45, 52, 99], {99: "Refused"}), "y")
    assert set(ages.X["q"]) == {31, 45, 52, 99}
    assert "'Refused'" in notices_of(ages)
    for spelling in ("99", "Refused"):
        assert read_dataset("data.dta", "y", na_values=spelling).X["q"].max() == 52
    only_labelled = read_features(save_stata([99], {99: "Refused"}), fit_and_reload(ages))
    assert set(only_labelled.X["q"]) == {99}


def test_a_stata_variable_with_every_value_labelled_is_a_category():
    jobs = save_stata([1, 2, 3, 4], {1: "Office", 2: "Farm", 3: "Other", 4: "Other"})
    assert list(read_dataset(jobs, "y").X["q"].cat.categories) == ["Office", "Farm", "Other"]
    assert set(read_dataset(jobs, "q", continuous="q").Y["q"]) == {1, 2, 3, 4}


def test_a_stata_file_cut_anywhere_is_named():
    with open(save_stata([1, 2], {1: "yes"}), "rb") as file:
        whole = file.read()
    for end in range(1, len(whole) - 100, 37):
        with pytest.raises(ValueError, match=r"cut\.dta"):
            read_dataset(save(whole[:end], "cut.dta"), "y")


def test_stata_is_read_and_what_is_not_is_refused_with_the_cause():
    ROUNDED.to_stata("data.dta", write_index=False)
    assert_array_equal(read_dataset("data.dta", "y").X, ROUNDED[["a", "b"]])
    ROUNDED.assign(c=[[1.0, 2.0]] * N_ROWS).to_parquet("data.parquet")
    with pytest.raises(ValueError, match="'c' holds lists"):
        read_dataset("data.parquet", "y")
    assert list(read_dataset("data.parquet", "y", ignore="c").X) == ["a", "b"]
    ROUNDED.to_feather("data.feather")
    with pytest.raises(ValueError, match="is not text"):
        read_dataset("data.feather", "y")


@pytest.mark.parametrize("options", [[], ["--dask"]])
def test_a_column_that_a_folders_first_file_lacks_is_missing_in_its_rows(tmp_path, options):
    (tmp_path / "parts").mkdir()
    BASE[:6].drop(columns="b").to_parquet("parts/0.parquet", index=False)
    BASE[6:].to_parquet("parts/1.parquet", index=False)
    assert main(["fit", "parts", "--targets", "y", "--out", "model.nc", *options]) == 0
    model = sbmtl.load("model.nc")
    assert_allclose(model.coef, [[2, -1]], atol=0.3)
    assert "0.parquet lacks the column 'b'" in notices_of(model)
    assert "6 missing feature" in notices_of(model)


def test_names_in_an_npz_archive_can_be_bytes():
    names = {"feature_names": np.array([b"a", b"b"]), "target_names": np.array([b"y"])}
    np.savez("data.npz", X=BASE[["a", "b"]], Y=BASE[["y"]], **names)
    assert_is_base(read_dataset("data.npz", "y"))
