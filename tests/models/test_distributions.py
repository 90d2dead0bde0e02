"""The GIG and the marginal prior of the paper's eq. 5 must match mpmath, SciPy and quadrature."""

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

BESSEL_ARGUMENTS = [1e-8, 1e-3, 1.0, 40.0, 1e4]

# Each case pairs (ω, χ, φ) with the same distribution in SciPy. The last two are the limits.
GIG_CASES = [
    ((0.7, 2.0, 3.0), stats.geninvgauss(0.7, np.sqrt(6.0), scale=np.sqrt(2 / 3))),
    ((-3.0, 0.5, 0.1), stats.geninvgauss(-3.0, np.sqrt(0.05), scale=np.sqrt(5.0))),
    ((2.5, 0.0, 3.0), stats.gamma(2.5, scale=2 / 3)),
    ((-3.5, 4.0, 0.0), stats.invgamma(3.5, scale=2.0)),
]

ROW_COVARIANCE = np.array([[2.0, 0.6], [0.6, 0.5]])
COLUMN_COVARIANCE = np.array([[1.5, -0.4, 0.2], [-0.4, 0.8, 0.1], [0.2, 0.1, 3.0]])
ROW_ROOT = np.linalg.cholesky(ROW_COVARIANCE)
COLUMN_ROOT = np.linalg.cholesky(COLUMN_COVARIANCE)


def bessel_k_with_neighbours(order, z):
    """Compute K at order − 1, order and order + 1, by the upward recurrence."""
    order = mpmath.mpf(order)
    z = mpmath.mpf(z)
    current_order = abs(order) % 1
    below, middle, above = (mpmath.besselk(current_order + step, z) for step in (-1, 0, 1))
    while current_order + 0.5 < abs(order):
        current_order += 1
        below, middle = middle, above
        above = below + 2 * current_order / z * middle
    # K is an even function of its order.
    return (below, middle, above) if order >= 0 else (above, middle, below)


def exact_bessel_terms(order, z):
    """Compute ln K, the ratios to K of the next and the previous order, and ∂ ln K/∂order."""
    below, middle, above = bessel_k_with_neighbours(order, z)
    step = mpmath.mpf(10) ** -12
    _, one_step_up, _ = bessel_k_with_neighbours(order + step, z)
    _, one_step_down, _ = bessel_k_with_neighbours(order - step, z)
    order_derivative = mpmath.log(one_step_up / one_step_down) / (2 * step)
    return mpmath.log(middle), above / middle, below / middle, order_derivative


@pytest.mark.slow
@pytest.mark.parametrize("order", [-300.5, -1.0, 0.0, 0.3, 1.0, 7.25, 200.0, 1e4])
@mpmath.workdps(40)
def test_bessel_and_moments_match_mpmath(order):
    exact_terms = [exact_bessel_terms(order, z) for z in BESSEL_ARGUMENTS]
    log_k, next_ratio, previous_ratio, order_derivative = np.array(exact_terms, dtype=float).T
    z = np.array(BESSEL_ARGUMENTS)
    assert_allclose(log_bessel_k(order, z), log_k, rtol=0, atol=1e-9)

    distribution = GIG(order, 2 * z, z / 2)  # so that √(χφ) = z and √(χ/φ) = 2
    assert_allclose(distribution.mean, 2 * next_ratio, rtol=1e-9)
    assert_allclose(distribution.mean_inverse, previous_ratio / 2, rtol=1e-9)
    assert_allclose(distribution.mean_log, np.log(2) + order_derivative, atol=1e-9)

    gradient = jax.vmap(jax.grad(log_bessel_k, argnums=(0, 1)), in_axes=(None, 0))
    order_gradient, z_gradient = gradient(order, z)
    assert_allclose(order_gradient, order_derivative, atol=1e-9)
    assert_allclose(z_gradient, -(next_ratio + previous_ratio) / 2, rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(("parameters", "reference"), GIG_CASES)
def test_gig_matches_scipy(parameters, reference):
    gig = GIG(*parameters)
    points = reference.ppf([0.01, 0.4, 0.99])
    assert_allclose(gig.log_prob(points), reference.logpdf(points), rtol=1e-9)
    assert_allclose([gig.mean, gig.variance], reference.stats("mv"), rtol=1e-9)

    draws = np.asarray(jax.jit(lambda gig: gig.sample(jax.random.key(0), (100_000,)))(gig))
    levels = np.array([0.002, 0.05, 0.3, 0.5, 0.7, 0.95, 0.998])
    proportions_below = (draws[:, None] < reference.ppf(levels)).mean(0)
    standard_errors = np.sqrt(levels * (1 - levels) / len(draws))
    assert np.all(np.abs(proportions_below - levels) < 4 * standard_errors)


def test_gamma_limits_work_when_traced_and_batched():
    def log_density(omega, chi, phi):
        return GIG(omega, chi, phi).log_prob(1.3)

    omega, chi, phi = jnp.array([parameters for parameters, _ in GIG_CASES]).T
    batched = jax.jit(jax.vmap(jax.value_and_grad(log_density, argnums=(0, 1, 2))))
    log_densities, gradients = batched(omega, chi, phi)
    assert_allclose(log_densities, [reference.logpdf(1.3) for _, reference in GIG_CASES], rtol=1e-9)
    assert np.isfinite(gradients).all()


@pytest.mark.full
def test_draws_carry_the_gradient_of_the_mean():
    def sample_mean(parameters):
        return GIG(*parameters).sample(jax.random.key(1), (20_000,)).mean()

    def exact_mean(parameters):
        return GIG(*parameters).mean

    parameters = jnp.array([0.7, 2.0, 3.0])
    sample_gradient = jax.jit(jax.grad(sample_mean))(parameters)
    assert_allclose(sample_gradient, jax.grad(exact_mean)(parameters), rtol=0.02)


def test_missing_moments_are_infinite_and_improper_densities_are_refused():
    assert GIG(-1.0, 2.0, 0.0).mean == np.inf
    assert GIG(-1.5, 2.0, 0.0).variance == np.inf
    assert GIG(0.5, 0.0, 2.0).mean_inverse == np.inf
    with pytest.raises(ValueError, match="omega > 0"):
        GIG(-1.0, 0.0, 2.0)


@pytest.mark.parametrize(("parameters", "mixing"), GIG_CASES)
def test_equation_5_is_the_integral_of_the_scale_mixture(parameters, mixing):
    def joint_density(gamma, block):
        normal = stats.multivariate_normal(cov=np.kron(ROW_COVARIANCE, COLUMN_COVARIANCE) / gamma)
        return normal.pdf(block.ravel()) * mixing.pdf(gamma)

    marginal = MatrixGeneralizedHyperbolic(*parameters, ROW_ROOT, COLUMN_ROOT)
    blocks = np.random.default_rng(0).normal(size=(2, 2, 3))
    log_densities = jax.jit(lambda marginal: marginal.log_prob(blocks))(marginal)
    for block, log_density in zip(blocks, log_densities, strict=True):
        integral, _ = integrate.quad(
            joint_density, 0, np.inf, args=(block,), epsabs=0, epsrel=1e-10
        )
        assert_allclose(log_density, np.log(integral), rtol=1e-8)


@pytest.mark.slow
def test_equation_5_draws_have_the_kronecker_covariance():
    marginal = MatrixGeneralizedHyperbolic(-3.5, 4.0, 0.0, ROW_ROOT, COLUMN_ROOT)
    draws = np.asarray(marginal.sample(jax.random.key(0), (200_000,))).reshape(-1, 6)
    # Here 1/γ ~ Gamma(3.5, rate 2).
    expected = np.kron(ROW_COVARIANCE, COLUMN_COVARIANCE) * 3.5 / 2
    stds = np.sqrt(np.diag(expected))
    relative_errors = (np.cov(draws.T) - expected) / np.outer(stds, stds)
    assert np.abs(relative_errors).max() < 0.015
    assert_allclose(marginal.variance.ravel(), np.diag(expected))


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "parameters", "batch_shape"),
    [
        (GIG, (np.ones(2), 1.0, 2.0), (2,)),
        (GIG, (np.full((3, 1), 2.0), 0, np.ones(2)), (3, 2)),
        (MatrixGeneralizedHyperbolic, (-2.0, np.ones(4), 0, ROW_ROOT, COLUMN_ROOT), (4,)),
        (MatrixGeneralizedHyperbolic, (0.5, 1.0, 2.0, np.stack([ROW_ROOT] * 2), COLUMN_ROOT), (2,)),
    ],
)
def test_distributions_keep_numpyros_contract(family, parameters, batch_shape):
    """Check shapes, pytrees, expansion, vmap, scan and gradients, all under jit."""
    distribution = family(*parameters, validate_args=True)
    event_shape = distribution.event_shape
    key = jax.random.key(0)
    assert list(distribution.get_args()) == list(inspect.signature(family).parameters)[:-1]
    assert distribution.batch_shape == batch_shape

    omega, *fixed_parameters = parameters
    shifts = jnp.arange(5) / 10

    def with_omega_shifted(shift):
        return family(omega + shift, *fixed_parameters)

    def scan_step(carry, shift):
        return carry, numpyro.sample("x", with_omega_shifted(shift))

    def log_density_at_shift(shift, value):
        return with_omega_shifted(shift).log_prob(value)

    @jax.jit
    def exercise(distribution):
        draws = distribution.sample(key, (5,))
        expanded_draws = distribution.expand((5, *batch_shape)).sample(key)

        program = numpyro.handlers.seed(lambda: scan(scan_step, 0, shifts), key)
        site = numpyro.handlers.trace(program).get_trace()["x"]

        total_and_gradient = jax.value_and_grad(
            lambda shift: log_density_at_shift(shift, draws).sum()
        )
        totals, gradients = jax.vmap(total_and_gradient)(jnp.array([-1e-4, 0, 1e-4]))
        return {
            "draws": (draws, expanded_draws, site["value"]),
            "direct_density": distribution.log_prob(draws),
            "scanned_density": site["fn"].log_prob(site["value"]),
            "mapped_density": jax.vmap(log_density_at_shift)(shifts, site["value"]),
            "moments": (distribution.mean, distribution.variance),
            "gradient": gradients[1],
            "finite_difference": (totals[2] - totals[0]) / 2e-4,
            "is_in_support": distribution.support(draws).all(),
        }

    results = exercise(distribution)
    assert {draws.shape for draws in results["draws"]} == {(5, *batch_shape, *event_shape)}
    for name in ("direct_density", "scanned_density", "mapped_density"):
        assert results[name].shape == (5, *batch_shape)
    assert {moment.shape for moment in results["moments"]} == {(*batch_shape, *event_shape)}
    assert results["is_in_support"]
    assert_allclose(results["scanned_density"], results["mapped_density"])
    assert_allclose(results["gradient"], results["finite_difference"], rtol=1e-5)
    with pytest.raises(ValueError, match="chi"):
        family(omega, -1.0, *parameters[2:], validate_args=True)
