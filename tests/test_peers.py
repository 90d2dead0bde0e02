"""The benchmarks' peers are not understated by their solver or their grid."""

import exact_lasso
import numpy as np
import peers
import pytest
from sklearn.linear_model import LassoLars, MultiTaskLasso


def spectra(n_rows, n_features, n_tasks, noise):
    """Smooth curves, whose targets depend on a fine detail of them."""
    rng, channels = np.random.default_rng(0), np.linspace(0, 1, n_features)
    curves = np.cos(np.outer(np.arange(12), channels) * np.pi) * 0.4 ** np.arange(12)[:, None]
    amounts = rng.normal(size=(n_rows, 12))
    X = amounts @ curves + 1e-6 * rng.normal(size=(n_rows, n_features))
    signal = amounts[:, 7:9] @ rng.normal(size=(2, n_tasks))
    return X - X.mean(0), signal - signal.mean(0) + noise * rng.normal(size=signal.shape), signal


@pytest.mark.parametrize("shape", [(40, 15), (15, 40)])
def test_the_exact_lasso_agrees_with_coordinate_descent_where_that_converges(shape):
    rng = np.random.default_rng(0)
    X, Y = rng.normal(size=shape), rng.normal(size=(shape[0], 3))
    alphas = np.geomspace(1, 0.01, 10)
    for alpha, found in zip(alphas, exact_lasso.path(X, Y, alphas), strict=True):
        descent = MultiTaskLasso(alpha, fit_intercept=False, tol=1e-12, max_iter=10**5).fit(X, Y)
        np.testing.assert_allclose(found, descent.coef_.T, atol=1e-4)


def test_the_exact_lasso_agrees_with_least_angle_regression_on_spectra():
    X, Y, _ = spectra(60, 30, 1, noise=0.1)
    alphas = np.geomspace(1, 1e-5, 40)
    lars = LassoLars(alphas[-1], fit_intercept=False).fit(X, Y[:, 0])
    assert np.count_nonzero(lars.coef_) > 5
    np.testing.assert_allclose(
        X @ exact_lasso.path(X, Y, alphas)[-1, :, 0], X @ lars.coef_, atol=1e-3
    )


def test_the_exact_lasso_leaves_a_constant_target_at_zero():
    """A task with few rows can have one value throughout a fold."""
    X = np.random.default_rng(0).normal(size=(6, 3))
    assert not exact_lasso.path(X, np.zeros((6, 1)), [1.0, 0.1]).any()


def test_the_lasso_finds_a_fine_detail_far_down_its_grid():
    X, Y, signal = spectra(120, 30, 2, noise=0.1)
    predictions, at_end = peers.multitask_lasso(X[:80], Y[:80], X[80:])
    assert not at_end
    assert np.mean((predictions - Y[80:]) ** 2) < 0.1 * signal.var()


def test_a_grid_that_ends_short_of_least_squares_is_refused(monkeypatch):
    X = np.random.default_rng(0).normal(size=(40, 5))
    Y = X[:, :2] + X[:, 2:4]
    predictions, at_end = peers.ridge(X, Y, X)
    assert at_end
    np.testing.assert_allclose(predictions, Y, atol=1e-6)
    monkeypatch.setattr(peers, "RIDGE_PENALTIES", np.logspace(1, 3, 5))
    with pytest.raises(RuntimeError, match="short of least squares"):
        peers.ridge(X, Y, X)
