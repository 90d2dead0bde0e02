"""Every file that a release wrote opens whole."""

import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from recording import FIXTURES, file_results, recorded

import sbmtl
from sbmtl._cli.main import main

NAMES = [
    *("wide", "means_only", "correlated", "grouped_vi", "own_prior"),
    *("correlated_nuts", "means_only_nuts", "offsets_only"),
]


@pytest.mark.parametrize("name", NAMES)
def test_format_1_gives_what_it_gave(name):
    expected = recorded("format1.npz", name)
    found = file_results(sbmtl.load(FIXTURES / f"format1_{name}.nc"), expected.pop("X"))
    assert set(found) >= set(expected)
    assert_array_equal(found["description"], expected.pop("description"))
    for key, values in expected.items():
        assert_allclose(found[key], values, rtol=1e-9, atol=1e-12, err_msg=key)


@pytest.mark.parametrize("method", ["vi", "ep", "nuts"])
def test_format_1_with_named_columns(method):
    posterior = sbmtl.load(FIXTURES / f"format1_{method}.nc")
    expected = pd.read_csv(FIXTURES / "format1.csv")
    mean, std = posterior.predict(expected, return_std=True)
    assert_allclose(mean, expected.filter(regex=f"^{method}_").iloc[:, : mean.shape[1]], rtol=1e-9)
    assert_allclose(std, expected.filter(regex=f"^{method}_").iloc[:, mean.shape[1] :], rtol=1e-9)
    assert posterior.to_arviz()["posterior"]["W"].shape[2:] == posterior.coef.shape


@pytest.mark.parametrize(("command", "inputs"), [("predict", ["study.csv"]), ("summary", [])])
def test_format_1_from_the_command_line(command, inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(FIXTURES)
    assert main([command, "format1_command_line.nc", *inputs, "--out", str(tmp_path / "a")]) == 0
    expected = pd.read_csv(f"format1_command_line_{command}.csv")
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "a"), expected, rtol=1e-9)
