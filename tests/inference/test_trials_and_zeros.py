"""Counts of k out of n and counts with excess zeros agree with statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import NUTS, fit
from numpy.testing import assert_allclose

import sbmtl
from sbmtl import SparseMultiTaskRegressor as Regressor

N_ROWS = 600


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def X(rng):
    return pd.DataFrame(rng.normal(size=(N_ROWS, 3)), columns=list("abc"))


@pytest.mark.parametrize("method", ["ep", "vi", NUTS])
def test_trials_that_differ_between_rows_give_logistic_regression(rng, X, method, tmp_path):
    trials = rng.integers(1, 40, N_ROWS)
    k = rng.binomial(trials, 1 / (1 + np.exp(0.5 - X["a"] + 0.6 * X["b"])))
    features = X.assign(n=trials)
    posterior = fit(method, features, k, likelihood="binomial", exposure="n")
    glm = sm.GLM(np.c_[k, trials - k], sm.add_constant(X), sm.families.Binomial()).fit()
    assert_allclose(posterior.coef[0, :2], glm.params[["a", "b"]], atol=0.01)
    assert_allclose(posterior.coef_std[0, :2], glm.bse[["a", "b"]], rtol=0.25)
    assert_allclose(posterior.predict(features) / trials, glm.predict(), atol=0.02)
    assert_allclose(posterior.log_predictive(features, k), glm.llf / N_ROWS, atol=0.01)

    posterior.save(tmp_path / "model.nc")
    lower, upper = sbmtl.load(tmp_path / "model.nc").predict_interval(features, 0.9)
    assert np.mean((lower <= k) & (k <= upper)) > 0.9 > np.mean((lower < k) & (k < upper))
    assert (upper <= trials).all()
    groups = posterior.to_arviz(features, k, draws=50)
    assert_allclose(groups["observed_data"]["Y"].squeeze(), k)
    assert_allclose(groups["log_likelihood"]["Y"].mean(), glm.llf / N_ROWS, atol=0.02)


@pytest.mark.parametrize("method", ["ep", "vi"])
def test_excess_zeros_are_told_from_the_spread_of_the_counts(rng, X, method):
    counts = rng.poisson(np.exp(2 + 0.5 * X["a"]) * rng.gamma(10, 0.1, N_ROWS))
    counts *= rng.random(N_ROWS) > 0.4
    posterior = fit(method, X, counts, likelihood="zero_inflated")
    by_statsmodels = sm.ZeroInflatedNegativeBinomialP(counts, sm.add_constant(X))
    estimates = by_statsmodels.fit(disp=False, maxiter=200).params
    (likelihood,) = posterior.likelihoods.values()
    assert_allclose(likelihood.zero_probability, 1 / (1 + np.exp(-estimates.iloc[0])), atol=0.02)
    assert_allclose(likelihood.dispersion, estimates["alpha"], atol=0.02)
    assert_allclose(posterior.coef[0, 0], estimates["a"], atol=0.02)


def test_auto_follows_the_advice_and_blood_pressure_is_no_count(rng, X):
    rate = np.exp(1.5 + 0.3 * X["a"])
    Y = pd.DataFrame(
        {
            "pressure": (120 + 10 * X["a"] + rng.normal(0, 10, N_ROWS)).round(),
            "visits": rng.poisson(rate * rng.gamma(2, 0.5, N_ROWS)),
            "falls": rng.poisson(3 * rate) * (rng.random(N_ROWS) < 0.5),
            "ill": X["b"] + rng.normal(size=N_ROWS) > 0,
        }
    )
    posterior = Regressor(likelihood="auto").fit(X, Y).posterior_
    names = [type(likelihood).__name__ for likelihood in posterior.likelihoods.values()]
    assert names == ["Gaussian", "NegativeBinomial", "ZeroInflated", "Probit"]
    assert not [notice for notice in posterior.notices if "likelihood" in notice]

    as_counts = Regressor(likelihood="negative_binomial").fit(X, Y[["visits", "falls"]]).posterior_
    (advice,) = [notice for notice in as_counts.notices if "zero_inflated" in notice]
    assert advice.startswith("Target 'falls' has")


def test_a_row_without_exposure_is_left_out_unless_it_has_events(rng, X):
    days = np.resize([0.0, 1, 2, 5], N_ROWS)
    counts = rng.poisson(days * np.exp(0.5 * X["a"]))
    features = X.assign(days=days)
    regressor = Regressor(likelihood="poisson", exposure="days")
    expected = regressor.fit(features[days > 0], counts[days > 0]).coef_
    assert_allclose(regressor.fit(features, counts).coef_, expected, atol=2e-3)
    assert_allclose(regressor.predict(features)[days == 0], 0, atol=1e-6)

    counts[8] = 3
    with pytest.raises(ValueError, match="exposure"):
        regressor.fit(features, counts)
