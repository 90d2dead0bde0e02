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
from sbmtl.models._constants import INTERCEPT_VARIANCE


def fit_regressor(X, Y, sample_weight=None, **options):
    return sbmtl.SparseMultiTaskRegressor(**options).fit(X, Y, sample_weight=sample_weight)


@pytest.fixture(scope="module")
def wide():
    return simulate(60, 150, 3, 4, r_squared=0.7)


@pytest.mark.parametrize("likelihood", ["gaussian", "probit", "poisson"])
def test_equal_weights_and_whole_copies_change_nothing_on_continuous_features(wide, likelihood):
    targets = {"gaussian": wide.Y, "probit": wide.Y > 0, "poisson": np.exp(wide.Y / 3 + 1).round()}
    X = wide.X
    Y = targets[likelihood].astype(float)
    plain = fit_regressor(X, Y, likelihood=likelihood)
    weighted = fit_regressor(X, Y, np.full(60, 3.0), likelihood=likelihood)
    copied = fit_regressor(np.tile(X, (3, 1)), np.tile(Y, (3, 1)), likelihood=likelihood)
    for model in (weighted, copied):
        assert_allclose(model.coef_, plain.coef_, atol=1e-9)
        assert_allclose(model.coef_std_, plain.coef_std_, atol=1e-9)
        assert any("count as 60 observations" in notice for notice in model.posterior_.notices)


def test_a_bootstrap_sample_is_about_as_good_as_its_distinct_rows():
    def error_of_fit(truth, rows):
        model = fit_regressor(truth.X[rows], truth.Y[rows])
        return truth.signal_error(model.predict(truth.X_test))

    bootstrap_errors = []
    distinct_errors = []
    for seed in range(5):
        truth = simulate(100, 300, 4, 5, r_squared=0.7, seed=seed)
        rows = np.random.default_rng(seed).choice(100, 100)
        bootstrap_errors.append(error_of_fit(truth, rows))
        distinct_errors.append(error_of_fit(truth, np.unique(rows)))
    assert np.mean(bootstrap_errors) < 1.5 * np.mean(distinct_errors)


def test_weights_and_repeated_rows_give_one_fit(wide):
    weights = np.random.default_rng(0).integers(0, 4, 60)
    repeated = fit_regressor(np.repeat(wide.X, weights, 0), np.repeat(wide.Y, weights, 0))
    assert_allclose(fit_regressor(wide.X, wide.Y, weights).coef_, repeated.coef_, atol=1e-9)


@pytest.mark.parametrize("unit", [1e-3, 1.0, 1e4])
def test_the_unit_of_survey_weights_does_not_matter(wide, unit):
    weights = np.random.default_rng(0).lognormal(size=60)
    expected = fit_regressor(wide.X, wide.Y, weights / weights.mean())
    assert_allclose(fit_regressor(wide.X, wide.Y, unit * weights).coef_, expected.coef_, atol=1e-7)


def test_copies_are_found_among_rows_that_are_not_in_memory():
    truth = simulate(80, 10, 2, 2)
    X = da.from_array(np.tile(truth.X, (3, 1)), chunks=(70, -1))
    Y = da.from_array(np.tile(truth.Y, (3, 1)), chunks=(70, -1))
    without_copies = fit_regressor(truth.X, truth.Y)
    assert_allclose(fit_regressor(X, Y).coef_std_, without_copies.coef_std_, rtol=0.02)


def test_a_sample_of_partitions_counts_the_observations_of_a_bootstrap():
    truth = simulate(30_000, 60, 2, 2)
    rows = np.random.default_rng(0).choice(30_000, 30_000)
    X, Y = (da.from_array(table[rows], chunks=(7000, -1)) for table in (truth.X, truth.Y))
    in_memory = fit_regressor(truth.X[rows], truth.Y[rows])
    is_active = in_memory.support_
    on_dask = fit_regressor(X, Y)
    assert_allclose(on_dask.coef_std_[:, is_active], in_memory.coef_std_[:, is_active], rtol=0.02)


def test_one_pass_both_looks_for_copies_and_summarises_the_rows():
    truth = simulate(400, 10, 2, 2)
    partitions_read = []

    def read(block):
        partitions_read.append(block)
        return block

    X = da.from_array(truth.X, chunks=(100, -1)).map_blocks(read, meta=np.empty((0, 0)))
    sbmtl.Statistics.from_data(X, truth.Y)
    assert len(partitions_read) == 4


def test_a_table_of_counts_keeps_the_standard_errors_of_all_its_observations():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.integers(0, 2, (5000, 3))).add_prefix("x")
    rows["y"] = (rng.random(5000) < ndtr(rows @ [0.5, -0.4, 0.3])).astype(int)
    table = rows.value_counts().reset_index()
    fitted = fit_regressor(table.iloc[:, :3], table["y"], table["count"], likelihood="probit")
    oracle = sm.Probit(rows["y"], sm.add_constant(rows.iloc[:, :3])).fit(disp=False)
    assert_allclose(fitted.coef_std_, oracle.bse.iloc[1:], rtol=0.1)


@pytest.mark.parametrize("ensemble", [BaggingRegressor, AdaBoostRegressor])
def test_ensembles_that_resample_rows_predict_well(wide, ensemble):
    def held_out_error(model):
        predictions = model.fit(wide.X, wide.Y[:, 0]).predict(wide.X_test)
        return np.mean((predictions - wide.Y_test[:, 0]) ** 2)

    single = sbmtl.SparseMultiTaskRegressor()
    single_error = held_out_error(single)
    assert held_out_error(ensemble(single, n_estimators=8, random_state=0)) < 1.5 * single_error


def test_smooth_does_not_take_weighted_noise_for_a_curve():
    truth = simulate(150, 10, 2, 2)
    plain = fit_regressor(truth.X, truth.Y, smooth=True)
    weighted = fit_regressor(truth.X, truth.Y, np.full(150, 5.0), smooth=True)
    assert_allclose(weighted.predict(truth.X_test), plain.predict(truth.X_test), atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["gibbs", "nuts"])
def test_a_sampler_takes_a_fractional_weight_as_a_power_of_the_likelihood(method):
    """The oracle is quadrature over the slope of a covariate and the intercept."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=80)
    weights = rng.lognormal(0, 0.6, 80)
    weights /= weights.mean()
    x -= np.average(x, weights=weights)
    x /= np.sqrt(np.average(x**2, weights=weights))
    y = (0.7 * x + rng.normal(size=80) > 0).astype(float)

    slope, intercept = np.meshgrid(np.linspace(-1, 2.5, 141), np.linspace(-1.5, 1.5, 121))
    predictor = slope[..., None] * x + intercept[..., None]
    log_likelihood = log_ndtr((2 * y - 1) * predictor) @ weights
    log_prior = -(slope**2 + intercept**2) / 2 / INTERCEPT_VARIANCE
    mass = softmax(log_likelihood + log_prior)
    mean = (mass * slope).sum()
    std = np.sqrt((mass * (slope - mean) ** 2).sum())

    X = np.column_stack([x, np.ones(80)])
    options = {"draws": 1000, "chains": 2}
    posterior = fit(method, X, y, weights, options, likelihood="probit", covariates=[0])
    assert posterior.coef[0, 0] == pytest.approx(mean, abs=0.2 * std)
    assert posterior.coef_std[0, 0] == pytest.approx(std, rel=0.12)


def test_fractional_weights_of_discrete_rows_are_no_frequencies():
    rng = np.random.default_rng(0)
    X, y = rng.integers(2, size=(400, 3)), rng.integers(2, size=400)
    weights = rng.lognormal(3, 0.5, 400)
    large, scaled = (
        sbmtl.SparseMultiTaskClassifier().fit(X, y, each).posterior_
        for each in (weights, weights / weights.mean())
    )
    assert_allclose(large.coef_std, scaled.coef_std, rtol=1e-4)
