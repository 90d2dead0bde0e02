"""Identifiers are left out of the features, and constant columns are named."""

import pandas as pd
import pytest
from file_helpers import (
    BASE,
    IDS,
    OLD_INDEX,
    ROUNDED,
    assert_is_base,
    notices_of,
    plink_style_table,
    read_with_column,
    save,
)

from sbmtl import read_dataset


def test_an_unnamed_index_is_not_a_feature():
    save(pd.concat([ROUNDED[:15], ROUNDED[:15]]), index=True)
    for name in ("data.csv", save(pd.read_csv("data.csv"), "again.csv")):
        dataset = read_dataset(name, "y")
        assert list(dataset.X) == ["a", "b"]
        assert "'column 1'" in notices_of(dataset)
    assert len(read_dataset("data.csv", "y", keep="column 1").X.columns) == 3


def test_old_indexes_are_left_out_wherever_they_stand():
    table = BASE.assign(**dict.fromkeys(["Unnamed: 0.1", "Unnamed: 0", "...1"], OLD_INDEX))
    dataset = read_dataset(save(table), "y")
    assert_is_base(dataset)
    assert "'Unnamed: 0.1'" in notices_of(dataset)


def test_a_pedigree_is_no_target_but_a_temperature_named_like_one_is_a_feature():
    phenotypes = plink_style_table()[["#FID", "IID", "y"]].rename(columns={"#FID": "FID"})
    targets = save(phenotypes, "t.txt", sep=" ")
    features = save(BASE[["a", "b"]].assign(IID=IDS))
    assert list(read_dataset(features, targets_file=targets, id="IID").Y) == ["y"]
    assert "#FID" in read_dataset(save(plink_style_table()), "y", id="IID", categorical="FID").X
    assert "MAT" in read_dataset(save(BASE.rename(columns={"a": "MAT"})), "y").X


@pytest.mark.parametrize("values", [["1", "", ""], ["x", ""]])
def test_a_column_of_ticks_and_blanks_is_named(values):
    assert "'c' has one value and empty cells" in notices_of(read_with_column(values))
