"""The closed-form bound against Monte Carlo, and each update against the bound."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest
from helpers import LogNormal, small_problem
from numpyro import handlers
from numpyro.infer.util import log_density
from scipy import stats

import sbmtl
from sbmtl import priors
from sbmtl.inference.choose_terms.reading import read_source
from sbmtl.inference.data.problem import make_problem
from sbmtl.inference.numerics.backend import map_arrays
from sbmtl.inference.public import fit_of
from sbmtl.inference.variational.paper import updates
from sbmtl.inference.variational.paper.ascent import Ascent
from sbmtl.inference.variational.paper.elbo import divergence, expected_log_likelihood
from sbmtl.inference.variational.paper.state import gamma_prior
from sbmtl.models._search_space import SearchSpace

pytestmark = [
    pytest.mark.usefixtures("float64"),
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]
GROUPS = ["b", "a", "c", "a", "b", "b"]
N_DRAWS = 20_000


def monte_carlo_bound(posterior, model, X, targets, entropy=0.0):
    """The mean of ln p − ln q and its standard error. ``targets`` has a Y for each draw."""

    def one(key, Y):
        draws = handlers.trace(handlers.seed(posterior.guide, key)).get_trace(X, Y)
        draws = {name: site for name, site in draws.items() if site["type"] == "sample"}
        values = {name: site["value"] for name, site in draws.items()}
        log_q = sum(site["fn"].log_prob(site["value"]) for site in draws.values())
        return log_density(model, (X, Y), {}, values)[0] - log_q

    terms = jax.jit(jax.vmap(one))(jax.random.split(jax.random.key(0), N_DRAWS), targets) + entropy
    return terms.mean(), terms.std() / np.sqrt(N_DRAWS)


def check_against_monte_carlo(model, guide, n_rows=20):
    X, Y, _ = small_problem(n_rows)
    if model.noise == "auto":
        Y += np.random.default_rng(1).normal(size=(n_rows, 1))
    Y = np.exp(Y) if (is_log := model.likelihood == "lognormal") else Y
    fitted = sbmtl.fit_vi(model, X, Y, guide=guide, start="uniform", accelerate=False, max_iter=4)
    assert np.diff(fitted.elbo).min() > 0
    X, Y = fitted.standardize(X, Y)
    targets, of_logs = np.tile(Y, (N_DRAWS, 1, 1)), np.log(Y).sum() if is_log else 0
    estimate, error = monte_carlo_bound(fitted, fitted.model, X, targets, of_logs)
    assert error < 0.06
    assert abs(fitted.elbo[-1] - estimate) < 4 * error


def test_bound_is_the_monte_carlo_elbo_of_the_papers_model():
    check_against_monte_carlo(sbmtl.Model(priors.StudentT(), noise="per_task"), "paper", n_rows=40)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "guide"),
    [
        # Both guides under each branch of the GIG: χ = 0, φ = 0, and neither.
        *itertools.product(["StudentT", "VarianceGamma", "GIG"], ["paper", "joint"]),
        ("ARD", "paper"),
        ("GroupLasso", "joint"),  # whose ω depends on the group
    ],
)
def test_bound_is_the_monte_carlo_elbo(name, guide):
    groups = [0, 1, 2, 1, 3, 3]
    check_against_monte_carlo(
        sbmtl.Model(getattr(priors, name)(), rank=2, groups=groups, noise="shared"), guide
    )


@pytest.mark.full
@pytest.mark.parametrize(
    ("prior", "guide", "declaration"),
    [
        (priors.Horseshoe(), "paper", {"prior_weights": [1, 2, 0.5]}),
        (LogNormal(), "joint", {"group_covariance": {"a": [[2, 1], [1, 1]]}}),
    ],
    ids=["horseshoe", "log-normal"],
)
def test_bound_by_quadrature_is_the_monte_carlo_elbo(prior, guide, declaration):
    check_against_monte_carlo(sbmtl.Model(prior, rank=2, groups=GROUPS, **declaration), guide)


@pytest.mark.full
@pytest.mark.parametrize(
    ("declaration", "n_rows"),
    [
        ({"groups": GROUPS, "noise": "per_task", "rank": 1}, 5),
        ({"covariates": [1, 4], "group_covariance": priors.InverseWishart(singletons=True)}, 20),
        ({"task_covariance": np.eye(3) + 0.5, "standardize": False}, 20),
        ({"rank": 2, "likelihood": "lognormal"}, 20),
    ],
    ids=["wide", "covariates and singletons", "fixed task covariance", "log-normal"],
)
def test_bound_is_the_monte_carlo_elbo_for_other_declarations(declaration, n_rows):
    check_against_monte_carlo(sbmtl.Model(priors.StudentT(), **declaration), "joint", n_rows)


def labels_and_gaps(n_rows=20):
    X, Y, _ = small_problem(n_rows)
    Y[:, 0] = Y[:, 0] > 0
    Y[::4, 0] = Y[1::3, 1] = np.nan
    return X, Y, ["probit", "gaussian", "gaussian"]


@pytest.mark.slow
@pytest.mark.parametrize("guide", ["paper", "joint"])
def test_bound_with_latent_targets_is_the_monte_carlo_elbo(guide):
    X, Y, likelihood = labels_and_gaps()
    model = sbmtl.Model(priors.StudentT(), rank=1, likelihood=likelihood, noise="per_task")
    fitted = sbmtl.fit_vi(model, X, Y, guide=guide, start="uniform", accelerate=False, max_iter=4)
    location = X @ fitted.coef.T + fitted.intercept
    X, location = (
        fitted.standardize(X, np.where([True, False, False], Y, location))[0],
        (location - fit_of(fitted).preprocessing.y_mean) / fit_of(fitted).preprocessing.y_scale,
    )
    Y = fitted.standardize(X, Y)[1]
    low, high = np.full((2, *Y.shape), [[[-np.inf]], [[np.inf]]])
    low[Y[:, 0] == 1, 0], high[Y[:, 0] == 0, 0] = (
        -location[Y[:, 0] == 1, 0],
        -location[Y[:, 0] == 0, 0],
    )
    q = stats.truncnorm(low, high, location, np.sqrt(fitted.model.noise_variance))
    is_latent = np.isnan(Y) | [True, False, False]
    draws = q.rvs((N_DRAWS, *Y.shape), random_state=0)
    entropy = -(q.logpdf(draws) * is_latent).sum((1, 2))
    latent_model = dataclasses.replace(fitted.model, likelihood="gaussian")
    estimate, error = monte_carlo_bound(
        fitted, latent_model, X, np.where(is_latent, draws, Y), entropy
    )
    assert error < 0.06
    assert abs(fitted.elbo[-1] - estimate) < 4 * error


def nudged(name, state, settings, size):
    """The state with the block that an update owns moved a little, in a fixed random direction."""
    rng = np.random.default_rng(0)

    def move(tree):
        return map_arrays(lambda part: part * (1 + size * rng.normal(size=np.shape(part))), tree)

    def symmetric(matrix):
        return (moved := move(matrix)) / 2 + moved.T / 2

    def off_the_bounds(point, declaration):
        low, high = SearchSpace(declaration).bounds
        return point + size * ((point > low) & (point < high))

    mean, covariance = state.weights
    covariance = covariance._replace(task_precision=move(covariance.task_precision))
    weights = state.weights._replace(mean=move(mean), covariance=covariance)
    latent = state.latent._replace(
        mean=move(state.latent.mean),
        gain=move(state.latent.gain),
        covariance=symmetric(state.latent.covariance),
        roots=move(state.latent.roots),
    )
    loadings = state.loadings._replace(
        mean=move(state.loadings.mean), covariance=symmetric(state.loadings.covariance)
    )
    blocks = {
        "weights": {"weights": weights},
        "latent": {"latent": latent},
        "weights_and_latent": {"weights": weights, "latent": latent},
        "offsets": {"intercepts": move(state.intercepts)},
        "noise": {"noise": np.append(1, move(state.noise[1:]))},
        "loadings": {"loadings": loadings},
        "tau": {"tau": move(state.tau)},
        "gamma": {"gamma": move(state.gamma)},
        "gamma_prior": {"prior_point": off_the_bounds(state.prior_point, settings.prior)},
        "group_covariances": {"group_covariances": move(state.group_covariances)},
        "wishart_prior": {"wishart_point": off_the_bounds(state.wishart_point, settings.wishart)},
    }
    return state._replace(**blocks[name])


@pytest.mark.parametrize(
    ("guide", "prior", "n_rows"),
    [
        ("paper", priors.StudentT(), 20),
        ("joint", priors.NormalInverseGaussian(), 5),
    ],
)
def test_each_update_raises_the_bound_to_a_stationary_point(guide, prior, n_rows):
    X, Y, likelihood = labels_and_gaps(n_rows)
    model = sbmtl.Model(prior, rank=2, groups=GROUPS, likelihood=likelihood, noise="per_task")
    problem = make_problem(model, read_source(model, X, Y))
    assert problem.n_tasks == 3
    ascent = Ascent(problem, is_joint=guide == "joint")
    data, settings = ascent.data, ascent.settings
    state, bound = ascent.step(ascent.uniform_start())

    def evaluate(state):
        return expected_log_likelihood(state, data) - divergence(state, settings)

    def slope(name, state):
        below, above = (evaluate(nudged(name, state, settings, size)) for size in (-1e-5, 1e-5))
        return abs(above - below) / 2e-5

    paper = {
        "weights": lambda s: updates.update_weights(s, data, settings),
        "latent": lambda s: updates.update_latent(s, settings),
    }
    joint = {"weights_and_latent": lambda s: updates.update_weights_and_latent(s, data, settings)}
    steps = (joint if guide == "joint" else paper) | {
        "offsets": lambda s: updates.update_intercepts(s, data),
        "noise": lambda s: updates.update_noise(s, data, settings),
        "loadings": lambda s: updates.update_loadings(s, settings),
        "tau": lambda s: updates.update_tau(s, settings),
        "gamma": lambda s: updates.update_gamma(s, settings, gamma_prior(s, settings)),
        "gamma_prior": lambda s: updates.update_gamma_prior(s, settings),
        "group_covariances": lambda s: updates.update_group_covariances(
            s, settings, settings.wishart
        ),
        "wishart_prior": lambda s: updates.update_wishart_prior(s, settings.wishart),
        "targets": lambda s: s._replace(
            targets=ascent.targets(s.weights.mean, s.intercepts.mean, s.noise, s.parameters)
        ),
    }
    swept = ascent.step(state)[1]
    for name, update in steps.items():
        before, state = state, update(state)
        assert evaluate(state) > bound, name
        bound = evaluate(state)
        if name != "targets":
            assert slope(name, state) < 1e-4 < slope(name, before), name
    assert bound == pytest.approx(swept, rel=1e-9)  # a sweep is these updates, in this order
