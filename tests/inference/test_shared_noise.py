"""Latent factors under every likelihood, known targets, and the targets that are hard to fit."""

import dask.array as da
import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import handlers
from scipy import optimize, stats
from statsmodels.tools.numdiff import approx_hess

import sbmtl
from sbmtl import Model, SparseMultiTaskClassifier, SparseMultiTaskRegressor, priors
from sbmtl.inference.posterior.given import conditional
from sbmtl.likelihoods import Censored, NegativeBinomial, Poisson, Probit
from sbmtl.models._likelihoods.tasks import TaskLikelihoods

OBSERVE = {
    "student_t": lambda latent, _: latent,
    "probit": lambda latent, _: latent > 0,
    "ordinal": lambda latent, _: np.digitize(latent, [-1, 0, 1]),
    Censored(lower=-0.5): lambda latent, _: latent.clip(-0.5),
    "poisson": lambda latent, rng: rng.poisson(np.exp(1 + latent)),
    "negative_binomial": lambda latent, rng: rng.poisson(np.exp(1 + latent)),
}


def latent_data(correlation, n_rows=250, n_features=60, n_tasks=6, seed=3):
    rng = np.random.default_rng(seed)
    X, own, common = (rng.normal(size=(n_rows, width)) for width in (n_features, n_tasks, 1))
    coef = np.zeros((n_tasks, n_features))
    coef[:, :2] = rng.choice([-0.5, 0.5], (n_tasks, 2))
    return X, X @ coef.T + correlation**0.5 * common + (1 - correlation) ** 0.5 * own, coef, rng


def observed(likelihoods, latent, rng):
    columns = [OBSERVE[own](column, rng) for own, column in zip(likelihoods, latent.T, strict=True)]
    return np.column_stack(columns).astype(float)


@pytest.mark.parametrize(
    "likelihoods",
    [*([own] * 6 for own in OBSERVE), list(OBSERVE)],
    ids=[*map(str, OBSERVE), "mixed"],
)
def test_shared_noise_is_learnt_and_not_taken_for_features(likelihoods):
    X, latent, coef, rng = latent_data(0.7)
    Y = np.where(rng.random(latent.shape) < 0.1, np.nan, observed(likelihoods, latent, rng))
    fit = SparseMultiTaskRegressor(likelihood=likelihoods).fit(X, Y)
    assert np.flatnonzero(fit.support_).tolist() == [0, 1]
    assert ((fit.coef_ - coef) ** 2).sum() < 0.15 * (coef**2).sum()
    assert fit.posterior_.noise_covariance[np.triu_indices(6, 1)].mean() == pytest.approx(
        0.7, abs=0.2
    )
    assert (fit.posterior_.network("noise").to_numpy() > 0).all()


def test_independent_noise_costs_nothing():
    X, latent, coef, _ = latent_data(0.0)
    errors = [
        (
            (
                SparseMultiTaskRegressor(likelihood="probit", noise=noise).fit(X, latent > 0).coef_
                - coef
            )
            ** 2
        ).sum()
        for noise in ("auto", "per_task")
    ]
    assert errors[0] < 1.03 * errors[1]


def test_sample_weights_and_dask_give_the_fit_of_the_rows():
    X, latent, _, rng = latent_data(0.6, n_rows=120, n_features=5, n_tasks=3)
    likelihoods, counts = ["probit", "poisson", "ordinal"], np.resize([1, 2, 3], 120)
    model, Y = (
        Model(priors.VarianceGamma(), likelihood=likelihoods),
        observed(likelihoods, latent, rng),
    )
    rows = sbmtl.fit_ep(model, X.repeat(counts, 0), Y.repeat(counts, 0))
    weighted = sbmtl.fit_ep(model, X, Y, sample_weight=counts)
    partitioned = sbmtl.fit_ep(model, da.from_array(X, (60, -1)), Y, sample_weight=counts)
    for fit, error in (weighted, 1e-6), (partitioned, 0.01):
        assert_allclose(fit.coef, rows.coef, atol=error)
        assert_allclose(fit.noise_covariance, rows.noise_covariance, atol=3 * error)


@pytest.mark.full
@pytest.mark.usefixtures("long_chains")
def test_ep_is_near_nuts_for_correlated_labels():
    X, latent, _, _ = latent_data(0.6, n_rows=120, n_features=4, n_tasks=3)
    model = Model(priors.Laplace(chi=0.2), likelihood="probit", task_covariance=np.eye(3))
    ep = sbmtl.fit_ep(model, X, latent > 0)
    nuts = sbmtl.fit_nuts(model, X, latent > 0, chains=2, warmup=300, draws=600)
    assert np.abs((ep.coef - nuts.coef) / nuts.coef_std).mean() < 0.2
    assert_allclose(ep.noise_covariance, nuts.noise_covariance, atol=0.15)


def test_the_conditional_of_labels_and_counts_is_that_of_importance_sampling():
    rng, mean = np.random.default_rng(0), np.array([0.3, -0.5, 1.0, 0.2])
    covariance = 0.6 + 0.4 * np.eye(4)
    draws = rng.multivariate_normal(mean, covariance, 400_000)
    weights = (draws[:, 0] > 0) * (draws[:, 1] < 0) * stats.poisson.pmf(6, np.exp(draws[:, 2]))
    expected = np.average(draws[:, 3], weights=weights)
    likelihoods = TaskLikelihoods((Probit(), Probit(), Poisson(), Probit()))
    known = np.array([[1, 0, 6, np.nan]])
    found, variance = conditional(
        likelihoods, known, mean[None], covariance[None], np.array([0, 0, 1, 0])
    )
    assert found[0, 3] == pytest.approx(expected, abs=0.02)
    assert variance[0, 3] == pytest.approx(
        np.average((draws[:, 3] - expected) ** 2, weights=weights), abs=0.02
    )


def test_known_labels_sharpen_the_rest_after_saving_too(tmp_path):
    X, latent, _, _ = latent_data(0.7, n_rows=800, n_features=5)
    fit, given = (
        SparseMultiTaskClassifier().fit(X[:400], latent[:400] > 0),
        1.0 * (latent[400:] > 0),
    )
    truth, given[:, 0] = given[:, 0].copy(), np.nan
    alone, sharpened = (fit.predict_proba(X[400:], given=own) for own in (None, given))
    losses = [-stats.bernoulli.logpmf(truth, own[:, 0]).mean() for own in (alone, sharpened)]
    assert losses[1] < 0.75 * losses[0]
    assert_array_equal(sharpened[:, 1:], given[:, 1:])
    for row_level, tolerance in [(True, 1e-9), (False, 0.01)]:
        fit.posterior_.save(tmp_path / "m.nc", row_level=row_level)
        loaded = sbmtl.load(tmp_path / "m.nc")
        assert_allclose(loaded.predict(X[400:], given=given), sharpened, atol=tolerance)
    sbmtl.write_report(fit.posterior_, tmp_path / "r.html")
    assert "share beyond the features" in (tmp_path / "r.html").read_text("utf-8")


def test_a_known_target_stands_in_for_a_missing_feature():
    X, latent, _, _ = latent_data(0.8, n_rows=1500, n_features=3, n_tasks=2)
    Y = latent + np.outer(X[:, 2], [2, -2])
    fit = sbmtl.fit_ep(Model(priors.VarianceGamma()), X[:500], Y[:500], impute=True)
    new, given = X[500:] * [1, 1, np.nan], Y[500:] * [np.nan, 1]
    mean, std = fit.predict(new, True, given=given)
    assert [np.std(mean[:, 0] - Y[500:, 0]), std[:, 0].mean()] == pytest.approx(
        [(5 - 3.2**2 / 5) ** 0.5] * 2, rel=0.08
    )


def test_a_counts_mean_and_draws_include_its_shared_noise(tmp_path):
    X, latent, _, rng = latent_data(0.9, n_rows=600, n_features=3)
    Y = rng.poisson(np.exp(1 + latent))
    SparseMultiTaskRegressor(likelihood="poisson").fit(X, Y).posterior_.save(tmp_path / "m.nc")
    fit = sbmtl.load(tmp_path / "m.nc")
    drawn = fit.to_arviz(X, draws=40)["posterior_predictive"]["Y"].values
    assert [fit.predict(X).mean(), drawn.mean()] == pytest.approx([Y.mean()] * 2, rel=0.15)


def test_rare_species_get_means_that_lie_with_their_intervals():
    rng = np.random.default_rng(1)
    X = rng.uniform(-1.7, 1.7, size=(130, 4))
    mean = np.exp(-3 + X[:, :2] @ rng.choice([-2.5, 0, 2.5], size=(2, 25)))
    Y = rng.negative_binomial(0.2, 0.2 / (0.2 + mean))
    fit = SparseMultiTaskRegressor(likelihood="negative_binomial").fit(X[:30], Y[:30])
    assert (fit.predict(X[30:]) <= 1 + fit.predict_interval(X[30:])[1]).all()
    assert fit.predict(X[30:]).max() < 20 * mean.max()


@pytest.mark.parametrize(
    "likelihood", [Poisson(), NegativeBinomial(dispersion=0.05), NegativeBinomial(dispersion=8.0)]
)
@pytest.mark.parametrize("proportion", [0.025, 0.5, 0.975])
def test_quantiles_of_counts_are_those_of_draws(likelihood, proportion):
    rng = np.random.default_rng(0)
    mean, variance = (own.reshape(1, -1, 1) for own in np.meshgrid([-6, 0, 2, 5.0], [0, 0.05, 1.5]))
    found = likelihood._quantile(proportion, mean, variance, np.ones(1))
    f = rng.normal(mean, variance**0.5, (20_000, 12, 1))
    draws = likelihood._simulate(rng, f, 0 * f, np.ones(1))
    assert ((draws <= found).mean(0) > proportion - 0.02).all()
    assert ((draws < found).mean(0) < proportion + 0.02).all()


def test_a_count_that_is_zero_in_a_whole_group_converges():
    rng = np.random.default_rng(7)
    X = pd.DataFrame({"x": rng.normal(size=240), "site": ["a", "b", "c"] * 80})
    Y = rng.poisson(80 * np.exp(0.4 * X[["x"]].to_numpy()), size=(240, 3))
    Y[is_empty := X["site"] == "b", 1] = 0
    fit = SparseMultiTaskRegressor(likelihood="poisson").fit(X, Y)
    assert fit.predict(X[is_empty])[:, 1].mean() < 3 / 80


@pytest.mark.parametrize("n_levels", [4, 15, 50])
def test_the_weight_of_an_ordinal_target_does_not_depend_on_its_levels(n_levels):
    X, latent, coef, _ = latent_data(0, n_rows=400, n_features=4, n_tasks=1)
    y = pd.qcut(latent[:, 0], n_levels, labels=False)
    assert_allclose(
        SparseMultiTaskRegressor(likelihood="ordinal").fit(X, y).coef_, coef[0], atol=0.15
    )


@pytest.mark.parametrize("censored", [0.5, 0.97])
def test_censored_weights_are_near_tobit_maximum_likelihood(censored):
    rng = np.random.default_rng(2)
    x = rng.normal(size=2000)
    y = (y := 50 + 10 * (x + rng.normal(size=2000))).clip(limit := np.quantile(y, censored))

    def deviance(free):
        z = (y - free[0] - free[1] * x) / np.exp(free[2])
        return -np.where(y > limit, stats.norm.logpdf(z) - free[2], stats.norm.logcdf(z)).sum()

    tobit = optimize.minimize(deviance, [50, 10, 2.3])
    fit = SparseMultiTaskRegressor(likelihood=Censored(lower=limit)).fit(x[:, None], y)
    standard_error = np.linalg.inv(approx_hess(tobit.x, deviance))[1, 1] ** 0.5
    assert fit.coef_[0] == pytest.approx(tobit.x[1], abs=standard_error)


def test_counts_that_are_fitted_as_gaussian_get_a_notice():
    X, latent, _, rng = latent_data(0, n_features=3, n_tasks=2)
    Y = pd.DataFrame({"eggs": rng.poisson(np.exp(latent[:, 0])), "mass": latent[:, 1]})
    (notice,) = (
        own
        for own in SparseMultiTaskRegressor().fit(X, Y).posterior_.notices
        if "looks like" in own
    )
    assert "'eggs' looks like counts" in notice
    assert "negative_binomial" in notice


def test_what_the_program_cannot_share_is_refused():
    X, latent, _, _ = latent_data(0.5, n_rows=20, n_features=2, n_tasks=2)
    model = Model(priors.Laplace(), likelihood="probit", noise="correlated")
    with pytest.raises(ValueError, match="before the program is traced"), handlers.seed(rng_seed=0):
        jax.jit(lambda weights: model(X, latent > 0, sample_weight=weights))(np.full(20, 0.5))
    with pytest.raises(ValueError, match="cannot correlate counts"):
        sbmtl.fit_ep(
            Model(priors.Laplace(), likelihood="poisson", noise_variance=0.5 + np.eye(2)),
            X,
            np.round(latent**2),
        )


def test_rare_labels_share_their_noise():
    """Each has about 24 positive rows, from which EP puts the correlation of 0.7 somewhat low."""
    n_selected = 0
    for rng in map(np.random.default_rng, range(4)):
        latent = 0.7**0.5 * rng.normal(size=(2000, 1)) + 0.3**0.5 * rng.normal(size=(2000, 10))
        fit = SparseMultiTaskClassifier().fit(rng.normal(size=(2000, 100)), latent > 2.25)
        assert 0.5 < fit.posterior_.noise_covariance[np.triu_indices(10, 1)].mean() < 0.8
        n_selected += fit.support_.sum()
    assert n_selected <= 1


def test_a_rare_count_with_much_shared_noise_has_a_sane_mean():
    rng = np.random.default_rng(0)
    X, z = rng.normal(size=(400, 8)), rng.normal(size=(400, 2))
    logs = rng.normal(-3, 1.5, 30) + X[:, :2] @ rng.normal(size=(2, 30))
    loadings = 1.5 * rng.normal(size=(2, 30))
    Y = rng.poisson(np.exp(logs + z @ loadings))
    fit = SparseMultiTaskRegressor(likelihood="negative_binomial").fit(X[:60], Y[:60])
    assert fit.converged_
    assert (fit.predict(X[60:]).max(0) < 20 * Y.max(0)).all()


def test_a_well_known_count_has_the_whole_mean_of_its_shared_noise():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 3))
    Y = rng.poisson(np.exp(0.5 * X[:, :1] + 1.4 * rng.normal(size=(3000, 1)) + np.zeros(4)))
    fit = SparseMultiTaskRegressor(likelihood="poisson").fit(X, Y)
    assert_allclose(fit.predict(np.zeros((1, 3))), np.exp(1.4**2 / 2), rtol=0.1)
