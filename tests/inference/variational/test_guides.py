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
