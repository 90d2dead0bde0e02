"""Sample weights and copied rows are evidence only where chance could have made them."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import fit
from numpy.testing import assert_allclose
from scipy.special import log_ndtr, ndtr, softmax
from sklearn.ensemble import AdaBoostRegressor, BaggingRegressor

import sbmtl
from sbmtl.datasets import simulate
from sbmtl.inference.data.hashing import label_equal_rows
from sbmtl.inference.data.rows import Chunk, local_rows, sample_rows
from sbmtl.models._constants import INTERCEPT_VARIANCE


def regressor(X, Y, sample_weight=None, **options):
    return sbmtl.SparseMultiTaskRegressor(**options).fit(X, Y, sample_weight=sample_weight)


@pytest.fixture(scope="module")
def wide():
    return simulate(60, 150, 3, 4, r_squared=0.7)


@pytest.mark.parametrize("likelihood", ["gaussian", "probit", "poisson"])
def test_equal_weights_and_whole_copies_change_nothing_on_continuous_features(wide, likelihood):
    Y = {"gaussian": wide.Y, "probit": wide.Y > 0, "poisson": np.exp(wide.Y / 3 + 1).round()}
    X, Y = wide.X, 1.0 * Y[likelihood]
    plain = regressor(X, Y, likelihood=likelihood)
    weighted = regressor(X, Y, np.full(60, 3.0), likelihood=likelihood)
    copied = regressor(np.tile(X, (3, 1)), np.tile(Y, (3, 1)), likelihood=likelihood)
    for other in (weighted, copied):
        assert_allclose(other.coef_, plain.coef_, atol=1e-9)
        assert_allclose(other.coef_std_, plain.coef_std_, atol=1e-9)
        assert any("count as 60 observations" in notice for notice in other.posterior_.notices)


def test_a_bootstrap_sample_is_about_as_good_as_its_distinct_rows():
    errors = []
    for seed in range(5):
        truth = simulate(100, 300, 4, 5, r_squared=0.7, seed=seed)
        rows = np.random.default_rng(seed).choice(100, 100)
        fits = (regressor(truth.X[kept], truth.Y[kept]) for kept in (rows, np.unique(rows)))
        errors.append([truth.signal_error(model.predict(truth.X_test)) for model in fits])
    of_bootstrap, of_distinct = np.mean(errors, 0)
    assert of_bootstrap < 1.5 * of_distinct


def test_weights_and_repeated_rows_give_one_fit(wide):
    weights = np.random.default_rng(0).integers(0, 4, 60)
    repeated = regressor(np.repeat(wide.X, weights, 0), np.repeat(wide.Y, weights, 0))
    assert_allclose(regressor(wide.X, wide.Y, weights).coef_, repeated.coef_, atol=1e-9)


@pytest.mark.parametrize("unit", [1e-3, 1.0, 1e4])
def test_the_unit_of_survey_weights_does_not_matter(wide, unit):
    weights = np.random.default_rng(0).lognormal(size=60)
    expected = regressor(wide.X, wide.Y, weights / weights.mean())
    assert_allclose(regressor(wide.X, wide.Y, unit * weights).coef_, expected.coef_, atol=1e-7)


def test_copies_are_found_among_rows_that_are_not_in_memory():
    truth = simulate(80, 10, 2, 2)
    X, Y = (da.from_array(np.tile(table, (3, 1)), chunks=(70, -1)) for table in truth[:2])
    assert_allclose(regressor(X, Y).coef_std_, regressor(*truth[:2]).coef_std_, rtol=0.02)


def test_a_table_of_counts_keeps_the_standard_errors_of_all_its_observations():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.integers(0, 2, (5000, 3))).add_prefix("x")
    rows["y"] = 1 * (rng.random(5000) < ndtr(rows @ [0.5, -0.4, 0.3]))
    table = rows.value_counts().reset_index()
    fitted = regressor(table.iloc[:, :3], table["y"], table["count"], likelihood="probit")
    oracle = sm.Probit(rows["y"], sm.add_constant(rows.iloc[:, :3])).fit(disp=False)
    assert_allclose(fitted.coef_std_, oracle.bse.iloc[1:], rtol=0.1)


@pytest.mark.parametrize("ensemble", [BaggingRegressor, AdaBoostRegressor])
def test_ensembles_that_resample_rows_predict_well(wide, ensemble):
    y, base = wide.Y[:, 0], sbmtl.SparseMultiTaskRegressor()
    single = np.mean((base.fit(wide.X, y).predict(wide.X_test) - wide.Y_test[:, 0]) ** 2)
    together = ensemble(base, n_estimators=8, random_state=0).fit(wide.X, y)
    assert np.mean((together.predict(wide.X_test) - wide.Y_test[:, 0]) ** 2) < 1.5 * single


def test_smooth_does_not_take_weighted_noise_for_a_curve():
    truth = simulate(150, 10, 2, 2)
    plain = regressor(truth.X, truth.Y, smooth=True)
    weighted = regressor(truth.X, truth.Y, np.full(150, 5.0), smooth=True)
    assert_allclose(weighted.predict(truth.X_test), plain.predict(truth.X_test), atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["gibbs", "nuts"])
def test_a_sampler_takes_a_fractional_weight_as_a_power_of_the_likelihood(method):
    """The oracle is quadrature over the slope of a covariate and the intercept."""
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=80), rng.lognormal(0, 0.6, 80)
    x, weights = x - np.average(x, weights=weights), weights / weights.mean()
    x /= np.sqrt(np.average(x**2, weights=weights))
    y = 1.0 * (0.7 * x + rng.normal(size=80) > 0)
    slope, intercept = np.meshgrid(np.linspace(-1, 2.5, 141), np.linspace(-1.5, 1.5, 121))
    logs = log_ndtr((2 * y - 1) * (slope[..., None] * x + intercept[..., None])) @ weights
    mass = softmax(logs - (slope**2 + intercept**2) / 2 / INTERCEPT_VARIANCE)
    mean = (mass * slope).sum()
    std = np.sqrt((mass * (slope - mean) ** 2).sum())

    X = np.column_stack([x, np.ones(80)])
    options = {"draws": 1000, "chains": 2}
    posterior = fit(method, X, y, weights, options, likelihood="probit", covariates=[0])
    assert posterior.coef[0, 0] == pytest.approx(mean, abs=0.2 * std)
    assert posterior.coef_std[0, 0] == pytest.approx(std, rel=0.12)


def test_rows_are_equal_only_if_all_their_digits_are():
    rows = np.column_stack([1.7e12 + np.arange(500), np.ones(500)])
    assert len(set(label_equal_rows(rows))) == 500
    labels = label_equal_rows(np.array([[1, 3], [2, 6], [1, 3], [0.0, np.nan], [-0.0, np.nan]]))
    assert list(pd.factorize(labels)[0]) == [0, 1, 0, 2, 2]


@pytest.mark.parametrize("is_in_memory", [True, False])
def test_a_sample_of_discrete_rows_has_the_rates_of_all(is_in_memory):
    rng = np.random.default_rng(0)
    X, y = rng.integers(0, 2, (20_000, 3)).astype(float), 1.0 * (rng.random((20_000, 1)) < 0.3)
    whole = Chunk(X, y, np.ones(20_000))
    sample = sample_rows(local_rows(whole), whole if is_in_memory else None, 2000)
    assert sample.targets.mean() == pytest.approx(0.3, abs=0.04)
    assert_allclose(sample.features.mean(0), 0.5, atol=0.04)


def test_many_discrete_rows_are_not_called_curved():
    rng = np.random.default_rng(0)
    X = rng.integers(0, 10, (20_000, 2))
    y = 0.2 * X[:, 0] - 0.1 * X[:, 1] + rng.normal(size=20_000) > 0.5
    notices = sbmtl.SparseMultiTaskClassifier().fit(X, y).posterior_.notices
    assert not any("curved" in notice for notice in notices)
