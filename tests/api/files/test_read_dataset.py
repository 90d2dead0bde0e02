"""A file gives the same dataset however it was saved, or an error that names the cause."""

import gzip
import re

import numpy as np
import pandas as pd
import pytest
from file_helpers import CLEAN, assert_is_clean, read_content, save

from sbmtl import read_dataset
from sbmtl._cli.main import main

SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
VARIANTS = {
    "clean": CLEAN,
    "decimal commas": SEMICOLONS,
    "thousands": SEMICOLONS.replace("1200", "1.200"),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "windows": CLEAN.encode("cp1252"),
    "title": "Trial 7, spring\n\n" + CLEAN,
    "empty rows": CLEAN.replace("a3", "\n,,,,\na3") + "\n\n",
    "row of dashes": CLEAN.replace("a1", ",-,,-,\na1"),
    "padded": CLEAN.replace(",", " , "),
    "NA spellings": CLEAN.replace("a3,,", "a3,N/A,").replace("east,,", "east,NaN,"),
    "label case": CLEAN.replace("1.75,yes", "1.75,YES").replace("3.5,no", "3.5,No"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_read_as_the_clean_file(name):
    assert_is_clean(read_content(VARIANTS[name]))


def test_other_formats_read_as_the_clean_file():
    assert_is_clean(read_content(gzip.compress(CLEAN.encode()), "data.csv.gz"))
    frame = pd.read_csv(save(CLEAN))
    frame.to_parquet("data.parquet")
    with pd.ExcelWriter("data.xlsx") as book:
        pd.DataFrame({"note": ["a", "b"], "by": ["c", "d"]}).to_excel(book, sheet_name="notes")
        frame.to_excel(book, sheet_name="data", index=False, startrow=2, startcol=1)
    for name in ("data.parquet", "data.xlsx"):
        assert_is_clean(read_dataset(name, ["gr*", "ILL"]))


def test_an_npz_archive_declares_its_targets(tmp_path):
    np.savez(tmp_path / "data.npz", X=np.eye(3), Y=[0.5, 1, 2], feature_names=["a", "b", "c"])
    dataset = read_dataset(tmp_path / "data.npz")
    assert list(dataset.X) == ["a", "b", "c"]
    assert list(dataset.Y["y0"]) == [0.5, 1, 2]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.replace("2.5,süd", "high,süd"), "row 3, column 'dose': 'high' is not a number"),
        (CLEAN.replace("2.5,süd", "inf,süd"), "row 3, column 'dose': the value is infinite"),
        (CLEAN.replace("1.75,yes", "1.75,maybe"), "row 4, column 'ill': a label has two values"),
        (CLEAN.replace("1200.5", "1,200.5"), "row 5 has 6 cell"),
        (CLEAN + "Total,1204.5,,7.5,\n", "row 6 looks like a totals row"),
        (CLEAN.replace("site", "dose"), "more than one column named 'dose'"),
        (CLEAN.replace("größe", "size"), "no column 'größe'"),
        ("dose;größe;ill\n1.234;1;no\n2.100;2;yes\n", "could be a decimal or thousands"),
        (CLEAN.splitlines()[0], "no data rows"),
        ("", "is empty"),
    ],
)
def test_a_doubtful_file_names_the_cause(content, cause):
    with pytest.raises(ValueError, match=cause):
        read_content(content)


def test_choices_are_printed_and_can_be_overridden():
    notices = " ".join(read_content(CLEAN).notices)
    assert "counting 'yes' as 1" in notices
    assert "'sample', which looks like an identifier" in notices
    assert list(read_content(CLEAN, positive="NO").Y["ill"].cat.codes) == [0, 1, 0, 1]
    coded = CLEAN.replace("yes", "1").replace(",no\n", ",0\n")
    assert read_content(coded, continuous="ill").likelihood == ("gaussian", "gaussian")
    assert read_content(CLEAN, na_values="2.5").X["dose"].isna().sum() == 2


def test_the_manual_names_every_option_of_fit_and_predict(request, capsys):
    manual = "".join(path.read_text("utf-8") for path in request.config.rootpath.glob("docs/*.md"))
    for command in ("fit", "predict"):
        with pytest.raises(SystemExit):
            main([command, "--help"])
    flags = set(re.findall(r"^  (--[a-z-]+)", capsys.readouterr().out, re.M))
    assert "--targets" in flags
    assert [flag for flag in flags if flag not in manual] == []
