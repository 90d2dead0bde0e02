"""Every arrangement of the Bayes factor against the ratio of two dense Gaussian densities."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal

from sbmtl.inference.conditionals import bayes_factors

N_ROWS, N_FEATURES, N_TASKS, N_POOLED = 12, 4, 6, 2
GRID = np.array([0.01, 1.0, 300.0])

rng = np.random.default_rng(0)
X = rng.normal(size=(N_FEATURES, N_ROWS))
Y = rng.normal(size=(N_TASKS, N_ROWS)) + X[0]
NOISE_VARIANCES = np.array([0.3, 0.7, 1.5, 4.0, 2.0, 2.0])  # the pooled tasks share theirs

# The likelihood message to each task's weight on each feature, (tasks, features).
H = Y @ X.T / NOISE_VARIANCES[:, None]
C = (X**2).sum(1) / NOISE_VARIANCES[:, None]


def dense_log_bayes_factor(y, x, noise_variance, prior_variance):
    noise = noise_variance * np.eye(N_ROWS)
    with_effect = multivariate_normal(cov=noise + prior_variance * np.outer(x, x))
    return with_effect.logpdf(y) - multivariate_normal(cov=noise).logpdf(y)


@pytest.fixture(scope="module")
def expected():
    """The log Bayes factors by grid point, task and feature."""
    tasks = list(zip(Y, NOISE_VARIANCES, strict=True))
    return np.array(
        [[[dense_log_bayes_factor(y, x, noise, u) for x in X] for y, noise in tasks] for u in GRID]
    )


def test_the_plain_formula(expected):
    assert_allclose(bayes_factors.log_bayes_factor(H, C, GRID[:, None, None]), expected)


def test_the_form_on_a_grid(expected):
    logs, shrinkage = bayes_factors.log_bayes_factors_on_grid(H.T, C.T, GRID)
    assert_allclose(logs, expected.sum(1))
    posterior_variance = 1 / (1 / GRID[:, None] + C.T[:, None])
    assert_allclose(shrinkage * GRID[:, None], posterior_variance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-9), (np.float32, 1e-4)])
def test_the_pooled_form(expected, dtype, tolerance):
    first_pooled = N_TASKS - N_POOLED
    half_squares = np.add.reduceat(H**2 / 2, np.arange(first_pooled + 1))
    arguments = (array.astype(dtype) for array in (half_squares, C[: first_pooled + 1], GRID))
    logs = bayes_factors.pooled_log_bayes_factors(*arguments, N_POOLED)
    assert logs.dtype == dtype
    assert_allclose(logs, expected.sum(1), atol=tolerance)
