"""The NumPyro program against SciPy's densities, and the declarations' errors."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpy.testing import assert_allclose
from numpyro import distributions, handlers
from numpyro.infer import Predictive
from numpyro.infer.reparam import TransformReparam
from numpyro.infer.util import log_density
from scipy import stats

from sbmtl import Model, priors

pytestmark = pytest.mark.usefixtures("float64")
X = np.random.default_rng(0).normal(size=(7, 6))
FIXED = Model(
    priors.StudentT(omega=3.0, phi=2.0),
    rank=2,
    groups=["b", "a", "c", "a", "b", "b"],
    group_covariance=priors.InverseWishart(upsilon=9.0, lambda_=7.0),
    tau=0.4,
    noise_variance=0.3,
)


def simulate(model, X=X):
    def draw():
        trace = handlers.trace(handlers.seed(model, 0)).get_trace(X, n_tasks=3)
        return {name: site["value"] for name, site in trace.items() if site["type"] != "plate"}

    return jax.tree.map(np.array, jax.jit(draw)())


@pytest.mark.slow
def test_joint_density_is_equation_6():
    model = dataclasses.replace(
        FIXED, covariates=[2], likelihood=["gaussian", "probit", "gaussian"]
    )
    site = simulate(model)
    Y = site.pop("Y")
    Y[0, 0] = Y[1, 1] = np.nan
    expected = stats.gamma(3.0).logpdf(site["gamma"]).sum()
    expected += stats.norm(0, np.sqrt(0.4)).logpdf(site["V"]).sum()
    expected += stats.norm(0, 5).logpdf([site["mu"], site["W"][:, 2]]).sum()
    for gamma, columns, latent in zip(
        site["gamma"], [[0, 4, 5], [1, 3]], [[0, 3, 4], [1, 2]], strict=True
    ):
        size = len(columns)
        omega, Z = site[f"Omega_{size}"][0], site["Z"][:, latent]
        expected += stats.invwishart(size + 8, 7 * np.eye(size)).logpdf(omega)
        expected += stats.matrix_normal(0 * Z, np.eye(2), omega / gamma).logpdf(Z)
        weights = stats.matrix_normal(site["V"] @ Z, 0.4 * np.eye(3), omega / gamma)
        expected += weights.logpdf(site["W"][:, columns])
    mean = X @ site["W"].T + site["mu"]
    expected += np.nansum(stats.norm(mean, np.sqrt(0.3)).logpdf(Y)[:, [0, 2]])
    expected += np.nansum(stats.norm.logcdf((2 * Y - 1) * mean)[:, 1])
    assert_allclose(jax.jit(lambda: log_density(model, (X, Y), {}, site)[0])(), expected)


@pytest.mark.slow
def test_prior_draws_have_the_kronecker_covariance_centred_or_not():
    covariance = np.array([[2.0, 0.8], [0.8, 0.5]])
    model = dataclasses.replace(FIXED, tau=None, task_covariance=covariance)
    non_centred = handlers.reparam(model, config={"W": TransformReparam()})
    for program in (model, non_centred):
        draws = Predictive(program, num_samples=40_000, parallel=True, return_sites=["W"])
        W = jax.jit(lambda draws=draws: draws(jax.random.key(0), X, n_tasks=2))()["W"]
        expected = np.kron(covariance, np.eye(6)) / 2  # ⟨1/γ⟩ = 1/2 and ⟨Ω⟩ = λI/(υ − 2) = I
        assert_allclose(np.cov(W.reshape(-1, 12).T), expected, atol=0.05)


def test_trace_does_not_grow_with_the_number_of_groups():
    def size(n_groups):
        groups = np.repeat(np.arange(n_groups), 1 + np.arange(n_groups) % 2)
        model = handlers.seed(dataclasses.replace(FIXED, groups=groups), 0)
        return len(jax.make_jaxpr(lambda X: model(X, n_tasks=3))(np.ones((2, len(groups)))).eqns)

    assert size(5000) == size(10)


@pytest.mark.slow
def test_left_out_hyperparameters_are_sampled():
    sites = simulate(Model(priors.GIG(), noise="correlated", groups=[0, 0, 1, 1, 2, 3]))
    assert {"omega", "chi", "phi", "upsilon", "lambda_", "tau", "noise_variance"} <= set(sites)
    assert {"gamma", "Omega_2", "V", "Z", "W", "mu", "scale", "task_correlation", "Y"} <= set(sites)
    assert all(np.isfinite(value).all() for value in sites.values())


def test_the_prior_alone_takes_sampled_values_in_a_users_program():
    def program():
        scale = numpyro.sample("global", distributions.HalfNormal())
        root = numpyro.sample("root", distributions.LKJCholesky(2))
        model = Model(
            priors.Horseshoe(scale=scale),
            task_covariance=root @ root.T,
            prior_weights=scale * jnp.array([1.0, 3.0]),
            groups=[0, 1, 1],
            group_covariance={1: scale * jnp.eye(2)},
        )
        return model.sample_W(2, 3)

    root = np.linalg.cholesky([[1, 0.6], [0.6, 1]])
    sites = {"root": root, "gamma": np.array([4.0, 9.0]), "W": X[:2, :3]}
    density = jax.jit(
        jax.value_and_grad(lambda s: log_density(program, (), {}, sites | {"global": s})[0])
    )

    def expected(s):
        deviations = sites["gamma"] ** -0.5
        total = stats.halfnorm.logpdf(s) + distributions.LKJCholesky(2).log_prob(root)
        total += stats.halfcauchy(scale=s * s * np.array([1, 3])).logpdf(deviations).sum()
        columns = np.diag(deviations[[0, 1, 1]] ** 2 * [1, s, s])
        weights = stats.matrix_normal(np.zeros((2, 3)), root @ root.T, columns)
        return total + np.log(deviations**3 / 2).sum() + weights.logpdf(sites["W"])

    value, slope = density(0.7)
    assert_allclose(value, expected(0.7), rtol=1e-6)
    assert_allclose(slope, (expected(0.7001) - expected(0.6999)) / 2e-4, rtol=1e-5)


@pytest.mark.slow
def test_subsampled_densities_average_to_the_whole():
    site = simulate(FIXED)
    Y, counts = site.pop("Y"), np.arange(1.0, 8)
    Y[0, 0] = np.nan

    @jax.jit
    def density(rows):
        options = {"sample_weight": counts, "subsample_size": len(rows)}
        return log_density(FIXED, (X, Y), options, site | {"row": rows})[0]

    singly = [density(np.array([row])) for row in range(7)]
    assert np.ptp(singly) > 1
    assert_allclose(np.mean(singly), density(np.arange(7)))


def test_model_is_an_immutable_value():
    assert pickle.loads(pickle.dumps(FIXED)) == FIXED != dataclasses.replace(FIXED, tau=0.5)
    with pytest.raises(dataclasses.FrozenInstanceError):
        FIXED.rank = 1


class BadForTriples(priors.Prior):
    def gig(self, n_tasks, group_size):
        return 2.5 - group_size, 0, 1.0


@pytest.mark.parametrize(
    ("declare", "cause"),
    [
        (lambda: priors.StudentT(omega=-1), "omega must be positive"),
        (lambda: priors.VarianceGamma(omega=1), "omega must be negative"),
        (lambda: priors.Laplace(chi=-1), "chi must not be negative"),
        (lambda: priors.GIG(chi=0, phi=0), "chi or phi"),
        (lambda: priors.GIG(phi=np.nan), "phi must be a finite number"),
        (lambda: priors.InverseWishart(upsilon=0), "upsilon must be positive"),
        (lambda: priors.Custom(distributions.Normal()), "positive numbers"),
        (lambda: Model(priors.StudentT), "prior must be an instance"),
        (lambda: Model(priors.ARD(), rank=-1), "rank"),
        (lambda: Model(priors.ARD(), noise="full"), "noise must be"),
        (lambda: Model(priors.ARD(), likelihood="logit"), "likelihood must be"),
        (lambda: Model(priors.ARD(), tau=0), "tau must be a positive"),
        (
            lambda: Model(priors.ARD(), noise="shared", noise_variance=[1, 2]),
            "noise_variance must be",
        ),
        (lambda: Model(priors.ARD(), task_covariance=[[1, 2], [2, 1]]), "eigenvalue"),
        (lambda: Model(BadForTriples(), groups=FIXED.groups)(X, n_tasks=3), "a group of 3"),
        (lambda: FIXED(X), "n_tasks"),
        (lambda: priors.Horseshoe(scale=0), "scale must be positive"),
        (lambda: priors.SpikeAndSlab(inclusion=2), "at most 1"),
        (lambda: priors.Custom(distributions.Poisson(1.0)), "SpikeAndSlab"),
        (lambda: Model(priors.ARD(), prior_weights=[1, 0]), "positive, finite"),
        (lambda: Model(priors.ARD(), group_covariance={0: [[1, 2], [2, 1]]}), "eigenvalue -1"),
        (lambda: Model(priors.ARD(), hold_scale=True, tau=1.0), "hold_scale"),
        (lambda: Model(priors.Laplace(), prior_weights={"z": 2})(X, n_tasks=1), "not a group"),
        (lambda: Model(priors.Laplace(), group_covariance={0: np.eye(2)})(X, X), "has 2 rows"),
        (lambda: FIXED(X[:, :5], n_tasks=3), "groups has 6 labels"),
        (lambda: Model(priors.ARD(), likelihood="probit")(X, X), "binary"),
    ],
)
def test_bad_declarations_name_the_cause(declare, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        declare()
