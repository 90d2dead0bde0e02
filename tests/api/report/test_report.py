"""What the report says, read as a scientist would."""

import html
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import ndtr

import sbmtl
from sbmtl._report.scores import score_held_out


def cohort(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"age": rng.uniform(20, 80, n_rows), "kg": rng.normal(75, 12, n_rows)})
    X["smoker"] = rng.choice(["no", "yes"], n_rows)
    X["proxy"] = X["age"] + rng.normal(0, 10, n_rows)
    return X, rng


def page(posterior, folder, *held_out):
    sbmtl.write_report(posterior, folder / "report.html", *held_out)
    return html.unescape((folder / "report.html").read_text("utf-8"))


def test_features_are_not_credited_with_the_covariates(tmp_path):
    X, rng = cohort(1200)
    Y = pd.DataFrame(rng.normal(size=(1200, 3)), columns=["aged", "both", "ill"])
    Y += X[["age"]].to_numpy() / 10 + np.outer(X["kg"] - 75, [0, 0.1, 0.1])
    Y["ill"] = Y["ill"] > 5
    likelihood = ["gaussian", "gaussian", "probit"]
    fitted = sbmtl.SparseMultiTaskRegressor(covariates=["age"], likelihood=likelihood)
    posterior = fitted.fit(X[:600], Y[:600]).posterior_
    text = page(posterior, tmp_path, X[600:], Y[600:])
    assert "1 of 3 features" in text
    assert "better than the covariates alone for <strong>2 of 3" in text

    alone = fitted.fit(X[["age"]][:600].assign(z=rng.normal(size=600)), Y[:600]).posterior_
    refit = score_held_out(alone, X[600:].assign(z=0.0), Y[600:])
    ours = score_held_out(posterior, X[600:], Y[600:])
    assert_allclose(
        [row["covariates"] for row in ours.continuous + ours.binary],
        [row["error"] for row in refit.continuous + refit.binary],
        rtol=0.02,
    )


@pytest.mark.parametrize("likelihood", ["gaussian", "poisson", "lognormal", "probit"])
def test_a_weight_is_put_in_the_users_units(likelihood, tmp_path):
    X, rng = cohort(6000)
    smokes, noise = X["smoker"] == "yes", rng.normal(size=6000)
    rest = (X["age"] - 50) / 20 - 0.5
    signal = rest - 0.7 * smokes
    y, pattern, expected = {
        "gaussian": (signal + noise / 2, r"y is (\S+) lower", [0.7]),
        "poisson": (rng.poisson(np.exp(signal + 2)), r"rate of y is (\S+) times", [np.exp(-0.7)]),
        "lognormal": (np.exp(signal + noise / 2), r"y is (\S+) times", [np.exp(-0.7)]),
        "probit": (
            np.where(signal + noise > 0, "well", "ill"),
            r"chance of y=well goes from (\S+)% to (\S+)%",
            [100 * ndtr(rest).mean(), 100 * ndtr(rest - 0.7).mean()],
        ),
    }[likelihood]
    model = sbmtl.SparseMultiTaskRegressor(likelihood=likelihood).fit(X, pd.Series(y, name="y"))
    text = page(model.posterior_, tmp_path)
    found = re.search(f"With smoker=yes rather than no, (?:the )?{pattern}", text).groups()
    assert_allclose(np.array(found, float), expected, rtol=0.08)
    assert "With 10 more of age" in text


@pytest.mark.parametrize("factor", [1000, 2.2, 1 / 1000])
def test_a_feature_in_another_unit_is_named(factor, tmp_path):
    X, rng = cohort(200)
    y = X["kg"] + rng.normal(size=200)
    posterior = sbmtl.SparseMultiTaskRegressor().fit(X[:100], y[:100]).posterior_
    assert "Check its unit" not in page(posterior, tmp_path, X[100:], y[100:])
    with pytest.warns(UserWarning, match=r"Feature 'kg' .* Check its unit"):
        text = page(posterior, tmp_path, X[100:].assign(kg=X["kg"] * factor), y[100:])
    assert "In the held-out rows: Feature 'kg'" in text
