"""The positive value of a label is told from its words."""

import numpy as np
import pytest
from file_helpers import BASE, N_ROWS, ROUNDED, plink_style_table, save

from sbmtl import read_dataset


@pytest.mark.parametrize("pair", [("controls", "cases"), ("Control", "Case"), ("-", "+")])
def test_the_positive_label_of_a_usual_pair_is_known(pair):
    dataset = read_dataset(save(ROUNDED.assign(y=np.resize(pair, N_ROWS))), "y")
    assert tuple(dataset.Y["y"].cat.categories) == pair


@pytest.mark.parametrize(
    ("negative", "positive"),
    [
        ("Not infected", "Infected"),
        ("non-carrier", "Carrier"),
        ("untreated", "treated"),
        ("no disease", "disease"),
        ("HIV-", "HIV+"),
        ("without pain", "in pain"),
        ("tumour-free", "tumour"),
        ("nonsmoker", "smoker"),
        ("Never", "Ever"),
    ],
)
def test_of_a_word_and_its_negation_the_word_is_positive(negative, positive):
    path = save(BASE.assign(y=np.resize([negative, positive], N_ROWS)))
    assert list(read_dataset(path, "y").Y["y"].cat.categories) == [negative, positive]
    assert read_dataset(path, "y", positive=negative).Y["y"].cat.categories[1] == negative


def test_plinks_zero_is_a_missing_status():
    path = save(plink_style_table().assign(ill=np.resize([1, 2, 0], N_ROWS)))
    assert list(read_dataset(path, "ill", id="IID").Y["ill"].cat.codes[:3]) == [0, 1, -1]
    assert read_dataset(path, "ill", id="IID", continuous="ill").Y["ill"].count() == 30
