"""Credible sets, inclusion probabilities and explained variance, from every method."""

import itertools
import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from helpers import linked, sets_of
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import sbmtl
from sbmtl import Model, SparseMultiTaskRegressor, priors
from sbmtl.datasets import simulate
from sbmtl.inference.conditionals.background import Axes
from sbmtl.inference.conditionals.group_features import Features
from sbmtl.inference.numerics.design import RowDesign
from sbmtl.inference.numerics.solver import rotate_tasks
from sbmtl.inference.selection import single_effects, tails
from sbmtl.likelihoods import Censored
from sbmtl.models._layout import make_layout

X, Y = linked(400)
SETS = {frozenset({"f0", "f1", "f2"}): ["a", "b"], frozenset({"f9"}): ["c"]}
SPARSE = Model(priors.VarianceGamma())
RNG = np.random.default_rng(0)


def default(features, targets, sample_weight=None, **options):
    return SparseMultiTaskRegressor(**options).fit(features, targets, sample_weight).posterior_


def assert_one_story(fit):
    table, weights, signals = fit.summary(), fit.summary("weight"), fit.signals()
    table = table[table["group"] != "(covariate)"]
    for number, members in signals["features"].items():
        own = table.loc[members]
        assert own["signal"].notna().all()
        assert number in own["signal"].tolist()
        assert own.groupby("group")["pip"].first().sum() >= 0.95
        assert own["group"].nunique() == 1 or not own["selected"].any()
    assert (table["pip"][table["selected"]] > 0.95).all()
    assert table["signal"][table["selected"]].notna().all()
    unclear = weights[weights["lfsr"] > 0.05]
    assert ((unclear["lower"] <= 0) & (unclear["upper"] >= 0)).all()


def test_the_odds_of_an_effect_are_ratios_of_dense_normal_densities():
    rng, groups = np.random.default_rng(0), [0, 1, 2, 2, 2]
    x = rng.normal(size=(4, 5)) + rng.normal(size=(4, 1))
    y, shares = rng.normal(size=(2, 4)), np.array([0.5, 2, 1, 1, 1])
    sigma, psi = np.array([[1, 0.7], [0.7, 2]]), np.array([[0.5, -0.2], [-0.2, 0.8]])
    axes, tasks = Axes.of(RowDesign(x), shares), rotate_tasks(np.linalg.cholesky(psi), sigma)
    slabs = np.array([[0.4 * tasks.variances], [[0.3, 0.9]]])
    response = tasks.forward @ y @ axes.of_response
    features = Features(axes.features, make_layout(groups, []))
    model = single_effects.Regression(
        features, axes, tasks, response, np.zeros(3), 4, slabs, tasks.backward**2
    )
    background = single_effects.Background.of(model, 0.2)
    found = single_effects.odds(model, background, np.ones((2, 1)), response, np.arange(3))

    null = np.kron(psi, np.eye(4)) + np.kron(0.2 * sigma, x * shares @ x.T)
    types = [0.4 * sigma, np.diag([0.3, 0]), np.diag([0, 0.9])]
    for i in range(3):
        own = x[:, np.equal(groups, i)]
        totals = [null + np.kron(between, own @ own.T) for between in [0 * sigma, *types]]
        none, *logs = (stats.multivariate_normal(cov=total).logpdf(y.ravel()) for total in totals)
        assert_allclose(found.logs[0][0, 0, i], logs[0] - none)
        assert_allclose(found.logs[1][0, :, i], np.subtract(logs[1:], none) - np.log(2))


FITS = {
    "ep": lambda: default(X, Y),
    "vi": lambda: default(X, Y, method="vi"),
    "the paper's guide": lambda: sbmtl.fit_vi(Model(priors.StudentT()), X, Y, guide="paper"),
    "statistics": lambda: sbmtl.fit_ep(SPARSE, sbmtl.Statistics.from_data(X, Y)),
    "wide": lambda: default(X.join(pd.DataFrame(RNG.normal(size=(400, 400))).add_prefix("g")), Y),
    "covariates": lambda: default(X, Y.add(X["f5"], axis=0), covariates=["f5"]),
    "sample weights": lambda: default(X, Y, np.resize([0.5, 1, 1.5], len(X))),
    "missing, not at random": lambda: default(X, Y.mask((X[["f0", "f5", "f9"]] > 0.5).to_numpy())),
    "probit": lambda: default(X, Y > 0, likelihood="probit"),
    "ordinal": lambda: default(X, Y.round().clip(-1, 1), likelihood="ordinal"),
    "censored": lambda: default(X, Y.clip(-0.5), likelihood=Censored(lower=-0.5)),
    "student_t": lambda: default(X, Y, likelihood="student_t"),
    "negative_binomial": lambda: default(
        X, np.exp(Y).map(RNG.poisson), likelihood="negative_binomial"
    ),
}


@pytest.mark.parametrize("name", FITS)
def test_a_feature_and_its_copies_share_a_set_and_none_is_selected(name):
    fit = FITS[name]()
    found = sets_of(fit)
    assert set(found) == set(SETS)
    assert all(set(found[own]) >= set(tasks) for own, tasks in SETS.items())
    assert found[frozenset({"f9"})] == ["c"]
    assert_array_equal(np.flatnonzero(fit.support()), [5, 9] if name == "covariates" else [9])
    assert fit.pip[:3].sum() == pytest.approx(1, abs=0.1)
    assert fit.support(fdr=0.05)[9]
    assert_one_story(fit)


def test_correlated_groups_share_a_set():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(200, 30))
    features[:, 3:6] = features[:, :3] + 0.02 * features[:, 3:6]
    targets = features[:, [0, 1, 2, 9]] @ rng.normal(0, 0.5, (4, 3)) + rng.normal(size=(200, 3))
    fit = default(features, targets, groups=np.arange(30) // 3)
    found = sorted(sorted(int(name[1:]) for name in own) for own in sets_of(fit))
    assert found == [[0, 1, 2, 3, 4, 5], [9, 10, 11]]
    assert_one_story(fit)


def test_prior_weights_divide_a_set():
    fit = sbmtl.fit_ep(Model(priors.VarianceGamma(), prior_weights={"f2": 1000.0}), X, Y)
    assert fit.pip[2] > 0.95


@pytest.mark.parametrize("options", [{}, {"row_level": True}])
def test_sets_at_any_coverage_are_saved(options, tmp_path):
    fit = default(X[:30], Y[:30] + 3 * X[["f0"]][:30].to_numpy())
    fit.save(tmp_path / "m.nc", **options)
    loaded = sbmtl.load(tmp_path / "m.nc")
    assert len(fit.signals(0.83))
    pd.testing.assert_frame_equal(loaded.signals(0.83), fit.signals(0.83))
    pd.testing.assert_frame_equal(loaded.summary(), fit.summary())
    pd.testing.assert_frame_equal(loaded.explained_variance(), fit.explained_variance())
    assert X.to_numpy()[0, 7].tobytes() not in pickle.dumps(fit)


@pytest.mark.slow
@pytest.mark.parametrize("background", [0, 0.3])
def test_sets_and_selections_are_true_among_correlated_features(background):
    n_sets = n_false = n_selected = n_wrong = 0
    for seed in range(10):
        rng = np.random.default_rng(seed)
        data = simulate(250, 200, 4, 5, feature_correlation=0.95, r_squared=0.5, seed=seed)
        dense = data.X @ rng.normal(0, (background / 200) ** 0.5, (200, 4)) * data.Y.std(0)
        fit, true = default(data.X, data.Y + dense), {f"x{j}" for j in np.flatnonzero(data.active)}
        n_sets, n_false = (
            n_sets + len(sets_of(fit)),
            n_false + sum(not own & true for own in sets_of(fit)),
        )
        n_selected += fit.support().sum()
        n_wrong += (fit.support() & ~data.active).sum()
        assert_one_story(fit)
    assert n_sets > 20
    assert n_false <= 0.1 * n_sets
    assert n_wrong <= 0.1 * n_selected


def test_a_tall_dense_fit_selects_what_least_squares_finds_clear():
    data = simulate(10_000, 40, 3, 40, feature_correlation=0.7)
    centred = data.X - data.X.mean(0)
    coef, errors, *_ = np.linalg.lstsq(centred, data.Y - data.Y.mean(0))
    z = coef / np.sqrt(np.outer(np.diag(np.linalg.inv(centred.T @ centred)), errors / 10_000))
    fit = default(data.X, data.Y)
    assert (np.abs(z).max(1) > 4).sum() > 30
    assert fit.support()[np.abs(z).max(1) > 4].all()
    assert_one_story(fit)


@pytest.mark.full
@pytest.mark.parametrize("method", ["ep", "vi", pytest.param("gibbs", marks=pytest.mark.slow)])
def test_explained_variance_is_the_simulated_one(method):
    rng = np.random.default_rng(0)
    features = simulate(800, 400, 1, 0, feature_correlation=0.5).X
    age, shares = rng.normal(size=(800, 1)), np.array([0.1, 0.3, 0.2, 0.4])
    parts = age * [1, -1, 1, 1], features[:, [3, 3, 3, 50]], features @ rng.normal(size=(400, 4))
    parts = stats.zscore([*parts, rng.normal(size=(800, 4))], 1)
    targets = np.column_stack([7 * np.tensordot(shares**0.5, parts, 1), np.ones(800)])
    options = {"covariates": [400], "method": method, "random_state": 0}
    table = default(np.hstack([features, age]), targets, **options).explained_variance()
    assert list(table) == ["covariates", "selected", "background", "noise"]
    assert_allclose(table[:4].mean(), shares, atol=0.03)
    assert_array_equal(table.iloc[4], [0, 0, 0, 1])


def test_the_saddlepoint_tail_is_near_the_enumerated_one():
    g = np.exp(np.random.default_rng(0).normal(size=(60, 1)))
    g, x = stats.zscore(g), np.r_[np.ones(3), np.zeros(57)][:, None]
    histograms = [tails._histograms(own, np.ones(60))[:, 0] for own in (stats.zscore(x), g)]
    sums = np.array([sum(three) for three in itertools.product(g[:, 0], repeat=3)])
    score = np.quantile(sums, 0.998)
    found = tails._log_tail(score / x.std(), *histograms)
    assert found == pytest.approx(np.log(0.002), abs=0.7)
    assert special.log_ndtr(-score / 3**0.5) < np.log(0.002) - 3


@pytest.mark.parametrize("seed", range(3))
def test_rare_features_are_selected_for_an_effect_and_not_for_an_extreme_value(seed):
    rng = np.random.default_rng(seed)
    features = (rng.random((300, 200)) < 0.01).astype(float)
    features[:, 0] = np.arange(300) < 8
    targets = np.exp(rng.normal(size=(300, 4))) + 8 * features[:, [0]]
    fit = default(features, targets)
    assert np.flatnonzero(fit.support()).tolist() == [0]
    assert list(sets_of(fit)) == [{"x0"}]
    assert_one_story(fit)
    partitioned = default(da.from_array(features, (100, -1)), da.from_array(targets, (100, -1)))
    assert_allclose(partitioned.pip, fit.pip, atol=1e-6)


def test_transfer_uses_a_feature_that_was_constant():
    rng = np.random.default_rng(1)
    new = X[:60].assign(f20=5 + rng.normal(size=60))
    y = new["f9"] + 2 * new["f20"] + rng.normal(size=60)
    fit = default(X.assign(f20=0.0), Y).transfer(new, y)
    assert fit.coef[0, 20] == pytest.approx(2, abs=3 * fit.coef_std[0, 20])
    assert fit.coef_std[0, 20] < 0.2
    assert np.std(fit.predict(new) - y) < 1.2
    assert sets_of(fit).keys() == {frozenset({"f9"}), frozenset({"f20"})}


@pytest.mark.parametrize("is_label", [False, True])
def test_a_transfer_finds_a_new_cause_beside_an_old_one(is_label, tmp_path):
    rng = np.random.default_rng(2)
    new = X.assign(f10=0.85 * X["f9"] + 0.5 * rng.normal(size=len(X)))[:200]
    y = new["f10"] + new["f0"] + (noise := rng.normal(size=200))
    fit = default(X, Y).transfer(new, y > 0 if is_label else y)
    assert all({"f0", "f10"} & members for members in sets_of(fit))
    assert len(fit.signals()) == 2
    assert not fit.support(fdr=0.1)[9]
    assert_one_story(fit)
    if not is_label:
        assert fit.explained_variance()["noise"].iloc[0] == pytest.approx(
            noise.var() / y.var(), abs=0.1
        )
    fit.save(tmp_path / "m.nc")
    assert sbmtl.load(tmp_path / "m.nc").signals().equals(fit.signals())


def test_relatives_with_no_cause_among_the_features_give_no_signal(data_folder):
    rng, mice = np.random.default_rng(0), np.load(data_folder / "mice_hs.npz")
    genotypes, is_fitted = mice["X"][:900].astype(float), mice["chromosome"].astype(str) == "19"
    genetic = genotypes[:, ~is_fitted][:, ::10]
    genetic = stats.zscore(genetic @ rng.normal(size=(genetic.shape[1], 4)))
    fit = default(genotypes[:, is_fitted], genetic + rng.normal(size=genetic.shape))
    assert len(fit.signals()) <= 1
    assert not fit.support().any()
