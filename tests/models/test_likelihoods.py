"""One battery for every likelihood, against quadrature; and a new one, added from outside."""

import jax
import mpmath
import numpy as np
import pytest
from helpers import fit
from numpy.testing import assert_allclose
from numpyro import distributions
from scipy import stats
from sklearn.linear_model import PoissonRegressor

import sbmtl
from sbmtl.models.likelihoods import BY_NAME, Likelihood, TaskLikelihoods, inverse_mills

pytestmark = pytest.mark.usefixtures("float64")
every = pytest.mark.parametrize("kind", BY_NAME.values(), ids=list(BY_NAME))
cavities = pytest.mark.parametrize(("mean", "variance"), [(0.3, 0.2), (-2, 1.5), (-1, 6), (3, 0.5)])
F, STEP = np.linspace(-30, 30, 6001, retstep=True)
ONE = np.ones(1)


def noise_of(kind):
    return ONE * (0.7 if kind.has_noise else 1.0)


def joint(kind, y, mean, variance):
    """p(y | f) N(f | mean, variance) df, with the density that NUTS uses."""
    log_likelihood = kind.distribution(F, np.sqrt(noise_of(kind))).log_prob(y)
    return np.exp(log_likelihood) * stats.norm(mean, np.sqrt(variance)).pdf(F) * STEP


@every
@cavities
def test_site_matches_the_tilted_moments(kind, mean, variance):
    tilted = joint(kind, 1.0, mean, variance)
    tilted_mean = np.average(F, weights=tilted)
    tilted_variance = np.average((F - tilted_mean) ** 2, weights=tilted)
    gradient, precision = kind.match_site(ONE, ONE * tilted_mean, ONE * variance, noise_of(kind))
    assert_allclose(gradient, (tilted_mean - mean) / variance, rtol=1e-3)
    assert_allclose(precision, 1 / tilted_variance - 1 / variance, rtol=1e-3)


@every
@cavities
@pytest.mark.parametrize("y", [0.0, 1.0])
def test_predictive_density_integrates_f_out(kind, mean, variance, y):
    ours = kind.log_density(ONE * y, ONE * mean, ONE * variance, noise_of(kind))
    assert_allclose(ours, np.log(joint(kind, y, mean, variance).sum()), rtol=1e-8)


@every
def test_predictions_are_the_moments_of_both_kinds_of_draw(kind):
    rng, noise = np.random.default_rng(0), noise_of(kind)
    f = rng.normal(0.4, np.sqrt(2), 200_000)
    expected = np.ravel(kind.predict(ONE * 0.4, ONE * 2, noise))
    simulated = kind.simulate(rng, f, rng.normal(0, np.sqrt(noise), len(f)))
    sampled = kind.distribution(f, np.sqrt(noise)).sample(jax.random.key(0))
    for draws in (simulated, sampled):
        assert_allclose([draws.mean(), draws.var()], expected, rtol=0.02)


@every
def test_quantiles_are_those_of_draws_and_invert_the_cdf(kind):
    rng, cavity = np.random.default_rng(0), (ONE * 0.4, ONE * 2, noise_of(kind))
    f = rng.normal(0.4, np.sqrt(2), 200_000)
    draws = kind.simulate(rng, f, rng.normal(0, np.sqrt(noise_of(kind)), len(f)))
    draws = kind.predict(f, 0.0, 1.0)[0] if kind.is_label else draws
    assert_allclose(kind.quantile(0.2, *cavity), np.quantile(draws, 0.2), atol=0.015)
    assert_allclose(kind.cdf(kind.quantile(0.2, *cavity), *cavity), 0.2)


@every
def test_information_and_sensitivity_are_squared_slopes(kind):
    noise, f, h = noise_of(kind), ONE * 0.6, 1e-5
    y = kind.simulate(
        np.random.default_rng(0), f, np.sqrt(noise) * stats.norm.ppf(np.arange(0.5, 1e5) / 1e5)
    )
    score = (kind.log_density(y, f + h, 0, noise) - kind.log_density(y, f - h, 0, noise)) / (2 * h)
    assert_allclose(kind.information(f, noise), np.mean(score**2), rtol=1e-3)
    slope = (kind.predict(f + h, ONE, noise)[0] - kind.predict(f - h, ONE, noise)[0]) / (2 * h)
    assert_allclose(kind.sensitivity(f, ONE), slope**2, rtol=1e-6)


@pytest.mark.parametrize(("y", "ends"), [(1.0, (0.8, 40)), (0.0, (-40, 0.8))])
def test_a_labels_latent_is_a_truncated_normal(y, ends):
    latent = stats.truncnorm(*ends, loc=-0.8)
    ours = BY_NAME["probit"].latent_moments(ONE * y, ONE * -0.8, ONE)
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
    ours = TaskLikelihoods(kinds).apply(lambda kind: kind.predict, *arrays)
    one_by_one = [kind.predict(*arrays[..., p]) for p, kind in enumerate(kinds)]
    assert_allclose(ours, np.stack(one_by_one, axis=-1))


class Counts(Likelihood):
    """Poisson with a log link, matched at the mean."""

    def check(self, y):
        if (y < 0).any():
            raise ValueError("Counts cannot be negative.")

    def constant_fit(self, average, variance, count):
        return np.log(average + 0.5 / count), np.ones_like(average)

    def information(self, mean, noise):
        return np.exp(mean)

    def predict(self, mean, variance, noise):
        rate = np.exp(mean + variance / 2)
        return rate, rate + rate**2 * np.expm1(variance)

    def match_site(self, y, mean, cavity_variance, noise):
        return y - np.exp(mean), np.exp(mean)

    def distribution(self, f, noise_std):
        return distributions.Poisson(jax.numpy.exp(f))


def test_a_new_likelihood_needs_only_its_class(monkeypatch, tmp_path):
    monkeypatch.setitem(BY_NAME, "counts", Counts())
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 5))
    f = 1 + 0.5 * X[:, 0] - 0.3 * X[:, 1]
    Y = np.column_stack([rng.poisson(np.exp(f)), f + rng.normal(size=600)])
    declaration = {"likelihood": ["counts", "gaussian"]}
    fit("ep", X, Y, **declaration).save(tmp_path / "m.nc")
    posterior = sbmtl.load(tmp_path / "m.nc")
    oracle = PoissonRegressor(alpha=0).fit(X[:, :2], Y[:, 0])
    assert_allclose(posterior.coef[0], [*oracle.coef_, 0, 0, 0], atol=0.02)
    assert_allclose(posterior.predict(X)[:, 0], oracle.predict(X[:, :2]), rtol=0.1)
    with pytest.raises(ValueError, match="cannot be negative"):
        fit("ep", X, -Y, **declaration)
    with pytest.raises(ValueError, match=r'likelihood="counts"\. fit_ep or fit_nuts can'):
        fit("vi", X, Y, **declaration)
