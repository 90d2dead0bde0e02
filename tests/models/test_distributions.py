"""The GIG and eq. 5 against mpmath, SciPy and quadrature."""

import inspect

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import numpyro
import pytest
from numpy.testing import assert_allclose
from numpyro.contrib.control_flow import scan
from scipy import integrate, stats

from sbmtl.models.distributions import GIG, MatrixGeneralizedHyperbolic, log_bessel_k

pytestmark = pytest.mark.usefixtures("float64")
ARGUMENTS = [1e-8, 1e-3, 1.0, 40.0, 1e4]
CASES = [
    ((0.7, 2.0, 3.0), stats.geninvgauss(0.7, np.sqrt(6.0), scale=np.sqrt(2 / 3))),
    ((-3.0, 0.5, 0.1), stats.geninvgauss(-3.0, np.sqrt(0.05), scale=np.sqrt(5.0))),
    ((2.5, 0.0, 3.0), stats.gamma(2.5, scale=2 / 3)),
    ((-3.5, 4.0, 0.0), stats.invgamma(3.5, scale=2.0)),
]


def bessel_neighbours(order, z):
    """K at order − 1, order and order + 1, by the upward recurrence."""
    order, z = mpmath.mpf(order), mpmath.mpf(z)
    current = abs(order) % 1
    values = [mpmath.besselk(current + step, z) for step in (-1, 0, 1)]
    while current + 0.5 < abs(order):
        current += 1
        values = [*values[1:], values[1] + 2 * current / z * values[2]]
    return values if order >= 0 else values[::-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "order", [-300.5, -1.0, 0.0, 0.3, 1.0, 7.25, 200.0, pytest.param(1e4, marks=pytest.mark.slow)]
)
@mpmath.workdps(40)
def test_bessel_and_moments_match_mpmath(order):
    z = np.array(ARGUMENTS)
    expected = []
    for value in ARGUMENTS:
        below, at, above = bessel_neighbours(order, value)
        step = mpmath.mpf(10) ** -12
        up, down = (bessel_neighbours(order + s, value)[1] for s in (step, -step))
        slope = mpmath.log(up / down) / (2 * step)
        expected.append([mpmath.log(at), above / at, below / at, slope])
    log_k, above, below, slope = np.array(expected, dtype=float).T
    distribution = GIG(order, 2 * z, z / 2)
    by_order, by_z = jax.vmap(jax.grad(log_bessel_k, (0, 1)), (None, 0))(order, z)
    assert_allclose(log_bessel_k(order, z), log_k, rtol=0, atol=1e-9)
    assert_allclose(distribution.mean, 2 * above, rtol=1e-9)
    assert_allclose(distribution.mean_inverse, below / 2, rtol=1e-9)
    assert_allclose(distribution.mean_log, np.log(2) + slope, atol=1e-9)
    assert_allclose(by_order, slope, atol=1e-9)
    assert_allclose(by_z, -(above + below) / 2, rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(("parameters", "oracle"), CASES)
def test_gig_matches_scipy(parameters, oracle):
    distribution = GIG(*parameters)
    points = oracle.ppf([0.01, 0.4, 0.99])
    assert_allclose(distribution.log_prob(points), oracle.logpdf(points), rtol=1e-9)
    assert_allclose([distribution.mean, distribution.variance], oracle.stats("mv"), rtol=1e-9)
    draws = np.asarray(jax.jit(lambda d: d.sample(jax.random.key(0), (100_000,)))(distribution))
    levels = np.array([0.002, 0.05, 0.3, 0.5, 0.7, 0.95, 0.998])
    shares = (draws[:, None] < oracle.ppf(levels)).mean(0)
    assert np.all(np.abs(shares - levels) < 4 * np.sqrt(levels * (1 - levels) / len(draws)))


def test_limits_work_when_traced_and_batched():
    omega, chi, phi = jnp.array([parameters for parameters, _ in CASES]).T
    density = jax.jit(jax.vmap(jax.value_and_grad(lambda *p: GIG(*p).log_prob(1.3), (0, 1, 2))))
    values, gradients = density(omega, chi, phi)
    assert_allclose(values, [oracle.logpdf(1.3) for _, oracle in CASES], rtol=1e-9)
    assert np.isfinite(gradients).all()


@pytest.mark.slow
def test_draws_carry_the_gradient_of_the_mean():
    point = jnp.array([0.7, 2.0, 3.0])
    sampled = jax.jit(jax.grad(lambda p: GIG(*p).sample(jax.random.key(1), (20_000,)).mean()))
    assert_allclose(sampled(point), jax.grad(lambda p: GIG(*p).mean)(point), rtol=0.02)


def test_missing_moments_are_infinite_and_improper_densities_are_refused():
    assert GIG(-1.0, 2.0, 0.0).mean == np.inf
    assert GIG(-1.5, 2.0, 0.0).variance == np.inf
    assert GIG(0.5, 0.0, 2.0).mean_inverse == np.inf
    with pytest.raises(ValueError, match="omega > 0"):
        GIG(-1.0, 0.0, 2.0)


ROW = np.array([[2.0, 0.6], [0.6, 0.5]])
COLUMN = np.array([[1.5, -0.4, 0.2], [-0.4, 0.8, 0.1], [0.2, 0.1, 3.0]])


@pytest.mark.parametrize(("parameters", "mixing"), CASES)
def test_equation_5_is_the_integral_of_the_scale_mixture(parameters, mixing):
    distribution = MatrixGeneralizedHyperbolic(*parameters, *map(np.linalg.cholesky, (ROW, COLUMN)))
    blocks = np.random.default_rng(0).normal(size=(2, 2, 3))
    for block, value in zip(
        blocks, jax.jit(lambda d: d.log_prob(blocks))(distribution), strict=True
    ):

        def integrand(gamma, block=block):
            normal = stats.multivariate_normal(cov=np.kron(ROW, COLUMN) / gamma)
            return normal.pdf(block.ravel()) * mixing.pdf(gamma)

        integral = integrate.quad(integrand, 0, np.inf, epsabs=0, epsrel=1e-10)[0]
        assert_allclose(value, np.log(integral), rtol=1e-8)


@pytest.mark.slow
def test_equation_5_draws_have_the_kronecker_covariance():
    distribution = MatrixGeneralizedHyperbolic(
        -3.5, 4.0, 0.0, *map(np.linalg.cholesky, (ROW, COLUMN))
    )
    draws = np.asarray(distribution.sample(jax.random.key(0), (200_000,))).reshape(-1, 6)
    expected = np.kron(ROW, COLUMN) * 3.5 / 2
    deviation = np.sqrt(np.diag(expected))
    assert np.abs((np.cov(draws.T) - expected) / np.outer(deviation, deviation)).max() < 0.015
    assert_allclose(distribution.variance.ravel(), np.diag(expected))


ROOTS = tuple(map(np.linalg.cholesky, (ROW, COLUMN)))
BATCHES = [
    (GIG, (np.ones(2), 1.0, 2.0), (2,)),
    (GIG, (np.full((3, 1), 2.0), 0, np.ones(2)), (3, 2)),
    (MatrixGeneralizedHyperbolic, (-2.0, np.ones(4), 0, *ROOTS), (4,)),
    (MatrixGeneralizedHyperbolic, (0.5, 1.0, 2.0, np.stack([ROOTS[0]] * 2), ROOTS[1]), (2,)),
]


@pytest.mark.full
@pytest.mark.parametrize(("family", "parameters", "batch"), BATCHES)
def test_numpyros_contract(family, parameters, batch):
    """Shapes, pytrees, expansion, vmap, scan and gradients, all under jit."""
    distribution, key = family(*parameters, validate_args=True), jax.random.key(0)
    event = distribution.event_shape
    assert list(distribution.get_args()) == list(inspect.signature(family).parameters)[:-1]
    assert distribution.batch_shape == batch

    def moved(shift):
        return family(parameters[0] + shift, *parameters[1:])

    def chain():
        return scan(lambda c, s: (c, numpyro.sample("x", moved(s))), 0, jnp.arange(5) / 10)

    @jax.jit
    def results(passed):
        draws = passed.sample(key, (5,))
        site = numpyro.handlers.trace(numpyro.handlers.seed(chain, key)).get_trace()["x"]
        by_step = jax.vmap(lambda s, x: moved(s).log_prob(x))(jnp.arange(5) / 10, site["value"])
        value, slope = jax.vmap(jax.value_and_grad(lambda s: moved(s).log_prob(draws).sum()))(
            jnp.array([-1e-4, 0, 1e-4])
        )
        return {
            "draws": (draws, passed.expand((5, *batch)).sample(key), site["value"]),
            "densities": (passed.log_prob(draws), site["fn"].log_prob(site["value"]), by_step),
            "moments": (passed.mean, passed.variance),
            "slopes": (slope[1], (value[2] - value[0]) / 2e-4),
            "valid": passed.support(draws).all(),
        }

    found = results(distribution)
    assert {draws.shape for draws in found["draws"]} == {(5, *batch, *event)}
    assert {density.shape for density in found["densities"]} == {(5, *batch)}
    assert {moment.shape for moment in found["moments"]} == {(*batch, *event)}
    assert found["valid"]
    assert_allclose(*found["densities"][1:])
    assert_allclose(*found["slopes"], rtol=1e-5)
    with pytest.raises(ValueError, match="chi"):
        family(parameters[0], -1.0, *parameters[2:], validate_args=True)
