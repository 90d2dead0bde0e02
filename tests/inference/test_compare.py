"""``compare`` takes several kinds of reference, and says whether and why two fits differ."""

import dataclasses

import arviz as az
import jax
import numpy as np
import pytest
import xarray as xr
from helpers import small_problem
from numpyro import handlers, infer
from numpyro.infer.reparam import TransformReparam

import sbmtl
from sbmtl.inference.posterior.weights import SampledWeights


@pytest.mark.full
@pytest.mark.usefixtures("float64")
def test_compare_takes_a_users_numpyro_run_or_its_tree():
    # The columns have very different units, so a mistake in scaling would show.
    X, Y, _ = small_problem()
    X = X * [1, 10, 100, 1, 1, 1] + 5
    Y = Y * [1, 30, 0.1]
    model = sbmtl.Model(
        sbmtl.priors.Laplace(),
        rank=0,
        covariates=[5],
        groups=[0, 0, 1, 2, 3, 4],
        group_covariance={0: [[2, 1], [1, 1]]},
    )
    vi = sbmtl.fit_vi(model, X, Y)
    program = handlers.reparam(vi.model, config={"W": TransformReparam()})
    run = infer.MCMC(infer.NUTS(program), num_warmup=300, num_samples=600, progress_bar=False)
    run.run(jax.random.key(0), *vi.standardize(X, Y))

    table = sbmtl.compare(vi, run).table
    assert (table.loc[["W", "mu"], "mean_difference"] < 0.2).all()
    typical_std_error = abs(np.log(table.loc["W", "std_ratio"]))
    worst_std_error = abs(np.log(table.loc["W", "worst_std_ratio"]))
    assert typical_std_error < worst_std_error < 0.5

    assert np.allclose(sbmtl.compare(vi, az.from_numpyro(run)).table, table)
    assert sbmtl.compare(vi, vi.to_arviz(seed=1)).table.loc["W", "mean_difference"] < 0.05
    with pytest.raises(TypeError, match="ArviZ tree"):
        sbmtl.compare(vi, run.get_samples())


def correlated_data():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(50, 4))
    X[:, 1] = X[:, 0] + 0.3 * X[:, 1]
    return X, X[:, [0, 3]] + X[:, [1]] + rng.normal(size=(50, 2))


MODEL = sbmtl.Model(sbmtl.priors.Laplace(chi=2.0), task_covariance=np.eye(2), noise_variance=0.3)


@pytest.fixture(scope="module")
def gibbs():
    return sbmtl.fit_gibbs(MODEL, *correlated_data(), chains=2, draws=300)


@pytest.mark.slow
def test_two_runs_of_a_sampler_agree(gibbs):
    second = sbmtl.fit_gibbs(MODEL, *correlated_data(), chains=2, draws=300, seed=1)
    comparison = sbmtl.compare(second, gibbs)
    assert comparison.agrees
    assert str(comparison).endswith("The two fits agree within Monte Carlo error.")
    assert list(comparison.table.index) == ["W", "mu", "log_scale", "shrinkage"]


@pytest.mark.slow
def test_the_verdict_blames_correlated_features_and_names_their_weights(gibbs):
    vi = sbmtl.fit_vi(MODEL, *correlated_data(), guide="groups")
    comparison = sbmtl.compare(vi, gibbs)
    assert not comparison.agrees
    assert "disagree in W" in comparison.verdict
    assert "correlated features" in comparison.verdict
    worst = comparison.worst_weights.head(4)
    assert set(worst.index.get_level_values("feature")) == {"x0", "x1"}
    assert worst.loc[("x1", "y0"), "mean"] == vi.coef[0, 1]
    assert worst.loc[("x1", "y0"), "std_ratio"] == vi.coef_std[0, 1] / gibbs.coef_std[0, 1]


@pytest.mark.full
def test_the_verdict_blames_a_point_estimate():
    X, Y = correlated_data()
    model = sbmtl.Model(sbmtl.priors.Laplace(chi=2.0), task_covariance=np.eye(2), noise="per_task")
    ep = sbmtl.fit_ep(model, X[:7], Y[:7])
    with pytest.warns(UserWarning, match="models differ"):
        comparison = sbmtl.compare(ep, sbmtl.fit_gibbs(model, X[:7], Y[:7], chains=2, draws=600))
    assert "ep has a point estimate of the noise" in comparison.verdict


@pytest.mark.slow
def test_a_sampler_that_says_it_converged_is_not_trusted_where_it_has_not_mixed(gibbs):
    # One chain's intercepts are moved, after the sampler has judged itself.
    fit = gibbs._fit
    draws = fit.weights.draw(np.random.default_rng(0), None).copy()
    draws[0, ..., -1] += 0.1
    stuck = sbmtl.Posterior(dataclasses.replace(fit, weights=SampledWeights(draws)))
    comparison = sbmtl.compare(gibbs, stuck)
    assert stuck.converged
    assert not comparison.agrees
    assert "the reference have not mixed in mu, which cannot be judged" in comparison.verdict
    assert "says that it converged" in comparison.verdict
    assert "agree within Monte Carlo error in W" in comparison.verdict


@pytest.mark.slow
def test_divergences_leave_nothing_to_judge(gibbs):
    tree = gibbs.to_arviz()
    tree["sample_stats"]["diverging"] = xr.DataArray(
        np.arange(600).reshape(2, 300) < 60, dims=("chain", "draw")
    )
    assert sbmtl.compare(gibbs, tree).verdict.startswith("Nothing can be judged, as 10.0%")
