"""Curves, random effects and exposure from the command line."""

import io
import re

import numpy as np
import pandas as pd
import pytest

import sbmtl
from sbmtl._cli.main import main


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, subject = np.random.default_rng(0), np.repeat(np.arange(80), 5)
    table = pd.DataFrame(rng.normal(size=(80, 15))[subject]).add_prefix("null")
    table = table.assign(heat=rng.uniform(0, 30, 400), hours=rng.uniform(1, 9, 400))
    own, best = rng.normal(size=80)[subject], 2 * np.exp(-(((table["heat"] - 15) / 6) ** 2))
    table["patient"] = [f"Ms {s:02}" for s in subject]
    table["y"] = own + best + rng.normal(size=400) / 2
    table["visits"] = rng.poisson(table["hours"] * np.exp(own / 2 + best / 2))
    table.to_csv("study.csv", index=False)
    return table


def fitted(*options, file="study.csv"):
    assert main(["fit", file, "--out", "model.nc", *options]) == 0
    return sbmtl.load("model.nc")


def predictions(capsys, file="study.csv"):
    capsys.readouterr()
    assert main(["predict", "model.nc", file]) == 0
    return pd.read_csv(io.StringIO(capsys.readouterr().out))


@pytest.mark.parametrize("dask", [False, True])
def test_ids_that_repeat_are_a_random_effect_and_are_not_saved(study, capsys, tmp_path, dask):
    study.to_parquet("study.parquet")
    options = "--targets", "y", "--id", "patient", "--ignore", "heat,visits", *["--dask"] * dask
    with pytest.warns(UserWarning, match="levels of 'patient' that have few rows are not saved"):
        model = fitted(*options, file="study.parquet" if dask else "study.csv")
    assert "is a random effect" in capsys.readouterr().err
    assert not model.support().any()
    assert b"Ms 07" not in (tmp_path / "model.nc").read_bytes()
    assert predictions(capsys)["y_sd"].mean() == pytest.approx(study["y"].std(), rel=0.1)
    assert fitted(*options[:6], "--no-random-effects").support().sum() > 2


def test_all_terms_together_with_a_report(study, capsys, tmp_path):
    options = "--random-effects", "patient", "--exposure", "hours", "--smooth", "--report", "r.html"
    options += "--likelihood", "visits=poisson", "--row-level"
    model = fitted("--targets", "y,visits", *options)
    assert [
        name for name, own in zip(model.feature_names, model.support(), strict=True) if own
    ] == ["heat"]
    known = predictions(capsys)
    study.drop(columns="patient").to_csv("new.csv", index=False)
    assert np.std(known["y"] - study["y"]) < 0.55
    assert (predictions(capsys, "new.csv")["y_sd"] > 1.5 * known["y_sd"]).all()
    page = (tmp_path / "r.html").read_text("utf-8")
    assert all(words in page for words in ("<h2>Curves", "Curved: heat.", "on 80 held-out rows"))
    error = float(re.search(r'>y</td><td>80</td><td class="\w+">([\d.]+)<', page)[1])
    assert error > 0.85  # that of new subjects
