"""Tests of VI, EP and NUTS against the simulated truth, least squares and each other."""

import dataclasses

import arviz as az
import numpy as np
import pytest
from helpers import fit, small_problem
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import distributions
from scipy import stats
from sklearn.exceptions import ConvergenceWarning

import sbmtl
from sbmtl import Model, priors
from sbmtl.datasets import paper_simulation, simulate

# There are 40 rows, 6 features and 3 tasks. Only the first two features have an effect, and the
# noise has the variance 0.25.
X, Y, _ = small_problem()
PAPERS_MODEL = Model(priors.StudentT(), rank=1, noise="shared")


class Cauchy(priors.Prior):
    """This is a user's own variant of the GIG prior, which equals ``StudentT(omega=0.5)``."""

    phi: float | None = priors.learnt(1.0)

    def gig(self, n_tasks, group_size):
        return 0.5, 0, self.phi


@pytest.mark.parametrize(
    ("guide", "n_active"), [("paper", 25), pytest.param("joint", 15, marks=pytest.mark.slow)]
)
def test_vi_recovers_the_structure_of_the_papers_simulation(guide, n_active):
    data = paper_simulation(100, n_active=n_active)
    posterior = sbmtl.fit_vi(PAPERS_MODEL, data.X, data.Y, guide=guide)
    assert posterior.relevance[data.active].min() > posterior.relevance[~data.active].max()

    # Each correlation between two tasks is positive here if it has the true sign.
    aligned_correlations = posterior.task_correlation * np.sign(data.task_covariance)
    aligned_correlations = aligned_correlations[np.triu_indices(5, 1)]
    assert aligned_correlations.min() > 0
    assert aligned_correlations.mean() >= 0.5

    least_squares_error = data.signal_error(data.X_test @ np.linalg.lstsq(data.X, data.Y)[0])
    assert data.signal_error(posterior.predict(data.X_test)) < least_squares_error


def test_acceleration_reaches_the_same_elbo_sooner_and_the_elbo_never_falls():
    data = paper_simulation(100, noise=1.0)
    options = {"guide": "paper", "start": "uniform", "tol": 1e-9}
    plain = sbmtl.fit_vi(PAPERS_MODEL, data.X, data.Y, accelerate=False, **options).elbo
    accelerated = sbmtl.fit_vi(PAPERS_MODEL, data.X, data.Y, accelerate=True, **options).elbo
    assert np.diff(plain).min() >= 0
    assert np.diff(accelerated).min() >= 0
    assert accelerated[-1] > plain[-1] - 1e-6
    assert len(accelerated) < len(plain) / 2


@pytest.mark.slow
def test_vi_keeps_fixed_hyperparameters_and_fills_in_the_others():
    declared = Model(
        priors.GIG(omega=1.0),
        groups=[0, 0, 1, 1, 2, 2],
        group_covariance=priors.InverseWishart(upsilon=3.0),
        tau=0.3,
        noise="shared",
    )
    fitted = sbmtl.fit_vi(declared, X, Y).model
    assert fitted.prior.omega == 1.0
    assert fitted.group_covariance.upsilon == 3.0
    assert fitted.tau == 0.3
    assert min(fitted.prior.chi, fitted.prior.phi, fitted.group_covariance.lambda_) > 0
    assert_allclose(fitted.noise_variance * Y.var(0).mean(), 0.25, rtol=0.3)


@pytest.mark.parametrize("method", ["vi", "ep"])
def test_a_users_variant_equals_the_same_built_in_prior(method):
    variant = fit(method, X, Y, prior=Cauchy())
    built_in = fit(method, X, Y, prior=priors.StudentT(omega=0.5))
    assert_allclose(variant.coef, built_in.coef, atol=1e-8)
    assert_allclose(variant.model.prior.phi, built_in.model.prior.phi, rtol=1e-5)


def test_a_custom_prior_under_ep_equals_the_same_gig():
    custom_prior = priors.Custom(distributions.InverseGamma(0.02, 0.02))
    built_in_prior = priors.VarianceGamma(omega=-0.02, chi=0.04)
    custom = fit("ep", X, Y, prior=custom_prior, task_covariance=np.eye(3))
    built_in = fit("ep", X, Y, prior=built_in_prior, task_covariance=np.eye(3))
    assert_allclose(custom.lfsr, built_in.lfsr, atol=1e-4)


@pytest.mark.parametrize("name", ["ARD", "VarianceGamma", "GIG"])
def test_ep_learns_sparse_priors_that_beat_least_squares(name):
    posterior = fit("ep", X, Y, prior=getattr(priors, name)(), groups=[0, 0, 1, 2, 2, 2])
    design = np.column_stack([X, np.ones(40)])

    # The active weights are those of least squares on the active features and the intercept.
    oracle_weights = np.linalg.lstsq(design[:, [0, 1, 6]], Y)[0][:2].T
    assert_allclose(posterior.coef[:, :2], oracle_weights, atol=0.02)

    # The inactive weights are far smaller than those of least squares on all the features.
    unshrunk_weights = np.linalg.lstsq(design, Y)[0][2:6]
    assert np.abs(posterior.coef[:, 2:]).mean() < 0.3 * np.abs(unshrunk_weights).mean()


def test_each_method_explains_what_it_cannot_do():
    with pytest.raises(ValueError, match="StudentT"):
        sbmtl.fit_nuts(Model(priors.ARD()), X, Y)
    with pytest.raises(ValueError, match="fit_ep"):
        sbmtl.fit_nuts(Model(priors.SpikeAndSlab()), X, Y)
    with pytest.raises(ValueError, match='Use guide="groups"'):
        sbmtl.fit_vi(Model(priors.SpikeAndSlab()), X, Y, guide="paper")
    incomplete_Y = np.where(Y > 2, np.nan, Y)
    with pytest.raises(ValueError, match='Use guide="groups"'):
        sbmtl.fit_vi(Model(priors.ARD(), noise="correlated"), X, incomplete_Y, guide="joint")


@pytest.mark.parametrize("method", ["vi", "ep"])
def test_covariates_get_their_least_squares_fit_if_no_other_feature_can_act(method):
    correlated_X = X + X[:, [0]]
    posterior = fit(
        method,
        correlated_X,
        Y,
        options={"tol": 1e-6},
        prior=priors.StudentT(omega=1e3, phi=1e-6),  # this holds every other weight at zero
        covariates=[0, 1],
        task_covariance=np.eye(3),
    )
    design = np.column_stack([correlated_X[:, :2], np.ones(40)])
    weights, squared_errors, *_ = np.linalg.lstsq(design, Y)
    noise_variances = squared_errors / (40 - 3)
    variance_factors = np.diag(np.linalg.inv(design.T @ design))[:2]
    standard_errors = np.sqrt(np.outer(noise_variances, variance_factors))
    assert_allclose(posterior.coef[:, :2], weights[:2].T, atol=2e-3)
    assert_allclose(posterior.coef_std[:, :2], standard_errors, rtol=0.02)


@pytest.mark.slow
@pytest.mark.usefixtures("long_chains")
def test_vi_agrees_with_nuts():
    data = paper_simulation(60, noise=1.0)
    vi = sbmtl.fit_vi(PAPERS_MODEL, data.X, data.Y, guide="paper")
    nuts = sbmtl.fit_nuts(vi.model, data.X, data.Y, collapse=False, chains=2, draws=400, warmup=300)
    comparison = sbmtl.compare(vi, nuts)
    assert nuts.converged
    assert comparison.table.loc["W", "mean_difference"] <= 0.06
    assert 0.78 < comparison.table.loc["W", "std_ratio"] < 0.9
    assert comparison.health.loc["reference", "divergent_share"] < 0.01
    assert "log_scale" in str(comparison)

    different_model = dataclasses.replace(vi.model, tau=9.0)
    with_different_model = sbmtl.Posterior(dataclasses.replace(vi._fit, model=different_model))
    with pytest.warns(UserWarning, match="models differ in tau"):
        sbmtl.compare(with_different_model, nuts)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["correlated", pytest.param("mixed", marks=pytest.mark.full)])
def test_ep_agrees_with_nuts(case):
    noise_correlation = 0.5 if case == "correlated" else 0.0
    data = simulate(60, 12, 3, 3, noise_correlation=noise_correlation, seed=1)
    targets = data.Y.copy()
    if case == "correlated":
        declaration = {"noise": "correlated"}
    else:
        targets[:, 0] = targets[:, 0] > 0
        targets[::5, 1] = np.nan
        declaration = {"likelihood": ["probit", "gaussian", "gaussian"], "covariates": [5]}
    ep = fit("ep", data.X, targets, **declaration)
    nuts = sbmtl.fit_nuts(
        ep.model, data.X, targets, chains=2, draws=600, warmup=300, target_accept=0.95
    )

    weight_comparison = sbmtl.compare(ep, nuts).table.loc["W"]
    assert weight_comparison["mean_difference"] <= 0.15
    assert 0.8 < weight_comparison["std_ratio"] < 1.25
    ep_score = ep.log_predictive(data.X, targets)
    nuts_score = nuts.log_predictive(data.X, targets)
    assert_allclose(ep_score, nuts_score, atol=0.02)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:NUTS did not converge")  # the chains are short
@pytest.mark.usefixtures("long_chains")
def test_every_nuts_chain_finds_the_weights_when_hyperparameters_are_sampled():
    short_chains = {"chains": 4, "warmup": 150, "draws": 100, "collapse": False}
    nuts = fit("nuts", X, Y, options=short_chains, prior=priors.StudentT(), rank=None)
    ep = fit("ep", X, Y, prior=priors.StudentT())
    chain_means = nuts.to_arviz()["posterior"]["W"].mean("draw").values
    distances = np.abs((chain_means - ep.coef) / nuts.coef_std)
    assert distances.mean((1, 2)).max() < 0.4


def test_log_predictive_and_the_arviz_groups_match_scipy():
    posterior = fit("vi", X, Y, options={"guide": "joint"}, noise="correlated")
    mean, std = posterior.predict(X, return_std=True)
    assert_allclose(posterior.log_predictive(X, Y), stats.norm(mean, std).logpdf(Y).mean())

    tree = posterior.to_arviz(X, Y, by="row")
    draw = tree["posterior"].to_dataset().isel(chain=1, draw=2)
    residuals = Y - X @ draw["W"].values.T - draw["mu"].values
    log_likelihoods = stats.multivariate_normal(cov=posterior.noise_covariance).logpdf(residuals)
    assert_allclose(tree["log_likelihood"]["Y"][1, 2], log_likelihoods)
    assert_allclose(tree["posterior_predictive"]["Y"].std(("chain", "draw")), std, rtol=0.12)
    assert log_likelihoods.sum() - 30 < az.loo(tree).elpd < log_likelihoods.sum() + 10


def test_duplicate_columns_share_their_weight():
    posterior = fit("ep", np.column_stack([X[:, :5], -3 * X[:, 0]]), Y)
    without_duplicate = fit("ep", X[:, :5], Y)
    assert_allclose(posterior.coef[:, 0], -3 * posterior.coef[:, 5])
    assert_allclose(2 * posterior.coef[:, 0], without_duplicate.coef[:, 0], atol=0.01)
    assert_array_equal(posterior.support(), [0, 1, 0, 0, 0, 0])
    assert sorted(posterior.signals()["features"]) == [["x0", "x5"], ["x1"]]
    assert posterior.to_arviz()["posterior"]["gamma"].shape[-1] == len(posterior.relevance) == 6


@pytest.mark.full
@pytest.mark.parametrize("collapse", [True, False])
@pytest.mark.filterwarnings("ignore:Through sample_weight or copies")
def test_nuts_takes_sample_weights_as_frequencies(collapse):
    counts = np.resize([0, 0, 1, 7], 40)
    declaration = {
        "prior": priors.Laplace(chi=4.0),
        "task_covariance": np.eye(3),
        "noise_variance": 0.1,
    }
    weighted = fit("nuts", X, Y, counts, options={"collapse": collapse}, **declaration)
    repeated = fit("ep", X.repeat(counts, 0), Y.repeat(counts, 0), **declaration)
    assert np.abs((weighted.coef - repeated.coef) / repeated.coef_std).mean() < 0.1
    assert np.median(weighted.coef_std / repeated.coef_std) == pytest.approx(1, abs=0.1)


@pytest.mark.slow
def test_nuts_says_when_it_has_not_converged():
    with pytest.warns(ConvergenceWarning, match="largest R-hat"):
        posterior = fit("nuts", X, Y, options={"warmup": 3, "draws": 10, "chains": 2})
    assert not posterior.converged


def test_ep_says_when_its_task_covariance_is_not_the_declared_form():
    assert "tau sets only its size" in fit("ep", X, Y, rank=1, tau=0.3).notices[0]
    assert fit("ep", X, Y, tau=0.3).notices == ()
