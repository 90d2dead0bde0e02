"""What the Gibbs sampler gives a user: probabilities, sets, files and honest failure."""

import dataclasses

import arviz as az
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import LogNormal, linked, sets_of
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from sklearn.exceptions import ConvergenceWarning

import sbmtl
from sbmtl import priors
from sbmtl.inference.choose_terms.reading import read_source
from sbmtl.inference.data.problem import make_problem
from sbmtl.inference.gibbs.run import plan
from sbmtl.inference.posterior.credible_sets import credible_sets
from sbmtl.models.priors import BUILT_IN

MODEL = sbmtl.Model(priors.SpikeAndSlab(), task_specific=True, noise="per_task")
unjudged = pytest.mark.filterwarnings("ignore:The Gibbs sampler did not converge")
BRIEF = {"chains": 2, "warmup": 40, "draws": 100}


X, Y = linked()


@pytest.fixture(scope="module")
def posterior():
    return sbmtl.fit_gibbs(MODEL, X, Y)


def test_copies_share_a_set_and_its_probability(posterior):
    assert sets_of(posterior) == {
        frozenset({"f0", "f1", "f2"}): ["a", "b"],
        frozenset({"f9"}): ["c"],
    }
    assert_allclose(posterior.pip[0], posterior.pip[1], atol=0.08)
    assert (posterior.pip[:3] < 0.6).all()
    assert_allclose(sorted(posterior.signals()["purity"]), [abs(X["f0"].corr(X["f2"])), 1])
    assert np.flatnonzero(posterior.support()).tolist() == [9]


def test_summaries_are_those_of_the_draws(posterior):
    tree = posterior.to_arviz(X, Y, draws=4 * posterior.n_iter)
    W, table = tree["posterior"]["W"].values, posterior.summary("weight", level=0.1)
    assert_allclose(posterior.pip, W.any(2).mean((0, 1)))
    assert_allclose(
        [posterior.coef, posterior.coef_std], [W.mean((0, 1)), W.std((0, 1))], atol=1e-9
    )
    ends = np.quantile(W, [0.05, 0.95], axis=(0, 1)).mT.reshape(2, -1)
    assert_allclose(table[["lower", "upper"]].T, ends, atol=1e-9)
    assert_allclose(posterior.predict(X), X @ posterior.coef.T + posterior.intercept, atol=1e-9)
    assert az.rhat(tree, var_names=["noise_variance"])["noise_variance"].max() < 1.05
    assert_array_equal(tree["sample_stats"]["n_active"], W.any(2).sum(-1))
    assert posterior._fit.weights.matrix.nnz < W.size / 5


@pytest.mark.parametrize("fdr", [0.01, 0.1, 0.4, 0.7])
def test_support_is_the_largest_selection_within_the_rate(posterior, fdr):
    chosen, false = posterior.support(fdr=fdr), 1 - posterior.pip
    with_next = np.append(false[chosen], false[~chosen].min())
    assert false[chosen].mean() - 1e-12 < fdr < with_next.mean() + 1e-12


def test_sets_are_the_smallest_that_cover_and_stay_pure():
    active = np.zeros((6, 100), bool)
    active[0, :60] = active[1, 60:96] = active[2, 96:] = active[3, :50] = active[4, 50:] = True
    alike = np.eye(6)
    alike[:3, :3] = np.maximum(alike[:3, :3], 0.9)
    assert [s.tolist() for s in credible_sets(active, alike, 0.95)] == [[0, 1]]
    assert [s.tolist() for s in credible_sets(active, alike, 0.99)] == [[0, 1, 2]]


def test_a_saved_fit_comes_back_whole_and_means_only_keeps_pip(posterior, tmp_path):
    posterior.save(tmp_path / "m.nc", row_level=True)
    loaded = sbmtl.load(tmp_path / "m.nc")
    pd.testing.assert_frame_equal(loaded.signals(0.9), posterior.signals(0.9))
    pd.testing.assert_frame_equal(loaded.summary(), posterior.summary())
    xr.testing.assert_equal(loaded.to_arviz(), posterior.to_arviz())
    assert_array_equal(loaded.predict(X, True), posterior.predict(X, True))
    posterior.save(tmp_path / "m.nc", means_only=True)
    shared = sbmtl.load(tmp_path / "m.nc")
    assert_array_equal(shared.support(fdr=0.2), posterior.support(fdr=0.2))
    with pytest.raises(ValueError, match="means only"):
        shared.signals()


def test_ep_agrees_with_the_sampler(posterior):
    ep = sbmtl.fit_ep(MODEL, X, Y)
    assert_allclose(ep.pip[3:], posterior.pip[3:], atol=0.1)
    assert ep.pip[0] == ep.pip[1]
    assert sets_of(ep) == sets_of(posterior)


@pytest.mark.slow
@unjudged
@pytest.mark.parametrize("floats", [1e9, 1])
def test_draws_with_a_background_are_whole_weights_even_if_thinned(floats, monkeypatch, tmp_path):
    monkeypatch.setattr("sbmtl.inference.gibbs.tuning.KEPT_FLOATS", floats)
    monkeypatch.setattr("sbmtl.inference.gibbs.tuning.DRAWS", (100, 220))
    monkeypatch.setattr("sbmtl.inference.gibbs.tuning.LARGEST_R_HAT", 1.0)
    targets = Y + X @ np.random.default_rng(1).normal(0, 0.12, (40, 3)) @ pd.DataFrame(
        np.eye(3), columns=Y.columns
    )
    fit = sbmtl.fit_gibbs(dataclasses.replace(MODEL, background=True), X, targets, chains=2)
    fit.save(tmp_path / "m.nc", row_level=True)
    tree = sbmtl.load(tmp_path / "m.nc").to_arviz(X, targets, draws=2 * fit.n_iter)["posterior"]
    assert (fit.n_iter, tree.sizes["draw"]) == (220, 220 if floats > 1 else 55)
    assert_allclose(tree["W"].mean(("chain", "draw")), fit.coef, atol=1e-9)
    assert (tree["W"] != 0).all()
    assert (tree["background_variance"] > 0).all()
    assert set(sets_of(fit)) >= {frozenset({"f0", "f1", "f2"}), frozenset({"f9"})}


@unjudged
def test_statistics_weights_and_sparse_features_give_the_draws_of_the_rows():
    def coef(*data, **options):
        return sbmtl.fit_gibbs(MODEL, *data, chains=1, warmup=0, draws=6, **options).coef

    counts, gaps = np.resize([1, 2, 3], len(X)), Y.mask(Y > 2)
    repeated = np.repeat(np.arange(len(X)), counts)
    assert_allclose(coef(sbmtl.Statistics.from_data(X, Y)), coef(X, Y), atol=1e-6)
    assert_allclose(coef(sparse.csr_array(X.to_numpy()), Y.to_numpy()), coef(X, Y), atol=1e-6)
    for targets in (Y, gaps):
        expected = coef(X.to_numpy()[repeated], targets.to_numpy()[repeated])
        assert_allclose(coef(X, targets, sample_weight=counts), expected, atol=1e-6)
    assert not np.allclose(coef(X, Y, seed=1), coef(X, Y))


@pytest.mark.slow
@unjudged
def test_fractional_weights_with_gaps_give_the_weighted_noise_and_slope():
    weights, targets = np.where(X["f5"] > 0, 0.4, 2.5), Y.assign(c=Y["c"].mask(X["f9"] > 0.5))
    one_slope = sbmtl.Model(
        priors.SpikeAndSlab(inclusion=1e-6), covariates=["f9"], noise="per_task"
    )
    options = BRIEF | {"draws": 600, "sample_weight": weights}
    fit = sbmtl.fit_gibbs(one_slope, X.iloc[:, 3:], targets, **options)
    seen = targets["c"].notna()
    line = np.polyfit(X["f9"][seen], Y["c"][seen], 1, w=weights[seen] ** 0.5)
    errors = np.average((Y["c"] - np.polyval(line, X["f9"]))[seen] ** 2, weights=weights[seen])
    assert_allclose([fit.coef[2, 6], fit.noise_variance[2]], [line[0], errors], rtol=0.06)
    correlated = dataclasses.replace(one_slope, noise="correlated")
    fit = sbmtl.fit_gibbs(correlated, X.iloc[:, 3:], targets, **options)
    by_ep = sbmtl.fit_ep(correlated, X.iloc[:, 3:], targets, sample_weight=weights)
    assert_allclose(fit.coef[2, 6], by_ep.coef[2, 6], atol=by_ep.coef_std[2, 6] / 2)
    assert_allclose(fit.noise_variance, by_ep.noise_variance, rtol=0.1)


@pytest.mark.slow
@unjudged
def test_groups_covariates_and_constants():
    site = np.resize(list("xyz"), len(X))
    features = X.iloc[:, :12].assign(site=site, still=1.0)
    targets = Y.assign(a=Y["a"] + 2 * (site == "x") + 0.1 * X["f4"], d=7.0)
    fit = sbmtl.fit_gibbs(dataclasses.replace(MODEL, covariates=["f4"]), features, targets, **BRIEF)
    assert sets_of(fit)[frozenset({"site=x", "site=y", "site=z"})] == ["a"]
    assert fit.pip[[4, -1]].tolist() == [1, 0]
    assert fit.model.group_covariance is None
    assert any("holds Ω_i = I" in notice for notice in fit.notices)
    assert_allclose(fit.predict(features)[:, 3], 7)


@unjudged
def test_labels_have_correlated_noise_that_sharpens_a_prediction():
    rng, psi = np.random.default_rng(0), np.array([[1, 0.7, -0.6], [0.7, 1, -0.4], [-0.6, -0.4, 1]])
    features = linked(600)[0]
    latent = features[["f9"]].to_numpy() + rng.multivariate_normal(np.zeros(3), psi, 600)
    targets = np.column_stack([latent[:, :2] > 0, latent[:, 2]])
    model = dataclasses.replace(
        MODEL, likelihood=["probit", "probit", "gaussian"], noise="correlated"
    )
    fit = sbmtl.fit_gibbs(model, features, targets, **BRIEF | {"warmup": 100})
    assert_allclose(fit.noise_covariance, psi, atol=0.13)
    (_, _, cross), _, (_, _, own) = fit.noise_covariance
    f = features.to_numpy() @ fit.coef.T + fit.intercept
    exact = stats.norm.cdf(
        f[:, 0] + cross / own * (latent[:, 2] - f[:, 2]), 0, (1 - cross**2 / own) ** 0.5
    )
    given = fit.predict(features, given=targets * [np.nan, np.nan, 1])[:, 0]
    assert np.abs(given - exact).mean() < 0.01
    with pytest.raises(ValueError, match=r"not for a label.*fit_ep or fit_gibbs can"):
        sbmtl.fit_vi(
            dataclasses.replace(model, likelihood="probit", task_specific=False),
            features,
            targets > 0,
        )


@pytest.mark.slow
@unjudged
@pytest.mark.parametrize(
    "prior", [*(kind() for name, kind in BUILT_IN.items() if name != "r2d2"), LogNormal()], ids=repr
)
def test_every_prior_finds_the_effects(prior):
    fit = sbmtl.fit_gibbs(sbmtl.Model(prior), X, Y, chains=1, warmup=30, draws=60)
    signal = X[["f0", "f9"]].to_numpy() @ [[1, -1, 0], [0, 0, 0.8]]
    assert np.mean((fit.predict(X) - signal) ** 2) < 0.2


def test_chains_that_disagree_warn():
    """Smooth spectra, and little noise: the effect needs many channels that are useless alone."""
    spectra = X.cumsum(axis=1).cumsum(axis=1).cumsum(axis=1)
    with pytest.warns(ConvergenceWarning, match="R-hat.*between the chains"):
        fit = sbmtl.fit_gibbs(MODEL, spectra, Y.add(5 * X["f30"], axis=0), **BRIEF)
    assert not fit.converged


def test_draws_that_memory_cannot_hold_are_refused_or_not_planned(monkeypatch):
    problem = make_problem(MODEL, read_source(MODEL, X, Y))
    monkeypatch.setattr("sbmtl.inference.checks._capacity", lambda: 250_000)
    assert plan(problem, chains=4, draws=None) == [150, 220]
    with pytest.raises(MemoryError, match="Use fit_ep"):
        plan(problem, chains=4, draws=1000)
