"""The program must draw effects on some of the tasks from their prior, and NUTS their posterior."""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import handlers
from numpyro.infer import Predictive
from scipy import stats

import sbmtl
from sbmtl import priors
from sbmtl.models._constants import TASK_RATE_CONCENTRATION
from sbmtl.models._likelihoods.tasks import TaskLikelihoods
from sbmtl.models._model import layout_of, resolve

N_TASKS = 3
# These are the sets of tasks on which an effect can act, (7, tasks).
SUBSETS = np.array(list(itertools.product([False, True], repeat=N_TASKS)))[1:]


def hierarchy_of(model, n_rows, n_features):
    likelihoods = TaskLikelihoods((sbmtl.likelihoods.Gaussian(),) * N_TASKS)
    return resolve(model, layout_of(model, n_features), likelihoods, n_rows)


def subset_probabilities(rates):
    """Give the probability of each subset under each rate, (rates, 7)."""
    masses = np.where(SUBSETS, rates[:, None, None], 1 - rates[:, None, None]).prod(2)
    return masses / masses.sum(1, keepdims=True)


@pytest.mark.slow
def test_simulated_effects_have_the_declared_tasks_and_sizes():
    model = sbmtl.Model(
        priors.Laplace(chi=2.0),
        rank=0,
        groups=[1, 0, 1, 2],
        group_covariance=None,
        covariates=[1],
        prior_weights={2: 3.0},
        task_specific=True,
    )
    rates = hierarchy_of(model, 100, 4).task_rates
    proportions = np.arange(1, len(rates) + 1) / np.arange(len(rates) + 1).sum()
    hyperparameters = {
        "task_specific_odds_free": 0.0,
        "task_specific_variance_free": -1.0,
        "task_rate_proportions": proportions,
    }
    program = handlers.substitute(lambda: model.sample_W(N_TASKS, 4), hyperparameters)
    draws = jax.jit(Predictive(program, num_samples=20_000, parallel=True))(jax.random.key(0))
    W = np.asarray(draws["W"])
    is_specific = np.asarray(draws["task_rate"]) > 0

    assert_allclose(is_specific.mean(0), [1 / 2, 3 / 4], atol=0.015)
    assert W[..., 1].all()  # This is the covariate.
    assert W[~is_specific[:, 0]][..., [0, 2]].all()
    assert_array_equal(W[..., 0] != 0, W[..., 2] != 0)  # These two features are one group.

    effects = W[is_specific[:, 1], :, 3]
    frequencies = ((effects != 0)[:, None] == SUBSETS).all(2).mean(0)
    assert frequencies.sum() == pytest.approx(1)
    assert_allclose(frequencies, proportions @ subset_probabilities(rates), atol=0.012)
    # A log-normal v has the mean exp(ln median + 1/2).
    assert np.mean(effects[effects != 0] ** 2) == pytest.approx(np.exp(-0.5), rel=0.08)


def draw_hyperparameter(hyperprior, rng, n_draws):
    low, high = (np.array([hyperprior.low, hyperprior.high]) - hyperprior.centre) / hyperprior.std
    return stats.truncnorm(low, high, hyperprior.centre, hyperprior.std).rvs(n_draws, rng)


def enumerated_posterior_mean(hierarchy, estimates, error_variance, n_draws=100_000):
    """Give ⟨W⟩ from independent estimates of the weights, (tasks, features).

    Each feature's eight kinds of effect are enumerated. The continuous variables above them are
    averaged over draws from their prior, in which γ is gamma with the shape 3 and the rate 4.
    """
    rng = np.random.default_rng(0)
    log_odds, log_median = (
        draw_hyperparameter(hyperprior, rng, n_draws)
        for hyperprior in hierarchy.task_specific_hyperpriors
    )
    rates = hierarchy.task_rates
    proportions = rng.dirichlet(np.full(len(rates), TASK_RATE_CONCENTRATION), n_draws)
    specific_odds = np.exp(log_odds)[:, None] * proportions @ subset_probabilities(rates)
    kinds = np.column_stack([np.ones(n_draws), specific_odds])
    kinds /= kinds.sum(1, keepdims=True)

    evidence = np.ones(n_draws)
    means = []
    for estimate in estimates.T:
        shared = np.ones((1, N_TASKS)) / rng.gamma(3.0, 1 / 4, (n_draws, 1, 1))
        specific = SUBSETS * np.exp(rng.normal(log_median))[:, None, None]
        variances = np.concatenate([shared, specific], axis=1)
        joint = kinds * stats.norm.pdf(estimate, 0, np.sqrt(variances + error_variance)).prod(2)
        shrunk = estimate * variances / (variances + error_variance)
        means.append(np.einsum("dk,dkp->dp", joint, shrunk) / joint.sum(1, keepdims=True))
        evidence *= joint.sum(1)
    return np.average(means, axis=1, weights=evidence).T


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:The effect of")  # Residuals without noise look curved.
@pytest.mark.parametrize("collapse", [True, False])
def test_nuts_agrees_with_enumeration(collapse):
    n_rows = 32
    # Centred, orthogonal features make the estimates of the weights independent.
    X = np.random.default_rng(0).normal(size=(n_rows, 2))
    X = np.linalg.qr(X - X.mean(0)).Q * np.sqrt(n_rows)
    estimates = np.array([[0.8, 0.3], [0.3, -0.2], [-0.1, 0.45]])
    model = sbmtl.Model(
        priors.StudentT(omega=3.0, phi=8.0),
        task_covariance=np.eye(N_TASKS),
        noise_variance=1.0,
        standardize=False,
        task_specific=True,
    )
    expected = enumerated_posterior_mean(hierarchy_of(model, n_rows, 2), estimates, 1 / n_rows)
    options = {"chains": 1, "warmup": 300, "draws": 8000, "target_accept": 0.98}
    posterior = sbmtl.fit_nuts(model, X, X @ estimates.T, collapse=collapse, **options)
    assert_allclose(posterior.coef, expected, atol=0.02)

    # Effects on all tasks would hardly shrink the estimates.
    assert np.abs(expected - estimates).max() > 0.1
    sites = posterior.to_arviz().posterior
    assert {"task_specific_scale", "task_rate_proportions"} <= set(sites)
