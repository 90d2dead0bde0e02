"""The estimators in scikit-learn's checks and tools, and against its linear models."""

import io
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import EASY_FOR_NUTS, NUTS, small_problem
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import ndtr
from sklearn.feature_selection import SelectFromModel
from sklearn.linear_model import LinearRegression, MultiTaskLassoCV, RidgeCV
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import sbmtl
from sbmtl import Model, SparseMultiTaskClassifier, SparseMultiTaskRegressor, fit_ep, priors
from sbmtl.datasets import simulate
from sbmtl.models._arrays import correlation_of

X, Y, W = small_problem()
QUICKLY = {"nuts": EASY_FOR_NUTS | {"max_iter": 300, "random_state": 0}}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.filterwarnings("ignore:Through sample_weight")  # they repeat 15 rows of 30 features
@parametrize_with_checks([SparseMultiTaskRegressor(), SparseMultiTaskClassifier()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_works_in_scikit_learns_tools():
    selector = make_pipeline(SelectFromModel(SparseMultiTaskRegressor()), RidgeCV()).fit(X, Y)[0]
    assert_array_equal(selector.get_support(indices=True), [0, 1])
    grid = {"prior": [priors.StudentT(omega=1e3), priors.VarianceGamma()]}  # dense, and sparse
    search = GridSearchCV(SparseMultiTaskRegressor(), grid, cv=2).fit(X, Y)
    assert pickle.loads(pickle.dumps(search)).best_estimator_.prior == priors.VarianceGamma()


@pytest.mark.parametrize("method", ["ep", "vi", NUTS])
def test_the_regressor_under_every_method(method):
    fitted = SparseMultiTaskRegressor(method=method, **QUICKLY.get(method, {})).fit(X, Y)
    knowing_the_truth = LinearRegression().fit(X[:, :2], Y)
    assert (fitted.posterior_.method, fitted.converged_) == (method, True)
    if method == "nuts":  # its prior here is not sparse, so the oracle is EP under the same one
        by_ep = fit_ep(Model(**EASY_FOR_NUTS, noise="per_task"), X, Y)
        assert_allclose(fitted.coef_, by_ep.coef, atol=0.02)
    else:
        assert_allclose(fitted.coef_[:, :2], knowing_the_truth.coef_, atol=0.04)
    assert_array_equal(fitted.support_, W.any(0))
    realised_noise = (Y - X @ W.T).std(0)
    assert_allclose(fitted.predict(X, return_std=True)[1].mean(0), realised_noise, rtol=0.15)
    assert hasattr(fitted, "partial_fit") == (method != "nuts")


@pytest.mark.parametrize("method", ["ep", "vi", NUTS])
@pytest.mark.usefixtures("long_chains")
def test_the_classifier_under_every_method(method):
    features, latent, weights = small_problem(200, noise=1.0)
    fitted = SparseMultiTaskClassifier(method=method, **QUICKLY.get(method, {})).fit(
        features, latent > 0
    )
    assert (fitted.posterior_.method, fitted.converged_) == (method, True)
    expected = ndtr(features @ weights.T)
    if method == "nuts":  # its prior here is not sparse, so the oracle is EP under the same one
        twin = SparseMultiTaskClassifier(**EASY_FOR_NUTS).fit(features, latent > 0)
        expected = twin.predict_proba(features)
    assert np.abs(fitted.predict_proba(features) - expected).mean() < 0.04
    assert fitted.support_[:2].all()


@pytest.mark.parametrize("library", [pd, pl])
def test_frames_keep_their_names_and_a_category_is_one_group(library):
    level = np.arange(40) % 3
    features = library.DataFrame(
        {"a": X[:, 0], "site": np.array(["n", "s", "w"])[level], "b": X[:, 1], "c": X[:, 2]}
    )
    targets = library.DataFrame(dict(zip("uvw", Y.T + 3 * (level == 2), strict=True)))
    fitted = SparseMultiTaskRegressor().fit(features, targets)
    assert fitted.posterior_.feature_names == ["a", "site=n", "site=s", "site=w", "b", "c"]
    assert fitted.posterior_.group_names == list(fitted.feature_names_in_) == list(features.columns)
    assert_array_equal(fitted.support_, [1, 1, 1, 1, 1, 0])
    assert_allclose(fitted.coef_[:, 3] - fitted.coef_[:, 1], 3, atol=0.6)
    assert fitted.feature_importances_.argmin() == 3
    assert fitted.summary().index[-1] == "c"
    with pytest.warns(UserWarning, match="'site' has the category 'e'"):
        unseen = fitted.predict(
            library.DataFrame({"a": [0.0], "b": [0.0], "c": [0.0], "site": ["e"]})
        )
    assert_allclose(unseen[0], fitted.intercept_ + fitted.coef_[:, 1:4] @ np.bincount(level) / 40)


@pytest.mark.slow
@pytest.mark.parametrize("pair", [(-1, 1), (False, True), ("no", "yes"), (2.0, 5.0)])
def test_any_two_labels_give_the_same_fit(pair):
    plain = SparseMultiTaskClassifier().fit(X, (Y > 0).astype(int))
    labelled = SparseMultiTaskClassifier().fit(X, np.where(Y > 0, pair[1], pair[0]))
    assert_array_equal(labelled.predict_proba(X), plain.predict_proba(X))
    assert_array_equal(labelled.predict(X), np.array(pair)[plain.predict(X)])


def test_scores_skip_missing_targets():
    gaps = np.where(np.arange(40)[:, None] < [0, 10, 20], np.nan, Y)
    regressor, classifier = (
        SparseMultiTaskRegressor().fit(X, Y),
        SparseMultiTaskClassifier().fit(X, Y > 0),
    )
    expected = [r2_score(Y[n:, p], regressor.predict(X)[n:, p]) for p, n in enumerate([0, 10, 20])]
    assert_allclose(regressor.score(X, gaps), np.mean(expected))
    correct = (classifier.predict(X) == (Y > 0))[~np.isnan(gaps)]
    assert_allclose(classifier.score(X, np.where(np.isnan(gaps), np.nan, Y > 0)), correct.mean())


@pytest.mark.parametrize(("method", "option"), [("nuts", {"tol": 0.1}), ("vi", {"backend": "jax"})])
def test_an_option_that_the_method_cannot_use_warns(method, option):
    with pytest.warns(UserWarning, match=f"{next(iter(option))} has no effect"):
        SparseMultiTaskRegressor(method=method, **option).fit(X, np.ones(40))


def test_partial_fit_equals_one_fit():
    whole = SparseMultiTaskRegressor().fit(X, Y)
    for start in ("fit", "partial_fit"):
        grown = getattr(SparseMultiTaskRegressor(), start)(X[:15], Y[:15]).partial_fit(
            X[15:], Y[15:]
        )
        assert_allclose(grown.coef_, whole.coef_, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("noise_correlation", [0.0, 0.6])
def test_beats_the_lasso_with_honest_error_bars(noise_correlation):
    ratios, covered, selected = [], [], []
    for seed in range(10, 15):
        truth = simulate(100, 500, 5, 10, noise_correlation=noise_correlation, seed=seed)
        fitted = SparseMultiTaskRegressor().fit(truth.X, truth.Y)
        mean, std = fitted.predict(truth.X_test, return_std=True)
        lasso = MultiTaskLassoCV(alphas=20, eps=0.03).fit(truth.X, truth.Y)
        ratios.append(truth.signal_error(mean) / truth.signal_error(lasso.predict(truth.X_test)))
        covered.append(np.mean(np.abs(truth.Y_test - mean) < 1.96 * std))
        selected += list(truth.active[fitted.support_])
        found = correlation_of(fitted.posterior_.noise_covariance)[np.triu_indices(5, 1)]
        assert found.mean() == pytest.approx(noise_correlation, abs=0.12)
    assert np.mean(ratios) <= 0.6
    assert 0.93 <= np.mean(covered) <= 0.97
    assert np.mean(selected) >= 0.9


def test_shared_noise_with_gaps_is_not_learnt_as_task_correlation():
    truth = simulate(100, 500, 5, 10, noise_correlation=0.6, missing=0.2)
    chosen, forced = (
        SparseMultiTaskRegressor(noise=kind).fit(truth.X, truth.Y) for kind in ("auto", "per_task")
    )
    assert chosen.posterior_.model.noise == "correlated"
    errors = [truth.signal_error(fitted.predict(truth.X_test)) for fitted in (chosen, forced)]
    assert errors[0] < 0.5 * errors[1]


def load(folder, name):
    data = np.load(folder / f"{name}.npz")
    return [data[key][rows] for rows in (data["train"], ~data["train"]) for key in "XY"]


def test_scene(data_folder):
    features, labels, new, truth = load(data_folder, "scene")
    fitted = SparseMultiTaskClassifier().fit(features, labels)
    assert fitted.score(new, truth) >= 0.895
    assert roc_auc_score(truth, fitted.predict_proba(new), average="micro") >= 0.925


@pytest.mark.slow
def test_collinear_spectra_give_a_sound_fit(data_folder):
    features, targets, new, truth = load(data_folder, "cookie")
    fitted = SparseMultiTaskRegressor().fit(features, targets)
    assert fitted.converged_
    assert fitted.score(new, truth) > 0.8


def test_constant_targets_do_not_change_the_selection():
    X, Y = sbmtl.datasets.simulate(100, 200, 4, 10, seed=2)[:2]
    padded = SparseMultiTaskRegressor().fit(X, np.column_stack([Y, np.ones((100, 200))]))
    assert (padded.support_ == SparseMultiTaskRegressor().fit(X, Y).support_).all()


def test_partial_fit_is_offered_however_gaussian_is_spelled():
    for likelihood in (sbmtl.likelihoods.Gaussian(), ["gaussian", sbmtl.likelihoods.Gaussian()]):
        assert hasattr(SparseMultiTaskRegressor(likelihood=likelihood), "partial_fit")
    assert not hasattr(SparseMultiTaskRegressor(likelihood="poisson"), "partial_fit")


def test_no_progress_bar_goes_to_a_file(monkeypatch, capsys):
    monkeypatch.setattr("sbmtl.inference.checks._QUIET_SECONDS", 0)
    SparseMultiTaskRegressor(verbose=True).fit(*sbmtl.datasets.simulate(40, 6, 2, 2)[:2])
    assert not capsys.readouterr().err


@pytest.mark.parametrize(("method", "shown"), [("ep", "EP: "), ("vi", "ELBO ")])
def test_a_progress_bar_counts_and_promises_no_time(method, shown, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    monkeypatch.setattr("sbmtl.inference.checks._QUIET_SECONDS", 0)
    monkeypatch.setattr("sbmtl.inference.checks._SECONDS_BETWEEN_UPDATES", 0)
    estimator = SparseMultiTaskRegressor(method=method, verbose=True)
    estimator.fit(*sbmtl.datasets.simulate(40, 6, 2, 2)[:2])
    assert shown in terminal.getvalue()
    assert "3it [" in terminal.getvalue()
    assert not {"<", "%"} & set(terminal.getvalue())
