"""These tests check the division of each target's variance among its sources."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from sbmtl import SparseMultiTaskRegressor
from sbmtl.datasets import simulate


@pytest.mark.full
@pytest.mark.parametrize("method", ["ep", "vi", pytest.param("gibbs", marks=pytest.mark.slow)])
def test_explained_variance_is_the_simulated_one(method):
    rng = np.random.default_rng(0)
    features = simulate(800, 400, 1, 0, feature_correlation=0.5).X
    age = rng.normal(size=(800, 1))
    sources = {
        "covariates": age * [1, -1, 1, 1],
        "selected": features[:, [3, 3, 3, 50]],
        "background": features @ rng.normal(size=(400, 4)),
        "noise": rng.normal(size=(800, 4)),
    }
    proportions = np.array([0.1, 0.3, 0.2, 0.4])
    standardized = stats.zscore(list(sources.values()), axis=1)
    constant_target = np.ones(800)
    targets = np.column_stack(
        [7 * np.tensordot(proportions**0.5, standardized, 1), constant_target]
    )

    estimator = SparseMultiTaskRegressor(covariates=[400], method=method, random_state=0)
    table = estimator.fit(np.hstack([features, age]), targets).posterior_.explained_variance()
    assert list(table) == list(sources)
    assert_allclose(table[:4].mean(), proportions, atol=0.03)
    assert_array_equal(table.iloc[4], [0, 0, 0, 1])
