"""Prediction when some targets are given, and predictive intervals."""

import numpy as np
import pandas as pd
import pytest
from helpers import NUTS, fit
from numpy.testing import assert_allclose
from scipy import stats

import sbmtl
from sbmtl.datasets import simulate
from sbmtl.inference.public import fit_of

DATA = simulate(60, 8, 3, 3, noise_correlation=0.8, n_test=400)


@pytest.mark.parametrize("method", ["ep", NUTS])
def test_given_targets_are_conditioned_on_as_joint_draws_are(method):
    units = [1, 10, 0.1]
    posterior = fit(method, DATA.X, DATA.Y * units, noise="correlated")
    X = 3 * DATA.X_test[:3]
    # Task 0 is to be predicted. The three rows are given two other tasks, one, and none.
    given = DATA.Y_test[:3] * units
    given[:, 0] = np.nan
    given[1, 1] = np.nan
    given[2] = np.nan
    mean, std = posterior.predict(X, return_std=True, given=given)

    draws = posterior.to_arviz(draws=20_000)["posterior"].dataset.stack(s=["chain", "draw"])
    for row, is_given in enumerate(~np.isnan(given)):
        predictors = np.einsum("pds,d->ps", draws["W"].values, X[row]) + draws["mu"].values
        covariance = np.cov(predictors) + posterior.noise_covariance
        slopes = np.linalg.solve(covariance[np.ix_(is_given, is_given)], covariance[is_given, 0])
        residuals = given[row] - predictors.mean(axis=1)
        expected_mean = predictors[0].mean() + slopes @ residuals[is_given]
        expected_std = np.sqrt(covariance[0, 0] - slopes @ covariance[is_given, 0])

        tolerance = 0.06 * std[row, 0] + 0.02 * abs(expected_mean)
        assert mean[row, 0] == pytest.approx(expected_mean, abs=tolerance)
        assert std[row, 0] == pytest.approx(expected_std, rel=0.03)
        assert_allclose(mean[row, is_given], given[row, is_given])
        assert_allclose(std[row, is_given], 0)


def test_given_is_matched_by_name_and_keeps_intervals_honest():
    Y = pd.DataFrame(DATA.Y, columns=list("abc"))
    regressor = sbmtl.SparseMultiTaskRegressor().fit(DATA.X, Y)
    b_and_c = pd.DataFrame(DATA.Y_test, columns=list("abc")).assign(a=np.nan)[list("cab")]
    true_a = DATA.Y_test[:, 0]

    widths = []
    for given in (None, b_and_c):
        lower, upper = regressor.predict_interval(DATA.X_test, 0.9, given=given)
        lower_a = lower[:, 0]
        upper_a = upper[:, 0]
        assert 0.83 < np.mean((lower_a < true_a) & (true_a < upper_a)) < 0.96
        assert_allclose((lower_a + upper_a) / 2, regressor.predict(DATA.X_test, given=given)[:, 0])
        widths.append(np.mean(upper_a - lower_a))
    plain_width, informed_width = widths
    assert informed_width < 0.7 * plain_width

    with pytest.raises(ValueError, match="400 rows, but Y has 5"):
        regressor.predict(DATA.X_test, given=b_and_c[:5])
    with pytest.raises(ValueError, match=r"such as 0\.95; got 95"):
        regressor.predict_interval(DATA.X_test, 95)


@pytest.mark.slow
def test_intervals_from_few_rows_are_those_of_a_student_t():
    posterior = fit("ep", DATA.X[:9, :2], DATA.Y[:9, 0])
    X = DATA.X_test[:5, :2]
    (dof,) = fit_of(posterior).estimates.noise_dof
    assert 5 < dof < 8

    preprocessing = fit_of(posterior).preprocessing
    variance = fit_of(posterior).weights.variance(preprocessing.internal_features(X))[:, 0]
    scale = np.sqrt(variance * preprocessing.y_scale**2 + posterior.noise_variance)
    lower, upper = posterior.predict_interval(X)
    assert_allclose((upper - lower) / 2, stats.t(dof).ppf(0.975) * scale, rtol=0.01)


def test_a_labels_interval_is_that_of_its_probability():
    classifier = sbmtl.SparseMultiTaskClassifier().fit(DATA.X, DATA.Y > 0)
    X = DATA.X_test[:4]
    # Predictions come from EP's Gaussian, whereas an export ties the weights to their scales.
    fitted = fit_of(classifier.posterior_)
    W, mu = fitted.preprocessing.user_weights(fitted.weights.draw(np.random.default_rng(0), 8000))
    predictors = np.einsum("cspd,nd->csnp", W, X) + mu[:, :, None]
    expected = np.quantile(stats.norm.cdf(predictors), [0.1, 0.9], axis=(0, 1))
    assert_allclose(classifier.predict_interval(X, 0.8), expected, atol=0.015)
