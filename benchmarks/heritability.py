"""Measure the intervals of heritability and genetic correlation, on the genotypes of mice_hs.

SBMTL_DATA=DIR python benchmarks/heritability.py [SEEDS]
"""

import sys
import warnings
from typing import NamedTuple

import numpy as np
import problems
from tables import Table

import sbmtl

N_ROWS = 1200
# The four traits have these heritabilities. Their effects correlate in pairs.
HERITABILITIES = np.array([0.2, 0.5, 0.35, 0.7])
EFFECT_CORRELATION = np.kron(np.diag([0.7, -0.4]), 1 - np.eye(2)) + np.eye(4)
NOISE_CORRELATION = 0.3 + 0.7 * np.eye(4)


class Design(NamedTuple):
    """This says how the traits are simulated."""

    n_causes: int
    share_of_one_locus: float = 0.0  # of the genetic variance
    missing: float = 0.0  # the proportion of each trait


DESIGNS = {
    "Every variant": Design(10_000),
    "100 variants": Design(100),
    "One locus and a background": Design(10_000, share_of_one_locus=0.4),
    "Every variant, 30% missing": Design(10_000, missing=0.3),
}


def simulate(genotypes: np.ndarray, design: Design, seed: int) -> tuple[np.ndarray, ...]:
    """Give the genotypes of some mice, their traits, and the traits' genetic values."""
    rng = np.random.default_rng(seed)
    X = genotypes[rng.choice(len(genotypes), N_ROWS, replace=False)]
    Z = (X - X.mean(0)) / X.std(0).clip(1e-9)
    causes = rng.choice(X.shape[1], design.n_causes, replace=False)
    background = Z[:, causes] @ rng.multivariate_normal(
        np.zeros(4), EFFECT_CORRELATION, len(causes)
    )
    share = design.share_of_one_locus
    genetic = (1 - share) ** 0.5 * background / background.std(0) + share**0.5 * Z[:, causes[:1]]
    genetic *= HERITABILITIES**0.5 / genetic.std(0)
    noise = rng.multivariate_normal(np.zeros(4), NOISE_CORRELATION, N_ROWS)
    Y = genetic + (1 - HERITABILITIES) ** 0.5 * noise
    return X, np.where(rng.random(Y.shape) < design.missing, np.nan, Y), genetic


def main(n_seeds: str = "10") -> None:
    with np.load(problems.data_path("mice_hs")) as file:
        genotypes = file["X"].astype(np.float32)
    columns = (
        "Heritability: coverage",
        "Bias",
        "Width",
        "Correlation: coverage",
        "Error",
        "Its width",
    )
    table = Table("heritability-intervals", "Causes", *columns)
    for name, design in DESIGNS.items():
        heritabilities, correlations = [], []
        for seed in range(int(n_seeds)):
            X, Y, genetic = simulate(genotypes, design, seed)
            posterior = sbmtl.SparseMultiTaskRegressor().fit(X, Y).posterior_
            true_correlations = np.corrcoef(genetic.T)[np.triu_indices(4, 1)]
            heritabilities.append(posterior.heritability().sub(HERITABILITIES, axis=0))
            correlations.append(
                posterior.genetic_correlation("pair").sub(true_correlations, axis=0)
            )

        cells = []
        for tables, summarize in (
            (heritabilities, np.mean),
            (correlations, lambda e: np.abs(e).mean()),
        ):
            error, lower, upper = np.vstack(tables).T
            coverage = np.mean((lower <= 0) & (upper >= 0))
            cells += [f"{coverage:.0%}", f"{summarize(error):.3f}", f"{np.mean(upper - lower):.2f}"]
        table.add(name, *cells)


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    main(*sys.argv[1:])
