"""Targets, covariates and groups can come from further files."""

import numpy as np
from file_helpers import CLEAN, IDS, N_ROWS, ROUNDED, notices_of, read_content, save
from numpy.testing import assert_allclose

from sbmtl import read_dataset


def test_targets_join_on_the_id_and_groups_come_from_a_file():
    dataset = read_content(
        CLEAN,
        targets=None,
        id="sample",
        ignore="site",
        targets_file=save("sample,y\na4,4\na1,1\na2,2\nzz,9\n", "targets.csv"),
        groups=save("feature,group\ndose,lab\ngr*,lab\n", "groups.csv"),
    )
    assert dataset.Y["y"].to_dict() == {"a1": 1, "a2": 2, "a4": 4}
    assert dataset.groups == ("lab", "lab", "ill")
    assert notices_of(dataset).count("whose id the other file lacks") == 2


def test_a_covariate_can_come_from_the_second_file():
    save(ROUNDED[["a", "b"]].assign(id=IDS))
    second = ROUNDED[["y"]].assign(
        id=IDS, sex=np.resize(["f", "m", "m"], N_ROWS), age=ROUNDED["b"] + 40
    )
    save(second.assign(unused=1.5)[::-1], "second.csv", sep=";", decimal=",")
    options = {"targets_file": "second.csv", "id": "id", "covariates": "sex,age"}
    dataset = read_dataset("data.csv", "y", **options)
    assert dataset.covariates == ("sex", "age")
    assert list(dataset.X["sex"]) == list(second["sex"])
    assert_allclose(dataset.X["age"], second["age"])
    assert "Left out 'unused'" in notices_of(dataset)
