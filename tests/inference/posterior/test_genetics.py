"""Heritability and genetic correlation are those of the simulated genetic values."""

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

import sbmtl

N_ROWS = 300
N_VARIANTS = 120


def simulate_and_fit(seed):
    """Simulate three traits, with shared noise, a shared locus, and a covariate that dominates."""
    rng = np.random.default_rng(seed)
    X = rng.binomial(2, 0.3, (N_ROWS, N_VARIANTS))
    effects = rng.normal(0, 0.08, (N_VARIANTS, 3))
    effects[0] = [0.8, 0.8, 0]
    genetic = X @ effects
    noise = rng.normal(size=(N_ROWS, 3)) + 0.7 * rng.normal(size=(N_ROWS, 1))
    age = rng.normal(size=N_ROWS)
    features = pd.DataFrame(X).add_prefix("v").assign(age=age)
    regressor = sbmtl.SparseMultiTaskRegressor(covariates=["age"])
    posterior = regressor.fit(features, genetic + 0.7 * noise + 3 * age[:, None]).posterior_
    heritability = genetic.var(0) / (genetic + 0.7 * noise).var(0)
    return posterior, heritability, np.corrcoef(genetic.T)[np.triu_indices(3, 1)]


def test_the_intervals_cover_the_truth_and_are_informative():
    errors = {"heritability": [], "correlation": []}
    for posterior, heritability, correlations in map(simulate_and_fit, range(10)):
        pairs = posterior.genetic_correlation("pair")
        assert_allclose(posterior.genetic_correlation().iloc[0, 1:], pairs["estimate"][:2])
        errors["heritability"].append(posterior.heritability().sub(heritability, axis=0))
        errors["correlation"].append(pairs.sub(correlations, axis=0))

    for tables in errors.values():
        error, lower, upper = np.vstack(tables).T
        assert np.mean((lower < 0) & (upper > 0)) >= 0.85
        assert abs(error.mean()) < 0.06
        # An exact interval would be 3.92 root mean square errors wide.
        assert np.mean(upper - lower) < 2 * 3.92 * np.mean(error**2) ** 0.5
