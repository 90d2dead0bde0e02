"""These test shared noise under every likelihood, given targets, and hard cases of each."""

from typing import NamedTuple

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
from sbmtl.inference.posterior.known_targets import condition_on_known_targets
from sbmtl.likelihoods import Censored, NegativeBinomial, Poisson, Probit
from sbmtl.models._likelihoods.tasks import TaskLikelihoods

# For each likelihood, this function turns a latent normal variable into a target.
TARGET_FROM_LATENT = {
    "student_t": lambda latent, rng: latent,
    "probit": lambda latent, rng: latent > 0,
    "ordinal": lambda latent, rng: np.digitize(latent, [-1, 0, 1]),
    Censored(lower=-0.5): lambda latent, rng: latent.clip(-0.5),
    "poisson": lambda latent, rng: rng.poisson(np.exp(1 + latent)),
    "negative_binomial": lambda latent, rng: rng.poisson(np.exp(1 + latent)),
}


class LatentData(NamedTuple):
    X: np.ndarray
    latent: np.ndarray  # the linear predictor plus standard normal noise, N×P
    coef: np.ndarray
    rng: np.random.Generator  # for any further draws

    def targets(self, likelihoods):
        """Turn each latent column into a target under its likelihood."""
        columns = [
            TARGET_FROM_LATENT[likelihood](column, self.rng)
            for likelihood, column in zip(likelihoods, self.latent.T, strict=True)
        ]
        return np.column_stack(columns).astype(float)


def simulate_latent(correlation, n_rows=250, n_features=60, n_tasks=6):
    """Simulate tasks whose noise has this correlation. Features 0 and 1 act on all of them."""
    rng = np.random.default_rng(3)
    X = rng.normal(size=(n_rows, n_features))
    unique_noise = (1 - correlation) ** 0.5 * rng.normal(size=(n_rows, n_tasks))
    shared_noise = correlation**0.5 * rng.normal(size=(n_rows, 1))
    coef = np.zeros((n_tasks, n_features))
    coef[:, :2] = rng.choice([-0.5, 0.5], (n_tasks, 2))
    return LatentData(X, X @ coef.T + shared_noise + unique_noise, coef, rng)


def mean_off_diagonal(matrix):
    return matrix[np.triu_indices(len(matrix), 1)].mean()


# --- Learning the shared noise ---


@pytest.mark.parametrize(
    "likelihoods",
    [*([likelihood] * 6 for likelihood in TARGET_FROM_LATENT), list(TARGET_FROM_LATENT)],
    ids=[*map(str, TARGET_FROM_LATENT), "mixed"],
)
def test_shared_noise_is_learnt_and_not_taken_for_features(likelihoods):
    data = simulate_latent(correlation=0.7)
    is_missing = data.rng.random(data.latent.shape) < 0.1
    Y = np.where(is_missing, np.nan, data.targets(likelihoods))
    regressor = SparseMultiTaskRegressor(likelihood=likelihoods).fit(data.X, Y)
    assert np.flatnonzero(regressor.support_).tolist() == [0, 1]
    assert ((regressor.coef_ - data.coef) ** 2).sum() < 0.15 * (data.coef**2).sum()
    assert mean_off_diagonal(regressor.posterior_.noise_covariance) == pytest.approx(0.7, abs=0.2)
    assert (regressor.posterior_.network("noise").to_numpy() > 0).all()


def test_independent_noise_costs_nothing():
    data = simulate_latent(correlation=0.0)

    def error_with(noise):
        regressor = SparseMultiTaskRegressor(likelihood="probit", noise=noise)
        regressor.fit(data.X, data.latent > 0)
        return ((regressor.coef_ - data.coef) ** 2).sum()

    assert error_with("auto") < 1.03 * error_with("per_task")


def test_sample_weights_and_dask_give_the_fit_of_the_rows():
    data = simulate_latent(correlation=0.6, n_rows=120, n_features=5, n_tasks=3)
    likelihoods = ["probit", "poisson", "ordinal"]
    model = Model(priors.VarianceGamma(), likelihood=likelihoods)
    Y = data.targets(likelihoods)
    sample_weight = np.resize([1, 2, 3], 120)

    repeated = sbmtl.fit_ep(model, data.X.repeat(sample_weight, 0), Y.repeat(sample_weight, 0))
    weighted = sbmtl.fit_ep(model, data.X, Y, sample_weight=sample_weight)
    dask_X = da.from_array(data.X, chunks=(60, -1))
    partitioned = sbmtl.fit_ep(model, dask_X, Y, sample_weight=sample_weight)
    for posterior, tolerance in [(weighted, 1e-6), (partitioned, 0.01)]:
        assert_allclose(posterior.coef, repeated.coef, atol=tolerance)
        assert_allclose(posterior.noise_covariance, repeated.noise_covariance, atol=3 * tolerance)


@pytest.mark.full
@pytest.mark.usefixtures("long_chains")
def test_ep_is_near_nuts_for_correlated_labels():
    data = simulate_latent(correlation=0.6, n_rows=120, n_features=4, n_tasks=3)
    labels = data.latent > 0
    model = Model(priors.Laplace(chi=0.2), likelihood="probit", task_covariance=np.eye(3))
    ep = sbmtl.fit_ep(model, data.X, labels)
    nuts = sbmtl.fit_nuts(model, data.X, labels, chains=2, warmup=300, draws=600)
    assert np.abs((ep.coef - nuts.coef) / nuts.coef_std).mean() < 0.2
    assert_allclose(ep.noise_covariance, nuts.noise_covariance, atol=0.15)


def test_rare_labels_share_their_noise():
    """Each has about 24 positive rows, from which EP puts the correlation of 0.7 somewhat low."""
    n_false_selections = 0
    for seed in range(4):
        rng = np.random.default_rng(seed)
        latent = 0.7**0.5 * rng.normal(size=(2000, 1)) + 0.3**0.5 * rng.normal(size=(2000, 10))
        unrelated_features = rng.normal(size=(2000, 100))
        classifier = SparseMultiTaskClassifier().fit(unrelated_features, latent > 2.25)
        assert 0.5 < mean_off_diagonal(classifier.posterior_.noise_covariance) < 0.8
        n_false_selections += classifier.support_.sum()
    assert n_false_selections <= 1


def test_what_the_program_cannot_share_is_refused():
    data = simulate_latent(correlation=0.5, n_rows=20, n_features=2, n_tasks=2)
    label_model = Model(priors.Laplace(), likelihood="probit", noise="correlated")

    @jax.jit
    def run_with_traced_weights(sample_weight):
        return label_model(data.X, data.latent > 0, sample_weight=sample_weight)

    with pytest.raises(ValueError, match="before the program is traced"), handlers.seed(rng_seed=0):
        run_with_traced_weights(np.full(20, 0.5))

    count_model = Model(priors.Laplace(), likelihood="poisson", noise_variance=0.5 + np.eye(2))
    with pytest.raises(ValueError, match="cannot correlate counts"):
        sbmtl.fit_ep(count_model, data.X, np.round(data.latent**2))


# --- Predicting some targets when others are given ---


def test_the_conditional_of_labels_and_counts_is_that_of_importance_sampling():
    """The first three tasks are given, as the labels 1 and 0 and the count 6."""
    mean = np.array([0.3, -0.5, 1.0, 0.2])
    covariance = 0.6 + 0.4 * np.eye(4)
    draws = np.random.default_rng(0).multivariate_normal(mean, covariance, 400_000)
    matches_labels = (draws[:, 0] > 0) & (draws[:, 1] < 0)
    weights = np.where(matches_labels, stats.poisson.pmf(6, np.exp(draws[:, 2])), 0)
    expected_mean = np.average(draws[:, 3], weights=weights)
    expected_variance = np.average((draws[:, 3] - expected_mean) ** 2, weights=weights)

    likelihoods = TaskLikelihoods((Probit(), Probit(), Poisson(), Probit()))
    given = np.array([[1, 0, 6, np.nan]])
    unique_noise = np.array([0, 0, 1, 0])
    conditional_mean, conditional_variance = condition_on_known_targets(
        likelihoods, given, mean[None], covariance[None], unique_noise
    )
    assert conditional_mean[0, 3] == pytest.approx(expected_mean, abs=0.02)
    assert conditional_variance[0, 3] == pytest.approx(expected_variance, abs=0.02)


def test_given_labels_sharpen_the_missing_label_after_saving_too(tmp_path):
    data = simulate_latent(correlation=0.7, n_rows=800, n_features=5)
    X_train, X_test = np.split(data.X, [400])
    Y_train, Y_test = np.split(data.latent > 0, [400])
    classifier = SparseMultiTaskClassifier().fit(X_train, Y_train)
    given = Y_test.astype(float)
    given[:, 0] = np.nan

    def log_loss(probabilities):
        return -stats.bernoulli.logpmf(Y_test[:, 0].astype(float), probabilities[:, 0]).mean()

    sharpened = classifier.predict_proba(X_test, given=given)
    assert log_loss(sharpened) < 0.75 * log_loss(classifier.predict_proba(X_test))
    assert_array_equal(sharpened[:, 1:], given[:, 1:])

    for row_level, tolerance in [(True, 1e-9), (False, 0.01)]:
        classifier.posterior_.save(tmp_path / "model.nc", row_level=row_level)
        loaded = sbmtl.load(tmp_path / "model.nc")
        assert_allclose(loaded.predict(X_test, given=given), sharpened, atol=tolerance)
    sbmtl.write_report(classifier.posterior_, tmp_path / "report.html")
    assert "share beyond the features" in (tmp_path / "report.html").read_text("utf-8")


def test_a_given_target_stands_in_for_a_missing_feature():
    data = simulate_latent(correlation=0.8, n_rows=1500, n_features=3, n_tasks=2)
    Y = data.latent + np.outer(data.X[:, 2], [2, -2])
    posterior = sbmtl.fit_ep(Model(priors.VarianceGamma()), data.X[:500], Y[:500], impute=True)
    X_test = data.X[500:] * [1, 1, np.nan]
    given = Y[500:] * [np.nan, 1]
    mean, std = posterior.predict(X_test, return_std=True, given=given)

    # Without that feature, each target has the variance 1 + 2², and their covariance is 0.8 − 2².
    conditional_std = (5 - 3.2**2 / 5) ** 0.5
    assert np.std(mean[:, 0] - Y[500:, 0]) == pytest.approx(conditional_std, rel=0.08)
    assert std[:, 0].mean() == pytest.approx(conditional_std, rel=0.08)


# --- Counts ---


def test_a_counts_mean_and_draws_include_its_shared_noise(tmp_path):
    data = simulate_latent(correlation=0.9, n_rows=600, n_features=3)
    Y = data.rng.poisson(np.exp(1 + data.latent))
    regressor = SparseMultiTaskRegressor(likelihood="poisson").fit(data.X, Y)
    regressor.posterior_.save(tmp_path / "model.nc")
    loaded = sbmtl.load(tmp_path / "model.nc")
    draws = loaded.to_arviz(data.X, draws=40)["posterior_predictive"]["Y"].values
    assert loaded.predict(data.X).mean() == pytest.approx(Y.mean(), rel=0.15)
    assert draws.mean() == pytest.approx(Y.mean(), rel=0.15)


def test_a_well_known_count_has_the_whole_mean_of_its_shared_noise():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 3))
    log_means = 0.5 * X[:, :1] + 1.4 * rng.normal(size=(3000, 1))
    Y = rng.poisson(np.exp(log_means), size=(3000, 4))
    regressor = SparseMultiTaskRegressor(likelihood="poisson").fit(X, Y)
    assert_allclose(regressor.predict(np.zeros((1, 3))), np.exp(1.4**2 / 2), rtol=0.1)


def test_a_rare_count_with_much_shared_noise_has_a_plausible_mean():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 8))
    factors = rng.normal(size=(400, 2))
    predictors = rng.normal(-3, 1.5, 30) + X[:, :2] @ rng.normal(size=(2, 30))
    loadings = 1.5 * rng.normal(size=(2, 30))
    Y = rng.poisson(np.exp(predictors + factors @ loadings))
    regressor = SparseMultiTaskRegressor(likelihood="negative_binomial").fit(X[:60], Y[:60])
    assert regressor.converged_
    assert (regressor.predict(X[60:]).max(0) < 20 * Y.max(0)).all()


def test_rare_species_get_means_that_lie_with_their_intervals():
    rng = np.random.default_rng(1)
    X = rng.uniform(-1.7, 1.7, size=(130, 4))
    true_means = np.exp(-3 + X[:, :2] @ rng.choice([-2.5, 0, 2.5], size=(2, 25)))
    Y = rng.negative_binomial(0.2, 0.2 / (0.2 + true_means))
    regressor = SparseMultiTaskRegressor(likelihood="negative_binomial").fit(X[:30], Y[:30])
    predicted_means = regressor.predict(X[30:])
    _, upper = regressor.predict_interval(X[30:])
    assert (predicted_means <= 1 + upper).all()
    assert predicted_means.max() < 20 * true_means.max()


@pytest.mark.parametrize(
    "likelihood", [Poisson(), NegativeBinomial(dispersion=0.05), NegativeBinomial(dispersion=8.0)]
)
@pytest.mark.parametrize("proportion", [0.025, 0.5, 0.975])
def test_quantiles_of_counts_are_those_of_draws(likelihood, proportion):
    # Each of twelve rows has a different distribution of f. There is one component and one task.
    mean, variance = np.meshgrid([-6, 0, 2, 5.0], [0, 0.05, 1.5])
    mean = mean.reshape(1, 12, 1)
    variance = variance.reshape(1, 12, 1)
    noise = np.ones(1)
    quantiles = likelihood._quantile(proportion, mean, variance, noise)

    rng = np.random.default_rng(0)
    f = rng.normal(mean, variance**0.5, (20_000, 12, 1))
    draws = likelihood._simulate(rng, f, residual=np.zeros_like(f), noise=noise)
    assert ((draws <= quantiles).mean(0) > proportion - 0.02).all()
    assert ((draws < quantiles).mean(0) < proportion + 0.02).all()


def test_a_count_that_is_zero_in_a_whole_group_converges():
    rng = np.random.default_rng(7)
    X = pd.DataFrame({"x": rng.normal(size=240), "site": ["a", "b", "c"] * 80})
    Y = rng.poisson(80 * np.exp(0.4 * X[["x"]].to_numpy()), size=(240, 3))
    is_empty_site = X["site"] == "b"
    Y[is_empty_site, 1] = 0
    regressor = SparseMultiTaskRegressor(likelihood="poisson").fit(X, Y)
    assert regressor.predict(X[is_empty_site])[:, 1].mean() < 3 / 80


def test_counts_that_are_fitted_as_gaussian_get_a_notice():
    data = simulate_latent(correlation=0, n_features=3, n_tasks=2)
    eggs = data.rng.poisson(np.exp(data.latent[:, 0]))
    Y = pd.DataFrame({"eggs": eggs, "mass": data.latent[:, 1]})
    notices = SparseMultiTaskRegressor().fit(data.X, Y).posterior_.notices
    (notice,) = [notice for notice in notices if "looks like" in notice]
    assert "'eggs' looks like counts" in notice
    assert "negative_binomial" in notice


# --- Ordinal and censored targets ---


@pytest.mark.parametrize("n_levels", [4, 15, 50])
def test_the_weight_of_an_ordinal_target_does_not_depend_on_its_levels(n_levels):
    data = simulate_latent(correlation=0, n_rows=400, n_features=4, n_tasks=1)
    y = pd.qcut(data.latent[:, 0], n_levels, labels=False)
    regressor = SparseMultiTaskRegressor(likelihood="ordinal").fit(data.X, y)
    assert_allclose(regressor.coef_, data.coef[0], atol=0.15)


@pytest.mark.parametrize("censored_proportion", [0.5, 0.97])
def test_censored_weights_are_near_tobit_maximum_likelihood(censored_proportion):
    rng = np.random.default_rng(2)
    x = rng.normal(size=2000)
    uncensored = 50 + 10 * (x + rng.normal(size=2000))
    limit = np.quantile(uncensored, censored_proportion)
    y = uncensored.clip(limit)

    def negative_log_likelihood(parameters):
        intercept, weight, log_std = parameters
        z = (y - intercept - weight * x) / np.exp(log_std)
        return -np.where(y > limit, stats.norm.logpdf(z) - log_std, stats.norm.logcdf(z)).sum()

    tobit_estimates = optimize.minimize(negative_log_likelihood, [50, 10, 2.3]).x
    information = approx_hess(tobit_estimates, negative_log_likelihood)
    standard_error = np.linalg.inv(information)[1, 1] ** 0.5
    regressor = SparseMultiTaskRegressor(likelihood=Censored(lower=limit)).fit(x[:, None], y)
    assert regressor.coef_[0] == pytest.approx(tobit_estimates[1], abs=standard_error)
