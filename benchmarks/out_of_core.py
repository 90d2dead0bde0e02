"""Fit a set of Parquet files that is several times larger than the memory of two Dask workers.

    python benchmarks/out_of_core.py [--partitions 160]

The workers run on the same machine as the script.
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

FEATURES = [f"x{j}" for j in range(100)]
TARGETS = [f"y{p}" for p in range(10)]
N_ACTIVE = 10
ROWS_PER_PARTITION = 40_000
# This many partitions take 5.6 GB.
DEFAULT_PARTITIONS = 160
MAX_BYTES_PER_WORKER = 0.8e9


def write_partitions(folder: Path, coef: np.ndarray, n_partitions: int) -> None:
    """Simulate rows with these weights, and write each partition as an uncompressed file."""
    rng = np.random.default_rng(0)
    for partition in range(n_partitions):
        X = rng.normal(size=(ROWS_PER_PARTITION, len(FEATURES)))
        Y = X @ coef.T + rng.normal(size=(ROWS_PER_PARTITION, len(TARGETS)))
        frame = pd.DataFrame(np.hstack([X, Y]), columns=FEATURES + TARGETS)
        frame.to_parquet(folder / f"{partition:04}.parquet", compression=None, use_dictionary=False)


def start_cluster() -> LocalCluster:
    """Start two workers, each with one thread and little memory."""
    return LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        memory_limit=MAX_BYTES_PER_WORKER,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--partitions", type=int, default=DEFAULT_PARTITIONS)
    n_partitions = parser.parse_args().partitions

    # Only the weights of this small simulation are used.
    true_coef = sbmtl.datasets.simulate(10, len(FEATURES), len(TARGETS), N_ACTIVE).coef
    with tempfile.TemporaryDirectory() as folder:
        write_partitions(Path(folder), true_coef, n_partitions)
        n_bytes = sum(path.stat().st_size for path in Path(folder).iterdir())
        with start_cluster() as cluster, Client(cluster) as client:
            frame = dd.read_parquet(folder)
            start = time.perf_counter()
            regressor = sbmtl.SparseMultiTaskRegressor().fit(frame[FEATURES], frame[TARGETS])
            seconds = time.perf_counter() - start
            peak_by_worker = client.run(peak_gigabytes)

    columns = ("Rows", "File, GB", "Seconds", "Peak GB per worker", "Largest error of a weight")
    table = Table("out-of-core", *columns)
    table.add(
        f"{n_partitions * ROWS_PER_PARTITION:,}",
        f"{n_bytes / 1e9:.1f}",
        f"{seconds:.0f}",
        f"{max(peak_by_worker.values()):.2f}",
        f"{np.abs(regressor.coef_ - true_coef).max():.4f}",
    )


if __name__ == "__main__":
    main()
