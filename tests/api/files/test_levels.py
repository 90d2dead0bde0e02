"""The column of a random effect is read as any other column is."""

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest
from numpy.testing import assert_allclose

import sbmtl


def visits():
    rng = np.random.default_rng(0)
    subject = np.repeat(np.arange(12), 4)
    x = rng.normal(size=48)
    y = x + rng.normal(size=12)[subject] + rng.normal(0, 0.5, 48)
    return pd.DataFrame({"x": x, "subject": subject, "y": y})


def levels_in(path):
    return sbmtl.read_dataset(path, "y", random_effects="subject").X["subject"]


@pytest.mark.parametrize("spelling", ["", "NA", "N/A", "."])
def test_a_missing_level_is_no_level(spelling, tmp_path):
    table = visits()
    table["subject"] = table["subject"].astype("Int64").mask(table.index % 4 == 0)
    table.to_csv(tmp_path / "visits.csv", index=False, na_rep=spelling)
    levels = levels_in(tmp_path / "visits.csv")
    assert (levels.nunique(), levels.isna().sum()) == (12, 12)


def test_a_level_is_known_without_its_leading_zeros(tmp_path):
    table = visits()
    padded = table.assign(subject=table["subject"].map("{:03}".format))
    padded.to_csv(tmp_path / "padded.csv", index=False)
    table.to_csv(tmp_path / "plain.csv", index=False)
    dataset = sbmtl.read_dataset(tmp_path / "padded.csv", "y", random_effects="subject")
    posterior = sbmtl.fit_dataset(dataset)
    plain = sbmtl.read_features(tmp_path / "plain.csv", posterior)
    assert_allclose(posterior.predict(plain.X), posterior.predict(dataset.X))


def test_long_ids_with_nulls_stay_distinct_in_parquet(tmp_path):
    table = visits()
    ids = [None, *(2**60 + table["subject"][1:]).tolist()]
    columns = {"x": table["x"], "subject": pyarrow.array(ids, pyarrow.int64()), "y": table["y"]}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "visits.parquet")
    levels = levels_in(tmp_path / "visits.parquet")
    assert (levels.nunique(), levels.isna().sum()) == (12, 1)
    assert levels.iloc[-1] == str(2**60 + 11)


def test_stata_codes_that_share_a_label_are_different_levels(tmp_path):
    labels = {"subject": {code: f"ward {code // 2}" for code in range(12)}}
    visits().to_stata(tmp_path / "visits.dta", write_index=False, value_labels=labels)
    assert levels_in(tmp_path / "visits.dta").nunique() == 12
