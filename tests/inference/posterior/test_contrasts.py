"""A contrast between two levels of a covariate is that of least squares with treatment coding."""

import html

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from statsmodels.formula.api import ols

import sbmtl


@pytest.fixture(scope="module")
def trial():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"arm": rng.choice(["placebo", "low", "high"], 600, p=[0.5, 0.35, 0.15])})
    X = X.assign(sex=rng.choice(["F", "M"], 600), age=rng.normal(50, 10, 600))
    X["marker"] = rng.normal(size=600)
    dose = X["arm"].map({"placebo": 0, "low": 1, "high": 2})
    y = 120 - 4 * dose + 0.3 * X["age"] + 3 * (X["sex"] == "M") + rng.normal(0, 5, 600)
    regressor = sbmtl.SparseMultiTaskRegressor(covariates=["arm", "sex", "age"])
    least_squares = ols("y ~ C(arm, Treatment('placebo')) + sex + age", X.assign(y=y)).fit()
    return regressor.fit(X, y.rename("pressure")).posterior_, least_squares


def assert_agrees(table, least_squares, term, factor=1):
    expected = factor * least_squares.conf_int().filter(like=term, axis=0).to_numpy()
    assert_allclose(table[["lower", "upper"]], expected, atol=0.05 * np.ptp(expected))


@pytest.mark.parametrize("is_saved", [False, True])
def test_contrasts_agree_with_least_squares(trial, is_saved, tmp_path):
    posterior, least_squares = trial
    if is_saved:
        posterior.save(tmp_path / "model.nc")
        posterior = sbmtl.load(tmp_path / "model.nc")
    assert_agrees(posterior.contrast("arm", "high", "placebo"), least_squares, "T.high")
    assert_agrees(posterior.contrast("sex", "M", "F"), least_squares, "T.M")
    assert_agrees(posterior.contrast("age", 60, 50), least_squares, "age", factor=10)

    summary = posterior.summary(reference={"arm": "placebo"})
    assert "arm=placebo" not in summary.index
    assert summary.loc["arm=low", "selected"]
    assert_agrees(summary.loc[["arm=low"]], least_squares, "T.low")


def test_the_report_compares_a_treatment_with_its_placebo(trial, tmp_path):
    sbmtl.write_report(trial[0], tmp_path / "report.html")
    page = html.unescape((tmp_path / "report.html").read_text("utf-8"))
    assert "With arm=high rather than placebo" in page
    assert "no findings" not in page


def test_an_unknown_level_is_refused_with_those_that_exist(trial):
    with pytest.raises(ValueError, match="no level 'plcebo'; it has 'high', 'low', 'placebo'"):
        trial[0].contrast("arm", "high", "plcebo")
    with pytest.raises(ValueError, match="'age' is no category"):
        trial[0].summary(reference={"age": 50})
