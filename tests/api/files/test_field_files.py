"""Tables as the programs of genetics, ecology, surveys and accounts write them."""

import gzip
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sbmtl
from sbmtl import read_dataset, read_features
from sbmtl._cli.main import main
from sbmtl._files import text

RNG = np.random.default_rng(0)
BASE = pd.DataFrame(RNG.normal(size=(30, 2)).round(4), columns=["a", "b"])
BASE["y"] = (2 * BASE["a"] - BASE["b"] + RNG.normal(size=30) / 10).round(2)
IDS = [f"s{i}" for i in range(30)]


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(content, name="data.csv"):
    with open(name, "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
    return name


def csv(frame, name="data.csv", **options):
    return save(frame.to_csv(index=False, **options), name)


def says(dataset, words):
    return any(words in notice for notice in dataset.notices)


def assert_base(dataset):
    assert_array_equal(dataset.X, BASE[["a", "b"]])
    assert list(dataset.X) == ["a", "b"]
    assert_array_equal(dataset.Y["y"], BASE["y"])


def reloaded(dataset):
    sbmtl.fit_dataset(dataset).save("model.nc")
    return sbmtl.load("model.nc")


@pytest.mark.parametrize(
    ("later", "by_point_model", "by_comma_model"),
    [
        ("a,b\n0.6074,1\n", 0.6074, 0.6074),
        ("a;b\n0,6074;1\n", 0.6074, 0.6074),
        ("a,b\n1.250,1\n", 1.25, 1.25),
        ("a;b;unused\n1,250;1;0,5\n", 1.25, 1.25),
        ("a;b\n1,250;1\n", 1250, 1.25),
        ("a;b\n1.250;1\n", 1.25, 1250),
    ],
)
@pytest.mark.filterwarnings("ignore:Feature 'a' has values")
def test_a_later_file_has_its_own_decimal_mark(later, by_point_model, by_comma_model):
    for mark, expected in [(".", by_point_model), (",", by_comma_model)]:
        model = reloaded(read_dataset(csv(BASE, sep=";", decimal=mark), "y"))
        assert read_features(save(later), model).X["a"].item() == expected


def test_a_later_file_has_its_own_encoding():
    towns = BASE.assign(town=np.resize(["Омск", "Тула"], 30)).to_csv(index=False)
    model = reloaded(read_dataset(save(towns.encode("cp1251")), "y", encoding="cp1251"))
    for encoding in ("utf-8", "cp1251"):
        assert set(read_features(save(towns.encode(encoding)), model).X["town"]) == {"Омск", "Тула"}


def plink():
    table = BASE.assign(ill=np.resize([1, 2], 30), change=np.arange(-20, 10))
    table.loc[[3, 7], ["a", "y", "ill"]] = -9
    return pd.concat([pd.DataFrame({"#FID": np.arange(30) // 3, "IID": IDS}), table], axis=1)


def test_plinks_minus_nine_is_missing_unless_it_is_an_ordinary_value():
    dataset = read_dataset(csv(plink(), sep=" "), "y,ill", id="IID")
    assert list(dataset.X) == ["a", "b", "change"]
    assert dataset.likelihood == ("gaussian", "probit")
    assert list(dataset.Y.isna().sum()) == [2, 2]
    assert list(dataset.X.isna().sum()) == [2, 0, 0]
    assert says(dataset, "read -9 as missing")
    later = read_features(save("IID a b change\nx 0.5 -9 -9\n"), reloaded(dataset))
    assert_array_equal(later.X, [[0.5, np.nan, -9]])


def test_plinks_zero_is_a_missing_status():
    path = csv(plink().assign(ill=np.resize([1, 2, 0], 30)))
    assert list(read_dataset(path, "ill", id="IID").Y["ill"].cat.codes[:3]) == [0, 1, -1]
    assert read_dataset(path, "ill", id="IID", continuous="ill").Y["ill"].count() == 30


def test_a_pile_of_minus_nines_is_missing_even_within_the_range():
    table = plink().assign(change=np.where(np.arange(30) % 3, np.linspace(-20, 20, 30), -9))
    assert read_dataset(csv(table), "change", id="IID").Y["change"].isna().sum() == 10


def test_minus_nine_elsewhere_or_on_request_is_a_value_with_a_warning():
    for table, options in [(plink(), {"not_na": "-9"}), (plink().iloc[:, 2:], {})]:
        with pytest.warns(UserWarning, match="--na-values=-9"):
            assert read_dataset(csv(table), "ill", **options).Y["ill"].min() == -9


def test_a_pedigree_is_no_target_but_a_temperature_named_like_one_is_a_feature():
    targets = csv(plink()[["#FID", "IID", "y"]].rename(columns={"#FID": "FID"}), "t.txt", sep=" ")
    features = csv(BASE[["a", "b"]].assign(IID=IDS))
    assert list(read_dataset(features, targets_file=targets, id="IID").Y) == ["y"]
    assert "#FID" in read_dataset(csv(plink()), "y", id="IID", categorical="FID").X
    assert "MAT" in read_dataset(csv(BASE.rename(columns={"a": "MAT"})), "y").X


@pytest.mark.parametrize(
    "types", ["#q2:types,numeric,,numeric", "#q2:types", "0,C,C,P", "string,float,float,double"]
)
def test_a_line_of_types_is_skipped(types):
    header, rows = BASE.set_axis(IDS).to_csv(index_label="ID").split("\n", 1)
    dataset = read_dataset(save(f"{header}\n{types}\n{rows}"), "y", id="ID")
    assert_base(dataset)
    assert says(dataset, "skipped row 2")


def test_a_row_that_looks_like_types_is_data_if_others_do_too():
    assert len(read_dataset(save("n,grade,y\n0,B,0\n1,C,1\n2,B,1\n5,C,0\n"), "y").X) == 4


def by_sample(**before):
    csv(BASE[["y"]].assign(sample=IDS), "targets.csv")
    table = BASE[["a", "b"]].set_axis(IDS).T.rename_axis("name").reset_index()
    return pd.concat([pd.DataFrame(before), table], axis=1)


@pytest.mark.parametrize(
    ("before", "after", "ignore"),
    [
        ({}, {"taxonomy": ["k__A; p__B", "k__A; p__C"]}, ()),
        ({}, {"length": [700, 900]}, "length"),
        ({"#chr": ["chr1", "chr1"], "start": [5, 9], "end": [6, 10]}, {}, "chr,start,end"),
    ],
)
def test_annotations_of_a_transposed_file_are_no_samples(before, after, ignore):
    path = csv(by_sample(**before).assign(**after), sep="\t")
    options = {"targets_file": "targets.csv", "id": "sample", "ignore": ignore}
    assert_base(dataset := read_dataset(path, transpose=True, **options))
    assert list(read_features(path, reloaded(dataset), transpose=True).X.index) == IDS


def test_with_transpose_ignore_still_takes_features():
    path = csv(by_sample().rename(columns={"name": "acronym"}))
    dataset = read_dataset(
        path, targets_file="targets.csv", id="sample", transpose=True, ignore="a*"
    )
    assert list(dataset.X) == ["b"]


def test_row_names_beside_an_empty_last_column():
    rows = BASE.assign(note="").set_axis(IDS).to_csv(sep=";", index_label=False)
    with pytest.raises(ValueError, match=r"Either 's0' is a row name.*Or each row ends"):
        read_dataset(save(rows), "y")
    assert_base(read_dataset("data.csv", "y", id="mouse"))
    assert_base(read_dataset(save(rows.replace(";\n", ";ok\n", 1)), "y", ignore="note"))
    assert_base(read_dataset(save(rows.replace("a;b;y;note", "id;a;b;y")), "y", id="id"))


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
    path = csv(BASE.assign(y=np.resize([negative, positive], 30)))
    assert list(read_dataset(path, "y").Y["y"].cat.categories) == [negative, positive]
    assert read_dataset(path, "y", positive=negative).Y["y"].cat.categories[1] == negative


def test_losses_in_brackets():
    def written(value):
        return f"(${-value:,.4f})" if value < 0 else f"${value:,.4f}"

    assert_base(dataset := read_dataset(csv(BASE.assign(a=BASE["a"].map(written))), "y"))
    assert says(dataset, "read '($")
    with pytest.raises(ValueError, match=r"row 2, column 'a'.*may not be a negative"):
        read_dataset(csv(BASE.assign(a=BASE["a"].abs().map("({})".format))), "y")


def test_old_indexes_are_left_out_wherever_they_stand():
    shuffled = RNG.permutation(30) * 7
    table = BASE.assign(**dict.fromkeys(["Unnamed: 0.1", "Unnamed: 0", "...1"], shuffled))
    assert_base(dataset := read_dataset(csv(table), "y"))
    assert says(dataset, "'Unnamed: 0.1'")


def test_no_character_is_replaced_or_assumed_silently():
    def towns(*names):
        return BASE.assign(town=np.resize(names, 30)).to_csv(index=False)

    with pytest.raises(ValueError, match="--encoding"):
        read_dataset(save(towns("東京", "大阪、北").encode("shift_jis")), "y")
    appended = towns("Zürich", "Bern").encode() + "1,2,3,Zürich\n".encode("cp1252")
    with pytest.raises(ValueError, match="row 32 is not UTF-8"):
        read_dataset(save(appended), "y")
    assert says(read_dataset(save(towns("Омск", "Тула").encode("cp1251")), "y"), "--encoding")
    assert not says(read_dataset(save(towns("Омск", "Тула")), "y"), "--encoding")
    quoted = BASE[["y", "a", "b"]].to_csv(index=False, quoting=2).encode("utf-8-sig")
    assert_base(read_dataset(save(quoted), "y", encoding="utf-8"))


def test_a_compressed_file_is_refused_while_it_is_unpacked(monkeypatch):
    monkeypatch.setattr(text, "LARGEST_TEXT", 10**7)
    cut_short = gzip.compress(b"a,b,y\n" + b"1,2,3\n" * 10**7, 1)[:-100]  # its end is never reached
    with pytest.raises(ValueError, match="holds over"):
        read_dataset(save(cut_short, "big.csv.gz"), "y")


def stata(values, labels):
    BASE.assign(q=np.resize(values, 30)).to_stata(
        "data.dta", write_index=False, value_labels={"q": labels}
    )
    return "data.dta"


def test_statas_labels():
    some = read_dataset(stata([31, 45, 52, 99], {99: "Refused"}), "y")
    assert set(some.X["q"]) == {31, 45, 52, 99}
    assert says(some, "'Refused'")
    for spelling in ("99", "Refused"):
        assert read_dataset("data.dta", "y", na_values=spelling).X["q"].max() == 52
    only_labelled = read_features(stata([99], {99: "Refused"}), reloaded(some))
    assert set(only_labelled.X["q"]) == {99}
    jobs = stata([1, 2, 3, 4], {1: "Office", 2: "Farm", 3: "Other", 4: "Other"})
    assert list(read_dataset(jobs, "y").X["q"].cat.categories) == ["Office", "Farm", "Other"]
    assert set(read_dataset(jobs, "q", continuous="q").Y["q"]) == {1, 2, 3, 4}


def test_a_stata_file_cut_anywhere_is_named():
    with open(stata([1, 2], {1: "yes"}), "rb") as file:
        whole = file.read()
    for end in range(1, len(whole) - 100, 37):
        with pytest.raises(ValueError, match=r"cut\.dta"):
            read_dataset(save(whole[:end], "cut.dta"), "y")


@pytest.mark.parametrize("dask", [[], ["--dask"]])
def test_a_column_that_a_folders_first_file_lacks(tmp_path, dask):
    (tmp_path / "parts").mkdir()
    BASE[:6].drop(columns="b").to_parquet("parts/0.parquet", index=False)
    BASE[6:].to_parquet("parts/1.parquet", index=False)
    assert main(["fit", "parts", "--targets", "y", "--out", "model.nc", *dask]) == 0
    model = sbmtl.load("model.nc")
    assert_allclose(model.coef, [[2, -1]], atol=0.3)
    assert says(model, "0.parquet lacks the column 'b'")
    assert says(model, "6 missing feature")


def workbook(**cells):
    book = openpyxl.Workbook()
    for row in [list(BASE), *BASE.to_numpy().tolist()]:
        book.active.append(row)
    for name, value in cells.items():
        book.active[name] = value
    book.save("data.xlsx")
    return "data.xlsx"


def rewritten(path, old, new):
    with zipfile.ZipFile(path) as source, zipfile.ZipFile("new.xlsx", "w") as copy:
        assert any(old in source.read(name) for name in source.namelist())
        for name in source.namelist():
            copy.writestr(name, source.read(name).replace(old, new))
    return "new.xlsx"


def test_formulas_need_their_values():
    with pytest.raises(ValueError, match="cell B3 has a formula that was never calculated"):
        read_dataset(workbook(B3="=A3*2"), "y")
    with zipfile.ZipFile("data.xlsx") as archive:
        after = archive.read("xl/worksheets/sheet1.xml").split(b"</f>")[1].split(b"</c>")[0]
    assert read_dataset(rewritten("data.xlsx", after, b"<v>7.5</v>"), "y").X["b"].iloc[1] == 7.5
    with pytest.raises(ValueError, match="never calculated"):
        read_dataset(rewritten("data.xlsx", after, b"<v>0</v>"), "y")


def test_a_stray_cell_is_named_and_blocks_only_its_own_sheet():
    with pytest.raises(ValueError, match="as far out as ZZ100000"):
        read_dataset(workbook(ZZ100000="x"), "y")
    book = openpyxl.load_workbook(workbook())
    book.create_sheet("notes", 0)["XFD1048576"] = "x"
    book.save("data.xlsx")
    assert_base(read_dataset("data.xlsx", "y"))


def test_an_error_cell_in_strict_open_xml():
    usual = b"http://schemas.openxmlformats.org/spreadsheetml/2006/main"
    path = rewritten(workbook(B3="#N/A"), usual, b"http://purl.oclc.org/ooxml/spreadsheetml/main")
    assert list(read_dataset(path, "y").X.isna().sum()) == [0, 1]


def test_names_that_are_bytes():
    names = {"feature_names": np.array([b"a", b"b"]), "target_names": np.array([b"y"])}
    np.savez("data.npz", X=BASE[["a", "b"]], Y=BASE[["y"]], **names)
    assert_base(read_dataset("data.npz", "y"))
