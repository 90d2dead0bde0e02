"""A training file decides how every later file is read, and no row or column is lost unnamed."""

import datetime
import io
import re

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import sbmtl
from sbmtl._cli.main import main
from sbmtl._files.grid import Layout
from sbmtl._files.readers import read_table
from sbmtl._files.table import write_csv

N = 30
RNG = np.random.default_rng(0)
BASE = pd.DataFrame({"a": RNG.normal(size=N).round(2), "b": RNG.normal(size=N).round(2)})
BASE["y"] = (2 * BASE["a"] + 0.1 * RNG.normal(size=N)).round(2)
IDS = [f"S{i}" for i in range(N)]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(content, name="data.csv", **options):
    if isinstance(content, pd.DataFrame):
        content = content.to_csv(**{"index": False} | options)
    with open(name, "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
    return name


def with_column(values, **options):
    return sbmtl.read_dataset(save(BASE.assign(c=np.resize(values, N))), "y", **options)


def said(dataset):
    return " ".join(dataset.notices)


def run(words):
    return main(words.split())


def predictions(words, capsys):
    capsys.readouterr()
    assert run(f"predict m.nc {words}") == 0
    return pd.read_csv(io.StringIO(capsys.readouterr().out))


# What a column is


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (["68.8%", "5 %", "-0.5%"], [0.688, 0.05, -0.005]),
        (["$3,640.97", "-$816.78", "$-2"], [3640.97, -816.78, -2]),
        (["12.5 €", "1 200.5 €", "0"], [12.5, 1200.5, 0]),
    ],
)
def test_percentages_and_money_are_numbers(written, meant):
    dataset = with_column(written)
    assert_allclose(dataset.X["c"][:3], meant)
    assert f"read {written[0]!r} as {meant[0]}" in said(dataset)
    assert_allclose(sbmtl.read_dataset("data.csv", "c").Y["c"][:3], meant)


@pytest.mark.parametrize("written", [["5%", "6%", "7"], ["$5", "$6", "€7"]])
def test_mixed_units_are_refused(written):
    with pytest.raises(ValueError, match=r"row 4, column 'c': .* has another unit"):
        with_column(written)


def test_a_detection_limit_is_never_a_category_unless_declared():
    values = ["<0.01", "<0.01", "<0.01", "0.02"]
    with pytest.raises(ValueError, match=r"'<0\.01' is not a number.*--na-values.*--categorical"):
        with_column(values)
    assert with_column(values, na_values="<0.01").X["c"].count() == 7
    assert with_column(values, categorical="c").X["c"].nunique() == 2
    assert with_column(["<18", "18-65", ">65"]).X["c"].nunique() == 3


@pytest.mark.parametrize("options", [{}, {"categorical": "c"}])
def test_the_notice_of_a_missing_spelling_names_the_option_that_keeps_it(options):
    assert "--not-na=NA" in said(with_column(["EU", "NA", "AS"], **options))
    assert list(with_column(["EU", "NA"], not_na="NA", **options).X["c"][:2]) == ["EU", "NA"]


def test_a_dash_is_a_level_beside_a_plus_and_otherwise_missing():
    assert list(with_column(["-", "1+", "2+"]).X["c"][:3]) == ["-", "1+", "2+"]
    assert with_column(["-", "left", "right"]).X["c"].count() == 20
    assert with_column(["-", "+1.5", "2"]).X["c"].count() == 20


@pytest.mark.parametrize("values", [["1", "", ""], ["x", ""]])
def test_a_column_of_ticks_and_blanks_is_named(values):
    assert "'c' has one value and empty cells" in said(with_column(values))


@pytest.mark.parametrize("rest", [[0.1, -1.5, 2.0], [2500, 5000, 9000]])
def test_a_code_for_missing_is_warned_of(rest):
    with pytest.warns(UserWarning, match="'c' has 7 value.* --na-values=-999"):
        with_column([*rest, -999])
    assert with_column([*rest, -999], na_values="-999").X["c"].count() == 23


@pytest.mark.parametrize("pair", [("controls", "cases"), ("Control", "Case"), ("-", "+")])
def test_the_positive_label_of_a_usual_pair(pair):
    dataset = sbmtl.read_dataset(save(BASE.assign(y=np.resize(pair, N))), "y")
    assert tuple(dataset.Y["y"].cat.categories) == pair


@pytest.mark.parametrize("separator", ["\t", ";", "|"])
def test_the_other_columns_decide_the_decimal_mark(separator):
    frame = BASE.assign(c=np.resize(["1.234", "2.500", "980"], N))
    dataset = sbmtl.read_dataset(save(frame, sep=separator, decimal=","), "y")
    assert list(dataset.X["c"][:3]) == [1234, 2500, 980]
    assert "The decimal mark is ','" in said(dataset)


@pytest.mark.parametrize(
    "values",
    [
        [datetime.time(9, minute) for minute in range(3)],
        [datetime.timedelta(hours=hours) for hours in (2, 30, 50)],
        [datetime.date(2020, 1, day) for day in (1, 2, 3)],
    ],
    ids=["times", "durations", "dates"],
)
def test_times_get_the_error_that_dates_get(values):
    frame, book = BASE.assign(c=values * 10), openpyxl.Workbook()
    for row in [list(frame), *frame.astype(object).itertuples(index=False)]:
        book.active.append(list(row))
    book.save("data.xlsx")
    frame.to_parquet("data.parquet")
    for name in ("data.xlsx", "data.parquet", save(frame)):
        with pytest.raises(ValueError, match="'c' holds dates or times"):
            sbmtl.read_dataset(name, "y")
        assert list(sbmtl.read_dataset(name, "y", ignore="c").X) == ["a", "b"]


# Which rows and columns there are


def test_rows_of_minuses_are_data():
    markers = pd.DataFrame(RNG.choice(["+", "-"], (200, 3), p=[0.3, 0.7]), columns=["u", "v", "y"])
    dataset = sbmtl.read_dataset(save(markers), "y")
    assert list(dataset.Y["y"]) == list(markers["y"])


def test_skipped_rows_are_counted_and_named():
    lines = BASE.to_csv(index=False).splitlines()
    content = "\n".join(["Trial 7", *lines[:3], ",,", "", "-,NA,-", *lines[3:]])
    dataset = sbmtl.read_dataset(save(content), "y")
    assert len(dataset.X) == N
    for part in ["1 row(s) above the header", "1 empty line(s): 6", "2 row(s) with no value: 5, 7"]:
        assert part in said(dataset)


@pytest.mark.parametrize("at_the_top", [False, True])
def test_summary_rows_are_refused_with_a_way_past(at_the_top):
    rows = BASE.assign(id=IDS)[["id", "a", "b", "y"]]
    summary = pd.DataFrame([["Mean", 0.1, 0.2, 0.3], ["SD", 1, 1, 1]], columns=rows.columns)
    save(pd.concat([summary, rows] if at_the_top else [rows, summary]))
    with pytest.raises(ValueError, match=r"row \d+, \d+ looks .*'Mean', 'SD'.*--summary-rows"):
        sbmtl.read_dataset("data.csv", "y", id="id")
    skipped, kept = (
        sbmtl.read_dataset("data.csv", "y", id="id", summary_rows=how) for how in ("skip", "keep")
    )
    assert (list(skipped.X.index), len(kept.X)) == (IDS, N + 2)
    assert "skipped 2 summary row(s)" in said(skipped)


@pytest.mark.parametrize("lines", [(5, 12), (5,)], ids=["two", "one"])
@pytest.mark.parametrize("column", [0, 3])
def test_stray_quotes_are_an_error_with_the_line(lines, column):
    cells = [line.split(",") for line in BASE.assign(c="u").to_csv(index=False).splitlines()]
    for line in lines:
        cells[line][column] = '"' + cells[line][column]
    with pytest.raises(ValueError, match="row 6: a stray quote"):
        sbmtl.read_dataset(save("\n".join(map(",".join, cells))), "y")


def test_a_quoted_note_over_two_lines_is_one_cell():
    assert list(with_column(["one,\ntwo", "three"]).X["c"][:2]) == ["one, two", "three"]


def test_an_unnamed_index_is_not_a_feature():
    save(pd.concat([BASE[:15], BASE[:15]]), index=True)
    for name in ("data.csv", save(pd.read_csv("data.csv"), "again.csv")):
        dataset = sbmtl.read_dataset(name, "y")
        assert (list(dataset.X), "'column 1'" in said(dataset)) == (["a", "b"], True)
    assert len(sbmtl.read_dataset("data.csv", "y", keep="column 1").X.columns) == 3


@pytest.mark.parametrize("separator", [" ", "\t", ","])
def test_r_leaves_out_the_heading_of_its_row_names(separator):
    content = BASE.set_axis(IDS).to_csv(sep=separator, index_label=False, quoting=2)
    dataset = sbmtl.read_dataset(save(content, "data.txt"), "y", id="sample")
    assert_array_equal(dataset.X.join(dataset.Y), BASE)
    assert list(dataset.X.index) == IDS


def test_unquoted_decimal_commas_are_not_taken_for_row_names():
    with pytest.raises(ValueError, match="row 2 has 3 cell"):
        sbmtl.read_dataset(save("a,y\n1,5,7\n2,5,8\n3,5,9\n"), "y")


def test_a_transposed_file_is_pointed_to_the_option_that_reads_it(capsys):
    save(BASE[["a", "b"]].set_axis(IDS).T.rename_axis("gene"), index=True)
    save(BASE[["y"]].assign(sample=IDS), "targets.csv")
    command = "fit data.csv --targets-file targets.csv --id sample --out m.nc"
    assert run(command) == 2
    assert run("predict m.nc data.csv") == 2
    assert "use --transpose" in capsys.readouterr().err
    assert run(f"{command} --transpose") == 0
    assert run("predict m.nc data.csv") == 2
    assert "use --transpose" in capsys.readouterr().err
    table = predictions("data.csv --transpose", capsys)
    assert list(table["sample"]) == IDS
    assert_allclose(table["y"], BASE["y"], atol=0.35)


def test_a_covariate_can_come_from_the_second_file():
    save(BASE[["a", "b"]].assign(id=IDS))
    second = BASE[["y"]].assign(id=IDS, sex=np.resize(["f", "m", "m"], N), age=BASE["b"] + 40)
    save(second.assign(unused=1.5)[::-1], "second.csv", sep=";", decimal=",")
    options = {"targets_file": "second.csv", "id": "id", "covariates": "sex,age"}
    dataset = sbmtl.read_dataset("data.csv", "y", **options)
    assert dataset.covariates == ("sex", "age")
    assert list(dataset.X["sex"]) == list(second["sex"])
    assert_allclose(dataset.X["age"], second["age"])
    assert "Left out 'unused'" in said(dataset)


# Formats


def test_workbook_errors_and_hidden_sheets():
    with pd.ExcelWriter("data.xlsx") as book:
        (BASE * 0).to_excel(book, sheet_name="old", index=False)
        BASE.assign(c=["#DIV/0!", *range(N - 1)]).to_excel(book, sheet_name="new", index=False)
        book.sheets["old"].sheet_state, book.book.active = "hidden", 1
    with pytest.raises(ValueError, match="row 2, column 'c': '#DIV/0!' is not a number"):
        sbmtl.read_dataset("data.xlsx", "y")
    dataset = sbmtl.read_dataset("data.xlsx", "y", na_values="#DIV/0!", keep="c")
    assert_array_equal(dataset.X["a"], BASE["a"])


def test_stata_is_read_and_what_is_not_is_refused_with_the_cause():
    BASE.to_stata("data.dta", write_index=False)
    assert_array_equal(sbmtl.read_dataset("data.dta", "y").X, BASE[["a", "b"]])
    BASE.assign(c=[[1.0, 2.0]] * N).to_parquet("data.parquet")
    with pytest.raises(ValueError, match="'c' holds lists"):
        sbmtl.read_dataset("data.parquet", "y")
    assert list(sbmtl.read_dataset("data.parquet", "y", ignore="c").X) == ["a", "b"]
    BASE.to_feather("data.feather")
    with pytest.raises(ValueError, match="is not text"):
        sbmtl.read_dataset("data.feather", "y")


def test_an_encoding_is_given_once(capsys):
    content = BASE.rename(columns={"a": "доза"}).to_csv(index=False).encode("cp1251")
    assert run(f"fit {save(content)} --targets y --encoding cp1251 --out m.nc") == 0
    assert sbmtl.load("m.nc").feature_names == ["доза", "b"]
    assert len(predictions("data.csv", capsys)) == N
    assert run("fit data.csv --targets y --encoding klingon --out m.nc") == 2


ARFF = "@relation {}\n@attribute l {{0,1}}\n@attribute x real\n@attribute z real\n@data\n"


def test_arff_as_weka_reads_it():
    rows = ["1\t2.5\t3", "0 1.5  4,", "1,0.5,2,{3}", "{1 2, 2 7}, {0.5}"]
    save("<labels><label name='l'/></labels>", "set.xml")
    dataset = sbmtl.read_dataset(save(ARFF.format("r") + "\n".join(rows), "set-train-sparse.arff"))
    assert_array_equal(dataset.X, [[2.5, 3], [1.5, 4], [0.5, 2], [2, 7]])
    assert list(dataset.sample_weight) == [1, 1, 3, 0.5]
    fitted = sbmtl.fit_dataset(dataset)
    assert_allclose(fitted.standardize(dataset.X, dataset.Y)[0].T @ [1, 1, 3, 0.5], 0, atol=1e-9)
    dated = ARFF.format("r").replace("z real", "z date yyyyMMdd") + "1,2,20200101\n0,3,20200102"
    with pytest.raises(ValueError, match="'z' holds dates"):
        sbmtl.read_dataset(save(dated, "dated.arff"), "l")


@pytest.mark.parametrize(("relation", "targets"), [("'s:-C 2'", ("l", "x")), ("'trial -C 3'", ())])
def test_meka_options_follow_the_first_colon(relation, targets):
    assert (
        read_table(save(ARFF.format(relation) + "1,2,3", "a.arff"), Layout()).default_targets
        == targets
    )


# Prediction applies the schema


def study():
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(
        {"id": [f"{7 * i:05}" for i in range(60)], "a": rng.normal(size=60).round(3)}
    )
    frame["income"] = rng.integers(1001, 9999, 60).astype(float)
    frame["site"] = np.resize(["01", "02", "10"], 60)
    frame["marker"] = rng.choice(["+", "-"], 60)
    frame["grade"] = np.resize(["average", "NA", "good", "good"], 60)
    frame["flag"] = rng.random(60) < 0.5
    effects = (
        2 * frame["a"] + frame["income"] / 2000 + (frame["site"] == "02") + (frame["marker"] == "+")
    )
    return frame.assign(y=(effects + 0.3 * rng.normal(size=60)).round(2))


def as_germans_save(frame, name):
    thousands = frame["income"].map(lambda v: "" if pd.isna(v) else f"{v:,.0f}".replace(",", "."))
    return save(frame.assign(income=thousands), name, sep="\t", decimal=",")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    options = "--targets y --id id --categorical site --not-na NA"
    assert (
        run(f"fit {as_germans_save(study(), folder / 't.tsv')} {options} --out {folder}/m.nc") == 0
    )
    return sbmtl.load(folder / "m.nc")


FEATURES = ["a", "income", "site", "marker", "grade", "flag"]


@settings(max_examples=40, suppress_health_check=["function_scoped_fixture"])
@given(
    rows=st.lists(st.integers(0, 59), min_size=1, max_size=5),
    blanks=st.lists(st.sets(st.sampled_from(FEATURES)) | st.just(FEATURES), min_size=5, max_size=5),
    columns=st.permutations(FEATURES),
)
def test_any_subset_of_rows_predicts_from_a_file_as_in_memory(model, rows, blanks, columns):
    frame = study().iloc[rows][columns].reset_index(drop=True).astype({"flag": str})
    for row, names in zip(frame.index, blanks, strict=False):
        frame.loc[row, list(names)] = np.nan
    from_file = sbmtl.read_features(as_germans_save(frame, "new.tsv"), model).X
    assert_allclose(model.predict(from_file, True), model.predict(frame, True), rtol=1e-12)


def test_codes_that_a_spreadsheet_saved_again_are_the_fitted_levels(model):
    frame = study()[:3].astype({"flag": str})
    resaved = frame.assign(site=[1, 2, 10], flag=frame["flag"].str.upper())
    resaved.to_excel("new.xlsx", index=False)
    for name in (as_germans_save(resaved, "new.tsv"), "new.xlsx"):
        assert_allclose(model.predict(sbmtl.read_features(name, model).X), model.predict(frame))


def test_a_last_row_that_begins_with_a_fitted_level_is_no_summary(model):
    frame = study()[:5][["grade", *FEATURES[:4], "flag"]].astype({"flag": str})
    assert (
        list(sbmtl.read_features(as_germans_save(frame, "new.tsv"), model).X["grade"])[-1]
        == "average"
    )


def test_another_decimal_mark_is_read_unless_the_option_forbids_it(model):
    frame = study()[:3].astype({"flag": str})
    from_file = sbmtl.read_features(save(frame), model).X
    assert_allclose(model.predict(from_file), model.predict(frame))
    with pytest.raises(ValueError, match=r"with the decimal mark ','.*--decimal"):
        sbmtl.read_features("data.csv", model, decimal=",")


def test_one_column_with_decimal_commas_and_an_empty_line():
    posterior = sbmtl.fit_dataset(
        sbmtl.read_dataset(save(BASE[["a", "y"]], sep=";", decimal=","), "y")
    )
    assert_array_equal(
        sbmtl.read_features(save("a\n1,5\n\n2,5\n"), posterior).X["a"], [1.5, np.nan, 2.5]
    )


@pytest.mark.parametrize(
    ("options", "positive"),
    [
        ("--targets y --categorical site --na-values=-999", []),
        pytest.param("--targets ill,one --ignore a,y", ["case", "1"], marks=pytest.mark.slow),
        pytest.param(
            "--targets ill --ignore a,y --positive control", ["control"], marks=pytest.mark.slow
        ),
    ],
)
@pytest.mark.filterwarnings("default:EP did not converge")
def test_dask_decides_as_memory_does(options, positive, monkeypatch):
    """The site separates ``ill``, whose weight then grows for hundreds of passes. Both fits stop
    at the same one.
    """
    monkeypatch.setitem(sbmtl.fit_ep.__kwdefaults__, "max_iter", 25)
    dd = pytest.importorskip("dask.dataframe", reason="needs the dask extra")
    frame = study().assign(ill=np.resize(["case", "control", "control"], 60), one=np.arange(60) % 2)
    frame.loc[3:6, "a"] = -999
    dd.from_pandas(frame.sort_values("ill", ignore_index=True), 2).to_parquet("rows")
    assert run(f"fit rows --id id {options} --method ep --out m.nc") == 0
    assert run(f"fit rows --id id {options} --method ep --out d.nc --dask") == 0
    in_memory, on_dask = sbmtl.load("m.nc"), sbmtl.load("d.nc")
    assert [pair[1] for pair in on_dask.classes.values()] == positive
    assert (on_dask.classes, on_dask.feature_names) == (in_memory.classes, in_memory.feature_names)
    assert on_dask.converged == in_memory.converged
    assert_allclose(on_dask.coef, in_memory.coef, rtol=1e-4, atol=1e-7)


words = st.text("ab é,;\"'|=+1", min_size=1, max_size=6).map(lambda w: "w" + " ".join(w.split()))


@settings(max_examples=60, suppress_health_check=["function_scoped_fixture"])
@given(names=st.lists(words, min_size=3, max_size=3, unique=True), data=st.data())
def test_a_table_that_we_write_reads_back_unchanged(names, data):
    number = st.floats(allow_infinity=False, allow_nan=False) | st.just(np.nan)
    rows = data.draw(st.lists(st.tuples(words, number, number), min_size=1, max_size=6))
    table = pd.DataFrame(rows, columns=names)
    write_csv(table, "out.csv")
    cells = read_table("out.csv", Layout(names)).cells
    assert (list(cells), list(cells[names[0]])) == (names, list(table[names[0]]))
    assert_array_equal(cells[names[1:]].replace("", "nan").astype(float), table[names[1:]])


def test_the_manual_names_every_option_of_fit_and_predict(request, capsys):
    manual = "".join(path.read_text("utf-8") for path in request.config.rootpath.glob("docs/*.md"))
    for command in ("fit", "predict"):
        with pytest.raises(SystemExit):
            main([command, "--help"])
    flags = set(re.findall(r"^  (--[a-z-]+)", capsys.readouterr().out, re.M))
    assert "--targets" in flags
    assert [flag for flag in flags if flag not in manual] == []
