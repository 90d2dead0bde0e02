"""VI, EP and NUTS against simulated truth, least squares and each other."""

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

X, Y, W = small_problem()
PAPERS = Model(priors.StudentT(), rank=1, noise="shared")


class Cauchy(priors.Prior):
    phi: float | None = priors.learnt(1.0)

    def gig(self, n_tasks, group_size):
        return 0.5, 0, self.phi


@pytest.mark.parametrize(
    ("guide", "n_active"), [("paper", 25), pytest.param("joint", 15, marks=pytest.mark.slow)]
)
def test_vi_recovers_the_structure_of_the_papers_simulation(guide, n_active):
    truth = paper_simulation(100, n_active=n_active)
    posterior = sbmtl.fit_vi(PAPERS, truth.X, truth.Y, guide=guide)
    assert posterior.relevance[truth.active].min() > posterior.relevance[~truth.active].max()
    signed = (posterior.task_correlation * np.sign(truth.task_covariance))[np.triu_indices(5, 1)]
    assert signed.min() > 0
    assert signed.mean() >= 0.5
    least_squares = truth.X_test @ np.linalg.lstsq(truth.X, truth.Y)[0]
    assert truth.signal_error(posterior.predict(truth.X_test)) < truth.signal_error(least_squares)


def test_acceleration_reaches_the_plain_bound_sooner_and_neither_falls():
    truth, model = paper_simulation(100, noise=1.0), PAPERS
    plain, fast = (
        sbmtl.fit_vi(
            model, truth.X, truth.Y, guide="paper", accelerate=flag, start="uniform", tol=1e-9
        ).elbo
        for flag in (False, True)
    )
    assert min(np.diff(plain).min(), np.diff(fast).min()) >= 0
    assert fast[-1] > plain[-1] - 1e-6
    assert len(fast) < len(plain) / 2


@pytest.mark.slow
def test_vi_keeps_fixed_hyperparameters_and_fills_in_the_rest():
    wishart = priors.InverseWishart(upsilon=3.0)
    model = Model(
        priors.GIG(omega=1.0),
        groups=[0, 0, 1, 1, 2, 2],
        group_covariance=wishart,
        tau=0.3,
        noise="shared",
    )
    learnt = sbmtl.fit_vi(model, X, Y).model
    assert (learnt.prior.omega, learnt.group_covariance.upsilon, learnt.tau) == (1.0, 3.0, 0.3)
    assert min(learnt.prior.chi, learnt.prior.phi, learnt.group_covariance.lambda_) > 0
    assert_allclose(learnt.noise_variance * Y.var(0).mean(), 0.25, rtol=0.3)


@pytest.mark.parametrize("method", ["vi", "ep"])
def test_a_users_variant_equals_its_built_in_twin(method):
    own, twin = (fit(method, X, Y, prior=prior) for prior in (Cauchy(), priors.StudentT(omega=0.5)))
    assert_allclose(own.coef, twin.coef, atol=1e-8)
    assert_allclose(own.model.prior.phi, twin.model.prior.phi, rtol=1e-5)


def test_custom_prior_under_ep_equals_the_same_gig():
    fixed = {"task_covariance": np.eye(3)}
    custom = fit("ep", X, Y, prior=priors.Custom(distributions.InverseGamma(0.02, 0.02)), **fixed)
    built_in = fit("ep", X, Y, prior=priors.VarianceGamma(omega=-0.02, chi=0.04), **fixed)
    assert_allclose(custom.lfsr, built_in.lfsr, atol=1e-4)


@pytest.mark.parametrize("name", ["ARD", "VarianceGamma", "GIG"])
def test_ep_learns_sparse_priors_that_beat_least_squares(name):
    posterior = fit("ep", X, Y, prior=getattr(priors, name)(), groups=[0, 0, 1, 2, 2, 2])
    design = np.column_stack([X, np.ones(40)])
    knowing_the_truth = np.linalg.lstsq(design[:, [0, 1, 6]], Y)[0][:2].T
    assert_allclose(posterior.coef[:, :2], knowing_the_truth, atol=0.02)
    least_squares = np.linalg.lstsq(design, Y)[0][2:6]
    assert np.abs(posterior.coef[:, 2:]).mean() < 0.3 * np.abs(least_squares).mean()


def test_each_method_explains_what_it_cannot_do():
    with pytest.raises(ValueError, match="StudentT"):
        sbmtl.fit_nuts(Model(priors.ARD()), X, Y)
    with pytest.raises(ValueError, match="fit_ep"):
        sbmtl.fit_nuts(Model(priors.SpikeAndSlab()), X, Y)
    with pytest.raises(ValueError, match='Use guide="groups"'):
        sbmtl.fit_vi(Model(priors.SpikeAndSlab()), X, Y, guide="paper")
    with pytest.raises(ValueError, match='Use guide="groups"'):
        sbmtl.fit_vi(
            Model(priors.ARD(), noise="correlated"), X, np.where(Y > 2, np.nan, Y), guide="joint"
        )


@pytest.mark.parametrize("method", ["vi", "ep"])
def test_covariates_are_not_shrunk(method):
    """With the other features given no room, the covariates get their least squares fit."""
    pinned = priors.StudentT(omega=1e3, phi=1e-6)
    posterior = fit(
        method,
        X + X[:, [0]],
        Y,
        options={"tol": 1e-6},
        prior=pinned,
        covariates=[0, 1],
        task_covariance=np.eye(3),
    )
    design = np.column_stack([(X + X[:, [0]])[:, :2], np.ones(40)])
    expected, errors, *_ = np.linalg.lstsq(design, Y)
    deviations = np.sqrt(np.outer(errors / 37, np.diag(np.linalg.inv(design.T @ design))[:2]))
    assert_allclose(posterior.coef[:, :2], expected[:2].T, atol=2e-3)
    assert_allclose(posterior.coef_std[:, :2], deviations, rtol=0.02)


@pytest.mark.slow
@pytest.mark.usefixtures("long_chains")
def test_vi_agrees_with_nuts():
    truth = paper_simulation(60, noise=1.0)
    vi = sbmtl.fit_vi(PAPERS, truth.X, truth.Y, guide="paper")
    nuts = sbmtl.fit_nuts(
        vi.model, truth.X, truth.Y, collapse=False, chains=2, draws=400, warmup=300
    )
    comparison = sbmtl.compare(vi, nuts)
    assert nuts.converged
    assert comparison.table.loc["W", "mean_difference"] <= 0.06
    assert 0.78 < comparison.table.loc["W", "std_ratio"] < 0.9
    assert comparison.health.loc["reference", "divergent_share"] < 0.01
    assert "log_scale" in str(comparison)
    with pytest.warns(UserWarning, match="models differ in tau"):
        sbmtl.compare(dataclasses.replace(vi, model=dataclasses.replace(vi.model, tau=9.0)), nuts)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["correlated", "mixed"])
def test_ep_agrees_with_nuts(kind):
    truth = simulate(60, 12, 3, 3, noise_correlation=0.5 * (kind == "correlated"), seed=1)
    targets, declaration = truth.Y.copy(), {"noise": "correlated"}
    if kind == "mixed":
        targets[:, 0], targets[::5, 1] = targets[:, 0] > 0, np.nan
        declaration = {"likelihood": ["probit", "gaussian", "gaussian"], "covariates": [5]}
    ep = fit("ep", truth.X, targets, **declaration)
    nuts = sbmtl.fit_nuts(
        ep.model, truth.X, targets, chains=2, draws=600, warmup=300, target_accept=0.95
    )
    weights = sbmtl.compare(ep, nuts).table.loc["W"]
    assert weights["mean_difference"] <= 0.15
    assert 0.8 < weights["std_ratio"] < 1.25
    scores = [posterior.log_predictive(truth.X, targets) for posterior in (ep, nuts)]
    assert_allclose(*scores, atol=0.02)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:NUTS did not converge")  # the chains are short
@pytest.mark.usefixtures("long_chains")
def test_every_nuts_chain_finds_the_weights_when_hyperparameters_are_sampled():
    short = {"chains": 4, "warmup": 150, "draws": 100, "collapse": False}
    posterior = fit("nuts", X, Y, options=short, prior=priors.StudentT(), rank=None)
    by_chain = posterior.to_arviz()["posterior"]["W"].mean("draw").values
    reference = fit("ep", X, Y, prior=priors.StudentT())
    assert np.abs((by_chain - reference.coef) / posterior.coef_std).mean((1, 2)).max() < 0.4


def test_log_predictive_and_the_arviz_groups_match_scipy():
    posterior = fit("ep", X, Y, noise="correlated")
    mean, std = posterior.predict(X, return_std=True)
    assert_allclose(posterior.log_predictive(X, Y), stats.norm(mean, std).logpdf(Y).mean())
    tree = posterior.to_arviz(X, Y, by="row")
    draw = tree["posterior"].to_dataset().isel(chain=1, draw=2)
    residuals = Y - X @ draw["W"].values.T - draw["mu"].values
    expected = stats.multivariate_normal(cov=posterior.noise_covariance).logpdf(residuals)
    assert_allclose(tree["log_likelihood"]["Y"][1, 2], expected)
    assert_allclose(tree["posterior_predictive"]["Y"].std(("chain", "draw")), std, rtol=0.12)
    assert expected.sum() - 30 < az.loo(tree).elpd < expected.sum() + 10


def test_duplicate_columns_share_their_weight():
    posterior = fit("ep", np.column_stack([X[:, :5], -3 * X[:, 0]]), Y)
    assert_allclose(posterior.coef[:, 0], -3 * posterior.coef[:, 5])
    assert_allclose(2 * posterior.coef[:, 0], fit("ep", X[:, :5], Y).coef[:, 0], atol=0.01)
    assert_array_equal(posterior.support(), [0, 1, 0, 0, 0, 0])
    assert sorted(posterior.signals()["features"]) == [["x0", "x5"], ["x1"]]
    assert posterior.to_arviz()["posterior"]["gamma"].shape[-1] == len(posterior.relevance) == 6


@pytest.mark.slow
@pytest.mark.parametrize("collapse", [True, False])
@pytest.mark.filterwarnings("ignore:Through sample_weight or copies")
def test_nuts_counts_frequencies(collapse):
    counts, prior = np.resize([0, 0, 1, 7], 40), priors.Laplace(chi=4.0)
    fixed = {"prior": prior, "task_covariance": np.eye(3), "noise_variance": 0.1}
    weighted = fit("nuts", X, Y, counts, options={"collapse": collapse}, **fixed)
    repeated = fit("ep", X.repeat(counts, 0), Y.repeat(counts, 0), **fixed)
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
