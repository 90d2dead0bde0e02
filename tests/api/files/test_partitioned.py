"""A folder that stays on disk is read as it would be in memory."""

from pathlib import Path

import numpy as np
import pytest
from file_helpers import run_command, study
from numpy.testing import assert_allclose

import sbmtl


@pytest.mark.parametrize(
    ("options", "positive"),
    [
        ("--targets y --categorical site --na-values=-999", []),
        pytest.param("--targets ill,one --ignore a,y", ["case", "1"], marks=pytest.mark.full),
        pytest.param(
            "--targets ill --ignore a,y --positive control", ["control"], marks=pytest.mark.full
        ),
    ],
)
@pytest.mark.filterwarnings("default:EP did not converge", "default:The effect of 'site' is curved")
def test_dask_decides_as_memory_does(options, positive, monkeypatch):
    """The site separates ``ill``, whose weight then grows for hundreds of passes. Both fits stop
    at the same one.
    """
    monkeypatch.setitem(sbmtl.fit_ep.__kwdefaults__, "max_iter", 25)
    dd = pytest.importorskip("dask.dataframe", reason="needs the dask extra")
    frame = study().assign(ill=np.resize(["case", "control", "control"], 60), one=np.arange(60) % 2)
    frame.loc[3:6, "a"] = -999
    dd.from_pandas(frame.sort_values("ill", ignore_index=True), 2).to_parquet("rows")
    assert run_command(f"fit rows --id id {options} --method ep --out m.nc") == 0
    assert run_command(f"fit rows --id id {options} --method ep --out d.nc --dask") == 0
    in_memory = sbmtl.load("m.nc")
    on_dask = sbmtl.load("d.nc")
    assert [pair[1] for pair in on_dask.classes.values()] == positive
    assert on_dask.classes == in_memory.classes
    assert on_dask.feature_names == in_memory.feature_names
    assert on_dask.converged == in_memory.converged
    assert_allclose(on_dask.coef, in_memory.coef, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("option", ["", "--dask"])
def test_a_folder_can_be_partitioned_by_a_column_and_differ_in_its_files(option):
    frame = study()[["a", "income", "marker", "y"]].sort_values("marker", ignore_index=True)
    frame["marker"] = frame["marker"].replace({"+": "high", "-": "low"})
    frame.loc[frame["marker"] == "low", "income"] = np.nan
    for marker, rows in frame.groupby("marker"):
        Path(f"rows/marker={marker}").mkdir(parents=True)
        rows.drop(columns="marker").dropna(axis=1).to_parquet(f"rows/marker={marker}/0.parquet")
    frame.to_parquet("whole.parquet")
    assert run_command(f"fit rows --targets y --out parts.nc {option}") == 0
    assert run_command(f"fit whole.parquet --targets y --out whole.nc {option}") == 0
    of_parts, of_whole = (sbmtl.load(f"{name}.nc").summary()["coef"] for name in ("parts", "whole"))
    assert_allclose(of_parts[of_whole.index], of_whole, rtol=1e-3)
