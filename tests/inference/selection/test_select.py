"""These tests check the credible sets and the inclusion probabilities of every method."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from helpers import linked_problem, tasks_by_credible_set
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import sbmtl
from sbmtl import Model, SparseMultiTaskRegressor, priors
from sbmtl.datasets import simulate
from sbmtl.likelihoods import Censored

X, Y = linked_problem(400)
TRUE_TASKS_BY_SET = {frozenset({"f0", "f1", "f2"}): ["a", "b"], frozenset({"f9"}): ["c"]}
RNG = np.random.default_rng(0)


def default_fit(features, targets, sample_weight=None, **options):
    return SparseMultiTaskRegressor(**options).fit(features, targets, sample_weight).posterior_


def assert_summaries_agree(fit):
    """Assert that the sets, the pip, the selection and the intervals are consistent."""
    table = fit.summary()
    table = table[table["group"] != "(covariate)"]
    for signal_number, features in fit.signals()["features"].items():
        members = table.loc[features]
        assert members["signal"].notna().all()
        assert signal_number in members["signal"].tolist()
        assert members.groupby("group")["pip"].first().sum() >= 0.95
        assert members["group"].nunique() == 1 or not members["selected"].any()

    selected = table[table["selected"]]
    assert (selected["pip"] > 0.95).all()
    assert selected["signal"].notna().all()

    weights = fit.summary("weight")
    unclear = weights[weights["lfsr"] > 0.05]
    assert ((unclear["lower"] <= 0) & (unclear["upper"] >= 0)).all()


def with_noise_features():
    return X.join(pd.DataFrame(RNG.normal(size=(400, 400))).add_prefix("g"))


def missing_not_at_random():
    return Y.mask((X[["f0", "f5", "f9"]] > 0.5).to_numpy())


FITS = {
    "ep": lambda: default_fit(X, Y),
    "vi": lambda: default_fit(X, Y, method="vi"),
    "the paper's guide": lambda: sbmtl.fit_vi(Model(priors.StudentT()), X, Y, guide="paper"),
    "statistics": lambda: sbmtl.fit_ep(
        Model(priors.VarianceGamma()), sbmtl.Statistics.from_data(X, Y)
    ),
    "wide": lambda: default_fit(with_noise_features(), Y),
    "covariates": lambda: default_fit(X, Y.add(X["f5"], axis=0), covariates=["f5"]),
    "sample weights": lambda: default_fit(X, Y, sample_weight=np.resize([0.5, 1, 1.5], len(X))),
    "missing, not at random": lambda: default_fit(X, missing_not_at_random()),
    "probit": lambda: default_fit(X, Y > 0, likelihood="probit"),
    "ordinal": lambda: default_fit(X, Y.round().clip(-1, 1), likelihood="ordinal"),
    "censored": lambda: default_fit(X, Y.clip(-0.5), likelihood=Censored(lower=-0.5)),
    "student_t": lambda: default_fit(X, Y, likelihood="student_t"),
    "negative_binomial": lambda: default_fit(
        X, np.exp(Y).map(RNG.poisson), likelihood="negative_binomial"
    ),
}


@pytest.mark.parametrize("case", FITS)
def test_a_feature_and_its_copies_share_a_set_and_none_is_selected(case):
    fit = FITS[case]()
    tasks_by_set = tasks_by_credible_set(fit)
    assert set(tasks_by_set) == set(TRUE_TASKS_BY_SET)
    for members, true_tasks in TRUE_TASKS_BY_SET.items():
        assert set(tasks_by_set[members]) >= set(true_tasks)
    assert tasks_by_set[frozenset({"f9"})] == ["c"]
    assert_array_equal(np.flatnonzero(fit.support()), [5, 9] if case == "covariates" else [9])
    assert fit.pip[:3].sum() == pytest.approx(1, abs=0.1)
    assert fit.support(fdr=0.05)[9]
    assert_summaries_agree(fit)


def test_correlated_groups_share_a_set():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(200, 30))
    features[:, 3:6] = features[:, :3] + 0.02 * features[:, 3:6]
    targets = features[:, [0, 1, 2, 9]] @ rng.normal(0, 0.5, (4, 3)) + rng.normal(size=(200, 3))
    fit = default_fit(features, targets, groups=np.arange(30) // 3)
    sets = [
        sorted(int(name.removeprefix("x")) for name in members)
        for members in tasks_by_credible_set(fit)
    ]
    assert sorted(sets) == [[0, 1, 2, 3, 4, 5], [9, 10, 11]]
    assert_summaries_agree(fit)


def test_prior_weights_divide_a_set():
    fit = sbmtl.fit_ep(Model(priors.VarianceGamma(), prior_weights={"f2": 1000.0}), X, Y)
    assert fit.pip[2] > 0.95


@pytest.mark.parametrize("options", [{}, {"row_level": True}])
def test_sets_at_any_coverage_are_saved(options, tmp_path):
    fit = default_fit(X[:30], Y[:30] + 3 * X[["f0"]][:30].to_numpy())
    fit.save(tmp_path / "model.nc", **options)
    loaded = sbmtl.load(tmp_path / "model.nc")
    assert len(fit.signals(0.83))
    pd.testing.assert_frame_equal(loaded.signals(0.83), fit.signals(0.83))
    pd.testing.assert_frame_equal(loaded.summary(), fit.summary())
    pd.testing.assert_frame_equal(loaded.explained_variance(), fit.explained_variance())
    one_training_value = X.to_numpy()[0, 7]
    assert one_training_value.tobytes() not in pickle.dumps(fit)


@pytest.mark.slow
@pytest.mark.parametrize("background", [0, 0.3])
def test_sets_and_selections_are_true_among_correlated_features(background):
    n_sets = n_false_sets = n_selected = n_falsely_selected = 0
    for seed in range(10):
        rng = np.random.default_rng(seed)
        data = simulate(250, 200, 4, 5, feature_correlation=0.95, r_squared=0.5, seed=seed)
        background_weights = rng.normal(0, (background / 200) ** 0.5, (200, 4))
        fit = default_fit(data.X, data.Y + data.X @ background_weights * data.Y.std(0))
        assert_summaries_agree(fit)

        causes = {f"x{j}" for j in np.flatnonzero(data.active)}
        sets = tasks_by_credible_set(fit)
        n_sets += len(sets)
        n_false_sets += sum(members.isdisjoint(causes) for members in sets)
        n_selected += fit.support().sum()
        n_falsely_selected += (fit.support() & ~data.active).sum()
    assert n_sets > 20
    assert n_false_sets <= 0.1 * n_sets
    assert n_falsely_selected <= 0.1 * n_selected


def test_a_tall_dense_fit_selects_what_least_squares_finds_clear():
    n_rows = 10_000
    data = simulate(n_rows, 40, 3, 40, feature_correlation=0.7)
    centred = data.X - data.X.mean(0)
    coef, squared_errors, *_ = np.linalg.lstsq(centred, data.Y - data.Y.mean(0))
    variances = np.outer(np.diag(np.linalg.inv(centred.T @ centred)), squared_errors / n_rows)
    is_clear = np.abs(coef / np.sqrt(variances)).max(1) > 4
    assert is_clear.sum() > 30

    fit = default_fit(data.X, data.Y)
    assert fit.support()[is_clear].all()
    assert_summaries_agree(fit)


@pytest.mark.parametrize("seed", range(3))
def test_rare_features_are_selected_for_an_effect_and_not_for_an_extreme_value(seed):
    rng = np.random.default_rng(seed)
    features = (rng.random((300, 200)) < 0.01).astype(float)
    features[:, 0] = np.arange(300) < 8
    targets = np.exp(rng.normal(size=(300, 4))) + 8 * features[:, [0]]
    fit = default_fit(features, targets)
    assert np.flatnonzero(fit.support()).tolist() == [0]
    assert list(tasks_by_credible_set(fit)) == [{"x0"}]
    assert_summaries_agree(fit)

    chunks = (100, -1)
    partitioned = default_fit(da.from_array(features, chunks), da.from_array(targets, chunks))
    assert_allclose(partitioned.pip, fit.pip, atol=1e-6)


def test_transfer_uses_a_feature_that_was_constant():
    rng = np.random.default_rng(1)
    new_rows = X[:60].assign(f20=5 + rng.normal(size=60))
    y = new_rows["f9"] + 2 * new_rows["f20"] + rng.normal(size=60)
    fit = default_fit(X.assign(f20=0.0), Y).transfer(new_rows, y)
    assert fit.coef[0, 20] == pytest.approx(2, abs=3 * fit.coef_std[0, 20])
    assert fit.coef_std[0, 20] < 0.2
    assert np.std(fit.predict(new_rows) - y) < 1.2
    assert tasks_by_credible_set(fit).keys() == {frozenset({"f9"}), frozenset({"f20"})}


@pytest.mark.parametrize("is_label", [False, True])
def test_a_transfer_finds_a_new_cause_beside_an_old_one(is_label, tmp_path):
    rng = np.random.default_rng(2)
    new_rows = X.assign(f10=0.85 * X["f9"] + 0.5 * rng.normal(size=len(X)))[:200]
    noise = rng.normal(size=200)
    y = new_rows["f10"] + new_rows["f0"] + noise
    fit = default_fit(X, Y).transfer(new_rows, y > 0 if is_label else y)

    assert all({"f0", "f10"} & members for members in tasks_by_credible_set(fit))
    assert len(fit.signals()) == 2
    assert not fit.support(fdr=0.1)[9]
    assert_summaries_agree(fit)
    if not is_label:
        noise_proportion = fit.explained_variance()["noise"].iloc[0]
        assert noise_proportion == pytest.approx(noise.var() / y.var(), abs=0.1)
    fit.save(tmp_path / "model.nc")
    assert sbmtl.load(tmp_path / "model.nc").signals().equals(fit.signals())


def test_relatives_with_no_cause_among_the_features_give_no_signal(data_folder):
    rng = np.random.default_rng(0)
    mice = np.load(data_folder / "mice_hs.npz")
    genotypes = mice["X"][:900].astype(float)
    is_fitted = mice["chromosome"].astype(str) == "19"
    causes = genotypes[:, ~is_fitted][:, ::10]
    genetic_values = stats.zscore(causes @ rng.normal(size=(causes.shape[1], 4)))
    targets = genetic_values + rng.normal(size=genetic_values.shape)
    fit = default_fit(genotypes[:, is_fitted], targets)
    assert len(fit.signals()) <= 1
    assert not fit.support().any()
