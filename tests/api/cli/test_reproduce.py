"""The paper's experiments, and their data."""

from urllib.error import URLError

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from cli_helpers import run

import sbmtl
from sbmtl._cli import multilabel, reproduce


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "min_accuracy", "min_auc"), [("yeast", 0.798, 0.832), ("scene", 0.893, 0.929)]
)
def test_the_standard_split_gives_the_scores_of_table_1(name, min_accuracy, min_auc, data_folder):
    X, Y, is_training = multilabel.load_multilabel(name, data_folder)
    posterior = reproduce.fit_labels(sbmtl.priors.Laplace(), X[is_training], Y[is_training])
    scores = multilabel.score_labels(Y[~is_training], posterior.predict(X[~is_training]))
    assert scores["accuracy"] >= min_accuracy
    assert scores["micro AUC"] >= min_auc


@pytest.mark.full
def test_the_error_in_figure_2_is_between_the_truths_and_that_of_least_squares(tmp_path):
    assert run("reproduce figure2 --repeats 1 --out", tmp_path) == 0
    errors = pd.read_csv(tmp_path / "figure2.csv").query("rows >= 50")
    assert errors["sbmtl"].between(errors["true W"], errors["least squares"]).all()
    assert plt.imread(tmp_path / "figure2.png").std() > 0


def test_reproduce_says_what_to_do_offline(tmp_path, capsys, monkeypatch):
    def fail_to_download(**options):
        raise URLError("no network")

    monkeypatch.delenv("SBMTL_DATA", raising=False)
    monkeypatch.setattr(multilabel, "fetch_openml", fail_to_download)
    assert run("reproduce table1 --out", tmp_path) == 2
    assert "pass it as --data" in capsys.readouterr().err


@pytest.mark.parametrize("first_training_row", [0, 917], ids=["training first", "test first"])
def test_the_standard_split_is_found_in_a_download(first_training_row, monkeypatch):
    X = np.ones((2417, 2))
    X[first_training_row] = 0.0937, 0.139771  # as Yeast's training rows begin
    download = pd.DataFrame(X), pd.DataFrame({"label": ["TRUE"] * 2417})
    monkeypatch.delenv("SBMTL_DATA", raising=False)
    monkeypatch.setattr(multilabel, "fetch_openml", lambda **options: download)

    is_training = multilabel.load_multilabel("yeast", None).is_training
    assert is_training.sum() == 1500
    assert is_training.argmax() == first_training_row
    with pytest.raises(ValueError, match="does not show the standard split"):
        multilabel.load_multilabel("scene", None)
