"""VI says when correlated features have made its intervals too narrow, and by how much."""

import re

import numpy as np
import pandas as pd
import pytest

import sbmtl
from sbmtl import Model, priors

# Every γ is nearly 1 under this prior, so the exact posterior of W is that of ridge regression.
RIDGE = Model(priors.StudentT(omega=200, phi=400), task_covariance=np.eye(2), noise_variance=0.3)


def data_with_a_pair(correlation, n_rows=80, n_features=6):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, n_features))
    X[:, 1] = correlation * X[:, 0] + np.sqrt(1 - correlation**2) * X[:, 1]
    Y = X[:, [0, 3]] + X[:, [1]] + rng.normal(size=(n_rows, 2))
    return pd.DataFrame(X).rename(columns={0: "height", 1: "reach"}).rename(columns=str), Y


def notices_of(model, X, Y, guide="groups"):
    posterior = sbmtl.fit_vi(model, X, Y, guide=guide)
    return [notice for notice in posterior.notices if "too narrow" in notice]


def test_the_notice_names_the_features_and_gives_the_lost_width():
    X, Y = data_with_a_pair(0.9)
    (notice,) = notices_of(RIDGE, X, Y)
    named = re.findall(r"'(\w+)'", notice)
    assert set(named) == {"height", "reach"}
    assert "correlated features" in notice
    assert "fit_ep" in notice

    precision = len(X) * X.corr().to_numpy() / 0.3 + np.eye(6)
    exact_ratio = (precision[0, 0] * np.linalg.inv(precision)[0, 0]) ** -0.5
    assert int(re.search(r"(\d+)%", notice)[1]) / 100 == pytest.approx(exact_ratio, abs=0.03)


def test_it_is_quiet_where_the_guide_keeps_the_correlation():
    X, Y = data_with_a_pair(0.9)
    assert not notices_of(RIDGE, X, Y, guide="joint")
    in_one_group = Model(priors.Laplace(), groups=[0, 0, 1, 2, 3, 4], group_covariance=None)
    assert not notices_of(in_one_group, X, Y)


@pytest.mark.full
def test_the_joint_guide_says_when_it_has_settled_on_some_of_the_correlated_features():
    rng = np.random.default_rng(0)
    lags = np.abs(np.subtract.outer(range(8), range(8)))
    X = rng.normal(size=(40, 8)) @ np.linalg.cholesky(0.9**lags).T
    prior = priors.VarianceGamma(omega=-0.3, chi=1.0)
    model = Model(prior, task_covariance=np.eye(2), noise_variance=1.0, standardize=False)
    is_told = []
    for _ in range(5):
        W = rng.normal(size=(2, 8)) * np.sqrt(rng.gamma(0.3, 2.0, 8))
        Y = X @ W.T + rng.normal(size=(40, 2))
        notices = notices_of(model, X, Y, guide="joint")
        is_told.append(any("too sure of which ones" in notice for notice in notices))
    assert sum(is_told) >= 4
    joint = sbmtl.fit_vi(model, X, Y, guide="joint")
    assert np.min(joint.coef_std / sbmtl.fit_gibbs(model, X, Y).coef_std) < 0.9


@pytest.mark.filterwarnings("ignore:The guide .groups. has collapsed")  # on so few rows
@pytest.mark.parametrize("shape", [(80, 6), (25, 300)])
def test_independent_features_cost_no_further_fit(shape, monkeypatch):
    monkeypatch.setattr("sbmtl.inference.pipeline.fit_by_ep", None)
    assert not notices_of(Model(priors.VarianceGamma()), *data_with_a_pair(0.0, *shape))


def test_it_works_with_more_features_than_rows():
    (notice,) = notices_of(Model(priors.VarianceGamma()), *data_with_a_pair(0.97, 60, 100))
    assert "'height'" in notice
    assert "'reach'" in notice
