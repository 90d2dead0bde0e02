"""The commands, the report and the plots."""

import io
import subprocess
import sys
from html.parser import HTMLParser
from urllib.error import URLError

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from helpers import fit, small_problem
from numpy.testing import assert_allclose

import sbmtl
from sbmtl import plots
from sbmtl._cli import multilabel, reproduce
from sbmtl._cli.main import main

HOSTILE = "=1+1 <script>$x^$"


def run(*words):
    return main([str(word) for word in words])


def tags(path):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(path.read_text(encoding="utf-8"))
    return found


@pytest.fixture
def study(tmp_path):
    X, Y, _ = small_problem(80)
    frame = pd.DataFrame(
        {"id": [f"{i:03}" for i in range(80)], HOSTILE: X[:, 0], "b": X[:, 1], "c": X[:, 2]}
    )
    frame = frame.assign(
        site=np.resize(list("xyz"), 80), level=Y[:, 0], ill=np.where(Y[:, 1] > 0, "Yes", "No")
    )
    frame.loc[:4, "c"] = frame.loc[10:19, "level"] = frame.loc[20:24, "ill"] = np.nan
    frame.to_csv(tmp_path / "study.csv", index=False)
    return frame


def test_fit_predict_summary_and_report(study, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert (
        run(
            "fit",
            "study.csv",
            "--targets",
            "level,ill",
            "--id",
            "id",
            "--out",
            "m.nc",
            "--report",
            "r.html",
        )
        == 0
    )
    out, err = capsys.readouterr()
    assert "2 of 6 features selected" in out
    assert "5 missing feature values" in err
    assert "counting 'Yes' as 1" in err

    study.iloc[:, ::-1].to_csv("new.csv", index=False)
    assert run("predict", "m.nc", "new.csv") == 0
    table = pd.read_csv(io.StringIO(capsys.readouterr().out), dtype={"id": str})
    assert list(table) == ["id", "level", "level_sd", "ill"]
    assert list(table["id"]) == list(study["id"])
    dataset = sbmtl.read_dataset("study.csv", "level,ill", id="id")
    fitted = sbmtl.fit_dataset(dataset).predict(dataset.X)
    assert_allclose(table["level"][5:], fitted[5:, 0], atol=1e-9)
    # The file has neither the imputer nor the covariances of the weights. The label is separable.
    assert_allclose(table["level"][:5], fitted[:5, 0], atol=0.01)
    assert_allclose(table["ill"], fitted[:, 1], atol=0.05)
    assert table["level"].corr(study["level"]) > 0.9

    assert run("summary", "m.nc", "--out", "effects.csv") == 0
    effects = pd.read_csv("effects.csv")
    assert len(effects) == 6 * 2
    assert effects["feature"][0] == f"'{HOSTILE}"
    page = tags(tmp_path / "r.html")
    assert not {"script", "link"} & {tag for tag, _ in page}
    assert [a["src"][:10] for tag, a in page if tag == "img"] == ["data:image"] * 6


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("fit absent.csv --targets a --out m.nc", "no file absent.csv"),
        ("fit study.csv --out m.nc", "--targets"),
        ("fit study.csv --targets levle --out m.nc", "no column 'levle'"),
        ("fit study.csv --targets level --out study.csv", "would destroy"),
        ("fit study.csv --targets level --out no/m.nc", "does not exist"),
        ("fit study.csv --targets level --out m.nc --rank -1", "rank must be"),
        ("fit study.csv --targets level --out m.nc --holdout 1", "--holdout"),
        ("predict study.csv study.csv", "not a model saved by sbmtl"),
    ],
)
def test_a_mistake_gives_one_message_and_status_2(
    words, cause, study, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert run(*words.split()) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("sbmtl: error:")) == ("", 1)
    assert cause in err


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:(Target|Feature) .* robust standard deviations")
@pytest.mark.parametrize(
    ("train", "test", "options", "shape"),
    [
        ("yeast-train.arff.gz", "yeast-test.arff.gz", [], (917, 14)),
        ("flags-train.arff", "flags-test.arff", [], (65, 7)),
        ("scpf.arff", "scpf.arff", ["--targets", "num_*"], (1137, 6)),
    ],
)
def test_fit_then_predict_on_published_files(train, test, options, shape, data_folder, tmp_path):
    saving = "--out", tmp_path / "m.nc", "--row-level"
    assert run("fit", data_folder / "arff" / train, *saving, *options) == 0
    assert (
        run("predict", tmp_path / "m.nc", data_folder / "arff" / test, "--out", tmp_path / "p.csv")
        == 0
    )
    table = pd.read_csv(tmp_path / "p.csv").dropna()
    assert table.shape == shape
    training, new = (
        sbmtl.read_dataset(data_folder / "arff" / f, options[1:]) for f in (train, test)
    )
    assert_allclose(table[list(new.Y)], sbmtl.fit_dataset(training).predict(new.X), atol=1e-9)
    truth = new.Y.to_numpy(float)
    guesses = table[list(new.Y)].to_numpy(), training.Y.to_numpy(float).mean(0)
    error, without_features = (np.mean((guess - truth) ** 2) for guess in guesses)
    assert error < 0.95 * without_features


@pytest.mark.slow
@pytest.mark.parametrize(("name", "least"), [("yeast", (0.798, 0.832)), ("scene", (0.893, 0.929))])
def test_table_1(name, least, data_folder):
    X, Y, train = multilabel.load_multilabel(name, data_folder)
    posterior = reproduce.fit_labels(sbmtl.priors.Laplace(), X[train], Y[train])
    scores = multilabel.scores(Y[~train], posterior.predict(X[~train]))
    assert scores["accuracy"] >= least[0]
    assert scores["micro AUC"] >= least[1]


@pytest.mark.parametrize(
    ("method", "prior", "fitted"),
    [
        ("ep", "GroupLasso", sbmtl.priors.GroupLasso),
        pytest.param("vi", "laplace", sbmtl.priors.Laplace, marks=pytest.mark.slow),
        pytest.param("nuts", "laplace", sbmtl.priors.Laplace, marks=pytest.mark.slow),
    ],
)
def test_method_prior_and_means_only(method, prior, fitted, study, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    study = study.dropna(subset="level").drop(columns=["site", "ill"]).reset_index(drop=True)
    study.to_csv("study.csv", index=False)
    options = ["--method", method, "--prior", prior, "--rank", 0, "--means-only", "--out", "m.nc"]
    assert run("fit", "study.csv", "--targets", "level", "--id", "id", *options) == 0
    posterior = sbmtl.load("m.nc")
    assert (posterior.method, type(posterior.model.prior)) == (method, fitted)
    capsys.readouterr()
    assert run("predict", "m.nc", "study.csv") == 0
    out, err = capsys.readouterr()
    table = pd.read_csv(io.StringIO(out))
    assert table["level"].corr(study["level"]) > 0.9
    assert table["level_sd"][study.notna().all(axis=1)].nunique() == 1
    assert "Means only" in err


@pytest.mark.full
def test_figure_2(tmp_path):
    assert run("reproduce", "figure2", "--repeats", 1, "--out", tmp_path) == 0
    errors = pd.read_csv(tmp_path / "figure2.csv").query("rows >= 50")
    assert errors["sbmtl"].between(errors["true W"], errors["least squares"]).all()
    assert plt.imread(tmp_path / "figure2.png").std() > 0


def test_reproduce_says_what_to_do_offline(tmp_path, capsys, monkeypatch):
    def offline(**options):
        raise URLError("no network")

    monkeypatch.delenv("SBMTL_DATA", raising=False)
    monkeypatch.setattr(multilabel, "fetch_openml", offline)
    assert run("reproduce", "table1", "--out", tmp_path) == 2
    assert "pass it as --data" in capsys.readouterr().err


def test_plots_label_rows_with_the_users_names():
    X, Y, _ = small_problem()
    frame = pd.DataFrame(X, columns=[HOSTILE, *"bcdef"])
    fits = {method: fit(method, frame, Y) for method in ("vi", "ep")}
    gamma, weights = plots.plot_gamma(fits), plots.plot_weights(fits, features=["b"])
    assert gamma.axes[0].get_xscale() == "log"
    assert {text.get_text() for text in gamma.axes[0].get_yticklabels()} == {
        HOSTILE.replace("$", r"\$"),
        *"bcdef",
    }
    assert {text.get_text() for text in weights.axes[0].get_yticklabels()} == {
        "b → y0",
        "b → y1",
        "b → y2",
    }
    hinton = plots.plot_hinton(fits["vi"])
    sides = np.array([np.ptp(path.vertices[:, 0]) for path in hinton.collections[0].get_paths()])
    assert_allclose(
        sides**2 / sides.max() ** 2, np.abs(fits["vi"].coef).ravel() / np.abs(fits["vi"].coef).max()
    )
    for figure in (gamma, weights, hinton.figure):
        figure.canvas.draw()
    plt.close("all")


def test_help_imports_nothing_heavy():
    code = (
        "import sys, sbmtl._cli.main as m; m._parser(); print(*{'jax', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b""


@pytest.mark.parametrize("test_rows_first", [False, True])
def test_the_standard_split_is_found_in_a_download(test_rows_first, monkeypatch):
    X = np.ones((2417, 2))
    X[917 * test_rows_first] = 0.0937, 0.139771
    download = pd.DataFrame(X), pd.DataFrame({"label": ["TRUE"] * 2417})
    monkeypatch.delenv("SBMTL_DATA", raising=False)
    monkeypatch.setattr(multilabel, "fetch_openml", lambda **options: download)
    train = multilabel.load_multilabel("yeast", None)[2]
    assert (train.sum(), train.argmax()) == (1500, 917 * test_rows_first)
    with pytest.raises(ValueError, match="does not show the standard split"):
        multilabel.load_multilabel("scene", None)


def test_copies_get_signals_on_the_command_line_and_in_the_report(study, tmp_path, capsys):
    frame = study.dropna().assign(copy=study[HOSTILE] * 2, sex=np.resize(["f", "m"], 80)[:60])
    frame["level"] += 3 * (frame["sex"] == "m") + 3 * (frame["site"] == "x")
    frame.drop(columns=["id", "ill"]).to_csv(tmp_path / "linked.csv", index=False)
    model, report = tmp_path / "m.nc", tmp_path / "r.html"
    assert (
        run(
            "fit", tmp_path / "linked.csv", "--targets", "level", "--out", model, "--report", report
        )
        == 0
    )
    assert "4 signal(s)" in capsys.readouterr().out
    assert run("signals", model, "--coverage", 0.9) == 0
    sets = pd.read_csv(io.StringIO(capsys.readouterr().out))["features"]
    assert {HOSTILE, "copy"} in [set(text.lstrip("'").split("; ")) for text in sets]
    page = report.read_text("utf-8")
    assert page.index("<h2>Signals") == page.index("<h2>")
    assert all(text in page for text in ("4 signals", "sex=m rather than f", "an average site"))
    assert "script" not in dict(tags(report))
    assert len(plots.plot_signals(sbmtl.load(model)).collections) == 1 + 4
    plt.close("all")


def test_the_report_counts_neither_a_copy_nor_a_chance_win(tmp_path):
    X, Y, _ = small_problem(400)
    X[:, 5], Y[:, 2] = X[:, 0], np.random.default_rng(1).normal(size=400)
    posterior = fit("ep", X[:200], Y[:200])
    guess = posterior.predict(X[200:])[:, 2]
    gain = guess - Y[:200, 2].mean()  # noise that is orthogonal to this leaves the fit a tiny win
    Y[200:, 2] += guess - gain * (Y[200:, 2] @ gain) / (gain @ gain)
    assert np.mean((Y[200:, 2] - guess) ** 2) < np.mean((Y[200:, 2] - Y[:200, 2].mean()) ** 2)
    sbmtl.write_report(posterior, tmp_path / "r.html", X[200:], Y[200:])
    page = (tmp_path / "r.html").read_text("utf-8")
    assert all(text in page for text in ("1 of 6 features", "2 signals", "2 of 3</strong>"))
