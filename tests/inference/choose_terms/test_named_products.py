"""A product that ``interactions`` names is a feature like any other."""

import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from term_examples import saved_and_loaded

import sbmtl
from sbmtl import SparseMultiTaskRegressor as Regressor
from sbmtl._cli.main import main


def trial(n_rows=300):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"arm": rng.choice(["control", "drug"], n_rows)})
    X = X.assign(month=rng.integers(0, 12, n_rows), age=rng.normal(50, 10, n_rows))
    y = 0.2 * X["month"] - 0.4 * X["month"] * (X["arm"] == "drug") + rng.normal(size=n_rows)
    return X, y.rename("y")


def test_a_product_of_covariates_has_the_weight_of_least_squares():
    X, y = trial()
    regressor = Regressor(interactions=[("arm", "month")], covariates=["arm", "month"]).fit(X, y)
    row = regressor.summary().loc["arm=drug:month"]
    expected = smf.ols("y ~ arm * month", X.assign(y=y)).fit()
    assert row["group"] == "(covariate)"
    assert_allclose(row["coef"], expected.params["arm[T.drug]:month"], rtol=0.01)
    assert_allclose(row["std"], expected.bse["arm[T.drug]:month"], rtol=0.05)
    again = sbmtl.fit_ep(regressor.posterior_.model, X, y)
    assert_allclose(again.coef[0, -1], row["coef"], rtol=0.01)


def test_only_a_true_product_is_selected_whatever_the_origin(tmp_path):
    X, y = trial()
    regressor = Regressor(interactions=[("arm", "month"), ("age", "month"), (0, 2)])
    predictions = regressor.fit(X, y).predict(X)
    selected = regressor.summary()["selected"]
    assert selected[["arm=drug:month", "age:month", "arm=drug:age"]].tolist() == [
        True,
        False,
        False,
    ]
    assert regressor.feature_importances_.argmin() == 2
    assert_allclose(saved_and_loaded(regressor.posterior_, tmp_path).predict(X), predictions)
    shifted = X.assign(month=X["month"] + 2000)
    assert_allclose(regressor.fit(shifted, y).predict(shifted), predictions, atol=1e-6)


def test_a_product_of_a_small_level_is_not_saved(tmp_path):
    X, y = trial()
    X.loc[:1, "arm"] = "RARE"
    y[0] += 20
    posterior = Regressor(interactions=[("arm", "month")]).fit(X, y).posterior_
    with pytest.warns(UserWarning, match="few rows"):
        loaded = saved_and_loaded(posterior, tmp_path)
    assert b"RARE" not in (tmp_path / "model.nc").read_bytes()
    assert loaded.summary().loc["arm=(not saved 1):month", "coef"] == 0


def test_the_command_line_names_products_and_the_report_explains_them(tmp_path):
    X, y = trial()
    X.assign(y=y).to_csv(tmp_path / "trial.csv", index=False)
    command = "fit @trial.csv --targets y --interactions arm:month --out @m.nc --report @r.html"
    assert not main([word.replace("@", f"{tmp_path}/") for word in command.split()])
    page = (tmp_path / "r.html").read_text("utf-8")
    assert re.search(r"rather than control, the weight of month on y is 0\.[34]\d* lower", page)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"interactions": ("arm", "month")}, "must list pairs of columns"),
        ({"interactions": [("arm", "week")]}, "'week', which is neither"),
        ({"interactions": [("arm", "arm")]}, "cannot interact with itself"),
        ({"interactions": [("arm", "age")], "random_effects": "arm"}, "slopes of their own"),
    ],
)
def test_a_mistake_in_a_product_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        Regressor(**options).fit(*trial(40))
