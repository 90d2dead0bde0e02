"""Each study is written as study.csv, in a temporary folder that becomes the working directory."""

import numpy as np
import pandas as pd
import pytest
from cli_helpers import HOSTILE_NAME
from helpers import small_problem


@pytest.fixture
def write_study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(table):
        table.to_csv("study.csv", index=False)
        return table

    return write


@pytest.fixture
def messy_study(write_study):
    """It has ids, a hostile name, a category, a label, and missing features and targets."""
    X, Y, _ = small_problem(80)
    table = pd.DataFrame(
        {
            "id": [f"{row:03}" for row in range(80)],
            HOSTILE_NAME: X[:, 0],
            "b": X[:, 1],
            "c": X[:, 2],
            "site": np.resize(list("xyz"), 80),
            "level": Y[:, 0],
            "ill": np.where(Y[:, 1] > 0, "Yes", "No"),
        }
    )
    table.loc[:4, "c"] = np.nan
    table.loc[10:19, "level"] = np.nan
    table.loc[20:24, "ill"] = np.nan
    return write_study(table)


@pytest.fixture
def mixed_study(write_study):
    """Its targets are a count, a value with a limit of detection, a grade and a class."""
    rng = np.random.default_rng(0)
    features = pd.DataFrame(rng.normal(size=(120, 3)).round(3), columns=list("abc"))
    latent = features[["a"]].to_numpy() + rng.normal(size=(120, 3))
    lead = np.exp(latent[:, 0]).round(3)
    visits = rng.poisson(np.exp(0.7 * features["a"]))
    grade_codes = np.digitize(latent[:, 1], [-0.5, 0.7])
    colour_codes = (features + rng.normal(size=(120, 3))).to_numpy().argmax(axis=1)
    table = features.assign(
        visits=visits,
        lead=np.where(lead < 0.5, "<0.5", lead.astype(str)),
        grade=np.array(["low", "mid", "top"])[grade_codes],
        colour=np.array(["red", "blue", "green"])[colour_codes],
    )
    return write_study(table)


@pytest.fixture
def curved_study(write_study):
    """Its target y is curved in a and b, and its count of visits depends on c."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.uniform(-2, 2, (200, 3)), columns=list("abc"))
    table["y"] = np.cos(2 * table[["a", "b"]]).sum(axis=1) + rng.normal(0, 0.3, 200)
    table["visits"] = rng.poisson(np.exp(table["c"] / 2))
    return write_study(table)
