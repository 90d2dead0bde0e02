"""Rows on a real Dask cluster give the fit that rows in memory give."""

import os
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import small_problem
from numpy.testing import assert_allclose

import sbmtl
from sbmtl._cli.main import main

X, Y, _ = small_problem(120)


@pytest.fixture(scope="module")
def client():
    distributed = pytest.importorskip("distributed", reason="needs the dask extra")
    options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Port 8787")
def test_cluster_fits_arrays_and_parquet_from_the_command_line(client, tmp_path):
    import dask.array as da
    import dask.dataframe as dd

    expected = sbmtl.SparseMultiTaskRegressor().fit(X, Y)
    lazy_X = da.from_array(X, chunks=(50, 4))
    lazy_Y = da.from_array(Y, chunks=30)
    with client.as_current():
        on_cluster = sbmtl.SparseMultiTaskRegressor().fit(lazy_X, lazy_Y)
    assert_allclose(on_cluster.coef_, expected.coef_, atol=1e-7)

    frame = pd.DataFrame(np.hstack([X, Y]), columns=[*"abcdef", "y0", "y1", "y2"])
    dd.from_pandas(frame, 3).to_parquet(tmp_path / "rows")
    command = ["fit", tmp_path / "rows", "--targets", "y*", "--out", tmp_path / "m.nc", "--dask"]
    assert main([*map(str, command), "--scheduler", client.scheduler.address]) == 0
    assert_allclose(sbmtl.load(tmp_path / "m.nc").coef, expected.coef_, atol=1e-7)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:Port 8787")
@pytest.mark.parametrize("noise", ["per_task", "auto"])
def test_labels_and_gaps_survive_a_worker_killed_midway(client, tmp_path, noise):
    """Rows in memory keep their factors between iterations, and so stop at a nearby point."""
    import dask
    import dask.dataframe as dd

    features = pd.DataFrame(X[:, :4]).rename(columns=str).assign(site=np.repeat(list("abc"), 40))
    labels = pd.DataFrame(np.where(Y > 0, "yes", "no")).rename(columns=str).mask(np.abs(Y) < 0.2)

    def read_partition(partition, folder=str(tmp_path)):
        """Kill this worker at the twentieth read, which is some iterations in."""
        with Path(folder, "reads").open("a") as log:
            log.write(".")
        if Path(folder, "reads").stat().st_size >= 20 and not Path(folder, "killed").exists():
            Path(folder, "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return partition

    def fit_coef(rows, targets):
        if noise == "auto":
            return sbmtl.SparseMultiTaskClassifier(tol=1e-4).fit(rows, targets).coef_
        model = sbmtl.Model(sbmtl.priors.VarianceGamma(), likelihood="probit", noise=noise)
        return sbmtl.fit_ep(model, rows, targets).coef

    lazy = dd.from_pandas(features, 3)
    lazy_labels = dd.from_pandas(labels, 3)
    with client.as_current():
        on_cluster = fit_coef(lazy.map_partitions(read_partition, meta=lazy._meta), lazy_labels)
        assert (tmp_path / "killed").exists()
    with dask.config.set(scheduler="synchronous"):
        assert_allclose(on_cluster, fit_coef(lazy, lazy_labels), atol=1e-7)
    tolerance = 1e-7 if noise == "per_task" else 1e-3
    assert_allclose(on_cluster, fit_coef(features, labels), atol=tolerance)
