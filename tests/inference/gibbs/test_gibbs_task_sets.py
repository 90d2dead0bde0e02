"""These tests check the sampler's effects on some of the tasks: their sets, and their signals."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import sbmtl
from sbmtl.inference.gibbs.task_effect import GroupLikelihood, switch_type
from sbmtl.inference.gibbs.task_sets import TaskSetPrior

N_TASKS = 3
VARIANCE = 0.7
RATES = np.array([0.2, 0.6])
PROPORTIONS = np.array([0.3, 0.7])
SET_PRIOR = TaskSetPrior.of(RATES, PROPORTIONS, N_TASKS)
TASK_SETS = np.array(list(itertools.product([False, True], repeat=N_TASKS)))


def linked_likelihood():
    """Give the likelihood of a group of two features, whose tasks are strongly linked."""
    rng = np.random.default_rng(3)
    roots = rng.normal(size=(N_TASKS, 2, 3))
    rotation = rng.normal(size=(N_TASKS, N_TASKS))
    return GroupLikelihood(2 * rng.normal(size=(N_TASKS, 2)), roots @ roots.mT, rotation)


def log_odds_of_sets(likelihood):
    """Give ln(p(set) BF) of each set that is not empty, by dense algebra."""
    score = (likelihood.rotation.T @ likelihood.score).ravel()
    information = sum(
        np.kron(np.outer(row, row), block)
        for row, block in zip(likelihood.rotation, likelihood.information, strict=True)
    )
    log_odds = []
    for takes_part in TASK_SETS[1:]:
        products = np.where(takes_part[:, None], RATES, 1 - RATES).prod(0)
        set_mass = PROPORTIONS @ (products / (1 - (1 - RATES) ** N_TASKS))
        covariance = VARIANCE * np.diag(takes_part.repeat(2))
        system = np.eye(len(score)) + covariance @ information
        explained = score @ np.linalg.solve(system, covariance @ score)
        log_odds.append(np.log(set_mass) + (explained - np.linalg.slogdet(system)[1]) / 2)
    return np.array(log_odds)


def test_the_steps_of_one_group_give_each_task_set_its_exact_probability():
    rng = np.random.default_rng(0)
    likelihood = linked_likelihood()
    log_odds = log_odds_of_sets(likelihood)
    log_prior_ratio = 1 - special.logsumexp(log_odds)
    exact = special.softmax(np.append(0, log_odds + log_prior_ratio))
    assert np.count_nonzero(exact > 0.05) >= 4

    counts = np.zeros(len(TASK_SETS))
    takes_part = TASK_SETS[0]
    for _ in range(2500):
        posterior = switch_type(rng, likelihood, takes_part, VARIANCE, SET_PRIOR, log_prior_ratio)
        takes_part = TASK_SETS[0]
        if posterior is not None:
            weights = likelihood.draw_each_task(rng, posterior.draw(rng), VARIANCE, SET_PRIOR)
            takes_part = weights.any(1)
        counts[takes_part @ [4, 2, 1]] += 1
    assert_allclose(counts / counts.sum(), exact, atol=0.035)


@pytest.mark.full
def test_signals_name_the_tasks_of_linked_features_under_shared_noise():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 20))
    X[:, 1] = 0.9 * X[:, 0] + np.sqrt(1 - 0.9**2) * X[:, 1]
    X[:, 6] = X[:, 5]
    tasks_by_feature = {0: [0, 1, 2], 1: [3, 4], 5: [1, 6, 7], 9: [5], 12: list(range(8))}
    W = np.zeros((20, 8))
    for feature, tasks in tasks_by_feature.items():
        W[feature, tasks] = rng.choice([-0.8, 0.8], len(tasks))
    Y = X @ W + np.sqrt(0.5) * (rng.normal(size=(200, 1)) + rng.normal(size=(200, 8)))

    model = sbmtl.Model(sbmtl.priors.SpikeAndSlab(), task_specific=True, background=True)
    signals = sbmtl.fit_gibbs(model, X, Y, chains=2).signals()
    named = {
        tuple(sorted(int(name[1:]) for name in features)): [int(name[1:]) for name in tasks]
        for features, tasks in zip(signals["features"], signals["tasks"], strict=True)
    }
    assert named == {
        (5, 6) if feature == 5 else (feature,): tasks for feature, tasks in tasks_by_feature.items()
    }
