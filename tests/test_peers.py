"""The benchmarks' peers are not understated by their solver or their grid."""

import exact_lasso
import numpy as np
import peers
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LassoLars, MultiTaskLasso


def spectra(n_rows, n_features, n_tasks, noise):
    """Simulate smooth curves X, targets Y that depend on a fine detail of them, and the signal.

    Each curve is a sum of cosines, whose amplitudes fall quickly with their frequency.
    """
    rng = np.random.default_rng(0)
    channels = np.linspace(0, 1, n_features)
    frequencies = np.arange(12)
    cosines = np.cos(np.outer(frequencies, channels) * np.pi) * 0.4 ** frequencies[:, None]
    amounts = rng.normal(size=(n_rows, len(frequencies)))
    X = amounts @ cosines + 1e-6 * rng.normal(size=(n_rows, n_features))
    signal = amounts[:, 7:9] @ rng.normal(size=(2, n_tasks))
    Y = signal - signal.mean(0) + noise * rng.normal(size=signal.shape)
    return X - X.mean(0), Y, signal


@pytest.mark.parametrize("shape", [(40, 15), (15, 40)])
def test_the_exact_lasso_agrees_with_coordinate_descent_where_that_converges(shape):
    rng = np.random.default_rng(0)
    X = rng.normal(size=shape)
    Y = rng.normal(size=(len(X), 3))
    alphas = np.geomspace(1, 0.01, 10)
    for alpha, weights in zip(alphas, exact_lasso.path(X, Y, alphas), strict=True):
        descent = MultiTaskLasso(alpha, fit_intercept=False, tol=1e-12, max_iter=10**5).fit(X, Y)
        assert_allclose(weights, descent.coef_.T, atol=1e-4)


def test_the_exact_lasso_agrees_with_least_angle_regression_on_spectra():
    X, Y, _ = spectra(60, 30, n_tasks=1, noise=0.1)
    alphas = np.geomspace(1, 1e-5, 40)
    lars = LassoLars(alphas[-1], fit_intercept=False).fit(X, Y[:, 0])
    assert np.count_nonzero(lars.coef_) > 5
    last_weights = exact_lasso.path(X, Y, alphas)[-1, :, 0]
    assert_allclose(X @ last_weights, X @ lars.coef_, atol=1e-3)


def test_the_exact_lasso_leaves_a_constant_target_at_zero():
    """A task with few rows can have one value throughout a fold."""
    X = np.random.default_rng(0).normal(size=(6, 3))
    assert not exact_lasso.path(X, np.zeros((6, 1)), alphas=[1.0, 0.1]).any()


def test_the_lasso_finds_a_fine_detail_far_down_its_grid():
    X, Y, signal = spectra(120, 30, n_tasks=2, noise=0.1)
    result = peers.multitask_lasso(X[:80], Y[:80], X[80:])
    assert not result.is_at_grid_end
    assert np.mean((result.predictions - Y[80:]) ** 2) < 0.1 * signal.var()


def test_a_grid_that_ends_short_of_least_squares_is_refused(monkeypatch):
    X = np.random.default_rng(0).normal(size=(40, 5))
    Y = X[:, :2] + X[:, 2:4]
    result = peers.ridge(X, Y, X)
    assert result.is_at_grid_end
    assert_allclose(result.predictions, Y, atol=1e-6)

    monkeypatch.setattr(peers, "RIDGE_PENALTIES", np.logspace(1, 3, 5))
    with pytest.raises(RuntimeError, match="short of least squares"):
        peers.ridge(X, Y, X)
