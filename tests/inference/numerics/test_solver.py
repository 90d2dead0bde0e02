"""These tests check the Kronecker solver and the collapsed likelihood against dense algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import block_diag

from sbmtl.inference.data.regression import Data, Intercepts, Response
from sbmtl.inference.numerics.backend import JAX, NUMPY
from sbmtl.inference.numerics.design import GramDesign, RowDesign
from sbmtl.inference.numerics.solver import rotate_tasks, solve
from sbmtl.inference.posterior.collapsed import ConditioningParameters, log_marginal_likelihood
from sbmtl.models._sampling.weight_prior import WeightPrior

pytestmark = pytest.mark.usefixtures("float64")
P = 3  # tasks
D = 8  # features


def random_cholesky_factor(rng, *shape):
    """Return the Cholesky factors of random covariances, (*shape, shape[-1])."""
    factor = rng.normal(size=(*shape, shape[-1] + 2))
    return np.linalg.cholesky(factor @ factor.mT)


def random_problem(n_rows):
    """Return a regression whose features form two groups of one and then two groups of three."""
    rng = np.random.default_rng(n_rows)
    X = rng.normal(size=(n_rows, D))
    Y = rng.normal(size=(n_rows, P))
    X -= X.mean(0)
    if n_rows < D:
        design = RowDesign(X)
        response = Y.T
    else:
        design = GramDesign(X.T @ X)
        response = Y.T @ X
    roots = (random_cholesky_factor(rng, 2, 1), random_cholesky_factor(rng, 2, 3))
    return rng, X, Y, design, response, roots


@pytest.mark.slow
@pytest.mark.parametrize("n_rows", [5, 8, 20], ids=["Woodbury", "square", "tall"])
@pytest.mark.parametrize("backend", [NUMPY, JAX], ids=["NumPy", "JAX"])
def test_solver_equals_the_dense_solve(n_rows, backend, monkeypatch):
    monkeypatch.setattr("sbmtl.inference.numerics.design._ROWS_PER_STRIP", 2)
    rng, X, Y, design, response, roots = random_problem(n_rows)
    noise_root = random_cholesky_factor(rng, P)
    task_root = random_cholesky_factor(rng, P)
    prior_mean = rng.normal(size=(P, D))
    noise = noise_root @ noise_root.T
    task_covariance = task_root @ task_root.T
    feature_root = block_diag(*roots[0], *roots[1])
    feature_covariance = feature_root @ feature_root.T

    prior_precision = np.linalg.inv(np.kron(task_covariance, feature_covariance))
    dense_covariance = np.linalg.inv(np.kron(np.linalg.inv(noise), X.T @ X) + prior_precision)
    linear_term = np.linalg.solve(noise, Y.T @ X).ravel() + prior_precision @ prior_mean.ravel()
    dense_mean = dense_covariance @ linear_term

    rotation = rotate_tasks(noise_root, task_covariance)
    solution = backend.compile(solve)(design, response, roots, rotation, prior_mean)
    covariance = solution.covariance
    assert covariance.basis.shape == (min(n_rows, D), D)
    assert_allclose(solution.mean.ravel(), dense_mean, atol=1e-9)

    # Colouring each unit vector gives a square root of the covariance.
    unit_vectors = np.eye(P * D).reshape(-1, P, D)
    colored = np.reshape(covariance.color(unit_vectors) @ feature_root.T, (P * D, -1))
    assert_allclose(colored.T @ colored, dense_covariance, atol=1e-9)
    assert_allclose(covariance.log_determinant(), np.linalg.slogdet(dense_covariance)[1])

    by_task_and_feature = dense_covariance.reshape(P, D, P, D)
    expected_traces = np.einsum("paqb,ab->pq", by_task_and_feature, feature_covariance)
    traces = covariance.task_traces(tuple(root @ root.mT for root in roots))
    assert_allclose(traces, expected_traces, atol=1e-8)

    expected_last_block = np.einsum("paqb,pq->ab", by_task_and_feature, task_covariance)[5:, 5:]
    last_block = covariance.feature_blocks(task_covariance)[1][1]
    assert_allclose(last_block, expected_last_block, atol=1e-8)


@pytest.mark.parametrize("n_rows", [5, 20])
def test_collapsed_likelihood_and_its_gradient_equal_the_dense_normal(n_rows):
    rng, X, Y, design, response, roots = random_problem(n_rows)
    data = Data(
        design=design,
        intercept_norms=np.array([float(n_rows)]),
        total=n_rows,
        response=Response(response, Y.sum(0)[:, None]),
        target_products=Y.T @ Y,
        target_variance=None,
        has_noise=None,
        intercept_prior=Intercepts.wide_prior((len(Y.T), 1)),
    )

    def collapsed(roots, loadings, noise_root, intercepts, prior_mean):
        task_covariance = loadings @ loadings.T + jnp.eye(P)
        prior = WeightPrior(roots, None, None, task_covariance, None, None, None)
        return log_marginal_likelihood(
            data, ConditioningParameters(prior, noise_root, intercepts, prior_mean)
        )

    def dense(roots, loadings, noise_root, intercepts, prior_mean):
        task_covariance = loadings @ loadings.T + jnp.eye(P)
        scaled_rows = X @ jax.scipy.linalg.block_diag(*roots[0], *roots[1])
        covariance = jnp.kron(task_covariance, scaled_rows @ scaled_rows.T)
        covariance += jnp.kron(noise_root @ noise_root.T, jnp.eye(n_rows))
        mean = (intercepts + prior_mean @ X.T).ravel()
        return jax.scipy.stats.multivariate_normal.logpdf(Y.T.ravel(), mean, covariance)

    loadings = rng.normal(size=(P, 1))
    noise_root = random_cholesky_factor(rng, P)
    intercepts = rng.normal(size=(P, 1))
    prior_mean = rng.normal(size=(P, D))
    arguments = (roots, loadings, noise_root, intercepts, prior_mean)

    def value_and_gradients(function):
        differentiated = jax.value_and_grad(function, range(len(arguments)))
        return jax.tree.leaves(jax.jit(differentiated)(*arguments))

    pairs = zip(value_and_gradients(collapsed), value_and_gradients(dense), strict=True)
    for actual, expected in pairs:
        assert_allclose(actual, expected, rtol=1e-7, atol=1e-8)
