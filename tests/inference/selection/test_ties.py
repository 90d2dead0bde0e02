"""These tests check that no order in any output depends on a rounding error."""

import numpy as np
import pandas as pd
import pytest

import sbmtl


def ordered_outputs(X, Y, method):
    posterior = sbmtl.SparseMultiTaskRegressor(method=method).fit(X, Y).posterior_
    leading_features = posterior.summary().head(7)
    return {
        "summary": leading_features[["task", "signal"]].reset_index().to_numpy().tolist(),
        "sets": posterior.signals()["features"].tolist(),
        "support": posterior.support(fdr=0.1).tolist(),
    }


@pytest.mark.parametrize("method", ["ep", "vi"])
def test_the_order_of_the_rows_changes_no_order(method):
    """Another order of summation stands in for another processor. Two features are duplicates."""
    data = sbmtl.datasets.simulate(200, 30, 4, 5, r_squared=0.8, missing=0.2)
    X = pd.DataFrame(data.X).add_prefix("x")
    X["twin"] = 2 * X.iloc[:, data.active.argmax()]
    expected = ordered_outputs(X, data.Y, method)
    for seed in range(3):
        rows = np.random.default_rng(seed).permutation(200)
        assert ordered_outputs(X.iloc[rows], data.Y[rows], method) == expected


def test_certain_signals_are_listed_by_the_size_of_their_effects():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 8))
    weights = np.outer([1.0, 4.0, 2.0, 3.0], [1, -1])
    Y = X[:, [1, 3, 4, 6]] @ weights + rng.normal(size=(400, 2))
    signals = sbmtl.SparseMultiTaskRegressor().fit(X, Y).posterior_.signals()
    certain = signals[signals["probability"] > 0.999]
    assert certain["features"].tolist() == [["x3"], ["x6"], ["x4"], ["x1"]]
