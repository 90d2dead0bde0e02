"""Whole genomes, from a PLINK file to a saved model, each in a fresh process.

SBMTL_DATA=DIR python benchmarks/genome.py FOLDER [base tall long sets mice]

The simulated files are kept in FOLDER.
"""

import json
import resource
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from isolation import measure, peak_gigabytes
from tables import Table

N_TASKS, N_CAUSES, N_TEST = 10, 100, 500
BLOCK, N_FOUNDERS = 100, 30


def genotype_blocks(rng, n_rows, n_features):
    """Each block of variants has two of some founders' haplotypes, which share their mutations."""
    for _ in range(n_features // BLOCK):
        founders = np.empty((N_FOUNDERS, BLOCK), np.int8)
        order = rng.random(N_FOUNDERS)
        for j in range(BLOCK):
            order = np.where(rng.random(N_FOUNDERS) < 0.05, rng.random(N_FOUNDERS), order)
            founders[:, j] = order < np.quantile(order, rng.uniform(0.05, 0.5)) + 1e-12
        yield founders[rng.integers(N_FOUNDERS, size=(2, n_rows))].sum(0, dtype=np.int8)


def write_cohort(stem, n_rows, n_features, seed=0):
    """The causes explain 0.3 of each task and a background 0.2. One call in 200 is missing."""
    from bed_reader import create_bed

    rng, n_all = np.random.default_rng(seed), n_rows + N_TEST
    causes = np.sort(rng.choice(n_features, N_CAUSES, replace=False))
    root = np.linalg.cholesky(0.5 + 0.5 * np.eye(N_TASKS))
    parts, names = np.zeros((2, n_all, N_TASKS)), [f"rs{j}" for j in range(n_features)]
    ids = np.array([f"p{i}" for i in range(n_all)])
    properties = {"sid": names, "chromosome": 1 + 22 * np.arange(n_features) // n_features}
    properties |= {"bp_position": 1000 * np.arange(1, n_features + 1)}
    halves = {"": slice(n_rows), "-test": slice(n_rows, None)}
    files = [
        create_bed(f"{stem}{end}.bed", len(ids[rows]), n_features, properties | {"iid": ids[rows]})
        for end, rows in halves.items()
    ]
    for b, block in enumerate(genotype_blocks(rng, n_all, n_features)):
        z = (block - block.mean(0, np.float32)) / block.std(0, np.float32).clip(1e-9)
        own = causes[causes // BLOCK == b] % BLOCK
        for part, columns in zip(parts, (z[:, own], z), strict=True):
            part += columns @ (rng.normal(size=(columns.shape[1], N_TASKS)) @ root.T)
        block.flat[rng.integers(block.size, size=block.size // 200)] = -127
        for file, rows in zip(files, halves.values(), strict=True):
            for column in np.ascontiguousarray(block[rows].T):
                file.write(column)
    for file in files:
        file.close()
    signal = np.tensordot(np.sqrt([0.3, 0.2]), parts / parts.std(1, keepdims=True), 1)
    Y = pd.DataFrame(signal + 0.5**0.5 * rng.normal(size=signal.shape), pd.Index(ids, name="IID"))
    Y.add_prefix("y")[:n_rows].to_csv(f"{stem}.tsv", sep="\t")
    np.savez(f"{stem}.npz", signal=signal[n_rows:], causes=causes)


def cohort(folder, n_rows, n_features, seed=0):
    stem = Path(folder) / f"{n_rows}x{n_features}-{seed}"
    if not stem.with_suffix(".npz").exists():
        write_cohort(stem, n_rows, n_features, seed)
    return stem


def child(stem, method, cap):
    start = time.perf_counter()
    if float(cap):
        resource.setrlimit(resource.RLIMIT_AS, (int(float(cap) * 1e9),) * 2)
    import sbmtl
    from sbmtl._cli.main import main

    words = "fit", f"{stem}.bed", "--targets-file", f"{stem}.tsv", "--out", f"{stem}.nc"
    assert main([*words, "--method", method]) == 0
    found = {"seconds": time.perf_counter() - start, "peak": peak_gigabytes()}
    model, truth = sbmtl.load(f"{stem}.nc"), np.load(f"{stem}.npz")
    errors = model.predict(sbmtl.read_features(f"{stem}-test.bed", model).X) - truth["signal"]
    causes, sets = {f"rs{j}" for j in truth["causes"]}, model.signals()["features"]
    found |= {"error": np.mean(errors**2) / truth["signal"].var(), "sets": len(sets)}
    print(json.dumps(found | {"true": sum(bool(causes & set(own)) for own in sets)}))


def bare_seconds(n_rows, n_features):
    """XXᵀ, its eigendecomposition and UᵀX, in float32. The products are timed on 5,000 columns."""
    from scipy.linalg import eigh

    X, start = (
        np.random.default_rng(0).standard_normal((n_rows, 5000), np.float32),
        time.perf_counter(),
    )
    kernel, made = X @ X.T, time.perf_counter()
    vectors, factorised = eigh(kernel, driver="evd")[1], time.perf_counter()
    vectors.T @ X
    products = made - start + time.perf_counter() - factorised
    return products * n_features / 5000 + factorised - made


def run(folder, shape, method, cap=0, seed=0):
    found = measure(__file__, ["child", cohort(folder, *shape, seed), method, cap], 7200)
    table = Table("genome", "Shape", "Method", "Seconds", "Peak GB", "Error", "True sets", n_keys=2)
    name = f"{shape[0]:,}×{shape[1]:,}×{N_TASKS}" + f", seed {seed}" * bool(seed)
    cells = f"{found['seconds']:.0f}", f"{found['peak']:.1f}", f"{found['error']:.3f}"
    table.add(name, method, *cells, f"{found['true']} of {found['sets']}")
    return table, name


def base(folder):
    for method in ("auto", "ep"):
        run(folder, (2000, 100_000), method)


def sets(folder):
    for seed in (1, 2):
        run(folder, (2000, 100_000), "auto", seed=seed)


def tall(folder):
    table, name = run(folder, (10_000, 100_000), "auto")
    table.add(name, "bare products", f"{bare_seconds(10_000, 100_000):.0f}", "", "", "")


def long(folder):
    run(folder, (2000, 1_000_000), "auto", cap=6)


def mice(_):
    import problems

    from sbmtl import SparseMultiTaskRegressor

    split, table = (
        next(problems.real_splits("mice_hs")),
        Table("mice", "Method", "Seconds", "Error"),
    )
    for method in ("auto", "ep"):
        start = time.perf_counter()
        model = SparseMultiTaskRegressor(method=method).fit(split.X, split.Y)
        seconds = time.perf_counter() - start
        table.add(
            method,
            f"{seconds:.0f}",
            f"{problems.scaled_error(split, model.predict(split.X_test)):.4f}",
        )


if __name__ == "__main__":
    if sys.argv[1] == "child":
        child(*sys.argv[2:])
    else:
        parts = {part.__name__: part for part in (base, sets, tall, long, mice)}
        for name in sys.argv[2:] or parts:
            parts[name](sys.argv[1])
