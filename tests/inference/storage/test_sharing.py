"""What a saved model keeps, and that its training rows cannot be read back from it."""

import warnings

import numpy as np
import pandas as pd
import pytest
import scenarios
import xarray as xr
from combinations import leaked_correlation
from helpers import NUTS, fit
from numpy.testing import assert_allclose, assert_array_equal
from scenarios import Scenario

import sbmtl
from sbmtl.datasets import simulate

GIBBS = pytest.param("gibbs", marks=pytest.mark.slow)


def reloaded(posterior, path, **options):
    posterior.save(path / "m.nc", **options)
    return sbmtl.load(path / "m.nc")


def genotypes(n_rows, n_common, n_private):
    """The last variants have one carrier each."""
    rng = np.random.default_rng(0)
    X = np.c_[rng.binomial(2, 0.3, (n_rows, n_common)), np.eye(n_rows, n_private)]
    return X, X[:, :2] @ rng.normal(size=(2, 2)) + rng.normal(size=(n_rows, 2))


def rows_read_back(path, X):
    """By taking each array of the file for a factor of XᵀX: the cross-products of a variant with
    one carrier are that carrier's centred row.
    """
    width, found = X.shape[1], 0
    with xr.open_datatree(path / "m.nc") as tree:
        arrays = [v.values.ravel() for node in tree.subtree for v in node.data_vars.values()]
    for array in (a for a in arrays if a.size > width and a.size % width == 0):
        for factor in (array.reshape(-1, width), array.reshape(width, -1).T):
            factor = factor * X.std(0) * len(X) ** 0.5 / np.linalg.norm(factor, axis=0).clip(1e-300)
            read = np.round(X.mean(0) + factor[:, X.sum(0) == 1].T @ factor)
            found = max(found, sum((read == row).all(1).any() for row in X))
    return found


@pytest.mark.parametrize("shape", [(30, 60, 30), (200, 20, 5)], ids=["wide", "tall"])
def test_no_row_is_read_back_unless_it_was_asked_for(shape, tmp_path):
    X, Y = genotypes(*shape)
    posterior = fit("ep", X, Y, options={"impute": True})
    posterior.save(tmp_path / "m.nc", row_level=True)
    assert rows_read_back(tmp_path, X) == shape[2]
    for options in ({}, {"means_only": True}):
        posterior.save(tmp_path / "m.nc", **options)
        assert rows_read_back(tmp_path, X) == 0
    with pytest.raises(ValueError, match="not both"):
        posterior.save(tmp_path / "m.nc", row_level=True, means_only=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*did not converge")  # any draws will do
@pytest.mark.parametrize("method", ["ep", "vi", "background", "gibbs", "nuts", "transfer"])
def test_the_draws_do_not_show_the_span_of_the_rows(method, tmp_path):
    """Along the rows, the whole posterior is far narrower than across them."""
    X, Y = simulate(12, 30, 2, 30, r_squared=0.99)[:2]
    dense = {"prior": sbmtl.priors.Laplace(chi=20.0), "noise_variance": 0.01, "rank": 0}
    if method == "background":
        dense |= {"prior": sbmtl.priors.Laplace(chi=1e4), "background": True}
    options = {"guide": "paper"} if method == "vi" else None
    name = {"transfer": "ep", "background": "vi"}.get(method, method)
    posterior = fit(name, X, Y, tau=1.0, options=options, **dense)
    if method == "transfer":
        posterior = posterior.transfer(X, Y[:, 0])

    def narrowing(**options):
        W = reloaded(posterior, tmp_path, **options).to_arviz()["posterior"]["W"].values[:, :, 0]
        centred = X - X.mean(0)
        return (W @ centred.T).var((0, 1)).sum() / (centred**2 @ W.var((0, 1))).sum()

    assert narrowing(row_level=True) < 0.7
    assert narrowing() == pytest.approx(1, abs=0.15)


@pytest.mark.filterwarnings("ignore:NUTS did not converge")
@pytest.mark.parametrize("method", ["ep", "vi", GIBBS, NUTS])
def test_a_default_file_keeps_the_means_and_every_weights_figures(method, tmp_path):
    truth = simulate(30, 40, 3, 2, r_squared=0.8, feature_correlation=0.9, n_test=20)
    posterior = fit(method, truth.X, truth.Y, covariates=[0], rank=1)
    loaded = reloaded(posterior, tmp_path)
    assert "row_level=True" in loaded.notices[-1]
    assert_allclose(loaded.predict(truth.X_test), posterior.predict(truth.X_test), atol=1e-12)
    pd.testing.assert_frame_equal(loaded.summary(), posterior.summary())
    assert_array_equal(loaded.coef_std, posterior.coef_std)
    assert_array_equal(loaded.lfsr, posterior.lfsr)
    assert np.isfinite(loaded.log_predictive(truth.X_test, truth.Y_test))
    assert np.isfinite(loaded.to_arviz(truth.X, truth.Y)["log_likelihood"]["Y"]).all()
    if method == "gibbs":
        assert len(posterior.signals())
        for coverage in (0.8, 0.95):
            pd.testing.assert_frame_equal(loaded.signals(coverage), posterior.signals(coverage))
        with pytest.raises(ValueError, match="row_level=True"):
            loaded.signals(0.91)


@pytest.mark.parametrize(
    "truth",
    [
        simulate(60, 200, 4, 5),
        simulate(60, 120, 6, 120, r_squared=0.8),
        simulate(60, 120, 4, 30, r_squared=0.9, feature_correlation=0.98),
        simulate(80, 100, 4, 10, missing=np.array([0, 0, 0.5, 0.8])),
    ],
    ids=["sparse", "dense", "collinear", "missing values"],
)
def test_its_intervals_cover_as_the_fitted_models_do(truth, tmp_path):
    def coverage(posterior):
        lower, upper = posterior.predict_interval(truth.X_test)
        return np.mean((lower < truth.Y_test) & (truth.Y_test < upper))

    posterior = sbmtl.SparseMultiTaskRegressor().fit(truth.X, truth.Y).posterior_
    assert coverage(reloaded(posterior, tmp_path)) == pytest.approx(coverage(posterior), abs=0.015)


@pytest.mark.parametrize("method", ["ep", "vi", GIBBS])
@pytest.mark.parametrize("visits", ["one", "equal", "differing in one column"])
def test_no_file_holds_the_products_of_the_features(method, visits, tmp_path):
    """A person's private variant picks that person's row out of XᵀX, however many visits."""
    X, Y = genotypes(60, 20, 10)
    if visits != "one":
        rng = np.random.default_rng(1)
        X, Y = np.repeat(X, 4, axis=0), np.repeat(Y, 4, axis=0) + rng.normal(size=(240, 2))
        if visits != "equal":
            X[:, 5] = rng.normal(size=240)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*share their features")
        posterior = fit(method, X, Y, options={"impute": True}, covariates=[3])
    posterior.save(tmp_path / "m.nc", row_level=True)
    assert leaked_correlation(tmp_path / "m.nc", X) > 0.99
    posterior.save(tmp_path / "m.nc")
    assert leaked_correlation(tmp_path / "m.nc", X) < 0.3


def clinic(n_visits=4):
    """Thirty patients with few visits each, at two large sites and one small one."""
    rng = np.random.default_rng(0)
    patient = np.repeat(np.arange(30), n_visits)
    X = pd.DataFrame(rng.normal(size=(len(patient), 3))).add_prefix("x")
    site = np.where(patient == 0, 2, patient % 2)
    y = X["x0"] + 3 * rng.normal(size=30)[patient] + site + rng.normal(size=len(X))
    X["patient"] = [f"PATIENT{i}" for i in patient]
    return X.assign(site=np.array(["north", "south", "HAMLET"])[site]), y


@pytest.mark.parametrize("options", [{}, {"means_only": True}], ids=["default", "means only"])
@pytest.mark.parametrize("random_effects", [None, "patient"], ids=["category", "random effect"])
def test_a_small_level_is_not_saved_and_both_steps_say_so(random_effects, options, tmp_path):
    X, y = clinic()
    posterior = sbmtl.SparseMultiTaskRegressor(random_effects=random_effects).fit(X, y).posterior_
    with pytest.warns(UserWarning, match="levels of 'patient', 'site'.*row_level=True"):
        loaded = reloaded(posterior, tmp_path, **options)
    contents = (tmp_path / "m.nc").read_bytes()
    assert b"north" in contents
    assert b"PATIENT" not in contents
    assert b"HAMLET" not in contents

    asked = X.assign(x0=0.0, x1=0.0, x2=0.0, site="north")
    with pytest.warns(UserWarning, match="saved without the levels of 'patient'"):
        assert np.ptp(loaded.predict(asked)) < 1e-9
    assert np.ptp(posterior.predict(asked)) > 5
    if random_effects is None:  # the indicators stay, but none keeps its own effect
        is_patient = np.char.startswith(loaded.feature_names, "patient=")
        assert np.ptp(loaded.coef[0, is_patient]) < 1e-9

    whole = reloaded(posterior, tmp_path, row_level=True)
    assert_array_equal(whole.predict(X, True), posterior.predict(X, True))


def test_large_levels_are_saved_and_predicted_as_before(tmp_path):
    X, y = clinic(n_visits=20)
    posterior = sbmtl.SparseMultiTaskRegressor(random_effects="patient").fit(X, y).posterior_
    assert_allclose(reloaded(posterior, tmp_path).predict(X), posterior.predict(X), atol=1e-9)


def test_a_heavy_weight_does_not_make_one_row_a_large_level(tmp_path):
    X, y = clinic()
    weights = np.where(X["site"] == "HAMLET", 50.0, 1.0)
    regressor = sbmtl.SparseMultiTaskRegressor(random_effects="patient")
    with pytest.warns(UserWarning, match="few rows"):
        regressor.fit(X, y, sample_weight=weights).posterior_.save(tmp_path / "m.nc")
    assert b"HAMLET" not in (tmp_path / "m.nc").read_bytes()


def test_a_missing_feature_is_refused_only_where_its_mean_would_mislead(tmp_path):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(300, 4)), columns=["cause", "proxy", "null", "lone"])
    X["proxy"] = X["cause"] + 0.3 * X["proxy"]
    y = 3 * X["cause"] + 0.5 * X["lone"] + rng.normal(size=300)
    posterior = sbmtl.SparseMultiTaskRegressor(impute=True).fit(X, y).posterior_
    loaded = reloaded(posterior, tmp_path)
    with pytest.raises(ValueError, match=r"Column 'cause'.*without its imputer.*row_level=True"):
        loaded.predict(X.assign(cause=np.nan))
    harmless = X.assign(null=np.nan, lone=np.nan)
    assert_allclose(loaded.predict(harmless), posterior.predict(harmless), atol=0.2)
    whole, lacking = reloaded(posterior, tmp_path, row_level=True), X.assign(cause=np.nan)
    assert_array_equal(whole.predict(lacking, True), posterior.predict(lacking, True))


@pytest.mark.parametrize("likelihood", ["poisson", "negative_binomial", "lognormal", "probit"])
def test_a_loaded_model_gives_the_same_counts_and_probabilities(likelihood, tmp_path):
    scenario = Scenario(likelihood, "wide", "correlated", noise="shared", extra="covariates")
    data = scenarios.simulate(scenario, seed=0, shape=(80, 100))
    posterior = sbmtl.SparseMultiTaskRegressor(**data.options).fit(data.X, data.Y).posterior_
    fitted, loaded = (
        posterior.predict(data.X_test),
        reloaded(posterior, tmp_path).predict(data.X_test),
    )
    if likelihood == "probit":
        assert np.abs(loaded - fitted).mean() < 0.01
    else:
        assert_allclose(loaded, fitted, rtol=0.05 if likelihood == "lognormal" else 1e-9)


def test_saving_a_loaded_model_again_changes_nothing(tmp_path):
    X, y = clinic()
    posterior = sbmtl.SparseMultiTaskRegressor(random_effects="patient").fit(X, y).posterior_
    with pytest.warns(UserWarning, match="few rows"):
        once = reloaded(posterior, tmp_path)
    twice, new = reloaded(once, tmp_path), X[10:].drop(columns="patient")
    assert twice.notices == once.notices
    assert_array_equal(twice.predict(new, True), once.predict(new, True))
