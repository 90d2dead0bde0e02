"""The training rows cannot be read back from a saved model, unless it is saved at row level."""

import warnings

import numpy as np
import pandas as pd
import pytest
from helpers import fit
from leaks import leaked_correlation, possible_factors, saved_arrays
from numpy.testing import assert_allclose
from storage_helpers import GIBBS, assert_same_predictions, reloaded, saved

import sbmtl
from sbmtl import priors
from sbmtl.datasets import simulate


def genotypes(n_rows, n_common, n_private):
    """Simulate X and Y. The last variants are private: each has a single carrier."""
    rng = np.random.default_rng(0)
    X = np.hstack([rng.binomial(2, 0.3, (n_rows, n_common)), np.eye(n_rows, n_private)])
    return X, X[:, :2] @ rng.normal(size=(2, 2)) + rng.normal(size=(n_rows, 2))


def count_rows_in_factor(factor, X):
    """Count the rows of X that can be read from a matrix, if it is a factor of the centred XᵀX.

    The cross-products of a private variant with all the features are its carrier's centred row.
    """
    factor_norms = np.linalg.norm(factor, axis=0).clip(1e-300)
    rescaled = factor * X.std(0) * len(X) ** 0.5 / factor_norms
    is_private = X.sum(0) == 1
    recovered_rows = np.round(X.mean(0) + rescaled[:, is_private].T @ rescaled)
    return sum((recovered_rows == row).all(1).any() for row in X)


def count_rows_read_back(path, X):
    """Give the most rows of X that can be read from any one array of a file."""
    n_features = X.shape[1]
    counts = [
        count_rows_in_factor(factor, X)
        for array in saved_arrays(path)
        if array.size > n_features
        for factor in possible_factors(array, n_features)
    ]
    return max(counts, default=0)


@pytest.mark.parametrize(
    ("n_rows", "n_common", "n_private"), [(30, 60, 30), (200, 20, 5)], ids=["wide", "tall"]
)
def test_no_row_is_read_back_unless_it_was_asked_for(n_rows, n_common, n_private, tmp_path):
    X, Y = genotypes(n_rows, n_common, n_private)
    posterior = fit("ep", X, Y, options={"impute": True})
    assert count_rows_read_back(saved(posterior, tmp_path, row_level=True), X) == n_private
    assert count_rows_read_back(saved(posterior, tmp_path), X) == 0
    assert count_rows_read_back(saved(posterior, tmp_path, means_only=True), X) == 0
    with pytest.raises(ValueError, match="not both"):
        saved(posterior, tmp_path, row_level=True, means_only=True)


def fit_dense_model(kind, X, Y):
    """Fit a model with little noise and no sparsity, to get one kind of posterior."""
    dense = {"prior": priors.Laplace(chi=20.0), "noise_variance": 0.01, "rank": 0, "tau": 1.0}
    match kind:
        case "vi":
            return fit("vi", X, Y, options={"guide": "paper"}, **dense)
        case "background":
            dense["prior"] = priors.Laplace(chi=1e4)
            return fit("vi", X, Y, background=True, **dense)
        case "transfer":
            return fit("ep", X, Y, **dense).transfer(X, Y[:, 0])
    return fit(kind, X, Y, **dense)


def variance_ratio_along_rows(posterior, X):
    """Divide the variance of the first task's fitted values by that under independent weights."""
    draws = posterior.to_arviz()["posterior"]["W"].values[:, :, 0]
    centered = X - X.mean(0)
    variance = (draws @ centered.T).var((0, 1)).sum()
    variance_if_independent = (centered**2 @ draws.var((0, 1))).sum()
    return variance / variance_if_independent


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*did not converge")  # any draws will do
@pytest.mark.parametrize("kind", ["ep", "vi", "background", "gibbs", "nuts", "transfer"])
def test_the_draws_do_not_show_the_span_of_the_rows(kind, tmp_path):
    """Along the rows, the whole posterior is far narrower than across them."""
    data = simulate(12, 30, 2, n_active=30, r_squared=0.99)
    posterior = fit_dense_model(kind, data.X, data.Y)
    whole = reloaded(posterior, tmp_path, row_level=True)
    assert variance_ratio_along_rows(whole, data.X) < 0.7
    default = reloaded(posterior, tmp_path)
    assert variance_ratio_along_rows(default, data.X) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("method", ["ep", "vi", GIBBS])
@pytest.mark.parametrize("visits", ["one", "equal", "differing in one column"])
def test_no_file_holds_the_products_of_the_features(method, visits, tmp_path):
    """A person's private variant picks that person's row out of XᵀX, however many visits."""
    X, Y = genotypes(60, n_common=20, n_private=10)
    rng = np.random.default_rng(1)
    if visits != "one":
        X = np.repeat(X, 4, axis=0)
        Y = np.repeat(Y, 4, axis=0) + rng.normal(size=(len(X), 2))
    if visits == "differing in one column":
        X[:, 5] = rng.normal(size=len(X))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*share their features")
        posterior = fit(method, X, Y, options={"impute": True}, covariates=[3])
    assert leaked_correlation(saved(posterior, tmp_path, row_level=True), X) > 0.99
    assert leaked_correlation(saved(posterior, tmp_path), X) < 0.3


def test_a_missing_feature_is_refused_only_where_its_mean_would_mislead(tmp_path):
    """A default file has no imputer, which would hold the features' covariance."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(300, 4)), columns=["cause", "proxy", "null", "lone"])
    X["proxy"] = X["cause"] + 0.3 * X["proxy"]
    y = 3 * X["cause"] + 0.5 * X["lone"] + rng.normal(size=300)
    posterior = sbmtl.SparseMultiTaskRegressor(impute=True).fit(X, y).posterior_
    without_cause = X.assign(cause=np.nan)
    without_uncorrelated = X.assign(null=np.nan, lone=np.nan)

    default = reloaded(posterior, tmp_path)
    with pytest.raises(ValueError, match=r"Column 'cause'.*without its imputer.*row_level=True"):
        default.predict(without_cause)
    expected = posterior.predict(without_uncorrelated)
    assert_allclose(default.predict(without_uncorrelated), expected, atol=0.2)

    whole = reloaded(posterior, tmp_path, row_level=True)
    assert_same_predictions(whole, posterior, without_cause)
