"""Counts, limits of detection, grades and classes, as they are read from a file."""

import re

import numpy as np
import pytest
from cli_helpers import MIXED_TARGETS, printed_error, printed_table, run
from numpy.testing import assert_allclose

import sbmtl
from sbmtl.likelihoods import Censored


def test_a_mixed_file_gives_predictions_scores_and_a_report(mixed_study, capsys):
    assert run(f"fit study.csv {MIXED_TARGETS} --out m.nc --report r.html") == 0
    posterior = sbmtl.load("m.nc")
    assert posterior.likelihoods["lead"] == Censored(lower=0.5, log=True)
    assert_allclose(posterior.coef[:3, 0], [0.7, 1, 1], atol=0.3)

    predictions = printed_table("predict m.nc study.csv --interval", capsys)
    assert_allclose(predictions[["colour=blue", "colour=green", "colour=red"]].sum(axis=1), 1)
    assert (predictions["colour"] == mixed_study["colour"]).mean() > 0.5
    assert set(predictions["grade_likeliest"]) <= {"low", "mid", "top"}
    assert predictions["visits_lower"].min() == 0
    assert predictions["lead_lower"].min() == 0.5

    continuous_scores = printed_table("score m.nc study.csv", capsys)[:3]
    assert (continuous_scores["rmse"] < continuous_scores["baseline_rmse"]).all()
    assert (continuous_scores["coverage"] > 0.9).all()


def test_dask_reads_the_likelihoods_as_memory_does(mixed_study):
    dd = pytest.importorskip("dask.dataframe", reason="needs the dask extra")
    dd.from_pandas(mixed_study, 2).to_parquet("rows")
    columns = "--targets visits,lead --ignore grade,colour --likelihood visits=poisson"
    assert run(f"fit study.csv --out memory.nc {columns}") == 0
    assert run(f"fit rows --dask --out dask.nc {columns}") == 0
    assert_allclose(sbmtl.load("dask.nc").coef, sbmtl.load("memory.nc").coef, atol=1e-5)


def test_each_row_has_its_limit_and_a_measured_value_stays_measured(tmp_path):
    cells = ["<0,5", "0,5", "< 1", "0,2", "≥8", "3,25", "1"]
    lines = [f"{row},5;{cell}\n" for row, cell in enumerate(cells)]
    (tmp_path / "f.csv").write_text("x;y\n" + "".join(lines), "utf-8")
    dataset = sbmtl.read_dataset(tmp_path / "f.csv", "y")
    lower, upper = dataset.likelihood[0]._latent_interval(dataset.Y["y"].to_numpy())
    assert_allclose(lower, [-np.inf, 0.5, -np.inf, 0.2, 8, 3.25, 1])
    assert_allclose(upper, [0.5, 0.5, 1, 0.2, np.inf, 3.25, 1])


def test_a_target_that_does_not_look_gaussian_stays_gaussian_with_a_notice(mixed_study):
    rng = np.random.default_rng(0)
    more_targets = {
        "stars": rng.integers(1, 6, 120),
        "mass": rng.lognormal(size=120),
        "age": rng.integers(20, 80, 120),
    }
    mixed_study[["a", "visits"]].assign(**more_targets).to_csv("study.csv", index=False)
    dataset = sbmtl.read_dataset("study.csv", ["visits", *more_targets])
    assert set(dataset.likelihood) == {"gaussian"}
    hints = re.findall(r"--likelihood (\w+=\w+)", " ".join(dataset.notices))
    assert hints == ["visits=negative_binomial", "stars=ordinal", "mass=lognormal"]
    advised = sbmtl.read_dataset("study.csv", ["visits", *more_targets], likelihood="auto")
    assert advised.likelihood[:1] + advised.likelihood[2:] == (
        "negative_binomial",
        "lognormal",
        "gaussian",
    )
    assert not [notice for notice in advised.notices if "looks like" in notice]


@pytest.mark.parametrize(
    ("options", "cause"),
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
def test_mistakes_name_their_cause(mixed_study, options, cause, capsys):
    assert cause in printed_error(f"fit study.csv --ignore lead --out m.nc {options}", capsys)
