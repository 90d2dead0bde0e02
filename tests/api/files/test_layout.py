"""The table is found among titles, lines of types, row names and annotations."""

import pandas as pd
import pytest
from file_helpers import (
    BASE,
    IDS,
    ROUNDED,
    assert_is_base,
    fit_and_reload,
    notices_of,
    predict_from_command_line,
    run_command,
    save,
)
from numpy.testing import assert_allclose, assert_array_equal

from sbmtl import read_dataset, read_features


@pytest.mark.parametrize(
    "types", ["#q2:types,numeric,,numeric", "#q2:types", "0,C,C,P", "string,float,float,double"]
)
def test_a_line_of_types_is_skipped(types):
    header, rows = BASE.set_axis(IDS).to_csv(index_label="ID").split("\n", 1)
    dataset = read_dataset(save(f"{header}\n{types}\n{rows}"), "y", id="ID")
    assert_is_base(dataset)
    assert "skipped row 2" in notices_of(dataset)


def test_a_row_that_looks_like_types_is_data_if_others_do_too():
    assert len(read_dataset(save("n,grade,y\n0,B,0\n1,C,1\n2,B,1\n5,C,0\n"), "y").X) == 4


@pytest.mark.parametrize("separator", [" ", "\t", ","])
def test_r_leaves_out_the_heading_of_its_row_names(separator):
    content = ROUNDED.set_axis(IDS).to_csv(sep=separator, index_label=False, quoting=2)
    dataset = read_dataset(save(content, "data.txt"), "y", id="sample")
    assert_array_equal(dataset.X.join(dataset.Y), ROUNDED)
    assert list(dataset.X.index) == IDS


def test_unquoted_decimal_commas_are_not_taken_for_row_names():
    with pytest.raises(ValueError, match="row 2 has 3 cell"):
        read_dataset(save("a,y\n1,5,7\n2,5,8\n3,5,9\n"), "y")


def test_row_names_beside_an_empty_last_column_are_ambiguous_without_an_id():
    rows = BASE.assign(note="").set_axis(IDS).to_csv(sep=";", index_label=False)
    with pytest.raises(ValueError, match=r"Either 's0' is a row name.*Or each row ends"):
        read_dataset(save(rows), "y")
    assert_is_base(read_dataset("data.csv", "y", id="mouse"))
    assert_is_base(read_dataset(save(rows.replace(";\n", ";ok\n", 1)), "y", ignore="note"))
    assert_is_base(read_dataset(save(rows.replace("a;b;y;note", "id;a;b;y")), "y", id="id"))


def transposed_features(**leading_columns):
    """Give BASE's features with a column for each sample, and save its target in targets.csv."""
    save(BASE[["y"]].assign(sample=IDS), "targets.csv")
    table = BASE[["a", "b"]].set_axis(IDS).T.rename_axis("name").reset_index()
    return pd.concat([pd.DataFrame(leading_columns), table], axis=1)


@pytest.mark.parametrize(
    ("before", "after", "ignore"),
    [
        ({}, {"taxonomy": ["k__A; p__B", "k__A; p__C"]}, ()),
        ({}, {"length": [700, 900]}, "length"),
        ({"#chr": ["chr1", "chr1"], "start": [5, 9], "end": [6, 10]}, {}, "chr,start,end"),
    ],
)
def test_annotations_of_a_transposed_file_are_not_samples(before, after, ignore):
    path = save(transposed_features(**before).assign(**after), sep="\t")
    options = {"targets_file": "targets.csv", "id": "sample", "ignore": ignore}
    dataset = read_dataset(path, transpose=True, **options)
    assert_is_base(dataset)
    assert list(read_features(path, fit_and_reload(dataset), transpose=True).X.index) == IDS


def test_with_transpose_ignore_still_takes_features():
    path = save(transposed_features().rename(columns={"name": "acronym"}))
    dataset = read_dataset(
        path, targets_file="targets.csv", id="sample", transpose=True, ignore="a*"
    )
    assert list(dataset.X) == ["b"]


def test_a_transposed_file_is_pointed_to_the_option_that_reads_it(capsys):
    save(ROUNDED[["a", "b"]].set_axis(IDS).T.rename_axis("gene"), index=True)
    save(ROUNDED[["y"]].assign(sample=IDS), "targets.csv")
    command = "fit data.csv --targets-file targets.csv --id sample --out m.nc"
    assert run_command(command) == 2
    assert run_command("predict m.nc data.csv") == 2
    assert "use --transpose" in capsys.readouterr().err
    assert run_command(f"{command} --transpose") == 0
    assert run_command("predict m.nc data.csv") == 2
    assert "use --transpose" in capsys.readouterr().err
    table = predict_from_command_line("data.csv --transpose", capsys)
    assert list(table["sample"]) == IDS
    assert_allclose(table["y"], ROUNDED["y"], atol=0.35)
