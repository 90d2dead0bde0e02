"""These test hyperpriors, priors by group, annotations, R2D2 and the graphical lasso."""

import math
from functools import partial

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import mostly_full
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.infer import Predictive
from priors import simulate_chain
from scipy import integrate, stats

import sbmtl
from sbmtl import Model, plots, priors
from sbmtl.datasets import simulate
from sbmtl.models._numpyro.sites import SparseInverse

X, Y = simulate(60, 8, 2, 3)[:2]
SPARSE = priors.VarianceGamma()

# These options keep the samplers' runs short.
SAMPLER_OPTIONS = {
    "nuts": {"chains": 1, "warmup": 250, "draws": 300},
    "gibbs": {"chains": 2, "draws": 400},
}
SLOW_GIBBS = pytest.param("gibbs", marks=pytest.mark.slow)


def fit(method, model, X=X, Y=Y):
    """Fit by a method such as "ep". For VI the name can add a guide, as in "vi groups"."""
    name, _, guide = method.partition(" ")
    options = {"guide": guide} if guide else SAMPLER_OPTIONS.get(name, {})
    return getattr(sbmtl, f"fit_{name}")(model, X, Y, **options)


def squared_error(posterior, true_coef):
    return np.sum((posterior.coef - true_coef) ** 2)


# --- Hyperpriors ---


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    mostly_full(["ep", "vi groups", "vi paper", "nuts", "gibbs"], ["ep", "vi groups", "nuts"]),
)
def test_a_declared_hyperprior_holds_its_hyperparameter(method):
    class HeldNearThree(priors.Prior):
        chi: float | None = priors.learnt(2.5, prior=dist.LogNormal(math.log(3), 0.05))

        def gig(self, n_tasks, group_size):
            return -1.0, self.chi, 0

    unconstrained = sbmtl.fit_ep(Model(priors.Laplace(), rank=0, hold_scale=True), X, Y)
    assert unconstrained.model.prior.chi > 10

    posterior = fit(method, Model(HeldNearThree(), rank=0, hold_scale=True))
    chi = posterior.model.prior.chi
    if chi is None:  # a sampler has draws, and no single value
        chi = posterior.to_arviz()["posterior"]["chi"].mean()
    assert 3 < chi < 3.15


def test_the_program_draws_a_hyperprior_within_its_bounds():
    class Truncated(priors.Prior):
        chi: float | None = priors.learnt(1.0, low=0.5, high=2, prior=dist.Exponential(1.0))

        def gig(self, n_tasks, group_size):
            return -1.0, self.chi, 0

    predictive = Predictive(Model(Truncated(), rank=0), num_samples=1000)
    draws = predictive(jax.random.key(0), X, n_tasks=1)
    assert stats.kstest(draws["chi"], stats.truncexpon(1.5, 0.5).cdf).pvalue > 0.01


@pytest.mark.parametrize("method", ["ep", "vi"])
def test_a_hyperparameter_at_its_bound_is_named(method):
    class Bounded(priors.Prior):
        chi: float | None = priors.learnt(1.0, high=2.0)

        def gig(self, n_tasks, group_size):
            return -1.0, self.chi, 0

    assert "Bounded to the most extreme chi" in repr(fit(method, Model(Bounded(), rank=0)))
    assert "bound" not in repr(fit(method, Model(priors.Laplace(), rank=0)))


# --- Priors by group ---


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ep", "vi groups", "vi joint", "nuts", "gibbs"])
def test_each_group_gets_the_prior_that_is_declared_for_it(method):
    data = simulate(60, 6, 2, 6, r_squared=0.9)
    features = pd.DataFrame(data.X, columns=list("abcdef"))
    near_zero = priors.Custom(dist.LogNormal(20.0, 1.0))
    prior = priors.ByGroup({("a", 1): near_zero, "f": near_zero}, default=priors.Laplace())
    model = Model(prior, rank=0, hold_scale=True, noise="per_task")
    posterior = fit(method, model, features, data.Y)
    is_shrunk_to_zero = np.abs(posterior.coef).max(0) < 1e-3
    assert_array_equal(is_shrunk_to_zero, [True, True, False, False, False, True])


def test_the_parts_of_a_prior_learn_separate_scales(tmp_path):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 80))
    weight_stds = np.repeat([1.0, 0.2], 40)  # the variances have a ratio of 25
    coef = weight_stds * rng.normal(size=(2, 80))
    Y = X @ coef.T + rng.normal(size=(400, 2))

    prior = priors.ByGroup({range(40): priors.Laplace()}, default=priors.Laplace())
    sbmtl.fit_ep(Model(prior), X, Y).save(tmp_path / "model.nc")
    small_weights_prior, large_weights_prior = sbmtl.load(tmp_path / "model.nc").model.prior.parts
    assert 12 < small_weights_prior.chi / large_weights_prior.chi < 50


# --- Annotations ---


@pytest.mark.slow
@pytest.mark.parametrize("method", mostly_full(["ep", "vi", "gibbs"], ["ep", "vi"]))
def test_annotations_are_matched_by_name_and_learnt(method, tmp_path):
    data = simulate(120, 200, 4, 14, seed=3)
    names = [f"gene{index}" for index in range(200)]
    features = pd.DataFrame(data.X, columns=names)
    rng = np.random.default_rng(0)
    columns = {"coding": data.active | (rng.random(200) < 0.1), "noise": rng.normal(size=200)}
    shuffled_annotations = pd.DataFrame(columns, index=names).sample(frac=1, random_state=0)
    prior = priors.SpikeAndSlab() if method == "gibbs" else SPARSE

    def fit_with(annotations):
        model = Model(prior, annotations=annotations, noise="per_task")
        return fit(method, model, features, data.Y)

    annotated = fit_with(shuffled_annotations)
    annotated.save(tmp_path / "model.nc")
    effects = sbmtl.load(tmp_path / "model.nc").annotation_effects
    assert effects["coding"] > 2
    assert abs(effects["noise"]) < 2 / np.sqrt(14)  # two standard errors
    assert squared_error(annotated, data.coef) < squared_error(fit_with(None), data.coef)


@pytest.mark.parametrize("method", ["ep", "vi", SLOW_GIBBS])
def test_annotations_decide_between_the_near_copies_in_a_set(method):
    """Ten annotated features have effects. The first has a near copy with no annotation."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 60))
    X[:, -1] = X[:, 0] + 0.01 * X[:, -1]
    Y = X[:, :10] @ rng.choice([-0.5, 0.5], (10, 2)) + rng.normal(size=(200, 2))
    annotations = (np.arange(60) < 10).astype(float)
    posterior = fit(method, Model(SPARSE, annotations=annotations), X, Y)
    assert posterior.pip[0] > 0.85
    assert posterior.pip[-1] < 0.2


# --- R2D2 ---


def test_r2d2_explains_a_beta_distributed_variance():
    groups = [0, 0, 0, 1, 2, 3, 4, 4]
    model = Model(
        priors.R2D2(a=2, b=5), rank=0, hold_scale=True, groups=groups, group_covariance=None
    )
    draws = Predictive(model, num_samples=2000)(jax.random.key(0), X, n_tasks=1)
    explained_variance = draws["scale"] @ np.bincount(groups)
    assert stats.kstest(explained_variance, stats.beta(2, 5).cdf).pvalue > 0.01


# --- Mistakes ---


def samples_a_hyperparameter(self, n_tasks, group_size):
    return dist.Gamma(1.0, numpyro.sample("rate", dist.HalfNormal()))


def uses_math_on_an_array(self, n_tasks, group_size):
    return dist.Gamma(1.0, math.sqrt(group_size))


def returns_a_distribution(self, n_tasks, group_size):
    return dist.Gamma(1.0)


def draws_a_single_precision(self, n_tasks, group_sizes):
    return numpyro.sample("g", dist.Gamma(1.0))


def samples_a_discrete_site(self, n_tasks, group_sizes):
    return 1.0 + numpyro.sample("g", dist.Bernoulli(0.5 + 0 * group_sizes))


def transforms_a_folded_distribution(self, n_tasks, group_size):
    half_t = dist.FoldedDistribution(dist.StudentT(3.0))
    return dist.TransformedDistribution(half_t, dist.transforms.PowerTransform(-2.0))


def draws_negative_precisions(self, n_tasks, group_sizes):
    return numpyro.sample("g", dist.Normal(0 * group_sizes))


@pytest.mark.parametrize(
    ("method_name", "method", "advice"),
    [
        ("precision", samples_a_hyperparameter, "`rate: .*learnt"),
        ("precision", uses_math_on_an_array, "jax.numpy in place of math"),
        ("gig", returns_a_distribution, "define precision"),
        ("sample_precisions", returns_a_distribution, "numpyro.sample"),
        ("sample_precisions", draws_a_single_precision, r"expand\(group_sizes"),
        ("sample_precisions", draws_negative_precisions, "so positive"),
        ("sample_precisions", samples_a_discrete_site, "'g' is discrete"),
        ("precision", transforms_a_folded_distribution, "Mine.* define standard_deviation"),
        ("standard_deviation", lambda self, n_tasks, group_size: dist.Normal(), "positive numbers"),
    ],
)
def test_a_mistake_in_a_prior_says_what_to_write(method_name, method, advice):
    prior_class = type("Mine", (priors.Prior,), {method_name: method})
    with pytest.raises((TypeError, ValueError), match=advice):
        sbmtl.fit_vi(Model(prior_class()), X, Y)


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


# --- The graphical lasso, and the background ---


@pytest.mark.parametrize("method", ["ep", "vi"])
def test_the_graphical_lasso_finds_a_chain(method):
    X, Y = simulate_chain(300, 0.6, seed=20, n_features=150, n_active=150, n_tasks=6)
    posterior = fit(method, Model(SPARSE, task_covariance=priors.GraphicalLasso()), X, Y)
    network = posterior.network().to_numpy()
    neighbour_links = np.diag(network, 1)
    assert (neighbour_links > 0.25).all()
    n_false_links = np.count_nonzero(np.triu(network, 2))
    assert n_false_links <= 1

    drawn_links = plots.plot_network(posterior).collections[0].get_segments()
    assert len(drawn_links) == np.count_nonzero(np.triu(network, 1))


def test_the_network_of_the_noise_is_its_partial_correlations():
    data = simulate(2000, 4, 3, 2, noise_correlation=0.5)
    network = sbmtl.fit_ep(Model(SPARSE), data.X, data.Y).network("noise")
    assert_allclose(network, 1 / 3 + 2 / 3 * np.eye(3), atol=0.05)


@pytest.mark.parametrize("fit_model", [sbmtl.fit_ep, partial(sbmtl.fit_vi, guide="groups")])
def test_the_graphical_lasso_links_the_features_of_a_group(fit_model):
    rng = np.random.default_rng(0)
    true_group_covariance = np.array([[1, 0.8, 0], [0.8, 1, 0], [0, 0, 1]])
    X = rng.normal(size=(40, 3))
    coef = rng.multivariate_normal(np.zeros(3), true_group_covariance, 60)
    Y = X @ coef.T + 4 * rng.normal(size=(40, 60))

    def error_with(group_covariance):
        declaration = {"groups": [0, 0, 0], "rank": 0, "noise": "shared"}
        model = Model(priors.Laplace(), group_covariance=group_covariance, **declaration)
        return squared_error(fit_model(model, X, Y), coef)

    assert error_with(priors.GraphicalLasso()) < 0.95 * error_with(None)


@pytest.mark.usefixtures("float64")
def test_draws_of_the_graphical_lasso_have_its_density():
    matrices = SparseInverse(2, 1.5).sample(jax.random.key(0), (3000,))
    absolute_correlations = np.abs(matrices[:, 0, 1])
    # With the correlation r, the off-diagonal entry of the inverse has the magnitude r/(1 − r²).
    r = np.linspace(0, 1, 20_001)[:-1]
    density = (1 + 100 * r / (1 - r**2)) ** -1.5
    cumulative = integrate.cumulative_trapezoid(density, r, initial=0)

    def cdf(value):
        return np.interp(value, r, cumulative / cumulative[-1])

    assert stats.kstest(absolute_correlations, cdf).pvalue > 0.01


@pytest.mark.full
def test_nuts_samples_a_background_as_vi_fits_it():
    data = simulate(80, 12, 3, 12, rank=1)
    model = Model(priors.Laplace(chi=500.0), background=True, noise="per_task", rank=0, tau=1.0)
    vi = fit("vi", model, data.X, data.Y)
    nuts = fit("nuts", model, data.X, data.Y)
    assert np.abs((vi.coef - nuts.coef) / nuts.coef_std).mean() < 0.15
    low, high = np.quantile(nuts.to_arviz()["posterior"]["background_variance"], [0.1, 0.9])
    assert low < vi.model.background_variance < high


@pytest.mark.full
def test_nuts_samples_a_graphical_lasso_and_annotations():
    data = simulate(100, 16, 2, 8, rank=1, r_squared=0.8)
    model = Model(
        priors.Laplace(),
        noise="per_task",
        task_covariance=priors.GraphicalLasso(penalty=0.5),
        annotations=data.active,
    )
    nuts = fit("nuts", model, data.X, data.Y)
    assert nuts.network().iloc[0, 1] * np.sign(data.task_covariance[0, 1]) > 0.4
    assert nuts.annotation_effects["a0"] > 1
