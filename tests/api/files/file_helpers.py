"""These are the tables and helpers that the tests of reading files share."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.testing import assert_array_equal

import sbmtl
from sbmtl._cli.main import main

N_ROWS = 30
IDS = [f"s{row}" for row in range(N_ROWS)]

# BASE has features a and b with four decimals, and a target y of about 2a − b.
_rng = np.random.default_rng(0)
BASE = pd.DataFrame(_rng.normal(size=(N_ROWS, 2)).round(4), columns=["a", "b"])
BASE["y"] = (2 * BASE["a"] - BASE["b"] + _rng.normal(size=N_ROWS) / 10).round(2)
# This is the index of a table that was filtered and shuffled.
OLD_INDEX = _rng.permutation(N_ROWS) * 7

# ROUNDED has features a and b with two decimals, and a target y of about 2a.
_rng = np.random.default_rng(0)
ROUNDED = pd.DataFrame({name: _rng.normal(size=N_ROWS).round(2) for name in ("a", "b")})
ROUNDED["y"] = (2 * ROUNDED["a"] + 0.1 * _rng.normal(size=N_ROWS)).round(2)
# Many rows of this table have only minus signs.
MARKERS = pd.DataFrame(_rng.choice(["+", "-"], (200, 3), p=[0.3, 0.7]), columns=["u", "v", "y"])

# This file has an id, numbers, a category, a label, missing values and accented letters.
CLEAN = """sample,dose,site,größe,ill
a1,1.5,north,2.25,yes
a2,2.5,süd,3.5,no
a3,,north,1.75,yes
a4,1200.5,east,,no
"""


def plink_style_table():
    """Give BASE with PLINK's ids, a status, and −9 as both a missing code and an ordinary value."""
    table = BASE.assign(ill=np.resize([1, 2], N_ROWS), change=np.arange(-20, 10))
    table.loc[[3, 7], ["a", "y", "ill"]] = -9
    ids = pd.DataFrame({"#FID": np.arange(N_ROWS) // 3, "IID": IDS})
    return pd.concat([ids, table], axis=1)


def study():
    """Give a table whose every column could be read in another way if only a few rows were seen."""
    n_rows = 60
    rng = np.random.default_rng(1)
    frame = pd.DataFrame({"id": [f"{7 * row:05}" for row in range(n_rows)]})
    frame["a"] = rng.normal(size=n_rows).round(3)
    frame["income"] = rng.integers(1001, 9999, n_rows).astype(float)
    frame["site"] = np.resize(["01", "02", "10"], n_rows)
    frame["marker"] = rng.choice(["+", "-"], n_rows)
    frame["grade"] = np.resize(["average", "NA", "good", "good"], n_rows)
    frame["flag"] = rng.random(n_rows) < 0.5
    effects = (
        2 * frame["a"] + frame["income"] / 2000 + (frame["site"] == "02") + (frame["marker"] == "+")
    )
    return frame.assign(y=(effects + 0.3 * rng.normal(size=n_rows)).round(2))


def save(content, name="data.csv", *, index=False, **csv_options):
    """Write a frame as CSV, or text as UTF-8, or bytes. Return the file's name."""
    if isinstance(content, pd.DataFrame):
        content = content.to_csv(index=index, **csv_options)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def read_content(content, name="data.csv", targets="größe,ill", **options):
    """Save a file and read it, by default with the targets of CLEAN."""
    return sbmtl.read_dataset(save(content, name), targets, **options)


def read_with_column(values, **options):
    """Read ROUNDED with a further column c, which repeats these values."""
    return read_content(ROUNDED.assign(c=np.resize(values, N_ROWS)), targets="y", **options)


def notices_of(dataset):
    return "\n".join(dataset.notices)


def assert_is_base(dataset):
    assert_array_equal(dataset.X, BASE[["a", "b"]])
    assert list(dataset.X) == ["a", "b"]
    assert_array_equal(dataset.Y["y"], BASE["y"])


def assert_is_clean(dataset):
    assert list(dataset.X) == ["dose", "site"]
    assert_array_equal(dataset.X["dose"], [1.5, 2.5, np.nan, 1200.5])
    assert list(dataset.X["site"]) == ["north", "süd", "north", "east"]
    assert_array_equal(dataset.Y["größe"], [2.25, 3.5, 1.75, np.nan])
    assert list(dataset.Y["ill"].cat.codes) == [1, 0, 1, 0]
    assert dataset.likelihood == ("gaussian", "probit")


def fit_and_reload(dataset):
    sbmtl.fit_dataset(dataset).save("model.nc")
    return sbmtl.load("model.nc")


def run_command(command):
    return main(command.split())


def predict_from_command_line(arguments, capsys):
    """Give what ``sbmtl predict`` writes for the model m.nc."""
    capsys.readouterr()
    assert run_command(f"predict m.nc {arguments}") == 0
    return pd.read_csv(io.StringIO(capsys.readouterr().out))
