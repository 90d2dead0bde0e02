"""These test the priors that are written as NumPyro statements, under EP and VI."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from declared import STATEMENT_PRIORS
from helpers import mostly_full
from numpy.testing import assert_allclose
from numpyro.infer import Trace_ELBO
from scipy import special, stats
from sklearn.exceptions import ConvergenceWarning

import sbmtl
from sbmtl import Model, priors
from sbmtl.datasets import simulate
from sbmtl.inference.conditionals import statement_search
from sbmtl.inference.numerics import statement_guide

pytestmark = pytest.mark.slow

X, Y = simulate(60, 8, 2, 3)[:2]
PLAIN = {"rank": 0, "hold_scale": True, "noise": "per_task"}
METHODS = {"ep": sbmtl.fit_ep, "vi": sbmtl.fit_vi}


class GlobalLocalHorseshoe(priors.Prior):
    """This is a horseshoe as researchers write it. The model also has a site named ``tau``."""

    def sample_precisions(self, n_tasks, group_sizes):
        tau = numpyro.sample("tau", dist.HalfNormal(0.5))
        with numpyro.plate("groups", len(group_sizes)):
            return (tau * numpyro.sample("local", dist.HalfCauchy(1.0))) ** -2


class EquivalentHorseshoe(priors.Horseshoe):
    scale: float | None = priors.learnt(0.3, prior=dist.HalfNormal(0.5))


class IndependentLogNormals(priors.Prior):
    def sample_precisions(self, n_tasks, group_sizes):
        return numpyro.sample("g", dist.LogNormal(3.0, 1.5).expand(group_sizes.shape).to_event(1))


def distance(posterior, reference):
    return np.abs((posterior.coef - reference.coef) / reference.coef_std).mean()


@pytest.mark.parametrize("method", ["ep", "vi", pytest.param("nuts", marks=pytest.mark.full)])
def test_statements_give_the_fit_of_the_same_prior_as_a_density(method):
    reference = sbmtl.fit_ep(Model(EquivalentHorseshoe(), **PLAIN), X, Y)
    posterior = getattr(sbmtl, f"fit_{method}")(Model(GlobalLocalHorseshoe(), **PLAIN), X, Y)
    assert distance(posterior, reference) < 0.15
    assert 0.85 < np.median(posterior.coef_std / reference.coef_std) < 1.15

    draws = posterior.to_arviz()["posterior"]
    assert_allclose(draws["gamma"], (draws["prior_tau"] * draws["local"]).values ** -2, rtol=1e-6)
    null_feature = np.abs(reference.coef).sum(0).argmin()
    sizes = np.abs(draws["W"].values[:, :, 0, null_feature]).ravel()
    assert stats.spearmanr(sizes, draws["scale"].values[..., null_feature].ravel())[0] > 0.5


@pytest.mark.parametrize("method", METHODS)
def test_the_groups_of_statements_are_in_the_models_order(method):
    """Groups of different sizes are fitted in another order. Each has its own known variance."""

    class OnlySecondAndLast(priors.Prior):
        def sample_precisions(self, n_tasks, group_sizes):
            noise = numpyro.sample("noise", dist.Normal(0, 0.1).expand([5]).to_event(1))
            return jnp.exp(noise + np.array([20, 0, 20, 20, 0]))

    groups = list("aaabccde")
    model = Model(OnlySecondAndLast(), groups=groups, group_covariance=None, **PLAIN)
    is_free = np.abs(METHODS[method](model, X, Y).coef).max(0) > 1e-3
    assert is_free.tolist() == [group in "be" for group in groups]


def test_the_elbo_is_that_of_numpyro_and_of_the_same_density():
    declaration = {"task_covariance": np.eye(2), "noise": "per_task"}
    vi = sbmtl.fit_vi(Model(IndependentLogNormals(), **declaration), X, Y)
    as_density = Model(priors.Custom(dist.LogNormal(3.0, 1.5)), **declaration)
    exact_factors = sbmtl.fit_vi(as_density, X, Y, guide="groups")
    assert vi.elbo[-1] == pytest.approx(exact_factors.elbo[-1], abs=0.3)

    with jax.enable_x64(True):
        loss = jax.jit(
            lambda key: Trace_ELBO(2000).loss(key, {}, vi.model, vi.guide, *vi.standardize(X, Y))
        )
        assert -float(loss(jax.random.key(0))) == pytest.approx(vi.elbo[-1], abs=0.3)


@pytest.mark.parametrize("method", METHODS)
def test_a_fit_that_is_cut_short_has_not_converged(method):
    with pytest.warns(ConvergenceWarning):
        posterior = METHODS[method](Model(GlobalLocalHorseshoe(), **PLAIN), X, Y, max_iter=3)
    assert not posterior.converged


@pytest.mark.parametrize("method", mostly_full(METHODS, in_ci=["ep"]))
def test_statements_work_with_mixed_and_missing_targets_and_the_default_parts(method, tmp_path):
    data = simulate(150, 8, 2, 2, r_squared=0.6)
    Y = np.column_stack([data.Y[:, 0] > 0, data.Y[:, 1]])
    Y[::7, 1] = np.nan
    parts = {"likelihood": ["probit", "gaussian"], "task_specific": True, "background": True}
    model = Model(GlobalLocalHorseshoe(), prior_weights=np.linspace(1, 2, 8), **parts)
    posterior = METHODS[method](model, data.X, Y)
    reference = METHODS[method](dataclasses.replace(model, prior=priors.Horseshoe()), data.X, Y)
    assert distance(posterior, reference) < 0.2
    assert posterior.support().tolist() == data.active.tolist()

    posterior.save(tmp_path / "model.nc")
    loaded = sbmtl.load(tmp_path / "model.nc")
    assert_allclose(loaded.coef, posterior.coef)
    assert np.isfinite(loaded.to_arviz()["posterior"]["log_gamma"]).all()


def test_many_values_get_an_independent_guide_and_a_notice(monkeypatch):
    model = Model(GlobalLocalHorseshoe(), **PLAIN)
    correlated = sbmtl.fit_ep(model, X, Y)
    monkeypatch.setattr(statement_guide, "MAX_SEARCHED_VALUES", 0)
    monkeypatch.setattr(statement_search, "MAX_CORRELATED_VALUES", 0)
    independent = sbmtl.fit_ep(model, X, Y)
    assert distance(independent, correlated) < 0.1
    assert any("independent" in notice for notice in independent.notices)
    assert not any("independent" in notice for notice in correlated.notices)


@pytest.mark.full
def test_correlations_from_the_curvature_come_near_those_that_are_searched_for(monkeypatch):
    data = simulate(80, 40, 3, 4)
    model = Model(STATEMENT_PRIORS["random walk"], **PLAIN)
    searched = sbmtl.fit_ep(model, data.X, data.Y)
    monkeypatch.setattr(statement_guide, "MAX_SEARCHED_VALUES", 0)
    monkeypatch.setattr(statement_search, "_MIN_GAIN_OF_CORRELATIONS", 0)
    assert distance(sbmtl.fit_ep(model, data.X, data.Y), searched) < 0.15


def test_vi_holds_the_size_of_a_covariance_whose_shape_it_learns():
    data = simulate(200, 30, 3, 30, rank=1, r_squared=0.7)
    model = Model(priors.Laplace(chi=50.0), hold_scale=True, noise="per_task")
    vi = sbmtl.fit_vi(model, data.X, data.Y)
    assert distance(vi, sbmtl.fit_ep(model, data.X, data.Y)) < 0.15
    assert np.abs(vi.task_correlation[0, 1]) > 0.5
    draws = vi.to_arviz()["posterior"]
    assert (draws["scale"] * draws["gamma"]).mean() == pytest.approx(1, abs=0.1)


@pytest.mark.usefixtures("float64")
def test_the_table_is_interpolated_smoothly_and_extended_at_both_ends():
    points = np.arange(-10.0, 10.5, 0.5)
    table = statement_guide.LogBayesFactors(-special.softplus(points)[:, None], -10.0, 0.5)
    log_variances = np.linspace(-30, 30, 1001)[:, None]
    assert_allclose(table.at(log_variances), -special.softplus(log_variances), atol=2e-3)


def test_other_methods_refuse_statements():
    with pytest.raises(ValueError, match="fit_ep or fit_vi or fit_nuts can"):
        sbmtl.fit_gibbs(Model(GlobalLocalHorseshoe()), X, Y)
    with pytest.raises(ValueError, match=r'statements\. Use guide="groups"'):
        sbmtl.fit_vi(Model(GlobalLocalHorseshoe()), X, Y, guide="paper")


@pytest.mark.full
@pytest.mark.parametrize("name", STATEMENT_PRIORS)
def test_ep_and_vi_agree_with_nuts(name):
    data = simulate(60, 10, 2, 3, seed=5)
    model = Model(STATEMENT_PRIORS[name], **PLAIN)
    nuts = sbmtl.fit_nuts(model, data.X, data.Y, chains=2, target_accept=0.97)
    for fit in METHODS.values():
        assert distance(fit(model, data.X, data.Y), nuts) < 0.15
