"""What the report says, read as a scientist would read it."""

import html
import re

import numpy as np
import pandas as pd
import pytest
from helpers import fit, small_problem
from numpy.testing import assert_allclose
from scipy.special import ndtr

import sbmtl
from sbmtl._report.scores import score_held_out


def draw_cohort(rng, n_rows):
    """Draw age, weight, smoking, and a noisy proxy of age."""
    X = pd.DataFrame({"age": rng.uniform(20, 80, n_rows), "kg": rng.normal(75, 12, n_rows)})
    X["smoker"] = rng.choice(["no", "yes"], n_rows)
    X["proxy"] = X["age"] + rng.normal(0, 10, n_rows)
    return X


def report_text(posterior, folder, X_test=None, Y_test=None):
    sbmtl.write_report(posterior, folder / "report.html", X_test, Y_test)
    return html.unescape((folder / "report.html").read_text("utf-8"))


def test_features_are_not_credited_with_the_covariates(tmp_path):
    rng = np.random.default_rng(0)
    X = draw_cohort(rng, 1200)
    Y = pd.DataFrame(rng.normal(size=(1200, 3)), columns=["aged", "both", "ill"])
    Y += X[["age"]].to_numpy() / 10 + np.outer(X["kg"] - 75, [0, 0.1, 0.1])
    Y["ill"] = Y["ill"] > 5
    regressor = sbmtl.SparseMultiTaskRegressor(
        covariates=["age"], likelihood=["gaussian", "gaussian", "probit"]
    )
    posterior = regressor.fit(X[:600], Y[:600]).posterior_
    text = report_text(posterior, tmp_path, X[600:], Y[600:])
    assert "1 of 3 features" in text
    assert "better than the covariates alone for <strong>2 of 3" in text

    # The baseline must score as a fit does that has only the covariate and a useless feature.
    age_and_noise = X[["age"]][:600].assign(z=rng.normal(size=600))
    age_only = regressor.fit(age_and_noise, Y[:600]).posterior_
    age_only_scores = score_held_out(age_only, X[600:].assign(z=0.0), Y[600:])
    scores = score_held_out(posterior, X[600:], Y[600:])
    assert_allclose(
        [row["covariates"] for row in scores.continuous + scores.binary],
        [row["model"] for row in age_only_scores.continuous + age_only_scores.binary],
        rtol=0.02,
    )


def test_the_report_counts_neither_a_copy_nor_a_chance_win(tmp_path):
    X, Y, _ = small_problem(400)
    X[:, 5] = X[:, 0]
    Y[:, 2] = np.random.default_rng(1).normal(size=400)
    posterior = fit("ep", X[:200], Y[:200])

    # Held-out noise that is orthogonal to the fit's departure from the mean leaves it a tiny win.
    predicted = posterior.predict(X[200:])[:, 2]
    training_mean = Y[:200, 2].mean()
    departure = predicted - training_mean
    Y[200:, 2] += predicted - departure * (Y[200:, 2] @ departure) / (departure @ departure)
    assert np.mean((Y[200:, 2] - predicted) ** 2) < np.mean((Y[200:, 2] - training_mean) ** 2)

    text = report_text(posterior, tmp_path, X[200:], Y[200:])
    for words in ("1 of 6 features", "2 signals", "2 of 3</strong>"):
        assert words in text


@pytest.mark.parametrize("likelihood", ["gaussian", "poisson", "lognormal", "probit"])
def test_a_weight_is_put_in_the_users_units(likelihood, tmp_path):
    rng = np.random.default_rng(0)
    X = draw_cohort(rng, 6000)
    noise = rng.normal(size=6000)
    without_smoking = (X["age"] - 50) / 20 - 0.5
    signal = without_smoking - 0.7 * (X["smoker"] == "yes")
    # Each case has a target, the words that describe smoking, and the numbers in those words.
    cases = {
        "gaussian": (signal + noise / 2, r"y is (\S+) lower", [0.7]),
        "poisson": (rng.poisson(np.exp(signal + 2)), r"rate of y is (\S+) times", [np.exp(-0.7)]),
        "lognormal": (np.exp(signal + noise / 2), r"y is (\S+) times", [np.exp(-0.7)]),
        "probit": (
            np.where(signal + noise > 0, "well", "ill"),
            r"chance of y=well goes from (\S+)% to (\S+)%",
            [100 * ndtr(without_smoking).mean(), 100 * ndtr(without_smoking - 0.7).mean()],
        ),
    }
    y, pattern, expected = cases[likelihood]

    regressor = sbmtl.SparseMultiTaskRegressor(likelihood=likelihood).fit(X, pd.Series(y, name="y"))
    text = report_text(regressor.posterior_, tmp_path)
    numbers = re.search(f"With smoker=yes rather than no, (?:the )?{pattern}", text).groups()
    assert_allclose(np.array(numbers, float), expected, rtol=0.08)
    assert "With 10 more of age" in text


@pytest.mark.parametrize("factor", [1000, 2.2, 1 / 1000])
def test_a_feature_in_another_unit_is_named(factor, tmp_path):
    rng = np.random.default_rng(0)
    X = draw_cohort(rng, 200)
    y = X["kg"] + rng.normal(size=200)
    posterior = sbmtl.SparseMultiTaskRegressor().fit(X[:100], y[:100]).posterior_
    assert "Check its unit" not in report_text(posterior, tmp_path, X[100:], y[100:])
    with pytest.warns(UserWarning, match=r"Feature 'kg' .* Check its unit"):
        text = report_text(posterior, tmp_path, X[100:].assign(kg=X["kg"] * factor), y[100:])
    assert "In the held-out rows: Feature 'kg'" in text
