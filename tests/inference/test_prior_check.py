"""``check_prior`` agrees with a simulation of the same prior that is written out in NumPy."""

import numpy as np
import pytest
from scipy import stats

import sbmtl
from sbmtl import Model, priors


@pytest.mark.slow
def test_r_squared_and_active_groups_are_those_of_the_prior():
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(30, 5)) + rng.normal(size=(30, 1))) * [1, 10, 100, 1, 1] + 4
    pair_covariance = np.array([[4.0, 3.0], [3.0, 4.0]])
    task_variances = np.array([0.01, 0.03])
    noise_variances = np.array([0.5, 2.0])
    model = Model(
        priors.StudentT(omega=2.0, phi=4.0),
        groups=["pair", "pair", "a", "b", "c"],
        group_covariance={"pair": pair_covariance},
        task_covariance=np.diag(task_variances),
        noise_variance=noise_variances,
    )
    check = sbmtl.check_prior(model, X, n_tasks=2)

    variances = 1 / rng.gamma(2.0, 1 / 2.0, size=(5000, 4))
    weights = rng.normal(size=(5000, 2, 5)) * np.sqrt(task_variances)[:, None]
    weights[..., :2] = weights[..., :2] @ np.linalg.cholesky(pair_covariance).T
    weights *= np.sqrt(variances[:, None, [0, 0, 1, 2, 3]])
    signal = (weights @ stats.zscore(X).T).var(-1)
    r_squared = (signal / (signal + noise_variances)).mean(1)
    scales = variances * [4, 1, 1, 1] * task_variances.mean()
    shrinkage = 1 / (1 + 30 * (1 / noise_variances).mean() * scales)

    assert stats.ks_2samp(check.draws["r_squared"], r_squared).pvalue > 0.01
    assert stats.ks_2samp(check.draws["active_groups"], (1 - shrinkage).sum(1)).pvalue > 0.01
    assert check.table.loc["r_squared", "50%"] == pytest.approx(np.median(r_squared), rel=0.1)
    assert "4 groups" in str(check)


@pytest.mark.full
def test_a_prior_written_as_statements_has_the_r_squared_that_it_declares():
    """The features explain a variance u that is uniform, so with unit noise R² is u/(1 + u)."""
    X = np.random.default_rng(0).normal(size=(200, 100))
    model = Model(priors.R2D2(), task_covariance=np.eye(8), noise_variance=1.0)
    u = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
    quantiles = sbmtl.check_prior(model, X, n_tasks=8).table.loc["r_squared"]
    assert quantiles.to_numpy() == pytest.approx(u / (1 + u), abs=0.03)
