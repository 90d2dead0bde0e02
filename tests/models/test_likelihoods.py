"""Every likelihood must agree with quadrature over its NumPyro distribution, and with its draws."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from helpers import LIKELIHOODS, fit
from numpy.testing import assert_allclose
from numpyro import distributions
from scipy import stats

from sbmtl import likelihoods
from sbmtl.models._likelihoods.tasks import TaskLikelihoods
from sbmtl.models._likelihoods.truncated_normal import inverse_mills
from sbmtl.models.likelihoods import BY_NAME

pytestmark = pytest.mark.usefixtures("float64")

for_every_likelihood = pytest.mark.parametrize(
    "likelihood", LIKELIHOODS.values(), ids=list(LIKELIHOODS)
)
for_several_cavities = pytest.mark.parametrize(
    ("mean", "variance"), [(0.3, 0.2), (-2, 1.5), (-1, 6), (3, 0.5)]
)

# Exact integrals over f are sums over this fine grid.
F_GRID, F_SPACING = np.linspace(-30, 30, 6001, retstep=True)


def vector(number):
    """Wrap a number in an array for a single task, since a likelihood's methods take arrays."""
    return np.array([number], float)


def noise_of(likelihood):
    return vector(0.7 if likelihood.has_noise else 1.0)


def simulate_targets(likelihood, f):
    rng = np.random.default_rng(0)
    noise = noise_of(likelihood)
    residuals = rng.normal(0, np.sqrt(noise), len(f))
    return likelihood._simulate(rng, f, residuals, noise)


def typical_targets(likelihood):
    """Return a low, a middling and a high target. If censored, the outer two are at the limits."""
    targets = simulate_targets(likelihood, np.linspace(-2, 2, 200))
    return np.quantile(targets, [0.02, 0.5, 0.98], method="lower")


def joint_masses(likelihood, y, mean, variance):
    """Compute p(y | f) N(f | mean, variance) df on the grid, with the density that NUTS uses."""
    log_likelihood = likelihood.distribution(F_GRID, np.sqrt(noise_of(likelihood))).log_prob(y)
    return np.exp(log_likelihood) * stats.norm(mean, np.sqrt(variance)).pdf(F_GRID) * F_SPACING


def tilted_moments(likelihood, y, mean, variance):
    """Give the mean and the variance of f given y, by quadrature."""
    masses = joint_masses(likelihood, y, mean, variance)
    tilted_mean = np.average(F_GRID, weights=masses)
    return tilted_mean, np.average((F_GRID - tilted_mean) ** 2, weights=masses)


# --- Tests of every likelihood ---


def test_every_built_in_likelihood_is_tested():
    tested = {type(likelihood).__name__ for likelihood in LIKELIHOODS.values()}
    # ``Categorical`` spans several tasks, and has its own tests in ``test_multinomial.py``.
    assert set(likelihoods.__all__) - tested == {"Likelihood", "Categorical"}


@for_every_likelihood
@for_several_cavities
def test_site_matches_the_tilted_moments(likelihood, mean, variance):
    likelihood = likelihood._standardized(0.0, 1.0)
    for y in typical_targets(likelihood):
        tilted_mean, tilted_variance = tilted_moments(likelihood, y, mean, variance)
        score, precision = likelihood._match_site(
            vector(y), vector(tilted_mean), vector(variance), noise_of(likelihood)
        )
        assert_allclose(score, (tilted_mean - mean) / variance, rtol=1e-3, atol=1e-3)
        assert_allclose(precision, 1 / tilted_variance - 1 / variance, rtol=1e-3, atol=1e-3)


@for_every_likelihood
@for_several_cavities
def test_predictive_density_integrates_f_out(likelihood, mean, variance):
    has_closed_form = likelihood._defines("_latent_interval")
    tolerance = 1e-8 if has_closed_form else 2e-3
    for y in typical_targets(likelihood):
        log_density = likelihood._log_predictive_density(
            vector(y), vector(mean), vector(variance), noise_of(likelihood)
        )
        expected = np.log(joint_masses(likelihood, y, mean, variance).sum())
        assert_allclose(log_density, expected, atol=tolerance)


@for_every_likelihood
@for_several_cavities
def test_the_predictive_derivatives_follow_from_the_tilted_moments(likelihood, mean, variance):
    likelihood = likelihood._standardized(0.0, 1.0)
    for y in typical_targets(likelihood):
        tilted_mean, tilted_variance = tilted_moments(likelihood, y, mean, variance)
        derivatives = likelihood._predictive_derivatives(
            vector(y), vector(mean), vector(variance), noise_of(likelihood)
        )
        expected = np.array([tilted_mean - mean, 1 - tilted_variance / variance]) / variance
        assert_allclose(np.ravel(derivatives), expected, rtol=2e-3, atol=2e-3)


@pytest.mark.slow
@for_every_likelihood
def test_predictions_are_the_moments_of_numpy_and_numpyro_draws(likelihood):
    f = np.random.default_rng(1).normal(0.4, 0.5, 200_000)
    noise = noise_of(likelihood)
    predicted = np.ravel(likelihood._predict(vector(0.4), vector(0.5**2), noise))

    numpy_draws = simulate_targets(likelihood, f)
    assert_allclose([numpy_draws.mean(), numpy_draws.var()], predicted, rtol=0.03)
    numpyro_draws = likelihood.distribution(f[:50_000], np.sqrt(noise)).sample(jax.random.key(0))
    assert_allclose([numpyro_draws.mean(), numpyro_draws.var()], predicted, rtol=0.06)


@for_every_likelihood
@pytest.mark.parametrize("proportion", [0.1, 0.85])
def test_quantiles_are_those_of_draws_from_a_mixture(likelihood, proportion):
    means = np.array([-0.5, 1.2])
    f = np.random.default_rng(1).normal(np.resize(means, 200_000), 0.7)
    # A label's quantile is that of its probability.
    is_label = likelihood == BY_NAME["probit"]
    draws = stats.norm.cdf(f) if is_label else simulate_targets(likelihood, f)
    quantile = likelihood._quantile(
        proportion, means[:, None, None], vector(0.49), noise_of(likelihood)
    ).item()
    assert (draws < quantile - 1e-9).mean() - 0.015 < proportion
    assert proportion < (draws <= quantile + 1e-9).mean() + 0.015


# --- Tests of particular likelihoods ---


def test_a_site_does_not_depend_on_the_other_observations_of_its_batch():
    """The first count lies far from its mean, and the second needs many more nodes."""
    y, mean, variance = np.array([[40.0, 3000.0], [0.0, 8.0], [0.3, 0.3]])
    together = likelihoods.Poisson()._match_site(y, mean, variance, vector(1))
    alone = likelihoods.Poisson()._match_site(y[:1], mean[:1], variance[:1], vector(1))
    assert_allclose(np.array(together)[:, :1], alone, rtol=0.01)


def test_a_huge_count_is_integrated_where_it_lies():
    f, spacing = np.linspace(9, 10, 20001, retstep=True)
    log_joint = stats.poisson.logpmf(13000, np.exp(f)) + stats.norm.logpdf(f, 2, 0.5)
    log_density = likelihoods.Poisson()._log_predictive_density(
        y=vector(13000), mean=vector(2), variance=vector(0.5**2), noise=vector(1)
    )
    assert_allclose(log_density, np.logaddexp.reduce(log_joint) + np.log(spacing), atol=0.05)


def test_a_labels_information_and_sensitivity_are_squared_derivatives():
    probit = BY_NAME["probit"]
    f = vector(0.6)
    unit_variance = vector(1)
    probability = stats.norm.cdf(f)
    fisher_information = stats.norm.pdf(f) ** 2 / (probability * (1 - probability))
    assert_allclose(probit._information(f, unit_variance), fisher_information)

    step = 1e-5
    above, _ = probit._predict(f + step, unit_variance, unit_variance)
    below, _ = probit._predict(f - step, unit_variance, unit_variance)
    derivative = (above - below) / (2 * step)
    assert_allclose(probit._sensitivity(f, unit_variance), derivative**2, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "y", "interval"),
    [
        ("ordinal", 2.0, (-1, 0.2)),
        ("censored", -0.5, (-np.inf, -0.5)),
        ("censored", 2.0, (2, np.inf)),
    ],
)
def test_a_level_or_a_limit_is_an_interval_of_the_latent(name, y, interval):
    likelihood = LIKELIHOODS[name]
    f = 0.4
    noise = noise_of(likelihood)
    std = noise.item() ** 0.5
    standardized_ends = np.subtract(interval, f).clip(-40, 40) / std
    latent = stats.truncnorm(*standardized_ends, loc=f, scale=std)
    moments = likelihood._latent_moments(vector(y), vector(f), noise)
    assert_allclose(np.ravel(moments), [latent.mean(), latent.var(), latent.entropy()])

    probability = np.diff(stats.norm.cdf(interval, f, std))
    assert_allclose(likelihood._log_prob(vector(y), vector(f), noise), np.log(probability))


@pytest.mark.parametrize(("y", "standardized_ends"), [(1.0, (0.8, 40)), (0.0, (-40, 0.8))])
def test_a_labels_latent_is_a_truncated_normal(y, standardized_ends):
    latent = stats.truncnorm(*standardized_ends, loc=-0.8)
    moments = BY_NAME["probit"]._latent_moments(vector(y), mean=vector(-0.8), noise=vector(1))
    assert_allclose(np.ravel(moments), [latent.mean(), latent.var(), latent.entropy()])


def test_inverse_mills_ratio_is_accurate_and_finite_in_both_tails():
    margins = np.concatenate([np.linspace(-40, 8, 481), [40.0]])
    expected = [float(mpmath.npdf(z) / mpmath.ncdf(z)) for z in margins]
    jax_ratios, gradients = jax.vmap(jax.value_and_grad(inverse_mills))(margins)
    assert_allclose(jax_ratios, expected, rtol=1e-9, atol=1e-100)
    assert_allclose(inverse_mills(margins), expected, rtol=1e-9, atol=1e-100)
    assert np.isfinite(gradients).all()


def test_tasks_gathered_by_likelihood_come_back_in_their_order():
    names = ("probit", "gaussian", "gaussian", "probit", "gaussian")
    task_likelihoods = tuple(BY_NAME[name] for name in names)
    arguments = np.random.default_rng(0).random((3, 4, 5))  # the mean, the variance and the noise
    together = TaskLikelihoods(task_likelihoods).apply(
        lambda likelihood: likelihood._predict, *arguments
    )
    one_by_one = [
        likelihood._predict(*arguments[..., task])
        for task, likelihood in enumerate(task_likelihoods)
    ]
    assert_allclose(together, np.stack(one_by_one, axis=-1))


# --- Tests of what users declare ---


@pytest.mark.parametrize(
    ("declare", "cause"),
    [
        (lambda: likelihoods.Censored(), "needs a limit"),
        (lambda: likelihoods.Censored(lower=2, upper=1), "below every upper"),
        (lambda: likelihoods.Censored(lower=0, log=True), "above zero"),
        (lambda: likelihoods.Censored(lower="low"), "finite numbers"),
        (lambda: likelihoods.Ordinal(levels=[2, 1]), "must rise"),
        (lambda: likelihoods.Ordinal(levels=list("abc"), thresholds=[0]), "one fewer"),
        (lambda: likelihoods.StudentT(dof=0), "positive"),
    ],
)
def test_bad_declarations_name_the_cause(declare, cause):
    with pytest.raises(ValueError, match=cause):
        declare()


class TenTimesPoisson(likelihoods.Poisson):
    def distribution(self, f, noise_std):
        return distributions.Poisson(10 * jnp.exp(f))


def test_a_redefined_distribution_is_the_one_that_is_fitted():
    class Cauchy(likelihoods.Gaussian):
        def distribution(self, f, noise_std):
            return distributions.Cauchy(f, noise_std)

    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 4))
    counts = rng.poisson(10 * np.exp(0.3 * X[:, 0]))
    count_fit = fit("ep", X, counts, likelihood=TenTimesPoisson())
    assert abs(count_fit.intercept[0]) < 0.1

    with_outliers = np.where(X[:, 0] < -1.8, 15, X[:, 0] + rng.normal(size=200))
    robust_fit = fit("ep", X, with_outliers, likelihood=Cauchy())
    assert abs(robust_fit.coef[0, 0] - 1) < 0.3
    assert np.isfinite(robust_fit.predict(X)).all()


def test_a_likelihood_that_transforms_its_target_cannot_be_redefined():
    with pytest.raises(TypeError, match="Subclass Likelihood instead"):
        type("Mine", (likelihoods.LogNormal,), {"distribution": TenTimesPoisson.distribution})


@pytest.mark.parametrize("dispersion", [0, 0.02, 2.0])
@pytest.mark.parametrize("proportion", [0.05, 0.95])
def test_quantiles_of_counts_are_those_of_fine_quadrature(dispersion, proportion):
    rng = np.random.default_rng(0)
    mean = rng.uniform(-2, 4, (300, 1))
    std = np.geomspace(1e-3, 0.4, 300)[:, None]
    likelihood = likelihoods.Poisson()
    if dispersion:
        likelihood = likelihoods.NegativeBinomial(dispersion=dispersion)
    quantiles = likelihood._quantile(proportion, mean[None], std[None] ** 2, np.ones(1))

    nodes = np.linspace(-7, 7, 401)
    rates = np.exp(mean + std * nodes)
    counts = stats.poisson(rates)
    if dispersion:
        counts = stats.nbinom(1 / dispersion, 1 / (1 + dispersion * rates))
    below, at = (
        np.average(counts.cdf(quantiles - step), axis=1, weights=stats.norm.pdf(nodes))
        for step in (1, 0)
    )
    assert (below < proportion + 5e-5).all()
    assert (at > proportion - 5e-5).all()
