"""Every file that a release wrote opens whole."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from recording import FIXTURES, file_results, new_rows, recorded

import sbmtl
from sbmtl._cli.main import main

FORMAT_1 = "wide means_only correlated grouped_vi own_prior correlated_nuts means_only_nuts"
FORMAT_1 += " offsets_only"
FORMAT_2 = "ep means_only vi gibbs nuts transfer wide signals known_groups"
NEW_IN_FORMAT_3 = """groups_guide gibbs_background annotations by_group_network coupled
shared_counts smooth subjects many_subjects screened"""
FILES = [
    *((1, name) for name in FORMAT_1.split()),
    *((version, name) for version in (2, 3) for name in FORMAT_2.split()),
    *((3, name + ending) for name in NEW_IN_FORMAT_3.split() for ending in ("", "_row_level")),
]


def without_signal_numbers(results):
    """Number the signals in the order of their features, and sort the lines of their table."""
    plain = dict(results)
    if "signals" in results:
        lines = str(results["signals"]).splitlines()
        plain["signals"] = np.array(sorted(line.split(",", 1)[1] for line in lines))
    if (numbers := results.get("summary's signal")) is not None:
        plain["summary's signal"] = np.where(numbers < 0, -1, pd.factorize(numbers)[0])
    return plain


@pytest.mark.parametrize(("version", "name"), FILES)
def test_a_file_gives_what_it_gave(version, name):
    expected = recorded(f"format{version}.npz", name)
    found = file_results(sbmtl.load(FIXTURES / f"format{version}_{name}.nc"), new_rows(expected))
    if name == "signals":  # its sets are found from its draws, and some of them tie
        found, expected = map(without_signal_numbers, (found, expected))
    for key, values in expected.items():
        if values.dtype.kind == "U":
            assert_array_equal(found[key], values, err_msg=key)
        else:
            assert_allclose(found[key], values, rtol=1e-9, atol=1e-12, err_msg=key)


@pytest.mark.parametrize("method", ["vi", "ep", "nuts"])
def test_format_1_with_named_columns(method):
    posterior = sbmtl.load(FIXTURES / f"format1_{method}.nc")
    expected = pd.read_csv(FIXTURES / "format1.csv")
    mean, std = posterior.predict(expected, return_std=True)
    assert_allclose(mean, expected.filter(regex=f"^{method}_").iloc[:, : mean.shape[1]], rtol=1e-9)
    assert_allclose(std, expected.filter(regex=f"^{method}_").iloc[:, mean.shape[1] :], rtol=1e-9)
    assert posterior.to_arviz()["posterior"]["W"].shape[2:] == posterior.coef.shape


@pytest.mark.parametrize("command", ["predict", "summary"])
@pytest.mark.parametrize(
    ("version", "table"), [(1, "study.csv"), (2, "study_de.csv"), (3, "study_de.csv")]
)
def test_a_file_from_the_command_line(command, version, table, tmp_path, monkeypatch):
    monkeypatch.chdir(FIXTURES)
    inputs = [f"format{version}_command_line.nc", *([table] if command == "predict" else [])]
    assert main([command, *inputs, "--out", str(tmp_path / "a")]) == 0
    expected = pd.read_csv(f"format{version}_command_line_{command}.csv")
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "a"), expected, rtol=1e-9)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The levels of .* few rows")
@pytest.mark.parametrize(("version", "name"), FILES)
def test_a_file_that_is_saved_again_loses_nothing(version, name, tmp_path):
    old = sbmtl.load(FIXTURES / f"format{version}_{name}.nc")
    X = new_rows(recorded(f"format{version}.npz", name))
    old.save(tmp_path / "m.nc", row_level=True)
    new = sbmtl.load(tmp_path / "m.nc")
    assert (new.model, new.notices) == (old.model, old.notices)
    assert_array_equal(new.predict(X, return_std=True), old.predict(X, return_std=True))
    pd.testing.assert_frame_equal(new.summary("weight"), old.summary("weight"))
    old.save(tmp_path / "m.nc")
    assert_array_equal(sbmtl.load(tmp_path / "m.nc").coef_std, old.coef_std)
