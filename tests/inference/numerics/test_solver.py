"""The Kronecker solver and the collapsed likelihood against dense PD×PD algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import block_diag

from sbmtl.inference.data.regression import Data, Response
from sbmtl.inference.numerics.backend import JAX, NUMPY
from sbmtl.inference.numerics.design import GramDesign, RowDesign
from sbmtl.inference.numerics.solver import rotate_tasks, solve
from sbmtl.inference.posterior.programs import Given, log_marginal_likelihood
from sbmtl.models._program import WeightPrior

pytestmark = pytest.mark.usefixtures("float64")
P, D = 3, 8


def random_root(rng, *shape):
    factor = rng.normal(size=(*shape, shape[-1] + 2))
    return np.linalg.cholesky(factor @ factor.mT)


def random_problem(n_rows):
    rng = np.random.default_rng(n_rows)
    X, Y = rng.normal(size=(n_rows, D)), rng.normal(size=(n_rows, P))
    X -= X.mean(0)
    design, response = (RowDesign(X), Y.T) if n_rows < D else (GramDesign(X.T @ X), Y.T @ X)
    roots = random_root(rng, 2, 1), random_root(rng, 2, 3)
    return rng, X, Y, design, response, roots


@pytest.mark.slow
@pytest.mark.parametrize("n_rows", [5, 8, 20], ids=["Woodbury", "square", "tall"])
@pytest.mark.parametrize("backend", [NUMPY, JAX], ids=["NumPy", "JAX"])
def test_solver_equals_the_dense_solve(n_rows, backend, monkeypatch):
    monkeypatch.setattr("sbmtl.inference.numerics.design._STRIP_ROWS", 2)
    rng, X, Y, design, response, roots = random_problem(n_rows)
    noise_root, task_root, location = (
        random_root(rng, P),
        random_root(rng, P),
        rng.normal(size=(P, D)),
    )
    noise, tasks = noise_root @ noise_root.T, task_root @ task_root.T
    root = block_diag(*roots[0], *roots[1])
    prior = np.linalg.inv(np.kron(tasks, root @ root.T))
    dense = np.linalg.inv(np.kron(np.linalg.inv(noise), X.T @ X) + prior)
    mean = dense @ (np.linalg.solve(noise, Y.T @ X).ravel() + prior @ location.ravel())

    solution = backend.compile(solve)(
        design, response, roots, rotate_tasks(noise_root, tasks), location
    )
    covariance = solution.covariance
    assert covariance.basis.shape == (min(n_rows, D), D)
    assert_allclose(solution.mean.ravel(), mean, atol=1e-9)
    colored = np.reshape(covariance.color(np.eye(P * D).reshape(-1, P, D)) @ root.T, (P * D, -1))
    assert_allclose(colored.T @ colored, dense, atol=1e-9)
    assert_allclose(covariance.log_determinant(), np.linalg.slogdet(dense)[1])
    dense = dense.reshape(P, D, P, D)
    expected = np.einsum("paqb,ab->pq", dense, root @ root.T)
    assert_allclose(covariance.task_traces(tuple(r @ r.mT for r in roots)), expected, atol=1e-8)
    expected = np.einsum("paqb,pq->ab", dense, tasks)[5:, 5:]
    assert_allclose(covariance.feature_blocks(tasks)[1][1], expected, atol=1e-8)


@pytest.mark.parametrize("n_rows", [5, 20])
def test_collapsed_likelihood_and_its_gradient_equal_the_dense_normal(n_rows):
    rng, X, Y, design, response, roots = random_problem(n_rows)
    targets = Response(response, Y.sum(0)[:, None])
    data = Data(design, np.array([float(n_rows)]), n_rows, targets, Y.T @ Y, None, None)

    def collapsed(roots, loadings, noise_root, intercepts, location):
        scales = WeightPrior(
            roots, None, None, loadings @ loadings.T + jnp.eye(P), None, None, None
        )
        return log_marginal_likelihood(data, Given(scales, noise_root, intercepts, location))

    def dense(roots, loadings, noise_root, intercepts, location):
        white = X @ jax.scipy.linalg.block_diag(*roots[0], *roots[1])
        covariance = jnp.kron(loadings @ loadings.T + jnp.eye(P), white @ white.T)
        covariance += jnp.kron(noise_root @ noise_root.T, jnp.eye(n_rows))
        mean = (intercepts + location @ X.T).ravel()
        return jax.scipy.stats.multivariate_normal.logpdf(Y.T.ravel(), mean, covariance)

    point = roots, rng.normal(size=(P, 1)), random_root(rng, P), rng.normal(size=(P, 1))
    point = *point, rng.normal(size=(P, X.shape[1]))
    ours, theirs = (jax.jit(jax.value_and_grad(f, range(5)))(*point) for f in (collapsed, dense))
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert_allclose(a, b, rtol=1e-7, atol=1e-8)
