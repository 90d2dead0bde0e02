"""Equal rows are found by their hashes."""

import numpy as np
import pandas as pd

from sbmtl.inference.data.hashing import label_equal_rows


def test_rows_are_equal_only_if_all_their_digits_are():
    timestamps = np.column_stack([1.7e12 + np.arange(500), np.ones(500)])
    assert len(set(label_equal_rows(timestamps))) == 500


def test_zeros_of_either_sign_are_equal_and_so_are_missing_values():
    labels = label_equal_rows(np.array([[1, 3], [2, 6], [1, 3], [0.0, np.nan], [-0.0, np.nan]]))
    assert list(pd.factorize(labels)[0]) == [0, 1, 0, 2, 2]
