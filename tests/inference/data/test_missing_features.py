"""Imputation against dense ridge regression and simulated truth, and what it adds to intervals."""

import numpy as np
import pandas as pd
import pytest
from helpers import fit, small_problem
from numpy.testing import assert_allclose, assert_array_equal

import sbmtl
from sbmtl.datasets import simulate
from sbmtl.inference.choose_terms.reading import read_source
from sbmtl.inference.data.imputation import Imputer
from sbmtl.inference.data.products import Products

IMPUTE = {"impute": True}


@pytest.mark.parametrize(("n_rows", "n_missing"), [(40, 3), (8, 3), (8, 10)])
def test_regression_is_ridge_on_the_other_features(n_rows, n_missing):
    truth = simulate(n_rows, 12, 1, 1, feature_correlation=0.8)
    X, new = truth.X - truth.X.mean(0), truth.X_test[:5].copy()
    products = Products(X.T @ X if n_rows > 12 else X, (X**2).sum(0), is_gram=n_rows > 12)
    imputer, is_missing = Imputer.learn(products, n_rows, n_rows), np.arange(12) < n_missing
    (regression,) = imputer.regressions(np.tile(is_missing, (5, 1)))
    new[:, is_missing], others = 0, X[:, ~is_missing]
    inverse = np.linalg.inv(
        others.T @ others + n_rows * regression.penalty * np.eye(12 - n_missing)
    )
    slopes, known = inverse @ others.T @ X[:, is_missing], new[:, ~is_missing]
    assert_allclose(imputer.predict(regression, new), known @ slopes, atol=1e-8)
    leverage = 1 / n_rows + ((known @ inverse) * known).sum(1)
    assert_allclose(imputer.leverage(regression, new) / n_rows, leverage)
    residuals = X[:, is_missing] - others @ slopes
    residuals /= 1 - np.trace(inverse @ others.T @ others) / (n_rows - 1)
    root = regression.error_root
    assert_allclose(root.T @ root, residuals.T @ residuals / n_rows, atol=1e-8)


@pytest.mark.parametrize(
    ("shape", "correlation"), [((300, 20), 0.9), ((300, 20), 0.0), ((80, 120), 0.95)]
)
def test_intervals_cover_with_a_fifth_of_the_features_missing(shape, correlation):
    truth, rng = (
        simulate(*shape, 3, 4, r_squared=0.9, feature_correlation=correlation),
        np.random.default_rng(0),
    )
    posterior = fit("ep", truth.X, truth.Y, options=IMPUTE)
    is_missing = rng.random(truth.X_test[:400].shape) < 0.2
    new, targets = truth.X_test[:400], truth.Y_test[:400]
    mean, std = posterior.predict(np.where(is_missing, np.nan, new), return_std=True)
    assert 0.92 < np.mean(np.abs(targets - mean) < 1.96 * std) < 0.98
    with_means = posterior.predict(np.where(is_missing, truth.X.mean(0), new))
    errors = [np.mean((guess - targets) ** 2) for guess in (mean, with_means)]
    assert errors[0] < (0.7 if correlation else 1.02) * errors[1]


def test_gaps_in_the_training_rows_are_imputed_from_the_others():
    truth = simulate(300, 20, 3, 4, r_squared=0.9, feature_correlation=0.95)
    is_missing = np.random.default_rng(0).random(truth.X.shape) < 0.15
    imputed = fit("ep", np.where(is_missing, np.nan, truth.X), truth.Y, options=IMPUTE)
    with_means = fit("ep", np.where(is_missing, truth.X.mean(0), truth.X), truth.Y)
    errors = [truth.signal_error(p.predict(truth.X_test)) for p in (imputed, with_means)]
    assert errors[0] < 0.5 * errors[1]
    assert f"{is_missing.sum():,} missing feature values" in imputed.notices[0]


@pytest.mark.parametrize("n_rows", [1, 2])
def test_one_or_two_frequent_rows_with_a_missing_value_are_too_few(n_rows):
    X, Y, _ = small_problem(n_rows)
    X[0, 2] = np.nan
    with pytest.raises(ValueError, match=f"at least 3 distinct rows; got {n_rows} "):
        fit("ep", X, Y, sample_weight=np.full(n_rows, 5), options=IMPUTE)


def test_a_row_of_gaps_has_the_mean_and_spread_of_the_targets(tmp_path):
    X, Y, _ = small_problem(400)
    posterior, blank = fit("ep", X, Y, options=IMPUTE), np.full((1, 6), np.nan)
    assert_allclose(posterior.predict(blank, True), [[Y.mean(0)], [Y.std(0)]], rtol=0.01, atol=1e-3)
    posterior.save(tmp_path / "whole.nc", row_level=True)
    assert_array_equal(
        sbmtl.load(tmp_path / "whole.nc").predict(blank, True), posterior.predict(blank, True)
    )
    posterior.save(tmp_path / "means.nc", means_only=True)
    assert_allclose(
        sbmtl.load(tmp_path / "means.nc").predict(blank, True)[1], [Y.std(0)], rtol=0.05
    )
    assert b'"imputer": null' in (tmp_path / "means.nc").read_bytes()


@pytest.mark.parametrize("options", [{}, IMPUTE])
@pytest.mark.parametrize("level", ["declared", "new"])
def test_an_unseen_level_gets_the_average_effect_and_the_spread_of_the_effects(level, options):
    rng, codes, effects = (
        np.random.default_rng(0),
        np.resize([0, 0, 1, 2], 400),
        np.array([0, 2, -3]),
    )
    X = pd.DataFrame({"site": pd.Categorical.from_codes(codes, [*"abc", "declared"])})
    y = effects[codes] + 0.2 * rng.normal(size=400)
    with pytest.warns(UserWarning, match=f"'site' has the category '{level}'"):
        predicted = fit("ep", X, y, options=options).predict(pd.DataFrame({"site": [level]}), True)
    assert_allclose(np.ravel(predicted), [y.mean(), y.std()], rtol=0.02)


def test_wild_features_are_warned_of():
    X, Y, _ = small_problem()
    wild = X.copy()
    wild[3, 4] = 1000 * X[:, 4].max()
    with pytest.warns(UserWarning, match="'x4' has values over 10 times its training range"):
        fit("ep", X, Y).predict(wild)
    with pytest.warns(
        UserWarning, match="Feature 'x4' has values over 30 robust standard deviations"
    ):
        fit("ep", wild, Y)


def test_a_wild_feature_is_found_among_more_columns_than_are_sampled_in_full():
    rng = np.random.default_rng(0)
    X = rng.laplace(size=(1000, 12_000))
    X[501, 7] = 999
    with pytest.warns(
        UserWarning, match="Feature 'x7' has values over 30 robust standard deviations"
    ):
        read_source(sbmtl.Model(sbmtl.priors.Laplace()), X, rng.normal(size=(1000, 1)))


def test_one_blank_channel_of_a_spectrum_costs_little(data_folder):
    data = np.load(data_folder / "tecator.npz")
    X, Y, train = data["X"].astype(float), data["Y"], np.arange(len(data["X"])) % 10 < 7
    posterior = sbmtl.fit_dataset(
        sbmtl.Dataset(pd.DataFrame(X[train]), pd.DataFrame(Y[train]), ("gaussian",) * 3)
    )
    new, truth = X[~train], Y[~train]
    complete = np.mean((posterior.predict(new) - truth) ** 2 / Y.var(0))
    for channels in (np.random.default_rng(0).integers(100, size=len(new)), 0, 40, 99):
        blanked = new.copy()
        blanked[np.arange(len(new)), channels] = np.nan
        mean, std = posterior.predict(blanked, return_std=True)
        assert np.mean((mean - truth) ** 2 / Y.var(0)) <= 2 * complete
        assert np.mean(np.abs(mean - truth) < 1.96 * std) >= 0.85
