"""A table that sbmtl writes can be read again."""

import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from sbmtl._files.csv_output import write_csv
from sbmtl._files.layout import Layout
from sbmtl._files.readers import read_table

# These words are made of delimiters, quotes and the characters that start a formula.
AWKWARD_WORDS = st.text("ab é,;\"'|=+1", min_size=1, max_size=6).map(
    lambda word: "w" + " ".join(word.split())
)


@settings(max_examples=60, suppress_health_check=["function_scoped_fixture"])
@given(names=st.lists(AWKWARD_WORDS, min_size=3, max_size=3, unique=True), data=st.data())
def test_a_table_that_we_write_reads_back_unchanged(names, data):
    number = st.floats(allow_infinity=False, allow_nan=False) | st.just(np.nan)
    rows = data.draw(st.lists(st.tuples(AWKWARD_WORDS, number, number), min_size=1, max_size=6))
    table = pd.DataFrame(rows, columns=names)
    write_csv(table, "out.csv")
    cells = read_table("out.csv", Layout(names)).cells
    assert list(cells) == names
    assert list(cells[names[0]]) == list(table[names[0]])
    assert_array_equal(cells[names[1:]].replace("", "nan").astype(float), table[names[1:]])
