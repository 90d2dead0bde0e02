"""EP learns the variance between levels as exact maximum likelihood does."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

from sbmtl import SparseMultiTaskRegressor as Regressor
from sbmtl.inference.choose_terms import many_levels
from sbmtl.inference.posterior.terms import random_variance

NODES = np.linspace(-5, 5, 161)
LOG_NODE_WEIGHTS = special.log_softmax(-(NODES**2) / 2)


def subjects(likelihood, seed, n_subjects=80, std=1.0):
    """Give X and y for four visits of each subject, whose feature ``x`` does not change."""
    rng = np.random.default_rng(seed)
    subject = np.repeat(np.arange(n_subjects), 4)
    X = pd.DataFrame({"x": rng.normal(size=n_subjects)[subject], "subject": subject})
    f = (0.6 * X["x"] + std * rng.normal(size=n_subjects)[subject]).to_numpy()
    if likelihood == "poisson":
        return X, rng.poisson(np.exp(f))
    latent = f + rng.normal(size=len(f))
    return X, latent if likelihood == "gaussian" else 1.0 * (latent > 0)


def by_quadrature(X, y, likelihood):
    """Give the slope, its standard error given the variance, and that variance between subjects."""
    is_observed = ~np.isnan(y)
    x, y = X["x"].to_numpy()[is_observed, None], y[is_observed, None]

    def deviance(slope, intercept, log_std, log_noise_std):
        f = slope * x + intercept + np.exp(log_std) * NODES
        if likelihood == "gaussian":
            by_visit = stats.norm.logpdf(y, f, np.exp(log_noise_std))
        elif likelihood == "poisson":
            by_visit = y * f - np.exp(f)
        else:
            by_visit = special.log_ndtr((2 * y - 1) * f)
        by_subject = by_visit.reshape(-1, 4, len(NODES)).sum(1)
        return -2 * special.logsumexp(by_subject + LOG_NODE_WEIGHTS, axis=1).sum()

    best = optimize.minimize(lambda point: deviance(*point), np.zeros(4))
    step = 0.01
    moved = optimize.minimize_scalar(lambda mean: deviance(best.x[0] + step, mean, *best.x[2:]))
    return best.x[0], step / np.sqrt(moved.fun - best.fun), np.exp(2 * best.x[2])


def fit(X, y, likelihood):
    regressor = Regressor(likelihood=likelihood, random_effects="subject", covariates=["x"])
    regressor.fit(X, y)
    return regressor.coef_[0], regressor.coef_std_[0], random_variance(regressor.posterior_._fit)[0]


@pytest.mark.parametrize("std", [1.0, 1.1, 1.2])
def test_the_variance_does_not_fall_on_a_point_of_the_grid(std):
    X, y = subjects("gaussian", seed=0, n_subjects=200, std=std)
    assert fit(X, y, "gaussian") == pytest.approx(by_quadrature(X, y, "gaussian"), rel=0.03)


@pytest.mark.parametrize("likelihood", ["probit", "poisson"])
def test_subjects_that_say_little_do_not_shrink_the_variance(likelihood):
    X, y = subjects(likelihood, seed=1, n_subjects=150)
    assert fit(X, y, likelihood) == pytest.approx(by_quadrature(X, y, likelihood), rel=0.05)


def test_subjects_without_a_target_do_not_shrink_the_variance():
    X, y = subjects("gaussian", seed=2, n_subjects=150)
    Y = np.column_stack([np.where(X["subject"] < 60, np.nan, y), subjects("gaussian", 3, 150)[1]])
    regressor = Regressor(random_effects="subject", covariates=["x"]).fit(X, Y)
    _, standard_error, variance = by_quadrature(X, Y[:, 0], "gaussian")
    assert regressor.coef_std_[0, 0] == pytest.approx(standard_error, rel=0.1)
    assert random_variance(regressor.posterior_._fit)[0] == pytest.approx(variance, rel=0.15)


@pytest.mark.parametrize("likelihood", ["probit", "poisson"])
def test_eliminating_the_levels_keeps_their_variance(likelihood, monkeypatch):
    monkeypatch.setattr(many_levels, "MIN_REDUCTION", 1)
    X, y = subjects(likelihood, seed=4, n_subjects=500)
    slope, standard_error, variance = fit(X, y, likelihood)
    exact_slope, exact_error, exact_variance = by_quadrature(X, y, likelihood)
    assert abs(slope - exact_slope) < 0.6 * exact_error
    assert standard_error == pytest.approx(exact_error, rel=0.1)
    assert variance == pytest.approx(exact_variance, rel=0.2)
