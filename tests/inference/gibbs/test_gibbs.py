"""These tests check what the Gibbs sampler gives a user: probabilities, sets and files."""

import dataclasses

import arviz as az
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import LogNormal, linked_problem, tasks_by_credible_set
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats

import sbmtl
from sbmtl import priors
from sbmtl.inference.posterior.credible_sets import credible_sets
from sbmtl.models.priors import BUILT_IN

X, Y = linked_problem()
MODEL = sbmtl.Model(priors.SpikeAndSlab(), task_specific=True, noise="per_task")
SHORT_CHAINS = {"chains": 2, "warmup": 40, "draws": 100}
# The sampler refuses R2D2, because it couples the groups.
PRIORS = [prior_class() for name, prior_class in BUILT_IN.items() if name != "r2d2"]

may_not_converge = pytest.mark.filterwarnings("ignore:The Gibbs sampler did not converge")


@pytest.fixture(scope="module")
def posterior():
    return sbmtl.fit_gibbs(MODEL, X, Y)


def test_copies_share_a_set_and_its_probability(posterior):
    assert tasks_by_credible_set(posterior) == {
        frozenset({"f0", "f1", "f2"}): ["a", "b"],
        frozenset({"f9"}): ["c"],
    }
    assert_allclose(posterior.pip[0], posterior.pip[1], atol=0.08)
    assert (posterior.pip[:3] < 0.6).all()
    assert_allclose(sorted(posterior.signals()["purity"]), [abs(X["f0"].corr(X["f2"])), 1])
    assert np.flatnonzero(posterior.support()).tolist() == [9]


def test_summaries_are_those_of_the_draws(posterior):
    tree = posterior.to_arviz(X, Y, draws=4 * posterior.n_iter)
    weights = tree["posterior"]["W"].values  # (chain, draw, task, feature)
    is_active = weights.any(2)

    assert_allclose(posterior.pip, is_active.mean((0, 1)))
    assert_allclose(posterior.coef, weights.mean((0, 1)), atol=1e-9)
    assert_allclose(posterior.coef_std, weights.std((0, 1)), atol=1e-9)
    table = posterior.summary("weight", level=0.1)
    quantiles = np.quantile(weights, [0.05, 0.95], axis=(0, 1)).mT.reshape(2, -1)
    assert_allclose(table[["lower", "upper"]].T, quantiles, atol=1e-9)
    assert_allclose(posterior.predict(X), X @ posterior.coef.T + posterior.intercept, atol=1e-9)
    assert az.rhat(tree, var_names=["noise_variance"])["noise_variance"].max() < 1.05
    assert_array_equal(tree["sample_stats"]["n_active"], is_active.sum(-1))
    assert posterior._fit.weights.matrix.nnz < weights.size / 5


@pytest.mark.parametrize("fdr", [0.01, 0.1, 0.4, 0.7])
def test_support_is_the_largest_selection_within_the_false_discovery_rate(posterior, fdr):
    is_selected = posterior.support(fdr=fdr)
    null_probability = 1 - posterior.pip
    with_next_best = np.append(null_probability[is_selected], null_probability[~is_selected].min())
    assert null_probability[is_selected].mean() - 1e-12 < fdr < with_next_best.mean() + 1e-12


def test_sets_are_the_smallest_that_cover_and_stay_pure():
    # Groups 0, 1 and 2 are correlated, and divide the draws between them.
    is_active = np.zeros((6, 100), bool)
    is_active[0, :60] = True
    is_active[1, 60:96] = True
    is_active[2, 96:] = True
    # Groups 3 and 4 also cover every draw, but are not correlated.
    is_active[3, :50] = True
    is_active[4, 50:] = True
    correlations = np.eye(6)
    correlations[:3, :3] = np.maximum(correlations[:3, :3], 0.9)

    def sets_at(coverage):
        return [groups.tolist() for groups in credible_sets(is_active, correlations, coverage)]

    assert sets_at(0.95) == [[0, 1]]
    assert sets_at(0.99) == [[0, 1, 2]]


def test_a_saved_fit_comes_back_whole_and_means_only_keeps_pip(posterior, tmp_path):
    path = tmp_path / "model.nc"
    posterior.save(path, row_level=True)
    loaded = sbmtl.load(path)
    pd.testing.assert_frame_equal(loaded.signals(0.9), posterior.signals(0.9))
    pd.testing.assert_frame_equal(loaded.summary(), posterior.summary())
    xr.testing.assert_equal(loaded.to_arviz(), posterior.to_arviz())
    assert_array_equal(loaded.predict(X, return_std=True), posterior.predict(X, return_std=True))

    posterior.save(path, means_only=True)
    means_only = sbmtl.load(path)
    assert_array_equal(means_only.support(fdr=0.2), posterior.support(fdr=0.2))
    with pytest.raises(ValueError, match="means only"):
        means_only.signals()


def test_ep_agrees_with_the_sampler(posterior):
    ep = sbmtl.fit_ep(MODEL, X, Y)
    assert_allclose(ep.pip[3:], posterior.pip[3:], atol=0.1)
    assert ep.pip[0] == ep.pip[1]
    assert tasks_by_credible_set(ep) == tasks_by_credible_set(posterior)


@may_not_converge
def test_statistics_sample_weights_and_sparse_features_give_the_draws_of_the_rows():
    def coef(*data, **options):
        return sbmtl.fit_gibbs(MODEL, *data, chains=1, warmup=0, draws=6, **options).coef

    from_rows = coef(X, Y)
    assert_allclose(coef(sbmtl.Statistics.from_data(X, Y)), from_rows, atol=1e-6)
    assert_allclose(coef(sparse.csr_array(X.to_numpy()), Y.to_numpy()), from_rows, atol=1e-6)

    counts = np.resize([1, 2, 3], len(X))
    repeated_rows = np.repeat(np.arange(len(X)), counts)
    for targets in (Y, Y.mask(Y > 2)):
        expected = coef(X.to_numpy()[repeated_rows], targets.to_numpy()[repeated_rows])
        assert_allclose(coef(X, targets, sample_weight=counts), expected, atol=1e-6)

    assert not np.allclose(coef(X, Y, seed=1), from_rows)


@pytest.mark.full
@may_not_converge
def test_fractional_weights_with_missing_targets_give_the_weighted_noise_and_slope():
    features = X.iloc[:, 3:]
    f9_column = features.columns.get_loc("f9")
    targets = Y.assign(c=Y["c"].mask(X["f9"] > 0.5))
    sample_weights = np.where(X["f5"] > 0, 0.4, 2.5)
    only_f9 = sbmtl.Model(priors.SpikeAndSlab(inclusion=1e-6), covariates=["f9"], noise="per_task")
    options = SHORT_CHAINS | {"draws": 600, "sample_weight": sample_weights}
    fit = sbmtl.fit_gibbs(only_f9, features, targets, **options)

    is_observed = targets["c"].notna()
    x = X["f9"][is_observed]
    y = Y["c"][is_observed]
    slope, intercept = np.polyfit(x, y, 1, w=sample_weights[is_observed] ** 0.5)
    noise = np.average((y - slope * x - intercept) ** 2, weights=sample_weights[is_observed])
    assert_allclose(fit.coef[2, f9_column], slope, rtol=0.06)
    assert_allclose(fit.noise_variance[2], noise, rtol=0.06)

    correlated = dataclasses.replace(only_f9, noise="correlated")
    fit = sbmtl.fit_gibbs(correlated, features, targets, **options)
    ep = sbmtl.fit_ep(correlated, features, targets, sample_weight=sample_weights)
    half_a_std = ep.coef_std[2, f9_column] / 2
    assert_allclose(fit.coef[2, f9_column], ep.coef[2, f9_column], atol=half_a_std)
    assert_allclose(fit.noise_variance, ep.noise_variance, rtol=0.1)


@pytest.mark.slow
@may_not_converge
def test_a_category_is_one_signal_a_covariate_is_always_in_and_a_constant_never():
    site = np.resize(list("xyz"), len(X))
    features = X.iloc[:, :12].assign(site=site, still=1.0)
    targets = Y.assign(a=Y["a"] + 2 * (site == "x") + 0.1 * X["f4"], d=7.0)
    model = dataclasses.replace(MODEL, covariates=["f4"])
    fit = sbmtl.fit_gibbs(model, features, targets, **SHORT_CHAINS)
    assert tasks_by_credible_set(fit)[frozenset({"site=x", "site=y", "site=z"})] == ["a"]
    assert fit.pip[[4, -1]].tolist() == [1, 0]
    assert fit.model.group_covariance is None
    assert any("holds Ω_i = I" in notice for notice in fit.notices)
    assert_allclose(fit.predict(features)[:, 3], 7)


@may_not_converge
def test_labels_have_correlated_noise_that_sharpens_a_prediction():
    rng = np.random.default_rng(0)
    true_noise = np.array([[1, 0.7, -0.6], [0.7, 1, -0.4], [-0.6, -0.4, 1]])
    features, _ = linked_problem(600)
    latent = features[["f9"]].to_numpy() + rng.multivariate_normal(np.zeros(3), true_noise, 600)
    targets = np.column_stack([latent[:, :2] > 0, latent[:, 2]])
    model = dataclasses.replace(
        MODEL, likelihood=["probit", "probit", "gaussian"], noise="correlated"
    )
    fit = sbmtl.fit_gibbs(model, features, targets, **SHORT_CHAINS | {"warmup": 100})
    assert_allclose(fit.noise_covariance, true_noise, atol=0.13)

    # The first label's latent value is normal, given the Gaussian target.
    covariance = fit.noise_covariance[0, 2]
    regression = covariance / fit.noise_covariance[2, 2]
    fitted = features.to_numpy() @ fit.coef.T + fit.intercept
    conditional_mean = fitted[:, 0] + regression * (latent[:, 2] - fitted[:, 2])
    exact = stats.norm.cdf(conditional_mean / np.sqrt(1 - regression * covariance))
    predicted = fit.predict(features, given=targets * [np.nan, np.nan, 1])[:, 0]
    assert np.abs(predicted - exact).mean() < 0.01


@pytest.mark.slow
@may_not_converge
@pytest.mark.parametrize("prior", [*PRIORS, LogNormal()], ids=repr)
def test_every_prior_finds_the_effects(prior):
    fit = sbmtl.fit_gibbs(sbmtl.Model(prior), X, Y, chains=1, warmup=30, draws=60)
    signal = X[["f0", "f9"]].to_numpy() @ [[1, -1, 0], [0, 0, 0.8]]
    assert np.mean((fit.predict(X) - signal) ** 2) < 0.2
