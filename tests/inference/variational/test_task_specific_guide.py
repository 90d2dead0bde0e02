"""Tests of the effects on some of the tasks, under the guide "groups" and in screening."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logsumexp

import sbmtl
from sbmtl import Model, SparseMultiTaskRegressor, priors
from sbmtl.inference import choose_method
from sbmtl.inference.choose_terms.reading import read_source
from sbmtl.inference.data.problem import make_problem
from sbmtl.inference.start import initial_values
from sbmtl.inference.variational.groups.elbo import elbo
from sbmtl.inference.variational.groups.initial import initial_state
from sbmtl.inference.variational.groups.state import Setup
from sbmtl.inference.variational.groups.task_specific import (
    Candidates,
    OwnInformation,
    TaskCoordinates,
    transform_tasks,
)

N_ROWS = 20
N_TASKS = 3
TASK_VARIANCES = np.array([1.0, 2.0, 0.5])
BACKGROUND_VARIANCE = 0.02
INTERCEPT_VARIANCE = 25


def one_group(size, noise):
    """Fit one group that acts on the first two tasks. Give the standardised data, and q."""
    rng = np.random.default_rng(0)
    X = stats.zscore(rng.normal(size=(N_ROWS, size)) + rng.normal(size=(N_ROWS, 1)))
    Y = stats.zscore(X[:, :1] * [0.9, -0.6, 0] + rng.normal(size=(N_ROWS, N_TASKS)))
    model = Model(
        priors.SpikeAndSlab(inclusion=0.3, scale=0.5),
        groups=[0] * size,
        group_covariance=None,
        task_specific=True,
        task_covariance=np.diag(TASK_VARIANCES),
        noise_variance=noise,
        background=True,
        background_variance=BACKGROUND_VARIANCE,
    )
    problem = make_problem(model, read_source(model, X, Y))
    setup = Setup(problem, initial_values(problem, orthogonal_groups=False)[0])
    return X, Y, setup, initial_state(setup, from_zero=True)


def sparse_priors(setup, state):
    """List every case of the sparse part's prior: its probability, and each task's variance."""
    hyperparameters = state.hyperparameters
    masses = setup.search.masses(hyperparameters.search, state.grid)[:, 0]
    grid = np.append(0, state.grid.points)
    cases = [
        (mass, v * TASK_VARIANCES) for mass, v in zip(masses, grid, strict=True) if mass > 1e-12
    ]

    prior = setup.task_specific_prior
    odds = prior.odds(hyperparameters.task_specific)
    subsets = np.array(list(itertools.product([0, 1], repeat=N_TASKS))[1:])
    for rate, odds_by_variance in zip(prior.rates, odds, strict=True):
        by_subset = stats.bernoulli(rate).pmf(subsets).prod(1)
        by_subset /= by_subset.sum()
        for v, odds_of_variance in zip(prior.variances, odds_by_variance, strict=True):
            cases += list(zip(odds_of_variance * by_subset, v * subsets, strict=True))
    return [(mass / (1 + odds.sum()), variances) for mass, variances in cases]


def enumerated_posterior(X, Y, setup, state, noise):
    """Give the log evidence, and the sparse part's mean and covariance, with the tasks stacked."""
    design = np.kron(np.eye(N_TASKS), X)
    targets = Y.T.ravel()
    background = BACKGROUND_VARIANCE * (X * setup.eigenbasis.weights) @ X.T
    other_covariance = (
        np.kron(noise, np.eye(N_ROWS))
        + np.kron(np.diag(TASK_VARIANCES), background)
        + np.kron(np.eye(N_TASKS), np.full((N_ROWS, N_ROWS), INTERCEPT_VARIANCE))
    )
    log_joints, means, second_moments = [], [], []
    for probability, variances in sparse_priors(setup, state):
        prior_covariance = np.diag(variances.repeat(X.shape[1]))
        covariance = other_covariance + design @ prior_covariance @ design.T
        precision = np.linalg.inv(covariance)
        deviance = np.linalg.slogdet(2 * np.pi * covariance)[1] + targets @ precision @ targets
        log_joints.append(np.log(probability) - deviance / 2)
        gain = prior_covariance @ design.T @ precision
        mean = gain @ targets
        means.append(mean)
        second_moments.append(
            prior_covariance - gain @ design @ prior_covariance + np.outer(mean, mean)
        )
    log_evidence = logsumexp(log_joints)
    probabilities = np.exp(log_joints - log_evidence)
    mean = probabilities @ means
    return log_evidence, mean, np.tensordot(probabilities, second_moments, 1) - np.outer(mean, mean)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize(
    ("correlation", "tolerance"), [(0.0, 1e-3), (0.3, 0.1)], ids=["exact", "mean field"]
)
def test_the_factor_of_a_single_group_is_its_enumerated_posterior(size, correlation, tolerance):
    noise = 0.7 * (correlation + (1 - correlation) * np.eye(N_TASKS))
    X, Y, setup, state = one_group(size, noise)
    log_evidence, mean, covariance = enumerated_posterior(X, Y, setup, state, noise)
    assert 0.1 < state.specific_posteriors[0].group_probabilities() < 0.99

    # Under shared noise, q also loses by making the intercepts independent.
    noise_precision = np.linalg.inv(noise)
    of_intercepts = (np.log(np.diag(noise_precision)).sum() + np.linalg.slogdet(noise)[1]) / 2
    assert -1e-3 < log_evidence - of_intercepts - elbo(setup, state) < 3 * tolerance

    assert_allclose(state.unrotated_sparse_mean().ravel(), mean, atol=tolerance / 2)
    rotation = np.kron(state.tasks.forward, np.eye(size))
    rotated = (rotation @ covariance @ rotation.T).reshape(N_TASKS, size, N_TASKS, size)
    by_rotated_task = np.einsum("kakb->kab", rotated)
    assert_allclose(state.moments[0].covariances[0], by_rotated_task, atol=tolerance / 4)


@pytest.mark.slow
@pytest.mark.parametrize("route", ["vi", "screening"])
def test_effects_on_two_of_many_tasks_are_found_with_their_tasks(route, monkeypatch):
    rng = np.random.default_rng(0)
    n_rows, n_features, n_tasks, n_causes = 120, 150, 40, 8
    weights = np.zeros((n_tasks, n_features))
    for cause in range(n_causes):
        weights[rng.choice(n_tasks, 2, replace=False), 10 * cause] = rng.choice([-0.45, 0.45], 2)
    X = rng.normal(size=(n_rows, n_features))
    Y = (
        X @ weights.T
        + 0.7 * rng.normal(size=(n_rows, 1))
        + 0.7 * rng.normal(size=(n_rows, n_tasks))
    )

    monkeypatch.setattr(choose_method, "MIN_WORK_FOR_SCREENING", 0)
    method = "auto" if route == "screening" else "vi"
    posterior = SparseMultiTaskRegressor(method=method, tol=1e-5).fit(X, Y).posterior_
    assert posterior.method == "vi"
    assert ((posterior.coef - weights) ** 2).sum() < 0.2 * (weights**2).sum()
    is_named = posterior.lfsr < 0.05
    assert is_named[weights != 0].sum() >= 2 * n_causes - 2
    assert is_named[weights == 0].sum() <= 1


def test_the_numpyro_guide_is_refused_with_advice():
    X, Y = sbmtl.datasets.simulate(30, 3, 2, 1)[:2]
    vi = sbmtl.fit_vi(Model(priors.Laplace(), task_specific=True), X, Y, tol=1e-2, start="ard")
    with pytest.raises(AttributeError, match="fit with task_specific=False"):
        _ = vi.guide


@pytest.mark.parametrize("size", [1, 3])
def test_more_information_is_a_sharper_message_with_the_same_score_at_the_mean(size):
    _, _, setup, state = one_group(size, 0.7 * (0.3 + 0.7 * np.eye(N_TASKS)))
    (messages,) = state.messages
    forward, backward = state.tasks.forward, state.tasks.backward
    prior_odds = setup.task_specific_odds(state.hyperparameters)

    def fit(messages, own_information=None):
        coordinates = TaskCoordinates.of(messages, forward)
        coordinates = coordinates._replace(own_information=own_information)
        # Every component is fitted fully, as the shared prior is given almost no chance.
        candidates = Candidates.choose(
            setup.task_specific_prior, prior_odds, messages, coordinates, np.full(1, -50.0)
        )
        return candidates._replace(rough_log_odds=np.zeros_like(prior_odds)).fit(messages)

    z = 0.8 * messages.linear / messages.precision
    mean = transform_tasks(backward, messages.weights(z))
    fitted = fit(messages, OwnInformation(np.full((1, N_TASKS, 1), 3.0), mean, backward))
    sharper = messages._replace(
        precision=3 * messages.precision, linear=messages.linear + 2 * messages.precision * z
    )
    expected = fit(sharper)
    assert_allclose(fitted.mean, expected.mean, atol=1e-8)
    # This difference is a component's KL divergence from its prior, up to the prior's odds.
    divergences = fitted.mean_log_message - fitted.log_odds
    assert_allclose(divergences, expected.mean_log_message - expected.log_odds, atol=1e-8)
