"""Random effects and exposure agree with simulated truth and statsmodels, from any table."""

import dataclasses

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import sparse
from term_examples import each_method, saved_and_loaded, simulate_hump, simulate_visits

import sbmtl
from sbmtl import Model, priors
from sbmtl import SparseMultiTaskRegressor as Regressor
from sbmtl.inference.public import fit_of


@each_method
def test_a_subjects_null_features_are_not_selected(method, likelihood):
    X, f, Y = simulate_visits()
    counts = np.random.default_rng(1).poisson(np.exp(f))
    Y = {"gaussian": Y, "probit": Y > 0, "poisson": counts}[likelihood]
    options = {"method": method, "likelihood": likelihood, "random_state": 0}
    model = Regressor(random_effects="subject", **options).fit(X, Y)
    table = model.summary()
    assert set(table.index[table["selected"]]) == {"sex", "dose"}
    assert 0.12 < model.coef_std_[0, -2] < 0.35  # 2√(1.2/100), where independent rows have 0.13
    assert model.posterior_.explained_variance()["random_effects"].between(0.2, 0.7).all()


@pytest.mark.full
def test_nuts_agrees_with_ep_on_counts_with_subjects_and_exposure():
    X, f, _ = simulate_visits(25, n_null=1)
    rng = np.random.default_rng(1)
    X["days"] = rng.uniform(1, 30, len(X))
    Y = rng.poisson(np.exp(f[:, :1] - 2) * X[["days"]])
    model = Model(priors.Laplace(), likelihood="poisson", random_effects="subject", exposure="days")
    ep = sbmtl.fit_ep(model, X, Y)
    nuts = sbmtl.fit_nuts(model, X, Y, chains=2, target_accept=0.95)
    assert (np.abs(ep.coef - nuts.coef) < 0.4 * nuts.coef_std).all()
    assert_allclose(ep.coef_std, nuts.coef_std, rtol=0.3)


@pytest.mark.filterwarnings("ignore:The levels of .subject. that have few rows")
def test_a_saved_model_holds_no_subjects_covariates(tmp_path):
    X, _, Y = simulate_visits()
    fitted = Regressor(random_effects="subject", covariates=["null0"]).fit(X, Y).posterior_
    subject_totals = X.groupby("subject")["null0"].sum().to_numpy()

    def correlation_with_saved_map(**options):
        preprocessing = fit_of(saved_and_loaded(fitted, tmp_path, **options)).preprocessing
        saved_by_subject = (preprocessing.feature_map @ preprocessing.feature_map.T).toarray()[
            0, -100:
        ]
        return abs(np.corrcoef(saved_by_subject + 1e-9 * np.arange(100), subject_totals)[0, 1])

    assert correlation_with_saved_map(row_level=True) > 0.99
    assert max(correlation_with_saved_map(), correlation_with_saved_map(means_only=True)) < 0.3


def test_two_crossed_random_effects_leave_only_the_true_features_selected():
    X, _, Y = simulate_visits()
    rng = np.random.default_rng(1)
    site = rng.integers(25, size=len(X))
    X = X.assign(site=site, **{f"climate{k}": rng.normal(size=25)[site] for k in range(8)})
    Y = Y + rng.normal(size=(25, 2))[site]
    table = Regressor(random_effects=["subject", "site"]).fit(X, Y).summary()
    assert set(table.index[table["selected"]]) == {"sex", "dose"}


def test_a_category_keeps_its_selection_beside_two_random_effects():
    """Broods are nested in locations, and each brood is seen in one year."""
    rng = np.random.default_rng(0)
    brood = np.repeat(np.arange(120), 4)
    year = rng.integers(3, size=120)[brood]
    location = brood // 2
    X = pd.DataFrame({"year": np.array(list("abc"))[year], "brood": brood, "location": location})
    y = np.array([0, 1.2, -1])[year] + rng.normal(0, 0.7, 120)[brood]
    y += rng.normal(0, 0.7, 60)[location] + rng.normal(size=480)
    summary = Regressor(random_effects=["brood", "location"]).fit(X, y).summary()
    assert summary["selected"].all()
    assert summary["std"].max() < 0.3
    contrast = summary.loc["year=b", "coef"] - summary.loc["year=c", "coef"]
    assert contrast == pytest.approx(2.2, abs=0.6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*times as much as Poisson counts do")
@pytest.mark.parametrize("likelihood", ["poisson", "negative_binomial"])
def test_fitted_counts_are_of_the_observed_size(likelihood):
    """Species are absent from most areas, and clumped where they are present."""
    rng = np.random.default_rng(0)
    area = np.repeat(np.arange(12), 6)
    X = pd.DataFrame(rng.normal(size=(12, 8))[area] + rng.normal(0, 0.5, (72, 8))).add_prefix("x")
    log_rate = X.to_numpy() @ rng.normal(0, 0.9, (8, 12)) + rng.normal(0, 2, (12, 12))[area]
    Y = rng.poisson(np.exp(log_rate.clip(None, 4)) * rng.gamma(0.3, 1 / 0.3, log_rate.shape))
    X["area"] = area
    mean = Regressor(likelihood=likelihood, random_effects="area").fit(X, Y).predict(X)
    assert_allclose(mean.sum(0), Y.sum(0), rtol=0.5)
    assert np.mean((mean - Y) ** 2) < Y.var(0).mean()


def test_exposure_is_an_offset(tmp_path):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(800, 3))).add_prefix("x")
    X["depth"] = 1e5 * np.exp(X["x1"] + rng.normal(size=800) / 2)
    counts = rng.poisson(X["depth"] * np.exp(0.4 * X["x0"] - 11))
    Y = np.column_stack([counts, X["x0"] + rng.normal(size=800)])
    model = Regressor(likelihood=["poisson", "gaussian"], exposure="depth").fit(X, Y)
    glm = sm.GLM(counts, sm.add_constant(X["x0"]), sm.families.Poisson(), exposure=X["depth"]).fit()
    assert list(model.support_) == [True, False, False]
    assert_allclose([model.intercept_[0], model.coef_[0, 0]], glm.params, atol=0.03)
    doubled = saved_and_loaded(model.posterior_, tmp_path).predict(X.assign(depth=2 * X["depth"]))
    assert_allclose(doubled / model.predict(X), np.tile([2, 1], (800, 1)))


def test_arrays_sparse_rows_and_dask_give_the_fit_of_a_frame(tmp_path):
    X, _, Y = simulate_visits(60, 2)
    X["subject"] = pd.factorize(X["subject"])[0]
    Y = pd.DataFrame(Y + X[["dose"]].to_numpy() ** 2)
    model = Model(priors.VarianceGamma(), smooth=True, random_effects=4)
    fitted = sbmtl.fit_ep(model, X, Y)
    expected = fitted.predict(X)
    for rows in (X.to_numpy(), sparse.csr_array(X.to_numpy())):
        assert_allclose(sbmtl.fit_ep(model, rows, Y).predict(rows), expected, atol=1e-3)
    on_dask = sbmtl.fit_ep(model, dd.from_pandas(X, 3), dd.from_pandas(Y, 3))
    assert_allclose(on_dask.predict(X), expected, atol=1e-3)
    assert_allclose(saved_and_loaded(fitted, tmp_path, row_level=True).predict(X), expected)
    assert sbmtl.fit_ep(fitted.model, X[:200], Y[:200]).summary()["curved"]["dose"]
    assert fitted.to_arviz(X, Y, draws=40)["log_likelihood"]["Y"].shape[-1] == Y.size
    with pytest.warns(UserWarning, match="transfer has no random effects"):
        transferred = fitted.transfer(X[:60], Y[0][:60] + 1)
    assert np.corrcoef(saved_and_loaded(transferred, tmp_path).predict(X), Y[0])[0, 1] > 0.5


def test_cross_validation_holds_out_whole_subjects():
    X, _, Y = simulate_visits(60, 2)
    model = Model(priors.VarianceGamma(), random_effects="subject")
    score = sbmtl.cross_validate({"mixed": model}, X, Y)["log_predictive"].item()
    new_subject_score = -np.log(2 * np.pi * np.e * np.array([2, 3.25])).mean() / 2
    assert score == pytest.approx(new_subject_score, abs=0.12)  # known ones would have −1.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"random_effects": "patient"}, "random_effects has 'patient'"),
        ({"smooth": "subject"}, "no feature"),
        ({"exposure": "dose"}, "zero or more; row"),
        ({"exposure": "days"}, "needs a target with the likelihood poisson"),
        ({"exposure": np.ones(3)}, "not its values"),
        ({"random_effects": ["subject", "days"]}, "two levels"),
    ],
)
def test_mistakes_are_named(options, message):
    X, _, Y = simulate_visits(10, 1)
    model = Model(priors.VarianceGamma(), random_effects="subject")
    with pytest.raises(ValueError, match=message):
        sbmtl.fit_ep(dataclasses.replace(model, **options), X.assign(days=1.0), Y)


def test_what_cannot_make_terms_refuses_them():
    X, _, Y = simulate_hump(30)
    model = Model(priors.VarianceGamma(), smooth=True)
    with pytest.raises(ValueError, match="needs the rows"):
        sbmtl.fit_ep(model, sbmtl.Statistics.from_data(X, Y))
    with pytest.raises(ValueError, match="makes no columns"):
        model(X.to_numpy(), Y)
