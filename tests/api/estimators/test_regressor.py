"""The regressor: its fits, its options, and its accuracy beside scikit-learn's linear models."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import EASY_FOR_NUTS, NUTS, small_problem
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LinearRegression, MultiTaskLassoCV
from sklearn.metrics import r2_score

from sbmtl import Model, SparseMultiTaskRegressor, fit_ep
from sbmtl.datasets import simulate
from sbmtl.likelihoods import Gaussian
from sbmtl.models._arrays import correlation_of

X, Y, W = small_problem()
QUICK_NUTS = EASY_FOR_NUTS | {"max_iter": 300, "random_state": 0}


@pytest.mark.parametrize("method", ["ep", "vi", NUTS])
def test_every_method_recovers_the_weights_and_the_noise(method):
    parameters = QUICK_NUTS if method == "nuts" else {}
    regressor = SparseMultiTaskRegressor(method=method, **parameters).fit(X, Y)
    assert regressor.posterior_.method == method
    assert regressor.converged_
    if method == "nuts":  # its prior here is not sparse, so the oracle is EP under the same one
        by_ep = fit_ep(Model(**EASY_FOR_NUTS, noise="per_task"), X, Y)
        assert_allclose(regressor.coef_, by_ep.coef, atol=0.02)
    else:
        on_active_features = LinearRegression().fit(X[:, :2], Y)
        assert_allclose(regressor.coef_[:, :2], on_active_features.coef_, atol=0.04)
    assert_array_equal(regressor.support_, W.any(axis=0))

    _, std = regressor.predict(X, return_std=True)
    realised_noise_std = (Y - X @ W.T).std(axis=0)
    assert_allclose(std.mean(axis=0), realised_noise_std, rtol=0.15)
    assert hasattr(regressor, "partial_fit") == (method != "nuts")


@pytest.mark.parametrize("library", [pd, pl])
def test_frames_keep_their_names_and_a_category_is_one_group(library):
    site_codes = np.arange(40) % 3
    features = library.DataFrame(
        {"a": X[:, 0], "site": np.array(["n", "s", "w"])[site_codes], "b": X[:, 1], "c": X[:, 2]}
    )
    targets = library.DataFrame(dict(zip("uvw", Y.T + 3 * (site_codes == 2), strict=True)))
    regressor = SparseMultiTaskRegressor().fit(features, targets)
    assert regressor.posterior_.feature_names == ["a", "site=n", "site=s", "site=w", "b", "c"]
    assert regressor.posterior_.group_names == list(features.columns)
    assert list(regressor.feature_names_in_) == list(features.columns)
    assert_array_equal(regressor.support_, [1, 1, 1, 1, 1, 0])
    assert_allclose(regressor.coef_[:, 3] - regressor.coef_[:, 1], 3, atol=0.6)
    assert regressor.feature_importances_.argmin() == 3
    assert regressor.summary().index[-1] == "c"

    at_new_site = library.DataFrame({"a": [0.0], "b": [0.0], "c": [0.0], "site": ["e"]})
    with pytest.warns(UserWarning, match="'site' has the category 'e'"):
        (prediction,) = regressor.predict(at_new_site)
    average_site_effect = regressor.coef_[:, 1:4] @ np.bincount(site_codes) / 40
    assert_allclose(prediction, regressor.intercept_ + average_site_effect)


def test_r_squared_skips_missing_targets():
    n_missing = [0, 10, 20]
    with_gaps = np.where(np.arange(40)[:, None] < n_missing, np.nan, Y)
    regressor = SparseMultiTaskRegressor().fit(X, Y)
    predictions = regressor.predict(X)
    expected = [
        r2_score(Y[start:, task], predictions[start:, task]) for task, start in enumerate(n_missing)
    ]
    assert_allclose(regressor.score(X, with_gaps), np.mean(expected))


@pytest.mark.parametrize(
    ("method", "parameter", "value"), [("nuts", "tol", 0.1), ("vi", "backend", "jax")]
)
def test_a_parameter_that_the_method_cannot_use_warns(method, parameter, value):
    with pytest.warns(UserWarning, match=f"{parameter} has no effect"):
        SparseMultiTaskRegressor(method=method, **{parameter: value}).fit(X, np.ones(40))


def test_partial_fit_equals_one_fit():
    at_once = SparseMultiTaskRegressor().fit(X, Y)
    after_fit = SparseMultiTaskRegressor().fit(X[:15], Y[:15])
    after_partial_fit = SparseMultiTaskRegressor().partial_fit(X[:15], Y[:15])
    for regressor in (after_fit, after_partial_fit):
        assert_allclose(regressor.partial_fit(X[15:], Y[15:]).coef_, at_once.coef_, atol=1e-7)


def test_partial_fit_is_offered_however_gaussian_is_spelled():
    for likelihood in (Gaussian(), ["gaussian", Gaussian()]):
        assert hasattr(SparseMultiTaskRegressor(likelihood=likelihood), "partial_fit")
    assert not hasattr(SparseMultiTaskRegressor(likelihood="poisson"), "partial_fit")


@pytest.mark.slow
@pytest.mark.parametrize("noise_correlation", [0.0, 0.6])
def test_it_beats_the_lasso_with_honest_error_bars(noise_correlation):
    error_ratios = []
    coverages = []
    is_true_discovery = []
    for seed in range(10, 15):
        data = simulate(100, 500, 5, 10, noise_correlation=noise_correlation, seed=seed)
        regressor = SparseMultiTaskRegressor().fit(data.X, data.Y)
        mean, std = regressor.predict(data.X_test, return_std=True)
        lasso = MultiTaskLassoCV(alphas=20, eps=0.03).fit(data.X, data.Y)
        error_ratios.append(data.signal_error(mean) / data.signal_error(lasso.predict(data.X_test)))
        coverages.append(np.mean(np.abs(data.Y_test - mean) < 1.96 * std))
        is_true_discovery.extend(data.active[regressor.support_])
        correlations = correlation_of(regressor.posterior_.noise_covariance)[np.triu_indices(5, 1)]
        assert correlations.mean() == pytest.approx(noise_correlation, abs=0.12)
    assert np.mean(error_ratios) <= 0.6
    assert 0.93 <= np.mean(coverages) <= 0.97
    assert np.mean(is_true_discovery) >= 0.9


def test_shared_noise_with_gaps_is_not_learnt_as_task_correlation():
    data = simulate(100, 500, 5, 10, noise_correlation=0.6, missing=0.2)
    automatic = SparseMultiTaskRegressor(noise="auto").fit(data.X, data.Y)
    independent = SparseMultiTaskRegressor(noise="per_task").fit(data.X, data.Y)
    assert automatic.posterior_.model.noise == "correlated"
    automatic_error = data.signal_error(automatic.predict(data.X_test))
    independent_error = data.signal_error(independent.predict(data.X_test))
    assert automatic_error < 0.5 * independent_error


@pytest.mark.slow
def test_collinear_spectra_give_a_sound_fit(data_folder):
    cookie = np.load(data_folder / "cookie.npz")
    is_training = cookie["train"]
    regressor = SparseMultiTaskRegressor().fit(cookie["X"][is_training], cookie["Y"][is_training])
    assert regressor.converged_
    assert regressor.score(cookie["X"][~is_training], cookie["Y"][~is_training]) > 0.8


def test_constant_targets_do_not_change_the_selection():
    data = simulate(100, 200, 4, 10, seed=2)
    plain = SparseMultiTaskRegressor().fit(data.X, data.Y)
    padded = SparseMultiTaskRegressor().fit(data.X, np.column_stack([data.Y, np.ones((100, 200))]))
    assert_array_equal(padded.support_, plain.support_)


def test_no_progress_bar_goes_to_a_file(monkeypatch, capsys):
    monkeypatch.setattr("sbmtl.inference.progress._QUIET_SECONDS", 0)
    data = simulate(40, 6, 2, 2)
    SparseMultiTaskRegressor(verbose=True).fit(data.X, data.Y)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(("method", "label"), [("ep", "EP: "), ("vi", "ELBO ")])
def test_a_progress_bar_counts_and_promises_no_time(method, label, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    terminal = Terminal()
    monkeypatch.setattr("sys.stderr", terminal)
    monkeypatch.setattr("sbmtl.inference.progress._QUIET_SECONDS", 0)
    monkeypatch.setattr("sbmtl.inference.progress._SECONDS_BETWEEN_UPDATES", 0)
    data = simulate(40, 6, 2, 2)
    SparseMultiTaskRegressor(method=method, verbose=True).fit(data.X, data.Y)
    printed = terminal.getvalue()
    assert label in printed
    assert "3it [" in printed
    assert not {"<", "%"} & set(printed)
