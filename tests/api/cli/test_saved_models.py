"""The commands predict and score, on a file of new rows."""

import numpy as np
import pandas as pd
import pytest
from cli_helpers import printed_error, printed_table, run
from numpy.testing import assert_allclose

from sbmtl.datasets import simulate


def as_table(X, Y):
    features = pd.DataFrame(X).add_prefix("x")
    return features.assign(a=Y[:, 0], b=Y[:, 1], ill=np.where(Y[:, 2] > 0, "yes", "no"))


@pytest.fixture
def new_rows(write_study):
    """Save a model of two numbers and a label as m.nc, and give rows that it has not seen."""
    data = simulate(60, 8, 3, 3, noise_correlation=0.8, n_test=400)
    write_study(as_table(data.X, data.Y))
    assert run("fit study.csv --targets=a,b,ill --out=m.nc") == 0
    return as_table(data.X_test, data.Y_test)


def test_predict_uses_the_targets_that_a_file_has(new_rows, capsys):
    without_a = new_rows.drop(columns="a").assign(ill=new_rows["ill"].str.upper())
    without_a.to_csv("part.csv", index=False)
    plain = printed_table("predict m.nc part.csv", capsys)
    informed = printed_table("predict m.nc part.csv --given --interval", capsys)
    assert list(plain) == ["a", "a_sd", "b", "b_sd", "ill"]
    assert np.std(informed["a"] - new_rows["a"]) < 0.8 * np.std(plain["a"] - new_rows["a"])
    given_values = np.column_stack([new_rows["b"], new_rows["ill"] == "yes"])
    assert_allclose(informed[["b", "ill"]], given_values, rtol=1e-5)
    assert_allclose(informed["a_upper"] - informed["a_lower"], 3.92 * informed["a_sd"], rtol=1e-3)

    new_rows.filter(like="x").to_csv("none.csv", index=False)
    assert "none of the model's targets" in printed_error("predict m.nc none.csv --given", capsys)


def test_score_measures_what_predict_says(new_rows, capsys):
    new_rows.loc[:9, ["a", "ill"]] = np.nan
    new_rows.to_csv("new.csv", index=False)
    scores = printed_table("score m.nc new.csv", capsys).set_index("task")
    predictions = printed_table("predict m.nc new.csv", capsys)
    assert list(scores["count"]) == [390, 400, 390]

    rmse = np.sqrt(((predictions["a"] - new_rows["a"]) ** 2).mean())
    assert scores["rmse"]["a"] == pytest.approx(rmse, rel=1e-4)
    is_ill = new_rows["ill"] == "yes"
    probability_of_outcome = predictions["ill"].where(is_ill, 1 - predictions["ill"])[10:]
    log_loss = -np.log(probability_of_outcome).mean()
    assert scores["log_loss"]["ill"] == pytest.approx(log_loss, rel=1e-4)

    new_rows.assign(ill="maybe").to_csv("new.csv", index=False)
    assert "'maybe'" in printed_error("score m.nc new.csv", capsys)
