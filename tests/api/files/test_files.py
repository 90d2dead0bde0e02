"""Files as people save them."""

import gzip

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from sbmtl import read_dataset
from sbmtl._files.grid import Layout
from sbmtl._files.readers import read_table

CLEAN = """sample,dose,site,größe,ill
a1,1.5,north,2.25,yes
a2,2.5,süd,3.5,no
a3,,north,1.75,yes
a4,1200.5,east,,no
"""
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


def read(folder, content, name="data.csv", targets="größe,ill", **options):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_dataset(folder / name, targets, **options)


def assert_clean(dataset):
    assert list(dataset.X) == ["dose", "site"]
    assert_array_equal(dataset.X["dose"], [1.5, 2.5, np.nan, 1200.5])
    assert list(dataset.X["site"]) == ["north", "süd", "north", "east"]
    assert_array_equal(dataset.Y["größe"], [2.25, 3.5, 1.75, np.nan])
    assert list(dataset.Y["ill"].cat.codes) == [1, 0, 1, 0]
    assert dataset.likelihood == ("gaussian", "probit")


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
def test_variants_read_as_the_clean_file(name, tmp_path):
    assert_clean(read(tmp_path, VARIANTS[name]))


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("word", ["Ü", "µg/L", "°C", "½", "“x”"])
def test_short_words_keep_their_letters(word, encoding, tmp_path):
    content = "größe;y\n" + "".join(f"{word};{i},5\n" for i in range(20))
    assert read(tmp_path, content.encode(encoding), targets="y").X["größe"].iloc[0] == word


def test_other_formats_read_as_the_clean_file(tmp_path):
    assert_clean(read(tmp_path, gzip.compress(CLEAN.encode()), "data.csv.gz"))
    (tmp_path / "data.csv").write_text(CLEAN, encoding="utf-8")
    frame = pd.read_csv(tmp_path / "data.csv")
    frame.to_parquet(tmp_path / "data.parquet")
    with pd.ExcelWriter(tmp_path / "data.xlsx") as book:
        pd.DataFrame({"note": ["a", "b"], "by": ["c", "d"]}).to_excel(book, sheet_name="notes")
        frame.to_excel(book, sheet_name="data", index=False, startrow=2, startcol=1)
    for name in ("data.parquet", "data.xlsx"):
        assert_clean(read_dataset(tmp_path / name, ["gr*", "ILL"]))
    np.savez(tmp_path / "data.npz", X=np.eye(3), Y=[0.5, 1, 2], feature_names=["a", "b", "c"])
    arrays = read_dataset(tmp_path / "data.npz")
    assert (list(arrays.X), list(arrays.Y["y0"])) == (["a", "b", "c"], [0.5, 1, 2])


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
def test_a_doubtful_file_names_the_cause(content, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, content)


def test_choices_are_printed_and_can_be_overridden(tmp_path):
    notices = " ".join(read(tmp_path, CLEAN).notices)
    assert "counting 'yes' as 1" in notices
    assert "'sample', which looks like an identifier" in notices
    assert list(read(tmp_path, CLEAN, positive="NO").Y["ill"].cat.codes) == [0, 1, 0, 1]
    coded = CLEAN.replace("yes", "1").replace(",no\n", ",0\n")
    assert read(tmp_path, coded, continuous="ill").likelihood == ("gaussian", "gaussian")
    assert read(tmp_path, CLEAN, na_values="2.5").X["dose"].isna().sum() == 2


def test_values_and_names_that_only_look_special_are_kept(tmp_path):
    rows = ["+,None,3,1.5", "-,low,3,None", "-,low,5,3", "+,None,4,4"]
    dataset = read(tmp_path, "\n".join(["marker,dose,pain index,y", *rows]), targets="y")
    assert list(dataset.X.iloc[1]) == ["-", "low", 3]
    assert (dataset.X.isna().sum().sum(), dataset.Y["y"].count()) == (0, 3)


def test_short_codes_keep_their_case(tmp_path):
    dataset = read(tmp_path, "snp,y\nAA,1.5\nAa,2\naa,3\nAA,4\n", targets="y")
    assert list(dataset.X["snp"]) == ["AA", "Aa", "aa", "AA"]


def test_targets_join_on_the_id_and_groups_come_from_a_file(tmp_path):
    (tmp_path / "targets.csv").write_text("sample,y\na4,4\na1,1\na2,2\nzz,9\n")
    (tmp_path / "groups.csv").write_text("feature,group\ndose,lab\ngr*,lab\n")
    files = {"targets_file": tmp_path / "targets.csv", "groups": tmp_path / "groups.csv"}
    dataset = read(tmp_path, CLEAN, targets=None, id="sample", ignore="site", **files)
    assert dataset.Y["y"].to_dict() == {"a1": 1, "a2": 2, "a4": 4}
    assert dataset.groups == ("lab", "lab", "ill")
    assert sum("whose id the other file lacks" in notice for notice in dataset.notices) == 2


def test_sparse_arff_with_labels_first_and_dense_with_labels_last(tmp_path):
    attributes = [
        "@attribute 'it\\'s'{0,1}\n",
        "@ATTRIBUTE x NUMERIC % note\n@attribute c {p, 'q r'}\n",
    ]
    sparse = "@relation 'a: -C 1'\n" + "".join(attributes) + "@data\n{0 1, 2 'q r'}\n{}\n{1 2.5}\n"
    dense = "@relation a\n" + "".join(attributes[::-1]) + "@data\n0,'q r',1\n0,p,0\n2.5, p, 0\n"
    (tmp_path / "dense.xml").write_text("<labels xmlns='urn:x'><label name=\"it's\"/></labels>")
    for name, content in [("sparse.arff", sparse), ("dense-train.arff", dense)]:
        dataset = read(tmp_path, content, name, None)
        assert dataset.X.to_dict("list") == {"x": [0, 0, 2.5], "c": ["q r", "p", "p"]}
        assert list(dataset.Y["it's"]) == ["1", "0", "0"]
    with pytest.raises(ValueError, match="line 7: 'z' in column 'c'"):
        read(tmp_path, dense.replace("0,p,0", "0,z,0"), "dense.arff", None)


words = (
    st.text("ab1é,;{}%'\"\\?@ ", min_size=1, max_size=5)
    .map(lambda w: " ".join(w.split()))
    .filter(bool)
)
numbers = st.floats(allow_nan=False, allow_infinity=False)


@settings(max_examples=60)
@given(st.lists(words, min_size=5, max_size=5, unique=True), st.data(), st.booleans())
def test_arff_round_trip(tmp_path_factory, texts, data, is_sparse):
    def quoted(text):
        return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"

    names, levels = texts[:2], texts[2:]
    rows = data.draw(
        st.lists(st.tuples(numbers | st.just(0.0), st.sampled_from(levels)), min_size=1, max_size=4)
    )
    lines = ["@relation r", f"@attribute {quoted(names[0])} real"]
    lines += [f"@attribute {quoted(names[1])} {{{','.join(map(quoted, levels))}}}", "@data"]
    for number, level in rows:
        entries = [f"0 {number!r}"] * (number != 0) + [f"1 {quoted(level)}"] * (level != levels[0])
        lines.append(f"{{{', '.join(entries)}}}" if is_sparse else f"{number!r}, {quoted(level)}")
    path = tmp_path_factory.mktemp("arff") / "t.arff"
    path.write_text("\n".join(lines), encoding="utf-8")
    cells = read_table(path, Layout()).cells
    assert (list(cells), list(cells.itertuples(index=False, name=None))) == (names, rows)


@settings(max_examples=60)
@given(
    st.lists(st.integers(-(10**9), 10**9), min_size=3, max_size=6, unique=True),
    st.sampled_from(
        [(",", ".", ""), (";", ",", ""), (";", ",", "."), ("\t", ".", ","), ("\t", ",", "\xa0")]
    ),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_numbers_survive_any_locale(tmp_path_factory, cents, marks, encoding):
    delimiter, decimal, thousands = marks
    written = [f"{c / 100:,.2f}".translate({ord(","): thousands, ord("."): decimal}) for c in cents]
    content = f"x{delimiter}y\n" + "".join(
        f"{text}{delimiter}{i}\n" for i, text in enumerate(written)
    )
    dataset = read(tmp_path_factory.mktemp("csv"), content.encode(encoding), targets="y")
    assert_array_equal(dataset.X["x"], np.array(cents) / 100)


@pytest.mark.parametrize(
    ("file", "name", "targets"),
    [
        ("yeast-train.arff.gz", "yeast", None),
        ("Enron.arff.gz", "enron", None),
        ("scpf.arff", "scpf", "num_*"),
    ],
)
def test_published_arff_files_equal_their_arrays(data_folder, file, name, targets):
    dataset, arrays = (
        read_dataset(data_folder / "arff" / file, targets),
        np.load(data_folder / f"{name}.npz"),
    )
    ours = np.hstack([dataset.X.to_numpy(float), dataset.Y.to_numpy(float)])
    theirs = np.hstack([arrays["X"], arrays["Y"]])[: len(ours)]
    assert_array_equal(*(rows[np.lexsort(rows.T)] for rows in (ours, theirs)))  # in any order
