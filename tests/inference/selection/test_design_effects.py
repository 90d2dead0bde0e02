"""Unequal or dependent rows select no null features, and independent rows lose nothing."""

import dask.array
import numpy as np
import pandas as pd
import pytest
import row_designs
import statsmodels.api as sm
from numpy.testing import assert_allclose
from rows import weak_effects, without_design_effects

import sbmtl
from sbmtl import SparseMultiTaskRegressor as Regressor
from sbmtl.inference import choose_method


def fit(design, Y, **options):
    regressor = Regressor(random_state=0, **design.options, **options)
    return regressor.fit(design.X, Y, design.sample_weight).posterior_


def null_data(name, likelihood="gaussian", seed=10):
    rng = np.random.default_rng(seed)
    design = row_designs.DEPENDENT[name](rng)
    return design, design.targets(np.zeros(1), likelihood, rng)


def n_selected(posterior, design):
    return posterior.support()[: design.features.shape[1]].sum()


def notices_of(posterior):
    return " ".join(posterior.notices)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("Series, autocorrelation 0.9", "Rows that follow each other"),
        ("One series among eight tasks", "Rows that follow each other"),
        ("Random walks", "Rows that follow each other"),
        ("Rows of unequal size", "errors are larger"),
        ("Survey weights", "sample weights are unequal"),
        ("Clusters, shuffled", "like features also have like errors"),
        ("Twelve clusters, shuffled", "like features also have like errors"),
        ("Spatial fields, with coordinates", "like features also have like errors"),
    ],
)
def test_null_features_are_not_selected_and_the_notice_names_the_cause(name, cause):
    design, Y = null_data(name)
    posterior = fit(design, Y)
    assert n_selected(posterior, design) <= 1
    assert (posterior.pip[: design.features.shape[1]] > 0.9).sum() <= 1
    assert len(posterior.signals()) <= 2
    assert cause in notices_of(posterior)
    assert "is curved" not in notices_of(posterior)


# Chance makes every feature of a series look slightly active. A background and many shared effects
# explain that equally well, and the chains move slowly between the two.
CHAINS_MAY_DISAGREE = pytest.mark.filterwarnings("ignore:The Gibbs sampler did not converge")


@pytest.mark.filterwarnings("ignore:The effect of .* is curved")  # without the correction
@pytest.mark.parametrize(
    ("likelihood", "options"),
    [
        ("probit", {}),
        pytest.param("negative_binomial", {}, marks=pytest.mark.slow),
        pytest.param("gaussian", {"method": "vi"}, marks=pytest.mark.slow),
        pytest.param(
            "gaussian", {"method": "gibbs"}, marks=[pytest.mark.full, CHAINS_MAY_DISAGREE]
        ),
        ("gaussian", {"groups": np.arange(30) // 3}),
    ],
)
def test_every_likelihood_and_method_is_corrected(likelihood, options):
    design, Y = null_data("Series, autocorrelation 0.9", likelihood)
    with without_design_effects():
        assert n_selected(fit(design, Y, likelihood=likelihood, **options), design) > 5
    assert n_selected(fit(design, Y, likelihood=likelihood, **options), design) == 0


def test_a_series_has_the_design_effect_of_theory_and_keeps_its_true_effects():
    rng = np.random.default_rng(0)
    design = row_designs.series(rng, rho=0.7)
    design.features[:, 1] = rng.normal(size=500)  # as a randomised treatment would be
    posterior = fit(design, design.errors + design.features[:, :2] @ [[0.5], [0.15]])
    assert np.flatnonzero(posterior.support()).tolist() == [0, 1]
    expected = (1 + 0.7**2) / (1 - 0.7**2)
    assert np.median(posterior.design_effect) == pytest.approx(expected, rel=0.2)
    assert posterior.design_effect[1] < 1.2
    assert posterior.coef_std[:, 0].mean() == pytest.approx(np.sqrt(expected / 500), rel=0.2)


@pytest.mark.parametrize("cause", ["weights", "order", "levels"])
def test_a_covariates_interval_is_that_of_a_sandwich_estimate(cause):
    rng = np.random.default_rng(1)
    weights = np.ones(1500)
    x, noise = rng.normal(size=(2, 1500))
    X = pd.DataFrame({"x": x, "other": rng.normal(size=1500)})
    options = {}
    if cause == "weights":
        weights = rng.lognormal(size=1500)
        sandwich = {"cov_type": "HC3"}
    elif cause == "order":
        X["x"], noise = row_designs.autoregressive(rng, 1500, 2, 0.8).T
        sandwich = {"cov_type": "HAC", "cov_kwds": {"maxlags": 15, "kernel": "uniform"}}
    else:
        X["subject"] = np.repeat(range(50), 30)
        noise += rng.normal(0, 0.6, 50)[X["subject"]] * x
        options = {"random_effects": "subject"}
        sandwich = {"cov_type": "cluster", "cov_kwds": {"groups": X["subject"]}}
    expected = sm.WLS(noise, sm.add_constant(X[["x"]]), weights).fit(**sandwich).bse["x"]
    posterior = Regressor(covariates=["x"], **options).fit(X, noise, weights).posterior_
    assert posterior.coef_std[0, 0] == pytest.approx(expected, rel=0.15)
    if cause == "levels":
        assert "RandomEffect('subject', slopes=['x'])" in notices_of(posterior)


@pytest.mark.filterwarnings("ignore:The effect of .* is curved")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_sorted": True},
        {"is_sorted": True, "n_tasks": 1, "n_rows": 2000},
        {"is_sorted": True, "n_tasks": 1, "likelihood": "probit"},
        {"is_curved": True},
    ],
)
def test_independent_rows_keep_their_selection(options):
    design, Y, _, likelihood = weak_effects(100, **options)
    with without_design_effects():
        expected = fit(design, Y, likelihood=likelihood)
    posterior = fit(design, Y, likelihood=likelihood)
    assert expected.support().any()
    assert (posterior.support() == expected.support()).all()
    assert "design effect" not in notices_of(posterior)


def test_a_table_of_counts_and_its_repeated_rows_have_no_design_effect():
    X = np.array([[0, 0], [0, 1], [1, 0], [1, 1]]).repeat(2, axis=0)
    y = np.tile([0, 1], 4)
    counts = np.array([80, 20, 75, 25, 50, 50, 45, 55])
    repeated = Regressor(likelihood="probit").fit(X.repeat(counts, axis=0), y.repeat(counts))
    weighted = Regressor(likelihood="probit").fit(X, y, counts)
    assert_allclose(repeated.coef_std_, weighted.coef_std_, rtol=0.01)


@pytest.mark.slow
def test_screening_is_corrected_too(monkeypatch):
    monkeypatch.setattr(choose_method, "MIN_WORK_FOR_SCREENING", 0)
    rng = np.random.default_rng(0)
    X, Y = rng.normal(size=(300, 400)), row_designs.autoregressive(rng, 300, 3, 0.9)
    X[:, :12] = row_designs.autoregressive(rng, 300, 12, 0.9)
    with without_design_effects():
        before = Regressor(covariates=[0]).fit(X, Y).posterior_
    after = Regressor(covariates=[0]).fit(X, Y).posterior_
    assert "with screening" in notices_of(after)
    assert before.support()[1:].sum() > 3
    assert after.support()[1:].sum() <= 1
    assert (after.coef_std[:, 0] > 1.5 * before.coef_std[:, 0]).all()


@pytest.mark.slow
def test_rows_on_dask_are_corrected_and_the_result_is_saved(tmp_path):
    design, Y = null_data("Series, autocorrelation 0.9")
    X, Y = (dask.array.from_array(values, chunks=(250, -1)) for values in (design.features, Y))
    posterior = Regressor().fit(X, Y).posterior_
    assert posterior.support().sum() <= 1
    posterior.save(tmp_path / "model.nc")
    assert_allclose(sbmtl.load(tmp_path / "model.nc").design_effect, posterior.design_effect)


def test_a_task_that_the_sampled_rows_lack_does_no_harm():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(24_000, 3))
    Y = X[:, [0]] + rng.normal(size=(24_000, 2))
    Y[:3000, 1] = Y[4000:, 1] = np.nan
    assert_allclose(Regressor().fit(X, Y).posterior_.design_effect, 1, atol=0.1)


@pytest.mark.parametrize("n_visits", [2, 4])
def test_subjects_that_differ_only_in_their_intercepts_have_no_design_effect(n_visits):
    rng = np.random.default_rng(0)
    subject = np.repeat(np.arange(100), n_visits)
    X = pd.DataFrame(rng.normal(size=(len(subject), 4))).add_prefix("x").assign(subject=subject)
    Y = rng.normal(size=(100, 2))[subject] + 0.5 * rng.normal(size=(len(subject), 2))
    posterior = Regressor(random_effects="subject").fit(X, Y).posterior_
    assert np.max(posterior.design_effect) < 1.2
