"""A Parquet set several times the memory limit of a two-worker Dask cluster on this machine.

python benchmarks/out_of_core.py [--partitions 160]
"""

import argparse
import tempfile
import time
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
from dask.distributed import Client, LocalCluster
from isolation import peak_gigabytes
from tables import Table

import sbmtl

ROWS_PER_PARTITION, WORKER_LIMIT = 40_000, 0.8e9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--partitions", type=int, default=160)
    n_partitions, rng = parser.parse_args().partitions, np.random.default_rng(0)
    coef = sbmtl.datasets.simulate(10, 100, 10, 10).coef
    features, targets = [f"x{j}" for j in range(100)], [f"y{p}" for p in range(10)]
    options = {"host": "127.0.0.1", "dashboard_address": None, "memory_limit": WORKER_LIMIT}
    with tempfile.TemporaryDirectory() as folder:
        for part in range(n_partitions):
            X = rng.normal(size=(ROWS_PER_PARTITION, 100))
            rows = np.hstack([X, X @ coef.T + rng.normal(size=(len(X), 10))])
            frame = pd.DataFrame(rows, columns=features + targets)
            frame.to_parquet(
                Path(folder, f"{part:04}.parquet"), compression=None, use_dictionary=False
            )
        size = sum(path.stat().st_size for path in Path(folder).iterdir())
        with (
            LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
            Client(cluster) as client,
        ):
            frame, start = dd.read_parquet(folder), time.perf_counter()
            fitted = sbmtl.SparseMultiTaskRegressor().fit(frame[features], frame[targets])
            seconds, peaks = time.perf_counter() - start, client.run(peak_gigabytes)
    headings = "Rows", "File, GB", "Seconds", "Peak GB per worker", "Largest error of a weight"
    Table("out-of-core", *headings).add(
        f"{n_partitions * ROWS_PER_PARTITION:,}",
        f"{size / 1e9:.1f}",
        f"{seconds:.0f}",
        f"{max(peaks.values()):.2f}",
        f"{np.abs(fitted.coef_ - coef).max():.4f}",
    )


if __name__ == "__main__":
    main()
