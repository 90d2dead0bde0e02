"""Hyperpriors, priors by group, annotations, coupled priors and the graphical lasso."""

import math
from functools import partial

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.infer import Predictive
from priors import chain
from scipy import integrate, stats

import sbmtl
from sbmtl import Model, plots, priors
from sbmtl.datasets import simulate
from sbmtl.models._numpyro.sites import SparseInverse

X, Y = simulate(60, 8, 2, 3)[:2]
BRIEF = {"nuts": {"chains": 1, "warmup": 250, "draws": 300}, "gibbs": {"chains": 2, "draws": 400}}
SAMPLERS = [pytest.param(name, marks=pytest.mark.slow) for name in BRIEF]
SPARSE = priors.VarianceGamma()


def fit(method, model, X=X, Y=Y):
    name, _, guide = method.partition(" ")
    options = {"guide": guide} if guide else BRIEF.get(name, {})
    return getattr(sbmtl, f"fit_{name}")(model, X, Y, **options)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ep", "vi groups", "vi paper", *SAMPLERS])
def test_a_declared_hyperprior_holds_its_hyperparameter(method):
    class Held(priors.Prior):
        chi: float | None = priors.learnt(2.5, prior=dist.LogNormal(math.log(3), 0.05))

        def gig(self, n_tasks, group_size):
            return -1.0, self.chi, 0

    free = sbmtl.fit_ep(Model(priors.Laplace(), rank=0, hold_scale=True), X, Y).model.prior.chi
    found = fit(method, Model(Held(), rank=0, hold_scale=True))
    chi = found.model.prior.chi or found.to_arviz()["posterior"]["chi"].mean()
    assert free > 10
    assert 3 < chi < 3.15


def test_the_program_draws_a_hyperprior_within_its_bounds():
    class Cut(priors.Prior):
        chi: float | None = priors.learnt(1.0, low=0.5, high=2, prior=dist.Exponential(1.0))

        def gig(self, n_tasks, group_size):
            return -1.0, self.chi, 0

    draws = Predictive(Model(Cut(), rank=0), num_samples=1000)(jax.random.key(0), X, n_tasks=1)
    assert stats.kstest(draws["chi"], stats.truncexpon(1.5, 0.5).cdf).pvalue > 0.01


@pytest.mark.parametrize("method", ["ep", "vi"])
def test_a_hyperparameter_at_its_bound_is_named(method):
    class Bounded(priors.Prior):
        chi: float | None = priors.learnt(1.0, high=2.0)

        def gig(self, n_tasks, group_size):
            return -1.0, self.chi, 0

    assert "Bounded to the most extreme chi" in repr(fit(method, Model(Bounded(), rank=0)))
    assert "bound" not in repr(fit(method, Model(priors.Laplace(), rank=0)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", ["ep", "vi groups", pytest.param("vi joint", marks=pytest.mark.slow), *SAMPLERS]
)
def test_each_group_gets_its_own_prior(method):
    data = simulate(60, 6, 2, 6, r_squared=0.9)
    frame = pd.DataFrame(data.X, columns=list("abcdef"))
    tight = priors.Custom(dist.LogNormal(20.0, 1.0))
    prior = priors.ByGroup({("a", 1): tight, "f": tight}, default=priors.Laplace())
    found = fit(method, Model(prior, rank=0, hold_scale=True, noise="per_task"), frame, data.Y)
    assert_array_equal(np.abs(found.coef).max(0) < 1e-3, [True, True, False, False, False, True])


def test_the_parts_of_a_prior_learn_their_own_scales(tmp_path):
    rng = np.random.default_rng(0)
    X, std = rng.normal(size=(400, 80)), np.repeat([1.0, 0.2], 40)
    Y = X @ (std * rng.normal(size=(2, 80))).T + rng.normal(size=(400, 2))
    prior = priors.ByGroup({range(40): priors.Laplace()}, default=priors.Laplace())
    sbmtl.fit_ep(Model(prior), X, Y).save(tmp_path / "model.nc")
    small, large = sbmtl.load(tmp_path / "model.nc").model.prior.parts
    assert 12 < small.chi / large.chi < 50


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ep", "vi", pytest.param("gibbs", marks=pytest.mark.slow)])
def test_annotations_are_matched_by_name_and_learnt(method, tmp_path):
    data, rng = simulate(120, 200, 4, 14, seed=3), np.random.default_rng(0)
    names = [f"gene{j}" for j in range(200)]
    marks = {"coding": data.active | (rng.random(200) < 0.1), "noise": rng.normal(size=200)}
    table = pd.DataFrame(marks, names).sample(frac=1, random_state=0)
    prior = priors.SpikeAndSlab() if method == "gibbs" else SPARSE
    found, plain = (
        fit(
            method,
            Model(prior, annotations=own, noise="per_task"),
            pd.DataFrame(data.X, columns=names),
            data.Y,
        )
        for own in (table, None)
    )
    found.save(tmp_path / "model.nc")
    effects = sbmtl.load(tmp_path / "model.nc").annotation_effects
    assert effects["coding"] > 2
    assert abs(effects["noise"]) < 2 / np.sqrt(14)  # two standard errors
    assert np.sum((found.coef - data.coef) ** 2) < np.sum((plain.coef - data.coef) ** 2)


@pytest.mark.parametrize("method", ["ep", "vi", pytest.param("gibbs", marks=pytest.mark.slow)])
def test_annotations_decide_between_the_near_copies_in_a_set(method):
    """Ten annotated features have effects. The first has a near copy with no annotation."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 60))
    X[:, -1] = X[:, 0] + 0.01 * X[:, -1]
    Y = X[:, :10] @ rng.choice([-0.5, 0.5], (10, 2)) + rng.normal(size=(200, 2))
    posterior = fit(method, Model(SPARSE, annotations=1.0 * (np.arange(60) < 10)), X, Y)
    assert posterior.pip[0] > 0.85
    assert posterior.pip[-1] < 0.2


def test_r2d2_explains_a_beta_distributed_variance():
    groups = {"groups": [0, 0, 0, 1, 2, 3, 4, 4], "group_covariance": None}
    model = Model(priors.R2D2(a=2, b=5), rank=0, hold_scale=True, **groups)
    draws = Predictive(model, num_samples=2000)(jax.random.key(0), X, n_tasks=1)
    assert (
        stats.kstest(draws["scale"] @ np.array([3, 1, 1, 1, 2]), stats.beta(2, 5).cdf).pvalue > 0.01
    )


class Global(priors.Prior):
    """A horseshoe as researchers write it, with a site that has the name of one of the model's."""

    def sample_precisions(self, n_tasks, group_sizes):
        tau = numpyro.sample("tau", dist.HalfNormal(0.5))
        with numpyro.plate("groups", len(group_sizes)):
            return (tau * numpyro.sample("local", dist.HalfCauchy(1.0))) ** -2


@pytest.mark.slow
def test_vi_and_nuts_fit_a_coupled_prior_as_ep_fits_its_independent_twin():
    class Twin(priors.Horseshoe):
        scale: float | None = priors.learnt(0.3, prior=dist.HalfNormal(0.5))

    held = {"rank": 0, "hold_scale": True, "noise": "per_task"}
    twin = sbmtl.fit_ep(Model(Twin(), **held), X, Y)
    for method in ("vi", "nuts"):
        found = fit(method, Model(Global(), **held))
        assert np.abs((found.coef - twin.coef) / twin.coef_std).mean() < 0.15
        assert 0.85 < np.median(found.coef_std / twin.coef_std) < 1.15
        assert {"prior_tau", "local"} <= set(found.to_arviz()["posterior"])


@pytest.mark.parametrize("method", ["ep", "gibbs", "vi groups"])
def test_the_other_methods_refuse_a_coupled_prior(method):
    with pytest.raises(ValueError, match=r'fit_vi or fit_nuts can|Use guide="auto"'):
        fit(method, Model(Global()))


@pytest.mark.parametrize(
    ("name", "body", "advice"),
    [
        (
            "precision",
            lambda s, p, d: dist.Gamma(1.0, numpyro.sample("rate", dist.HalfNormal())),
            "`rate: .*learnt",
        ),
        ("precision", lambda s, p, d: dist.Gamma(1.0, math.sqrt(d)), "jax.numpy in place of math"),
        ("gig", lambda s, p, d: dist.Gamma(1.0), "define precision"),
        ("sample_precisions", lambda s, p, d: dist.Gamma(1.0), "numpyro.sample"),
        (
            "sample_precisions",
            lambda s, p, d: numpyro.sample("g", dist.Gamma(1.0)),
            r"expand\(group_sizes",
        ),
        (
            "sample_precisions",
            lambda s, p, d: numpyro.sample("g", dist.Normal(0 * d)),
            "so positive",
        ),
    ],
)
def test_a_mistake_in_a_prior_says_what_to_write(name, body, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        sbmtl.fit_vi(Model(type("Mine", (priors.Prior,), {name: body})()), X, Y)


@pytest.mark.parametrize(
    ("declare", "cause"),
    [
        (lambda: Model(priors.ByGroup({"z": SPARSE}, default=SPARSE)), "'z', which is not a group"),
        (lambda: Model(priors.ByGroup({1: SPARSE, (1, 2): SPARSE}, default=SPARSE)), "two priors"),
        (lambda: Model(SPARSE, annotations=np.ones((7, 2))), "7 rows, but there are 8 groups"),
        (lambda: Model(SPARSE, annotations=[1.0, np.nan]), "row 1 is not"),
        (lambda: Model(SPARSE, annotations=pd.DataFrame({"kind": ["a"]})), "columns of 0 and 1"),
        (lambda: Model(SPARSE, background=0.1), "give background_variance"),
        (lambda: priors.learnt(1.0, prior=dist.Poisson(1.0)), "continuous"),
        (lambda: priors.GraphicalLasso(penalty=0), "must be positive"),
    ],
)
def test_a_bad_declaration_names_its_cause(declare, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        sbmtl.fit_ep(declare(), X, Y)


@pytest.mark.parametrize("method", ["ep", "vi"])
def test_the_graphical_lasso_finds_a_chain(method):
    X, Y = chain(300, 0.6, seed=20, n_features=150, n_active=150, n_tasks=6)
    found = fit(method, Model(SPARSE, task_covariance=priors.GraphicalLasso()), X, Y)
    network = found.network().to_numpy()
    assert (np.diag(network, 1) > 0.25).all()
    assert np.count_nonzero(np.triu(network, 2)) <= 1
    assert len(plots.plot_network(found).collections[0].get_segments()) == np.count_nonzero(
        np.triu(network, 1)
    )


def test_the_network_of_the_noise_is_its_partial_correlations():
    data = simulate(2000, 4, 3, 2, noise_correlation=0.5)
    network = sbmtl.fit_ep(Model(SPARSE), data.X, data.Y).network("noise")
    assert_allclose(network, 1 / 3 + 2 / 3 * np.eye(3), atol=0.05)


@pytest.mark.parametrize("method", [sbmtl.fit_ep, partial(sbmtl.fit_vi, guide="groups")])
def test_the_graphical_lasso_links_the_features_of_a_group(method):
    rng, omega = np.random.default_rng(0), np.array([[1, 0.8, 0], [0.8, 1, 0], [0, 0, 1]])
    X, coef = rng.normal(size=(40, 3)), rng.multivariate_normal(np.zeros(3), omega, 60)
    Y = X @ coef.T + 4 * rng.normal(size=(40, 60))
    declared = {"groups": [0, 0, 0], "rank": 0, "noise": "shared"}
    linked, plain = (
        method(Model(priors.Laplace(), group_covariance=own, **declared), X, Y)
        for own in (priors.GraphicalLasso(), None)
    )
    assert np.sum((linked.coef - coef) ** 2) < 0.95 * np.sum((plain.coef - coef) ** 2)


@pytest.mark.usefixtures("float64")
def test_draws_of_the_graphical_lasso_have_its_density():
    draws = np.abs(SparseInverse(2, 1.5).sample(jax.random.key(0), (3000,))[:, 0, 1])
    r = np.linspace(0, 1, 20_001)[:-1]
    cdf = integrate.cumulative_trapezoid((1 + 100 * r / (1 - r**2)) ** -1.5, r, initial=0)
    assert stats.kstest(draws, lambda x: np.interp(x, r, cdf / cdf[-1])).pvalue > 0.01


@pytest.mark.slow
def test_nuts_samples_a_background_as_vi_fits_it():
    data = simulate(80, 12, 3, 12, rank=1)
    model = Model(priors.Laplace(chi=500.0), background=True, noise="per_task", rank=0, tau=1.0)
    vi, nuts = (fit(method, model, data.X, data.Y) for method in ("vi", "nuts"))
    assert np.abs((vi.coef - nuts.coef) / nuts.coef_std).mean() < 0.15
    low, high = np.quantile(nuts.to_arviz()["posterior"]["background_variance"], [0.1, 0.9])
    assert low < vi.model.background_variance < high


@pytest.mark.slow
def test_nuts_samples_a_graphical_lasso_and_annotations():
    data = simulate(100, 16, 2, 8, rank=1, r_squared=0.8)
    declared = {"task_covariance": priors.GraphicalLasso(penalty=0.5), "annotations": data.active}
    nuts = fit("nuts", Model(priors.Laplace(), noise="per_task", **declared), data.X, data.Y)
    assert nuts.network().iloc[0, 1] * np.sign(data.task_covariance[0, 1]) > 0.4
    assert nuts.annotation_effects["a0"] > 1
