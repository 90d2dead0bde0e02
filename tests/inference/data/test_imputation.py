"""Imputation agrees with dense ridge regression and with simulated truth, and widens intervals."""

import numpy as np
import pandas as pd
import pytest
from helpers import fit, small_problem
from numpy.testing import assert_allclose, assert_array_equal

import sbmtl
from sbmtl.datasets import simulate
from sbmtl.inference.data.imputation import Imputer
from sbmtl.inference.data.products import Products

IMPUTE = {"impute": True}


@pytest.mark.parametrize(("n_rows", "n_missing"), [(40, 3), (8, 3), (8, 10)])
def test_regression_is_ridge_on_the_other_features(n_rows, n_missing):
    truth = simulate(n_rows, 12, 1, 1, feature_correlation=0.8)
    X = truth.X - truth.X.mean(0)
    is_gram = n_rows > 12
    products = Products(X.T @ X if is_gram else X, (X**2).sum(0), is_gram=is_gram)
    imputer = Imputer.learn(products, total=n_rows, n_rows=n_rows)
    is_missing = np.arange(12) < n_missing
    (regression,) = imputer.regressions(np.tile(is_missing, (5, 1)))
    new_rows = np.where(is_missing, 0, truth.X_test[:5])

    predictors = X[:, ~is_missing]
    new_predictors = new_rows[:, ~is_missing]
    penalty = n_rows * regression.penalty * np.eye(12 - n_missing)
    inverse = np.linalg.inv(predictors.T @ predictors + penalty)
    slopes = inverse @ predictors.T @ X[:, is_missing]
    assert_allclose(imputer.predict(regression, new_rows)[0], new_predictors @ slopes, atol=1e-8)

    leverage = 1 / n_rows + ((new_predictors @ inverse) * new_predictors).sum(1)
    assert_allclose(imputer.leverage(regression, new_rows)[0] / n_rows, leverage)

    dof = np.trace(inverse @ predictors.T @ predictors)
    errors = (X[:, is_missing] - predictors @ slopes) / (1 - dof / (n_rows - 1))
    root = regression.error_root[0]
    assert_allclose(root.T @ root, errors.T @ errors / n_rows, atol=1e-8)


@pytest.mark.parametrize("n_rows", [12, 200])
def test_a_row_is_predicted_the_same_alone_as_among_other_patterns(n_rows):
    truth = simulate(n_rows, 15, 2, 3, feature_correlation=0.8)
    posterior = fit("ep", truth.X, truth.Y, options=IMPUTE)
    is_missing = np.random.default_rng(0).random((20, 15)) < 0.2
    is_missing = np.vstack([is_missing, is_missing[:8]])  # Some patterns have two rows.
    new_rows = np.where(is_missing, np.nan, truth.X_test[:28])
    together = posterior.predict(new_rows, return_std=True)
    alone = [posterior.predict(row[None], return_std=True) for row in new_rows]
    assert_allclose(together, np.concatenate(alone, axis=1))


@pytest.mark.parametrize(
    ("shape", "correlation"), [((300, 20), 0.9), ((300, 20), 0.0), ((80, 120), 0.95)]
)
def test_intervals_cover_with_a_fifth_of_the_features_missing(shape, correlation):
    truth = simulate(*shape, 3, 4, r_squared=0.9, feature_correlation=correlation)
    posterior = fit("ep", truth.X, truth.Y, options=IMPUTE)
    new_rows = truth.X_test[:400]
    targets = truth.Y_test[:400]
    is_missing = np.random.default_rng(0).random(new_rows.shape) < 0.2
    mean, std = posterior.predict(np.where(is_missing, np.nan, new_rows), return_std=True)
    assert 0.92 < np.mean(np.abs(targets - mean) < 1.96 * std) < 0.98

    with_means = posterior.predict(np.where(is_missing, truth.X.mean(0), new_rows))
    max_error_ratio = 0.7 if correlation else 1.02
    assert np.mean((mean - targets) ** 2) < max_error_ratio * np.mean((with_means - targets) ** 2)


def test_gaps_in_the_training_rows_are_imputed_from_the_others():
    truth = simulate(300, 20, 3, 4, r_squared=0.9, feature_correlation=0.95)
    is_missing = np.random.default_rng(0).random(truth.X.shape) < 0.15
    imputed = fit("ep", np.where(is_missing, np.nan, truth.X), truth.Y, options=IMPUTE)
    with_means = fit("ep", np.where(is_missing, truth.X.mean(0), truth.X), truth.Y)
    imputed_error = truth.signal_error(imputed.predict(truth.X_test))
    assert imputed_error < 0.5 * truth.signal_error(with_means.predict(truth.X_test))
    assert f"{is_missing.sum():,} missing feature values" in imputed.notices[0]


@pytest.mark.parametrize("n_rows", [1, 2])
def test_one_or_two_frequent_rows_with_a_missing_value_are_too_few(n_rows):
    X, Y, _ = small_problem(n_rows)
    X[0, 2] = np.nan
    with pytest.raises(ValueError, match=f"at least 3 distinct rows; got {n_rows} "):
        fit("ep", X, Y, sample_weight=np.full(n_rows, 5), options=IMPUTE)


def test_a_row_of_gaps_has_the_mean_and_spread_of_the_targets(tmp_path):
    X, Y, _ = small_problem(400)
    posterior = fit("ep", X, Y, options=IMPUTE)
    blank = np.full((1, 6), np.nan)
    mean_and_std = posterior.predict(blank, return_std=True)
    assert_allclose(mean_and_std, [[Y.mean(0)], [Y.std(0)]], rtol=0.01, atol=1e-3)

    posterior.save(tmp_path / "whole.nc", row_level=True)
    loaded = sbmtl.load(tmp_path / "whole.nc")
    assert_array_equal(loaded.predict(blank, return_std=True), mean_and_std)

    posterior.save(tmp_path / "means.nc", means_only=True)
    _, std = sbmtl.load(tmp_path / "means.nc").predict(blank, return_std=True)
    assert_allclose(std, [Y.std(0)], rtol=0.05)
    assert b'"imputer": null' in (tmp_path / "means.nc").read_bytes()


@pytest.mark.parametrize("options", [{}, IMPUTE])
@pytest.mark.parametrize("level", ["declared", "new"])
def test_an_unseen_level_gets_the_average_effect_and_the_spread_of_the_effects(level, options):
    rng = np.random.default_rng(0)
    codes = np.resize([0, 0, 1, 2], 400)
    effects = np.array([0, 2, -3])
    X = pd.DataFrame({"site": pd.Categorical.from_codes(codes, [*"abc", "declared"])})
    y = effects[codes] + 0.2 * rng.normal(size=400)
    posterior = fit("ep", X, y, options=options)
    with pytest.warns(UserWarning, match=f"'site' has the category '{level}'"):
        predicted = posterior.predict(pd.DataFrame({"site": [level]}), return_std=True)
    assert_allclose(np.ravel(predicted), [y.mean(), y.std()], rtol=0.02)


def test_one_blank_channel_of_a_spectrum_costs_little(data_folder):
    data = np.load(data_folder / "tecator.npz")
    X = data["X"].astype(float)
    Y = data["Y"]
    is_training = np.arange(len(X)) % 10 < 7
    training = sbmtl.Dataset(
        pd.DataFrame(X[is_training]), pd.DataFrame(Y[is_training]), ("gaussian",) * 3
    )
    posterior = sbmtl.fit_dataset(training)

    new_rows = X[~is_training]
    truth = Y[~is_training]
    complete_error = np.mean((posterior.predict(new_rows) - truth) ** 2 / Y.var(0))
    random_channels = np.random.default_rng(0).integers(100, size=len(new_rows))
    for channels in (random_channels, 0, 40, 99):
        blanked = new_rows.copy()
        blanked[np.arange(len(new_rows)), channels] = np.nan
        mean, std = posterior.predict(blanked, return_std=True)
        assert np.mean((mean - truth) ** 2 / Y.var(0)) <= 2 * complete_error
        assert np.mean(np.abs(mean - truth) < 1.96 * std) >= 0.85


def cause_and_neighbours(rng, n_rows=1000):
    X = rng.normal(size=(n_rows, 10))
    X[:, 1:4] = 0.7 * X[:, [0]] + 0.7 * X[:, 1:4]
    return X, X[:, [0]] + 0.5 * rng.normal(size=(n_rows, 3))


@pytest.mark.parametrize("with_missing_targets", [False, True])
def test_a_feature_that_is_missing_because_of_the_outcome_keeps_its_weight(with_missing_targets):
    rng = np.random.default_rng(0)
    X, Y = cause_and_neighbours(rng)
    X[Y[:, 0] > 0.3, 0] = np.nan
    if with_missing_targets:
        Y[:, 1:][rng.random((1000, 2)) < 0.3] = np.nan
    regressor = sbmtl.SparseMultiTaskRegressor(impute=True).fit(X, Y)
    assert_allclose(regressor.coef_[:, 0], 1, atol=0.08)
    assert np.flatnonzero(regressor.support_).tolist() == [0]
    assert_allclose(regressor.posterior_.noise_variance, 0.25, rtol=0.2)


@pytest.mark.slow
def test_filling_from_the_targets_leaves_intervals_that_cover_and_makes_no_effect():
    z_scores, n_false = [], 0
    for seed in range(30):
        rng = np.random.default_rng(seed)
        X, Y = cause_and_neighbours(rng, n_rows=300)
        X[:, [0, 5, 6]] = np.where(rng.random((300, 3)) < 0.5, np.nan, X[:, [0, 5, 6]])
        regressor = sbmtl.SparseMultiTaskRegressor(impute=True).fit(X, Y)
        z_scores.append((regressor.coef_[:, 0] - 1) / regressor.coef_std_[:, 0])
        n_false += regressor.support_[1:].sum()
    assert np.mean(np.abs(z_scores) < 1.96) > 0.9
    assert n_false <= 3
