"""One battery for every likelihood, against quadrature and its own NumPyro distribution."""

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
from sbmtl.models._likelihoods.discrete import inverse_mills
from sbmtl.models._likelihoods.tasks import TaskLikelihoods
from sbmtl.models.likelihoods import BY_NAME

pytestmark = pytest.mark.usefixtures("float64")
every = pytest.mark.parametrize("kind", LIKELIHOODS.values(), ids=list(LIKELIHOODS))
cavities = pytest.mark.parametrize(("mean", "variance"), [(0.3, 0.2), (-2, 1.5), (-1, 6), (3, 0.5)])
F, STEP = np.linspace(-30, 30, 6001, retstep=True)
ONE = np.ones(1)


def noise_of(kind):
    return ONE * (0.7 if kind.has_noise else 1.0)


def draws_of(kind, f, seed=0):
    rng, noise = np.random.default_rng(seed), noise_of(kind)
    return kind._simulate(rng, f, rng.normal(0, np.sqrt(noise), len(f)), noise)


def some_targets(kind):
    """A low and a high one, which for a censored target are its limits, and a middling one."""
    draws = draws_of(kind, np.linspace(-2, 2, 200))
    return np.quantile(draws, [0.02, 0.5, 0.98], method="lower")


def joint(kind, y, mean, variance):
    """p(y | f) N(f | mean, variance) df, with the density that NUTS uses."""
    log_likelihood = kind.distribution(F, np.sqrt(noise_of(kind))).log_prob(y)
    return np.exp(log_likelihood) * stats.norm(mean, np.sqrt(variance)).pdf(F) * STEP


def test_the_battery_has_every_kind():
    tested = {type(kind).__name__ for kind in LIKELIHOODS.values()}
    assert set(likelihoods.__all__) - tested == {"Likelihood", "Categorical"}  # which is Probit's


@every
@cavities
def test_site_matches_the_tilted_moments(kind, mean, variance):
    kind = kind._standardized(0.0, 1.0)
    for y in some_targets(kind):
        tilted = joint(kind, y, mean, variance)
        tilted_mean = np.average(F, weights=tilted)
        tilted_variance = np.average((F - tilted_mean) ** 2, weights=tilted)
        slope, precision = kind._match_site(
            ONE * y, ONE * tilted_mean, ONE * variance, noise_of(kind)
        )
        assert_allclose(slope, (tilted_mean - mean) / variance, rtol=1e-3, atol=1e-3)
        assert_allclose(precision, 1 / tilted_variance - 1 / variance, rtol=1e-3, atol=1e-3)


@every
@cavities
def test_predictive_density_integrates_f_out(kind, mean, variance):
    for y in some_targets(kind):
        ours = kind._log_density(ONE * y, ONE * mean, ONE * variance, noise_of(kind))
        tolerance = 1e-8 if kind._defines("_latent_interval") else 2e-3
        assert_allclose(ours, np.log(joint(kind, y, mean, variance).sum()), atol=tolerance)


def test_a_huge_count_is_integrated_where_it_lies():
    fine, step = np.linspace(9, 10, 20001, retstep=True)
    exact = stats.poisson.logpmf(13000, np.exp(fine)) + stats.norm.logpdf(fine, 2, 0.5)
    ours = likelihoods.Poisson()._log_density(ONE * 13000, ONE * 2, ONE / 4, ONE)
    assert_allclose(ours, np.logaddexp.reduce(exact) + np.log(step), atol=0.05)


@pytest.mark.slow
@every
def test_predictions_are_the_moments_of_both_kinds_of_draw(kind):
    f, noise = np.random.default_rng(1).normal(0.4, 0.5, 200_000), noise_of(kind)
    expected = np.ravel(kind._predict(ONE * 0.4, ONE / 4, noise))
    sampled = kind.distribution(f[:50_000], np.sqrt(noise)).sample(jax.random.key(0))
    for draws, tolerance in [(draws_of(kind, f), 0.03), (sampled, 0.06)]:
        assert_allclose([draws.mean(), draws.var()], expected, rtol=tolerance)


@every
@pytest.mark.parametrize("share", [0.1, 0.85])
def test_quantiles_are_those_of_draws_from_a_mixture(kind, share):
    means = np.array([-0.5, 1.2])
    f = np.random.default_rng(1).normal(np.resize(means, 200_000), 0.7)
    draws = stats.norm.cdf(f) if kind == BY_NAME["probit"] else draws_of(kind, f)
    ours = kind._quantile(share, means[:, None, None], ONE * 0.49, noise_of(kind)).item()
    assert (draws < ours - 1e-9).mean() - 0.015 < share < (draws <= ours + 1e-9).mean() + 0.015


def test_a_labels_information_and_sensitivity_are_squared_slopes():
    kind, f, h = BY_NAME["probit"], ONE * 0.6, 1e-5
    chance = stats.norm.cdf(f)
    assert_allclose(kind._information(f, ONE), stats.norm.pdf(f) ** 2 / (chance * (1 - chance)))
    slope = (kind._predict(f + h, ONE, ONE)[0] - kind._predict(f - h, ONE, ONE)[0]) / (2 * h)
    assert_allclose(kind._sensitivity(f, ONE), slope**2, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "y", "ends"),
    [
        ("ordinal", 2.0, (-1, 0.2)),
        ("censored", -0.5, (-np.inf, -0.5)),
        ("censored", 2.0, (2, np.inf)),
    ],
)
def test_a_grade_or_a_limit_is_an_interval_of_the_latent(name, y, ends):
    kind, std = LIKELIHOODS[name], noise_of(LIKELIHOODS[name]).item() ** 0.5
    latent = stats.truncnorm(*(np.subtract(ends, 0.4).clip(-40, 40) / std), loc=0.4, scale=std)
    ours = kind._latent_moments(ONE * y, ONE * 0.4, noise_of(kind))
    assert_allclose(np.ravel(ours), [latent.mean(), latent.var(), latent.entropy()])
    mass = np.diff(stats.norm.cdf(ends, 0.4, std))
    assert_allclose(kind._log_prob(ONE * y, ONE * 0.4, noise_of(kind)), np.log(mass))


@pytest.mark.parametrize(("y", "ends"), [(1.0, (0.8, 40)), (0.0, (-40, 0.8))])
def test_a_labels_latent_is_a_truncated_normal(y, ends):
    latent = stats.truncnorm(*ends, loc=-0.8)
    ours = BY_NAME["probit"]._latent_moments(ONE * y, ONE * -0.8, ONE)
    assert_allclose(np.ravel(ours), [latent.mean(), latent.var(), latent.entropy()])


def test_inverse_mills_ratio_is_accurate_and_finite_in_both_tails():
    margins = np.concatenate([np.linspace(-40, 8, 481), [40.0]])
    values, slopes = jax.vmap(jax.value_and_grad(inverse_mills))(margins)
    expected = [float(mpmath.npdf(z) / mpmath.ncdf(z)) for z in margins]
    assert_allclose([values, inverse_mills(margins)], [expected] * 2, rtol=1e-9, atol=1e-100)
    assert np.isfinite(slopes).all()


def test_tasks_gathered_by_kind_come_back_in_their_order():
    kinds = tuple(
        BY_NAME[name] for name in ("probit", "gaussian", "gaussian", "probit", "gaussian")
    )
    arrays = np.random.default_rng(0).random((3, 4, 5))
    ours = TaskLikelihoods(kinds).apply(lambda kind: kind._predict, *arrays)
    one_by_one = [kind._predict(*arrays[..., p]) for p, kind in enumerate(kinds)]
    assert_allclose(ours, np.stack(one_by_one, axis=-1))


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


class TenTimes(likelihoods.Poisson):
    def distribution(self, f, noise_std):
        return distributions.Poisson(10 * jnp.exp(f))


def test_a_redefined_distribution_is_the_one_that_is_fitted():
    class Cauchy(likelihoods.Gaussian):
        def distribution(self, f, noise_std):
            return distributions.Cauchy(f, noise_std)

    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 4))
    counts = rng.poisson(10 * np.exp(0.3 * X[:, 0]))
    assert abs(fit("ep", X, counts, likelihood=TenTimes()).intercept[0]) < 0.1
    y = np.where(X[:, 0] < -1.8, 15, X[:, 0] + rng.normal(size=200))
    robust = fit("ep", X, y, likelihood=Cauchy())
    assert abs(robust.coef[0, 0] - 1) < 0.3
    assert np.isfinite(robust.predict(X)).all()


def test_a_likelihood_that_transforms_its_target_cannot_be_redefined():
    with pytest.raises(TypeError, match="Subclass Likelihood instead"):
        type("Mine", (likelihoods.LogNormal,), {"distribution": TenTimes.distribution})
