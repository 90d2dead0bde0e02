"""Counts, limits, grades and classes from a file, and new tasks on the command line."""

import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sbmtl
from sbmtl._cli.main import main
from sbmtl.likelihoods import Censored

TARGETS = "--targets visits,lead,grade,colour"
KINDS = (
    "--likelihood visits=poisson --likelihood lead=lognormal --likelihood grade=ordinal:low,mid,top"
)


def run(line):
    return main(line.split())


@pytest.fixture
def frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(120, 3)).round(3), columns=list("abc"))
    latent = table[["a"]].to_numpy() + rng.normal(size=(120, 3))
    lead = np.exp(latent[:, 0]).round(3)
    table = table.assign(
        visits=rng.poisson(np.exp(0.7 * table["a"])),
        lead=np.where(lead < 0.5, "<0.5", lead.astype(str)),
        grade=np.array(["low", "mid", "top"])[np.digitize(latent[:, 1], [-0.5, 0.7])],
        colour=np.array(["red", "blue", "green"])[
            (table + rng.normal(size=(120, 3))).to_numpy().argmax(1)
        ],
    )
    table.to_csv("study.csv", index=False)
    return table


def test_from_a_mixed_file_to_predictions_scores_and_a_report(frame, capsys):
    assert run(f"fit study.csv {TARGETS} {KINDS} --out m.nc --report r.html") == 0
    posterior = sbmtl.load("m.nc")
    assert posterior.likelihoods["lead"] == Censored(lower=0.5, log=True)
    assert_allclose(posterior.coef[:3, 0], [0.7, 1, 1], atol=0.3)
    capsys.readouterr()
    assert run("predict m.nc study.csv --interval") == 0
    table = pd.read_csv(io.StringIO(capsys.readouterr().out))
    assert_allclose(table[["colour=blue", "colour=green", "colour=red"]].sum(axis=1), 1)
    assert (table["colour"] == frame["colour"]).mean() > 0.5
    assert set(table["grade_likeliest"]) <= {"low", "mid", "top"}
    assert (table["visits_lower"].min(), table["lead_lower"].min()) == (0, 0.5)
    assert run("score m.nc study.csv") == 0
    scores = pd.read_csv(io.StringIO(capsys.readouterr().out))[:3]
    assert (scores["rmse"] < scores["baseline_rmse"]).all()
    assert (scores["coverage"] > 0.9).all()


def test_dask_reads_the_kinds_as_memory_does(frame):
    dd = pytest.importorskip("dask.dataframe", reason="needs the dask extra")
    dd.from_pandas(frame, 2).to_parquet("rows")
    columns = "--targets visits,lead --ignore grade,colour --likelihood visits=poisson"
    for options in ("study.csv --out m.nc", "rows --dask --out d.nc"):
        assert run(f"fit {options} {columns}") == 0
    assert_allclose(sbmtl.load("d.nc").coef, sbmtl.load("m.nc").coef, atol=1e-5)


def test_each_limit_is_its_rows_own_and_a_measured_value_stays_one(tmp_path):
    cells = ["<0,5", "0,5", "< 1", "0,2", "≥8", "3,25", "1"]
    (tmp_path / "f.csv").write_text(
        "x;y\n" + "".join(f"{i},5;{c}\n" for i, c in enumerate(cells)), "utf-8"
    )
    dataset = sbmtl.read_dataset(tmp_path / "f.csv", "y")
    low, high = dataset.likelihood[0]._latent_interval(dataset.Y["y"].to_numpy())
    assert_allclose(low, [-np.inf, 0.5, -np.inf, 0.2, 8, 3.25, 1])
    assert_allclose(high, [0.5, 0.5, 1, 0.2, np.inf, 3.25, 1])


def test_a_target_that_looks_like_another_kind_stays_gaussian_with_a_notice(frame):
    rng = np.random.default_rng(0)
    others = {
        "stars": rng.integers(1, 6, 120),
        "mass": rng.lognormal(size=120),
        "age": rng.integers(20, 80, 120),
    }
    frame[["a", "visits"]].assign(**others).to_csv("study.csv", index=False)
    dataset = sbmtl.read_dataset("study.csv", ["visits", *others])
    assert set(dataset.likelihood) == {"gaussian"}
    hints = [notice.split()[-1] for notice in dataset.notices if "looks like" in notice]
    assert hints == ["visits=negative_binomial.", "stars=ordinal.", "mass=lognormal."]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            "--targets a --likelihood a=poisson",
            "row 2, column 'a': it is 0.126, but Poisson() needs",
        ),
        ("--targets visits --likelihood visits=lognormal", "but LogNormal() needs values above"),
        ("--targets grade --likelihood grade=ordinal", "order of the levels"),
        ("--targets grade --likelihood grade=ordinal:low,top", "'mid' is not one of"),
        ("--targets visits --likelihood visits=zipf", "--likelihood takes"),
        ("--targets visits --likelihood b=poisson", "not one of the targets"),
        ("--targets visits --likelihood visits=censored", "has no limit"),
    ],
)
def test_mistakes_name_their_cause(frame, options, message, capsys):
    assert run(f"fit study.csv --ignore lead --out m.nc {options}") == 2
    assert message in capsys.readouterr().err


def test_transfer_from_the_command_line(frame):
    assert run(f"fit study.csv {TARGETS} {KINDS} --means-only --out m.nc") == 0
    few = frame[list("cba")][:20].assign(new=3 * frame["a"] + frame["b"] ** 2, ill=frame["a"] > 0)
    few.to_csv("few.csv", index=False)
    assert run("transfer m.nc few.csv --targets new,ill --row-level --out new.nc") == 0
    expected = sbmtl.load("m.nc").transfer(few[list("abc")], few[["new", "ill"]])
    assert_allclose(sbmtl.load("new.nc").predict(frame), expected.predict(frame), atol=1e-6)
    sbmtl.write_report(sbmtl.load("new.nc"), "r.html")
    assert run("transfer m.nc few.csv --targets a --out new.nc") == 2
