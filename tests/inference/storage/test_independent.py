"""A default file has independent weights, and yet gives nearly the results of the fitted model."""

import numpy as np
import pandas as pd
import pytest
import scenarios
from helpers import NUTS, fit
from numpy.testing import assert_allclose, assert_array_equal
from storage_helpers import GIBBS, reloaded

import sbmtl
from sbmtl.datasets import simulate


@pytest.mark.filterwarnings("ignore:NUTS did not converge")
@pytest.mark.parametrize("method", ["ep", "vi", GIBBS, NUTS])
def test_a_default_file_keeps_the_means_and_every_weights_figures(method, tmp_path):
    data = simulate(30, 40, 3, n_active=2, r_squared=0.8, feature_correlation=0.9, n_test=20)
    posterior = fit(method, data.X, data.Y, covariates=[0], rank=1)
    loaded = reloaded(posterior, tmp_path)
    assert "row_level=True" in loaded.notices[-1]
    assert_allclose(loaded.predict(data.X_test), posterior.predict(data.X_test), atol=1e-12)
    pd.testing.assert_frame_equal(loaded.summary(), posterior.summary())
    assert_array_equal(loaded.coef_std, posterior.coef_std)
    assert_array_equal(loaded.lfsr, posterior.lfsr)
    assert np.isfinite(loaded.log_predictive(data.X_test, data.Y_test))
    assert np.isfinite(loaded.to_arviz(data.X, data.Y)["log_likelihood"]["Y"]).all()
    if method == "gibbs":
        # The sampler's credible sets come from its draws, so the file has only the usual coverages.
        assert len(posterior.signals())
        for coverage in (0.8, 0.95):
            pd.testing.assert_frame_equal(loaded.signals(coverage), posterior.signals(coverage))
        with pytest.raises(ValueError, match="row_level=True"):
            loaded.signals(0.91)


def interval_coverage(posterior, data):
    lower, upper = posterior.predict_interval(data.X_test)
    return np.mean((lower < data.Y_test) & (data.Y_test < upper))


@pytest.mark.parametrize(
    "data",
    [
        simulate(60, 200, 4, n_active=5),
        simulate(60, 120, 6, n_active=120, r_squared=0.8),
        simulate(60, 120, 4, n_active=30, r_squared=0.9, feature_correlation=0.98),
        simulate(80, 100, 4, n_active=10, missing=np.array([0, 0, 0.5, 0.8])),
    ],
    ids=["sparse", "dense", "collinear", "missing values"],
)
def test_a_default_files_intervals_cover_as_the_fitted_models_do(data, tmp_path):
    posterior = sbmtl.SparseMultiTaskRegressor().fit(data.X, data.Y).posterior_
    loaded = reloaded(posterior, tmp_path)
    expected = interval_coverage(posterior, data)
    assert interval_coverage(loaded, data) == pytest.approx(expected, abs=0.015)


@pytest.mark.parametrize("likelihood", ["poisson", "negative_binomial", "lognormal", "probit"])
def test_a_default_file_gives_the_same_counts_and_probabilities(likelihood, tmp_path):
    scenario = scenarios.Scenario(
        likelihood, shape="wide", features="correlated", noise="shared", extra="covariates"
    )
    data = scenarios.simulate(scenario, seed=0, shape=(80, 100))
    posterior = sbmtl.SparseMultiTaskRegressor(**data.options).fit(data.X, data.Y).posterior_
    expected = posterior.predict(data.X_test)
    actual = reloaded(posterior, tmp_path).predict(data.X_test)
    if likelihood == "probit":
        assert np.abs(actual - expected).mean() < 0.01
    else:
        assert_allclose(actual, expected, rtol=0.05 if likelihood == "lognormal" else 1e-9)
