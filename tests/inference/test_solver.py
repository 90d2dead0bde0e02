"""The Kronecker solver and the collapsed likelihood against dense PD×PD algebra."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats
from scipy.linalg import block_diag

from sbmtl.inference._data.batches import inverse_mills
from sbmtl.inference._data.problem import Data, Targets
from sbmtl.inference._ep.observations import probit_site
from sbmtl.inference._mcmc.collapsed import Given, log_marginal_likelihood
from sbmtl.inference._numerics.solver import Design, rotate_tasks, solve
from sbmtl.models._numpyro.program import Scales

pytestmark = pytest.mark.usefixtures("float64")
P, D = 3, 8


def random_root(rng, *shape):
    factor = rng.normal(size=(*shape, shape[-1] + 2))
    return np.linalg.cholesky(factor @ factor.mT)


def random_problem(n_rows):
    rng = np.random.default_rng(n_rows)
    X, Y = rng.normal(size=(n_rows, D)), rng.normal(size=(n_rows, P))
    X -= X.mean(0)
    design, response = (X, Y.T) if n_rows < D else (X.T @ X, Y.T @ X)
    roots = random_root(rng, 2, 1), random_root(rng, 2, 3)
    return rng, X, Y, Design(design), response, roots


@pytest.mark.parametrize("n_rows", [5, 8, 20], ids=["Woodbury", "square", "tall"])
def test_solver_equals_the_dense_solve(n_rows, monkeypatch):
    monkeypatch.setattr("sbmtl.inference._numerics.solver._STRIP_ROWS", 2)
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

    solution = jax.jit(solve)(design, response, roots, rotate_tasks(noise_root, tasks), location)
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
    targets = Targets(response, Y.sum(0)[:, None], None, None)
    data = Data(design, np.array([float(n_rows)]), targets, Y.T @ Y, None, None)

    def collapsed(roots, loadings, noise_root, offsets):
        scales = Scales(roots, None, None, loadings @ loadings.T + jnp.eye(P))
        return log_marginal_likelihood(data, Given(scales, noise_root, offsets))

    def dense(roots, loadings, noise_root, offsets):
        white = X @ jax.scipy.linalg.block_diag(*roots[0], *roots[1])
        covariance = jnp.kron(loadings @ loadings.T + jnp.eye(P), white @ white.T)
        covariance += jnp.kron(noise_root @ noise_root.T, jnp.eye(n_rows))
        mean = jnp.repeat(offsets[:, 0], n_rows)
        return jax.scipy.stats.multivariate_normal.logpdf(Y.T.ravel(), mean, covariance)

    point = roots, rng.normal(size=(P, 1)), random_root(rng, P), rng.normal(size=(P, 1))
    ours, theirs = (jax.jit(jax.value_and_grad(f, range(4)))(*point) for f in (collapsed, dense))
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert_allclose(a, b, rtol=1e-7, atol=1e-8)


def test_inverse_mills_ratio_is_accurate_and_finite_in_both_tails():
    margins = np.concatenate([np.linspace(-40, 8, 481), [40.0]])
    values, slopes = jax.vmap(jax.value_and_grad(inverse_mills))(margins)
    expected = [float(mpmath.npdf(z) / mpmath.ncdf(z)) for z in margins]
    assert_allclose(values, expected, rtol=1e-9, atol=1e-100)
    assert np.isfinite(slopes).all()


@pytest.mark.parametrize(("mean", "variance"), [(0.3, 0.2), (-2.0, 1.5), (-1.0, 6.0), (3.0, 0.5)])
def test_probit_site_matches_the_tilted_moments_from_quadrature(mean, variance):
    cavity = stats.norm(mean, np.sqrt(variance))
    mass, first, second = (
        integrate.quad(
            lambda f, k=k: f**k * cavity.pdf(f) * stats.norm.cdf(f), -40, 40, points=[0]
        )[0]
        for k in range(3)
    )
    tilted_mean = first / mass
    gradient, precision = probit_site(1.0, jnp.asarray(tilted_mean), jnp.asarray(variance))
    assert_allclose(gradient, (tilted_mean - mean) / variance, rtol=1e-3)
    assert_allclose(precision, 1 / (second / mass - tilted_mean**2) - 1 / variance, rtol=1e-3)
