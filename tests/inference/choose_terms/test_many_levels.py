"""A random effect acts as in a mixed model, whether it has indicators or a smaller basis."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from term_examples import saved_and_loaded, simulate_visits

from sbmtl import SparseMultiTaskRegressor as Regressor
from sbmtl.inference.choose_terms import many_levels


@pytest.mark.slow
@pytest.mark.parametrize("min_reduction", [np.inf, 1])
@pytest.mark.parametrize("covariates", [None, ["sex"]])
def test_weights_and_their_errors_are_those_of_a_mixed_model(
    min_reduction, covariates, monkeypatch
):
    monkeypatch.setattr(many_levels, "MIN_REDUCTION", min_reduction)
    X, _, Y = simulate_visits(600, n_null=0)
    model = Regressor(random_effects="subject", covariates=covariates).fit(X, Y)
    for p in range(2):
        mixed = sm.MixedLM(Y[:, p], sm.add_constant(X[["sex", "dose"]]), X["subject"]).fit()
        mean = mixed.params[["sex", "dose"]]
        error = mixed.bse[["sex", "dose"]].to_numpy()
        assert (np.abs(model.coef_[p] - mean) < 0.35 * error).all()
        assert_allclose(model.coef_std_[p], error, rtol=0.06)
        effects = model.posterior_.effect("subject").query(f"task == 'y{p}'").set_index("value")
        expected = pd.Series({name: effect.item() for name, effect in mixed.random_effects.items()})
        assert np.std(effects["effect"] - expected) < 0.1


@pytest.mark.parametrize("min_reduction", [np.inf, 1])
def test_known_and_new_subjects_get_their_own_intervals(min_reduction, monkeypatch, tmp_path):
    monkeypatch.setattr(many_levels, "MIN_REDUCTION", min_reduction)
    X, f, Y = simulate_visits(500, 2)
    X_new, _, Y_new = simulate_visits(500, 2, seed=1)
    fitted = Regressor(random_effects="subject", covariates=["sex"]).fit(X, Y).posterior_
    Y_again = f + np.random.default_rng(2).normal(size=f.shape)
    known_subjects = (X, Y_again, 1.09)
    new_subjects = (X_new.drop(columns="subject"), Y_new, 1.6)
    for posterior in (fitted, saved_and_loaded(fitted, tmp_path, row_level=True)):
        assert_allclose(posterior.predict(X), fitted.predict(X), atol=1e-9)
        assert_allclose(posterior.coef, fitted.coef, atol=1e-9)
        for rows, targets, std in (known_subjects, new_subjects):
            lower, upper = posterior.predict_interval(rows)
            assert 0.93 < np.mean((lower < targets) & (targets < upper)) < 0.97
            assert np.mean(upper - lower) / 3.92 == pytest.approx(std, rel=0.08)
