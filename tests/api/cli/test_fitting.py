"""The commands fit and transfer, from a file to a saved model, its predictions and its report."""

import io
import re
from html.parser import HTMLParser
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from cli_helpers import HOSTILE_NAME, MIXED_TARGETS, printed_table, run
from numpy.testing import assert_allclose

import sbmtl
from sbmtl import plots


def html_tags(path):
    """List the name and the attributes of every tag of a page."""
    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda name, attributes: tags.append((name, dict(attributes)))
    parser.feed(Path(path).read_text(encoding="utf-8"))
    return tags


def fit_and_load(arguments):
    assert run(f"fit {arguments} --out model.nc") == 0
    return sbmtl.load("model.nc")


def test_a_messy_file_gives_predictions_a_summary_and_a_safe_report(messy_study, capsys):
    assert run("fit study.csv --targets level,ill --id id --out m.nc --report r.html") == 0
    printed = capsys.readouterr()
    assert "2 of 6 features selected" in printed.out
    assert "5 missing feature values" in printed.err
    assert "counting 'Yes' as 1" in printed.err

    messy_study.iloc[:, ::-1].to_csv("new.csv", index=False)
    predictions = printed_table("predict m.nc new.csv", capsys, dtype={"id": str})
    assert list(predictions) == ["id", "level", "level_sd", "ill"]
    assert list(predictions["id"]) == list(messy_study["id"])
    dataset = sbmtl.read_dataset("study.csv", "level,ill", id="id")
    expected = sbmtl.fit_dataset(dataset).predict(dataset.X)
    assert_allclose(predictions["level"][5:], expected[5:, 0], atol=1e-9)
    # The file has neither the imputer nor the covariances of the weights. The label is separable.
    assert_allclose(predictions["level"][:5], expected[:5, 0], atol=0.01)
    assert_allclose(predictions["ill"], expected[:, 1], atol=0.05)
    assert predictions["level"].corr(messy_study["level"]) > 0.9

    assert run("summary m.nc --out effects.csv") == 0
    effects = pd.read_csv("effects.csv")
    assert len(effects) == 6 * 2
    assert effects["feature"][0] == f"'{HOSTILE_NAME}"

    tags = html_tags("r.html")
    assert not {"script", "link"} & {name for name, _ in tags}
    image_sources = [attributes["src"] for name, attributes in tags if name == "img"]
    assert [source[:10] for source in image_sources] == ["data:image"] * 6


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.* robust standard deviations")
@pytest.mark.parametrize(
    ("training_name", "test_name", "targets", "shape"),
    [
        ("yeast-train.arff.gz", "yeast-test.arff.gz", [], (917, 14)),
        ("flags-train.arff", "flags-test.arff", [], (65, 7)),
        ("scpf.arff", "scpf.arff", ["num_*"], (1137, 6)),
    ],
)
def test_a_published_file_is_predicted_as_in_python_and_better_than_by_its_mean(
    training_name, test_name, targets, shape, data_folder, tmp_path
):
    training_path = data_folder / "arff" / training_name
    test_path = data_folder / "arff" / test_name
    model_path = tmp_path / "m.nc"
    target_options = ["--targets", *targets] if targets else []
    assert run("fit", training_path, "--out", model_path, "--row-level", *target_options) == 0
    assert run("predict", model_path, test_path, "--out", tmp_path / "p.csv") == 0
    table = pd.read_csv(tmp_path / "p.csv").dropna()
    assert table.shape == shape

    training = sbmtl.read_dataset(training_path, targets)
    test = sbmtl.read_dataset(test_path, targets)
    predictions = table[list(test.Y)].to_numpy()
    assert_allclose(predictions, sbmtl.fit_dataset(training).predict(test.X), atol=1e-9)
    truth = test.Y.to_numpy(float)
    training_mean = training.Y.to_numpy(float).mean(axis=0)
    assert np.mean((predictions - truth) ** 2) < 0.95 * np.mean((training_mean - truth) ** 2)


@pytest.mark.parametrize(
    ("method", "prior_name", "prior_class"),
    [
        ("ep", "GroupLasso", sbmtl.priors.GroupLasso),
        pytest.param("vi", "laplace", sbmtl.priors.Laplace, marks=pytest.mark.slow),
        pytest.param("nuts", "laplace", sbmtl.priors.Laplace, marks=pytest.mark.full),
    ],
)
def test_the_method_the_prior_and_means_only_reach_the_saved_model(
    method, prior_name, prior_class, messy_study, capsys
):
    study = messy_study.dropna(subset="level").drop(columns=["site", "ill"]).reset_index(drop=True)
    study.to_csv("study.csv", index=False)
    posterior = fit_and_load(
        f"study.csv --targets level --id id --method {method} --prior {prior_name} --rank 0 "
        "--means-only"
    )
    assert posterior.method == method
    assert type(posterior.model.prior) is prior_class

    capsys.readouterr()
    assert run("predict model.nc study.csv") == 0
    printed = capsys.readouterr()
    predictions = pd.read_csv(io.StringIO(printed.out))
    assert predictions["level"].corr(study["level"]) > 0.9
    is_complete_row = study.notna().all(axis=1)
    assert predictions["level_sd"][is_complete_row].nunique() == 1
    assert "Means only" in printed.err


def test_copies_get_signals_on_the_command_line_and_in_the_report(messy_study, capsys):
    study = messy_study.dropna().assign(
        copy=messy_study[HOSTILE_NAME] * 2, sex=np.resize(["f", "m"], 60)
    )
    study["level"] += 3 * (study["sex"] == "m") + 3 * (study["site"] == "x")
    study.drop(columns=["id", "ill"]).to_csv("linked.csv", index=False)
    posterior = fit_and_load("linked.csv --targets level --report r.html")
    assert "4 signals" in capsys.readouterr().out

    signals = printed_table("signals model.nc --coverage 0.9", capsys)
    feature_sets = [set(text.lstrip("'").split("; ")) for text in signals["features"]]
    assert {HOSTILE_NAME, "copy"} in feature_sets

    page = Path("r.html").read_text("utf-8")
    assert page.index("<h2>Signals") == page.index("<h2>")
    for words in ("4 signals", "sex=m rather than f", "site=y rather than x"):
        assert words in page
    assert "script" not in dict(html_tags("r.html"))
    assert len(plots.plot_signals(posterior).collections) == 1 + 4
    plt.close("all")


def test_transfer_saves_the_model_that_python_gives(mixed_study):
    assert run(f"fit study.csv {MIXED_TARGETS} --means-only --out m.nc") == 0
    few_rows = mixed_study[list("cba")][:20].assign(
        new=3 * mixed_study["a"] + mixed_study["b"] ** 2, ill=mixed_study["a"] > 0
    )
    few_rows.to_csv("few.csv", index=False)
    assert run("transfer m.nc few.csv --targets new,ill --row-level --out new.nc") == 0

    transferred = sbmtl.load("new.nc")
    expected = sbmtl.load("m.nc").transfer(few_rows[list("abc")], few_rows[["new", "ill"]])
    assert_allclose(transferred.predict(mixed_study), expected.predict(mixed_study), atol=1e-6)
    sbmtl.write_report(transferred, "r.html")
    assert run("transfer m.nc few.csv --targets a --out new.nc") == 2  # a is a feature


@pytest.fixture
def repeated_measures(write_study):
    """80 patients have five rows each. Heat has a curved effect, and 15 features have none."""
    rng = np.random.default_rng(0)
    patient_of_row = np.repeat(np.arange(80), 5)
    table = pd.DataFrame(rng.normal(size=(80, 15))[patient_of_row]).add_prefix("null")
    table["heat"] = rng.uniform(0, 30, 400)
    table["hours"] = rng.uniform(1, 9, 400)
    patient_effect = rng.normal(size=80)[patient_of_row]
    heat_effect = 2 * np.exp(-(((table["heat"] - 15) / 6) ** 2))
    table["patient"] = [f"Ms {patient:02}" for patient in patient_of_row]
    table["y"] = patient_effect + heat_effect + rng.normal(size=400) / 2
    table["visits"] = rng.poisson(table["hours"] * np.exp(patient_effect / 2 + heat_effect / 2))
    return write_study(table)


@pytest.mark.filterwarnings("always:.*levels of 'patient'")  # the commands print their warnings
@pytest.mark.parametrize("dask", [False, True])
def test_ids_that_repeat_are_a_random_effect_and_are_not_saved(repeated_measures, capsys, dask):
    repeated_measures.to_parquet("study.parquet")
    source = "study.parquet --dask" if dask else "study.csv"
    columns = "--targets y --id patient --ignore heat,visits"
    posterior = fit_and_load(f"{source} {columns}")
    messages = capsys.readouterr().err
    assert "Warning: The levels of 'patient' that have few rows are not saved" in messages
    assert "is a random effect" in messages
    assert not posterior.support().any()
    assert b"Ms 07" not in Path("model.nc").read_bytes()
    predictions = printed_table("predict model.nc study.csv", capsys)
    assert predictions["y_sd"].mean() == pytest.approx(repeated_measures["y"].std(), rel=0.1)

    without_random_effect = fit_and_load(f"study.csv {columns} --no-random-effects")
    assert not without_random_effect.model.random_effects
    assert not without_random_effect.support().any()
    assert "design effect" in capsys.readouterr().err


def test_curves_random_effects_and_exposure_work_together(repeated_measures, capsys):
    posterior = fit_and_load(
        "study.csv --targets y,visits --random-effects patient --exposure hours --smooth "
        "--report r.html --likelihood visits=poisson --row-level"
    )
    assert np.array(posterior.feature_names)[posterior.support()].tolist() == ["heat"]

    known_patients = printed_table("predict model.nc study.csv", capsys)
    assert np.std(known_patients["y"] - repeated_measures["y"]) < 0.55
    repeated_measures.drop(columns="patient").to_csv("new.csv", index=False)
    new_patients = printed_table("predict model.nc new.csv", capsys)
    assert (new_patients["y_sd"] > 1.5 * known_patients["y_sd"]).all()

    page = Path("r.html").read_text("utf-8")
    for words in ("<h2>Curves", "Curved: heat.", "on 80 held-out rows"):
        assert words in page
    held_out_error = float(re.search(r'>y</td>.*RMSE\)">([\d.]+)<', page)[1])
    assert held_out_error > 0.85  # as for new patients, because whole patients are held out
