"""EP fits a background of tiny effects beside the sparse part."""

import numpy as np
import pytest
from ep_helpers import third_iteration
from numpy.testing import assert_allclose
from scipy import stats

import sbmtl


@pytest.mark.parametrize("shape", [(40, 8), (20, 30)], ids=["tall", "wide"])
def test_a_fixed_background_and_a_normal_prior_give_ridge_regression(shape):
    """The two variances add. Features with many correlated neighbours have less background."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=shape)
    X[:, :4] += 2 * X[:, [0]]
    X = stats.zscore(X)
    Y = stats.zscore(X @ rng.normal(size=(shape[1], 2)) + 3 * rng.normal(size=(shape[0], 2)))
    sparse_variance, background_variance, noise_variance = 0.01, 0.03, 0.5
    task_covariance = np.array([[1, 0.6], [0.6, 1]])
    dof = 1e4
    model = sbmtl.Model(
        sbmtl.priors.StudentT(omega=dof / 2, phi=dof * sparse_variance),
        task_covariance=task_covariance,
        noise_variance=noise_variance,
        background=True,
        background_variance=background_variance,
    )
    posterior = sbmtl.fit_ep(model, X, Y, tol=1e-8)

    a = third_iteration(X, Y, background=True).iteration.background_weights
    assert a[:4].max() < a[4:].mean()
    prior_covariance = np.kron(task_covariance, np.diag(sparse_variance + background_variance * a))
    information = np.kron(np.eye(2), X.T @ X) / noise_variance
    covariance = np.linalg.inv(np.linalg.inv(prior_covariance) + information)
    mean = covariance @ (Y.T @ X).ravel() / noise_variance
    assert_allclose(posterior.coef.ravel(), mean, atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("explained", [0.0, 0.2, 0.5])
def test_the_variance_of_the_background_is_recovered_beside_a_large_effect(explained):
    rng = np.random.default_rng(0)
    n_rows, n_features, n_tasks = 200, 150, 8
    X = rng.normal(size=(n_rows, n_features))
    W = rng.normal(0, (explained / n_features) ** 0.5, (n_tasks, n_features))
    W[:, 0] = 0.2**0.5 * rng.choice([-1, 1], n_tasks)
    Y = X @ W.T + rng.normal(0, (0.8 - explained) ** 0.5, (n_rows, n_tasks))
    model = sbmtl.Model(
        sbmtl.priors.SpikeAndSlab(), task_covariance=np.eye(n_tasks), background=True
    )
    posterior = sbmtl.fit_ep(model, X, Y)
    assert n_features * posterior.model.background_variance == pytest.approx(explained, abs=0.05)
    assert posterior.coef[:, 0] @ W[:, 0] == pytest.approx(W[:, 0] @ W[:, 0], rel=0.15)


def test_a_background_that_many_rows_rule_out_vanishes_in_a_few_iterations():
    data = sbmtl.datasets.simulate(5000, 30, 6, 4)
    regressor = sbmtl.SparseMultiTaskRegressor().fit(data.X, data.Y)
    assert regressor.posterior_.explained_variance()["background"].max() < 0.002
    assert regressor.n_iter_ <= 12
