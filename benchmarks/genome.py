"""Fit whole genomes, from a PLINK file to a saved model, each in a fresh process.

    SBMTL_DATA=DIR python benchmarks/genome.py FOLDER [base tall long sets mice]

The simulated files are kept in FOLDER. The files of a cohort share a *stem*:

- STEM.bed has the training genotypes, and STEM.tsv has their traits;
- STEM-test.bed has the genotypes of new people;
- STEM.npz has the true signal of those people, and the positions of the causal variants.

sbmtl is imported only inside functions, so that the time of a fit includes its import.
"""

import json
import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from isolation import measure, peak_gigabytes
from tables import Table

N_TASKS = 10
N_CAUSES = 100
N_TEST_ROWS = 500
# These are the proportions of each task's variance.
CAUSAL_VARIANCE = 0.3
BACKGROUND_VARIANCE = 0.2
NOISE_VARIANCE = 0.5
# The effects of a variant on any two tasks have this correlation.
EFFECT_CORRELATION = 0.5

# Variants are linked within blocks of this size, and independent between them.
BLOCK_SIZE = 100
# Within a block, each person has the haplotypes of two of this many founders.
N_FOUNDERS = 30
# From one variant to the next, a founder takes a new place in the order with this probability.
REORDERING_PROBABILITY = 0.05
# The proportion of founders that carry a variant is drawn from this range.
MIN_ALLELE_FREQUENCY = 0.05
MAX_ALLELE_FREQUENCY = 0.5
N_CHROMOSOMES = 22
BASE_PAIRS_BETWEEN_VARIANTS = 1000
# One genotype in this many is missing.
GENOTYPES_PER_MISSING = 200
# bed-reader marks a missing genotype in int8 by this value.
MISSING_GENOTYPE = -127
# A variant that everyone shares is divided by this, instead of by its standard deviation of zero.
MIN_GENOTYPE_STD = 1e-9

# The shapes are the numbers of people and of variants.
BASE_SHAPE = (2000, 100_000)
TALL_SHAPE = (10_000, 100_000)
LONG_SHAPE = (2000, 1_000_000)
# The fit to the long shape must succeed within this much address space.
LONG_MAX_GIGABYTES = 6
MAX_SECONDS_PER_FIT = 7200
# The bare products are timed on this many columns, and their time is scaled up.
N_TIMED_COLUMNS = 5000


def _founder_haplotypes(rng: np.random.Generator) -> np.ndarray:
    """Draw the founders' alleles in one block, (founders, variants).

    The founders stand in an order, and the first few carry each variant. The order changes slowly,
    so neighbouring variants have mostly the same carriers.
    """
    haplotypes = np.empty((N_FOUNDERS, BLOCK_SIZE), np.int8)
    places = rng.random(N_FOUNDERS)
    for variant in range(BLOCK_SIZE):
        is_moved = rng.random(N_FOUNDERS) < REORDERING_PROBABILITY
        places = np.where(is_moved, rng.random(N_FOUNDERS), places)
        frequency = rng.uniform(MIN_ALLELE_FREQUENCY, MAX_ALLELE_FREQUENCY)
        # The small addition includes a founder who stands exactly at the quantile.
        haplotypes[:, variant] = places < np.quantile(places, frequency) + 1e-12
    return haplotypes


def genotype_blocks(rng: np.random.Generator, n_rows: int, n_features: int) -> Iterator[np.ndarray]:
    """Yield blocks of linked genotypes, (rows, variants), with the values 0, 1 and 2."""
    for _ in range(n_features // BLOCK_SIZE):
        haplotypes = _founder_haplotypes(rng)
        pairs_of_founders = rng.integers(N_FOUNDERS, size=(2, n_rows))
        yield haplotypes[pairs_of_founders].sum(0, dtype=np.int8)


def _create_bed(path: str, person_ids: np.ndarray, n_features: int) -> Any:
    """Open a PLINK file, to which the variants can be written one at a time."""
    from bed_reader import create_bed

    properties = {
        "sid": [f"rs{j}" for j in range(n_features)],
        "chromosome": 1 + N_CHROMOSOMES * np.arange(n_features) // n_features,
        "bp_position": BASE_PAIRS_BETWEEN_VARIANTS * np.arange(1, n_features + 1),
        "iid": person_ids,
    }
    return create_bed(path, len(person_ids), n_features, properties)


def _write_variants(bed_file: Any, genotypes: np.ndarray) -> None:
    for variant in np.ascontiguousarray(genotypes.T):
        bed_file.write(variant)


def _random_signal(rng: np.random.Generator, genotypes: np.ndarray) -> np.ndarray:
    """Draw correlated effects for these variants, and give their sum for each person and task."""
    correlation = EFFECT_CORRELATION + (1 - EFFECT_CORRELATION) * np.eye(N_TASKS)
    effects = rng.normal(size=(genotypes.shape[1], N_TASKS)) @ np.linalg.cholesky(correlation).T
    return genotypes @ effects


def write_cohort(stem: Path, n_rows: int, n_features: int, seed: int = 0) -> None:
    """Simulate a cohort and write its files, holding only one block of variants at a time."""
    rng = np.random.default_rng(seed)
    n_people = n_rows + N_TEST_ROWS
    person_ids = np.array([f"p{i}" for i in range(n_people)])
    causes = np.sort(rng.choice(n_features, N_CAUSES, replace=False))

    causal_signal = np.zeros((n_people, N_TASKS))
    background_signal = np.zeros((n_people, N_TASKS))
    training_file = _create_bed(f"{stem}.bed", person_ids[:n_rows], n_features)
    test_file = _create_bed(f"{stem}-test.bed", person_ids[n_rows:], n_features)
    for block_index, block in enumerate(genotype_blocks(rng, n_people, n_features)):
        std = block.std(0, np.float32).clip(MIN_GENOTYPE_STD)
        standardized = (block - block.mean(0, np.float32)) / std
        causes_in_block = causes[causes // BLOCK_SIZE == block_index] % BLOCK_SIZE
        causal_signal += _random_signal(rng, standardized[:, causes_in_block])
        background_signal += _random_signal(rng, standardized)

        missing_places = rng.integers(block.size, size=block.size // GENOTYPES_PER_MISSING)
        block.flat[missing_places] = MISSING_GENOTYPE
        _write_variants(training_file, block[:n_rows])
        _write_variants(test_file, block[n_rows:])
    training_file.close()
    test_file.close()

    signal = np.sqrt(CAUSAL_VARIANCE) * causal_signal / causal_signal.std(0)
    signal += np.sqrt(BACKGROUND_VARIANCE) * background_signal / background_signal.std(0)
    Y = signal + np.sqrt(NOISE_VARIANCE) * rng.normal(size=signal.shape)
    traits = pd.DataFrame(Y, index=pd.Index(person_ids, name="IID")).add_prefix("y")
    traits[:n_rows].to_csv(f"{stem}.tsv", sep="\t")
    np.savez(f"{stem}.npz", signal=signal[n_rows:], causes=causes)


def cohort_stem(folder: str, n_rows: int, n_features: int, seed: int = 0) -> Path:
    """Give the stem of a cohort's files, and write them first if they are not all there."""
    stem = Path(folder) / f"{n_rows}x{n_features}-{seed}"
    if not stem.with_suffix(".npz").exists():
        write_cohort(stem, n_rows, n_features, seed)
    return stem


def fit_and_score(stem: str, method: str, max_gigabytes: float) -> dict[str, float]:
    """Run ``sbmtl fit`` on a cohort in this process, and score the model that it saves.

    ``max_gigabytes`` limits the address space, unless it is zero.
    """
    start = time.perf_counter()
    if max_gigabytes:
        max_bytes = int(max_gigabytes * 1e9)
        resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
    import sbmtl
    from sbmtl._cli.main import main

    files = [f"{stem}.bed", "--targets-file", f"{stem}.tsv", "--out", f"{stem}.nc"]
    exit_status = main(["fit", *files, "--method", method])
    assert exit_status == 0
    seconds = time.perf_counter() - start
    peak = peak_gigabytes()

    posterior = sbmtl.load(f"{stem}.nc")
    truth = np.load(f"{stem}.npz")
    predictions = posterior.predict(sbmtl.read_features(f"{stem}-test.bed", posterior).X)
    causes = {f"rs{j}" for j in truth["causes"]}
    credible_sets = posterior.signals()["features"]
    return {
        "seconds": seconds,
        "peak": peak,
        "error": np.mean((predictions - truth["signal"]) ** 2) / truth["signal"].var(),
        "n_sets": len(credible_sets),
        "n_true_sets": sum(not causes.isdisjoint(members) for members in credible_sets),
    }


def bare_seconds(n_rows: int, n_features: int) -> float:
    """Time only XXᵀ, its eigenvectors U, and UᵀX, in float32."""
    from scipy.linalg import eigh

    X = np.random.default_rng(0).standard_normal((n_rows, N_TIMED_COLUMNS), np.float32)
    start = time.perf_counter()
    kernel = X @ X.T
    after_kernel = time.perf_counter()
    _, eigenvectors = eigh(kernel, driver="evd")
    after_eigenvectors = time.perf_counter()
    np.matmul(eigenvectors.T, X)
    after_rotation = time.perf_counter()

    product_seconds = (after_kernel - start) + (after_rotation - after_eigenvectors)
    return product_seconds * n_features / N_TIMED_COLUMNS + (after_eigenvectors - after_kernel)


def genome_table() -> Table:
    return Table("genome", "Shape", "Method", "Seconds", "Peak GB", "Error", "True sets", n_keys=2)


def cohort_name(shape: tuple[int, int], seed: int = 0) -> str:
    """Name a cohort for the table."""
    n_rows, n_features = shape
    name = f"{n_rows:,}×{n_features:,}×{N_TASKS}"
    return f"{name}, seed {seed}" if seed else name


def tabulate_fit(
    folder: str, shape: tuple[int, int], method: str, max_gigabytes: float = 0, seed: int = 0
) -> None:
    """Fit a cohort in a fresh process, and add its row to the table."""
    stem = cohort_stem(folder, *shape, seed)
    result = measure(__file__, ["child", stem, method, max_gigabytes], MAX_SECONDS_PER_FIT)
    genome_table().add(
        cohort_name(shape, seed),
        method,
        f"{result['seconds']:.0f}",
        f"{result['peak']:.1f}",
        f"{result['error']:.3f}",
        f"{result['n_true_sets']} of {result['n_sets']}",
    )


def screening_against_ep(folder: str) -> None:
    """Fit the base shape by the default method, which screens it, and by EP."""
    for method in ("auto", "ep"):
        tabulate_fit(folder, BASE_SHAPE, method)


def more_seeds(folder: str) -> None:
    """Fit two more cohorts of the base shape, to count more credible sets."""
    for seed in (1, 2):
        tabulate_fit(folder, BASE_SHAPE, "auto", seed=seed)


def many_people(folder: str) -> None:
    """Fit the tall shape, and time the matrix algebra that a fit without screening would need."""
    tabulate_fit(folder, TALL_SHAPE, "auto")
    seconds = bare_seconds(*TALL_SHAPE)
    genome_table().add(cohort_name(TALL_SHAPE), "bare products", f"{seconds:.0f}", "", "", "")


def many_variants(folder: str) -> None:
    """Fit the long shape in limited memory."""
    tabulate_fit(folder, LONG_SHAPE, "auto", max_gigabytes=LONG_MAX_GIGABYTES)


def real_mice(_folder: str) -> None:
    """Fit the real traits of mice_hs, from memory, by the default method and by EP."""
    import problems

    from sbmtl import SparseMultiTaskRegressor

    split = next(problems.real_splits("mice_hs"))
    table = Table("mice", "Method", "Seconds", "Error")
    for method in ("auto", "ep"):
        start = time.perf_counter()
        regressor = SparseMultiTaskRegressor(method=method).fit(split.X, split.Y)
        seconds = time.perf_counter() - start
        error = problems.scaled_error(split, regressor.predict(split.X_test))
        table.add(method, f"{seconds:.0f}", f"{error:.4f}")


PARTS = {
    "base": screening_against_ep,
    "sets": more_seeds,
    "tall": many_people,
    "long": many_variants,
    "mice": real_mice,
}

if __name__ == "__main__":
    # The first case is how this script calls itself in a fresh process.
    match sys.argv[1:]:
        case ["child", stem, method, max_gigabytes]:
            print(json.dumps(fit_and_score(stem, method, float(max_gigabytes))))
        case [folder, *parts]:
            for part in parts or PARTS:
                PARTS[part](folder)
        case _:
            sys.exit(__doc__)
