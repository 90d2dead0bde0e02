"""Tests of the choice between VI's guides, and of the signs that a guide does not suit the data."""

import numpy as np
import pytest

import sbmtl
from sbmtl import Model, priors
from sbmtl.datasets import simulate


def test_auto_takes_the_guide_that_suits_the_data_and_says_so():
    sparse_data = simulate(60, 250, 3, 3)
    collinear_data = simulate(200, 20, 3, 20, feature_correlation=0.9)
    for data, guide in [(sparse_data, "groups"), (collinear_data, "joint")]:
        vi = sbmtl.fit_vi(Model(priors.StudentT()), data.X, data.Y)
        assert any(f'took the guide "{guide}"' in notice for notice in vi.notices)
        assert 0.7 < vi.noise_variance.mean() < 1.4


def test_labels_with_missing_values_collapse_only_the_papers_guide_which_says_so():
    X, Y = simulate(150, 60, 5, 9, missing=0.3, labels=True)[:2]
    model = Model(priors.StudentT(), likelihood="probit")
    ep_norm = np.linalg.norm(sbmtl.fit_ep(model, X, Y).coef)
    groups_norm = np.linalg.norm(sbmtl.fit_vi(model, X, Y, guide="groups").coef)
    assert 0.8 < groups_norm / ep_norm < 1.25

    with pytest.warns(UserWarning, match="'paper' has collapsed"):
        collapsed = sbmtl.fit_vi(model, X, Y, guide="paper", start="uniform", tol=1e-5)
    assert np.linalg.norm(collapsed.coef) < 0.3 * ep_norm
    assert "has collapsed" in repr(collapsed)


@pytest.mark.full
def test_pareto_k_tells_an_exact_guide_from_an_overconfident_one():
    X, Y = simulate(300, 6, 1, 6, feature_correlation=0.95, r_squared=0.9)[:2]
    nearly_normal = priors.StudentT(omega=1e4, phi=2e4)
    model = Model(nearly_normal, task_covariance=[[1.0]])
    nearly_exact = sbmtl.fit_vi(model, X, Y, guide="joint")
    overconfident = sbmtl.fit_vi(model, X, Y, guide="groups")
    assert nearly_exact.pareto_k(X, Y) < 0.5
    assert overconfident.pareto_k(X, Y) > 0.7


def test_the_guide_groups_says_when_a_dense_prior_on_wide_data_has_lost_the_signal():
    data = sbmtl.datasets.simulate(60, 600, 3, 4)
    dense = sbmtl.Model(sbmtl.priors.Laplace())
    with pytest.warns(UserWarning, match="'groups' has collapsed.*Use fit_ep"):
        collapsed = sbmtl.fit_vi(dense, data.X, data.Y, guide="groups")
    by_ep = sbmtl.fit_ep(dense, data.X, data.Y)
    errors = [data.signal_error(fit.predict(data.X_test)) for fit in (collapsed, by_ep)]
    assert errors[0] > 0.9 > errors[1]


def test_the_guide_groups_says_when_it_has_taken_the_bands_of_a_spectrum_for_noise():
    rng = np.random.default_rng(0)
    bands = np.exp(-((np.linspace(0, 1, 24) - np.linspace(0, 1, 8)[:, None]) ** 2) / 0.08)
    heights = rng.normal(size=(100, 8))
    baseline = 10 * rng.normal(size=(100, 1))
    X = heights @ bands + baseline + 0.003 * rng.normal(size=(100, 24))
    Y = heights @ rng.normal(size=(8, 2)) + baseline + 0.2 * rng.normal(size=(100, 2))
    with pytest.warns(UserWarning, match="collapsed: its noise variance is .* times what EP finds"):
        sbmtl.SparseMultiTaskRegressor(method="vi").fit(X, Y)


def test_a_prior_that_allows_only_tiny_weights_is_no_collapse():
    data = sbmtl.datasets.simulate(60, 10, 2, 4)
    tight = sbmtl.Model(sbmtl.priors.Laplace(chi=1.0), task_covariance=1e-5 * np.eye(2))
    posterior = sbmtl.fit_vi(tight, data.X, data.Y, guide="groups")
    assert np.linalg.norm(posterior.coef) < 0.2 * np.linalg.norm(data.coef)
    assert not any("collapsed" in notice for notice in posterior.notices)
