"""No row is lost without being named."""

import pandas as pd
import pytest
from file_helpers import IDS, MARKERS, N_ROWS, ROUNDED, notices_of, save

from sbmtl import read_dataset


def test_rows_of_minuses_are_data():
    dataset = read_dataset(save(MARKERS), "y")
    assert list(dataset.Y["y"]) == list(MARKERS["y"])


def test_skipped_rows_are_counted_and_named():
    lines = ROUNDED.to_csv(index=False).splitlines()
    content = "\n".join(["Trial 7", *lines[:3], ",,", "", "-,NA,-", *lines[3:]])
    dataset = read_dataset(save(content), "y")
    assert len(dataset.X) == N_ROWS
    for part in ["1 row above the header", "1 empty line: 6", "2 rows with no value: 5, 7"]:
        assert part in notices_of(dataset)


@pytest.mark.parametrize("at_the_top", [False, True])
def test_summary_rows_are_refused_with_a_way_past(at_the_top):
    rows = ROUNDED.assign(id=IDS)[["id", "a", "b", "y"]]
    summary = pd.DataFrame([["Mean", 0.1, 0.2, 0.3], ["SD", 1, 1, 1]], columns=rows.columns)
    save(pd.concat([summary, rows] if at_the_top else [rows, summary]))
    with pytest.raises(ValueError, match=r"row \d+, \d+ looks .*'Mean', 'SD'.*--summary-rows"):
        read_dataset("data.csv", "y", id="id")
    skipped = read_dataset("data.csv", "y", id="id", summary_rows="skip")
    assert list(skipped.X.index) == IDS
    assert "skipped 2 summary rows" in notices_of(skipped)
    assert len(read_dataset("data.csv", "y", id="id", summary_rows="keep").X) == N_ROWS + 2
