"""Curves and interactions are found where the truth has them, and only there."""

import numpy as np
import pandas as pd
from term_examples import each_method, simulate_hump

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


def test_the_curve_and_its_interval_follow_the_truth():
    X, _, Y = simulate_hump(1000)
    curve = Regressor(smooth=["x0"]).fit(X, Y).posterior_.effect("x0").query("task == 'y0'")
    truth = 3 * np.exp(-(curve["value"] ** 2)) - np.mean(3 * np.exp(-(X["x0"] ** 2)))
    assert np.abs(curve["effect"] - truth)[curve["value"].abs() < 2].max() < 0.2
    assert ((curve["lower"] < truth) & (truth < curve["upper"])).mean() > 0.8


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
