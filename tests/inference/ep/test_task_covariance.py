"""EP's estimate of Σ follows the weights as far as chance cannot explain them."""

import numpy as np
import pytest
from ep_helpers import third_iteration
from helpers import small_problem
from numpy.testing import assert_allclose

from sbmtl.inference.ep.linear import Cavity
from sbmtl.inference.ep.task_covariance import estimate_task_covariance, rotated_scatter
from sbmtl.inference.ep.tilted import tilted_moments

N_TASKS = 30


@pytest.fixture(scope="module")
def estimate_from():
    """Give a function that estimates Σ from weights that are known exactly, (P, n).

    The tasks have equal and independent noise, and the current Σ is far from the identity.
    """
    X, Y, _ = small_problem(60, 8, N_TASKS)
    iteration, state, iterate = third_iteration(X, Y, rank=N_TASKS - 1, noise="shared")
    tasks = iterate.linear.tasks

    def estimate(weights):
        whitened = tasks.forward @ weights / np.sqrt(tasks.variances[:, None])
        determined = np.ones(weights.shape)
        return estimate_task_covariance(
            state.working,
            iterate.linear,
            scatter=whitened @ whitened.T,
            n_determined=determined.sum(1),
            shared_determined=determined,
            settings=iteration.settings,
        )

    return estimate


def scaled_sample_covariance(weights):
    scatter = weights @ weights.T
    return scatter / np.diag(scatter).mean()


def test_weights_known_exactly_give_their_own_scatter(step):
    settings = step.iteration.settings
    tasks = step.iterate.linear.tasks
    rotated = np.random.default_rng(0).normal(size=step.iterate.linear.fits.weights.shape)
    n_features = rotated.shape[1]
    precision = 1e12
    group_variance = 2.0
    tilted = step.iterate.tilted._replace(
        cavity=Cavity(np.full((3, n_features), precision), precision * rotated),
        grid=np.array([group_variance]),
        probabilities=np.outer([0, 1], np.ones(n_features)),
    )
    scatter = rotated_scatter(tilted.cavity, tilted_moments(tilted, tasks, settings), settings)
    whitened = rotated / np.sqrt(group_variance * tasks.variances[:, None])
    assert_allclose(scatter, whitened @ whitened.T, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("n_weights", [3, 15, 60])
def test_chance_scatter_among_many_tasks_gives_a_flat_estimate(estimate_from, n_weights):
    weights = np.random.default_rng(0).normal(size=(N_TASKS, n_weights))
    assert np.linalg.eigvalsh(scaled_sample_covariance(weights))[-1] > 2.5
    assert_allclose(np.linalg.eigvalsh(estimate_from(weights)), 1, atol=0.3)


def test_a_strong_common_factor_is_kept_and_the_rest_is_flattened(estimate_from):
    rng = np.random.default_rng(0)
    loadings = rng.choice([-1, 1], N_TASKS)
    weights = np.outer(loadings, 2 * rng.normal(size=15)) + rng.normal(size=(N_TASKS, 15))
    eigenvalues, eigenvectors = np.linalg.eigh(estimate_from(weights))
    assert abs(eigenvectors[:, -1] @ loadings) > 0.95 * np.linalg.norm(loadings)
    assert eigenvalues[-1] > 0.75 * np.linalg.eigvalsh(scaled_sample_covariance(weights))[-1]
    assert eigenvalues[-2] < 2 * eigenvalues[0]


def test_many_weights_give_their_sample_covariance(estimate_from):
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(N_TASKS, N_TASKS)) @ rng.normal(size=(N_TASKS, 10_000))
    assert_allclose(estimate_from(weights), scaled_sample_covariance(weights), atol=0.005)
