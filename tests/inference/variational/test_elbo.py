"""These tests check the closed-form ELBO against Monte Carlo, and each update against the ELBO."""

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
# The groups differ in size, and their features are not adjacent.
GROUPS = ["b", "a", "c", "a", "b", "b"]
# So many draws bring the Monte Carlo error below MAX_STANDARD_ERROR.
N_DRAWS = 20_000
# With a larger Monte Carlo error, agreement would prove little.
MAX_STANDARD_ERROR = 0.06


def monte_carlo_elbo(posterior, model, X, targets, offset=0.0):
    """Return the mean of ln p − ln q + offset over draws from q, and its standard error.

    ``targets`` has a Y for each draw.
    """

    def log_ratio_of_one_draw(key, Y):
        trace = handlers.trace(handlers.seed(posterior.guide, key)).get_trace(X, Y)
        sites = {name: site for name, site in trace.items() if site["type"] == "sample"}
        values = {name: site["value"] for name, site in sites.items()}
        log_q = sum(site["fn"].log_prob(site["value"]) for site in sites.values())
        log_p, _ = log_density(model, (X, Y), {}, values)
        return log_p - log_q

    keys = jax.random.split(jax.random.key(0), N_DRAWS)
    terms = jax.jit(jax.vmap(log_ratio_of_one_draw))(keys, targets) + offset
    return terms.mean(), terms.std() / np.sqrt(N_DRAWS)


def fit_four_sweeps(model, X, Y, guide):
    return sbmtl.fit_vi(model, X, Y, guide=guide, start="uniform", accelerate=False, max_iter=4)


def check_against_monte_carlo(model, guide, n_rows=20):
    """Check that the ELBO rises in each of a few sweeps, and ends at its Monte Carlo estimate."""
    X, Y, _ = small_problem(n_rows)
    if model.noise == "auto":
        Y += np.random.default_rng(1).normal(size=(n_rows, 1))  # The tasks share this noise.
    is_lognormal = model.likelihood == "lognormal"
    if is_lognormal:
        Y = np.exp(Y)
    posterior = fit_four_sweeps(model, X, Y, guide)
    assert np.diff(posterior.elbo).min() > 0

    X, Y = posterior.standardize(X, Y)
    targets = np.tile(Y, (N_DRAWS, 1, 1))
    # The ELBO is that of ln Y, whereas the model gives the density of Y.
    log_jacobian = np.log(Y).sum() if is_lognormal else 0
    estimate, error = monte_carlo_elbo(posterior, posterior.model, X, targets, log_jacobian)
    assert error < MAX_STANDARD_ERROR
    assert abs(posterior.elbo[-1] - estimate) < 4 * error


def test_elbo_matches_monte_carlo_for_the_papers_model():
    check_against_monte_carlo(sbmtl.Model(priors.StudentT(), noise="per_task"), "paper", n_rows=40)


@pytest.mark.full
@pytest.mark.parametrize(
    ("prior_name", "guide"),
    [
        # Both guides under each branch of the GIG: χ = 0, φ = 0, and neither.
        *itertools.product(["StudentT", "VarianceGamma", "GIG"], ["paper", "joint"]),
        ("ARD", "paper"),
        ("GroupLasso", "joint"),  # Its ω depends on the group.
    ],
)
def test_elbo_matches_monte_carlo_for_gig_priors(prior_name, guide):
    prior = getattr(priors, prior_name)()
    model = sbmtl.Model(prior, rank=2, groups=[0, 1, 2, 1, 3, 3], noise="shared")
    check_against_monte_carlo(model, guide)


@pytest.mark.full
@pytest.mark.parametrize(
    ("prior", "guide", "declaration"),
    [
        (priors.Horseshoe(), "paper", {"prior_weights": [1, 2, 0.5]}),
        (LogNormal(), "joint", {"group_covariance": {"a": [[2, 1], [1, 1]]}}),
    ],
    ids=["horseshoe", "log-normal"],
)
def test_elbo_matches_monte_carlo_for_priors_that_need_quadrature(prior, guide, declaration):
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
def test_elbo_matches_monte_carlo_for_other_declarations(declaration, n_rows):
    check_against_monte_carlo(sbmtl.Model(priors.StudentT(), **declaration), "joint", n_rows)


def data_with_labels_and_missing_values(n_rows=20):
    """Return X, Y and the likelihoods. Task 0 is a label, and tasks 0 and 1 have missing values."""
    X, Y, _ = small_problem(n_rows)
    Y[:, 0] = Y[:, 0] > 0
    Y[::4, 0] = np.nan
    Y[1::3, 1] = np.nan
    return X, Y, ["probit", "gaussian", "gaussian"]


@pytest.mark.full
@pytest.mark.parametrize("guide", ["paper", "joint"])
def test_elbo_matches_monte_carlo_with_latent_targets(guide):
    X, Y, likelihood = data_with_labels_and_missing_values()
    is_label = np.array([True, False, False])
    model = sbmtl.Model(priors.StudentT(), rank=1, likelihood=likelihood, noise="per_task")
    posterior = fit_four_sweeps(model, X, Y, guide)

    # Put the linear predictor, the features and the targets on the standardised scale.
    predictor = X @ posterior.coef.T + posterior.intercept
    preprocessing = fit_of(posterior).preprocessing
    location = (predictor - preprocessing.y_mean) / preprocessing.y_scale
    X = posterior.standardize(X, np.where(is_label, Y, predictor))[0]
    Y = posterior.standardize(X, Y)[1]

    # q(Y) is normal around the predictor. A label truncates it to one side of zero.
    is_positive = Y[:, 0] == 1
    is_negative = Y[:, 0] == 0
    low = np.full(Y.shape, -np.inf)
    high = np.full(Y.shape, np.inf)
    low[is_positive, 0] = -location[is_positive, 0]
    high[is_negative, 0] = -location[is_negative, 0]
    q = stats.truncnorm(low, high, location, np.sqrt(posterior.model.noise_variance))

    is_latent = np.isnan(Y) | is_label
    draws = q.rvs((N_DRAWS, *Y.shape), random_state=0)
    entropy = -(q.logpdf(draws) * is_latent).sum((1, 2))
    targets = np.where(is_latent, draws, Y)
    latent_model = dataclasses.replace(posterior.model, likelihood="gaussian")
    estimate, error = monte_carlo_elbo(posterior, latent_model, X, targets, entropy)
    assert error < MAX_STANDARD_ERROR
    assert abs(posterior.elbo[-1] - estimate) < 4 * error


def perturbed(update_name, state, settings, size):
    """Return the state with the fields that an update sets moved in a fixed random direction."""
    rng = np.random.default_rng(0)

    def move(tree):
        return map_arrays(lambda array: array * (1 + size * rng.normal(size=np.shape(array))), tree)

    def move_symmetric(matrix):
        moved = move(matrix)
        return moved / 2 + moved.T / 2

    def move_unless_on_a_bound(point, declaration):
        low, high = SearchSpace(declaration).bounds
        return np.where((point > low) & (point < high), point + size, point)

    mean, covariance = state.weights
    covariance = covariance._replace(task_precision=move(covariance.task_precision))
    weights = state.weights._replace(mean=move(mean), covariance=covariance)
    latent = state.latent._replace(
        mean=move(state.latent.mean),
        gain=move(state.latent.gain),
        covariance=move_symmetric(state.latent.covariance),
        roots=move(state.latent.roots),
    )
    loadings = state.loadings._replace(
        mean=move(state.loadings.mean), covariance=move_symmetric(state.loadings.covariance)
    )
    prior_point = move_unless_on_a_bound(state.prior_point, settings.prior)
    wishart_point = move_unless_on_a_bound(state.wishart_point, settings.wishart)
    moved_fields = {
        "weights": {"weights": weights},
        "latent": {"latent": latent},
        "weights_and_latent": {"weights": weights, "latent": latent},
        "intercepts": {"intercepts": move(state.intercepts)},
        "noise": {"noise": np.append(1, move(state.noise[1:]))},  # The label's noise stays 1.
        "loadings": {"loadings": loadings},
        "tau": {"tau": move(state.tau)},
        "gamma": {"gamma": move(state.gamma)},
        "gamma_prior": {"prior_point": prior_point},
        "group_covariances": {"group_covariances": move(state.group_covariances)},
        "wishart_prior": {"wishart_point": wishart_point},
    }
    return state._replace(**moved_fields[update_name])


def updates_in_order(ascent):
    """Return the updates of one sweep by name, each as a function of the state alone."""
    data = ascent.data
    settings = ascent.settings

    def update_targets(state):
        targets = ascent.target_factor(
            state.weights.mean, state.intercepts.mean, state.noise, state.parameters
        )
        return state._replace(targets=targets)

    if settings.is_joint:
        guide_updates = {
            "weights_and_latent": lambda state: updates.update_weights_and_latent(
                state, data, settings
            )
        }
    else:
        guide_updates = {
            "weights": lambda state: updates.update_weights(state, data, settings),
            "latent": lambda state: updates.update_latent(state, settings),
        }
    return guide_updates | {
        "intercepts": lambda state: updates.update_intercepts(state, data),
        "noise": lambda state: updates.update_noise(state, data, settings),
        "loadings": lambda state: updates.update_loadings(state, settings),
        "tau": lambda state: updates.update_tau(state, settings),
        "gamma": lambda state: updates.update_gamma(state, settings, gamma_prior(state, settings)),
        "gamma_prior": lambda state: updates.update_gamma_prior(state, settings),
        "group_covariances": lambda state: updates.update_group_covariances(
            state, settings, settings.wishart
        ),
        "wishart_prior": lambda state: updates.update_wishart_prior(state, settings.wishart),
        "targets": update_targets,
    }


@pytest.mark.parametrize(
    ("guide", "prior", "n_rows"),
    [
        ("paper", priors.StudentT(), 20),
        ("joint", priors.NormalInverseGaussian(), 5),
    ],
)
def test_each_update_raises_the_elbo_to_a_stationary_point(guide, prior, n_rows):
    X, Y, likelihood = data_with_labels_and_missing_values(n_rows)
    model = sbmtl.Model(prior, rank=2, groups=GROUPS, likelihood=likelihood, noise="per_task")
    problem = make_problem(model, read_source(model, X, Y))
    assert problem.n_tasks == 3
    ascent = Ascent(problem, is_joint=guide == "joint")
    state, elbo = ascent.step(ascent.uniform_start())

    def elbo_of(state):
        return expected_log_likelihood(state, ascent.data) - divergence(state, ascent.settings)

    def absolute_slope(update_name, state):
        step = 1e-5
        below = elbo_of(perturbed(update_name, state, ascent.settings, -step))
        above = elbo_of(perturbed(update_name, state, ascent.settings, step))
        return abs(above - below) / (2 * step)

    _, elbo_after_a_sweep = ascent.step(state)
    for name, update in updates_in_order(ascent).items():
        previous = state
        state = update(state)
        assert elbo_of(state) > elbo, name
        elbo = elbo_of(state)
        if name != "targets":
            assert absolute_slope(name, state) < 1e-4 < absolute_slope(name, previous), name
    # A sweep is these updates, in this order.
    assert elbo == pytest.approx(elbo_after_a_sweep, rel=1e-9)
