"""Random slopes, nesting and known covariances agree with mixed models and with dense algebra."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from sklearn.base import clone
from term_examples import saved_and_loaded

import sbmtl
from sbmtl import RandomEffect
from sbmtl import SparseMultiTaskRegressor as Regressor
from sbmtl.inference.choose_terms import many_levels

ignore_unsaved_levels = pytest.mark.filterwarnings("ignore:.* (have|had) few rows")


class MixedModel:
    """This is generalised least squares, with the variances of its components estimated by REML."""

    def __init__(self, fixed, y, components):
        self.fixed = np.column_stack([fixed, np.ones(len(y))])
        self.y = np.asarray(y)
        self.components = np.array([*components, np.eye(len(y))])
        best = minimize(self.fit, np.zeros(len(self.components)), tol=1e-3)
        self.fit(best.x)

    def fit(self, log_variances):
        self.variances = np.exp(log_variances)
        precision = np.linalg.inv(np.tensordot(self.variances, self.components, 1))
        covariance = np.linalg.inv(self.fixed.T @ precision @ self.fixed)
        self.coef = covariance @ self.fixed.T @ precision @ self.y
        self.std = np.sqrt(covariance.diagonal())
        residuals = self.y - self.fixed @ self.coef
        self.scores = precision @ residuals
        log_determinants = np.linalg.slogdet(precision)[1] + np.linalg.slogdet(covariance)[1]
        return residuals @ self.scores - log_determinants

    def check(self, posterior):
        assert (np.abs(posterior.coef[0] - self.coef[:-1]) < 0.15 * self.std[:-1]).all()
        assert_allclose(posterior.coef_std[0], self.std[:-1], rtol=0.1)
        assert posterior.noise_variance[0] == pytest.approx(self.variances[-1], rel=0.1)


def same(levels):
    return np.equal.outer(np.asarray(levels), np.asarray(levels)).astype(float)


def growth_curves(n_subjects=25, seed=0):
    rng = np.random.default_rng(seed)
    subject = np.repeat(range(n_subjects), 6)
    X = pd.DataFrame({"day": np.tile(np.arange(6.0), n_subjects), "subject": subject})
    slopes = 2 + rng.normal(0, 0.8, n_subjects)
    f = rng.normal(0, 2, n_subjects)[subject] + slopes[subject] * (X["day"] - 2.5)
    return X, f + rng.normal(size=len(X)), slopes


@pytest.mark.parametrize(
    "method",
    [
        "auto",
        pytest.param("vi", marks=pytest.mark.slow),
        pytest.param("gibbs", marks=pytest.mark.full),
    ],
)
def test_random_slopes_are_those_of_a_mixed_model(method):
    X, y, _ = growth_curves()
    declared = RandomEffect("subject", slopes="day")
    regressor = Regressor(
        method=method, random_effects=declared, covariates=["day"], random_state=0
    )
    posterior = clone(regressor).fit(X, y).posterior_
    centred = X["day"] - 2.5
    slope_covariance = same(X["subject"]) * np.outer(centred, centred)
    MixedModel(X[["day"]], y, [same(X["subject"]), slope_covariance]).check(posterior)
    assert "design effect" not in " ".join(posterior.notices)


@ignore_unsaved_levels
def test_a_subjects_slope_is_reported_predicted_and_saved(tmp_path):
    X, y, slopes = growth_curves()
    posterior = Regressor(random_effects=RandomEffect("subject", "day")).fit(X, y).posterior_
    effects = posterior.effect("subject:day").set_index("value")["effect"].rename(int).sort_index()
    assert np.std(effects + posterior.coef[0, 0] - slopes) < 0.3

    # A new subject's slope is unknown, so its interval widens away from the middle day.
    _, std = posterior.predict(pd.DataFrame({"day": [2.5, 12.5]}), return_std=True)
    assert np.sqrt(np.diff(std.ravel() ** 2)) == pytest.approx(10 * slopes.std(), rel=0.2)
    whole = saved_and_loaded(posterior, tmp_path, row_level=True)
    assert whole.model == posterior.model
    assert_allclose(whole.predict(X), posterior.predict(X))
    shared = saved_and_loaded(posterior, tmp_path)
    assert_allclose(
        shared.predict(X[["day"]], return_std=True)[1],
        posterior.predict(X[["day"]], return_std=True)[1],
        rtol=0.05,
    )


def test_sleepstudy_agrees_with_lme4(data_folder):
    path = data_folder.parent / "cases" / "data" / "sleepstudy.csv"
    if not path.exists():
        pytest.skip("needs sleepstudy.csv, from lme4")
    declared = RandomEffect("Subject", slopes="Days")
    dataset = sbmtl.read_dataset(path, "Reaction", covariates="Days", random_effects=declared)
    row = sbmtl.fit_dataset(dataset).summary().loc["Days"]
    assert row["coef"] == pytest.approx(10.467, abs=0.01)
    assert row["std"] == pytest.approx(1.546, rel=0.05)


def wafers(seed=0):
    """Every lot numbers its wafers 0, 1 and 2."""
    rng = np.random.default_rng(seed)
    rows = np.arange(240)
    X = pd.DataFrame({"lot": rows // 12, "wafer": rows // 4 % 3})
    X.insert(0, "heat", rng.normal(size=60)[rows // 4])
    y = X["heat"] + rng.normal(size=20)[rows // 12] + rng.normal(size=60)[rows // 4]
    return X, y + rng.normal(0, 0.5, 240)


def test_nested_levels_are_told_apart_in_frames_and_in_files(tmp_path):
    X, y = wafers()
    posterior = Regressor(random_effects="lot/wafer", covariates=["heat"]).fit(X, y).posterior_
    MixedModel(X[["heat"]], y, [same(X["lot"]), same(3 * X["lot"] + X["wafer"])]).check(posterior)
    assert posterior.effect("wafer")["value"][:2].tolist() == ["0/0", "0/1"]

    path = tmp_path / "wafers.csv"
    X.assign(y=y).to_csv(path, index=False)
    dataset = sbmtl.read_dataset(path, "y", covariates="heat", random_effects="lot/wafer")
    from_file = sbmtl.fit_dataset(dataset)
    new_rows = sbmtl.read_features(path, from_file)
    assert_allclose(from_file.predict(new_rows.X).ravel(), posterior.predict(X).ravel(), atol=1e-6)


def test_a_model_may_have_random_effects_and_no_feature(tmp_path):
    X, y = wafers()
    X = X.drop(columns="heat")
    posterior = Regressor(random_effects="lot/wafer").fit(X, y).posterior_
    expected = smf.mixedlm(
        "y ~ 1", X.assign(y=y), groups="lot", re_formula="1", vc_formula={"wafer": "0 + C(wafer)"}
    ).fit()
    assert posterior.noise_variance[0] == pytest.approx(expected.scale, rel=0.03)
    assert_allclose(posterior.predict(X).ravel(), expected.fittedvalues, atol=0.05)
    assert posterior.summary().empty
    sbmtl.write_report(posterior, tmp_path / "report.html", X, y)


def relatives(seed=0):
    """Give X, y and the kinship of 24 families of eight."""
    rng = np.random.default_rng(seed)
    genotypes = (rng.normal(size=(24, 200))[np.arange(192) % 24] + rng.normal(size=(192, 200))) / 20
    names = [f"mouse{k}" for k in range(192)]
    X = pd.DataFrame({"locus": 20 * genotypes[:, 0], "mouse": names})
    y = X["locus"] / 2 + genotypes @ rng.normal(size=200) + rng.normal(0, 0.7, 192)
    return X, y, pd.DataFrame(genotypes @ genotypes.T, names, names)


@ignore_unsaved_levels
def test_a_kinship_gives_generalised_least_squares_and_predicts_relatives(tmp_path):
    X, y, kinship = relatives()
    declared = RandomEffect("mouse", covariance=7 * kinship.iloc[::-1])
    regressor = Regressor(random_effects=declared, covariates=["locus"])
    posterior = regressor.fit(X[:144], y[:144]).posterior_
    expected = MixedModel(X[["locus"]][:144], y[:144], [kinship.to_numpy()[:144, :144]])
    expected.check(posterior)

    from_relatives = expected.variances[0] * kinship.to_numpy()[144:, :144] @ expected.scores
    blup = expected.coef[0] * X["locus"][144:] + expected.coef[1] + from_relatives
    mean, std = posterior.predict(X[144:], return_std=True)
    assert np.std(mean.ravel() - blup) < 0.1 * from_relatives.std()
    assert (std < posterior.predict(X[["locus"]][144:], return_std=True)[1]).all()
    whole = saved_and_loaded(posterior, tmp_path, row_level=True)
    assert_allclose(whole.predict(X[144:], return_std=True), (mean, std))

    # A default file names no mouse, and its model cannot be mistaken for one without the kinship.
    shared = saved_and_loaded(posterior, tmp_path)
    assert "mouse1" not in str(shared.model.random_effects[0].covariance)
    with pytest.raises(ValueError, match="saved without the covariance"):
        sbmtl.fit_ep(shared.model, X, y)


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda K: RandomEffect("mouse", covariance=K.to_numpy()), "must be a data frame"),
        (lambda K: RandomEffect("mouse", covariance=K.iloc[1:]), "one row and one column"),
        (lambda K: RandomEffect("mouse", covariance=K.iloc[1:, 1:]), "lacks the level 'mouse0'"),
        (lambda K: RandomEffect("mouse", covariance=2 - K), "negative eigenvalue"),
        (lambda K: RandomEffect("mouse", covariance=K.mask(K < 0)), "missing or infinite"),
        (lambda K: RandomEffect("mouse", slopes="age"), "slopes has 'age'"),
        (lambda K: RandomEffect("mouse", slopes="mouse"), "not a feature that varies"),
        (lambda K: "cage/mouse", "random_effects has 'cage'"),
    ],
)
def test_a_mistake_in_a_declaration_is_named(declare, message):
    X, y, kinship = relatives()
    with pytest.raises((TypeError, ValueError), match=message):
        Regressor(random_effects=declare(kinship)).fit(X, y)


@pytest.mark.slow
@pytest.mark.parametrize("min_reduction", [np.inf, 1])
@pytest.mark.parametrize("mixing", [np.diag([0.3, 0.7, 2]), 0.6 + 0.2 * np.eye(3)])
def test_each_task_has_its_own_variance_between_subjects(mixing, min_reduction, monkeypatch):
    """The subjects' effects are of unequal size in the tasks, or are nearly the same in all."""
    monkeypatch.setattr(many_levels, "MIN_REDUCTION", min_reduction)
    rng = np.random.default_rng(0)
    subject = np.repeat(range(300), 4)
    X = pd.DataFrame({"x": rng.normal(size=300)[subject], "subject": subject})
    Y = X[["x"]].to_numpy() * [0.6, -0.6, 0.6] + (rng.normal(size=(300, 3)) @ mixing)[subject]
    Y += rng.normal(size=Y.shape)
    regressor = Regressor(random_effects="subject").fit(X, Y)
    for task in range(3):
        expected = smf.mixedlm("y ~ x", X.assign(y=Y[:, task]), groups="subject").fit()
        assert abs(regressor.coef_[task, 0] - expected.params["x"]) < 0.4 * expected.bse["x"]
        assert regressor.coef_std_[task, 0] == pytest.approx(expected.bse["x"], rel=0.2)


@pytest.mark.slow
def test_eliminating_slopes_and_crossed_levels_changes_little(monkeypatch):
    X, y, _ = growth_curves(250)
    rng = np.random.default_rng(1)
    X["rater"] = rng.integers(200, size=len(X))
    y = y + rng.normal(size=200)[X["rater"]]
    fits = []
    for min_reduction in (np.inf, 1):
        monkeypatch.setattr(many_levels, "MIN_REDUCTION", min_reduction)
        fits.append(Regressor(random_effects=[RandomEffect("subject", "day"), "rater"]).fit(X, y))
    indicators, eliminated = fits
    assert abs(eliminated.coef_ - indicators.coef_) < 0.05 * indicators.coef_std_
    assert_allclose(eliminated.coef_std_, indicators.coef_std_, rtol=0.05)
    assert np.std(eliminated.predict(X) - indicators.predict(X)) < 0.3


def test_only_the_inner_level_of_a_nesting_can_have_a_slope():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"lot": np.repeat(["A", "A/1"], 40), "wafer": ["1/2", "2"] * 40})
    X["x"] = rng.normal(size=80)
    declared = [RandomEffect("wafer", slopes="x"), RandomEffect("lot/wafer", slopes=None)]
    posterior = Regressor(random_effects=declared).fit(X, rng.normal(size=80)).posterior_
    assert len(posterior.effect("wafer:x")) == 4
    with pytest.raises(ValueError, match="neither the name"):
        posterior.effect("lot:x")


def test_a_repeated_id_needs_no_feature_and_plots_say_that_there_is_none(tmp_path):
    rng = np.random.default_rng(0)
    path = tmp_path / "visits.csv"
    pd.DataFrame({"id": list("abcdefgh") * 5, "y": rng.normal(size=40)}).to_csv(path, index=False)
    posterior = sbmtl.fit_dataset(sbmtl.read_dataset(path, targets="y", id="id"))
    assert len(posterior.effect("id")) == 8
    for name in ("effects", "heatmap", "weights", "signals", "hinton"):
        with pytest.raises(ValueError, match="no feature to plot"):
            getattr(sbmtl.plots, f"plot_{name}")(posterior)
