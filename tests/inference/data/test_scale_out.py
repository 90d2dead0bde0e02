"""Merged statistics and a real Dask cluster give the fit that memory gives."""

import os
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import fit, small_problem
from numpy.testing import assert_allclose
from scipy import sparse

import sbmtl
from sbmtl._cli.main import main
from sbmtl.inference.data import rows

X, Y, _ = small_problem(120)


def test_merged_statistics_are_exact_far_from_the_origin():
    weights = np.random.default_rng(0).random(120)
    parts = [slice(0, 1), slice(1, 50), slice(50, 120)]
    total = sum(
        sbmtl.Statistics.from_data(X[p] + 1e8, Y[p], sample_weight=weights[p]) for p in parts
    )
    expected = np.cov(np.hstack([X, Y]).T, aweights=weights, ddof=0) * weights.sum()
    assert_allclose(total.cross_products, expected, atol=1e-5)
    assert_allclose(total.y_mean, np.average(Y, 0, weights))
    with pytest.raises(ValueError, match="same columns"):
        total.merge(sbmtl.Statistics.from_data(X[:, :2], Y))
    with pytest.raises(ValueError, match="complete targets"):
        sbmtl.Statistics.from_data(X, np.where(Y > 3, np.nan, Y))


@pytest.mark.parametrize("method", ["vi", "ep"])
def test_statistics_stand_in_for_the_rows(method):
    total = sbmtl.Statistics.from_data(X[:70], Y[:70]) + sbmtl.Statistics.from_data(X[70:], Y[70:])
    assert_allclose(fit(method, total, None).coef_std, fit(method, X, Y).coef_std, atol=1e-6)


def test_tall_sparse_rows_are_streamed(monkeypatch):
    features, targets, _ = small_problem(700)
    whole = fit("ep", features, targets > 0, likelihood="probit")
    densified, toarray = [], sparse.csr_array.toarray
    monkeypatch.setattr(rows, "_CHUNK_CELLS", 100)
    monkeypatch.setattr(
        sparse.csr_array, "toarray", lambda m: densified.append(m.shape[0]) or toarray(m)
    )
    streamed = fit("ep", sparse.csr_array(features), targets > 0, likelihood="probit")
    assert max(densified) <= 256
    assert_allclose(streamed.coef, whole.coef, atol=1e-7)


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
    with client.as_current():
        on_cluster = sbmtl.SparseMultiTaskRegressor().fit(
            da.from_array(X, (50, 4)), da.from_array(Y, 30)
        )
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

    def read(part, folder=str(tmp_path)):
        """Kill this worker at the twentieth read, which is some iterations in."""
        with Path(folder, "reads").open("a") as log:
            log.write(".")
        if Path(folder, "reads").stat().st_size >= 20 and not Path(folder, "killed").exists():
            Path(folder, "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return part

    def coef(rows, targets):
        if noise == "auto":
            return sbmtl.SparseMultiTaskClassifier().fit(rows, targets).coef_
        model = sbmtl.Model(sbmtl.priors.VarianceGamma(), likelihood="probit", noise=noise)
        return sbmtl.fit_ep(model, rows, targets).coef

    lazy, lazy_labels = dd.from_pandas(features, 3), dd.from_pandas(labels, 3)
    with client.as_current():
        on_cluster = coef(lazy.map_partitions(read, meta=lazy._meta), lazy_labels)
        assert (tmp_path / "killed").exists()
    with dask.config.set(scheduler="synchronous"):
        assert_allclose(on_cluster, coef(lazy, lazy_labels), atol=1e-7)
    assert_allclose(on_cluster, coef(features, labels), atol=1e-7 if noise == "per_task" else 1e-3)
