"""The NumPyro program must match SciPy's densities, and a bad declaration must say why it is."""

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

# Every hyperparameter is fixed, so that the densities can be written out by hand.
FIXED_MODEL = Model(
    priors.StudentT(omega=3.0, phi=2.0),
    rank=2,
    groups=["b", "a", "c", "a", "b", "b"],
    group_covariance=priors.InverseWishart(upsilon=9.0, lambda_=7.0),
    tau=0.4,
    noise_variance=0.3,
)


def simulate_sites(model):
    """Run the program once on X with three tasks, and return the value of each site by name."""

    def draw():
        trace = handlers.trace(handlers.seed(model, 0)).get_trace(X, n_tasks=3)
        return {name: site["value"] for name, site in trace.items() if site["type"] != "plate"}

    return jax.tree.map(np.array, jax.jit(draw)())


@pytest.mark.slow
def test_joint_density_is_equation_6():
    model = dataclasses.replace(
        FIXED_MODEL, covariates=[2], likelihood=["gaussian", "probit", "gaussian"]
    )
    sites = simulate_sites(model)
    Y = sites.pop("Y")
    Y[0, 0] = np.nan
    Y[1, 1] = np.nan

    expected = stats.gamma(3.0).logpdf(sites["gamma"]).sum()
    expected += stats.norm(0, np.sqrt(0.4)).logpdf(sites["V"]).sum()
    expected += stats.norm(0, 5).logpdf([sites["mu"], sites["W"][:, 2]]).sum()

    # These are the columns of groups "b" and "a". Z has no column for the covariate.
    columns_in_W = [[0, 4, 5], [1, 3]]
    columns_in_Z = [[0, 3, 4], [1, 2]]
    for gamma, W_columns, Z_columns in zip(sites["gamma"], columns_in_W, columns_in_Z, strict=True):
        size = len(W_columns)
        Omega = sites[f"Omega_{size}"][0]
        Z = sites["Z"][:, Z_columns]
        expected += stats.invwishart(size + 8, 7 * np.eye(size)).logpdf(Omega)
        expected += stats.matrix_normal(np.zeros_like(Z), np.eye(2), Omega / gamma).logpdf(Z)
        weight_prior = stats.matrix_normal(sites["V"] @ Z, 0.4 * np.eye(3), Omega / gamma)
        expected += weight_prior.logpdf(sites["W"][:, W_columns])

    predictor = X @ sites["W"].T + sites["mu"]
    expected += np.nansum(stats.norm(predictor, np.sqrt(0.3)).logpdf(Y)[:, [0, 2]])
    expected += np.nansum(stats.norm.logcdf((2 * Y - 1) * predictor)[:, 1])

    actual = jax.jit(lambda: log_density(model, (X, Y), {}, sites)[0])()
    assert_allclose(actual, expected)


@pytest.mark.slow
def test_prior_draws_have_the_kronecker_covariance_centred_or_not():
    task_covariance = np.array([[2.0, 0.8], [0.8, 0.5]])
    centred = dataclasses.replace(FIXED_MODEL, tau=None, task_covariance=task_covariance)
    non_centred = handlers.reparam(centred, config={"W": TransformReparam()})
    # The prior has ⟨1/γ⟩ = 1/2 and ⟨Ω⟩ = λI/(υ − 2) = I.
    expected = np.kron(task_covariance, np.eye(6)) / 2

    def draw_weights(program):
        predictive = Predictive(program, num_samples=40_000, parallel=True, return_sites=["W"])
        return jax.jit(lambda: predictive(jax.random.key(0), X, n_tasks=2))()["W"]

    for program in (centred, non_centred):
        W = draw_weights(program)
        assert_allclose(np.cov(W.reshape(-1, 12).T), expected, atol=0.05)


def test_trace_does_not_grow_with_the_number_of_groups():
    def count_operations(n_groups):
        group_sizes = 1 + np.arange(n_groups) % 2
        groups = np.repeat(np.arange(n_groups), group_sizes)
        model = handlers.seed(dataclasses.replace(FIXED_MODEL, groups=groups), 0)
        jaxpr = jax.make_jaxpr(lambda X: model(X, n_tasks=3))(np.ones((2, len(groups))))
        return len(jaxpr.eqns)

    assert count_operations(5000) == count_operations(10)


@pytest.mark.slow
def test_hyperparameters_that_are_not_fixed_are_sampled():
    sites = simulate_sites(Model(priors.GIG(), noise="correlated", groups=[0, 0, 1, 1, 2, 3]))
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
    local_scales = np.array([0.5, 2.0])
    sites = {"root": root, "gamma_base": local_scales, "W_base": X[:2, :3]}

    def total_weight(scale):
        trace = handlers.trace(handlers.substitute(program, sites | {"global": scale})).get_trace()
        return trace["W"]["value"].sum()

    def expected_total_weight(scale):
        # A prior weight multiplies the horseshoe's scale.
        group_stds = scale * scale * np.array([1, 3]) * local_scales
        feature_stds = group_stds[[0, 1, 1]] * np.sqrt([1, scale, scale])
        return (root @ sites["W_base"] * feature_stds).sum()

    value, gradient = jax.jit(jax.value_and_grad(total_weight))(0.7)
    finite_difference = (expected_total_weight(0.7001) - expected_total_weight(0.6999)) / 2e-4
    assert_allclose(value, expected_total_weight(0.7), rtol=1e-6)
    assert_allclose(gradient, finite_difference, rtol=1e-5)


@pytest.mark.full
def test_subsampled_log_densities_average_to_that_of_all_rows():
    sites = simulate_sites(FIXED_MODEL)
    Y = sites.pop("Y")
    Y[0, 0] = np.nan
    sample_weight = np.arange(1.0, 8)

    @jax.jit
    def log_density_from(rows):
        options = {"sample_weight": sample_weight, "subsample_size": len(rows)}
        return log_density(FIXED_MODEL, (X, Y), options, sites | {"row": rows})[0]

    single_row_estimates = [log_density_from(np.array([row])) for row in range(7)]
    assert np.ptp(single_row_estimates) > 1
    assert_allclose(np.mean(single_row_estimates), log_density_from(np.arange(7)))


def test_model_is_an_immutable_value():
    unpickled = pickle.loads(pickle.dumps(FIXED_MODEL))
    assert unpickled == FIXED_MODEL
    assert dataclasses.replace(FIXED_MODEL, tau=0.5) != FIXED_MODEL
    with pytest.raises(dataclasses.FrozenInstanceError):
        FIXED_MODEL.rank = 1


class ImproperForGroupsOfThree(priors.Prior):
    """This gamma prior has a shape that is negative for a group of three features."""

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
        (
            lambda: Model(ImproperForGroupsOfThree(), groups=FIXED_MODEL.groups)(X, n_tasks=3),
            "a group of 3",
        ),
        (lambda: FIXED_MODEL(X), "n_tasks"),
        (lambda: priors.Horseshoe(scale=0), "scale must be positive"),
        (lambda: priors.SpikeAndSlab(inclusion=2), "at most 1"),
        (lambda: priors.Custom(distributions.Poisson(1.0)), "SpikeAndSlab"),
        (lambda: Model(priors.ARD(), prior_weights=[1, 0]), "positive, finite"),
        (lambda: Model(priors.ARD(), group_covariance={0: [[1, 2], [2, 1]]}), "eigenvalue -1"),
        (lambda: Model(priors.ARD(), hold_scale=True, tau=1.0), "hold_scale"),
        (lambda: Model(priors.Laplace(), prior_weights={"z": 2})(X, n_tasks=1), "not a group"),
        (lambda: Model(priors.Laplace(), group_covariance={0: np.eye(2)})(X, X), "has 2 rows"),
        (lambda: FIXED_MODEL(X[:, :5], n_tasks=3), "groups has 6 labels"),
        (lambda: Model(priors.ARD(), likelihood="probit")(X, X), "binary"),
    ],
)
def test_bad_declarations_name_the_cause(declare, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        declare()
