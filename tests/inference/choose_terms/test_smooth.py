"""Curves and interactions are found where the truth has them, and only there."""

import zlib

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scenarios import Scenario, simulate
from scipy.special import ndtr
from term_examples import each_method, saved_and_loaded, simulate_hump

import sbmtl
from sbmtl import SparseMultiTaskRegressor as Regressor


@each_method
def test_a_curve_is_found_and_named(method, likelihood):
    X, f, Y = simulate_hump()
    counts = np.random.default_rng(1).poisson(np.exp(f / 2 + 1))
    Y = {"gaussian": Y, "probit": Y * [1, -1] > 1.7, "poisson": counts}[likelihood]
    model = Regressor(smooth=True, method=method, likelihood=likelihood, random_state=0).fit(X, Y)
    table = model.summary()
    assert model.coef_.shape == (2, 6)
    assert set(table.index[table["selected"]]) == {"x0", "x1"}
    assert list(table.index[table["curved"]]) == ["x0"]
    assert sorted(model.posterior_.signals()["features"]) == [["x0"], ["x1"]]


@pytest.mark.parametrize("seed", range(3))
def test_a_curve_that_all_tasks_share_is_not_taken_for_shared_noise(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(660, 10))
    f = np.sin(2 * X[:, [0]])
    Y = f + rng.normal(size=(660, 1)) + rng.normal(size=(660, 12))
    model = Regressor(smooth=True).fit(X[:160], Y[:160])
    assert np.mean((model.predict(X[160:]) - f[160:]) ** 2) < 0.6 * f.var()


@pytest.mark.parametrize("seed", range(2))
def test_a_product_that_all_tasks_share_is_not_taken_for_shared_noise(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(800, 10))
    f = X[:, [0]] * X[:, [1]]
    Y = f + rng.normal(size=(800, 1)) + rng.normal(size=(800, 12))
    model = Regressor(smooth=True).fit(X[:300], Y[:300])
    assert np.mean((model.predict(X[300:]) - f[300:]) ** 2) < 0.4 * f.var()
    assert any("'x0', 'x1' interact" in notice for notice in model.posterior_.notices)


@pytest.mark.parametrize("seed", range(2))
def test_classes_that_share_their_noise_get_no_needless_curves(seed):
    scenario = Scenario(likelihood="categorical", noise="shared", extra="smooth")
    data = simulate(scenario, seed)
    fit = Regressor(**data.options).fit(data.X, data.Y).posterior_._fit
    assert [term.group for term in fit.preprocessing.encoding.terms] == ["dose (curve)"]


def test_a_product_that_is_too_doubtful_to_report_is_still_fitted(tmp_path):
    rng = np.random.default_rng(3)
    X = rng.normal(size=(660, 10))
    f = X[:, [0]] * X[:, [1]]
    Y = f + rng.normal(size=(660, 1)) + rng.normal(size=(660, 12))
    posterior = Regressor(smooth=True).fit(X[:160], Y[:160]).posterior_
    assert "interact" not in " ".join(posterior.notices)
    for model in (posterior, saved_and_loaded(posterior, tmp_path)):
        assert np.mean((model.predict(X[160:]) - f[160:]) ** 2) < 0.4 * f.var()
        assert not model.summary()["interacts"].any()


@pytest.mark.parametrize("seed", range(4))
def test_many_tasks_of_pure_noise_have_no_interactions(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(160, 10))
    Y = rng.normal(size=(160, 1)) + rng.normal(size=(160, 12))
    assert "interact" not in " ".join(Regressor(smooth=True).fit(X, Y).posterior_.notices)


def test_a_kernel_that_is_nearly_white_does_not_take_up_the_noise():
    scenario = Scenario("gaussian", features="category", rows="weights", extra="smooth")
    name = scenario._replace(method="gibbs").name  # It seeds data that suit such a kernel.
    data = simulate(scenario, seed=[4, zlib.crc32(name.encode())])
    posterior = Regressor(**data.options).fit(data.X, data.Y, data.sample_weight).posterior_
    explained = 1 - posterior.explained_variance()["noise"]
    assert explained.mean() == pytest.approx(data.explained_variance.mean(), abs=0.05)


def test_a_nearly_white_kernel_on_binary_features_does_not_take_up_the_noise():
    scenario = Scenario("lognormal", features="binary", rows="slopes", extra="smooth")
    name = scenario._replace(method="gibbs").name  # It seeds data that suit such a kernel.
    data = simulate(scenario, seed=[0, zlib.crc32(name.encode())])
    posterior = Regressor(**data.options).fit(data.X, data.Y).posterior_
    # The logarithms of the targets have noise with the standard deviation 1/2.
    assert np.diag(posterior.noise_covariance).mean() == pytest.approx(0.25, rel=0.15)


def test_the_curve_and_its_interval_follow_the_truth():
    X, _, Y = simulate_hump(1000)
    curve = Regressor(smooth=["x0"]).fit(X, Y).posterior_.effect("x0").query("task == 'y0'")
    truth = 3 * np.exp(-(curve["value"] ** 2)) - np.mean(3 * np.exp(-(X["x0"] ** 2)))
    assert np.abs(curve["effect"] - truth)[curve["value"].abs() < 2].max() < 0.2
    assert ((curve["lower"] < truth) & (truth < curve["upper"])).mean() > 0.8


@pytest.mark.slow
def test_among_many_features_a_curve_and_a_product_are_found():
    X, f, Y = simulate_hump(1500, 80)
    product = (X["x7"] * X["x70"]).to_numpy()[:, None]
    model = Regressor(smooth=True).fit(X[:500], (Y + product)[:500])
    assert np.mean((model.predict(X[500:]) - (f + product)[500:]) ** 2) < 0.15
    assert any("'x7', 'x70' interact" in notice for notice in model.posterior_.notices)


def test_a_curve_is_uncertain_where_its_feature_is_far_away_or_missing():
    X, _, Y = simulate_hump(2000)
    model = Regressor(smooth=True, impute=True).fit(X, Y)
    rows = pd.DataFrame(0.0, range(3), X.columns).assign(x0=[0, 9, np.nan])
    mean, std = model.predict(rows, return_std=True)
    assert np.abs(mean).max() < 4
    assert (std[1:] > 1.8 * std[0]).all()


def test_outliers_are_not_taken_for_bumps():
    rng = np.random.default_rng(0)
    X = rng.lognormal(size=(1400, 8))
    f = X[:, :2] @ rng.normal(size=(2, 3))
    Y = f + rng.standard_t(2, size=(1400, 1)) * X[:, [2]] ** 0.5

    def held_out_error(smooth):
        model = Regressor(smooth=smooth).fit(X[:400], Y[:400])
        return np.mean((model.predict(X[400:]) - f[400:]) ** 2)

    assert held_out_error(smooth=True) < 1.1 * held_out_error(smooth=False)


@pytest.mark.parametrize("likelihood", ["gaussian", "probit"])
def test_features_that_only_interact_are_selected_and_no_others(likelihood, tmp_path):
    rng = np.random.default_rng(3)
    X = rng.normal(size=(300, 8))
    X[:, 5] = 0.7 * X[:, 0] + 0.7 * X[:, 5]
    Y = 1.5 * X[:, [0]] * X[:, [1]] + rng.normal(size=(300, 2))
    regressor = Regressor(smooth=True, likelihood=likelihood)
    posterior = regressor.fit(X, Y > 0 if likelihood == "probit" else Y).posterior_
    table = posterior.summary()
    assert (
        set(table.index[table["selected"]]) == set(table.index[table["interacts"]]) == {"x0", "x1"}
    )
    assert not table["curved"].any()
    assert set(table.index[:2]) == {"x0", "x1"}
    assert sorted(posterior.signals()["features"]) == [["x0"], ["x1"]]
    assert posterior.pip[:2].min() > 0.95 > 0.5 > posterior.pip[2:].max()

    loaded = saved_and_loaded(posterior, tmp_path)
    assert loaded.summary().equals(table)
    assert_allclose(loaded.predict(X), posterior.predict(X), atol=0.05)


def test_an_effect_is_the_partial_dependence_of_the_predictions():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 3))
    y = np.sin(X[:, 0]) * (2 + X[:, 1]) + 0.3 * rng.normal(size=400)
    regressor = Regressor(smooth=True).fit(X, y)
    curve = regressor.posterior_.effect("x0", scale="response").query("-2 < value < 2")[::15]
    averages = [regressor.predict(np.where([1, 0, 0], v, X)).mean() for v in curve["value"]]
    assert_allclose(curve["effect"], averages, atol=0.1)
    assert_allclose(curve["effect"], 2 * np.sin(curve["value"]), atol=0.25)


def test_faint_curves_survive_any_number_of_null_features():
    rng = np.random.default_rng(1)
    X = rng.normal(size=(1300, 120))
    signal = 0.5 * np.sin(2.5 * X[:, :8]).sum(1)
    regressor = Regressor(smooth=True).fit(X[:300], signal[:300] + rng.normal(size=300))
    assert np.mean((regressor.predict(X[300:]) - signal[300:]) ** 2) < 0.5 * signal.var()
    assert not regressor.support_[8:].any()


def test_the_band_of_a_parabola_holds_to_the_ends_of_the_data():
    rng = np.random.default_rng(11)
    X = rng.normal(size=(500, 2))
    Y = X[:, [0]] ** 2 + 2 * rng.normal(size=(500, 4))
    posterior = Regressor(smooth=True).fit(X, Y).posterior_
    curve = posterior.effect("x0")
    truth = curve["value"] ** 2 - np.mean(X[:, 0] ** 2)
    is_held = truth.between(curve["lower"], curve["upper"])
    assert is_held.mean() > 0.85
    assert is_held[curve["value"].abs() > 2].mean() > 0.75
    for j in range(2):
        values = posterior.effect(f"x{j}")["value"]
        assert_allclose([values.min(), values.max()], [X[:, j].min(), X[:, j].max()])


@pytest.mark.parametrize("likelihood", ["probit", "poisson"])
def test_an_effect_in_the_targets_units_averages_over_the_other_features(likelihood):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 2))
    f = X @ [0.4, 0.9]
    y = f + rng.normal(size=3000) > 0 if likelihood == "probit" else rng.poisson(np.exp(f))
    curve = Regressor(likelihood=likelihood).fit(X, y).posterior_.effect("x0", scale="response")
    link = ndtr if likelihood == "probit" else np.exp
    truth = link(0.4 * curve[["value"]].to_numpy() + 0.9 * X[:, 1]).mean(1)
    assert_allclose(curve["effect"], truth, rtol=0.2)
    assert (curve["lower"] < curve["effect"]).all()
    assert (curve["effect"] < curve["upper"]).all()


@pytest.mark.full
@pytest.mark.parametrize("seed", range(3))
def test_a_product_that_all_tasks_share_is_found_among_dozens_of_features(seed):
    data = sbmtl.datasets.simulate(3000, 45, 9, 6, feature_correlation=0.5, seed=seed)

    def product(X):
        return X[:, [1]] * X[:, [30]]

    predictions = Regressor(smooth=True).fit(data.X, data.Y + product(data.X)).predict(data.X_test)
    assert np.mean((predictions - data.X_test @ data.coef.T - product(data.X_test)) ** 2) < 0.1


@pytest.mark.full
@pytest.mark.parametrize("rows", ["bootstrap", "weights"])
def test_the_kernel_does_not_take_up_the_noise_of_unequally_weighted_rows(rows):
    excesses = []
    for seed in range(3):
        data = simulate(
            Scenario("lognormal", features="binary", rows=rows, extra="interacting"), seed
        )
        posterior = Regressor(**data.options).fit(data.X, data.Y, data.sample_weight).posterior_
        explained = 1 - posterior.explained_variance()["noise"].mean()
        excesses.append(explained - data.explained_variance.mean())
    assert abs(np.mean(excesses)) < 0.1
