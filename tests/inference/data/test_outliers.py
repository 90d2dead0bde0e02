"""Wild values of a feature get a warning, in the training rows and in new rows."""

import numpy as np
import pytest
from helpers import fit, small_problem

import sbmtl
from sbmtl.inference.choose_terms.reading import read_source
from sbmtl.inference.status import give_warnings


def test_wild_features_are_warned_of():
    X, Y, _ = small_problem()
    wild = X.copy()
    wild[3, 4] = 1000 * X[:, 4].max()
    with pytest.warns(UserWarning, match="'x4' has values over 10 times its training range"):
        fit("ep", X, Y).predict(wild)
    message = "Feature 'x4' has values over 30 robust standard deviations"
    with pytest.warns(UserWarning, match=message):
        fit("ep", wild, Y)


def test_a_wild_feature_is_found_among_more_columns_than_are_sampled_in_full():
    rng = np.random.default_rng(0)
    X = rng.laplace(size=(1000, 12_000))
    X[501, 7] = 999
    source = read_source(sbmtl.Model(sbmtl.priors.Laplace()), X, rng.normal(size=(1000, 1)))
    message = "Feature 'x7' has values over 30 robust standard deviations"
    with pytest.warns(UserWarning, match=message):
        give_warnings(source.notices)


@pytest.mark.filterwarnings("ignore:.* robust standard deviations")
@pytest.mark.parametrize("mistyped", [15, 100, -1e6])
def test_student_t_withstands_one_mistyped_feature_value(mistyped):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 5))
    Y = X[:, [0]] + rng.normal(size=(300, 2))
    clean = sbmtl.SparseMultiTaskRegressor(likelihood="student_t").fit(X, Y)
    X[0, 0] = mistyped
    spoilt = sbmtl.SparseMultiTaskRegressor(likelihood="student_t").fit(X, Y)
    assert np.abs(spoilt.coef_ - clean.coef_).max() < clean.coef_std_[:, 0].min()
    assert "given less weight" in " ".join(spoilt.posterior_.notices)
    assert not clean.posterior_.notices


@pytest.mark.filterwarnings("ignore:.* robust standard deviations")
def test_student_t_keeps_an_effect_among_many_skewed_features():
    rng = np.random.default_rng(1)
    X = np.exp(rng.normal(size=(200, 300)))
    Y = 0.3 * X[:, [0]] + rng.normal(size=(200, 2))
    regressor = sbmtl.SparseMultiTaskRegressor(likelihood="student_t").fit(X, Y)
    assert np.abs(regressor.coef_[:, 0] - 0.3).max() < 0.1
