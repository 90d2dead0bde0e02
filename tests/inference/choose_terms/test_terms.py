"""Curves, interactions, random effects and exposure, against simulated truth and statsmodels."""

import dataclasses

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import sparse

import sbmtl
from sbmtl import Model, priors
from sbmtl import SparseMultiTaskRegressor as Regressor
from sbmtl.inference.choose_terms import many_levels
from sbmtl.inference.public import fit_of

each_method = pytest.mark.parametrize(
    ("method", "likelihood"),
    [
        *(("ep", name) for name in ("gaussian", "probit", "poisson")),
        ("vi", "gaussian"),
        pytest.param("gibbs", "gaussian", marks=pytest.mark.full),
    ],
)


def hump(n_rows=300, n_features=6, seed=0):
    """x0 has an optimum, and x1 a line."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(n_rows, n_features))).add_prefix("x")
    f = (3 * np.exp(-(X["x0"] ** 2)) + X["x1"] / 2).to_numpy()[:, None] * [1, -1]
    return X, f, f + rng.normal(size=f.shape) / 2


def visits(n_subjects=100, n_null=15, seed=0):
    """``sex`` and the null features are the subject's, and ``dose`` is the visit's."""
    rng = np.random.default_rng(seed)
    subject = np.repeat(np.arange(n_subjects), rng.integers(3, 8, n_subjects))
    X = pd.DataFrame(rng.normal(size=(n_subjects, n_null))[subject]).add_prefix("null")
    X["sex"], X["dose"] = rng.integers(2, size=n_subjects)[subject], rng.normal(size=len(X))
    effects = rng.normal(size=(n_subjects, 2)) * [1, 1.5]
    f = np.outer(1.5 * X["sex"] + X["dose"] / 2, [1, -1]) + effects[subject]
    return X.assign(subject=[f"s{s}" for s in subject]), f, f + rng.normal(size=f.shape)


def reloaded(posterior, folder, **options):
    posterior.save(folder / "model.nc", **options)
    return sbmtl.load(folder / "model.nc")


@each_method
def test_a_curve_is_found_and_named(method, likelihood):
    X, f, Y = hump()
    counts = np.random.default_rng(1).poisson(np.exp(f / 2 + 1))
    Y = {"gaussian": Y, "probit": Y * [1, -1] > 1.7, "poisson": counts}[likelihood]
    model = Regressor(smooth=True, method=method, likelihood=likelihood, random_state=0).fit(X, Y)
    table = model.summary()
    assert model.coef_.shape == (2, 6)
    assert set(table.index[table["selected"]]) == {"x0", "x1"}
    assert list(table.index[table["curved"]]) == ["x0"]
    assert sorted(model.posterior_.signals()["features"]) == [["x0"], ["x1"]]


def test_the_curve_and_its_interval_follow_the_truth():
    X, _, Y = hump(1000)
    curve = Regressor(smooth=["x0"]).fit(X, Y).posterior_.effect("x0").query("task == 'y0'")
    truth = 3 * np.exp(-(curve["value"] ** 2)) - np.mean(3 * np.exp(-(X["x0"] ** 2)))
    assert np.abs(curve["effect"] - truth)[curve["value"].abs() < 2].max() < 0.2
    assert ((curve["lower"] < truth) & (truth < curve["upper"])).mean() > 0.8


def test_among_many_features_a_curve_and_a_product_are_found():
    X, f, Y = hump(1500, 80)
    product = (X["x7"] * X["x70"]).to_numpy()[:, None]
    model = Regressor(smooth=True).fit(X[:500], (Y + product)[:500])
    assert np.mean((model.predict(X[500:]) - (f + product)[500:]) ** 2) < 0.15
    assert any("'x7', 'x70' interact" in notice for notice in model.posterior_.notices)


def test_far_away_or_missing_a_curve_is_in_doubt():
    X, _, Y = hump(2000)
    model = Regressor(smooth=True, impute=True).fit(X, Y)
    rows = pd.DataFrame(0.0, range(3), X.columns).assign(x0=[0, 9, np.nan])
    mean, std = model.predict(rows, return_std=True)
    assert np.abs(mean).max() < 4
    assert (std[1:] > 1.8 * std[0]).all()


def test_outliers_are_not_taken_for_bumps():
    rng = np.random.default_rng(0)
    X = rng.lognormal(size=(1400, 8))
    f = X[:, :2] @ rng.normal(size=(2, 3))
    Y = f + rng.standard_t(2, size=(1400, 1)) * X[:, [2]] ** 0.5
    linear, smooth = (
        np.mean((Regressor(smooth=own).fit(X[:400], Y[:400]).predict(X[400:]) - f[400:]) ** 2)
        for own in (False, True)
    )
    assert smooth < 1.1 * linear


@pytest.mark.slow
@pytest.mark.parametrize("most_indicators", [1000, 300])
@pytest.mark.parametrize("covariates", [None, ["sex"]])
def test_weights_and_their_errors_are_those_of_a_mixed_model(
    most_indicators, covariates, monkeypatch
):
    monkeypatch.setattr(many_levels, "MOST_INDICATORS", most_indicators)
    X, _, Y = visits(600, n_null=0)
    model = Regressor(random_effects="subject", covariates=covariates).fit(X, Y)
    for p in range(2):
        mixed = sm.MixedLM(Y[:, p], sm.add_constant(X[["sex", "dose"]]), X["subject"]).fit()
        mean, error = mixed.params[["sex", "dose"]], mixed.bse[["sex", "dose"]].to_numpy()
        assert (np.abs(model.coef_[p] - mean) < 0.35 * error).all()
        assert_allclose(model.coef_std_[p], error, rtol=0.15)
        effects = model.posterior_.effect("subject").query(f"task == 'y{p}'").set_index("value")
        theirs = pd.Series({name: own.item() for name, own in mixed.random_effects.items()})
        assert np.std(effects["effect"] - theirs) < 0.1


@each_method
def test_a_subjects_null_features_are_not_selected(method, likelihood):
    X, f, Y = visits()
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
    X, f, _ = visits(25, n_null=1)
    rng = np.random.default_rng(1)
    X["days"] = rng.uniform(1, 30, len(X))
    Y = rng.poisson(np.exp(f[:, :1] - 2) * X[["days"]])
    model = Model(priors.Laplace(), likelihood="poisson", random_effects="subject", exposure="days")
    ep, nuts = sbmtl.fit_ep(model, X, Y), sbmtl.fit_nuts(model, X, Y, chains=2, target_accept=0.95)
    assert (np.abs(ep.coef - nuts.coef) < 0.4 * nuts.coef_std).all()
    assert_allclose(ep.coef_std, nuts.coef_std, rtol=0.3)


@pytest.mark.parametrize("most_indicators", [1000, 300])
def test_known_and_new_subjects_get_their_own_intervals(most_indicators, monkeypatch, tmp_path):
    monkeypatch.setattr(many_levels, "MOST_INDICATORS", most_indicators)
    (X, f, Y), (X_new, _, Y_new) = visits(500, 2), visits(500, 2, seed=1)
    fitted = Regressor(random_effects="subject", covariates=["sex"]).fit(X, Y).posterior_
    again = f + np.random.default_rng(2).normal(size=f.shape)
    for posterior in (fitted, reloaded(fitted, tmp_path, row_level=True)):
        assert_allclose(posterior.predict(X), fitted.predict(X), atol=1e-9)
        assert_allclose(posterior.coef, fitted.coef, atol=1e-9)
        for rows, targets, std in [(X, again, 1.09), (X_new.drop(columns="subject"), Y_new, 1.6)]:
            lower, upper = posterior.predict_interval(rows)
            assert 0.93 < np.mean((lower < targets) & (targets < upper)) < 0.97
            assert np.mean(upper - lower) / 3.92 == pytest.approx(std, rel=0.08)


@pytest.mark.filterwarnings("ignore:The levels of .subject. that have few rows")
def test_a_saved_model_holds_no_subjects_covariates(tmp_path):
    X, _, Y = visits()
    fitted = Regressor(random_effects="subject", covariates=["null0"]).fit(X, Y).posterior_
    ages = X.groupby("subject")["null0"].sum().to_numpy()

    def best_match(**options):
        record = fit_of(reloaded(fitted, tmp_path, **options)).preprocessing
        held = (record.feature_map @ record.feature_map.T).toarray()[0, -100:]
        return abs(np.corrcoef(held + 1e-9 * np.arange(100), ages)[0, 1])

    assert best_match(row_level=True) > 0.99
    assert max(best_match(), best_match(means_only=True)) < 0.3


def test_two_crossed_factors():
    X, _, Y = visits()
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
    year, location = rng.integers(3, size=120)[brood], brood // 2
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
    doubled = reloaded(model.posterior_, tmp_path).predict(X.assign(depth=2 * X["depth"]))
    assert_allclose(doubled / model.predict(X), np.tile([2, 1], (800, 1)))


def test_arrays_sparse_rows_and_dask_give_the_fit_of_a_frame(tmp_path):
    X, _, Y = visits(60, 2)
    X["subject"], Y = pd.factorize(X["subject"])[0], pd.DataFrame(Y + X[["dose"]].to_numpy() ** 2)
    model = Model(priors.VarianceGamma(), smooth=True, random_effects=4)
    fitted = sbmtl.fit_ep(model, X, Y)
    expected = fitted.predict(X)
    for rows in (X.to_numpy(), sparse.csr_array(X.to_numpy())):
        assert_allclose(sbmtl.fit_ep(model, rows, Y).predict(rows), expected, atol=1e-3)
    on_dask = sbmtl.fit_ep(model, dd.from_pandas(X, 3), dd.from_pandas(Y, 3))
    assert_allclose(on_dask.predict(X), expected, atol=1e-3)
    assert_allclose(reloaded(fitted, tmp_path, row_level=True).predict(X), expected)
    assert sbmtl.fit_ep(fitted.model, X[:200], Y[:200]).summary()["curved"]["dose"]
    assert fitted.to_arviz(X, Y, draws=40)["log_likelihood"]["Y"].shape[-1] == Y.size
    with pytest.warns(UserWarning, match="transfer has no random effects"):
        new = fitted.transfer(X[:60], Y[0][:60] + 1)
    assert np.corrcoef(reloaded(new, tmp_path).predict(X), Y[0])[0, 1] > 0.5


def test_cross_validation_holds_out_whole_subjects():
    X, _, Y = visits(60, 2)
    model = Model(priors.VarianceGamma(), random_effects="subject")
    score = sbmtl.cross_validate({"mixed": model}, X, Y)["log_predictive"].item()
    of_new_subjects = -np.log(2 * np.pi * np.e * np.array([2, 3.25])).mean() / 2
    assert score == pytest.approx(of_new_subjects, abs=0.12)  # known ones would have −1.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"random_effects": "patient"}, "random_effects has 'patient'"),
        ({"smooth": "subject"}, "no feature"),
        ({"exposure": "dose"}, "must be positive; row"),
        ({"exposure": "days"}, "needs a target with the likelihood poisson"),
        ({"exposure": np.ones(3)}, "not its values"),
        ({"random_effects": ["subject", "days"]}, "two levels"),
    ],
)
def test_mistakes_are_named(options, message):
    X, _, Y = visits(10, 1)
    model = Model(priors.VarianceGamma(), random_effects="subject")
    with pytest.raises(ValueError, match=message):
        sbmtl.fit_ep(dataclasses.replace(model, **options), X.assign(days=1.0), Y)


def test_what_cannot_make_terms_refuses_them():
    X, _, Y = hump(30)
    model = Model(priors.VarianceGamma(), smooth=True)
    with pytest.raises(ValueError, match="need the rows"):
        sbmtl.fit_ep(model, sbmtl.Statistics.from_data(X, Y))
    with pytest.raises(ValueError, match="makes no columns"):
        model(X.to_numpy(), Y)


def notices(X, Y, **options):
    return " ".join(Regressor(**options).fit(X, Y).posterior_.notices)


def test_the_check_of_the_residuals_names_what_the_model_lacks():
    X, _, Y = hump(400)
    rng, line = np.random.default_rng(1), X["x1"].to_numpy()
    noise = rng.normal(size=400)
    with pytest.warns(UserWarning, match="'x0' is curved"):
        Regressor().fit(X, Y)
    assert "'x0' is curved" in notices(X, X["x0"] ** 2 + 2 * noise > 1, likelihood="probit")
    assert "grows with 'x3'" in notices(X, line + noise * np.exp(X["x3"] / 2))
    fit = X.sum(axis=1)
    assert "grows with its fitted value" in notices(X, fit + noise * np.exp(fit / 5))
    assert "skewed" in notices(X, line + rng.exponential(size=400))
    X, _, Y = visits()
    with pytest.warns(UserWarning, match="random_effects"):
        Regressor().fit(X.drop(columns=["subject", "dose"]), Y)


def test_copies_of_rows_are_no_evidence_of_a_curve():
    X, Y = sbmtl.datasets.simulate(40, 20, 2, 3)[:2]
    said = notices(X.repeat(6, 0), Y.repeat(6, 0))
    assert not any(word in said for word in ("curved", "unequal", "skewed"))
    assert "count as 40 observations" in said


def test_the_check_is_quiet_on_data_that_the_model_fits():
    words, alarms = ("curved", "unequal", "skewed", "agree"), 0
    for seed in range(40):
        data = sbmtl.datasets.simulate(80, 12, 3, 3, seed=seed, noise_correlation=0.5)
        X = np.resize(data.X[:20], data.X.shape) if seed % 2 else data.X  # a replicated design
        said = notices(X, X @ data.coef.T + data.Y - data.X @ data.coef.T)
        alarms += any(word in said for word in words)
    assert alarms <= 2
