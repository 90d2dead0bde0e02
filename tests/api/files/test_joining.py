"""Tables are joined by their ids, and a long table of targets is pivoted on request."""

import numpy as np
import pandas as pd
import pytest
from file_helpers import BASE, IDS, N_ROWS, notices_of, save
from numpy.testing import assert_array_equal

import sbmtl

SITES = BASE[["a", "b"]].assign(site=IDS)
SPECIES = ["ant", "bee", "moth"]
COUNTS = pd.DataFrame(np.random.default_rng(0).poisson(1, (N_ROWS, 3)), IDS, SPECIES)
COUNTS.loc["s9"] = 0  # Nothing was found at this site.
LONG = COUNTS.stack().rename_axis(["site", "species"]).rename("count").reset_index()


def read_survey(long, **options):
    return sbmtl.read_dataset(
        save(SITES), targets_file=save(long, "long.csv"), id="site", **options
    )


def test_a_row_for_each_subject_is_joined_to_its_visits():
    visits = pd.DataFrame({"site": np.repeat(IDS[::-1], 2), "y": np.arange(2.0 * N_ROWS) / 7})
    dataset = sbmtl.read_dataset(
        save(visits), "y", covariates_file=save(SITES, "sites.csv"), id="site"
    )
    assert dataset.covariates == ("a", "b")
    assert dataset.random_effects == ("site",)
    assert_array_equal(dataset.X["a"], SITES["a"][::-1].repeat(2))


def test_only_one_table_can_repeat_its_ids():
    with pytest.raises(ValueError, match="Only one file can have several rows for an id"):
        sbmtl.read_dataset(
            save(pd.concat([SITES, SITES])), "count", targets_file=save(LONG, "y.csv"), id="site"
        )


def test_a_long_table_is_refused_with_the_option_that_pivots_it():
    with pytest.raises(ValueError, match="give --pivot species,count"):
        read_survey(LONG)
    shuffled = LONG.sample(frac=1, random_state=0)
    assert_array_equal(read_survey(shuffled, pivot="species,count").Y[SPECIES], COUNTS)


def test_a_long_table_without_its_zeros_must_say_what_an_absent_row_means():
    found = LONG[LONG["count"] > 0]
    with pytest.raises(ValueError, match="--absent zero or --absent missing"):
        read_survey(found, pivot="species,count")
    dataset = read_survey(found, pivot="species,count", absent="zero")
    assert_array_equal(dataset.Y[SPECIES], COUNTS)

    dataset = read_survey(LONG[1:], pivot="species,count")
    assert np.isnan(dataset.Y.loc["s0", "ant"])
    assert "lacks 1 row, whose values are taken as missing" in notices_of(dataset)


def test_one_long_table_can_hold_the_features_too():
    table = LONG.merge(SITES)
    dataset = sbmtl.read_dataset(save(table), id="site", pivot="species,count")
    assert_array_equal(dataset.X, SITES[["a", "b"]])
    assert_array_equal(dataset.Y, COUNTS)

    with pytest.raises(ValueError, match="'b' differs between the rows of one 'site'"):
        sbmtl.read_dataset(save(table.assign(b=table.index)), id="site", pivot="species,count")
    with pytest.raises(ValueError, match=r"row 92.*those of an earlier row"):
        sbmtl.read_dataset(save(pd.concat([table, table[:1]])), id="site", pivot="species,count")


@pytest.mark.parametrize("spelling", ["{}.0", "{}.00", "full width"])
def test_a_whole_number_is_the_same_id_however_it_is_written(spelling):
    numbers = range(N_ROWS)
    full_width = str.maketrans("0123456789", "０１２３４５６７８９")
    ids = [str(n).translate(full_width) if " " in spelling else spelling.format(n) for n in numbers]
    targets = pd.DataFrame({"site": numbers, "y": np.arange(N_ROWS) / 7})[::-1]
    dataset = sbmtl.read_dataset(
        save(SITES.assign(site=ids)), targets_file=save(targets, "y.csv"), id="site"
    )
    assert_array_equal(dataset.Y["y"].round(6), (np.arange(N_ROWS) / 7).round(6))
